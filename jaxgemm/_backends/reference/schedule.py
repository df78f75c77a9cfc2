"""The order in which groups are processed, and the row tiles of each group.

Shapes are static and group sizes are not, so each group uses the smallest of a few tile heights that fits it. Groups
are sorted by tile height, with one loop for each height: a `lax.switch` in a single loop would copy the result in every
iteration.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from .slices import read_at_index, read_rows

# Balanced group sizes cluster around powers of two, so the heights are slightly above those.
# Each height adds compile time.
_TILE_HEIGHTS = (1, 4, 12, 24, 48, 80, 144, 208, 288, 432)


@dataclass(frozen=True)
class Tile:
    """`height` rows of one batch element, starting at `index`. `valid_mask` [height, 1] marks the group's rows."""

    index: tuple[Array, ...]
    height: int
    valid_mask: Array

    def read_operand(self, array: Array) -> Array:
        return read_rows(array, self.index, self.height)


@dataclass(frozen=True)
class Group:
    """The non-empty row range `start:end` of one batch element. `index` is the batch indices, then the group index."""

    index: tuple[Array, ...]
    start: Array
    end: Array
    row_count: int
    tile_height: int

    def fold_tiles(self, visit: Callable[[Tile, Array], Array], carry: Array) -> Array:
        # A group with several tiles always has a tile height above half of the maximum.
        if 2 * self.tile_height <= _TILE_HEIGHTS[-1]:
            return visit(self._make_tile(self.start), carry)

        def run_iteration(i: Array, carry: Array) -> Array:
            return visit(self._make_tile(self.start + i * self.tile_height), carry)

        tile_count = _ceil_div(self.end - self.start, self.tile_height)
        return lax.fori_loop(jnp.int32(0), tile_count, run_iteration, carry)

    def _make_tile(self, start: Array) -> Tile:
        height = jax.core.min_dim(self.tile_height, self.row_count)
        # A tile that would extend past the last row starts earlier, and masks the extra rows.
        first_row = jnp.minimum(start, jnp.int32(self.row_count - height))
        row_indices = first_row + lax.broadcasted_iota(jnp.int32, (height, 1), 0)
        return Tile((*self.index[:-1], first_row), height, (row_indices >= start) & (row_indices < self.end))


def fold_groups(
    visit: Callable[[Group, Array], Array], carry: Array, bounds: Array, batch_shape: Sequence[int], row_count: int
) -> Array:
    """Calls `visit` once for each non-empty group of each batch element, in an order that depends only on `bounds`."""
    heights = (
        _TILE_HEIGHTS
        if export.is_symbolic_dim(row_count)
        else _TILE_HEIGHTS[: bisect.bisect_left(_TILE_HEIGHTS, row_count) + 1]
    )
    sizes = jnp.diff(bounds)
    group_order, offsets = _sort_by_height(sizes.ravel(), heights)
    # Batch elements along which `bounds` broadcasts share one entry of `group_order`.
    broadcast_shape = [
        size if bounds_size == 1 else 1 for size, bounds_size in zip((*batch_shape, 1), sizes.shape, strict=True)
    ]
    broadcast_count = jnp.int32(math.prod(broadcast_shape))

    def run_iteration(tile_height: int, i: Array, carry: Array) -> Array:
        bounds_index = _unravel_index(read_at_index(group_order, [lax.div(i, broadcast_count)]), sizes.shape)
        broadcast_index = _unravel_index(lax.rem(i, broadcast_count), broadcast_shape)
        start, end = read_rows(bounds, bounds_index, 2)
        return visit(
            Group(tuple(map(lax.add, bounds_index, broadcast_index)), start, end, row_count, tile_height), carry
        )

    for height_index, height in enumerate(heights):
        carry = lax.fori_loop(
            offsets[height_index] * broadcast_count,
            offsets[height_index + 1] * broadcast_count,
            partial(run_iteration, height),
            carry,
        )
    return carry


def _sort_by_height(sizes: Array, heights: Sequence[int]) -> tuple[Array, Array]:
    """Returns `group_order` and `offsets`: `group_order[offsets[i] : offsets[i + 1]]` use tiles of `heights[i]`."""
    # Splitting a long group evenly leaves no nearly empty last tile.
    tile_counts = jnp.maximum(_ceil_div(sizes, _TILE_HEIGHTS[-1]), 1)
    min_heights, group_order = lax.sort_key_val(_ceil_div(sizes, tile_counts), lax.iota(jnp.int32, sizes.size))
    return group_order, jnp.sum(min_heights[None, :] <= jnp.int32([0, *heights])[:, None], axis=1, dtype=jnp.int32)


def _ceil_div(numerator: Array, denominator: Array | int) -> Array:
    return -(-numerator // denominator)


def _unravel_index(flat_index: Array, shape: Sequence[int]) -> list[Array]:
    """`jnp.unravel_index` for shapes that may be symbolic."""
    index = []
    for size in map(jnp.int32, reversed(shape)):
        index.append(lax.rem(flat_index, size))
        flat_index = lax.div(flat_index, size)
    return index[::-1]
