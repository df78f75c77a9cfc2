"""The formats of compressed-tensors, which llm-compressor writes and vLLM reads."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._ops.arguments import require_shape
from .._quantization.block_shapes import expand_block_shape
from .._quantization.blocks import count_blocks
from .._quantization.quantized import Quantized
from ._float_formats import MXFP4_BLOCK_SHAPE, NVFP4_BLOCK_SHAPE, read_tensor_scales, unpack_e2m1
from ._tensors import remove_offset, require_min_rank, reshape_per_matrix, unpack_fields, view_as, view_as_scales

_OP = "from_compressed_tensors"
_NUMBER_FORMATS = (("int", 4), ("int", 8), ("float", 4), ("float", 8))


class _Scheme(NamedTuple):
    is_integer: bool
    bit_count: int
    is_symmetric: bool
    strategy: str
    block_shape: tuple[int, ...] | None  # None where the strategy and the weight's shape determine it

    def get_block_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        row_count, column_count = (max(length, 1) for length in shape[-2:])
        return self.block_shape or (row_count if self.strategy == "tensor" else 1, column_count)


def from_compressed_tensors(tensors: Mapping[str, ArrayLike], scheme: Mapping[str, Any]) -> Quantized:
    """A weight in compressed-tensors' int4, int8, fp8, NVFP4 or MXFP4, as [..., out, in].

    Activations are not quantised, so their tensors and settings are ignored.

    Args:
        tensors: one module's tensors, keyed by name suffix: `weight` or `weight_packed`, `weight_scale`, and
            those of `weight_shape`, `weight_zero_point`, `weight_global_scale` and `weight_g_idx` that it has. fp8 may
            be given as its bytes in uint8.
        scheme: the module's entry of `quantization_config.config_groups` in config.json, or that entry's `weights`.
    """
    parsed_scheme = _parse_scheme(scheme.get("weights", scheme))
    _require_consecutive_groups(tensors.get("weight_g_idx"), parsed_scheme)
    required_names = ["weight_packed" if "weight_packed" in tensors else "weight", "weight_scale"]
    if not parsed_scheme.is_symmetric:
        required_names.append("weight_zero_point")
    is_e2m1 = not parsed_scheme.is_integer and parsed_scheme.bit_count == 4
    if is_e2m1:
        required_names[0] = "weight_packed"
    if is_e2m1 and parsed_scheme.block_shape == NVFP4_BLOCK_SHAPE:
        required_names.append("weight_global_scale")
    arrays = {name: _get_tensor(tensors, name) for name in required_names}

    if is_e2m1:
        return _load_e2m1(arrays, parsed_scheme)
    if "weight" in arrays:
        return _load_unpacked(arrays, parsed_scheme)
    return _load_packed_integers(arrays, parsed_scheme, _read_matrix_shape(_get_tensor(tensors, "weight_shape")))


def _get_tensor(tensors: Mapping[str, ArrayLike], name: str) -> ArrayLike:
    if name not in tensors:
        raise ValueError(f"{_OP}: tensors must have {name!r} for this scheme, got {sorted(tensors)}")
    return tensors[name]


def _parse_scheme(weight_config: Mapping[str, Any] | None) -> _Scheme:
    weight_config = weight_config or {}
    number_format = weight_config.get("type"), weight_config.get("num_bits")
    if number_format not in _NUMBER_FORMATS:
        raise ValueError(f"{_OP}: the scheme's (type, num_bits) must be one of {_NUMBER_FORMATS}, got {number_format}")
    block_shapes = {
        "tensor": None,
        "channel": None,
        "group": (1, weight_config.get("group_size")),
        "tensor_group": (1, weight_config.get("group_size")),
        "block": tuple(weight_config.get("block_structure") or [None]),
    }
    strategy = weight_config.get("strategy")
    if strategy not in block_shapes:
        raise ValueError(f"{_OP}: the scheme's strategy must be one of {', '.join(block_shapes)}, got {strategy!r}")
    block_shape: Any = block_shapes[strategy]
    if block_shape is not None:
        block_shape = expand_block_shape(_OP, f"the block shape of strategy {strategy!r}", block_shape, (0, 0))
    return _Scheme(
        weight_config["type"] == "int",
        weight_config["num_bits"],
        weight_config.get("symmetric", True),
        strategy,
        block_shape,
    )


def _require_consecutive_groups(group_indices: ArrayLike | None, scheme: _Scheme) -> None:
    if group_indices is None or scheme.block_shape is None:
        return
    indices = np.asarray(group_indices)
    if np.any(indices != np.arange(indices.shape[-1]) // scheme.block_shape[1]):
        raise ValueError(
            f"{_OP}: weight_g_idx assigns inputs to groups out of order (actorder 'group'). Omit it from tensors, "
            "then sort the result's values and the activations along their last axis by argsort(weight_g_idx)."
        )


def _read_matrix_shape(weight_shape: ArrayLike) -> tuple[int, ...]:
    """Returns (out, in). `weight_shape` has one row for each stacked module, and the rows must be equal."""
    shapes = np.atleast_1d(np.asarray(weight_shape))
    unique_shapes = np.unique(shapes.reshape(-1, shapes.shape[-1])[:, -2:], axis=0)
    if unique_shapes.shape != (1, 2):
        raise ValueError(f"{_OP}: weight_shape must hold one shape [out, in], got {unique_shapes.tolist()}")
    return tuple(unique_shapes[0].tolist())


@partial(jax.jit, static_argnums=1)
def _load_e2m1(arrays: dict[str, Array], scheme: _Scheme) -> Quantized:
    block_shape: Any = scheme.block_shape
    if block_shape not in (NVFP4_BLOCK_SHAPE, MXFP4_BLOCK_SHAPE) or not scheme.is_symmetric:
        raise ValueError(
            f"{_OP}: 4-bit floats must be symmetric with group_size 16 or 32, got symmetric={scheme.is_symmetric} and "
            f"blocks of {block_shape}"
        )
    values, scales = unpack_e2m1(_OP, "weight_packed", arrays["weight_packed"], arrays["weight_scale"], block_shape)
    if block_shape == NVFP4_BLOCK_SHAPE:  # unlike ModelOpt's weight_scale_2, the global scale is a divisor
        divisors = read_tensor_scales(_OP, "weight_global_scale", arrays["weight_global_scale"], values)
        scales = scales.astype(np.float32) / divisors
    return Quantized(values, scales, None, block_shape)


@partial(jax.jit, static_argnums=1)
def _load_unpacked(arrays: dict[str, Array], scheme: _Scheme) -> Quantized:
    require_min_rank(_OP, "weight", arrays["weight"], ["out", "in"])
    dtypes = (np.int8, np.int8) if scheme.is_integer else (jnp.float8_e4m3fn, np.uint8)
    values = view_as(_OP, "weight", arrays["weight"], *dtypes)
    zero_points = arrays.get("weight_zero_point")
    if zero_points is not None:
        zero_points = view_as(_OP, "weight_zero_point", zero_points, *dtypes)
    return _build_weight(values.astype(jnp.int4) if scheme.bit_count == 4 else values, arrays, zero_points, scheme)


@partial(jax.jit, static_argnums=(1, 2))
def _load_packed_integers(arrays: dict[str, Array], scheme: _Scheme, matrix_shape: tuple[int, int]) -> Quantized:
    if not scheme.is_integer:
        raise ValueError(f"{_OP}: tensors must have 'weight' for fp8, got 'weight_packed'")
    require_min_rank(_OP, "weight_packed", arrays["weight_packed"], ["out", "packed in"])
    shape = (*arrays["weight_packed"].shape[:-2], *matrix_shape)

    def unpack_tensor(name: str, shape: tuple[int, ...], axis: int) -> Array:
        packed_shape = list(shape)
        packed_shape[axis] = -(-shape[axis] * scheme.bit_count // 32)
        reason = f"for {scheme.bit_count} bits and weight_shape {matrix_shape}"
        require_shape(_OP, name, arrays[name], tuple(packed_shape), reason)
        codes = unpack_fields(view_as(_OP, name, arrays[name], np.uint32, np.int32), scheme.bit_count, axis)
        return remove_offset(codes[..., : shape[-2], : shape[-1]], scheme.bit_count)

    values = unpack_tensor("weight_packed", shape, -1)
    zero_points = arrays.get("weight_zero_point")
    if zero_points is not None and zero_points.dtype == np.int32:  # older and per-tensor zero points are int8
        zero_points = unpack_tensor("weight_zero_point", _compute_scales_shape(shape, scheme), -2)
    return _build_weight(values, arrays, zero_points, scheme)


def _compute_scales_shape(shape: tuple[int, ...], scheme: _Scheme) -> tuple[int, ...]:
    return (*shape[:-2], *count_blocks(shape[-2:], scheme.get_block_shape(shape)))


def _build_weight(values: Array, arrays: dict[str, Array], zero_points: Array | None, scheme: _Scheme) -> Quantized:
    block_shape = scheme.get_block_shape(values.shape)

    def check_block_array(name: str, array: Array) -> Array:
        if scheme.strategy == "tensor":
            return reshape_per_matrix(_OP, name, array, values.shape[:-2])
        reason = f"for a weight {values.shape} in blocks of {block_shape}"
        require_shape(_OP, name, array, _compute_scales_shape(values.shape, scheme), reason)
        return array

    scales = view_as_scales(_OP, "weight_scale", arrays["weight_scale"], jnp.float8_e8m0fnu)
    if zero_points is not None:
        zero_points = check_block_array("weight_zero_point", zero_points)
    return Quantized(values, check_block_array("weight_scale", scales), zero_points, block_shape)
