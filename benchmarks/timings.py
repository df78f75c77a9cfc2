"""The files of a timings directory. benchmarks/timings/README.md describes their columns."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from candidates import JAXGEMM, TORCH
from cases import GROUPED_OPS, Case
from timings_csv import read_csv

Row = dict[str, Any]

UNFUSED = "jaxgemm_unfused"
FORCED_KERNELS = "jaxgemm_kernels"
XLA = "xla"
DENSE_BOUND = "cublas_dense"

CONFIGS = "configs"
LAYER_KERNELS = "layer_kernels"
CASE_COLUMNS = ("op", "label", "shape", "routing", "dtype", "form")
GEMM_COLUMNS = ("label", "m", "k", "n", "groups", "routing", "dtype", "form")
_RESULT_COLUMNS = ("microseconds", "device_microseconds", "flops", "weight_bytes", "error", "failure")
_DEFAULT_COLUMNS = (*CASE_COLUMNS, "weights", "candidate", *_RESULT_COLUMNS)
_COLUMNS = {
    CONFIGS: (*GEMM_COLUMNS, "candidate", "is_default", "microseconds"),
    LAYER_KERNELS: (*CASE_COLUMNS, "weights", "candidate", "index", "kernel", "start_microseconds", "microseconds"),
}
# The candidate in each column of h100-74ebbf9/layer.csv, which has one row for each case.
_WIDE_LAYER_COLUMNS = {
    "jaxgemm_tflops": JAXGEMM,
    "unfused_tflops": UNFUSED,
    "torch_tflops": TORCH,
    "tokamax_tflops": "tokamax",
    "liger_untuned_tflops": "liger",
}
_ENVIRONMENT_FILE = "environment.json"


def _get_columns(table: str) -> tuple[str, ...]:
    return _COLUMNS.get(table, _DEFAULT_COLUMNS)


def get_case_columns(case: Case) -> dict[str, str]:
    """Returns the values that identify `case`, keyed by column name, for every table."""
    columns = {"op": case.op, "label": case.label, "shape": "x".join(map(str, case.dims))}
    columns |= {"routing": case.routing, "dtype": case.dtype, "form": "training" if case.backward else "forward"}
    if case.op in GROUPED_OPS:
        columns |= dict(zip(("m", "k", "n", "groups"), map(str, case.dims), strict=True))
        columns |= {"op": "grouped_matmul", "form": ("forward", "dx", "dw")[GROUPED_OPS.index(case.op)]}
    return columns


def _split_wide_layer_row(wide_row: Row) -> Iterator[Row]:
    flops = round(float(wide_row["jaxgemm_us"]) * float(wide_row["jaxgemm_tflops"]) * 1e6)
    case = {"op": "moe_mlp", "label": wide_row["model"], "shape": wide_row["tokens"], "routing": wide_row["routing"]}
    case |= {"dtype": "bfloat16", "form": wide_row["pass"], "weights": "", "flops": flops, "failure": ""}
    for column, candidate in _WIDE_LAYER_COLUMNS.items():
        if wide_row[column]:
            yield case | {"candidate": candidate, "microseconds": flops / float(wide_row[column]) / 1e6}


def read_rows(directory: Path, table: str) -> list[Row]:
    """Returns an empty list if `directory` has no such table."""
    path = directory / f"{table}.csv"
    if not path.exists():
        return []
    columns, rows = read_csv(path)
    if table == "layer" and _WIDE_LAYER_COLUMNS.keys() <= set(columns):
        return [row for wide_row in rows for row in _split_wide_layer_row(wide_row)]
    if tuple(columns) != _get_columns(table):
        raise ValueError(f"{path} has the columns {columns}, expected {list(_get_columns(table))}")
    return rows


def contains_case(rows: Sequence[Row], case: Case) -> bool:
    columns = get_case_columns(case)
    return any(all(row.get(name, value) == value for name, value in columns.items()) for row in rows)


def append_rows(directory: Path, table: str, rows: Sequence[Row]) -> None:
    """Writes the values for which `table` has a column. With no `failure` column, it omits the rows that failed."""
    columns = _get_columns(table)
    with (directory / f"{table}.csv").open("a", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerows(row for row in rows if "failure" in columns or not row.get("failure"))


def read_environment(directory: Path) -> dict[str, Any]:
    return json.loads((directory / _ENVIRONMENT_FILE).read_text())


def record_environment(directory: Path, environment: Mapping[str, Any]) -> None:
    """Merges `environment` into environment.json. Raises ValueError if a key is recorded with a different value."""
    path = directory / _ENVIRONMENT_FILE
    recorded_environment = read_environment(directory) if path.exists() else {}
    for name, value in environment.items():
        if recorded_environment.setdefault(name, value) != value:
            raise ValueError(
                f"{path} has {name}={recorded_environment[name]!r}, but this run has {value!r}: use another directory"
            )
    directory.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(recorded_environment, indent=2) + "\n")
