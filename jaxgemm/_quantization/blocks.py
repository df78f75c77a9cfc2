"""Arithmetic on arrays that have one scale or zero point for each block. The last block of an axis may be partial."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def count_blocks(shape: Sequence[int], block_shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-length // block_length) for length, block_length in zip(shape, block_shape, strict=True))


def pad_block_shape(block_shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """Prepends 1s to `block_shape` until it has `rank` entries."""
    return (1,) * (rank - len(block_shape)) + tuple(block_shape)


def repeat_blocks(block_array: Array, block_shape: Sequence[int], shape: Sequence[int]) -> Array:
    """Repeats each entry of `block_array` over its block of `shape`. An axis with one block keeps length 1."""
    block_array = lax.broadcast_to_rank(block_array, len(shape))
    for axis, (length, block_length) in enumerate(zip(shape, block_shape, strict=True)):
        if block_length == 1 or block_array.shape[axis] == 1:
            continue
        repeated = jnp.broadcast_to(
            jnp.expand_dims(block_array, axis + 1),
            (*block_array.shape[: axis + 1], block_length, *block_array.shape[axis + 1 :]),
        )
        block_array = lax.slice_in_dim(lax.collapse(repeated, axis, axis + 2), 0, length, axis=axis)
    return block_array


def reduce_blocks(reduce: Callable[..., Array], x: Array, block_shape: Sequence[int]) -> Array:
    """Applies `reduce`, such as `jnp.sum`, to each block of `x`. Partial blocks are padded with zeros."""
    for axis, block_length in enumerate(block_shape):
        length = x.shape[axis]
        if block_length == 1 or length == 0:
            continue
        if block_length >= length:
            x = reduce(x, axis, keepdims=True)
            continue
        if length % block_length != 0:
            x = jnp.pad(x, [(0, -length % block_length if other_axis == axis else 0) for other_axis in range(x.ndim)])
        split_shape = (*x.shape[:axis], x.shape[axis] // block_length, block_length, *x.shape[axis + 1 :])
        x = reduce(x.reshape(split_shape), axis + 1)
    return x


def has_scale_gradient(scale_dtype: np.dtype) -> bool:
    """Whether scales of `scale_dtype` have a gradient. e8m0 has no sign and no zero, so it cannot represent one."""
    return scale_dtype != jnp.float8_e8m0fnu


def subtract_zero_points(
    values: Array, zero_points: Array | None, block_shape: Sequence[int], dtype: np.dtype
) -> Array:
    """`values - zero_points` in `dtype`, with gradients stopped."""
    unscaled_values = lax.stop_gradient(values).astype(dtype)
    if zero_points is None:
        return unscaled_values
    zero_points = lax.stop_gradient(zero_points).astype(dtype)
    return unscaled_values - repeat_blocks(zero_points, pad_block_shape(block_shape, values.ndim), values.shape)


class QuantizationParams(NamedTuple):
    """The scales and zero points of a quantised array. They have the values' rank, except for a scalar zero point."""

    scales: Array
    zero_points: Array | None
    block_shape: tuple[int, ...]  # along the trailing axes; the block length is 1 along the others

    def map_arrays(self, function: Callable[[Array], Array]) -> "QuantizationParams":
        """Applies `function` to the scales and to non-scalar zero points."""
        zero_points = self.zero_points
        if zero_points is not None and zero_points.ndim > 0:
            zero_points = function(zero_points)
        return QuantizationParams(function(self.scales), zero_points, self.block_shape)

    def dequantize(self, values: Array, dtype: np.dtype) -> Array:
        compute_dtype = np.dtype(np.float64 if dtype == np.float64 else np.float32)
        block_shape = pad_block_shape(self.block_shape, values.ndim)
        weights = subtract_zero_points(values, self.zero_points, block_shape, compute_dtype)
        for factor in _split_into_normal_factors(self.scales, compute_dtype):
            weights = weights * repeat_blocks(factor, block_shape, values.shape)
        return weights.astype(dtype)


def _split_into_normal_factors(scales: Array, dtype: np.dtype) -> list[Array]:
    """Arrays whose product is `scales`. e8m0's code 0 is 2^-127, a subnormal in f32, which XLA flushes to zero."""
    if scales.dtype != jnp.float8_e8m0fnu:
        return [scales.astype(dtype)]
    codes = lax.bitcast_convert_type(scales, jnp.uint8)
    normal_scales = lax.bitcast_convert_type(jnp.maximum(codes, 1), scales.dtype)
    return [jnp.where(codes == 0, 0.5, 1).astype(dtype), normal_scales.astype(dtype)]
