"""The gradient of a quantised weight's scales: the sum over each block of (values - zero_points) * weight_gradient.

The weight's gradient in f32 is 8 times the size of 4-bit values, so it is computed and reduced in tiles of rows.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._backends.reference.slices import read_slice
from .._quantization.blocks import pad_block_shape, reduce_blocks, subtract_zero_points

_TILE_COUNT = 64
_MIN_TILE_ELEMENTS = 2**18


def _select_tile_rows(layer_shape: Sequence[int], block_rows: int) -> int:
    """A tile height that is a multiple or a divisor of `block_rows`, if there are several blocks.

    `layer_shape` is the shape of one layer's values.
    """
    row_count, element_count = layer_shape[-2], math.prod(layer_shape)
    if jax.export.is_symbolic_dim(element_count) or element_count <= _MIN_TILE_ELEMENTS:
        return row_count
    tile_rows = math.ceil(row_count / min(_TILE_COUNT, element_count / _MIN_TILE_ELEMENTS))
    if block_rows >= row_count:
        return tile_rows
    if block_rows <= tile_rows:
        return tile_rows // block_rows * block_rows
    return next(rows for rows in range(tile_rows, block_rows + 1) if block_rows % rows == 0)


def compute_scale_gradient(
    values: Array,
    zero_points: Array | None,
    block_shape: Sequence[int],
    layer: Array | None,
    compute_weight_gradient: Callable[[Array, int], Array],
) -> Array:
    """The gradient of the scales of `values`.

    With a `layer`, `values` and `zero_points` are stacks [..., L, G, rows, columns], and the result is for that layer.

    `compute_weight_gradient(start, row_count)` gives those rows of each matrix's gradient. Its leading axes and those
    of `values` and `zero_points` broadcast against each other.
    """
    block_rows, row_count = block_shape[0], values.shape[-2]
    layer_shape = values.shape if layer is None else (*values.shape[:-4], *values.shape[-3:])
    tile_rows = _select_tile_rows(layer_shape, block_rows)

    def read_tile(array: Array, start: Array, tile_row_count: int) -> Array:
        if array.shape[-2] == 1:
            start, tile_row_count = jnp.int32(0), 1
        start_indices, sizes = [*[jnp.int32(0)] * (array.ndim - 2), start], [*array.shape[:-2], tile_row_count]
        if layer is None:
            return read_slice(lax.stop_gradient(array), start_indices, sizes)
        start_indices[-3], sizes[-3] = layer, 1
        return read_slice(lax.stop_gradient(array), start_indices, sizes).squeeze(-4)

    def reduce_tile(start: Array, tile_row_count: int) -> Array:
        weight_gradient = compute_weight_gradient(start, tile_row_count)
        tile_zero_points = None
        if zero_points is not None:
            tile_zero_points = read_tile(zero_points, start // block_rows, -(-tile_row_count // block_rows))
        unscaled_values = subtract_zero_points(
            read_tile(values, start, tile_row_count), tile_zero_points, block_shape, weight_gradient.dtype
        )
        return reduce_blocks(
            jnp.sum, unscaled_values * weight_gradient, pad_block_shape(block_shape, unscaled_values.ndim)
        )

    if tile_rows == row_count:
        return reduce_tile(jnp.int32(0), row_count)

    full_tile_rows = row_count - row_count % tile_rows
    tiles = lax.map(lambda start: reduce_tile(start, tile_rows), jnp.arange(0, full_tile_rows, tile_rows, jnp.int32))
    partial_sums = lax.collapse(jnp.moveaxis(tiles, 0, -3), -3, -1)
    if full_tile_rows < row_count:
        partial_sums = jnp.concatenate(
            [partial_sums, reduce_tile(jnp.int32(full_tile_rows), row_count - full_tile_rows)], -2
        )
    tiles_per_block = math.ceil(block_rows / tile_rows)
    return reduce_blocks(jnp.sum, partial_sums, pad_block_shape((tiles_per_block, 1), partial_sums.ndim))
