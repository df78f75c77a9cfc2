"""Operands for moe_mlp, its weight layouts, and the check against the NumPy oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
from checks import (
    assert_close,
    assert_exact,
    compute_vjp,
    copy_to_device,
    make_integers,
    make_normal,
    make_numpy_integers,
)
from jax import lax

from jaxgemm import Gate, moe_mlp

GPT_OSS = Gate(alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True)
WEIGHT_NAMES = ("w_gate_up", "w_down", "gate_up_bias", "down_bias")


def make_operands(dtype, token_count, d, f, expert_count, top_k, with_biases=True):
    """The pre-activation is exact in any dtype, so its rounding cannot move a value across the gate's limit."""
    shapes = [(expert_count, f, d), (token_count, top_k), (expert_count, d)]
    w_down, weights, down_bias = (make_normal(i, shape, dtype) for i, shape in enumerate(shapes))
    x = copy_to_device(make_numpy_integers(3, (token_count, d), np.int8) // 2, dtype)
    w_gate_up = copy_to_device(make_numpy_integers(4, (expert_count, d, 2 * f), np.int8) / 8, dtype)
    biases = make_integers(5, (expert_count, 2 * f), dtype), down_bias
    return [x, w_gate_up, w_down, weights, *(biases if with_biases else (None, None))]


def make_expert_ids(token_count, expert_count, top_k):
    return np.random.default_rng(0).integers(0, expert_count, (token_count, top_k))


def make_moe_function(expert_ids, implementation, transposed=False, convert_weights=None, **options):
    """`convert_weights` maps moe_mlp's weight keyword arguments to those of another weight layout."""

    def run_moe(x, w_gate_up, w_down, weights, gate_up_bias=None, down_bias=None):
        arguments = {
            "w_gate_up": w_gate_up.mT if transposed else w_gate_up,
            "w_down": w_down.mT if transposed else w_down,
            "gate_up_bias": gate_up_bias,
            "down_bias": down_bias,
            "transpose_weights": transposed,
        }
        # The barrier makes expert_ids a traced value, as a router's output is.
        traced_ids = lax.optimization_barrier(jnp.asarray(expert_ids, jnp.int32))
        return moe_mlp(
            x,
            expert_ids=traced_ids,
            expert_weights=weights,
            implementation=implementation,
            **(convert_weights(arguments) if convert_weights else arguments),
            **options,
        )

    return run_moe


def check_moe(
    implementation,
    operands,
    expert_ids,
    gate=Gate(),
    offset=None,
    transposed=False,
    convert_weights=None,
    frozen_indices=(),
    is_pair=False,
):
    """`frozen_indices` lists the operands that `convert_weights` replaces, which therefore have no gradient."""
    x, w_gate_up, w_down, weights, *biases = operands
    function = make_moe_function(
        expert_ids, implementation, transposed, convert_weights, gate=gate, group_offset=offset, precision="highest"
    )
    dy = make_normal(6, x.shape, x.dtype)
    y, gradients = compute_vjp(function, operands, dy)
    biases = [
        np.zeros(w.shape[::2]) if bias is None else bias for bias, w in zip(biases, (w_gate_up, w_down), strict=True)
    ]
    expected_y, expected_gradients = oracles.compute_moe(
        gate, expert_ids, dy, x, w_gate_up, w_down, weights, *biases, offset or 0, is_pair
    )
    # In 16 bits, accumulation error can flip an intermediate rounding. Wider dtypes expose each addition's error.
    roundoff_count = 4 if x.dtype.itemsize == 2 else 64
    assert_close(y, expected_y, roundoff_count)
    assert_exact(jax.jit(function)(*operands), y, x.dtype)
    for index, (operand, gradient, expected) in enumerate(zip(operands, gradients, expected_gradients, strict=True)):
        if operand is not None and index not in frozen_indices:
            assert gradient.dtype == operand.dtype
            assert_close(gradient, expected, roundoff_count)
    return y, gradients


def convert_to_pair(arguments):
    bias = arguments["gate_up_bias"]
    return arguments | {
        "w_gate_up": tuple(jnp.split(arguments["w_gate_up"], 2, -2 if arguments["transpose_weights"] else -1)),
        "gate_up_bias": None if bias is None else tuple(jnp.split(bias, 2, -1)),
    }


def transpose_down_weights(arguments):
    transposed = arguments["transpose_weights"]
    return arguments | {"w_down": arguments["w_down"].mT, "transpose_weights": (transposed, not transposed)}


def stack_between_nan_layers(x):
    return jnp.stack([jnp.full_like(x, jnp.nan), x, jnp.full_like(x, jnp.nan)])


def convert_to_stack(arguments):
    stacks = jax.tree.map(stack_between_nan_layers, {name: arguments[name] for name in WEIGHT_NAMES})
    return arguments | stacks | {"layer": lax.optimization_barrier(jnp.int32(1))}


def convert_to_transposed_pair_stack(arguments):
    return convert_to_stack(transpose_down_weights(convert_to_pair(arguments)))
