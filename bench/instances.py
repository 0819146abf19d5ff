"""The parts that measure starting instances and relaying to them."""

import random
import re
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from peers import CORES, Bwrap, nginx
from report import Row
from rig import HELLO, Bench, Ppce, in_turn, rates_in_turn, wait_for, wrk


def starts(bench: Bench) -> Iterator[Row]:
    paths: list[tuple[str, float, int, dict[str, object]]] = [
        ("New unikernel, nothing prepared", 0.2, 0, {"unikernel": HELLO}),
        ("New unikernel, from spares", 0.10, 0, {"unikernel": HELLO, "spares": 8}),
        ("New sandbox, nothing prepared", 0.6, 0, {"command": [bench.tiny]}),
        ("New sandbox, prepared", 0.35, 8, {"command": [bench.tiny]}),
    ]
    with ExitStack() as stack:
        servers = [
            stack.enter_context(bench.ppce().serving(prepared, per="request", **app))
            for _, _, prepared, app in paths
        ]
        takers = [Bwrap(bench.tiny).first_byte, *(server.first_byte for server in servers)]
        in_turn(10, *takers)
        peer, *ours = in_turn(bench.samples, *takers)
    for (path, target, _, _), times in zip(paths, ours, strict=True):
        yield Row(path, str(times), f"bwrap {peer}", times.median / peer.median, target)


def rate(bench: Bench) -> Iterator[Row]:
    with bench.ppce().serving(unikernel=HELLO, per="request") as ppce:
        ours = wrk(ppce.port, ppce.headers(), 4 * CORES, bench.seconds)
    peer = Bwrap(bench.tiny).rate(bench.seconds)
    path = f"New unikernels a second, for {bench.seconds} s"
    yield Row(path, f"{ours:,.0f}", f"bwrap {peer:,.0f}", ours / peer, 4, higher_is_better=True)


def datasette(bench: Bench) -> Iterator[Row]:
    (data := bench.folder / "data").mkdir()
    with closing(sqlite3.connect(data / "some.db")) as db:
        db.executescript("CREATE TABLE numbers (n); INSERT INTO numbers VALUES (1), (2), (3)")
    command = [Path(sys.executable).with_name("datasette"), "serve", "some.db", "-p", "{port}"]
    count = bench.samples // 30
    with (
        bench.ppce(count).serving(command=command, dir=data) as cold,
        bench.ppce(count).serving(command=command, dir=data, spares=1, warm=["/", "/"]) as warm,
    ):

        def first_page(ppce: Ppce, users: Iterator[int]) -> float:
            wait_for(lambda: warm.ps("spare"))
            time.sleep(0.1)
            took = ppce.first_byte(next(users))
            wait_for(lambda: ppce.ps("idle"))
            ppce.run("stop", ppce.ps("idle")[0]["id"])
            return took

        peer, ours = in_turn(count, *(partial(first_page, it, iter(range(count))) for it in [cold, warm]))
    yield Row(
        "First Datasette page, from a spare", str(ours), f"cold {peer}", ours.median / peer.median, 0.05
    )


def warm(bench: Bench) -> Iterator[Row]:
    with ExitStack() as stack:
        ppce = stack.enter_context(bench.ppce().serving(command=[bench.tiny]))
        ports = [ppce.port]
        for workers in sorted({1, CORES}):
            (folder := bench.folder / f"nginx-{workers}").mkdir()
            ports.append(stack.enter_context(nginx(bench.tiny, folder, workers)))
        ppce.first_byte()
        ours, *peers = rates_in_turn(bench, *(partial(wrk, port, ppce.headers(), 32) for port in ports))
    path, peer = "Warm requests a second, 32 connections", max(peers)
    yield Row(path, f"{ours:,.0f}", f"nginx {peer:,.0f}", ours / peer, 1, higher_is_better=True)


def many(bench: Bench) -> Iterator[Row]:
    settings = {"unikernel": HELLO, "max_instances": bench.crowd, "idle": "1h"}
    few, crowd = bench.ppce(50), bench.ppce(bench.crowd)
    time.sleep(2)
    before = memory_in_use()
    with crowd.serving(0, **settings):
        for user in range(bench.crowd):
            crowd.first_byte(user)
        time.sleep(2)
        each = (memory_in_use() - before) / bench.crowd / 1e6
        if len(crowd.ps("idle")) != bench.crowd:
            raise RuntimeError("not all instances are alive")
        yield Row(f"Memory for each of {bench.crowd:,} unikernels", f"{each:.3f} MB", "", each, 0.5, "MB")
        with few.serving(0, **settings):
            for user in range(50):
                few.first_byte(user)
            pick = random.Random(1).randrange
            takers = [lambda: few.first_byte(pick(50)), lambda: crowd.first_byte(pick(bench.crowd))]
            peer, ours = in_turn(bench.samples, *takers)
    path = f"Warm latency among {bench.crowd:,} unikernels"
    yield Row(path, str(ours), f"among 50: {peer}", ours.median / peer.median, 1.2)


def memory_in_use() -> int:
    """Bytes in use on the whole machine, the kernel's own included, less the cache of files."""
    sizes = {
        name: int(size) for name, size in re.findall(r"(\S+):\s+(\d+)", Path("/proc/meminfo").read_text())
    }
    free = sizes["MemFree"] + sizes["Buffers"] + sizes["Cached"] - sizes["Shmem"]
    # Free pages on each core's own list are not counted in MemFree.
    listed = sum(map(int, re.findall(r"count:\s+(\d+)", Path("/proc/zoneinfo").read_text())))
    return (sizes["MemTotal"] - free) * 1024 - listed * 4096
