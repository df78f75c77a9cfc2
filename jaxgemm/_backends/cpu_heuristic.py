"""The heuristic that selects XLA instead of the kernels for a dense GEMM on a CPU."""

import math

import numpy as np

from .problem import GemmProblem

_MAX_SMALL_EXTENT = 32
_MIN_LARGE_EXTENT = 256
_MIN_LARGE_MNK = 512**3


def should_use_xla_on_cpu(problem: GemmProblem) -> bool:
    extents = [length for subscript, length in problem.lengths.items() if subscript in "mkn"]
    if not problem.batch_subscripts and max(extents) <= _MAX_SMALL_EXTENT:
        return True  # a custom call has a few microseconds of overhead, and prevents XLA fusion

    # XLA is up to 8% faster on large f32 GEMMs, unless it has to transpose, upcast or reduce over a batch axis.
    is_plain_matmul = (
        not problem.transpose_lhs and not problem.transpose_rhs and set(problem.batch_subscripts) <= set(problem.out)
    )
    if not is_plain_matmul or {problem.lhs.array.dtype, problem.rhs.array.dtype} != {np.dtype(np.float32)}:
        return False
    # A batch with a shared rhs is a single GEMM whose M includes the batch axes.
    m = math.prod(problem.lhs.array.shape[:-1]) if problem.rhs.array.ndim == 2 else problem.lhs.array.shape[-2]
    k, n = problem.rhs.array.shape[-2:]
    return min(m, k, n) >= _MIN_LARGE_EXTENT and m * k * n >= _MIN_LARGE_MNK
