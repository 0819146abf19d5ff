"""What existing apps need from their sandbox: secrets, readiness, writable directories and visible limits."""

import re
import subprocess
import time

import pytest
from harness import IS_ROOT, asking, copied, hello, need, probe, program, until

# The probe responds to /status with what the variable `status` holds.
STATUS = """
import sys, threading, time
status = [200]
def on_status(self):
    time.sleep(status[0] == 0 and 1000)
    self.start(status[0], [("Content-Length", 0)])
sys.modules["__main__"].Handler.on_status = on_status
"""


@pytest.mark.parametrize("make", [probe, copied], ids=["cold", "cloned"])
def test_a_secret_comes_from_a_file_and_a_reload_rolls_it_over(either, make):
    secret = either.write_secret("apps/db.secret", "first-secret\n")
    ppce = either.serve({"app": make(env={"PASSWORD": secret}), "other": probe()})
    read = "result = os.environ['PASSWORD']"
    assert ppce.inside(read) == "first-secret"
    for app in ["app", "other"]:
        assert "first-secret" not in str(ppce.inside("result = open('db.secret').read()", app=app))
    ppce.write_secret("apps/db.secret", "second-secret\n")
    ppce.run("reload")
    assert ppce.inside(read) == ppce.inside(read, "bob") == "second-secret"
    assert "-secret" not in ppce.log() + ppce.run("check").stdout + ppce.run("app", "list", "--json").stdout


@pytest.mark.parametrize(
    "saved", ["pæss\n".encode(), "pæss".encode(), "pæss\r\n".encode("utf-8-sig"), "pæss\r\n".encode("utf-16")]
)
def test_a_secret_file_reads_the_same_however_it_was_saved(ppce, saved):
    ppce.serve({"app": probe(env={"PASSWORD": ppce.write_secret("db.secret", saved)})})
    assert ppce.inside("result = os.environ['PASSWORD']") == "pæss"


def test_a_missing_secret_stops_the_reload_of_its_app_and_the_old_one_keeps_serving(ppce):
    ppce.serve({"app": probe(env={"PASSWORD": ppce.write_secret("db.secret", "old")})})
    (ppce.folder / "db.secret").unlink()
    for command in ["check", "reload"]:
        done = subprocess.run([ppce.binary, command], capture_output=True, check=False, **ppce.options())
        assert done.returncode and "db.secret" in done.stderr and "ppce.toml:" in done.stderr
    assert ppce.inside("result = os.environ['PASSWORD']") == "old"


@pytest.mark.parametrize("settings", [{}, {"spares": 1}, {"clone": True}], ids=["cold", "spare", "cloned"])
def test_an_instance_gets_no_request_until_it_is_ready(ppce, settings):
    setup = STATUS + "status[0] = 503; threading.Timer(1, status.__setitem__, [0, 200]).start()"
    ppce.serve({"app": copied(setup, ready="/status", **{"clone": False} | settings)})
    assert ppce.ask("app", "/status").status == 200


def test_an_app_that_is_never_ready_fails_with_the_path_and_its_status(ppce):
    ppce.serve({"app": probe(env={"SETUP": STATUS + "status[0] = 503"}, ready="/status", start_timeout="1s")})
    assert ppce.ask("app").status == 504
    assert any("/status" in line and "503" in line for line in ppce.log().splitlines())


def test_a_users_own_instance_is_replaced_when_it_deadlocks(ppce):
    ppce.serve({"app": probe(env={"SETUP": STATUS}, health="/status", health_interval="200ms")})
    hers, his = ppce.ask("app").instance, ppce.ask("app", user="bob").instance
    ppce.inside("status[0] = 0")
    until(lambda: ppce.ask("app").headers["X-Ppce-Instance"] not in [hers, None], 30)
    assert ppce.ask("app", user="bob").instance == his


def test_each_instance_of_a_writable_app_has_its_own_layer(either):
    (either.folder / "apps/notes").mkdir()
    (either.folder / "apps/notes/old").write_text("shipped")
    ppce = either.serve({"app": probe(writable=True), "plain": probe()})
    change = "open('notes/old', 'a').write(' hers'); open('new', 'w').close(); os.remove('keeper.py')"
    look = "result = [open('notes/old').read(), os.path.exists('new'), os.path.exists('keeper.py')]"
    assert ppce.inside(f"{change}\n{look}") == ["shipped hers", True, False]
    assert ppce.inside(look, "bob") == ppce.inside(look, app="plain") == ["shipped", False, True]
    assert "errno" in ppce.inside(change, app="plain") and not (ppce.folder / "apps/new").exists()
    ppce.run("stop", ppce.ask("app").instance)
    assert ppce.inside(look) == ["shipped", False, True]
    (ppce.folder / "apps/notes/old").write_text("deployed")
    before = ppce.ask("app").instance
    ppce.run("reload")
    assert ppce.ask("app").instance == before
    ppce.run("restart", "app")
    assert ppce.inside(look)[0] == "deployed"


def test_kept_directories_start_with_what_is_there_and_outlast_the_instance(either):
    (either.folder / "apps/notes").mkdir()
    (either.folder / "apps/notes/old").write_text("shipped")
    ppce = either.serve({"app": probe(home=True, keep=["notes", "/var/lib/app"])})
    look = "result = [open('notes/old').read(), os.listdir('/var/lib/app')]"
    ppce.inside("open('notes/old', 'a').write(' hers'); open('/var/lib/app/db', 'w').close()")
    ppce.run("stop", ppce.ask("app").instance)
    assert ppce.inside(look) == ["shipped hers", ["db"]] and ppce.inside(look, "bob") == ["shipped", []]
    assert (ppce.folder / "apps/notes/old").read_text() == "shipped"


def test_a_secret_is_never_copied_into_a_kept_or_a_writable_directory(unprivileged):
    ppce = unprivileged
    (ppce.folder / "conf").mkdir()
    env = {name: ppce.write_secret(f"{name}/old.secret", "x") for name in ["conf", "apps"]}
    apps = {"app": probe(home=True, keep=[ppce.folder / "conf"], writable=True), "other": hello()}
    ppce.serve(apps | {"owner": {"command": ["true"], "env": env}})
    assert ppce.inside(f"result = [os.listdir('{ppce.folder}/conf'), os.path.exists('old.secret')]") == [
        [],
        False,
    ]
    for name in ["conf", "apps"]:
        env[f"new_{name}"] = ppce.write_secret(f"{name}/new.secret", "x")
    ppce.run("restart", "app")
    ppce.configure(apps | {"owner": probe(env=env)})
    ppce.run("reload")
    look = f"result = [os.listdir('{ppce.folder}/conf'), os.path.exists('new.secret')]"
    assert ppce.inside(look, "bob") == [[], False]
    assert ppce.inside("result = [os.environ['new_apps'], os.path.exists('new.secret')]", app="owner") == [
        "x",
        False,
    ]


def test_a_symlink_in_the_home_cannot_put_another_directory_in_place_of_a_kept_one(ppce):
    ppce.serve({"app": probe(home=True, keep=["/var/lib/app"])})
    ppce.ask("app")
    [home] = ppce.listing("home", "list")
    ppce.run("stop", ppce.ask("app").instance)
    subprocess.run(
        [
            "sh",
            "-ec",
            'cd "$0"/.ppce-keep; for it in *; do rm -r "$it"; ln -s "$1" "$it"; done',
            home["path"],
            ppce.folder / "state",
        ],
        check=True,
    )
    answer = ppce.ask("app", "/run", method="POST", body="import os; result = os.listdir('/var/lib/app')")
    assert "ppce.db" not in answer.text and (answer.status == 502 or answer.json == [])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep": ["notes"]}, "home = true"),
        ({"keep": ["/proc/x"], "home": True}, "/proc"),
        ({"keep": ["../up"], "home": True}, ".."),
        ({"writable": True, "clone": True}, "remove `writable` or `clone`"),
        ({"ready": "healthz"}, "/"),
        ({"origins": ["spa.example.org"]}, "https://spa.example.org"),
        ({"origins": ["*"]}, "not an origin"),
        ({"localhost": True}, "local_host"),
        ({"env": {"A": {"fille": "x"}}}, "file"),
    ],
)
def test_a_wrong_setting_gets_its_line_and_a_suggestion(ppce, settings, message):
    ppce.configure({"app": probe(**settings)})
    error = ppce.run("check", status=2).stderr
    assert message in error and re.search(r"ppce\.toml:\d", error) and "help:" in error


@pytest.mark.both_relays
def test_a_redirect_to_the_inner_address_leads_to_the_public_one(ppce):
    ppce.serve({"app": probe(), "deep": probe(host="site.localhost", path="/deep", strip_path=True)})

    def location(to, app="app", path="/"):
        return ppce.ask(app, asking(path, [f"Location: {to}"], status=302)).headers["Location"]

    for inner in ["http://127.0.0.1:8000", "http://localhost:8000"]:
        assert location(f"{inner}/next?a=1") == ppce.url("app", "/next?a=1")
    assert location("http://127.0.0.1:8000/next", "site.localhost", "/deep/") == ppce.url(
        "site.localhost", "/deep/next"
    )
    for other in [
        "http://127.0.0.1:8001/",
        "http://127.0.0.1:80000/",
        "http://127.0.0.1:8000@evil.test/",
        "/next",
    ]:
        assert location(other) == other


def test_user_header_encodes_only_what_a_header_cannot_carry(ppce):
    ppce.serve({"app": probe(user_header="X-Remote-User")})
    for name, sent in {
        "ann+x@mail.test": "ann+x@mail.test",
        "o'neil=1": "o'neil=1",
        "zoë 5%": "zo%C3%AB 5%25",
    }.items():
        ppce.add_user(name)
        assert ppce.ask("app", user=name).received("X-Remote-User") == [sent]


@pytest.mark.both_relays
def test_local_host_is_presented_only_after_the_origin_has_been_checked(ppce):
    ppce.serve({"app": probe(local_host=True)})
    answer = ppce.ask("app", method="POST", headers={"Origin": ppce.url("app", "")})
    assert (answer.received("Host"), answer.received("Origin")) == (
        ["127.0.0.1:8000"],
        ["http://127.0.0.1:8000"],
    )
    assert answer.received("X-Forwarded-Host") in ([], [ppce.host("app")])
    foreign = ppce.ask("app", method="POST", headers={"Origin": "https://evil.test"})
    assert foreign.status == 403 or foreign.received("Origin") == ["https://evil.test"]


def test_runtimes_see_the_limits(either, node):
    # Without a cgroup an app has the default `memory` of 512 MiB, and cannot set another.
    limits = {"memory": "384MiB", "cpu": 1} if either.delegated or either.uid is None and IS_ROOT else {}
    memory = (384 if limits else 512) << 20
    ppce = either.serve({"app": probe(**limits)})

    def output(*command):
        return ppce.run("exec", "app", "--user", "alice", "--", *command).stdout

    flags = output(program("java"), "-XX:+PrintFlagsFinal", "-version")
    assert int(re.search(r" MaxHeapSize += (\d+)", flags)[1]) == memory / 2
    assert int(output(node, "-p", "process.constrainedMemory()")) == memory
    if limits:
        assert output("nproc") == "1\n" and re.search(r" ActiveProcessorCount += 1 ", flags)


@pytest.mark.both_relays
def test_an_out_of_memory_kill_is_reported_to_the_user_and_the_operator(ppce):
    need(IS_ROOT, "root, for cgroups")
    ppce.serve({"app": probe(memory="64MiB")}, metrics={"listen": "127.0.0.1:0"})
    child = "result = subprocess.run(['python3', '-c', 'b\"x\" * (200 << 20)']).returncode"
    assert ppce.inside(child) == -9
    until(lambda: ppce.portal("/me/instances").json[0]["oom_kills"] == 1)
    answer = ppce.ask("app", "/run", method="POST", body="big = b'x' * (200 << 20)")
    assert answer.status == 502 and "memory" in answer.text
    until(lambda: any("64 MiB" in line and "memory" in line for line in ppce.log().splitlines()))
    time.sleep(0.1)
    assert "memory" in ppce.run("logs", "app").stdout
