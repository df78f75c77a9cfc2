"""Lowers `jax.lax.ragged_dot` to `grouped_matmul`.

The patch replaces the primitive's lowering rule, so it applies however the function was imported. JAX's own
differentiation and batching rules produce further `ragged_dot_general` calls, which are lowered the same way.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import mlir

from .._backends.ffi.library import LIBRARIES
from .._dtypes import FLOAT_DTYPES
from .._private_jax import get_lowering_rule, ragged_dot_general_p
from .._quantization.formats import QUANTIZED_DTYPES
from .._transforms.sharding.meshes import reshard_if_explicit
from .grouped_matmul import grouped_matmul
from .weights import attach_unit_scale

# A function of lhs, rhs and the group sizes.
RaggedDotFunction = Callable[[Array, Array, Array], Array]


@functools.cache
def patch_ragged_dot() -> None:
    """Makes `jax.lax.ragged_dot` and `ragged_dot_general` compile to jaxgemm's kernels, gradients included.

    Call it once, before anything is traced. It applies to the whole process, on CPUs and NVIDIA GPUs. It supports a
    float lhs with a float, 8-bit or 4-bit rhs, one contracting axis, one free rhs axis and any batch axes. Other
    dimension numbers, dtypes and options keep XLA's lowering, as does `jax.export`, so the patch adds no errors.
    """
    for platform in LIBRARIES:
        rule = functools.partial(_lower_ragged_dot, get_lowering_rule(ragged_dot_general_p, platform))
        mlir.register_lowering(ragged_dot_general_p, rule, platform=platform)


def _lower_ragged_dot(original_rule: Callable[..., Any], ctx: Any, *operands: Any, **parameters: Any) -> Any:
    replacement = _make_replacement(ctx, **parameters)
    if replacement is None:
        return original_rule(ctx, *operands, **parameters)
    return mlir.lower_fun(replacement, multiple_results=False)(ctx, *operands)


def _make_replacement(
    ctx: Any,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: Any,
    preferred_element_type: Any,
    out_sharding: Any = None,
    **other_parameters: Any,
) -> RaggedDotFunction | None:
    lhs, rhs, sizes = ctx.avals_in
    (result_aval,) = ctx.avals_out
    has_supported_dtypes = (
        lhs.dtype in FLOAT_DTYPES
        and result_aval.dtype in FLOAT_DTYPES
        and rhs.dtype in (*FLOAT_DTYPES, *QUANTIZED_DTYPES)
    )
    # A parameter that is not implemented here, such as group_offset or reduction_order, keeps JAX's lowering.
    has_other_parameters = any(value is not None for value in other_parameters.values())
    can_partition = jax.config.values.get("jax_use_shardy_partitioner", True)
    is_export = ctx.module_context.lowering_parameters.for_export
    if not has_supported_dtypes or not can_partition or is_export or has_other_parameters:
        return None

    def multiply_groups(lhs: Array, rhs: Array, sizes: Array, **transposes: Any) -> Array:
        weights = rhs if rhs.dtype in FLOAT_DTYPES else attach_unit_scale(rhs)
        return grouped_matmul(lhs, weights, sizes, precision or "default", result_aval.dtype, **transposes)

    adapted_multiply = _adapt_dimensions(multiply_groups, ragged_dot_dimension_numbers, lhs.ndim, rhs.ndim, sizes.ndim)
    if adapted_multiply is None:
        return None

    def compute_ragged_dot(lhs: Array, rhs: Array, sizes: Array) -> Array:
        return reshard_if_explicit(adapted_multiply(lhs, rhs, sizes), result_aval.sharding)

    try:
        jax.eval_shape(compute_ragged_dot, lhs, rhs, sizes)
    except (ValueError, TypeError, NotImplementedError):
        return None  # for example, an unsupported dot algorithm
    return compute_ragged_dot


def _get_other_axes(rank: int, *used_axes: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in used_axes]


def _adapt_dimensions(
    multiply: Callable[..., Array],
    dimension_numbers: lax.RaggedDotDimensionNumbers,
    lhs_rank: int,
    rhs_rank: int,
    sizes_rank: int,
) -> RaggedDotFunction | None:
    """Wraps `multiply` in the transposes and vmaps that `dimension_numbers` requires. None if they are unsupported."""
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers.dot_dimension_numbers
    (ragged_axis,) = dimension_numbers.lhs_ragged_dimensions
    lhs_free = _get_other_axes(lhs_rank, *lhs_contracting, *lhs_batch)
    rhs_free = _get_other_axes(rhs_rank, *rhs_contracting, *rhs_batch, *dimension_numbers.rhs_group_dimensions)
    if len(lhs_contracting) != 1 or len(rhs_free) != 1:
        return None
    sizes_axis = 0 if sizes_rank > 1 else None

    if lhs_free and ragged_axis == lhs_free[-1]:
        is_transposed = rhs_free[0] < rhs_contracting[0]
        lhs_permutation = [*lhs_batch, *lhs_free, *lhs_contracting]
        rhs_permutation = [*rhs_batch, *dimension_numbers.rhs_group_dimensions, *sorted([*rhs_contracting, *rhs_free])]
        mapped_multiply: Callable[..., Array] = functools.partial(multiply, transpose_rhs=is_transposed)
        for _ in lhs_free[:-1]:
            mapped_multiply = jax.vmap(mapped_multiply, (0, None, sizes_axis))
        result_axis = 0
    elif ragged_axis == lhs_contracting[0] and len(lhs_free) == 1:
        lhs_permutation = [*lhs_batch, *lhs_contracting, *lhs_free]
        rhs_permutation = [*rhs_batch, *rhs_contracting, *rhs_free]
        mapped_multiply = functools.partial(multiply, transpose_lhs=True)
        result_axis = 1  # the group axis precedes the batch axes
    else:
        return None

    for _ in lhs_batch:
        mapped_multiply = jax.vmap(mapped_multiply, (0, 0, sizes_axis), result_axis)
    return lambda lhs, rhs, sizes: mapped_multiply(
        lhs.transpose(lhs_permutation), rhs.transpose(rhs_permutation), sizes
    )
