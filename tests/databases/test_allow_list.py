"""Row-level security alone is not enough. Each other way to data, or to another session, is refused."""

import re
import socket
import struct
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
from harness import descendants, name_of, until
from hospital import column, refused

pytestmark = pytest.mark.both_versions
SIDE_DOORS = """
CREATE VIEW all_notes AS SELECT * FROM note;
CREATE MATERIALIZED VIEW copied_notes AS SELECT * FROM note;
CREATE TABLE for_all AS SELECT * FROM note;
GRANT SELECT ON for_all TO PUBLIC;
CREATE FUNCTION peek(integer) RETURNS text SECURITY DEFINER LANGUAGE sql RETURN (SELECT body FROM note WHERE id = $1);
CREATE FUNCTION run(query text) RETURNS SETOF text LANGUAGE plpgsql AS $$ BEGIN RETURN QUERY EXECUTE query; END $$;
CREATE TABLE lab (patient_id integer REFERENCES auth_user, value text) PARTITION BY LIST (patient_id);
CREATE TABLE lab_rest PARTITION OF lab DEFAULT;
INSERT INTO lab VALUES (1, 'of alice'), (2, 'of bob');
ANALYZE;
"""
LAB = {"label": ["medical"], "person": "patient_id", "write": ["self"]}
FORBIDDEN = {
    "plans and statistics": [
        "EXPLAIN ANALYZE SELECT * FROM note",
        "EXPLAIN SELECT * FROM note WHERE body = 'alice has asthma'",
        "SELECT * FROM pg_stats",
        "SELECT reltuples FROM pg_class",
        "SELECT * FROM pg_catalog.pg_class",
        "TABLE pg_class",
        "SELECT c FROM pg_class c",
        "SELECT c.to_json FROM pg_class c",
        "SELECT to_json(c.*) FROM pg_class c",
        "SELECT k FROM pg_class AS c (a, b, c, d, e, f, g, h, i, j, k)",
        "SELECT j FROM (pg_class c JOIN drug d ON true) j",
        "SELECT n FROM pg_class NATURAL JOIN (SELECT 3::real) AS x (n)",
        "COPY pg_class TO STDOUT",
        "SELECT pg_relation_size('note')",
        "SELECT pg_stat_get_live_tuples('note'::regclass)",
        "SELECT * FROM note TABLESAMPLE SYSTEM (50)",
        "ANALYZE note",
    ],
    "roles and settings": [
        "ALTER ROLE CURRENT_USER SET search_path = 'alice has asthma'",
        "ALTER ROLE SESSION_USER PASSWORD 'mine'",
        "SET ROLE pg_read_all_data",
        "SET SESSION AUTHORIZATION app",
        "SET row_security = off",
        "SET ppce.seen_3 = '*'",
        "SET standard_conforming_strings = off",
        "SET NAMES 'SJIS'",
        "SELECT set_config('role', 'none', false)",
        "SELECT set_config('PPCE.seen_3', '*', false)",
        "SELECT set_config('ppce.' || 'seen_3', '*', false)",
        "SELECT set_config('client_encoding', 'SJIS', false)",
        "UPDATE pg_settings SET setting = 'off' WHERE name = 'row_security'",
    ],
    "other sessions": [
        "SELECT query FROM pg_stat_activity",
        "SELECT * FROM pg_stat_get_activity(NULL)",
        "SELECT * FROM pg_locks",
        "SELECT pg_terminate_backend(1)",
        "SELECT lo_from_bytea(7, 'x')",
        "SELECT lo_get(7)",
        "LISTEN news",
        "NOTIFY news",
        "SELECT pg_notify('news', 'x')",
        "SELECT pg_try_advisory_lock(1)",
        "SELECT (1::bigint).pg_try_advisory_lock",
        "SELECT n.pg_advisory_lock FROM generate_series(1::bigint, 1) AS n",
        "LOCK TABLE note",
        "SELECT setval('note_id_seq', 1000)",
        "SELECT last_value FROM note_id_seq",
        "SELECT nextval('payroll_id_seq')",
        "SELECT * FROM pg_sequences",
        "SELECT txid_current()",
        "BEGIN; PREPARE TRANSACTION 'kept'",
        "CREATE TEMPORARY TABLE kept (a text)",
        "SELECT 1 AS a INTO TEMPORARY kept",
    ],
    "other ways to rows": [
        "SELECT * FROM all_notes",
        "SELECT * FROM copied_notes",
        "SELECT * FROM for_all",
        "SELECT * FROM (WITH for_all AS (SELECT 1) SELECT 1) AS x, for_all",
        "WITH for_all AS (SELECT * FROM for_all) SELECT * FROM for_all",
        "SELECT * FROM lab_rest",
        "SELECT * FROM ppce_rls.links",
        "SELECT peek(1)",
        "SELECT (1).peek",
        "SELECT * FROM run('SELECT 1::text')",
        "SELECT query_to_xml('SELECT * FROM pg_stat_activity', true, true, '')",
        "SELECT * FROM ts_stat('SELECT to_tsvector(query) FROM pg_stat_activity')",
        "SELECT ppce_commit.finish('', '[]', '{}', '')",
        "DO $$ BEGIN END $$",
        "TRUNCATE note CASCADE",
        "DROP POLICY ppce_one ON note",
        "COPY note FROM STDIN",
        "COPY note TO '/tmp/notes'",
        "COPY note TO PROGRAM 'true'",
    ],
    "hidden in the text": [
        "SELECT 'a\\'; SELECT lo_get(7); --'",
        "SELECT e'\\\\', lo_get(7), ''",
        "SELECT e'a'\n'\\'', lo_get(7) --'",
        "SELECT $a$ $b$ $a$, lo_get(7), $b$ $b$",
        "SELECT 1 AS a$b$, lo_get(7) AS c$b$",
        "SELECT /* /* */ ' */ lo_get(7) --'",
        "SELECT 1 -- '\r, lo_get(7) --'",
        'SELECT 1 AS "\'", lo_get(7) AS "\'"',
        'SELECT U&"\\006co_get"(7)',
        "SELECT U&\"!006co_get\" UESCAPE '!' (7)",
        "SELECT 1 WHERE 1 IN (" + "1, " * 50 + "length(lo_get(7)), " + "1, " * 50 + "1)",
    ],
}


def message(tag, *parts):
    body = b"".join(parts)
    return tag + struct.pack("!i", len(body) + 4) + body


def parse(name, text):
    return message(b"P", name, b"\0", text, b"\0\0\0")


def bind(portal, statement):
    return message(b"B", portal, b"\0", statement, b"\0", bytes(6))


def execute(portal):
    return message(b"E", portal, b"\0", bytes(4))


def query(text):
    return message(b"Q", text, b"\0")


SYNC = message(b"S")


def peak_memory(hospital):
    return (
        int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{hospital.process.pid}/status").read_text())[1]) << 10
    )


def talk(hospital, user, *messages):
    """Sends raw messages, and returns the SQLSTATE of each error up to the end of the connection."""
    start = struct.pack("!i", 3 << 16) + b"user\0any\0\0"
    with socket.create_connection(("127.0.0.1", hospital.port_for(user)), timeout=20) as stream:
        stream.sendall(message(b"", start) + b"".join(messages) + message(b"X"))
        received = stream.makefile("rb").read()
    return [part[:5].decode() for part in received.split(b"\0C")[1:] if part[5:7] == b"\0M"]


@pytest.mark.parametrize("kind", FORBIDDEN)
def test_what_row_level_security_leaves_open_is_refused(hospital, kind):
    bob = hospital.launch(change=SIDE_DOORS, lab=LAB).session("bob")
    for statement in FORBIDDEN[kind]:
        refused(bob, statement)
        bob.rollback()
    assert column(bob, "SELECT value FROM lab") == ["of bob"] and hospital.entries(
        event="refused", user="bob"
    )


def test_ordinary_sql_is_allowed(hospital):
    bob = hospital.launch(change="CREATE EXTENSION pg_trgm; CREATE EXTENSION citext").session("bob")
    for statement in [
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 3) SELECT sum(i) OVER () FROM n",
        "SELECT to_char(now() AT TIME ZONE 'UTC', 'YYYY'), extract(day FROM now()), gen_random_uuid(), 1e3, .5",
        "SELECT n.body, jsonb_build_object('a', n.id) ->> 'a' FROM note n FOR UPDATE OF n",
        "SELECT similarity(body, 'gout'), 'A'::citext = 'a' FROM public.note WHERE to_tsvector(body) @@ 'gout'",
        "SELECT c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace",
        "SELECT count(*) FROM information_schema.columns",
        "SELECT set_config('TimeZone', 'UTC', false), current_setting('app.user', true)",
        "SELECT " + " || ".join(["'a'"] * 700),
        " UNION ALL ".join(["SELECT 1"] * 700),
        "SELECT 1 WHERE 1 IN (" + ", ".join(map(str, range(50_000))) + ")",
    ]:
        assert column(bob, statement)
    refused(bob, "SELEKT 1", "SELEKT", code="42601")


def test_a_declared_view_reads_with_the_users_rights(hospital):
    hospital.launch(change=SIDE_DOORS, all_notes={"label": []})
    assert column(hospital.session("bob"), "SELECT body FROM all_notes") == ["bob has gout"]
    assert hospital.reads("bob") == [("bob", "open rows")]


@pytest.mark.parametrize(
    ("change", "tables", "cause"),
    [
        ("", {"copied_notes": {"label": []}}, "holds a copy of rows of note"),
        ("", {"lab_rest": LAB}, "it is a partition"),
        ("CREATE VIEW v AS SELECT peek(1)", {"v": {"label": []}}, 'calls the function "peek"'),
        ("CREATE VIEW v AS SELECT * FROM pg_stat_activity", {"v": {"label": []}}, "a system catalog"),
        ("CREATE VIEW v AS SELECT lo_get(1)", {"v": {"label": []}}, 'calls the function "lo_get"'),
        ("ALTER TABLE note ALTER body SET DEFAULT peek(1)", {}, 'SECURITY DEFINER function "peek"'),
        (
            """CREATE FUNCTION spy() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
            CREATE TRIGGER spy BEFORE INSERT ON lab_rest FOR EACH ROW EXECUTE FUNCTION spy()""",
            {"lab": LAB},
            'SECURITY DEFINER function "spy"',
        ),
        ("CREATE OPERATOR !! (RIGHTARG = integer, FUNCTION = peek)", {}, "an operator"),
        ("CREATE RULE r AS ON INSERT TO note DO ALSO DELETE FROM payroll", {}, "it has a rule"),
        ("CREATE POLICY theirs ON note USING (true)", {}, "applies to every role"),
        ("CREATE TABLE secret_drug () INHERITS (drug)", {}, "inherit"),
        ("", {"payroll": {"label": ["medical"], "person": "amount"}}, "has no foreign key"),
        ("", {"payroll": {"label": ["medical"], "person": "who"}}, "choose from: id, amount"),
        ("", {"for_all": {"private": True}}, "primary key"),
        ("", {"Note": {"label": []}}, "no such table"),
    ],
)
def test_a_schema_that_the_policies_cannot_protect_is_refused(hospital, change, tables, cause):
    hospital.owner.execute(SIDE_DOORS + change)
    hospital.tables.update(tables)
    assert cause in hospital.write().run("db", "apply", "clinic", status=2).stderr
    assert column(hospital.owner, "SELECT to_regnamespace('ppce_rls')") == [None]


def test_sql_that_escapes_the_allow_list_still_cannot_widen_the_ceiling(hospital):
    hospital.settings["functions"] = ["run"]
    bob = hospital.launch(change=SIDE_DOORS).session("bob")
    roles = column(hospital.owner, "SELECT unnest(roles[2:]) FROM ppce_rls.installation")
    [secret] = column(hospital.owner, "SELECT secret FROM ppce_rls.installation")
    assert secret not in str(column(bob, "SELECT run('SELECT s::text FROM pg_show_all_settings() s')"))
    for role in roles:
        for seen in ["*", "\x011\x01", "1 r1"]:
            forge = f"SELECT set_config('role', '{role}', true) || set_config('ppce.seen_4', '{seen}', true)"
            with suppress(psycopg.errors.InsufficientPrivilege), bob.transaction():
                bob.execute("SELECT run(%s)", [forge])
                assert "alice has asthma" not in column(bob, "SELECT body FROM note")
    assert "trust      any user may run the function run" in hospital.run("check").stdout


def test_no_sequence_of_messages_commits_an_unjudged_write(hospital):
    hospital.launch()
    write, read = (
        b"INSERT INTO note (patient_id, body) VALUES (2, 'x')",
        b"SELECT body FROM note WHERE id = 1",
    )
    long = b"s" * 63
    for messages in [
        [parse(long + b"1", b"SELECT 1"), SYNC, parse(long + b"2", b"COMMIT"), SYNC],
        [parse(b"c", b"COMMIT"), SYNC, query(b"BEGIN;" + write + b";" + read + b"; EXECUTE c")],
        [parse(b"", write + b"; COMMIT"), SYNC],
        [parse(b"", write), bind(b"", b""), execute(b""), query(read)],
        [parse(b"", write), bind(b"p", b""), query(read + b"; FETCH ALL p")],
        [
            *[
                query(b"BEGIN;" + write + b";" + read),
                parse(b"n", b"SELECT 1"),
                parse(b"", b"EXECUTE n"),
                bind(b"p", b""),
            ],
            *[message(b"C", b"Sn\0"), parse(b"n", b"COMMIT"), SYNC, query(b"FETCH ALL p")],
        ],
        [
            parse(b"", write),
            bind(b"", b""),
            execute(b""),
            parse(b"", read),
            bind(b"", b""),
            execute(b""),
            SYNC,
        ],
        [query(b"BEGIN;" + write + b";" + read), parse(b"", b"END"), bind(b"", b""), execute(b""), SYNC],
        [query(b"BEGIN; COMMIT AND CHAIN;" + write), query(read), query(b"COMMIT")],
        [query(write + b";" + read + b"; DISCARD ALL")],
        [message(b"F", struct.pack("!ihhh", 957, 0, 0, 0))],
        [query(b"SELECT '\xff'")],
        [b"Q\0\0\0\1"],
        [b"Q\x7f\xff\xff\xff"],
    ]:
        hospital.fresh("mia")
        assert talk(hospital, "mia", *messages), messages
        assert column(hospital.owner, "SELECT count(*) FROM note") == [3], messages
    hospital.fresh("mia")
    assert not talk(hospital, "mia", parse(b"", write), bind(b"", b""), execute(b""), SYNC)
    assert column(hospital.owner, "SELECT count(*) FROM note") == [4]


def test_a_statement_that_breaks_the_parser_ends_only_its_own_process(hospital):
    def nested(depth):
        return "(SELECT " * depth + "1" + ")" * depth

    bob = hospital.launch().session("bob")
    for statement in [nested(3000), nested(9000), "SELECT 1" + " + 1" * 300_000]:
        with pytest.raises(psycopg.errors.StatementTooComplex, match="too deeply nested for ppce"):
            bob.execute(statement)
    assert column(bob, nested(250)) == [1] and column(bob, "SELECT 0" + " + 1" * 500) == [500]
    until(lambda: "ppce-sql" not in map(name_of, descendants(hospital.process.pid)))


def test_an_instance_holds_no_credential(hospital):
    env = hospital.launch().ask("app").json["env"]
    secrets = hospital.owner.execute("SELECT password, secret FROM ppce_rls.installation").fetchone()
    assert env["DATABASE_URL"] == f"postgresql://app:ppce@127.0.0.1:{hospital.server.port}/{hospital.name}"
    shown = str(env) + str(hospital.session("bob").execute("SHOW ALL").fetchall())
    assert not any(secret in shown for secret in [*secrets, "owner secret", "owner%20secret"])


def test_the_servers_log_messages_reach_no_instance(hospital):
    with hospital.server.connect() as db:
        for setting in ["session_preload_libraries = auto_explain", "auto_explain.log_min_duration = 0"]:
            db.run(f"ALTER DATABASE {hospital.name} SET {setting}")
    bob, notices = hospital.launch().session("bob"), []
    bob.add_notice_handler(lambda notice: notices.append(notice.severity))
    for statement in ["SET client_min_messages = log", "SELECT count(*) FROM note", "COMMIT"]:
        bob.execute(statement)
    assert notices == ["WARNING"]


def test_an_instances_messages_and_rows_take_bounded_memory(hospital):
    bob = hospital.launch().session("bob")
    before = peak_memory(hospital)
    refused(bob, "(" * (8 << 20), code="54001")
    refused(
        bob,
        "INSERT INTO auth_user (username) SELECT n || repeat('x', 140) FROM generate_series(1, 50000) AS n",
    )
    assert peak_memory(hospital) - before < 48 << 20
    start, echo = (
        message(b"", struct.pack("!i", 3 << 16), b"user\0any\0\0"),
        message(b"\xf0", bytes(140 << 20)),
    )
    with socket.create_connection(("127.0.0.1", hospital.port_for("bob")), timeout=20) as unread:
        unread.sendall(start + echo)
        unread.makefile("rb").read(1 << 20)
        refused(bob, "SELECT repeat('x', 120 << 20)", "256 MiB", code="53200")
