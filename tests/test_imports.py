"""Users and records from files as people save them."""

import json
import os
import pty
import subprocess

import pytest
from harness import Jar

USERS = 'name,level,roles\nBjørn,internal,"medic,trainer"\n"Doe, Jané",,\n'
SPELLINGS = {
    "plain": USERS.encode(),
    "byte-order mark": USERS.encode("utf-8-sig"),
    "UTF-16 with tabs": "name\tlevel\troles\r\nBjørn\tinternal\tmedic,trainer\r\nDoe, Jané\t\t\r\n".encode(
        "utf-16"
    ),
    "Windows-1252 with semicolons": "sep=;\r\nNAME; Level ;Roles;\r\nBjørn;Internal;medic, trainer;\r\nDoe, Jané;;;\r\n".encode(
        "cp1252"
    ),
    "title and blank rows": ("Staff by name,,\nName\n,,\n" + USERS.replace("\n", "\n\n,,\n")).encode(),
    "JSON Lines": '{"Name": "Bjørn", "level": "internal", "roles": ["medic", "trainer"]}\n\n{"name": "Doe, Jané"}'.encode(
        "utf-16"
    ),
}


def imports(clinic, what, content, *flags, status=0):
    (clinic.folder / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return clinic.run(what, "import", "file", *flags, status=status).stderr


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_users_come_out_the_same_however_the_file_was_saved(clinic, spelling):
    assert "imported 2 users" in imports(clinic.write(), "user", SPELLINGS[spelling])
    assert clinic.listing("user", "list") == [
        {"name": "Bjørn", "level": "internal", "roles": ["medic", "trainer"], "subject": None},
        {"name": "Doe, Jané", "level": "public", "roles": [], "subject": None},
    ]


@pytest.mark.parametrize(
    "what, content, said",
    [
        ("user", "name,level\nann,internal\n\nbo,top\n", 'line 4: unknown level "top"'),
        ("user", "name,roles\nann,a\nbo,a,b\n", "line 3: its 3 cells do not fit"),
        ("user", "name,roles\nann,a\nbo;b\n", "line 3: its 1 cells"),
        ("user", "name\nann\nANN\n", "line 3: line 2 also has"),
        ("user", "name\nann\nalice\n", "line 3: there is already a user"),
        ("user", "name,rols\nann,a\n", 'did you mean "roles"'),
        ("user", "name,Name\nann,bo\n", 'line 1: "name" is there twice'),
        ("user", "name,trainer\nann,nobody\n", 'line 2: there is no user "nobody"'),
        ("user", "ann,internal\n", "no line is a header"),
        (
            "user",
            "name\nBjørn\n".encode() + "Åse\n".encode("cp1252"),
            "line 3: it is not UTF-8 text, or mixes",
        ),
        ("data", 'address,note\nreports/a,x\nreports/b,"open\nreports/c,y\n', "line 3: a quotation mark"),
        (
            "data",
            "address;load\nreports/a;1,5\nreports/b;1.234\n",
            'line 3: "1.234" under "load" could be 1.234 or 1234',
        ),
        ("data", "address,a,b\nreports/a,1,2\nreports/b,1", "line 3: its 2 cells"),
        (
            "data",
            "collection,person,key\nsessions,bob,a\nsessions,nobody,b\n",
            'line 3: there is no user "nobody"',
        ),
        (
            "data",
            "collection,person,key\nreports,bob,a\n",
            "line 2: the address of a record in this collection is reports/KEY",
        ),
        ("data", "address,a\nreports/a,1\nreports/one,2\n", "line 3: there is such a record already"),
        ("data", "address,a\nreports/a,1\nreports/a,2\n", "line 3: line 2 has the same address"),
        (
            "data",
            json.dumps({"address": "reports/a", "body": "x" * 100_000}) + '\n{"address": ',
            "line 2: it is not a JSON object",
        ),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_wrong_or_ambiguous_file_imports_nothing_and_names_its_line(clinic, what, content, said):
    before = clinic.fill().run("audit", "head").stdout
    assert said in imports(clinic, what, content, status=1)
    assert clinic.run("audit", "head").stdout == before and not list(
        (clinic.folder / "state/bodies").iterdir()
    )
    assert (len(clinic.listing("user", "list")), len(clinic.addresses())) == (5, 6)


def test_the_other_columns_become_a_json_record(clinic):
    table = 'Person;Key;Load;Id;Note;Empty\nALICE;2026/1;1.234,5;007;"two\nlines";\nbob;2;1.234;12;5\'11";\n'
    said = imports(clinic.fill(), "data", table, "--collection", "sessions", "--decimal-mark", "comma")
    assert said.count("warning") == 1 and '"id" has numbers, but text on line 2' in said
    assert json.loads(clinic.get("sessions/alice/2026/1")) == {
        "load": 1234.5,
        "id": "007",
        "note": "two\nlines",
    }
    assert json.loads(clinic.get("sessions/bob/2")) == {"load": 1234, "id": 12, "note": "5'11\""}
    imports(clinic, "data", '{"address": "reports/one", "N": 123456789012345678901234567890}', "--replace")
    assert clinic.get("reports/one") == '{"N":123456789012345678901234567890}'


@pytest.mark.both_databases
def test_passwords_relations_and_consents_are_imported_and_replaced(clinic):
    clinic.open({})
    table = "name,password,trainer,consents,email\nann,correct horse,tom;bo,Research,a@b\nbo,,,,\n"
    assert '"email" was not used' in imports(clinic, "user", table)
    Jar(clinic).sign_in("ann")
    assert {row["user"] for row in clinic.listing("relation", "list", "ann")} == {
        "tom",
        "bo",
    } and clinic.listing("consent", "list")
    imports(clinic, "user", "name,trainer,consents\nann,bo,\n", "--replace")
    assert {row["user"] for row in clinic.listing("relation", "list", "ann")} == {
        "bo"
    } and not clinic.listing("consent", "list")
    Jar(clinic).sign_in("ann")


def test_a_terminal_gets_a_progress_bar(clinic):
    (clinic.write().folder / "file").write_text(
        "name,password\n" + "".join(f"u{n},correct horse\n" for n in range(10))
    )
    clinic.environment["TERM"] = "xterm"
    ours, theirs = pty.openpty()
    subprocess.run([clinic.binary, "user", "import", "file"], stderr=theirs, check=True, **clinic.options())
    assert b"%, " in os.read(ours, 1 << 16)


@pytest.mark.both_databases
def test_more_large_records_than_descriptors(clinic):
    rows = (json.dumps({"key": f"{n}.json", "text": "x" * 70_000}) for n in range(100))
    (clinic.fill().folder / "file").write_text("\n".join(rows))
    command = ["prlimit", "--nofile=64", clinic.binary, "data", "import", "file", "--collection", "reports"]
    subprocess.run(command, check=True, **clinic.options())
    assert len(json.loads(clinic.run("data", "get", "reports/99.json").stdout)["text"]) == 70_000
