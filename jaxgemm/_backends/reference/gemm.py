"""Dispatches a `GemmProblem` to the grouped, quantised or dense reference implementation."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._dtypes import get_accumulator_dtype
from ..._stacks import slice_layer
from ..problem import GemmProblem, Groups, Operand
from .bounds import compute_group_bounds
from .dots import compute_einsum
from .grouped import compute_k_grouped, compute_m_grouped
from .matrix_stack import MatrixStack


def compute_gemm(problem: GemmProblem) -> Array:
    if problem.groups is not None:
        return problem.finalize_result(_compute_grouped(problem, problem.groups))
    if problem.rhs.quantization is not None:
        return problem.finalize_result(_compute_as_one_group(problem))
    return compute_dense(problem, get_accumulator_dtype(problem.numerics.dtype))


def _compute_grouped(problem: GemmProblem, groups: Groups) -> Array:
    lhs = problem.lhs.expand_dims(problem.batch_subscripts)
    sizes = groups.sizes.expand_dims(problem.batch_subscripts)
    first_group = groups.first_group.expand_dims(problem.batch_subscripts)
    bounds = compute_group_bounds(sizes, first_group, groups.local_group_count, groups.first_row, lhs.shape[-2])
    if not problem.transpose_lhs:
        return _multiply_rows(problem, lhs, bounds, problem.batch_subscripts)
    rhs = problem.rhs.expand_dims(problem.batch_subscripts)
    return compute_k_grouped(
        lhs, rhs, bounds, batch_shape=problem.batch_shape, dtype=problem.dtype, numerics=problem.numerics
    )


def _compute_as_one_group(problem: GemmProblem) -> Array:
    """Computes a dense quantised GEMM on the grouped implementation, which dequantises one panel at a time."""
    lhs = problem.lhs.expand_dims(problem.batch_subscripts)
    lhs = lhs.mT if problem.transpose_lhs else lhs
    bounds = lax.broadcast_to_rank(jnp.array([0, lhs.shape[-2]], jnp.int32), len(problem.batch_subscripts) + 1)
    return _multiply_rows(problem, lhs, bounds, [*problem.batch_subscripts, "g"])


def _multiply_rows(problem: GemmProblem, lhs: Array, bounds: Array, weight_subscripts: Sequence[str]) -> Array:
    weights = MatrixStack.from_operand(problem.rhs.align_axes(weight_subscripts), problem.transpose_rhs, problem.layer)
    bias = (
        slice_layer(problem.bias.expand_dims(weight_subscripts), problem.layer, len(problem.batch_subscripts))
        if problem.bias
        else None
    )
    dtype = problem.get_output_dtype(unreduced_subscripts=problem.batch_subscripts)
    return compute_m_grouped(lhs, weights, bounds, bias, dtype=dtype, numerics=problem.numerics)


def compute_dense(problem: GemmProblem, dot_dtype: np.dtype) -> Array:
    """Computes a `problem` with no groups and no quantisation. XLA's dot writes its result in `dot_dtype`."""
    accumulator_dtype = get_accumulator_dtype(problem.numerics.dtype)
    result = _compute_dot(problem, dot_dtype).expand_dims(problem.out)
    if problem.bias:
        result = result + problem.bias.astype(accumulator_dtype).expand_dims(problem.out)
    return result.astype(problem.dtype)


def _compute_dot(problem: GemmProblem, dot_dtype: np.dtype) -> Operand:
    """`lhs @ rhs`, without the result axes that neither operand has, along which it broadcasts."""
    lhs, rhs = problem.lhs.astype(problem.numerics.dtype), problem.rhs.astype(problem.numerics.dtype)
    accumulator_dtype = get_accumulator_dtype(lhs.array.dtype)
    row_subscript = problem.out[-2]
    present_subscripts = "".join(subscript for subscript in problem.out if subscript in lhs.subscripts + rhs.subscripts)
    is_vector = lhs.array.ndim == 2 and problem.lengths[row_subscript] == 1

    if is_vector and rhs.array.ndim > 2:
        # A vector times a batch of matrices, as in a bias gradient. For a dot, XLA would transpose the batch first.
        vector = Operand(lhs.array.ravel(), lhs.subscripts.replace(row_subscript, ""))
        terms = vector.astype(accumulator_dtype).expand_dims(rhs.subscripts) * rhs.array.astype(accumulator_dtype)
        reduced_axes = [axis for axis, subscript in enumerate(rhs.subscripts) if subscript not in present_subscripts]
        return Operand(terms.sum(reduced_axes, accumulator_dtype), present_subscripts.replace(row_subscript, ""))

    if is_vector and problem.transpose_rhs and lhs.array.dtype == accumulator_dtype:
        # XLA:CPU's matrix-vector kernel needs the matrix as its lhs. For 16-bit types the general dot is faster.
        column = jnp.matmul(rhs.array, lhs.array.ravel(), precision=problem.numerics.precision)
        return Operand(column[None], present_subscripts)

    spec = f"{lhs.subscripts},{rhs.subscripts}->{present_subscripts}"
    result = compute_einsum(spec, lhs.array, rhs.array, problem.numerics.precision, dot_dtype)
    return Operand(result, present_subscripts)
