"""Lets a test use the instance's PostgreSQL endpoint from outside, through an upgraded connection."""

import json
import os
import socket
import socketserver
import threading
import urllib.request
from contextlib import suppress


def pour(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += (byte := self.request.recv(1))
            if not byte:
                return
        if not head.startswith(b"GET /tunnel"):
            whoami = json.load(urllib.request.urlopen(os.environ["PPCE_URL"] + "/whoami"))
            body = json.dumps({**whoami, "env": dict(os.environ)}).encode()
            start = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
            return self.request.sendall(start + body)
        with socket.create_connection((os.environ["PGHOST"], int(os.environ["PGPORT"]))) as database:
            for stream in (database, self.request):
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.request.sendall(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
            threading.Thread(target=pour, args=[self.request, database], daemon=True).start()
            pour(database, self.request)


socketserver.ThreadingTCPServer.daemon_threads = True
socketserver.ThreadingTCPServer.request_queue_size = 128
socketserver.ThreadingTCPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
