"""The default backend for dense GEMMs on a GPU: XLA or the CUDA kernels."""

from functools import partial

import jax
import oracles
import pytest
from checks import assert_exact, make_integers

from jaxgemm import batch_fc, blas, bmm
from jaxgemm._backends.ffi.launches import record_launches

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("function", "dtypes", "shape", "uses_kernels"),
    [
        (bmm, ["bfloat16"] * 2, (2, 72, 300, 80), False),
        (bmm, ["float16"] * 2, (2, 72, 300, 80), False),
        (bmm, ["float32"] * 2, (2, 72, 96, 80), False),
        (bmm, ["float64"] * 2, (2, 72, 96, 80), False),
        (partial(bmm, implementation="cuda"), ["float32"] * 2, (2, 72, 96, 80), True),
        (bmm, ["float32"] * 2, (9, 200, 16, 24), True),
        (bmm, ["float32", "bfloat16"], (2, 72, 96, 80), True),
        (batch_fc, ["bfloat16"] * 3, (2, 72, 96, 80), True),
        (batch_fc, ["float32"] * 3, (2, 72, 96, 80), False),
        (lambda x, w: blas.gemm(x[0], w[0])[None], ["float32"] * 2, (1, 8, 8, 8), False),
    ],
)
def test_kernels_are_the_default_for_small_matrices_mixed_dtypes_and_16_bit_biases(
    x64, function, dtypes, shape, uses_kernels
):
    batch_size, m, k, n = shape
    shapes = (batch_size, m, k), (batch_size, k, n), (batch_size, n)
    operands = [make_integers(seed, shapes[seed], dtype) for seed, dtype in enumerate(dtypes)]
    result, launches = record_launches(partial(jax.jit(function), *operands))
    assert bool(launches) == uses_kernels
    x, w, *biases = map(oracles.to_f64, operands)
    assert_exact(result, x @ w + sum(bias[:, None] for bias in biases), dtypes[0])
