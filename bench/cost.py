"""The part that measures what the sandbox costs work that is already running."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from data import POLICY
from peers import Runc
from report import Row
from rig import Bench, in_turn


def timed(command: list[str]) -> float:
    return float(subprocess.check_output(command, env={}))


def cost(bench: Bench) -> Iterator[Row]:
    work, root, disk = bench.compile("work"), bench.folder / "work-root", bench.folder / "work-disk"
    for folder in [root, disk]:
        folder.mkdir()
    shutil.copy(work, root)
    app = {"command": [work], "home": True, "files": True, "reads": ["records"], "writes": ["records"]}
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
        bench.ppce(1, POLICY).serving(0, **app) as ppce,
    ):
        many, files = bench.samples // 10, "5,000 files in"
        jobs = [
            ("Counting the primes below 10^8", "primes", "primes", many, 1.02),
            ("Copying 1 GiB in memory", "memory", "memory", many, 1.02),
            (f"{files} /tmp", "/tmp", memory, many // 4, None),
            (f"{files} a home", "/ppce/home", str(disk), many // 4, None),
            (f"{files} /data", "/data/records/0", str(disk), 3, None),
        ]
        for number, (path, inside, outside, count, target) in enumerate(jobs):
            binds = {inside: Path(outside)} if inside != outside else {}
            runc = Runc(root, bench.folder / f"work-{number}", "/work", inside, binds=binds)

            def sandboxed(job: str = inside) -> float:
                return float(ppce.get(f"/?{job}"))

            others = (partial(timed, command) for command in [[str(work), outside], runc.command])
            native, peer, ours = (it.median for it in in_turn(count, *others, sandboxed))
            yield Row(
                path, f"{ours:,.1f} ms", f"native {native:,.1f}, runc {peer:,.1f}", ours / native, target
            )
