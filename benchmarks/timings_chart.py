"""The README's chart: the rate of the expert layer and of its fastest peer."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from candidates import JAXGEMM, TORCH
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from timings import Row
from timings_summary import CaseTimings, describe_layer, group_by_case, is_plain_layer

_JAXGEMM_COLOR = "#1f6fb2"
_PEER_COLOR = "#b5b5b5"
_BAR_HEIGHT = 0.4
_TITLES = {"forward": "Forward", "training": "Forward and all gradients"}


def _select_best_comparisons(layer_rows: Sequence[Row], peer_rows: Sequence[Row]) -> list[tuple[CaseTimings, str]]:
    """Pairs each bf16 layer without biases with its fastest peer. Both times of a pair come from the same table."""
    peer_cases = group_by_case(peer_rows)
    best_comparisons = []
    for key, case in group_by_case(filter(is_plain_layer, layer_rows)).items():
        comparisons = [(case, peer) for peer in case.list_peers()]
        if key in peer_cases:
            comparisons += [(peer_cases[key], peer) for peer in peer_cases[key].list_peers() if peer not in case.rows]
        if comparisons := [(timings, peer) for timings, peer in comparisons if JAXGEMM in timings.rows]:
            best_comparisons.append(min(comparisons, key=lambda comparison: comparison[0].get_speedup(comparison[1])))
    return best_comparisons


def _draw_panel(axes: Axes, form: str, comparisons: Sequence[tuple[CaseTimings, str]], labels: Sequence[str]) -> None:
    for case, peer in comparisons:
        y = labels.index(describe_layer(case.columns))
        jaxgemm_bar = axes.barh(y - _BAR_HEIGHT / 2, case.get_tflops(JAXGEMM), _BAR_HEIGHT, color=_JAXGEMM_COLOR)
        peer_bar = axes.barh(y + _BAR_HEIGHT / 2, case.get_tflops(peer), _BAR_HEIGHT, color=_PEER_COLOR)
        axes.bar_label(jaxgemm_bar, [f"{case.get_speedup(peer):.2f}x"], padding=3, weight="bold")
        axes.bar_label(peer_bar, ["" if peer == TORCH else peer], padding=3, fontsize=8)
    mean_speedup = statistics.geometric_mean(case.get_speedup(peer) for case, peer in comparisons)
    axes.set(title=f"{_TITLES[form]}: {mean_speedup:.2f}x", xlabel="TFLOP/s")
    axes.margins(x=0.18)
    axes.spines[["top", "right"]].set_visible(False)


def draw_layer_chart(layer_rows: Sequence[Row], peer_rows: Sequence[Row], subtitle: str, path: Path) -> None:
    """Draws the bf16 layers without biases. Raises ValueError if a pass has no layer timed with a peer."""
    comparisons = _select_best_comparisons(layer_rows, peer_rows)
    labels = list(dict.fromkeys(describe_layer(case.columns) for case, _ in comparisons))
    figure = Figure(figsize=(9, 1.8 + 0.45 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(_TITLES), sharex=True, sharey=True)
    for axes, form in zip(panels, _TITLES, strict=True):
        panel_comparisons = [(case, peer) for case, peer in comparisons if case.columns["form"] == form]
        if not panel_comparisons:
            raise ValueError(f"layer.csv has no bf16 layer with form={form} that was timed with a peer")
        _draw_panel(axes, form, panel_comparisons, labels)
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].invert_yaxis()
    names = ["jaxgemm.moe_mlp", f"the fastest peer: a layer on {TORCH}, unless another is named"]
    figure.legend(panels[0].patches[:2], names, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"The expert layer in bf16, and the geometric mean of its speed-ups\n{subtitle}", fontsize=11)
    figure.savefig(path, dpi=110)
