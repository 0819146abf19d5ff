"""An app that does whatever a test asks of it, and says what it was sent."""

import hashlib
import http.client
import json
import os
import signal
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

BLOCK = bytes(range(256)) * 4096
seen = []
kept = {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.dispatch
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def dispatch(self):
        url = urlsplit(self.path)
        self.pairs = parse_qsl(url.query)
        self.query = dict(self.pairs)
        seen.append({"path": self.path, "user": self.headers.get("X-Ppce-User")})
        if "/relay/" in url.path:
            return self.relay(self.path[self.path.index("/relay/") + 6 :])
        getattr(Handler, "on_" + url.path.rsplit("/", 1)[-1], Handler.on_echo)(self)

    def pieces(self):
        if self.headers.get("Transfer-Encoding") == "chunked":
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            seen[-1]["trailer"] = self.rfile.readline().decode().strip()
        left = int(self.headers.get("Content-Length", 0))
        while left and (piece := self.rfile.read(min(left, 1 << 20))):
            left -= len(piece)
            yield piece

    def start(self, status, headers):
        self.send_response(status, self.query.get("reason"))
        asked = [value.split(": ", 1) for key, value in self.pairs if key == "header"]
        for name, value in [*headers, *asked]:
            self.send_header(name, str(value))
        self.end_headers()

    def answer(self, body, kind="application/json"):
        self.start(
            int(self.query.get("status", 200)), [("Content-Length", len(body)), ("Content-Type", kind)]
        )
        if self.command != "HEAD":
            self.wfile.write(body)

    def relay(self, path):
        """Passes the request on to the instance API, as tests/guests/examples/relay.rs does."""
        api = http.client.HTTPConnection(urlsplit(os.environ["PPCE_URL"]).netloc)
        headers = {name.removeprefix("X-Relay-"): value for name, value in self.headers.items()}
        headers.pop("Transfer-Encoding", None)
        api.request(self.command, path, b"".join(self.pieces()), headers)
        answer = api.getresponse()
        self.send_response_only(answer.status)
        body = answer.read()
        for name, value in answer.headers.items():
            if name not in ["Content-Length", "Transfer-Encoding"]:
                self.send_header(name.replace("X-Ppce-", "X-Inner-"), value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        api.close()

    def on_echo(self):
        entry, digest = seen[-1], hashlib.sha256()
        for piece in self.pieces():
            digest.update(piece)
        entry["sha256"] = digest.hexdigest()
        time.sleep(float(self.query.get("sleep", 0)))
        echo = {"method": self.command, "path": self.path, "headers": self.headers.items()}
        self.answer(json.dumps({**echo, "sha256": digest.hexdigest()}).encode())

    def on_seen(self):
        self.answer(json.dumps(seen[:-1]).encode())

    def on_page(self):
        user = self.headers.get("X-Ppce-User", "nobody")
        self.answer(f"<!doctype html><link rel=icon href=data:,><h1>{user}</h1>".encode(), "text/html")

    def on_run(self):
        """Runs the body as Python, and answers with its `result` or its OSError."""
        kept.pop("result", None)
        try:
            exec(b"".join(self.pieces()), kept)
            self.answer(json.dumps(kept.get("result")).encode())
        except OSError as error:
            self.answer(json.dumps({"errno": error.errno}).encode())

    def on_download(self):
        blocks = int(self.query["mib"])
        self.start(200, [("Content-Length", blocks * len(BLOCK))])
        for _ in range(blocks):
            self.wfile.write(BLOCK)
            time.sleep(float(self.query.get("pause", 0)))

    def on_events(self):
        self.start(200, [("Content-Type", "text/event-stream"), ("Transfer-Encoding", "chunked")])
        for _ in range(int(self.query.get("count", 600))):
            event = f"data: {time.monotonic()}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
            time.sleep(float(self.query.get("pause", 0.1)))
        if "die" in self.query:
            os._exit(1)
        self.wfile.write(b"0\r\n\r\n")

    def on_socket(self):
        """Agrees to a WebSocket, and then echoes raw bytes."""
        self.start(101, [("Connection", "Upgrade"), ("Upgrade", "websocket")])
        while (data := self.rfile.read1(65536)) not in (b"", b"bye"):
            self.wfile.write(data)
        self.close_connection = True

    def on_unframed(self):
        """Answers with a body that ends when the connection does, or when the app dies."""
        self.start(200, [("Connection", "close")])
        self.wfile.write(b"half")
        if "die" in self.query:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_refuse(self):
        """Answers without reading the request's body."""
        self.start(413, [("Content-Length", 0), ("Connection", "close")])

    def on_hangup(self):
        """Closes the connection after answering, without having said that it would."""
        self.answer(b"{}")
        self.close_connection = True


def save_and_exit(*_):
    time.sleep(1)
    with open(os.path.expanduser("~/saved"), "w") as file:
        file.write("on SIGTERM")
    os._exit(0)


if __name__ == "__main__":
    if "SAVE" in os.environ:
        signal.signal(signal.SIGTERM, save_and_exit)
    print("probe is starting", file=sys.stderr)
    exec(os.environ.get("SETUP", ""), kept)
    if "TRIAL" in os.environ:
        time.sleep(2)
        socket.create_server(("127.0.0.1", int(os.environ["PORT"]))).close()
    time.sleep(float(os.environ.get("DELAY", 0)))
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
