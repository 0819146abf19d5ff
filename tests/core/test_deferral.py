"""An app with /data does not wait for the disk at each file. What it sends waits instead."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from clinic import ALL
from harness import TALK, need_fuse, probe, until

READ = "secret = open('/data/sessions/alice/one').read()"
WRITE = "open('/data/sessions/alice/new', 'w').write('x')"
API = "import urllib.request as r; r.urlopen(r.Request(os.environ['PPCE_URL'] + {!r}, {!r}, method={!r}))"


@pytest.fixture
def served(clinic, echo):
    def serve(**settings):
        need_fuse()
        services = {
            "echo": {"address": echo.address, "port": 7000, "label": ["internal"], "holds": ["training"]}
        }
        app = probe(files=True, uses=["echo"], calls=["callee"], **ALL, **settings)
        clinic.open({"app": app, "callee": probe(uses=["echo"])}, services=services)
        clinic.inside("os.stat('/data/sessions/alice/one')")
        return clinic

    return serve


@contextmanager
def stalled_log(clinic):
    with closing(sqlite3.connect(clinic.folder / "state/audit.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def while_stalled(clinic, code, has_left=lambda: False):
    """Runs the code while the audit log cannot be written. Returns whether the code got to its end meanwhile."""
    with ThreadPoolExecutor() as pool:
        with stalled_log(clinic):
            response = pool.submit(clinic.inside, f"import time\n{code}\nresult = time.time()")
            time.sleep(1)
            assert not response.done() and not has_left()
            released = time.time()
        return response.result() < released


@pytest.mark.both_relays
@pytest.mark.parametrize("code", [READ, WRITE], ids=["read", "write"])
def test_the_app_goes_on_and_its_response_waits_for_the_entry(served, code):
    clinic = served()
    assert while_stalled(clinic, code) == (clinic.relay == "shared")
    clinic.process.kill()
    assert len(clinic.entries(action="get" if code == READ else "put", user="alice")) == 1


@pytest.mark.parametrize(
    "send",
    [
        TALK + "talk(dial(7000), secret)",
        API.format("/call/callee/run", f"import socket\n{TALK}talk(dial(7000), 'secret')".encode(), "POST"),
    ],
    ids=["service", "callee"],
)
def test_nothing_reaches_a_service_before_the_read_is_logged(served, echo, send):
    while_stalled(served(), f"{READ}\n{send}", lambda: echo.heard)
    assert b"secret" in echo.heard


def test_nothing_is_stored_before_the_read_is_logged(served):
    clinic = served()

    def is_stored():
        with closing(sqlite3.connect(clinic.folder / "state/ppce.db")) as db:
            return db.execute("SELECT 1 FROM records WHERE key = 'new'").fetchall()

    while_stalled(
        clinic, f"{READ}\nwith open('/data/sessions/alice/new', 'w') as file: file.write(secret)", is_stored
    )
    assert is_stored()


@pytest.mark.parametrize("path", ["/data/sessions/alice/new", "/data/sessions/alice"])
def test_fsync_waits_for_what_an_earlier_close_has_saved(served, path):
    assert not while_stalled(served(), f"{WRITE}\nos.fsync(os.open({path!r}, os.O_RDONLY))")


def test_an_app_with_a_home_waits_at_the_read(served):
    assert not while_stalled(served(home=True), READ)


def test_a_write_that_outlives_a_crash_has_its_entry(served):
    clinic = served()
    with ThreadPoolExecutor() as pool, stalled_log(clinic):
        response = pool.submit(clinic.inside, WRITE)
        with closing(sqlite3.connect(clinic.folder / "state/ppce.db")) as db:
            until(lambda: db.execute("SELECT 1 FROM records WHERE key = 'new'").fetchall())
        clinic.process.kill()
        assert response.exception()
    assert clinic.get("sessions/alice/new") == "x"
    assert [entry["target"] for entry in clinic.entries(action="put")] == ["sessions/alice/new"]


def test_a_write_is_logged_soon_even_if_the_app_sends_nothing(served):
    clinic = served()
    clinic.inside(f"import threading; threading.Timer(0.2, lambda: {WRITE}).start()")
    with closing(sqlite3.connect(clinic.folder / "state/audit.db")) as db:
        until(lambda: db.execute("SELECT 1 FROM entries WHERE line LIKE '%alice/new%'").fetchall())


@pytest.mark.both_relays
def test_no_response_leaves_while_the_log_is_broken(served):
    clinic = served()
    clinic.sql("ALTER TABLE entries RENAME TO broken", log=True)
    responses = [
        clinic.ask("app", "/run", "alice", "POST", f"{READ}; result = secret".encode()) for _ in range(2)
    ]
    assert all("secret" not in response.text for response in responses)
    assert clinic.relay != "shared" or (responses[0].status == 503 and "audit log" in responses[0].text)
    clinic.sql("ALTER TABLE broken RENAME TO entries", log=True)
    until(lambda: clinic.inside(f"{READ}; result = secret") == "secret of sessions/alice")


def test_at_most_one_write_is_stored_while_the_log_is_broken(served):
    clinic = served()
    clinic.sql("ALTER TABLE entries RENAME TO broken", log=True)
    for name in ["a", "b", "c"]:
        code = f"with open('/data/sessions/alice/{name}', 'w') as file: file.write('x')"
        clinic.ask("app", "/run", "alice", "POST", code.encode())
    with closing(sqlite3.connect(clinic.folder / "state/ppce.db")) as db:
        assert db.execute("SELECT key FROM records WHERE key IN ('b', 'c')").fetchall() == []


def test_entries_are_not_repeated_while_the_database_cannot_commit(served):
    clinic = served()
    # A deferred foreign key fails only at the commit, after the entries have gone to the log.
    clinic.sql("""
        CREATE TABLE trap (user REFERENCES users DEFERRABLE INITIALLY DEFERRED);
        CREATE TRIGGER trap AFTER DELETE ON unlogged BEGIN INSERT INTO trap VALUES (-1); END""")
    assert clinic.ask("app", "/run", "alice", "POST", WRITE.encode()).status == 503
    time.sleep(1)
    clinic.sql("DROP TRIGGER trap")
    until(lambda: clinic.ask("app").status == 200)
    assert len(clinic.entries(action="put")) == 1
