"""GGUF's block formats, in which each block's scale is stored next to its values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._quantization.quantized import Quantized
from ._tensors import remove_offset, require_min_rank, unpack_fields, view_as

_OP = "from_gguf"
_BLOCK_SHAPE = (1, 32)


def _read_f16(blocks: Array, byte_offset: int) -> Array:
    return lax.bitcast_convert_type(blocks[..., byte_offset : byte_offset + 2], np.float16)


def _unpack_nibbles(packed: Array) -> Array:
    """Unpacks bytes [..., n] to [..., 2, n]: the low nibbles, then the high nibbles."""
    return unpack_fields(packed[..., None, :], 4, axis=-2)


def _build_affine_weight(codes: Array, scales: Array, minimums: Array) -> Quantized:
    """Returns the weight `codes * scales + minimums`. `codes` is [..., blocks, 32].

    If a scale is 0, no zero point can represent the minimum, so that block is encoded as `(0 - -1) * minimum`.
    """
    is_constant = scales == 0
    values = jnp.where(is_constant[..., None], 0, codes).astype(jnp.uint4)
    zero_points = jnp.where(is_constant, -1, -minimums.astype(np.float32) / scales.astype(np.float32))
    return Quantized(lax.collapse(values, -2), jnp.where(is_constant, minimums, scales), zero_points, _BLOCK_SHAPE)


def _decode_q8_0(blocks: Array) -> Quantized:
    values = lax.bitcast_convert_type(blocks[..., 2:], np.int8)
    return Quantized(lax.collapse(values, -2), _read_f16(blocks, 0), None, _BLOCK_SHAPE)


def _decode_q4_0(blocks: Array) -> Quantized:
    values = remove_offset(lax.collapse(_unpack_nibbles(blocks[..., 2:]), -3), 4)
    return Quantized(values, _read_f16(blocks, 0), None, _BLOCK_SHAPE)


def _decode_q4_1(blocks: Array) -> Quantized:
    return _build_affine_weight(
        lax.collapse(_unpack_nibbles(blocks[..., 4:]), -2), _read_f16(blocks, 0), _read_f16(blocks, 2)
    )


def _decode_q4_k(blocks: Array) -> Quantized:
    """A 256-value block has two f16 factors, a 6-bit scale and minimum per 32 values, and 4 x 32 bytes of codes."""

    def read_sub_block_factors(index: int) -> Array:
        """Returns the scales for index=0, and the negated minimums for index=1."""
        first_factor_bytes = blocks[..., 4 + 4 * index : 8 + 4 * index]
        # Factors 4 to 7 have their low 4 bits in bytes 12 to 15, and their high 2 bits in the bytes of factors 0 to 3.
        last_factor_codes = (blocks[..., 12:16] >> 4 * index) & 0xF | (first_factor_bytes >> 6) << 4
        codes = jnp.concatenate([first_factor_bytes & 0x3F, last_factor_codes], -1).astype(np.float32)
        return lax.collapse(codes * _read_f16(blocks, 2 * index).astype(np.float32)[..., None], -2)

    codes = _unpack_nibbles(blocks[..., 16:].reshape(*blocks.shape[:-1], 4, 32))
    return _build_affine_weight(lax.collapse(codes, -4, -1), read_sub_block_factors(0), -read_sub_block_factors(1))


def _decode_mxfp4(blocks: Array) -> Quantized:
    codes = lax.collapse(_unpack_nibbles(blocks[..., 1:]), -3).astype(jnp.uint4)
    scales = lax.bitcast_convert_type(blocks[..., 0], jnp.float8_e8m0fnu)
    return Quantized(lax.bitcast_convert_type(codes, jnp.float4_e2m1fn), scales, None, _BLOCK_SHAPE)


class _Format(NamedTuple):
    block_bytes: int
    decode: Callable[[Array], Quantized]  # takes uint8 [..., out, blocks, block_bytes]


_FORMATS = {
    "Q8_0": _Format(34, _decode_q8_0),
    "Q4_0": _Format(18, _decode_q4_0),
    "Q4_1": _Format(20, _decode_q4_1),
    "Q4_K": _Format(144, _decode_q4_k),
    "MXFP4": _Format(17, _decode_mxfp4),
}


def from_gguf(data: ArrayLike, quantization_type: str) -> Quantized:
    """A GGUF tensor, as [..., out, in].

    Args:
        data: uint8 [..., out, bytes], which is `tensor.data` in the gguf package.
        quantization_type: `"Q8_0"`, `"Q4_0"`, `"Q4_1"`, `"Q4_K"` or `"MXFP4"`, which is `tensor.tensor_type.name`.
    """
    if quantization_type not in _FORMATS:
        raise ValueError(f"{_OP}: quantization_type must be one of {', '.join(_FORMATS)}, got {quantization_type!r}")
    return _load_gguf(data, quantization_type)


@partial(jax.jit, static_argnums=1)
def _load_gguf(data: Array, quantization_type: str) -> Quantized:
    block_bytes, decode = _FORMATS[quantization_type]
    require_min_rank(_OP, "data", data, ["out", "bytes"])
    data = view_as(_OP, "data", data, np.uint8)
    block_count = -(-data.shape[-1] // block_bytes)
    if block_count * block_bytes != data.shape[-1]:
        raise ValueError(
            f"{_OP}: data must have whole {quantization_type} blocks of {block_bytes} bytes in each row, as in shape "
            f"{(*data.shape[:-1], block_count * block_bytes)}, got {data.shape}"
        )
    return decode(data.reshape(*data.shape[:-1], block_count, block_bytes))
