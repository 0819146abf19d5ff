"""Unmodified drivers work through the endpoint, and each gets only its user's rows."""

import asyncio
import io
import os
import select
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import psycopg
import pytest
from harness import ROOT, need, program, until
from hospital import column, refused

pytestmark = pytest.mark.both_versions
DRIVERS = ROOT / "tests/apps/drivers"
JDBC = Path("/usr/share/java/postgresql.jar")
KEYS = {"alice": 1, "bob": 2}
NOTE = {1: "alice has asthma", 2: "bob has gout"}
NOTES = "SELECT body FROM note ORDER BY id"
ADD = "INSERT INTO note (patient_id, body) VALUES (%s, %s)"
SLEEP = "SELECT pg_sleep(600)"
READINGS = """
CREATE TYPE mood AS ENUM ('calm', 'tense');
CREATE TYPE pressure AS (high integer, low integer);
CREATE TABLE reading (
    id serial PRIMARY KEY, patient_id integer REFERENCES auth_user, mood mood DEFAULT 'calm',
    moods mood[] DEFAULT '{calm,tense}', pressure pressure DEFAULT (120, 80), data bytea);
INSERT INTO reading (patient_id) SELECT 1 + n % 2 FROM generate_series(1, 4000) AS n;
COMMENT ON COLUMN note.body IS 'What the medic wrote';
"""
# What the programs in tests/apps/drivers print for the steps that they share.
STEPS = {
    "prepare": "{note}",
    "named": "{note}",
    "setting": "{key}",
    "refused": "42501,{note}",
    "savepoint": "42501,kept",
    "large": "true",
}
BATCHES = {"batch": "ok,600", "refused batch": "42501,0"}


def launch(hospital):
    reading = {"label": ["medical"], "person": "patient_id", "write": ["self"]}
    return hospital.launch(change=READINGS, reading=reading)


@pytest.fixture
def roomy(hospital):
    return launch(hospital)


@pytest.fixture
def cramped(hospital):
    """It has one pooled connection, which is reset whenever another session takes it."""
    hospital.settings["max_connections"] = 2
    return launch(hospital)


@pytest.fixture(params=["roomy", "cramped"])
def either(request, hospital):
    return request.getfixturevalue(request.param)


def sessions(hospital, **options):
    return {key: hospital.session(user, **options) for user, key in KEYS.items()}


def added(hospital):
    return column(hospital.owner, "SELECT body FROM note WHERE id > 3 ORDER BY id")


def is_sleeping(hospital):
    with hospital.server.connect() as db:
        sleepers = "SELECT 1 FROM pg_stat_activity WHERE datname = :name AND wait_event = 'PgSleep'"
        return db.run(sleepers, name=hospital.name)


def check_program(hospital, command, steps, url_for=None, **env):
    """Runs a program as Alice and Bob, tells it when to cancel, and compares what it prints with `steps`."""
    command = [*command, *map(url_for or hospital.url_for, KEYS)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, env=os.environ | env, **pipes) as process:
        try:
            until(lambda: process.poll() is not None or is_sleeping(hospital), 90)
            output, errors = process.communicate("\n", timeout=30)
        finally:
            process.kill()
    assert process.returncode == 0, output + errors
    expected = {
        f"{key} {step}": text.format(key=key, note=note)
        for step, text in (STEPS | steps).items()
        for key, note in NOTE.items()
    }
    printed = dict(line.split(": ", 1) for line in output.splitlines())
    assert printed == expected | {"1 cancel": f"57014,{NOTE[1]}"}
    assert hospital.tags("alice") == ["medical:alice"] and hospital.tags("bob") == ["medical:bob"]


def psql_command(hospital, url, *commands):
    options = [word for command in commands for word in ["--command", command]]
    return [f"{hospital.server.programs}/psql", "-XAtq", "--set=VERBOSITY=sqlstate", *options, url]


def psql(hospital, url, *commands):
    """The lines of its output and its errors."""
    command = psql_command(hospital, url, *commands)
    done = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=60)
    return done.stdout.splitlines()


def test_psql_queries_and_copies_its_users_rows(roomy, tmp_path):
    for user, key in KEYS.items():
        assert psql(
            roomy,
            roomy.url_for(user),
            f"{NOTES}; SELECT ';' -- ;",
            rf"\copy note (body) to '{tmp_path / user}' csv header",
            r"\copy (SELECT DISTINCT patient_id FROM reading) to stdout",
            f"INSERT INTO note (patient_id) VALUES ({3 - key})",
            r"\set FETCH_COUNT 700",
            "SELECT patient_id FROM reading",
        ) == [NOTE[key], ";", str(key), "ERROR:  42501", *[str(key)] * 2000]
        assert (tmp_path / user).read_text() == f"body\n{NOTE[key]}\n"


def test_psql_describes_the_schema_as_it_does_for_the_owner(roomy):
    commands = [
        r"\d",
        r"\dt",
        r"\d note",
        r"\d+ note",
        r"\d+ reading",
        r"\d note_pkey",
        r"\di",
        r"\dT+",
        r"\dn",
    ]
    for command in commands:
        direct = psql(roomy, roomy.owner_url, r"\t off", command)
        assert len(direct) > 2 and psql(roomy, roomy.url_for("bob"), r"\t off", command) == direct
    assert roomy.tags("bob") == []


def test_psql_goes_on_after_a_refusal_with_on_error_rollback(roomy):
    inserts = [f"INSERT INTO note (patient_id, body) VALUES ({key}, 'of {key}')" for key in [1, 2, 1]]
    commands = [r"\set ON_ERROR_ROLLBACK on", "BEGIN", *inserts, "COMMIT"]
    assert psql(roomy, roomy.url_for("alice"), *commands) == ["ERROR:  42501"]
    assert added(roomy) == ["of 1", "of 1"]


def test_psql_cancels_a_statement_when_it_is_interrupted(cramped):
    command = psql_command(cramped, cramped.url_for("alice"), SLEEP)
    with subprocess.Popen(command, text=True, stderr=subprocess.PIPE) as process:
        try:
            until(lambda: is_sleeping(cramped))
            process.send_signal(signal.SIGINT)
            assert "57014" in process.communicate(timeout=30)[1]
        finally:
            process.kill()


def test_psycopg_keeps_each_sessions_prepared_statements(either):
    users = sessions(either, prepare_threshold=0)
    for key, db in users.items():
        db.execute(f"PREPARE mine (integer) AS SELECT body, {key} FROM note WHERE id < $1", prepare=False)
    for binary in [False, True] * 4:
        for key, db in users.items():
            # The driver gives both users' statements the same name.
            named = db.execute(f"SELECT body, {key} FROM note WHERE id < %s", [9], binary=binary)
            assert named.fetchall() == [(NOTE[key], key)] == db.execute("EXECUTE mine (9)").fetchall()
            assert db.execute("SELECT body FROM note WHERE id < %s", [9], prepare=False).fetchall() == [
                (NOTE[key],)
            ]
    alice, bob = users.values()
    refused(alice, "PREPARE mine AS SELECT 1", code="42P05")
    alice.execute("DEALLOCATE mine")
    assert column(bob, "EXECUTE mine (9)") == [NOTE[2]]
    refused(alice, "EXECUTE mine (9)", code="26000")
    bob.execute("DEALLOCATE ALL")
    assert column(alice, NOTES) == [NOTE[1]]
    refused(bob, "EXECUTE mine (9)", code="26000")


def test_psycopg_keeps_each_sessions_settings(either):
    alice = either.session("alice", application_name="journal", options="-c statement_timeout=71s")
    bob = either.session("bob")
    show = """SELECT current_setting('TimeZone'), current_setting('statement_timeout'),
        coalesce(current_setting('app.tenant', true), ''), current_setting('work_mem')"""
    zone, timeout, _, memory = default = bob.execute(show).fetchone()
    alice.execute("SET TIME ZONE 'Asia/Tokyo'")
    alice.execute("SELECT set_config('app.tenant', %s, false)", ["north"])
    with alice.transaction():
        alice.execute("SET LOCAL work_mem = '7MB'")
        assert column(alice, "SHOW work_mem") == ["7MB"]
    with alice.transaction(force_rollback=True):
        alice.execute("SET TIME ZONE 'Europe/Oslo'")
    assert bob.execute(show).fetchone() == default and timeout == "0"
    assert alice.execute(show).fetchone() == ("Asia/Tokyo", "71s", "north", memory)
    assert [db.info.parameter_status("TimeZone") for db in [alice, bob]] == ["Asia/Tokyo", zone]
    assert column(alice, "SHOW application_name") == ["journal"]


def test_a_reset_restores_the_settings_that_the_session_started_with(cramped):
    alice, bob = cramped.session("alice", options="-c lock_timeout=71s"), cramped.session("bob")
    for reset in ["RESET ALL", "DISCARD ALL", "RESET lock_timeout", "SET lock_timeout TO DEFAULT"]:
        alice.execute("SET lock_timeout = '72s'")
        assert column(bob, NOTES) == [NOTE[2]]
        alice.execute(reset)
        assert column(alice, NOTES) == [NOTE[1]] and column(bob, NOTES) == [NOTE[2]]
        assert column(alice, "SHOW lock_timeout") == ["71s"], reset


def test_psycopg_has_transactions_and_savepoints(either):
    for key, db in sessions(either, autocommit=False).items():
        db.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        db.execute(ADD, [key, "rolled back"])
        db.rollback()
        db.execute(ADD, [key, f"before {key}"])
        with db.transaction(force_rollback=True):
            db.execute(ADD, [key, "undone"])
        with pytest.raises(psycopg.errors.InsufficientPrivilege), db.transaction():
            db.execute(ADD, [3 - key, "forged"])
        db.execute(ADD, [key, f"after {key}"])
        assert column(db, "SHOW transaction_isolation") == ["serializable"]
        assert column(db, NOTES) == [NOTE[key], f"before {key}", f"after {key}"]
        db.commit()
    assert added(either) == ["before 1", "after 1", "before 2", "after 2"]


def test_psycopg_has_cursors_that_scroll_and_that_outlast_a_transaction(either):
    for key, db in sessions(either).items():
        with db.transaction(), db.cursor("plain", scrollable=True) as cursor:
            cursor.execute("SELECT patient_id FROM reading WHERE id > %s", [0])
            assert list(cursor) == [(key,)] * 2000
            cursor.scroll(1990, "absolute")
            assert cursor.fetchall() == [(key,)] * 10
        with db.cursor("held", withhold=True) as cursor:
            cursor.execute("SELECT patient_id FROM reading")
            assert cursor.fetchmany(500) == [(key,)] * 500
            refused(db, ADD, parameters=[3 - key, "forged"])
            db.execute(ADD, [key, "meanwhile"])
            assert cursor.fetchall() == [(key,)] * 1500
        refused(db, "FETCH held", code="34000")


@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("SELECT 1 / (id - id) FROM note", "22012"),
        ("SELEC 1", "42601"),
        ("SELECT * FROM payroll", "42501"),
        ("INSERT INTO note (patient_id) VALUES (2)", "42501"),
    ],
    ids=["error", "syntax", "closed table", "refused write"],
)
def test_an_error_in_a_pipeline_undoes_and_skips_all_between_two_syncs(cramped, statement, code):
    alice, bob = sessions(cramped).values()
    link, status = alice.pgconn, psycopg.pq.ExecStatus
    alice.execute("PREPARE add (text) AS INSERT INTO note (patient_id, body) VALUES (1, $1)")
    assert column(bob, NOTES) == [NOTE[2]]
    link.enter_pipeline_mode()
    link.send_query_prepared(b"add", [b"first"])
    link.pipeline_sync()
    link.send_query_prepared(b"add", [b"undone"])
    link.send_query_params(statement.encode(), None)
    link.send_query_prepared(b"add", [b"skipped"])
    link.send_prepare(b"skipped", NOTES.encode())
    link.pipeline_sync()
    link.send_query_prepared(b"add", [b"last"])
    link.pipeline_sync()
    seen = []
    while seen.count(status.PIPELINE_SYNC) < 3:
        # The tunnel runs in this process, so libpq must not block while it holds the interpreter's lock.
        if link.is_busy():
            assert select.select([link.socket], [], [], 30)[0]
            link.consume_input()
        elif result := link.get_result():
            seen.append((result.error_field(ord("C")) or b"").decode() or result.status)
    link.exit_pipeline_mode()
    done, sync, skipped = status.COMMAND_OK, status.PIPELINE_SYNC, status.PIPELINE_ABORTED
    assert seen == [done, sync, done, code, skipped, skipped, sync, done, sync]
    assert column(bob, NOTES) == [NOTE[2]] and column(alice, NOTES) == [NOTE[1], "first", "last"]
    refused(alice, "EXECUTE skipped", code="26000")


def test_psycopg_pipelines_many_statements(either):
    for key, db in sessions(either).items():
        db.cursor().executemany(ADD, [(key, "x" * 200)] * 3000)
        with db.pipeline():
            cursors = [db.execute("SELECT body FROM note WHERE id = %s", [1 + n % 2]) for n in range(400)]
        assert [row for cursor in cursors for row in cursor] == [(NOTE[key],)] * 200
    assert len(added(either)) == 6000


def test_psycopg_copies_out_and_is_refused_a_copy_in(either):
    for key, db in sessions(either).items():
        for form in ["text", "binary"]:
            with db.cursor().copy(f"COPY reading (patient_id) TO STDOUT (FORMAT {form})") as copy:
                copy.set_types(["integer"])
                assert list(copy.rows()) == [(key,)] * 2000
        failing = "COPY (SELECT 1 / (id / 2 - 1500) FROM reading) TO STDOUT"
        with pytest.raises(psycopg.errors.DivisionByZero), db.cursor().copy(failing) as copy:
            list(copy)
        with pytest.raises(psycopg.errors.InsufficientPrivilege), db.cursor().copy("COPY note FROM STDIN"):
            pass
        assert column(db, NOTES) == [NOTE[key]]


def test_psycopg_sends_and_gets_large_values_and_results(roomy):
    alice, bob = sessions(roomy).values()
    data, text = os.urandom(20 << 20), "å'; --" * 200_000
    alice.execute("INSERT INTO reading (patient_id, data) VALUES (1, %b)", [data])
    stored = "SELECT data FROM reading WHERE data IS NOT NULL"
    assert alice.execute(stored, binary=True).fetchall() == [(data,)] and column(bob, stored) == []
    assert psycopg.ClientCursor(bob).execute("SELECT %s FROM note", [text]).fetchall() == [(text,)]
    many = "SELECT patient_id, repeat('x', 200) FROM reading, generate_series(1, 50)"
    assert column(bob, many) == [2] * 100_000
    assert {row[0] for row in bob.cursor().stream(many, size=1000)} == {2}


def test_a_cancellation_ends_only_its_own_sessions_statement(either):
    alice, other = either.session("alice"), either.session("alice")
    assert column(other, NOTES) == [NOTE[1]]
    with ThreadPoolExecutor() as threads:
        sleeper = threads.submit(refused, alice, SLEEP, code="57014")
        try:
            until(lambda: is_sleeping(either))
            other.cancel_safe()
            assert is_sleeping(either)
        finally:
            alice.cancel_safe()
        sleeper.result()
    assert column(other, NOTES) == [NOTE[1]] == column(alice, NOTES)
    refused(alice, f"SET LOCAL statement_timeout = 50; {SLEEP}", code="57014")


def test_asyncpg_looks_up_types_and_keeps_its_statements(either):
    async def use(db, key, named):
        assert [tuple(row) for row in await named.fetch(9)] == [(NOTE[key],)]
        typed = "SELECT DISTINCT patient_id, mood, moods, pressure FROM reading WHERE mood = ANY ($1)"
        [(person, mood, moods, pressure)] = await db.fetch(typed, ["calm"])
        assert (person, mood, moods, pressure["low"]) == (key, "calm", ["calm", "tense"], 80)
        add = ADD % ("$1", "$2")
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await db.executemany(add, [(key, "undone"), (3 - key, "forged"), (key, "skipped")])
        async with db.transaction(isolation="repeatable_read"):
            await db.executemany(add, [(key, "kept")] * 2)
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                async with db.transaction():
                    await db.execute(add, 3 - key, "forged")
            rows = db.cursor("SELECT patient_id FROM reading", prefetch=700)
            assert [row[0] async for row in rows] == [key] * 2000
        assert await db.execute("DELETE FROM note WHERE id > 3") == "DELETE 2"
        copied = io.BytesIO()
        await db.copy_from_table("note", columns=["body"], output=copied)
        assert copied.getvalue().decode() == f"{NOTE[key]}\n"

    async def main():
        users = []
        for user, key in KEYS.items():
            db = await asyncpg.connect(either.url_for(user))
            named = await db.prepare("SELECT body FROM note WHERE id < $1")
            assert await named.fetch(0) == []
            users.append((db, key, named))
        for user in users * 2:
            await use(*user)
        for db, *_ in users:
            await db.close()

    asyncio.run(main())


def test_asyncpg_holds_no_connection_after_it_prepares_a_statement(cramped):
    """It ends that exchange with Flush, and sends no Sync until the statement's first use."""

    async def main():
        alice, bob = [await asyncpg.connect(cramped.url_for(user)) for user in KEYS]
        named = await alice.prepare(NOTES)
        assert await bob.fetchval(NOTES) == NOTE[2]
        assert await named.fetchval() == NOTE[1]
        await asyncio.gather(alice.close(), bob.close())

    asyncio.run(main())


def test_asyncpg_runs_unnamed_statements_from_sessions_that_compete(cramped):
    """Without its cache, it prepares the unnamed statement in one round trip and binds it in the next."""

    async def use(user, key):
        db = await asyncpg.connect(cramped.url_for(user), statement_cache_size=0)
        for _ in range(20):
            rows = await db.fetch(f"SELECT body, {key} FROM note WHERE id < $1", 9)
            assert [tuple(row) for row in rows] == [(NOTE[key], key)]
        await db.close()

    async def main():
        await asyncio.gather(*(use(*user) for user in [*KEYS.items()] * 2))

    asyncio.run(main())


def test_asyncpg_resets_the_connections_of_its_pool(either):
    async def borrow(pool, key):
        async with pool.acquire() as db:
            assert await db.fetchval("SHOW lock_timeout") == "71s"
            await db.execute("SET lock_timeout = '72s'")
            assert [row[0] for row in await db.fetch(NOTES)] == [NOTE[key]]
            assert await db.fetchval("SHOW lock_timeout") == "72s"
            await db.execute("DECLARE forgotten CURSOR WITH HOLD FOR SELECT body FROM note")

    async def use(user, key):
        options = {"min_size": 2, "max_size": 3, "server_settings": {"lock_timeout": "71s"}}
        async with asyncpg.create_pool(either.url_for(user), **options) as pool:
            await asyncio.gather(*(borrow(pool, key) for _ in range(12)))

    async def main():
        await asyncio.gather(*(use(*user) for user in KEYS.items()))

    asyncio.run(main())


def test_asyncpg_cancels_the_statement_of_a_cancelled_task(either):
    async def main():
        db = await asyncpg.connect(either.url_for("alice"))
        sleeper = asyncio.create_task(db.fetch(SLEEP))
        await asyncio.to_thread(until, lambda: is_sleeping(either))
        sleeper.cancel()
        await asyncio.wait([sleeper])
        assert await db.fetchval(NOTES, timeout=30) == NOTE[1] and not is_sleeping(either)
        await db.close()

    asyncio.run(main())


def test_node_postgres_works(either):
    modules = ROOT / ".tools/node/node_modules"
    need((modules / "pg").exists(), "node-postgres, from scripts/install-tools")
    steps = {"simple": "{note},1", "cursor": "2000,{key}"}
    steps |= dict.fromkeys(["unnamed", "execute", "pool"], "{note}")
    check_program(either, [program("node"), DRIVERS / "node_postgres.cjs"], steps, NODE_PATH=str(modules))


@pytest.fixture(scope="module")
def pgx(tmp_path_factory):
    modules, built = ROOT / ".tools/go", tmp_path_factory.mktemp("pgx") / "client"
    need(modules.exists(), "pgx, from scripts/install-tools")
    env = {
        "GOMODCACHE": str(modules),
        "GOPROXY": "off",
        "GOCACHE": str(ROOT / "target/go"),
        "CGO_ENABLED": "0",
    }
    subprocess.run(
        [program("go"), "build", "-o", built], cwd=DRIVERS / "pgx", env=os.environ | env, check=True
    )
    return [built]


def test_pgx_works(pgx, either):
    steps = {"copy": "{note}", "types": "calm,tense", "deallocate": "26000,{note}"}
    steps |= dict.fromkeys(["modes", "cached modes"], ",".join(["{note}"] * 5))
    check_program(either, pgx, steps | BATCHES)


@pytest.fixture(scope="module")
def jdbc(tmp_path_factory):
    need(JDBC.exists(), "the Debian package libpostgresql-jdbc-java")
    classes = tmp_path_factory.mktemp("jdbc")
    subprocess.run([program("javac"), "-cp", JDBC, "-d", classes, DRIVERS / "Jdbc.java"], check=True)
    return [program("java"), "-cp", f"{JDBC}:{classes}", "Jdbc"]


def test_jdbc_works(jdbc, either):
    def url_for(user):
        return f"jdbc:postgresql://127.0.0.1:{either.port_for(user)}/{either.name}?user=any&password=thing"

    steps = {
        "unnamed": "{note}",
        "cursor": "2000,{key}",
        "generated key": "new",
        "isolation": "serializable,{note},25006",
        "copy": "{note}",
        "types": "mood,calm,[calm, tense]",
        "metadata": "attachment,auth_user,draft,note,rota;id,patient_id,author_id,body;id;note",
    }
    check_program(either, jdbc, steps | BATCHES, url_for)
