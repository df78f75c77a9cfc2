"""Multiplies rows by one matrix of a stack inside a loop, without reading the other matrices."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ..._numerics import Numerics
from ..._quantization.blocks import QuantizationParams
from ..problem import Operand
from .slices import Index, can_view_as_bytes, read_at_index, read_window, view_as_bytes

# Quantised weights are dequantised in panels of result columns, with about this many elements in each.
_PANEL_ELEMENTS = 2**18
# Older XLA:CPU would repack all 4-bit values for each panel, so there they are packed once for each GEMM.
_XLA_FUSES_PACKING = jax.__version_info__ >= (0, 11, 2)


@dataclasses.dataclass(frozen=True)
class MatrixStack:
    values: Array  # [*B, G, K, N], or [*B, G, N, K] if transposed; with a layer, [*B, L, G, ...]
    transposed: bool
    layer: Array | None
    quantization: QuantizationParams | None
    packed_values: Array | None  # 4-bit values packed two to a byte, if the row length is even

    @classmethod
    def from_operand(cls, operand: Operand, transposed: bool, layer: Array | None) -> "MatrixStack":
        """Packs 4-bit values, so call it outside the loop. XLA:CPU would upcast all of them to slice them unpacked."""
        values, _, quantization = operand
        packed_values = None
        if quantization is not None and can_view_as_bytes(values):
            packed_values = view_as_bytes(values)
        return cls(values, transposed, layer, quantization, packed_values)

    @property
    def column_count(self) -> int:
        return self.values.shape[self._column_axis]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.values.shape[: -3 if self.layer is None else -4]

    def make_multiplier(
        self, group_index: Index, numerics: Numerics, accumulator_dtype: DTypeLike
    ) -> Callable[[Array], Array]:
        """Returns `rows -> rows @ matrix`. `group_index` is the batch indices followed by the group's index."""
        index = group_index if self.layer is None else (*group_index[:-1], self.layer, group_index[-1])
        contraction = (((1,), (1 if self.transposed else 0,)), ((), ()))

        def multiply_by_matrix(rows: Array, matrix: Array) -> Array:
            return lax.dot_general(
                rows.astype(numerics.dtype), matrix, contraction, numerics.precision, accumulator_dtype
            )

        quantization = self.quantization
        if quantization is None or 0 in self.values.shape:
            matrix = read_at_index(self.values, index).astype(numerics.dtype)
            return lambda rows: multiply_by_matrix(rows, matrix)

        def multiply_by_panels(rows: Array) -> Array:
            width = self._panel_width

            def compute_panel(panel_index: Array, result: Array) -> Array:
                # The last panel overlaps the previous one.
                first_column = jnp.minimum(panel_index * width, self.column_count - width)
                values, panel_quantization = self._read_panel(quantization, index, first_column, width)
                panel = multiply_by_matrix(rows, panel_quantization.dequantize(values, numerics.dtype))
                return lax.dynamic_update_slice_in_dim(result, panel, first_column, 1, allow_negative_indices=False)

            zeros = jnp.zeros((rows.shape[0], self.column_count), accumulator_dtype)
            return lax.fori_loop(jnp.int32(0), jnp.int32(-(-self.column_count // width)), compute_panel, zeros)

        return multiply_by_panels

    @property
    def _column_axis(self) -> int:
        return -2 if self.transposed else -1

    @property
    def _panel_width(self) -> int:
        """A panel's column count. It is even unless the panel is the whole matrix, to byte-align 4-bit values."""
        k = self.values.shape[-1 if self.transposed else -2]
        return min(2 * max(_PANEL_ELEMENTS // (2 * k), 1), self.column_count)

    def _read_panel(
        self, quantization: QuantizationParams, index: Index, first_column: Array, width: int
    ) -> tuple[Array, QuantizationParams]:
        """A panel may start inside a block, so its scales and zero points are gathered for each column."""
        axis = self._column_axis
        block_of_column = (first_column + jnp.arange(width, dtype=jnp.int32)) // quantization.block_shape[axis]
        column_quantization = quantization.map_arrays(
            lambda x: jnp.take(read_at_index(x, index), block_of_column, axis, mode="clip")
        )
        block_shape = (1, quantization.block_shape[1]) if self.transposed else (quantization.block_shape[0], 1)
        return self._read_values(index, first_column, width), column_quantization._replace(block_shape=block_shape)

    def _read_values(self, index: Index, first_column: Array, width: int) -> Array:
        if self.packed_values is None:
            return read_window(self.values, index, self._column_axis, first_column, width)
        columns_per_byte = 1 if self.transposed else 2

        def read_packed(packed_values: Array, first_column: Array) -> Array:
            return read_window(
                packed_values, index, self._column_axis, first_column // columns_per_byte, width // columns_per_byte
            )

        def read_packed_on_cpu(packed_values: Array, first_column: Array) -> Array:
            if not _XLA_FUSES_PACKING:
                return read_packed(packed_values, first_column)
            # XLA:CPU copies every matrix to compute `packed_values`. The barrier makes the bitcast depend on the loop
            # index, so that it fuses with the slice.
            values, first_column = lax.optimization_barrier((self.values, first_column))
            return read_packed(view_as_bytes(values), first_column)

        panel = lax.platform_dependent(self.packed_values, first_column, cpu=read_packed_on_cpu, default=read_packed)
        return lax.collapse(lax.bitcast_convert_type(panel, self.values.dtype), 1)
