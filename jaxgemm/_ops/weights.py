"""Weight arguments: an array, a `Quantized` or qwix's `QArray`, optionally with a leading layer axis."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._dtypes import FLOAT_DTYPES, is_integer
from .._numerics import Numerics
from .._quantization.block_shapes import divide_shapes, require_unambiguous_shards
from .._quantization.blocks import QuantizationParams, count_blocks, repeat_blocks
from .._quantization.quantized import Quantized, validate_quantized
from .arguments import get_static_shape, unwrap_array, validate_operand, validate_optional_operand
from .integers import get_concrete_integers, saturate_to_int32, validate_integers


def validate_weights(op: str, name: str, w: Any) -> Any:
    """Returns a `Quantized` with validated leaves, or the result of `validate_operand`."""
    w = unwrap_array(w)
    if hasattr(w, "qvalue"):
        w = _convert_qarray(op, name, w)
    if not isinstance(w, Quantized):
        return validate_operand(op, name, w)
    values = validate_operand(op, f"{name}.values", w.values)
    scales = validate_operand(op, f"{name}.scales", w.scales)
    return Quantized(values, scales, validate_optional_operand(op, f"{name}.zero_points", w.zero_points), w.block_shape)


def _convert_qarray(op: str, name: str, w: Any) -> Quantized:
    if isinstance(w.qtype, str) and w.qtype == "nf4":
        raise TypeError(f"{op}: {name} must have numeric values, got qwix's 'nf4', whose values index a lookup table")
    values, zero_points = w.qvalue, w.zero_point
    if jnp.ndim(w.scale) != jnp.ndim(values):
        return Quantized(values, w.scale, zero_points)
    # qwix's tiles divide the shape, or a PaddedQArray's padded_shape. Those static shapes are not updated when vmap,
    # scan or shard_map change the arrays, so they apply only to axes that were padded and have not been sliced.
    tiled_shape, shape = list(values.shape), list(values.shape)
    padded_shape, original_shape = getattr(w, "padded_shape", ()), getattr(w, "original_shape", ())
    for axis in range(-min(len(padded_shape), values.ndim), 0):
        if padded_shape[axis] == original_shape[axis]:
            continue
        if shape[axis] not in (padded_shape[axis], original_shape[axis]):
            raise ValueError(
                f"{op}: a padded axis of {name} cannot be sharded or sliced, got qvalue {values.shape} with "
                f"original_shape {original_shape} and padded_shape {padded_shape}"
            )
        tiled_shape[axis], shape[axis] = padded_shape[axis], original_shape[axis]
    if tuple(shape) != values.shape:
        values = values[tuple(map(slice, shape))]
    return Quantized(values, w.scale, zero_points, divide_shapes(tiled_shape, w.scale.shape))


def get_weight_shape(w: Any) -> tuple[Any, ...]:
    return get_static_shape(w.values if isinstance(w, Quantized) else w)


def validate_layer(op: str, layer: Any, name: str, stack: Any) -> Any:
    """Validates `layer` as an index into the leading axis of `stack`. A concrete index is bounds-checked."""
    if layer is None:
        return None
    layer = validate_integers(op, "layer", layer)
    index = np.asarray(layer, object) if isinstance(layer, int) else get_concrete_integers(layer)
    shape = get_weight_shape(stack)
    if not shape or not isinstance(shape[0], int):
        return layer
    is_out_of_bounds = index is not None and index.ndim == 0 and not -shape[0] <= index.item() < shape[0]
    if is_out_of_bounds or shape[0] == 0:
        raise ValueError(
            f"{op}: layer must be at least {-shape[0]} and below the {shape[0]} layers of {name} {shape}, got {layer}"
        )
    return layer


def normalize_layer_index(op: str, layer: Any, stack: Array) -> Array | None:
    """`layer` as an int32 scalar. A negative index counts from the end, as in `stack[layer]`. Runs under jit."""
    if layer is None:
        return None
    layer = jnp.asarray(layer)
    if layer.shape != ():
        raise ValueError(f"{op}: layer must be a scalar, got shape {layer.shape}")
    layer = saturate_to_int32(op, "layer", layer)
    return jnp.where(layer < 0, layer + stack.shape[0], layer)


class WeightArgument(NamedTuple):
    """A named weight argument under jit. No quantisation block spans more than one matrix."""

    name: str
    values: Array
    quantization: QuantizationParams | None = None

    @classmethod
    def from_argument(cls, op: str, name: str, w: Any, rows: Array | None = None) -> "WeightArgument":
        """With float `rows`, plain int8 weights get a scale of 1, so that the kernels read them in place."""
        if not isinstance(w, Quantized):
            w = jnp.asarray(w)
            is_int8_with_float_rows = w.dtype == jnp.int8 and rows is not None and rows.dtype in FLOAT_DTYPES
            if not is_int8_with_float_rows or w.ndim < 2 or jax.export.is_symbolic_dim(w.size):
                return cls(name, w)
            w = attach_unit_scale(w)
        values, quantization = validate_quantized(op, name, w)
        require_unambiguous_shards(op, name, values, quantization.scales, quantization.block_shape)
        return cls(name, values, _split_blocks_by_matrix(values.shape, quantization))

    def cast_operand(self, numerics: Numerics) -> Array:
        """Quantised and integer values are converted later, in the primitive, so that a scan does not save the copy."""
        return self.values if self.quantization or is_integer(self.values.dtype) else numerics.cast_operand(self.values)


def attach_unit_scale(values: Array) -> Quantized:
    block_shape = tuple(max(length, 1) for length in values.shape[-2:])
    scale_shape = (*values.shape[:-2], *count_blocks(values.shape[-2:], block_shape))
    return Quantized(values, jnp.ones(scale_shape, np.float32), None, block_shape)


def get_promotion_operands(op: str, name: str, rows: Array, *weights: WeightArgument) -> dict[str, Array]:
    """The operands that determine the compute dtype, by name. Quantised weights do not affect it."""
    quantized_names = [w.name for w in weights if w.quantization]
    if quantized_names and rows.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{op}: {name} must be bfloat16, float16, float32 or float64 with a quantised {quantized_names[0]}, "
            f"got {rows.dtype}"
        )
    return {name: rows} | {w.name: w.values for w in weights if not w.quantization}


def _split_blocks_by_matrix(shape: tuple[int, ...], quantization: QuantizationParams) -> QuantizationParams:
    """Repeats the scales and zero points of blocks that span several matrices, so that each matrix has its own."""
    leading_block_shape = quantization.block_shape[:-2]

    def repeat_for_each_matrix(block_array: Array) -> Array:
        expected_shape = (*shape[:-2], *block_array.shape[-2:])
        if block_array.shape == expected_shape:
            return block_array
        return jnp.broadcast_to(
            repeat_blocks(block_array, (*leading_block_shape, 1, 1), expected_shape), expected_shape
        )

    # The kernels take 32-bit block lengths, so each is clamped to the length of its axis.
    matrix_block_shape = [
        max(min(block_length, length), 1)
        for block_length, length in zip(quantization.block_shape[-2:], shape[-2:], strict=True)
    ]
    return quantization.map_arrays(repeat_for_each_matrix)._replace(block_shape=tuple(matrix_block_shape))
