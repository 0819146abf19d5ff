"""A real WebSocket server that echoes, and picks the second of two subprotocols."""

import os

from websockets.sync.server import serve


def echo(socket):
    for message in socket:
        socket.send(message)


with serve(
    echo, "127.0.0.1", int(os.environ["PORT"]), subprotocols=["second"], max_size=None, ping_interval=0.2
) as server:
    server.serve_forever()
