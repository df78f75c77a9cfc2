"""Power-of-two scales that bring f32 rows into f16's range, so that their GEMMs run on the f16 tensor cores.

Each row has its own scale, and keeps 11 bits in every element down to 2^-29 of its largest magnitude. Non-finite
elements do not affect a scale.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..protocol import Rows

# A scaled row's largest element is below 2^15, so rounding it cannot overflow.
_SCALED_EXPONENT = 15
# The minimum exponent, used for a row of zeros. It keeps the row's scale and its reciprocal normal in f32.
_MIN_F32_EXPONENT = -110
_MIN_F16_EXPONENT = -24
_F32_EXPONENT_BIAS = 127
_F32_MANTISSA_BITS = 23


def _get_exponent(x: Array) -> Array:
    """floor(log2(x)), for positive, normal f32 values."""
    return (lax.bitcast_convert_type(x, jnp.int32) >> _F32_MANTISSA_BITS) - _F32_EXPONENT_BIAS


def _make_power_of_two(exponent: Array) -> Array:
    """Exactly 2^exponent in f32, or 0 below the normal range."""
    biased_exponent = jnp.clip(exponent + _F32_EXPONENT_BIAS, 0, 2 * _F32_EXPONENT_BIAS)
    return lax.bitcast_convert_type(biased_exponent << _F32_MANTISSA_BITS, jnp.float32)


def _get_row_exponents(rows: Array, min_exponent: int) -> Array:
    """For each row, the least exponent above `min_exponent` whose power of two exceeds every finite magnitude."""
    magnitudes = jnp.where(jnp.isfinite(rows), abs(rows), 0).astype(jnp.float32)
    return _get_exponent(jnp.max(magnitudes, 1, initial=2.0**min_exponent)) + 1


def scale_to_f16(rows: Array) -> Rows:
    """Converts the f32 `rows` to f16 values and a scale for each row."""
    exponents = _get_row_exponents(rows, _MIN_F32_EXPONENT) - _SCALED_EXPONENT
    values = (rows * _make_power_of_two(-exponents)[:, None]).astype(jnp.float16)
    return Rows(values, scales=_make_power_of_two(exponents))


def split_row_scales(
    row_scales: Array, other_operand: Rows, token_of_row: Array, group_sizes: Array
) -> tuple[Array, Array]:
    """Factors `row_scales` for a K-grouped GEMM with the f16 `other_operand`.

    Returns row factors, which keep each row of `other_operand` within f16's range, and a scale for each group's result.
    """
    row_exponents = _get_exponent(row_scales)
    other_exponents = _get_row_exponents(other_operand.array, _MIN_F16_EXPONENT)
    term_exponents = row_exponents + (other_exponents[token_of_row] if other_operand.by_token else other_exponents)

    # The padding rows form one extra group, at the end.
    row_indices = jnp.arange(row_scales.size, dtype=jnp.int32)
    group_of_row = jnp.sum(row_indices[:, None] >= jnp.cumsum(group_sizes), 1, jnp.int32)
    max_exponents = jax.ops.segment_max(term_exponents, group_of_row, group_sizes.size + 1, indices_are_sorted=True)
    # An empty group's maximum is the least int32.
    group_exponents = jnp.maximum(max_exponents, 2 * _MIN_F32_EXPONENT) - _SCALED_EXPONENT
    row_factors = _make_power_of_two(row_exponents - group_exponents[group_of_row])
    return row_factors, _make_power_of_two(group_exponents[:-1])
