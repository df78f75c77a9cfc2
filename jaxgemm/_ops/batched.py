"""Dense batched GEMMs: the GEMM primitive with a batch axis and no groups."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._numerics import Implementation, PrecisionLike
from .._primitives.gemm.operands import GemmOperands
from .._primitives.gemm.primitive import Gemm
from .._quantization.quantized import Quantized
from .._transforms.autodiff import apply_differentiable
from .arguments import (
    cast_epilogue_operand,
    require_rank,
    require_shape,
    validate_flag,
    validate_operand,
    validate_optional_operand,
)
from .options import GemmOptions
from .weights import WeightArgument, get_promotion_operands, validate_weights


def bmm(
    x: ArrayLike,
    y: ArrayLike | Quantized,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Multiplies two stacks of matrices, like `jnp.einsum("bmk,bkn->bmn", x, y)`. It does not broadcast.

    Args:
        x: [B, M, K], or [B, K, M] with `transpose_x`.
        y: [B, K, N], or [B, N, K] with `transpose_y`. It may be `Quantized`.
        transpose_x: read each matrix of x transposed, without a copy.
        transpose_y: read each matrix of y transposed, without a copy.
        precision: as for `grouped_matmul`.
        preferred_element_type: as for `grouped_matmul`.
        implementation: as for `grouped_matmul`.

    Returns:
        [B, M, N].
    """
    op = "bmm"
    operands = validate_operand(op, "x", x), validate_weights(op, "y", y), None
    transposes = validate_flag(op, "transpose_x", transpose_x), validate_flag(op, "transpose_y", transpose_y)
    gemm_options = GemmOptions.from_arguments(op, precision, preferred_element_type, implementation)
    return _compute_batched_gemm(*operands, op, *transposes, gemm_options)


def batch_fc(
    x: ArrayLike,
    w: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """A batch of fully connected layers in one kernel: `jnp.einsum("bmk,bkn->bmn", x, w) + bias[:, None]`.

    Args:
        x: [B, M, K].
        w: [B, K, N]. It may be `Quantized`.
        bias: [B, N], added to the accumulators.
        precision: as for `grouped_matmul`.
        preferred_element_type: as for `grouped_matmul`.
        implementation: as for `grouped_matmul`.

    Returns:
        [B, M, N].
    """
    op = "batch_fc"
    operands = validate_operand(op, "x", x), validate_weights(op, "w", w), validate_optional_operand(op, "bias", bias)
    gemm_options = GemmOptions.from_arguments(op, precision, preferred_element_type, implementation)
    return _compute_batched_gemm(*operands, op, False, False, gemm_options)


@partial(jax.jit, static_argnums=range(3, 7))
def _compute_batched_gemm(
    x: Array,
    y_argument: Array | Quantized,
    bias: Array | None,
    op: str,
    transpose_x: bool,
    transpose_y: bool,
    gemm_options: GemmOptions,
) -> Array:
    x = jnp.asarray(x)
    y_name = "y" if op == "bmm" else "w"
    weights = WeightArgument.from_argument(op, y_name, y_argument, x)
    y = weights.values
    require_rank(op, "x", x, "[B, K, M]" if transpose_x else "[B, M, K]", f" with {y_name} {y.shape}")
    require_rank(op, y_name, y, "[B, N, K]" if transpose_y else "[B, K, N]", f" with x {x.shape}")
    batch_size = x.shape[0]
    k = x.shape[1 if transpose_x else 2]
    n = y.shape[1 if transpose_y else 2]
    require_shape(op, y_name, y, (batch_size, n, k) if transpose_y else (batch_size, k, n), f"for x {x.shape}")

    numerics, dtype = gemm_options.resolve_numerics(op, get_promotion_operands(op, "x", x, weights))
    if bias is not None:
        bias = jnp.asarray(bias)
        require_shape(op, "bias", bias, (batch_size, n), f"for w {y.shape}")
        bias = cast_epilogue_operand(op, "bias", bias, numerics)
    operands = GemmOperands(numerics.cast_operand(x), weights.cast_operand(numerics), bias=bias)
    subscripts = GemmOperands(
        a="Akm" if transpose_x else "Amk", b="Ank" if transpose_y else "Akn", bias=None if bias is None else "An"
    )
    gemm = Gemm.create(op, subscripts, "Amn", numerics, dtype)
    gemm, operands = gemm.attach_quantization(operands, weights.quantization)
    return apply_differentiable(gemm, *operands.to_tuple())
