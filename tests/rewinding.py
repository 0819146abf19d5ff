"""Helps to test apps with `rewind`."""

import re
import time
from collections import Counter

from harness import SLOWNESS, copied, fetch

REWIND = {"per": "request", "rewind": True, "spares": 0, "max_spares": 0}
# The settings of the server. Only the metrics show how each rewind went.
WATCHED = {"metrics": {"listen": "127.0.0.1:0"}, "fair_rate": 0}
# For the probe: a number that no other sandbox has had since the machine started.
SANDBOX = "socket.socket().getsockopt(socket.SOL_SOCKET, 71, 8).hex()"


def rewinding(setup="", **settings):
    return copied(setup, **REWIND | settings)


def outcomes(ppce):
    """Counts the rewinds as "rewound", and the fallbacks by their reasons."""
    text = fetch(ppce.logged_port("metrics"), "/metrics").text
    counts = Counter()
    for reason, count in re.findall(r'(?m)^ppce_rewind\w+\{app="[^"]+"(?:,reason="(\w+)")?\} (\d+)', text):
        counts[reason or "rewound"] += int(count)
    return counts


def with_outcome(ppce, request):
    """Makes a request, and returns its result and what then became of its instance."""
    before, result = outcomes(ppce), request()
    deadline = time.monotonic() + 15 * SLOWNESS
    while not (new := outcomes(ppce) - before):
        assert time.monotonic() < deadline, "no rewind was tried"
        time.sleep(0.002)
    [outcome] = new.elements()
    return result, outcome


def run(ppce, code, user="alice", app="app"):
    """Runs Python in the probe. Returns its result and what then became of its instance."""
    return with_outcome(ppce, lambda: ppce.inside(code, user, app))
