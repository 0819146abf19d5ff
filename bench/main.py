"""Measures ppce beside its peers. docs/performance.md has the method."""

import argparse
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from balancing import balance
from cluster import cluster
from copies import copies, copy_crowd, copy_load, copy_memory, copy_rate, copy_soak, runtimes
from cost import cost
from data import files, read, reads, scale, small_files, trail
from databases import databases
from deployment import auth_proxy, browsers, image, tls
from egress import baseline, egress
from endurance import endurance
from instances import datasette, many, rate, starts, warm
from journal_example import journal
from management import admin_edit, management
from measuring import agreement, prediction
from neighbours import neighbours
from notebooks import notebooks
from report import Row, chart, table
from rewinds import rewind_soak, rewinds, rewound_unikernels
from rig import ROOT, Bench
from scale_to_zero import connections, dns, from_zero
from sessions import sessions

PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    part.__name__: part
    for part in [starts, rate, datasette, warm, many, read, reads, files, small_files, scale]
    + [copies, copy_rate, copy_memory, copy_crowd, copy_load, copy_soak]
    + [rewinds, rewound_unikernels, journal, rewind_soak]
    + [sessions, admin_edit, management]
    + [dns, from_zero, connections]
    + [tls, browsers, auth_proxy, image, egress, runtimes, baseline]
    + [trail, balance, agreement, prediction]
    + [cluster, databases]
    + [cost, notebooks, neighbours, endurance]
}
QUICK = """rewinds journal rewound_unikernels copy_rate warm tls sessions admin_edit reads small_files notebooks
    starts""".split()


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part; may be repeated")
    parser.add_argument(
        "--quick", action="store_true", help="fewer samples and, without --only, the main parts"
    )
    parser.add_argument("--app", default="", help="clone only the apps whose names match this")
    parser.add_argument("--chart", type=Path, default=ROOT / "target/bench.svg")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/dist/ppce")
    parser.add_argument("--baseline", type=Path, help="another build of ppce, to compare some parts with")
    options = parser.parse_args()
    rows: list[Row] = []
    failed: list[str] = []
    # /tmp may be in memory, where an fsync costs nothing.
    with tempfile.TemporaryDirectory(prefix="ppce-bench-", dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        bench = Bench(
            options.binary.resolve(),
            Path(folder),
            options.quick,
            options.app,
            options.chart,
            options.baseline,
        )
        for name in options.only or (QUICK if options.quick else PARTS):
            print(f"measuring: {name}", file=sys.stderr)
            try:
                for row in PARTS[name](bench):
                    print(" ", " | ".join(row.cells()), file=sys.stderr)
                    rows.append(row)
            except Exception:
                # The other parts' figures took long to get.
                traceback.print_exc()
                failed.append(name)
    print(table(rows))
    chart(rows, options.chart)
    print(f"the chart is in {options.chart}", file=sys.stderr)
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
