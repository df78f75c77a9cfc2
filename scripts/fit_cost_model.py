"""Fits the constants of the Hopper cost model to benchmarks/timings, and reports the held-out shapes separately.

Usage: python scripts/fit_cost_model.py [--report-only]. It needs scipy and a build for sm_90, but no GPU.
Copy the constants that it prints into ffi/cuda/gemm/sm90/cost_model.h.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from config_timings import TimedGemm, read_timed_gemms
from jaxgemm_kernels import cuda
from scipy.optimize import differential_evolution

# The search interval of each constant, as multiples of its current value.
SEARCH_RANGE = (0.4, 2.5)
# Config selection depends only on the ranking, so a wrong ranking costs more than a wrong time.
RATIO_LOSS_WEIGHT = 10
RANKING_LOSS_WEIGHT = 60
RANKING_MARGIN = 0.003


def estimate_times(gemm: TimedGemm, constants: Mapping[str, float]) -> dict[str, float]:
    return cuda.estimate_h100_times(gemm.form, *gemm.shape, constants)[1]


def compute_loss(gemm: TimedGemm, constants: Mapping[str, float]) -> float:
    """Returns the squared error in log time, plus a hinge loss if no fastest config is ranked first."""
    estimates = estimate_times(gemm, constants)
    errors = [math.log(estimates[config] / time) for config, time in gemm.microseconds.items()]
    mean_error = statistics.fmean(errors)
    loss = mean_error**2 + RATIO_LOSS_WEIGHT * statistics.fmean((error - mean_error) ** 2 for error in errors)
    if slower_configs := gemm.slower_configs:
        acceptable_configs = gemm.microseconds.keys() - slower_configs
        other_configs = estimates.keys() - acceptable_configs
        log_margin = math.log(
            min(map(estimates.__getitem__, other_configs)) / min(map(estimates.__getitem__, acceptable_configs))
        )
        loss += RANKING_LOSS_WEIGHT * max(RANKING_MARGIN - log_margin, 0)
    return loss


def fit_constants(gemms: Sequence[TimedGemm]) -> dict[str, float]:
    def make_constants(values: Sequence[float]) -> dict[str, float]:
        return {name: round(float(value), 3) for name, value in zip(cuda.cost_constants, values, strict=True)}

    def compute_total_loss(values: Sequence[float]) -> float:
        constants = make_constants(values)
        return statistics.fmean(compute_loss(gemm, constants) for gemm in gemms)

    initial_values = list(cuda.cost_constants.values())
    bounds = [(SEARCH_RANGE[0] * value, SEARCH_RANGE[1] * value) for value in initial_values]
    result = differential_evolution(
        compute_total_loss, bounds, x0=initial_values, rng=0, popsize=8, maxiter=100, polish=False
    )
    return make_constants(result.x)


def print_report(title: str, gemms: Sequence[TimedGemm], constants: Mapping[str, float]) -> None:
    errors, mispredictions = [], []
    for gemm in gemms:
        estimates = estimate_times(gemm, constants)
        errors += [abs(math.log(estimates[config] / time)) for config, time in gemm.microseconds.items()]
        selected_config = min(estimates, key=estimates.__getitem__)
        if gemm.slower_configs and (selected_config in gemm.slower_configs or selected_config not in gemm.microseconds):
            status = "slower" if selected_config in gemm.microseconds else "untimed"
            mispredictions.append(f"  {gemm.name}: selects {selected_config} ({status}), not {gemm.fastest_config}")
    significant_gemm_count = sum(bool(gemm.slower_configs) for gemm in gemms)
    print(f"{title}: {len(gemms)} GEMMs, with a median error in time of {math.expm1(statistics.median(errors)):.1%}.")
    correct_count = significant_gemm_count - len(mispredictions)
    print(
        f"It selects a fastest config in {correct_count} of the {significant_gemm_count} GEMMs that have a clear one."
    )
    print(*mispredictions, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report-only", action="store_true", help="keep the constants of this build")
    options = parser.parse_args()
    gemms = read_timed_gemms()
    training_gemms = [gemm for gemm in gemms if not gemm.is_held_out]
    constants = cuda.cost_constants if options.report_only else fit_constants(training_gemms)
    print(*(f"{name} = {value}" for name, value in constants.items()), sep="\n")
    print_report("Fitted", training_gemms, constants)
    print_report("Held out", [gemm for gemm in gemms if gemm.is_held_out], constants)


if __name__ == "__main__":
    main()
