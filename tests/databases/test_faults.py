"""A database that is down, slow or has drifted lets no row through, and a crash loses no audit entry."""

import json
import shutil
import signal
import threading
from contextlib import suppress

import psycopg
import pytest
from certificates import Authority
from harness import until
from hospital import TUNNEL, Hospital, column, refused
from servers import Postgres

NOTES = "SELECT body FROM note ORDER BY id"


def attempt(hospital, user, session=None):
    """The notes that a user gets, or else the error."""
    try:
        return column(session or hospital.session(user), NOTES)
    except psycopg.Error as error:
        return str(error)


@pytest.fixture
def own_server(install):
    """Gives an installation whose database is on a server of its own."""

    def make(prepare=lambda server, ppce: "", **settings):
        ppce = install(kind=Hospital)
        server = ppce.stack.enter_context(Postgres(**settings))
        query = prepare(server, ppce)
        made.append(ppce)
        return ppce.create(server.start(), query=query)

    made = []
    yield make
    for ppce in made:
        ppce.stop()
        ppce.stack.close()


@pytest.mark.both_versions
@pytest.mark.parametrize(
    ("drift", "difference"),
    [
        ("ALTER TABLE note DISABLE ROW LEVEL SECURITY", "row-level security on public.note (changed)"),
        ("ALTER POLICY ppce_one ON note USING (true)", "the policy ppce_one on public.note (changed)"),
        ("CREATE POLICY wide ON note USING (true)", 'its policy "wide" applies to every role'),
        ("DROP POLICY ppce_one ON note", "the policy ppce_one on public.note (missing)"),
        ("GRANT SELECT ON payroll TO {role}", "the grants on public.payroll (added)"),
        ("ALTER TABLE note DISABLE TRIGGER zz_ppce", "the trigger zz_ppce on public.note (changed)"),
        ("ALTER TABLE note DROP COLUMN patient_id CASCADE", 'it has no column "patient_id"'),
        ("CREATE TABLE bill (note integer REFERENCES note ON DELETE CASCADE)", "the cascade to table bill"),
    ],
)
def test_a_database_that_has_drifted_lets_no_row_through(hospital, drift, difference):
    bob = hospital.launch().session("bob")
    assert column(bob, NOTES) == ["bob has gout"]
    [role] = column(hospital.owner, "SELECT roles[2] FROM ppce_rls.installation")
    hospital.owner.execute(drift.format(role=role))
    assert "asthma" not in str(attempt(hospital, "bob", bob))
    until(lambda: difference in attempt(hospital, "bob"))
    assert difference in hospital.run("check", status=2).stderr and difference in hospital.log()
    hospital.owner.execute("DROP POLICY IF EXISTS wide ON note")
    if "DROP COLUMN" not in drift:
        hospital.apply().run("check")
        until(lambda: attempt(hospital, "bob") == ["bob has gout"])


def test_harmless_changes_are_no_drift(hospital):
    change = "CREATE TABLE lab (patient_id integer REFERENCES auth_user) PARTITION BY LIST (patient_id)"
    hospital.launch(change=change, lab={"label": ["medical"], "person": "patient_id", "write": ["self"]})
    bob = hospital.session("bob")
    hospital.owner.execute("""ALTER TABLE note ADD COLUMN more text; CREATE INDEX ON note (body); ANALYZE;
        CREATE TABLE lab_2 PARTITION OF lab FOR VALUES IN (2); CREATE TABLE other (a integer)""")
    hospital.run("check")
    assert (
        column(bob, "INSERT INTO lab VALUES (2) RETURNING patient_id") == [2]
        and bob.execute("DELETE FROM lab").rowcount
    )


def test_settings_that_need_other_policies_close_the_database_until_they_are_applied(hospital):
    bob = hospital.launch().session("bob")
    hospital.tables["drug"]["label"] = ["secret"]
    hospital.write().run("reload")
    refused(bob, "SELECT * FROM drug", "table drug (outdated)", code="57P03")
    hospital.apply()
    until(lambda: attempt(hospital, "bob", bob) == ["bob has gout"])
    assert column(bob, "SELECT name FROM drug") == []


def test_a_database_that_another_installation_has_linked_is_refused(hospital, install):
    hospital.launch().stop()
    other = install(kind=Hospital)
    with other.stack:
        other.server, other.name, other.policy = hospital.server, hospital.name, hospital.policy
        other.write_secret("clinic.url", hospital.owner_url)
        other.add_users("name\nbob\nalice\n").write({"app": TUNNEL}).start("serve")
        assert "this installation of ppce does not have" in attempt(other, "bob")
        assert "--relink" in other.run("db", "apply", "clinic", status=1).stderr
        other.run("db", "apply", "clinic", "--relink")
        until(lambda: attempt(other, "bob") == ["bob has gout"])


def test_a_server_that_is_down_or_hangs_gives_errors_and_then_recovers(own_server):
    hospital = own_server()
    hospital.settings["timeout"] = "1s"
    bob = hospital.launch().session("bob")
    assert column(bob, NOTES)
    hospital.server.signal_all(signal.SIGSTOP)
    try:
        assert "answer" in attempt(hospital, "bob", bob)
    finally:
        hospital.server.signal_all(signal.SIGCONT)
    bob = until(lambda: attempt(hospital, "bob") == ["bob has gout"] and hospital.session("bob"))
    hospital.server.stop()
    until(lambda: "cannot connect to database" in attempt(hospital, "bob"))
    hospital.server.start()
    until(lambda: attempt(hospital, "bob", bob) == ["bob has gout"])


@pytest.mark.parametrize("version", [None, 18])
def test_it_connects_over_verified_tls_with_a_password(own_server, version):
    def prepare(server, ppce):
        authority = Authority(ppce.folder)
        files = authority.issue(["localhost", "127.0.0.1"])
        for name, source in [("server.crt", files["certificate"]), ("server.key", files["key"])]:
            copy = server.folder / "db" / name
            copy.write_bytes((ppce.folder / source).read_bytes())
            copy.chmod(0o600)
            shutil.chown(copy, server.folder.stat().st_uid)
        server.let_in("host postgres app all trust", "hostssl all all all scram-sha-256")
        return f"?sslmode=verify-full&sslrootcert={authority.file}"

    hospital = own_server(prepare, version=version, ssl="on")
    assert (
        attempt(hospital.launch(), "bob") == ["bob has gout"] and "over TLS" in hospital.run("check").stdout
    )
    hospital.write_secret("clinic.url", hospital.owner_url.split("&")[0])
    assert "certificate" in hospital.run("check", status=2).stderr


def test_a_kill_under_load_loses_no_entry_for_a_row_that_was_delivered(hospital):
    crowd = """INSERT INTO auth_user (username) SELECT 'p' || n FROM generate_series(1, 3000) AS n;
        INSERT INTO note (patient_id, body) SELECT id, username FROM auth_user WHERE username ~ '^p'; ANALYZE"""
    hospital.launch(change=crowd)
    delivered = []

    def read(session, keys):
        with suppress(psycopg.Error):
            for key in keys:
                delivered.extend(column(session, "SELECT body FROM note WHERE id = %s", [key]))

    for start in [4, 1004, 2004]:
        keys = [range(start + offset, start + 1000, 4) for offset in range(4)]
        readers = [threading.Thread(target=read, args=[hospital.session("mia"), part]) for part in keys]
        enough = len(delivered) + 100
        [reader.start() for reader in readers]
        until(lambda enough=enough: len(delivered) >= enough)
        hospital.process.kill()
        hospital.process.wait()
        [reader.join() for reader in readers]
        hospital.start("serve")
    logged = {
        tag
        for line in hospital.run("audit", "export").stdout.splitlines()
        for tag in json.loads(line).get("tags", [])
    }
    assert {f"medical:{name}" for name in delivered} <= logged


def test_no_row_is_delivered_and_no_write_committed_while_the_log_cannot_be_written(hospital):
    hospital.launch()
    reader, writer = hospital.session("mia"), hospital.session("alice")
    hospital.sql(
        "CREATE TRIGGER broken BEFORE INSERT ON entries BEGIN SELECT RAISE(FAIL, 'broken'); END", log=True
    )
    assert "audit log" in attempt(hospital, "mia", reader)
    with pytest.raises(psycopg.Error, match="audit log"):
        writer.execute("INSERT INTO note (patient_id, body) VALUES (1, 'unlogged')")
    assert "unlogged" not in column(hospital.owner, NOTES)
    hospital.sql("DROP TRIGGER broken", log=True)
