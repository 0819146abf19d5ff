"""Times the reading of a file. As a program, it is an app that does so for the path that it is asked for."""

import os
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

SIZE = 1 << 30


def time_reading(path: str, piece: int) -> float:
    """Seconds from opening it until all of it has been read, `piece` bytes at a time."""
    buffer, total, start = bytearray(piece), 0, time.perf_counter()
    with open(path, "rb", buffering=0) as file:
        while length := file.readinto(buffer):
            total += length
    if total != SIZE:
        raise RuntimeError(f"{path} gave {total} bytes")
    return time.perf_counter() - start


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        path, piece = self.path.split("?")
        took = time_reading(path, int(piece))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(took).encode())


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
