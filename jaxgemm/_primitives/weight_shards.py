"""Converts one shard of a stored weight to the operand that a backend reads.

This runs inside the primitives, so that differentiation cannot save a converted copy at each step of a scan.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._backends.problem import Operand
from .._backends.reference.slices import read_slice
from .._dtypes import get_accumulator_dtype, is_integer
from .._numerics import Numerics
from .._quantization.blocks import QuantizationParams, reduce_blocks, repeat_blocks
from .._quantization.formats import KERNEL_SCALE_DTYPES, KERNEL_ZERO_POINT_DTYPES
from .._transforms.sharding.rule import BlockSubscript
from .._transforms.sharding.shard import Shard

# The layer axes of the weights and the bias. The indices are negative, since batch axes come first.
_LAYER_AXIS = -4
_BIAS_LAYER_AXIS = -3


def get_zero_point_subscripts(zero_points: Array | None, scale_subscripts: str) -> str | None:
    if zero_points is None:
        return None
    return scale_subscripts if zero_points.ndim > 0 else ""


class _SplitAxis(NamedTuple):
    """A matrix axis whose shards start inside blocks. Its scales are replicated, and split into sub-blocks."""

    axis: int
    split_count: int  # sub-blocks in each stored block
    local_sub_block_count: int  # sub-blocks in one shard
    total_sub_block_count: int  # sub-blocks in all shards
    start: Array | int  # the index of this shard's first sub-block

    def get_repeats(self, rank: int) -> list[int]:
        repeats = [1] * rank
        repeats[self.axis] = self.split_count
        return repeats

    def get_total_shape(self, array: Array) -> list[int]:
        shape = list(array.shape)
        shape[self.axis] = self.total_sub_block_count
        return shape


class ShardBlocks(NamedTuple):
    """The blocks of one shard. Stored blocks that span two shards are split into smaller ones, which is exact."""

    shape: tuple[int, ...]
    split_axes: tuple[_SplitAxis, ...]

    @classmethod
    def from_shard(
        cls, block_subscripts: Sequence[BlockSubscript], shard: Shard, value_shape: Sequence[int]
    ) -> "ShardBlocks":
        shape, split_axes = [], []
        for axis, block in enumerate(block_subscripts, -2):
            subscript = shard.get_base_subscript(block.parent)
            length, shard_count = value_shape[axis], shard.get_shard_count(subscript)
            if shard_count == 1 or block.subscript in shard.axes or block.block_length >= length * shard_count:
                shape.append(block.block_length)
                continue
            shape.append(math.gcd(length, block.block_length))
            sub_block_count = length // shape[-1]
            split_count = block.block_length // shape[-1]
            split_axes.append(
                _SplitAxis(
                    axis,
                    split_count,
                    sub_block_count,
                    sub_block_count * shard_count,
                    shard.get_offset(subscript, sub_block_count),
                )
            )
        return cls(tuple(shape), tuple(split_axes))

    def split_blocks(self, array: Array) -> Array:
        """Converts the stored scales or zero points to those of this shard's sub-blocks."""
        for split_axis in self.split_axes:
            if array.shape[split_axis.axis] > 1:
                repeated = repeat_blocks(array, split_axis.get_repeats(array.ndim), split_axis.get_total_shape(array))
                array = lax.dynamic_slice_in_dim(
                    repeated, split_axis.start, split_axis.local_sub_block_count, array.ndim + split_axis.axis
                )
        return array

    def merge_blocks(self, gradient: Array) -> Array:
        """The transpose of `split_blocks`: this shard's term of the stored scales' gradient."""
        for split_axis in self.split_axes:
            zeros = jnp.zeros(split_axis.get_total_shape(gradient), gradient.dtype)
            padded = lax.dynamic_update_slice_in_dim(zeros, gradient, split_axis.start, gradient.ndim + split_axis.axis)
            gradient = reduce_blocks(jnp.sum, padded, split_axis.get_repeats(gradient.ndim))
        return gradient


class StoredWeights(NamedTuple):
    """One shard of a weight. The leading axes of its values, scales and zero points broadcast against each other."""

    values: Array
    bias: Array | None
    scales: Array | None
    zero_points: Array | None
    layer: Array | None


def prepare_weights(
    weights: StoredWeights, block_subscripts: Sequence[BlockSubscript], shard: Shard, numerics: Numerics
) -> tuple[Operand, Array | None, Array | None]:
    """Returns the matrices, bias and layer index for a backend. Most weights need no conversion.

    If converting the whole stack would write more bytes than one layer has, only the selected layer is converted.
    """
    shard_blocks = ShardBlocks.from_shard(block_subscripts, shard, weights.values.shape)

    def convert_for_backend(weights: StoredWeights) -> StoredWeights:
        return _convert_weights(weights, shard_blocks, numerics)

    converted_weights = convert_for_backend(weights)
    if weights.layer is not None:
        converted_bits = sum(
            _count_bits(new_array)
            for new_array, old_array in zip(converted_weights, weights, strict=True)
            if new_array is not old_array
        )
        layer_bits = _count_bits(weights.values) // weights.values.shape[_LAYER_AXIS]
        if jax.core.max_dim(converted_bits, layer_bits) != layer_bits:
            converted_weights = convert_for_backend(_select_layer(weights, weights.layer))
    values, bias, scales, zero_points, layer = converted_weights
    quantization = None if scales is None else QuantizationParams(scales, zero_points, shard_blocks.shape)
    return Operand(values, quantization=quantization), bias, layer


def _count_bits(array: Any) -> int:
    return array.size * jax.dtypes.itemsize_bits(array.dtype)


def _convert_weights(weights: StoredWeights, shard_blocks: ShardBlocks, numerics: Numerics) -> StoredWeights:
    """Casts and broadcasts `weights`. An array that needs no conversion is returned as the same object."""
    values, _, scales, zero_points, _ = weights
    if scales is None:
        needs_conversion = is_integer(values.dtype) and values.dtype != numerics.dtype
        return weights._replace(values=numerics.cast_operand(values)) if needs_conversion else weights

    arrays = [array for array in (values, scales, zero_points) if array is not None]
    leading_shape = jnp.broadcast_shapes(*(array.shape[:-2] for array in arrays))

    def broadcast_leading_axes(array: Array, matrix_shape: Sequence[int]) -> Array:
        shape = (*leading_shape, *matrix_shape[-2:])
        return array if array.shape == shape else jnp.broadcast_to(array, shape)

    def convert_block_array(array: Array, kernel_dtypes: Sequence[Any]) -> Array:
        if array.dtype not in kernel_dtypes:
            array = array.astype(get_accumulator_dtype(numerics.dtype))
        return shard_blocks.split_blocks(broadcast_leading_axes(array, scales.shape))

    return weights._replace(
        values=broadcast_leading_axes(values, values.shape),
        scales=convert_block_array(scales, KERNEL_SCALE_DTYPES),
        zero_points=None if zero_points is None else convert_block_array(zero_points, KERNEL_ZERO_POINT_DTYPES),
    )


def _select_layer(weights: StoredWeights, layer: Array) -> StoredWeights:
    """Slices each stack to the single layer `layer`."""

    def slice_constant(stack: Any) -> Any:
        if stack is None or stack.ndim == 0:
            return stack
        batch_shape = stack.shape[:_LAYER_AXIS]
        return read_slice(lax.stop_gradient(stack), [*[jnp.int32(0)] * len(batch_shape), layer], [*batch_shape, 1])

    def slice_differentiable(stack: Array | None, axis: int) -> Array | None:
        if stack is None:
            return None
        return lax.dynamic_slice_in_dim(stack, layer, 1, stack.ndim + axis, allow_negative_indices=False)

    return StoredWeights(
        values=slice_constant(weights.values),
        bias=slice_differentiable(weights.bias, _BIAS_LAYER_AXIS),
        scales=slice_differentiable(weights.scales, _LAYER_AXIS),
        zero_points=slice_constant(weights.zero_points),
        layer=jnp.int32(0),
    )
