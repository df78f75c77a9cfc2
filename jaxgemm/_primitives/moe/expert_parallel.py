"""The MoE layer's passes under expert parallelism, where the same devices shard both tokens and experts.

An all-to-all sends each assignment to its expert's device, and another returns the result. Shapes are static, so the
send buffer has a fixed capacity for each destination. Assignments that overflow it are sent in further rounds, until no
device has any left. Only the first round's pre-activation is saved, so memory does not depend on the routing.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._backends.protocol import Routing
from ..._backends.reference import REFERENCE
from ..._backends.reference.routing import take_or_zero
from ..._dtypes import get_accumulator_dtype
from .local import LocalMoe, MoeGradients, Tokens

# Capacity relative to the mean load. Training sends five arrays of rows where four are needed (x is sent twice instead
# of being saved), so this keeps the traffic below 1.5 times the minimum.
CAPACITY_FACTOR = 19 / 16
# Up to this many rows an all-to-all is latency-bound, so extra capacity is cheaper than a second round.
_LATENCY_BOUND_ROWS = 128


def compute_capacity(assignment_count: int, shard_count: int) -> int:
    """The maximum number of assignments that a device sends to one destination in one round."""
    mean_load = assignment_count / shard_count
    capacity = max(CAPACITY_FACTOR * mean_load, min(2 * mean_load + 8, _LATENCY_BOUND_ROWS))
    return min(math.ceil(capacity), assignment_count)


class _RoundIndices(NamedTuple):
    """One all-to-all's indices, with -1 for an empty row or unsent assignment. Each destination has `capacity` rows."""

    assignment_indices: Array  # [buffer rows]: the assignment in each row of the send buffer
    buffer_indices: Array  # [tokens, top_k]: the row of each assignment in the send buffer


class _RoundResult(NamedTuple):
    """The results of one round, as pytrees."""

    returned: Any  # one row for each buffer index, returned to the source device
    weight_gradients: Any  # these stay on the experts' device and are summed over the rounds


class _ExchangePlan(NamedTuple):
    ids: Array  # [tokens, top_k], relative to the first expert of each assignment's destination
    destinations: Array  # [tokens, top_k]
    routing: Routing  # the assignments, sorted by destination
    capacity: int

    def make_round(self, round_index: Array | int) -> _RoundIndices:
        sizes = self.routing.group_sizes
        starts = jnp.cumsum(sizes, dtype=jnp.int32) - sizes
        round_start = round_index * self.capacity

        assignment_offsets = round_start + jnp.arange(self.capacity, dtype=jnp.int32)[None, :]
        assignments = jnp.take(self.routing.slot_of_row, starts[:, None] + assignment_offsets, mode="clip")
        assignment_indices = jnp.where(assignment_offsets < sizes[:, None], assignments, -1).ravel()

        row_of_slot = self.routing.row_of_slot
        buffer_offsets = row_of_slot - jnp.take(starts, self.destinations, mode="clip") - round_start
        is_sent = (row_of_slot >= 0) & (buffer_offsets >= 0) & (buffer_offsets < self.capacity)
        return _RoundIndices(
            assignment_indices, jnp.where(is_sent, self.destinations * self.capacity + buffer_offsets, -1)
        )


@dataclasses.dataclass(frozen=True)
class ExpertParallelMoe:
    """The expert-parallel MoE layer. It has the interface of `LocalMoe`, but expert ids are global."""

    local: LocalMoe
    expert_axes: tuple[str, ...]  # the mesh axes that shard the experts, major first
    exchange_axes: tuple[str, ...]  # the subset that also shards the tokens

    def forward(self, x: Array, ids: Array, weights: Array, save_pre_activation: bool) -> tuple[Array, Array | None]:
        plan = self._make_plan(ids)

        def run_round(
            current_round: _RoundIndices, save_pre_activation: bool = False
        ) -> tuple[_RoundResult, Array | None]:
            # The routing weights are applied on the source device, which sums a token's terms before rounding them.
            received_rows = self._send_rows(x, current_round)
            outputs, pre_activation = self.local.forward(
                received_rows, self._send_ids(plan, current_round), None, save_pre_activation
            )
            return _RoundResult(self._run_all_to_all(outputs), ()), pre_activation

        def combine_rows(outputs: Array, row_of_slot: Array) -> Array:
            return self.local.backend.combine(outputs, row_of_slot, weights)

        first_result, pre_activation = run_round(plan.make_round(0), save_pre_activation)
        y, _ = self._run_remaining_rounds(
            plan, first_result, lambda current_round: run_round(current_round)[0], combine_rows
        )
        return y, pre_activation

    def backward(
        self, tokens: Tokens, pre_activation: Array | None, dy: Array, needs_gradient: MoeGradients
    ) -> MoeGradients:
        plan = self._make_plan(tokens.ids)

        def run_round(current_round: _RoundIndices, saved_pre_activation: Array | None = None) -> _RoundResult:
            weights = self._run_all_to_all(take_or_zero(tokens.weights.ravel(), current_round.assignment_indices))
            received_tokens = Tokens(
                self._send_rows(tokens.x, current_round), self._send_ids(plan, current_round), weights[:, None]
            )
            gradients = self.local.backward(
                received_tokens, saved_pre_activation, self._send_rows(dy, current_round), needs_gradient
            )
            returned = jax.tree.map(self._run_all_to_all, (gradients.x, gradients.weights))
            return _RoundResult(returned, gradients.projections)

        def combine_rows(returned: tuple[Array | None, Array | None], row_of_slot: Array) -> tuple[Any, Any]:
            dx, d_weights = returned
            if dx is not None:
                dx = self.local.backend.combine(dx, row_of_slot, None)
            if d_weights is not None:
                d_weights = take_or_zero(d_weights, row_of_slot.ravel()).reshape(row_of_slot.shape)
            return dx, d_weights

        first_result = run_round(plan.make_round(0), pre_activation)
        (dx, d_weights), projections = self._run_remaining_rounds(plan, first_result, run_round, combine_rows)
        return MoeGradients(dx, d_weights, projections)

    @property
    def _is_transformable(self) -> bool:
        """Whether JAX may differentiate this computation again, which is true on the reference backend."""
        return self.local.backend is REFERENCE

    def _make_plan(self, ids: Array) -> _ExchangePlan:
        local_expert_count = self.local.down.local_expert_count
        shard_count = lax.axis_size(self.expert_axes)
        shard_indices, local_ids = jnp.divmod(ids, local_expert_count)
        should_send = (ids >= 0) & (shard_indices < shard_count)
        destinations = jnp.zeros_like(ids)
        stride = shard_count
        for axis in self.expert_axes:
            stride //= lax.axis_size(axis)
            axis_coordinate = shard_indices // stride % lax.axis_size(axis)
            if axis in self.exchange_axes:
                destinations = destinations * lax.axis_size(axis) + axis_coordinate
            else:
                # Tokens are replicated along this axis, so each device sends only to experts at its own coordinate.
                should_send &= axis_coordinate == lax.axis_index(axis)
        destinations = jnp.where(should_send, destinations, -1)
        routing = self.local.backend.route(destinations, lax.axis_size(self.exchange_axes))
        return _ExchangePlan(local_ids, destinations, routing, compute_capacity(ids.size, shard_count))

    def _run_all_to_all(self, rows: Array) -> Array:
        """The all-to-all of the send buffers. It is its own inverse."""

        def exchange_rows(rows: Array) -> Array:
            return lax.all_to_all(rows, self.exchange_axes, 0, 0, tiled=True)

        def exchange_rows_as_uint16(rows: Array) -> Array:
            return lax.bitcast_convert_type(exchange_rows(lax.bitcast_convert_type(rows, jnp.uint16)), rows.dtype)

        if rows.dtype != jnp.bfloat16 or self._is_transformable:
            return exchange_rows(rows)
        return lax.platform_dependent(
            rows, cpu=exchange_rows_as_uint16, default=exchange_rows
        )  # XLA:CPU would send bf16 as f32

    def _send_rows(self, token_rows: Array, current_round: _RoundIndices) -> Array:
        top_k = current_round.buffer_indices.shape[1]
        return self._run_all_to_all(
            self.local.backend.dispatch(token_rows, current_round.assignment_indices, top_k, None)
        )

    def _send_ids(self, plan: _ExchangePlan, current_round: _RoundIndices) -> Array:
        ids = jnp.take(plan.ids.ravel(), current_round.assignment_indices, mode="clip")
        return self._run_all_to_all(jnp.where(current_round.assignment_indices >= 0, ids, -1))[:, None]

    def _run_remaining_rounds(
        self,
        plan: _ExchangePlan,
        first_result: _RoundResult,
        run_round: Callable[[_RoundIndices], _RoundResult],
        combine_rows: Callable[[Any, Array], Any],
    ) -> tuple[Any, Any]:
        """Runs every round after the first, whose result is `first_result`.

        Returns `combine_rows(returned rows, row_of_slot)` and the summed weight gradients.
        """

        def finish_single_round() -> tuple[Any, Any]:
            return combine_rows(first_result.returned, plan.make_round(0).buffer_indices), first_result.weight_gradients

        def order_by_assignment(result: _RoundResult, current_round: _RoundIndices) -> _RoundResult:
            """Permutes the rows in `result` into assignment order, for accumulation.

            An assignment is zero in all rounds but one, so its sum is exact.
            """
            returned = jax.tree.map(
                lambda rows: take_or_zero(rows, current_round.buffer_indices.ravel()), result.returned
            )
            return _RoundResult(
                returned, jax.tree.map(lambda x: x.astype(get_accumulator_dtype(x.dtype)), result.weight_gradients)
            )

        def add_round(round_index: Array, total: _RoundResult) -> _RoundResult:
            current_round = plan.make_round(round_index)
            return jax.tree.map(jnp.add, total, order_by_assignment(run_round(current_round), current_round))

        def finish_all_rounds() -> tuple[Any, Any]:
            total = self._accumulate_rounds(
                add_round, order_by_assignment(first_result, plan.make_round(0)), round_count, max_round_count
            )
            identity_rows = jnp.arange(plan.ids.size, dtype=jnp.int32).reshape(plan.ids.shape)
            weight_gradients = jax.tree.map(
                lambda x, original: x.astype(original.dtype), total.weight_gradients, first_result.weight_gradients
            )
            return combine_rows(total.returned, jnp.where(plan.destinations >= 0, identity_rows, -1)), weight_gradients

        max_round_count = math.ceil(plan.ids.size / plan.capacity)
        if max_round_count == 1:
            return finish_single_round()
        # All devices that share a collective inside a round must run the same number of rounds.
        sharding_axes = [axis for axes in self.local.shard.axes.values() for axis in axes]
        synchronized_axes = tuple(dict.fromkeys([*self.exchange_axes, *sharding_axes]))
        max_load = lax.pmax(_reduce_max_over_vmap(plan.routing.group_sizes.max()), synchronized_axes)
        round_count = (max_load + plan.capacity - 1) // plan.capacity
        return lax.cond(round_count > 1, finish_all_rounds, finish_single_round)

    def _accumulate_rounds(
        self, add_round: Callable[[Array, Any], Any], total: Any, round_count: Array, max_round_count: int
    ) -> Any:
        if not self._is_transformable:
            return lax.fori_loop(jnp.int32(1), round_count, add_round, total)

        # JAX can transpose only a loop of a fixed length.
        @jax.checkpoint
        def run_iteration(total: Any, round_index: Array) -> tuple[Any, None]:
            return lax.cond(round_index < round_count, add_round, lambda _, total: total, round_index, total), None

        return lax.scan(run_iteration, total, jnp.arange(1, max_round_count, dtype=jnp.int32))[0]


@jax.custom_batching.custom_vmap
def _reduce_max_over_vmap(count: Array) -> Array:
    """The maximum over any enclosing `vmap`. With a batched count, `vmap` would run every possible round."""
    return count


@_reduce_max_over_vmap.def_vmap
def _reduce_batch_max(batch_size: int, is_mapped: Any, counts: Array) -> tuple[Array, bool]:
    return _reduce_max_over_vmap(jnp.max(counts, initial=0)), False
