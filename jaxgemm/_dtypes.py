"""Dtype predicates, accumulator dtypes and promotion rules."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

# The float dtypes that the kernels support.
FLOAT_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_integer(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.integer)


def is_complex(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_storage_only(dtype: np.dtype) -> bool:
    """Whether `dtype` is fp8 or sub-byte. JAX has no promotion rules for these, and XLA has few operations on them."""
    if is_integer(dtype):
        return jnp.iinfo(dtype).bits < 8
    return is_float(dtype) and dtype.itemsize == 1


def get_arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    """int32 or f32 for a storage-only dtype, and otherwise `dtype`."""
    if not is_storage_only(dtype):
        return dtype
    return np.dtype(np.int32 if is_integer(dtype) else np.float32)


def get_f32_range_dtype(dtype: np.dtype) -> np.dtype:
    """f32 for f16, and otherwise `dtype`: the dtype of unscaled intermediates, which may overflow f16."""
    return np.dtype(np.float32) if dtype == jnp.float16 else dtype


def get_accumulator_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype in FLOAT_DTYPES and dtype.itemsize == 2 else get_arithmetic_dtype(dtype)


def promote_dtypes(*dtypes: DTypeLike) -> np.dtype:
    """Promotes `dtypes` by the standard rules, even if the user has enabled strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def get_dot_dtype(x: np.dtype, y: np.dtype) -> np.dtype:
    """The result dtype of `lax.dot` and `ragged_dot`, which unlike jnp can promote storage-only dtypes."""
    vectors = [jax.ShapeDtypeStruct((1,), dtype) for dtype in (x, y)]
    return jax.eval_shape(lambda x, y: lax.dot(x, y, precision="default"), *vectors).dtype


def check_dtype(op: str, name: str, dtype: np.dtype) -> None:
    if not jnp.issubdtype(dtype, jnp.number):
        raise TypeError(f"{op}: {name} must have a float, integer or complex type, got {dtype}")
