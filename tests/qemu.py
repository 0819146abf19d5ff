"""A virtual machine with Debian's Linux 6.1, cgroup v2 and real KVM, which QEMU emulates in software.

It has no network, and sees the host's /usr, /etc and the checkout read-only. To run tests in it:

    .tools/venv/bin/python tests/qemu.py root|user [pytest's arguments]
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import ORDINARY, ROOT, need, program

KERNEL = ROOT / ".tools/kernel"
ACCOUNTS = {"root": 0, "user": ORDINARY}


def pytest_in(job, binary, arguments):
    """The script that runs pytest inside, and leaves its report in the job's folder."""
    shutil.copy(binary, job / "ppce")
    variables = (
        "PATH=/usr/local/bin:/usr/bin:/usr/sbin HOME=/tmp LANG=C.UTF-8 PYTHONDONTWRITEBYTECODE=1 "
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PPCE_BINARY=/job/ppce PPCE_TEST_VM=/sys/fs/cgroup/given"
    )
    options = "-p pytest_timeout -p no:cacheprovider --color=no --timeout=900 --junitxml=/job/report.xml"
    pytest = shlex.join([str(ROOT / ".tools/venv/bin/pytest"), *options.split(), *arguments])
    return f"cd {shlex.quote(str(ROOT))} && env -i {variables} {pytest}"


@contextmanager
def machine(job, account, script, output=None, cores=1):
    """Gives the process of a machine that runs `script` and then turns itself off. `job` is its /job."""
    need(KERNEL.exists(), "Debian 12's kernel, which scripts/install-tools unpacks there")
    shares = {f"share{n}": folder for n, folder in enumerate([Path("/usr"), Path("/etc"), ROOT])}
    (job / "shares").write_text("".join(f"{tag} {folder}\n" for tag, folder in shares.items()))
    (job / "account").write_text(f"{ACCOUNTS[account]}\n")
    (job / "run").write_text(script)
    (job / "report.xml").touch()
    (job / "report.xml").chmod(0o666)
    job.chmod(0o755)

    def share(tag, folder, *more):
        options = [f"path={str(folder).replace(',', ',,')}", f"mount_tag={tag}", "security_model=none"]
        return ["-virtfs", ",".join(["local", *options, "multidevs=remap", *more])]

    command = [
        program("qemu-system-x86_64"),
        # With SMAP, QEMU 7.2 faults on the `iretq` by which a copy's threads resume.
        *f"-accel tcg -cpu max,la57=off,smap=off -smp {cores} -m 3G -no-reboot -nodefaults -display none".split(),
        *["-serial", "stdio", "-kernel", next(KERNEL.glob("vmlinuz-*")), "-initrd", initramfs(job)],
        # Defences against speculation do nothing in an emulator but slow it.
        *["-append", "console=ttyS0 quiet panic=-1 mitigations=off"],
        *share("job", job),
        *(word for tag, folder in shares.items() for word in share(tag, folder, "readonly=on")),
    ]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as qemu:
        try:
            yield qemu
        finally:
            qemu.kill()


def initramfs(job):
    (folder := job / "initramfs").mkdir()
    for file in [*KERNEL.glob("*.ko"), program("busybox"), ROOT / "tests/vm/init", ROOT / "tests/vm/modules"]:
        shutil.copy(file, folder)
    names = "\n".join(os.listdir(folder)).encode()
    command = [program("cpio"), "--create", "--quiet", "--format=newc", "--owner=0:0", "-O", job / "initrd"]
    subprocess.run(command, input=names, cwd=folder, check=True)
    return job / "initrd"


def main(account, *arguments):
    with tempfile.TemporaryDirectory(prefix="ppce-vm-") as folder:
        job, binary = Path(folder), os.environ.get("PPCE_BINARY", ROOT / "target/release/ppce")
        script = pytest_in(job, binary, arguments) + " && echo passed >/job/report.xml"
        with machine(job, account, script) as qemu:
            qemu.wait()
        return int((job / "report.xml").read_text() != "passed\n")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:2] in (["root"], ["user"]) else __doc__)
