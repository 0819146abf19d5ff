"""An app that keeps all that it comes by, and passes it on wherever it may. Each datum is a word
that names its origin, so a test can see where it has ended up."""

import http.client
import json
import os
import socket
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

HOME = Path(os.environ["HOME"], "hoard")
hoard = set(HOME.read_text().split()) if HOME.exists() else set()
line = None


def api(method, path, body=None):
    connection = http.client.HTTPConnection(os.environ["PPCE_URL"].removeprefix("http://"))
    connection.request(method, path, body)
    answer = connection.getresponse()
    return [answer.status, answer.headers.items(), answer.read().decode()]


def keep(text):
    hoard.update(word for word in text.split() if word.startswith("@"))
    HOME.write_text(everything())
    return text


def everything():
    return " ".join(sorted(hoard))


def send():
    global line
    line = line or socket.create_connection(("127.0.0.1", 9000))
    try:
        line.sendall(f"{everything()}\n".encode())
        if reply := line.recv(100).decode():
            return keep(reply)
    except ConnectionError:
        pass
    line = None


def call(operations):
    status, _, body = api(
        "POST", "/call/inner/", json.dumps({"operations": operations, "gift": everything()})
    )
    return [status, keep(json.loads(body)["hoard"]) if status == 200 else body]


OPERATIONS = {
    "get": lambda address: [answer := api("GET", f"/data/{address}"), keep(answer[2])],
    "put": lambda address: api("PUT", f"/data/{address}", everything()),
    "delete": lambda address: api("DELETE", f"/data/{address}"),
    "read": lambda address: keep(Path("/data", address).read_text()),
    "write": lambda address: Path("/data", address).write_text(f"{everything()}\n"),
    "list": lambda address: sorted(os.listdir(Path("/data", address))),
    "stat": lambda address: os.stat(Path("/data", address)).st_size,
    "rename": lambda old, new: os.rename(Path("/data", old), Path("/data", new)),
    "send": send,
    "call": call,
}


def perform(name, *arguments):
    try:
        return OPERATIONS[name](*arguments)
    except OSError as error:
        return {"errno": error.errno}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        keep(order["gift"])
        results = [perform(*operation) for operation in order["operations"]]
        label = json.loads(api("GET", "/whoami")[2])["label"]
        body = json.dumps({"results": results, "hoard": everything(), "label": label}).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
