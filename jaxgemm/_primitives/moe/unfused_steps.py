"""The MoE layer's steps as grouped GEMMs and jnp operations. Unlike the fused steps, JAX can transform these."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._backends.protocol import Experts, GateGradients, MoeSteps, Routing, Rows
from ..._backends.reference.activation import compute_activation
from ..._backends.reference.gate_backward import compute_gate_gradients
from ..._backends.reference.routing import dispatch, permute_to_assignments
from ..._dtypes import get_f32_range_dtype
from ..._gate import Gate, GateLayout
from ..._numerics import Numerics
from ..gemm.operands import GemmOperands, make_grouped_subscripts
from ..gemm.primitive import Gemm


@dataclasses.dataclass(frozen=True)
class UnfusedSteps(MoeSteps):
    routing: Routing
    gate: Gate
    layout: GateLayout
    numerics: Numerics

    def compute_gate(self, x: Rows, up: Sequence[Experts], save_pre_activation: bool) -> tuple[Array, Array | None]:
        rows = Rows(self._gather_rows(x))
        inputs = [self.compute_m_grouped(rows, experts, x.array.dtype, self.numerics) for experts in up]
        activation = compute_activation(self.gate, inputs)
        return activation, permute_to_assignments(
            jnp.concatenate(inputs, 1), self.routing
        ) if save_pre_activation else None

    def compute_gate_backward(self, dy: Rows, down: Experts, pre_activation: Array, weights: Array) -> GateGradients:
        d_activation = self.compute_m_grouped(dy, down.transpose(), get_f32_range_dtype(dy.array.dtype), self.numerics)
        return compute_gate_gradients(self.gate, self.layout, self.routing, d_activation, pre_activation, weights)

    def compute_m_grouped(self, rows: Rows, experts: Experts, dtype: np.dtype, numerics: Numerics) -> Array:
        operands = self._make_grouped_operands(self._gather_rows(rows), experts.matrices.array)
        operands = operands._replace(bias=experts.bias, layer=experts.layer)
        subscripts, out = make_grouped_subscripts(operands, transpose_rhs=experts.transposed)
        op = Gemm.create("moe_mlp", subscripts, out, numerics, dtype, experts.local_expert_count)
        op, operands = op.attach_quantization(operands, experts.matrices.quantization)
        return op.primal(*operands.to_tuple())

    def compute_k_grouped(self, a: Rows, b: Rows, dtype: np.dtype, numerics: Numerics) -> Array:
        operands = self._make_grouped_operands(self._gather_rows(a), self._gather_rows(b))
        subscripts, out = make_grouped_subscripts(operands, transpose_lhs=True)
        op = Gemm.create("moe_mlp", subscripts, out, numerics, dtype, self.routing.group_sizes.size)
        return op.primal(*operands.to_tuple())

    def _gather_rows(self, rows: Rows) -> Array:
        if not rows.by_token:
            return rows.array
        top_k = self.routing.row_of_slot.shape[1]
        return dispatch(rows.array, self.routing.mask_padding_rows(), top_k, None)

    def _make_grouped_operands(self, a: Array, b: Array) -> GemmOperands:
        return GemmOperands(a, b, self.routing.group_sizes, jnp.int32(0))
