"""The gated activation as a fused operation, on separate gate and up arrays or on one array with both."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from .._backends.protocol import Backend
from .._gate import Gate, GateLayout
from .._numerics import Implementation
from .._transforms.autodiff import GradientMask
from .._transforms.fused import Mask
from .._transforms.fused_backward import FusedWithBackward
from .._transforms.operation import make_batch_subscripts
from .._transforms.sharding.rule import PairedAxis
from .._transforms.sharding.shard import Shard


def get_paired_axis(layout: GateLayout) -> PairedAxis | None:
    """If one array contains the gate and up values, its last axis h has two entries for each result column f."""
    return PairedAxis("h", "f", is_concatenated=layout == GateLayout.HALVES) if layout.is_packed else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Swiglu(FusedWithBackward):
    gate: Gate

    @classmethod
    def create(cls, gate: Gate, implementation: Implementation, operands: Sequence[Array]) -> "Swiglu":
        layout = GateLayout.from_gate(gate, len(operands))
        rank = operands[0].ndim
        row_subscripts = make_batch_subscripts(rank - 1 if layout.is_packed else rank)
        return cls(
            name="swiglu",
            inputs=(row_subscripts + "h",) if layout.is_packed else (row_subscripts,) * len(operands),
            outputs=(row_subscripts + "f",) if layout.is_packed else (row_subscripts,),
            dtypes=(operands[0].dtype,),
            implementation=implementation,
            paired_axis=get_paired_axis(layout),
            gate=gate,
        )

    def get_row_masks(self) -> tuple[Mask, Mask]:
        return (True,) * len(self.inputs), (True,)

    def compute(self, backend: Backend, shard: Shard, *operands: Array) -> Sequence[Array]:
        return [backend.compute_activation(self.gate, operands)]

    def compute_gradients(
        self, backend: Backend, shard: Shard, needs_gradient: GradientMask, *arguments: Array
    ) -> Sequence[Array]:
        *operands, cotangent = arguments
        return backend.compute_activation_gradients(self.gate, operands, cotangent)
