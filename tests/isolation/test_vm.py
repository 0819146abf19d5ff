"""Runs tests on the oldest kernel that ppce supports, with cgroup v2 and KVM: see qemu.py."""

import xml.etree.ElementTree as tree
from contextlib import ExitStack

import pytest
from qemu import ACCOUNTS, machine, pytest_in

# One or two tests for each thing that depends on the kernel. Emulation is slow, so few run under both accounts.
NAMESPACES = (
    "tests/isolation/test_sandbox.py::test_it_has_namespaces_of_its_own_and_no_privilege[cold-as oneself]"
)
SELECTION = {
    "root": [
        "tests/vm",
        NAMESPACES,
        "tests/isolation/test_rewind.py::test_the_label_the_cache_and_the_logged_reads_are_forgotten[shared]",
        "tests/isolation/test_files.py::test_writing_follows_the_write_rule_up_to_the_close",
        "tests/isolation/test_copy_objects.py::test_a_copy_has_no_way_to_its_template_or_to_ppce",
        "tests/isolation/test_copy_objects.py::test_timers_watches_and_unread_messages_are_as_the_template_left_them",
        "tests/isolation/test_app_settings.py::test_an_out_of_memory_kill_is_reported_to_the_user_and_the_operator[shared]",
    ],
    "user": [
        "tests/vm/test_kvm.py::test_this_is_the_oldest_kernel_with_cgroup_v2_and_kvm",
        "tests/vm/test_kvm.py::test_each_request_gets_a_virtual_machine_of_its_own[0]",
        NAMESPACES,
        "tests/isolation/test_sandbox.py::test_seccomp_allows_only_what_is_listed[cold-as oneself]",
        "tests/isolation/test_sandbox.py::test_landlock_stands_behind_the_mounts[copy-as oneself]",
        "tests/isolation/test_sandbox.py::test_an_instance_that_passes_its_memory_ends_alone",
        "tests/isolation/test_sandbox.py::test_a_fork_bomb_stops_at_the_process_limit[cold-as oneself]",
        "tests/isolation/test_sandbox.py::test_cpu_is_limited[cold]",
        "tests/isolation/test_lifetimes.py::test_nothing_outlives_a_killed_server",
        "tests/isolation/test_copy_objects.py::test_descriptors_and_files_are_as_the_template_left_them",
        "tests/isolation/test_app_settings.py::test_runtimes_see_the_limits",
        "tests/isolation/test_app_settings.py::test_each_instance_of_a_writable_app_has_its_own_layer",
        "tests/isolation/test_images.py::test_what_one_instance_writes_no_other_sees",
        "tests/isolation/test_rewind_state.py::test_no_place_keeps_a_marker_for_the_next_request",
        "tests/net/test_private_relay.py::test_it_needs_no_root_and_leaves_nothing_behind",
    ],
}


@pytest.fixture(scope="module")
def reports(binary, guest, hvt, tmp_path_factory):
    """Both machines run at once."""
    with ExitStack() as stack:
        jobs = {account: tmp_path_factory.mktemp(account) for account in ACCOUNTS}
        started = []
        for account, job in jobs.items():
            console = stack.enter_context(open(job / "console", "w"))
            started.append(
                stack.enter_context(
                    machine(job, account, pytest_in(job, binary, SELECTION[account]), console)
                )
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
