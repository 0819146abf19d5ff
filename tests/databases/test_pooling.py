"""Few server connections serve many instances, and nothing passes between them. Copies continue sessions."""

import threading
import time

import psycopg
import pytest
from harness import copied, probe, until
from hospital import TUNNEL, Hospital, column, refused

CLIENT = "import psycopg\n"


def with_psycopg(packages, settings):
    return {**settings, "uses": ["clinic"], "purpose": "care", "mounts": [packages[0]]} | {
        "env": {**settings.get("env", {}), "PYTHONPATH": packages[0]}
    }


@pytest.mark.both_versions
def test_no_session_state_passes_between_instances(hospital):
    hospital.settings["max_connections"] = 2
    hospital.launch()
    alice, bob = hospital.session("alice", application_name="hers"), hospital.session("bob")
    before = bob.execute("SHOW ALL").fetchall()
    alice.execute(
        "SET TIME ZONE 'Asia/Tokyo'; PREPARE p AS SELECT body FROM note; SELECT nextval('note_id_seq')"
    )
    assert column(alice, "SELECT pg_backend_pid()") == column(bob, "SELECT pg_backend_pid()")
    assert bob.execute("SHOW ALL").fetchall() == before
    refused(bob, "EXECUTE p", code="26000")
    refused(bob, "SELECT lastval()", code="55000")
    alice.execute("SET app.asthma = 'yes'")
    assert column(bob, "SELECT current_setting('app.asthma', true)") == [None]
    assert column(alice, "EXECUTE p") == ["alice has asthma"]
    settings = (
        "SELECT current_setting(name) FROM unnest(ARRAY['TimeZone', 'app.asthma', 'application_name']) name"
    )
    assert column(alice, settings) == ["Asia/Tokyo", "yes", "hers"]
    alice.execute("DISCARD ALL")
    assert column(bob, "SELECT body FROM note") == ["bob has gout"] and column(alice, settings)[2] == "hers"
    alice.execute("RESET ALL")
    assert column(alice, "SELECT body FROM note") == ["alice has asthma"]


def test_idle_sessions_and_idle_read_transactions_hold_no_connection(hospital):
    hospital.settings["max_connections"] = 3
    hospital.launch()
    sessions = [(name, hospital.session(name, autocommit=False)) for name in ["alice", "bob"] * 10]
    for _ in range(2):
        for name, session in sessions:
            assert column(session, "SELECT left(body, 3) FROM note") == [name[:3]]
            assert session.info.transaction_status == psycopg.pq.TransactionStatus.INTRANS
    assert hospital.backends() <= 3
    sessions[0][1].execute("UPDATE note SET body = 'undone'")
    sessions[0][1].rollback()
    assert "undone" not in column(hospital.owner, "SELECT body FROM note")


def test_a_held_cursor_pins_its_connection_until_it_is_closed_or_others_wait_too_long(hospital):
    hospital.settings["max_connections"] = 2
    hospital.launch()
    mia, bob = hospital.session("mia"), hospital.session("bob")
    mia.execute("DECLARE c CURSOR WITH HOLD FOR SELECT body FROM note ORDER BY id")
    assert hospital.reads("bob") == [("mia", "search rows")]
    seen = []
    waiting = threading.Thread(target=lambda: seen.append(refused(bob, "FETCH c", code="34000")))
    waiting.start()
    assert column(mia, "FETCH ALL c") == ["alice has asthma", "bob has gout"] and not seen
    mia.execute("CLOSE c")
    waiting.join()
    mia.execute("DECLARE c CURSOR WITH HOLD FOR SELECT 1")
    assert seen and column(bob, "SELECT body FROM note") == ["bob has gout"]
    with pytest.raises(psycopg.Error, match="idle for too long"):
        mia.execute("FETCH c")


def test_one_user_cannot_take_every_connection(hospital):
    hospital.settings["max_connections"] = 7
    hospital.launch()
    for _ in range(5):
        hospital.session("alice").execute("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT 1")
    sixth = hospital.session("alice")
    threading.Thread(
        target=lambda: pytest.raises(psycopg.Error, sixth.execute, "SELECT pg_sleep(60)"), daemon=True
    ).start()
    until(lambda: sixth.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE)
    bob = hospital.session("bob")
    assert column(bob, "SELECT body FROM note") == ["bob has gout"]
    state = "SELECT count(*) FROM pg_stat_activity WHERE datname = :name AND state = 'idle in transaction'"
    with hospital.server.connect() as db:
        assert db.run(state, name=hospital.name) == [[5]]
    hospital.stop()


def test_an_instance_that_ends_takes_its_statement_and_its_transaction_with_it(hospital):
    alice = hospital.launch().session("alice")
    alice.execute("BEGIN; UPDATE note SET body = 'undone'")
    threading.Thread(
        target=lambda: pytest.raises(psycopg.Error, alice.execute, "SELECT pg_sleep(60)"), daemon=True
    ).start()
    running = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    with hospital.server.connect() as db:
        until(lambda: db.run(running) == [[1]])
        hospital.run("user", "remove", "alice")
        until(lambda: db.run(running) == [[0]])
    assert "undone" not in column(hospital.owner, "SELECT body FROM note")


@pytest.mark.both_relays
def test_each_copy_continues_the_templates_sessions_as_its_own_user(hospital, packages):
    setup = """import builtins, psycopg
builtins.db = psycopg.connect(autocommit=True, prepare_threshold=0)
builtins.reading = psycopg.connect()
db.execute("SET TIME ZONE 'Asia/Tokyo'")
reading.execute("SELECT 1")
builtins.at_start = [db.execute(f"SELECT * FROM {name}").fetchall() for name in ["drug", "note", "auth_user", "rota"]]
"""
    hospital.launch({"app": with_psycopg(packages, copied(setup, per="request"))})
    code = """result = [at_start, [row[3] for row in db.execute("SELECT * FROM note")],
        db.execute("SHOW TimeZone").fetchone()[0], reading.execute("SELECT count(*) FROM note").fetchone()[0]]"""
    for user, note in [("alice", "alice has asthma"), ("bob", "bob has gout")] * 2:
        assert hospital.inside(code, user) == [[[[1, "aspirin"]], [], [], []], [note], "Asia/Tokyo", 1]


def test_a_copy_that_was_made_during_a_migration_works_afterwards(hospital, packages):
    setup = "import builtins, psycopg; builtins.db = psycopg.connect(autocommit=True)"
    hospital.launch({"app": with_psycopg(packages, copied(setup, per="request", spares=1))})
    code = """try: result = db.execute("SELECT body FROM note").fetchall()
except Exception as error: result = error.sqlstate"""
    assert hospital.inside(code, "bob") == [["bob has gout"]]
    hospital.owner.execute("UPDATE ppce_rls.installation SET state = 'migrating'")
    until(lambda: hospital.inside(code, "bob") == "57P03")
    until(lambda: hospital.ps(state="spare"))
    # The spare connects meanwhile.
    time.sleep(0.5)
    hospital.run("db", "apply", "clinic")
    assert [hospital.inside(code, "bob") for _ in range(4)] == [[["bob has gout"]]] * 4


def test_a_spare_reads_only_what_the_apps_label_covers_and_writes_nothing(hospital, packages):
    setup = """import builtins, psycopg
builtins.db = psycopg.connect(autocommit=True)
builtins.at_start = [db.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in ["rota", "note", "session"]]
try:
    db.execute("INSERT INTO session VALUES ('shared', 'x')")
except psycopg.errors.InsufficientPrivilege as error:
    at_start.append(str(error))
"""
    settings = {**copied(setup), "clone": False, "spares": 1, "label": ["confidential"]}
    hospital.launch({"app": with_psycopg(packages, settings)})
    until(lambda: hospital.ps(state="spare"))
    *counts, error = hospital.inside("result = at_start", "mia")
    assert counts == [1, 0, 0] and "no user yet" in error
    assert hospital.inside("result = db.execute('SELECT count(*) FROM note').fetchone()", "mia") == [2]


def test_a_template_with_an_open_cursor_is_refused(hospital, packages):
    setup = "import builtins, psycopg\nbuiltins.db = psycopg.connect()\ndb.execute('DECLARE c CURSOR FOR SELECT 1')"
    hospital.launch({"app": with_psycopg(packages, copied(setup))})
    until(lambda: "in the middle of a statement, a transaction or a cursor" in hospital.log(), 30)


def test_the_databases_own_address_works_and_leads_to_the_endpoint(hospital, packages):
    hospital.launch({"app": with_psycopg(packages, probe())})
    code = f"""{CLIENT}result = psycopg.connect({hospital.owner_url!r}).execute("SELECT body FROM note").fetchall()"""
    assert hospital.inside(code, "bob") == [["bob has gout"]]


def test_the_nodes_of_a_cluster_share_links_rights_and_the_trail(nodes, postgres):
    front, back = nodes.add(Hospital, capacity=0), nodes.add(Hospital)
    with front.stack:
        front.create(postgres).add_users()
        back.policy = front.policy
        back.write_secret("clinic.url", front.owner_url)
        back.write({"app": TUNNEL})
        front.apply({"app": TUNNEL})
        # `create` has given the node the name of its database.
        front.name = "a"
        nodes.start()
        front.run("relation", "add", "tom", "carer", "alice")
        tom = front.session("tom")
        tom.execute("INSERT INTO auth_user (username) VALUES ('tom')")
        tom.execute("BEGIN; DECLARE c CURSOR FOR SELECT body FROM note")
        assert column(tom, "FETCH 1 c") == ["alice has asthma"] and front.ps(user="tom")[0]["node"] == "b"
        assert front.reads("alice") == [("tom", "open rows")]
        front.run("relation", "remove", "tom", "carer", "alice")
        with pytest.raises(psycopg.OperationalError):
            tom.execute("FETCH 1 c")
        front.run("db", "migrate", "clinic", "--", "true")
        assert column(front.session("tom"), "SELECT count(*) FROM note") == [0]
