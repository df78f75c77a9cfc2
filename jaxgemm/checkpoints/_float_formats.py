"""MXFP4, block-scaled fp8 and NVFP4. Their values are bitcast from the stored bytes, without conversion."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._ops.arguments import require_shape
from .._quantization.block_shapes import expand_block_shape
from .._quantization.blocks import count_blocks
from .._quantization.quantized import Quantized
from ._tensors import require_min_rank, reshape_per_matrix, view_as, view_as_e2m1, view_as_scales

MXFP4_BLOCK_SHAPE = (1, 32)
NVFP4_BLOCK_SHAPE = (1, 16)


def from_mxfp4(blocks: ArrayLike, scales: ArrayLike) -> Quantized:
    """gpt-oss's MXFP4, as [..., out, in].

    Args:
        blocks: uint8 [..., out, in / 32, 16].
        scales: uint8 or `float8_e8m0fnu` [..., out, in / 32].
    """
    return _load_mxfp4(blocks, scales)


@jax.jit
def _load_mxfp4(blocks: Array, scales: Array) -> Quantized:
    op = "from_mxfp4"
    require_min_rank(op, "blocks", blocks, ["out", "in / 32", "16"])
    require_shape(op, "blocks", blocks, (*blocks.shape[:-1], 16), "for 32 values in a block")
    require_shape(op, "scales", scales, blocks.shape[:-1], f"for blocks {blocks.shape}")
    values = view_as_e2m1(lax.collapse(view_as(op, "blocks", blocks, np.uint8), -2))
    return Quantized(values, view_as(op, "scales", scales, jnp.float8_e8m0fnu), None, MXFP4_BLOCK_SHAPE)


def from_block_fp8(
    weight: ArrayLike, weight_scale_inv: ArrayLike, block_shape: Sequence[int] = (128, 128)
) -> Quantized:
    """DeepSeek's and Qwen3's block-scaled fp8, as [..., out, in].

    Args:
        weight: `float8_e4m3fn` [..., out, in], or its bytes as uint8.
        weight_scale_inv: one scale per block, as floats or as e8m0 bytes. Despite its name, it is a multiplier.
        block_shape: `weight_block_size` in config.json.
    """
    return _load_block_fp8(weight, weight_scale_inv, tuple(block_shape))


@partial(jax.jit, static_argnums=2)
def _load_block_fp8(weight: Array, scales: Array, block_shape: tuple[int, ...]) -> Quantized:
    op = "from_block_fp8"
    require_min_rank(op, "weight", weight, ["out", "in"])
    block_counts = count_blocks(weight.shape, expand_block_shape(op, "block_shape", block_shape, weight.shape))
    require_shape(op, "weight_scale_inv", scales, block_counts, f"for weight {weight.shape} in blocks of {block_shape}")
    scales = view_as_scales(op, "weight_scale_inv", scales, jnp.float8_e8m0fnu)
    return Quantized(view_as(op, "weight", weight, jnp.float8_e4m3fn), scales, None, block_shape)


def from_modelopt_nvfp4(weight: ArrayLike, weight_scale: ArrayLike, weight_scale_2: ArrayLike) -> Quantized:
    """NVIDIA ModelOpt's NVFP4, as [..., out, in]. Its two scales are multiplied into one in f32.

    Args:
        weight: uint8 [..., out, in / 2].
        weight_scale: `float8_e4m3fn` [..., out, in / 16], or its bytes as uint8.
        weight_scale_2: one float scale per matrix, or a single scale for all matrices.
    """
    return _load_modelopt_nvfp4(weight, weight_scale, weight_scale_2)


@jax.jit
def _load_modelopt_nvfp4(weight: Array, block_scales: Array, tensor_scales: Array) -> Quantized:
    op = "from_modelopt_nvfp4"
    values, scales = unpack_e2m1(op, "weight", weight, block_scales, NVFP4_BLOCK_SHAPE)
    tensor_scales = read_tensor_scales(op, "weight_scale_2", tensor_scales, values)
    return Quantized(values, scales.astype(np.float32) * tensor_scales, None, NVFP4_BLOCK_SHAPE)


def unpack_e2m1(op: str, name: str, packed: Array, scales: Array, block_shape: tuple[int, int]) -> tuple[Array, Array]:
    """Returns the e2m1 values in `packed` [..., out, in / 2], and `scales` in MXFP4's or NVFP4's scale dtype."""
    require_min_rank(op, name, packed, ["out", "in / 2"])
    values = view_as_e2m1(view_as(op, name, packed, np.uint8))
    block_counts = (*values.shape[:-2], *count_blocks(values.shape[-2:], block_shape))
    require_shape(op, "weight_scale", scales, block_counts, f"for {name} {packed.shape} in blocks of {block_shape}")
    scale_dtype = jnp.float8_e8m0fnu if block_shape == MXFP4_BLOCK_SHAPE else jnp.float8_e4m3fn
    return values, view_as(op, "weight_scale", scales, scale_dtype)


def read_tensor_scales(op: str, name: str, tensor: Array, values: Array) -> Array:
    """Returns NVFP4's per-tensor scales in f32, with the rank of `values`."""
    return reshape_per_matrix(op, name, view_as_scales(op, name, tensor), values.shape[:-2]).astype(np.float32)
