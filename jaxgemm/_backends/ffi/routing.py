"""The custom calls that sort assignments into rows, and reduce rows back into tokens."""

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from ..protocol import Routing
from .library import KernelLibrary


def _get_sort_chunk_count(library: KernelLibrary, assignment_count: int) -> int:
    """The number of chunks of assignments that the counting sort processes in parallel."""
    if jax.export.is_symbolic_dim(assignment_count):
        return library.module.max_routing_runs
    return library.module.routing_runs(assignment_count)


def route(library: KernelLibrary, expert_ids: Array, expert_count: int) -> Routing:
    assignment_count = expert_ids.size
    counter_shape = (_get_sort_chunk_count(library, assignment_count) + 1, expert_count + 1)
    shapes = [(expert_count,), (assignment_count,), (assignment_count,), expert_ids.shape, counter_shape]
    *routing, _ = library.call("route", [expert_ids], [ShapeDtypeStruct(shape, np.int32) for shape in shapes])
    return Routing(*routing)


def dispatch(library: KernelLibrary, x: Array, slot_of_row: Array, top_k: int, weights: Array | None) -> Array:
    """Dispatches `x` on the `combine` kernel, with top_k = 1 and the roles of tokens and rows exchanged."""
    token_of_row = slot_of_row // top_k  # floor division preserves -1
    return combine(library, x, token_of_row[:, None], weights)


def combine(library: KernelLibrary, rows: Array, row_of_slot: Array, weights: Array | None) -> Array:
    result_type = ShapeDtypeStruct((row_of_slot.shape[0], rows.shape[1]), rows.dtype)
    return library.call("combine", [rows, row_of_slot, weights], [result_type])[0]
