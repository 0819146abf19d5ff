"""A rewound instance is a new instance for the same user, and loses none of the last one's work."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from clinic import ALL, EACCES, READS
from harness import TALK, copied, hello, need_fuse, probe, until
from rewinding import REWIND, SANDBOX, WATCHED, outcomes, rewinding, run, with_outcome

from isolation.test_copy_random import (
    NODE_LIBRARIES,
    NODE_SETUP,
    PYTHON_LIBRARIES,
    PYTHON_SETUP,
    node_app,
    repeated,
)

PYTHON = os.path.realpath(sys.executable)
SERVERS = {
    "gunicorn": [PYTHON, "-m", "gunicorn", "--bind", "127.0.0.1:{port}", "with_flask:app"],
    "threads": [
        PYTHON,
        "-m",
        "gunicorn",
        "--bind",
        "127.0.0.1:{port}",
        "--threads",
        "4",
        "--workers",
        "2",
        "with_flask:app",
    ],
    "uvicorn": [PYTHON, "-m", "uvicorn", "--port", "{port}", "with_fastapi:app"],
}


def rewound(ppce, request, count=5):
    """Repeats a request, each time after the last instance has been rewound, and returns the results."""
    results, found = zip(*(with_outcome(ppce, request) for _ in range(count)), strict=True)
    # On a slow machine, a copy may reach its age.
    assert "rewound" in found and {*found} <= {"rewound", "age"}
    return results


def sandbox_of(ppce, user):
    return run(ppce, f"result = {SANDBOX}", user)[0]


@pytest.mark.both_relays
def test_a_sandbox_serves_one_user_again_and_never_another(unprivileged):
    ppce = unprivileged.serve({"app": rewinding()}, **WATCHED)
    users = ["alice", "bob", "bob", "alice", "alice", "bob"]
    used = {(user, sandbox_of(ppce, user)) for user in users}
    assert len({sandbox for _, sandbox in used}) == len(used) < len(users)
    answers = rewound(ppce, lambda: ppce.ask("app", "/seen"))
    assert len({answer.instance for answer in answers}) == len(answers)
    assert {it["user"] for answer in answers for it in answer.json} == {None}


def test_users_at_once_never_share_a_sandbox_or_find_a_marker(unprivileged):
    ppce = unprivileged.serve({"app": rewinding(spares=1, max_spares=4)}, **WATCHED)
    code = f"result = [{SANDBOX}, 'marker' in globals(), os.path.exists('/tmp/marker')]; marker = open('/tmp/marker', 'w')"
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda user: (user, *ppce.inside(code, user)), ["alice", "bob"] * 150))
    assert not any(in_memory or in_files for _, _, in_memory, in_files in results)
    used = {(user, sandbox) for user, sandbox, *_ in results}
    assert len({sandbox for _, sandbox in used}) == len(used) < 100


def test_a_visitor_never_gets_or_leaves_a_rewound_instance(ppce):
    ppce.serve({"app": rewinding(allow=["anyone"])}, **WATCHED)
    hers = sandbox_of(ppce, "alice")
    assert len({hers, *(ppce.inside(f"result = {SANDBOX}", None) for _ in range(4))}) == 5
    assert outcomes(ppce) == {"rewound": 1}


def test_a_reload_ends_the_rewound_instances_of_the_old_version(ppce):
    ppce.serve({"app": rewinding("version = 1")}, **WATCHED)
    assert run(ppce, "result = version") == (1, "rewound")
    ppce.configure({"app": rewinding("version = 2")}, **WATCHED)
    ppce.run("reload")
    assert ppce.inside("result = version") == 2


def test_a_waiting_instance_gives_way_to_another_user_and_ends_when_idle(ppce):
    ppce.serve({"app": rewinding(max_instances=1, idle="2s")}, **WATCHED)
    assert sandbox_of(ppce, "alice") != sandbox_of(ppce, "bob")
    until(lambda: not ppce.ps())


def test_each_request_has_its_own_output(ppce):
    ppce.serve({"app": rewinding()}, **WATCHED)

    def say(word):
        return with_outcome(
            ppce, lambda: ppce.ask("app", "/run", "alice", "POST", f"print({word!r}, flush=True)")
        )

    [(first, outcome), (second, _)] = say("first"), say("second")
    logs = [ppce.run("logs", answer.instance).stdout for answer in [first, second]]
    assert (outcome, logs) == ("rewound", ["first\n", "second\n"])


@pytest.mark.parametrize("setup", [PYTHON_SETUP, PYTHON_LIBRARIES], ids=["standard", "libraries"])
def test_python_draws_new_random_numbers(unprivileged, packages, setup):
    app = rewinding(setup, mounts=packages, env={"PYTHONPATH": packages[0]})
    ppce = unprivileged.serve({"app": app}, **WATCHED)
    assert repeated(rewound(ppce, lambda: ppce.inside("result = draw()"))) == set()


@pytest.mark.parametrize("setup", [NODE_SETUP, NODE_LIBRARIES], ids=["standard", "libraries"])
def test_node_draws_new_random_numbers(unprivileged, node, packages, setup):
    # To start a worker is more than a rewind undoes.
    setup = setup.replace("kept.draw = ", "delete sources['new worker']; kept.draw = ")
    app = node_app(node, "", mounts=packages, env={"SETUP": setup, "NODE_PATH": packages[1]}, **REWIND)
    ppce = unprivileged.serve({"app": app}, **WATCHED)
    assert (
        repeated(rewound(ppce, lambda: ppce.ask("app", method="POST", body="return kept.draw()").json))
        == set()
    )


@pytest.mark.parametrize("name", [*SERVERS, "express"])
def test_real_servers_are_rewound(unprivileged, packages, node, name):
    """With `stop_timeout`, ppce does not interrupt the app, so it must recognise that the app is idle."""
    env = {"PYTHONPATH": packages[0], "NODE_PATH": packages[1]}
    command = SERVERS.get(name, [node, "with_express.cjs"])
    app = {"command": command, "dir": "apps", "mounts": packages, "env": env, "clone": True, **REWIND}
    ppce = unprivileged.serve({"app": {**app, "stop_timeout": "5s"}}, **WATCHED)
    assert {answer.status for answer in rewound(ppce, lambda: ppce.ask("app"), 20)} == {200}


@pytest.mark.both_relays
def test_the_label_the_cache_and_the_logged_reads_are_forgotten(clinic):
    need_fuse()
    clinic.open({"app": rewinding(files=True, **ALL)}, **WATCHED)
    read = "result = open('/data/sessions/alice/one').read()"
    assert run(clinic, read, "mia") == ("secret of sessions/alice", "rewound")
    assert with_outcome(clinic, lambda: clinic.label("mia")) == ([], "rewound")
    # The instance has read nothing, so it may write for another person.
    assert run(clinic, "open('/data/injuries/bob/two', 'w').write('toe')", "mia") == (None, "rewound")
    clinic.load({"sessions/alice/one": "changed"})
    assert run(clinic, read, "mia") == ("changed", "rewound")
    # The kernel has cached the file, and reading it must raise the label all the same.
    assert run(clinic, f"{read}; open('/data/injuries/bob/three', 'w').close()", "mia")[0] == EACCES
    assert clinic.get("injuries/bob/two") == "toe"
    reads = clinic.entries("--person", "alice", event="read", user="mia")
    assert len({entry["instance"] for entry in reads}) == 3


def test_a_listing_and_a_missing_name_are_not_remembered(clinic):
    need_fuse()
    clinic.open({"app": rewinding(files=True, **READS)}, **WATCHED)
    code = "result = [os.listdir('/data/sessions/alice'), os.path.exists('/data/sessions/alice/two')]"
    assert run(clinic, code) == ([["one"], False], "rewound")
    clinic.load({"sessions/alice/two": ""})
    assert run(clinic, code) == ([["one", "two"], True], "rewound")


def test_a_file_that_is_left_open_is_saved_and_one_that_is_mapped_is_gone(clinic):
    need_fuse()
    clinic.open({"app": rewinding(files=True, **ALL)}, **WATCHED)
    code = """
os.chdir('/data/sessions/alice'); os.write(os.open('two', os.O_RDWR | os.O_CREAT), b'unclosed')
kept = mmap.mmap(os.open('one', os.O_RDONLY), 0, mmap.MAP_PRIVATE); kept[0]
"""
    assert run(clinic, code) == (None, "rewound")
    assert clinic.get("sessions/alice/two") == "unclosed"
    assert run(clinic, "result = '/data' in open('/proc/self/maps').read() + os.getcwd()")[0] is False


LATER = """
import urllib.request
def later():
    {}
    for name in ['two', 'three']:
        url = os.environ['PPCE_URL'] + '/data/sessions/alice/' + name
        urllib.request.urlopen(urllib.request.Request(url, b'late', method='PUT')).read()
threading.Thread(target=later).start()
"""


@pytest.mark.both_relays
@pytest.mark.parametrize(
    "delay",
    [
        "time.sleep(0.05)",
        "sum(range(3_000_000))",
        "threading.Event().wait(0.05)",
        "import select; select.select([], [], [], 0.05)",
        "import asyncio; asyncio.run(asyncio.sleep(0.05))",
    ],
    ids=["sleeps", "computes", "waits", "selects", "has a loop"],
)
def test_work_after_the_response_is_finished_first(clinic, delay):
    clinic.open({"app": rewinding(**ALL)}, **WATCHED)
    assert run(clinic, LATER.format(delay)) == (None, "rewound")
    assert clinic.get("sessions/alice/two") == clinic.get("sessions/alice/three") == "late"


def test_a_job_that_waits_in_the_templates_thread_pool_is_finished_first(clinic):
    setup = (
        "from concurrent.futures import ThreadPoolExecutor as Pool; pool = Pool(1); pool.submit(int).result()"
    )
    clinic.open({"app": rewinding(setup, **ALL)}, **WATCHED)
    code = LATER.format("threading.Event().wait(0.05)").replace("threading.Thread(target=later).start()", "")
    assert run(clinic, code + "pool.submit(later)") == (None, "rewound")
    assert clinic.get("sessions/alice/three") == "late"


def test_an_app_that_is_still_writing_a_file_is_asked_to_finish_it(clinic):
    need_fuse()
    finish = "signal.signal(signal.SIGTERM, lambda *_: (kept.close(), os._exit(0)))"
    clinic.open({"app": rewinding(finish, files=True, **ALL)}, **WATCHED)
    code = "kept = open('/data/sessions/alice/one', 'a'); kept.write(', and a buffer')"
    assert run(clinic, code) == (None, "busy")
    assert clinic.get("sessions/alice/one") == "secret of sessions/alice, and a buffer"


def test_an_app_that_stays_busy_is_stopped_as_any_other_and_holds_up_no_request(clinic):
    finish = "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(3), os._exit(0)))"
    clinic.open({"app": rewinding(finish, **ALL)}, **WATCHED)
    slow = clinic.inside(f"result = {SANDBOX}" + LATER.format("time.sleep(2)"))
    assert clinic.inside(f"result = {SANDBOX}") != slow
    until(lambda: outcomes(clinic).total() == 2)
    assert clinic.get("sessions/alice/three") == "late"
    assert outcomes(clinic) == {"busy": 1, "rewound": 1}


@pytest.mark.parametrize(
    "hook, reason", [("subprocess.run('true')", "child_process"), ("os.nice(1)", "system_call")]
)
def test_a_hook_that_prevents_the_rewind_fails_no_request(ppce, hook, reason):
    ppce.serve(
        {"app": rewinding(f"import subprocess, sys; sys.ppce_after_copy.append(lambda: {hook})")}, **WATCHED
    )
    assert [run(ppce, "result = 1") for _ in range(2)] == [(1, reason)] * 2


def test_two_processes_cannot_pass_a_socket_of_the_template_unseen(ppce):
    setup = """
listener = socket.create_server("\\0pass", family=socket.AF_UNIX)
held = socket.socket(type=socket.SOCK_DGRAM)
if os.fork() == 0:
    while True:
        socket.send_fds(listener.accept()[0], [b"x"], [held.fileno()])
"""
    ppce.serve({"app": rewinding(setup)}, **WATCHED)
    code = "it = socket.socket(socket.AF_UNIX); it.connect('\\0pass'); result = len(socket.recv_fds(it, 1, 1)[1])"
    assert run(ppce, code) == (1, "descriptor")


@pytest.mark.both_relays
def test_a_connection_to_a_service_does_not_outlast_its_instance(ppce, echo):
    services = {"echo": {"address": echo.address, "port": 7000, "label": []}}
    ppce.serve({"app": rewinding(TALK, uses=["echo"])}, services=services, **WATCHED)
    code = "it = dial(7000); result = [talk(it, 'word'), open('/proc/net/tcp').read().count(':1B58')]"
    assert rewound(ppce, lambda: ppce.inside(code)) == (["WORD", 3],) * 5


def test_a_crash_ends_the_instance_and_the_next_request_is_served(ppce):
    ppce.serve({"app": rewinding()}, **WATCHED)
    sandbox_of(ppce, "alice")
    assert ppce.ask("app", "/run", "alice", "POST", "import ctypes; ctypes.string_at(0)").status == 502
    assert ppce.ask("app").status == 200


@pytest.mark.both_relays
def test_a_unikernel_is_booted_again_with_nothing_of_the_last_request(ppce, guest):
    (ppce.folder / "disk").write_bytes(bytes(1024))
    hoarder = {"unikernel": guest("hoarder"), "memory": "16M", "blocks": {"disk": "disk"}}
    ppce.serve({"app": hoarder | REWIND, "kept": hoarder}, **WATCHED)
    places = "data zeros heap stack disk sse x87 mmx boot low selector "
    assert [ppce.ask("kept").text for _ in range(2)] == ["", places]
    assert {answer.text for answer in rewound(ppce, lambda: ppce.ask("app"))} == {""}
    assert ppce.ask("app", "/mask").status == 502 and ppce.ask("app").text == ""


def test_a_unikernel_gets_a_new_label_and_new_random_numbers_and_keeps_its_user(clinic, guest):
    apps = {"app": {"unikernel": guest("relay"), **ALL}, "notes": {"unikernel": guest("notes")}}
    clinic.open({name: app | REWIND for name, app in apps.items()}, **WATCHED)
    assert rewound(clinic, lambda: clinic.read("sessions/alice/one").status, 2) == (200, 200)
    assert with_outcome(clinic, clinic.label) == ([], "rewound")
    notes = rewound(clinic, lambda: clinic.ask("notes", "/", "alice", "POST", b"1").json["notes"])
    assert len({note["id"] for [note] in notes}) == len(notes)
    [hers] = until(lambda: clinic.ps(app="notes"))
    rewound(clinic, lambda: clinic.ask("notes", user="bob"))
    assert len({hers["pid"], *(row["pid"] for row in clinic.ps(app="notes"))}) == 2


@pytest.mark.parametrize(
    "app, said",
    [
        (rewinding(per="user"), 'set `per = "request"`'),
        (probe(**REWIND), "add `clone = true`"),
        (hello(**REWIND, tcp="127.0.0.1:0", allow=["anyone"]), "visitor"),
    ],
    ids=["per", "clone", "tcp"],
)
def test_rewind_is_refused_where_it_cannot_work(ppce, app, said):
    ppce.configure({"app": app})
    assert said in ppce.run("check", status=2).stderr


def test_slow_requests_do_not_hold_up_their_users_others(ppce):
    ppce.serve({"app": copied(per="request", rewind=True)})
    count = 2 * os.cpu_count() + 2
    with ThreadPoolExecutor(count) as pool:
        slow = [pool.submit(ppce.ask, "app", "/?sleep=3") for _ in range(count)]
        until(lambda: len(ppce.ps(state="serving")) == count)
        assert ppce.ask("app").status == 200 and not any(request.done() for request in slow)
