"""What ppce is compared with."""

import base64
import hashlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from rig import trusting_all, wait_for
from stopwatch import time_command

CORES = len(os.sched_getaffinity(0))


class Bwrap:
    """`bwrap --unshare-all` running a tiny static program."""

    def __init__(self, tiny: Path) -> None:
        program = shutil.which("bwrap") or "bwrap"
        self.command = [program, "--unshare-all", "--ro-bind", str(tiny), "/tiny", "/tiny"]

    def first_byte(self) -> float:
        return time_command(self.command)

    def rate(self, seconds: int) -> float:
        """Starts a second, with two under way for each core."""
        start = time.monotonic()

        def count(_: int) -> int:
            done = 0
            while time.monotonic() < start + seconds:
                self.first_byte()
                done += 1
            return done

        with ThreadPoolExecutor(2 * CORES) as pool:
            return sum(pool.map(count, range(2 * CORES))) / (time.monotonic() - start)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command: list[str], port: int) -> Iterator[int]:
    with subprocess.Popen(command, env={"PORT": str(port)}) as process:
        try:
            wait_for(lambda: listens(port))
            yield port
        finally:
            process.terminate()


@contextmanager
def nginx(tiny: Path, folder: Path, workers: int, tls: tuple[Path, Path] | None = None) -> Iterator[int]:
    """The port of nginx as a plain proxy, with kept connections, before the tiny server."""
    secure = (
        "ssl; ssl_protocols TLSv1.3; ssl_certificate {}; ssl_certificate_key {}".format(*tls) if tls else ""
    )
    with running([str(tiny)], free_port()) as back, nginx_before([back], folder, workers, secure) as front:
        yield front


def nginx_before(
    backs: list[int], folder: Path, workers: int, secure: str = "", rule: str = ""
) -> AbstractContextManager[int]:
    front, file = free_port(), folder / "nginx.conf"
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    file.write_text(f"""
        daemon off; worker_processes {workers}; pid {folder}/nginx.pid; events {{ worker_connections 4096; }}
        worker_rlimit_nofile 4096;
        http {{
            access_log off; keepalive_requests 100000000;
            {"".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
            upstream app {{
                {rule} {"".join(f"server 127.0.0.1:{back};" for back in backs)}
                keepalive 1000; keepalive_requests 100000000;
            }}
            server {{
                listen 127.0.0.1:{front} reuseport backlog=4096 {secure};
                location / {{ proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ""; }}
            }}
        }}""")
    return running([shutil.which("nginx") or "/usr/sbin/nginx", "-e", "stderr", "-c", str(file)], front)


def haproxy_before(backs: list[int], folder: Path, rule: str) -> AbstractContextManager[int]:
    front, file = free_port(), folder / "haproxy.cfg"
    lines = [
        "global",
        "maxconn 2000",
        "listen app",
        "mode http",
        f"bind 127.0.0.1:{front}",
        f"balance {rule}",
    ]
    lines += ["http-reuse always", *(f"timeout {it} 30s" for it in ["connect", "client", "server"])]
    file.write_text("\n".join([*lines, *(f"server s{back} 127.0.0.1:{back}" for back in backs), ""]))
    return running([shutil.which("haproxy") or "/usr/sbin/haproxy", "-q", "-db", "-f", str(file)], front)


@contextmanager
def oauth2_proxy(tiny: Path, folder: Path, tls: tuple[Path, Path]) -> Iterator[tuple[int, str]]:
    """The port of oauth2-proxy before the tiny server, and the cookie of a session. It asks no provider."""
    front, back = free_port(), free_port()
    (folder / "htpasswd").write_text("user:{SHA}" + base64.b64encode(hashlib.sha1(b"word").digest()).decode())
    flags = {
        "https-address": f"127.0.0.1:{front}",
        "http-address": "-",
        "tls-cert-file": tls[0],
        "tls-key-file": tls[1],
        "upstream": f"http://127.0.0.1:{back}/",
        "htpasswd-file": folder / "htpasswd",
        "provider": "github",
        "client-id": "unused",
        "client-secret": "unused",
        "email-domain": "*",
        "cookie-secret": "0123456789abcdef",
        **dict.fromkeys(["request-logging", "auth-logging", "standard-logging"], "false"),
    }
    program = shutil.which("oauth2-proxy")
    if not program:
        raise RuntimeError("this part needs oauth2-proxy on PATH; conda-forge has it")
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    with running([str(tiny)], back), running(command, front):
        client = http.client.HTTPSConnection("127.0.0.1", front, context=trusting_all())
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        client.request("POST", "/oauth2/sign_in", "username=user&password=word", form)
        yield front, client.getresponse().headers["Set-Cookie"].split(";")[0]


class Runc:
    """`runc run` with its usual settings, of a program in a root. `binds` are writable, by their places inside."""

    def __init__(self, root: Path, folder: Path, *words: str, binds: dict[str, Path] | None = None) -> None:
        folder.mkdir()
        program = shutil.which("runc") or "/usr/sbin/runc"
        subprocess.run([program, "spec", *["--rootless"] * (os.geteuid() != 0)], cwd=folder, check=True)
        settings = json.loads((folder / "config.json").read_text())
        settings["root"]["path"] = str(root)
        settings["process"] |= {"terminal": False, "args": words}
        for place, source in (binds or {}).items():
            settings["mounts"].append({"destination": place, "source": str(source), "options": ["bind"]})
        (folder / "config.json").write_text(json.dumps(settings))
        self.command = [
            program,
            "--root",
            str(folder / "state"),
            "run",
            "--bundle",
            str(folder),
            f"bench-{os.getpid()}",
        ]

    def first_byte(self) -> float:
        return time_command(self.command)


@contextmanager
def unbound(folder: Path, name: str) -> Iterator[int]:
    """The port of unbound, which answers for `name` from local data and refuses all else."""
    port, file = free_port(), folder / "unbound.conf"
    file.write_text(f"""server:
        interface: 127.0.0.1@{port}
        local-zone: . refuse
        local-data: "{name}. A 127.0.0.1"
        module-config: iterator
        username: ""
        chroot: ""
        pidfile: ""
        verbosity: 0
    """)
    with running([shutil.which("unbound") or "/usr/sbin/unbound", "-d", "-c", str(file)], port):
        yield port
