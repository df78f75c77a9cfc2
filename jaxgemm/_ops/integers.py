"""Converts sizes, ids and offsets of any integer dtype to int32, such that no overflow produces a valid index."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._dtypes import get_arithmetic_dtype, is_integer
from .arguments import validate_operand

INDEX_LIMIT = 2**31 - 1


def validate_integers(op: str, name: str, x: Any) -> Any:
    """Converts a list or tuple, which may be empty or contain tracers, to an array. Other operands pass through."""
    if not isinstance(x, (list, tuple)):
        return validate_operand(op, name, x)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
    return jnp.asarray(x) if is_traced else validate_operand(op, name, np.asarray(x, None if np.size(x) else np.int32))


def get_concrete_integers(x: Any) -> np.ndarray | None:
    """`x` as a NumPy array, or None if it is traced, not addressable from this process, or not integer."""
    if isinstance(x, jax.core.Tracer):
        return None
    if isinstance(x, Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        return None
    values = np.asarray(x)
    return values if is_integer(values.dtype) else None


def exceeds_int32_on_host(x: Any) -> bool:
    """Whether `x` is a host value outside the int32 range, which jit could truncate."""
    if isinstance(x, int):
        return abs(x) > INDEX_LIMIT
    if not isinstance(x, (np.ndarray, np.generic)) or x.dtype.kind not in "iu" or x.dtype.itemsize < 8 or not x.size:
        return False
    return max(int(x.max()), -int(x.min())) > INDEX_LIMIT


def replace_int32_overflow(x: Any) -> Any:
    """Replaces host values outside the int32 range with `-INDEX_LIMIT`, which selects nothing as an index or offset."""
    if not exceeds_int32_on_host(x):
        return x
    values = np.asarray(x, object)  # Python's integers cannot overflow
    return np.where(abs(values) > INDEX_LIMIT, -INDEX_LIMIT, values).astype(np.int32)


def require_integers(op: str, name: str, x: Array) -> Array:
    if not is_integer(x.dtype):
        raise TypeError(f"{op}: {name} must have an integer type, got {x.dtype}")
    return x.astype(get_arithmetic_dtype(x.dtype))


def saturate_to_int32(op: str, name: str, x: Array, limit: int = INDEX_LIMIT) -> Array:
    """Clamps `x` to [-limit, limit], and casts it to int32."""
    x = require_integers(op, name, x)
    dtype_info = jnp.iinfo(x.dtype)
    if dtype_info.max > limit:
        x = jnp.clip(x, max(dtype_info.min, -limit), limit)
    return x.astype(jnp.int32)


def validate_offset(op: str, group_offset: Any) -> Array:
    if group_offset.shape not in ((), (1,)):
        raise ValueError(f"{op}: group_offset must be a scalar or have shape (1,), got {group_offset.shape}")
    return require_integers(op, "group_offset", group_offset.reshape(()))


def subtract_offset(ids: Any, offset: Any) -> Any:
    """`ids - offset` as int32, for NumPy or JAX arrays. Negative ids and out-of-range differences give -1."""
    xp = ids.__array_namespace__()
    unsigned_dtype = xp.uint64 if max(ids.dtype.itemsize, offset.dtype.itemsize) == 8 else xp.uint32
    unsigned_ids = ids.astype(unsigned_dtype)
    # The difference is exact modulo the unsigned range, and the comparison detects wraparound.
    difference = unsigned_ids - offset.astype(unsigned_dtype)
    is_exact = xp.where(offset < 0, difference >= unsigned_ids, difference <= unsigned_ids)
    is_valid = (ids >= 0) & is_exact & (difference <= INDEX_LIMIT)
    return xp.where(is_valid, difference.astype(xp.int32), -1)
