"""Triangular solves and LU, batched over leading axes. 16-bit operands are solved in f32 and rounded once."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax
from jax.typing import ArrayLike

from .._ops.arguments import require_shape
from .._ops.integers import get_concrete_integers, saturate_to_int32, validate_integers
from ._meshes import call_batch_sharded
from ._scaling import convert_coefficient, upcast_operands


@partial(jax.jit, static_argnames=("side", "lower", "trans", "unit_diagonal"))
def trsm(
    a: ArrayLike,
    b: ArrayLike,
    *,
    alpha: ArrayLike = 1,
    side: Literal["left", "right"] = "left",
    lower: bool = False,
    trans: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """Solves `op(a) @ x = alpha * b` for x, or `x @ op(a) = alpha * b` with `side="right"`.

    Args:
        a: [..., N, N]. Only one triangle is read.
        b: [..., N, R], or [..., R, N] with `side="right"`, with a's leading axes.
        alpha: a scalar.
        side: the side of x on which a multiplies.
        lower: read the lower triangle, not the upper.
        trans: transpose a, without conjugating it.
        unit_diagonal: assume that a's diagonal elements are 1, without reading them.

    Returns:
        The solution x, with the shape of b.
    """
    if side not in ("left", "right"):
        raise ValueError(f"trsm: side must be 'left' or 'right', got {side!r}")
    (a, b), dtype = upcast_operands("trsm", inexact=True, a=a, b=b)
    _require_square("trsm", "a", a)
    n, rhs_count = a.shape[-1], b.shape[-1 if side == "left" else -2] if b.ndim >= 2 else "R"
    require_shape(
        "trsm", "b", b, (*a.shape[:-2], *((n, rhs_count) if side == "left" else (rhs_count, n))), f"for a {a.shape}"
    )
    scaled_b = convert_coefficient("trsm", "alpha", alpha, b) * b
    solve = partial(
        lax.linalg.triangular_solve,
        left_side=side == "left",
        lower=lower,
        transpose_a=trans,
        unit_diagonal=unit_diagonal,
    )
    return call_batch_sharded(solve, a, scaled_b).astype(dtype)


@jax.jit
def getrf(a: ArrayLike) -> tuple[Array, Array, Array]:
    """Factors [..., N, N] matrices with partial pivoting, like `scipy.linalg.lu_factor`.

    Returns:
        lu: [..., N, N], with U on and above the diagonal and the unit triangle L below it.
        pivots: [..., N], zero-based: row i was swapped with row `pivots[i]`.
        info: [...], the one-based index of the first diagonal element of U that is exactly zero, or 0 if none is.
    """
    (a,), dtype = upcast_operands("getrf", inexact=True, a=a)
    _require_square("getrf", "a", a)

    def factorize(a: Array) -> tuple[Array, Array, Array]:
        lu, pivots = jax.scipy.linalg.lu_factor(a)
        lu = lu.astype(dtype)
        return lu, pivots, _find_first_zero_pivot(lu)

    return call_batch_sharded(factorize, a)


def getrs(lu: ArrayLike, pivots: ArrayLike, b: ArrayLike, *, trans: bool = False) -> Array:
    """Solves `op(a) @ x = b` for x from `getrf`'s factors of a. b and x are [..., N, R] or [..., N]."""
    return _run_getrs(lu, _check_pivots("getrs", pivots), b, trans)


@partial(jax.jit, static_argnums=3)
def _run_getrs(lu: Array, pivots: Array, b: Array, trans: bool) -> Array:
    (lu, b), dtype = upcast_operands("getrs", inexact=True, lu=lu, b=b)
    factors = _check_factors("getrs", lu, pivots)
    require_shape("getrs", "b", b, (*lu.shape[:-1], *b.shape[lu.ndim - 1 :][-1:]), f"for lu {lu.shape}")

    def solve(lu: Array, pivots: Array, b: Array) -> Array:
        columns = b if b.ndim == lu.ndim else b[..., None]
        return jax.scipy.linalg.lu_solve((lu, pivots), columns, trans=int(trans)).reshape(b.shape)

    return call_batch_sharded(solve, *factors, b).astype(dtype)


def getri(lu: ArrayLike, pivots: ArrayLike) -> Array:
    """Returns the inverse of a matrix, given its `lu` and `pivots` from `getrf`."""
    return _run_getri(lu, _check_pivots("getri", pivots))


@jax.jit
def _run_getri(lu: Array, pivots: Array) -> Array:
    (lu,), dtype = upcast_operands("getri", inexact=True, lu=lu)

    def invert(lu: Array, pivots: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(lu.shape[-1], dtype=lu.dtype), lu.shape)
        return jax.scipy.linalg.lu_solve((lu, pivots), identity)

    return call_batch_sharded(invert, *_check_factors("getri", lu, pivots)).astype(dtype)


@jax.jit
def matinv(a: ArrayLike) -> tuple[Array, Array]:
    """Returns the inverses of [..., N, N] matrices and `getrf`'s info. If info != 0, the inverse has Inf or NaN."""
    (a,), dtype = upcast_operands("matinv", inexact=True, a=a)
    _require_square("matinv", "a", a)
    lu, pivots, info = getrf(a)
    return _run_getri(lu, pivots).astype(dtype), info


def _require_square(op: str, name: str, x: Array) -> None:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"{op}: {name} must have shape [..., N, N], got {x.shape}")


def _find_first_zero_pivot(lu: Array) -> Array:
    is_zero = jnp.diagonal(lu, axis1=-2, axis2=-1) == 0
    return jnp.argmax(jnp.insert(is_zero, 0, False, axis=-1), axis=-1).astype(jnp.int32)


def _check_pivots(op: str, pivots: Any) -> Any:
    """Checks that `pivots` is zero-based. LAPACK's and cuBLAS's one-based pivots end in N, so they always fail."""
    pivots = validate_integers(op, "pivots", pivots)
    values = get_concrete_integers(pivots)
    if (
        values is not None
        and values.ndim
        and (out_of_range := values[(values < 0) | (values >= values.shape[-1])]).size
    ):
        raise ValueError(f"{op}: pivots must be zero-based, from 0 to {values.shape[-1] - 1}, got {out_of_range[0]}")
    return pivots


def _check_factors(op: str, lu: Array, pivots: Array) -> tuple[Array, Array]:
    _require_square(op, "lu", lu)
    require_shape(op, "pivots", pivots, lu.shape[:-1], f"for lu {lu.shape}")
    return lu, saturate_to_int32(op, "pivots", pivots)
