"""A client of the database that the `PG*` variables name, which runs alike inside an instance and outside.

Each line of its input is a request in JSON, and each line of its output is the answer.
"""

import json
import subprocess
import sys
import time

import psycopg


def main() -> None:
    # PgBouncer cannot prepare statements in transaction mode.
    with psycopg.connect(autocommit=True, prepare_threshold=None) as connection:
        for request in map(json.loads, sys.stdin):
            start = time.perf_counter()
            if "command" in request:
                answer: object = subprocess.check_output(
                    request["command"], input=request["input"], text=True
                )
            else:
                cursors = map(connection.execute, request["statements"])
                answer = [row for cursor in cursors if cursor.description for row in cursor.fetchall()]
            print(json.dumps([time.perf_counter() - start, answer]), flush=True)


if __name__ == "__main__":
    main()
