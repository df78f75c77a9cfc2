"""Random operands, and the check of a result's error."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_RANDOM_PERIOD = 1_000_003  # the random values repeat with this period, a prime, so that rows differ
# The maximum `compute_relative_error` for each dtype: a small multiple of its machine epsilon.
# A GPU multiplies f32 as TF32, which has the mantissa width of f16.
TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 5e-3}


@partial(jax.jit, static_argnums=(1, 2))
def _tile_values(values: Array, shape: tuple[int, ...], dtype: str) -> Array:
    return jnp.resize(values.astype(dtype), shape)


def draw_normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> Array:
    values = scale * rng.standard_normal(min(math.prod(shape), _RANDOM_PERIOD), np.float32)
    if jax.default_backend() != "cpu":
        return _tile_values(values, shape, dtype)
    # NumPy avoids a compilation. The copy puts the values in memory from XLA's allocator, as a JAX result would be.
    return jax.device_put(np.resize(values.astype(jnp.dtype(dtype)), shape), may_alias=False)


@jax.jit
def compute_relative_error(actual: Array, expected: Array) -> Array:
    """Returns the maximum of |actual - expected| / (the row maximum of |expected| + the RMS of `expected`)."""
    magnitudes = abs(expected.astype(jnp.float32))
    scale = magnitudes.max(-1, keepdims=True) + jnp.sqrt(jnp.mean(magnitudes**2))
    return jnp.nan_to_num(abs(actual.astype(jnp.float32) - expected) / scale, nan=jnp.inf).max()


def require_within_tolerance(description: str, error: float, tolerance: float) -> None:
    """Raises ArithmeticError if `error` exceeds `tolerance` or is NaN. `description` names the checked result."""
    if not error <= tolerance:
        raise ArithmeticError(f"{description} is wrong: error={error:.2g} exceeds tolerance={tolerance}")
