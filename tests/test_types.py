"""Promotion, result types, precision and the choice of implementation."""

import dataclasses
import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, assert_exact, compute_vjp, lower_for_cuda, make_integers

from jaxgemm import Gate, batch_fc, blas, bmm, grouped_matmul, moe_mlp, quantize, swiglu
from jaxgemm._backends import selection
from jaxgemm._backends.ffi import library

SIZES = [4, 5]


def make_operands(lhs_dtype="float32", rhs_dtype=None):
    return make_integers(0, (10, 8), lhs_dtype), make_integers(1, (2, 8, 8), rhs_dtype or lhs_dtype)


@pytest.mark.parametrize(
    ("lhs_dtype", "rhs_dtype", "preferred_dtype", "result_dtype"),
    [
        ("bfloat16", "float32", None, "float32"),
        ("bfloat16", "float16", None, "float32"),
        ("float32", "float32", "bfloat16", "bfloat16"),
        ("bfloat16", "bfloat16", "float16", "float16"),
        ("float32", "float32", "float64", "float64"),
    ],
)
def test_gradients_have_their_operands_types(implementation, x64, lhs_dtype, rhs_dtype, preferred_dtype, result_dtype):
    (x, w), bias, dy = (
        make_operands(lhs_dtype, rhs_dtype),
        make_integers(2, (2, 8), "float64"),
        make_integers(3, (10, 8), result_dtype),
    )
    y, gradients = compute_vjp(
        lambda x, w, bias: grouped_matmul(x, w, SIZES, None, preferred_dtype, bias=bias, implementation=implementation),
        (x, w, bias),
        dy,
    )
    assert_exact(y, oracles.compute_grouped_gemm(x, w, SIZES, bias), result_dtype)
    for operand, gradient, expected in zip(
        (x, w, bias), gradients, oracles.compute_grouped_gradients(x, w, SIZES, dy), strict=True
    ):
        assert_exact(gradient, expected, operand.dtype)


@pytest.mark.parametrize(
    ("precision", "expected"), [(None, 0), ("BF16_BF16_F32", 0), ("TF32_TF32_F32", 2**-10), ("highest", 2**-10)]
)
def test_f32_cotangent_is_rounded_according_to_precision(implementation, precision, expected):
    x, w = jnp.ones((1, 1), jnp.bfloat16), jnp.array([[[1, -1]]], jnp.bfloat16)
    _, (dx,) = compute_vjp(
        lambda x: grouped_matmul(x, w, [1], precision, jnp.float32, implementation=implementation),
        (x,),
        jnp.array([[1 + 2**-10, 1]]),
    )
    assert_exact(dx, [[expected]], jnp.bfloat16)


def test_f32_result_is_not_rounded_to_the_operand_dtype(implementation):
    x, w = jnp.array([[256, 1]], jnp.bfloat16), jnp.ones((1, 2, 1), jnp.bfloat16)
    y, tangent = jax.jvp(
        lambda x: grouped_matmul(x, w, [1], None, jnp.float32, implementation=implementation), (x,), (x,)
    )
    assert y.item() == tangent.item() == 257


def test_bias_is_added_before_rounding(implementation):
    x, w = jnp.array([[256, 1]], jnp.bfloat16), jnp.ones((1, 2, 1), jnp.bfloat16)
    assert_exact(
        grouped_matmul(x, w, [1], bias=jnp.array([[-256.5]]), implementation=implementation), [[0.5]], jnp.bfloat16
    )


@pytest.mark.parametrize(("dtype_name", "preferred_dtype"), [("int32", None), ("int8", "int32"), ("int8", "float32")])
def test_integer_operands_use_the_reference(dtype_name, preferred_dtype):
    x, w = make_operands(dtype_name)
    x, w = x * 9, w * 9
    assert_exact(
        grouped_matmul(x, w, SIZES, None, preferred_dtype),
        oracles.compute_grouped_gemm(x, w, SIZES),
        preferred_dtype or dtype_name,
    )
    assert_exact(
        bmm(w, w, preferred_element_type=preferred_dtype),
        oracles.to_f64(w) @ oracles.to_f64(w),
        preferred_dtype or dtype_name,
    )


@pytest.mark.parametrize(
    ("lhs_dtype", "rhs_dtype", "preferred_dtype"),
    [
        ("float8_e4m3fn", "float8_e4m3fn", None),
        ("float8_e4m3fn", "float8_e5m2", "float32"),
        ("bfloat16", "float8_e4m3fn", None),
        ("float32", "float4_e2m1fn", None),
        ("bfloat16", "bfloat16", "float8_e5m2"),
        ("int4", "int4", "int32"),
        ("int4", "int4", None),
        ("bfloat16", "int4", None),
    ],
)
def test_fp8_and_4_bit_promotion_matches_ragged_dot(lhs_dtype, rhs_dtype, preferred_dtype):
    x, w = make_operands(lhs_dtype, rhs_dtype)
    dtype = jax.eval_shape(
        partial(jax.lax.ragged_dot, preferred_element_type=preferred_dtype), x, w, jnp.array(SIZES)
    ).dtype
    assert_exact(grouped_matmul(x, w, SIZES, None, preferred_dtype), oracles.compute_grouped_gemm(x, w, SIZES), dtype)
    assert_exact(
        bmm(x[None], w[:1], preferred_element_type=preferred_dtype), oracles.to_f64(x) @ oracles.to_f64(w[:1]), dtype
    )


@pytest.mark.parametrize("lhs_dtype", ["bfloat16", "float8_e4m3fn"])
def test_fp8_operands_have_gradients(lhs_dtype):
    x, w = make_operands(lhs_dtype, "float8_e4m3fn")
    bias = make_integers(2, (2, 8), "float8_e4m3fn")
    dy = make_integers(3, (10, 8), lhs_dtype)
    _, gradients = compute_vjp(lambda x, w, bias: grouped_matmul(x, w, SIZES, bias=bias), (x, w, bias), dy)
    expected_gradients = oracles.compute_grouped_gradients(x, w, SIZES, dy)
    for operand, gradient, expected in zip((x, w, bias), gradients, expected_gradients, strict=True):
        assert_exact(gradient, expected, operand.dtype)


def test_moe_and_swiglu_accept_fp8():
    x, w = make_operands("bfloat16", "float8_e4m3fn")
    run_moe = partial(
        moe_mlp, expert_ids=np.arange(10)[:, None] % 2, expert_weights=x[:, :1], implementation="reference"
    )
    upcast_w = w.astype(x.dtype)
    assert_exact(run_moe(x, w, w[:, :4]), run_moe(x, upcast_w, upcast_w[:, :4]), x.dtype)
    assert_exact(swiglu(w, w), oracles.compute_gate(Gate(), w, w)[0], w.dtype)


@pytest.mark.parametrize(
    ("dtype_name", "precision", "bits"),
    [
        ("float32", "BF16_BF16_F32_X6", 23),
        ("float32", "TF32_TF32_F32_X3", 23),
        ("float32", "BF16_BF16_F32", 7),
        ("bfloat16", "TF32_TF32_F32", 7),
    ],
)
def test_dot_algorithm_precision_is_a_lower_bound(implementation, dtype_name, precision, bits):
    x, w = jnp.full((3, 4), 1 + 2**-bits, dtype_name), jnp.eye(4, dtype=dtype_name)[None]
    with jax.default_matmul_precision(precision):
        y, (dx,) = compute_vjp(lambda x: grouped_matmul(x, w, [3], implementation=implementation), (x,), x)
    assert_exact(y, x)
    assert_exact(dx, x)


def test_complex_operands_use_the_reference():
    x, w = make_operands()
    y = grouped_matmul(x * (1 + 2j), w * 1j, SIZES)
    np.testing.assert_array_equal(y, oracles.compute_grouped_gemm(x, w, SIZES) * (1 + 2j) * 1j)
    np.testing.assert_allclose(swiglu(x * 0.25j, x), x * 0.25j * x / (1 + np.exp(x * -0.25j)), rtol=1e-5)


def test_swiglu_promotes_integers_to_float():
    assert_close(swiglu(jnp.array([1, 2])), oracles.compute_gate(Gate(), [1], [2])[0], 16, jnp.float32)


@pytest.mark.parametrize("dtype_name", ["int8", "uint8", "uint32", "int64", "uint64"])
def test_group_sizes_of_any_integer_dtype_do_not_overflow(implementation, x64, dtype_name):
    (x, w), max_value = make_operands(), np.iinfo(dtype_name).max
    run_gemm = jax.jit(lambda sizes: grouped_matmul(x, w, sizes, implementation=implementation))
    assert_exact(run_gemm(np.array([3, max_value], dtype_name)), oracles.compute_grouped_gemm(x, w, [3, 7]))
    assert_exact(
        run_gemm(np.array([max_value // 2 + 1, max_value], dtype_name)), oracles.compute_grouped_gemm(x, w, [10, 0])
    )


@pytest.mark.parametrize("offset", [2**32, np.int64(2**32), np.array([-(2**32)]), jnp.uint32(2**32 - 1)], ids=repr)
def test_out_of_range_offset_selects_no_group(implementation, offset):
    assert not grouped_matmul(*make_operands(), SIZES, group_offset=offset, implementation=implementation).any()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Variable:
    """A pytree that converts to an array, like flax.nnx.Variable."""

    value: jax.Array

    def __jax_array__(self):
        return self.value


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_operands_may_implement_jax_array(implementation, wrap):
    x, w = make_operands()
    ids = jnp.arange(10)[:, None] % 3
    calls = [
        (
            lambda x, w, sizes, offset, **options: grouped_matmul(x, w, sizes, group_offset=offset, **options),
            (x, w, jnp.array(SIZES), 1),
        ),
        (moe_mlp, (x, w, w[:, :4], ids % 2, x[:, :1])),
        (
            lambda *values, **options: moe_mlp(*values[:-1], group_offset=values[-1], **options),
            (x, w, w[:, :4], ids, x[:, :1], 1),
        ),
    ]
    for op, arguments in calls:
        function = partial(op, implementation=implementation)
        assert_exact(wrap(function)(*(Variable(jnp.asarray(values)) for values in arguments)), function(*arguments))


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_jax_array_wrapper_may_hold_any_weight_type(wrap):
    x, w = make_operands()
    quantized = quantize(w, jnp.int8, (2, 1))
    ids = jnp.arange(10)[:, None] % 2
    calls = [
        (lambda w: grouped_matmul(x, w, SIZES), quantized),
        (lambda w: batch_fc(jnp.stack([x, x]), w), quantized),
        (lambda up: moe_mlp(x, up, w[:, :4], ids, x[:, :1]), quantized),
        (lambda up: moe_mlp(x, up, w, ids, x[:, :1]), (w, -w)),
        (partial(blas.gemm, x), quantize(w[0], jnp.int8, (2, 1))),
        (partial(blas.gemm, x), blas.pack(w[0])),
    ]
    for function, weights in calls:
        assert_exact(wrap(function)(Variable(weights)), function(weights))


def test_lists_may_hold_tracers():
    x, w = make_operands()
    assert_exact(jax.jit(lambda size: grouped_matmul(x, w, [4, size]))(5), oracles.compute_grouped_gemm(x, w, SIZES))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("precision", "true_f32"),
    [
        (None, False),
        ("high", False),
        ("float32", True),
        (("default", "highest"), True),
        (["highest", "highest"], True),
        (jax.lax.DotAlgorithm(np.float32, np.float32, np.float32), True),
        ("TF32_TF32_F32", False),
        (jax.lax.DotAlgorithmPreset.F32_F32_F32, True),
    ],
)
def test_precision_reaches_the_kernel(precision, true_f32):
    assert f"true_f32 = {str(true_f32).lower()}" in lower_for_cuda(
        lambda x, w: grouped_matmul(x, w, SIZES, precision), *make_operands()
    )


@pytest.mark.kernels
def test_default_follows_the_platform_being_compiled_for():
    traced = jax.jit(lambda x, w: grouped_matmul(x, w, SIZES)).trace(*make_operands())
    assert "@jaxgemm_product" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @jaxgemm" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "custom_call @jaxgemm" not in lower_for_cuda(
        lambda x, w: grouped_matmul(x, w, SIZES, implementation="reference"), *make_operands()
    )


@pytest.mark.kernels
def test_gemm_is_one_launch_on_unmodified_operands():
    program = lower_for_cuda(grouped_matmul, *make_operands(), jnp.array(SIZES))
    (signature,) = re.findall(r"custom_call @jaxgemm_product.* : \((.*?)\) ->", program)
    buffer_types = [buffer for buffer in re.findall(r"<(.*?)>", signature) if buffer != "0xi1"]
    assert buffer_types == ["10x8xf32", "2x8x8xf32", "2xi32"]


def test_cuda_never_falls_back():
    traced = jax.jit(lambda x, w: grouped_matmul(x, w, SIZES, implementation="cuda")).trace(*make_operands())
    with pytest.raises(RuntimeError, match="compiled for tpu" if library.ARCHITECTURES else "without its CUDA kernels"):
        traced.lower(lowering_platforms=("tpu",))


def test_missing_kernels_warn_once_on_a_gpu(monkeypatch):
    monkeypatch.setattr(library.CUDA, "module", None)
    selection._warn_missing_kernels.cache_clear()
    with pytest.warns(UserWarning, match="JAXGEMM_CUDA=ON pip install"):
        assert "custom_call @jaxgemm" not in lower_for_cuda(swiglu, jnp.ones((3, 14)))
    with warnings.catch_warnings(action="error"):
        lower_for_cuda(swiglu, jnp.ones((5, 14)))
    with pytest.raises(RuntimeError, match=r"swiglu: implementation='cuda'.*without its CUDA kernels"):
        lower_for_cuda(lambda x: swiglu(x, implementation="cuda"), jnp.ones((7, 14)))


def test_every_op_has_a_custom_vjp_rule_that_grad_runs(monkeypatch):
    from jaxgemm._transforms import autodiff

    op_names, original_backward = [], autodiff._vjp_backward
    monkeypatch.setattr(
        autodiff._apply_with_vjp,
        "bwd",
        lambda op, *arguments: op_names.append(op.name) or original_backward(op, *arguments),
    )
    x, w = jnp.ones((11, 2)), jnp.ones((1, 2, 2))

    def compute_loss(x):
        y = moe_mlp(grouped_matmul(x, w, [11]), w, w[:, :1], np.zeros((11, 1), int), x[:, :1])
        return swiglu(bmm(y[None], w)).sum()

    jax.eval_shape(jax.grad(compute_loss), x)
    assert set(op_names) == {"grouped_matmul", "moe_mlp", "bmm", "swiglu"}
