"""Bitwise reproducibility across runs, and across batch sizes with batch_invariant=True."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from cases import CASES
from checks import assert_close, assert_exact, find_atomic_scatters, lower_for_cuda, make_normal
from transformations import TRANSFORMATIONS

from jaxgemm import blas, grouped_matmul, moe_mlp
from jaxgemm._backends.ffi.launches import record_launches


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype_name", ["bfloat16", "float32"])
def test_grouped_matmul_is_batch_invariant(kernels, dtype_name, transposed):
    """An f32 result exposes the accumulation order. By default, few rows and a large K select other kernels."""
    x, w = make_normal(0, (150, 1024), dtype_name), make_normal(1, (3, 1024, 40), dtype_name)
    rhs = w.mT if transposed else w
    options = {"transpose_rhs": transposed, "batch_invariant": True, "implementation": kernels}

    def run_gemm(rows, sizes):
        return grouped_matmul(rows, rhs, sizes, None, jnp.float32, **options)

    full_batch_result, launches = record_launches(lambda: run_gemm(x, [7, 140, 3]))
    # The tolerance uses f16's epsilon, which equals TF32's.
    assert_close(full_batch_result, oracles.compute_grouped_gemm(x, w, [7, 140, 3]), 8, jnp.float16)
    for rows, sizes in [(slice(9, 10), [0, 1, 0]), (slice(4, 30), [3, 23, 0]), (slice(145, 150), [0, 2, 3])]:
        small_batch_result, small_batch_launches = record_launches(partial(run_gemm, x[rows], sizes))
        assert_exact(small_batch_result, full_batch_result[rows])
        # The simulator does not model each tensor-core instruction's rounding, so the configs are compared too.
        assert [launch.config for launch in small_batch_launches] == [launch.config for launch in launches]
    mapped_result = jax.vmap(run_gemm, (0, None))(x[7:15].reshape(4, 2, -1), [0, 2, 0])
    assert_exact(mapped_result.reshape(8, -1), full_batch_result[7:15])


@pytest.mark.parametrize("dtype_name", ["bfloat16", "float32"])
def test_moe_is_batch_invariant(kernels, dtype_name):
    x, weights = make_normal(0, (70, 512), dtype_name), make_normal(1, (70, 2), jnp.float32)
    w_gate_up, w_down = make_normal(2, (3, 48, 512), dtype_name, 1 / 16), make_normal(3, (3, 512, 24), dtype_name)
    ids = np.random.default_rng(0).integers(0, 3, (70, 2))

    def run_moe(token_indices, w_down=w_down):
        options = {"transpose_weights": True, "batch_invariant": True, "implementation": kernels}
        return moe_mlp(x[token_indices], w_gate_up, w_down, ids[token_indices], weights[token_indices], **options)

    full_batch_result = run_moe(np.arange(70))
    small_batch = np.array([69, 3, 5])
    for token_indices in (small_batch[:1], small_batch):
        assert_exact(run_moe(token_indices), full_batch_result[token_indices])
    training_result, _ = jax.vjp(partial(run_moe, small_batch), w_down)
    assert_exact(training_result, full_batch_result[small_batch])
    assert_exact(
        jax.vmap(partial(run_moe, small_batch))(jnp.stack([w_down, w_down]))[1], full_batch_result[small_batch]
    )


def run_csrmm(inputs, trans):
    return blas.csrmm(inputs["x"], [0, 2, 0, 1], [0, 2, 3, 4], inputs["b"], shape=(3, 3), trans=trans)


@pytest.mark.filterwarnings("ignore:jaxgemm is running")
@pytest.mark.parametrize("transformation", ["grad_of_grad", "linearize"])
@pytest.mark.parametrize("case_name", ["grouped_transpose_rhs", "moe_gpt_oss", "csrmm", "csrmm_trans"])
def test_no_derivative_needs_atomics(case_name, transformation):
    if case_name in CASES:
        function, inputs = CASES[case_name].bind_op(None), CASES[case_name].make_inputs()
    else:
        function, inputs = partial(run_csrmm, trans=case_name != "csrmm"), {"x": jnp.ones(4), "b": jnp.ones((3, 2))}
    assert not find_atomic_scatters(lower_for_cuda(partial(TRANSFORMATIONS[transformation], function), inputs))


def test_atomic_scatter_is_detected():
    assert find_atomic_scatters(
        lower_for_cuda(lambda x, indices: x.at[indices].add(x), jnp.ones(2), jnp.zeros(2, int))
    ) == ["f32"]
