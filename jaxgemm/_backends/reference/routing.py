"""Sorts assignments into rows, and permutes arrays between token, assignment and row order.

`dispatch` and `combine` are each other's transposes. Every gather here has unique indices, so JAX transposes it without
atomics.
"""

import jax.numpy as jnp
from jax import Array

from ..._dtypes import get_accumulator_dtype
from ..protocol import Routing


def route(expert_ids: Array, expert_count: int) -> Routing:
    is_local = (expert_ids >= 0) & (expert_ids < expert_count)
    buckets = jnp.where(is_local, expert_ids, expert_count).ravel()
    sizes = jnp.zeros(expert_count, jnp.int32).at[buckets].add(1, mode="drop")
    slot_of_row = jnp.argsort(buckets, stable=True).astype(jnp.int32)
    row_indices = jnp.arange(buckets.size, dtype=jnp.int32)
    row_of_slot = jnp.zeros_like(row_indices).at[slot_of_row].set(row_indices, unique_indices=True)
    return Routing(
        group_sizes=sizes,
        slot_of_row=slot_of_row,
        token_of_row=slot_of_row // expert_ids.shape[1],
        row_of_slot=jnp.where(is_local, row_of_slot.reshape(expert_ids.shape), -1),
    )


def permute_to_rows(x: Array, routing: Routing) -> Array:
    return x.at[routing.slot_of_row].get(unique_indices=True, mode="promise_in_bounds")


def take_or_zero(x: Array, indices: Array) -> Array:
    """`x[indices]`, with zeros for an index of -1. All other indices must be unique."""
    if x.shape[0] == 0:
        return jnp.zeros((indices.size, *x.shape[1:]), x.dtype)
    # Each -1 is mapped to a distinct out-of-bounds index, so that all indices are unique.
    out_of_bounds_indices = -1 - jnp.arange(indices.size, dtype=jnp.int32)
    unique_indices = jnp.where(indices < 0, out_of_bounds_indices, indices)
    return x.at[unique_indices].get(unique_indices=True, mode="fill", fill_value=0, wrap_negative_indices=False)


def permute_to_assignments(x: Array, routing: Routing) -> Array:
    """Permutes rows into assignment order, with zeros for the assignments of padding rows."""
    return take_or_zero(x, routing.row_of_slot.ravel())


def dispatch(x: Array, slot_of_row: Array, top_k: int, weights: Array | None) -> Array:
    token_count, width = x.shape
    assignment_rows = jnp.broadcast_to(x[:, None, :], (token_count, top_k, width))
    rows = take_or_zero(assignment_rows.reshape(token_count * top_k, width), slot_of_row)
    if weights is None:
        return rows
    return (rows.astype(weights.dtype) * weights[:, None]).astype(x.dtype)


def combine(rows: Array, row_of_slot: Array, weights: Array | None) -> Array:
    assignment_rows = take_or_zero(rows, row_of_slot.ravel()).astype(get_accumulator_dtype(rows.dtype))
    terms = assignment_rows.reshape(*row_of_slot.shape, rows.shape[1])
    if weights is not None:
        terms = terms * jnp.where(row_of_slot >= 0, weights, 0)[:, :, None]
    return jnp.sum(terms, 1).astype(rows.dtype)
