"""The parts that measure cloning. Each app stands beside itself."""

import os
import re
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from instances import memory_in_use
from load import offer, plot, soak_with
from peers import CORES
from report import Row, beside_baseline
from rig import ROOT, Bench, Ppce, in_turn, rates_in_turn, wait_for, wrk

TOOLS = Path(sys.executable).parent
MODULES = ROOT / ".tools/node/node_modules"
# The default, for copies and cold instances alike.
PREPARED = 8


@dataclass(frozen=True)
class App:
    name: str
    settings: dict[str, object]
    path: str = "/hello"
    # The most that a copy on demand may take of a cold start. None if the app has no targets.
    on_demand: float | None = None

    def target(self, value: float) -> float | None:
        return None if self.on_demand is None else value

    def cold(self, **more: object) -> dict[str, object]:
        return {**self.settings, "per": "request", **more}

    def cloned(self, **more: object) -> dict[str, object]:
        return self.cold(clone=True, warm=[self.path], **more)


def apps(bench: Bench) -> list[App]:
    (data := bench.folder / "cloned-data").mkdir(exist_ok=True)
    with closing(sqlite3.connect(data / "some.db")) as db:
        db.executescript("CREATE TABLE IF NOT EXISTS numbers AS VALUES (1), (2), (3)")

    def run(*words: object, **more: object) -> dict[str, object]:
        return {"command": words, "dir": ROOT / "tests/apps", **more}

    gunicorn = run(TOOLS / "gunicorn", "--bind", "127.0.0.1:{port}", "with_flask:app")
    werkzeug = run(TOOLS / "flask", "--app", "with_flask", "run", "--port", "{port}")
    express = run("node", "with_express.cjs", mounts=[MODULES], env={"NODE_PATH": MODULES})
    every = [
        App("Flask (gunicorn)", gunicorn, on_demand=0.06),
        App("Flask (werkzeug)", werkzeug, on_demand=0.06),
        App("FastAPI", run(TOOLS / "uvicorn", "--port", "{port}", "with_fastapi:app"), on_demand=0.06),
        App("Express", express, on_demand=0.08),
        App("Django", run(TOOLS / "gunicorn", "--bind", "127.0.0.1:{port}", "with_django:application")),
        App("Datasette", run(TOOLS / "datasette", "some.db", "-p", "{port}", dir=data), "/"),
    ]
    return [app for app in every if re.search(bench.apps, app.name, re.IGNORECASE)]


def copies(bench: Bench) -> Iterator[Row]:
    for app in apps(bench):
        with ExitStack() as stack:
            kinds = [app.cold(per="user"), app.cloned(spares=4), app.cloned(max_spares=0), app.cold()]
            warm, spare, demand, cold = (
                stack.enter_context(bench.ppce().serving(PREPARED, **kind)) for kind in kinds
            )
            takers = [partial(server.first_byte, 0, app.path) for server in [warm, spare, demand]]
            in_turn(5, *takers)
            in_turn(300, takers[0], pause=0)
            # A pause that is long enough for a copy to be ended and another made.
            peer, ready, made = in_turn(bench.samples // 3, *takers, pause=0.025)
            started, _ = in_turn(
                bench.samples // 40, partial(cold.first_byte, 0, app.path), partial(settle, cold)
            )
        path = f"{app.name}: first byte from a"
        yield Row(
            f"{path} spare copy", str(ready), f"warm {peer}", ready.median / peer.median, app.target(2.5)
        )
        yield Row(
            f"{path} copy on demand",
            str(made),
            f"cold {started}",
            made.median / started.median,
            app.on_demand,
        )


def runtimes(bench: Bench) -> Iterator[Row]:
    sources = ROOT / "tests/apps/recipes"
    subprocess.run(["javac", "-d", bench.folder / "java", sources / "java/Server.java"], check=True)
    every: dict[str, dict[str, object]] = {
        "R Shiny": {"command": ["Rscript", "-e", "shiny::runApp(port = {port})"], "dir": sources / "rshiny"},
        "A Java server": {"command": ["java", "Server"], "dir": bench.folder / "java"},
        "Sinatra (Puma)": {
            "command": ["puma", "-b", "tcp://127.0.0.1:{port}", "-e", "production"],
            "dir": sources / "sinatra",
        },
        "PHP": {"command": ["php", "-S", "127.0.0.1:{port}"], "dir": sources / "php"},
    }
    for (name, settings), target in zip(every.items(), [0.1, 0.1, None, None], strict=True):
        app = App(name, settings, "/")
        with ExitStack() as stack:
            kinds = [app.cold(clone=True, max_spares=0), app.cold()]
            servers = [stack.enter_context(bench.ppce().serving(PREPARED, **kind)) for kind in kinds]
            takers = [server.first_byte for server in servers]
            in_turn(2, *takers)
            # The pause is long enough for a cold instance to end.
            made, started = in_turn(max(bench.samples // 40, 5), *takers, pause=0.5)
        path = f"{name}: first byte from a copy on demand"
        yield Row(path, str(made), f"cold {started}", made.median / started.median, target)


def settle(ppce: Ppce) -> float:
    """Waits until no app is running or ending."""
    wait_for(lambda: all(name.startswith("ppce") for name in map(name_of, below(ppce.pid))))
    return 1


def copy_rate(bench: Bench) -> Iterator[Row]:
    for app in apps(bench)[: 1 if bench.is_quick else None]:
        with ExitStack() as stack:
            rigs = [bench.ppce(binary=binary) for binary in bench.builds()]
            servers = [stack.enter_context(ppce.serving(PREPARED, **app.cloned())) for ppce in rigs]
            for server in servers:
                server.first_byte(0, app.path)
            rates = rates_in_turn(bench, *(server.load(2 * CORES, app.path) for server in servers))
        yield beside_baseline(f"{app.name}: copies a second", rates, 1.7)


def copy_memory(bench: Bench) -> Iterator[Row]:
    for app in apps(bench):
        sizes = []
        for kind in [app.cloned(per="user"), app.cold(per="user")]:
            with bench.ppce(2).serving(0, **kind) as ppce:
                for user in range(2):
                    ppce.first_byte(user, app.path)
                time.sleep(0.5)
                first = ppce.ps("idle")[0]["pid"]
                sizes.append(sum(map(private_memory, [first, *below(first)])) / 1e6)
        ours, peer = sizes
        path = f"{app.name}: private memory of a copy"
        yield Row(path, f"{ours:.1f} MB", f"cold {peer:.1f} MB", ours, app.target(8), "MB")


def copy_crowd(bench: Bench) -> Iterator[Row]:
    """As many cold instances would not fit in memory, so they are a tenth as many."""
    app, count, sizes = apps(bench)[-1], bench.crowd // 5, []
    for kind, users in [(app.cloned(per="user"), count), (app.cold(per="user"), count // 10)]:
        ppce = bench.ppce(users)
        time.sleep(2)
        before = memory_in_use()
        with ppce.serving(0, **kind, idle="1h", max_instances=2 * users, stop_timeout="1s"):
            for user in range(users):
                ppce.first_byte(user, app.path)
            time.sleep(2)
            sizes.append((memory_in_use() - before) / users / 1e6)
            if len(ppce.ps("idle")) != users:
                raise RuntimeError("not all instances are alive")
    ours, peer = sizes
    path = f"{app.name}: memory for each of {count:,} users"
    yield Row(path, f"{ours:.1f} MB", f"cold {peer:.1f} MB", ours / peer, 0.25)


def copy_load(bench: Bench) -> Iterator[Row]:
    curves = {}
    for app in apps(bench):
        if app.on_demand is None:
            continue
        with bench.ppce().serving(PREPARED, **app.cloned()) as ppce:
            ppce.first_byte(0, app.path)
            most = wrk(ppce.port, ppce.headers(), 2 * CORES, 3, path=app.path)
            shares = [0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1, 1.1]
            curve = [offer(ppce, app.path, share * most, max(bench.seconds // 6, 2)) for share in shares]
        curves[app.name], half = curve, curve[shares.index(0.5)]
        path = f"{app.name}: first byte at half of saturation, {half.rate:.0f} a second"
        yield Row(path, str(half.times), f"at a twentieth {curve[0].times}", half.times.median, None, "ms")
    plot(curves, bench.chart.with_name(f"{bench.chart.stem}-load.svg"))


def copy_soak(bench: Bench) -> Iterator[Row]:
    """Any error or repeated instance ends the run."""
    app, count, seen = apps(bench)[0], 100 * bench.samples, set[str]()
    with bench.ppce().serving(PREPARED, **app.cloned(spares=16)) as ppce:

        def after(requests: int) -> tuple[float, int]:
            soak_with(ppce, app.path, requests, 2 * CORES, seen)
            wait_for(lambda: len(ppce.ps("spare")) == 16)
            time.sleep(1)
            return own_usage(ppce)

        (memory, descriptors), (later, open_later) = after(count // 10), after(count - count // 10)
    path = f"{app.name}: after {len(seen):,} requests, ppce's"
    yield Row(f"{path} memory", f"{later:.1f} MB", f"at a tenth {memory:.1f} MB", later / memory, 1.1)
    yield Row(
        f"{path} descriptors", f"{open_later}", f"at a tenth {descriptors}", open_later / descriptors, 1
    )


def own_usage(ppce: Ppce) -> tuple[float, int]:
    """The memory in MB and the descriptors of the server and its launchers."""
    own = [ppce.pid, *children(ppce.pid)]
    # The template is frozen, and so large that it would hide any growth.
    memory = sum(written_memory(it) for it in own if name_of(it) != "ppce-template")
    return memory / 1e6, sum(len(os.listdir(f"/proc/{it}/fd")) for it in own)


def children(pid: int) -> list[int]:
    lists = (read(f"/proc/{pid}/task/{task.name}/children") for task in Path(f"/proc/{pid}/task").glob("*"))
    return [int(child) for text in lists for child in text.split()]


def below(pid: int) -> list[int]:
    return [each for child in children(pid) for each in [child, *below(child)]]


def name_of(pid: int) -> str:
    return read(f"/proc/{pid}/comm").strip() or "ppce, which has gone"


def private_memory(pid: int) -> int:
    return 1024 * sum(map(int, re.findall(r"Private_\w+:\s+(\d+)", read(f"/proc/{pid}/smaps_rollup"))))


def written_memory(pid: int) -> int:
    """Leaves out the program's file, whose pages count as private only while no other process has them."""
    return 1024 * sum(map(int, re.findall(r"Anonymous:\s+(\d+)", read(f"/proc/{pid}/smaps_rollup"))))


def read(path: str) -> str:
    try:
        return Path(path).read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""
