"""Outside servers for apps to call: an HTTPS API, a package mirror and a Git server."""

import hashlib
import io
import json
import os
import ssl
import subprocess
import tarfile
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from certificates import Authority
from harness import program

HOSTS = ["api.labs.test", "mirror.test", "git.test"]
KEY = "key-4f9a77c1"
BLOCK = bytes(range(256)) * 4096


def wheel():
    files = {
        "tiny.py": "VALUE = 42\n",
        "tiny-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n",
        "tiny-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tiny-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


def npm_package():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        entry = tarfile.TarInfo("package/package.json")
        text = b'{"name": "tiny", "version": "1.0.0"}'
        entry.size = len(text)
        archive.addfile(entry, io.BytesIO(text))
    return packed.getvalue()


NPM_VERSION = {"name": "tiny", "version": "1.0.0", "dist": {"tarball": "https://mirror.test/npm/tiny.tgz"}}
PACKAGES = {
    "/simple/tiny/": ("text/html", b'<a href="/files/tiny-1.0-py3-none-any.whl">tiny</a>'),
    "/files/tiny-1.0-py3-none-any.whl": ("application/zip", wheel()),
    "/npm/tiny": (
        "application/json",
        json.dumps({"name": "tiny", "versions": {"1.0.0": NPM_VERSION}}).encode(),
    ),
    "/npm/tiny.tgz": ("application/gzip", npm_package()),
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.dispatch
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def pieces(self):
        while "Transfer-Encoding" in self.headers and (size := int(self.rfile.readline(), 16)) >= 0:
            yield self.rfile.read(size + 2)[:-2]
            if not size:
                return
        yield self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def dispatch(self):
        url, body = urlsplit(self.path), b"".join(self.pieces())
        if len(body) < int(self.headers.get("Content-Length", 0)):
            return
        query = dict(parse_qsl(url.query))
        self.server.seen.append(self.headers)
        self.server.requests.append(f"{self.command} {self.path}")
        time.sleep(float(query.get("sleep", 0)))
        keys = self.server.keys
        if self.headers["Host"] == "mirror.test":
            kind, content = PACKAGES.get(url.path, ("text/plain", b""))
            self.answer(200 if content else 404, [content], {"Content-Type": kind})
        elif self.headers["Authorization"] not in [f"Bearer {key}" for key in keys]:
            self.answer(401, [b"wrong key"])
        elif self.headers["Host"] == "git.test":
            self.git(url, body)
        elif "mib" in query:
            self.answer(200, [BLOCK] * int(query["mib"]))
        elif "to" in query:
            self.answer(302, [], {"Location": query["to"]})
        else:
            self.answer(200, [hashlib.sha256(body).hexdigest().encode() if body else b"results"])

    def git(self, url, body):
        variables = {
            "GIT_PROJECT_ROOT": self.server.folder / "repositories",
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "app",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        output = subprocess.check_output(["git", "http-backend"], input=body, env=os.environ | variables)
        head, _, content = output.partition(b"\r\n\r\n")
        self.answer(200, [content], dict(line.split(": ", 1) for line in head.decode().splitlines()))

    def answer(self, status, blocks, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": sum(map(len, blocks)), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        for block in blocks * (self.command != "HEAD"):
            self.wfile.write(block)


class Upstream(ThreadingHTTPServer):
    """One HTTPS server for all of `HOSTS`. The folder gets its authority and `labs.secret`."""

    def __init__(self, ppce):
        super().__init__(("127.0.0.1", 0), Handler)
        self.ppce, self.folder, self.seen, self.requests, self.keys = ppce, ppce.folder, [], [], []
        self.address = "{}:{}".format(*self.server_address)
        self.authority, self.context = Authority(self.folder), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.present(HOSTS)
        self.socket = self.context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.add_key(KEY)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass

    def present(self, names, **options):
        self.context.load_cert_chain(*self.authority.issue(names, **options).values())

    def add_key(self, key):
        self.keys.append(key)
        self.ppce.write_secret("labs.secret", key + "\n")

    def service(self, url="https://api.labs.test/v2", **settings):
        headers = {"Authorization": {"file": "labs.secret", "prefix": "Bearer "}}
        return {
            "url": url,
            "address": self.address,
            "ca": "authority.pem",
            "headers": headers,
            "label": [],
        } | settings

    def mirror(self, **settings):
        return self.service("https://mirror.test", headers={}, methods=["GET", "HEAD"], **settings)

    def git_server(self, **settings):
        """It has the repository `study.git`, with the file `README`."""
        script = """
        git init -q -b main work && cd work && echo protocol >README && git add README
        git -c user.name=a -c user.email=a@b.test commit -qm first
        git clone -q --bare . ../repositories/study.git"""
        program("git")
        subprocess.run(["sh", "-ec", script], cwd=self.folder, check=True)
        return self.service("https://git.test", **settings)
