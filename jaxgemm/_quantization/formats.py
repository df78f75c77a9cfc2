"""The table of quantised formats. On the Python side, a new format needs only an entry in `FORMATS`."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from .._dtypes import FLOAT_DTYPES, is_integer

_F32 = np.finfo(np.float32)


@dataclasses.dataclass(frozen=True)
class QuantizedFormat:
    """A dtype that `Quantized.values` may have, and how `quantize` rounds to it."""

    dtype: DTypeLike
    min_value: float  # `min_value` and `max_value` bound the rounded values, before `zero_point` is added
    max_value: float
    # Returns each block's candidate scales, from the format and the block's largest positive and negative magnitudes.
    # `quantize` selects the one with the least squared error. Each must be normal and keep every value finite.
    list_scales: Callable[["QuantizedFormat", Array, Array], list[Array]]
    scale_dtype: DTypeLike = jnp.float32
    zero_point: int | None = None

    @property
    def is_symmetric(self) -> bool:
        return self.min_value == -self.max_value

    def round_values(self, scaled_values: Array) -> Array:
        """Rounds `scaled_values` into the format's range: in f32 for an integer format, and otherwise in `dtype`."""
        clipped_values = jnp.clip(scaled_values, self.min_value, self.max_value)
        return jnp.round(clipped_values) if is_integer(np.dtype(self.dtype)) else clipped_values.astype(self.dtype)

    def clamp_scales(self, scales: Array) -> Array:
        """Keeps `scales` normal, and small enough that no dequantised value overflows f32."""
        return jnp.clip(scales, _F32.tiny, np.nextafter(np.float32(_F32.max / -self.min_value), np.float32(0)))


def _list_absmax_scales(value_format: QuantizedFormat, max_positive: Array, max_negative: Array) -> list[Array]:
    """One candidate scale, which maps the block's largest magnitude to `max_value`."""
    return [value_format.clamp_scales(jnp.maximum(max_positive, max_negative) / value_format.max_value)]


def _list_signed_scales(value_format: QuantizedFormat, max_positive: Array, max_negative: Array) -> list[Array]:
    """For a two's complement range: the absmax scale, and two signed scales that also use `min_value`."""
    magnitudes = jnp.maximum(max_positive, max_negative)
    absmax_scales = magnitudes / value_format.max_value
    # The sign maps the largest magnitude to `min_value`, or half a step beyond it.
    sign = jnp.where(max_positive > max_negative, -1, 1).astype(np.float32)
    # Values of the opposite sign must still round to at most `max_value`.
    min_scales = jnp.minimum(max_positive, max_negative) / (value_format.max_value + 0.5)
    divisors = (-value_format.min_value, 0.5 - value_format.min_value)
    clamp_scales = value_format.clamp_scales
    return [
        clamp_scales(absmax_scales),
        *(sign * clamp_scales(jnp.maximum(magnitudes / x, min_scales)) for x in divisors),
    ]


def _list_power_of_two_scales(value_format: QuantizedFormat, max_positive: Array, max_negative: Array) -> list[Array]:
    """The smallest power of two that clips no value, and the OCP MX scale, which clips the largest magnitudes."""
    max_exponent = int(np.log2(value_format.max_value))
    magnitudes = jnp.maximum(max_positive, max_negative)
    rounded_up_scales = _round_up_to_power_of_two(magnitudes / value_format.max_value)
    ocp_scales = _round_down_to_power_of_two(magnitudes) / 2**max_exponent
    max_scale = 2.0 ** (_F32.maxexp - 1 - max_exponent)
    return [jnp.clip(candidate, _F32.tiny, max_scale) for candidate in (rounded_up_scales, ocp_scales)]


def _round_down_to_power_of_two(x: Array, carry: int = 0) -> Array:
    """Adds `carry` to the bits of x, and clears the mantissa. Unlike log2 and exp2, that is exact."""
    bits = lax.bitcast_convert_type(x, np.uint32) + np.uint32(carry)
    return lax.bitcast_convert_type(bits >> _F32.nmant << _F32.nmant, np.float32)


def _round_up_to_power_of_two(x: Array) -> Array:
    return _round_down_to_power_of_two(x, carry=2**_F32.nmant - 1)


FORMATS = {
    np.dtype(entry.dtype): entry
    for entry in (
        QuantizedFormat(jnp.int8, -127.0, 127.0, _list_absmax_scales),  # symmetric, as 8-bit arithmetic expects
        QuantizedFormat(jnp.int4, -8.0, 7.0, _list_signed_scales),
        QuantizedFormat(jnp.uint4, -8.0, 7.0, _list_signed_scales, zero_point=8),
        QuantizedFormat(jnp.float8_e4m3fn, -448.0, 448.0, _list_absmax_scales),
        QuantizedFormat(jnp.float8_e5m2, -57344.0, 57344.0, _list_absmax_scales),
        QuantizedFormat(jnp.float4_e2m1fn, -6.0, 6.0, _list_power_of_two_scales, scale_dtype=jnp.float8_e8m0fnu),
    )
}
QUANTIZED_DTYPES = tuple(FORMATS)

# The dtypes of scales and zero points that the kernels read in place. Other dtypes are converted first.
KERNEL_SCALE_DTYPES = (*FLOAT_DTYPES, *map(np.dtype, (jnp.float8_e8m0fnu, jnp.float8_e4m3fn, jnp.float8_e5m2)))
KERNEL_ZERO_POINT_DTYPES = (*FLOAT_DTYPES, *QUANTIZED_DTYPES, np.dtype(np.uint8), np.dtype(np.int32))


def describe_value_dtypes() -> str:
    """The supported dtypes as a phrase, for error messages."""
    *other_names, last_name = map(str, FORMATS)
    return f"{', '.join(other_names)} or {last_name}"
