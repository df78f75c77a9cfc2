from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._gate import Gate
from .._numerics import Implementation, resolve_numerics
from .._primitives.activation import Swiglu
from .._transforms.autodiff import apply_differentiable
from .arguments import (
    require_separate_inputs_supported,
    require_shape,
    validate_gate,
    validate_operand,
    validate_optional_operand,
    validate_static_argument,
)


def swiglu(
    x: ArrayLike, y: ArrayLike | None = None, *, gate: Gate = Gate(), implementation: Implementation = None
) -> Array:
    """A gated activation: by default `jax.nn.silu(x) * y`, computed in f32 (f64 for f64) and rounded once.

    It saves only its inputs for the backward pass.

    Args:
        x: the gate values, of any rank. Without y, the last axis contains the gate values and then the up values.
        y: the up values, with the shape of x.
        gate: the activation function, its limits and the layout of x.
        implementation: as for `grouped_matmul`.

    Returns:
        An array with the shape of x, or [..., F] for an x of [..., 2F] that contains both the gate and the up values.
    """
    x = validate_operand("swiglu", "x", x)
    y = validate_optional_operand("swiglu", "y", y)
    return _swiglu(
        x, y, validate_gate("swiglu", gate), validate_static_argument("swiglu", "implementation", implementation)
    )


@partial(jax.jit, static_argnums=(2, 3))
def _swiglu(x: Array, y: Array | None, gate: Gate, implementation: Implementation) -> Array:
    arrays = {name: jnp.asarray(value) for name, value in (("x", x), ("y", y)) if value is not None}
    shape = arrays["x"].shape
    if y is None and gate.gated and (not shape or shape[-1] % 2 != 0):
        raise ValueError(f"swiglu: x must have shape [..., 2 * F], with an even last axis, when y is None, got {shape}")
    if y is not None:
        require_shape("swiglu", "y", arrays["y"], shape, "like x")
        require_separate_inputs_supported("swiglu", gate, "x and y")
    numerics, dtype = resolve_numerics("swiglu", arrays, "default", None, implementation, inexact=True)
    operands = [value.astype(numerics.dtype) for value in arrays.values()]
    return apply_differentiable(Swiglu.create(gate, numerics.implementation, operands), *operands).astype(dtype)
