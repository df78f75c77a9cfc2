"""Decides from noisy timings whether any candidate is faster than the default."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

from .timing import Sampler, measure_medians, sample_in_rounds
from .tuning_file import TunedConfig

_SCREENING_ROUND_COUNT = 5
_PAIRED_SAMPLE_COUNT = 15
_MIN_FASTER_PAIR_COUNT = 13  # a one-sided sign test, with a false positive rate of 1 in 270
_MIN_SPEEDUP = 1.03


class Selection(NamedTuple):
    median_seconds: dict[str, float]  # keyed by candidate name
    tuned_config: TunedConfig | None  # None if no candidate is significantly faster than the default


def select_fastest(samplers: Mapping[str, Sampler], default_name: str) -> Selection:
    """Times each candidate against the default. `samplers` is keyed by name, and includes `default_name`."""
    median_seconds = measure_medians(samplers, _SCREENING_ROUND_COUNT)
    fastest_name = min(median_seconds, key=median_seconds.__getitem__)
    if fastest_name == default_name:
        return Selection(median_seconds, None)

    # The minimum of many noisy medians is biased low, so the test uses new, paired samples.
    samples = sample_in_rounds({name: samplers[name] for name in (default_name, fastest_name)}, _PAIRED_SAMPLE_COUNT)
    speedups = [
        default_seconds / fastest_seconds
        for default_seconds, fastest_seconds in zip(samples[default_name], samples[fastest_name], strict=True)
    ]
    faster_pair_count = sum(speedup > 1 for speedup in speedups)
    speedup = statistics.median(speedups)
    if faster_pair_count < _MIN_FASTER_PAIR_COUNT or speedup < _MIN_SPEEDUP:
        return Selection(median_seconds, None)
    return Selection(median_seconds, TunedConfig(fastest_name, round(speedup, 2)))
