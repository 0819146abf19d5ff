"""For the probe: holds one of each thing that a template can have, describes them all, and changes them at random."""

import ctypes
import fcntl
import hashlib
import mmap
import os
import random
import re
import resource
import select
import signal
import socket
import struct
import termios
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from stat import S_ISSOCK

PAGE, PAGES, OLD = 4096, 64, (5, 5)
SCRATCH = ["/tmp", "/dev/shm", "/ppce/home"]
libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long


def call(number, *arguments):
    """Makes a system call. Bytes are passed by address."""
    words = [ctypes.c_long(it) if isinstance(it, int) else it for it in arguments]
    return libc.syscall(ctypes.c_long(number), *words)


def fetched(size, number, *arguments):
    """Returns what a system call writes to the argument that is given as `...`."""
    buffer = ctypes.create_string_buffer(size)
    call(number, *(buffer if it is ... else it for it in arguments))
    return buffer.raw


def words(*values):
    return struct.pack(f"{len(values)}q", *values)


def new_mapping(pages, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, fd=-1, at=0):
    return call(9, at, pages * PAGE, 3, flags, fd, 0)


os.mkdir("/tmp/old")
Path("/tmp/old/file").write_bytes(b"old" * 3000)
os.symlink("file", "/tmp/old/link")
file, deleted, memory_file = (
    os.open("/tmp/old/file", os.O_RDWR),
    os.open("/tmp", os.O_RDWR | os.O_TMPFILE),
    os.memfd_create("m"),
)
source, directory = os.open(__file__, os.O_RDONLY), os.open("/tmp/old", os.O_RDONLY)
pipe, full_pipe = os.pipe2(os.O_NONBLOCK), os.pipe2(os.O_NONBLOCK)
os.write(full_pipe[1], b"unread")
read_end, write_end = os.pipe2(os.O_NONBLOCK)
os.close(read_end)
pair, message_pair = socket.socketpair(), socket.socketpair(type=socket.SOCK_DGRAM)
datagrams, unbound = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(("127.0.0.1", 7001))
listener = socket.create_server(("127.0.0.1", 7002))
sockets = [*pair, *message_pair, datagrams, unbound, listener]
for each in sockets:
    each.setblocking(False)
event, timer, watcher = os.eventfd(3, os.EFD_NONBLOCK), call(283, 1, os.O_NONBLOCK), call(294, os.O_NONBLOCK)
call(254, watcher, b"/ppce/home", 0x100)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
signals = call(289, -1, words(1 << signal.SIGUSR2 - 1), 8, os.O_NONBLOCK)
poller = select.epoll()
poller.register(pipe[0], select.EPOLLIN)
poller.register(full_pipe[0], select.EPOLLIN | select.EPOLLET)
poller.register(event, select.EPOLLIN | select.EPOLLONESHOT)
posix_timer = int.from_bytes(fetched(4, 222, 1, 0, ...), "little")
# The first quarter of the arena has data, the second is untouched, the third is read-only, and the last is unmapped.
arena = new_mapping(4 * PAGES)
ctypes.memset(arena, 7, PAGES * PAGE)
ctypes.memset(arena + 2 * PAGES * PAGE, 9, PAGE)
call(10, arena + 2 * PAGES * PAGE, PAGES * PAGE, 1)
shared, of_file = (
    new_mapping(2, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS),
    new_mapping(2, mmap.MAP_PRIVATE, source),
)
pool = ThreadPoolExecutor(1)
pool_thread = pool.submit(threading.get_native_id).result()
old_fds = sorted(int(name) for name in os.listdir("/proc/self/fd"))[3:-1]
for each in [*Path("/tmp/old").iterdir(), "/tmp/old"]:
    os.utime(each, OLD, follow_symlinks=False)
call(11, arena + 3 * PAGES * PAGE, PAGES * PAGE)


def text(path):
    return Path(path).read_text(errors="replace")


def lines(path, *names):
    return [line for line in text(path).splitlines() if line.startswith(names)]


def attributes(stat):
    # Each copy has made its files at another time, and Linux does not initialise the times of a socket.
    is_set = stat.st_mtime < 1e9 and not S_ISSOCK(stat.st_mode)
    return [stat.st_mode, stat.st_nlink, stat.st_size, is_set and stat.st_mtime]


def describe_descriptor(fd):
    info = re.sub(
        r"(ino|mnt_id|eventfd-id|sdev|f_handle):\s*\w+|\w+:\w+:\d+ ", "", text(f"/proc/self/fdinfo/{fd}")
    )
    ready = select.poll()
    ready.register(fd)
    found = [re.sub(r"\d+", "", os.readlink(f"/proc/self/fd/{fd}")), sorted(info.splitlines()), ready.poll(0)]
    found += [attributes(os.fstat(fd)), fetched(4, 16, fd, termios.FIONREAD, ...).hex()]
    found += [
        call(72, fd, it) for it in [fcntl.F_GETOWN, fcntl.F_GETSIG, fcntl.F_GETPIPE_SZ, fcntl.F_GET_SEALS]
    ]
    with suppress(OSError):
        found.append(zlib.crc32(os.pread(fd, 1 << 20, 0)))
    return found


def describe_socket(it):
    names = [socket.SO_RCVBUF, socket.SO_SNDBUF, socket.SO_PRIORITY, socket.SO_RCVLOWAT, socket.SO_ERROR]
    unsent = fetched(4, 16, it.fileno(), termios.TIOCOUTQ, ...).hex()
    return [it.getsockname(), unsent, *(it.getsockopt(socket.SOL_SOCKET, name) for name in names)]


def describe_mappings():
    """Lists each run of pages with the same flags. Where the kernel has split one does not show."""
    runs = []
    for start, end, rest, flags in re.findall(
        r"(?m)^(\w+)-(\w+) (.*)\n(?:.*\n)*?VmFlags:(.*)", text("/proc/self/smaps")
    ):
        kind = [rest.split()[0], rest.split()[4:], sorted({*flags.split()} - {"ac", "sd"})]
        if runs and runs[-1][1:] == [start, *kind]:
            runs[-1][1] = end
        else:
            runs.append([start, end, *kind])
    return runs


def past_the_end():
    """Returns the rest of the last page of a file."""
    at = new_mapping(3, mmap.MAP_SHARED, file)
    found = ctypes.string_at(at + 9000, 9) if os.fstat(file).st_size == 9000 else b""
    call(11, at, 3 * PAGE)
    return found.hex()


def describe_files(path):
    found = [str(path), attributes(path.lstat())]
    with suppress(OSError):
        found.append(os.listxattr(path, follow_symlinks=False))
    if path.is_symlink():
        return [*found, os.readlink(path)]
    if path.is_dir():
        return [*found, *map(describe_files, path.iterdir())]
    return [*found, path.is_file() and zlib.crc32(path.read_bytes())]


def describe_thread():
    fields = ["Name", "Umask", "Sig", "ShdPnd", "Cpus_allowed:", "Seccomp", "THP", "Speculation", "VmLck"]
    status = [it for it in lines("/proc/thread-self/status", *fields) if not it.startswith("SigQ")]
    settings = [call(157, name, 0, 0, 0, 0) for name in [3, 7, 30, 34]] + [
        call(135, 0xFFFFFFFF),
        call(252, 1, 0),
    ]
    return [status, settings, os.nice(0), os.sched_getscheduler(0), fetched(24, 131, 0, ...).hex()]


def describe():
    """Everything that a request could have left behind."""
    fds = sorted(int(name) for name in os.listdir("/proc/self/fd"))
    memory = [(arena, 3 * PAGES), (shared, 2), (of_file, 2)]
    return {
        "mappings": describe_mappings(),
        "break": call(12, 0),
        "memory": [hashlib.sha256(ctypes.string_at(at, pages * PAGE)).hexdigest() for at, pages in memory],
        "descriptors": fds,
        **{f"descriptor {fd}": describe_descriptor(fd) for fd in old_fds},
        "events": [sorted(poller.poll(0)), os.read(full_pipe[0], 99).decode()],
        "sockets": [describe_socket(it) for it in sockets],
        "network": [len(text(f"/proc/net/{name}").splitlines()) for name in ["tcp", "udp", "unix", "netlink"]],
        "files": [describe_files(Path(it)) for it in SCRATCH],
        "past the end": past_the_end(),
        "terminals": describe_files(Path("/dev/pts")),
        "system v": [text(f"/proc/sysvipc/{name}") for name in ["shm", "msg", "sem"]],
        "actions": [fetched(32, 13, number, 0, ..., 8).hex() for number in range(1, 65)],
        "timers": [[signal.getitimer(it) for it in range(3)], text("/proc/self/timers"), fetched(32, 224, posix_timer, ...).hex()],
        "processes": [it for it in os.listdir("/proc") if it.isdigit()],
        "threads": [len(os.listdir("/proc/self/task")), describe_thread(), pool.submit(describe_thread).result()],
        "process": [os.getcwd(), os.getpgrp(), os.getsid(0), [resource.getrlimit(it) for it in range(16)]],
        "settings": [text(f"/proc/self/{name}") for name in ["oom_score_adj", "coredump_filter", "cmdline", "environ"]],
    }  # fmt: skip


def scramble(seed):
    """Makes a few system calls. Most are plausible, and the others have any number and any arguments."""
    rng = random.Random(seed)
    pick = rng.choice
    new_fds = [os.open("/tmp/new", os.O_RDWR | os.O_CREAT), *os.pipe2(os.O_NONBLOCK)]

    def fd():
        return pick(pick([old_fds, old_fds, new_fds]))

    def page():
        return arena + PAGE * rng.randrange(4 * PAGES - 8)

    def size():
        return PAGE * rng.randrange(1, 8)

    def path():
        return pick([*SCRATCH, "/tmp/old", "/tmp/old"]).encode() + pick(
            [b"", b"/file", b"/link", b"/a", b"/a/b"]
        )

    def data():
        return rng.randbytes(256)

    def small():
        return rng.randrange(16)

    def anything():
        return pick([fd, fd, page, size, path, data, small, small, small, lambda: 0, lambda: -1])()

    def on_pool(*arguments):
        return pool.submit(call, *arguments).result()

    loopback = struct.pack("=H2B4B8x", socket.AF_INET, 0x1B, pick([0x59, 0x5A, 0x5B]), 127, 0, 0, 1)
    plausible = [
        # getrandom writes to memory, and fails where an ordinary write would crash.
        lambda: call(318, pick([page(), page(), shared, of_file]), size(), 0),
        lambda: call(11, page(), size()),
        lambda: call(10, page(), size(), pick([0, 1, 3, 7])),
        lambda: call(28, page(), size(), pick([4, 4, 8, 10, 14, 16, 18, 21])),
        lambda: call(25, page(), size(), size(), pick([0, 1, 3]), page()),
        lambda: new_mapping(small() + 1, pick([0x22, 0x21, 0x32]), at=page()),
        lambda: call(12, call(12, 0) + size()),
        lambda: call(0, fd(), data(), small()),
        lambda: call(1, fd(), data(), pick([1, 8, 200])),
        lambda: call(8, fd(), small(), 0),
        lambda: call(77, fd(), size()),
        lambda: call(73, fd(), pick([5, 6, 8])),
        lambda: call(72, fd(), pick([0, 2, 4]), pick([0, 1, os.O_APPEND | os.O_NONBLOCK])),
        lambda: call(72, fd(), pick([6, 37]), struct.pack("hhqqi4x", 1, 0, small(), small(), 0)),
        lambda: call(91, fd(), rng.randrange(0o777)),
        lambda: call(280, fd(), 0, words(small(), 0, small(), 0), 0),
        lambda: call(
            233,
            poller.fileno(),
            pick([1, 2, 3]),
            fd(),
            struct.pack("=Iq", pick([1, 4, 1 << 31 | 1]), small()),
        ),
        lambda: poller.poll(0),
        lambda: call(286, timer, 0, words(small(), 0, 9999, 0), 0),
        lambda: call(289, signals, data(), 8, 0),
        lambda: call(44, pick([fd(), call(41, 2, 2, 0)]), data(), small(), 0, loopback, 16),
        lambda: call(42, call(41, 2, 1 | os.O_NONBLOCK, 0), loopback, 16),
        lambda: call(2, path(), os.O_RDWR | os.O_CREAT | pick([0, os.O_TRUNC]), 0o600),
        lambda: call(pick([83, 90]), path(), rng.randrange(0o777)),
        lambda: call(pick([82, 86, 88]), path(), path()),
        lambda: call(pick([80, 84, 87]), path()),
        lambda: call(95, rng.randrange(0o777)),
        lambda: call(13, rng.randrange(1, 65), words(pick([0, 1]), 0, 0, small()), 0, 8),
        lambda: on_pool(14, 0, words(rng.getrandbits(31)), 0, 8),
        lambda: on_pool(131, words(page(), 0, 8 * PAGE), 0),
        lambda: call(38, rng.randrange(3), words(small(), 0, 9999, 0), 0),
        lambda: call(223, posix_timer, 0, words(small(), 0, 9999, 0), 0),
        lambda: threading.Thread(target=threading.Event().wait).start(),
    ]

    def run():
        for _ in range(rng.randrange(1, 12)):
            with suppress(OSError):
                pick(plausible)()
        for _ in range(pick([0, 0, 1, 3])):
            pick([call, on_pool])(rng.randrange(335), *(anything() for _ in range(6)))

    # A call may never return.
    (thread := threading.Thread(target=run)).start()
    thread.join(0.2)
