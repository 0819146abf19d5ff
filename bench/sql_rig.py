"""An app's own database, once under ppce's policies and once without, and clients of both."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
from cluster import postgres
from peers import free_port, running
from rig import ROOT, Ppce

PEOPLE, NOTES = 10_000, 1_000_000
PASSWORD = "for-the-benchmark"
# A patient's name is her id. The notes go to each patient in turn, so hers are spread over the whole table.
SCHEMA = f"""
CREATE TABLE auth_user (id integer PRIMARY KEY, username text NOT NULL UNIQUE, is_staff boolean NOT NULL);
CREATE TABLE drug (id integer PRIMARY KEY, name text NOT NULL);
CREATE TABLE note (
    id serial, patient_id integer NOT NULL, author_id integer NOT NULL, drug_id integer NOT NULL,
    dose integer NOT NULL, body text NOT NULL);
CREATE TABLE attachment (id serial PRIMARY KEY, note_id integer NOT NULL, name text NOT NULL);
INSERT INTO auth_user SELECT n, n, false FROM generate_series(0, {PEOPLE - 1}) AS n;
INSERT INTO auth_user VALUES ({PEOPLE}, 'medic', true);
INSERT INTO drug SELECT n, 'drug ' || n FROM generate_series(0, 9) AS n;
INSERT INTO note SELECT n, n % {PEOPLE}, {PEOPLE}, n % 10, n % 7, 'synthetic note ' || n
    FROM generate_series(0, {NOTES - 1}) AS n;
SELECT setval('note_id_seq', {NOTES});
INSERT INTO attachment (note_id, name) SELECT id, 'scan ' || id FROM note WHERE id >= {NOTES - 3 * PEOPLE};
ALTER TABLE note ADD PRIMARY KEY (id), ADD FOREIGN KEY (patient_id) REFERENCES auth_user,
    ADD FOREIGN KEY (author_id) REFERENCES auth_user, ADD FOREIGN KEY (drug_id) REFERENCES drug;
ALTER TABLE attachment ADD FOREIGN KEY (note_id) REFERENCES note;
CREATE INDEX ON note (patient_id, id);
CREATE INDEX ON attachment (note_id);
"""
CATEGORY = """
[categories.medical]
read = ["self", "role:medic"]
"""
TABLES = """
auth_user = { label = ["medical"], person = "username", except = "is_staff" }
note = { label = ["medical"], person = "patient_id", write = ["self", "role:medic"] }
attachment = { label = ["medical"], person = "note_id" }
drug = { label = [] }
"""
CLIENT = [sys.executable, str(ROOT / "bench/sql_client.py")]


def as_owner(host: str, port: int, database: str) -> dict[str, str]:
    place = {"PGHOST": host, "PGPORT": str(port), "PGDATABASE": database, "PGSSLMODE": "disable"}
    return {**place, "PGUSER": "owner", "PGPASSWORD": PASSWORD}


@dataclass(frozen=True)
class Server:
    """The databases `clinic` and `plain` start out the same. Only `clinic` gets policies."""

    folder: Path
    superuser: psycopg.Connection[Any]

    @property
    def port(self) -> int:
        return self.superuser.info.port

    def url(self, database: str) -> str:
        return f"postgresql://owner:{PASSWORD}@127.0.0.1:{self.port}/{database}?sslmode=disable"

    def url_file(self) -> Path:
        (file := self.folder / "clinic.url").write_text(self.url("clinic"))
        file.chmod(0o600)
        return file

    def policy(self) -> str:
        return f"""{CATEGORY}
            [databases.clinic]
            url_file = "{self.url_file()}"
            people = "auth_user.username"
            [databases.clinic.tables]{TABLES}"""

    def policy_as_service(self, host: str) -> str:
        return f"""{CATEGORY}
            [services.clinic]
            address = "127.0.0.1:{self.port}"
            host = "{host}"
            label = []
            holds = ["medical"]"""

    def analyse(self) -> None:
        """Autovacuum would otherwise analyse ppce's new tables, and change plans, during a measurement."""
        with psycopg.connect(self.url("clinic"), autocommit=True) as owner:
            owner.execute("VACUUM ANALYZE")

    def connections(self) -> int:
        """How many there are to `clinic`."""
        query = "SELECT FROM pg_stat_activity WHERE datname = 'clinic' AND backend_type = 'client backend'"
        return self.superuser.execute(query).rowcount

    def pgbouncer(self) -> AbstractContextManager[int]:
        """It serves `plain` under the names `transaction` and `session`, each in that mode."""
        port, file, users = free_port(), self.folder / "pgbouncer.ini", self.folder / "pgbouncer.users"
        users.write_text(f'"owner" "{PASSWORD}"\n')
        plain = f"host=127.0.0.1 port={self.port} dbname=plain"
        lines = [
            "[databases]",
            *(f"{mode} = {plain} pool_mode={mode}" for mode in ["transaction", "session"]),
        ]
        lines += ["[pgbouncer]", "listen_addr = 127.0.0.1", f"listen_port = {port}", "unix_socket_dir ="]
        file.write_text("\n".join([*lines, "auth_type = scram-sha-256", f"auth_file = {users}", ""]))
        account = ["--user=nobody"] * (os.geteuid() == 0)
        program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
        return running([program, "--quiet", *account, str(file)], port)


@contextmanager
def empty_server(folder: Path) -> Iterator[Server]:
    """The owner has CREATEROLE and is no superuser. Every later connection needs a SCRAM password."""
    folder.mkdir()
    with postgres(folder / "data") as url, psycopg.connect(url, autocommit=True) as superuser:
        superuser.execute(f"CREATE ROLE owner LOGIN CREATEROLE PASSWORD '{PASSWORD}'")
        superuser.execute("CREATE DATABASE plain OWNER owner")
        (folder / "data/pg_hba.conf").write_text("host all all 127.0.0.1/32 scram-sha-256\n")
        superuser.execute("SELECT pg_reload_conf()")
        yield Server(folder, superuser)


@contextmanager
def filled_server(folder: Path) -> Iterator[Server]:
    with empty_server(folder) as server:
        with psycopg.connect(server.url("plain"), autocommit=True) as owner:
            owner.execute(SCHEMA)
            owner.execute("VACUUM (FREEZE, ANALYZE)")
        server.superuser.execute("CREATE DATABASE clinic OWNER owner TEMPLATE plain")
        server.superuser.execute("CHECKPOINT")
        yield server


@dataclass(frozen=True)
class Client:
    """A running sql_client.py."""

    process: subprocess.Popen[str]

    def ask(self, **request: object) -> tuple[float, Any]:
        assert self.process.stdin is not None and self.process.stdout is not None
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError("the database's client has failed")
        took, answer = json.loads(line)
        return took, answer

    def time(self, statements: list[str], expected: list[list[Any]]) -> float:
        """The seconds that the statements take, which must give these rows."""
        took, rows = self.ask(statements=statements)
        if rows != expected:
            raise RuntimeError(f"{statements[:3]} gave {len(rows)} rows, {rows[:3]}, and not {expected[:3]}")
        return took

    def run(self, command: list[str], stdin: str) -> str:
        """The output of a command that runs beside the client, and so in the same instance."""
        return str(self.ask(command=command, input=stdin)[1])


@contextmanager
def connected(command: list[str], env: dict[str, str] | None = None) -> Iterator[Client]:
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        client = Client(process)
        client.time(["SELECT 1"], [[1]])
        yield client


def inside(ppce: Ppce, user: str) -> AbstractContextManager[Client]:
    """A client in a new instance."""
    return connected([*ppce.command, "exec", "app", "--user", user, "--", *CLIENT])


def outside(port: int, database: str) -> AbstractContextManager[Client]:
    return connected(CLIENT, as_owner("127.0.0.1", port, database))
