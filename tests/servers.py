"""PostgreSQL and etcd, from Debian's packages."""

import base64
import glob
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pg8000.native
from harness import IS_ROOT, ROOT, descendants, free_port, need, program, running, until


def takes_connections(host, port):
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True


class Server(ExitStack):
    """`wrapper` comes before its command."""

    def __init__(self, host, wrapper):
        super().__init__()
        self.host, self.port, self.wrapper, self.process = host, free_port(), list(wrapper), None
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ppce-test-")))
        self.callback(self.stop)

    def launch(self, *command):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                [*self.wrapper, *command], cwd=self.folder, stdout=log, stderr=log
            )

    def stop(self):
        if self.process:
            self.process.send_signal(self.ENDING)
            self.process.wait()

    def signal_all(self, number):
        for pid in [self.process.pid, *descendants(self.process.pid)]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


class Postgres(Server):
    # As a crash would, so that it recovers from its log.
    ENDING = signal.SIGQUIT

    def __init__(self, host="127.0.0.1", wrapper=(), version=None, **settings):
        """Without a `version`, it is Debian's. The others come from conda-forge."""
        super().__init__(host, wrapper)
        found = glob.glob(
            f"{ROOT}/.tools/postgresql-{version}/bin" if version else "/usr/lib/postgresql/*/bin"
        )
        need(found, f"PostgreSQL {version or ''}")
        if version and IS_ROOT and not all(above.stat().st_mode & 0o001 for above in Path(found[0]).parents):
            found = [shutil.copytree(Path(found[0]).parent, self.folder / "installed", symlinks=True) / "bin"]
        self.programs, self.numbers = found[0], itertools.count()
        self.settings = {"fsync": "off", "shared_buffers": "32MB", **settings}
        if IS_ROOT:
            shutil.chown(self.folder, "nobody")
            self.wrapper += ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        self.launch(f"{self.programs}/initdb", "-D", "db", "-U", "app", "-A", "trust", "-N", "-E", "UTF8")
        assert self.process.wait() == 0
        self.let_in("host all all all trust")

    def let_in(self, *rules):
        (self.folder / "db/pg_hba.conf").write_text("\n".join(rules))

    def start(self):
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        self.launch(
            f"{self.programs}/postgres",
            "-D",
            "db",
            "-h",
            self.host,
            "-p",
            str(self.port),
            "-k",
            "",
            *settings,
        )
        ready = [f"{self.programs}/pg_isready", "-q", "-h", self.host, "-p", str(self.port)]
        until(lambda: not subprocess.call(ready), 60)
        return self

    def connect(self, database="postgres"):
        return closing(pg8000.native.Connection("app", self.host, database, self.port, ssl_context=False))

    def new_database(self):
        """Returns its address."""
        with self.connect() as db:
            db.run(f"CREATE DATABASE {(name := f'test_{next(self.numbers)}')}")
        return f"postgres://app@{self.host}:{self.port}/{name}"

    def bytes_of(self, database):
        """All that its tables' files hold."""
        with self.connect() as db:
            db.run("CHECKPOINT")
            [[number]] = db.run("SELECT oid FROM pg_database WHERE datname = :name", name=database)
        held = b""
        for path in (self.folder / f"db/base/{number}").iterdir():
            # The server drops its caches of the catalogue at any time.
            with suppress(FileNotFoundError):
                held += path.read_bytes()
        return held


class Etcd(Server):
    ENDING = signal.SIGKILL

    def __init__(self, host="127.0.0.1", wrapper=(), scheme="http"):
        super().__init__(host, wrapper)
        self.url, self.peer = f"{scheme}://{host}:{self.port}", f"http://{host}:{free_port()}"

    def start(self, *flags, among=None):
        members = ",".join(f"{it.port}={it.peer}" for it in among or [self])
        self.launch(
            program("etcd"),
            *[f"--name={self.port}", f"--initial-cluster={members}", "--data-dir=data"],
            *[f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"],
            *[f"--listen-peer-urls={self.peer}", f"--initial-advertise-peer-urls={self.peer}"],
            *["--heartbeat-interval=50", "--election-timeout=500", *flags],
        )
        until(lambda: takes_connections(self.host, self.port), 60)
        return self

    def ask(self, path, **fields):
        body = {
            name: base64.b64encode(it).decode() if isinstance(it, bytes) else it
            for name, it in fields.items()
        }
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return json.load(opener.open(f"{self.url}/v3/{path}", json.dumps(body).encode(), timeout=30))

    def entries(self):
        """Each key's value and lease."""
        found = self.ask("kv/range", key=b"/", range_end=b"0").get("kvs", [])
        return {base64.b64decode(it["key"]): (base64.b64decode(it["value"]), it.get("lease")) for it in found}

    def is_leader(self):
        status = self.ask("maintenance/status")
        return status.get("leader") == status["header"]["member_id"]


@contextmanager
def nginx(folder, location, http=""):
    """Gives the port of an nginx with these directives."""
    port, kinds = free_port(), ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
        http {{ access_log off; {"".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)} {http}
          server {{ listen 127.0.0.1:{port}; location / {{ {location} }} }} }}""")
    with running([program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"], port):
        yield port
