"""Quantised weights, against NumPy on their dequantised values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, assert_exact, compute_vjp, make_integers, make_normal
from hypothesis import given, settings
from hypothesis import strategies as st
from moe_checks import GPT_OSS, check_moe, make_expert_ids, make_operands, stack_between_nan_layers
from oracles import to_f64
from quantized_formats import (
    FORMATS,
    WHOLE_AXIS,
    check_quantized_gemm,
    dequantize_to_f64,
    expand_blocks,
    make_quantized,
    subtract_zero_points,
)

from jaxgemm import Gate, Quantized, batch_fc, blas, grouped_matmul, moe_mlp, quantize


@pytest.mark.sanitize
@pytest.mark.parametrize("format_name", FORMATS)
def test_every_format_matches_numpy(implementation, format_name):
    """The group sizes range from 0 to 45, and the gradient of x reads the weights in the other orientation."""
    transposed = list(FORMATS).index(format_name) % 2 == 0
    check_quantized_gemm(implementation, FORMATS[format_name], jnp.bfloat16, [1, 0, 4, 45], 256, 160, transposed)


@pytest.mark.parametrize("format_name", FORMATS)
def test_decoding_in_every_format(kernels, format_name):
    transposed = list(FORMATS).index(format_name) % 2 == 1
    check_quantized_gemm(kernels, FORMATS[format_name], jnp.bfloat16, [1, 2], 256, 128, transposed)


@pytest.mark.parametrize("format_name", ["uint4_64", "e4m3_128x128"])
def test_every_activation_dtype(implementation, dtype, format_name):
    check_quantized_gemm(implementation, FORMATS[format_name], dtype, [2, 20], 160, 32, format_name == "uint4_64")


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from(["int8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]),
    st.sampled_from(["float32", "bfloat16", "float16", "float8_e8m0fnu", "float8_e4m3fn"]),
    st.sampled_from([None, "int4", "uint4", "int8", "uint8", "int32", "bfloat16", "float32", "float8_e4m3fn"]),
    st.tuples(st.sampled_from([1, 3, 8, 32, WHOLE_AXIS]), st.sampled_from([1, 5, 32, WHOLE_AXIS])),
    st.lists(st.integers(0, 40), min_size=1, max_size=3),
    st.tuples(st.integers(0, 70), st.integers(0, 70)),
    st.sampled_from(["bfloat16", "float16", "float32"]),
    st.booleans(),
)
def test_random_formats_and_shapes(
    kernels, value_dtype, scale_dtype, zero_point_dtype, block, sizes, matrix_shape, dtype_name, transposed
):
    check_quantized_gemm(
        kernels,
        (value_dtype, scale_dtype, zero_point_dtype, block),
        jnp.dtype(dtype_name),
        sizes,
        *matrix_shape,
        transposed,
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("transposed", [False, True])
def test_odd_length_4_bit_rows_and_partial_blocks(implementation, transposed):
    check_quantized_gemm(
        implementation, ("uint4", "float32", "uint4", (32, 7)), jnp.float32, [3, 9, 1], 45, 71, transposed
    )


@pytest.mark.parametrize("dtype_name", ["int8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
@pytest.mark.parametrize("row_count", [1, 40])
def test_every_code_is_dequantized_exactly(kernels, dtype_name, row_count):
    """Each column has one code, NaN and Inf included, at K index 0, and zeros elsewhere."""
    dtype = jnp.dtype(dtype_name)
    bit_count = jnp.iinfo(dtype).bits if "int" in dtype_name else jnp.finfo(dtype).bits
    codes = (np.arange(256) % 2**bit_count).astype(np.uint8).view(dtype)
    values = np.zeros((1, 256, 64), dtype)
    values[0, :, 0] = codes
    w = Quantized(jnp.asarray(values), jnp.full((1, 256, 2), 0.5))
    transposed_weights = Quantized(w.values.mT, w.scales.mT)
    run_gemm = partial(
        grouped_matmul, jnp.ones((row_count, 64), jnp.bfloat16), group_sizes=[row_count], implementation=kernels
    )
    for y in (run_gemm(w, transpose_rhs=True), run_gemm(transposed_weights)):
        assert_exact(y, np.tile(to_f64(codes) / 2, (row_count, 1)))


@pytest.mark.parametrize("dtype_name", ["int8", "uint4", "float8_e4m3fn", "float4_e2m1fn"])
def test_arbitrary_scales_add_at_most_one_rounding_per_weight(implementation, dtype_name):
    sizes, x = [1, 40], make_normal(0, (41, 128), jnp.bfloat16) + 1
    w = quantize(make_normal(1, (2, 64, 128), jnp.float32), dtype_name, (1, 32))
    y = grouped_matmul(x, w, sizes, None, jnp.float32, transpose_rhs=True, implementation=implementation)
    dequantized_weights = dequantize_to_f64(w, transposed=True)
    error_bound = 2**-8 * oracles.compute_grouped_gemm(abs(x), abs(dequantized_weights), sizes)
    assert np.all(abs(to_f64(y) - oracles.compute_grouped_gemm(x, dequantized_weights, sizes)) <= error_bound)


@pytest.mark.parametrize("transposed", [False, True])
def test_reference_column_tiles_start_inside_blocks(transposed):
    check_quantized_gemm("reference", ("int4", "float32", None, (128, 7)), jnp.float32, [1], 2000, 300, transposed)


def test_nan_scale_is_isolated_to_its_expert(implementation):
    sizes, x = [2, 3, 20], make_integers(0, (26, 64), jnp.bfloat16)
    for format_name in ("int4_32", "mxfp4"):
        w = make_quantized(FORMATS[format_name], (3, 64, 32))
        scales = to_f64(w.scales)
        scales[1] = np.nan
        w = Quantized(w.values, jnp.asarray(scales.astype(w.scales.dtype)))
        y = grouped_matmul(x, w, sizes, implementation=implementation)
        assert_exact(y, oracles.compute_grouped_gemm(x, to_f64(w.values) * scales.repeat(32, 1), sizes))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("format_name", "token_count", "transposed", "is_pair", "gate"),
    [
        ("mxfp4", 2, True, False, GPT_OSS),
        ("uint4_64", 90, False, True, Gate()),
        ("e4m3_128x128", 30, True, True, Gate()),
    ],
)
def test_moe_with_quantized_weights(implementation, format_name, token_count, transposed, is_pair, gate):
    """The weights are layer 1 of a stack of two."""
    expert_count, d, f = 3, 64, 128
    up_width = f if is_pair else 2 * f
    up = [
        make_quantized(FORMATS[format_name], (2, expert_count, d, up_width), transposed, seed)
        for seed in range(1 + is_pair)
    ]
    down = make_quantized(FORMATS[format_name], (2, expert_count, f, d), transposed, 2)

    def dequantize_layer(w):
        return jnp.asarray(dequantize_to_f64(w, transposed)[1], jnp.bfloat16)

    def convert_weights(arguments):
        biases = jax.tree.map(
            lambda x: stack_between_nan_layers(x)[:2], (arguments["gate_up_bias"], arguments["down_bias"])
        )
        up_bias = tuple(jnp.split(biases[0], 2, -1)) if is_pair else biases[0]
        weights = {"w_gate_up": tuple(up) if is_pair else up[0], "w_down": down}
        return arguments | weights | {"gate_up_bias": up_bias, "down_bias": biases[1], "layer": 1}

    x, _, _, *other_operands = make_operands(jnp.bfloat16, token_count, d, f, expert_count, 2)
    operands = [x, jnp.concatenate(list(map(dequantize_layer, up)), 2), dequantize_layer(down), *other_operands]
    check_moe(
        implementation,
        operands,
        make_expert_ids(token_count, expert_count, 2),
        gate,
        None,
        transposed,
        convert_weights,
        frozen_indices=(1, 2),
        is_pair=is_pair,
    )


@pytest.mark.parametrize(
    ("trans_a", "trans_b", "m", "n"), [(False, True, 1, 40), (True, False, 9, 40), (False, False, 3, 1)]
)
@pytest.mark.default_xla_flags
def test_blas_gemm_with_quantized_weights(implementation, trans_a, trans_b, m, n):
    w = make_quantized(FORMATS["int4_32"], (96, n), trans_b)
    a, dy = make_integers(0, (96, m) if trans_a else (m, 96), jnp.bfloat16), make_integers(1, (m, n), jnp.bfloat16)
    function = partial(blas.gemm, b=w, alpha=2, trans_a=trans_a, trans_b=trans_b, implementation=implementation)
    y, (da,) = compute_vjp(function, (a,), dy)
    matrix = 2 * dequantize_to_f64(w, trans_b)
    assert_exact(y, (to_f64(a).T if trans_a else to_f64(a)) @ matrix, jnp.bfloat16)
    assert_exact(da.T if trans_a else da, to_f64(dy) @ matrix.T)


@pytest.mark.parametrize("block_shape", [None, (2, 8, 12), (1, 1, 2, 100, 100)])
@pytest.mark.default_xla_flags
def test_batch_fc_with_blocks_that_span_the_batch_axis(implementation, block_shape):
    values, x = make_integers(0, (4, 8, 12), jnp.int8), make_integers(1, (4, 5, 8), jnp.float32)
    w = Quantized(values, jnp.array([[[0.5]], [[2]]]), block_shape=block_shape)
    expected = to_f64(x) @ to_f64(values) * np.reshape([0.5, 0.5, 2, 2], (4, 1, 1))
    assert_exact(batch_fc(x, w, implementation=implementation), expected)


@pytest.mark.default_xla_flags
def test_only_scales_have_nonzero_gradients(implementation):
    sizes, x, dy = [3, 4], make_integers(0, (8, 40), jnp.float32), make_integers(1, (8, 9), jnp.float32)
    w = make_quantized(("float8_e4m3fn", "float32", "float32", (32, 4)), (2, 40, 9))
    _, (dw,) = compute_vjp(partial(grouped_matmul, x, group_sizes=sizes, implementation=implementation), (w,), dy)
    gradient_terms = np.zeros((2, 64, 12))
    gradient_terms[:, :40, :9] = subtract_zero_points(w) * oracles.compute_wgrad(x, dy, sizes, 2)
    assert_exact(dw.scales, gradient_terms.reshape(2, 2, 32, 3, 4).sum((2, 4)))
    assert not to_f64(dw.values).any() and not to_f64(dw.zero_points).any()


@pytest.mark.parametrize("dtype_name", ["int4", "float8_e4m3fn"])
def test_no_weights_are_copied(implementation, dtype_name):
    """Covers the gradient of x through a stack of layers and through one dense matrix."""

    def describe_weight(*shape):
        scales = jax.ShapeDtypeStruct((*shape[:-1], shape[-1] // 128), jnp.float32)
        return Quantized(jax.ShapeDtypeStruct(shape, dtype_name), scales)

    def compute_loss(x, up, down, head):
        options = {"implementation": implementation}
        ids = jnp.zeros((2, 2), jnp.int32)
        y = moe_mlp(x, up, down, ids, x[:, :2], transpose_weights=True, layer=1, **options)
        return blas.gemm(y, head, trans_b=True, **options).astype(jnp.float32).sum()

    weight_types = [
        describe_weight(2, 32, 2048, 1024),
        describe_weight(2, 32, 1024, 1024),
        describe_weight(64 * 1024, 1024),
    ]
    compiled = (
        jax.jit(jax.grad(compute_loss)).lower(jax.ShapeDtypeStruct((2, 1024), jnp.bfloat16), *weight_types).compile()
    )
    # The 4-bit weights take 64, 32 and 32 MiB. Before JAX 0.11.2, XLA copies the packed weights for the reference.
    is_copied = (implementation, dtype_name) == ("reference", "int4") and jax.__version_info__ < (0, 11, 2)
    max_mib = 30 + (128 if is_copied else 0)
    assert compiled.memory_analysis().temp_size_in_bytes < max_mib * 2**20


@pytest.mark.parametrize(
    ("dtype_name", "rtol", "atol"),
    [
        ("int8", 0, 0.5),
        ("int4", 0, 0.5),
        ("uint4", 0, 0.5),
        ("float8_e4m3fn", 2**-4, 2**-10),
        ("float8_e5m2", 2**-3, 2**-17),
        ("float4_e2m1fn", 2**-2, 2**-2),
    ],
)
@pytest.mark.default_xla_flags
def test_quantize_rounds_to_the_nearest_value(dtype_name, rtol, atol):
    w = np.array(make_normal(0, (2, 70, 6), jnp.float32))
    w[0, :32, 0] = 0
    w[1, 69, 5] = np.nan
    quantized = quantize(w, dtype_name, (32, 1))
    assert (quantized.values.dtype, quantized.scales.shape) == (jnp.dtype(dtype_name), (2, 3, 6))
    assert quantized.scales.dtype == (jnp.float8_e8m0fnu if dtype_name == "float4_e2m1fn" else jnp.float32)
    dequantized = to_f64(quantized.dequantize(jnp.float32))
    assert not dequantized[0, :32, 0].any()
    assert np.isnan(dequantized).sum() == np.isnan(dequantized[1, 64:, 5]).sum() == 6

    element_scales = expand_blocks(quantized.scales, quantized)
    assert_close(quantized.dequantize(jnp.float32)[0], dequantize_to_f64(quantized)[0], 1)
    assert np.all((abs(dequantized - w) <= 1.0001 * np.maximum(rtol * abs(w), atol * abs(element_scales)))[0])
    # Each block's largest value reaches the dtype's maximum, or half the maximum if the scale is a power of two.
    min_peak_value = {"int8": 127, "int4": 7, "uint4": 7, "float4_e2m1fn": 3}.get(dtype_name) or float(
        jnp.finfo(dtype_name).max
    )
    assert np.all(abs(subtract_zero_points(quantized))[0, 32:64].max(0) >= min_peak_value)
