"""The gated activation and its gradients. `inputs` is the gate and up arrays, or one array."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._dtypes import get_accumulator_dtype
from ..._gate import Gate, GateLayout

# Every function in `_CDFS` is exactly 0 or 1 at this magnitude. Clipping to it avoids 0 * Inf in the derivative.
_SATURATION_LIMIT = 1e4


def _clip_above(x: Array, bound: float | None) -> Array:
    """`min(x, bound)`. Unlike jnp.minimum, its derivative at `x == bound` is 1."""
    return x if bound is None else jnp.where(x.real > bound, bound, x)


def _clip(x: Array, bound: float | None) -> Array:
    return x if bound is None else jnp.where(x.real < -bound, -bound, _clip_above(x, bound))


def _compute_tanh_cdf(z: Array) -> Array:
    """The tanh approximation of the normal CDF, computed as (1 + tanh(x)) / 2 = sigmoid(2 x)."""
    z = _clip(z, _SATURATION_LIMIT)
    return lax.logistic(2 * math.sqrt(2 / math.pi) * z * (1 + 0.044715 * z * z))


# Each smooth activation is g * p(alpha * g), where p is one of these cumulative distribution functions.
_CDFS: dict[str, Callable[[Array], Array]] = {
    "silu": lax.logistic,
    "gelu": lambda z: 0.5 * lax.erfc(_clip(z, _SATURATION_LIMIT) * -math.sqrt(0.5)),
    "gelu_tanh": _compute_tanh_cdf,
}


def _apply_relu(g: Array) -> Array:
    """`max(g, 0)`, propagating NaN."""
    return jnp.where(g.real <= 0, 0, g)


def _apply_activation(gate: Gate, g: Array) -> tuple[Array, Array]:
    """The activation of `g`, and half of its derivative."""
    if gate.activation == "relu":
        return _apply_relu(g), 0.5 * jnp.sign(_apply_relu(g))
    if gate.activation == "relu2":
        return jnp.square(_apply_relu(g)), _apply_relu(g)
    z = gate.alpha * g
    p, z_dp = jax.jvp(_CDFS[gate.activation], (z,), (_clip(z, _SATURATION_LIMIT),))
    return g * p, 0.5 * (p + z_dp)


def _split_gate_up(layout: GateLayout, inputs: Sequence[Array]) -> tuple[Array, Array]:
    """The gate and up values. With `GateLayout.NONE`, the up values are ones."""
    if layout == GateLayout.NONE:
        return inputs[0], jnp.ones_like(inputs[0])
    if layout == GateLayout.SEPARATE:
        return inputs[0], inputs[1]
    (x,) = inputs
    width = layout.get_output_width(x.shape[-1])
    if layout == GateLayout.HALVES:
        return x[..., :width], x[..., width:]
    pairs = x.reshape(*x.shape[:-1], width, 2)
    return pairs[..., 0], pairs[..., 1]


def _join_gate_up(layout: GateLayout, g: Array, u: Array) -> list[Array]:
    """The inverse of `_split_gate_up`."""
    if layout == GateLayout.NONE:
        return [g]
    if layout == GateLayout.SEPARATE:
        return [g, u]
    if layout == GateLayout.HALVES:
        return [jnp.concatenate([g, u], -1)]
    return [lax.collapse(jnp.stack([g, u], -1), g.ndim - 1)]


def _upcast_gate_up(layout: GateLayout, inputs: Sequence[Array]) -> list[Array]:
    return [x.astype(get_accumulator_dtype(x.dtype)) for x in _split_gate_up(layout, inputs)]


def _get_limits(gate: Gate) -> tuple[float | None, float | None]:
    """The upper limits before and after the activation."""
    return (None, gate.limit) if gate.limit_after_activation else (gate.limit, None)


def _compute_up_factor(gate: Gate, u: Array) -> Array:
    return _clip(u, gate.limit) + gate.up_offset if gate.gated else u


def _zero_above_limit(gradient: Array, x: Array, bound: float | None) -> Array:
    return gradient if bound is None else jnp.where(x.real > bound, 0, gradient)


def compute_activation(gate: Gate, inputs: Sequence[Array]) -> Array:
    g, u = _upcast_gate_up(GateLayout.from_gate(gate, len(inputs)), inputs)
    input_limit, output_limit = _get_limits(gate)
    activated, _ = _apply_activation(gate, _clip_above(g, input_limit))
    return (_clip_above(activated, output_limit) * _compute_up_factor(gate, u)).astype(inputs[0].dtype)


def compute_activation_gradients(gate: Gate, inputs: Sequence[Array], cotangent: Array) -> Sequence[Array]:
    layout = GateLayout.from_gate(gate, len(inputs))
    g, u = _upcast_gate_up(layout, inputs)
    cotangent = cotangent.astype(g.dtype)
    input_limit, output_limit = _get_limits(gate)
    activated, half_derivative = _apply_activation(gate, _clip_above(g, input_limit))

    # A smooth activation's derivative is below 2, so half of it times u cannot overflow before the cotangent scales it.
    half_dg = half_derivative * _compute_up_factor(gate, u) * cotangent
    dg = _zero_above_limit(half_dg + half_dg, g, input_limit)
    dg = _zero_above_limit(dg, activated, output_limit)
    du = _zero_above_limit(_clip_above(activated, output_limit) * cotangent, abs(u.real), gate.limit)
    dtype = inputs[0].dtype
    return _join_gate_up(layout, dg.astype(dtype), du.astype(dtype))
