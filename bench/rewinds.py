"""The parts that measure `rewind`."""

import http.client
import json
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from copies import PREPARED, TOOLS, App, apps, own_usage
from load import offer
from peers import CORES
from report import Row
from rig import HELLO, ROOT, Bench, Ppce, rates_in_turn, wait_for

SOAK_USERS = 50


def rates(bench: Bench, servers: list[Ppce], path: str, connections: int) -> list[float]:
    for server in servers:
        server.first_byte(0, path)
    loads = [server.load(connections, path) for server in servers]
    return rates_in_turn(bench, *loads)


def rewinds(bench: Bench) -> Iterator[Row]:
    for app in apps(bench):
        if app.name == "Datasette" and bench.is_quick:
            continue
        with ExitStack() as stack:
            kinds = [app.cloned(rewind=True), app.cold(per="user"), app.cloned()]
            servers = [stack.enter_context(bench.ppce().serving(PREPARED, **kind)) for kind in kinds]
            ours, warm, copied = rates(bench, servers, app.path, CORES)
            seconds = max(bench.seconds // 6, 2)
            late, usual = (offer(it, app.path, ours / 2, seconds).times for it in servers[:2])
        path, is_node = f"{app.name}: rewound instances a second", app.name == "Express"
        for name, peer, target in [("warm", warm, not is_node and 0.25), ("copies", copied, is_node and 10)]:
            yield Row(path, f"{ours:,.0f}", f"{name} {peer:,.0f}", ours / peer, target or None, "×", True)
        path = f"{app.name}: first byte at half of that load"
        yield Row(path, str(late), f"warm {usual}", late.median / usual.median, 1.3)


def rewound_unikernels(bench: Bench) -> Iterator[Row]:
    app = App("", {"unikernel": HELLO})
    with ExitStack() as stack:
        kinds = [app.cold(rewind=True), app.cold(per="user"), app.cold()]
        servers = [stack.enter_context(bench.ppce().serving(PREPARED, **kind)) for kind in kinds]
        ours, warm, new = rates(bench, servers, "/", 4 * CORES)
    for name, peer, target in [("warm", warm, 0.3), ("new", new, 4)]:
        path = "Rewound unikernels a second"
        yield Row(path, f"{ours:,.0f}", f"{name} {peer:,.0f}", ours / peer, target, higher_is_better=True)


@dataclass
class Soak:
    """Sends requests to marked_app.py, and fails at the first that shows anything of an earlier one."""

    ppce: Ppce
    requests: int = 0
    # Each instance and each random value so far.
    seen: set[object] = field(default_factory=set)
    owners: dict[str, int] = field(default_factory=dict)

    def run(self, count: int) -> None:
        numbers = range(self.requests, self.requests + count)
        with ThreadPoolExecutor(clients := 2 * CORES) as pool:
            list(pool.map(self.ask, (numbers[first::clients] for first in range(clients))))
        self.requests += count

    def ask(self, numbers: range) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", self.ppce.port)) as connection:
            for number in numbers:
                user = number % SOAK_USERS
                headers = dict(line.split(": ") for line in self.ppce.headers(user))
                connection.request("GET", f"/?marker={number}", headers=headers)
                response = connection.getresponse()
                body = response.read()
                if response.status != 200:
                    raise RuntimeError(f"request {number} has failed: {response.status} {body!r}")
                report = json.loads(body)
                unique = {response.headers["X-Ppce-Instance"], *report["random"]}
                if report["found"] or not self.seen.isdisjoint(unique):
                    raise RuntimeError(f"request {number} has found a marker, or repeats a value: {report}")
                if self.owners.setdefault(report["sandbox"], user) != user:
                    raise RuntimeError(f"request {number} has had another user's sandbox")
                self.seen |= unique


def rewind_soak(bench: Bench) -> Iterator[Row]:
    command = [TOOLS / "gunicorn", "--bind", "127.0.0.1:{port}", "marked_app:app"]
    app, count = App("Flask", {"command": command, "dir": ROOT / "bench"}, "/"), 1000 * bench.samples
    with bench.ppce(SOAK_USERS).serving(PREPARED, **app.cloned(rewind=True, max_spares=0)) as ppce:
        soak, memory = Soak(ppce), []
        for _ in range(10):
            soak.run(count // 10)
            wait_for(lambda: not ppce.ps("spare"))
            time.sleep(1)
            memory.append(own_usage(ppce)[0])
    path, share = f"Rewound, of {count:,} requests by {SOAK_USERS} users", 1 - len(soak.owners) / count
    yield Row(path, f"{len(soak.owners):,} sandboxes", "", share, 0.9, "", higher_is_better=True)
    early, late = statistics.median(memory[1:4]), statistics.median(memory[-3:])
    yield Row("ppce's memory after those", f"{late:.1f} MB", f"early {early:.1f} MB", late / early, 1.1)
