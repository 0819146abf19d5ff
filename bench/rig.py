"""Starts ppce, and times requests to it."""

import http.client
import json
import random
import re
import ssl
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stopwatch import time_request

ROOT = Path(__file__).resolve().parent.parent
HELLO = "builtin:hello"
# Between two samples, so that each finds the machine at rest and the pools refilled.
PAUSE = 0.01


@dataclass(frozen=True)
class Times:
    """In milliseconds."""

    median: float
    p99: float

    @staticmethod
    def of(samples: list[float]) -> "Times":
        p99 = statistics.quantiles(samples, n=100, method="inclusive")[98]
        return Times(statistics.median(samples) * 1000, p99 * 1000)

    def __str__(self) -> str:
        return f"{self.median:.2f} ms (p99 {self.p99:.2f})"

    def fine(self) -> str:
        return f"{1000 * self.median:.0f} µs (p99 {1000 * self.p99:.0f})"


def in_turn(count: int, *takers: Callable[[], float], pause: float = PAUSE) -> list[Times]:
    """Samples each taker in turn, so that a change in the machine's speed falls on all alike. The order
    is shuffled, as the kernel is still tidying up after one when the next begins."""
    samples: list[list[float]] = [[] for _ in takers]
    pairs, order = list(zip(samples, takers, strict=True)), random.Random(1)
    for _ in range(count):
        for taken, take in order.sample(pairs, len(pairs)):
            time.sleep(pause)
            taken.append(take())
    return [Times.of(taken) for taken in samples]


def rates_in_turn(bench: "Bench", *loads: Callable[[int], float]) -> list[float]:
    """The median of five rounds of each load, which runs for the seconds that it is given."""
    seconds = max(bench.seconds // 6, 1)
    rounds = [[load(seconds) for load in loads] for _ in range(5)]
    return [statistics.median(rates) for rates in zip(*rounds, strict=True)]


def wrk(
    port: int,
    headers: list[str],
    connections: int,
    seconds: int,
    credentials: list[str] | None = None,
    path: str = "/",
    scheme: str = "http",
) -> float:
    """Requests a second, all of which must succeed. Each connection sends one of the headers in `credentials`."""
    flags = [word for header in headers for word in ["-H", header]]
    with tempfile.NamedTemporaryFile("w") as script:
        if credentials:
            # wrk tells its threads apart, but not its connections.
            script.write(f"""local lines = {{ {json.dumps(credentials)[1:-1]} }}
                function setup(thread) thread:set("line", table.remove(lines)) end
                function init() local name, value = line:match("(.-): (.*)"); wrk.headers[name] = value end""")
            script.flush()
        threads = [f"-t{connections}", "-s", script.name] if credentials else ["-t1"]
        load = [
            *threads,
            f"-c{connections}",
            f"-d{seconds}s",
            "--timeout=30s",
            *flags,
            f"{scheme}://127.0.0.1:{port}{path}",
        ]
        report = subprocess.check_output(["wrk", *load], text=True)
    rate = re.search(r"Requests/sec:\s+([\d.]+)", report)
    if rate is None or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"some requests failed:\n{report}")
    return float(rate[1])


def trusting_all() -> ssl.SSLContext:
    """Checking a certificate would add the same to each time."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    # A system may prefer a slower curve, which would hide what ppce adds.
    context.set_ecdh_curve("prime256v1")
    return context


def toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, default=str)


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the benchmark waited two minutes for nothing")
        time.sleep(0.05)


class Ppce:
    """One installation with one app, named `app`, and users named by number."""

    def __init__(self, binary: Path, folder: Path, users: int, policy: str) -> None:
        folder.mkdir()
        self.file, self.policy = folder / "ppce.toml", policy
        self.command = [str(binary), "-c", str(self.file)]
        self.port = self.pid = 0
        self.file.write_text(policy)
        with ThreadPoolExecutor(4) as pool:
            self.tokens = list(pool.map(self.add_user, range(users)))

    def run(self, *words: str, stdin: str = "") -> str:
        return subprocess.run(
            [*self.command, *words], input=stdin, capture_output=True, text=True, check=True
        ).stdout

    def add_user(self, number: int) -> str:
        self.run("user", "add", str(number))
        return self.run("token", "create", str(number)).strip()

    def ps(self, state: str) -> list[dict[str, Any]]:
        return [row for row in json.loads(self.run("ps", "--json")) if row["state"] == state]

    def headers(self, user: int = 0, host: str = "app.localhost") -> list[str]:
        return [f"Host: {host}", f"Authorization: Bearer {self.tokens[user]}"]

    def authorizations(self) -> list[str]:
        return [f"Authorization: Bearer {token}" for token in self.tokens]

    def request(self, user: int, path: str, host: str = "app.localhost") -> bytes:
        return "\r\n".join([f"GET {path} HTTP/1.1", *self.headers(user, host), "", ""]).encode()

    def load(
        self, connections: int, path: str = "/", headers: list[str] | None = None
    ) -> Callable[[int], float]:
        return partial(wrk, self.port, headers or self.headers(), connections, path=path)

    def first_byte(self, user: int = 0, path: str = "/", host: str = "app.localhost") -> float:
        return time_request(self.port, self.request(user, path, host))

    def ask(
        self, path: str, user: int = 0, host: str = "app.localhost", method: str = "GET", body: str = ""
    ) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            headers = dict(line.split(": ") for line in self.headers(user, host))
            headers |= {"Content-Type": "application/json"} if body.startswith("{") else {}
            connection.request(method, path, body or None, headers)
            answer = connection.getresponse()
            return answer.status, answer.read()

    def get(self, path: str) -> bytes:
        return self.ask(path)[1]

    @contextmanager
    def serving(self, prepared: int = 0, **app: object) -> Iterator["Ppce"]:
        settings = "".join(f"{key} = {toml(value)}\n" for key, value in app.items())
        self.file.write_text(
            f'listen = "127.0.0.1:0"\nlog_level = "error"\nprepared = {prepared}\n{self.policy}\n[apps.app]\n{settings}'
        )
        with subprocess.Popen([*self.command, "serve"], stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout is not None
                self.port, self.pid = int(server.stdout.readline().rsplit(b":", 1)[1]), server.pid
                yield self
            finally:
                server.terminate()


class Bench:
    def __init__(
        self, binary: Path, folder: Path, quick: bool, apps: str, chart: Path, baseline: Path | None
    ) -> None:
        self.apps, self.chart, self.baseline = apps, chart, baseline
        self.binary, self.folder, self.made, self.is_quick = binary, folder, 0, quick
        self.samples, self.seconds, self.crowd = (150, 3, 500) if quick else (1000, 30, 5000)
        self.tiny = self.compile("tiny")

    def compile(self, name: str) -> Path:
        built = self.folder / name
        subprocess.run(["cc", "-O2", "-static", "-s", "-o", built, ROOT / f"bench/{name}.c"], check=True)
        return built

    def builds(self) -> list[Path]:
        """This build of ppce, and the one from `--baseline` if there is one."""
        return [self.binary, *filter(None, [self.baseline])]

    def ppce(self, users: int = 1, policy: str = "", binary: Path | None = None) -> Ppce:
        self.made += 1
        return Ppce(binary or self.binary, self.folder / str(self.made), users, policy)
