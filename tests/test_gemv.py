"""The CUDA GEMV kernel for decoding, in each of its configs, and the low-latency routing kernel."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, assert_exact, copy_to_device, make_integers, make_normal, make_numpy_integers
from gemm_checks import run_on_every_config
from moe_checks import GPT_OSS, convert_to_pair, convert_to_stack, make_expert_ids, make_moe_function, make_operands
from quantized_formats import FORMATS, WHOLE_AXIS, dequantize_to_f64, make_quantized

from jaxgemm import Gate, Quantized, grouped_matmul
from jaxgemm._backends.ffi.launches import record_launches
from jaxgemm._backends.ffi.library import CUDA
from jaxgemm._backends.ffi.routing import route

pytestmark = pytest.mark.kernels

GEMV_FORMATS = FORMATS | {
    "e2m1_16": ("float4_e2m1fn", "float8_e4m3fn", None, (16, 1)),
    "int8_16": ("int8", "bfloat16", None, (16, 1)),
    "uint4_16_zero_points": ("uint4", "float16", "uint4", (16, 1)),
    "int8_zero_points": ("int8", "float32", "int8", (64, 1)),
    "int4_odd_block_columns": ("int4", "float16", "int4", (32, 7)),
    "float_zero_points": ("int4", "bfloat16", "float32", (32, 1)),
    "e5m2_zero_points": ("float8_e5m2", "float16", "bfloat16", (WHOLE_AXIS, 1)),
    "scale_per_k": ("float4_e2m1fn", "float8_e8m0fnu", None, (1, 32)),
    "zero_point_per_2_k": ("uint4", "float16", "uint4", (2, 64)),
    "int8_8": ("int8", "float32", "int8", (8, WHOLE_AXIS)),
    "unquantized": None,
}


@pytest.fixture(params=["bfloat16", "float16"])
def row_dtype(request):
    is_turing = os.environ.get("PTXSIM_ARCH") == "75" or getattr(jax.devices()[0], "compute_capability", "") == "7.5"
    if is_turing and request.param == "bfloat16":
        pytest.skip("sm_75 has no bf16 mma.sync")
    return jnp.dtype(request.param)


def run_on_gemv_configs(run_check):
    """Forces each GEMV config on the GEMMs that list it as a candidate."""
    _, launches = record_launches(run_check)
    configs = {config for launch in launches for config in launch.candidates if config.startswith("gemv")}
    assert configs
    for config in sorted(configs):
        if all(launch.config == config for launch in launches if config in launch.candidates):
            continue  # this config is the default, so the first call ran it
        try:
            record_launches(run_check, {launch.signature: config for launch in launches if config in launch.candidates})
        except AssertionError as error:
            error.add_note(f"forced: {config}")
            raise


def make_weights(format_name, shape, dtype, transposed, seed=0):
    """Returns the stored weights and their values as [..., K, N]."""
    if GEMV_FORMATS[format_name] is None:
        w = make_numpy_integers(seed, shape, dtype)
        return copy_to_device(w.mT if transposed else w), oracles.to_f64(w)
    w = make_quantized(GEMV_FORMATS[format_name], shape, transposed, seed)
    return w, dequantize_to_f64(w, transposed)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format_name", GEMV_FORMATS)
def test_quantized_formats_match_numpy(format_name, transposed, row_dtype):
    """The last K tile, scale window and column tile are partial. One group has two row tiles. One row is padding."""
    sizes, k, n = [9, 0, 1], 1184, 96
    w, values = make_weights(format_name, (len(sizes), k, n), row_dtype, transposed)
    x, bias = make_integers(1, (11, k), row_dtype).at[-1].set(jnp.nan), make_integers(2, (len(sizes), n), jnp.float32)
    expected = oracles.compute_grouped_gemm(x, values, sizes, bias)
    run_gemm = partial(grouped_matmul, bias=bias, transpose_rhs=transposed, implementation="cuda")
    run_on_gemv_configs(lambda: assert_exact(run_gemm(x, w, sizes, None, jnp.float32), expected))


@pytest.mark.parametrize(("k", "n", "transposed"), [(32, 1, True), (96, 37, True), (40, 32, False), (8, 160, False)])
@pytest.mark.sanitize
def test_shapes_smaller_than_a_tile(k, n, transposed):
    w, values = make_weights("uint4_64", (2, k, n), jnp.float16, transposed)
    x, bias = make_integers(1, (4, k), jnp.float16), make_integers(2, (2, n), jnp.float16)
    run_gemm = partial(grouped_matmul, x, w, [1, 3], bias=bias, transpose_rhs=transposed, implementation="cuda")
    run_on_gemv_configs(
        lambda: assert_exact(run_gemm(), oracles.compute_grouped_gemm(x, values, [1, 3], bias), jnp.float16)
    )


@pytest.mark.parametrize(
    ("sizes", "group_count", "offset"),
    [
        ([0, 0, 0], 3, None),
        ([0, 41, 0], 3, None),
        ([-4, 17, 2**31 - 1, 5], 4, None),
        ([11, 3, 9, 2], 2, 1),
        ([1, 9, 9], 4, -2),
        ([9, 1, 9], 3, 2),
        ([1] * 41, 41, None),
        ([0] * 126 + [1, 2, 9, 1] + [0] * 170 + [3], 301, None),
        ([1, 0, 0, 0, 0, 0, 0, 0] * 35, 140, 136),
    ],
    ids=lambda value: f"{len(value)}_sizes" if isinstance(value, list) else None,
)
def test_traced_group_sizes(sizes, group_count, offset):
    """Sizes are clamped, padding rows are zeroed, and the group search may span several chunks of 128 groups."""
    w, values = make_weights("int4_32", (group_count, 32, 8), jnp.float16, transposed=True)
    x = make_integers(1, (41, 32), jnp.float16)

    @jax.jit
    def run_gemm(sizes, offset):
        return grouped_matmul(x, w, sizes, group_offset=offset, transpose_rhs=True, implementation="cuda")

    expected = oracles.compute_grouped_gemm(x, values, sizes, offset=offset or 0)
    run_on_gemv_configs(lambda: assert_exact(run_gemm(jnp.array(sizes, jnp.int32), offset), expected))


@pytest.mark.sanitize
def test_vmap_with_mapped_group_sizes():
    w, values = make_weights("mxfp4", (3, 2, 64, 32), jnp.float16, transposed=True)
    x, bias = make_integers(1, (3, 10, 64), jnp.float16), make_integers(2, (3, 2, 32), jnp.float16)
    sizes = jnp.array([[1, 9], [0, 2], [10, 0]])

    def run_gemm(x, w, sizes, bias):
        return grouped_matmul(x, w, sizes, bias=bias, transpose_rhs=True, implementation="cuda")

    expected = np.stack(list(map(oracles.compute_grouped_gemm, x, values, sizes, bias)))
    run_on_gemv_configs(lambda: assert_exact(jax.vmap(run_gemm)(x, w, sizes, bias), expected))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("format_name", "gate", "is_pair"),
    [
        ("int4_32", Gate(), False),
        ("uint4_64", Gate("gelu"), True),
        ("mxfp4", GPT_OSS, False),
        ("e4m3_128x128", Gate("relu2", gated=False), False),
        ("scale_per_k", Gate(), False),
        ("unquantized", Gate(), False),
    ],
)
@pytest.mark.sanitize
def test_gate_layouts_with_a_saved_pre_activation(format_name, gate, is_pair, transposed):
    """The weights are one layer of a stack, and some assignments are to experts that are not local."""
    expert_count, d, f = 2, 64, 96
    width = 2 * f if gate.gated and not is_pair else f
    shape = (3, expert_count, d, width)
    weights_and_values = [
        make_weights(format_name, shape, jnp.float16, transposed, seed) for seed in range(1 + is_pair)
    ]
    w_up = jnp.asarray(np.concatenate([values[1] for _, values in weights_and_values], 2), jnp.float16)
    x, _, w_down, weights, up_bias, down_bias = make_operands(jnp.float16, 7, d, f, expert_count, 2)
    operands = x / 16, w_up, w_down, weights, up_bias[:, : w_up.shape[2]], down_bias

    def convert_weights(arguments):
        stacks = tuple(w for w, _ in weights_and_values)
        return convert_to_stack(convert_to_pair(arguments) if is_pair else arguments) | {
            "w_gate_up": stacks if is_pair else stacks[0]
        }

    ids = make_expert_ids(7, expert_count + 1, 2)
    function = make_moe_function(ids, "cuda", transposed, convert_weights, gate=gate, group_offset=1)
    expected, _ = oracles.compute_moe(gate, ids, x, *operands, 1)
    projections = np.einsum("td,tkdn->tkn", oracles.to_f64(operands[0]), oracles.to_f64(w_up)[ids - 1])
    expected_pre_activation = np.where(ids[..., None] > 0, projections + oracles.to_f64(operands[4])[ids - 1], 0)

    def run_check():
        y, vjp_function = jax.jit(lambda x: jax.vjp(lambda x: function(x, *operands[1:]), x))(operands[0])
        (pre_activation,) = (x for x in jax.tree.leaves(vjp_function) if x.size == expected_pre_activation.size)
        assert_close(y, expected, 4)
        assert_exact(pre_activation.reshape(7, 2, -1), expected_pre_activation)

    run_on_gemv_configs(run_check)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype_name", ["int8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_every_code_is_converted_exactly(dtype_name, transposed, row_dtype):
    """Column i has code i at K index i % 32, and zeros elsewhere."""
    dtype = jnp.dtype(dtype_name)
    codes = (np.arange(256) // (1 if jax.dtypes.itemsize_bits(dtype) == 8 else 16)).astype(np.uint8).view(dtype)
    values = np.zeros((1, 256, 32), dtype)
    values[0, np.arange(256), np.arange(256) % 32] = codes
    w = Quantized(jnp.asarray(values if transposed else values.mT), jnp.ones((1, 1, 1)))
    run_gemm = partial(grouped_matmul, jnp.ones((1, 32), row_dtype), w, [1], transpose_rhs=transposed)
    run_on_gemv_configs(lambda: assert_exact(run_gemm(implementation="cuda"), oracles.to_f64(codes)[None]))


def test_extreme_integer_zero_points_are_exact(row_dtype):
    values = np.arange(-128, 128, dtype=np.int8).reshape(1, 8, 32).repeat(2, 1)
    w = Quantized(jnp.asarray(values), jnp.ones((1, 16, 1)), jnp.array([[[-128], [127]] * 8], jnp.int8), (1, 32))
    run_gemm = partial(grouped_matmul, jnp.eye(32, dtype=row_dtype), w, [32], transpose_rhs=True, implementation="cuda")
    run_on_gemv_configs(lambda: assert_exact(run_gemm(), dequantize_to_f64(w, transposed=True)[0]))


def test_float_zero_points_beyond_the_range_of_f16():
    values, x = make_integers(0, (1, 32, 64), jnp.int8), make_normal(1, (2, 64), jnp.float16)
    w = Quantized(values, jnp.full((1, 32, 2), 1e-6), make_normal(2, (1, 32, 2), jnp.float32, 1e6), (1, 32))
    run_gemm = partial(grouped_matmul, x, w, [2], transpose_rhs=True, implementation="cuda")
    run_on_gemv_configs(
        lambda: assert_close(run_gemm(), oracles.compute_grouped_gemm(x, dequantize_to_f64(w, transposed=True), [2]), 4)
    )


@pytest.mark.parametrize(
    ("token_count", "top_k", "expert_count"), [(1, 1, 1), (3, 7, 5), (16, 8, 1024), (16, 8, 1025), (43, 3, 6)]
)
@pytest.mark.sanitize
def test_routing_on_both_sides_of_the_low_latency_limits(token_count, top_k, expert_count):
    ids = (make_expert_ids(token_count, expert_count + 2, top_k) - 1).astype(np.int32)
    routing = jax.jit(partial(route, CUDA, expert_count=expert_count))(ids)
    is_local = (ids >= 0) & (ids < expert_count)
    sorted_assignments = np.argsort(np.where(is_local, ids, expert_count), None, "stable")
    assert_exact(routing.group_sizes, np.bincount(ids[is_local], minlength=expert_count))
    assert_exact(routing.slot_of_row, sorted_assignments)
    assert_exact(routing.token_of_row, sorted_assignments // top_k)
    assert_exact(routing.row_of_slot, np.where(is_local, np.argsort(sorted_assignments).reshape(ids.shape), -1))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("values", ["int4", "int8", "float8_e5m2", "float4_e2m1fn"])
def test_row_near_bf16_max_does_not_overflow_or_affect_other_rows(values, transposed):
    """The second row's unscaled accumulators overflow f32. The third row would underflow if it were rescaled too."""
    magnitudes = np.array([[1], [2.0**126], [2.0**-116]])
    x = jnp.asarray(np.broadcast_to(magnitudes, (3, 256)), jnp.bfloat16)
    w = Quantized(jnp.full((1, 256, 64), 4, values), jnp.full((1, 8, 64), 2.0**-10))
    run_gemm = partial(grouped_matmul, x, w.mT if transposed else w, [3], transpose_rhs=transposed)
    run_on_every_config(lambda: assert_exact(run_gemm(), np.broadcast_to(magnitudes, (3, 64))))
