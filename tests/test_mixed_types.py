"""Operands of different dtypes: the narrower operand is upcast inside the GEMM, never as a whole array."""

from functools import partial

import jax
import jax.numpy as jnp
import oracles
import pytest
from cases import CASES, SMALL_DIMENSIONS, evaluate_in_f64, jit_unoptimized
from checks import assert_close, assert_exact, compute_vjp, make_integers
from transformations import run_vjp

from jaxgemm import grouped_matmul, moe_mlp

DTYPE_PAIRS = [
    ("float32", "bfloat16"),
    ("float32", "float16"),
    ("bfloat16", "float32"),
    ("float16", "bfloat16"),
    ("float64", "bfloat16"),
    ("float64", "float32"),
    ("float16", "float64"),
]


@pytest.mark.sanitize
@pytest.mark.parametrize(("k", "n", "transposed"), [(136, 72, False), (75, 19, True)])
@pytest.mark.parametrize(("lhs_dtype", "rhs_dtype"), DTYPE_PAIRS)
def test_mixed_dtype_values_and_gradients(implementation, x64, lhs_dtype, rhs_dtype, k, n, transposed):
    sizes, result_dtype = [1, 0, 40, 7], jnp.promote_types(lhs_dtype, rhs_dtype)
    x = make_integers(0, (50, k), lhs_dtype)
    w = make_integers(1, (4, k, n), rhs_dtype)
    dy = make_integers(2, (50, n), result_dtype)

    def run_gemm(x, w):
        return grouped_matmul(
            x, w.mT if transposed else w, sizes, transpose_rhs=transposed, implementation=implementation
        )

    y, gradients = compute_vjp(run_gemm, (x, w), dy)
    assert_exact(y, oracles.compute_grouped_gemm(x, w, sizes), result_dtype)
    for operand, gradient, expected in zip(
        (x, w), gradients, oracles.compute_grouped_gradients(x, w, sizes, dy), strict=False
    ):
        assert_exact(gradient, expected, operand.dtype)


@pytest.mark.parametrize("case_name", ["batch_fc", "moe_gpt_oss"])
def test_f32_activations_keep_their_precision_with_bf16_weights(implementation, case_name):
    case = CASES[case_name]
    inputs = case.make_inputs(SMALL_DIMENSIONS | {"m": 9, "k": 24, "n": 20, "d": 24, "f": 20})
    inputs |= {
        operand: (inputs[operand] / 4).astype(jnp.bfloat16) for operand in ("w", "up", "down") if operand in inputs
    }
    actual = jit_unoptimized(partial(run_vjp, case.bind_op(implementation)))(inputs)
    assert actual[0].dtype == jnp.float32
    assert all(gradient.dtype == inputs[operand].dtype for operand, gradient in actual[1].items())
    expected = evaluate_in_f64(partial(run_vjp, case.compute_oracle), inputs)
    jax.tree.map(lambda x, y: assert_close(x, y, 1 if x.dtype.itemsize == 2 else 128), actual, expected)


@pytest.mark.parametrize(
    ("op", "lhs_dtype", "rhs_dtype"),
    [
        ("grouped", "float32", "bfloat16"),
        ("grouped", "float16", "float16"),
        ("grouped", "float64", "float32"),
        ("moe", "float32", "bfloat16"),
    ],
)
def test_weights_are_not_copied(implementation, x64, op, lhs_dtype, rhs_dtype):
    """With f16 rows, the wider operand is the f32 cotangent."""
    x, w = jax.ShapeDtypeStruct((8, 2048), lhs_dtype), jax.ShapeDtypeStruct((32, 2048, 2048), rhs_dtype)
    w_down = jax.ShapeDtypeStruct((32, 1024, 2048), rhs_dtype)

    def compute_loss(x, w, w_down, sizes_or_ids):
        if op == "moe":
            return moe_mlp(x, w, w_down, sizes_or_ids.reshape(8, 4), x[:, :4], implementation=implementation).sum()
        result_dtype = jnp.promote_types(lhs_dtype, jnp.float32)
        return grouped_matmul(x, w, sizes_or_ids, None, result_dtype, implementation=implementation).sum()

    compiled = jax.jit(jax.value_and_grad(compute_loss)).lower(x, w, w_down, jnp.zeros(32, jnp.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.size * w.dtype.itemsize / 4
