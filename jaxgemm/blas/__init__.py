"""BLAS routines as pure functions on row-major arrays. GEMMs run on jaxgemm's kernels; the rest call JAX."""

from ._gemm import batched_gemm, gemm, gemv, matmul, matmul_with_head
from ._packed import Packed, pack
from ._solvers import getrf, getri, getrs, matinv, trsm
from ._sparse import csrmm
from ._vectors import asum, axpy, dot, scal, vadd, vcopy, vdiv, verf, vexp, vinv, vmul, vpow, vsquare, vsub

__all__ = [
    "Packed",
    "asum",
    "axpy",
    "batched_gemm",
    "csrmm",
    "dot",
    "gemm",
    "gemv",
    "getrf",
    "getri",
    "getrs",
    "matinv",
    "matmul",
    "matmul_with_head",
    "pack",
    "scal",
    "trsm",
    "vadd",
    "vcopy",
    "vdiv",
    "verf",
    "vexp",
    "vinv",
    "vmul",
    "vpow",
    "vsquare",
    "vsub",
]
