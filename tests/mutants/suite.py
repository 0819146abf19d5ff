"""Puts a mutant of the real binary before the end-to-end tests that run its function, the likeliest first."""

import json
import os
import queue
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from switch import ROOT, WORK, fails

# They are about other crates.
ELSEWHERE = "acme browser clinic copy_objects copy_random docs http2 images leaks measuring portal_pages"
ELSEWHERE += " real_apps registries stored strict tender vm"
# It needs the machine to itself.
ELSEWHERE += " cluster_faults"
# Tests that are run again under another set-up count only where CRATE.toml names them so.
AGAIN = re.compile(r"\[(.*-)?(private|postgres|as a user)")
# A mutant that outlasts this many seconds' worth of tests has survived.
PATIENCE = float(os.environ.get("PPCE_MUTANT_SECONDS", 60))
MEMORY = WORK / "suite.json"


class Worker:
    """A pytest that runs one test at a time, on request: see worker.py."""

    def __init__(self, number, binary):
        ours, theirs = socket.socketpair()
        environment = {
            "PYTEST_XDIST_WORKER": f"gw{number}",
            "PYTHONPATH": f"{Path(__file__).parent}:{ROOT / 'tests'}",
            "PPCE_BINARY": binary,
        }
        ignored = [f"--ignore=tests/test_{name}.py" for name in ELSEWHERE.split()]
        command = [sys.executable, "-m", "pytest", "-p", "worker", "--tb=no", *ignored]
        with theirs, open(WORK / f"worker-{number}.log", "w") as log:
            environment["PPCE_MUTANT_CHANNEL"] = str(theirs.fileno())
            options = {"env": os.environ | environment, "stdout": log, "pass_fds": [theirs.fileno()]}
            self.process = subprocess.Popen(command, cwd=ROOT, **options)
        self.socket, self.channel = ours, ours.makefile("rw")

    def ask(self, **question):
        print(json.dumps(question), file=self.channel, flush=True)
        return json.loads(self.channel.readline())

    def close(self):
        self.socket.shutdown(socket.SHUT_WR)
        self.process.wait()


class Suite:
    # Most tests spend their time waiting.
    workers = 2 * len(os.sched_getaffinity(0))
    build = ["cargo", "build", "--bins", "--examples", "--tests"]

    def __init__(self, hints):
        self.hints, self.idle, self.copied = hints, queue.Queue(), None
        self.memory = json.loads(MEMORY.read_text()) if MEMORY.exists() else {"tests": {}, "catchers": {}}
        self.folder = tempfile.TemporaryDirectory(prefix="ppce-test-")
        os.chmod(self.folder.name, 0o755)
        self.binary = f"{self.folder.name}/ppce"

    def ask(self, **question):
        worker = self.idle.get()
        try:
            return worker.ask(**question)
        finally:
            self.idle.put(worker)

    def install(self):
        if self.copied is not self.programs:
            shutil.copy(next(it for it in self.programs if it.endswith("/ppce")), self.binary)
            self.copied = self.programs

    def own_tests(self):
        return next(it for it in self.programs if "/ppce_monitor-" in it)

    def prepare(self, mutants):
        """Finds what each test runs, and how long it takes. One that fails with no mutant is left out."""
        self.install()
        assert not fails(self.own_tests(), None)
        for number in range(self.workers):
            self.idle.put(Worker(number, self.binary))
        names, known = {it.function: it.place for it in mutants}, self.memory["tests"]
        every = self.ask()
        named = {hint: [it for it in every if f"::test_{hint}" in it] for hint in self.hints}
        assert all(named.values()), f"no test for {[hint for hint in named if not named[hint]]}"
        wanted = {it for hint in named if "[" in hint for it in named[hint]}
        sources = {it: source for it, source in every.items() if it in wanted or not AGAIN.search(it)}

        def learn(test):
            if known.get(test, {}).get("source") != sources[test]:
                known.pop(test, None)
                if (run := self.ask(test=test, mutant=0, seconds=180))["outcome"] != "passed":
                    return print("left out:", test, run, flush=True)
                functions = sorted({names[it] for it in run["functions"]})
                known[test] = {"source": sources[test], "seconds": run["seconds"], "functions": functions}

        with ThreadPoolExecutor(self.workers) as pool:
            list(pool.map(learn, sources))
        self.tests = {test: known[test] for test in sources if test in known}
        self.runs = Counter(function for it in self.tests.values() for function in it["functions"])
        self.remember()

    def candidates(self, mutant):
        catchers = self.memory["catchers"].copy()
        named = [test for test, patterns in self.hints.items() if any(map(mutant.matches, patterns))]

        def rank(test):
            caught = [it for it, by in catchers.items() if by == test]
            nearby = [it for it in self.tests[test]["functions"] if it.startswith(mutant.file)]
            return (
                mutant.name in caught,
                any(f"::test_{name}" in test for name in named),
                any(it.startswith(mutant.file) and mutant.place.split()[-1] in it for it in caught),
                # A test that runs what few others do is about that.
                sum(1 / self.runs[it] for it in nearby) / self.tests[test]["seconds"],
            )

        running = [
            test for test, it in self.tests.items() if not mutant.body or mutant.place in it["functions"]
        ]
        spent = 0
        for test in sorted(running, key=rank, reverse=True):
            spent += self.tests[test]["seconds"]
            if spent < PATIENCE or any(rank(test)[:2]) or len(running) < 3:
                yield test
            else:
                spent -= self.tests[test]["seconds"]

    def catcher(self, mutant):
        self.install()
        if fails(self.own_tests(), mutant):
            return "the crate's own tests"
        for test in self.candidates(mutant):
            trial = {"test": test, "mutant": mutant.number, "seconds": 5 + 2 * self.tests[test]["seconds"]}
            # A busy machine may fail a test once.
            if all(self.ask(**trial)["outcome"] == "failed" for _ in range(2)):
                self.memory["catchers"][mutant.name] = test
                return test.removeprefix("tests/")

    def remember(self):
        MEMORY.write_text(json.dumps(self.memory))

    def close(self):
        self.remember()
        while not self.idle.empty():
            self.idle.get().close()
        self.folder.cleanup()
