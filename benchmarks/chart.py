"""The chart of run.py: a bar for each op and dtype with its speedup over the fastest peer, and a dot for each case."""

import statistics
from collections import defaultdict
from pathlib import Path

from cases import GROUPED_OPS
from machine import format_machine
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from report import CaseResult, Run

_COLORS = {"bfloat16": "#f0a35e", "float32": "#7fb2d9"}
_BAR_HEIGHT = 0.38


def _group_speedups(rows: list[CaseResult]) -> dict[str, dict[str, list[float]]]:
    """Returns the speedups over the fastest peer, keyed by op and dtype."""
    speedups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        op = "grouped_matmul" if row.op in GROUPED_OPS else row.family.split()[0]
        speedups[op][row.dtype].append(row.get_speedup(row.fastest_peer))
    ordered_ops = sorted(speedups, key=lambda op: op not in ("grouped_matmul", "moe_mlp"))
    return {op: speedups[op] for op in ordered_ops}


def draw_chart(run: Run, rows: list[CaseResult], path: Path) -> None:
    """Saves the chart of `rows` to `path`. Each row must have a peer."""
    speedups = _group_speedups(rows)
    figure = Figure(figsize=(8, 1.6 + 0.55 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    bars = {}
    for op_index, speedups_by_dtype in enumerate(speedups.values()):
        for dtype_index, (dtype, ratios) in enumerate(speedups_by_dtype.items()):
            y = op_index + _BAR_HEIGHT * (dtype_index - (len(speedups_by_dtype) - 1) / 2)
            mean_speedup = statistics.geometric_mean(ratios)
            bars[dtype] = axes.barh(y, mean_speedup - 1, _BAR_HEIGHT, left=1, color=_COLORS[dtype])
            axes.scatter(ratios, [y] * len(ratios), 7, "0.25", alpha=0.6, linewidths=0)
            axes.text(1.01, y, f"{mean_speedup:.1f}x", transform=axes.get_yaxis_transform(), va="center", weight="bold")

    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Speed-up over the best peer. A dot is a case, and a bar their geometric mean.")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars.keys(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(format_machine(run["machine"]).replace("; ", "\n"), fontsize=9)
    figure.savefig(path, dpi=110)
