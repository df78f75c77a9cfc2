"""Times the tables of docs/performance.md on a GPU, and appends each case's rows to DIRECTORY/TABLE.csv.

It needs torch. A case that DIRECTORY already has is skipped. A hang or a trap fails only one case. The exit
status is 1 if jaxgemm fails a case.
"""

import argparse
import contextlib
import math
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import table_cases
import table_entries
import timings
from arguments import parse_positive_int
from cases import LAYER_OPS, Case, make_tiny_case
from machine import describe_environment
from table_measure import Settings, measure_case
from worker import Result, Worker


class Table(NamedTuple):
    cases: Sequence[Case]
    list_entries: Callable[[Case, int], Sequence[table_entries.Entry]]
    sample_seconds: float = 0.02
    slowdown_cutoff: float = math.inf


TABLES = {
    "layer": Table(table_cases.LAYER_CASES, table_entries.list_layer_entries),
    "decode": Table(table_cases.DECODE_CASES, table_entries.list_decode_entries),
    "dense": Table(table_cases.DENSE_CASES, table_entries.list_dense_entries, 0.01),
    timings.CONFIGS: Table(table_cases.CONFIG_CASES, table_entries.list_config_entries, 0.005, 1.5),
    "peers": Table(table_cases.PEER_CASES, table_entries.list_peer_entries),
}


def _parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument("directory", type=Path, metavar="DIRECTORY")
    add_argument("tables", nargs="+", choices=TABLES, metavar="TABLE", help=f"in this order, from: {' '.join(TABLES)}")
    add_argument("--commit", default="unknown", help="the commit that is timed, for environment.json")
    add_argument("--list", action="store_true", help="print the names of the selected cases, and exit")
    add_argument("--cases", type=re.compile, default="", help="a regular expression for the names of the cases to run")
    add_argument(
        "--candidates", type=re.compile, default="", help="a regular expression for the non-default candidates to run"
    )
    defaults = ", ".join(f"{name} {table.sample_seconds}" for name, table in TABLES.items())
    add_argument("--sample-seconds", type=float, help=f"the length of a sample (default: {defaults})")
    add_argument("--rounds", type=parse_positive_int, default=3, help="samples for each median (default: %(default)s)")
    add_argument("--budget", type=float, default=math.inf, help="seconds after which no further case starts")
    add_argument(
        "--timeout",
        type=int,
        default=90,
        help="seconds that one case may take, or 0 for no limit (default: %(default)s)",
    )
    add_argument("--seed", type=int, default=0, help="for the data and the routing")
    add_argument("--tiny", action="store_true", help="tiny shapes, to see that everything runs")
    return parser.parse_args(arguments)


def _format_case_name(table: str, case: Case) -> str:
    columns = timings.get_case_columns(case)
    return "/".join([table, *filter(None, map(columns.get, timings.CASE_COLUMNS))])


def _select_cases(options: argparse.Namespace) -> list[tuple[str, Case]]:
    """--cases matches the names of the full-size cases, even with --tiny."""
    cases = [(table, case) for table in options.tables for case in TABLES[table].cases]
    cases = [(table, case) for table, case in cases if options.cases.search(_format_case_name(table, case))]
    return list(dict.fromkeys((table, make_tiny_case(case) if options.tiny else case) for table, case in cases))


def _make_settings(table: Table, options: argparse.Namespace) -> Settings:
    sample_seconds = table.sample_seconds if options.sample_seconds is None else options.sample_seconds
    return Settings(options.seed, sample_seconds, options.rounds, options.candidates, table.slowdown_cutoff)


def _describe_sampling(table: str, options: argparse.Namespace) -> str:
    settings = _make_settings(TABLES[table], options)
    return f"median of {settings.round_count} samples of {settings.sample_seconds} s, seed {settings.seed}"


def _format_candidate(row: timings.Row) -> str:
    return f"{row['candidate']} {row['weights']}".strip()


def _print_result(name: str, result: Result, elapsed_seconds: float) -> None:
    print(f"[{elapsed_seconds:5.1f} s] {name}")
    if "error" in result:
        print(f"    FAILED: {result['error']}", flush=True)
        return
    passed_rows = sorted((row for row in result["rows"] if not row["failure"]), key=lambda row: row["microseconds"])
    times = [f"{_format_candidate(row)} {row['microseconds']} us" for row in passed_rows]
    largest_error = max((float(row.get("error", 0)) for row in passed_rows), default=math.nan)
    failures = [f"FAILED {_format_candidate(row)}: {row['failure']}" for row in result["rows"] if row["failure"]]
    for line in [f"{', '.join(times[:5])}; largest error {largest_error}", *failures, *result["notes"]]:
        print(f"    {line}", flush=True)


def _run_cases(worker: Worker, cases: Sequence[tuple[str, Case]], options: argparse.Namespace, start: float) -> bool:
    """Returns whether jaxgemm passed every case that ran."""
    all_passed = True
    for index, (table, case) in enumerate(cases):
        if time.monotonic() - start > options.budget:
            print(f"--budget={options.budget:.0f} s ended the run, with {len(cases) - index} cases left")
            break
        settings = _make_settings(TABLES[table], options)
        result = worker.call_isolated(options.timeout, measure_case, TABLES[table].list_entries, case, settings)
        if "error" not in result:
            timings.append_rows(options.directory, table, result["rows"])
            if result["kernel_rows"] and case.op in LAYER_OPS:
                timings.append_rows(options.directory, timings.LAYER_KERNELS, result["kernel_rows"])
        _print_result(_format_case_name(table, case), result, time.monotonic() - start)
        all_passed &= "error" not in result and not result["has_failed"]
    return all_passed


def main(arguments: Sequence[str] | None = None) -> int:
    options, start = _parse_options(arguments), time.monotonic()
    cases = _select_cases(options)
    if not cases:
        sys.exit(f"No case of {', '.join(options.tables)} matches --cases={options.cases.pattern!r}. Try --list.")
    if options.list:
        print(*(_format_case_name(table, case) for table, case in cases), sep="\n")
        return 0

    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.45")  # the remaining GPU memory is for torch
    os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # autotuning takes minutes for each shape
    with contextlib.closing(Worker()) as worker:
        environment = {"commit": options.commit} | worker.call(describe_environment, options.tiny)
        environment |= {f"{table}_sampling": _describe_sampling(table, options) for table, _ in cases}
        try:
            saved_rows = {table: timings.read_rows(options.directory, table) for table in options.tables}
            timings.record_environment(options.directory, environment)
        except ValueError as error:
            sys.exit(str(error))
        new_cases = [(table, case) for table, case in cases if not timings.contains_case(saved_rows[table], case)]
        print(f"{len(new_cases)} cases to run; {len(cases) - len(new_cases)} are already in {options.directory}")
        return 0 if _run_cases(worker, new_cases, options, start) else 1


if __name__ == "__main__":
    sys.exit(main())
