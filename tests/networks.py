"""Machines as network namespaces, on two networks of their own. Nothing here touches the host's."""

import ctypes
import itertools
import os
import subprocess
from contextlib import ExitStack

from harness import IS_ROOT, need, program

CLONE_NEWNET = 0x40000000
LIBC = ctypes.CDLL(None, use_errno=True)


def enter(namespace):
    """Moves this thread, and so all that it starts."""
    assert LIBC.setns(namespace, CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


def ip(*commands):
    subprocess.run([program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Machine:
    def __init__(self, number, namespace):
        self.number, self.namespace = number, namespace
        # Clients come by the front. Nodes, etcd and PostgreSQL talk at the back.
        self.front, self.back = f"10.77.1.{number}", f"10.77.2.{number}"
        self.wrapper = [program("nsenter"), f"--net=/proc/{os.getpid()}/fd/{namespace}"]

    def plug(self, is_in):
        """Unplugged, it loses each packet at the back without a word."""
        ip(f"link set back{self.number} {'master back' if is_in else 'nomaster'}")


class Network(ExitStack):
    """While it is open, the thread that has opened it is on both networks and no other."""

    def __enter__(self):
        need(IS_ROOT, "root, to make network namespaces")
        super().__enter__()
        self.callback(enter, self.current())
        self.hub, self.numbers = self.new(), itertools.count(2)
        for number, side in enumerate(["front", "back"], 1):
            ip(f"link add {side} up type bridge", f"address add 10.77.{number}.1/24 dev {side}")
        return self

    def current(self):
        self.callback(os.close, namespace := os.open("/proc/thread-self/ns/net", os.O_RDONLY))
        return namespace

    def new(self):
        assert LIBC.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        ip("link set lo up")
        return self.current()

    def machine(self):
        machine = Machine(next(self.numbers), self.new())
        for side, address in [("front", machine.front), ("back", machine.back)]:
            peer = f"peer {side}{machine.number} netns /proc/{os.getpid()}/fd/{self.hub}"
            ip(
                f"link add {side} type veth {peer}",
                f"address add {address}/24 dev {side}",
                f"link set {side} up",
            )
        enter(self.hub)
        ip(*(f"link set {side}{machine.number} master {side} up" for side in ["front", "back"]))
        return machine
