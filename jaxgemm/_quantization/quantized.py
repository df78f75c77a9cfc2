"""`Quantized`, the public pytree for quantised weights, and its validation."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from .._dtypes import is_float, is_integer
from .block_shapes import expand_block_shape, require_unambiguous_shards, resolve_block_shape
from .blocks import QuantizationParams, count_blocks, pad_block_shape, repeat_blocks
from .formats import QUANTIZED_DTYPES, describe_value_dtypes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A weight that represents `(values - zero_points) * scales`, with one scale and zero point for each block.

    It is a pytree. `grouped_matmul`, `bmm`, `batch_fc`, `moe_mlp`, `blas.gemm` and `blas.matmul` take it as a weight,
    and dequantise it as they multiply. The scales have a gradient, unless they are e8m0; the values and zero points
    have none. `shape`, `ndim` and `dtype` are those of the values. `w.mT` swaps the last two axes, and `w[index]`
    indexes the leading ones.

    Attributes:
        values: an array of the weight's shape, in `int8`, `int4`, `uint4`, `float8_e4m3fn`, `float8_e5m2` or
            `float4_e2m1fn`.
        scales: a scalar, or an array of the rank of `values` with each axis counted in blocks, in any float type or
            `float8_e8m0fnu`.
        zero_points: None, a scalar, or an array of the shape of `scales`, in any integer or float type.
        block_shape: a block's lengths along the last axes. It is 1 along the others, and extra leading 1s are ignored,
            so it stays valid under stacking, `vmap` and `scan`. A last block may be partial. It may be None where each
            axis of the scales divides that of the values, unless a power of two gives the same number of blocks.
    """

    values: Any
    scales: Any
    zero_points: Any = None
    block_shape: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        # JAX hashes `block_shape`. The arrays are not validated here, since JAX also builds pytrees with other leaves.
        if isinstance(self.block_shape, list):
            object.__setattr__(self, "block_shape", tuple(self.block_shape))
        # NNX accepts only registered types as attributes. Flax is optional and slow to import, so do not import it.
        if register_data_type := getattr(sys.modules.get("flax.nnx"), "register_data_type", None):
            register_data_type(type(self))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def mT(self) -> "Quantized":
        if self.ndim < 2:
            raise ValueError(f"Quantized.mT: the values must have at least 2 axes, got shape {self.shape}")
        transposed = jax.tree.map(lambda array: array.swapaxes(-1, -2) if jnp.ndim(array) else array, self)
        if self.block_shape is None:
            return transposed
        *leading_lengths, block_rows, block_columns = pad_block_shape(self.block_shape, 2)
        return dataclasses.replace(transposed, block_shape=(*leading_lengths, block_columns, block_rows))

    def __getitem__(self, index: Any) -> "Quantized":
        op = "Quantized.__getitem__"
        entries = index if isinstance(index, tuple) else (index,)
        axis_count = sum(map(_count_indexed_axes, entries))
        block_shape = resolve_block_shape(op, "self", self.shape, jnp.shape(self.scales), self.block_shape)
        weight = self
        if jnp.ndim(self.scales) > 0 and any(block_length != 1 for block_length in block_shape[:axis_count]):
            if any(block_length != 1 for block_length in block_shape[max(self.ndim - 2, 0) : axis_count]):
                raise IndexError(
                    f"{op}: a matrix axis can be indexed only if its block length is 1, got an index into "
                    f"{axis_count} axes of values {self.shape} in blocks of {block_shape}"
                )
            weight = self.split_blocks(pad_block_shape(block_shape[axis_count:], self.ndim))
        indexed = jax.tree.map(lambda array: array[index] if jnp.ndim(array) else array, weight)
        return indexed if jnp.ndim(self.scales) > 0 else dataclasses.replace(indexed, block_shape=None)

    def __iter__(self) -> Iterator["Quantized"]:
        # Without `__iter__`, Python would index until an IndexError, which JAX's arrays never raise.
        return (self[index] for index in range(self.shape[0]))

    def dequantize(self, dtype: DTypeLike) -> Array:
        """The whole weight in `dtype`, computed in f32 (f64 for f64) and rounded once."""
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        if not is_float(dtype):
            raise TypeError(f"dequantize: dtype must be a float type, got {dtype}")
        return _dequantize(self, dtype)

    def split_blocks(self, block_shape: Sequence[int]) -> "Quantized":
        """Exactly the same weight in smaller blocks, with its scales and zero points repeated.

        Use it before sharding or concatenating inside a block. Each new length must divide the old one, except along
        an axis that has a single block.
        """
        op = "split_blocks"
        block_shape = tuple(block_shape) if isinstance(block_shape, list) else block_shape
        values, quantization = validate_quantized(op, "self", self)
        new_block_shape = expand_block_shape(op, "block_shape", block_shape, values.shape)
        lengths = list(zip(quantization.block_shape, new_block_shape, quantization.scales.shape, strict=True))
        if any(old_length % new_length != 0 and block_count > 1 for old_length, new_length, block_count in lengths):
            raise ValueError(
                f"{op}: block_shape must divide the current blocks {quantization.block_shape}, got {block_shape}"
            )
        repeats = [old_length // new_length for old_length, new_length, _ in lengths]
        block_counts = count_blocks(values.shape, new_block_shape)
        quantization = quantization.map_arrays(
            lambda array: jnp.broadcast_to(repeat_blocks(array, repeats, block_counts), block_counts)
        )
        return Quantized(self.values, quantization.scales, quantization.zero_points, tuple(block_shape))


def _count_indexed_axes(entry: Any) -> int:
    if entry is Ellipsis:
        raise IndexError("Quantized.__getitem__: only leading axes can be indexed, got an Ellipsis")
    if entry is None or isinstance(entry, slice):
        return int(entry is not None)
    array = entry if isinstance(entry, Array) else np.asarray(entry)
    return array.ndim if array.dtype == bool else 1


@partial(jax.jit, static_argnums=1)
def _dequantize(weight: Quantized, dtype: np.dtype) -> Array:
    values, quantization = validate_quantized("dequantize", "self", weight)
    require_unambiguous_shards("dequantize", "self", values, quantization.scales, quantization.block_shape)
    return quantization.dequantize(values, dtype)


def validate_quantized(op: str, name: str, weight: Quantized) -> tuple[Array, QuantizationParams]:
    """Validates `weight`, and returns its values and its `QuantizationParams`, with a block length for every axis.

    The arrays are returned unchanged. Under differentiation, a scan saves every array that its body computes once for
    each step, even the result of `stop_gradient`.
    """
    values = jnp.asarray(weight.values)
    scales = jnp.asarray(weight.scales)
    if values.dtype not in QUANTIZED_DTYPES:
        raise TypeError(
            f"{op}: {name}.values must be {describe_value_dtypes()}, got {values.dtype} {values.shape} "
            f"with scales {scales.shape}"
        )
    if not is_float(scales.dtype):
        raise TypeError(f"{op}: {name}.scales must have a float type, got {scales.dtype}")
    block_shape = resolve_block_shape(op, name, values.shape, scales.shape, weight.block_shape)

    zero_points = None
    if weight.zero_points is not None:
        zero_points = jnp.asarray(weight.zero_points)
        if not is_float(zero_points.dtype) and not is_integer(zero_points.dtype):
            raise TypeError(f"{op}: {name}.zero_points must have an integer or float type, got {zero_points.dtype}")
        if zero_points.shape not in (scales.shape, ()):
            raise ValueError(
                f"{op}: {name}.zero_points must be a scalar or have the shape {scales.shape} of the scales, "
                f"got {zero_points.shape}"
            )
    return values, QuantizationParams(lax.broadcast_to_rank(scales, values.ndim), zero_points, block_shape)
