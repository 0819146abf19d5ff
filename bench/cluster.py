"""Two nodes beside one machine. etcd, PostgreSQL and the load share their cores."""

import glob
import os
import re
import shutil
import signal
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from data import POLICY, READER, WRITER
from peers import free_port, running
from report import Row
from rig import HELLO, Bench, Ppce, in_turn, toml, wait_for, wrk

USERS = 300


@contextmanager
def postgres(folder: Path) -> Iterator[str]:
    """It keeps its default settings, so each commit is synced."""
    programs, port, account = glob.glob("/usr/lib/postgresql/*/bin")[0], str(free_port()), []
    folder.mkdir()
    if os.geteuid() == 0:
        shutil.chown(folder, "nobody")
        account = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    make = [*account, f"{programs}/initdb", "-D", ".", "-U", "ppce", "-A", "trust", "-E", "UTF8"]
    subprocess.run(make, cwd=folder, capture_output=True, check=True)
    serve = [*account, f"{programs}/postgres", "-D", ".", "-p", port, "-k", ""]
    with subprocess.Popen(serve, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: not subprocess.call([f"{programs}/pg_isready", "-qh", "127.0.0.1", "-p", port]))
            yield f"postgres://ppce@127.0.0.1:{port}/postgres"
        finally:
            server.send_signal(signal.SIGINT)


@contextmanager
def etcd(folder: Path) -> Iterator[str]:
    port, peer = free_port(), f"http://127.0.0.1:{free_port()}"
    url = f"http://127.0.0.1:{port}"
    flags = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}", f"--listen-peer-urls={peer}"]
    with running(
        [shutil.which("etcd") or "etcd", f"--data-dir={folder}", "--logger=zap", "--log-level=fatal", *flags],
        port,
    ):
        yield url


def asked_of(url: str, work: Callable[[], object]) -> tuple[float, float]:
    """How many calls etcd gets meanwhile, and how long it takes."""

    def count() -> float:
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/metrics").read()
        return sum(map(float, re.findall(rb"^grpc_server_started_total\S* (\S+)", text, re.M)))

    before, start = count(), time.monotonic()
    work()
    return count() - before, time.monotonic() - start


def cluster(bench: Bench) -> Iterator[Row]:
    with ExitStack() as stack:
        url = stack.enter_context(etcd(bench.folder / "etcd"))
        common = {"etcd": [url], "database": stack.enter_context(postgres(bench.folder / "postgres"))}

        def node(users: int, **own: object) -> Ppce:
            return bench.ppce(users, f"cluster = {toml({**common, 'peer_listen': 0, **own})}\n{POLICY}")

        single, owner, front = (
            bench.ppce(32, POLICY),
            node(USERS, node="owner"),
            node(0, node="front", capacity=0),
        )
        front.tokens = owner.tokens
        with ExitStack() as serving:
            rigs = [serving.enter_context(it.serving(command=[bench.tiny])) for it in [single, owner, front]]
            yield from warm(bench, rigs)
            idle = asked_of(url, lambda: time.sleep(5))
            calls, seconds = asked_of(url, lambda: wrk(front.port, front.headers(), 32, 5))
            rest = idle[0] / idle[1]
            yield Row(
                "etcd's calls a second, under forwarded load",
                f"{calls / seconds:.1f}",
                f"at rest {rest:.1f}",
                calls / seconds / rest,
                1.1,
            )

        with owner.serving(8, unikernel=HELLO), front.serving(unikernel=HELLO), ThreadPoolExecutor(8) as pool:
            calls, seconds = asked_of(url, lambda: list(pool.map(front.first_byte, range(USERS))))
            for path, value in [
                ("New keys a second", USERS / seconds),
                ("etcd's calls for each new key", (calls - rest * seconds) / USERS),
            ]:
                yield Row(path, f"{value:,.0f}", "", value, None, "")
        yield from audited(bench, [single, owner])


def warm(bench: Bench, rigs: list[Ppce]) -> Iterator[Row]:
    def rates(connections: int) -> list[float]:
        rounds = [
            [wrk(it.port, it.headers(), connections, 2) for it in rigs] for _ in range(bench.seconds // 6 + 1)
        ]
        return [statistics.median(it) for it in zip(*rounds, strict=True)]

    new = in_turn(bench.samples, *(it.first_byte for it in rigs), pause=0.002)
    kept, loaded = rates(1), rates(32)
    for way, shown, (single, local, forwarded) in [
        ("on a new connection", [it.fine() for it in new], [it.median for it in new]),
        ("on a kept connection", [f"{1e6 / it:.0f} µs" for it in kept], [1 / it for it in kept]),
    ]:
        yield Row(f"A local warm request, {way}", shown[1], f"one machine {shown[0]}", local / single, 1.1)
        yield Row(f"A forwarded warm request, {way}", shown[2], f"local {shown[1]}", forwarded / local, 2)
    for way, rate in [("local", loaded[1]), ("forwarded", loaded[2])]:
        yield Row(
            f"Warm requests a second, {way}",
            f"{rate:,.0f}",
            f"one machine {loaded[0]:,.0f}",
            rate / loaded[0],
            None,
        )


def audited(bench: Bench, rigs: list[Ppce]) -> Iterator[Row]:
    def rate(ppce: Ppce, app: dict[str, object]) -> float:
        with ppce.serving(0, **app):
            return wrk(ppce.port, ppce.headers()[:1], 32, bench.seconds // 3, ppce.authorizations()[:32])

    # The writes make the records that are then read.
    for what, app in [("writes", WRITER), ("reads", READER)]:
        single, node = (rate(ppce, app) for ppce in rigs)
        path = f"Audited {what} a second, 32 clients"
        yield Row(path, f"{node:,.0f}", f"SQLite {single:,.0f}", node / single, None)
