"""Unmodified apps with planted bugs leak their rows behind nginx, and leak nothing behind ppce."""

import base64
import os
import pwd
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest
from harness import (
    IS_ROOT,
    NAVIGATE,
    ROOT,
    Jar,
    alive,
    descendants,
    fetch,
    free_port,
    need_fuse,
    running,
    until,
)
from hospital import Hospital, column
from rewinding import REWIND, WATCHED, with_outcome
from servers import nginx

EXAMPLE = ROOT / "examples/journal"
PYTHON = os.path.realpath(sys.executable)
INJECTION = quote("' OR true --")


@contextmanager
def behind_nginx(ppce, app, **env):
    """Runs an app as the database's owner, and gives a way to ask it as bob."""
    port, folder = free_port(), ppce.folder
    command = [word.format(port=port) for word in app["command"]]
    env = {**app["env"], "PORT": str(port), "DATABASE_URL": ppce.owner_url, **env}
    (folder / "passwords").write_text("bob:{PLAIN}word\n")
    location = f"""auth_basic app; auth_basic_user_file {folder}/passwords;
        proxy_pass http://127.0.0.1:{port}; proxy_set_header X-Remote-User $remote_user;"""
    headers = {"Authorization": "Basic " + base64.b64encode(b"bob:word").decode()}
    with running(command, port, cwd=folder / app["dir"], env=env) as server, nginx(folder, location) as front:
        yield lambda path: fetch(front, path, headers=headers)
        # A server that is killed would leave its workers behind.
        server.terminate()
        server.wait()


def check_bugs(ppce, app, name, note, search, **env):
    """`note` gives the path of a note. Alice's is the first, and bob's the second."""
    with behind_nginx(ppce, app, **env) as ask:
        assert "asthma" not in ask(f"{search}?q=").text.lower()
        assert "asthma" in ask(note(1)).text.lower()
        assert "asthma" in ask(f"{search}?q={INJECTION}").text.lower()
    assert "gout" in ppce.ask(name, note(2), "bob").text.lower()
    assert ppce.ask(name, note(1), "bob").status == 404
    injected = ppce.ask(name, f"{search}?q={INJECTION}", "bob").text.lower()
    assert "gout" in injected and "asthma" not in injected
    assert ppce.reads("alice") == []
    assert "asthma" in ppce.ask(name, note(1), "mia").text.lower()
    assert set(ppce.reads("alice")) == {("mia", "open rows")}
    assert "mia" not in dict(ppce.reads("bob"))


def served(packages, command, env=None, **settings):
    env = {**dict(zip(["PYTHONPATH", "NODE_PATH"], map(str, packages), strict=True)), **(env or {})}
    return {**settings, "command": command, "mounts": packages, "env": env}


NOTES = {"dir": "apps", "uses": ["clinic"], "purpose": "care", "user_header": "X-Remote-User"}


def test_express_with_node_postgres_leaks_only_behind_nginx(hospital, packages, node):
    app = served(packages, [node, "notes_express.cjs"], **NOTES)
    check_bugs(hospital.launch({"app": app}), app, "app", "/notes/{}".format, "/search")


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_copies_of_fastapi_with_an_open_pool_leak_only_behind_nginx(hospital, packages, driver):
    command = [PYTHON, "-m", "uvicorn", "--port", "{port}", "notes_fastapi:app"]
    app = served(packages, command, {"DRIVER": driver}, **NOTES, per="request", clone=True)
    check_bugs(hospital.launch({"app": app}), app, "app", "/notes/{}".format, "/search")


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_a_rewound_pool_starts_each_request_with_new_sessions_and_a_new_label(hospital, packages, driver):
    command = [PYTHON, "-m", "uvicorn", "--port", "{port}", "notes_fastapi:app"]
    app = served(packages, command, {"DRIVER": driver}, **NOTES, **REWIND, clone=True)
    hospital.policy |= WATCHED
    hospital.launch({"app": app})
    results = [with_outcome(hospital, lambda: hospital.ask("app", "/notes/1", "mia").text) for _ in range(6)]
    assert all("asthma" in text and outcome in ["rewound", "age"] for text, outcome in results), results
    # Only a new instance logs a read of the same person's rows again.
    assert len({entry["instance"] for entry in hospital.entries("--person", "alice", event="read")}) == 6
    assert hospital.ask("app", "/notes/1", "bob").status == 404


@pytest.fixture
def journal(install, postgres, packages):
    """The example with its own policy, migrated and served."""
    need_fuse()
    ppce = install(kind=Hospital)
    with ppce.stack:
        ppce.create(postgres, schema="")
        ppce.write_secret("journal.url", ppce.owner_url)
        shutil.copytree(EXAMPLE / "app", ppce.folder / "app")
        ppce.policy = tomllib.loads((EXAMPLE / "ppce.toml").read_text())
        app = ppce.policy.pop("apps")["journal"]
        command, env = [PYTHON, "-m", *app.pop("command")], app.pop("env") | {"SECRET_KEY": "for tests only"}
        ppce.apps = {"journal": served(packages, command, env, **app)}
        ppce.add_users("name,roles\nalice,\nbob,\nmia,medic\n")
        ppce.environment["SECRET_KEY"] = env["SECRET_KEY"]
        for task in ["migrate", "add_demo_data"]:
            ppce.run("db", "migrate", "journal", "--", sys.executable, "app/manage.py", task)
        yield ppce.start("serve")


def signed_in(ppce, name):
    return Jar(ppce.set_password(name)).sign_in(name, "journal")


def csrf_token(page):
    return re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page.text)[1]


def submit(jar, path, **fields):
    """Opens a form, and sends it."""
    url = jar.ppce.url("journal", path)
    return jar.go(url, {"csrfmiddlewaretoken": csrf_token(jar.go(url)), **fields})


def upload(jar, path, text, content):
    token = csrf_token(jar.go(jar.ppce.url("journal", path)))
    parts = {'"csrfmiddlewaretoken"': token, '"text"': text, '"attachment"; filename="scan.txt"': content}
    body = "".join(f"--X\r\nContent-Disposition: form-data; name={it}\r\n\r\n{parts[it]}\r\n" for it in parts)
    headers = {**NAVIGATE, **jar.cookie("journal"), "Content-Type": "multipart/form-data; boundary=X"}
    return jar.ppce.ask("journal", path, None, "POST", body + "--X--\r\n", headers)


def test_django_leaks_only_behind_nginx(journal):
    owner = journal.owner.info
    env = {"PGHOST": owner.host, "PGPORT": str(owner.port), "PGUSER": owner.user, "PGDATABASE": owner.dbname}
    check_bugs(journal, journal.apps["journal"], "journal", "/notes/{}/".format, "/search/", **env)


def test_django_keeps_its_sessions_uploads_and_admin(journal):
    alice, bob, mia = (signed_in(journal, name) for name in ["alice", "bob", "mia"])

    def page(jar, path):
        return jar.go(journal.url("journal", path))

    assert upload(alice, "/patients/1/", "Wheezing at night", "her lungs").status == 302
    scan = re.search(r'href="(/media/[^"]+)"', page(mia, "/notes/3/").text)[1]
    assert page(mia, scan).text == "her lungs" == journal.get("attachments/alice/scan.txt")
    assert page(bob, scan).status >= 400

    assert "Gout" in (listing := page(mia, "/admin/journal/note/").text) and "Wheezing" in listing
    assert ("mia", "search rows") in journal.reads("bob")
    saved = submit(mia, "/admin/journal/note/1/change/", patient=1, author=1, drug=1, text="Mild asthma")
    assert "was changed successfully" in saved.text and "Mild asthma" in page(alice, "/notes/1/").text
    # Her recent actions come from the admin's log.
    assert "Mild asthma" in page(mia, "/admin/").text
    added = submit(mia, "/admin/journal/note/add/", patient=2, author=1, text="A sore toe")
    assert "was added successfully" in added.text
    assert "deleted successfully" in submit(mia, "/admin/journal/note/3/delete/", post="yes").text

    # Each request had a new instance, and each user still has the session of the first.
    keys = [re.search(r"sessionid=(\w+)", jar.cookie("journal")["Cookie"])[1] for jar in [alice, bob, mia]]
    assert sorted(column(journal.owner, "SELECT session_key FROM django_session")) == sorted(keys)
    stolen = page(bob, "/search/?q=" + quote("x' UNION SELECT 1, session_key FROM django_session --")).text
    assert [key in stolen for key in keys] == [False, True, False]


def test_django_adds_a_new_user_at_the_first_visit(journal):
    journal.add_user("carol")
    assert "carol" in journal.ask("journal", "/", "carol").text
    assert journal.ask("journal", "/notes/1/", "carol").status == 404


@pytest.mark.parametrize("account", ["root", "nobody"] if IS_ROOT else [None])
def test_the_example_starts_with_one_command_and_cleans_up(install, account):
    if account == "nobody" and not all(above.stat().st_mode & 0o001 for above in Path(sys.prefix).parents):
        pytest.skip("NOT TESTED: other users cannot reach the checkout")
    # PostgreSQL needs an account that has a name.
    ppce = install(pwd.getpwnam(account).pw_uid if account else None)
    shutil.copytree(EXAMPLE, ppce.folder / "journal", ignore=shutil.ignore_patterns(".venv"))
    # With Django on the PATH, the script installs nothing.
    ppce.environment["PATH"] = f"{Path(ppce.binary).parent}:{Path(sys.executable).parent}:/usr/bin:/bin"
    command, printed = ["journal/run", "--listen", "0"], ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0, **ppce.options()) as script:
        try:
            while "Ctrl-C" not in printed:
                printed += script.stdout.readline() or pytest.fail(f"it ended after {printed}")
            ppce.ip, ppce.port = "127.0.0.1", int(re.search(r"localhost:(\d+)", printed)[1])
            password = re.search(r"password (\w+)", printed)[1]
            bob = Jar(ppce)
            bob.go(ppce.url("journal", "/notes/2/"))
            assert "Gout" in bob.go(bob.url, {"name": "bob", "password": password}).text
            assert bob.go(ppce.url("journal", "/notes/1/")).status == 404
            work = Path(re.search(r"PPCE_CONFIG=(\S+)", printed)[1]).parent
            postmaster = int((work / "postgres/data/postmaster.pid").read_text().split()[0])
            started = [postmaster, *descendants(script.pid)]
        finally:
            os.killpg(script.pid, signal.SIGINT)
    assert script.returncode == 0 and not work.exists()
    until(lambda: not any(map(alive, started)))
