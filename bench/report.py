"""The table and the chart."""

import math
from dataclasses import dataclass
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Row:
    path: str
    ours: str
    peer: str
    value: float
    # None for a figure that is only reported.
    target: float | None
    unit: str = "×"
    higher_is_better: bool = False

    @property
    def margin(self) -> float:
        """Above 1 where the target is beaten."""
        if self.target is None:
            return math.inf
        if self.target == 0:
            return float(self.value == 0)
        return self.value / self.target if self.higher_is_better else self.target / self.value

    def cells(self) -> list[str]:
        target = met = ""
        if self.target is not None:
            target = f"{'≥' if self.higher_is_better else '≤'} {self.target:,g} {self.unit}"
            met = "yes" if self.margin >= 1 else "**no**"
        value = f"{self.value:,.0f}" if self.value >= 1000 else f"{self.value:.3g}"
        return [self.path, self.ours, self.peer, f"{value} {self.unit}".strip(), target.strip(), met]


def table(rows: list[Row]) -> str:
    lines = [
        ["Path", "ppce", "Compared with", "Result", "Target", "Met"],
        ["---"] * 6,
        *(row.cells() for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows: list[Row], file: Path) -> None:
    rows = [row for row in rows if row.target is not None]
    figure = Figure(figsize=(9, 1.2 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#1d5fbf" if row.margin >= 1 else "#b3261e" for row in rows]
    bars = axes.barh([row.path for row in rows], [row.margin for row in rows], color=colours)
    axes.bar_label(bars, [" {3}, for {4}".format(*row.cells()) for row in rows], fontsize=9)
    axes.axvline(1, color="#888", linestyle="--", zorder=0)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.5 * max((row.margin for row in rows), default=1))
    axes.set_xlabel("Times better than the target (the dashed line)")
    axes.spines[["top", "right"]].set_visible(False)
    save(figure, file)


def save(figure: Figure, file: Path) -> None:
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ppce"}):
        figure.savefig(file, metadata={"Date": None})


def beside_baseline(path: str, rates: list[float], target: float) -> Row:
    """`rates` has this build's, and that of `--baseline` if there is one."""
    ours, *others = rates
    if not others:
        return Row(path, f"{ours:,.0f}", "no `--baseline`", ours, None, "a second")
    return Row(path, f"{ours:,.0f}", f"baseline {others[0]:,.0f}", ours / others[0], target, "×", True)
