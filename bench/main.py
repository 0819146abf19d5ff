"""Measures ppce beside its peers. docs/performance.md has the method."""

import argparse
import random
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from peers import CORES, Bwrap, nginx
from report import Row, chart, table
from rig import Ppce, in_turn, wait_for, wrk

ROOT = Path(__file__).resolve().parent.parent
HELLO = "builtin:hello"


class Bench:
    def __init__(self, binary: Path, folder: Path, quick: bool) -> None:
        self.binary, self.folder, self.made = binary, folder, 0
        self.samples, self.seconds, self.crowd = (150, 3, 500) if quick else (1000, 30, 5000)
        self.tiny = folder / "tiny"
        subprocess.run(["cc", "-O2", "-static", "-s", "-o", self.tiny, ROOT / "bench/tiny.c"], check=True)
        self.bwrap = Bwrap(self.tiny)

    def ppce(self, users: int = 1) -> Ppce:
        self.made += 1
        return Ppce(self.binary, self.folder / str(self.made), users)

    def starts(self) -> Iterator[Row]:
        paths: list[tuple[str, float, int, dict[str, object]]] = [
            ("New unikernel, nothing prepared", 0.30, 0, {"unikernel": HELLO}),
            ("New unikernel, from spares", 0.10, 0, {"unikernel": HELLO, "spares": 8}),
            ("New sandbox, nothing prepared", 0.7, 0, {"command": [self.tiny]}),
            ("New sandbox, prepared", 0.35, 8, {"command": [self.tiny]}),
        ]
        with ExitStack() as stack:
            servers = [
                stack.enter_context(self.ppce().serving(prepared, per="request", **app))
                for _, _, prepared, app in paths
            ]
            takers = [self.bwrap.first_byte, *(server.first_byte for server in servers)]
            in_turn(10, *takers)
            peer, *ours = in_turn(self.samples, *takers)
        for (path, target, _, _), times in zip(paths, ours, strict=True):
            yield Row(path, str(times), f"bwrap {peer}", times.median / peer.median, target)

    def rate(self) -> Iterator[Row]:
        with self.ppce().serving(unikernel=HELLO, per="request") as ppce:
            ours = wrk(ppce.port, ppce.headers(), 4 * CORES, self.seconds)
        peer = self.bwrap.rate(self.seconds)
        path = f"New unikernels a second, for {self.seconds} s"
        yield Row(path, f"{ours:,.0f}", f"bwrap {peer:,.0f}", ours / peer, 4, higher_is_better=True)

    def datasette(self) -> Iterator[Row]:
        (data := self.folder / "data").mkdir()
        with closing(sqlite3.connect(data / "some.db")) as db:
            db.executescript("CREATE TABLE numbers (n); INSERT INTO numbers VALUES (1), (2), (3)")
        command = [Path(sys.executable).with_name("datasette"), "serve", "some.db", "-p", "{port}"]
        count = self.samples // 30
        with (
            self.ppce(count).serving(command=command, dir=data) as cold,
            self.ppce(count).serving(command=command, dir=data, spares=1, warm=["/", "/"]) as warm,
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

    def warm(self) -> Iterator[Row]:
        with ExitStack() as stack:
            ppce = stack.enter_context(self.ppce().serving(command=[self.tiny]))
            ports = [ppce.port]
            for workers in sorted({1, CORES}):
                (folder := self.folder / f"nginx-{workers}").mkdir()
                ports.append(stack.enter_context(nginx(self.tiny, folder, workers)))
            ppce.first_byte()
            rounds = [
                [wrk(port, ppce.headers(), 32, max(self.seconds // 6, 2)) for port in ports] for _ in range(5)
            ]
        ours, *peers = (statistics.median(rates) for rates in zip(*rounds, strict=True))
        path, peer = "Warm requests a second, 32 connections", max(peers)
        yield Row(path, f"{ours:,.0f}", f"nginx {peer:,.0f}", ours / peer, 0.8, higher_is_better=True)

    def many(self) -> Iterator[Row]:
        settings = {"unikernel": HELLO, "max_instances": self.crowd, "idle": "1h"}
        few, crowd = self.ppce(50), self.ppce(self.crowd)
        time.sleep(2)
        before = memory_in_use()
        with crowd.serving(0, **settings):
            for user in range(self.crowd):
                crowd.first_byte(user)
            time.sleep(2)
            each = (memory_in_use() - before) / self.crowd / 1e6
            if len(crowd.ps("idle")) != self.crowd:
                raise RuntimeError("not all instances are alive")
            yield Row(f"Memory for each of {self.crowd:,} unikernels", f"{each:.3f} MB", "", each, 0.5, "MB")
            with few.serving(0, **settings):
                for user in range(50):
                    few.first_byte(user)
                pick = random.Random(1).randrange
                takers = [lambda: few.first_byte(pick(50)), lambda: crowd.first_byte(pick(self.crowd))]
                peer, ours = in_turn(self.samples, *takers)
        path = f"Warm latency among {self.crowd:,} unikernels"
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


PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    part.__name__: part for part in [Bench.starts, Bench.rate, Bench.datasette, Bench.warm, Bench.many]
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part; may be repeated")
    parser.add_argument("--quick", action="store_true", help="fewer samples, for a rough look")
    parser.add_argument("--chart", type=Path, default=ROOT / "target/bench.svg")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/ppce")
    options = parser.parse_args()
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="ppce-bench-") as folder:
        Path(folder).chmod(0o755)
        bench = Bench(options.binary, Path(folder), options.quick)
        for name in options.only or PARTS:
            print(f"measuring: {name}", file=sys.stderr)
            rows += PARTS[name](bench)
    print(table(rows))
    chart(rows, options.chart)
    print(f"the chart is in {options.chart}", file=sys.stderr)


if __name__ == "__main__":
    main()
