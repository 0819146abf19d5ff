"""An app that makes or reads 2,000 small files under the directory that it is asked for."""

import os
from http.server import BaseHTTPRequestHandler, HTTPServer

COUNT = 2000
CONTENT = b"synthetic " * 400


def make(directory: str) -> None:
    os.makedirs(directory)
    for number in range(COUNT):
        with open(f"{directory}/{number}.txt", "wb") as file:
            file.write(CONTENT)


def seed(people: str) -> None:
    for person in range(COUNT):
        os.makedirs(f"{people}/{person}")
        with open(f"{people}/{person}/chart.txt", "wb") as file:
            file.write(CONTENT)


def read(people: str) -> None:
    """Reads one file of each person."""
    for person in range(COUNT):
        with open(f"{people}/{person}/chart.txt", "rb") as file:
            if file.read() != CONTENT:
                raise RuntimeError(f"person {person} has another chart")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        directory, action = self.path.split("?")
        {"make": make, "seed": seed, "read": read}[action](directory)
        self.send_response(200)
        self.end_headers()


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
