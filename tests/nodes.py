"""Several installations that are the nodes of one cluster."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

from clinic import Clinic
from harness import until


class Nodes(list):
    """They have the clinic's policy and users."""

    def __init__(self, install, etcd, postgres):
        super().__init__()
        self.install, self.etcd, self.postgres = install, etcd, postgres
        self.common = {"etcd": [it.url for it in etcd], "database": postgres.new_database()}

    def add(self, kind=Clinic, **settings):
        node = self.install(kind=kind)
        node.name, node.postgres = "abcdefgh"[len(self)], self.postgres
        node.cluster = {**self.common, "node": node.name, "peer_listen": "127.0.0.1:0", **settings}
        node.tokens = self[0].tokens if self else {}
        self.append(node)
        return node

    def open(self, apps, *each, **more):
        """Starts a node for each table of settings."""
        for settings in each:
            self.add(**settings).write(deepcopy(apps), **deepcopy(more))
        self[0].fill().add_user("ada", "--role", "admin")
        return self.start()

    def start(self):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: node.start("serve"), self))
        return self.settled()

    def settled(self):
        for node in self:
            until(lambda node=node: self.states(node) == {it.name: "serving" for it in self}, 30)
        return self

    def states(self, asked=None):
        node = asked or self[0]
        listed = subprocess.run(
            [node.binary, "node", "list", "--json"], capture_output=True, **node.options()
        )
        return {row["name"]: row["state"] for row in json.loads(listed.stdout or "[]")}

    def enrol(self, count):
        """Adds players, and returns their names."""
        names = [f"user{number}" for number in range(count)]
        rows = "".join(f"{name},internal,player\n" for name in names)
        self[0].run("user", "import", "-", stdin=f"name,level,roles\n{rows}")
        with ThreadPoolExecutor(4) as pool:
            tokens = pool.map(lambda name: self[0].run("token", "create", name).stdout.strip(), names)
            self[0].tokens.update(zip(names, tokens, strict=True))
        return names
