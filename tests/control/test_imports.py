"""Users and records from files as people save them."""

import datetime
import io
import json
import os
import pty
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import openpyxl
import pytest
from harness import Jar, hello, until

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


def users(clinic):
    return [(row["name"], row["level"], row["roles"]) for row in clinic.listing("user", "list")]


def imports(clinic, what, content, *flags, status=0):
    (clinic.folder / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return clinic.run(what, "import", "file", *flags, status=status).stderr


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_users_come_out_the_same_however_the_file_was_saved(clinic, spelling):
    assert "imported 2 users" in imports(clinic.write(), "user", SPELLINGS[spelling])
    assert users(clinic) == [("Bjørn", "internal", ["medic", "trainer"]), ("Doe, Jané", "public", [])]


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
        ("user", "name,level\nann,internal\nTotal: 1,\n", 'line 3: "Total: 1" looks like a total'),
        ("user", "name\nann\n(1 row)\n", 'line 3: "(1 row)" looks like a total'),
        ("user", "name\nann\n".encode("utf-16-le"), "give --encoding"),
        ("user", b"PK\x03\x04 and no more", "cannot be read as an .xlsx workbook"),
        ("data", "collection,key,n\nreports,a,1\nreports,Total,1\n", 'line 3: "Total" looks like a total'),
        ("data", 'address,shirts\nreports/a,"8,10"\n', 'line 2: "8,10" under "shirts" could be 8.10 or text'),
        (
            "data",
            "address;shirts\nreports/a;8,10\nreports/b;3,7,12\n",
            'line 2: the cell under "shirts" could',
        ),
        ("data", '[{"address": "reports/a", "body": "x"},\n', "the array has no end"),
        ("user", "ann,internal\n", "no line is a header"),
        (
            "user",
            "name\nBjørn\n".encode("utf-8-sig") + "Åse\n".encode("cp1252"),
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


@pytest.mark.parametrize(
    "encoding, names",
    [
        ("windows-1250", ["Jiří Dvořák", "Małgorzata Świątek", "Łukasz Wałęsa"]),
        ("windows-1251", ["Иван Петров", "Мария Соколова"]),
    ],
)
def test_a_legacy_encoding_is_detected_and_named(clinic, encoding, names):
    table = "name;level\r\n" + "".join(f"{name};internal\r\n" for name in names)
    assert f"read the file as {encoding}" in imports(clinic.write(), "user", table.encode(encoding))
    assert [row[0] for row in users(clinic)] == names


def test_the_encoding_can_be_given(clinic):
    said = imports(clinic.write(), "user", "name\nŁ\n".encode("cp1250"), "--encoding", "windows-1250")
    imports(clinic, "user", "name\nann\n".encode("utf-16-le"), "--encoding", "utf-16le")
    assert "read the file" not in said and [row[0] for row in users(clinic)] == ["ann", "Ł"]
    assert "WHATWG" in imports(clinic, "user", "name\nbo\n", "--encoding", "klingon", status=2)


def workbook(**sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


def test_a_workbook_gives_what_its_csv_would(clinic):
    staff = [["Staff"], [], ["Name", "Level", "Roles"], ["Łukasz", "internal", "medic, trainer"], [4711]]
    imports(clinic.write(), "user", workbook(notes=[["nothing here"]], staff=staff))
    assert users(clinic) == [("4711", "public", []), ("Łukasz", "internal", ["medic", "trainer"])]
    day, moment = datetime.date(2026, 3, 1), datetime.datetime(2026, 3, 1, 8, 15)
    row = [day, 1.234, 420, "007", moment, moment.time(), None, "x"]
    table = [["Key", "Ratio", "Load", "Id", "At", "Time", "Empty", "Note"], row]
    two = workbook(march=table, april=table)
    assert "give --sheet" in imports(clinic, "data", two, "--collection", "reports", status=1)
    clinic.run("data", "import", "-", "--collection", "reports", "--sheet", "april", stdin=two)
    assert json.loads(clinic.get("reports/2026-03-01")) == {
        "ratio": 1.234,
        "load": 420,
        "id": "007",
        "at": "2026-03-01T08:15:00",
        "time": "08:15:00",
        "note": "x",
    }


def test_a_list_in_a_cell_stays_text_once_the_decimal_mark_is_known(clinic):
    imports(clinic.write(), "data", 'address,shirts\nreports/a,"8,10"\n', "--decimal-mark", "point")
    assert json.loads(clinic.get("reports/a")) == {"shirts": "8,10"}


def test_an_address_twice_is_refused_with_replace_too(clinic):
    table = "address,a\nreports/one,1\nreports/b,1\nreports/one,2\n"
    assert "line 4: line 2 has the same" in imports(clinic.fill(), "data", table, "--replace", status=1)


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_memory_does_not_grow_with_the_file(clinic, kind):
    def peak(count):
        row = "reports/{}-{},{}" if kind == "csv" else '{{"address": "reports/{}-{}", "text": "{}"}}'
        rows = [row.format(count, n, "x" * 1000) for n in range(count)]
        (clinic.folder / "file").write_text("\n".join(["address,text"] * (kind == "csv") + rows))
        with subprocess.Popen([clinic.binary, "data", "import", "file"], **clinic.options()) as process:
            most = 0
            while process.poll() is None:
                with open(f"/proc/{process.pid}/status") as status:
                    most = max([most, *(int(line.split()[1]) for line in status if "RssAnon" in line)])
                time.sleep(0.01)
        assert process.returncode == 0
        return most << 10

    clinic.write()
    assert peak(20_000) - peak(5000) < 8 << 20


def test_a_workbook_keeps_leading_zeros_and_refuses_cells_without_a_clear_value(clinic):
    def saved(change, value):
        book, file = (
            openpyxl.load_workbook(io.BytesIO(workbook(a=[["address", "n"], ["reports/a", value]]))),
            io.BytesIO(),
        )
        change(book.active)
        book.save(file)
        return file.getvalue()

    clinic.write()
    for change, value, said in [
        (lambda _: None, "=2*3", "line 2: a formula has not been calculated"),
        (lambda _: None, "#N/A", "line 2: a cell has the error #N/A"),
        (lambda sheet: sheet.merge_cells("B2:B3"), 1, "line 2: a cell is merged"),
    ]:
        assert said in imports(clinic, "data", saved(change, value), status=1)
    imports(clinic, "data", saved(lambda sheet: setattr(sheet["B2"], "number_format", "0000"), 150))
    assert json.loads(clinic.get("reports/a")) == {"n": "0150"}


def test_a_total_is_told_from_a_name(clinic):
    clinic.write()
    for total in ["Total", "Total:2", "Total 2 users", "Total (2)", '"Total: 1,204"', "2 users", "Sum: 2"]:
        assert "looks like a total" in imports(clinic, "user", f"name,level\nann,\n{total},\n", status=1)
    imports(clinic, "user", "name\nSum\nCount\nRoom: 101\ntotal2\nTotal Recall\n")


def test_passwords_that_are_imported_through_a_pipe_reach_no_disk(ppce):
    def copies():
        found = []
        for link in Path(f"/proc/{importing.pid}/fd").iterdir():
            with suppress(OSError):
                if link.is_file() and b"correct horse" in link.read_bytes():
                    found.append(os.readlink(link))
        return found

    ppce.configure({"app": hello()})
    command = [ppce.binary, "user", "import", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, **ppce.options()) as importing:
        print("name,password\ndana,correct horse battery", file=importing.stdin, flush=True)
        until(copies)
        assert all(it.startswith("/memfd:") for it in copies())
    assert importing.returncode == 0 and "dana" in [row["name"] for row in ppce.listing("user", "list")]


@pytest.mark.both_databases
def test_an_import_that_adds_a_user_first_still_takes_a_role_away_at_once(clinic):
    clinic.staffed({})
    assert clinic.portal("/users", "ada").status == 200
    imports(clinic, "user", "name,roles\nnewcomer,medic\nada,medic\n", "--replace")
    assert clinic.portal("/users", "ada").status == 403
