"""The part that measures the policy inside an app's own PostgreSQL database."""

import glob
import re
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product

from copies import TOOLS
from data import entries
from peers import CORES
from report import Row
from rig import ROOT, Bench, Ppce, Times, in_turn
from sql_rig import NOTES, PEOPLE, Client, Server, as_owner, filled_server, inside, outside

CLIENTS = 16
# The users with tokens are the first patients, and then the medic.
CROWD = 1000
PATIENT, MEDIC = 42, CROWD
HER_NOTES = range(PATIENT, NOTES, PEOPLE)
APP = {"dir": ROOT / "bench", "mounts": [TOOLS.parent], "uses": ["clinic"], "idle": "1h"}


def databases(bench: Bench) -> Iterator[Row]:
    with filled_server(bench.folder / "databases") as server, server.pgbouncer() as pgbouncer:
        ppce = with_people(bench, server.policy(), range(CROWD))
        yield from applying(ppce)
        server.analyse()
        yield from django_page(bench, ppce, server)
        yield from idle_crowd(bench, ppce, server)
        with ppce.serving(0, command=[bench.tiny], **APP):
            yield from point_reads(bench, ppce, pgbouncer)
            yield from newest_rows(bench, ppce, server, pgbouncer)
            yield from scans(bench, ppce, server)
            # The others count the rows, so this comes last.
            yield from writes(bench, ppce, pgbouncer)


def with_people(bench: Bench, policy: str, signed_in: range) -> Ppce:
    """An installation with all the patients and the medic. `tokens` ends with the medic's."""
    ppce = bench.ppce(0, policy)
    patients = (f"{number}," for number in range(PEOPLE))
    ppce.run("user", "import", "-", stdin="\n".join(["name,roles", *patients, "medic,medic"]))
    with ThreadPoolExecutor(4) as pool:
        tokens = pool.map(partial(ppce.run, "token", "create"), [*map(str, signed_in), "medic"])
        ppce.tokens = [token.strip() for token in tokens]
    return ppce


def rounds(bench: Bench) -> int:
    return 3 + bench.seconds // 15


def applying(ppce: Ppce) -> Iterator[Row]:
    def apply() -> float:
        ppce.run("db", "remove", "clinic")
        start = time.perf_counter()
        ppce.run("db", "apply", "clinic")
        return time.perf_counter() - start

    ppce.run("db", "apply", "clinic")
    took = statistics.median(apply() for _ in range(3))
    yield Row(f"`db apply` with {PEOPLE:,} people", f"{took:.2f} s", "", took, None, "s")


def pgbench(client: Client, mode: str, notes: range, seconds: int) -> float:
    """How many of these notes it reads a second. `\\gset` fails unless there is exactly one row."""
    script = f"""\\set id {notes.start} + {notes.step} * random(0, {len(notes) - 1})
        SELECT patient_id, body FROM note WHERE id = :id \\gset
        """
    program = glob.glob("/usr/lib/postgresql/*/bin/pgbench")[0]
    load = [f"--client={CLIENTS}", f"--jobs={min(CORES, CLIENTS)}", f"--time={seconds}", f"--protocol={mode}"]
    report = client.run([program, "--no-vacuum", "--file=-", *load], script)
    rate = re.search(r"tps = ([\d.]+)", report)
    if rate is None or re.search(r"failed transactions: [1-9]", report):
        raise RuntimeError(f"some reads failed:\n{report}")
    return float(rate[1])


def point_reads(bench: Bench, ppce: Ppce, pgbouncer: int) -> Iterator[Row]:
    seconds = max(bench.seconds // 15, 1)
    readers = [
        (f"a medic of {CROWD:,} people", "medic", range(CROWD)),
        ("a patient", str(PATIENT), HER_NOTES),
    ]
    modes = [("simple", "transaction"), ("prepared", "session")]
    for (who, user, notes), (mode, pooling) in product(readers, modes):
        with inside(ppce, user) as ours, outside(pgbouncer, pooling) as peer:
            # This puts each person into the label, and into an audit entry that outlasts the rounds.
            reads = [f"SELECT patient_id FROM note WHERE id = {note}" for note in notes]
            for client in [ours, peer]:
                client.time(reads, [[note % PEOPLE] for note in notes])
            rates = [[pgbench(it, mode, notes, seconds) for it in [ours, peer]] for _ in range(rounds(bench))]
        rate, peer_rate = map(statistics.median, zip(*rates, strict=True))
        path = f"Reads by key a second, {CLIENTS} clients, {who}, {mode}"
        shown = f"{rate:,.0f}", f"PgBouncer {peer_rate:,.0f}"
        yield Row(path, *shown, rate / peer_rate, 0.6, higher_is_better=True)


def django_page(bench: Bench, ppce: Ppce, server: Server) -> Iterator[Row]:
    host, page = "db.bench.test", f"/patients/{PATIENT}"
    app = {**APP, "command": [TOOLS / "gunicorn", "--bind", "127.0.0.1:{port}", "patient_page:application"]}
    plain = with_people(bench, server.policy_as_service(host), range(PATIENT, PATIENT + 1))
    with ppce.serving(0, **app), plain.serving(0, env=as_owner(host, server.port, "plain"), **app):
        for who, user, plain_user in [("a patient", PATIENT, 0), ("a medic", MEDIC, 1)]:
            status, body = ppce.ask(page, user)
            is_whole = status == 200 and b"<h1>100 notes" in body and body.count(b"<li>") == 20
            if not is_whole or (status, body) != plain.ask(page, plain_user):
                raise RuntimeError(f"the page is wrong for {who}: {status} {body!r}")
            takers = [partial(ppce.first_byte, user, page), partial(plain.first_byte, plain_user, page)]
            in_turn(20, *takers, pause=0)
            ours, peer = in_turn(bench.samples // 4, *takers, pause=0.002)
            path = f"A Django page with ten queries, {who}"
            yield Row(path, str(ours), f"as a service {peer}", ours.median / peer.median, 1.25)


def newest_rows(bench: Bench, ppce: Ppce, server: Server, pgbouncer: int) -> Iterator[Row]:
    query = "SELECT id, body FROM note {} ORDER BY id DESC LIMIT 20"
    newest = [[note, f"synthetic note {note}"] for note in HER_NOTES[::-1][:20]]
    filtered = query.format(f"WHERE patient_id = {PATIENT}")
    with ExitStack() as stack:
        sides = [
            (inside(ppce, str(PATIENT)), query.format("")),
            (outside(pgbouncer, "transaction"), filtered),
            (outside(server.port, "plain"), filtered),
        ]
        takers = [partial(stack.enter_context(client).time, [text], newest) for client, text in sides]
        in_turn(10, *takers, pause=0)
        ours, pooled, direct = in_turn(bench.samples // 4, *takers, pause=0.002)
    path = f"A patient's newest 20 of {NOTES:,} rows"
    yield Row(path, str(ours), f"`WHERE`, PgBouncer {pooled}", ours.median / pooled.median, 2)
    yield Row("The same, beside no pooler", str(ours), f"`WHERE` {direct}", ours.median / direct.median, None)


def scans(bench: Bench, ppce: Ppce, server: Server) -> Iterator[Row]:
    with outside(server.port, "plain") as owner:
        for what, value in [("count(*)", NOTES), ("sum(dose)", sum(note % 7 for note in range(NOTES)))]:
            scan, samples = [f"SELECT {what} FROM note"], []
            owner.time(scan, [[value]])
            for _ in range(rounds(bench)):
                with inside(ppce, "medic") as medic:
                    before = entries(ppce)
                    samples.append([it.time(scan, [[value]]) for it in [medic, owner, medic]])
                    if entries(ppce) == before:
                        raise RuntimeError("a scan is not in the audit log")
            first, peer, again = (Times.of(list(it)).median for it in zip(*samples, strict=True))
            for when, took in [("an instance's first", first), ("repeated", again)]:
                path = f"`{what}` of {NOTES:,} rows, {when}"
                yield Row(path, f"{took:.0f} ms", f"the owner {peer:.0f} ms", took / peer, 5)


def writes(bench: Bench, ppce: Ppce, pgbouncer: int) -> Iterator[Row]:
    columns, values = "patient_id, author_id, drug_id, dose, body", f"{PATIENT}, {PEOPLE}, 0, 1, 'new'"
    write, count = ["BEGIN", f"INSERT INTO note ({columns}) VALUES ({values})", "COMMIT"], bench.samples // 2
    with inside(ppce, str(PATIENT)) as patient, outside(pgbouncer, "transaction") as owner:
        ours, peer = in_turn(count, *(partial(it.time, write, []) for it in [patient, owner]), pause=0.002)
        for client in [patient, owner]:
            client.time(
                [f"SELECT count(*) FROM note WHERE patient_id = {PATIENT}"], [[len(HER_NOTES) + count]]
            )
    yield Row("An `INSERT` and its commit", str(ours), f"PgBouncer {peer}", ours.median / peer.median, None)


def idle_crowd(bench: Bench, ppce: Ppce, server: Server) -> Iterator[Row]:
    def fails(user: int) -> bool:
        return ppce.ask("/", user) != (200, str(user).encode())

    # Each patient must get her own id and no other.
    query = "SELECT string_agg(id::text, ' ') FROM auth_user WHERE NOT is_staff"
    with (
        ppce.serving(0, command=[bench.compile("tiny_sql"), query], max_instances=CROWD, **APP),
        ThreadPoolExecutor(32) as pool,
    ):
        peak = errors = 0
        # The second request shows that the connection which each has kept still works.
        for _ in range(2):
            answers = [pool.submit(fails, user) for user in range(CROWD)]
            while not all(answer.done() for answer in answers):
                peak = max(peak, server.connections())
                time.sleep(0.02)
            errors += sum(answer.result() for answer in answers)
        errors += CROWD - len(ppce.ps("idle"))
        peak = max(peak, server.connections())
    yield Row(f"Most server connections for {CROWD:,} idle instances", str(peak), "", peak, 20, "")
    yield Row("Errors among them", str(errors), "", errors, 0, "")
