"""Dense dots, with workarounds for XLA:CPU before jax 0.12.2."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .slices import IS_RECENT_XLA


def compute_transposed_dot(lhs: Array, rhs: Array, precision: lax.Precision, dtype: DTypeLike) -> Array:
    """`lhs.T @ rhs` for two tiles, accumulated in `dtype`."""
    if IS_RECENT_XLA:
        return lax.dot_general(lhs, rhs, (((0,), (0,)), ((), ())), precision, dtype)
    # Older XLA:CPU does not use its fast kernels for a dot with a transposed lhs. Flattening and the barrier force the
    # transpose to be a copy, which XLA cannot fold back into the dot.
    lhs = lax.optimization_barrier(lhs.T.ravel()).reshape(lhs.shape[::-1])
    return lax.dot(lhs, rhs, precision=precision, preferred_element_type=dtype)


def compute_einsum(spec: str, lhs: Array, rhs: Array, precision: lax.Precision, dtype: DTypeLike) -> Array:
    """`jnp.einsum(spec, lhs, rhs)`, accumulated in `dtype`."""

    def einsum(lhs: Array, rhs: Array) -> Array:
        return jnp.einsum(spec, lhs, rhs, precision=precision, preferred_element_type=dtype)

    if IS_RECENT_XLA or lhs.dtype != jnp.bfloat16:
        return einsum(lhs, rhs)
    # Older XLA:CPU compiles some batched bf16 dots that then fail at run time.
    return lax.platform_dependent(lhs, rhs, cpu=lambda *x: einsum(*(y.astype(dtype) for y in x)), default=einsum)
