"""Values of every candidate kernel config for a GEMM, whichever is the default on this device."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, assert_exact, compute_vjp, make_integers, make_normal
from gemm_checks import is_hopper, run_on_every_config
from moe_checks import (
    check_moe,
    convert_to_pair,
    convert_to_stack,
    convert_to_transposed_pair_stack,
    make_expert_ids,
    make_moe_function,
    make_operands,
)
from quantized_formats import FORMATS, WHOLE_AXIS, check_quantized_gemm, dequantize_to_f64, make_quantized

from jaxgemm import Gate, Quantized, batch_fc, grouped_matmul, quantize
from jaxgemm._backends.ffi.launches import record_launches


def check_gemm_with_dtypes(kernels, lhs_dtype, rhs_dtype, sizes, k, n, precision=None):
    m, group_count = sum(sizes) + 3, len(sizes)
    x = make_integers(0, (m, k), lhs_dtype)
    w = make_integers(1, (group_count, k, n), rhs_dtype)
    bias = make_integers(2, (group_count, n), lhs_dtype)
    dy = make_integers(3, (m, n), lhs_dtype)

    def run_gemm(x, w):
        return grouped_matmul(x, w, sizes, precision, bias=bias, implementation=kernels)

    y, gradients = compute_vjp(run_gemm, (x, w), dy)
    assert_exact(y, oracles.compute_grouped_gemm(x, w, sizes, bias))
    for gradient, expected in zip(gradients, oracles.compute_grouped_gradients(x, w, sizes, dy), strict=False):
        assert_exact(gradient, expected)


GROUPED_CASES = {
    "bf16": ("bfloat16", "bfloat16", [270, 0, 5, 40], 136, 264),
    "f16": ("float16", "float16", [130, 1], 72, 136),
    "few rows, large k": ("bfloat16", "bfloat16", [1, 0, 5, 9], 1032, 72),
    "large group": ("bfloat16", "bfloat16", [3, 1100], 64, 72),
    "unaligned": ("bfloat16", "bfloat16", [70, 2], 67, 131),
    "f32": ("float32", "float32", [130, 4, 40], 328, 36),
    "mixed": ("float32", "bfloat16", [70, 2], 72, 40),
    "f64": ("float64", "float64", [70, 2], 40, 34),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("case_name", GROUPED_CASES)
def test_grouped_gemm_on_every_config(kernels, x64, case_name):
    run_on_every_config(partial(check_gemm_with_dtypes, kernels, *GROUPED_CASES[case_name]))


@pytest.mark.sanitize
@pytest.mark.default_xla_flags
def test_dense_gemm_on_every_config(kernels, dtype):
    batch_size, m, k, n = (3, 140, 64, 40) if dtype == jnp.bfloat16 else (5, 70, 33, 9)
    shapes = (batch_size, m, k), (batch_size, k, n), (batch_size, n), (batch_size, m, n)
    *operands, dy = (make_integers(seed, shape, dtype) for seed, shape in enumerate(shapes))

    def run_check():
        actual = compute_vjp(partial(batch_fc, implementation=kernels), operands, dy)
        x, w, bias, cotangent = map(oracles.to_f64, (*operands, dy))
        expected = x @ w + bias[:, None], (cotangent @ w.mT, x.mT @ cotangent, cotangent.sum(1))
        jax.tree.map(assert_exact, actual, expected)

    run_on_every_config(run_check)


@pytest.mark.sanitize
@pytest.mark.parametrize("transposed", [False, True])
def test_moe_on_every_config(kernels, transposed):
    """Runs the gate epilogues and the gather loaders on tile shapes that are the default only for large layers."""
    token_count, d, f, expert_count, top_k = (140, 64, 136, 2, 2) if transposed else (9, 136, 72, 3, 2)
    operands = make_operands(jnp.bfloat16, token_count, d, f, expert_count, top_k, with_biases=not transposed)
    run_on_every_config(
        partial(check_moe, kernels, operands, make_expert_ids(token_count, expert_count, top_k), transposed=transposed)
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("transposed", "convert_weights", "gate"),
    [
        (False, convert_to_transposed_pair_stack, Gate()),
        (True, convert_to_transposed_pair_stack, Gate()),
        (False, convert_to_stack, Gate("relu2", gated=False)),
    ],
)
def test_pairs_stacks_and_ungated_experts(kernels, transposed, convert_weights, gate):
    """Only the up-projection's loads depend on the weight layout. The gate epilogues are the same for every config."""
    x, w_up, w_down, weights, up_bias, down_bias = make_operands(jnp.bfloat16, 9, 64, 136, 2, 2)
    width = 272 if gate.gated else 136
    operands = x, w_up[..., :width], w_down, weights, up_bias[:, :width], down_bias
    check_forward(kernels, operands, gate, transposed, convert_weights)


def check_forward(kernels, operands, gate, transposed, convert_weights):
    x, w_up, _, weights, *_ = operands
    ids = make_expert_ids(len(x), len(w_up), weights.shape[1])
    expected, _ = oracles.compute_moe(gate, ids, x, *operands, 0)

    def run_check():
        assert_close(
            jax.jit(make_moe_function(ids, kernels, transposed, convert_weights, gate=gate))(*operands), expected, 4
        )

    run_on_every_config(run_check, "gated_product")


# The format, x's dtype, the group sizes, K, N and transpose_rhs. The gradient of x reads the other orientation.
QUANTIZED_CASES = {
    "int4": (FORMATS["int4_32"], "bfloat16", [3, 0, 140], 96, 160, True),
    "uint4 with zero points": (FORMATS["uint4_64"], "float16", [17, 2], 160, 96, False),
    "fp4": (("float4_e2m1fn", "float16", "int4", (32, 1)), "float16", [17], 64, 32, True),
    "8 bits": (FORMATS["e4m3_128x128"], "float16", [70, 2], 160, 160, True),
    "float zero points": (("int4", "bfloat16", "float32", (64, 32)), "bfloat16", [20], 128, 64, False),
    "large k": (("int8", "float32", "int8", (256, 1)), "float16", [2], 1120, 48, False),
    "f64 scales": (("int4", "float64", "float64", (32, 1)), "bfloat16", [2], 64, 32, True),
    "one scale": (("uint4", "float32", "uint4", (WHOLE_AXIS, WHOLE_AXIS)), "bfloat16", [5, 1], 576, 32, True),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("case_name", QUANTIZED_CASES)
def test_quantized_gemm_on_every_config(kernels, x64, case_name):
    weight_format, row_dtype, *shape = QUANTIZED_CASES[case_name]
    run_on_every_config(partial(check_quantized_gemm, kernels, weight_format, jnp.dtype(row_dtype), *shape))


@pytest.mark.sanitize
@pytest.mark.parametrize("transposed", [False, True])
def test_quantized_pairs_in_a_stack(kernels, transposed):
    """Each tile gathers its rows and applies the gate. The last epilogue subtile is half full."""
    expert_count, d, f = 2, 64, 96
    weight_format = FORMATS["uint4_64" if transposed else "e4m3_column"]
    gate, up = (make_quantized(weight_format, (3, expert_count, d, f), transposed, seed) for seed in range(2))
    dequantized = [dequantize_to_f64(w, transposed)[1] for w in (gate, up)]
    x, _, *other_operands = make_operands(jnp.float16, 20, d, f, expert_count, 2)
    operands = x / 16, jnp.asarray(np.concatenate(dequantized, 2), x.dtype), *other_operands

    def convert_weights(arguments):
        return convert_to_stack(convert_to_pair(arguments)) | {"w_gate_up": (gate, up)}

    check_forward(kernels, operands, Gate(), transposed, convert_weights)


@pytest.mark.parametrize("transposed", [False, True])
def test_vmap_over_quantized_weights(kernels, transposed):
    """The rows are shared, so their gradient is a sum over the batch. Each matrix has a partial last block."""
    w = make_quantized(FORMATS["uint4_64"], (3, 2, 96, 32), transposed)
    x, dy, sizes = make_integers(0, (7, 96), jnp.bfloat16), make_integers(1, (3, 7, 32), jnp.bfloat16), [2, 5]
    run_gemm = partial(grouped_matmul, group_sizes=sizes, transpose_rhs=transposed, implementation=kernels)
    y, (dx,) = compute_vjp(lambda x: jax.vmap(run_gemm, (None, 0))(x, w), (x,), dy)
    batch_elements = dequantize_to_f64(w, transposed)
    assert_exact(y, np.stack([oracles.compute_grouped_gemm(x, element, sizes) for element in batch_elements]))
    gradients = [
        oracles.compute_grouped_gradients(x, element, sizes, cotangent)[0]
        for element, cotangent in zip(batch_elements, dy, strict=True)
    ]
    assert_exact(dx, sum(gradients))


@pytest.mark.parametrize("block", [32, 48])
def test_quantized_weights_are_batch_invariant(kernels, block):
    """Without batch_invariant, a single row would select another tile shape and split-K."""
    x = make_normal(0, (40, 576), jnp.float16)
    w = quantize(make_normal(1, (1, 32, 576), jnp.float32), "int4", (1, block))
    options = {"transpose_rhs": True, "batch_invariant": True, "implementation": kernels}
    run_gemm = partial(grouped_matmul, preferred_element_type=jnp.float32, **options)
    assert_exact(run_gemm(x[-1:], w, [1]), run_gemm(x, w, [40])[-1:])


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("value_dtype", "scale_dtype", "row_dtype"),
    [
        ("int4", "float32", "bfloat16"),
        ("int4", "float32", "float16"),
        ("uint4", "float16", "float16"),
        ("float8_e4m3fn", "float32", "bfloat16"),
        ("float4_e2m1fn", "float8_e8m0fnu", "bfloat16"),
    ],
)
def test_each_weight_is_rounded_once(value_dtype, scale_dtype, row_dtype):
    """x is the identity, so each result is one weight. The per-column scales span their dtype's whole range."""
    rng = np.random.default_rng(0)
    scale_type = jnp.dtype(scale_dtype)
    codes = rng.integers(0, 256, (1, 512, scale_type.itemsize), np.uint8)
    codes[0, :256, -1] = np.arange(256)
    w = Quantized(
        make_quantized((value_dtype, scale_dtype, None, (32, 1)), (1, 32, 512), True).values,
        jnp.asarray(codes.view(scale_type)),
    )
    expected = dequantize_to_f64(Quantized(w.values, w.scales, block_shape=(1, 32)))[0].T
    float_info = jnp.finfo(row_dtype)
    is_finite = np.all(abs(expected) <= float(float_info.max), 0)
    # Half an ULP, plus the error of a scale split into high and low terms, where the low term may be subnormal.
    error_bound = 0.51 * float(float_info.eps) * np.maximum(abs(expected), float(float_info.tiny)) + 2.0**-130

    def run_check():
        identity = jnp.eye(32, dtype=row_dtype)
        y = oracles.to_f64(grouped_matmul(identity, w, [32], transpose_rhs=True, implementation="cuda"))
        assert np.all((abs(y - expected) <= error_bound)[:, is_finite])
        assert np.isnan(y[:, np.isnan(expected).all(0)]).all()

    run_on_every_config(run_check)


def test_forcing_an_unsupported_config_raises(kernels):
    run_gemm = partial(grouped_matmul, jnp.ones((3, 5)), jnp.ones((1, 5, 7)), [3], implementation=kernels)
    _, (launch,) = record_launches(run_gemm)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"no-such-kernel cannot implement.*{launch.config}"):
        record_launches(run_gemm, {launch.signature: "no-such-kernel"})


@pytest.mark.kernels
def test_default_kernel_family_by_shape_and_format():
    def get_default_family(run_gemm, *operands):
        _, (launch,) = record_launches(partial(run_gemm, *operands, implementation="cuda"))
        return launch.config.split("-")[0]

    def make_ones(*shape):
        return np.ones(shape, jnp.bfloat16)

    assert get_default_family(grouped_matmul, make_ones(200, 64), make_ones(1, 64, 64), [200]) == (
        "sm90" if is_hopper() else "sm80"
    )
    assert get_default_family(grouped_matmul, make_ones(200, 67), make_ones(1, 67, 64), [200]) == "sm80"
    assert get_default_family(batch_fc, make_ones(30, 9, 9), make_ones(30, 9, 9)) == "small"

    for name, weight_format in FORMATS.items():
        # The quantised kernels do not support blocks of 16 along K.
        portable_family = "sm80" if name == "nvfp4" else "quantized"
        prefill_family = "sm90" if is_hopper() else portable_family
        for transposed in (False, True):
            run_gemm = partial(grouped_matmul, transpose_rhs=transposed)
            weights = make_quantized(weight_format, (1, 256, 64), transposed)
            assert get_default_family(run_gemm, np.ones((1, 256), np.float16), weights, [1]) == "gemv", name
            assert get_default_family(run_gemm, np.ones((40, 256), np.float16), weights, [40]) == prefill_family, name
            run_batch_invariant = partial(run_gemm, batch_invariant=True)
            assert (
                get_default_family(run_batch_invariant, np.ones((1, 256), np.float16), weights, [1]) == prefill_family
            ), name
