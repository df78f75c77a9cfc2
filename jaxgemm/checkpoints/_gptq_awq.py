"""GPTQ and AWQ, which pack eight 4-bit integers into each int32."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._ops.arguments import require_shape
from .._quantization.quantized import Quantized
from ._tensors import require_min_rank, unpack_fields, view_as, view_as_scales

# For each of 8 consecutive outputs, the index of its 4-bit field in an AWQ word.
_AWQ_FIELD_INDICES = (0, 4, 1, 5, 2, 6, 3, 7)


def from_gptq(
    qweight: ArrayLike, qzeros: ArrayLike, scales: ArrayLike, group_size: int, zero_offset: int = 1
) -> Quantized:
    """4-bit GPTQ, as [..., in, out]. A checkpoint with `desc_act` also needs its rows sorted by `g_idx`.

    Args:
        qweight: int32 [..., in / 8, out].
        qzeros: int32 [..., groups, out / 8].
        scales: floats [..., groups, out].
        group_size: the number of inputs that share a scale, or -1 for all.
        zero_offset: 1 where `checkpoint_format` is `"gptq"` or absent, and 0 for `"gptq_v2"`.
    """
    if zero_offset not in (0, 1):
        raise ValueError(f"from_gptq: zero_offset must be 0 or 1, got {zero_offset!r}")
    return _load_gptq(qweight, qzeros, scales, group_size, int(zero_offset))


@partial(jax.jit, static_argnums=(3, 4))
def _load_gptq(qweight: Array, qzeros: Array, scales: Array, group_size: int, zero_offset: int) -> Quantized:
    op = "from_gptq"
    require_min_rank(op, "qweight", qweight, ["in / 8", "out"])
    values = unpack_fields(_view_as_words(op, "qweight", qweight), 4, axis=-2)
    block_shape = _check_groups(op, qweight, values, qzeros, scales, group_size)
    # The exporter subtracts from the whole word, so a zero point of 0 borrows from the next field.
    zero_points = unpack_fields(_view_as_words(op, "qzeros", qzeros) + np.uint32(zero_offset * 0x11111111), 4)
    return Quantized(values.astype(jnp.uint4), scales, zero_points.astype(jnp.uint4), block_shape)


def from_awq(qweight: ArrayLike, qzeros: ArrayLike, scales: ArrayLike, group_size: int) -> Quantized:
    """4-bit AWQ of version GEMM, as [..., in, out].

    Args:
        qweight: int32 [..., in, out / 8].
        qzeros: int32 [..., groups, out / 8].
        scales: floats [..., groups, out].
        group_size: the number of inputs that share a scale, or -1 for all.
    """
    return _load_awq(qweight, qzeros, scales, group_size)


@partial(jax.jit, static_argnums=3)
def _load_awq(qweight: Array, qzeros: Array, scales: Array, group_size: int) -> Quantized:
    op = "from_awq"
    require_min_rank(op, "qweight", qweight, ["in", "out / 8"])
    values = unpack_fields(_view_as_words(op, "qweight", qweight), 4, field_indices=_AWQ_FIELD_INDICES)
    block_shape = _check_groups(op, qweight, values, qzeros, scales, group_size)
    zero_points = unpack_fields(_view_as_words(op, "qzeros", qzeros), 4, field_indices=_AWQ_FIELD_INDICES)
    return Quantized(values.astype(jnp.uint4), scales, zero_points.astype(jnp.uint4), block_shape)


def _view_as_words(op: str, name: str, tensor: Array) -> Array:
    return view_as(op, name, tensor, np.uint32, np.int32)


def _check_groups(
    op: str, qweight: Array, values: Array, qzeros: Array, scales: Array, group_size: int
) -> tuple[int, int]:
    """Validates `group_size` and the shapes of `scales` and `qzeros`, and returns the block shape."""
    if not isinstance(group_size, int | np.integer) or (group_size < 1 and group_size != -1):
        raise ValueError(f"{op}: group_size must be a positive integer or -1, got {group_size!r}")
    *leading_shape, input_count, output_count = values.shape
    block_length = max(input_count, 1) if group_size == -1 else int(group_size)
    group_shape = (*leading_shape, -(-input_count // block_length))
    reason = f"for 4-bit qweight {qweight.shape} and group_size {group_size}"
    if output_count % 8 != 0:
        raise ValueError(f"{op}: qweight must have a multiple of 8 outputs, got {qweight.shape}")
    require_shape(op, "scales", view_as_scales(op, "scales", scales), (*group_shape, output_count), reason)
    require_shape(op, "qzeros", qzeros, (*group_shape, output_count // 8), reason)
    return block_length, 1
