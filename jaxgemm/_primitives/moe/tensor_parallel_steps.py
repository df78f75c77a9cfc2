"""The MoE layer's steps on a tensor-parallel shard of [gate | up] weights, without moving the weights.

Each shard projects onto its own columns. The pre-activation is then exchanged, so that each shard has matching gate and
up columns.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jax import Array

from ..._backends.protocol import (
    Backend,
    ExpertGradients,
    Experts,
    GateGradients,
    GatherGemm,
    MoeSteps,
    Routing,
    Rows,
    WgradRequest,
)
from ..._backends.reference.routing import permute_to_assignments
from ..._gate import Gate
from ..._numerics import Numerics
from ..._transforms.sharding.halves import exchange_halves


@dataclasses.dataclass(frozen=True)
class TensorParallelSteps(MoeSteps):
    aligned_steps: MoeSteps  # the steps for a shard with matching gate and up columns
    backend: Backend
    routing: Routing
    gate: Gate
    numerics: Numerics
    mesh_axes: tuple[str, ...]

    def prepare_tokens(self, tokens: Array, gemms: Sequence[GatherGemm], after: Array | None = None) -> Rows:
        return self.aligned_steps.prepare_tokens(tokens, gemms, after)

    def make_gradient_operand(self, rows: Array) -> Rows:
        return self.aligned_steps.make_gradient_operand(rows)

    def compute_gate(self, x: Rows, up: Sequence[Experts], save_pre_activation: bool) -> tuple[Array, Array | None]:
        pre_activation = self.compute_m_grouped(x, up[0], x.array.dtype, self.numerics)
        activation = self.backend.compute_activation(self.gate, [exchange_halves(pre_activation, 1, self.mesh_axes)])
        return activation, permute_to_assignments(pre_activation, self.routing) if save_pre_activation else None

    def compute_gate_backward(self, dy: Rows, down: Experts, pre_activation: Array, weights: Array) -> GateGradients:
        gradients = self.aligned_steps.compute_gate_backward(
            dy, down, exchange_halves(pre_activation, 1, self.mesh_axes), weights
        )
        unaligned_gradient = exchange_halves(gradients.pre_activation[0], 1, self.mesh_axes, inverse=True)
        return gradients._replace(pre_activation=[unaligned_gradient])

    def compute_m_grouped(self, rows: Rows, experts: Experts, dtype: np.dtype, numerics: Numerics) -> Array:
        return self.aligned_steps.compute_m_grouped(rows, experts, dtype, numerics)

    def compute_k_grouped(self, a: Rows, b: Rows, dtype: np.dtype, numerics: Numerics) -> Array:
        return self.aligned_steps.compute_k_grouped(a, b, dtype, numerics)

    def compute_wgrad(self, request: WgradRequest) -> ExpertGradients:
        return self.aligned_steps.compute_wgrad(request)
