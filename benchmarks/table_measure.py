"""Compiles, checks, times and profiles the candidates of one case of a GPU table. It runs in the worker process."""

# mypy: disable-error-code="import-not-found"
import gc
import itertools
import re
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cases import Case
from layer_chain import ChainProblem
from non_jax_peers import Call
from table_entries import Entry
from timings import Row, get_case_columns
from torch_problem import synchronize
from worker import Result, make_error_result

from jaxgemm._tuning.timing import is_gpu_backend, measure_medians, time_call
from jaxgemm._tuning.values import TOLERANCES, require_within_tolerance

_MAX_QUEUE_LENGTH = 300
_MAX_CACHED_BYTES = 16 << 30  # in torch's allocator, which does not release cached memory to other CUDA libraries
_PROFILED_CALL_COUNT = 3
_MAX_KERNEL_NAME_LENGTH = 170


class Settings(NamedTuple):
    seed: int
    sample_seconds: float
    round_count: int
    candidate_pattern: re.Pattern[str]
    # A candidate that is this many times slower than the fastest is sampled once, unless it is the default or a peer.
    slowdown_cutoff: float


class Kernel(NamedTuple):
    kernel: str
    start_microseconds: float
    microseconds: float


@dataclass
class _Measurement:
    entry: Entry
    call: Call | None = None  # None if it failed to compile or to run
    seconds: float = float("inf")
    error: float | None = None
    failure: str = ""
    kernels: list[Kernel] = field(default_factory=list)

    def take_sample(self, call_count: int) -> float:
        assert self.call is not None
        return time_call(self.call, call_count, self.entry.candidate.synchronize)

    def count_calls(self, sample_seconds: float) -> int:
        return min(int(sample_seconds / self.seconds), _MAX_QUEUE_LENGTH)

    def sample_after_warmup(self, sample_seconds: float) -> float:
        """The GPU is power-limited, so an untimed run of the same call sets the clock rates first."""
        call_count = max(self.count_calls(sample_seconds), 2)
        self.take_sample(call_count)
        return self.take_sample(call_count)


def _profile_kernels(call: Call) -> list[Kernel]:
    """Returns the kernels of the last of several calls. torch's profiler also sees the kernels that XLA launches."""
    import torch

    if not is_gpu_backend():
        return []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_CALL_COUNT):
            synchronize(call())
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    events = events[-(len(events) // _PROFILED_CALL_COUNT) :]
    return [
        Kernel(event.name[:_MAX_KERNEL_NAME_LENGTH], event.time_range.start, event.time_range.elapsed_us())
        for event in events
    ]


def _check_entry(entry: Entry, compilation: Future[Any] | None) -> _Measurement:
    measurement = _Measurement(entry)
    try:
        (call,), _ = compilation.result() if compilation else entry.candidate.prepare_calls(entry.problem)
        entry.candidate.synchronize(results := call())
        measurement.call = call
        if entry.compute_error is not None:
            measurement.error = entry.compute_error(results)
            tolerance = entry.tolerance or TOLERANCES[entry.problem.case.dtype]
            require_within_tolerance("the result", measurement.error, tolerance)
    except Exception as exception:
        measurement.failure = make_error_result(exception)["error"]
    return measurement


def _check_entries(entries: Sequence[Entry]) -> list[_Measurement]:
    """jaxgemm's programs compile in parallel. The peers are prepared serially, since their autotuning runs kernels."""
    with ThreadPoolExecutor() as pool:
        compilations = [
            pool.submit(entry.candidate.prepare_calls, entry.problem) if entry.candidate.module == "jaxgemm" else None
            for entry in entries
        ]
    return list(map(_check_entry, entries, compilations))


def _time_measurements(measurements: Sequence[_Measurement], settings: Settings) -> None:
    for measurement in measurements:
        measurement.seconds = measurement.take_sample(1)
        if (call_count := measurement.count_calls(settings.sample_seconds)) > 1:
            measurement.seconds = measurement.take_sample(call_count)
    cutoff_seconds = settings.slowdown_cutoff * min((measurement.seconds for measurement in measurements), default=0)
    resampled_measurements = []
    for measurement in measurements:
        entry = measurement.entry
        if measurement.seconds > cutoff_seconds:  # a single host stall must not exclude the candidate
            call_count = max(measurement.count_calls(settings.sample_seconds), 1)
            measurement.seconds = min(measurement.seconds, measurement.take_sample(call_count))
        if measurement.seconds <= cutoff_seconds or entry.is_default or entry.candidate.module != "jaxgemm":
            resampled_measurements.append(measurement)
    samplers = {
        index: partial(measurement.sample_after_warmup, settings.sample_seconds)
        for index, measurement in enumerate(resampled_measurements)
    }
    for index, seconds in measure_medians(samplers, settings.round_count, np.random.default_rng()).items():
        resampled_measurements[index].seconds = seconds


def _make_rows(measurement: _Measurement) -> tuple[Row, list[Row]]:
    """Returns the candidate's row and its kernels' rows. For a chain, they describe one layer."""
    entry, problem = measurement.entry, measurement.entry.problem
    key_columns = get_case_columns(problem.case) | {"weights": entry.weight_format, "candidate": entry.candidate.name}
    row: Row = key_columns | {
        "is_default": int(entry.is_default),
        "flops": problem.flops,
        "failure": measurement.failure,
    }
    layer_count = 1
    if isinstance(problem, ChainProblem):
        layer_count = problem.layer_count
        row["weight_bytes"] = problem.weight_bytes if problem.weight_format == entry.weight_format else None
    if measurement.call is not None:
        row["microseconds"] = round(1e6 * measurement.seconds / layer_count, 1)
    if measurement.error is not None:
        row["error"] = f"{measurement.error:.2g}"
    kernels = measurement.kernels[-(len(measurement.kernels) // layer_count) :]
    if kernels:
        row["device_microseconds"] = round(sum(kernel.microseconds for kernel in kernels), 1)
    kernel_rows = [
        key_columns
        | {"index": index, "kernel": name, "microseconds": round(microseconds, 1)}
        | {"start_microseconds": round(start - kernels[0].start_microseconds, 1)}
        for index, (name, start, microseconds) in enumerate(kernels)
    ]
    return row, kernel_rows


def _measure_entries(entries: Sequence[Entry], settings: Settings) -> Result:
    selected_entries = [
        entry for entry in entries if entry.is_default or settings.candidate_pattern.search(entry.candidate.name)
    ]
    installed_entries = [entry for entry in selected_entries if entry.candidate.is_installed]
    notes = [
        f"skipped {entry.candidate.name}: not installed" for entry in selected_entries if entry not in installed_entries
    ]
    measurements = _check_entries(installed_entries)
    runnable_measurements = [measurement for measurement in measurements if measurement.call is not None]
    gc.disable()  # a garbage collection takes longer than a sample
    try:
        _time_measurements(runnable_measurements, settings)
    finally:
        gc.enable()
    for measurement in runnable_measurements:
        if measurement.entry.is_profiled:
            try:
                measurement.kernels = _profile_kernels(measurement.call)
            except Exception as exception:
                notes.append(
                    f"no profile of {measurement.entry.candidate.name}: {make_error_result(exception)['error']}"
                )
    rows, kernel_rows = zip(*map(_make_rows, measurements), strict=True)
    return {
        "rows": rows,
        "kernel_rows": list(itertools.chain(*kernel_rows)),
        "notes": notes,
        "has_failed": any(
            measurement.failure for measurement in measurements if measurement.entry.candidate.module == "jaxgemm"
        ),
    }


def measure_case(list_entries: Callable[[Case, int], Sequence[Entry]], case: Case, settings: Settings) -> Result:
    import torch

    # Reference cycles hold the operands of the previous case. Freezing the live objects shortens the next collection.
    gc.collect()
    gc.freeze()
    if torch.cuda.memory_reserved() > _MAX_CACHED_BYTES:
        torch.cuda.empty_cache()
    torch.manual_seed(settings.seed)
    try:
        return _measure_entries(list_entries(case, settings.seed), settings)
    except Exception as exception:
        traceback.print_exc()
        return make_error_result(exception)
