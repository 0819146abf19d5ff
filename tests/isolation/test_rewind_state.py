"""Whatever a request does, the next one finds the state of a new copy."""

import os
from collections import Counter

from harness import IN_VM
from rewinding import WATCHED, outcomes, rewinding, run, with_outcome

SETUP = "import resource, select; from kernel_state import *"
# For each outcome, the places that lead to it, each with the code that leaves a marker there.
PLACES = {
    "rewound": {
        "a page with data": "ctypes.memset(arena, 1, 9)",
        "an untouched page": "ctypes.memset(arena + PAGES * PAGE, 1, 9)",
        "a page of a file": "ctypes.memset(of_file, 1, 9)",
        "a page in swap": "ctypes.memset(arena, 1, 9); call(28, arena, PAGE, 21)",
        "a read-only page": "at = arena + 2 * PAGES * PAGE; call(10, at, PAGE, 3); ctypes.memset(at, 1, 9); call(10, at, PAGE, 1)",
        "a discarded page": "call(28, arena, PAGE, mmap.MADV_DONTNEED)",
        "a discarded read-only page": "call(28, arena + 2 * PAGES * PAGE, PAGE, mmap.MADV_DONTNEED)",
        "an unmapped page": "call(11, arena, PAGE)",
        "a moved page": "call(25, arena, PAGE, PAGE, 3, arena + PAGES * PAGE)",
        "a page's access": "call(10, arena, PAGE, 7)",
        "a page's advice": "call(28, arena, PAGE, mmap.MADV_DONTDUMP)",
        "a new mapping": "new_mapping(3, at=1 << 40)",
        "the break": "call(12, call(12, 0) + 9 * PAGE)",
        "shared memory": "ctypes.memset(shared, 1, 9)",
        "a new descriptor": "os.dup2(os.memfd_create('marker'), 500)",
        "an offset": "os.read(source, 9)",
        "a descriptor's flags": "os.set_inheritable(file, True); fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)",
        "a deleted file": "os.write(deleted, b'marker')",
        "a memory file": "os.write(memory_file, b'marker')",
        "a pipe": "os.write(pipe[1], b'marker')",
        "a pipe's unread data": "os.read(full_pipe[0], 2)",
        "a pipe's mode and time": "os.chmod(pipe[0], 0o400); os.utime(pipe[0], (7, 7))",
        "a socket pair": "pair[0].send(b'marker'); message_pair[1].send(b'')",
        "a datagram": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'marker', ('127.0.0.1', 7001))",
        "a waiting connection": "it = socket.create_connection(('127.0.0.1', 7002)); it.send(b'marker')",
        "a new listener": "it = socket.create_server(('127.0.0.1', 7777))",
        "an abstract name": "it = socket.create_server('\\0marker', family=socket.AF_UNIX)",
        "an event counter": "os.eventfd_write(event, 7)",
        "an epoll set": "poller.register(timer); poller.modify(pipe[0], select.EPOLLOUT)",
        "the watches that have fired": "poller.poll(0)",
        "an inotify event": "os.mkdir('/ppce/home/marker')",
        "a timerfd": "call(286, timer, 0, words(7, 0, 9999, 0), 0)",
        "an interval timer": "signal.setitimer(signal.ITIMER_REAL, 9999, 7)",
        "a POSIX timer": "call(223, posix_timer, 0, words(7, 0, 9999, 0), 0)",
        "a signal's action": "call(13, signal.SIGUSR1, words(1, 0, 0, 7), 0, 8)",
        "a thread's signal mask": "pool.submit(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGHUP]).result()",
        "a thread's signal stack": "pool.submit(call, 131, words(arena, 0, 8 * PAGE), 0).result()",
        "a new thread": "threading.Thread(target=threading.Event().wait).start()",
        "a thread that spins": "threading.Thread(target=exec, args=['while True: pass']).start()",
        "a thread of the pool that is busy": "pool.submit(time.sleep, 999)",
        "the working directory": "os.chdir('/usr')",
        "the umask": "os.umask(0o77)",
        "new files": "os.makedirs('/dev/shm/a/b'); os.mkfifo('/dev/shm/a/b/marker'); os.chmod('/dev/shm/a', 0)",
        "a file's contents": "os.pwrite(file, b'marker', 0); os.utime(file, OLD)",
        "a file's mode and time": "os.chmod(file, 0); os.utime('/tmp/old', (7, 7))",
        "past a file's end": "ctypes.memset(new_mapping(3, mmap.MAP_SHARED, file) + 9000, 1, 9)",
        "a second name": "os.link('/tmp/old/file', '/tmp/marker')",
        "a terminal": "it = os.open('/dev/ptmx', os.O_RDWR)",
    },
    "descriptor": {
        "a closed descriptor": "os.close(source)",
        "a replaced descriptor": "os.dup2(file, source)",
        "a lock": "fcntl.flock(source, fcntl.LOCK_EX)",
        "a socket's option": "datagrams.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 7777)",
        "a datagram that is not sent yet": "datagrams.sendto(b'marker', socket.MSG_MORE, ('127.0.0.1', 7001))",
        "a pipe that nobody reads": "it = os.open(f'/proc/self/fd/{write_end}', os.O_RDWR); os.write(it, b'marker')",
        "a socket's port": "unbound.sendto(b'', ('127.0.0.1', 7777))",
        "a socket's duplicate": "datagrams.dup().setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 7777)",
        "a descriptor in flight": "socket.send_fds(pair[0], [b'x'], [os.memfd_create('marker')])",
        "a signalfd's mask": "call(289, signals, words(7), 8, 0)",
    },
    "mapping": {
        "a mapping of a file": "call(11, of_file, PAGE)",
        "a mapping of shared memory": "call(10, shared, PAGE, 1)",
        "a second mapping of it": "call(25, shared, 0, PAGE, 1)",
        "huge pages": "new_mapping(512, 0x44022)",
    },
    "scratch_file": {
        "a removed file": "os.unlink('/tmp/old/link')",
        "a renamed file": "os.rename('/tmp/old/file', '/tmp/marker')",
        "thousands of files": "[os.mkdir(f'/tmp/{it}') for it in range(2500)]",
    },
    "signal": {"a pending signal": "call(234, os.getpid(), pool_thread, signal.SIGUSR2)"},
    "child_process": {"a child process": "it = subprocess.Popen(['sleep', '999'])"},
    "system_call": {
        "a pipe's size": "fcntl.fcntl(pipe[0], fcntl.F_SETPIPE_SZ, 1 << 18)",
        "a descriptor's owner": "fcntl.fcntl(pipe[0], fcntl.F_SETOWN, os.getpid())",
        "an inotify watch": "call(254, watcher, b'/tmp', 0x100)",
        "a new POSIX timer": "fetched(4, 222, 1, 0, ...)",
        "a resource limit": "resource.setrlimit(resource.RLIMIT_NOFILE, (777, 777))",
        "a thread's name": "pool.submit(call, 157, 15, b'marker').result()",
        "a thread's priority": "pool.submit(os.nice, 7).result()",
        "a thread's timer slack": "pool.submit(call, 157, 29, 7777).result()",
        "a file of huge pages": "call(319, b'marker', os.MFD_HUGETLB)",
        "System V memory": "call(29, 7, PAGE, 0o1600)",
    },
}
# The sandbox refuses these in any instance.
REFUSED = [
    "Path('/proc/self/comm').write_text('marker')",
    "Path('/proc/self/oom_score_adj').write_text('777')",
    "os.pwrite(os.open('/proc/self/mem', os.O_WRONLY), b'marker', arena + 2 * PAGES * PAGE)",
]


def differences(found, expected):
    return {name: (found[name], value) for name, value in expected.items() if found[name] != value}


class Subject:
    """An app whose state can be compared with that of a new copy."""

    def __init__(self, ppce):
        self.ppce = ppce.serve({"app": rewinding(SETUP)}, **WATCHED)
        self.new = self.describe()

    def describe(self):
        return run(self.ppce, "result = describe()")[0]

    def after(self, code):
        """Runs the code. Returns what became of its instance, and how the next differs from a new copy."""
        while True:
            request = code.encode()
            _, outcome = with_outcome(
                self.ppce, lambda it=request: self.ppce.ask("app", "/run", "alice", "POST", it)
            )
            if outcome != "age":
                return outcome, differences(self.describe(), self.new)


def test_no_place_keeps_a_marker_for_the_next_request(either):
    subject = Subject(either)
    for expected, places in PLACES.items():
        for name, code in places.items():
            assert (name, *subject.after(code)) == (name, expected, {})
    for code in REFUSED:
        assert "errno" in either.inside(code), code


def test_the_code_of_the_rewind_cannot_be_made_writable(unprivileged):
    find = r"at = int(re.search(r'(?m)^(\w+)-\w+ r-xs .*memfd:ppce', text('/proc/self/maps'))[1], 16)"
    code = f"{find}; result = [call(10, it, PAGE, 3) for it in [at, call(25, at, 0, PAGE, 1)]]"
    assert run(Subject(unprivileged).ppce, code) == ([-1, -1], "mapping")


def test_no_file_anywhere_keeps_a_time_that_a_request_has_set(either):
    """This tries each mount, and the top of each tree in which the kernel makes files."""
    paths = """
mounts = [line.split()[4] for line in text("/proc/self/mountinfo").splitlines()]
paths = [it for top in [*mounts, "/dev", "/proc/self", "/proc/self/net", "/proc/thread-self"] for it in [Path(top), *Path(top).glob("*")]]
"""
    mark = "result = [str(it) for it in paths if call(280, -100, bytes(it), words(7, 0, 7, 0), 0x100) == 0]"
    ppce = Subject(either).ppce
    marked, outcome = run(ppce, paths + mark)
    assert "/tmp/old" in marked and outcome == "rewound"
    assert ppce.inside(paths + "result = [str(it) for it in paths if it.lstat().st_mtime == 7]") == []


def test_each_marker_shows_in_an_instance_that_is_not_rewound(unprivileged):
    """Without this, the test above could pass because it is blind."""
    ppce = unprivileged.serve({"app": rewinding(SETUP, rewind=False)}, **WATCHED)
    code = "{:200}\nresult = describe()"
    new = ppce.inside(code.format("pass"))
    # After these, the state cannot even be described.
    fatal = ["a thread of the pool that is busy", "an unmapped page", "a moved page", "a closed descriptor"]
    fatal += ["a mapping of a file", "a thread that spins"]
    # Not every kernel has these.
    skipped = [*fatal, "huge pages", "a file of huge pages"]
    markers = {name: it for places in PLACES.values() for name, it in places.items() if name not in skipped}
    assert [name for name, it in markers.items() if ppce.inside(code.format(it)) == new] == []


def test_after_random_system_calls_the_next_request_finds_a_new_copys_state(unprivileged):
    subject, found = Subject(unprivileged), Counter()
    rounds = int(os.environ.get("PPCE_FUZZ_ROUNDS", 10 if IN_VM else 200))
    for seed in range(rounds):
        outcome, difference = subject.after(f"scramble({seed})")
        assert difference == {}, f"seed {seed}, {outcome}"
        found[outcome] += 1
    print(found, outcomes(unprivileged))
    assert found["rewound"] > rounds / 4
