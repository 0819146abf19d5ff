"""An installation with a policy about people's data, and ways to look at what it did."""

import json
import sqlite3
from contextlib import closing, contextmanager
from copy import deepcopy
from urllib.parse import quote

from harness import PASSWORD, Ppce

POLICY = {
    "compartments": {"tactics": {"read": ["role:trainer"]}},
    "categories": {
        "training": {
            "read": ["self", "relation:trainer", "role:medic", "role:researcher"],
            "purposes": {"care": "always", "research": "consent"},
        },
        "medical": {"read": ["self", "role:medic"]},
    },
    "collections": {
        "sessions": {"label": ["internal", "training"], "write": ["self", "relation:trainer", "role:medic"]},
        "injuries": {"label": ["internal", "medical"], "write": ["role:medic"]},
        "reports": {"label": ["internal"], "write": ["role:medic", "role:player"]},
        "plans": {"label": ["confidential", "tactics"], "write": ["role:trainer"]},
    },
    "emergency": {"allow": ["role:trainer"]},
}
USERS = """name,level,roles,trainer
alice,internal,player,tom
bob,internal,player,
tom,confidential,trainer,
mia,internal,medic,
rita,internal,researcher,
"""
READS = {"purpose": "care", "reads": list(POLICY["collections"])}
ALL = {**READS, "writes": READS["reads"]}
ABOUT = {"path": "/players/{person}", "category": "training"}
EACCES = {"errno": 13}


class Clinic(Ppce):
    def __init__(self, *given):
        super().__init__(*given)
        self.policy, self.apps = deepcopy(POLICY), {}

    def write(self, apps=None, **more):
        """Writes the configuration, with whatever has been changed in `policy` and `apps`."""
        self.apps |= apps or {}
        self.policy |= more
        self.configure(self.apps, **self.policy)
        return self

    def fill(self, apps=None, **more):
        self.write(apps, **more).run("user", "import", "-", stdin=USERS)
        for name in [line.split(",")[0] for line in USERS.splitlines()[1:]]:
            self.renew_token(name)
        folders = [f"{kind}/{name}" for kind in ["sessions", "injuries"] for name in ["alice", "bob"]]
        self.load({f"{folder}/one": f"secret of {folder}" for folder in [*folders, "reports", "plans"]})
        return self

    def open(self, apps, **more):
        return self.fill(apps, **more).start("serve")

    def staffed(self, apps, **more):
        """Serves, with an admin and an auditor who have no other role."""
        self.fill(apps, **more)
        self.add_user("ada", "--role", "admin")
        self.add_user("aud", "--role", "auditor")
        return self.start("serve")

    def set_password(self, name):
        self.run("user", "set", name, "--password-stdin", stdin=PASSWORD)
        self.renew_token(name)
        return self

    def load(self, records):
        lines = (json.dumps({"address": address, "body": body}) for address, body in records.items())
        self.run("data", "import", "-", "--replace", stdin="\n".join(lines))

    def get(self, address):
        return self.run("data", "get", address).stdout

    def addresses(self, *start):
        return [row["address"] for row in self.listing("data", "list", *start)]

    def api(self, path, user="alice", method="GET", body=None, headers=None, app="app", under="", over=None):
        """Has a relay app make a request to its instance API."""
        return self.ask(app, f"{under}/relay{path}", user, method, body, headers, over)

    def read(self, address, user="alice", **more):
        return self.api(f"/data/{quote(address)}", user, **more)

    def put(self, address, body, user="alice", **more):
        return self.api(f"/data/{quote(address)}", user, "PUT", body, **more)

    def label(self, user="alice", **more):
        return self.api("/whoami", user, **more).json["label"]

    def entries(self, *flags, **wanted):
        return [row for row in self.listing("audit", "list", *flags) if wanted.items() <= row.items()]

    def trail(self, person, query="", **wanted):
        rows = self.ask(None, f"/api/v1/me/trail{query}", person).json
        return [row for row in rows if wanted.items() <= row.items()]

    def declare(self, user, person, reason="collapsed on the pitch"):
        return self.portal("/me/emergencies", user, "POST", {"person": person, "reason": reason})

    @contextmanager
    def write_lock(self):
        """Holds up all changes, as an import does."""
        if self.cluster:
            with self.postgres.connect(self.database) as db:
                db.run("SELECT pg_advisory_lock(:lock)", lock=0x7070_6365_0001)
                yield
        else:
            with closing(sqlite3.connect(self.folder / "state/ppce.db")) as db:
                db.execute("BEGIN IMMEDIATE")
                yield

    def state_bytes(self):
        """All that the state holds. Reading it here drops none of the server's locks."""
        files = (path for path in (self.folder / "state").rglob("*") if "run" not in path.parts)
        tables = self.postgres.bytes_of(self.database) if self.cluster else b""
        return b"".join(path.read_bytes() for path in files if path.is_file()) + tables
