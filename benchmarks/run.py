"""Checks and times every jaxgemm op and its peers, on the GPU if JAX has one, else on the CPU."""

import argparse
import dataclasses
import importlib.util
import json
import re
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import report
from candidates import BATCH_INVARIANT, JAXGEMM, REFERENCE, list_candidates
from cases import Case, list_all_cases, make_tiny_case
from machine import measure_machine
from measure import measure_candidate
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]
from worker import Worker


def _parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_argument = parser.add_argument
    add_argument("filters", nargs="*", type=re.compile, help="regular expressions that a case's name must all contain")
    add_argument("--list", action="store_true", help="print the names of the cases and stop")
    default_peers = f"^(?!{REFERENCE}|{BATCH_INVARIANT})"
    add_argument("--peers", type=re.compile, default=default_peers, help="a regular expression for the peers to run")
    add_argument("--budget", type=float, default=float("inf"), help="seconds after which no further case starts")
    add_argument("--duration", type=float, default=0.15, help="seconds to time each candidate for")
    add_argument("--timeout", type=int, default=180, help="seconds that one candidate may take on one case")
    add_argument("--seed", type=int, default=0, help="for the data, the routing and the random shapes")
    add_argument(
        "--output", type=Path, default=Path("results"), help="directory for table.md, results.json and chart.png"
    )
    add_argument(
        "--resume", action="store_true", help="keep the cases that the output directory has, and run the others"
    )
    add_argument("--tiny", action="store_true", help="a GPU's cases and peers on tiny shapes, to see that they run")
    return parser.parse_args(arguments)


def _run_case(worker: Worker, case: Case, is_gpu: bool, options: argparse.Namespace) -> dict[str, Any]:
    results = {}
    for candidate in list_candidates(case, is_gpu):
        if not candidate.is_installed:
            results[candidate.name] = {"skipped": f"{candidate.module} is not installed"}
        elif candidate.name == JAXGEMM or options.peers.search(candidate.name):
            timeout = options.timeout * candidate.timeout_factor
            results[candidate.name] = worker.call_isolated(
                timeout, measure_candidate, case, candidate.name, options.seed, options.duration
            )
        if "seconds" not in results[JAXGEMM]:
            break  # there is no jaxgemm time to compare the peers with
    return {"name": case.name, **dataclasses.asdict(case), "results": results}


def _select_cases(is_gpu: bool, options: argparse.Namespace) -> list[Case]:
    """The filters match the names of the full-size cases, even with --tiny."""
    unfiltered_cases = list_all_cases(is_gpu or options.tiny, options.seed)
    cases = [case for case in unfiltered_cases if all(pattern.search(case.name) for pattern in options.filters)]
    return list(dict.fromkeys(map(make_tiny_case, cases))) if options.tiny else cases


def _read_completed_cases(machine: dict[str, Any], directory: Path) -> list[dict[str, Any]]:
    path = directory / "results.json"
    if not path.exists():
        return []
    previous_run = json.loads(path.read_text())
    for key in ("hardware", "implementation", "versions"):
        if previous_run["machine"][key] != machine[key]:
            sys.exit(f"Cannot resume {path}: it has the {key} {previous_run['machine'][key]}, not {machine[key]}.")
    return previous_run["cases"]


def main(arguments: Sequence[str] | None = None) -> int:
    options, start, worker = _parse_options(arguments), time.monotonic(), Worker()
    machine = worker.call(measure_machine, 0 if options.list else 4 * options.duration, options.tiny)
    cases = _select_cases(machine["gpu"], options)
    if not cases:
        sys.exit("No case matches all filters. --list prints the names.")
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return 0

    completed_cases = _read_completed_cases(machine, options.output) if options.resume else []
    completed_names = {case["name"] for case in completed_cases}
    cases = [case for case in cases if case.name not in completed_names]
    command = shlex.join(["python", sys.argv[0], *(sys.argv[1:] if arguments is None else arguments)])
    run = {
        "command": command,
        "machine": machine,
        "planned": len(completed_cases) + len(cases),
        "cases": completed_cases,
    }
    for case in (progress := tqdm(cases, unit="case", dynamic_ncols=True)):
        progress.set_postfix_str(case.name)
        run["cases"].append(_run_case(worker, case, machine["gpu"], options))
        report.save_results(run, options.output)  # saved after each case, so that a killed run keeps its results
        if time.monotonic() - start > options.budget:
            break
    progress.close()
    worker.close()
    print(report.format_report(run))
    # On a GPU fewer peers run under a transformation, so those ratios would inflate the mean.
    compared_results = [
        row for row in report.list_case_results(run) if row.fastest_peer and (row.mode == "jit" or not machine["gpu"])
    ]
    if not compared_results:
        print("Skipped the chart: no case was measured with a peer.")
    elif importlib.util.find_spec("matplotlib"):
        importlib.import_module("chart").draw_chart(run, compared_results, options.output / "chart.png")
    else:
        print("Skipped the chart: matplotlib is not installed.")
    return any("seconds" not in case["results"][JAXGEMM] for case in run["cases"])


if __name__ == "__main__":
    sys.exit(main())
