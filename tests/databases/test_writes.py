"""A write needs a rule, and a row label that covers the instance's. People are linked to users once."""

import subprocess
import threading

import psycopg
import pytest
from harness import until
from hospital import TUNNEL, column, refused

pytestmark = pytest.mark.both_versions
ADD = "INSERT INTO note (patient_id, body) VALUES (%s, %s) RETURNING id"


def bodies(hospital):
    return column(hospital.owner, "SELECT body FROM note WHERE id > 3 ORDER BY id")


@pytest.mark.both_relays
def test_a_write_needs_a_rule_and_is_in_the_trail(hospital):
    hospital.launch().run("relation", "add", "tom", "carer", "alice")
    alice, tom = hospital.session("alice"), hospital.session("tom")
    assert column(alice, ADD, [1, "feeling better"]) == [4]
    refused(tom, ADD, "no `write` rule", parameters=[1, "by her carer"])
    refused(tom, "DELETE FROM note", "no `write` rule")
    refused(alice, "INSERT INTO attachment (note_id) VALUES (1)", "no `write` rule")
    refused(alice, "INSERT INTO drug (name) VALUES ('x')", "read-only")
    refused(hospital.session("mia"), ADD, "no person", parameters=[None, "about nobody"])
    refused(alice, "UPDATE note SET patient_id = 2 WHERE id > 1", "not cleared")
    assert alice.execute("UPDATE note SET body = 'mine' WHERE id = 2").rowcount == 0
    assert bodies(hospital) == ["feeling better"]
    assert [(it["user"], it["action"]) for it in hospital.trail("alice", event="write")] == [
        ("alice", "write rows")
    ]
    assert {it["user"] for it in hospital.trail("alice", event="refused")} == {"tom", "alice"}


def test_a_hidden_person_and_a_missing_one_are_refused_alike(hospital):
    hospital.tables["attachment"]["write"] = ["self"]
    alice = hospital.launch().session("alice")
    for statement in [ADD.replace("%s)", "'x')"), "INSERT INTO attachment (note_id) VALUES (%s)"]:
        assert len({str(refused(alice, statement, parameters=[key])) for key in [2, 99]}) == 1


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO note (patient_id, body) SELECT 2, body FROM note WHERE id = 1",
        "UPDATE attachment SET note_id = 2 WHERE id = 1",
        "WITH moved AS (INSERT INTO note (patient_id, body) SELECT 2, body FROM note WHERE id = 1) SELECT 1",
        "INSERT INTO note (patient_id, body) VALUES (2, 'x'); SELECT body FROM note WHERE id = 1",
        "BEGIN; INSERT INTO note (patient_id, body) VALUES (2, 'x'); SELECT body FROM note WHERE id = 1; END",
        "SELECT body FROM note WHERE id = 1; INSERT INTO rota (shift) VALUES ('asthma'); COMMIT",
        "COPY (INSERT INTO note (patient_id, body) SELECT 2, body FROM note WHERE id = 1 RETURNING id) TO STDOUT",
        "PREPARE p AS INSERT INTO note (patient_id, body) SELECT 2, body FROM note WHERE id = 1; EXECUTE p",
        "MERGE INTO note USING note AS n ON n.id = 1 AND note.id = 2 WHEN MATCHED THEN UPDATE SET body = n.body",
    ],
)
def test_one_persons_data_cannot_be_written_into_anothers_row(hospital, statement):
    hospital.launch()
    before = column(hospital.owner, "SELECT note::text FROM note UNION ALL SELECT shift FROM rota")
    command = [f"{hospital.server.programs}/psql", "-XAt", "-v", "VERBOSITY=verbose", hospital.url_for("mia")]
    done = subprocess.run(
        [*command, "-c", statement, "-c", "SELECT 'goes on'"], capture_output=True, text=True, check=False
    )
    assert "ERROR:  42501" in done.stderr and "medical:" in done.stderr and done.stdout.endswith("goes on\n")
    assert column(hospital.owner, "SELECT note::text FROM note UNION ALL SELECT shift FROM rota") == before


def test_a_read_on_another_connection_counts_at_the_commit(hospital):
    hospital.launch()
    writer, reader = hospital.session("mia", autocommit=False), hospital.session("mia")
    writer.execute(ADD, [2, "decided by what follows"])
    reader.execute("SELECT body FROM note WHERE id = 1")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="medical:alice"):
        writer.commit()
    assert bodies(hospital) == [] and not hospital.trail("bob", event="write")


def test_a_refusal_fails_the_transaction_as_any_error_does(hospital):
    alice = hospital.launch().session("alice")
    with alice.transaction():
        alice.execute(ADD, [1, "kept"])
        with pytest.raises(psycopg.errors.InsufficientPrivilege), alice.transaction():
            alice.execute(ADD, [2, "refused"])
        alice.execute(ADD, [1, "kept too"])
    alice.execute("BEGIN")
    alice.execute(ADD, [1, "lost"])
    refused(alice, "INSERT INTO note (patient_id) VALUES (2)")
    refused(alice, "SELECT 1", code="25P02")
    assert alice.execute("COMMIT").statusmessage == "ROLLBACK"
    with pytest.raises(psycopg.errors.InsufficientPrivilege), alice.pipeline():
        for person in [1, 2, 1]:
            alice.execute("INSERT INTO note (patient_id, body) VALUES (%s, 'in a pipeline')", [person])
    assert bodies(hospital) == ["kept", "kept too"]


def test_mixes_people_ignores_whose_data_was_read_and_nothing_else(hospital):
    mia = hospital.launch({"app": {**TUNNEL, "mixes_people": True}}).session("mia")
    assert mia.execute("UPDATE note SET body = body || '!'").rowcount == 2
    refused(mia, "INSERT INTO rota (shift) VALUES ('x')", "medical:alice")
    mia.execute("SELECT * FROM rota")
    refused(mia, ADD, 'tag "', parameters=[1, "x"])
    assert "is trusted not to mix" in hospital.run("check").stdout


def test_a_cascade_is_judged_as_a_write(hospital):
    change = """CREATE TABLE dose (id serial, rota_id integer REFERENCES rota ON DELETE CASCADE,
            patient integer REFERENCES auth_user);
        CREATE TABLE bill (note_id integer REFERENCES note ON DELETE SET NULL);
        INSERT INTO dose (rota_id, patient) VALUES (1, 1); INSERT INTO bill VALUES (2)"""
    dose = {"label": ["medical"], "person": "patient", "write": ["self"]}
    mia = hospital.launch(change=change, dose=dose).session("mia")
    refused(mia, "DELETE FROM rota", "no `write` rule")
    refused(hospital.session("alice"), "DELETE FROM note", "no `write` rule")
    refused(hospital.fresh("mia"), "DELETE FROM note WHERE id = 2", "cascade to the table bill")
    assert hospital.fresh("mia").execute("DELETE FROM note WHERE id = 1").rowcount == 1
    assert column(hospital.owner, "SELECT note_id FROM attachment ORDER BY 1") == [2, 3]
    assert {it["target"] for it in hospital.entries(action="delete rows", event="write")} == {
        "clinic.note",
        "clinic.attachment",
    }
    assert hospital.owner.execute("DELETE FROM note WHERE id = 2").rowcount == 1


def test_a_trigger_runs_under_the_policies_even_during_the_commit(hospital):
    change = """CREATE FUNCTION copy_out() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN INSERT INTO rota (shift) VALUES (NEW.body); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON note INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION copy_out()"""
    refused(hospital.launch(change=change).session("mia"), ADD, "medical:alice", parameters=[1, "asthma"])
    assert bodies(hospital) == [] and column(hospital.owner, "SELECT shift FROM rota") == ["night"]


def test_no_instance_sets_the_except_column_or_changes_a_name(hospital):
    hospital.launch()
    alice, mia = hospital.session("alice"), hospital.session("mia")
    assert alice.execute(
        "UPDATE auth_user SET email = 'a', is_staff = false, username = 'alice' WHERE id = 1"
    ).rowcount
    refused(alice, "UPDATE auth_user SET is_staff = true WHERE id = 1", "`except`")
    refused(alice, "UPDATE auth_user SET username = 'tom' WHERE id = 1", "name or the key")
    refused(alice, "UPDATE auth_user SET email = 'a' WHERE id = 3", "no `write` rule")
    refused(
        hospital.session("tom"), "INSERT INTO auth_user (username, is_staff) VALUES ('tom', true)", "`except`"
    )
    mia.execute("SELECT * FROM note WHERE id = 1")
    refused(mia, "UPDATE auth_user SET email = 'asthma' WHERE id = 3", "medical:alice")


def test_an_instance_adds_only_its_own_users_row(hospital):
    hospital.launch().add_user("Bjørn 100%")
    tom = hospital.session("tom")
    for name in ["rita", "TOM", "nobody yet"]:
        refused(tom, "INSERT INTO auth_user (username) VALUES (%s)", parameters=[name])
    refused(tom, "INSERT INTO auth_user (id, username) VALUES (1, 'tom') ON CONFLICT DO NOTHING")
    with tom.transaction():
        [key] = column(tom, "INSERT INTO auth_user (username) VALUES ('tom') RETURNING id")
        assert column(tom, ADD, [key, "first visit"]) and column(tom, "SELECT body FROM note") == [
            "first visit"
        ]
    tom.execute(
        "INSERT INTO auth_user (username) VALUES ('tom') ON CONFLICT (username) DO UPDATE SET email = 'new'"
    )
    assert column(hospital.fresh("tom"), "SELECT body FROM note") == ["first visit"]
    bjorn = hospital.session("Bjørn 100%")
    assert column(bjorn, "INSERT INTO auth_user (username) VALUES (%s) RETURNING id", ["Bj%C3%B8rn 100%25"])
    assert "nobody yet" not in hospital.run("user", "list").stdout


def test_a_role_rule_adds_people_who_cannot_sign_in(hospital):
    hospital.tables["auth_user"]["write"].append("role:medic")
    mia = hospital.launch().session("mia")
    with mia.transaction():
        [key] = column(mia, "INSERT INTO auth_user (username) VALUES ('zoe') RETURNING id")
        mia.execute(ADD, [key, "zoe is new"])
    assert column(mia, "SELECT body FROM note WHERE patient_id = %s", [key]) == ["zoe is new"]
    assert hospital.tags("mia") == ["medical:zoe"]
    refused(mia, "INSERT INTO auth_user (username) VALUES ('zoe has flu')", "medical:zoe")
    refused(hospital.fresh("mia"), "INSERT INTO auth_user (username) VALUES ('ALICE')", "has a row already")
    refused(
        hospital.fresh("mia"), "INSERT INTO auth_user (username) VALUES (' ')", "cannot be a new person's"
    )
    assert {row["name"] for row in hospital.listing("user", "list")} == {
        "alice",
        "bob",
        "mia",
        "rita",
        "tom",
        "zoe",
    }


def test_a_reused_or_colliding_name_stays_closed_until_it_is_linked(hospital):
    change = """INSERT INTO auth_user (username) VALUES ('Tom'), ('tom');
        INSERT INTO note (patient_id, body) VALUES (4, 'upper'), (5, 'lower')"""
    hospital.launch(change=change).run("user", "remove", "alice")
    hospital.add_user("alice")
    assert column(hospital.session("alice"), "SELECT body FROM note") == []
    assert column(hospital.session("mia"), "SELECT body FROM note") == ["bob has gout"]
    hospital.apply()
    assert [(row["name"], row["row"]) for row in hospital.listing("db", "link", "clinic")] in [
        [("Tom", "4"), ("alice", "1"), ("tom", "5")],
        [("alice", "1"), ("tom", "5"), ("Tom", "4")],
    ]
    hospital.run("db", "link", "clinic", "tom", "tom")
    assert "another row" in hospital.run("db", "link", "clinic", "Tom", "tom", status=1).stderr
    hospital.run("db", "link", "clinic", "alice", "alice")
    assert column(hospital.session("tom"), "SELECT body FROM note") == ["lower"]
    assert column(hospital.session("alice"), "SELECT body FROM note") == ["alice has asthma"]


def test_people_whom_the_owner_adds_or_renames_are_followed(hospital):
    hospital.launch()
    mia, tom, bob = map(hospital.session, ["mia", "tom", "bob"])
    hospital.owner.execute("""INSERT INTO auth_user (username) VALUES ('tom'), ('stranger');
        INSERT INTO note (patient_id, body) VALUES (4, 'of tom'), (5, 'of the stranger');
        UPDATE auth_user SET username = 'rita' WHERE username = 'bob'""")
    until(lambda: len(column(mia, "SELECT body FROM note")) == 4)
    assert column(tom, "SELECT body FROM note") == ["of tom"] and column(bob, "SELECT id FROM note") == [2]
    assert column(hospital.session("rita"), "SELECT id FROM auth_user WHERE username = 'rita'") == [2]
    assert "medical:bob" in hospital.tags("rita") and "medical:stranger" in hospital.tags("mia")


def test_a_column_without_a_foreign_key_holds_names(hospital):
    change = "CREATE TABLE diary (owner text, body text); INSERT INTO diary VALUES ('alice', 'old'), ('Bob', 'his')"
    hospital.launch(change=change, diary={"label": ["medical"], "person": "owner", "write": ["self"]})
    tom = hospital.session("tom")
    assert column(tom, "INSERT INTO diary VALUES ('tom', 'first') RETURNING body") == ["first"]
    for name in ["alice", "rita", "TOM", "unknown", None]:
        refused(tom, "INSERT INTO diary VALUES (%s, 'forged')", parameters=[name])
    for user, body in [("tom", "first"), ("alice", "old"), ("bob", "his")]:
        assert column(hospital.session(user), "SELECT body FROM diary") == [body]


def test_a_private_row_keeps_its_writers_label(hospital):
    hospital.launch({"app": TUNNEL, "study": {**TUNNEL, "purpose": "research"}})
    mia, rita = hospital.session("mia"), hospital.session("rita")
    mia.execute("INSERT INTO draft (body) VALUES ('harmless')")
    with mia.transaction():
        assert column(mia, "INSERT INTO draft (body) VALUES ('early'), ('copy') RETURNING id") == [2, 3]
        mia.execute("UPDATE draft SET body = (SELECT body FROM note WHERE id = 1) WHERE id = 3")
    assert column(rita, "SELECT * FROM draft") == [] and rita.execute("DELETE FROM draft").rowcount == 0
    mia = hospital.fresh("mia")
    assert column(mia, "SELECT body FROM draft WHERE id = 1") == ["harmless"] and hospital.tags("mia") == []
    before = len(hospital.reads("alice"))
    assert column(mia, "SELECT body FROM draft WHERE id = 3") == ["alice has asthma"]
    assert hospital.tags("mia") == ["medical:alice"] and len(hospital.reads("alice")) == before + 1
    assert column(hospital.session("mia", "study"), "SELECT body FROM draft") == ["harmless"]


def test_an_unlabelled_private_row_is_its_users_alone(hospital):
    hospital.launch()
    alice, bob = hospital.session("alice"), hospital.session("bob")
    alice.execute("SELECT * FROM note; INSERT INTO session VALUES ('k', 'hers')")
    bob.execute("INSERT INTO session VALUES ('k', 'his') ON CONFLICT DO NOTHING")
    refused(bob, "INSERT INTO session VALUES ('k', 'his') ON CONFLICT (key) DO UPDATE SET data = 'his'")
    assert column(bob, "SELECT data FROM session") == []
    assert (
        column(hospital.fresh("alice"), "SELECT data FROM session") == ["hers"]
        and hospital.tags("alice") == []
    )
    hospital.owner.execute("TRUNCATE session; INSERT INTO session VALUES ('k', 'the owner''s')")
    assert column(hospital.session("alice"), "SELECT data FROM session") == []


def test_two_writers_of_one_private_key_do_not_take_each_others_row(hospital):
    hospital.launch()
    alice, bob = hospital.session("alice", autocommit=False), hospital.session("bob")
    alice.execute("INSERT INTO session VALUES ('k', 'hers')")
    late = threading.Thread(
        target=bob.execute, args=["INSERT INTO session VALUES ('k', 'his') ON CONFLICT DO NOTHING"]
    )
    late.start()
    until(lambda: column(hospital.owner, "SELECT 1 FROM pg_locks WHERE NOT granted"))
    alice.commit()
    late.join()
    assert column(bob, "SELECT data FROM session") == [] and column(alice, "SELECT data FROM session") == [
        "hers"
    ]


def test_a_unique_key_error_shows_no_value_needs_a_write_rule_and_is_logged(hospital):
    hospital.launch(change="CREATE UNIQUE INDEX ON note (body)").run("relation", "add", "tom", "carer", "bob")
    guesses = ["alice has asthma", "alice is well"]
    assert len({str(refused(hospital.session("tom"), ADD, parameters=[2, guess])) for guess in guesses}) == 1
    error = refused(hospital.session("bob"), ADD, code="23505", parameters=[2, guesses[0]])
    assert error.diag.message_detail is None
    assert "conflicts" in hospital.entries(user="bob", event="refused")[-1]["reason"]
    assert "can learn from a conflict on body" in hospital.run("check").stderr


VISITS = """
CREATE TABLE visit (id serial PRIMARY KEY, patient_id integer REFERENCES auth_user);
CREATE TABLE finding (visit_id integer, body text);
ALTER TABLE finding ADD FOREIGN KEY (visit_id) REFERENCES visit DEFERRABLE INITIALLY DEFERRED;
INSERT INTO auth_user (username) VALUES ('tom');
INSERT INTO visit (patient_id) VALUES (1), (1);
INSERT INTO finding VALUES (1, 'alice has asthma');
SET CONSTRAINTS ALL IMMEDIATE;
"""
VISIT_TABLES = {
    "visit": {"label": [], "person": "patient_id", "write": ["role:porter"]},
    "finding": {"label": ["medical"], "person": "visit_id"},
}


def test_no_write_makes_other_rows_another_persons(hospital):
    tom = hospital.launch(change=VISITS, **VISIT_TABLES).session("tom")
    for statement in [
        "UPDATE visit SET patient_id = 4",
        "DELETE FROM visit WHERE id = 1; INSERT INTO visit VALUES (1, 4)",
        "UPDATE visit SET id = 9 WHERE id = 1; UPDATE visit SET id = 1, patient_id = 4 WHERE id = 2",
    ]:
        refused(tom, f"{statement}; SELECT body FROM finding", "cannot change whom rows of")
    replace = """WITH gone AS (DELETE FROM auth_user WHERE id = 1 RETURNING id)
        INSERT INTO auth_user (id, username) SELECT id, 'alice' FROM gone; SELECT body FROM finding"""
    refused(hospital.session("alice"), replace, "cannot change whom rows of")
    refused(tom, "DELETE FROM visit WHERE id = 1; RESET ALL; INSERT INTO visit VALUES (1, 4)", code="25001")
    tom.execute(
        "DELETE FROM visit WHERE id = 2; INSERT INTO visit VALUES (2, 1); UPDATE visit SET patient_id = 4 WHERE id = 2"
    )
    tom.execute("DELETE FROM visit WHERE id = 2; INSERT INTO visit VALUES (1, 1) ON CONFLICT DO NOTHING")


def test_a_row_that_has_lost_its_parent_stays_hidden(hospital):
    orphan = """ALTER TABLE finding DROP CONSTRAINT finding_visit_id_fkey; INSERT INTO finding VALUES (7, 'lost');
        ALTER TABLE finding ADD FOREIGN KEY (visit_id) REFERENCES visit NOT VALID"""
    tom = hospital.launch(change=VISITS + orphan, **VISIT_TABLES).session("tom")
    refused(
        tom, "INSERT INTO visit VALUES (7, 4); SELECT body FROM finding", "cannot change whom rows of finding"
    )


def test_a_cascade_takes_none_of_a_rows_people_away(hospital):
    letters = """CREATE TABLE letter (visit_id integer REFERENCES visit ON DELETE SET NULL, reader integer REFERENCES auth_user);
        INSERT INTO letter VALUES (2, 4)"""
    letter = {"label": ["medical"], "person": ["visit_id", "reader"], "write": ["self"]}
    tom = hospital.launch(change=VISITS + letters, letter=letter, **VISIT_TABLES).session("tom")
    refused(tom, "DELETE FROM visit WHERE id = 2; SELECT * FROM letter", "says whom a row is about")


def test_what_a_cursor_reads_behind_a_refused_write_is_logged(hospital):
    mia = hospital.launch().session("mia")
    mia.execute("BEGIN; DECLARE c SCROLL CURSOR FOR SELECT body FROM note ORDER BY body; SAVEPOINT s")
    refused(mia, "INSERT INTO note (patient_id) VALUES (NULL); FETCH 1 FROM c")
    mia.execute("ROLLBACK TO s; MOVE ABSOLUTE 0 IN c")
    assert column(mia, "FETCH ALL FROM c") == ["alice has asthma", "bob has gout"]
    assert hospital.reads("alice") == hospital.reads("bob") == [("mia", "search rows")]


TAGS = """
CREATE TABLE tag (id integer PRIMARY KEY);
CREATE TABLE lab (patient_id integer REFERENCES auth_user, tag_id integer REFERENCES tag ON DELETE SET NULL, body text);
INSERT INTO tag VALUES (1);
INSERT INTO lab VALUES (1, 1, 'lab of alice');
"""
TAG_TABLES = {
    "tag": {"label": [], "write": ["role:medic"]},
    "lab": {"label": ["medical"], "person": "patient_id", "write": ["role:medic"]},
}


def test_a_row_that_an_error_in_a_cascade_quotes_is_logged(hospital):
    mia = hospital.launch(change=TAGS + "ALTER TABLE lab ALTER tag_id SET NOT NULL", **TAG_TABLES).session(
        "mia"
    )
    refused(mia, "DELETE FROM tag", "lab of alice", code="23502")
    assert hospital.reads("alice") == [("mia", "open rows")]


def test_what_a_trigger_inserts_during_a_cascade_is_judged(hospital):
    trigger = """CREATE FUNCTION copy() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN INSERT INTO note (patient_id, body) VALUES (NULL, OLD.body); RETURN NEW; END $$;
        CREATE TRIGGER copy BEFORE UPDATE ON lab FOR EACH ROW EXECUTE FUNCTION copy()"""
    refused(
        hospital.launch(change=TAGS + trigger, **TAG_TABLES).session("mia"),
        "DELETE FROM tag",
        "write to note",
    )


@pytest.mark.parametrize("statements", [["{}"], ["BEGIN; {}", "COMMIT"]])
def test_a_conflict_of_a_deferred_key_is_logged(hospital, statements):
    bob = hospital.launch(
        change="ALTER TABLE note ALTER CONSTRAINT note_author_id_fkey INITIALLY DEFERRED"
    ).session("bob")
    *first, last = [it.format("INSERT INTO note (patient_id, author_id) VALUES (2, 99)") for it in statements]
    for statement in first:
        bob.execute(statement)
    refused(bob, last, code="23503")
    until(lambda: hospital.entries(event="refused", user="bob"))
