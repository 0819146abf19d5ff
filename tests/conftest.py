import os
import shutil
import socketserver
import subprocess
import sysconfig
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from clinic import Clinic
from harness import IN_VM, IS_ROOT, ORDINARY, ROOT, Ppce, need, probe, program
from nodes import Nodes
from providers import Provider
from servers import Etcd, Postgres

# A virtual machine runs all its tests under one account, and there is a machine for each.
HAS_TWO_ACCOUNTS = IS_ROOT and not IN_VM
collect_ignore = ["isolation/test_vm.py" if IN_VM else "vm", "occasional"]


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker
    kinds = ["private"] * bool(marked("both_relays"))
    kinds += ["postgres"] * bool(marked("both_databases") and not marked("one_machine") and not IN_VM)
    if kinds and "set_up" in metafunc.fixturenames:
        metafunc.parametrize("set_up", ["shared", *kinds])


@pytest.fixture
def set_up(request):
    """The shared relay on SQLite, the private one, or the one node of a cluster."""
    kind = os.environ.get("PPCE_TEST_SET_UP", "shared")
    return "shared" if kind == "postgres" and request.node.get_closest_marker("one_machine") else kind


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server.start()


@pytest.fixture(scope="session")
def etcd():
    with Etcd() as server:
        yield server.start()


@pytest.fixture(scope="session")
def binary():
    """A copy that any user can run, wherever the checkout is."""
    with tempfile.TemporaryDirectory(prefix="ppce-test-") as folder:
        os.chmod(folder, 0o755)
        yield shutil.copy(os.environ.get("PPCE_BINARY", ROOT / "target/release/ppce"), folder)


@pytest.fixture
def install(request, binary, set_up):
    """Makes installations, and stops their servers afterwards."""
    with ExitStack() as stack:

        def make(uid=None, kind=Ppce):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ppce-test-"))
            ppce = kind(binary, Path(folder), uid)
            if set_up == "postgres":
                ppce.postgres, etcd = map(request.getfixturevalue, ["postgres", "etcd"])
                ppce.cluster = {
                    "etcd": [etcd.url],
                    "database": ppce.postgres.new_database(),
                    "peer_listen": 0,
                }
            else:
                ppce.relay = set_up
            stack.callback(finish, ppce)
            return ppce

        yield make


def finish(ppce):
    ppce.stop()
    if ppce.process:
        print(ppce.log())
        assert "panicked" not in ppce.log()


@pytest.fixture
def ppce(install):
    return install()


@pytest.fixture
def clinic(install):
    return install(kind=Clinic)


@pytest.fixture
def nodes(etcd, postgres, install):
    return Nodes(install, [etcd], postgres)


@pytest.fixture(params=["sandbox", "unikernel"])
def relay(request, guest):
    """Gives the settings of an app that passes requests under /relay on to its instance API."""
    if request.param == "sandbox":
        return probe
    return lambda **settings: {"unikernel": guest("relay"), **settings}


@pytest.fixture
def unprivileged(install):
    return install(ORDINARY if HAS_TWO_ACCOUNTS else None)


@pytest.fixture
def with_tools(request):
    """An installation that can run the programs in .tools. It is unprivileged if any user can reach those."""
    is_reachable = all(above.stat().st_mode & 0o001 for above in (ROOT / ".tools/venv").parents)
    return request.getfixturevalue("unprivileged" if is_reachable else "ppce")


@pytest.fixture(params=["as root", "as a user"] if HAS_TWO_ACCOUNTS else ["as oneself"])
def either(request):
    """An installation under each kind of account that the tests can take."""
    return request.getfixturevalue("ppce" if request.param == "as root" else "unprivileged")


@pytest.fixture
def echo():
    """A server on loopback that keeps all that it is sent."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            while data := self.request.recv(1 << 16):
                server.heard += data
                self.request.sendall(server.answer(data))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.daemon_threads = b"", True
        server.answer = lambda data: data[:100].upper()
        server.handle_error = lambda *_: None
        server.address = "{}:{}".format(*server.server_address)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def launching():
    """How `browser` has started Chromium."""
    only_here = "--host-resolver-rules=MAP *localhost 127.0.0.1, MAP 127.0.0.1 127.0.0.1, MAP * ~NOTFOUND"
    return {"args": ["--disable-quic", only_here]}


@pytest.fixture(scope="module")
def browser(launching):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or playwright.chromium.executable_path
        need(Path(chromium).exists(), "Chromium")
        launching["executable_path"] = chromium
        yield playwright.chromium.launch(**launching)


@pytest.fixture
def new_page(browser):
    """Opens a page in a profile of its own."""
    yield lambda: browser.new_context(ignore_https_errors=True).new_page()
    for context in browser.contexts:
        context.close()


@pytest.fixture
def provider():
    with Provider() as running:
        yield running


@pytest.fixture(scope="session")
def packages():
    """The folders of the Python and the Node packages, where any user can read them."""
    folders = [Path(sysconfig.get_path("purelib")), ROOT / ".tools/node/node_modules"]
    if all(above.stat().st_mode & 0o001 for folder in folders for above in folder.parents):
        yield folders
        return
    with tempfile.TemporaryDirectory(prefix="ppce-test-", dir="/var/tmp") as copy:
        os.chmod(copy, 0o755)
        subprocess.run(["cp", "-a", *folders, copy], check=True)
        yield [Path(copy, folder.name) for folder in folders]


@pytest.fixture(scope="session")
def node():
    """A Node that any user can run."""
    return os.path.realpath(shutil.which("node", path="/usr/bin:/usr/local/bin") or program("node"))


SPT, HVT = ["guests"], ["guests-hvt", "--features", "hvt"]


def build_guests(folder, *flags):
    """Gives the path of a unikernel, by its name. A virtual machine finds them built."""
    target = ROOT / "target" / folder
    command = ["cargo", "build", "-q", "--release", "--locked", "--examples", "--target-dir", target, *flags]
    outer = ["RUSTFLAGS", "BUILD_DIR"]
    environment = {name: it for name, it in os.environ.items() if not any(word in name for word in outer)}
    for project in [] if IN_VM else ["tests/guests", "examples/unikernels"]:
        subprocess.run(command, cwd=ROOT / project, env=environment, check=True)
    return {path.name: path for path in target.glob("*/release/examples/*")}.__getitem__


def pytest_sessionstart(session):
    """Beside other tests, the builds could take up all the time that one has."""
    if session.config.getoption("numprocesses", None):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda kind: build_guests(*kind), [SPT, HVT]))


@pytest.fixture(scope="session")
def guest():
    return build_guests(*SPT)


@pytest.fixture(scope="session")
def hvt():
    return build_guests(*HVT)
