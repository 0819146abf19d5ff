"""Drives the real binary from outside."""

import http.client
import itertools
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import ssl
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode, urljoin, urlsplit

import pytest

ROOT = Path(__file__).resolve().parent.parent
IS_ROOT = os.geteuid() == 0
# Stands in for an ordinary user when the tests run as root.
ORDINARY = 54321
# In the virtual machine of qemu.py, the cgroup that the account has been given.
IN_VM = os.environ.get("PPCE_TEST_VM")
# How many times longer everything may take.
SLOWNESS = 8 if IN_VM else 1
# Each of the processes that run tests side by side has its own.
PORTS = itertools.count(20_000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]))
PASSWORD = "correct horse"
PROBE = ["/usr/bin/python3", "-S", "probe.py"]
NAVIGATE = {"Accept": "text/html", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}
# For code that runs in the probe.
TALK = """
def talk(stream, text):
    try:
        stream.sendall(text.encode())
        return stream.recv(100).decode()
    except ConnectionError:
        return ""
def dial(port):
    return socket.create_connection(("127.0.0.1", port), timeout=10)
"""


def need(present, what):
    if not present and os.environ.get("CI"):
        pytest.fail(f"this test needs {what}")
    if not present:
        pytest.skip(f"NOT TESTED: it needs {what}")


def need_fuse():
    need(os.access("/dev/fuse", os.R_OK | os.W_OK), "access to /dev/fuse")


def program(name):
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
    need(path, f"the program {name}")
    return path


def without_namespaces():
    """Wraps a command. The limit is that of a user namespace made for this, and not the host's."""
    forbid = 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"'
    return [program("unshare"), "--map-root-user", "sh", "-c", forbid, "sh"]


def until(condition, seconds=15):
    """Waits for `condition` to give something true, and returns that."""
    deadline = time.monotonic() + seconds * SLOWNESS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it did not happen within {seconds} s"
        time.sleep(0.02)
    return result


def stat(pid):
    """A process's state, its parent and so on. Empty if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rsplit(b")", 1)[-1].split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def alive(pid):
    return stat(pid)[:1] not in ([], [b"Z"])


def cgroups_named(*names):
    # Unlike a glob, this passes over groups that vanish meanwhile.
    return [name for _, folders, _ in os.walk("/sys/fs/cgroup") for name in folders if name in names]


def enter_scope():
    """Moves this process to a new cgroup, as `systemd-run --scope -p Delegate=yes` would."""
    Path(tempfile.mkdtemp(dir=IN_VM), "cgroup.procs").write_text("0")


def descendants(pid):
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := stat(name):
            parents[int(name)] = int(fields[1])

    def below(parent):
        return [each for child in parents if parents[child] == parent for each in [child, *below(child)]]

    return below(pid)


def name_of(pid):
    try:
        return Path(f"/proc/{pid}/comm").read_text().strip()
    except (FileNotFoundError, ProcessLookupError):
        return None


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, default=str, ensure_ascii=False)


def probe(**settings):
    return {"command": PROBE, "dir": "apps", **settings}


def copied(setup="", **settings):
    """The probe as a template, with its hook, after it has run `setup`."""
    setup = f"import ctypes, fcntl, mmap, os, signal, socket, subprocess, sys, threading, time\n{setup}"
    command = [word for word in PROBE if word != "-S"]
    return {
        **probe(command=command, clone=True),
        **settings,
        "env": {"SETUP": setup, **settings.get("env", {})},
    }


def hello(**settings):
    return {"unikernel": "builtin:hello", **settings}


def asking(path="/", headers=(), **query):
    """A path at which the probe answers with these headers."""
    return path + "?" + urlencode([*query.items(), *(("header", header) for header in headers)])


def closes(stream, seconds):
    """Whether the other side ends the connection in time. What it sends meanwhile is discarded."""
    deadline = time.monotonic() + seconds
    try:
        while (left := deadline - time.monotonic()) > 0:
            stream.settimeout(left)
            if not stream.recv(1 << 20):
                return True
    except ConnectionError:
        return True
    except TimeoutError:
        pass
    return False


@dataclass
class Answer:
    status: int
    reason: str
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def instance(self):
        assert self.status < 500, self.text
        return self.headers["X-Ppce-Instance"]

    def received(self, name):
        """The values of a header as the probe got it."""
        return [value for key, value in self.json["headers"] if key.lower() == name.lower()]


def fetch(port, path, method="GET", body=None, headers=None):
    """Asks a server on loopback."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return Answer(response.status, response.reason, response.headers, response.read())


def free_port():
    """One below those that the kernel hands out, so that nothing else here takes it meanwhile."""
    while True:
        with socket.socket() as trial, suppress(OSError):
            trial.bind(("127.0.0.1", port := next(PORTS)))
            return port


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, port, seconds=30, **options):
    """Runs a server, from when it listens."""
    with subprocess.Popen(command, **options) as process:
        try:
            until(lambda: listens(port) or process.poll() is not None, seconds)
            assert process.poll() is None
            yield process
        finally:
            process.kill()


class Ppce:
    """One installation, in a folder of its own."""

    # Settings for each Linux server that keeps no home.
    extra = {"start_timeout": "10m"} if IN_VM else {}

    def __init__(self, binary, folder, uid=None):
        self.binary, self.folder, self.uid = binary, folder, uid
        self.domain, self.tokens, self.process, self.port = "localhost", {}, None, None
        self.relay, self.scheme, self.authority = "shared", "http", folder / "state/tls/authority.pem"
        # The table [cluster], and the server of its database.
        self.cluster = self.postgres = None
        self.environment = {"PATH": os.environ["PATH"], "SERVER_SECRET": "hunter2-of-the-server"}
        self.delegated = bool(IN_VM) and uid is None
        shutil.copytree(ROOT / "tests/apps", folder / "apps")
        folder.chmod(0o755)
        if uid is not None:
            os.chown(folder, uid, uid)
            os.chown(folder / "apps", uid, uid)

    def options(self):
        ids = {} if self.uid is None else {"user": self.uid, "group": self.uid, "extra_groups": []}
        scope = {"preexec_fn": enter_scope} if self.delegated else {}
        return {"cwd": self.folder, "env": self.environment, "text": True, **ids, **scope}

    def run(self, *words, status=0, stdin=""):
        """With bytes as `stdin`, the output is bytes too."""
        command, options = [self.binary, *map(str, words)], {**self.options(), "text": isinstance(stdin, str)}
        done = subprocess.run(
            command, input=stdin, capture_output=True, timeout=120 * SLOWNESS, check=False, **options
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def listing(self, *words):
        return json.loads(self.run(*words, "--json").stdout)

    def ps(self, **wanted):
        return [row for row in self.listing("ps") if wanted.items() <= row.items()]

    def configure(self, apps, **top):
        self.domain = top.get("domain", "localhost")
        top = {"listen": "127.0.0.1:0", "prepared": 1, "relay": self.relay, **top}
        top |= {"cluster": self.cluster} if self.cluster else {}
        lines = [f"{key} = {toml(value)}" for key, value in top.items()]
        for name, settings in apps.items():
            if "command" in settings and not settings.get("home"):
                settings = self.extra | settings
            lines += [f"[apps.{name}]", *(f"{key} = {toml(value)}" for key, value in settings.items())]
        (self.folder / "ppce.new").write_text("\n".join(lines) + "\n")
        (self.folder / "ppce.new").rename(self.folder / "ppce.toml")

    def write_secret(self, name, text):
        """Writes a file that only the account of ppce can read."""
        path = self.folder / name
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        path.chmod(0o600)
        os.chown(path, self.uid or -1, -1)
        return {"file": name}

    def sql(self, statements, log=False):
        """Changes the main database or the audit log's, behind ppce's back."""
        if self.cluster:
            with self.postgres.connect(self.database) as db:
                return db.run(f"SET search_path = ppce{'_log' * log}; {statements}")
        with closing(sqlite3.connect(self.folder / f"state/{'audit' if log else 'ppce'}.db")) as db:
            db.executescript(statements)

    @property
    def database(self):
        return urlsplit(self.cluster["database"]).path[1:]

    def renew_token(self, name):
        self.tokens[name] = self.run("token", "create", name).stdout.strip()

    def add_user(self, name, *flags):
        # Hashing it is slow in an emulator, and no test there signs in.
        password = ["--password-stdin"] * (not IN_VM)
        self.run("user", "add", name, *password, *flags, stdin=PASSWORD + "\n")
        self.renew_token(name)

    def serve(self, apps, **top):
        self.configure(apps, **top)
        self.add_user("alice")
        self.add_user("bob")
        return self.start("serve")

    def start(self, *words, wrapper=()):
        with open(self.folder / "server.log", "a") as log:
            self.process = subprocess.Popen(
                [*wrapper, self.binary, *words], stdout=subprocess.PIPE, stderr=log, **self.options()
            )
        self.printed = ""
        for line in self.process.stdout:
            self.printed += line
            if line.startswith("ppce: listening on "):
                url = urlsplit(line.split()[-1])
                self.scheme, self.ip, self.port = url.scheme, url.hostname, url.port
                self.tokens.update(re.findall(r"  (\w+) +http\S+\n.* token (\S+)", self.printed))
                return self
        raise AssertionError(f"the server did not start: {self.log()}")

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            try:
                assert self.process.wait(30) == 0
            finally:
                self.process.kill()

    def log(self):
        return (self.folder / "server.log").read_text()

    def address_of(self, app):
        """Of an app with `tcp`."""
        [row] = [row for row in self.listing("app", "list") if row["name"] == app]
        host, port = row["tcp"].rsplit(":", 1)
        return host, int(port)

    def finding(self, name):
        return next(row for row in self.listing("doctor") if row["name"] == name)

    def host(self, app):
        name = self.domain if app is None else app if "." in app else f"{app}.{self.domain}"
        return f"{name}:{self.port}"

    def url(self, app, path="/"):
        return f"{self.scheme}://{self.host(app)}{path}"

    def headers(self, app, user, more=None):
        bearer = {"Authorization": f"Bearer {self.tokens[user]}"} if user else {}
        return {"Host": self.host(app), **bearer, **(more or {})}

    def logged_port(self, what):
        return int(re.findall(rf"{what} (?:is|are) at [\w:/.]+:(\d+)", self.log())[-1])

    def dial(self, app=None, protocols=(), seconds=30):
        """A socket, which has checked the certificate if there is TLS."""
        stream = socket.create_connection((self.ip, self.port), timeout=seconds * SLOWNESS)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.scheme == "http":
            return stream
        context = ssl.create_default_context(cafile=self.authority)
        context.set_alpn_protocols(protocols)
        return context.wrap_socket(stream, server_hostname=self.host(app).split(":")[0])

    def connect(self, app=None):
        connection = http.client.HTTPConnection(self.ip, self.port, timeout=60 * SLOWNESS)
        if self.scheme == "https":
            connection.sock = self.dial(app, seconds=60)
        return connection

    def ask(self, app, path="/", user="alice", method="GET", body=None, headers=None, over=None):
        """Makes a request to an app, or to the portal if `app` is None."""
        connection = over or self.connect(app)
        try:
            connection.request(method, path, body, self.headers(app, user, headers))
            response = connection.getresponse()
            return Answer(response.status, response.reason, response.headers, response.read())
        finally:
            if not over:
                connection.close()

    def portal(self, path, user="alice", method="GET", body=None):
        """Makes a request to the portal's API."""
        kind = {"Content-Type": "application/json"}
        return self.ask(
            None, f"/api/v1{path}", user, method, None if body is None else json.dumps(body), kind
        )

    def send(self, app, path, user="alice", method="GET", headers=None):
        """Sends the head of a request, and returns the socket."""
        stream = self.dial(app)
        lines = "".join(f"{name}: {value}\r\n" for name, value in self.headers(app, user, headers).items())
        stream.sendall(f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode())
        return stream

    def stream(self, app, path, user="alice", headers=None):
        """Returns the socket once the head of a good answer has come."""
        stream, head = self.send(app, path, user, headers=headers), b""
        while not head.endswith(b"\r\n\r\n"):
            head += stream.recv(1) or pytest.fail(f"it closed after {head}")
        assert head.split()[1] in (b"200", b"101"), head
        return stream

    def inside(self, code, user="alice", app="app"):
        """Runs Python in a user's instance of the probe."""
        return self.ask(
            app, "/run", user, "POST", f"import ctypes, fcntl, os, socket, subprocess\n{code}".encode()
        ).json


class Jar:
    """Keeps cookies by host and follows redirects, as a plain browser would."""

    def __init__(self, ppce):
        self.ppce, self.cookies = ppce, {}

    def cookie(self, app):
        pairs = self.cookies.get(self.ppce.host(app), {}).items()
        return {"Cookie": "; ".join(f"{name}={value}" for name, value in pairs)}

    def step(self, url, form=None):
        url = urlsplit(url)
        app = None if url.hostname == self.ppce.domain else url.hostname
        headers = {**NAVIGATE, **self.cookie(app), "Content-Type": "application/x-www-form-urlencoded"}
        method, body = ("GET", None) if form is None else ("POST", urlencode(form))
        path = url.path + "?" * bool(url.query) + url.query
        if url.port == self.ppce.port:
            answer = self.ppce.ask(app, path, None, method, body, headers)
        else:
            cookie = "; ".join(f"{name}={value}" for name, value in self.cookies.get(url.netloc, {}).items())
            answer = fetch(url.port, path, method, body, {**headers, "Cookie": cookie})
        for cookie in answer.headers.get_all("Set-Cookie", []):
            name, value = cookie.split(";")[0].split("=", 1)
            held = self.cookies.setdefault(url.netloc, {})
            held.pop(name, None) if "Max-Age=0" in cookie else held.update({name: value})
        return answer

    def go(self, url, form=None, stop=None):
        """Returns the last answer, or the first address that has `stop` in it."""
        for _ in range(20):
            if stop and stop in url:
                return url
            self.url, answer = url, self.step(url, form)
            if "Refresh" in answer.headers:
                url = answer.headers["Refresh"].partition("url=")[2] or url
                continue
            if answer.status not in (302, 303, 307):
                return answer
            to, form = answer.headers["Location"], form if answer.status == 307 else None
            url = urljoin(url, to)
        raise AssertionError("the redirects do not end")

    def key(self):
        """The hidden field that binds the portal's forms to this session."""
        return re.search(r'name="session" value="(\w+)"', self.go(self.ppce.url(None)).text)[1]

    def portal(self, path, method="GET", body=None):
        """Makes a request to the portal's API with the session's cookie."""
        body = None if body is None else json.dumps(body)
        headers = {**self.cookie(None), "Content-Type": "application/json"}
        return self.ppce.ask(None, f"/api/v1{path}", None, method, body, headers)

    def sign_in(self, name, app=None):
        self.go(self.ppce.url(app))
        answer = self.go(self.url, {"name": name, "password": PASSWORD})
        assert answer.status == 200, answer.text
        return self
