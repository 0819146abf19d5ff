"""hvt unikernels on real KVM. These run only in the virtual machine of qemu.py."""

import os
import random
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from clinic import ALL
from harness import IS_ROOT, ORDINARY, alive, hello, need, program, until
from rewinding import REWIND, WATCHED, with_outcome

FORBIDDEN, FAULT, INVALID = 128 + signal.SIGSYS, 128 + signal.SIGSEGV, 2
SMALL = {"memory": "16M"}
DEEDS = {
    (FORBIDDEN, "an address that it may not use"): """block_outside block_straddles_the_end result_in_text
        result_in_boot_info print_past_the_end print_wraps_round print_page_tables send_past_the_end
        receive_into_text read_disk_into_text read_disk_past_memory write_disk_from_outside""",
    (FORBIDDEN, "no hypercall"): "unknown_call narrow_call read_port",
    (FORBIDDEN, "halted"): "halt",
    (FAULT, "did not handle"): "write_boot_info write_page_tables",
    (FAULT, "read-only"): "own_tables_text",
    (FAULT, "outside its memory"): "own_tables_outside",
    (INVALID, "trying"): """write_past_disk write_across_its_end offset_wraps_round part_of_a_block
        disk_as_net net_as_disk handle_zero handle_too_high""",
    (0, "trying"): "own_tables two_blocks sleep can_nest sees_kvm",
}


def descriptors(pid):
    return sorted(re.sub(r":?\[\d+\]", "", os.readlink(path)) for path in Path(f"/proc/{pid}/fd").iterdir())


def test_this_is_the_oldest_kernel_with_cgroup_v2_and_kvm(ppce):
    rows = {row["name"]: row for row in ppce.listing("doctor")}
    assert os.uname().release.startswith("6.1.")
    # The kernel's default limit on inotify is low.
    assert [name for name, row in rows.items() if not row["ok"]] == ["inotify"]
    assert "virtual machine" in rows["kvm"]["detail"] and "v2" in rows["memory"]["detail"]


@pytest.mark.parametrize("spares", [0, 2])
def test_each_request_gets_a_virtual_machine_of_its_own(ppce, spares):
    ppce.serve({"app": hello(isolation="vm", per="request", spares=spares), "own": hello(isolation="vm")})
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda user: ppce.ask("app", user=user), ["alice", "bob"] * 5))
    assert {answer.text for answer in answers} == {"hello 1"}
    assert len({answer.instance for answer in answers}) == 10
    assert [ppce.ask("own", user=it).text[-1] for it in ["alice", "alice", "bob"]] == ["1", "2", "1"]
    until(lambda: len(ppce.ps(app="app")) == spares)
    assert "each a virtual machine" in ppce.run("check").stdout


def test_the_process_round_a_machine_is_confined(ppce, hvt):
    need(IS_ROOT, "root, to look into a tender")
    ppce.serve({"app": {"unikernel": hvt("hello"), "cpu": 0.5}, "plain": hello()})
    assert ppce.ask("app").text == ppce.ask("plain").text == "hello 1"
    [[machine], [plain]] = ([row["pid"] for row in ppce.ps(app=app)] for app in ["app", "plain"])
    status = dict(line.split(":\t", 1) for line in Path(f"/proc/{machine}/status").read_text().splitlines())
    assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapEff"], 16)) == ("2", "1", 0)
    assert "0" not in status["Uid"].split()
    assert {*descriptors(machine)} == {"/dev/null", "socket", "anon_inode:kvm-vcpu:0"}
    assert "kvm" not in str(descriptors(plain))
    assert not re.search(r"x[ps] .*unikernel", Path(f"/proc/{machine}/maps").read_text())
    group = Path(f"/proc/{machine}/cgroup").read_text().strip().removeprefix("0::")
    assert Path(f"/sys/fs/cgroup{group}/cpu.max").read_text() == "50000 100000\n"


@pytest.mark.parametrize(
    ("name", "status"),
    [(name, FAULT) for name in ["fork", "write_text", "run_heap", "zero_page", "past_memory"]]
    + [("out_of_memory", 255)],
)
def test_a_misbehaving_guest_is_stopped(ppce, hvt, name, status):
    assert ppce.run("boot", hvt(name), "--mem", 16, status=status).stdout.startswith("trying\n")


def test_a_guest_in_ring_zero_gets_no_further_than_its_memory_and_devices(ppce, hvt):
    (disk := ppce.folder / "disk").write_bytes(bytes(4096))
    boot = f"{ppce.binary} boot {hvt('ring_zero')} --mem 16 --block disk={disk} --net service=tap0"
    names = " ".join(" ".join(DEEDS.values()).split())
    script = f"""ip tuntap add tap0 mode tap
        for deed in {names}; do {boot} -- $deed; echo "$deed ended with $?"; done"""
    command = [program("unshare"), "--net", *["--map-root-user"] * (not IS_ROOT), "sh", "-c", script]
    report = subprocess.check_output(command, errors="replace")
    ends = re.findall(r"(trying\n.*\n?)^(\w+) ended with (\d+)", report, re.MULTILINE)
    ends = {deed: (int(status), said) for said, deed, status in ends}
    assert not [
        (deed, ends[deed])
        for (status, why), deeds in DEEDS.items()
        for deed in deeds.split()
        if ends[deed][0] != status or why not in ends[deed][1]
    ]
    assert disk.read_bytes() == bytes(4096)


def test_boot_attaches_blocks_and_passes_on_arguments_and_status(ppce, hvt):
    for memory in [3, 4096]:
        (disk := ppce.folder / "disk").write_bytes(b"a" * 512 + bytes(3584))
        ppce.run("boot", hvt("block_copy"), "--mem", memory, "--block", "disk=disk", "--", 42, status=42)
        assert disk.read_bytes()[3584:] == b"a" * 512


def test_a_guest_that_spins_floods_or_panics_ends_alone(ppce, hvt):
    flood = {"unikernel": hvt("flood"), "start_timeout": "3s", **SMALL}
    ppce.serve({"moody": {"unikernel": hvt("moody"), **SMALL}, "flood": flood, "app": hello(isolation="vm")})
    ppce.ask("moody")
    spinning = ppce.send("moody", "/spin")
    with ThreadPoolExecutor() as pool:
        flood = pool.submit(ppce.ask, "flood")
        assert [ppce.ask("app").text for _ in range(3)] == ["hello 1", "hello 2", "hello 3"]
        assert flood.result().status == 504
    instance = ppce.ask("moody", user="bob").instance
    assert ppce.ask("moody", "/panic", "bob").status == 502
    until(lambda: "as asked" in ppce.run("logs", instance).stdout)
    [row] = ppce.ps(user="alice", app="moody")
    ppce.run("stop", row["id"])
    assert not alive(row["pid"]) and spinning.recv(12) == b"HTTP/1.1 502"
    assert ppce.ask("app").text == "hello 4"


def test_it_has_the_same_link_clock_randomness_and_private_disk(ppce, hvt):
    (disk := ppce.folder / "disk").write_bytes(bytes([10] * 512))
    apps = {name: {"unikernel": hvt(name)} for name in ["moody", "notes"]}
    raw = hello(isolation="vm", tcp="127.0.0.1:0", allow=["anyone"])
    ppce.serve({**apps, "app": {"unikernel": hvt("block_counter"), "blocks": {"disk": "disk"}}, "raw": raw})
    body = random.Random(1).randbytes(500_000)
    assert ppce.ask("moody", method="POST", body=body).body == body
    [hers], [his] = (ppce.ask("notes", "/", it, "POST", b"1").json["notes"] for it in ["alice", "bob"])
    assert abs(hers["at"] - time.time()) < 60 and hers["id"] != his["id"]
    assert [ppce.ask("app", user=user).text for user in ["alice", "alice", "bob"]] == ["11", "12", "11"]
    assert disk.read_bytes() == bytes([10] * 512)
    with socket.create_connection(ppce.address_of("raw")) as client:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert client.makefile("rb").read().endswith(b"hello 1")


def test_a_rewound_machine_has_nothing_of_the_last_request(ppce, hvt):
    (ppce.folder / "disk").write_bytes(bytes(1024))
    hoarder = {"unikernel": hvt("hoarder"), "blocks": {"disk": "disk"}, **SMALL}
    ppce.serve({"app": hoarder | REWIND, "kept": hoarder}, **WATCHED)
    places = "data zeros heap stack disk sse x87 mmx cr2 cr8 dr0 gs "
    assert [ppce.ask("kept").text for _ in range(2)] == ["", places]
    assert [with_outcome(ppce, lambda: ppce.ask("app").text) for _ in range(4)] == [("", "rewound")] * 4
    assert [ppce.ask(app, "/lstar").status for app in ["kept", "app"]] == [200, 502]


def test_its_label_follows_what_it_reads(clinic, hvt):
    clinic.open({"app": {"unikernel": hvt("relay"), **ALL}})
    assert clinic.label() == [] and clinic.read("sessions/bob/one").status == 403
    assert clinic.read("sessions/alice/one").text == "secret of sessions/alice"
    assert clinic.label() == ["internal", "training:alice"] and clinic.put("reports/x", "").status == 403


def test_an_account_that_may_not_open_kvm_is_told_so(install):
    need(IS_ROOT, "root, to be another user")
    ppce = install(ORDINARY + 1).serve({"app": hello(isolation="vm"), "plain": hello()})
    assert (ppce.ask("app").status, ppce.ask("plain").status) == (502, 200)
    assert "cannot open /dev/kvm" in ppce.log() and "usermod" in ppce.finding("kvm")["remedy"]
