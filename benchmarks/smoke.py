"""Runs each kernel config once on a small case, and checks its results. A hang or a trap fails only that config."""

import argparse
import sys
from dataclasses import replace
from functools import lru_cache

import jax
from cases import Case
from problem import Problem
from worker import Result, Worker, make_error_result

from jaxgemm._backends.ffi.launches import record_launches

# Together, these cover every kernel family and every custom call. They are in order of importance.
_CASES = [
    Case("grouped", "aligned", (320, 128, 256, 3), "skewed", backward=True),
    Case("moe_mlp", "training", (96, 4, 2, 128, 64), "skewed", backward=True),
    Case("moe_mlp", "decode", (1, 8, 2, 512, 64), "balanced"),
    Case("batch_fc", "small", (5, 40, 9, 13), backward=True),
    Case("swiglu", "joined", (9, 64), backward=True),
    Case("grouped", "unaligned", (70, 33, 41, 3), "skewed", backward=True),
    Case("grouped", "f32", (70, 64, 64, 3), "skewed", backward=True, dtype="float32"),
    Case("grouped", "narrow-weights", (70, 64, 64, 3), "skewed", dtype="float32", weights_dtype="bfloat16"),
]

_get_problem = lru_cache(maxsize=1)(Problem)


def _run_case(case: Case, forced_configs: dict[str, str]) -> Result:
    try:
        problem = _get_problem(case, 0)
        call = jax.jit(problem.transform_function(problem.workload.jaxgemm_function))
        results, launches = record_launches(lambda: call(*problem.inputs[0]), forced_configs)
        problem.check_results(results)
        return {"launches": launches}
    except Exception as error:
        return make_error_result(error)


def _print_result(result: Result, description: str) -> bool:
    passed = "error" not in result
    print(f"ok      {description}" if passed else f"FAILED  {description}: {result['error']}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=int, default=60, help="seconds that one config may take")
    timeout = parser.parse_args().timeout
    worker = Worker()
    outcomes = []

    # The default configs run first, since a hang in a forced one uses much of the time limit.
    default_launches = []
    for case in (replace(case, tiny=True) for case in _CASES):
        result = worker.call_isolated(timeout, _run_case, case, {})
        launches = result.get("launches", [])
        configs = ", ".join(dict.fromkeys(launch.config for launch in launches))
        outcomes.append(_print_result(result, f"{case.name} [{configs}]"))
        default_launches += [(case, launch) for launch in launches]
    if not default_launches:
        sys.exit("No GEMM ran on kernels. `python -m jaxgemm` says why.")

    tested_configs = {(case.dtype, launch.config) for case, launch in default_launches}
    for case, launch in default_launches:
        for config in launch.candidates:
            if (case.dtype, config) not in tested_configs:
                tested_configs.add((case.dtype, config))
                result = worker.call_isolated(timeout, _run_case, case, {launch.signature: config})
                outcomes.append(_print_result(result, f"{config} for {launch.signature}"))
    worker.close()
    print(f"{sum(outcomes)} of {len(outcomes)} passed")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
