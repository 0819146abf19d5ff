"""Load that arrives at its own pace, whatever the answers take, and the chart of what that costs."""

import random
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter
from report import save
from rig import Ppce, Times
from stopwatch import time_request

# Below a user's cap on instances. A request that finds all of them busy waits, and that counts.
CLIENTS = 100


@dataclass(frozen=True)
class Point:
    rate: float
    times: Times


def offer(ppce: Ppce, path: str, rate: float, seconds: int) -> Point:
    """Requests arrive at random, `rate` a second. Each is timed from when it was due."""
    request, gaps = ppce.request(0, path), random.Random(1)

    def ask(due: float) -> float:
        return max(time.monotonic() - due, 0) + time_request(ppce.port, request)

    with ThreadPoolExecutor(CLIENTS) as pool:
        due, answers = time.monotonic(), []
        # The first fifth lets the spares follow.
        for _ in range(count := int(1.25 * rate * seconds)):
            due += gaps.expovariate(rate)
            time.sleep(max(due - time.monotonic(), 0))
            answers.append(pool.submit(ask, due))
    return Point(rate, Times.of([answer.result() for answer in answers][count // 5 :]))


def soak_with(ppce: Ppce, path: str, requests: int, clients: int, seen: set[str]) -> None:
    """Each answer must be a success, from an instance that is not among those `seen`."""

    def ask(_: int) -> bytes:
        with socket.create_connection(("127.0.0.1", ppce.port)) as client:
            client.sendall(ppce.request(0, path))
            return client.recv(65536)

    with ThreadPoolExecutor(clients) as pool:
        for answer in pool.map(ask, range(requests)):
            instance = re.search(r"x-ppce-instance: (\w+)", answer.decode(), re.IGNORECASE)
            if not answer.startswith(b"HTTP/1.1 200") or instance is None or instance[1] in seen:
                pool.shutdown(cancel_futures=True)
                raise RuntimeError(f"a failure, or a repeated instance: {answer!r}")
            seen.add(instance[1])


def plot(curves: dict[str, list[Point]], file: Path) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        rates = [point.rate for point in curve]
        (line,) = axes.plot(rates, [point.times.median for point in curve], "o-", label=name)
        axes.plot(rates, [point.times.p99 for point in curve], ":", color=line.get_color())
    axes.set(yscale="log", xlabel="Requests offered a second, each to a fresh copy")
    axes.set_ylabel("First byte in ms: median, and p99 dotted")
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    save(figure, file)
