"""Converts a run's measurements to ratios, a Markdown table and JSON."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from candidates import JAXGEMM, VARIANTS
from cases import CPU_SHAPES, FRESH_LABEL, GROUPED_OPS
from formatting import format_table
from machine import format_machine

Run = dict[str, Any]
_BLAS_OPS = ("gemm", "gemm_packed", "batched_gemm", "matmul", "matmul_with_head", "gemv")
_FAMILY_BY_OP = dict.fromkeys(_BLAS_OPS, "blas") | {"swiglu_pair": "swiglu"}
_NUMPY_AND_TORCH_PREFIXES = ("numpy", "torch", "transformers")  # matched against candidate names
_COLUMN_BY_LABEL = dict.fromkeys([*CPU_SHAPES, "granite", "granite-decode"], "listed") | {FRESH_LABEL: "fresh"}


class CaseResult(NamedTuple):
    """The timings of a case in which jaxgemm's result was correct."""

    name: str
    op: str
    label: str
    family: str
    dtype: str
    mode: str
    jaxgemm_result: dict[str, Any]
    peers: dict[str, dict[str, Any]]  # the peers whose result was also correct
    roofline_fraction: float  # the roofline time divided by jaxgemm's time

    @property
    def fastest_peer(self) -> str | None:
        return min((peer for peer in self.peers if peer not in VARIANTS), key=self.get_speedup, default=None)

    def get_speedup(self, peer: str) -> float:
        return self.peers[peer]["seconds"] / self.jaxgemm_result["seconds"]


def _compute_roofline_seconds(machine: dict[str, Any], dtype: str, result: dict[str, Any]) -> float:
    bandwidth = machine["bytes_per_second"]
    # A CPU's read bandwidth differs from its copy bandwidth.
    if not machine["gpu"] and result["read_bytes"] > 0.9 * result["bytes"]:
        bandwidth = machine["read_bytes_per_second"]
    return max(result["flops"] / machine["flops_per_second"][dtype], result["bytes"] / bandwidth)


def list_case_results(run: Run) -> list[CaseResult]:
    machine, case_results = run["machine"], []
    for case in run["cases"]:
        peers = {name: result for name, result in case["results"].items() if "seconds" in result}
        if jaxgemm_result := peers.pop(JAXGEMM, None):
            roofline_seconds = _compute_roofline_seconds(machine, case["dtype"], jaxgemm_result)
            family = _FAMILY_BY_OP.get(case["op"], case["op"]) + (" + gradients" if case["backward"] else "")
            if case["weights_dtype"]:
                family += f" on {case['weights_dtype']}"
            case_results.append(
                CaseResult(
                    case["name"],
                    case["op"],
                    case["label"],
                    family,
                    case["dtype"],
                    case["mode"],
                    jaxgemm_result,
                    peers,
                    roofline_seconds / jaxgemm_result["seconds"],
                )
            )
    return sorted(case_results, key=lambda row: (row.family, row.dtype, row.name))


def _format_peak_megabytes(result: dict[str, Any]) -> str:
    return "" if result["peak_bytes"] is None else f"{result['peak_bytes'] / 1e6:.1f}"


def _format_case_table(case_results: Sequence[CaseResult], peers: Sequence[str]) -> str:
    def format_row(row: CaseResult) -> list[str]:
        results = [row.jaxgemm_result, *map(row.peers.get, peers)]
        return [
            row.name,
            *(f"{1e3 * result['seconds']:.3f}" if result else "" for result in results),
            f"{row.get_speedup(row.fastest_peer):.2f}x" if row.fastest_peer else "",
            f"{row.roofline_fraction:.0%}",
            _format_peak_megabytes(row.jaxgemm_result),
            _format_peak_megabytes(row.peers[row.fastest_peer]) if row.fastest_peer else "",
            f"{row.jaxgemm_result['compile_seconds']:.2f}",
        ]

    time_headers = [f"{name} ms" for name in (JAXGEMM, *peers)]
    return format_table(
        ["case", *time_headers, "vs best", "of limit", "peak MB", "best's MB", "compile s"],
        map(format_row, case_results),
    )


def _format_speedups(speedups: Sequence[float]) -> str:
    """Formats the geometric mean and, in parentheses, the minimum."""
    return f"{statistics.geometric_mean(speedups):.2f}x ({min(speedups):.2f})" if speedups else ""


def _format_summary_table(case_results: Sequence[CaseResult], peers: Sequence[str]) -> str:
    groups = defaultdict(list)
    for row in case_results:
        # On a GPU fewer peers run under a transformation, so those ratios would inflate the mean.
        groups[row.family, row.dtype, "jit" if row.mode == "jit" else "others"].append(row)
    body = [
        [
            *key,
            len(group_rows),
            _format_speedups([row.get_speedup(row.fastest_peer) for row in group_rows if row.fastest_peer]),
            *(_format_speedups([row.get_speedup(peer) for row in group_rows if peer in row.peers]) for peer in peers),
        ]
        for key, group_rows in sorted(groups.items())
    ]
    return format_table(["op", "type", "mode", "cases", "best peer", *peers], body)


def _format_cpu_comparison(case_results: Sequence[CaseResult]) -> list[str]:
    """Returns the section on the speedup over the fastest NumPy or PyTorch peer, or nothing if none of them ran."""
    columns = ["all", "listed", "fresh", "other", "eager", "vmap", "shard_map"]
    ratios: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in case_results:
        speedups = [row.get_speedup(peer) for peer in row.peers if peer.startswith(_NUMPY_AND_TORCH_PREFIXES)]
        if not speedups:
            continue
        op = "grouped_matmul" if row.op in GROUPED_OPS else row.op
        column = _COLUMN_BY_LABEL.get(row.label, "other") if row.mode == "jit" else row.mode
        ratios[op, row.dtype]["all"].append(min(speedups))
        ratios[op, row.dtype][column].append(min(speedups))
    if not ratios:
        return []
    body = [
        [*key, len(ratios_by_column["all"]), *(_format_speedups(ratios_by_column[name]) for name in columns)]
        for key, ratios_by_column in sorted(ratios.items())
    ]
    return [
        "## Against the faster of NumPy and PyTorch",
        "The geometric mean, and the worst. The listed, fresh and other shapes run under jit.",
        format_table(["op", "type", "cases", *columns], body),
    ]


def format_report(run: Run) -> str:
    machine, case_results = run["machine"], list_case_results(run)
    peers = sorted({peer for row in case_results for peer in row.peers})
    results = [(case["name"], name, result) for case in run["cases"] for name, result in case["results"].items()]
    failures = [(case, name, result["error"]) for case, name, result in results if "error" in result]
    skip_counts = Counter((name, result["skipped"]) for _, name, result in results if "skipped" in result)
    oversized_cases = [
        (case, name, result["does_not_fit"]) for case, name, result in results if "does_not_fit" in result
    ]
    rates = ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in machine["flops_per_second"].items())
    rates += f", {machine['bytes_per_second'] / 1e9:.0f} GB/s copying"
    if not machine["gpu"]:
        rates += f", {machine['read_bytes_per_second'] / 1e9:.0f} GB/s reading"
    sections = [
        f"# {format_machine(machine)}",
        f"`{run['command']}` ran {len(run['cases'])} of {run['planned']} cases.",
        f"Limits: {rates}. A ratio is the peer's time over jaxgemm's.",
        _format_case_table(case_results, peers),
        *(["## Failures", format_table(["case", "candidate", "error"], failures)] if failures else []),
        *(
            ["## Too large to run", format_table(["case", "candidate", "memory"], oversized_cases)]
            if oversized_cases
            else []
        ),
        *(f"Skipped {name} in {count} cases: {reason}." for (name, reason), count in skip_counts.items()),
        "## Geometric mean of the ratios, and the worst",
        _format_summary_table(case_results, peers),
        *([] if machine["gpu"] else _format_cpu_comparison(case_results)),
    ]
    return "\n\n".join(sections)


def save_results(run: Run, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    ratios = {
        row.name: {"vs_best": row.fastest_peer and row.get_speedup(row.fastest_peer), "of_limit": row.roofline_fraction}
        for row in list_case_results(run)
    }
    cases = [case | ratios.get(case["name"], {}) for case in run["cases"]]
    temporary_path = directory / "results.json.tmp"  # renamed, so that a killed run leaves valid JSON
    temporary_path.write_text(json.dumps(run | {"cases": cases}, indent=1))
    temporary_path.replace(directory / "results.json")
    (directory / "table.md").write_text(format_report(run) + "\n")
