"""Reads and writes slices of a large array inside a loop, without copying or converting the whole array."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

# Indices along an array's leading axes. XLA clamps them, so an axis of size 1 broadcasts.
Index = Sequence[Array]

# Older XLA:CPU slices bf16 by upcasting the whole array to f32, as every version does for fp8, but not for integers.
IS_RECENT_XLA = jax.__version_info__ >= (0, 12, 2)


def read_rows(array: Array, index: Index, row_count: int) -> Array:
    """`row_count` entries along the last indexed axis, starting at `index`."""
    shape = (row_count, *array.shape[len(index) :])
    return _dynamic_slice(array, _pad_index(array, index), (1,) * (len(index) - 1) + shape).reshape(shape)


def read_at_index(array: Array, index: Index) -> Array:
    """`array[*index]`."""
    return lax.squeeze(read_rows(array, index, 1), [0])


def read_window(array: Array, index: Index, axis: int, start: Array, length: int) -> Array:
    """`length` rows (axis -2) or columns (axis -1) of the matrix `array[*index]`, starting at `start`."""
    start_indices = _pad_index(array, index)
    start_indices[axis] = start
    sizes = [1] * len(index) + list(array.shape[-2:])
    sizes[axis] = length
    return _dynamic_slice(array, start_indices, sizes).reshape(sizes[-2:])


def read_slice(array: Array, start_indices: Index, sizes: Sequence[int]) -> Array:
    """`lax.dynamic_slice` of the leading axes, for an array with no gradient. It also reads 4-bit types in place."""
    start_indices, sizes = _pad_index(array, start_indices), [*sizes, *array.shape[len(sizes) :]]
    if not can_view_as_bytes(array):
        return _dynamic_slice(array, start_indices, sizes)
    # The barrier makes the bitcast depend on the index, so that it fuses with the slice.
    array, start_indices = lax.optimization_barrier((array, start_indices))
    packed = _dynamic_slice(view_as_bytes(array), start_indices, [*sizes[:-1], sizes[-1] // 2])
    return lax.bitcast_convert_type(packed, array.dtype).reshape(sizes)


def can_view_as_bytes(array: Array) -> bool:
    """Whether `array` has a 4-bit dtype and byte-aligned rows."""
    return jax.dtypes.itemsize_bits(array.dtype) == 4 and array.shape[-1] % 2 == 0


def view_as_bytes(array: Array) -> Array:
    *leading_shape, length = array.shape
    return lax.bitcast_convert_type(array.reshape(*leading_shape, length // 2, 2), jnp.uint8)


def make_buffer(operand: Array, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """A zeroed buffer for `write_slice` and `finalize_buffer`, varying over the same mesh axes as `operand`."""
    return lax.full_like(operand, 0, _get_sliceable_dtype(dtype), shape)


def write_slice(buffer: Array, index: Index, update: Array, where: Array | None = None) -> Array:
    """Stores `update` at `index`. Rows for which `where` is False keep their values in `buffer`."""
    update = _bitcast(update, buffer.dtype)
    if where is not None:
        update = jnp.where(where, update, read_rows(buffer, index, update.shape[0]))
    update = lax.broadcast_to_rank(update, buffer.ndim)
    return lax.dynamic_update_slice(buffer, update, _pad_index(buffer, index), allow_negative_indices=False)


def finalize_buffer(buffer: Array, dtype: DTypeLike) -> Array:
    return _bitcast(buffer, dtype)


def _dynamic_slice(array: Array, start_indices: Index, sizes: Sequence[int]) -> Array:
    sliceable_dtype = _get_sliceable_dtype(array.dtype)
    if sliceable_dtype != array.dtype:
        # The barrier makes the bitcast fuse with the slice. Otherwise XLA hoists it from the loop, as a full copy.
        array, start_indices = lax.optimization_barrier((array, start_indices))
    result = lax.dynamic_slice(_bitcast(array, sliceable_dtype), start_indices, sizes, allow_negative_indices=False)
    return _bitcast(result, array.dtype)


def _get_sliceable_dtype(dtype: DTypeLike) -> DTypeLike:
    if jnp.dtype(dtype).name.startswith("float8"):
        return jnp.uint8
    return jnp.uint16 if jnp.dtype(dtype) == jnp.bfloat16 and not IS_RECENT_XLA else dtype


def _bitcast(array: Array, dtype: DTypeLike) -> Array:
    return array if array.dtype == dtype else lax.bitcast_convert_type(array, dtype)


def _pad_index(array: Array, index: Index) -> list[Array]:
    return [*index, *[jnp.int32(0)] * (array.ndim - len(index))]
