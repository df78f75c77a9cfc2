"""Route, dispatch and combine as fused operations. The sort is over all tokens, so only D can be sharded.

Their subscripts are j (top_k), m (rows), n (model width) and s (experts).
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._backends.protocol import Backend
from .._backends.reference.routing import take_or_zero
from .._dtypes import get_accumulator_dtype
from .._numerics import Implementation
from .._transforms.autodiff import GradientMask
from .._transforms.fused import FusedOperation, Mask
from .._transforms.fused_backward import FusedWithBackward
from .._transforms.limits import require_index_range
from .._transforms.operation import make_batch_subscripts
from .._transforms.sharding.rule import Placement
from .._transforms.sharding.shard import Shard


def flatten_tokens(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _make_replicated_placement(subscripts: str) -> Placement:
    return tuple((subscript, ()) for subscript in subscripts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Route(FusedOperation):
    """Computes `group_sizes`, `slot_of_row` and `row_of_slot` from the expert ids."""

    @classmethod
    def create(cls, ids_shape: Sequence[int], expert_count: int, implementation: Implementation) -> "Route":
        token_subscripts = make_batch_subscripts(len(ids_shape) - 1)
        return cls(
            name="route",
            inputs=(token_subscripts + "j",),
            outputs=("s", "m", token_subscripts + "j"),
            dtypes=(np.dtype(np.int32),) * 3,
            implementation=implementation,
            known_lengths=(("s", expert_count), ("m", math.prod(ids_shape))),
            placement=_make_replicated_placement(token_subscripts + "m"),
            replicated_subscripts="sj",
        )

    def check_limits(self, lengths: dict[str, int]) -> None:
        require_index_range(self.name, "the number of expert_ids", lengths["m"])
        require_index_range(self.name, "num_experts", lengths["s"])

    def compute(self, backend: Backend, shard: Shard, *operands: Array) -> Sequence[Array]:
        (ids,) = operands
        routing = backend.route(flatten_tokens(ids), self.get_lengths(operands)["s"])
        return [routing.group_sizes, routing.mask_padding_rows(), routing.row_of_slot.reshape(ids.shape)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dispatch(FusedWithBackward):
    """Copies each token to its rows. Its operands are the tokens, `slot_of_row` and `row_of_slot`."""

    @classmethod
    def create(cls, token_rank: int, dtype: np.dtype, implementation: Implementation) -> "Dispatch":
        token_subscripts = make_batch_subscripts(token_rank)
        return cls(
            name="dispatch",
            inputs=(token_subscripts + "n", "m", token_subscripts + "j"),
            outputs=("mn",),
            dtypes=(dtype,),
            implementation=implementation,
            placement=_make_replicated_placement(token_subscripts + "m"),
            replicated_subscripts="j",
        )

    def is_linear_in(self, mask: Mask) -> bool:
        return True

    def compute(self, backend: Backend, shard: Shard, *operands: Array) -> Sequence[Array]:
        x, slot_of_row, row_of_slot = operands
        return [backend.dispatch(flatten_tokens(x), slot_of_row, row_of_slot.shape[-1], None)]

    def compute_gradients(
        self, backend: Backend, shard: Shard, needs_gradient: GradientMask, *arguments: Array
    ) -> Sequence[Array | None]:
        x, _, row_of_slot, cotangent = arguments
        return [backend.combine(cotangent, flatten_tokens(row_of_slot), None).reshape(x.shape), None, None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Combine(FusedWithBackward):
    """Sums each token's rows. Its operands are the rows, `slot_of_row`, `row_of_slot` and optional routing weights."""

    @classmethod
    def create(cls, token_rank: int, has_weights: bool, dtype: np.dtype, implementation: Implementation) -> "Combine":
        token_subscripts = make_batch_subscripts(token_rank)
        weight_subscripts = [token_subscripts + "j"] if has_weights else []
        return cls(
            name="combine",
            inputs=("mn", "m", token_subscripts + "j", *weight_subscripts),
            outputs=(token_subscripts + "n",),
            dtypes=(dtype,),
            implementation=implementation,
            placement=_make_replicated_placement(token_subscripts + "m"),
            replicated_subscripts="j",
        )

    def compute(self, backend: Backend, shard: Shard, *operands: Array) -> Sequence[Array]:
        rows, _, row_of_slot, *optional_weights = operands
        weights = (
            flatten_tokens(optional_weights[0]).astype(get_accumulator_dtype(rows.dtype)) if optional_weights else None
        )
        y = backend.combine(rows, flatten_tokens(row_of_slot), weights)
        return [y.reshape(*row_of_slot.shape[:-1], rows.shape[1])]

    def compute_gradients(
        self, backend: Backend, shard: Shard, needs_gradient: GradientMask, *arguments: Array
    ) -> Sequence[Array | None]:
        rows, slot_of_row, row_of_slot, *optional_weights, cotangent = arguments
        dy = flatten_tokens(cotangent)
        top_k = row_of_slot.shape[-1]
        dy_rows = backend.dispatch(dy, slot_of_row, top_k, None)
        if not optional_weights:
            return [dy_rows, None, None]

        (weights,) = optional_weights
        accumulator_dtype = get_accumulator_dtype(rows.dtype)
        row_weights = take_or_zero(weights.ravel().astype(accumulator_dtype), slot_of_row)
        d_rows = backend.dispatch(dy, slot_of_row, top_k, row_weights)
        # Padding rows are zeroed first, so that a NaN in one cannot reach a higher derivative.
        valid_rows = jnp.where(slot_of_row[:, None] >= 0, rows, 0)
        d_row_weights = jnp.sum(valid_rows.astype(accumulator_dtype) * dy_rows.astype(accumulator_dtype), 1)
        d_weights = take_or_zero(d_row_weights, row_of_slot.ravel()).reshape(weights.shape)
        return [d_rows, None, None, d_weights.astype(weights.dtype)]
