"""How true the figures of `ppce bench` and `ppce plan` are."""

import json
import statistics
from collections.abc import Iterator
from typing import Any

from report import Row
from rig import HELLO, Bench, Ppce, wrk

# One request at a time, each of which waits or computes for two milliseconds.
SERIAL = """
import asyncio, os, sys, time
class Serial(asyncio.Protocol):
    def connection_made(self, to):
        self.to = to
    def data_received(self, _):
        until = time.process_time() + 0.002
        while sys.argv[1] == "computes" and time.process_time() < until:
            pass
        time.sleep(0.002 * (sys.argv[1] == "waits"))
        self.to.write(b"HTTP/1.1 200 OK\\r\\nContent-Length: 2\\r\\n\\r\\nok")
async def main():
    server = await asyncio.get_running_loop().create_server(Serial, "127.0.0.1", int(os.environ["PORT"]))
    await server.serve_forever()
asyncio.run(main())
"""


def apps(bench: Bench) -> dict[str, dict[str, Any]]:
    serial = {
        f"an app that {it}": {"command": ["/usr/bin/python3", "-c", SERIAL, it]}
        for it in ["waits", "computes"]
    }
    return {"the tiny server": {"command": [bench.tiny]}, "a unikernel": {"unikernel": HELLO}, **serial}


def report(ppce: Ppce, command: str, seconds: int) -> Any:
    flags = ["--json", "--duration", f"{seconds}s", "--out", str(ppce.file.parent)]
    return json.loads(ppce.run(command, "app", *flags))[0]


def agreement(bench: Bench) -> Iterator[Row]:
    for name, app in apps(bench).items():
        with bench.ppce().serving(8, **app) as ppce:
            ppce.first_byte()
            rounds = [
                (report(ppce, "bench", 2)["throughput"], wrk(ppce.port, ppce.headers(), 32, 2))
                for _ in range(3 if bench.seconds > 3 else 1)
            ]
        ours, peer = map(statistics.median, zip(*rounds, strict=True))
        yield Row(
            f"`ppce bench`, off wrk, for {name}",
            f"{ours:,.0f}",
            f"wrk {peer:,.0f}",
            100 * abs(ours / peer - 1),
            15,
            "%",
        )


def prediction(bench: Bench) -> Iterator[Row]:
    for name, app in apps(bench).items():
        with bench.ppce().serving(8, per="class", **app) as ppce:
            points = [it for it in report(ppce, "plan", 3)["by_replicas"]["points"] if it["left_out"]]
        off, worst = max(
            ((abs(it["left_out"] / it["measured"] - 1), it) for it in points), key=lambda it: it[0]
        )
        peer = f"measured {worst['measured']:,.0f}, at {worst['count']} replicas"
        yield Row(
            f"`ppce plan`, its worst point left out, for {name}",
            f"{worst['left_out']:,.0f}",
            peer,
            100 * off,
            20,
            "%",
        )
