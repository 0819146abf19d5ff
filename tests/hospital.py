"""An installation whose app has a PostgreSQL database of its own, and ways to send it SQL as a user."""

import itertools
import socket
import socketserver
import threading
from contextlib import ExitStack, suppress
from copy import deepcopy

import psycopg
import pytest
from clinic import Clinic
from harness import UPGRADE, until

SCHEMA = """
CREATE TABLE auth_user (
    id serial PRIMARY KEY, username varchar(150) NOT NULL UNIQUE, is_staff boolean NOT NULL DEFAULT false, email text);
CREATE TABLE drug (id serial PRIMARY KEY, name text NOT NULL);
CREATE TABLE note (
    id serial PRIMARY KEY, patient_id integer REFERENCES auth_user, author_id integer REFERENCES auth_user, body text);
CREATE INDEX ON note (patient_id);
CREATE TABLE attachment (id serial PRIMARY KEY, note_id integer REFERENCES note ON DELETE CASCADE, name text);
CREATE TABLE rota (id serial PRIMARY KEY, shift text);
CREATE TABLE draft (id serial PRIMARY KEY, body text);
CREATE TABLE session (key text PRIMARY KEY, data text);
CREATE TABLE payroll (id serial PRIMARY KEY, amount integer);
INSERT INTO auth_user (username, is_staff) VALUES ('alice', false), ('bob', false), ('mia', true);
INSERT INTO drug (name) VALUES ('aspirin');
INSERT INTO note (patient_id, author_id, body)
    VALUES (1, 3, 'alice has asthma'), (2, 3, 'bob has gout'), (NULL, 3, 'about nobody');
INSERT INTO attachment (note_id, name) VALUES (1, 'lungs of alice'), (2, 'toe of bob'), (3, 'scan of nobody');
INSERT INTO rota (shift) VALUES ('night');
INSERT INTO payroll (amount) VALUES (1000);
"""
MEDICAL = {"label": ["medical"]}
TABLES = {
    "auth_user": {**MEDICAL, "person": "username", "except": "is_staff", "write": ["self"]},
    "note": {**MEDICAL, "person": "patient_id", "write": ["self", "role:medic"]},
    "attachment": {**MEDICAL, "person": "note_id", "write": ["role:medic"]},
    "drug": {"label": []},
    "rota": {"label": ["confidential"], "write": ["role:medic"]},
    "draft": {"private": True},
    "session": {"private": "unlabelled"},
}
POLICY = {
    "categories": {
        "medical": {
            "read": ["self", "relation:carer", "role:medic", "role:researcher"],
            "purposes": {"care": "always", "research": "consent"},
        }
    },
    "emergency": {"allow": ["role:porter"]},
}
USERS = """name,level,roles
alice,internal,
bob,internal,
mia,confidential,medic
rita,internal,researcher
tom,internal,porter
"""
TUNNEL = {
    "command": ["/usr/bin/python3", "-S", "tunnel.py"],
    "dir": "apps",
    "uses": ["clinic"],
    "purpose": "care",
}
NUMBERS = itertools.count()


def pour(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def refused(connection, statement, *words, code="42501", parameters=None):
    """Checks that a statement fails with this SQLSTATE, and that its message has the words."""
    with pytest.raises(psycopg.Error) as failure:
        connection.execute(statement, parameters)
    assert failure.value.sqlstate == code, f"{statement}: {failure.value}"
    assert all(word in str(failure.value) for word in words), failure.value
    return failure.value


def column(connection, statement, parameters=None):
    return [row[0] for row in connection.execute(statement, parameters)]


class Hospital(Clinic):
    """Its database belongs to an owner who has CREATEROLE, and is no superuser."""

    def __init__(self, *given):
        super().__init__(*given)
        self.policy, self.stack, self.ports = deepcopy(POLICY), ExitStack(), {}

    def create(self, server, schema=SCHEMA, query=""):
        self.server, self.name = server, f"clinic_{next(NUMBERS)}"
        with server.connect() as db:
            db.run(f"CREATE ROLE {self.name} LOGIN CREATEROLE PASSWORD 'owner secret'")
            db.run(f"CREATE DATABASE {self.name} OWNER {self.name}")
        self.owner_url = (
            f"postgresql://{self.name}:owner%20secret@{server.host}:{server.port}/{self.name}{query}"
        )
        self.write_secret("clinic.url", self.owner_url + "\n")
        self.owner = self.stack.enter_context(psycopg.connect(self.owner_url, autocommit=True))
        self.owner.execute(schema)
        settings = {"url_file": "clinic.url", "people": "auth_user.username", "tables": deepcopy(TABLES)}
        self.policy["databases"] = {"clinic": settings}
        return self

    @property
    def settings(self):
        return self.policy["databases"]["clinic"]

    @property
    def tables(self):
        return self.settings["tables"]

    def add_users(self, users=USERS):
        self.write().run("user", "import", "-", stdin=users)
        for name in [line.split(",")[0] for line in users.splitlines()[1:]]:
            self.renew_token(name)
        return self

    def apply(self, apps=None):
        self.write(apps).run("db", "apply", "clinic")
        if self.process and self.process.poll() is None:
            self.run("reload")
        return self

    def launch(self, apps=None, change="", **tables):
        """Changes the schema and the declared tables, applies the policies, and starts the server."""
        if change:
            self.owner.execute(change)
        self.tables.update(tables)
        return self.add_users().apply(apps or {"app": TUNNEL}).start("serve")

    def port_for(self, user, app="app", path="/tunnel"):
        """A port on loopback that leads to the PostgreSQL endpoint of a user's instance of the tunnel."""
        ppce = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with ppce.stream(app, path, user, UPGRADE) as stream:
                    stream.settimeout(None)
                    threading.Thread(target=pour, args=[self.request, stream], daemon=True).start()
                    pour(stream, self.request)

        if (user, app, path) not in self.ports:
            server = self.stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            self.stack.callback(server.shutdown)
            self.ports[user, app, path] = server.server_address[1]
        return self.ports[user, app, path]

    def url_for(self, user, app="app", path="/tunnel"):
        return f"postgresql://any:thing@127.0.0.1:{self.port_for(user, app, path)}/{self.name}"

    def session(self, user, app="app", path="/tunnel", **options):
        options = {"autocommit": True, "sslmode": "disable", **options}
        connection = psycopg.connect(self.url_for(user, app, path), **options)
        self.stack.callback(connection.close)
        return connection

    def fresh(self, user, app="app", **options):
        """A session of a new instance, which has read nothing yet."""
        for row in self.ps(user=user, app=app):
            self.run("stop", row["id"])
        until(lambda: not self.ps(user=user, app=app))
        return self.session(user, app, **options)

    def tags(self, user, app="app"):
        return self.ask(app, "/", user).json["label"]

    def reads(self, person, **wanted):
        """Who has read a person's rows, and how, oldest first."""
        return [(row["user"], row["action"]) for row in reversed(self.trail(person, event="read", **wanted))]

    def backends(self):
        """How many connections ppce has to the database."""
        with self.server.connect() as db:
            count = "SELECT count(*) FROM pg_stat_activity WHERE datname = :name AND backend_type = 'client backend'"
            return db.run(f"{count} AND pid <> :own", name=self.name, own=self.owner.info.backend_pid)[0][0]
