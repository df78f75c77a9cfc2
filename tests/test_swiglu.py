"""Values and gradients of swiglu, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, assert_exact, compute_vjp, get_residual_types, make_normal
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

from jaxgemm import Gate, swiglu

GATES = {
    "silu": Gate(),
    "gelu": Gate("gelu"),
    "gelu_tanh": Gate("gelu_tanh", limit=2.5),
    "capped_after": Gate("gelu", limit=1.5, limit_after_activation=True),
    "relu": Gate("relu", limit=2.0),
    "gpt-oss": Gate(alpha=1.702, limit=2.0, up_offset=1.0, interleaved=True),
}


def check_swiglu(implementation, dtype, gate, shape, is_concatenated):
    x, dy = make_normal(0, (*shape[:-1], (1 + gate.gated) * shape[-1]), dtype, scale=2), make_normal(1, shape, dtype)
    g, u = oracles.split_gate_up(gate, x)
    function = partial(swiglu, gate=gate, implementation=implementation)
    y, gradients = compute_vjp(function, (x,) if is_concatenated else (g, u), dy)
    value, *derivatives = oracles.compute_gate(gate, g, u)
    # 16-bit results are rounded once. Wider dtypes expose the rounding errors of exp and of the multiplications.
    roundoff_count = 1 if dtype.itemsize == 2 else 16
    assert y.dtype == dtype
    assert_close(y, value, roundoff_count)
    gradients = oracles.split_gate_up(gate, gradients[0]) if is_concatenated else gradients
    for gradient, derivative in zip(gradients, derivatives[: 1 + gate.gated], strict=False):
        assert_close(gradient, derivative * oracles.to_f64(dy), roundoff_count)


@pytest.mark.sanitize
@pytest.mark.parametrize("gate", GATES)
def test_every_gate_and_type(implementation, dtype, gate):
    check_swiglu(implementation, dtype, GATES[gate], (3, 5, 44), is_concatenated=True)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "gate", [Gate("relu2", gated=False), Gate("gelu", limit=0.5, gated=False)], ids=["relu2", "gelu"]
)
@pytest.mark.default_xla_flags
def test_ungated_activations(implementation, dtype, gate):
    check_swiglu(implementation, dtype, gate, (3, 19), is_concatenated=True)


@pytest.mark.parametrize(("activation", "value", "derivative"), [("relu", 3, 1), ("relu2", 9, 6)])
def test_relu_at_zero_and_non_finite_values(implementation, activation, value, derivative):
    x = jnp.array([-jnp.inf, -2, 0, 3, jnp.nan])
    function = partial(swiglu, gate=Gate(activation, gated=False), implementation=implementation)
    y, (dx,) = compute_vjp(function, (x,), jnp.ones(5))
    assert_exact(y, [0, 0, 0, value, np.nan])
    assert_exact(dx, [0, 0, 0, derivative, np.nan])


@given(
    st.sampled_from(["bfloat16", "float16", "float32"]),
    st.sampled_from(list(GATES.values())),
    st.lists(st.integers(0, 19), min_size=1, max_size=3),
    st.booleans(),
)
def test_random_shapes(implementation, dtype_name, gate, shape, is_concatenated):
    check_swiglu(implementation, jnp.dtype(dtype_name), gate, tuple(shape), is_concatenated or gate.interleaved)


def test_scalars_and_mixed_types(implementation):
    y = swiglu(jnp.bfloat16(2), jnp.float32(3), implementation=implementation)
    assert y.dtype == jnp.float32
    assert_close(y, oracles.compute_gate(Gate(), 2, 3)[0], 16)


def test_limit_after_activation_clamps_the_activation_output(implementation):
    """silu(1.25) is 0.97, and silu(20) rounds to the limit of 20, where the clamp's derivative is 1."""
    for limit, g in [(1, [1.25, 2, np.inf]), (20, [20, 21, -3])]:
        gate = Gate(limit=limit, limit_after_activation=True)
        g, u = jnp.float32(g), jnp.array([0.5, -30, 1])
        y, (dg, du) = compute_vjp(partial(swiglu, gate=gate, implementation=implementation), (g, u), u)
        value, g_derivative, u_derivative = oracles.compute_gate(gate, jnp.minimum(g, 1e4), u)
        assert_close(y, value, 16)
        assert_close(dg, g_derivative * u, 16)
        assert_close(du, u_derivative * u, 16)


def test_clamp_derivative_is_1_at_the_limit(implementation):
    g, u = jnp.array([7, 7.5, 1, 1, 1], jnp.bfloat16), jnp.array([1, 1, 7, -7, -7.5], jnp.bfloat16)
    gate = Gate(limit=7.0)
    _, gradients = compute_vjp(partial(swiglu, gate=gate, implementation=implementation), (g, u), jnp.ones_like(g))
    for gradient, derivative, clamped_index in zip(
        gradients, oracles.compute_gate(gate, g, u)[1:], (1, 4), strict=True
    ):
        assert np.flatnonzero(gradient == 0).tolist() == [clamped_index]
        assert_close(gradient, derivative, 1)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("dtype_name", ["bfloat16", "float32"])
def test_representable_results_do_not_overflow(implementation, activation, dtype_name):
    max_value = float(jnp.finfo(dtype_name).max)
    g, u, dy = jnp.array(
        [
            [max_value, 0.5, 0.5],
            [-max_value, max_value, max_value],
            [-1e20, max_value, max_value],
            [1e20, 1, 1],
            [1, 3e38, 0.25],
        ],
        dtype_name,
    ).T
    gate = Gate(activation, alpha=1.702 if activation == "silu" else 1)
    y, gradients = compute_vjp(partial(swiglu, gate=gate, implementation=implementation), (g, u), dy)
    value, *derivatives = oracles.compute_gate(gate, g, u)
    for result, expected in zip(
        (y, *gradients), (value, *(derivative * oracles.to_f64(dy) for derivative in derivatives)), strict=True
    ):
        np.testing.assert_allclose(oracles.to_f64(result), expected, rtol=8 * float(jnp.finfo(dtype_name).eps))


@pytest.mark.parametrize("gate", [Gate(), Gate("gelu", limit=1.0), Gate("gelu_tanh")], ids=str)
def test_nan_propagates(implementation, gate):
    g, u = jnp.array([np.nan, 0.5]), jnp.array([0.5, np.nan])
    y, (dg, du) = compute_vjp(partial(swiglu, gate=gate, implementation=implementation), (g, u), jnp.ones(2))
    assert_exact(jnp.stack([*y, *dg, du[0]]), np.full(5, np.nan))


def test_only_the_inputs_are_saved(implementation):
    x, y = make_normal(0, (8, 16), "bfloat16"), make_normal(1, (8, 16), "bfloat16")
    assert get_residual_types(partial(swiglu, implementation=implementation), x, y) == []


@pytest.mark.parametrize("gate", GATES)
def test_gradients_match_finite_differences(implementation, x64, gate):
    check_grads(
        jax.jit(partial(swiglu, gate=GATES[gate], implementation=implementation)),
        (make_normal(0, (3, 6), "float64"),),
        order=2,
    )
