"""The MoE layer's steps on kernels that gather their input rows and apply the activation in their epilogue."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from ..._dtypes import get_accumulator_dtype, get_f32_range_dtype
from ..._gate import Gate, GateLayout
from ..._numerics import Numerics
from ..problem import Operand
from ..protocol import Experts, GateGradients, MoeSteps, Routing, Rows
from .activation import make_gate_attributes
from .gemm import GemmCall, WeightBuffers
from .library import KernelLibrary


@dataclasses.dataclass(frozen=True)
class FusedSteps(MoeSteps):
    library: KernelLibrary
    routing: Routing
    gate: Gate
    layout: GateLayout
    numerics: Numerics

    def compute_gate(self, x: Rows, up: Sequence[Experts], save_pre_activation: bool) -> tuple[Array, Array | None]:
        call, *up_calls = (
            self._make_m_grouped_call(x, experts, zero_padding_rows=save_pre_activation) for experts in up
        )
        up_buffers = up_calls[0].get_weight_buffers() if up_calls else WeightBuffers()
        activation, pre_activation = call.emit_custom_call(
            "gated_product",
            self._make_row_type(self.layout.get_output_width(up[0].width), x.array.dtype),
            extra_result_types=[
                self._make_row_type(len(up) * up[0].width, x.array.dtype) if save_pre_activation else None
            ],
            extra_operands=[self.routing.slot_of_row, *up_buffers],
            **make_gate_attributes(self.gate, self.layout),
        )
        return activation, pre_activation if save_pre_activation else None

    def compute_gate_backward(self, dy: Rows, down: Experts, pre_activation: Array, weights: Array) -> GateGradients:
        dtype = get_f32_range_dtype(dy.array.dtype)
        transposed_down = down.transpose()
        subtile_count = -(-transposed_down.width // self.library.module.strip_columns)
        projection_count = self.layout.array_count
        gradient_type = self._make_row_type(pre_activation.shape[1] // projection_count, dtype)
        call = self._make_m_grouped_call(dy._replace(array=dy.array.astype(dtype)), transposed_down)
        *d_pre_activation, scaled_activation, d_weight_partials = call.emit_custom_call(
            "gated_product_backward",
            gradient_type,
            extra_result_types=[
                gradient_type if projection_count == 2 else None,
                self._make_row_type(transposed_down.width, dtype),
                self._make_row_type(subtile_count, get_accumulator_dtype(dtype)),
            ],
            extra_operands=[self.routing.slot_of_row, pre_activation.astype(dtype), weights],
            **make_gate_attributes(self.gate, self.layout),
        )
        d_weights = jnp.sum(d_weight_partials, 1).reshape(weights.shape)
        return GateGradients(d_pre_activation[:projection_count], scaled_activation, d_weights)

    def compute_m_grouped(self, rows: Rows, experts: Experts, dtype: np.dtype, numerics: Numerics) -> Array:
        call = dataclasses.replace(self._make_m_grouped_call(rows, experts), numerics=numerics)
        return call.compute_result((self.routing.slot_of_row.size, experts.width), dtype)

    def compute_k_grouped(self, a: Rows, b: Rows, dtype: np.dtype, numerics: Numerics) -> Array:
        shape = (self.routing.group_sizes.size, a.array.shape[1], b.array.shape[1])
        return self._make_k_grouped_call(a, b, numerics).compute_result(shape, dtype)

    def _make_k_grouped_call(self, a: Rows, b: Rows, numerics: Numerics) -> GemmCall:
        return GemmCall(
            self.library,
            Operand(a.array),
            Operand(b.array),
            numerics,
            sizes=self.routing.group_sizes,
            gather=self.routing.token_of_row if a.by_token or b.by_token else None,
            gather_b=b.by_token,
            transpose_a=True,
        )

    def _make_m_grouped_call(self, rows: Rows, experts: Experts, zero_padding_rows: bool = False) -> GemmCall:
        return GemmCall(
            self.library,
            Operand(rows.array),
            experts.matrices,
            self.numerics,
            sizes=self.routing.group_sizes,
            bias=experts.bias,
            layer=experts.layer,
            gather=self.routing.token_of_row if rows.by_token else None,
            transpose_b=experts.transposed,
            zero_padding_rows=zero_padding_rows,
        )

    def _make_row_type(self, width: int, dtype: np.dtype) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((self.routing.slot_of_row.size, width), dtype)
