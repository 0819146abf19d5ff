"""Fills an installation with the clinic's synthetic data: fill.py CONFIGURATION"""

import csv
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from itertools import groupby
from pathlib import Path

HERE = Path(__file__).parent
CONFIGURATION = Path(sys.argv[1])


def ppce(*words: str | Path, stdin: bytes = b"") -> None:
    subprocess.run(["ppce", "-c", CONFIGURATION, *words], input=stdin, check=True)


ppce("user", "import", HERE / "users.csv")
ppce("data", "import", HERE / "sessions.csv")
ppce("data", "import", HERE / "injuries.csv")
ppce("release", "run", "squad_load")

if "databases" in tomllib.loads(CONFIGURATION.read_text())["collections"]:
    # The first two lines are a title.
    sessions = csv.DictReader((HERE / "sessions.csv").read_text().splitlines()[2:])
    for person, hers in groupby(sessions, lambda row: row["person"]):
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
            db.execute("CREATE TABLE sessions (date TEXT, kind TEXT, load INTEGER)")
            db.executemany("INSERT INTO sessions VALUES (:key, :kind, :load)", hers)
            ppce("data", "put", f"databases/{person}/{person}.db", stdin=db.serialize())
