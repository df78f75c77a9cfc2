"""Gives an op its `jax.custom_vjp` rule, and forward mode too, which `custom_vjp` alone forbids."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .primitive import cast_to_unreduced

GradientMask = tuple[bool, ...]  # for each operand, whether its gradient is needed


class Differentiable(Protocol):
    """A hashable op with one result."""

    def primal(self, *operands: Array) -> Array: ...

    def get_differentiable_mask(self, operands: Sequence[Array]) -> GradientMask:
        """For each operand, whether it has a gradient."""

    def forward(self, *operands: Array) -> tuple[Array, Sequence[Array]]:
        """Returns the result and the residuals to save in addition to the operands."""

    def backward(self, needs_gradient: GradientMask, *operands_saved_and_cotangent: Array) -> Sequence[Array | None]:
        """The gradients. It must use only primitives that are linear in the cotangent: forward mode transposes it."""


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply_with_vjp(op: Differentiable, needs_gradient: GradientMask, *operands: Array) -> Array:
    return op.primal(*operands)


def _vjp_forward(op: Differentiable, needs_gradient: GradientMask, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    result, saved = op.forward(*operands)
    return result, (*operands, *saved)


def _vjp_backward(
    op: Differentiable, needs_gradient: GradientMask, residuals: Sequence[Array], cotangent: Array
) -> tuple[Any, ...]:
    gradients = op.backward(needs_gradient, *residuals, cotangent)
    return tuple(
        cast_to_unreduced(gradient, jax.typeof(x).to_ct_aval())
        for gradient, x in zip(gradients, residuals, strict=False)
    )


_apply_with_vjp.defvjp(_vjp_forward, _vjp_backward)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply_with_jvp(op: Differentiable, *operands: Array) -> Array:
    return op.primal(*operands)


def _transpose_vjp(vjp_function: Callable[..., Any], result: Array, tangents: dict[int, Array]) -> Callable[..., Any]:
    result_reduced, *tangents_reduced = (jax.typeof(x).manual_axis_type.reduced for x in (result, *tangents.values()))
    if any(tangents_reduced) and not result_reduced:  # inside shard_map, where jax 0.10's linear_transpose raises
        return jax.vjp(vjp_function, jnp.zeros_like(result))[1]
    specs = [jax.typeof(x).sharding.spec for x in (result, *tangents.values())]
    if not any(spec.reduced or spec.unreduced for spec in specs):
        return jax.linear_transpose(vjp_function, result)
    # The cotangent of a reduced type is unreduced and vice versa, which jax 0.10's linear_transpose rejects.
    cotangent_type = jax.typeof(result).to_ct_aval()
    zeros = jax.sharding.reshard(jnp.zeros(result.shape, result.dtype), cotangent_type.sharding)
    return jax.vjp(vjp_function, zeros)[1]


def _jvp_rule(op: Differentiable, operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Any]:
    """The JVP, as the transpose of the backward rule. Reverse mode transposes it again, and so runs that rule."""
    differentiable_mask = op.get_differentiable_mask(operands)
    nonzero_tangents = {
        i: tangent
        for i, tangent in enumerate(tangents)
        if differentiable_mask[i] and not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }
    needs_gradient = tuple(i in nonzero_tangents for i in range(len(operands)))
    if not nonzero_tangents:
        result = op.primal(*operands)
        return result, SymbolicZero(jax.typeof(result).to_tangent_aval())

    def apply_to_perturbed(values: dict[int, Array]) -> Array:
        return _apply_with_vjp(op, needs_gradient, *(values.get(i, x) for i, x in enumerate(operands)))

    result, vjp_function = jax.vjp(apply_to_perturbed, {i: operands[i] for i in nonzero_tangents})
    return result, _transpose_vjp(vjp_function, result, nonzero_tangents)((nonzero_tangents,))[0]


_apply_with_jvp.defjvp(_jvp_rule, symbolic_zeros=True)


def apply_differentiable(op: Differentiable, *operands: Array) -> Array:
    return _apply_with_jvp(op, *operands)
