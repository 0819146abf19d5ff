"""h2spec and the Autobahn suite. Their programs, `h2spec` and `wstest`, must be on PATH."""

import json
import subprocess
import xml.etree.ElementTree as tree
from pathlib import Path

import pytest
from harness import free_port, program, running

pytestmark = [pytest.mark.both_relays, pytest.mark.timeout(3600)]


def test_h2spec(ppce):
    ppce.serve(
        {"app": {"unikernel": "builtin:hello", "allow": ["anyone"], "per": "class", "host": "localhost"}},
        domain="ppce.localhost",
        tls={"self_signed": True},
    )
    report = ppce.folder / "report.xml"
    command = [
        program("h2spec"),
        "--tls",
        "--insecure",
        "--host=localhost",
        f"--port={ppce.port}",
        "--strict",
        f"--junit-report={report}",
    ]
    subprocess.run(command, check=False)
    cases = list(tree.parse(report).iter("testcase"))
    failed = {
        f"{it.get('package')} {it.get('classname')}"
        for it in cases
        if it.find("error") is not None or it.find("failure") is not None
    }
    assert len(cases) > 140 and failed == set()


def test_autobahn_gives_the_same_results_as_directly(ppce, packages):
    app = {"command": ["/usr/bin/python3", "sockets.py"], "dir": "apps", "mounts": [packages[0]]}
    environment = {"PYTHONPATH": str(packages[0]), "PLAIN": "1"}
    ppce.serve(
        {
            "app": {
                **app,
                "env": environment,
                "allow": ["anyone"],
                "per": "class",
                "host": "localhost",
                "memory": "2GiB",
            }
        },
        domain="ppce.localhost",
    )
    port = free_port()
    servers = [
        {"agent": agent, "url": f"ws://localhost:{it}"}
        for agent, it in [("direct", port), ("ppce", ppce.port)]
    ]
    # The cases on compression take most of the time, so the second relay gets one size of message of each.
    sizes = [f"{part}.*.{size}" for part in [12, 13] for size in range(2, 19) if ppce.relay == "private"]
    (ppce.folder / "spec.json").write_text(
        json.dumps({"outdir": "reports", "servers": servers, "cases": ["*"], "exclude-cases": sizes})
    )
    with running(
        app["command"],
        port,
        cwd=ppce.folder / "apps",
        env={**environment, "PORT": str(port)},
        stderr=subprocess.DEVNULL,
    ):
        subprocess.run(
            [program("wstest"), "-m", "fuzzingclient", "-s", "spec.json"],
            cwd=ppce.folder,
            check=True,
            stdout=subprocess.DEVNULL,
        )
    index = json.loads(Path(ppce.folder, "reports/index.json").read_text())
    # Whether this server echoes a good frame before it fails on a bad one is a race, also directly.
    direct, through = (
        {
            case: (it["behavior"].replace("NON-STRICT", "OK"), it["behaviorClose"])
            for case, it in index[agent].items()
        }
        for agent in ["direct", "ppce"]
    )
    print(len(direct), "cases")
    assert len(direct) > 300 and through == direct
