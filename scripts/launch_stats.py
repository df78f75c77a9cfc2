"""Runs a function under tools/ptxsim, and checks metrics derived from the statistics of its kernel launches."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

sys.path.append(str(Path(__file__).parents[1] / "tools"))

from bounds import Metric as Metric
from bounds import check_bounds

H100_SM_COUNT = 132


def record_launches(function: Callable[..., Any], *operands: Any) -> list[dict[str, Any]]:
    """Calls `function` under jit, and returns the PTXSIM_STATS record of each launch."""
    stats_path = Path(os.environ["PTXSIM_STATS"])
    stats_path.write_text("")
    jax.block_until_ready(jax.jit(function)(*operands))
    return [json.loads(line) for line in stats_path.read_text().splitlines()]


def make_ones(*shape: int, dtype: Any = jnp.bfloat16) -> Array:
    return jnp.ones(shape, dtype)


def enforce_bounds(metrics: Iterable[Metric]) -> None:
    """Prints every metric, and exits with an error if any exceeds its bound."""
    sys.exit("\n".join(check_bounds(metrics)) or None)
