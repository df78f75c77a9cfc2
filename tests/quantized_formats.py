"""Quantised test weights in each format, their dequantised values, and a check of the GEMM with them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
from checks import assert_exact, compute_vjp, copy_to_device, make_integers
from oracles import to_f64

from jaxgemm import Quantized, grouped_matmul

WHOLE_AXIS = 10**6  # a block size that spans any axis
# The dtypes of the values, scales and zero points, and the block shape along K and N.
FORMATS = {
    "int8_tensor": ("int8", "float32", None, (WHOLE_AXIS, WHOLE_AXIS)),
    "int8_column": ("int8", "bfloat16", None, (WHOLE_AXIS, 1)),
    "e4m3_column": ("float8_e4m3fn", "float32", None, (WHOLE_AXIS, 1)),
    "e5m2_expert": ("float8_e5m2", "float32", None, (WHOLE_AXIS, WHOLE_AXIS)),
    "e4m3_128x128": ("float8_e4m3fn", "float32", None, (128, 128)),
    "int8_32": ("int8", "float16", None, (32, 1)),
    "int4_32": ("int4", "float32", None, (32, 1)),
    "int4_128": ("int4", "bfloat16", None, (128, 1)),
    "uint4_64": ("uint4", "float16", "uint4", (64, 1)),
    "uint4_128": ("uint4", "float32", "int8", (128, 1)),
    "mxfp4": ("float4_e2m1fn", "float8_e8m0fnu", None, (32, 1)),
    "nvfp4": ("float4_e2m1fn", "float8_e4m3fn", None, (16, 1)),
    "uint4_uint8_zero_points": ("uint4", "float8_e4m3fn", "uint8", (32, 1)),
    "int4_int32_zero_points": ("int4", "float8_e5m2", "int32", (64, 1)),
}


def make_quantized(weight_format, shape, transposed=False, seed=0):
    """`shape` is [..., K, N]. Small integer values and power-of-two scales keep f32 accumulation exact."""
    value_dtype, scale_dtype, zero_point_dtype, block_shape = weight_format
    rng = np.random.default_rng(seed)
    block_counts = (
        *shape[:-2],
        *(-(-length // block_size) for length, block_size in zip(shape[-2:], block_shape, strict=True)),
    )
    low, high = {"uint4": (0, 16), "float4_e2m1fn": (-4, 5)}.get(value_dtype, (-8, 8))
    arrays = [
        rng.integers(low, high, shape).astype(jnp.dtype(value_dtype)),
        (2.0 ** rng.integers(-4, -1, block_counts)).astype(jnp.dtype(scale_dtype)),
        None if zero_point_dtype is None else rng.integers(0, 8, block_counts).astype(jnp.dtype(zero_point_dtype)),
    ]
    arrays = jax.tree.map(lambda x: copy_to_device(x.swapaxes(-1, -2) if transposed else x), arrays)
    return Quantized(*arrays, block_shape[::-1] if transposed else block_shape)


def expand_blocks(block_values, w):
    block_indices = [
        np.arange(length) // block_size for length, block_size in zip(w.shape[-2:], w.block_shape, strict=True)
    ]
    return to_f64(block_values)[..., block_indices[0][:, None], block_indices[1][None, :]]


def subtract_zero_points(w):
    return to_f64(w.values) - (0 if w.zero_points is None else expand_blocks(w.zero_points, w))


def dequantize_to_f64(w, transposed=False):
    """Returns f64 weights as [..., K, N]. With `transposed`, `w` is stored as [..., N, K]."""
    weights = subtract_zero_points(w) * expand_blocks(w.scales, w)
    return weights.mT if transposed else weights


def check_quantized_gemm(implementation, weight_format, dtype, sizes, k, n, transposed):
    row_count, group_count = sum(sizes) + 1, len(sizes)
    w = make_quantized(weight_format, (group_count, k, n), transposed)
    x, bias, dy = (
        make_integers(i, shape, dtype) for i, shape in enumerate([(row_count, k), (group_count, n), (row_count, n)])
    )
    run_gemm = partial(grouped_matmul, group_sizes=sizes, transpose_rhs=transposed, implementation=implementation)
    y, (dx, d_bias) = compute_vjp(lambda x, bias: run_gemm(x, w, bias=bias), (x, bias), dy)
    dequantized_weights = dequantize_to_f64(w, transposed)
    expected_dx, _, expected_d_bias = oracles.compute_grouped_gradients(x, dequantized_weights, sizes, dy)
    assert_exact(y, oracles.compute_grouped_gemm(x, dequantized_weights, sizes, bias), dtype)
    assert_exact(dx, expected_dx, dtype)
    assert_exact(d_bias, expected_d_bias, dtype)
