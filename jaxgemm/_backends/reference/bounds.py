"""Converts arbitrary group sizes to row ranges that are clamped to the operands."""

import jax.numpy as jnp
from jax import Array, lax


def compute_group_bounds(
    sizes: Array, first_group: Array, group_count: int, first_row: Array | int, row_count: int
) -> Array:
    """[*B, group_count + 1]: the row offsets of the groups that start at `first_group`.

    The offsets are relative to `first_row`, and clamped to [0, row_count].
    """
    end_row = jnp.asarray(first_row + row_count, jnp.int32)
    axis = sizes.ndim - 1
    # The unsigned sum exceeds `end_row` before it can wrap around, and the running maximum then keeps it saturated.
    cumulative_sizes = lax.cumsum(jnp.clip(sizes, 0, end_row).astype(jnp.uint32), axis)
    ends = lax.cummax(jnp.minimum(cumulative_sizes, end_row.astype(jnp.uint32)), axis).astype(jnp.int32)
    starts = jnp.pad(ends, [(0, 0)] * axis + [(1, 0)])

    group_offsets = lax.broadcasted_iota(jnp.int32, (1,) * first_group.ndim + (group_count + 1,), first_group.ndim)
    local_groups = jnp.clip(first_group[..., None] + group_offsets, 0, sizes.shape[-1])
    local_starts = jnp.take_along_axis(starts, local_groups, -1)
    return jnp.maximum(local_starts - first_row, 0)
