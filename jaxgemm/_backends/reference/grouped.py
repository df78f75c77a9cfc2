"""The M-grouped and K-grouped (wgrad) GEMMs.

`*B` is the same number of batch axes on every operand, where size 1 broadcasts. `bounds` is int32 [*B, G + 1],
non-decreasing and within [0, M]: group g is rows `bounds[g]:bounds[g + 1]`.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ..._dtypes import get_accumulator_dtype
from ..._numerics import Numerics
from .dots import compute_transposed_dot
from .matrix_stack import MatrixStack
from .schedule import Group, Tile, fold_groups
from .slices import finalize_buffer, make_buffer, read_at_index, write_slice


def compute_m_grouped(
    lhs: Array, weights: MatrixStack, bounds: Array, bias: Array | None, *, dtype: DTypeLike, numerics: Numerics
) -> Array:
    """`lhs_g @ weights[g] + bias[g]` in the rows of each group, and zeros in the padding rows.

    lhs [*B, M, K] and bias [*B, G, N] give [*B, M, N].
    """
    bias_batch_shape = () if bias is None else bias.shape[:-2]
    batch_shape = jnp.broadcast_shapes(lhs.shape[:-2], weights.batch_shape, bounds.shape[:-1], bias_batch_shape)
    group_count = bounds.shape[-1] - 1
    row_count = lhs.shape[-2]
    shape = (*batch_shape, row_count, weights.column_count)
    if 0 in (*shape, group_count):
        return jnp.zeros(shape, dtype)
    accumulator_dtype = _select_accumulator_dtype(numerics.dtype, dtype)

    def multiply_group(group: Group, out: Array) -> Array:
        multiply = weights.make_multiplier(group.index, numerics, accumulator_dtype)

        def multiply_tile(tile: Tile, out: Array) -> Array:
            accumulators = multiply(tile.read_operand(lhs))
            if bias is not None:
                accumulators += read_at_index(bias, group.index).astype(accumulator_dtype)[None, :]
            return write_slice(out, tile.index, accumulators.astype(dtype), where=tile.valid_mask)

        return group.fold_tiles(multiply_tile, out)

    out = fold_groups(multiply_group, make_buffer(lhs, shape, dtype), bounds, batch_shape, row_count)
    return finalize_buffer(out, dtype)


def compute_k_grouped(
    lhs: Array, rhs: Array, bounds: Array, *, batch_shape: tuple[int, ...], dtype: DTypeLike, numerics: Numerics
) -> Array:
    """`lhs_g.T @ rhs_g` for each group, summed over the batch axes where `batch_shape` has 1.

    lhs [*B, M, K] and rhs [*B, M, N] give [*batch_shape, G, K, N].
    """
    full_batch_shape = jnp.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2], bounds.shape[:-1], batch_shape)
    row_count = lhs.shape[-2]
    shape = (*batch_shape, bounds.shape[-1] - 1, lhs.shape[-1], rhs.shape[-1])
    if 0 in (*shape, *full_batch_shape, row_count):
        return jnp.zeros(shape, dtype)
    accumulator_dtype = _select_accumulator_dtype(numerics.dtype, dtype)
    # A reduction over the batch updates each matrix several times, so it stays in the accumulator dtype until the end.
    reduces_batch = full_batch_shape != batch_shape
    buffer_dtype = accumulator_dtype if reduces_batch else dtype

    def add_tile(tile: Tile, accumulators: Array) -> Array:
        # Both operands are masked, since zero times an Inf from another group would be NaN.
        lhs_tile, rhs_tile = (
            jnp.where(tile.valid_mask, tile.read_operand(operand).astype(numerics.dtype), jnp.zeros((), numerics.dtype))
            for operand in (lhs, rhs)
        )
        return accumulators + compute_transposed_dot(lhs_tile, rhs_tile, numerics.precision, accumulator_dtype)

    def reduce_group(group: Group, out: Array) -> Array:
        accumulators = (
            read_at_index(out, group.index) if reduces_batch else lax.full_like(lhs, 0, accumulator_dtype, shape[-2:])
        )
        return write_slice(out, group.index, group.fold_tiles(add_tile, accumulators).astype(buffer_dtype))

    out = fold_groups(reduce_group, make_buffer(lhs, shape, buffer_dtype), bounds, full_batch_shape, row_count)
    return finalize_buffer(out, buffer_dtype).astype(dtype)


def _select_accumulator_dtype(operand_dtype: DTypeLike, result_dtype: DTypeLike) -> DTypeLike:
    if jnp.issubdtype(operand_dtype, jnp.integer):
        return result_dtype
    return get_accumulator_dtype(jnp.dtype(operand_dtype))
