"""The MoE layer's steps on a GPU: the choice to sort or gather rows, f16 row scaling, and the fused bias gradient."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from ..._numerics import Numerics
from ..protocol import ExpertGradients, Experts, GateGradients, GatherGemm, Rows, WgradRequest
from ..reference.gate_backward import compute_gate_gradients
from .moe_steps import FusedSteps
from .row_scaling import scale_to_f16, split_row_scales

# A KernelChoice can force one of `_TOKEN_ROWS_MODES` under this signature, for tests and benchmarks.
TOKEN_ROWS_SIGNATURE = "token_rows"
_TOKEN_ROWS_MODES = ("sorted", "gathered")

# The number of 16-bit terms whose sum represents the 24-bit significand of an f32.
_ROW_WEIGHT_TERM_COUNT = 3


@dataclasses.dataclass(frozen=True)
class CudaSteps(FusedSteps):
    def prepare_tokens(self, tokens: Array, gemms: Sequence[GatherGemm], after: Array | None = None) -> Rows:
        if self._should_scale_to_f16:
            gemms = [gemm for gemm in gemms if gemm.kind != "wgrad"]  # `compute_k_grouped` sorts and scales its rows
        if not gemms or not self._should_sort_rows(tokens, gemms):
            return Rows(tokens, by_token=True)
        row_of_slot = self.routing.row_of_slot
        if after is not None:
            # Otherwise XLA would keep the forward pass's sorted rows until the backward pass.
            row_of_slot, _ = lax.optimization_barrier((row_of_slot, after))
        return self._scatter_rows(tokens, row_of_slot, None)

    def compute_gate_backward(self, dy: Rows, down: Experts, pre_activation: Array, weights: Array) -> GateGradients:
        if not self._should_scale_to_f16:
            return super().compute_gate_backward(dy, down, pre_activation, weights)
        # A row's scale depends on all of its columns, so it cannot be computed in one tile's epilogue.
        d_activation = self.compute_m_grouped(dy, down.transpose(), np.dtype(np.float32), self.numerics)
        return compute_gate_gradients(self.gate, self.layout, self.routing, d_activation, pre_activation, weights)

    def make_gradient_operand(self, rows: Array) -> Rows:
        return scale_to_f16(rows) if self._should_scale_to_f16 else Rows(rows)

    def compute_k_grouped(self, a: Rows, b: Rows, dtype: np.dtype, numerics: Numerics) -> Array:
        row_scales = b.scales if a.scales is None else a.scales
        if row_scales is None:
            return super().compute_k_grouped(a, b, dtype, numerics)
        unscaled_operand = a if a.scales is None else b
        token_of_row = self.routing.token_of_row
        row_factors, group_scales = split_row_scales(
            row_scales, unscaled_operand, token_of_row, self.routing.group_sizes
        )
        if unscaled_operand.by_token:
            scaled_operand = self._scatter_rows(unscaled_operand.array, self.routing.row_of_slot, row_factors)
        else:
            scaled_operand = Rows(
                (unscaled_operand.array.astype(row_factors.dtype) * row_factors[:, None]).astype(
                    unscaled_operand.array.dtype
                )
            )
        operands = (scaled_operand, b) if unscaled_operand is a else (a, scaled_operand)
        return self._call_wgrad(*operands, dtype, group_scales=group_scales)[0]

    def compute_wgrad(self, request: WgradRequest) -> ExpertGradients:
        inputs, cotangent, transposed, dtype, _, row_weights = request
        is_16_bit = cotangent.array.dtype.itemsize == 2
        if not request.needs_bias or not is_16_bit:
            return super().compute_wgrad(request)

        terms = self._split_row_weights(row_weights, cotangent.array.dtype)
        if dtype is None or self._should_scale_to_f16 or inputs.array.dtype != cotangent.array.dtype:
            matrices = super().compute_wgrad(request._replace(needs_bias=False)).matrices
            bias_terms = self.compute_k_grouped(terms, cotangent, np.dtype(np.float32), self.numerics)
        else:
            operands = (cotangent, inputs) if transposed else (inputs, cotangent)
            matrices, bias_terms = self._call_wgrad(
                *operands, dtype, row_weights=terms.array, is_cotangent_a=transposed
            )
            bias_terms = bias_terms.mT if transposed else bias_terms
        # Without row weights only the first term is used: the zero terms would turn an infinite cotangent into NaN.
        return ExpertGradients(matrices, bias_terms[:, : 1 if row_weights is None else _ROW_WEIGHT_TERM_COUNT].sum(1))

    @property
    def _should_scale_to_f16(self) -> bool:
        """f16 has the same mantissa width as TF32, so only `Precision.HIGHEST` needs the f32 kernels."""
        return self.numerics.dtype == jnp.float16 and self.numerics.precision != lax.Precision.HIGHEST

    def _should_sort_rows(self, tokens: Array, gemms: Sequence[GatherGemm]) -> bool:
        """Whether to write the sorted rows to memory once, instead of gathering them in each GEMM."""
        forced_mode = self.numerics.kernel_choice.get_forced_config(TOKEN_ROWS_SIGNATURE)
        if forced_mode:
            if forced_mode not in _TOKEN_ROWS_MODES:
                raise ValueError(
                    f"{TOKEN_ROWS_SIGNATURE} is forced to {forced_mode!r}, expected one of {_TOKEN_ROWS_MODES}"
                )
            return forced_mode == "sorted"
        extents = [self.routing.token_of_row.size, tokens.shape[1], *(gemm.width for gemm in gemms)]
        group_count = self.routing.group_sizes.size
        if self.numerics.batch_invariant and any(gemm.weight_bits != 16 for gemm in gemms):
            return True  # a gather selects another kernel for these weights, so the mode must not depend on M
        if any(map(jax.export.is_symbolic_dim, (*extents, group_count))):
            return False
        row_count, token_width, *_ = extents
        return self.library.module.should_sort_rows(row_count, token_width, group_count, tokens.dtype.itemsize, gemms)

    def _scatter_rows(self, tokens: Array, row_of_slot: Array, row_factors: Array | None) -> Rows:
        """Writes `tokens[token_of_row[r]] * row_factors[r]` to each valid row r."""
        rows_type = self._make_row_type(tokens.shape[1], tokens.dtype)
        return Rows(self.library.call("scatter_rows", [tokens, row_of_slot, row_factors], [rows_type])[0])

    def _split_row_weights(self, row_weights: Array | None, dtype: np.dtype) -> Rows:
        """A `dtype` matrix whose leading columns sum to the f32 `row_weights`, or ones if `row_weights` is None."""
        shape = (self.routing.token_of_row.size, self.library.module.row_weight_columns)
        if row_weights is None:
            return Rows(jnp.ones(shape, dtype))
        mantissa_bits = jnp.finfo(dtype).nmant
        terms = []
        for _ in range(_ROW_WEIGHT_TERM_COUNT):
            terms.append(lax.reduce_precision(row_weights, exponent_bits=8, mantissa_bits=mantissa_bits))
            row_weights = row_weights - terms[-1]
        columns = jnp.pad(jnp.stack(terms, 1), [(0, 0), (0, shape[1] - _ROW_WEIGHT_TERM_COUNT)])
        return scale_to_f16(columns) if dtype == jnp.float16 else Rows(columns.astype(dtype))

    def _call_wgrad(
        self,
        a: Rows,
        b: Rows,
        dtype: np.dtype,
        group_scales: Array | None = None,
        row_weights: Array | None = None,
        is_cotangent_a: bool = False,
    ) -> tuple[Array, Array]:
        """`a.T @ b` for each group, and the terms of the bias gradient. See `WgradEpilogue` in ffi/problem/."""
        call = self._make_k_grouped_call(a, b, self.numerics)
        group_count, m, n = self.routing.group_sizes.size, a.array.shape[1], b.array.shape[1]
        bias_type = None
        if row_weights is not None:
            bias_shape = (m, row_weights.shape[1]) if is_cotangent_a else (row_weights.shape[1], n)
            bias_type = ShapeDtypeStruct((group_count, *bias_shape), np.float32)
        result, bias_terms = call.emit_custom_call(
            "wgrad",
            ShapeDtypeStruct((group_count, m, n), call.get_output_dtype(dtype)),
            extra_result_types=[bias_type],
            extra_operands=[group_scales, row_weights],
            is_cotangent_a=is_cotangent_a,
        )
        return result.astype(dtype), bias_terms
