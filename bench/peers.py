"""What ppce is compared with."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rig import wait_for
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
def nginx(tiny: Path, folder: Path, workers: int) -> Iterator[int]:
    """The port of nginx as a plain proxy, with kept connections, before the tiny server."""
    front, back, file = free_port(), free_port(), folder / "nginx.conf"
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    file.write_text(f"""
        daemon off; worker_processes {workers}; pid {folder}/nginx.pid; events {{}}
        http {{
            access_log off; keepalive_requests 100000000;
            {"".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
            upstream app {{ server 127.0.0.1:{back}; keepalive 64; keepalive_requests 100000000; }}
            server {{
                listen 127.0.0.1:{front} reuseport;
                location / {{ proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ""; }}
            }}
        }}""")
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    with ExitStack() as stack:
        for command in [[str(tiny)], [program, "-e", "stderr", "-c", str(file)]]:
            process = stack.enter_context(subprocess.Popen(command, env={"PORT": str(back)}))
            stack.callback(process.terminate)
        wait_for(lambda: listens(front) and listens(back))
        yield front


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
    with subprocess.Popen([shutil.which("unbound") or "/usr/sbin/unbound", "-d", "-c", file]) as process:
        try:
            wait_for(lambda: listens(port))
            yield port
        finally:
            process.terminate()
