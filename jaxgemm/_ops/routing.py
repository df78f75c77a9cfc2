"""Routing, dispatch and combine as separate ops, for layers that `moe_mlp` does not cover."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._numerics import Implementation, resolve_implementation, resolve_numerics
from .._primitives.routing import Combine, Dispatch, Route
from .._transforms.autodiff import apply_differentiable
from .arguments import (
    cast_epilogue_operand,
    require_shape,
    validate_count,
    validate_operand,
    validate_optional_operand,
    validate_static_argument,
)
from .expert_ids import compute_local_ids, validate_ids_and_offset


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """The result of `route`: a pytree of int32 arrays. Token t's j-th expert has the assignment index `t * k + j`.

    Attributes:
        group_sizes: [num_experts], each expert's row count, as `grouped_matmul` takes it.
        slot_of_row: [tokens * k], each row's assignment index, or -1 for a padding row.
        row_of_slot: [..., k], each assignment's row, or -1 if its expert is not local.
    """

    group_sizes: Array
    slot_of_row: Array
    row_of_slot: Array


def route(
    expert_ids: ArrayLike,
    num_experts: int,
    *,
    group_offset: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Routing:
    """Sorts the (token, expert) assignments into rows by expert, like `jnp.argsort(expert_ids.ravel(), stable=True)`.

    Assignments whose expert is not local become padding rows, which come last.

    Args:
        expert_ids: [..., k], as for `moe_mlp`.
        num_experts: the number of local experts.
        group_offset: as for `moe_mlp`.
        implementation: as for `grouped_matmul`.
    """
    expert_count = validate_count("route", "num_experts", num_experts)
    if not jax.export.is_symbolic_dim(expert_count) and expert_count < 0:
        raise ValueError(f"route: num_experts must not be negative, got {expert_count}")
    ids, offset = validate_ids_and_offset("route", expert_ids, group_offset, expert_count)
    return _route(ids, offset, expert_count, validate_static_argument("route", "implementation", implementation))


@partial(jax.jit, static_argnums=(2, 3))
def _route(ids: Array, offset: Array | None, expert_count: int, implementation: Implementation) -> Routing:
    ids = compute_local_ids("route", jnp.asarray(ids), offset)
    if ids.ndim == 0:
        raise ValueError("route: expert_ids must have shape [..., k], got ()")
    op = Route.create(ids.shape, expert_count, resolve_implementation("route", implementation, ()))
    return Routing(*op(ids))


def dispatch(x: ArrayLike, routing: Routing, *, implementation: Implementation = None) -> Array:
    """Copies each token to its rows: `x.reshape(-1, D)[routing.slot_of_row // k]`, with zeros in the padding rows.

    Args:
        x: [..., D], with the leading axes of the routing's ids.
        routing: from `route`.
        implementation: as for `grouped_matmul`.

    Returns:
        [tokens * k, D].
    """
    x = validate_operand("dispatch", "x", x)
    return _dispatch(
        x,
        _validate_routing("dispatch", routing),
        validate_static_argument("dispatch", "implementation", implementation),
    )


@partial(jax.jit, static_argnums=2)
def _dispatch(x: Array, routing: Routing, implementation: Implementation) -> Array:
    x = jnp.asarray(x)
    ids_shape = _get_ids_shape("dispatch", routing)
    require_shape("dispatch", "x", x, (*ids_shape[:-1], x.shape[-1] if x.ndim else "D"), f"for expert_ids {ids_shape}")
    numerics, _ = resolve_numerics("dispatch", {"x": x}, "default", None, implementation)
    op = Dispatch.create(len(ids_shape) - 1, x.dtype, numerics.implementation)
    return apply_differentiable(op, x, routing.slot_of_row, routing.row_of_slot)


def combine(
    rows: ArrayLike,
    routing: Routing,
    expert_weights: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """Sums each token's rows: `jnp.sum(expert_weights[..., None] * rows[routing.row_of_slot], -2)`.

    Assignments whose row is -1 are skipped: no value in a padding row or in its weight, NaN included, affects the
    result or a gradient. The sum is accumulated in f32 (f64 for f64), in top_k order, and rounded once.

    Args:
        rows: [tokens * k, D].
        routing: from `route`.
        expert_weights: [..., k]. None means ones.
        implementation: as for `grouped_matmul`.

    Returns:
        [..., D].
    """
    rows = validate_operand("combine", "rows", rows)
    weights = validate_optional_operand("combine", "expert_weights", expert_weights)
    implementation = validate_static_argument("combine", "implementation", implementation)
    return _combine(rows, _validate_routing("combine", routing), weights, implementation)


@partial(jax.jit, static_argnums=3)
def _combine(rows: Array, routing: Routing, weights: Array | None, implementation: Implementation) -> Array:
    rows = jnp.asarray(rows)
    ids_shape = _get_ids_shape("combine", routing)
    expected_shape = (routing.slot_of_row.size, rows.shape[-1] if rows.ndim else "D")
    require_shape("combine", "rows", rows, expected_shape, f"for expert_ids {ids_shape}")
    numerics, dtype = resolve_numerics("combine", {"rows": rows}, "default", None, implementation, inexact=True)
    operands = [rows.astype(numerics.dtype), routing.slot_of_row, routing.row_of_slot]
    if weights is not None:
        weights = jnp.asarray(weights)
        require_shape("combine", "expert_weights", weights, ids_shape, "like expert_ids")
        operands.append(cast_epilogue_operand("combine", "expert_weights", weights, numerics))
    op = Combine.create(len(ids_shape) - 1, weights is not None, numerics.dtype, numerics.implementation)
    return apply_differentiable(op, *operands).astype(dtype)


def _validate_routing(op: str, routing: Any) -> Routing:
    if not isinstance(routing, Routing):
        raise TypeError(f"{op}: routing must be what jaxgemm.route returns, got {type(routing).__name__}")
    return routing


def _get_ids_shape(op: str, routing: Routing) -> tuple[int, ...]:
    """Validates `routing`, and returns the shape of the `expert_ids` that produced it."""
    ids_shape, row_count = routing.row_of_slot.shape, routing.row_of_slot.size
    require_shape(op, "routing.slot_of_row", routing.slot_of_row, (row_count,), f"for expert_ids {ids_shape}")
    return ids_shape
