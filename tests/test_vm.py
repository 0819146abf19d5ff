"""Runs tests on the oldest kernel that ppce supports, with cgroup v2 and KVM: see qemu.py."""

import xml.etree.ElementTree as tree
from contextlib import ExitStack

import pytest
from qemu import ACCOUNTS, machine, pytest_in

SELECTION = ["tests/vm"]


@pytest.fixture(scope="module")
def reports(binary, guest, hvt, tmp_path_factory):
    """Both machines run at once."""
    with ExitStack() as stack:
        jobs = {account: tmp_path_factory.mktemp(account) for account in ACCOUNTS}
        started = []
        for account, job in jobs.items():
            console = stack.enter_context(open(job / "console", "w"))
            started.append(
                stack.enter_context(machine(job, account, pytest_in(job, binary, SELECTION), console))
            )
        for qemu in started:
            qemu.wait()
    return jobs


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("account", ACCOUNTS)
def test_on_linux_6_1_with_cgroup_v2_and_kvm(reports, account):
    print((reports[account] / "console").read_text(errors="replace"))
    cases = list(tree.parse(reports[account] / "report.xml").iter("testcase"))
    assert not [case.get("name") for case in cases if {"failure", "error"} & {it.tag for it in case}]
    skipped = [it.get("message") for case in cases for it in case.iter("skipped")]
    assert all(account == "user" and "it needs root" in why for why in skipped), skipped
    assert len(cases) - len(skipped) > 10
