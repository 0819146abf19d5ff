"""`ppce bench` and `ppce plan`. How true their figures are is for bench/ to show."""

import json
import signal
import subprocess

import pytest
from control.test_portal_pages import check
from harness import alive, copied, descendants, hello, probe, until

QUICK = ["--duration", "200ms"]


def report(ppce, command, *flags):
    [printed] = ppce.listing(command, "app", *QUICK, *flags)
    assert json.loads((ppce.folder / f"{command}-app.json").read_text()) == [printed]
    return printed


def look_at(ppce, page, command, charts):
    page.goto((ppce.folder / f"{command}-app.html").as_uri())
    assert page.locator("svg").count() == charts
    check(page, command)


def test_bench_tells_the_kinds_of_start_apart_and_leaves_the_installation_alone(ppce, new_page):
    slow = probe(command=["/usr/bin/python3", "probe.py"], env={"DELAY": "0.3"}, allow=["role:medic"])
    ppce.serve({"app": slow}, tls={"self_signed": True}, metrics={"listen": "127.0.0.1:0"})
    found = report(ppce, "bench", "--path", "POST /echo?sleep=0.01 {user}", "--connections", 4)
    starts = {it["kind"]: it for it in found["starts"]}
    assert list(starts) == ["cold", "prepared", "spare", "cloned", "warm"], found["notes"]
    # These bounds follow from the app's own sleeps, on any machine.
    assert all(starts[it]["latency"]["median_ms"] > 300 for it in ["cold", "prepared"])
    assert all(it["latency"]["median_ms"] > 10 and it["memory_bytes"] > 1 << 19 for it in starts.values())
    assert 0 < found["throughput"] <= 400 and not any(it["failed"] for it in found["load"])
    assert ppce.ps() == [] and len(ppce.listing("user", "list")) == 2
    look_at(ppce, new_page(), "bench", 4)


def test_plan_fits_and_advises(ppce, new_page):
    ppce.configure({"app": hello(per="class")})
    found = report(ppce, "plan", "--users", 10**8, "--rate", 10**8, "--cores", 10**5, "--memory", "100GiB")
    assert [it["count"] for it in found["by_replicas"]["points"]] == [1, 2, 3, 4, 6, 8]
    assert [it["per"] for it in found["choices"]] == ["request", "user", "class"]
    assert all(it["obstacle"] and "cores" in it["extrapolated"] for it in found["choices"][:2])
    assert found["advice"] == "class"
    assert any("busy cores" in it and "clone" not in it for it in found["notes"])
    look_at(ppce, new_page(), "plan", 2)


def test_the_table_says_what_an_app_cannot_have(ppce):
    ppce.configure({"app": hello(per="request")})
    done = ppce.run("bench", "app", *QUICK, "--out", "new/folder")
    assert "There is no cloned start" in done.stdout and "MEDIAN" in done.stdout and "[1/" in done.stderr
    assert "has ended" not in done.stderr
    assert (ppce.folder / "new/folder/bench-app.html").exists()


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["bench", "ap"], 2, 'did you mean "app"'),
        (["bench", "outside"], 2, "`backends`"),
        (["leaktest", "outside"], 2, "`backends`"),
        (["bench", "app", "--out", "ppce.toml"], 2, "cannot write to"),
        (["bench", "app", "--duration", "0s"], 2, "duration"),
        (["plan", "app", "--rate", "NaN"], 2, "above 0"),
        (["plan", "app", "--path", "/?status=404"], 1, "status 404"),
    ],
)
def test_what_cannot_be_measured_gives_no_figure(ppce, words, status, cause):
    ppce.configure({"app": probe(), "outside": {"backends": []}})
    done = ppce.run(*words, status=status)
    assert cause in done.stderr and done.stdout == "" and not list(ppce.folder.glob("*.json"))


def test_an_interrupted_measurement_leaves_nothing(ppce):
    ppce.configure({"app": hello()})
    ppce.environment["TMPDIR"] = str(ppce.folder / "apps")
    command = [ppce.binary, "bench", "app", "--duration", "1h"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, **ppce.options()) as process:
        started = until(lambda: descendants(process.pid))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 1 and "interrupted" in process.stderr.read()
    until(lambda: not any(map(alive, started)))
    assert not list(ppce.folder.glob("apps/ppce-trial-*"))


def test_bench_says_how_often_a_rewind_falls_back_and_why(ppce):
    ppce.configure({"app": copied(per="request", rewind=True)})
    rewinds = report(ppce, "bench", "--connections", 2)["rewinds"]
    assert rewinds["rewound"] > sum(it["count"] for it in rewinds["fallbacks"])
    text = ppce.run("bench", "app", *QUICK, "--path", "POST /run import os; os.system('true')").stdout
    assert (
        "0 of " in text
        and "because the app started a process or executed a program (`child_process`)" in text
    )
