"""What an app can and cannot do from inside its sandbox."""

import errno
import fcntl
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import IS_ROOT, PROBE, Ppce, descendants, need, probe, program, until

SYSCALL = """
libc = ctypes.CDLL(None, use_errno=True)
def call(*words):
    return 0 if libc.syscall(*map(ctypes.c_long, [*words, 0, 0, 0, 0, 0])) >= 0 else ctypes.get_errno()
"""


@pytest.fixture(params=["cold", "copy"], autouse=True)
def start(request, monkeypatch):
    """A copy has every wall that a cold instance has."""
    if request.param == "copy":
        monkeypatch.setattr(Ppce, "extra", {"clone": True, "accept_repeated_random": True})


def failing(code):
    return {"errno": code}


def test_it_has_namespaces_of_its_own_and_no_privilege(either):
    ppce = either.serve({"app": probe()})
    kinds = ["user", "pid", "mnt", "net", "ipc", "uts"]
    code = f"result = [os.readlink('/proc/self/ns/' + kind) for kind in {kinds}]"
    ours = [os.readlink(f"/proc/self/ns/{kind}") for kind in kinds]
    assert len({*ours, *ppce.inside(code), *ppce.inside(code, "bob")}) == 3 * len(kinds)
    for pid in descendants(ppce.ps(user="alice")[0]["pid"]):
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        assert [int(status[f"Cap{name}"], 16) for name in ["Inh", "Prm", "Eff", "Bnd", "Amb"]] == [0] * 5
        assert int(status["NoNewPrivs"]) == 1 and "0" not in (status["Uid"] + status["Gid"]).split()
    assert ppce.inside("result = sorted(name for name in os.listdir('/proc') if name.isdigit())") == [
        "1",
        "2",
    ]


def test_it_inherits_no_descriptor_or_variable(either):
    ppce = either.serve({"app": probe(env={"OWN": "at {port}"}, port=80)})
    variables = ppce.inside("result = dict(os.environ)")
    assert variables["OWN"] == "at 80" and "SERVER_SECRET" not in variables
    # Its three streams, its listener, this request and the listing.
    until(lambda: ppce.inside("result = len(os.listdir('/proc/self/fd'))") == 6)
    assert (
        ppce.inside("open('/proc/1/mem')")
        == ppce.inside("os.readlink('/proc/1/fd/3')")
        == failing(errno.EACCES)
    )


def test_its_root_is_minimal_and_read_only(either):
    ppce = either.serve({"app": probe()})
    (ppce.folder / "apps").chmod(0o777)
    assert set(ppce.inside("result = os.listdir('/')")) <= {
        "bin",
        "dev",
        "etc",
        "lib",
        "lib32",
        "lib64",
        "ppce",
        "proc",
        "sbin",
        "sys",
        "tmp",
        "usr",
    }
    assert ppce.inside("open('/etc/shadow')") == failing(errno.ENOENT)
    for folder in ["/", "/usr/", "/etc/", "/dev/", ""]:
        assert ppce.inside(f"open('{folder}new', 'w')") == failing(errno.EROFS)
    assert (
        ppce.inside(
            "result = subprocess.check_output(['sh', '-c', 'echo x >/dev/stderr; whoami'], text=True)"
        )
        == "app\n"
    )
    assert ppce.inside("result = os.ttyname(os.openpty()[1])") == "/dev/pts/0"


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm", "/ppce/home"])
def test_its_scratch_folders_are_private_and_limited(either, folder):
    ppce = either.serve({"app": probe(scratch="8M")})
    assert ppce.inside(f"result = open('{folder}/mine', 'wb').write(bytes(7 << 20))") == 7 << 20
    assert ppce.inside(f"open('{folder}/more', 'wb').write(bytes(2 << 20))") == failing(errno.ENOSPC)
    assert ppce.inside(f"open('{folder}/mine')", "bob") == failing(errno.ENOENT)
    assert ppce.inside(f"[os.mkdir('{folder}/%d' % n) for n in range(9999)]", "bob") == failing(errno.ENOSPC)


def test_a_kept_home_is_hers_alone_and_survives_a_restart(either):
    ppce = either.serve({"app": probe(home=True), "other": probe(home=True)})
    listing = "result = os.listdir(os.environ['HOME'])"
    ppce.inside("open(os.environ['HOME'] + '/diary', 'w').close()")
    ppce.stop()
    ppce.start("serve")
    assert [ppce.inside(listing), ppce.inside(listing, "bob"), ppce.inside(listing, app="other")] == [
        ["diary"],
        [],
        [],
    ]


def test_seccomp_allows_only_what_is_listed(either):
    ppce = either.serve({"app": probe()})
    new_user = 0x10000000
    for words, expected in [
        ((39,), 0),  # getpid
        ((101,), errno.ENOSYS),  # ptrace
        ((250,), errno.ENOSYS),  # keyctl
        ((321,), errno.ENOSYS),  # bpf
        ((425,), errno.ENOSYS),  # io_uring_setup
        ((435,), errno.ENOSYS),  # clone3
        ((272, new_user), errno.EPERM),  # unshare
        ((56, new_user | 17), errno.EPERM),  # clone
        ((41, socket.AF_VSOCK, 1), errno.EAFNOSUPPORT),
        ((41, socket.AF_PACKET, 3), errno.EAFNOSUPPORT),
    ]:
        assert ppce.inside(f"{SYSCALL}result = call(*{[*map(int, words)]})") == expected, words


def test_landlock_stands_behind_the_mounts(either):
    ppce = either.serve({"app": probe()})
    # Landlock is asked first. Without it, the lack of a capability would give EPERM.
    assert ppce.inside("os.mknod('/tmp/device', 0o20600, os.makedev(1, 3))") == failing(errno.EACCES)
    if int(ppce.finding("landlock")["detail"].split()[-1]) >= 6:
        assert ppce.inside("os.kill(1, 0)") == failing(errno.EPERM)


def test_it_reaches_no_host_and_no_sibling(either):
    ppce = either.serve({"app": probe()})
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket(socket.AF_UNIX) as abstract:
        name = f"\0ppce-test-{os.getpid()}"
        abstract.bind(name)
        abstract.listen()
        ppce.inside("kept = socket.create_server(('127.0.0.1', 7000))", "bob")
        assert ppce.inside("socket.create_connection(('127.0.0.1', 7000))", "bob") is None
        for port in [listener.getsockname()[1], ppce.port, 7000]:
            assert ppce.inside(f"socket.create_connection(('127.0.0.1', {port}))") == failing(
                errno.ECONNREFUSED
            )
        assert ppce.inside(f"socket.socket(socket.AF_UNIX).connect({name!r})") == failing(errno.ECONNREFUSED)
    assert ppce.inside("result = [name for _, name in socket.if_nameindex()]") == ["lo"]


def test_the_state_and_the_file_are_hidden_even_under_dir(either):
    app = {"command": [*PROBE[:-1], "apps/probe.py"], "dir": "."}
    ppce = either.serve({"app": app}, state="apps/state")
    (ppce.folder / "link").symlink_to("apps/state")
    assert "probe.py" in ppce.inside("result = os.listdir('apps')")
    # Editors save by renaming a new file over the old.
    shutil.copy(ppce.folder / "ppce.toml", ppce.folder / "new")
    (ppce.folder / "new").rename(ppce.folder / "ppce.toml")
    for user in ["alice", "bob"]:
        for path in ["ppce.toml", "apps/state", "link/ppce.db"]:
            assert ppce.inside(f"os.stat('{path}')", user) == failing(errno.ENOENT)
    ppce.configure({"app": probe(mounts=["link/run"])}, state="apps/state")
    assert "no app may see" in ppce.run("check", status=2).stderr


def test_a_shared_folder_carries_no_connection_and_no_lock(either):
    shared, files = (
        either.folder / "shared",
        [either.folder / name for name in ["shared/file", "small", "large"]],
    )
    shared.mkdir()
    for path, size in zip(files, [1, 1, 1 << 20], strict=True):
        path.write_bytes(bytes(size))
    ppce = either.serve({"app": probe(mounts=["shared", "small", "large"])})
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(shared / "socket"))
        listener.listen()
        (shared / "socket").chmod(0o777)
        assert ppce.inside(f"socket.socket(socket.AF_UNIX).connect('{shared}/socket')") == failing(
            errno.ECONNREFUSED
        )
    for n, path in enumerate(files):
        lock = f"held{n} = open('{path}'); fcntl.flock(held{n}, fcntl.LOCK_EX | fcntl.LOCK_NB); result = len(held{n}.read())"
        assert ppce.inside(lock) == ppce.inside(lock, "bob") == path.stat().st_size
        assert ppce.inside(f"fcntl.flock(open('{path}'), fcntl.LOCK_EX | fcntl.LOCK_NB)") == failing(
            errno.EAGAIN
        )
        assert ppce.inside(f"open('{path}', 'a')") in (failing(errno.EROFS), failing(errno.EACCES))
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_roots_files_stay_shut_when_ppce_runs_as_root(ppce):
    need(IS_ROOT, "root")
    (ppce.folder / "apps/key").touch(0o640)
    ppce.folder.chmod(0o700)
    assert ppce.serve({"app": probe()}).inside("open('key')") == failing(errno.EACCES)


def test_odd_paths_can_be_mounted(either):
    odd = either.folder / "a, b:c\\d"
    odd.mkdir()
    (odd / "file").write_text("odd")
    (either.folder / "link").symlink_to(odd)
    ppce = either.serve({"app": probe(mounts=["link", "/etc/debian_version", "/etc/apt"])})
    assert ppce.inside(f"result = open('{ppce.folder}/link/file').read()") == "odd"
    assert (
        ppce.inside("result = [os.path.exists('/etc/' + it) for it in ['debian_version', 'apt', 'passwd']]")
        == [True] * 3
    )


def test_a_folder_with_mounts_under_it_can_be_shown(ppce):
    (ppce.folder / "apps/inner").mkdir()
    (ppce.folder / "apps/shut").mkdir(0o700)
    (ppce.folder / "apps/key").touch(0o600)
    (ppce.folder / "apps/gone").touch()
    ppce.configure({"app": probe()})
    ppce.add_user("alice")
    private = ["--mount"] if IS_ROOT else ["--map-root-user", "--mount"]
    script = 'mount -t tmpfs none apps/inner && echo mounted >apps/inner/file && exec "$@"'
    ppce.start("serve", wrapper=[program("unshare"), *private, "sh", "-c", script, "sh"])
    (ppce.folder / "apps/gone").unlink()
    assert ppce.inside("result = open('inner/file').read()") == "mounted\n"
    assert ppce.inside("result = [os.access(name, os.R_OK) for name in ['shut', 'key']]") == [not IS_ROOT] * 2


def test_an_interpreter_is_found_without_the_home_around_it(ppce):
    home = ppce.folder / "home"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "venv"], check=True)
    (home / "secret").write_text("x")
    (home / "venv/bin/tool").write_text(
        f"#!{home}/venv/bin/python\n" + (ppce.folder / "apps/probe.py").read_text()
    )
    (home / "venv/bin/tool").chmod(0o755)
    (home / ".local/bin").mkdir(parents=True)
    (home / ".local/bin/tool").symlink_to(home / "venv/bin/tool")
    (home / ".local/share").mkdir()
    ppce.environment |= {"HOME": str(home), "PATH": f"{home}/.local/bin:/usr/bin"}
    ppce.serve({"app": {"command": ["tool"]}})
    assert ppce.inside("import sys; result = sys.prefix") == str(home / "venv")
    assert ppce.inside(f"result = [sorted(os.listdir('{home}/' + it)) for it in ['', '.local']]") == [
        [".local", "venv"],
        ["bin"],
    ]


def test_a_fork_bomb_stops_at_the_process_limit(either):
    ppce = either.serve({"app": probe(processes=20)})
    bomb = "started = []\ntry:\n  while len(started) < 99: started.append(subprocess.Popen(['sleep', '99']))\nexcept OSError: pass\nresult = len(started)"
    assert 10 < ppce.inside(bomb) < 20 and 10 < ppce.inside(bomb, "bob") < 20


def test_an_instance_that_passes_its_memory_ends_alone(ppce):
    need(ppce.finding("memory")["ok"], "a memory cgroup")
    ppce.serve({"app": probe(memory="64M")})
    assert ppce.inside("result = len(b'x' * (20 << 20))", "bob") == 20 << 20
    assert ppce.ask("app", "/run", "alice", "POST", b"b'x' * (200 << 20)").status == 502
    until(lambda: [row["user"] for row in ppce.ps() if row["user"]] == ["bob"])


def test_cpu_is_limited(ppce):
    need(ppce.finding("cpu")["ok"], "a cpu cgroup")
    ppce.serve({"app": probe(cpu=0.2)})
    spin = "import time\nend, start = time.monotonic() + 2, time.process_time()\nwhile time.monotonic() < end: pass\nresult = time.process_time() - start"
    assert ppce.inside(spin) < 0.6


def test_without_cgroups_a_written_limit_is_refused_and_a_default_falls_back(unprivileged):
    unprivileged.delegated = False
    need(not unprivileged.finding("memory")["ok"], "a user without a memory cgroup")
    ppce = unprivileged.serve({"app": probe(), "strict": probe(memory="64M")})
    assert ppce.ask("strict").status == 502 and "Delegate=yes" in ppce.log()
    assert ppce.inside("import mmap; mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE)") == failing(errno.ENOMEM)


def test_output_is_bounded_and_stays_out_of_the_servers_log(ppce):
    ppce.serve({"app": probe()})
    ppce.inside("print('x' * 1_000_000); print('her \\x1b[2Jdiagnosis')")
    instance = ppce.ask("app").instance
    ppce.ask("app", "/run", "alice", "POST", b"import os; os._exit(7)")
    output = until(lambda: "status 7" in (text := ppce.run("logs", instance).stdout) and text)
    assert "diagnosis" in output and "\x1b" not in output and len(output) < 70_000
    assert "diagnosis" not in ppce.log() and "status 7" not in ppce.log()
