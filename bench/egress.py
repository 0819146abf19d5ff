"""The parts that measure services, and what an app's own files and names add to its start."""

import shutil
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from peers import free_port, running
from report import Row
from rig import Bench, Ppce, Times, in_turn

HOST = "api.bench.test"
SIZE = 1 << 30


def api_server(folder: Path) -> AbstractContextManager[int]:
    """nginx, with a small and a large file over TLS. Its certificate is its own authority."""
    folder.mkdir()
    request = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={HOST}"
    names = ["-addext", f"subjectAltName=DNS:{HOST}", "-addext", "basicConstraints=CA:FALSE"]
    files = ["-out", "site.pem", "-keyout", "site.key"]
    subprocess.run([*request.split(), *names, *files], cwd=folder, check=True, capture_output=True)
    (folder / "small").write_bytes(b"x" * 1000)
    with open(folder / "large", "wb") as file:
        file.truncate(SIZE)
    port, kinds = free_port(), ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    (folder / "nginx.conf").write_text(f"""
        daemon off; pid {folder}/nginx.pid; events {{}}
        http {{
            access_log off; keepalive_requests 100000000; root {folder};
            {"".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
            ssl_protocols TLSv1.3; ssl_certificate site.pem; ssl_certificate_key site.key;
            server {{ listen 127.0.0.1:{port} ssl; }}
        }}""")
    return running(
        [shutil.which("nginx") or "/usr/sbin/nginx", "-e", "stderr", "-c", f"{folder}/nginx.conf"], port
    )


def fetch(curl: list[str], path: str, size: int) -> list[float]:
    """The seconds that each URL of a pattern took. curl keeps its connection from one to the next."""
    flags = ["--silent", "--fail", "--output", "/dev/null", "--write-out", "%{size_download} %{time_total}\n"]
    output = subprocess.check_output(
        [*curl, *flags, f"https://{HOST}{path}"], stdin=subprocess.DEVNULL, text=True
    )
    lines = [line.split() for line in output.splitlines()]
    if {int(got) for got, _ in lines} != {size}:
        raise RuntimeError(f"a request for {path} failed")
    return [float(took) for _, took in lines]


def egress(bench: Bench) -> Iterator[Row]:
    folder = bench.folder / "api"
    with ExitStack() as stack:
        port = stack.enter_context(api_server(folder))
        direct = ["curl", "--cacert", f"{folder}/site.pem", "--connect-to", f"{HOST}:443:127.0.0.1:{port}"]
        clients = {"direct": direct}
        for relay in ["shared", "private"]:
            policy = f"""relay = "{relay}"
                [services.api]
                url = "https://{HOST}"
                address = "127.0.0.1:{port}"
                ca = "{folder}/site.pem"
                headers = {{ Authorization = "Bearer key" }}
                label = []"""
            ppce = stack.enter_context(bench.ppce(policy=policy).serving(command=[bench.tiny], uses=["api"]))
            clients[relay] = [*ppce.command, "exec", "app", "--user", "0", "--", "curl"]
        small: dict[str, list[float]] = {name: [] for name in clients}
        large: dict[str, list[float]] = {name: [] for name in clients}
        for _ in range(5):
            for name, curl in clients.items():
                small[name] += fetch(curl, f"/small?[0-{bench.samples}]", 1000)[1:]
                large[name] += fetch(curl, "/large", SIZE)
    peer, peer_rate = Times.of(small["direct"]), SIZE / 1e9 / statistics.median(large["direct"])
    for relay in ["shared", "private"]:
        ours, rate = Times.of(small[relay]), SIZE / 1e9 / statistics.median(large[relay])
        path = f"A request to a `url` service, {relay} relay"
        yield Row(path, ours.fine(), f"direct {peer.fine()}", ours.median - peer.median, 0.3, "ms more")
        path = f"Downloading 1 GiB from it, {relay} relay"
        yield Row(
            path,
            f"{rate:.2f} GB/s",
            f"direct {peer_rate:.2f} GB/s",
            rate / peer_rate,
            0.5,
            higher_is_better=True,
        )


def baseline(bench: Bench) -> Iterator[Row]:
    """Compares the start of a sandbox with that under `--baseline`, which need not know of `url` services."""
    if bench.baseline is None:
        return
    by_url = "".join(f'[services.{it}]\nurl = "https://{it}.bench.test"\nlabel = []\n' for it in "ab")
    by_address = "".join(
        f'[services.{it}]\naddress = "{it}.bench.test:{port}"\nlabel = []\n'
        for it, port in [("a", 81), ("b", 82)]
    )
    for prepared in [0, 8]:
        for uses in [[], ["a", "b"]]:
            old = Ppce(bench.baseline, bench.folder / f"baseline-{prepared}-{len(uses)}", 1, by_address)
            with ExitStack() as stack:
                servers = [
                    it.serving(prepared, command=[bench.tiny], per="request", uses=uses)
                    for it in [old, bench.ppce(policy=by_url)]
                ]
                takers = [stack.enter_context(server).first_byte for server in servers]
                in_turn(10, *takers)
                peer, ours = in_turn(bench.samples, *takers)
            path = f"New sandbox with {len(uses)} services, {prepared} prepared"
            yield Row(path, str(ours), f"baseline {peer}", ours.median / peer.median, 1.05)
