"""A plug-in with which pytest runs the tests that suite.py asks for, and keeps its databases meanwhile."""

import hashlib
import inspect
import itertools
import json
import os
import socket
import tempfile
import time

import harness
import pytest

chosen, outcomes = {}, set()
plain_options, first_port = harness.Ppce.options, next(harness.PORTS)


def options(ppce):
    return plain_options(ppce) | {"env": ppce.environment | chosen}


def pytest_runtest_logreport(report):
    outcomes.add(report.outcome)


def run(item, mutant, seconds):
    with tempfile.NamedTemporaryFile("r") as log:
        os.chmod(log.name, 0o666)
        chosen.update(PPCE_MUTANT=str(mutant), PPCE_MUTANT_LOG=log.name)
        harness.PORTS, began = itertools.count(first_port), time.monotonic()
        item.add_marker(pytest.mark.timeout(seconds), append=False)
        outcomes.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.session)
        return {
            "outcome": next(it for it in ["failed", "skipped", "passed"] if it in outcomes),
            "seconds": time.monotonic() - began,
            "functions": sorted(set(map(int, log.read().split()))),
        }


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    # Each build replaces this file, so it must not be copied.
    if fixturedef.argname == "binary":
        fixturedef.cached_result = (os.environ["PPCE_BINARY"], fixturedef.cache_key(request), None)
        return os.environ["PPCE_BINARY"]


def pytest_runtestloop(session):
    harness.Ppce.options = options
    items = {it.nodeid: it for it in session.items}
    channel = socket.socket(fileno=int(os.environ["PPCE_MUTANT_CHANNEL"])).makefile("rw")
    for question in map(json.loads, channel):
        if question:
            answer = run(items[question.pop("test")], **question)
        else:
            sources = {name: inspect.getsource(it.function).encode() for name, it in items.items()}
            answer = {name: hashlib.sha256(source).hexdigest() for name, source in sources.items()}
        print(json.dumps(answer), file=channel, flush=True)
    return True
