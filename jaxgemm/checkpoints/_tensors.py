"""Checks and bit operations that the loaders share. They run under jit, which fuses them into one pass."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from .._dtypes import is_float


def require_min_rank(op: str, name: str, tensor: Array, axis_names: Sequence[str]) -> None:
    if tensor.ndim < len(axis_names):
        raise ValueError(f"{op}: {name} must have shape [..., {', '.join(axis_names)}], got {tensor.shape}")


def view_as(op: str, name: str, tensor: Array, dtype: DTypeLike, storage_dtype: DTypeLike = np.uint8) -> Array:
    """Bitcasts `tensor`, which must have `dtype` or `storage_dtype`, to `dtype`."""
    allowed_dtypes = dict.fromkeys(map(np.dtype, (dtype, storage_dtype)))
    if tensor.dtype not in allowed_dtypes:
        raise TypeError(
            f"{op}: {name} must be {' or '.join(map(str, allowed_dtypes))}, got {tensor.dtype} {tensor.shape}"
        )
    return lax.bitcast_convert_type(tensor, dtype)


def view_as_scales(op: str, name: str, tensor: Array, byte_dtype: DTypeLike | None = None) -> Array:
    """Returns a float `tensor` unchanged. A uint8 `tensor` is bitcast to `byte_dtype`, if that is not None."""
    if byte_dtype is not None and tensor.dtype == np.uint8:
        return lax.bitcast_convert_type(tensor, byte_dtype)
    if not is_float(tensor.dtype):
        raise TypeError(f"{op}: {name} must have a float type, got {tensor.dtype} {tensor.shape}")
    return tensor


def reshape_per_matrix(op: str, name: str, tensor: Array, leading_shape: tuple[int, ...]) -> Array:
    """Converts a scalar or per-matrix `tensor`, which may have trailing axes of length 1, to [*leading_shape, 1, 1]."""
    if tensor.size == 1:
        return jnp.broadcast_to(tensor.reshape(()), (*leading_shape, 1, 1))
    if tensor.shape[: len(leading_shape)] != leading_shape or tensor.size != math.prod(leading_shape):
        raise ValueError(f"{op}: {name} must have shape {leading_shape}, one for each matrix, got {tensor.shape}")
    return tensor.reshape(*leading_shape, 1, 1)


def unpack_fields(words: Array, bit_count: int, axis: int = -1, field_indices: Sequence[int] | None = None) -> Array:
    """Splits unsigned words into uint8 along `axis`. Element i of a word is its field `field_indices[i]`.

    Field 0 is in the least significant bits.
    """
    axis %= words.ndim
    fields = range(8 * words.dtype.itemsize // bit_count) if field_indices is None else field_indices
    other_axes = [other_axis for other_axis in range(words.ndim + 1) if other_axis != axis + 1]
    shifts = np.expand_dims(bit_count * np.array(fields, words.dtype), other_axes)
    unpacked = (jnp.expand_dims(words, axis + 1) >> shifts) & (2**bit_count - 1)
    return lax.collapse(unpacked.astype(np.uint8), axis, axis + 2)


def view_as_e2m1(packed: Array) -> Array:
    """Bitcasts uint8 `packed` to e2m1. The first value of each pair is in the low nibble, as in XLA's layout."""
    return lax.collapse(lax.bitcast_convert_type(packed, jnp.float4_e2m1fn), -2)


def remove_offset(codes: Array, bit_count: int) -> Array:
    """Converts offset-binary `codes` to signed integers. `bit_count` is 4 or 8."""
    return (codes.astype(np.int32) - 2 ** (bit_count - 1)).astype(jnp.int4 if bit_count == 4 else jnp.int8)
