"""Validates and infers block shapes. Shapes that allow two different block layouts raise."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from .._private_jax import has_variance_types
from .blocks import count_blocks


def expand_block_shape(op: str, name: str, block_shape: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Validates a user's `block_shape`, and returns it with one length for each axis of `shape`."""
    is_sequence = isinstance(block_shape, tuple)
    if not is_sequence or not all(
        isinstance(block_length, int | np.integer) and block_length > 0 for block_length in block_shape
    ):
        raise ValueError(f"{op}: {name} must be a tuple of positive integers, got {block_shape!r}")
    padded_shape = (1,) * len(shape) + tuple(map(int, block_shape))
    extra_axis_count = len(padded_shape) - len(shape)
    if any(block_length != 1 for block_length in padded_shape[:extra_axis_count]):
        raise ValueError(f"{op}: {name} must have no more axes than the weight {shape}, got {block_shape}")
    return padded_shape[extra_axis_count:]


def resolve_block_shape(
    op: str, name: str, value_shape: tuple[int, ...], scale_shape: tuple[int, ...], block_shape: Any
) -> tuple[int, ...]:
    """One block length for each axis: `block_shape` checked against the two shapes, or inferred if it is None."""
    if scale_shape == ():
        scale_shape = (1,) * len(value_shape)
    if len(scale_shape) != len(value_shape):
        raise ValueError(
            f"{op}: {name}.scales must be a scalar or have the rank of the values {value_shape}, got {scale_shape}"
        )
    if block_shape is None:
        return _infer_block_shape(op, name, value_shape, scale_shape)

    expanded_shape = expand_block_shape(op, f"{name}.block_shape", block_shape, value_shape)
    expected_shape = count_blocks(value_shape, expanded_shape)
    if scale_shape != expected_shape:
        raise ValueError(
            f"{op}: {name}.scales must have shape {expected_shape} for values {value_shape} in blocks of "
            f"{block_shape}, got {scale_shape}"
        )
    return expanded_shape


def divide_shapes(shape: Sequence[int], block_counts: Sequence[int]) -> tuple[int, ...]:
    """The block shape that divides `shape` into `block_counts` equal blocks, rounded down."""
    return tuple(max(length // max(block_count, 1), 1) for length, block_count in zip(shape, block_counts, strict=True))


def _infer_block_shape(
    op: str, name: str, value_shape: tuple[int, ...], scale_shape: tuple[int, ...]
) -> tuple[int, ...]:
    block_shape = divide_shapes(value_shape, scale_shape)
    for axis, (length, block_count, block_length) in enumerate(zip(value_shape, scale_shape, block_shape, strict=True)):
        if block_count * block_length != length:
            raise ValueError(
                f"{op}: {name} needs a block_shape, since the shape {scale_shape} of its scales does not divide "
                f"the shape {value_shape} of its values"
            )
        if block_count == 1 or block_length == 1 or jax.export.is_symbolic_dim(length):
            continue
        # A shorter block would need more scales, so only the next power of two can also fit.
        power_of_two = 1 << (block_length - 1).bit_length()
        if power_of_two != block_length and math.ceil(length / power_of_two) == block_count:
            raise ValueError(
                f"{op}: {name} needs a block_shape: along axis {axis}, blocks of {block_length} and of "
                f"{power_of_two} both fit values {value_shape} with scales {scale_shape}"
            )
    return block_shape


def has_ambiguous_parts(part_length: int, part_count: int, block_length: int) -> bool:
    """Whether blocking `part_count` equal parts of an axis separately gives as many blocks as blocking the whole axis.

    If so, the number of scales does not determine whether each part starts a new block.
    """
    if jax.export.is_symbolic_dim(part_length):
        return False
    padding = -part_length % block_length
    return 0 < part_count * padding < block_length


def require_unambiguous_shards(op: str, name: str, values: Array, scales: Array, block_shape: Sequence[int]) -> None:
    """Raises if the block layout depends on which axis an enclosing `shard_map` sharded. Types do not record that."""
    mesh = jax.sharding.get_abstract_mesh()
    mesh_axes = jax.typeof(scales).manual_axis_type.varying if has_variance_types() else mesh.manual_axes
    shard_counts = [mesh.shape[axis] for axis in mesh_axes if mesh.shape[axis] > 1]
    for axis, (length, block_length) in enumerate(zip(values.shape, block_shape, strict=True)):
        if shard_counts and has_ambiguous_parts(length, min(shard_counts), block_length):
            raise ValueError(
                f"{op}: inside shard_map, axis {axis} of {name} {values.shape} is ambiguous in blocks of "
                f"{block_length}: it is either a whole axis with a partial last block, or one of {min(shard_counts)} "
                f"shards of an axis of {length * min(shard_counts)}, which start inside blocks. Before shard_map, "
                f"call split_blocks with a block length that divides both, such as {math.gcd(length, block_length)}."
            )
