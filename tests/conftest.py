import os
import shutil
import socketserver
import subprocess
import sysconfig
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from clinic import Clinic
from harness import IN_VM, IS_ROOT, ORDINARY, ROOT, Ppce, probe, program

# A virtual machine runs all its tests under one account, and there is a machine for each.
HAS_TWO_ACCOUNTS = IS_ROOT and not IN_VM
collect_ignore = ["test_vm.py" if IN_VM else "vm"]


@pytest.fixture(scope="session")
def binary():
    """A copy that any user can run, wherever the checkout is."""
    with tempfile.TemporaryDirectory(prefix="ppce-test-") as folder:
        os.chmod(folder, 0o755)
        yield shutil.copy(os.environ.get("PPCE_BINARY", ROOT / "target/release/ppce"), folder)


@pytest.fixture
def install(binary):
    """Makes installations, and stops their servers afterwards."""
    with ExitStack() as stack:

        def make(uid=None, kind=Ppce):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ppce-test-"))
            ppce = kind(binary, Path(folder), uid)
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


@pytest.fixture(params=["sandbox", "unikernel"])
def relay(request, guest):
    """Gives the settings of an app that passes requests under /relay on to its instance API."""
    if request.param == "sandbox":
        return probe
    return lambda **settings: {"unikernel": guest("relay"), **settings}


@pytest.fixture
def unprivileged(install):
    return install(ORDINARY if HAS_TWO_ACCOUNTS else None)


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


def build_guests(folder, *flags):
    """Gives the path of a unikernel, by its name. A virtual machine finds them built."""
    target = ROOT / "target" / folder
    command = ["cargo", "build", "-q", "--release", "--locked", "--examples", "--target-dir", target, *flags]
    environment = {name: value for name, value in os.environ.items() if "RUSTFLAGS" not in name}
    for project in [] if IN_VM else ["tests/guests", "examples/unikernels"]:
        subprocess.run(command, cwd=ROOT / project, env=environment, check=True)
    return {path.name: path for path in target.glob("*/release/examples/*")}.__getitem__


@pytest.fixture(scope="session")
def guest():
    return build_guests("guests")


@pytest.fixture(scope="session")
def hvt():
    return build_guests("guests-hvt", "--features", "hvt")
