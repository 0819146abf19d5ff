import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from clinic import Clinic
from harness import IS_ROOT, ORDINARY, ROOT, Ppce, probe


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
    return install(ORDINARY if IS_ROOT else None)


@pytest.fixture(params=["as root", "as a user"] if IS_ROOT else ["as a user"])
def either(request):
    """An installation under each kind of account that the tests can take."""
    return request.getfixturevalue("ppce" if request.param == "as root" else "unprivileged")


@pytest.fixture(scope="session")
def guest():
    """Gives the path of a unikernel, by its name."""
    images = {}
    for project in [ROOT / "tests/guests", ROOT / "examples/unikernels"]:
        target = ROOT / "target/guests"
        command = ["cargo", "build", "-q", "--release", "--locked", "--examples", "--target-dir", target]
        environment = {name: value for name, value in os.environ.items() if "RUSTFLAGS" not in name}
        subprocess.run(command, cwd=project, env=environment, check=True)
        images |= {path.name: path for path in target.glob("*/release/examples/*")}
    return images.__getitem__
