"""The parts that time commands, API routes and portal pages, in a small installation and in a large one."""

import itertools
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from data import fill_log
from report import Row
from rig import HELLO, Bench, Ppce, in_turn

SIZES = [1000, 100_000]
POLICY = """
[categories.notes]
read = ["self", "relation:doctor", "role:medic"]
purposes = { care = "always", research = "consent" }
[collections.records]
label = ["notes"]
write = ["self"]
[collections.reports]
label = []
[emergency]
allow = ["role:admin"]
[releases.mean]
from = "records"
to = "reports"
group = "role:patient"
purpose = "research"
aggregate = "mean"
field = "pulse"
clamp = [0, 200]
exact = true
"""
# A word with {} is new in each sample.
COMMANDS = """
check; reload; ps; app list; logs app; restart app; start app --user 7; user list; user add new{};
user set 7 --role role{}; token create 7; token list; token list 7; relation add 8 doctor {}; relation list;
relation list 7; consent give {} research; consent list; consent list 7; emergency list; explain 0 records/7;
data get records/7/0; data put reports/{}; data list records/7; data list records; data export 7; home list;
release run mean; audit list --last 100; audit list --person 7; audit head; audit verify; audit export;
backup {}.backup; user remove {}; data erase 1{}
"""
ROUTES = """
me me/apps me/instances me/endings me/sessions me/tokens me/trail me/access me/data me/consents me/emergencies
apps instances activity users users/7 users/7/relations policy explain?user=7&address=records/7 releases
audit audit?person=7 audit/head openapi.json
"""
PAGES = """
/ /trail /access /emergency /account /admin /admin/users /admin/user?name=7 /admin/policy
/admin/explain?user=7&address=records/7 /admin/releases /audit /audit?person=7
"""


@contextmanager
def installations(bench: Bench, entries_each: int) -> Iterator[list[Ppce]]:
    """Each person has a record, a doctor and a consent. User 0 is an admin and an auditor."""
    with ExitStack() as stack:
        rigs = [bench.ppce(1, POLICY) for _ in SIZES]
        for ppce, size in zip(rigs, SIZES, strict=True):
            ppce.run("user", "set", "0", "--role", "admin", "--role", "auditor")
            users = (f"{it},patient,{1 + it % (size // 100)},research" for it in range(1, size))
            ppce.run("user", "import", "-", stdin="\n".join(["name,roles,doctor,consents", *users]))
            if entries_each:
                records = (f"records/{it}/0,{60 + it % 40}" for it in range(size))
                ppce.run("data", "import", "-", stdin="\n".join(["address,pulse", *records]))
                fill_log(ppce, entries_each * size)
            stack.enter_context(ppce.serving(unikernel=HELLO, reads=["records"], purpose="care"))
        yield rigs


def compare(path: str, count: int, takers: list[Callable[[], float]], target: float | None = None) -> Row:
    small, large = in_turn(count, *takers)
    peer = f"among {SIZES[0]:,}: {small}"
    return Row(f"{path}, among {SIZES[1]:,} users", str(large), peer, large.median / small.median, target)


def time_request(ppce: Ppce, path: str, method: str = "GET", body: str = "") -> float:
    start = time.perf_counter()
    status, text = ppce.ask(path, 0, "localhost", method, body)
    if status >= 300:
        raise RuntimeError(f"{method} {path} has failed: {status} {text!r}")
    return time.perf_counter() - start


def time_command(ppce: Ppce, command: str, numbers: Iterator[int]) -> float:
    words, start = command.format(next(numbers)).split(), time.perf_counter()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    done = subprocess.run([*ppce.command, *words], cwd=ppce.file.parent, **streams)  # type: ignore[call-overload]
    if done.returncode and words[0] != "explain":
        raise RuntimeError(f"`{command}` has failed: {done.stderr.decode()}")
    return time.perf_counter() - start


def admin_edit(bench: Bench) -> Iterator[Row]:
    numbers = itertools.count(20)

    def set_role(ppce: Ppce) -> float:
        return time_request(ppce, f"/api/v1/users/{next(numbers)}", "PATCH", json.dumps({"roles": ["clerk"]}))

    def add_doctor(ppce: Ppce) -> float:
        return time_request(ppce, f"/api/v1/users/15/relations/doctor/{next(numbers)}", "PUT")

    with installations(bench, 0) as rigs:
        for name, edit in [("sets a role", set_role), ("adds a relation", add_doctor)]:
            yield compare(f"An admin {name}", bench.samples // 5, [partial(edit, it) for it in rigs], 2)


def management(bench: Bench) -> Iterator[Row]:
    with installations(bench, 10) as rigs:
        for path in [*(f"/api/v1/{route}" for route in ROUTES.split()), *PAGES.split()]:
            yield compare(f"`GET {path}`", 5, [partial(time_request, it, path) for it in rigs])
        for command in map(str.strip, COMMANDS.split(";")):
            takers = [partial(time_command, it, command, itertools.count(20)) for it in rigs]
            yield compare(f"`ppce {command}`", 3, list(takers))
