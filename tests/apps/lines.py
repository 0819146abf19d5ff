"""A server that does not speak HTTP. It greets, and the client's first line says what it does next."""

import hashlib
import os
import socket
import struct
import threading
import time


def serve(client):
    client.sendall(b"hello\n")
    with client, client.makefile("rb") as reader:
        command = reader.readline().strip()
        if command == b"digest":
            client.sendall(hashlib.sha256(reader.read()).hexdigest().encode() * 50_000)
        elif command == b"listen":
            client.shutdown(socket.SHUT_WR)
            print("heard", len(reader.read()), flush=True)
        elif command == b"reset":
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif command == b"hang":
            time.sleep(999)
        elif command == b"echo":
            while data := reader.read1():
                client.sendall(data)


time.sleep(float(os.environ.get("DELAY", 0)))
listener = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
while True:
    threading.Thread(target=serve, args=[listener.accept()[0]]).start()
