"""The backend of the compiled kernels. The CPU and CUDA libraries implement the same custom calls."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from ..._gate import Gate, GateLayout
from ..._numerics import Numerics
from ..problem import GemmProblem
from ..protocol import MoeSteps, Routing
from .activation import compute_activation, compute_activation_gradients
from .cuda_moe_steps import CudaSteps
from .gemm import compute_gemm
from .library import KernelLibrary
from .moe_steps import FusedSteps
from .routing import combine, dispatch, route


@dataclasses.dataclass(frozen=True)
class KernelBackend:
    library: KernelLibrary

    def compute_gemm(self, problem: GemmProblem) -> Array:
        return compute_gemm(self.library, problem)

    def compute_activation(self, gate: Gate, inputs: Sequence[Array]) -> Array:
        return compute_activation(self.library, gate, inputs)

    def compute_activation_gradients(self, gate: Gate, inputs: Sequence[Array], cotangent: Array) -> Sequence[Array]:
        return compute_activation_gradients(self.library, gate, inputs, cotangent)

    def route(self, expert_ids: Array, expert_count: int) -> Routing:
        return route(self.library, expert_ids, expert_count)

    def dispatch(self, x: Array, slot_of_row: Array, top_k: int, weights: Array | None) -> Array:
        return dispatch(self.library, x, slot_of_row, top_k, weights)

    def combine(self, rows: Array, row_of_slot: Array, weights: Array | None) -> Array:
        return combine(self.library, rows, row_of_slot, weights)

    def make_fused_steps(self, routing: Routing, gate: Gate, layout: GateLayout, numerics: Numerics) -> MoeSteps:
        steps_type = CudaSteps if self.library.name == "cuda" else FusedSteps
        return steps_type(self.library, routing, gate, layout, numerics)
