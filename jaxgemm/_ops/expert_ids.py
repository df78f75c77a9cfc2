"""Validates expert ids, and converts them to int32 indices of the local experts."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .integers import (
    exceeds_int32_on_host,
    get_concrete_integers,
    replace_int32_overflow,
    require_integers,
    saturate_to_int32,
    subtract_offset,
    validate_integers,
    validate_offset,
)


def validate_ids_and_offset(op: str, expert_ids: Any, group_offset: Any, expert_count: Any) -> tuple[Any, Any]:
    """Validates the arguments before jit can truncate 64-bit values, and concrete ids against `expert_count`."""
    ids = validate_integers(op, "expert_ids", expert_ids)
    if group_offset is None:
        _check_concrete_ids(op, ids, expert_count)
        return replace_int32_overflow(ids), None

    offset = validate_integers(op, "group_offset", group_offset)
    if exceeds_int32_on_host(ids) or exceeds_int32_on_host(offset):
        concrete_ids, concrete_offset = get_concrete_integers(ids), get_concrete_integers(offset)
        if concrete_ids is not None and concrete_offset is not None:
            return subtract_offset(concrete_ids, validate_offset(op, concrete_offset)), None
    return replace_int32_overflow(ids), replace_int32_overflow(offset)


def _check_concrete_ids(op: str, expert_ids: Any, expert_count: Any) -> None:
    ids = get_concrete_integers(expert_ids)
    if ids is not None and ids.size and isinstance(expert_count, int) and ids.max() >= expert_count:
        raise ValueError(
            f"{op}: expert_ids must be below the {expert_count} experts, got {ids.max()}. "
            "Pass group_offset if the weights contain only this device's local experts."
        )


def compute_local_ids(op: str, ids: Array, offset: Array | None) -> Array:
    """`ids - offset` as int32. Runs under jit."""
    if offset is None:
        return saturate_to_int32(op, "expert_ids", ids)
    return subtract_offset(require_integers(op, "expert_ids", ids), validate_offset(op, jnp.asarray(offset)))
