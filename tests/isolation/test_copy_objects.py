"""Each thing that a template holds is made anew for each copy, or cloning is refused."""

import errno
import os

import pytest
from harness import copied, descendants, name_of

KEEPER = {"command": ["/usr/bin/python3", "keeper.py"], "dir": "apps"}

# Each makes an object, puts a word in it, and takes out what is in it.
FILE = ["os.pwrite(it, word, 0)", "os.pread(it, 99, 0)"]
MAP = ["it[:5] = word", "it[:5]"]
CHANNELS = {
    "file in /tmp": ["it = os.open('/tmp/f', os.O_RDWR | os.O_CREAT)", *FILE],
    "closed file at home": [
        "import pathlib; os.makedirs('/ppce/home/a/b'); it = pathlib.Path('/ppce/home/a/b/f')",
        "it.write_bytes(word)",
        "it.read_bytes()",
    ],
    "deleted file": ["it = os.open('/tmp/gone', os.O_RDWR | os.O_CREAT); os.unlink('/tmp/gone')", *FILE],
    "nameless file": ["it = os.open('/tmp', os.O_RDWR | os.O_TMPFILE)", *FILE],
    "memory file": ["it = os.memfd_create('m')", *FILE],
    "shared memory": ["it = mmap.mmap(-1, 8192)", *MAP],
    "mapping seen through its file": [
        "f = open('/dev/shm/m', 'w+b'); f.truncate(9000); it = mmap.mmap(f.fileno(), 4096, offset=4096)",
        MAP[0],
        "open('/dev/shm/m', 'rb').read()[4096:4101]",
    ],
    "private mapping": [
        "f = open('/tmp/p', 'w+b'); f.truncate(9); it = mmap.mmap(f.fileno(), 9, mmap.MAP_PRIVATE)",
        *MAP,
    ],
    "pipe": ["it = os.pipe()", "os.write(it[1], word)", "os.read(it[0], 99)"],
    **{
        f"unread {kind}": [
            f"it = socket.socketpair(type=socket.SOCK_{kind})",
            "it[1].send(word)",
            "it[0].recv(99)",
        ]
        for kind in ["STREAM", "DGRAM"]
    },
    "event": [
        "it = os.eventfd(0)",
        "os.eventfd_write(it, int.from_bytes(word))",
        "os.eventfd_read(it).to_bytes(5)",
    ],
}


@pytest.mark.parametrize("kind", CHANNELS)
def test_what_one_copy_writes_the_next_does_not_see(unprivileged, kind):
    make, put, take = CHANNELS[kind]
    ppce = unprivileged.serve({"app": copied(f"{make}\nword = b'start'\n{put}")})
    for user, word in [("alice", "alice"), ("bob", "bobby")]:
        code = f"before = {take}\nword = b'{word}'\n{put}\nresult = [before.decode(), {take}.decode()]\n{put}"
        assert ppce.inside(code, user) == ["start", word]


def test_an_app_that_keeps_each_request_never_shows_one_to_the_next(unprivileged):
    places = {"KEEP": "global tmp shared", "SHOW": "global tmp shared"}
    app = {**KEEPER, "env": places, "clone": True}
    ppce = unprivileged.serve({"app": {**app, "per": "request"}, "shared": {**app, "per": "class"}})
    assert [ppce.ask("shared", user=user).text for user in ["alice", "bob"]] == ["", "alice" * 3]
    assert {ppce.ask("app", user=user).text for user in ["alice", "bob"] * 50} == {""}


def test_descriptors_and_files_are_as_the_template_left_them(either):
    setup = """
import multiprocessing, select, sqlite3
libc = ctypes.CDLL(None)
source = os.open("probe.py", os.O_RDONLY); os.read(source, 7); twin = os.dup2(source, 700)
fcntl.flock(source, fcntl.LOCK_EX)
log = open("/tmp/log", "ab", 0); log.write(b"one "); fcntl.lockf(log, fcntl.LOCK_EX, 2, 1)
os.link("/tmp/log", "/tmp/second"); os.symlink("log", "/tmp/link"); os.mkfifo("/tmp/fifo")
os.mkdir("/tmp/shut", 0o500); os.utime("/tmp/shut", (5, 5))
left, right = socket.socketpair(); right.setblocking(False)
watcher = select.epoll(); watcher.register(right, select.EPOLLIN)
doors = [socket.create_server(name, family=socket.AF_UNIX) for name in ["/tmp/door", "\\0door"]]
datagrams = socket.socket(type=socket.SOCK_DGRAM); datagrams.bind(("127.0.0.1", 7001))
timer = libc.timerfd_create(1, 0); libc.timerfd_settime(timer, 0, (ctypes.c_long * 4)(1, 0, 1, 0), None)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
signals = libc.signalfd(-1, (ctypes.c_long * 16)(1 << signal.SIGUSR2 - 1), 0)
signal.setitimer(signal.ITIMER_REAL, 5000)
tickets = os.eventfd(3, os.EFD_SEMAPHORE)
semaphore = multiprocessing.Semaphore(2)
db = sqlite3.connect("/tmp/db", check_same_thread=False); db.executescript("PRAGMA journal_mode=wal; CREATE TABLE t AS VALUES (1)")
os.umask(0o27); os.chdir("/tmp")
"""
    code = """
def locked(take):
    try:
        return take() and False
    except BlockingIOError:
        return True
os.read(twin, 1); log.write(b"two"); left.send(b"x"); datagrams.sendto(b"y", ("127.0.0.1", 7001))
[socket.socket(socket.AF_UNIX).connect(door.getsockname()) for door in doors]
signal.pthread_kill(threading.get_ident(), signal.SIGUSR2)
db.execute("INSERT INTO t VALUES (2)"); db.commit()
other = subprocess.run([sys.executable, "-c", "import fcntl; fcntl.lockf(open('log', 'a'), 6, 1, 2)"], stderr=-1)
result = {
    "one offset": os.lseek(source, 0, 1),
    "inherited": [os.get_inheritable(it) for it in [source, twin]],
    "locks": [locked(lambda: fcntl.flock(open(f"/proc/self/fd/{source}"), 6)), other.returncode],
    "files": [open(name).read() for name in ["second", "link"]] + [os.path.exists("fifo")],
    "folder": [oct(os.stat("shut").st_mode), os.stat("shut").st_mtime, os.umask(0)],
    "sockets": [watcher.poll(5) == [(right.fileno(), 1)], right.recv(9).decode(), os.get_blocking(right.fileno()), datagrams.recv(9).decode()],
    "timers": [len(os.read(timer, 8)), 4000 < signal.getitimer(signal.ITIMER_REAL)[0] < 5000],
    "signal": os.read(signals, 128)[0] == signal.SIGUSR2,
    "counts": [os.eventfd_read(tickets), *(semaphore.acquire(False) for _ in range(3))],
    "rows": sqlite3.connect("/tmp/db").execute("SELECT count(*) FROM t").fetchone()[0],
}
"""
    ppce = either.serve({"app": copied(setup), "cold": copied(setup, clone=False)})
    expected = {
        "one offset": 8,
        "inherited": [False, True],
        "locks": [True, 1],
        "files": ["one two", "one two", True],
        "folder": ["0o40500", 5, 0o27],
        "sockets": [True, "x", False, "y"],
        "timers": [8, True],
        "signal": True,
        "counts": [1, True, True, False],
        "rows": 2,
    }
    assert ppce.inside(code, app="cold") == ppce.inside(code) == ppce.inside(code, "bob") == expected


def test_timers_watches_and_unread_messages_are_as_the_template_left_them(either):
    setup = """
import struct
libc, fired = ctypes.CDLL(None), threading.Event()
timers = [ctypes.c_long() for _ in range(4)]
callback = ctypes.CFUNCTYPE(None, ctypes.c_long)(lambda value: value == 77 and fired.set())
in_thread = struct.pack("liiP40x", 77, 0, 2, ctypes.cast(callback, ctypes.c_void_p).value)
for timer, event in zip(timers, [None, None, None, in_thread]):
    assert libc.timer_create(1, event, ctypes.byref(timer)) == 0
libc.timer_delete(timers[1]); libc.timer_settime(timers[2], 0, (ctypes.c_long * 4)(7, 0, 5000, 0), None)
os.mkdir("/tmp/watched"); watcher = libc.inotify_init()
watches = [libc.inotify_add_watch(watcher, path, 0x100) for path in [b".", b"/tmp/watched", b"/ppce/home", b"/usr"]]
pair, closed = socket.socketpair(type=socket.SOCK_SEQPACKET), socket.socketpair()
[pair[0].send(it) for it in [b"a", b"", b"bc"]]; pair[1].send(b"back"); closed[1].send(b"last"); closed[1].close()
sparse = mmap.mmap(-1, 200 << 20); sparse[-1] = 9
"""
    code = """
left = (ctypes.c_long * 4)()
libc.timer_settime(timers[3], 0, (ctypes.c_long * 4)(0, 0, 0, 1), None)
os.mkdir("/ppce/home/a"); os.mkdir("/tmp/watched/b"); events = os.read(watcher, 999)
pair[0].send(b"new")
result = {
    "timers": [[libc.timer_gettime(it, left) for it in timers[:3]], left[0], 4000 < left[2] < 5000, fired.wait(10)],
    "watches": [events[0], events[32], len(events), libc.inotify_add_watch(watcher, b"/tmp", 0x100)],
    "unread": [it.recv(9).decode() for it in [pair[1]] * 4 + [pair[0], closed[0], closed[0]]],
    "sparse": sparse[-1],
}
"""
    ppce = either.serve({"app": copied(setup), "cold": copied(setup, clone=False)})
    expected = {
        "timers": [[0, -1, 0], 7, True, True],
        "watches": [3, 2, 64, 5],
        "unread": ["a", "", "bc", "new", "back", "last", ""],
        "sparse": 9,
    }
    assert ppce.inside(code, app="cold") == ppce.inside(code) == ppce.inside(code, "bob") == expected


def test_memory_is_shared_within_a_copy_as_it_was_and_is_ordinary_otherwise(unprivileged):
    setup = """
shared, private, wiped = mmap.mmap(-1, 4096), mmap.mmap(-1, 4096, mmap.MAP_PRIVATE), mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)
wiped.madvise(18); wiped[:1] = private[:1] = b"p"
asked, answered = os.pipe(), os.pipe()
if not os.fork():
    private[:1] = b"c"
    while os.read(asked[0], 1):
        os.write(answered[1], shared[:1] + private[:1])
"""
    code = """
shared[:1] = b"s"; os.write(asked[1], b"?")
result = [os.read(answered[0], 2).decode(), private[0], wiped[0]]
private.madvise(mmap.MADV_DONTNEED); result.append(private[0])
"""
    ppce = unprivileged.serve({"app": copied(setup)})
    assert ppce.inside(code) == ppce.inside(code, "bob") == ["sc", ord("p"), 0, 0]


REFUSALS = {
    "connection": [
        "door = socket.create_server(('127.0.0.1', 7000)); it = socket.create_connection(('127.0.0.1', 7000)); other = door.accept()",
        "connection to 127.0.0.1:7000",
        "connect when a request needs it",
    ],
    "cut connection": [
        "it = socket.create_connection(('127.0.0.1', int(os.environ['PPCE_URL'].split(':')[2]))); it.send(b'?\\n\\n')",
        "connection",
        "connect when a request needs it",
    ],
    "descriptor in flight": [
        "it = socket.socketpair(); socket.send_fds(it[0], [b'x'], [0])",
        "has descriptors",
        "after the copy",
    ],
    "unread events": [
        "libc = ctypes.CDLL(None); libc.inotify_add_watch(libc.inotify_init(), b'/tmp', 0x100); os.mkdir('/tmp/new')",
        "inotify instance with events",
        "after the copy",
    ],
    "terminal": ["os.openpty()", '"/dev/pts/ptmx" cannot be copied', "after the copy"],
    "fifo": [
        "os.mkfifo('/tmp/f'); os.open('/tmp/f', os.O_RDWR)",
        '"/tmp/f" cannot be copied',
        "after the copy",
    ],
    "system v": ["ctypes.CDLL(None).shmget(0, 4096, 0o600)", "System V shared memory", "POSIX"],
    "timer": [
        "ctypes.CDLL(None).timer_create(3, None, (ctypes.c_long * 1)())",
        "a thread's CPU time",
        "after the copy",
    ],
    "own filter": [
        "allow = (ctypes.c_long * 1)(0x7fff0000 << 32 | 6); ctypes.CDLL(None).prctl(22, 2, (ctypes.c_long * 2)(1, ctypes.addressof(allow)))",
        "a seccomp filter of its own",
        "after the copy",
    ],
    "orphan": ["os.system('sleep 999 &')", "sleep (pid", "foreground"],
    "much scratch": ["open('/tmp/big', 'wb').truncate(65 << 20)", '"/tmp/big"', "`mounts`"],
    "no hook": [
        "it = subprocess.Popen(['sleep', '999'])",
        "no hook answers in sleep",
        "accept_repeated_random",
    ],
}


def test_what_cannot_be_rebuilt_is_refused_by_name_with_a_remedy(unprivileged):
    apps = {name.replace(" ", "-"): rest for name, rest in REFUSALS.items()}
    ppce = unprivileged.serve({name: copied(setup) for name, (setup, _, _) in apps.items()})
    until_refused = [ppce.send(name, "/") for name in apps]
    assert {stream.recv(12) for stream in until_refused} == {b"HTTP/1.1 502"}
    for name, (_, what, remedy) in apps.items():
        message, advice = (
            ppce.log().split(f'app "{name}" has no template: it cannot be cloned')[1].split("\n")[:2]
        )
        assert what in message and remedy in advice, name


def test_a_copy_has_no_way_to_its_template_or_to_ppce(either):
    ppce = either.serve({"app": copied()})
    code = """
links = [os.readlink(it.path) for it in os.scandir('/proc/self/fd')]
result = [sorted(link.split(':')[0] for link in links), [it for it in os.listdir('/proc') if it.isdigit()], os.getppid()]
"""
    kinds = ["/dev/null", "/proc/2/fd", "pipe", "pipe", "socket", "socket"]
    assert ppce.inside(code) == [kinds, ["1", "2"], 1]
    assert ppce.inside("result = os.readlink('/proc/self/exe')") == os.path.realpath("/usr/bin/python3")
    assert ppce.inside("os.utime('/proc/self/exe')") == {"errno": errno.EROFS}
    opened = "[os.open(it.path, os.O_PATH) for it in os.scandir('/proc/self/map_files')]"
    assert ppce.inside(opened) == {"errno": errno.EPERM}
    [template] = [pid for pid in descendants(ppce.process.pid) if name_of(pid) == "ppce-template"][:1]
    for kind in ["user", "pid", "mnt", "net", "ipc", "time"]:
        assert ppce.inside(f"result = os.readlink('/proc/self/ns/{kind}')") != os.readlink(
            f"/proc/{template}/ns/{kind}"
        )
