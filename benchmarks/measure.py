"""Checks and times one candidate on one case of run.py. It runs in the worker process."""

import time
from functools import lru_cache

from candidates import InsufficientMemoryError, NonJaxCandidate, list_candidates
from cases import Case
from problem import Problem
from worker import Result, make_error_result

from jaxgemm._tuning.timing import is_gpu_backend, time_for_duration

_MIN_SINGLE_SAMPLE_SECONDS = 1.0

_get_problem = lru_cache(maxsize=1)(Problem)


def measure_candidate(case: Case, name: str, seed: int, duration: float) -> Result:
    """Returns the entry of the candidate `name` in results.json."""
    try:
        problem = _get_problem(case, seed)
        candidate = next(candidate for candidate in list_candidates(case, is_gpu_backend()) if candidate.name == name)
        start = time.perf_counter()
        calls, peak_bytes = candidate.prepare_calls(problem)
        prepare_end = time.perf_counter()
        candidate.synchronize(results := calls[-1]())
        first_call_seconds = time.perf_counter() - prepare_end
        candidate.check_results(problem, results)
        del results

        # NumPy and torch compile nothing on a CPU, so a long first call is a valid sample.
        needs_no_warmup = isinstance(candidate, NonJaxCandidate) and not is_gpu_backend()
        if needs_no_warmup and first_call_seconds > max(_MIN_SINGLE_SAMPLE_SECONDS, duration):
            seconds = first_call_seconds
        else:
            seconds = time_for_duration(calls, duration, candidate.synchronize)
        return {
            "seconds": seconds,
            "peak_bytes": peak_bytes,
            # An eager JAX op compiles during its first call.
            "compile_seconds": prepare_end - start + max(first_call_seconds - seconds, 0),
            "flops": problem.flops,
            "bytes": problem.total_bytes,
            "read_bytes": problem.read_bytes,
        }
    except InsufficientMemoryError as error:
        return {"does_not_fit": str(error)}
    except Exception as error:
        return make_error_result(error)
