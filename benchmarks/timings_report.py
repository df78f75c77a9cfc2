"""Prints the Markdown tables of a directory that tables.py wrote, and draws the chart of the layer."""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import timings
from candidates import JAXGEMM, TORCH
from formatting import format_table
from timings import FORCED_KERNELS, UNFUSED, XLA, Row
from timings_summary import CaseTimings, describe_layer, get_token_count, group_by_case, is_plain_layer

_MISSING_CELL = "-"  # shown for a candidate that failed, or was not run


def _format_ratios(ratios: Sequence[float]) -> str:
    if not ratios:
        return _MISSING_CELL
    return f"{statistics.geometric_mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _format_speedup(case: CaseTimings, candidate: str) -> str:
    return f"{case.get_speedup(candidate):.2f}x" if {JAXGEMM, candidate} <= case.rows.keys() else _MISSING_CELL


def _format_tflops(case: CaseTimings, candidate: str) -> str:
    return f"{case.get_tflops(candidate):,.0f}" if candidate in case.rows else _MISSING_CELL


def _format_microseconds(case: CaseTimings, candidate: str) -> str:
    return f"{float(case.rows[candidate]['microseconds']):,.0f}" if candidate in case.rows else _MISSING_CELL


def _format_layer_table(rows: Sequence[Row]) -> Iterator[str]:
    cases = list(group_by_case(rows).values())
    for form in dict.fromkeys(row["form"] for row in rows):
        pass_cases = [case for case in cases if case.columns["form"] == form]
        header = [
            f"Layer, {form}",
            "us",
            "TFLOP/s",
            "Unfused TFLOP/s",
            "PyTorch TFLOP/s",
            "Over unfused",
            "Over PyTorch",
        ]
        body = [
            [describe_layer(case.columns), _format_microseconds(case, JAXGEMM)]
            + [_format_tflops(case, name) for name in (JAXGEMM, UNFUSED, TORCH)]
            + [_format_speedup(case, name) for name in (UNFUSED, TORCH)]
            for case in pass_cases
        ]
        headline_cases = [case for case in pass_cases if is_plain_layer(case.columns)]
        means = [
            _format_ratios([case.get_speedup(name) for case in headline_cases if {JAXGEMM, name} <= case.rows.keys()])
            for name in (UNFUSED, TORCH)
        ]
        yield format_table(header, [*body, ["Geometric mean, in bf16 without biases", "", "", "", "", *means]])


def _format_kernel_table(rows: Sequence[Row]) -> Iterator[str]:
    times = defaultdict(list)
    for row in rows:
        if row["form"] == "training":
            times[describe_layer(row)].append(f"{float(row['microseconds']):,.0f}")
    body = [[layer, " / ".join(values)] for layer, values in times.items()]
    yield format_table(["Layer, training", "Each kernel's us, in the order of launch"], body)


def _format_chain_table(rows: Sequence[Row]) -> Iterator[str]:
    token_counts = sorted(set(map(get_token_count, rows)))
    cells: dict[tuple[str, ...], dict[int, str]] = defaultdict(dict)
    for case in group_by_case(rows).values():
        for candidate, row in case.rows.items():
            cell = _format_microseconds(case, candidate)
            if row["weight_bytes"]:
                cell += f" ({int(row['weight_bytes']) / float(row['microseconds']) / 1e6:.2f})"
            cells[row["label"], row["weights"], candidate][get_token_count(row)] = cell
    yield "Microseconds for one layer, by token count. In brackets, TB/s of the selected experts' packed weights."
    body = [
        [*key, *(cell_by_token_count.get(token_count, _MISSING_CELL) for token_count in token_counts)]
        for key, cell_by_token_count in cells.items()
    ]
    yield format_table(["Model", "Weights", "Library", *(f"{token_count:,}" for token_count in token_counts)], body)


def _format_dense_table(rows: Sequence[Row]) -> Iterator[str]:
    def format_device_speedup(case: CaseTimings, candidate: str) -> str:
        times = [case.rows.get(name, {}).get("device_microseconds") for name in (XLA, candidate)]
        return f"{float(times[0]) / float(times[1]):.2f}x" if all(times) else _MISSING_CELL

    body = [
        [case.columns[name] for name in ("op", "shape", "dtype", "form")]
        + [_format_microseconds(case, JAXGEMM), _format_speedup(case, XLA)]
        + [format_device_speedup(case, name) for name in (JAXGEMM, FORCED_KERNELS)]
        for case in group_by_case(rows).values()
    ]
    yield "A ratio is XLA's time over jaxgemm's. Device time excludes the dispatch."
    header = ["Op", "Shape", "Type", "Pass", "us", "Wall time", "Device time", "Device time, kernels forced"]
    yield format_table(header, body)


def _format_config_table(rows: Sequence[Row]) -> Iterator[str]:
    cases = defaultdict(list)
    for row in rows:
        cases[tuple(row[name] for name in timings.GEMM_COLUMNS)].append(row)
    speedups_over_torch, speedups_over_best = defaultdict(list), defaultdict(list)
    for case_rows in cases.values():
        times = {row["candidate"]: float(row["microseconds"]) for row in case_rows}
        torch_time = times.pop(TORCH, None)
        for default_row in (row for row in case_rows if row["is_default"] == "1"):
            default_time = times[default_row["candidate"]]
            for key in [(default_row["dtype"], default_row["form"]), (default_row["dtype"], "all")]:
                speedups_over_best[key].append(min(times.values()) / default_time)
                speedups_over_torch[key] += [] if torch_time is None else [torch_time / default_time]
    yield "The speed of the default config, as a geometric mean with its range."
    body = [
        [*key, len(ratios), _format_ratios(speedups_over_torch[key]), _format_ratios(ratios)]
        for key, ratios in sorted(speedups_over_best.items())
    ]
    yield format_table(["Type", "Form", "Cases", f"Over `{TORCH}`", "Over the best config"], body)


def _format_peer_tables(rows: Sequence[Row]) -> Iterator[str]:
    for op in dict.fromkeys(row["op"] for row in rows):
        op_rows = [row for row in rows if row["op"] == op]
        if op == "moe_chain":
            yield from _format_chain_table(op_rows)
            continue
        candidates = list(dict.fromkeys(row["candidate"] for row in op_rows))
        body = [
            [case.columns[name] for name in ("label", "shape", "form")]
            + [_format_tflops(case, name) for name in candidates]
            for case in group_by_case(op_rows).values()
        ]
        yield format_table([f"`{op}`, TFLOP/s", "Shape", "Form", *candidates], body)


_SECTIONS: dict[str, tuple[str, Callable[[Sequence[Row]], Iterator[str]]]] = {
    "layer": ("The expert layer", _format_layer_table),
    timings.LAYER_KERNELS: ("Kernels within the layer", _format_kernel_table),
    "decode": ("Decoding and prefill", _format_chain_table),
    timings.CONFIGS: ("Grouped GEMMs", _format_config_table),
    "dense": ("Dense ops against XLA", _format_dense_table),
    "peers": ("Other libraries", _format_peer_tables),
}


def format_report(directory: Path) -> str:
    environment = timings.read_environment(directory)
    paragraphs = [format_table(["Environment", ""], environment.items())]
    failures = []
    for table, (title, format_tables) in _SECTIONS.items():
        if rows := timings.read_rows(directory, table):
            paragraphs += [f"### {title}", *format_tables(rows)]
        columns = ("label", "shape", "form", "weights", "candidate", "failure")
        failures += [[table, *map(row.get, columns)] for row in rows if row.get("failure")]
    if failures:
        header = ["Table", "Case", "Shape", "Form", "Weights", "Candidate", "Failure"]
        paragraphs += ["### Failures", format_table(header, failures)]
    return "\n\n".join(paragraphs)


def _draw_chart(directory: Path, path: Path) -> None:
    from timings_chart import draw_layer_chart  # imported lazily, since it needs matplotlib

    subtitle = "{device}, commit {commit}, jax {jax}, torch {torch}".format_map(timings.read_environment(directory))
    draw_layer_chart(timings.read_rows(directory, "layer"), timings.read_rows(directory, "peers"), subtitle, path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    parser.add_argument("--chart", type=Path, metavar="IMAGE", help="also draw the chart, into this file")
    parser.add_argument("--no-tables", action="store_true", help="print nothing")
    options = parser.parse_args(arguments)
    try:
        if not options.no_tables:
            print(format_report(options.directory))
        if options.chart:
            _draw_chart(options.directory, options.chart)
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
