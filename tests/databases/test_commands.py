"""`ppce db`, and the other commands and pages that know about tables."""

import json
import subprocess
import tomllib

import psycopg
import pytest
from harness import ROOT, probe, until
from hospital import TUNNEL, column

pytestmark = pytest.mark.both_versions


def dump(hospital, url=None):
    command = [f"{hospital.server.programs}/pg_dump", url or hospital.owner_url]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return [line for line in done.stdout.splitlines() if "restrict" not in line and "ACL" not in line]


def roles(hospital):
    return column(hospital.owner, "SELECT rolname FROM pg_roles WHERE rolname ~ '^ppce_' ORDER BY 1")


def test_init_proposes_tables_that_can_be_applied(hospital):
    hospital.owner.execute("""CREATE TABLE patient (id serial PRIMARY KEY, user_id integer REFERENCES auth_user);
        CREATE TABLE "Visit note" (author_id integer NOT NULL REFERENCES auth_user,
            patient_id integer REFERENCES patient, api_token text)""")
    hospital.policy["databases"]["clinic"] = {"url_file": "clinic.url"}
    proposal = hospital.write().run("db", "init", "clinic")
    tables = tomllib.loads(proposal.stdout)["databases"]["clinic"]["tables"]
    assert '# people = "auth_user.username"' in proposal.stdout and "# payroll" in proposal.stdout
    assert {name: table.get("person") for name, table in tables.items()} == {
        "auth_user": "username",
        "note": "patient_id",
        "attachment": "note_id",
        "patient": "user_id",
        "Visit note": "patient_id",
        "session": None,
    }
    assert 'can read its column "api_token"' in proposal.stderr
    hospital.settings.update(people="auth_user.username", tables=tables)
    assert column(hospital.launch().session("bob"), "SELECT body FROM note") == ["bob has gout"]
    del tables["auth_user"]["except"]
    assert "Visit note.author_id is a required foreign key" in hospital.apply().run("check").stderr


def test_plan_changes_nothing_and_remove_undoes_apply(hospital):
    hospital.owner.execute("CREATE VIEW v AS SELECT * FROM note; ALTER TABLE drug ENABLE ROW LEVEL SECURITY")
    hospital.tables["v"] = {"label": []}
    before, roles_before = dump(hospital), roles(hospital)
    plan = hospital.write().run("db", "plan", "clinic").stdout
    assert 'CREATE POLICY ppce_one ON "public"."note"' in plan and "pg_dump must run as the owner" in plan
    assert dump(hospital) == before
    hospital.launch().apply()
    assert dump(hospital) != before and len(roles(hospital)) == len(roles_before) + 4
    bob = hospital.session("bob")
    bob.execute("BEGIN; SELECT * FROM note FOR UPDATE")
    hospital.run("db", "remove", "clinic")
    assert dump(hospital) == before and roles(hospital) == roles_before
    with pytest.raises(psycopg.OperationalError, match="no policies yet|migration"):
        hospital.session("bob")


def test_remove_keeps_the_labels_of_private_rows(hospital):
    hospital.launch().session("alice").execute("INSERT INTO draft (body) SELECT body FROM note")
    assert "--purge" in hospital.run("db", "remove", "clinic").stdout
    hospital.apply().stop()
    assert column(hospital.start("serve").session("alice"), "SELECT body FROM draft") == ["alice has asthma"]
    assert hospital.tags("alice") == ["medical:alice"]
    hospital.run("db", "remove", "clinic", "--purge")
    assert column(hospital.owner, "SELECT to_regnamespace('ppce_rls')") == [None]


def test_other_roles_keep_their_access_by_name(hospital):
    early, late = f"{hospital.name}_early", f"{hospital.name}_late"
    hospital.launch(
        change=f"CREATE ROLE {early} LOGIN; CREATE ROLE {late} LOGIN; GRANT ALL ON note TO {early}"
    )
    hospital.owner.execute(f"GRANT SELECT ON note TO {late}")
    with (
        psycopg.connect(hospital.owner_url, user=early) as one,
        psycopg.connect(hospital.owner_url, user=late) as two,
    ):
        assert (
            one.execute("UPDATE note SET body = body").rowcount == 3
            and column(two, "SELECT id FROM note") == []
        )
    assert f"a grant but no policy, and see no rows: {late}" in hospital.run("check").stderr


def test_migrate_closes_the_database_runs_the_command_and_opens_it_again(hospital):
    bob = hospital.launch().session("bob")
    bob.execute("BEGIN; SELECT * FROM note FOR UPDATE")
    psql = f"{hospital.server.programs}/psql -X -v ON_ERROR_STOP=1"
    script = f"""{psql} "$DATABASE_URL" -c 'ALTER TABLE note ALTER patient_id TYPE bigint' &&
        {psql} -c "INSERT INTO auth_user (username) VALUES ('tom'); UPDATE auth_user SET username = 'rita' WHERE id = 1" &&
        ! {psql} {hospital.url_for("bob")} -c 'SELECT body FROM note'"""
    assert (
        "closed for a migration" in hospital.run("db", "migrate", "clinic", "--", "sh", "-c", script).stderr
    )
    hospital.stop()
    hospital.start("serve")
    assert column(hospital.session("tom"), "SELECT username FROM auth_user WHERE NOT is_staff") == ["tom"]
    assert column(hospital.session("rita"), "SELECT id FROM auth_user WHERE NOT is_staff ORDER BY id") == [
        2,
        4,
    ]
    assert [row["name"] for row in hospital.listing("db", "link", "clinic")] == ["rita"]
    hospital.run("db", "migrate", "clinic", "--", "sh", "-c", "exit 7", status=7)
    hospital.run("check")
    broken = hospital.run(
        "db", "migrate", "clinic", "--", "sh", "-c", f"{psql} -c 'DROP TABLE rota'", status=2
    )
    assert "is closed to instances until then" in broken.stderr


def test_a_restored_dump_has_the_same_links_and_roles_of_its_own(hospital):
    hospital.launch().stop()
    with hospital.server.connect() as db:
        db.run(f"CREATE DATABASE {hospital.name}_copy OWNER {hospital.name}")
    text = "\n".join(dump(hospital))
    restore = [
        f"{hospital.server.programs}/psql",
        "-X",
        "-v",
        "ON_ERROR_STOP=1",
        f"{hospital.owner_url}_copy",
    ]
    subprocess.run(restore, input=text, text=True, capture_output=True, check=True)
    hospital.write_secret("clinic.url", f"{hospital.owner_url}_copy")
    assert column(hospital.apply().start("serve").session("bob"), "SELECT body FROM note") == ["bob has gout"]
    hospital.write_secret("clinic.url", hospital.owner_url)
    hospital.run("check")


def test_explain_and_who_could_read_it_cover_tables(hospital):
    hospital.launch()
    assert "allowed by the rule role:medic" in hospital.run("explain", "mia", "clinic.note/alice").stdout
    assert "denied" in hospital.run("explain", "bob", "clinic.note/alice", status=1).stdout
    assert (
        "the table's `write`: missing"
        in hospital.run("explain", "bob", "clinic.attachment/bob", "--write", status=1).stdout
    )
    assert "not declared" in hospital.run("explain", "bob", "clinic.payroll", status=2).stderr
    hospital.session("mia").execute("SELECT * FROM note WHERE id = 1")
    assert (
        "holds medical:alice" in hospital.run("explain", "mia", "clinic.note/bob", "--write", status=1).stdout
    )
    readers = {row["user"]: row for row in hospital.portal("/me/access").json["readers"]}
    assert readers.keys() == {"alice", "mia", "rita"} and readers["mia"]["apps"] == ["app"]
    assert readers["mia"]["collections"] == ["clinic.attachment", "clinic.auth_user", "clinic.note"]
    assert hospital.portal("/me/data").status == 200


def test_export_has_her_rows_and_erase_counts_them_or_deletes_them(hospital):
    hospital.launch()
    hospital.session("alice").execute(
        "INSERT INTO session VALUES ('k', 'x'); INSERT INTO draft (body) VALUES ('hers')"
    )
    hospital.session("mia").execute("INSERT INTO draft (body) SELECT body FROM note WHERE id = 1")
    lines = [json.loads(line) for line in hospital.run("data", "export", "alice").stdout.splitlines()]
    assert [(line["table"], line["row"]["id"]) for line in lines] == [
        ("attachment", 1),
        ("auth_user", 1),
        ("draft", 1),
        ("note", 1),
    ]
    assert "asthma" not in hospital.run("data", "export", "mia").stdout
    assert hospital.trail("alice", action="data export", tags=["medical:alice"])
    assert (
        "still has 6 rows (1 in attachment, 1 in auth_user, 2 in draft"
        in hospital.run("data", "erase", "alice").stdout
    )
    assert "no row has been deleted" in hospital.run("data", "erase", "mia", "--databases", status=1).stderr
    assert "erased 6 rows" in hospital.run("data", "erase", "alice", "--databases").stdout
    assert not [line for line in dump(hospital) if "alice" in line or "hers" in line.split("\t")]
    assert column(hospital.session("mia"), "SELECT body FROM note") == ["bob has gout"]


def test_erase_deletes_nothing_if_a_cascade_would_take_others_rows(hospital):
    hospital.launch(
        change="""ALTER TABLE note DROP CONSTRAINT note_author_id_fkey,
        ADD FOREIGN KEY (author_id) REFERENCES auth_user ON DELETE CASCADE"""
    )
    assert "not this person's" in hospital.run("data", "erase", "mia", "--databases", status=1).stderr
    assert column(hospital.owner, "SELECT count(*) FROM note") == [3]


def test_export_and_erase_overlook_no_person_who_is_not_linked(hospital):
    hospital.launch(change="INSERT INTO auth_user (username) VALUES ('Rita'), ('rita')")
    for words in [["export", "rita"], ["erase", "rita", "--databases"]]:
        assert "ppce db link clinic" in hospital.run("data", *words, status=1).stderr
    hospital.run("db", "link", "clinic", "rita", "rita")
    hospital.run("db", "link", "clinic", "Rita", "tom")
    assert '"username": "rita"' in hospital.run("data", "export", "rita").stdout


def test_the_database_is_open_as_soon_as_a_migration_has_ended(hospital):
    bob = hospital.launch().session("bob")

    def is_refused():
        try:
            return not bob.execute("SELECT 1")
        except psycopg.errors.CannotConnectNow:
            return True

    for _ in range(3):
        hospital.owner.execute("UPDATE ppce_rls.installation SET state = 'migrating'")
        until(is_refused)
        hospital.owner.execute("UPDATE ppce_rls.installation SET state = 'open'")
        assert column(hospital.session("bob"), "SELECT body FROM note") == ["bob has gout"]
        bob = hospital.session("bob")


def test_a_scratch_copy_runs_none_of_the_apps_functions(hospital):
    hospital.settings["functions"] = ["stamp"]
    stamp = """CREATE FUNCTION stamp() RETURNS integer LANGUAGE sql SECURITY DEFINER SET search_path = public
        AS 'INSERT INTO payroll (amount) VALUES (7) RETURNING id';
        ALTER TABLE note ADD stamp integer, ALTER stamp SET DEFAULT stamp()"""
    setup = """import subprocess; subprocess.run(["psql", "-c", "SELECT stamp()"])"""
    hospital.launch({"app": {**TUNNEL, **probe(), "env": {"SETUP": setup}}}, change=stamp).run(
        "leaktest", "app"
    )
    assert column(hospital.owner, "SELECT amount FROM payroll") == [1000]


def test_leaktest_plants_rows_in_a_scratch_copy_and_finds_a_table_that_is_open(hospital):
    setup = """import subprocess, builtins, sys
builtins.notes = lambda: subprocess.check_output(["psql", "-Atc", "SELECT body FROM note WHERE id = 1"]).decode()
sys.modules["__main__"].Handler.on_note = lambda it: it.answer(b"") if notes() else it.send_error(404)"""
    app = {**TUNNEL, **probe(), "env": {"SETUP": setup}}
    bob = hospital.launch({"app": TUNNEL, "tried": app}).session("bob")
    before, roles_before = dump(hospital), roles(hospital)
    # The second user gets a 404 for the first user's note, as they should.
    words = ["leaktest", "tried", "--path", "POST /run result = notes()", "--path", "/note"]
    [report] = hospital.listing(*words)
    assert report["result"] == "pass" and report["configured"]["tables"] == 7
    assert report["shared"]["in_answers"] and "clinic.note" in report["shared"]["in_tables"]
    assert "it starts" in hospital.run("check", "--start", "tried").stdout
    assert dump(hospital) == before and roles(hospital) == roles_before
    until(lambda: column(bob, "SELECT body FROM note") == ["bob has gout"])
    hospital.tables["attachment"] = {"label": []}
    assert "**found**: `clinic.attachment`" in hospital.write().run(*words, status=1).stdout


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "does not hold just a PostgreSQL URL"),
        ("mysql://owner:hunter2@db/clinic", "does not hold just a PostgreSQL URL"),
        ("postgres://owner:hunter2@a,b/clinic", "exactly one host"),
        ("postgres://owner:hunter2@db/clinic?colour=red", "colour"),
    ],
)
def test_a_bad_url_is_named_without_its_password(hospital, url, cause):
    hospital.write().write_secret("clinic.url", url)
    error = hospital.run("db", "plan", "clinic", status=2).stderr
    assert cause in error and "hunter2" not in error
    hospital.run("user", "list")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_url_file_may_be_saved_as_windows_does(hospital, encoding):
    url = hospital.owner_url.replace("postgresql:", "postgresql+psycopg:")
    hospital.write().write_secret("clinic.url", f" {url}\r\n".encode(encoding))
    hospital.run("db", "plan", "clinic")


def test_links_and_private_rows_of_format_1_still_open(hospital):
    rows = """UPDATE auth_user SET username = 'alicia' WHERE id = 1; INSERT INTO auth_user (username) VALUES ('Rita'), ('rita');
        INSERT INTO draft (body) VALUES ('about alice'); INSERT INTO session VALUES ('k', 'v')"""
    hospital.launch(change=(ROOT / "tests/databases/stored_format_1.sql").read_text() + rows)
    assert column(hospital.session("alice"), "SELECT body FROM note") == ["alice has asthma"]
    assert column(hospital.session("bob"), "SELECT data FROM session") == ["v"]
    assert column(hospital.session("mia"), "SELECT body FROM draft") == ["about alice"]
    assert hospital.tags("mia") == ["medical:alice"]
    assert [row["name"] for row in hospital.listing("db", "link", "clinic")] == ["Rita", "rita"]


def test_the_portals_download_has_the_rows_that_are_about_the_user_alone(hospital):
    letters = """CREATE TABLE letter (one integer REFERENCES auth_user, two integer REFERENCES auth_user);
        CREATE TABLE grade (who integer REFERENCES auth_user); INSERT INTO grade VALUES (1);
        INSERT INTO letter VALUES (1, 2), (1, NULL), (NULL, NULL)"""
    letter = {"label": ["medical"], "person": ["one", "two"]}
    hospital.launch(
        change=letters, letter=letter, grade={"label": ["medical", "confidential"], "person": "who"}
    )
    lines = [json.loads(line) for line in hospital.portal("/me/data").body.splitlines()]
    assert [line["table"] for line in lines] == ["attachment", "auth_user", "letter", "note"]
    assert lines[2]["row"] == {"one": 1, "two": None} and hospital.reads("alice") == [("alice", "download")]


def test_ctrl_c_ends_a_migration_and_opens_the_database_again(hospital):
    hospital.launch().run("db", "migrate", "clinic", "--", "sh", "-c", "kill -INT $PPID $$", status=1)
    assert column(hospital.session("bob"), "SELECT body FROM note") == ["bob has gout"]


def test_many_functions_that_depend_on_each_other_are_removed(hospital):
    hospital.add_users().apply()
    for number in range(200):
        called = f"ppce_rls.extra_{number - 1}()" if number else "1"
        hospital.owner.execute(f"CREATE FUNCTION ppce_rls.extra_{number}() RETURNS integer RETURN {called}")
    hospital.run("db", "remove", "clinic")
    assert column(hospital.owner, "SELECT to_regnamespace('ppce_rls')") == [None]
