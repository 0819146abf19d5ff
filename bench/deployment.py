"""The parts that measure TLS, the private relay and container images."""

import shutil
import socket
import ssl
import subprocess
import tarfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from notebooks import PASSWORD, Browser, with_passwords
from peers import CORES, Runc, nginx, oauth2_proxy
from report import Row
from rig import Bench, Ppce, in_turn, rates_in_turn, trusting_all, wrk


def certificate(bench: Bench) -> tuple[Path, Path]:
    files = bench.folder / "site.pem", bench.folder / "site.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    subprocess.run([*request.split(), "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    return files


def with_tls(bench: Bench, stack: ExitStack, files: tuple[Path, Path], relay: str) -> Ppce:
    settings = 'relay = "{}"\n[tls]\ncertificate = "{}"\nkey = "{}"\n'.format(relay, *files)
    return stack.enter_context(bench.ppce(policy=settings).serving(8, command=[bench.tiny]))


def first_byte(context: ssl.SSLContext, ppce: Ppce) -> float:
    """From the connect, through a full handshake."""
    plain, request = socket.socket(), ppce.request(0, "/")
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with context.wrap_socket(plain) as stream:
        start = time.perf_counter()
        stream.connect(("127.0.0.1", ppce.port))
        stream.sendall(request)
        answer, took = stream.recv(4096), time.perf_counter() - start
    if not answer.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"a request failed: {answer!r}")
    return took


def tls(bench: Bench) -> Iterator[Row]:
    files = certificate(bench)
    with ExitStack() as stack:
        servers = [with_tls(bench, stack, files, relay) for relay in ["shared", "private"]]
        takers = [partial(first_byte, trusting_all(), ppce) for ppce in servers]
        in_turn(10, *takers)
        new_shared, new_private = in_turn(bench.samples, *takers)

        targets = [(ppce.port, ppce.headers()) for ppce in servers]
        for workers in sorted({1, CORES}):
            (folder := bench.folder / f"nginx-tls-{workers}").mkdir()
            targets.append(
                (stack.enter_context(nginx(bench.tiny, folder, workers, files)), servers[0].headers())
            )
        loads = (partial(wrk, *target, 32, scheme="https") for target in targets)
        shared, private, *others = rates_in_turn(bench, *loads)
    for path, ours, name, peer, target in [
        ("Warm requests a second over TLS", shared, "nginx", max(others), 1),
        ("The same, with the private relay", private, "shared", shared, 0.75),
    ]:
        yield Row(path, f"{ours:,.0f}", f"{name} {peer:,.0f}", ours / peer, target, higher_is_better=True)
    path = "New TLS connection, with the private relay"
    yield Row(path, str(new_private), f"shared {new_shared}", new_private.median / new_shared.median, 1.5)


def browsers(bench: Bench) -> Iterator[Row]:
    """Each user has a session cookie, a connection and an instance. nginx has one server for all."""

    def signed_in(user: int) -> str:
        browser = Browser()
        browser.go(f"https://{host}/")
        browser.go(browser.url, {"name": str(user), "password": PASSWORD})
        return f"Cookie: {'; '.join(browser.cookies[host].values())}"

    files = certificate(bench)
    (folder := bench.folder / "nginx-browsers").mkdir()
    policy = 'fair_rate = 0\n[tls]\ncertificate = "{}"\nkey = "{}"\n'.format(*files)
    with (
        with_passwords(bench, 32, policy).serving(8, command=[bench.tiny]) as ppce,
        nginx(bench.tiny, folder, CORES, files) as port,
    ):
        host = f"app.localhost:{ppce.port}"
        headers = [f"Host: {host}", "Accept: */*", "Sec-Fetch-Site: same-origin", "User-Agent: Mozilla/5.0"]
        load = partial(wrk, credentials=list(map(signed_in, range(32))), scheme="https")
        ours, peer = rates_in_turn(bench, *(partial(load, it, headers, 32) for it in [ppce.port, port]))
        if len(ppce.ps("idle")) + len(ppce.ps("serving")) != 32:
            raise RuntimeError("not every user has reached an instance")
    path = "Warm requests a second by 32 users, with cookies and TLS"
    yield Row(path, f"{ours:,.0f}", f"nginx {peer:,.0f}", ours / peer, None)


def auth_proxy(bench: Bench) -> Iterator[Row]:
    files = certificate(bench)
    with ExitStack() as stack:
        ppce = with_tls(bench, stack, files, "shared")
        port, cookie = stack.enter_context(oauth2_proxy(bench.tiny, bench.folder, files))
        targets = [(ppce.port, ppce.headers()), (port, [f"Cookie: {cookie}"])]
        ours, peer = rates_in_turn(bench, *(partial(wrk, *it, 32, scheme="https") for it in targets))
    path = "Warm requests a second over TLS, beside an auth proxy"
    yield Row(path, f"{ours:,.0f}", f"oauth2-proxy {peer:,.0f}", ours / peer, 3, higher_is_better=True)


def image(bench: Bench) -> Iterator[Row]:
    with tarfile.open(bench.folder / "layer.tar", "w") as layer:
        layer.add(bench.tiny, "tiny")
    for words in [
        "init --layout image",
        "new --image image:v1",
        "raw add-layer --image image:v1 layer.tar",
        "config --image image:v1 --config.cmd /tiny",
    ]:
        subprocess.run(["umoci", *words.split()], cwd=bench.folder, check=True)
    with bench.ppce().serving(image=f"oci:{bench.folder}/image:v1", per="request") as ppce:
        # A copy, as runc makes its mount points in it.
        [root] = ppce.file.parent.glob("state/images/*/root")
        runc = Runc(shutil.copytree(root, bench.folder / "root"), bench.folder / "bundle", "/tiny")
        in_turn(10, runc.first_byte, ppce.first_byte)
        peer, ours = in_turn(bench.samples // 3, runc.first_byte, ppce.first_byte)
    yield Row("New instance of a cached image", str(ours), f"runc {peer}", ours.median / peer.median, 0.25)
