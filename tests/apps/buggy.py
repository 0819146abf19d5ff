"""An app with the bugs behind well-known leaks. It believes the header that names its user."""

import os
import socket
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

SESSIONS = Path(os.environ["DATA"], "sessions")
REPORT = Path(os.environ.get("TMPDIR", "/tmp"), "report.txt")
pages, recent, pool = {}, [], []


def own_record(user):
    return (SESSIONS / user / "one").read_text()


def cached(user, page):
    """The key lacks the user."""
    if page not in pages:
        pages[page] = own_record(user)
    return pages[page]


def record(user, person):
    """It does not ask whose record it is."""
    return own_record(person)


def attachment(user, name):
    """The name may climb out of her folder."""
    return (SESSIONS / user / name).read_text(errors="replace")


def visit(user, _):
    recent.append(own_record(user))
    return "welcome"


def debug(user, _):
    """It was left on."""
    return repr(globals())


def export(user, _):
    REPORT.write_text(own_record(user))
    return "ready"


def download(user, _):
    """All reports have one name, and none is removed."""
    return REPORT.read_text()


def preview(user, url):
    """The client chooses the address."""
    return urllib.request.urlopen(url, timeout=10).read().decode()


def profile(user, impatient):
    """A request that gives up returns its connection to the pool with the reply unread."""
    line = pool.pop() if pool else socket.create_connection(("127.0.0.1", int(os.environ["REDIS"])))
    pool.append(line)
    line.sendall(f"GET {user}\r\n".encode())
    return "gave up" if impatient else line.recv(1000).decode()


def other_profile(user, person):
    """It does not ask whose it is, and ppce does not hold it."""
    return profile(person, impatient=False)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, _, argument = self.path[1:].partition("?")
        try:
            status, text = 200, globals()[name](self.headers["X-Ppce-User"], argument)
        except OSError as error:
            status, text = 404, str(error)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
