"""A spare or a copy gets its user's persistent home when it is claimed."""

import errno
import os
import sys
import time

import pytest
from clinic import READS
from harness import TALK, copied, until

KINDS = {"spare": {"clone": False, "spares": 1}, "copy": {"max_spares": 0}, "spare copy": {"spares": 1}}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
SETUP = """
from pathlib import Path
home = Path.home(); (home / "cache/deep").mkdir(parents=True); (home / "settings").write_text("default")
os.chdir(home / "cache")
"""


def serve(ppce, kind, setup=SETUP, **settings):
    ppce.serve({"app": copied(setup, home=True, **kind, **settings)})
    return with_spare(ppce, kind)


def with_spare(ppce, kind):
    until(lambda: len(ppce.ps(state="spare")) >= kind.get("spares", 0))
    return ppce


def stop(ppce, user="alice"):
    [row] = ppce.ps(user=user)
    ppce.run("stop", row["id"])


@each_kind
def test_each_user_gets_her_own_files_and_keeps_them(either, kind):
    ppce = serve(either, kind)
    spares = [row["id"] for row in ppce.ps(state="spare")]
    code = """result = [(home / 'settings').read_text(), sorted(os.listdir())]
(home / 'settings').write_text('changed'); Path('note').touch()"""
    assert ppce.inside(code) == ppce.inside(code, "bob") == ["default", ["deep"]]
    assert spares in ([], [ppce.ask("app").instance])
    stop(ppce)
    assert with_spare(ppce, kind).inside(code) == ["changed", ["deep", "note"]]
    assert len(list(ppce.folder.glob("state/homes/app/*/cache/note"))) == 2


@each_kind
def test_it_is_confined_as_an_instance_that_starts_with_its_home(unprivileged, kind):
    ppce = serve(unprivileged, kind, home_quota="2M")
    assert ppce.inside("open('/ppce/empty/file', 'w')") == {"errno": errno.EROFS}
    assert ppce.inside("result = os.listdir('/ppce/home/..')") == ppce.inside("result = os.listdir('/ppce')")
    assert ppce.inside("result = os.statvfs('.').f_flag & 6") == os.ST_NOSUID | os.ST_NODEV
    assert ppce.inside("result = ctypes.CDLL(None).setrlimit(1, (ctypes.c_long * 2)(-1, -1))") == -1
    fill = "[(Path(str(time.time())).write_bytes(bytes(1 << 20)), time.sleep(0.05)) for _ in range(200)]"
    assert ppce.inside(fill) == {"errno": errno.EFBIG}


@each_kind
def test_the_next_instance_waits_until_the_last_has_saved_its_work(ppce, kind):
    serve(ppce, kind, idle="1s", env={"SAVE": "1"}).ask("app")
    with_spare(ppce, kind)
    until(lambda: not ppce.ps(user="alice"))
    assert ppce.inside("result = (home / 'saved').read_text()") == "on SIGTERM"


def test_the_homes_label_applies_and_closes_what_a_spare_had_open(clinic, echo):
    services = {"echo": {"address": echo.address, "port": 7000, "label": []}}
    app = copied(TALK + "it = dial(7000)", home=True, **KINDS["spare"], uses=["echo"], **READS)
    with_spare(clinic.open({"app": app}, services=services), KINDS["spare"])
    assert clinic.inside("result = talk(it, 'word')") == "WORD"
    assert clinic.read("sessions/alice/one").status == 200
    stop(clinic)
    assert with_spare(clinic, KINDS["spare"]).label() == ["internal", "training:alice"]
    assert clinic.inside("result = talk(it, 'secret')") == "" and b"secret" not in echo.heard


def test_a_link_in_the_home_does_not_lead_the_apps_first_files_elsewhere(unprivileged):
    ppce = serve(unprivileged, KINDS["copy"])
    ppce.inside("import shutil; shutil.rmtree(home / 'cache'); (home / 'cache').symlink_to('/dev/shm')")
    stop(ppce)
    assert ppce.inside("result = os.listdir('/dev/shm')") == []


@pytest.mark.parametrize("kind", ["spare", "copy"])
@pytest.mark.parametrize(
    "setup",
    [
        "it = open('/ppce/home/mine', 'w')",
        "os.mkdir('/ppce/home/mine'); it = os.open('/ppce/home/mine', os.O_RDONLY)",
        "it = socket.create_server('/ppce/home/mine', family=socket.AF_UNIX)",
    ],
    ids=["file", "directory", "socket"],
)
def test_an_app_whose_writes_would_be_lost_is_refused(ppce, kind, setup):
    ppce.serve({}).configure({"app": copied(setup, home=True, **KINDS[kind])})
    assert 'it keeps "/ppce/home/mine" open' in ppce.run("reload", status=1).stderr
    assert ppce.ask("app").status >= 500 or kind == "spare"


def test_a_spare_that_has_opened_a_file_later_gives_way_to_a_start_with_the_home(ppce):
    setup = "threading.Timer(1, lambda: globals().update(it=open('/ppce/home/mine', 'w'))).start()"
    serve(ppce, KINDS["spare"], setup)
    time.sleep(1.5)
    [spare] = ppce.ps(state="spare")
    answer = ppce.ask("app")
    assert answer.status == 200 and answer.instance != spare["id"]
    until(lambda: list(ppce.folder.glob("state/homes/app/*/mine")))


@each_kind
def test_gunicorn_keeps_its_control_socket_out_of_the_home(ppce, packages, kind):
    command = [
        os.path.realpath(sys.executable),
        "-m",
        "gunicorn",
        "--bind",
        "127.0.0.1:{port}",
        "with_flask:app",
    ]
    app = {"command": command, "dir": "apps", "mounts": packages, "env": {"PYTHONPATH": packages[0]}}
    with_spare(ppce.serve({"app": app | {"home": True, "clone": True, "warm": ["/"]} | kind}), kind)
    spares, answer = [row["id"] for row in ppce.ps(state="spare")], ppce.ask("app")
    assert answer.status == 200 and spares in ([], [answer.instance])


def test_keep_needs_a_start_with_the_home(ppce):
    ppce.configure({"app": copied(home=True, keep=["/var/lib/app"])})
    assert "remove `keep`" in ppce.run("check", status=2).stderr
