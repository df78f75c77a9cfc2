"""Rounds float weights to a `Quantized`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._dtypes import is_float
from .block_shapes import expand_block_shape
from .blocks import QuantizationParams, count_blocks, repeat_blocks
from .formats import FORMATS, QuantizedFormat, describe_value_dtypes
from .quantized import Quantized


def quantize(w: ArrayLike, dtype: DTypeLike, block_shape: Sequence[int]) -> Quantized:
    """Rounds a weight to the nearest values of `dtype`, with a scale for each block.

    With `q = quantize(w, ...)`, `w` is approximately `(q.values - q.zero_points) * q.scales`, block by block. In 8
    bits, a block's scale is `jnp.abs(block).max()` divided by the largest value of `dtype`. In 4 bits, each block takes
    the candidate scale with the least squared error, which is negative for about half of the `int4` and `uint4` blocks.

    The scales are f32, or powers of two in e8m0 for `float4_e2m1fn`, which is MXFP4 for blocks of 32. `uint4` gets zero
    points of 8. A block of zeros gives zeros, and a block with NaN or Inf gives NaN.

    Differentiating it with respect to w raises: use `fake_quantize`.

    Args:
        w: floats, of any rank.
        dtype: a dtype of `Quantized.values`.
        block_shape: as in `Quantized`. For a weight [..., K, N], `(32, 1)` gives one scale for each 32 elements along
            K, and `(K, 1)` one for each output column.
    """
    return _quantize(w, *_validate_format("quantize", dtype, block_shape))


def fake_quantize(w: ArrayLike, dtype: DTypeLike, block_shape: Sequence[int]) -> Array:
    """`quantize(w, dtype, block_shape).dequantize(w.dtype)`, with a straight-through (identity) gradient.

    It is for quantisation-aware training. The arguments are those of `quantize`, and the result has the shape of w.
    """
    return _fake_quantize(jnp.asarray(w), *_validate_format("fake_quantize", dtype, block_shape))


def _validate_format(op: str, dtype: DTypeLike, block_shape: Any) -> tuple[np.dtype, Any]:
    value_dtype = np.dtype(dtype)
    if value_dtype not in FORMATS:
        raise TypeError(f"{op}: dtype must be {describe_value_dtypes()}, got {value_dtype}")
    return value_dtype, tuple(block_shape) if isinstance(block_shape, list) else block_shape


@partial(jax.jit, static_argnums=(1, 2))
def _quantize(w: Array, dtype: np.dtype, block_shape: tuple[int, ...]) -> Quantized:
    values, quantization = _round_blocks("quantize", _forbid_gradient(jnp.asarray(w)), dtype, block_shape)
    return Quantized(values, quantization.scales, quantization.zero_points, block_shape)


@jax.custom_jvp
def _forbid_gradient(w: Array) -> Array:
    return w


@_forbid_gradient.defjvp
def _raise_on_gradient(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "quantize: w cannot be differentiated, since rounding has a zero gradient. For a straight-through gradient, "
        "use jaxgemm.fake_quantize. For none, pass jax.lax.stop_gradient(w)."
    )


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
@partial(jax.jit, static_argnums=(1, 2))
def _fake_quantize(w: Array, dtype: np.dtype, block_shape: tuple[int, ...]) -> Array:
    values, quantization = _round_blocks("fake_quantize", w, dtype, block_shape)
    return quantization.dequantize(values, w.dtype)


@_fake_quantize.defjvp
def _pass_tangent_through(dtype: np.dtype, block_shape: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _fake_quantize(*primals, dtype, block_shape), tangents[0]


def _round_blocks(op: str, w: Array, dtype: np.dtype, block_shape_argument: Any) -> tuple[Array, QuantizationParams]:
    if not is_float(w.dtype):
        raise TypeError(f"{op}: w must have a float type, got {w.dtype}")
    block_shape = expand_block_shape(op, "block_shape", block_shape_argument, w.shape)
    value_format = FORMATS[dtype]
    scales = _select_scales(w, value_format, block_shape)
    # NaN is removed before the division, since older XLA stores a quotient that is used twice.
    divisors = repeat_blocks(jnp.nan_to_num(scales, nan=1), block_shape, w.shape)
    rounded_values = value_format.round_values(jnp.nan_to_num(w.astype(np.float32)) / divisors)
    zero_points = None
    if value_format.zero_point is not None:
        zero_points = jnp.full_like(scales, value_format.zero_point, dtype)
        rounded_values = rounded_values + value_format.zero_point
    scales = scales.astype(value_format.scale_dtype)
    return rounded_values.astype(dtype), QuantizationParams(scales, zero_points, block_shape)


def _split_into_tiles(w: Array, block_shape: Sequence[int]) -> Array:
    """Reshapes each axis of `w` to (block count, block length), in f32. Partial blocks are padded with zeros."""
    block_shape = [min(block_length, max(length, 1)) for block_length, length in zip(block_shape, w.shape, strict=True)]
    padding = [(0, -length % block_length) for length, block_length in zip(w.shape, block_shape, strict=True)]
    tiled_shape = [
        length for pair in zip(count_blocks(w.shape, block_shape), block_shape, strict=True) for length in pair
    ]
    tiles = w.astype(np.float32)
    return (jnp.pad(tiles, padding) if any(end for _, end in padding) else tiles).reshape(tiled_shape)


def _reduce_tiles(arrays: list[Array], combine: Callable[[Array, Array], Array]) -> list[Array]:
    """Reduces each block of each of `arrays` with `combine`, with an initial value of 0.

    XLA:CPU fuses the operands into a reduction of several arrays. For a single array, it would materialise the operand.
    """
    axes = range(1, arrays[0].ndim, 2)
    return lax.reduce(arrays, [np.float32(0)] * len(arrays), lambda x, y: list(map(combine, x, y)), axes)


def _select_scales(w: Array, value_format: QuantizedFormat, block_shape: Sequence[int]) -> Array:
    tiles = _split_into_tiles(w, block_shape)
    max_positive, max_negative = _reduce_tiles([jnp.where(jnp.isnan(tiles), jnp.inf, tiles), -tiles], jnp.maximum)
    magnitudes = jnp.maximum(max_positive, max_negative)
    if value_format.is_symmetric:  # the candidates do not depend on the sign, so one array suffices
        max_positive = max_negative = magnitudes
    scales, *other_candidates = value_format.list_scales(value_format, max_positive, max_negative)
    if other_candidates:
        # The barrier keeps XLA from storing the f32 tiles and the candidates, to share them between the reductions.
        w, max_positive, max_negative = lax.optimization_barrier((w, max_positive, max_negative))
        min_error, *errors = _compute_squared_errors(
            _split_into_tiles(w, block_shape), max_positive, max_negative, value_format
        )
        for candidate, error in zip(other_candidates, errors, strict=True):
            scales, min_error = jnp.where(error < min_error, candidate, scales), jnp.minimum(error, min_error)
    return jnp.where(jnp.isfinite(magnitudes), jnp.where(magnitudes == 0, 1, scales), jnp.nan)


def _compute_squared_errors(
    tiles: Array, max_positive: Array, max_negative: Array, value_format: QuantizedFormat
) -> list[Array]:
    """Each block's squared error with each candidate scale."""
    # Recomputing the candidates for each element lets XLA fuse them instead of storing them.
    max_positive, max_negative = (
        lax.broadcast_in_dim(x, tiles.shape, range(0, tiles.ndim, 2)) for x in (max_positive, max_negative)
    )
    candidates = value_format.list_scales(value_format, max_positive, max_negative)

    def compute_element_errors(scales: Array) -> Array:
        """Each element's squared error with `scales`, in units of the first candidate so that it stays in range."""
        return ((tiles - value_format.round_values(tiles / scales).astype(np.float32) * scales) / candidates[0]) ** 2

    return _reduce_tiles(list(map(compute_element_errors, candidates)), jnp.add)
