"""The MoE layer's forward and backward pass, for tokens and experts that are on one device."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._backends.problem import Operand
from ..._backends.protocol import Backend, ExpertGradients, Experts, GatherGemm, MoeSteps, Routing, Rows, WgradRequest
from ..._backends.reference.routing import permute_to_assignments, permute_to_rows
from ..._dtypes import get_accumulator_dtype, get_f32_range_dtype
from ..._gate import Gate, GateLayout
from ..._numerics import Numerics
from ..._transforms.sharding.shard import Shard
from ..scale_gradient import compute_scale_gradient
from .tensor_parallel_steps import TensorParallelSteps
from .unfused_steps import UnfusedSteps


class Tokens(NamedTuple):
    x: Array  # [tokens, D]
    ids: Array  # [tokens, top_k]
    weights: Array  # [tokens, top_k], in the accumulator dtype; arbitrary where the expert is not local


class MoeGradients(NamedTuple):
    """Gradient arrays, with None for those that are not needed, or a boolean mask of the needed ones."""

    x: Any
    weights: Any
    projections: tuple[ExpertGradients, ...]  # the one or two up-projections, then the down-projection


@dataclasses.dataclass(frozen=True)
class LocalMoe:
    backend: Backend
    shard: Shard
    gate: Gate
    numerics: Numerics
    up: tuple[Experts, ...]  # the gate and up weights, or one projection
    down: Experts

    def forward(
        self, x: Array, ids: Array, weights: Array | None, save_pre_activation: bool
    ) -> tuple[Array, Array | None]:
        """Returns the result, whose dtype may be wider than `x`'s, and optionally each assignment's pre-activation."""
        routing, steps = self._route(ids)
        activation, pre_activation = self._run_gate(steps, x, save_pre_activation)
        outputs = steps.compute_m_grouped(Rows(activation), self.down, self._intermediate_dtype, self.numerics)
        return self.backend.combine(outputs, routing.row_of_slot, weights), pre_activation

    def backward(
        self, tokens: Tokens, pre_activation: Array | None, dy: Array, needs_gradient: MoeGradients
    ) -> MoeGradients:
        """The gradients that `needs_gradient` selects. Recomputes the pre-activation if `pre_activation` is None."""
        routing, steps = self._route(tokens.ids)
        if pre_activation is None:
            _, pre_activation = self._run_gate(steps, tokens.x, save_pre_activation=True)
            assert pre_activation is not None
        *needs_up, needs_down = needs_gradient.projections
        is_local = (tokens.ids >= 0) & (tokens.ids < self.down.local_expert_count)
        weights = jnp.where(is_local, tokens.weights, 0)

        down = self.down
        hidden_width = down.transpose().width
        dy = dy.astype(self.numerics.dtype)
        dy_gemms = [GatherGemm("gate_backward", hidden_width, down.value_bits, not down.transposed)]
        if needs_down.matrices:
            dy_gemms.append(GatherGemm("wgrad", hidden_width, 8 * dy.dtype.itemsize, not down.transposed))
        dy_rows = steps.prepare_tokens(dy, dy_gemms)
        gate_gradients = steps.compute_gate_backward(dy_rows, down, pre_activation, weights)
        up_cotangents = [steps.make_gradient_operand(cotangent) for cotangent in gate_gradients.pre_activation]

        def compute_dx() -> Array:
            terms = []
            for experts, cotangent in zip(self.up, up_cotangents, strict=True):
                rows = steps.compute_m_grouped(cotangent, experts.transpose(), self._intermediate_dtype, self.numerics)
                scales = (
                    None
                    if cotangent.scales is None
                    else permute_to_assignments(cotangent.scales, routing).reshape(is_local.shape)
                )
                terms.append(self.backend.combine(rows, routing.row_of_slot, scales))
            return sum(terms[1:], terms[0])

        def compute_d_weights() -> Array:
            d_weights = gate_gradients.weights
            if self.down.bias is not None:
                # Unlike a gather of the biases, a GEMM has a derivative that needs no atomics.
                biases = Experts(Operand(self.down.bias[..., None, :]), None, transposed=True, layer=self.down.layer)
                bias_dots = steps.compute_m_grouped(
                    dy_rows, biases, d_weights.dtype, self.numerics.with_highest_precision()
                )
                d_weights = d_weights + permute_to_assignments(bias_dots, routing).reshape(d_weights.shape)
            return jnp.where(is_local, d_weights, 0)

        def compute_wgrad(
            experts: Experts,
            inputs: Rows,
            cotangent: Rows,
            needs_projection: ExpertGradients,
            row_weights: Array | None,
        ) -> ExpertGradients:
            values, _, quantization = experts.matrices
            dtype = values.dtype if needs_projection.matrices and quantization is None else None
            request = WgradRequest(inputs, cotangent, experts.transposed, dtype, needs_projection.bias, row_weights)
            gradients = steps.compute_wgrad(request)
            if quantization is None or not needs_projection.matrices:
                return gradients
            lhs, rhs = (cotangent, inputs) if experts.transposed else (inputs, cotangent)

            def compute_wgrad_tile(start: Array, row_count: int) -> Array:
                columns = lhs._replace(array=lax.dynamic_slice_in_dim(lhs.array, start, row_count, 1))
                return steps.compute_k_grouped(columns, rhs, get_accumulator_dtype(dy.dtype), self.numerics)

            _, zero_points, block_shape = quantization
            d_scales = compute_scale_gradient(values, zero_points, block_shape, experts.layer, compute_wgrad_tile)
            return gradients._replace(matrices=d_scales)

        x_gemms = [
            GatherGemm("wgrad", experts.width, 8 * dy.dtype.itemsize, experts.transposed)
            for experts, needs_projection in zip(self.up, needs_up, strict=True)
            if needs_projection.matrices
        ]
        x_rows = steps.prepare_tokens(tokens.x, x_gemms, after=gate_gradients.weights)
        d_up = [
            compute_wgrad(experts, x_rows, cotangent, needs_projection, None)
            for experts, cotangent, needs_projection in zip(self.up, up_cotangents, needs_up, strict=True)
        ]
        row_weights = permute_to_rows(weights.ravel(), routing) if needs_down.bias else None
        d_down = compute_wgrad(
            down, steps.make_gradient_operand(gate_gradients.scaled_activation), dy_rows, needs_down, row_weights
        )
        if needs_down.bias:
            d_down = d_down._replace(bias=self.shard.keep_on_first_shard(d_down.bias, "f"))
        return MoeGradients(
            x=compute_dx() if needs_gradient.x else None,
            weights=compute_d_weights() if needs_gradient.weights else None,
            projections=(*d_up, d_down),
        )

    def _run_gate(self, steps: MoeSteps, x: Array, save_pre_activation: bool) -> tuple[Array, Array | None]:
        first_up_projection = self.up[0]
        gemm = GatherGemm(
            "gate",
            len(self.up) * first_up_projection.width,
            first_up_projection.value_bits,
            first_up_projection.transposed,
        )
        return steps.compute_gate(steps.prepare_tokens(x, [gemm]), self.up, save_pre_activation)

    @property
    def _intermediate_dtype(self) -> np.dtype:
        """The dtype of intermediates whose magnitude differs from the result's by a routing weight."""
        return get_f32_range_dtype(self.numerics.dtype)

    def _route(self, ids: Array) -> tuple[Routing, MoeSteps]:
        routing = self.backend.route(ids, self.down.local_expert_count)
        layout = GateLayout.from_gate(self.gate, len(self.up))
        fused_steps = self.backend.make_fused_steps(routing, self.gate, layout, self.numerics)
        steps = fused_steps or UnfusedSteps(routing, self.gate, layout, self.numerics)
        if self.shard.has_unaligned_halves:
            steps = TensorParallelSteps(steps, self.backend, routing, self.gate, self.numerics, self.shard.axes["f"])
        return routing, steps
