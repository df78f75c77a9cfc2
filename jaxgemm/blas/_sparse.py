"""Sparse-dense matrix multiplication, for a CSR matrix."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._ops.arguments import require_rank, require_shape, validate_flag, validate_operand
from .._ops.integers import get_concrete_integers, replace_int32_overflow, saturate_to_int32, validate_integers
from ._meshes import get_mesh_axes, reshard_to_axes
from ._scaling import Scaling, upcast_operands
from ._segments import gather_rows, sum_sorted_rows

_OP = "csrmm"
_MIN_CHUNK_LENGTH = 1024  # in entries; it amortizes the kernel launches of a loop iteration


def csrmm(
    values: ArrayLike,
    columns: ArrayLike,
    row_starts: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    shape: tuple[int, int],
    alpha: ArrayLike = 1,
    beta: ArrayLike = 0,
    trans: bool = False,
) -> Array:
    """`alpha * op(a) @ b + beta * c` for a zero-based CSR matrix a, with c, alpha and beta as for `gemm`.

    Entries from `row_starts[-1]` on are padding. A concrete index that is out of range raises `ValueError`. An entry
    whose traced index is out of range is ignored.

    Args:
        values: [entries]; SciPy's `data`.
        columns: [entries]; SciPy's `indices`.
        row_starts: [M + 1]; SciPy's `indptr`.
        b: [K, N], or [M, N] with `trans`.
        shape: (M, K).
        trans: multiply by a's transpose.

    Returns:
        [M, N], or [K, N] with `trans`.
    """
    if len(shape) != 2 or min(shape) < 0:
        raise ValueError(f"{_OP}: shape must be (M, K), got {shape}")
    columns = validate_integers(_OP, "columns", columns)
    row_starts = validate_integers(_OP, "row_starts", row_starts)
    _check_concrete_indices(columns, row_starts, shape[1])
    operands = (
        validate_operand(_OP, "values", values),
        replace_int32_overflow(columns),
        replace_int32_overflow(row_starts),
        validate_operand(_OP, "b", b),
    )
    return _run_csrmm(*operands, Scaling.create(_OP, alpha, beta, c), *shape, validate_flag(_OP, "trans", trans))


def _check_concrete_indices(columns: Any, row_starts: Any, column_count: int) -> None:
    columns, starts = get_concrete_integers(columns), get_concrete_integers(row_starts)
    if columns is None or starts is None or columns.ndim != 1 or starts.ndim != 1 or not starts.size:
        return
    if starts[0] != 0 or (starts[1:] < starts[:-1]).any() or starts[-1] > columns.size:
        raise ValueError(f"{_OP}: row_starts must be non-decreasing, from 0 to at most {columns.size}, got {starts}")
    valid_columns = columns[: starts[-1]]
    if (out_of_range := valid_columns[(valid_columns < 0) | (valid_columns >= column_count)]).size:
        raise ValueError(f"{_OP}: columns must be from 0 to {column_count - 1}, got {out_of_range[0]}")


@partial(jax.jit, static_argnums=(5, 6, 7))
def _run_csrmm(
    values: Array, columns: Array, row_starts: Array, b: Array, scaling: Scaling, m: int, k: int, trans: bool
) -> Array:
    (values, b), dtype = upcast_operands(_OP, values=values, b=b)
    require_rank(_OP, "values", values, "[entries]")
    require_shape(_OP, "columns", columns, values.shape, "like values")
    require_shape(_OP, "row_starts", row_starts, (m + 1,), f"for shape {m, k}")
    require_rank(_OP, "b", b, "[M, N]" if trans else "[K, N]", f" for shape {m, k}")
    require_shape(_OP, "b", b, (m if trans else k, b.shape[1]), f"for shape {m, k}")

    # Every device needs all entries, and all rows of its columns of b.
    b = reshard_to_axes(b, None, get_mesh_axes(b)[1], other=values)
    values, columns, row_starts = (reshard_to_axes(x, None, other=b) for x in (values, columns, row_starts))

    columns = saturate_to_int32(_OP, "columns", columns)
    entry_indices = jnp.arange(values.size, dtype=jnp.int32)
    rows = jnp.searchsorted(saturate_to_int32(_OP, "row_starts", row_starts), entry_indices, side="right") - 1
    is_in_range = (rows >= 0) & (rows < m) & (columns >= 0) & (columns < k)
    rows = jnp.where(is_in_range, rows, m)
    columns = jnp.where(is_in_range, columns, k)
    accumulators = (
        _accumulate_entries(values, rows, b, columns, k) if trans else _accumulate_entries(values, columns, b, rows, m)
    )
    return scaling.apply(_OP, accumulators).astype(dtype)


def _accumulate_entries(values: Array, input_rows: Array, b: Array, output_rows: Array, row_count: int) -> Array:
    """Adds each `values[i] * b[input_rows[i]]` to row `output_rows[i]` of the result, if it is < `row_count`."""
    zeros = reshard_to_axes(jnp.zeros((row_count, b.shape[1]), b.dtype), *get_mesh_axes(b), other=b)
    if 0 in (values.size, row_count, *b.shape):  # JAX cannot gather from an empty axis
        return zeros
    sort_indices = jnp.argsort(output_rows, stable=True)

    # A chunk gathers as many rows as b or the result has, which amortizes each iteration's pass over both arrays.
    chunk_length = min(max(len(b), row_count, _MIN_CHUNK_LENGTH), values.size)

    def split_into_chunks(x: Array, padding_value: int) -> Array:
        sorted_x = gather_rows(x[:, None], sort_indices).ravel()
        return jnp.pad(sorted_x, (0, -x.size % chunk_length), constant_values=padding_value).reshape(-1, chunk_length)

    @jax.checkpoint  # otherwise the backward pass would save every chunk's gathered rows
    def sum_chunk(values: Array, input_rows: Array, output_rows: Array) -> Array:
        return sum_sorted_rows(gather_rows(b, input_rows), values[:, None], output_rows, row_count)

    chunks = (
        split_into_chunks(values, 0),
        split_into_chunks(input_rows, len(b)),
        split_into_chunks(output_rows, row_count),
    )
    # Unlike zeros, this initial carry varies over the same shard_map axes as the other chunks' sums.
    first_chunk_sum = sum_chunk(*(x[0] for x in chunks))
    return lax.scan(
        lambda total, chunk: (total + sum_chunk(*chunk), None), first_chunk_sum, tuple(x[1:] for x in chunks)
    )[0]
