"""The Hopper configs whose weights pass through registers: quantised prefill, and f32 as TF32."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, assert_exact, make_integers, make_normal
from gemm_checks import is_hopper, run_on_every_config
from moe_checks import GPT_OSS, convert_to_pair, make_expert_ids, make_moe_function, make_operands
from quantized_formats import FORMATS, WHOLE_AXIS, dequantize_to_f64, make_quantized

from jaxgemm import Gate, grouped_matmul
from jaxgemm._backends.ffi.cuda_moe_steps import TOKEN_ROWS_SIGNATURE
from jaxgemm._kernel_choice import kernel_choice

pytestmark = [pytest.mark.kernels, pytest.mark.sanitize]

# The last tiles of these groups cover each wgmma width.
GROUP_SIZES = [257, 0, 70, 130, 200]
ALL_FORMATS = FORMATS | {
    "e2m1_16": ("float4_e2m1fn", "float32", None, (16, 1)),
    "int4_48": ("int4", "float16", "float32", (48, 24)),
    "e5m2_zero_points": ("float8_e5m2", "bfloat16", "int4", (WHOLE_AXIS, 1)),
}


@pytest.fixture(autouse=True)
def require_hopper():
    if not is_hopper():
        pytest.skip("needs sm_90")
    with kernel_choice(kernel_choice.value.force_configs({TOKEN_ROWS_SIGNATURE: "sorted"})):
        yield


def check_forward(w, dequantized_weights, dtype, transposed, result_dtype=None):
    group_count, k, n = dequantized_weights.shape
    x, bias = make_integers(0, (sum(GROUP_SIZES) + 2, k), dtype), make_integers(1, (group_count, n), dtype)
    expected = oracles.compute_grouped_gemm(x, dequantized_weights, GROUP_SIZES, bias)
    options = {"bias": bias, "transpose_rhs": transposed, "implementation": "cuda"}

    def run_check():
        assert_exact(grouped_matmul(x, w, GROUP_SIZES, None, result_dtype, **options), expected, result_dtype or dtype)

    run_on_every_config(run_check, config_prefix="sm90")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format_name", ALL_FORMATS)
def test_quantized_formats(format_name, transposed):
    """K and N both end inside a tile."""
    w = make_quantized(ALL_FORMATS[format_name], (len(GROUP_SIZES), 160, 160), transposed)
    check_forward(
        w, dequantize_to_f64(w, transposed), jnp.float16 if "uint4" in format_name else jnp.bfloat16, transposed
    )


def test_quantized_weights_with_f32_result_and_more_k_tiles_than_stages():
    w = make_quantized(FORMATS["int4_32"], (len(GROUP_SIZES), 720, 32))
    check_forward(w, dequantize_to_f64(w), jnp.bfloat16, False, jnp.float32)


@pytest.mark.parametrize(("transposed", "result_dtype"), [(False, None), (True, None), (False, jnp.bfloat16)])
def test_f32_weights(transposed, result_dtype):
    w = make_integers(2, (len(GROUP_SIZES), 164, 140), jnp.float32)
    check_forward(w.mT if transposed else w, w, jnp.float32, transposed, result_dtype)


def test_both_f32_operands_are_rounded_to_tf32_and_not_truncated():
    below_two = jnp.full((64, 64), 2 - 2.0**-13, jnp.float32)
    run_gemm = partial(grouped_matmul, below_two, below_two[None], [64], implementation="cuda")
    run_on_every_config(lambda: assert_exact(run_gemm(), np.full((64, 64), 256)), config_prefix="sm90")


@pytest.mark.parametrize(("gate", "is_pair"), [(Gate(), False), (Gate(), True), (GPT_OSS, False)])
@pytest.mark.parametrize("weight_format", ["float32", "e4m3_128x128"])
def test_gate_forward_and_backward_epilogues(weight_format, gate, is_pair):
    """Each expert's rows take several passes through the staging buffers."""
    token_count, d, f, expert_count = 150, 64, 160, 2
    is_tf32 = weight_format == "float32"
    # TF32 has f16's significand width, so the oracle of an f16 layer rounds each GEMM's operands as TF32 does.
    dtype = jnp.float16 if is_tf32 else jnp.bfloat16
    x, w_gate_up, w_down, weights, *biases = make_operands(dtype, token_count, d, f, expert_count, 2)
    ids, dy = make_expert_ids(token_count, expert_count, 2), make_normal(6, x.shape, dtype)
    quantized_arguments = {}
    if not is_tf32:
        shapes = [(expert_count, d, f)] * 2 if is_pair else [(expert_count, d, 2 * f)]
        up = tuple(make_quantized(FORMATS[weight_format], shape, seed=seed) for seed, shape in enumerate(shapes))
        quantized_arguments = {
            "w_gate_up": up if is_pair else up[0],
            "w_down": make_quantized(FORMATS[weight_format], (expert_count, f, d)),
        }
        w_gate_up = jnp.asarray(np.concatenate([dequantize_to_f64(w) for w in up], 2), dtype)
        x, w_down = x / 16, jnp.asarray(dequantize_to_f64(quantized_arguments["w_down"]), dtype)
    operands = dy, x, w_gate_up, w_down, weights, *biases
    expected_y, (expected_dx, *_) = oracles.compute_moe(gate, ids, *operands, 0, is_pair, scales_f16=is_tf32)
    if is_tf32:
        dy, x, w_gate_up, w_down, weights, *biases = (operand.astype(jnp.float32) for operand in operands)

    def run_check():
        function = make_moe_function(
            ids,
            "cuda",
            convert_weights=lambda arguments: (
                (convert_to_pair(arguments) if is_pair else arguments) | quantized_arguments
            ),
            gate=gate,
        )
        y, vjp_function = jax.vjp(lambda x: function(x, w_gate_up, w_down, weights, *biases), x)
        assert_close(y, expected_y, 4, dtype)
        assert_close(vjp_function(dy)[0], expected_dx, 4, dtype)

    run_on_every_config(run_check, "gated_product", config_prefix="sm90")
