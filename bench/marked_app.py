"""A Flask app that keeps each request's marker in memory and in a file, and responds with what it has found."""

import os
import random
import socket
from pathlib import Path

from flask import Flask, request

SO_NETNS_COOKIE = 71
FILE = Path("/tmp/marker")
app = Flask(__name__)
kept: list[str] = []


@app.get("/")
def mark() -> dict[str, object]:
    found = [*kept, *([FILE.read_text()] if FILE.exists() else [])]
    if marker := request.args.get("marker"):
        kept.append(marker)
        FILE.write_text(marker)
    with socket.socket() as probe:
        # The kernel never gives this number to another network namespace.
        sandbox = probe.getsockopt(socket.SOL_SOCKET, SO_NETNS_COOKIE, 8).hex()
    return {"found": found, "sandbox": sandbox, "random": [random.getrandbits(96), os.urandom(12).hex()]}
