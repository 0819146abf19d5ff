"""The parts that measure records and the audit log."""

import base64
import itertools
import json
import os
import random
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import reader
import small_files as files_app
from report import Row, beside_baseline
from rig import HELLO, ROOT, Bench, Ppce, in_turn, rates_in_turn, wrk
from stopwatch import time_fsync

POLICY = """
[categories.notes]
read = ["self", "role:medic"]
[collections.records]
label = ["notes"]
write = ["self"]
"""
GUESTS = ROOT / "target/guests/x86_64-unknown-linux-gnu/release/examples"
READER = {"unikernel": GUESTS / "read-one", "reads": ["records"]}
WRITER = {**READER, "unikernel": GUESTS / "write-one", "writes": ["records"]}
CLIENTS = 32


def with_records(
    bench: Bench, people: int, each: int = 1, tokens: int = CLIENTS, binary: Path | None = None
) -> Ppce:
    """An installation where each person has records of about 200 bytes, and the first have tokens."""
    ppce = bench.ppce(min(people, tokens), POLICY, binary)
    ppce.run("user", "import", "-", stdin="\n".join(["name", *map(str, range(tokens, people))]))
    rows = (f"records/{person}/{key},{'synthetic ' * 20}" for key in range(each) for person in range(people))
    if each:
        ppce.run("data", "import", "-", stdin="\n".join(["address,text", *rows]))
    return ppce


def entries(ppce: Ppce) -> int:
    return int(json.loads(ppce.run("audit", "head"))["size"])


def read(bench: Bench) -> Iterator[Row]:
    with (
        bench.ppce().serving(unikernel=HELLO, per="request") as hello,
        with_records(bench, 1).serving(0, per="request", **READER) as ppce,
        open(bench.folder / "fsync", "ab") as file,
    ):
        takers: list[Callable[[], float]] = [
            hello.first_byte,
            ppce.first_byte,
            partial(time_fsync, file.fileno()),
        ]
        in_turn(10, *takers)
        plain, ours, fsync = in_turn(bench.samples, *takers)
    target, peer = round(plain.median + 1.5 * fsync.median + 0.3, 2), f"hello {plain}, fsync {fsync}"
    yield Row("New unikernel that reads a record", str(ours), peer, ours.median, target, "ms")


def reads(bench: Bench) -> Iterator[Row]:
    def load(ppce: Ppce, seconds: int) -> float:
        before, rate = entries(ppce), wrk(ppce.port, ppce.headers(), CLIENTS, seconds, ppce.authorizations())
        if entries(ppce) - before < 0.98 * rate * seconds:
            raise RuntimeError("not every read is on record")
        return rate

    with ExitStack() as stack:
        rigs = [with_records(bench, CLIENTS, binary=binary) for binary in bench.builds()]
        servers = [stack.enter_context(ppce.serving(0, **READER)) for ppce in rigs]
        rates = rates_in_turn(bench, *(partial(load, ppce) for ppce in servers))
    yield beside_baseline(f"Audited reads a second, {CLIENTS} clients", rates, 2)


def files(bench: Bench) -> Iterator[Row]:
    (app := bench.folder / "reader").mkdir()
    shutil.copy(reader.__file__, app)
    (plain := bench.folder / "plain").write_bytes(os.urandom(1 << 20) * (reader.SIZE >> 20))
    ppce = bench.ppce(1, POLICY)
    with plain.open("rb") as file:
        subprocess.run([*ppce.command, "data", "put", "records/0/large"], stdin=file, check=True)
    os.sync()
    with ppce.serving(command=["/usr/bin/python3", "reader.py"], dir=app, reads=["records"], files=True):
        for piece, name in [(1 << 20, "1 MiB"), (128 << 10, "128 KiB")]:

            def through_data(piece: int = piece) -> float:
                return float(ppce.get(f"/data/records/0/large?{piece}"))

            times = in_turn(9, partial(reader.time_reading, str(plain), piece), through_data)
            peer, ours = (reader.SIZE / 1e6 / each.median for each in times)
            path = f"Reading 1 GiB through /data, {name} at a time"
            yield Row(
                path,
                f"{ours:.2f} GB/s",
                f"cached file {peer:.2f} GB/s",
                ours / peer,
                0.25,
                higher_is_better=True,
            )
    plain.unlink()


def small_files(bench: Bench) -> Iterator[Row]:
    """Each pass has a new instance, and is timed by the client, so it includes the wait for the disk."""
    (app := bench.folder / "small-files").mkdir()
    shutil.copy(files_app.__file__, app)
    ppce = with_records(bench, files_app.COUNT, 0, tokens=1)
    text = base64.b64encode(files_app.CONTENT).decode()
    rows = (
        json.dumps({"address": f"records/{it}/chart.txt", "body_base64": text})
        for it in range(files_app.COUNT)
    )
    ppce.run("data", "import", "-", stdin="\n".join(rows))
    ppce.run("user", "set", "0", "--role", "medic")
    access = {"reads": ["records"], "writes": ["records"], "files": True}
    with ppce.serving(0, command=["/usr/bin/python3", "small_files.py"], dir=app, **access):
        passes = itertools.count()

        def take(directory: str, action: str) -> float:
            ppce.run("restart", "app")
            ppce.first_byte(0, "/tmp/records?seed")
            return ppce.first_byte(0, f"{directory.format(next(passes))}?{action}")

        for name, action, under, target in [("Making", "make", "/0/{}", 25), ("Reading", "read", "", 20)]:
            takers = [partial(take, f"/{root}/records{under}", action) for root in ["tmp", "data"]]
            peer, ours = in_turn(max(bench.samples // 50, 5), *takers)
            path = f"{name} {files_app.COUNT:,} files of 4 kB under /data"
            yield Row(path, str(ours), f"/tmp {peer}", ours.median / peer.median, target)


def scale(bench: Bench) -> Iterator[Row]:
    most = 20 * bench.crowd
    sizes, pick = [most // 10, most], random.Random(1).randrange
    rigs = [with_records(bench, people, 10, tokens=100) for people in sizes]
    for ppce, people in zip(rigs, sizes, strict=True):
        fill_log(ppce, 100 * people)
        ppce.run("user", "set", "0", "--role", "medic")
        ppce.policy += (
            f'[apps.about]\nunikernel = "{HELLO}"\nabout = {{ path = "/{{person}}", category = "notes" }}'
        )
    os.sync()
    with ExitStack() as stack:
        for ppce in rigs:
            stack.enter_context(ppce.serving(0, **READER))
        for path, take in {
            "Admission to a person's page": lambda it, people: it.first_byte(
                0, f"/{pick(people)}", "about.localhost"
            ),
            "A read": lambda it, people: it.first_byte(0, f"/{pick(people)}"),
            "One person's trail": lambda it, _: it.first_byte(1 + pick(99), "/api/v1/me/trail", "localhost"),
        }.items():
            peer, ours = in_turn(
                bench.samples, *(partial(take, *pair) for pair in zip(rigs, sizes, strict=True))
            )
            yield Row(
                f"{path}, among {most:,} people",
                str(ours),
                f"at a tenth: {peer}",
                ours.median / peer.median,
                2,
            )
    (small, _), (large, took) = map(verify, rigs)
    path = f"Memory to verify {entries(rigs[1]):,} entries"
    yield Row(path, f"{large:.1f} MB, for {took:.0f} s", f"at a tenth: {small:.1f} MB", large / small, 1.1)
    for ppce in rigs:
        shutil.rmtree(ppce.file.parent)


def trail(bench: Bench) -> Iterator[Row]:
    rigs, sizes = [bench.ppce(1, POLICY) for _ in range(2)], [1000, 100_000]
    with ExitStack() as stack:
        for ppce, size in zip(rigs, sizes, strict=True):
            fill_log(ppce, size)
            stack.enter_context(ppce.serving(0, unikernel=HELLO))
        for name, path in {
            "A page": "/trail?before={}",
            "A filter that matches nothing": "/trail?user=nobody",
        }.items():

            def take(ppce: Ppce, size: int, path: str = path) -> float:
                return ppce.first_byte(0, path.format(random.randrange(200, size)), "localhost")

            peer, ours = in_turn(
                bench.samples // 10, *(partial(take, *it) for it in zip(rigs, sizes, strict=True))
            )
            yield Row(
                f"{name}, in a trail of {sizes[1]:,} entries",
                str(ours),
                f"of {sizes[0]:,}: {peer}",
                ours.median,
                100,
                "ms",
            )


def fill_log(ppce: Ppce, entries: int) -> None:
    fill = [ROOT / "target/dist/examples/fill_log", ppce.file.with_name("state"), entries]
    subprocess.run(list(map(str, fill)), check=True)


def verify(ppce: Ppce) -> tuple[float, float]:
    """Its peak memory in MB, and its seconds."""
    start = time.monotonic()
    # A child of this process would start out with this one's peak.
    timed = subprocess.run(
        ["time", "-f", "%M", *ppce.command, "audit", "verify"], capture_output=True, check=True
    )
    return int(timed.stderr.split()[-1]) * 1024 / 1e6, time.monotonic() - start
