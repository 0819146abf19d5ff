"""A real WebSocket server that echoes, and picks the second of two subprotocols."""

import os

from websockets.sync.server import serve


def echo(socket):
    for message in socket:
        socket.send(message)


# A conformance suite offers no subprotocol, and expects no ping.
options = {} if "PLAIN" in os.environ else {"subprotocols": ["second"], "ping_interval": 0.2}
with serve(echo, "127.0.0.1", int(os.environ["PORT"]), max_size=None, **options) as server:
    server.serve_forever()
