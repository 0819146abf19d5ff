"""The same records under /data."""

import os
import random
import re
import signal
import sqlite3
import sys
import time
import zlib
from contextlib import closing
from pathlib import Path

import pytest
from clinic import ALL, EACCES, READS, Clinic
from harness import IS_ROOT, ORDINARY, descendants, name_of, need, need_fuse, probe, program, until

HERS = "/data/sessions/alice"


@pytest.fixture
def files(clinic):
    need_fuse()
    return clinic.open({"app": probe(files=True, **ALL)})


def shell(clinic, script, user="alice"):
    run = f"done = subprocess.run(['bash', '-ec', {script!r}], capture_output=True, text=True)"
    return clinic.inside(f"{run}\nresult = done.stdout + done.stderr + '!' * bool(done.returncode)", user)


def file_servers(clinic, user):
    [row] = clinic.ps(user=user)
    return [pid for pid in descendants(row["pid"]) if name_of(pid) == "ppce-files"]


def with_device(clinic, mode):
    """Wraps a command in a mount namespace of its own, where /dev/fuse is another node with this mode."""
    need(IS_ROOT, "root, to make a device node")
    mount = f"mount -t tmpfs none {clinic.folder}/apps/dev && mknod -m {mode} $0 c 10 229 && mount --bind $0 /dev/fuse"
    (clinic.folder / "apps/dev").mkdir()
    ids = f"--reuid {ORDINARY} --regid {ORDINARY} --clear-groups"
    script = f'{mount} && umount {clinic.folder}/apps/dev && exec setpriv {ids} "$@"'
    return [program("unshare"), "--mount", "sh", "-c", script, clinic.folder / "apps/dev/fuse"]


def test_looking_inside_a_folder_is_a_read_and_looking_at_it_is_not(files):
    assert shell(files, "ls /data; ls -l /data/sessions | cut -c1-10", "tom").split() == [
        *sorted(ALL["reads"]), "total", "0", "drwxr-xr-x", "drwxr-xr-x"
    ]  # fmt: skip
    assert files.label("tom") == [] and not files.trail("alice", event="read")
    assert files.inside(f"result = os.path.exists('{HERS}/none')", "tom") is False
    assert files.label("tom") == ["internal", "training:alice"]
    assert shell(files, f"cat {HERS}/one {HERS}/one", "tom") == "secret of sessions/alice" * 2
    assert [row["action"] for row in files.trail("alice", user="tom")] == ["get", "get", "look"]
    for path in ["sessions/bob", "sessions/nobody", "sessions/bob/one", "injuries/alice/one"]:
        assert files.inside(f"os.stat('/data/{path}')", "tom") == EACCES
    assert files.label("tom") == ["internal", "training:alice"] and files.trail("bob", event="refused")


def test_ordinary_habits_work(files):
    script = f"""cd {HERS}
        echo one > a.tmp; mv a.tmp a.json; echo two >> a.json; sed -i s/one/1/ a.json; cat a.json
        mkdir -p /tmp/t/deep/empty; echo x > /tmp/t/deep/x; head -c 300000 /dev/urandom > /tmp/t/big
        cp -r /tmp/t t; cp -a /tmp/t u; mv u v; diff -r t /tmp/t; diff -r v /tmp/t; cp -r t /tmp/back; rm -r t
        tar cf - v | tar tf - | sort; touch a.json new; truncate -s 2 a.json; cat a.json; ls -A
        rmdir v 2>&1 | grep -o 'not empty'; ln -s one link 2>&1 | grep -o 'not permitted'"""
    tree = "v/ v/big v/deep/ v/deep/empty/ v/deep/x"
    assert shell(files, script).split() == f"1 two {tree} 1 a.json new one v not empty not permitted".split()
    assert files.read("sessions/alice/").json == ["a.json", "new", "one", "v/big", "v/deep/x"]
    answer = files.read("sessions/alice/a.json")
    assert (answer.text, answer.headers["Content-Type"]) == ("1\n", "application/json")

    unclosed = f"""
import mmap, tempfile
with tempfile.NamedTemporaryFile("w", dir="{HERS}", delete=False) as file:
    file.write("saved by rename"); file.flush()
    listed = os.path.basename(file.name) in os.listdir("{HERS}")
    os.replace(file.name, "{HERS}/one")
    file.write(", and more")
with open("{HERS}/v/big", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
    result = [listed, mapped[:] == open("/tmp/t/big", "rb").read()]"""
    assert (
        files.inside(unclosed) == [True, True]
        and files.get("sessions/alice/one") == "saved by rename, and more"
    )


def test_sqlite_and_pandas_read_and_write(clinic):
    need_fuse()
    clinic.open({"app": {**probe(files=True, **ALL), "command": [sys.executable, "probe.py"]}})
    with closing(sqlite3.connect(clinic.folder / "some.db")) as db:
        db.executescript(
            "CREATE TABLE t AS WITH RECURSIVE c(n) AS (SELECT 1 UNION SELECT n + 1 FROM c LIMIT 50000) SELECT n FROM c"
        )
    clinic.run("data", "put", "injuries/alice/some.db", stdin=(clinic.folder / "some.db").read_bytes())
    clinic.load({"sessions/alice/loads.csv": "day,load\n1,300\n2,500\n"})
    code = f"""
import pandas, sqlite3
loads = pandas.read_csv("{HERS}/loads.csv")
loads.assign(load=loads.load * 2).to_csv("{HERS}/double.csv", index=False)
names = ["file:/data/injuries/alice/some.db?mode=ro", "/data/injuries/alice/some.db"]
result = [sqlite3.connect(name, uri=True).execute("SELECT sum(n) FROM t").fetchone()[0] for name in names]"""
    assert clinic.inside(code) == [sum(range(50001))] * 2
    assert clinic.get("sessions/alice/double.csv") == "day,load\n1,600\n2,1000\n"


def test_a_large_file_reads_and_maps_whole(files):
    body = random.Random(1).randbytes(40 << 20) + b"end"
    files.run("data", "put", "sessions/alice/large", stdin=body)
    code = f"""
import mmap, zlib
with open("{HERS}/large", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
    result = [zlib.crc32(file.read()), zlib.crc32(mapped), os.pread(file.fileno(), 9, len(mapped) - 3).decode()]"""
    assert files.inside(code) == [zlib.crc32(body)] * 2 + ["end"]


def test_large_reads_at_any_offset_are_not_copied_through_the_file_server(files):
    need(IS_ROOT, "root, to count what the file server reads")
    body, pick = random.Random(1).randbytes(40 << 20), random.Random(2).randrange
    files.run("data", "put", "sessions/alice/large", stdin=body)
    parts = [(pick(len(body)), (1 << pick(17, 22)) + pick(-1, 2)) for _ in range(40)]
    code = f"""
import zlib
with open("{HERS}/large", "rb") as file:
    result = [zlib.crc32(os.pread(file.fileno(), length, at)) for at, length in {parts}]"""
    assert files.inside(code) == [zlib.crc32(body[at : at + length]) for at, length in parts]
    [server] = file_servers(files, "alice")
    copied = int(re.search(r"rchar: (\d+)", Path(f"/proc/{server}/io").read_text())[1])
    assert copied < sum(length for _, length in parts) / 4


def test_writing_follows_the_write_rule_up_to_the_close(files):
    assert files.inside("open('/data/injuries/alice/x', 'w')") == EACCES
    assert files.inside("os.mkdir('/data/sessions/carol')") == files.inside("open('/data/x', 'w')") == EACCES
    files.inside("early = open('/data/reports/leak', 'w')", "mia")
    assert files.inside(f"early.write(open('{HERS}/one').read()); early.close()", "mia") == EACCES
    for attempt in [
        f"os.rename('{HERS}/one', '/data/reports/moved')",
        f"os.rename('/data/reports/one', '{HERS}/moved')",
        "os.remove('/data/reports/one')",
        "os.truncate('/data/reports/one', 1)",
        "os.mkdir('/data/reports/leak')",
        "open('/data/reports/one', 'a')",
    ]:
        assert files.inside(attempt, "mia") == EACCES, attempt
    assert shell(files, "ls /data/reports; cat /data/reports/one", "mia") == "one\nsecret of reports"
    assert all(address.endswith("/one") for address in files.addresses())


def test_an_app_that_only_writes_sees_nothing(clinic):
    need_fuse()
    clinic.open({"app": probe(files=True, purpose="care", writes=["sessions"])})
    assert shell(clinic, f"mkdir {HERS}/in; echo new > {HERS}/in/note; ! test -e {HERS}/one") == ""
    assert clinic.inside(f"os.listdir('{HERS}')") == clinic.inside(f"open('{HERS}/in/note')") == EACCES
    assert clinic.get("sessions/alice/in/note") == "new\n"


def test_changes_by_others_are_seen_and_none_is_lost(files):
    files.inside(f"held, log = open('{HERS}/one'), open('{HERS}/log', 'a'); log.write('alice '); log.flush()")
    assert shell(files, f"echo changed > {HERS}/one; printf 'tom ' >> {HERS}/log", "tom") == ""
    code = f"log.close(); result = [open('{HERS}/one').read(), held.read()]"
    assert files.inside(code) == ["changed\n", "secret of sessions/alice"]
    assert files.get("sessions/alice/log") == "tom alice "
    files.inside(f"edit = open('{HERS}/one', 'r+'); edit.write('mine')")
    files.put("sessions/alice/one", "theirs", "tom")
    assert files.inside("edit.close()") == {"errno": 116} and files.get("sessions/alice/one") == "theirs"
    files.inside(f"os.mkdir('{HERS}/d'); adrift = open('{HERS}/d/f', 'w'); adrift.write('mine')")
    assert shell(files, f"mv {HERS}/d {HERS}/e", "tom") == ""
    assert files.inside(f"os.path.exists('{HERS}/d'); adrift.close()") == {"errno": 116}
    code = f"gone = open('{HERS}/log', 'a'); os.remove(gone.name); gone.write('x'); gone.close()"
    assert files.inside(code) is None and files.addresses("sessions/alice") == ["sessions/alice/one"]


@pytest.mark.parametrize(
    "name, flags, then",
    [("one", "0", "os.truncate(path, 0)"), ("one", "os.O_TRUNC", ""), ("new", "os.O_CREAT | os.O_TRUNC", "")],
    ids=["rotated", "emptied", "made"],
)
def test_a_log_that_was_emptied_loses_no_later_append(files, name, flags, then):
    files.inside(f"path = '{HERS}/{name}'; log = os.open(path, os.O_WRONLY | os.O_APPEND | {flags}); {then}")
    files.inside("os.write(log, b'A'); os.fsync(log)")
    assert shell(files, f"printf B >> {HERS}/{name}", "tom") == ""
    assert files.inside("os.write(log, b'C'); os.close(log)") is None
    assert files.get(f"sessions/alice/{name}") == "ABC"


def test_a_file_that_is_emptied_replaces_what_others_saved(files):
    files.inside(f"file = os.open('{HERS}/one', os.O_WRONLY); os.write(file, b'draft')")
    files.put("sessions/alice/one", "theirs", "tom")
    assert files.inside("os.fsync(file)") == {"errno": 116}
    assert files.inside("os.ftruncate(file, 0); os.pwrite(file, b'mi', 0); os.fsync(file)") is None
    files.put("sessions/alice/one", "theirs", "tom")
    assert files.inside("os.pwrite(file, b'ne', 2); os.close(file)") is None
    assert files.get("sessions/alice/one") == "mine"


def test_a_refused_redirect_leaves_the_record_as_it_was(files):
    assert "denied" in shell(files, f"cat /data/injuries/alice/one > {HERS}/one")
    assert shell(files, ": > /data/sessions/bob/one", "bob") == ""
    until(lambda: files.get("sessions/bob/one") == "")
    assert files.get("sessions/alice/one") == "secret of sessions/alice"


def test_a_file_server_starts_late_is_confined_and_is_replaced_if_it_dies(files):
    files.inside("")
    assert not file_servers(files, "alice")
    files.inside(
        f"os.chdir('{HERS}'); held, unsaved = open('one'), open('lost', 'w'); unsaved.write('x'); unsaved.flush()"
    )
    assert shell(files, "ls /data/sessions/bob", "bob") == "one\n"
    [hers], [his] = file_servers(files, "alice"), file_servers(files, "bob")
    status = Path(f"/proc/{hers}/status").read_text()
    assert "CapEff:\t0000000000000000" in status and "CapPrm:\t0000000000000000" in status
    filters = [
        re.search(r"Seccomp_filters:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        for pid in [hers, files.ps(user="alice")[0]["pid"]]
    ]
    assert int(filters[0]) == int(filters[1]) + 1
    for _ in range(3):
        os.kill(hers, signal.SIGKILL)
        [hers] = until(lambda old=hers: [pid for pid in file_servers(files, "alice") if pid != old])
    assert files.inside("result = [held.read(), os.listdir()]") == ["secret of sessions/alice", ["one"]]
    assert files.inside("unsaved.close()") == {"errno": 5}
    assert shell(files, "echo again > new; cat new") == "again\n" and file_servers(files, "bob") == [his]


@pytest.mark.one_machine
def test_a_request_that_a_file_server_dies_with_gets_an_error(files):
    files.inside(f"import threading; open('{HERS}/one').close(); file = open('{HERS}/new', 'w'); ended = []")
    [server] = file_servers(files, "alice")
    with files.write_lock():
        close = "def close():\n try: file.close()\n except OSError as error: ended.append(error.errno)\n"
        files.inside(close + "threading.Thread(target=close).start()")
        time.sleep(0.5)
        os.kill(server, signal.SIGKILL)
        assert until(lambda: files.inside("result = ended")) == [5]


def test_a_file_that_would_be_too_long_is_not_saved_in_part(files):
    files.inside(f"file = os.open('{HERS}/one', os.O_WRONLY | os.O_TRUNC); os.write(file, b'start')")
    for code in ["os.ftruncate(file, 5 << 30)", "os.pwrite(file, b'x', 5 << 30)", "os.close(file)"]:
        assert files.inside(code) == {"errno": 27}
    assert files.get("sessions/alice/one") == "secret of sessions/alice"
    files.inside(f"file = os.open('{HERS}/one', os.O_WRONLY)")
    assert files.inside("os.pwrite(file, b'x', 5 << 30)") == {"errno": 27}
    files.inside("os.ftruncate(file, 0); os.write(file, b'anew'); os.close(file)")
    assert files.get("sessions/alice/one") == "anew"


def test_an_app_can_save_to_data_as_it_is_stopped(files):
    save = "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), file.write('words'), file.close(), exit()))"
    child = f"import signal, time; file = open('{HERS}/last', 'w'); {save}; print(open('{HERS}/one').read(), flush=True); time.sleep(100)"
    files.inside(
        f"subprocess.Popen(['/usr/bin/python3', '-c', {child!r}], stdout=subprocess.PIPE).stdout.readline()"
    )
    files.apps["app"]["stop_timeout"] = "1h"
    files.write().run("reload")
    files.run("stop", files.ps(user="alice")[0]["id"])
    assert files.get("sessions/alice/last") == "words"


@pytest.mark.parametrize("mode", ["666", "600"])
def test_an_ordinary_user_needs_the_device_and_is_told_so(install, mode):
    need_fuse()
    clinic = install(ORDINARY if IS_ROOT else None, Clinic).fill(
        {"app": probe(files=True, **READS), "plain": probe()}
    )
    wrapper, clinic.uid = with_device(clinic, mode), None
    clinic.start("serve", wrapper=wrapper)
    assert clinic.ask("plain").status == 200
    if mode == "666":
        assert shell(clinic, f"cat {HERS}/one") == "secret of sessions/alice"
    else:
        assert clinic.ask("app").status == 502 and "chmod 666 /dev/fuse" in clinic.log()


def test_a_look_is_on_record_though_a_read_came_first(files):
    files.read("sessions/alice/one")
    assert not files.entries(action="look")
    assert files.inside(f"result = os.path.exists('{HERS}/one')") and files.entries(action="look")


def test_a_write_is_refused_at_the_open_and_only_then_is_on_record(files):
    path = "/data/injuries/alice/new"
    assert files.inside("result = os.access('/data/injuries/alice', os.W_OK)") is False
    assert not files.entries(event="refused")
    assert files.inside(f"held = os.open('{path}', os.O_CREAT | os.O_WRONLY)") == EACCES
    assert files.entries(event="refused", action="put")


@pytest.mark.both_databases
def test_the_executable_bit_and_the_time_are_kept_so_that_rsync_and_make_work(files):
    program("rsync"), program("make")
    script = f"""
mkdir -p ~/src/sub && cd ~/src && printf '#!/bin/sh\\necho ran\\n' >run && chmod +x run && echo 1 >sub/in
printf 'out: sub/in\\n\\t@cp sub/in out && echo built\\n' >Makefile && touch -d '2020-01-02 03:04:05.678901234' sub/in
rsync -a ./ {HERS}/work/ && cp -p run sub/in {HERS} && rsync -ai ./ {HERS}/work/ | grep -c '^.f' || true
cd {HERS}/work && make -s && make -q && touch sub/in && make -s && echo 2 >sub/in && make -s"""
    assert shell(files, script) == "0\nbuilt\nbuilt\nbuilt\n"
    assert shell(files, f"cd {HERS} && ./run && work/run && stat -c '%a %y' in", "mia") == (
        "ran\nran\n644 2020-01-02 03:04:05.678901234 +0000\n"
    )
    assert (
        shell(files, f"cd {HERS} && echo '' >>run && ./run && chmod -x run && stat -c %a run") == "ran\n644\n"
    )
    assert not [row for row in files.listing("data", "list") if "2020" in str(row)]


def test_setting_a_time_or_a_mode_is_a_write(files):
    assert files.inside("open('/data/injuries/bob/one').read()", "mia") is None
    for change in ["os.utime(path, (5, 5))", "os.chmod(path, 0o755)"]:
        assert files.inside(f"path = '{HERS}/one'; {change}", "mia") == EACCES
    assert shell(files, f"cd {HERS} && stat -c %a one && find one -newermt 2020-01-01") == "644\none\n"
