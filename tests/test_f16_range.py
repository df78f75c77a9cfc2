"""f16 has a 5-bit exponent, so no intermediate value may be rounded to f16 before it is scaled."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, compute_vjp, make_constant_array

from jaxgemm import batch_fc, blas, bmm, grouped_matmul, moe_mlp

F16, F32 = jnp.float16, jnp.float32
GEMM_CASES = {
    "grouped": lambda x, w, **options: grouped_matmul(x, w[None], [len(x)], **options),
    "transpose_rhs": lambda x, w, **options: grouped_matmul(x, w.T[None], [len(x)], transpose_rhs=True, **options),
    "transpose_lhs": lambda x, w, **options: grouped_matmul(x.T, w, [len(w)], transpose_lhs=True, **options)[0],
    "bmm": lambda x, w, **options: bmm(x[None], w[None], **options)[0],
    "batch_fc": lambda x, w, **options: batch_fc(x[None], w[None], **options)[0],
    "gemm": blas.gemm,
}


def make_f16(value, *shape):
    return make_constant_array(shape, value, F16)


@pytest.mark.parametrize(("value", "cotangent"), [(2**-8, 2**16), (1, 2**-25)])
@pytest.mark.parametrize("case_name", GEMM_CASES)
def test_wide_cotangent_keeps_its_range(implementation, case_name, value, cotangent):
    for result_dtype in (F32, jnp.bfloat16):
        run_gemm = partial(GEMM_CASES[case_name], preferred_element_type=result_dtype, implementation=implementation)
        _, gradients = compute_vjp(
            run_gemm, [make_f16(value, 8, 8)] * 2, make_constant_array((8, 8), cotangent, result_dtype)
        )
        for gradient in gradients:
            assert_exact(gradient, make_f16(8 * value * cotangent, 8, 8), F16)


def test_alpha_does_not_flush_the_cotangent(implementation):
    run_gemm = partial(blas.gemm, b=make_f16(1, 8, 4096), alpha=1 / 4096, implementation=implementation)
    _, (da,) = compute_vjp(run_gemm, [make_f16(1, 1, 8)], make_f16(1e-4, 1, 4096))
    assert_exact(da, make_f16(1e-4, 1, 8), F16)


def run_moe(implementation, x, w_gate_up, w_down, weights, down_bias=None):
    ids = jnp.zeros(weights.shape, int)
    return moe_mlp(x, w_gate_up, w_down, ids, weights, down_bias=down_bias, implementation=implementation)


@pytest.mark.parametrize(("weights", "expected"), [([1 / 8], 16384), ([1, -7 / 8], 16384)])
def test_expert_output_does_not_overflow_before_weighting(implementation, weights, expected):
    """The pre-activation is 32, the activation 1024 and the output 131072."""
    y = run_moe(implementation, make_f16(1, 1, 8), make_f16(4, 1, 8, 16), make_f16(16, 1, 8, 8), F16([weights]))
    assert_exact(y, make_f16(expected, 1, 8), F16)


@pytest.mark.parametrize(
    ("w_down", "weight", "cotangent"),
    [
        (2**4, 2**-18, 2**10),  # dy @ w_down.T overflows
        (2**-14, 2**17, 2**-13),  # the routing weight and the weighted activation overflow
        (2**4, 2**-36, 2**15),  # the routing weight and the weighted activation underflow
    ],
)
def test_gradients_keep_their_range_with_extreme_routing_weights(implementation, w_down, weight, cotangent):
    operands = make_f16(1, 1, 8), make_f16(4, 1, 8, 16), make_f16(w_down, 1, 8, 8), F32([[weight]]), make_f16(0, 1, 8)
    _, gradients = compute_vjp(partial(run_moe, implementation), operands, make_f16(cotangent, 1, 8))
    d_activation = 8 * w_down * cotangent * weight
    expected = [
        16 * 4 * 32 * d_activation,
        32 * d_activation,
        1024 * weight * cotangent,
        8 * 1024 * 8 * w_down * cotangent,
        weight * cotangent,
    ]
    for operand, gradient, value in zip(operands, gradients, expected, strict=True):
        assert np.isfinite(gradient).all()
        assert_exact(gradient, make_constant_array(operand.shape, value, operand.dtype), operand.dtype)


def test_jvp_does_not_overflow(implementation):
    operands = make_f16(1, 1, 8), make_f16(4, 1, 8, 16), make_f16(16, 1, 8, 8)
    weights = F32([[1 / 8]])
    _, tangent = jax.jvp(partial(run_moe, implementation, *operands), (weights,), (weights,))
    assert_exact(tangent, make_f16(16384, 1, 8), F16)
