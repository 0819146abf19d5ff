"""`ppce exec`, jobs, `ppce restart`, `ppce logs APP`, resource figures and `ppce check --start`."""

import json
import os
import pty
import socketserver
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from clinic import READS
from harness import TALK, UPGRADE, copied, fetch, hello, probe, until
from net.test_browser import sign_in
from playwright.sync_api import expect
from upstreams import KEY, Upstream

READ = "import os, sys, urllib.request as r; print(r.urlopen(os.environ['PPCE_URL'] + '/data/' + sys.argv[1]).read().decode())"


def execute(ppce, *command, user="alice", flags=(), **options):
    return ppce.run("exec", "app", "--user", user, *flags, "--", *command, **options)


@contextmanager
def load(ppce, app, path="/", users=("alice", "bob")):
    """Collects each user's answers, in order, while the block runs."""
    done, answers = threading.Event(), {user: [] for user in users}

    def ask(user):
        connection = ppce.connect(app)
        while not done.is_set():
            answers[user].append(ppce.ask(app, path, user, over=connection))

    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(ask, user) for user in users]
        try:
            until(lambda: all(answers.values()), 60)
            yield answers
        finally:
            done.set()
        for run in runs:
            run.result()


def test_a_command_has_its_streams_its_status_and_only_the_sandbox(either):
    ppce = either.serve({"app": probe(env={"GREETING": "hello"}), "guest": hello()})
    done = execute(
        ppce, "sh", "-c", 'tr a-z A-Z; echo "$GREETING" >&2; ls ../state; exit 7', stdin="in\n", status=7
    )
    assert done.stdout == "IN\n" and done.stderr.startswith("hello\nls: ")
    assert execute(ppce, "cat", stdin=bytes(range(256)) * 9000).stdout == bytes(range(256)) * 9000
    assert "absent" in execute(ppce, "absent", status=1).stderr
    assert "no sandbox" in ppce.run("exec", "guest", "--user", "alice", "true", status=2).stderr
    until(lambda: not ppce.ps(app="app"))


@pytest.mark.both_databases
def test_a_command_has_its_users_rights_and_is_audited_as_the_operators(clinic):
    clinic.open({"app": probe(**READS), "closed": probe(allow=["role:medic"])})
    assert (
        execute(clinic, "python3", "-c", READ, "injuries/bob/one", user="mia").stdout
        == "secret of injuries/bob\n"
    )
    assert "403" in execute(clinic, "python3", "-c", READ, "injuries/bob/one", status=1).stderr
    assert "may not use" in clinic.run("exec", "closed", "--user", "alice", "true", status=1).stderr
    [entry] = clinic.entries(action="exec", user="mia")
    assert entry["operator"] and "injuries/bob/one" in entry["target"]
    assert [row["operator"] for row in clinic.trail("bob", event="read", user="mia")] == [True]


def test_a_command_gets_a_terminal_and_ends_with_its_client(ppce):
    ppce.serve({"app": probe()})
    ours, theirs = pty.openpty()
    command = [ppce.binary, "exec", "app", "--user", "alice", "sh"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, **ppce.options()) as client:
        shown = b""
        for awaited, typed in [
            (b"$ ", b"tty; sleep 999\n"),
            (b"/dev/pts/0", b""),
            (b"", b"\x03"),
            (b"^C", b"echo $((6 * 7))\n"),
            (b"42", b""),
        ]:
            while awaited not in shown:
                shown += os.read(ours, 999)
            time.sleep(0.3)
            os.write(ours, typed)
        client.kill()
    until(lambda: not ppce.ps(app="app"))


def test_a_command_gets_the_home_only_on_request_and_never_beside_the_users_instance(ppce):
    ppce.serve({"app": probe(home=True)})
    ppce.inside("open(os.path.expanduser('~/mine'), 'w').close()")
    assert execute(ppce, "ls", "/ppce/home").stdout == ""
    assert "home" in execute(ppce, "true", flags=["--home"], status=1).stderr
    ppce.run("stop", ppce.ask("app").instance)
    assert execute(ppce, "ls", "/ppce/home", flags=["--home"]).stdout == "mine\n"


def test_a_job_that_fails_or_overruns_is_reported_and_never_runs_twice_at_once(ppce):
    job = {"app": "app", "user": "alice", "every": "1s"}
    jobs = {
        "bad": job | {"command": ["sh", "-c", "echo no such table; exit 3"]},
        "slow": job | {"command": ["sleep", "999"], "timeout": "3s"},
    }
    ppce.serve({"app": probe()}, jobs=jobs)
    until(lambda: 'job "slow" has failed: it took longer' in ppce.log())
    actions = [row["action"] for row in ppce.listing("audit", "list") if row.get("target") == "slow"]
    assert ["job", "job"] not in [actions[at : at + 2] for at in range(len(actions))]
    assert 'job "bad" has failed' in ppce.log() and "no such table" in ppce.run("logs", "app").stdout
    assert "no such table" not in ppce.log()
    for wrong, message in [
        ({"app": "ap"}, '"app"'),
        ({"at": "25:00"}, "02:30"),
        ({"evry": "1d"}, "every"),
        ({"timeout": "2d"}, "max_age"),
    ]:
        ppce.configure({"app": probe()}, jobs={"bad": jobs["bad"] | wrong})
        assert message in ppce.run("check", status=2).stderr


@pytest.mark.both_relays
@pytest.mark.parametrize(
    "settings", [{}, {"spares": 2}, {"clone": True}, {"per": "class", "replicas": 2}, {"home": True}], ids=str
)
def test_restart_brings_new_code_with_no_failed_request(ppce, settings):
    code = ppce.folder / "apps/probe.py"
    ppce.serve({"app": copied(**{"clone": False} | settings)})
    with load(ppce, "app", "/page") as answers:
        code.write_text(code.read_text().replace("<h1>", "<h2>"))
        # An instance with a home counts as busy for as long as requests keep coming.
        ppce.run("restart", "app", *["--wait", "1s", "--force"] * ("home" in settings))
        assert all("<h2>" in ppce.ask("app", "/page", user).text for user in answers)
        until(lambda: all("<h2>" in each[-1].text for each in answers.values()))
    for each in answers.values():
        versions = ["<h2>" in answer.text for answer in each]
        assert {answer.status for answer in each} == {200} and versions == sorted(versions)


def test_restart_keeps_the_old_instances_if_the_new_code_fails_or_they_are_busy(ppce):
    ppce.serve({"app": probe()})
    code, old = ppce.folder / "apps/probe.py", ppce.ask("app").instance
    good = code.read_text()
    code.write_text("syntax error")
    assert "SyntaxError" in ppce.run("restart", "app", status=1).stderr and ppce.ask("app").instance == old
    code.write_text(good)
    with ppce.stream("app", "/socket", headers=UPGRADE) as stream:
        assert old in ppce.run("restart", "app", "--wait", "200ms").stderr
        stream.sendall(b"alive")
        assert stream.recv(9) == b"alive"
        ppce.run("restart", "app", "--wait", "200ms", "--force")
        assert not ppce.ps(id=old)


def test_restart_tries_an_app_that_connects_as_it_starts_or_says_that_it_could_not(clinic, echo):
    services = {"db": {"address": echo.address, "port": 5432, "label": []}}
    setup = f"import socket\n{TALK}assert talk(dial(5432), 'hi'); open('present')"
    (present := clinic.folder / "apps/present").touch()
    clinic.open({"app": probe(uses=["db"], env={"SETUP": setup})}, services=services)
    old = clinic.ask("app").instance
    present.unlink()
    assert (
        "FileNotFoundError" in clinic.run("restart", "app", status=1).stderr
        and clinic.ask("app").instance == old
    )
    present.touch()
    services["db"]["holds"] = ["medical"]
    clinic.write().run("reload")
    assert "has not been tried" in clinic.run("restart", "app").stderr and clinic.ask("app").status == 200


def test_logs_shows_all_instances_of_an_app_and_keeps_what_came_before_an_error(clinic):
    clinic.open({"app": probe(**READS)})
    clinic.read("sessions/alice/one")
    clinic.inside("print('Traceback of alice')")
    clinic.ask("app", "/?status=500")
    time.sleep(0.3)
    clinic.inside("for n in range(50_000): print('GET /later', n, '.' * 60)")
    clinic.inside("print('from \\x1b[2Jbob')", "bob")
    until(lambda: "bob" in clinic.run("logs", "app").stdout)
    rows = [json.loads(line) for line in clinic.run("logs", "app", "--json").stdout.splitlines()]
    users = {row["line"]: row["user"] for row in rows}
    assert users["Traceback of alice"] == "alice" and len(rows) < 25_000 and "\x1b" not in "".join(users)
    assert clinic.trail("alice", action="logs")
    with subprocess.Popen(
        [clinic.binary, "logs", "app", "-f"], stdout=subprocess.PIPE, **clinic.options()
    ) as follower:
        clinic.inside("print('a new instance')", "mia")
        assert any("a new instance" in line for line in follower.stdout)
        follower.terminate()


def test_memory_cpu_and_disk_show_for_each_instance_and_app(either):
    ppce = either.serve({"app": probe()}, metrics={"listen": "127.0.0.1:0", "instances": True})
    ppce.ask("app", user="bob")
    burn = "import time\nwhile time.process_time() < 0.5: pass"
    ppce.inside(f"big = b'x' * (100 << 20); open('/tmp/f', 'wb').write(b'x' * (20 << 20))\n{burn}")
    [hers] = until(lambda: [row for row in ppce.ps(user="alice") if (row["disk"] or 0) >= 20 << 20])
    [his], [app] = ppce.ps(user="bob"), ppce.listing("ps", "--apps")
    assert (
        hers["memory"] > 100 << 20 > his["memory"] > 0 and hers["cpu_seconds"] > 0.4 and his["disk"] < 1 << 20
    )
    assert app["instances"] == 2 and app["memory"] > hers["memory"] and "MEMORY" in ppce.run("ps").stdout
    lines = fetch(ppce.logged_port("metrics"), "/metrics").text.splitlines()
    figures = {line.split()[0]: float(line.split()[1]) for line in lines if line[0] != "#"}
    assert figures['ppce_app_memory_bytes{app="app"}'] > 100 << 20 and any(
        hers["id"] in name for name in figures
    )


def test_check_tries_a_start_and_says_whether_an_app_clones(ppce):
    apps = {
        "good": copied(clone=False),
        "terminal": copied("it = os.openpty()", clone=False),
        "guest": hello(),
    }
    ppce.configure(apps | {"broken": copied("raise SystemExit('no database')", clone=False)})
    assert "it starts" not in ppce.run("check").stdout
    shown = ppce.run("check", "--start", *apps).stdout
    assert shown.count("it starts") == 3 and shown.count("if you set `clone = true`") == 1
    assert "it does not clone" in shown and "ptmx" in shown
    assert "no database" in ppce.run("check", "--start", status=2).stderr
    ppce.configure({"app": probe(health="/?status=404", start_timeout="1s")})
    assert "404" in ppce.run("check", "--start", status=2).stderr
    assert not (ppce.folder / "state/ppce.db").exists()


class Mailbox(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper() == b"DATA\r\n":
                self.wfile.write(b"354 go on\r\n")
                self.server.mail.append(b"".join(iter(self.rfile.readline, b".\r\n")).decode())
            self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")


@pytest.mark.both_relays
def test_a_django_app_calls_an_api_sends_mail_runs_a_job_and_is_updated_under_load(with_tools):
    ppce = with_tools
    with Upstream(ppce) as upstream, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Mailbox) as smtp:
        smtp.mail, smtp.daemon_threads = [], True
        threading.Thread(target=smtp.serve_forever, args=[0.02], daemon=True).start()
        mail = {
            "address": "{}:{}".format(*smtp.server_address),
            "host": "mail.clinic.test",
            "port": 25,
            "label": [],
        }
        app = {
            "command": [
                sys.executable,
                "-m",
                "gunicorn",
                "--bind",
                "127.0.0.1:{port}",
                "labs_site:application",
            ],
            "dir": "apps",
            "env": {"DATABASE_PASSWORD": ppce.write_secret("db.secret", "old\n")},
            "uses": ["labs", "mail"],
            "ready": "/version",
        }
        job = {
            "app": "app",
            "user": "alice",
            "command": [sys.executable, "labs_site.py", "remind"],
            "every": "2s",
        }
        ppce.serve({"app": app}, services={"labs": upstream.service(), "mail": mail}, jobs={"nightly": job})
        assert (
            ppce.ask("app", "/results").text == "results"
            and upstream.seen[0]["Authorization"] == f"Bearer {KEY}"
        )
        assert any("Your results" in text for text in smtp.mail)
        until(lambda: any("Reminder" in text for text in smtp.mail), 60)
        entries = ppce.listing("audit", "list")
        assert {"job", "connect"} <= {
            row["action"] for row in entries if row.get("operator") == "job nightly"
        }

        code = ppce.folder / "apps/labs_site.py"
        with load(ppce, "app", "/version") as answers:
            code.write_text(code.read_text().replace("VERSION = 1", "VERSION = 22"))
            ppce.run("restart", "app")
            until(lambda: all(each[-1].text == "22 old" for each in answers.values()), 60)
            ppce.write_secret("db.secret", "new\n")
            ppce.run("reload")
            until(lambda: all(each[-1].text == "22 new" for each in answers.values()), 60)
        assert {answer.text for each in answers.values() for answer in each} == {"1 old", "22 old", "22 new"}
        smtp.shutdown()


def test_the_portal_shows_a_user_her_refusals_and_lets_an_admin_restart(clinic, echo, new_page):
    services = {"log": {"address": echo.address, "port": 514, "label": []}}
    clinic.staffed({"app": probe(uses=["log"], **READS)}, services=services).set_password("alice")
    clinic.read("sessions/alice/one")
    assert clinic.inside(TALK + "result = talk(dial(514), 'hers')") == ""
    hers, admins, old = new_page(), new_page(), clinic.ask("app").instance
    sign_in(hers, clinic.url(None), "alice")
    expect(hers.get_by_text("the destination may not, with the tag")).to_be_visible()
    sign_in(admins, clinic.url(None), "ada")
    admins.get_by_role("link", name="Live").click()
    expect(admins.get_by_text("MiB").first).to_be_visible()
    admins.get_by_role("button", name="Restart").click()
    until(lambda: not clinic.ps(id=old))
