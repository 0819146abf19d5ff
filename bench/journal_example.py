"""The part that measures the example Django app with its database, rewound after each request."""

import os
import subprocess
import tomllib
from collections.abc import Iterator
from pathlib import Path

from copies import PREPARED, TOOLS
from notebooks import Browser
from peers import CORES
from report import Row
from rig import ROOT, Bench, Ppce, rates_in_turn
from sql_rig import as_owner, empty_server

EXAMPLE = ROOT / "examples/journal"
HOST = "db.bench.test"
PAGE = "/notes/1/"


def installed(bench: Bench, policy: str) -> Ppce:
    ppce = bench.ppce(0, policy)
    ppce.run("user", "import", str(EXAMPLE / "users.csv"))
    ppce.tokens = [ppce.run("token", "create", "alice").strip()]
    return ppce


def with_session(ppce: Ppce) -> list[str]:
    """The headers of a user whom Django has signed in already, as it would otherwise do in each request."""
    browser = Browser({"Authorization": f"Bearer {ppce.tokens[0]}"})
    if "Asthma" not in (page := browser.go(f"http://app.localhost:{ppce.port}{PAGE}")):
        raise RuntimeError(f"{PAGE} is not her note: {page}")
    [cookies] = browser.cookies.values()
    return [*ppce.headers(), f"Cookie: {'; '.join(cookies.values())}"]


def journal(bench: Bench) -> Iterator[Row]:
    policy, _, _ = (text := (EXAMPLE / "ppce.toml").read_text()).partition("[apps.journal]")
    app, secret = tomllib.loads(text)["apps"]["journal"], {"SECRET_KEY": "for the benchmark"}
    app |= {"command": [TOOLS / "gunicorn", *app["command"][1:]], "dir": EXAMPLE / "app", "env": secret}
    with empty_server(bench.folder / "journal") as server:
        manage: list[str | Path] = [TOOLS / "python", "-B", EXAMPLE / "app/manage.py"]
        for task in ["migrate", "add_demo_data"]:
            env = os.environ | secret | as_owner("127.0.0.1", server.port, "plain")
            subprocess.run([*manage, task, "--verbosity=0"], env=env, check=True)
        server.superuser.execute("CREATE DATABASE clinic OWNER owner TEMPLATE plain")
        ours = installed(bench, policy.replace("journal.url", str(server.url_file())))
        ours.run("db", "apply", "journal")
        peer = installed(bench, server.policy_as_service(HOST))
        shared = {key: app[key] for key in ["dir", "user_header"]} | {
            "command": [*app["command"], f"--workers={CORES}"],
            "env": secret | as_owner(HOST, server.port, "plain"),
        }
        with ours.serving(PREPARED, **app), peer.serving(0, uses=["clinic"], **shared):
            loads = [it.load(2 * CORES, PAGE, with_session(it)) for it in [ours, peer]]
            rewound, plain = rates_in_turn(bench, *loads)
    path = "The journal example, with an instance for each request"
    yield Row(path, f"{rewound:,.0f}", f"shared {plain:,.0f}", rewound / plain, 0.5, higher_is_better=True)
