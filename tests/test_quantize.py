"""`quantize`, `fake_quantize`, the methods of `Quantized`, and scales at the limits of f32's range."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_exact, make_integers, make_normal
from oracles import to_f64
from quantized_formats import FORMATS, dequantize_to_f64, make_quantized

from jaxgemm import Quantized, blas, bmm, fake_quantize, grouped_matmul, moe_mlp, quantize

VALUE_DTYPES = ["int8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]


@pytest.mark.parametrize("dtype", ["int8", "float4_e2m1fn"])
def test_differentiating_quantize_raises(dtype):
    w = make_normal(0, (32, 2), jnp.float32)

    def compute_sum(w):
        return quantize(w, dtype, (32, 1)).dequantize(jnp.float32).sum()

    for differentiate in (jax.grad, jax.jacfwd):
        with pytest.raises(TypeError, match=r"quantize: .*fake_quantize"):
            differentiate(jax.jit(compute_sum))(w)
    assert_exact(jax.grad(lambda w: compute_sum(jax.lax.stop_gradient(w)) + w.sum())(w), np.ones(w.shape))


@pytest.mark.parametrize("dtype", ["uint4", "float8_e4m3fn"])
def test_fake_quantize_has_a_straight_through_gradient(dtype):
    w, cotangent = make_normal(0, (2, 40, 3), jnp.bfloat16), make_normal(1, (2, 40, 3), jnp.bfloat16)
    rounded, vjp_function = jax.vjp(jax.vmap(lambda w: fake_quantize(w, dtype, [32, 1])), w)
    assert_exact(rounded, quantize(w, dtype, (32, 1)).dequantize(w.dtype), w.dtype)
    assert_exact(vjp_function(cotangent)[0], cotangent, w.dtype)


@pytest.mark.parametrize("dtype", VALUE_DTYPES)
def test_quantize_keeps_extreme_magnitudes_finite_and_nonzero(dtype):
    w = np.tile(np.float32([3e38, -3.4028235e38, 1e-34, -1e-37]), (32, 1))
    np.testing.assert_allclose(to_f64(quantize(w, dtype, (32, 1)).dequantize(jnp.float32)), w, rtol=0.25)


def compute_quantization_error(w, dtype):
    return np.linalg.norm(to_f64(fake_quantize(w, dtype, (1, 32))) - w) / np.linalg.norm(w)


@pytest.mark.parametrize("distribution", ["normal", "laplace", "uniform"])
def test_4_bit_scales_are_at_least_as_accurate_as_q4_0_and_ocp_rules(distribution):
    w = np.float32(getattr(np.random.default_rng(0), distribution)(size=(4096, 32)))
    w -= w.mean()
    extreme_values = np.take_along_axis(w, abs(w).argmax(1, keepdims=True), 1)

    def compute_rule_error(scales, round_values):
        return np.linalg.norm(to_f64(round_values(w / scales)) * scales - w) / np.linalg.norm(w)

    q4_0_error = compute_rule_error(extreme_values / -8, lambda x: np.minimum(np.round(x), 7))
    assert compute_quantization_error(w, "int4") == compute_quantization_error(w, "uint4") < q4_0_error
    for exponents in (np.ceil(np.log2(abs(extreme_values) / 6)), np.floor(np.log2(abs(extreme_values))) - 2):
        rule_error = compute_rule_error(2**exponents, lambda x: np.clip(x, -6, 6).astype(jnp.float4_e2m1fn))
        assert compute_quantization_error(w, "float4_e2m1fn") <= rule_error


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("activation", "weight"), [(1e34, 1e-3), (1e-37, 1e12)])
def test_gemv_and_gemm_have_the_same_dynamic_range(implementation, activation, weight, transposed):
    """The second case pairs small activations with e5m2's smallest value."""
    w = quantize(np.full((2, 256, 32), weight, np.float32), jnp.float8_e5m2, (32, 1))
    if activation < 1:
        w = Quantized(jnp.full(w.shape, 2**-16, w.dtype), jnp.full(w.scales.shape, weight * 2**16))
    x = jnp.full((65, 256), activation, jnp.bfloat16)
    options = {"transpose_rhs": transposed, "preferred_element_type": jnp.float32, "implementation": implementation}
    for group_sizes in ([1, 64], [1, 0]):  # a GPU chooses its kernel by the number of rows in all groups
        y = grouped_matmul(x[: sum(group_sizes)], w.mT if transposed else w, group_sizes, **options)
        np.testing.assert_allclose(y, 256 * activation * weight, rtol=0.01)


@pytest.mark.parametrize("row_dtype", ["bfloat16", "float32"])
def test_smallest_e8m0_scale_is_not_flushed(implementation, row_dtype):
    scales = np.zeros((1, 1, 2), np.uint8).view(jnp.float8_e8m0fnu)
    w = Quantized(jnp.full((1, 32, 2), 4, jnp.float4_e2m1fn), scales)
    y = grouped_matmul(jnp.full((1, 32), 2.0**100, row_dtype), w, [1], implementation=implementation)
    assert_exact(y, np.full((1, 2), 2.0**-20))
    assert_exact(w.dequantize(row_dtype), np.full(w.shape, 2.0**-125))


@pytest.mark.parametrize("scale_shape", [(), (3, 2, 2, 6)])
def test_scalar_scales_and_zero_points(implementation, scale_shape):
    x, values = make_integers(0, (5, 8), jnp.float32), make_integers(1, (3, 2, 8, 6), jnp.int4)
    w = Quantized(values, np.full(scale_shape, 0.5, np.float32), 2)
    expected = (to_f64(values) - 2) / 2
    assert_exact(w.dequantize(jnp.float32), expected)
    y = grouped_matmul(x, w, [2, 3], layer=-2, implementation=implementation)
    assert_exact(y, oracles.compute_grouped_gemm(x, expected[1], [2, 3]))
    assert_exact(w[1].mT.dequantize(jnp.float32), expected[1].mT)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_layer_of_an_integer_stack(implementation, dtype):
    x, ids = make_integers(0, (3, 8), jnp.float32), [[0], [1], [1]]
    up, down = (abs(make_integers(1, shape, jnp.int8)).astype(dtype) for shape in [(3, 2, 8, 8), (3, 2, 4, 8)])
    options = {"implementation": implementation, "precision": "highest"}
    assert_exact(grouped_matmul(x, up, [1, 2], layer=-1, **options), oracles.compute_grouped_gemm(x, up[2], [1, 2]))
    expected = moe_mlp(x, np.float32(up[2]), np.float32(down[2]), ids, x[:, :1], **options)
    np.testing.assert_allclose(moe_mlp(x, up, down, ids, x[:, :1], layer=-1, **options), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "index", [1, -1, slice(1, 4), (2, 0), None, np.array([3, 0]), np.array([True, False, True, True])], ids=str
)
def test_indexing_leading_axes(index):
    w = quantize(make_normal(0, (4, 3, 40, 5), jnp.float32), jnp.uint4, (2, 1, 32, 1))
    assert_exact(w[index].dequantize(jnp.float32), to_f64(w.dequantize(jnp.float32))[index])


def test_array_attributes():
    w = make_quantized(FORMATS["uint4_64"], (2, 70, 3))
    assert (w.dtype, w.mT.block_shape, len(list(w))) == (jnp.uint4, (1, 64), 2)
    assert_exact(w.mT.dequantize(jnp.float32), dequantize_to_f64(w).mT)
    assert_exact(jax.jit(lambda i: w.mT[i, 2])(1).dequantize(jnp.float32), dequantize_to_f64(w)[1, :, 2])
    with pytest.raises(IndexError, match=r"matrix axis .* \(1, 64, 1\)"):
        w[0, 1]
    with pytest.raises(IndexError, match="Ellipsis"):
        w[..., 0]
    with pytest.raises(ValueError, match=r"must divide .*\(1, 64, 1\), got \(48, 1\)"):
        w.split_blocks((48, 1))


def test_bmm_and_matmul_accept_quantized_weights(implementation):
    x, w = make_integers(0, (2, 3, 64), jnp.bfloat16), make_quantized(FORMATS["int4_32"], (2, 64, 5))
    expected = to_f64(x) @ dequantize_to_f64(w)
    assert_exact(bmm(x.mT, w.mT, transpose_x=True, transpose_y=True, implementation=implementation), expected)
    assert_exact(blas.matmul(x, w, implementation=implementation), expected)
    assert_exact(blas.matmul(x, w[0], implementation=implementation), to_f64(x) @ dequantize_to_f64(w)[0])
    assert_exact(blas.matmul(x[0], w, implementation=implementation), to_f64(x[0]) @ dequantize_to_f64(w))
    with pytest.raises(ValueError, match="flatten_b cannot reshape a quantised b"):
        blas.matmul(np.ones((1, 128), np.float32), w, flatten_b=2)


def test_quantized_is_an_nnx_attribute():
    nnx = pytest.importorskip("flax.nnx")
    x, w = make_integers(0, (3, 64), jnp.float32), make_quantized(FORMATS["uint4_64"], (2, 64, 5))

    class Experts(nnx.Module):
        def __init__(self):
            self.w = dataclasses.replace(w)

    y = nnx.jit(lambda model: grouped_matmul(x, model.w, [1, 2]))(nnx.merge(*nnx.split(Experts())))
    assert_exact(y, oracles.compute_grouped_gemm(x, dequantize_to_f64(w), [1, 2]))
