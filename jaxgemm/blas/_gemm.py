"""The GEMM and GEMV routines."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._numerics import Implementation, PrecisionLike
from .._ops.arguments import require_rank, require_shape, unwrap_array, validate_count, validate_flag
from .._ops.weights import WeightArgument, validate_weights
from .._quantization.quantized import Quantized
from ._gemm_call import GemmCall
from ._packed import Packed
from ._scaling import Scaling

Matrices = ArrayLike | Sequence[ArrayLike]


def gemm(
    a: ArrayLike,
    b: ArrayLike | Packed | Quantized,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 0,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`alpha * op(a) @ op(b) + beta * c`, computed in f32 (f64 for f64) and rounded once.

    Args:
        a: [M, K], or [K, M] with `trans_a`.
        b: [K, N], or [N, K] with `trans_b`, or the result of `pack`. It may be `Quantized`.
        c: [M, N]. None means zeros. It does not affect the result's dtype.
        alpha: a scalar, concrete or traced.
        beta: a scalar, concrete or traced. If beta is 0, c does not affect the result, even if it contains NaN.
        trans_a: read a transposed, without a copy.
        trans_b: read b transposed, without a copy.
        precision: as for `grouped_matmul`.
        preferred_element_type: as for `grouped_matmul`.
        implementation: as for `grouped_matmul`.

    Returns:
        [M, N].
    """
    b = unwrap_array(b)
    if isinstance(b, Packed):
        if trans_b:
            raise ValueError("gemm: trans_b must be False for a packed b, got True. Pass trans=True to pack instead.")
        b, trans_b = b.transposed, True
    call = GemmCall.create("gemm", trans_a, trans_b, precision, preferred_element_type, implementation)
    return _run_gemm(
        *call.convert_operands(a=a), validate_weights(call.op, "b", b), Scaling.create(call.op, alpha, beta, c), call
    )


@partial(jax.jit, static_argnums=3)
def _run_gemm(a: Array, b_operand: Array | Quantized, scaling: Scaling, call: GemmCall) -> Array:
    a = jnp.asarray(a)
    weights = WeightArgument.from_argument(call.op, "b", b_operand, a)
    b = weights.values
    require_rank(call.op, "a", a, "[K, M]" if call.trans_a else "[M, K]", f" with b {b.shape}")
    require_rank(call.op, "b", b, "[N, K]" if call.trans_b else "[K, N]", f" with a {a.shape}")
    call.require_matching_shapes(a.shape, b.shape, _describe_shapes(a, b))
    return call.multiply(a, weights, scaling)


def batched_gemm(
    a: Matrices,
    b: Matrices,
    c: Matrices | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 0,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`gemm` for each of B problems. Arguments that are not listed are as for `gemm`.

    Args:
        a: [B, M, K], or a list of B matrices, which are stacked, or one [M, K] matrix, which is shared without a copy.
        b: [B, K, N], or a list of B matrices, or one [K, N] matrix if a has a batch axis.
        c: [B, M, N], or a list of B matrices.

    Returns:
        [B, M, N].
    """
    call = GemmCall.create("batched_gemm", trans_a, trans_b, precision, preferred_element_type, implementation)
    return _run_batched_gemm(*call.convert_operands(a=a, b=b), Scaling.create(call.op, alpha, beta, c), call)


@partial(jax.jit, static_argnums=3)
def _run_batched_gemm(a: Matrices, b: Matrices, scaling: Scaling, call: GemmCall) -> Array:
    a, b = _stack_matrices(call.op, "a", a), _stack_matrices(call.op, "b", b)
    if scaling.c is not None:
        scaling = scaling._replace(c=_stack_matrices(call.op, "c", scaling.c))
    if (a.ndim, b.ndim) not in ((3, 3), (3, 2), (2, 3)):
        raise ValueError(f"{call.op}: a and b must have rank 3, or one of them rank 2, got {_describe_shapes(a, b)}")
    call.require_matching_shapes(a.shape, b.shape, _describe_shapes(a, b))
    return call.multiply(a, WeightArgument("b", b), scaling)


def _stack_matrices(op: str, name: str, matrices: Matrices) -> Array:
    if not isinstance(matrices, list | tuple):
        return jnp.asarray(matrices)
    if not matrices:
        raise ValueError(f"{op}: {name} must not be an empty list, which has no shape. Pass an array with B = 0.")
    arrays = [jnp.asarray(matrix) for matrix in matrices]
    for index, matrix in enumerate(arrays):
        require_shape(op, f"{name}[{index}]", matrix, arrays[0].shape, f"like {name}[0]")
    return jnp.stack(arrays)


def matmul(
    a: ArrayLike,
    b: ArrayLike | Quantized,
    c: ArrayLike | None = None,
    *,
    flatten_a: int = 0,
    flatten_b: int = 0,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 0,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`gemm` on arrays of rank 2 or higher. Arguments that are not listed are as for `gemm`.

    The two batch shapes must be equal, unless one is empty and is broadcast. Transposes apply after flattening.

    Args:
        flatten_a: 0 treats a's leading axes as batch axes. n > 0 flattens its first n axes into rows, and the
            remaining axes into columns.
        flatten_b: as `flatten_a`, applied to b. For a `Quantized` b, it must leave the shape unchanged.

    Returns:
        [*batch, M, N].
    """
    call = GemmCall.create("matmul", trans_a, trans_b, precision, preferred_element_type, implementation)
    flatten_counts = validate_count(call.op, "flatten_a", flatten_a), validate_count(call.op, "flatten_b", flatten_b)
    return _run_matmul(
        *call.convert_operands(a=a),
        validate_weights(call.op, "b", b),
        Scaling.create(call.op, alpha, beta, c),
        call,
        *flatten_counts,
    )


@partial(jax.jit, static_argnums=(3, 4, 5))
def _run_matmul(
    a: Array, b_operand: Array | Quantized, scaling: Scaling, call: GemmCall, flatten_a: int, flatten_b: int
) -> Array:
    a, b = _validate_matrix_batches(call.op, a, b_operand.values if isinstance(b_operand, Quantized) else b_operand)
    a_matrices, b_matrices = (
        _flatten_to_matrix(call.op, "a", a, flatten_a),
        _flatten_to_matrix(call.op, "b", b, flatten_b),
    )
    flattening_description = (
        f", flattened to {a_matrices.shape} and {b_matrices.shape}" if flatten_a or flatten_b else ""
    )
    call.require_matching_shapes(a_matrices.shape, b_matrices.shape, _describe_shapes(a, b) + flattening_description)
    if not isinstance(b_operand, Quantized):
        return call.multiply(a_matrices, WeightArgument.from_argument(call.op, "b", b_matrices, a), scaling)
    if b_matrices.shape != b.shape:
        raise ValueError(
            f"{call.op}: flatten_b cannot reshape a quantised b {b.shape} to {b_matrices.shape}, got {flatten_b}"
        )
    return call.multiply(a_matrices, WeightArgument.from_argument(call.op, "b", b_operand), scaling)


def _flatten_to_matrix(op: str, name: str, x: Array, row_axis_count: int) -> Array:
    if not 0 <= row_axis_count <= x.ndim:
        raise ValueError(f"{op}: flatten_{name} must be from 0 to {x.ndim} for {name} {x.shape}, got {row_axis_count}")
    return x.reshape(math.prod(x.shape[:row_axis_count]), math.prod(x.shape[row_axis_count:])) if row_axis_count else x


def matmul_with_head(
    a: ArrayLike,
    b: ArrayLike,
    heads: int,
    c: ArrayLike | None = None,
    *,
    split_b_vertical: bool = False,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 0,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """One GEMM for each of H heads, with the results concatenated. Other arguments are as for `gemm`.

    Shapes are those of op(a) and op(b). The two batch shapes must be equal, unless one is empty.

    Args:
        a: [..., M, H * k].
        b: [..., H * k, N], for `mhk,hkn->m(hn)`; with `split_b_vertical`, [..., k, H * N], for `mhk,khn->m(hn)`.
        heads: the number of heads, H.
        split_b_vertical: the heads split b's columns, not its rows.

    Returns:
        [..., M, H * N].
    """
    call = GemmCall.create("matmul_with_head", trans_a, trans_b, precision, preferred_element_type, implementation)
    head_options = validate_count(call.op, "heads", heads), validate_flag(call.op, "split_b_vertical", split_b_vertical)
    return _run_matmul_with_head(
        *call.convert_operands(a=a, b=b), Scaling.create(call.op, alpha, beta, c), call, *head_options
    )


@partial(jax.jit, static_argnums=(3, 4, 5))
def _run_matmul_with_head(
    a: Array, b: Array, scaling: Scaling, call: GemmCall, head_count: int, splits_b_columns: bool
) -> Array:
    a, b = _validate_matrix_batches(call.op, a, b)
    error_context = f"{_describe_shapes(a, b)} with {head_count} heads"

    def split_heads(name: str, x: Array, splits_columns: bool) -> Array:
        axis = x.ndim - (1 if splits_columns else 2)
        if head_count < 1 or x.shape[axis] % head_count != 0:
            raise ValueError(f"{call.op}: heads must be positive and divide axis {axis} of {name}, got {error_context}")
        reshaped = x.reshape(*x.shape[:axis], head_count, x.shape[axis] // head_count, *x.shape[axis + 1 :])
        return jnp.moveaxis(reshaped, axis, -3)

    def concatenate_heads(accumulators: Array) -> Array:
        return jax.lax.collapse(accumulators.swapaxes(-3, -2), accumulators.ndim - 2)

    a_matrices = split_heads("a", a, splits_columns=not call.trans_a)
    b_matrices = split_heads("b", b, splits_columns=splits_b_columns != call.trans_b)
    call.require_matching_shapes(a.shape, b.shape, error_context, head_count=head_count if splits_b_columns else 1)
    return call.multiply(a_matrices, WeightArgument("b", b_matrices), scaling, concatenate_heads)


def gemv(
    a: ArrayLike,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 0,
    trans: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`alpha * op(a) @ x + beta * y`. Arguments that are not listed are as for `gemm`.

    Args:
        a: [M, K], or [K, M] with `trans`.
        x: [K].
        y: [M].
        trans: read a transposed, without a copy.

    Returns:
        [M].
    """
    # x is the A operand, with M = 1: the result is then contiguous, and the kernels have a tile for small M.
    call = GemmCall.create(
        "gemv", False, not validate_flag("gemv", "trans", trans), precision, preferred_element_type, implementation
    )
    return _run_gemv(*call.convert_operands(a=a, x=x), Scaling.create(call.op, alpha, beta, y, "y"), call)


@partial(jax.jit, static_argnums=3)
def _run_gemv(a: Array, x: Array, scaling: Scaling, call: GemmCall) -> Array:
    a, x = jnp.asarray(a), jnp.asarray(x)
    require_rank(call.op, "a", a, "[M, K]" if call.trans_b else "[K, M]", f" with x {x.shape}")
    require_shape(call.op, "x", x, (a.shape[1 if call.trans_b else 0],), f"for a {a.shape}")
    return call.multiply(
        x[None], WeightArgument("a", a), scaling, lambda accumulators: accumulators[0], a_name="x", c_name="y"
    )


def _validate_matrix_batches(op: str, a: Array, b: Array) -> tuple[Array, Array]:
    a, b = jnp.asarray(a), jnp.asarray(b)
    if min(a.ndim, b.ndim) < 2:
        raise ValueError(f"{op}: a and b must have rank 2 or more, got {_describe_shapes(a, b)}")
    return a, b


def _describe_shapes(a: Array, b: Array) -> str:
    return f"a {a.shape} and b {b.shape}"
