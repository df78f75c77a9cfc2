"""The heuristic that selects XLA, and so cuBLAS or Triton, for a dense GEMM on a GPU."""

import jax
from jax import Array

from .._dtypes import get_accumulator_dtype
from .problem import GemmProblem
from .reference.gemm import compute_dense

# The maximum length of an axis that fits in one thread block of the small-matrix kernel.
_MAX_SMALL_EXTENT = 64


def should_use_xla_on_gpu(problem: GemmProblem) -> bool:
    """False where XLA's tile is much larger than the matrices, or XLA needs an extra pass over memory."""
    m, n = (problem.lengths[subscript] for subscript in problem.out[-2:])
    k = problem.lhs.array.shape[-2 if problem.transpose_lhs else -1]
    if problem.numerics.batch_invariant or any(map(jax.export.is_symbolic_dim, (m, n, k))):
        return False

    dtype = problem.numerics.dtype
    needs_converted_copy = {problem.lhs.array.dtype, problem.rhs.array.dtype} != {dtype}
    # The bias is added before the result is rounded, for which XLA would write it in f32 first.
    needs_f32_result = problem.bias is not None and problem.dtype.itemsize == 2
    is_wgrad_layout = problem.transpose_lhs and not problem.transpose_rhs
    is_small = n <= _MAX_SMALL_EXTENT and (m if is_wgrad_layout else k) <= _MAX_SMALL_EXTENT
    return not (needs_converted_copy or needs_f32_result or (is_small and bool(problem.batch_subscripts)))


def compute_with_xla(problem: GemmProblem) -> Array:
    """Computes `problem` as an XLA dot. With no bias, it writes the result dtype directly, saving a conversion pass."""
    dtype = problem.numerics.dtype
    dot_dtype = dtype if problem.bias is None and problem.dtype == dtype else get_accumulator_dtype(dtype)
    return compute_dense(problem, dot_dtype)
