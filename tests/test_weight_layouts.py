"""Weight layouts: separate gate and up weights, either orientation, ungated, and stacks of layers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from cases import SMALL_DIMENSIONS, VARIANTS, assert_error_within_twice_jnp
from checks import assert_exact, compute_vjp, make_integers
from jax import lax
from moe_checks import (
    GPT_OSS,
    check_moe,
    convert_to_pair,
    convert_to_stack,
    convert_to_transposed_pair_stack,
    make_expert_ids,
    make_operands,
)
from transformations import run_vjp

from jaxgemm import Gate, grouped_matmul, moe_mlp

# (token_count, D, F, expert_count, top_k)
SHAPES = {"decoding": (2, 64, 72, 4, 2), "aligned": (150, 64, 136, 2, 2), "odd": (21, 19, 35, 3, 2)}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "transposed", "convert_weights", "gate"),
    [
        ("decoding", True, convert_to_pair, Gate()),
        ("decoding", False, convert_to_transposed_pair_stack, Gate("relu", limit=2.0)),
        ("aligned", False, convert_to_pair, Gate()),
        ("aligned", True, convert_to_transposed_pair_stack, Gate("gelu", up_offset=1.0)),
        ("aligned", False, convert_to_stack, GPT_OSS),
        ("odd", False, convert_to_transposed_pair_stack, Gate("relu2")),
        ("odd", True, convert_to_transposed_pair_stack, Gate()),
    ],
)
def test_pairs_orientations_and_stacks(implementation, shape, transposed, convert_weights, gate):
    token_count, _, _, expert_count, top_k = SHAPES[shape]
    operands = make_operands(jnp.bfloat16, *SHAPES[shape], with_biases=convert_weights is not convert_to_pair)
    check_moe(
        implementation,
        operands,
        make_expert_ids(token_count, expert_count + 1, top_k) - 1,
        gate,
        None,
        transposed,
        convert_weights,
        is_pair=convert_weights is not convert_to_stack,
    )


def test_weight_pair_error_is_within_twice_that_of_jnp(implementation):
    case = VARIANTS["moe_pair_stack"]
    inputs = case.make_inputs(SMALL_DIMENSIONS | {"m": 32, "d": 24, "f": 16, "l": 3}, jnp.bfloat16)
    assert_error_within_twice_jnp(
        run_vjp, case, implementation, {name: x / 4 if x.ndim == 4 else x for name, x in inputs.items()}
    )


def test_combined_layouts_in_every_dtype(implementation, dtype):
    check_moe(
        implementation,
        make_operands(dtype, 40, 24, 68, 2, 2),
        make_expert_ids(40, 2, 2),
        convert_weights=convert_to_transposed_pair_stack,
        is_pair=True,
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "dtype_name", "transposed", "activation"),
    [
        ("decoding", "bfloat16", True, "relu2"),
        ("aligned", "bfloat16", False, "silu"),
        ("odd", "float32", False, "relu"),
    ],
)
def test_ungated_experts(implementation, shape, dtype_name, transposed, activation):
    token_count, _, f, expert_count, top_k = SHAPES[shape]
    x, w_up, w_down, weights, up_bias, down_bias = make_operands(jnp.dtype(dtype_name), *SHAPES[shape])
    operands = [x, w_up[..., :f], w_down, weights, up_bias[:, :f], down_bias]
    check_moe(
        implementation,
        operands,
        make_expert_ids(token_count, expert_count, top_k),
        Gate(activation, gated=False),
        None,
        transposed,
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("sizes", "k", "n", "transposed"),
    [([2, 0, 1], 64, 72, True), ([140, 9], 72, 64, False), ([7, 30], 19, 33, True)],
    ids=str,
)
@pytest.mark.default_xla_flags
def test_grouped_matmul_indexes_a_traced_layer(implementation, sizes, k, n, transposed):
    row_count, group_count = sum(sizes) + 1, len(sizes)
    shapes = [(row_count, k), (3, group_count, k, n), (3, group_count, n), (row_count, n)]
    x, w, bias, dy = (make_integers(seed, shape, jnp.bfloat16) for seed, shape in enumerate(shapes))

    @jax.jit
    def run_with_gradients(layer):
        def run_op(x, w, bias):
            options = {"transpose_rhs": transposed, "implementation": implementation}
            return grouped_matmul(x, w.mT if transposed else w, sizes, bias=bias, layer=layer, **options)

        return compute_vjp(run_op, (x, w, bias), dy)

    for traced_layer, layer in [(1, 1), (-1, 2), (-3, 0), (-(2**31), 0), (2**31 - 1, 2)]:
        y, (dx, *stack_gradients) = run_with_gradients(traced_layer)
        expected_dx, *layer_gradients = oracles.compute_grouped_gradients(x, w[layer], sizes, dy)
        assert_exact(y, oracles.compute_grouped_gemm(x, w[layer], sizes, bias[layer]))
        assert_exact(dx, expected_dx)
        for actual, expected in zip(stack_gradients, layer_gradients, strict=True):
            expected_stack = np.zeros(actual.shape)
            expected_stack[layer] = expected
            assert_exact(actual, expected_stack)


def make_scanned_model(implementation, layer_count, dtype):
    """Returns a model and its argument types: the gate, up and down stacks, and two tokens."""

    def run_model(w_gate, w_up, w_down, x):
        def run_step(x, layer):
            ids = jnp.argsort(x[:, :8])[:, :2]
            options = {"transpose_weights": (True, False), "layer": layer, "implementation": implementation}
            return moe_mlp(x, (w_gate, w_up), w_down, ids, x[:, :2], **options), None

        return lax.scan(run_step, x, jnp.arange(layer_count))[0].astype(jnp.float32).sum()

    stack = jax.ShapeDtypeStruct((layer_count, 8, 1024, 2048), dtype)
    return run_model, (stack, stack, stack, jax.ShapeDtypeStruct((2, 2048), dtype))


@pytest.mark.parametrize("dtype_name", ["float32", "bfloat16"])
def test_scan_copies_no_layer(implementation, dtype_name):
    run_model, operand_types = make_scanned_model(implementation, 3, jnp.dtype(dtype_name))
    projection_bytes = 8 * 1024 * 2048 * jnp.dtype(dtype_name).itemsize
    temporary_bytes = jax.jit(run_model).lower(*operand_types).compile().memory_analysis().temp_size_in_bytes
    assert temporary_bytes < projection_bytes


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_each_step_updates_its_own_layer_of_the_gradient(wrap):
    """Any other work on a whole stack inside the loop would cost time quadratic in the layer count."""
    run_model, operand_types = make_scanned_model(None, 5, jnp.float32)
    program = jax.jit(jax.grad(wrap(run_model), (0, 1, 2))).lower(*operand_types).compile().as_text()
    stack_opcodes = set(re.findall(r"= f32\[5,8,1024,2048\]\S* ([\w-]+)\(", program))
    assert "dynamic-update-slice" in stack_opcodes
    assert not stack_opcodes & {"add", "select", "all-reduce"}
