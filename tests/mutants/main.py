"""Tries each mutant that cargo-mutants finds in a crate, and fails if one survives.

CRATE.toml lists, with reasons, those that permit nothing more. They are passed over. The work is done in
target/mutants, and a second run is faster for what it finds there.
"""

import os
import re
import sys
import tomllib
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import switch
from suite import Suite


class OwnTests:
    """The crate's own tests."""

    workers = len(os.sched_getaffinity(0))

    def __init__(self, crate):
        self.build = ["cargo", "test", "--no-run", "--package", f"ppce-{crate}"]

    def prepare(self, mutants):
        assert not self.catcher(None)

    def catcher(self, mutant):
        return next((Path(it).name for it in self.programs if switch.fails(it, mutant)), None)

    def close(self):
        pass


def main(crate, pattern=""):
    notes = tomllib.loads(Path(__file__).with_name(f"{crate}.toml").read_text())
    tests = OwnTests(crate) if crate == "labels" else Suite(notes["tests"])
    every, outcomes = switch.find(crate), Counter()
    harmless = [it for patterns in notes["harmless"].values() for it in patterns]
    stale = [it for it in harmless if not any(mutant.matches(it) for mutant in every)]
    assert not stale, f"no mutant matches {stale}"

    def judge(mutant):
        if not mutant.is_viable:
            outcome, catcher = "unviable", None
        elif any(map(mutant.matches, harmless)):
            outcome, catcher = "harmless", None
        else:
            outcome = "caught" if (catcher := tests.catcher(mutant)) else "MISSED"
        outcomes.update([outcome])
        print(f"{outcome} {mutant.name}" + f" ({catcher})" * bool(catcher) + "\n", end="", flush=True)

    # One function's mutants go in turn, as a test that catches one is likely to catch the next.
    groups = defaultdict(list)
    for mutant in every:
        if re.search(pattern, mutant.name):
            groups[mutant.body and mutant.function].append(mutant)
    apart = groups.pop(None, [])
    tests.programs = switch.build_all(crate, every, tests.build)
    try:
        tests.prepare(every)
        with ThreadPoolExecutor(tests.workers) as pool:
            list(pool.map(lambda group: list(map(judge, group)), groups.values()))
        for mutant in apart:
            if not any(map(mutant.matches, harmless)):
                tests.programs = switch.build_one(mutant, tests.build)
            judge(mutant)
    finally:
        tests.close()
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return int("MISSED" in outcomes)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
