"""moe_mlp's values and its six gradients, against the NumPy oracle."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, SMALL_DIMENSIONS, assert_error_within_twice_jnp
from checks import assert_exact, compute_vjp, copy_to_device, get_residual_types, lower_for_cuda, make_normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from moe_checks import GPT_OSS, check_moe, make_expert_ids, make_moe_function, make_operands
from transformations import run_vjp

from jaxgemm import Gate, moe_mlp
from jaxgemm._backends.ffi import KernelBackend
from jaxgemm._backends.ffi.library import LIBRARIES

MODELS = {
    "mixtral": ((150, 64, 136, 4, 2, False), Gate(), False),
    "qwen3": ((20, 72, 24, 40, 8, False), Gate(), True),
    "gpt-oss": ((90, 72, 72, 5, 4, True), GPT_OSS, False),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.default_xla_flags
def test_model_configurations_match_numpy(implementation, model):
    (token_count, d, f, expert_count, top_k, with_biases), gate, transposed = MODELS[model]
    operands = make_operands(jnp.bfloat16, token_count, d, f, expert_count, top_k, with_biases)
    check_moe(implementation, operands, make_expert_ids(token_count, expert_count, top_k), gate, transposed=transposed)


@pytest.mark.sanitize
def test_values_and_gradients_in_every_dtype(implementation, dtype):
    check_moe(implementation, make_operands(dtype, 70, 24, 68, 2, 2), make_expert_ids(70, 2, 2), Gate("gelu"))


@pytest.mark.parametrize(
    ("shape", "transposed"),
    [
        ((260, 4096, 128, 1, 1), False),
        ((1030, 512, 128, 1, 1), False),
        ((1030, 256, 256, 1, 1), True),
        ((2, 1024, 64, 4, 1), True),
    ],
    ids=str,
)
def test_moe_tiles_and_schedules(implementation, shape, transposed):
    token_count, d, _, expert_count, top_k = shape
    operands = make_operands(jnp.bfloat16, *shape)
    operands[0] *= np.arange(d) % (d // 32) == 0  # sparse, to keep the pre-activation exact
    check_moe(implementation, operands, make_expert_ids(token_count, expert_count, top_k), transposed=transposed)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from(["bfloat16", "float16", "float32"]),
    st.tuples(
        st.integers(0, 50),
        st.integers(0, 20) | st.just(64),
        st.integers(0, 20) | st.just(72),
        st.integers(0, 4),
        st.integers(0, 3),
    ),
    st.sampled_from([Gate(), GPT_OSS, Gate("gelu_tanh"), Gate(limit=1.0, limit_after_activation=True)]),
    st.none() | st.integers(-1, 3),
    st.booleans(),
)
def test_random_shapes_and_routing(implementation, dtype_name, shape, gate, offset, transposed):
    ids = make_expert_ids(shape[0], 7, shape[4]) - 1
    check_moe(implementation, make_operands(jnp.dtype(dtype_name), *shape), ids, gate, offset, transposed)


@pytest.mark.parametrize(
    "ids",
    [[[2, 2]] * 40, [[-1, -1]] * 3, [[0, 2**31 - 1], [-(2**31), 1], [3, -2]], np.zeros((0, 2), int)],
    ids=["all on one expert", "all padding", "out of range", "no tokens"],
)
def test_uneven_routing(implementation, ids):
    check_moe(implementation, make_operands(jnp.bfloat16, len(ids), 16, 8, 3, 2), np.asarray(ids), GPT_OSS)


def get_selected_expert(ids, offset, implementation):
    """Returns e + 1 if local expert e is selected, and 0 if no expert is selected."""
    x, w_gate_up = jnp.float32([[1]]), jnp.float32([[[32, 1 / 32]]] * 2)
    w_down = jnp.float32([[[1.0]], [[2.0]]])
    return moe_mlp(x, w_gate_up, w_down, ids, x, group_offset=offset, implementation=implementation)[0, 0]


IDS_AND_OFFSETS = [
    (2**30 + 1, 2**30 + 1),
    (2**31 - 1, 2**31 - 2),
    (2**31 - 1, -(2**31)),
    (0, -1),
    (-1, -1),
    (2**32, 0),
    (2**31 - 1, 2**32),
    (2**32 + 1, 2**32),
    (2**32 + 2, 2**32),
    (2**63 - 1, -(2**63)),
]


def test_extreme_ids_and_offsets_do_not_overflow(implementation):
    function = partial(get_selected_expert, implementation=implementation)
    for expert_id, offset in IDS_AND_OFFSETS:
        expected = expert_id - offset + 1 if expert_id >= 0 and 0 <= expert_id - offset < 2 else 0
        assert function([[expert_id]], offset) == expected
        if max(abs(expert_id), abs(offset + 1)) < 2**31:
            assert jax.jit(function)(np.int32([[expert_id]]), np.int32(offset)) == expected
        with jax.enable_x64(True):
            assert jax.jit(function)(np.int64([[expert_id]]), np.int64(offset)) == expected
    assert jax.jit(function)(np.uint32([[0]]), np.uint32(2**32 - 1)) == 0
    assert jax.jit(partial(function, np.array([[2**32]])))(2**31 - 1) == 0
    with jax.enable_x64(True):
        assert jax.jit(partial(function, offset=None))(np.int64([[2**32]])) == 0


@pytest.mark.parametrize(("weights", "output"), [((257, -256), 1), ((129, -128), 3)])
def test_routing_weights_and_weighted_terms_are_not_rounded(implementation, weights, output):
    x, w_gate_up = jnp.ones((1, 8), jnp.bfloat16), jnp.zeros((1, 8, 16), jnp.bfloat16)

    def run_op(down_bias):
        operands = x, w_gate_up, w_gate_up[..., :8], [[0, 0]], jnp.float32([weights])
        return moe_mlp(*operands, down_bias=down_bias, implementation=implementation)

    y, (d_bias,) = compute_vjp(run_op, (output * x,), x)
    assert_exact(y, output * x)
    assert_exact(d_bias, x)


@pytest.mark.parametrize("dtype_name", ["bfloat16", "float16"])
def test_error_is_within_twice_that_of_jnp(implementation, dtype_name):
    """Unlike the NumPy oracle, the f64 jnp oracle does not model moe_mlp's intermediate roundings."""
    case = CASES["moe"]
    inputs = case.make_inputs(SMALL_DIMENSIONS | {"m": 48, "g": 3, "d": 64, "f": 40}, jnp.dtype(dtype_name))
    inputs |= {"up": inputs["up"] / 8, "down": inputs["down"] / 8}
    assert_error_within_twice_jnp(run_vjp, case, implementation, inputs)


def test_over_1024_experts_match_numpy(implementation):
    check_moe(implementation, make_operands(jnp.float32, 100, 2, 1, 1100, 4), make_expert_ids(100, 1100, 4))


@pytest.mark.parametrize(("token_count", "expert_count"), [(1500, 5), (2100, 1100), (35000, 3)])
def test_assignments_are_sorted_stably(kernels, token_count, expert_count):
    """On a GPU, the cases cover two batches in one launch, several expert windows, and more segments than warps."""
    ids = (make_expert_ids(token_count, expert_count + 2, 4) - 1).astype(np.int32)
    routing = jax.jit(KernelBackend(LIBRARIES[kernels]).route, static_argnums=1)(ids, expert_count)
    is_local = (ids >= 0) & (ids < expert_count)
    sorted_assignments = np.argsort(np.where(is_local, ids, expert_count), None, "stable")
    assert_exact(routing.group_sizes, np.bincount(ids[is_local], minlength=expert_count))
    assert_exact(routing.slot_of_row, sorted_assignments)
    assert_exact(routing.token_of_row, sorted_assignments // 4)
    assert_exact(routing.row_of_slot, np.where(is_local, np.argsort(sorted_assignments).reshape(ids.shape), -1))


@pytest.mark.parametrize(
    "gate_options",
    [{"activation": "gelu_tanh"}, {"alpha": 2}, {"limit": 0.5}, {"up_offset": 1}, {"interleaved": True}],
    ids=str,
)
def test_gate_with_one_non_default_field(kernels, gate_options):
    """Hopper has a specialized epilogue for the default Gate()."""
    check_moe(
        kernels,
        make_operands(jnp.bfloat16, 5, 16, 8, 2, 2, with_biases=False),
        make_expert_ids(5, 2, 2),
        Gate(**gate_options),
    )


def fill_index_1_with_nan(array):
    array = np.array(array)
    array[1] = np.nan
    return copy_to_device(array)


def test_nan_in_unrouted_tokens_and_experts_does_not_propagate(implementation):
    ids = np.array([[1, -1], [-1, -1], [3, 0], [1, 5]])  # the local experts are 1, 2 and 3
    finite_operands = make_operands(jnp.bfloat16, 4, 16, 8, 3, 2)
    x, w_gate_up, w_down, weights, gate_up_bias, down_bias = finite_operands
    nan_expert_weights = [fill_index_1_with_nan(array) for array in (w_gate_up, w_down, gate_up_bias, down_bias)]
    nan_routing_weights = copy_to_device(np.where((ids < 1) | (ids > 3), np.nan, np.float32(weights)), weights.dtype)
    nan_operands = [fill_index_1_with_nan(x), *nan_expert_weights[:2], nan_routing_weights, *nan_expert_weights[2:]]
    expected = check_moe(implementation, finite_operands, ids, offset=1)
    dy = fill_index_1_with_nan(make_normal(6, x.shape, x.dtype))
    jax.tree.map(
        assert_exact, compute_vjp(make_moe_function(ids, implementation, group_offset=1), nan_operands, dy), expected
    )


def test_leading_axes_and_f32_routing_weights(implementation):
    x, w_gate_up, w_down, weights, *_ = make_operands(jnp.bfloat16, 6, 16, 8, 3, 2)
    ids, weights = make_expert_ids(6, 3, 2), weights.astype(jnp.float32)
    flat_result = moe_mlp(x, w_gate_up, w_down, ids, weights, implementation=implementation)
    for leading_shape in [(2, 3), (1, 6, 1)]:
        reshaped_operands = (
            x.reshape(*leading_shape, 16),
            w_gate_up,
            w_down,
            ids.reshape(*leading_shape, 2),
            weights.reshape(*leading_shape, 2),
        )
        assert_exact(
            moe_mlp(*reshaped_operands, implementation=implementation),
            flat_result.reshape(*leading_shape, 16),
            jnp.bfloat16,
        )
    assert_exact(moe_mlp(x[0], w_gate_up, w_down, ids[0], weights[0], implementation=implementation), flat_result[0])


def test_only_the_pre_activation_is_saved(implementation):
    token_count, d, f, top_k = 32, 64, 8, 4
    x, w_gate_up, w_down, weights, gate_up_bias, down_bias = make_operands(jnp.bfloat16, token_count, d, f, 5, top_k)

    def run_op(x, w_gate_up, w_down, ids, weights, gate_up_bias, down_bias):
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return moe_mlp(x, w_gate_up, w_down, ids, weights, **biases, implementation=implementation)

    residual_types = get_residual_types(
        run_op, x, w_gate_up, w_down, make_expert_ids(token_count, 5, top_k), weights, gate_up_bias, down_bias
    )
    assert (
        sum(residual.size * residual.dtype.itemsize for residual in residual_types) == token_count * top_k * 2 * f * 2
    )


@pytest.mark.kernels
def test_kernels_are_fused():
    operands = make_operands(jnp.bfloat16, 32, 64, 8, 5, 4, with_biases=False)[:4]
    function = make_moe_function(make_expert_ids(32, 5, 4), None)
    inference_program = lower_for_cuda(function, *operands)
    training_program = lower_for_cuda(lambda *operands: compute_vjp(function, operands, operands[0]), *operands)
    assert re.findall(r"custom_call @jaxgemm_(\w+)", inference_program) == [
        "route",
        "gated_product",
        "product",
        "combine",
    ]
    assert "128x16xbf16" not in inference_program, "inference_program writes the pre-activation"
    assert training_program.count("custom_call @jaxgemm_gated_product_backward") == 1
    assert "stablehlo.gather" not in training_program


def test_gradients_match_finite_differences(implementation, x64):
    operands = [operand + 0.01 for operand in make_operands(jnp.float64, 5, 4, 3, 3, 2)]
    check_grads(
        jax.jit(make_moe_function(make_expert_ids(5, 4, 2) - 1, implementation, gate=GPT_OSS)), operands, order=1
    )
