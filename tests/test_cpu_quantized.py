"""Quantised weights on the CPU kernels, on inputs for which small exact integers would hide a bug."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, make_normal
from gemm_checks import run_on_every_config
from oracles import to_f64
from quantized_formats import FORMATS, check_quantized_gemm, dequantize_to_f64, make_quantized

from jaxgemm import Quantized, grouped_matmul, quantize

pytestmark = pytest.mark.cpu

run_gemm = partial(grouped_matmul, preferred_element_type=jnp.float32, implementation="cpu")


@pytest.mark.parametrize("transposed", [False, True])
def test_quantized_gemm_on_every_config(transposed):
    sizes = [1, 2, 3, 4, 15, 16, 24, 25]
    run_on_every_config(
        lambda: check_quantized_gemm("cpu", FORMATS["uint4_64"], jnp.bfloat16, sizes, 320, 290, transposed)
    )


@pytest.mark.parametrize("row_dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("dtype_name", "zero_point"), [("int4", None), ("float4_e2m1fn", None), ("uint4", -128), ("int4", 255)]
)
def test_small_activations_are_exact_next_to_large_ones(row_dtype, dtype_name, zero_point):
    """With 4-bit weights, activations are decomposed into int8 terms. Each result is one activation times a weight."""
    k, row_count, dtype = 256, 40, jnp.dtype(row_dtype)
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], (row_count, k)) * rng.uniform(1, 2, (row_count, k))
    # Rows have from one to many tiny elements. The first rows maximize the integer accumulators.
    min_exponent = -20 if row_dtype == "float16" else -120
    for index, row in enumerate(x[4:], 1):
        row[rng.integers(0, k, index**2 // 8 + 1)] *= 2.0 ** rng.integers(min_exponent, 0, index**2 // 8 + 1)
    x[0], x[1], x[2] = 2 - jnp.finfo(dtype).eps, jnp.finfo(dtype).eps - 2, 2.0**min_exponent
    x = jnp.asarray(x.astype(dtype))

    extreme_weight = {"int4": -8, "uint4": 15, "float4_e2m1fn": 6}[dtype_name]
    values = np.concatenate([np.eye(k) * extreme_weight, np.full((1, k), extreme_weight)])
    zero_points = None if zero_point is None else np.where(np.arange(k + 1)[:, None] == k, zero_point, 0)
    tile_blocks = partial(np.tile, reps=(row_count - 1, 1, k // 32))
    w = Quantized(
        jnp.asarray(np.tile(values, (row_count - 1, 1, 1)).astype(jnp.dtype(dtype_name))),
        jnp.asarray(tile_blocks(np.ones((k + 1, 1), np.float32))),
        None
        if zero_point is None
        else jnp.asarray(tile_blocks(zero_points.astype(np.int8 if zero_point < 0 else np.uint8))),
    )
    y = run_gemm(x, w, [1] * (row_count - 2) + [2], transpose_rhs=True)
    assert_exact(y[:, :k], to_f64(x) * extreme_weight)
    np.testing.assert_allclose(y[:3, k], to_f64(x[:3]).sum(1) * (extreme_weight - (zero_point or 0)), rtol=1e-6)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format_name", ["int4_32", "e4m3_column"])
def test_non_finite_values_propagate_only_to_dependent_results(format_name, transposed):
    """A vector load may read past the end of a row, into the next row or group."""
    k, n, sizes = 74, 42, [1, 2, 5, 30, 1]
    w = make_quantized(FORMATS[format_name], (5, k, n), transposed)
    values = (
        w.values.astype(jnp.float32).at[4].set(np.nan if format_name == "e4m3_column" else 0).astype(w.values.dtype)
    )
    w = Quantized(
        values, w.scales.at[4].set(np.nan).at[0, 1 * transposed, 1 - transposed].set(np.nan), None, w.block_shape
    )
    x = np.ones((sum(sizes), k))
    x[[1, 3, 8], 70] = np.inf, np.nan, -np.inf
    dequantized_weights = dequantize_to_f64(w, transposed)
    with np.errstate(invalid="ignore"):
        expected = (x[:, :, None] * dequantized_weights.repeat(sizes, 0)).sum(1)
    assert_exact(run_gemm(jnp.asarray(x, jnp.bfloat16), w, sizes, transpose_rhs=transposed), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_every_e8m0_scale(transposed):
    """XLA's threads flush subnormals. The smallest scale is subnormal in f32, but its dequantised weight is not."""
    scales = np.arange(256, dtype=np.uint8).view(jnp.float8_e8m0fnu).reshape(1, 1, 256).repeat(3, 0)
    values = np.zeros((3, 32, 256))
    values[:, 0] = np.where(np.arange(256) < 128, 4, 0.5)
    arrays = values.astype(jnp.float4_e2m1fn), scales
    w = Quantized(*(jnp.asarray(x.swapaxes(1, 2) if transposed else x) for x in arrays))
    y = run_gemm(jnp.ones((34, 32), jnp.bfloat16), w, [1, 3, 30], transpose_rhs=transposed)
    assert_exact(y, np.tile(values[0, 0] * to_f64(scales[0, 0]), (34, 1)))


@pytest.mark.parametrize("transposed", [False, True])
def test_batch_invariant_row_is_bitwise_equal(transposed):
    x = make_normal(0, (40, 300), jnp.bfloat16)
    w = quantize(make_normal(1, (1, 300, 300), jnp.float32), jnp.int4, (1, 32) if transposed else (32, 1))
    run_batch_invariant = partial(run_gemm, rhs=w, transpose_rhs=transposed, batch_invariant=True)
    assert_exact(run_batch_invariant(x[:1], group_sizes=[1]), run_batch_invariant(x, group_sizes=[40])[:1])
