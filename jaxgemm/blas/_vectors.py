"""BLAS level 1 and element-wise routines. A slice such as `x[::2]` replaces the stride argument `incx`."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._ops.arguments import require_rank, require_shape, validate_operand
from ._meshes import reshard_like
from ._scaling import convert_coefficient, upcast_operands


@jax.jit
def axpy(alpha: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    """`alpha * x + y` for equal shapes, rounded once."""
    (x, y), dtype = upcast_operands("axpy", x=x, y=y)
    require_shape("axpy", "y", y, x.shape, "like x")
    return (convert_coefficient("axpy", "alpha", alpha, x) * x + reshard_like(y, x)).astype(dtype)


@jax.jit
def scal(alpha: ArrayLike, x: ArrayLike) -> Array:
    """`alpha * x`, rounded once."""
    (x,), dtype = upcast_operands("scal", x=x)
    return (convert_coefficient("scal", "alpha", alpha, x) * x).astype(dtype)


@jax.jit
def dot(x: ArrayLike, y: ArrayLike) -> Array:
    """`sum(x * y)` for two vectors, rounded once. Neither x nor y is conjugated."""
    (x, y), dtype = upcast_operands("dot", x=x, y=y)
    require_rank("dot", "x", x, "[N]", f" with y {y.shape}")
    require_shape("dot", "y", y, x.shape, "like x")
    return jnp.sum(x * reshard_like(y, x), dtype=x.dtype).astype(dtype)


@jax.jit
def asum(x: ArrayLike) -> Array:
    """`sum(abs(x))`. As in BLAS, the real and imaginary parts of a complex number count separately."""
    x = jnp.asarray(validate_operand("asum", "x", x))
    return jnp.sum(jnp.abs(x.real) + jnp.abs(x.imag))


vadd = jnp.add
vsub = jnp.subtract
vmul = jnp.multiply
vdiv = jnp.divide
vcopy = jnp.copy
vexp = jnp.exp
vsquare = jnp.square
vpow = jnp.power
vinv = jnp.reciprocal
verf = lax.erf
