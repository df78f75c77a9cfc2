"""Records which kernel configs a function launches."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax

from ..._kernel_choice import kernel_choice
from .library import LIBRARIES


class Launch(NamedTuple):
    signature: str
    config: str
    candidates: tuple[str, ...]  # every config that can implement this GEMM on this device


def _drain_launch_log() -> list[Launch]:
    modules = [library.module for library in LIBRARIES.values() if library.is_built]
    log_entries = [launch for module in modules for launch in module.take_launches()]
    return [Launch(signature, config, tuple(candidates)) for signature, config, candidates in log_entries]


def record_launches[Result](
    function: Callable[[], Result], forced_configs: Mapping[str, str] | None = None
) -> tuple[Result, list[Launch]]:
    """Returns `function()` and its GEMM kernel launches. `forced_configs` maps signatures to config names."""
    logging_kernel_choice = dataclasses.replace(
        kernel_choice.value.force_configs(forced_configs or {}), logs_launches=True
    )
    _drain_launch_log()  # discards the log of an earlier call that raised
    with kernel_choice(logging_kernel_choice):
        result = jax.block_until_ready(function())
    return result, _drain_launch_log()
