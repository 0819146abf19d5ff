"""Measures ppce beside its peers. docs/performance.md has the method."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from copies import copies, copy_crowd, copy_load, copy_memory, copy_rate, copy_soak
from data import files, read, reads, scale
from instances import datasette, many, rate, starts, warm
from report import Row, chart, table
from rig import ROOT, Bench
from summoning import connections, dns, summons

PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    part.__name__: part
    for part in [starts, rate, datasette, warm, many, read, reads, files, scale]
    + [copies, copy_rate, copy_memory, copy_crowd, copy_load, copy_soak]
    + [dns, summons, connections]
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part; may be repeated")
    parser.add_argument("--quick", action="store_true", help="fewer samples, for a rough look")
    parser.add_argument("--app", default="", help="clone only the apps whose names match this")
    parser.add_argument("--chart", type=Path, default=ROOT / "target/bench.svg")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/ppce")
    options = parser.parse_args()
    rows: list[Row] = []
    # /tmp may be in memory, where an fsync costs nothing.
    with tempfile.TemporaryDirectory(prefix="ppce-bench-", dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        bench = Bench(options.binary, Path(folder), options.quick, options.app, options.chart)
        for name in options.only or PARTS:
            print(f"measuring: {name}", file=sys.stderr)
            rows += PARTS[name](bench)
    print(table(rows))
    chart(rows, options.chart)
    print(f"the chart is in {options.chart}", file=sys.stderr)


if __name__ == "__main__":
    main()
