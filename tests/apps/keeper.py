"""Keeps each request in the places that KEEP names, and shows whatever it finds in those of SHOW."""

import mmap
import os
import random
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

kept = []
shared = mmap.mmap(-1, 1 << 20)
seeded = random.Random(1)
key = os.urandom(12).hex()
Path("/tmp/kept").touch()
PLACES = {
    "global": (kept.append, lambda: b"".join(kept)),
    "tmp": (Path("/tmp/kept").open("ab", 0).write, Path("/tmp/kept").read_bytes),
    "dir": (lambda text: Path("kept").write_bytes(text), None),
    "shared": (shared.write, lambda: shared[: shared.find(b"\0", 0)]),
    "random": (None, lambda: b" %d " % random.getrandbits(64)),
    "clock": (None, lambda: b" %d %d " % (time.time(), time.time_ns())),
    "letters": (None, lambda: b" id-%s " % bytes(random.choices(b"bcdfghjklm", k=12))),
    "seeded": (None, lambda: b" %d " % seeded.getrandbits(64)),
    "count": (None, lambda: b" INV%d INV-%08d " % (5000000 + len(kept), len(kept))),
    "key": (None, lambda: b" %s " % key.encode()),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        answer = b"".join(PLACES[place][1]() for place in os.environ.get("SHOW", "").split())
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if user := self.headers["X-Ppce-User"]:
            for place in os.environ.get("KEEP", "").split():
                PLACES[place][0](body or user.encode())
        self.send_response({"/missing": 404, "/moved": 302}.get(self.path, 200))
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_GET

    def log_message(self, *_):
        pass


HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
