"""A statement sees only the rows within the ceiling, and each person whose rows it used is in the log."""

import time

import psycopg
import pytest
from harness import until
from hospital import TUNNEL, column, refused

pytestmark = pytest.mark.both_versions
NOTES = "SELECT body FROM note ORDER BY id"
CROWD = """
INSERT INTO auth_user (username) SELECT 'p' || n FROM generate_series(1, 600) AS n;
INSERT INTO note (patient_id, body) SELECT id, 'crowd' FROM auth_user, generate_series(1, 3) WHERE username ~ '^p';
INSERT INTO attachment (note_id, name) SELECT id, 'crowd' FROM note WHERE body = 'crowd';
ANALYZE;
"""


@pytest.mark.both_relays
@pytest.mark.both_databases
def test_each_user_sees_only_the_rows_within_the_ceiling(hospital):
    hospital.launch()
    alice, bob, mia, tom = map(hospital.session, ["alice", "bob", "mia", "tom"])
    assert column(alice, NOTES) == ["alice has asthma"] and column(bob, NOTES) == ["bob has gout"]
    assert column(bob, "SELECT body FROM note WHERE id = %s", [1]) == [] == column(tom, NOTES)
    assert column(mia, NOTES) == ["alice has asthma", "bob has gout"]
    assert column(bob, "SELECT name FROM attachment") == ["toe of bob"]
    assert column(bob, "SELECT username FROM auth_user ORDER BY id") == ["bob", "mia"]
    assert column(bob, "SELECT name FROM drug") == ["aspirin"]
    assert column(bob, "SELECT shift FROM rota") == [] and column(mia, "SELECT shift FROM rota") == ["night"]
    refused(mia, "SELECT * FROM payroll", '"payroll" is closed')
    assert hospital.tags("bob") == ["medical:bob"] and hospital.tags("tom") == []
    assert hospital.tags("mia") == ["confidential", "internal", "medical:alice", "medical:bob"]
    assert hospital.reads("alice") == [("alice", "open rows"), ("mia", "search rows")]


def test_the_trail_tells_an_opened_row_from_a_search_and_the_log_has_no_sql(hospital):
    mia = hospital.launch().session("mia")
    assert column(mia, "SELECT body FROM note WHERE id = 1") == ["alice has asthma"]
    assert hospital.reads("alice") == [("mia", "open rows")] and hospital.reads("bob") == []
    with mia.transaction(force_rollback=True):
        assert column(mia, "SELECT count(*) FROM note WHERE body LIKE '%needle%'") == [0]
        assert column(mia, "SELECT name FROM attachment WHERE id = 2") == ["toe of bob"]
        assert column(mia, "SELECT body FROM note WHERE id = 2") == ["bob has gout"]
    assert hospital.reads("bob") == [("mia", "search rows"), ("mia", "open rows"), ("mia", "open rows")]
    refused(mia, "SELECT needle(1) FROM haystack")
    log = hospital.run("audit", "export").stdout
    assert "clinic.note" in log and not any(
        word in log for word in ["needle", "haystack", "asthma", "SELECT"]
    )
    page = hospital.ask(None, "/trail", "bob").text
    assert "ran a search that included" in page and "opened" in page


def test_a_row_that_an_error_quotes_is_logged_too(hospital):
    mia = hospital.launch().session("mia")
    refused(mia, "SELECT body::integer FROM note WHERE id = 1", "asthma", code="22P02")
    assert hospital.reads("alice") == [("mia", "open rows")]


def test_no_setting_silences_the_reports(hospital):
    mia = hospital.launch().session("mia")
    heard = []
    mia.add_notice_handler(heard.append)
    mia.execute("SET client_min_messages = error")
    assert column(mia, "SELECT body FROM note WHERE id = 1") and hospital.reads("alice") and not heard


def test_the_own_row_and_excepted_rows_raise_no_label(hospital):
    hospital.tables["auth_user"]["label"] = ["medical", "confidential"]
    hospital.launch({"app": TUNNEL, "study": {**TUNNEL, "purpose": "research"}})
    assert column(hospital.session("bob", "study"), "SELECT username FROM auth_user") == ["bob"]
    assert hospital.tags("bob", "study") == [] and hospital.reads("bob") == []
    assert column(hospital.session("mia"), "SELECT username FROM auth_user WHERE id = 3") == ["mia"]
    assert not [tag for tag in hospital.tags("mia") if ":" in tag]


def test_consent_relations_and_emergencies_apply_at_once(hospital):
    hospital.launch({"app": TUNNEL, "study": {**TUNNEL, "purpose": "research"}})
    rita, bob, tom = hospital.session("rita", "study"), hospital.session("bob"), hospital.session("tom")
    assert column(rita, NOTES) == [] == column(tom, NOTES)
    hospital.run("consent", "give", "bob", "research")
    hospital.run("relation", "add", "bob", "carer", "alice")
    with tom.transaction():
        assert column(tom, NOTES) == []
        hospital.declare("tom", "alice")
        assert column(tom, NOTES) == ["alice has asthma"]
    assert column(rita, NOTES) == ["bob has gout"] and len(column(bob, NOTES)) == 2
    assert hospital.reads("alice", emergency=True) == [("tom", "open rows")]


@pytest.mark.parametrize(
    "opening",
    ["BEGIN; DECLARE c CURSOR FOR SELECT body FROM note", "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1"],
)
def test_a_narrower_ceiling_ends_open_transactions_within_a_second(hospital, opening):
    hospital.launch({"app": {**TUNNEL, "purpose": "research"}}).run("consent", "give", "bob", "research")
    rita, idle = hospital.session("rita"), hospital.session("rita")
    rita.execute(opening)
    hospital.run("consent", "withdraw", "bob", "research")
    began = time.monotonic()
    state = "SELECT count(*) FROM pg_stat_activity WHERE datname = :name AND state = 'idle in transaction'"
    with hospital.server.connect() as db:
        until(lambda: db.run(state, name=hospital.name) == [[0]])
    assert time.monotonic() - began < 5
    with pytest.raises(psycopg.OperationalError, match="rights"):
        rita.execute(NOTES)
    assert column(idle, NOTES) == []


def test_a_prepared_statement_follows_the_ceiling(hospital):
    tom = hospital.launch().session("tom", prepare_threshold=0)
    assert [column(tom, NOTES) for _ in range(8)] == [[]] * 8
    hospital.run("relation", "add", "tom", "carer", "alice")
    assert column(tom, NOTES) == ["alice has asthma"]
    hospital.run("relation", "add", "tom", "carer", "bob")
    assert column(tom, NOTES) == ["alice has asthma", "bob has gout"]


def test_an_instance_for_one_person_or_a_class_has_that_ceiling(hospital):
    about = {"path": "/tunnel/{person}", "category": "medical"}
    hospital.launch(
        {"app": {**TUNNEL, "per": "person", "about": about}, "shared": {**TUNNEL, "per": "class"}}
    )
    assert column(hospital.session("mia", path="/tunnel/bob"), NOTES) == ["bob has gout"]
    assert column(hospital.session("mia"), NOTES) == [] == column(hospital.session("alice", "shared"), NOTES)
    shared = hospital.session("mia", "shared")
    assert column(shared, "SELECT body FROM note WHERE id = 1") and ("mia", "served") in hospital.reads(
        "alice"
    )
    refused(shared, "INSERT INTO draft (body) VALUES ('x')", "one signed-in user")


@pytest.mark.parametrize("table", ["note", "attachment"])
def test_a_scan_of_many_people_is_filtered_and_logged_for_each(hospital, table):
    hospital.launch({"app": TUNNEL, "study": {**TUNNEL, "purpose": "research"}}, CROWD)
    agreed = [f"p{number}" for number in range(1, 601) if number % 3]
    hospital.run(
        "user",
        "import",
        "-",
        "--replace",
        stdin="name,consents\n" + "".join(f"{name},research\n" for name in agreed),
    )
    hospital.run("user", "remove", "p1")
    mia, rita = hospital.session("mia"), hospital.session("rita", "study")
    with mia.transaction():
        assert column(mia, f"SELECT count(*) FROM {table}") == [2 + 599 * 3]
        assert len(column(mia, f"SELECT id FROM {table} WHERE id = 1")) == 1
    assert hospital.reads("alice") == [("mia", "search rows"), ("mia", "open rows")]
    assert column(rita, f"SELECT count(*) FROM {table}") == [399 * 3]
    assert set(hospital.tags("rita", "study")) == {f"medical:{name}" for name in agreed[1:]}
    logged = {tag for entry in hospital.entries(user="rita", event="read") for tag in entry["tags"]}
    assert logged == set(hospital.tags("rita", "study"))


def test_a_row_with_several_people_needs_them_all_and_reports_none_otherwise(hospital):
    change = """CREATE TABLE visit (id serial PRIMARY KEY, host integer REFERENCES auth_user, guest text);
        INSERT INTO visit (host, guest) VALUES (1, 'bob'), (2, NULL), (NULL, 'alice'), (NULL, NULL)"""
    hospital.launch(change=change, visit={"label": ["medical"], "person": ["host", "guest"]})
    assert column(hospital.session("alice"), "SELECT id FROM visit WHERE id < 3") == []
    assert hospital.tags("alice") == [] and column(hospital.session("alice"), "SELECT id FROM visit") == [3]
    mia = hospital.session("mia")
    assert column(mia, "SELECT id FROM visit WHERE id = 1") == [1]
    assert hospital.reads("bob") == [("mia", "open rows")] and column(mia, "SELECT count(*) FROM visit") == [
        3
    ]


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("uuid", "gen_random_uuid()"),
        ("text", "E'\\x01,' || n"),
        ("bigint", "n * 5000000000"),
        ("smallint", "-n"),
    ],
)
def test_people_may_have_any_usual_kind_of_key(hospital, kind, key):
    change = f"""CREATE TABLE "Person" (key {kind} PRIMARY KEY, "the name" text);
        CREATE TABLE lab (who {kind} REFERENCES "Person", value integer);
        INSERT INTO "Person" SELECT {key}, CASE n WHEN 1 THEN 'bob' ELSE 'p' || n END FROM generate_series(1, 400) AS n;
        INSERT INTO lab SELECT key, 1 FROM "Person", generate_series(1, 2); INSERT INTO lab VALUES (NULL, 1)"""
    tables = {"Person": {"label": ["medical"]}, "lab": {"label": ["medical"], "person": "who"}}
    hospital.settings.update(people="Person.the name", tables=tables)
    hospital.launch(change=change).run("user", "remove", "p399")
    assert column(hospital.session("bob"), "SELECT sum(value) FROM lab") == [2]
    assert column(hospital.session("mia"), "SELECT sum(value) FROM lab") == [798]


def test_a_read_closes_the_services_that_may_not_have_it(hospital, echo):
    hospital.policy["services"] = {"mail": {"address": echo.address, "label": []}}
    app = {**TUNNEL, "uses": ["clinic", "mail"], "command": ["/usr/bin/python3", "-S", "probe.py"]}
    hospital.launch({"app": app})
    code = f"""
import subprocess
mail = socket.create_connection(("127.0.0.1", {echo.server_address[1]}))
mail.sendall(b"before"); mail.recv(6)
text = subprocess.check_output(["{hospital.server.programs}/psql", "-Atc", "SELECT body FROM note"])
try:
    mail.sendall(text); result = [text.decode(), mail.recv(100).decode()]
except ConnectionError:
    result = [text.decode(), ""]
""".replace(str(hospital.server.programs), "/usr/bin")
    assert hospital.inside(code) == ["alice has asthma\n", ""] and echo.heard == b"before"


def test_a_read_is_logged_although_it_ends_the_session(hospital):
    guess = "set_config('app.x', repeat('x', CASE WHEN body LIKE '%%asthma%%' THEN 70000 ELSE 1 END), false)"
    refused(
        hospital.launch().session("mia"),
        f"SELECT length({guess}) FROM note WHERE id = 1",
        code="54000",
        parameters=[],
    )
    assert hospital.reads("alice") == [("mia", "open rows")]


def test_the_own_row_is_visible_above_the_users_level(hospital):
    hospital.launch(auth_user={"label": ["confidential"], "person": "username"})
    assert column(hospital.session("bob"), "SELECT username FROM auth_user") == ["bob"]
    assert column(hospital.session("mia"), "SELECT count(*) FROM auth_user") == [3]
    assert hospital.tags("bob") == [] and "confidential" in hospital.tags("mia")


@pytest.mark.parametrize("collation", ['"POSIX"', "caseless"])
def test_names_and_keys_may_have_a_collation_of_their_own(hospital, collation):
    text = f"text COLLATE {collation}"
    change = f"""CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        CREATE TABLE member (key {text} PRIMARY KEY, name {text}); CREATE TABLE scrap (key {text} PRIMARY KEY);
        CREATE TABLE post (key {text} PRIMARY KEY, who {text}); CREATE TABLE vote (who {text} REFERENCES member);
        CREATE TABLE reply (post {text} REFERENCES post);
        INSERT INTO member VALUES ('a', 'alice'); INSERT INTO post VALUES ('a', 'alice');
        INSERT INTO vote VALUES ('a'); INSERT INTO reply VALUES ('a')"""
    people = {"member": "name", "post": "who", "vote": "who", "reply": "post"}
    tables = {name: {"label": ["medical"], "person": it, "write": ["self"]} for name, it in people.items()}
    hospital.settings.update(people="member.name", tables={"scrap": {"private": True}, **tables})
    bob, mia = hospital.launch(change=change).session("bob"), hospital.session("mia")
    for table in [*people, "scrap"]:
        bob.execute(f"INSERT INTO {table} VALUES ('b'" + ", 'bob'" * (table in ["member", "post"]) + ")")
        assert column(bob, f"SELECT * FROM {table}") == ["b"]
        assert column(mia, f"SELECT * FROM {table} ORDER BY 1") == ([] if table == "scrap" else ["a", "b"])
    assert len(hospital.run("data", "export", "bob").stdout.splitlines()) == 5
    hospital.apply().run("data", "erase", "bob", "--databases")


@pytest.mark.parametrize("people", [5, 100, 2000])
def test_a_join_by_key_includes_nobody_else(hospital, people):
    crowd = f"""INSERT INTO auth_user (username) SELECT 'p' || n FROM generate_series(1, {people}) AS n;
        INSERT INTO note (patient_id, author_id) SELECT 4 + n % {people}, 3 FROM generate_series(1, {10 * people}) AS n;
        INSERT INTO note (patient_id, author_id) SELECT 2, 3 FROM generate_series(1, {people // 100}); ANALYZE"""
    mia = hospital.launch(change=crowd).session("mia")
    join = """SELECT DISTINCT author.username || ' ' || patient.username FROM note
        JOIN auth_user author ON author.id = author_id JOIN auth_user patient ON patient.id = patient_id"""
    for condition in ["note.id = 2", "patient_id = 2"][: 1 if people == 5 else 2]:
        assert column(mia, f"{join} WHERE {condition}") == ["mia bob"]
        assert hospital.tags("mia") == ["medical:bob"]
