"""The timer of the autotuner and of benchmarks/."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

# Timed calls cycle through this many bytes of operands, so that none stays cached. 5 times an H100's L2 size.
ROTATION_BYTES = 256 << 20

_GPU_QUEUE_SECONDS = 0.01
_MIN_SAMPLE_COUNT = 5

Call = Callable[[], Any]
Synchronize = Callable[[Any], Any]  # blocks until the given result of a call is ready
Sampler = Callable[[], float]  # takes one sample, in seconds per call


def is_gpu_backend() -> bool:
    return jax.default_backend() == "gpu"


def time_calls(calls: Iterator[Call], call_count: int, synchronize: Synchronize = jax.block_until_ready) -> float:
    """Returns the seconds per call of the next `call_count` of `calls`. Only the last result is synchronized."""
    start = time.perf_counter()
    for _ in range(call_count - 1):
        next(calls)()
    synchronize(next(calls)())
    return (time.perf_counter() - start) / call_count


def time_call(call: Call, call_count: int = 1, synchronize: Synchronize = jax.block_until_ready) -> float:
    """Returns the seconds per call over `call_count` repetitions of `call`."""
    return time_calls(itertools.repeat(call), call_count, synchronize)


def time_for_duration(
    calls: Sequence[Call], duration: float, synchronize: Synchronize = jax.block_until_ready
) -> float:
    """Cycles through the warmed-up `calls` for about `duration` seconds, and returns the seconds per call.

    On a GPU, each sample enqueues several calls, which hides the latency of `synchronize`. The result is the lower
    quartile of the samples, since interference only adds time.
    """
    call_cycle = itertools.cycle(calls)
    deadline = time.perf_counter() + duration
    samples = [time_calls(call_cycle, 1, synchronize)]
    call_count = max(int(_GPU_QUEUE_SECONDS / samples[0]), 1) if is_gpu_backend() else 1
    while time.perf_counter() < deadline or (len(samples) < _MIN_SAMPLE_COUNT and sum(samples) < 3 * duration):
        samples.append(time_calls(call_cycle, call_count, synchronize))
    return sorted(samples)[len(samples) // 4]


def sample_in_rounds[Key](
    samplers: Mapping[Key, Sampler], round_count: int, rng: np.random.Generator | None = None
) -> dict[Key, list[float]]:
    """Runs each sampler once per round, and returns its `round_count` samples.

    Clock rates drift and depend on the previous call, so the order varies: `rng` shuffles it in each round. Without
    `rng`, it reverses after each round.
    """
    samples: dict[Key, list[float]] = {key: [] for key in samplers}
    ordered_keys = list(samplers)
    for _ in range(round_count):
        if rng is not None:
            rng.shuffle(ordered_keys)
        for key in ordered_keys:
            samples[key].append(samplers[key]())
        ordered_keys.reverse()
    return samples


def measure_medians[Key](
    samplers: Mapping[Key, Sampler], round_count: int, rng: np.random.Generator | None = None
) -> dict[Key, float]:
    """Returns the median of each sampler's samples from `sample_in_rounds`."""
    return {key: statistics.median(samples) for key, samples in sample_in_rounds(samplers, round_count, rng).items()}
