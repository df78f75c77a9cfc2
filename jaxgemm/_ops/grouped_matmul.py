from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from .._numerics import Implementation, PrecisionLike
from .._primitives.gemm.operands import GemmOperands, make_grouped_subscripts
from .._primitives.gemm.primitive import Gemm
from .._quantization.quantized import Quantized
from .._transforms.autodiff import apply_differentiable
from .._transforms.sharding.meshes import get_common_mesh
from .arguments import (
    cast_epilogue_operand,
    get_static_shape,
    require_rank,
    require_shape,
    validate_count,
    validate_flag,
    validate_operand,
    validate_optional_operand,
    validate_static_argument,
)
from .integers import (
    get_concrete_integers,
    replace_int32_overflow,
    saturate_to_int32,
    validate_integers,
    validate_offset,
)
from .options import GemmOptions
from .weights import WeightArgument, get_promotion_operands, normalize_layer_index, validate_layer, validate_weights

_OP = "grouped_matmul"
# Any larger offset also selects no group. The limit leaves headroom in int32 to add a shard's first group index.
_OFFSET_LIMIT = 2**30


class _Options(NamedTuple):
    gemm_options: GemmOptions
    transpose_lhs: bool
    transpose_rhs: bool
    num_local_groups: int | None
    out_sharding: NamedSharding | PartitionSpec | None
    batch_invariant: bool


def grouped_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike | Sequence[int],
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    transpose_lhs: bool = False,
    transpose_rhs: bool = False,
    num_local_groups: int | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    layer: ArrayLike | None = None,
    batch_invariant: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Multiplies each group of consecutive rows by its own matrix, like `jax.lax.ragged_dot`.

    Group g is the next `group_sizes[g]` rows, and `result[rows] = lhs[rows] @ rhs[g] + bias[g]`. Rows outside every
    group are padding, and are zero in the result. No value in a padding row or in another group, NaN included, affects
    a group's results or gradients.

    Args:
        lhs: [M, K].
        rhs: [G, K, N]; [G, N, K] with `transpose_rhs`; [M, N] with `transpose_lhs`. It may be `Quantized`, except
            with `transpose_lhs`.
        group_sizes: [G] integers, traced or concrete. Concrete sizes that are negative or sum to more than M raise.
            Traced sizes are clamped: a negative size counts as 0, and groups are truncated at row M.
        precision: as for `jnp.matmul`. On a GPU, f32 may use TF32 unless this is `HIGHEST`.
        preferred_element_type: the result dtype. Accumulators are f32, or f64 for f64, and are rounded once.
        group_offset: a scalar, for expert parallelism. `group_sizes` covers all groups, and rhs contains only groups
            `group_offset` to `group_offset + G`. The rows of other groups are padding.
        bias: [G, N], added to each group's rows.
        transpose_lhs: compute `lhs[rows].T @ rhs[rows]` for each group instead: the K-grouped GEMM, or wgrad.
        transpose_rhs: read each matrix of rhs transposed, without a copy.
        num_local_groups: G, for `transpose_lhs` with a `group_offset`.
        out_sharding: the result's sharding on an explicit mesh, which may be unreduced.
        layer: a scalar, for a `lax.scan` that closes over a stack of layers. rhs and bias have an extra leading axis,
            and `rhs[layer]` is read in place. A negative index counts from the end. A concrete index out of range
            raises, and a traced one is clamped.
        batch_invariant: a row's result is bitwise independent of the other rows, their groups and M. It needs the
            CUDA or CPU kernels, and cannot be combined with `transpose_lhs`.
        implementation: `"cuda"`, `"cpu"` or `"reference"`. None selects the kernels of the target platform, or the
            reference if it has none.

    Returns:
        [M, N], or [G, K, N] with `transpose_lhs`.
    """
    lhs = validate_operand(_OP, "lhs", lhs)
    rhs = validate_weights(_OP, "rhs", rhs)
    layer = validate_layer(_OP, layer, "rhs", rhs)
    bias = validate_optional_operand(_OP, "bias", bias)
    group_sizes = validate_integers(_OP, "group_sizes", group_sizes)
    _check_concrete_sizes(group_sizes, lhs)
    if group_offset is not None:
        group_offset = replace_int32_overflow(validate_integers(_OP, "group_offset", group_offset))
    if num_local_groups is not None:
        validate_count(_OP, "num_local_groups", num_local_groups)
    options = _Options(
        gemm_options=GemmOptions.from_arguments(_OP, precision, preferred_element_type, implementation),
        transpose_lhs=validate_flag(_OP, "transpose_lhs", transpose_lhs),
        transpose_rhs=validate_flag(_OP, "transpose_rhs", transpose_rhs),
        num_local_groups=num_local_groups,
        out_sharding=validate_static_argument(_OP, "out_sharding", out_sharding),
        batch_invariant=validate_flag(_OP, "batch_invariant", batch_invariant),
    )
    return _grouped_matmul(lhs, rhs, group_sizes, group_offset, bias, layer, options)


def _check_concrete_sizes(group_sizes: Any, lhs: Any) -> None:
    concrete_sizes, lhs_shape = get_concrete_integers(group_sizes), get_static_shape(lhs)
    if concrete_sizes is None or concrete_sizes.ndim != 1 or len(lhs_shape) != 2:
        return
    sizes = concrete_sizes.tolist()  # Python's integers cannot overflow
    if sizes and min(sizes) < 0:
        raise ValueError(
            f"{_OP}: group_sizes must not be negative, got {min(sizes)} for group {np.argmin(concrete_sizes)}"
        )
    if isinstance(lhs_shape[0], int) and sum(sizes) > lhs_shape[0]:
        raise ValueError(f"{_OP}: group_sizes must sum to at most the {lhs_shape[0]} rows of lhs, got {sum(sizes)}")


def _count_groups(rhs: Array, sizes: Array, has_offset: bool, transpose_lhs: bool, num_local_groups: int | None) -> int:
    if num_local_groups is not None and not jax.export.is_symbolic_dim(num_local_groups) and num_local_groups < 0:
        raise ValueError(f"{_OP}: num_local_groups must not be negative, got {num_local_groups}")
    if not transpose_lhs:
        group_count = rhs.shape[-3]
        if num_local_groups not in (None, group_count):
            raise ValueError(
                f"{_OP}: num_local_groups must be {group_count} for rhs {rhs.shape}, got {num_local_groups}"
            )
    elif num_local_groups is None and has_offset:
        raise ValueError(f"{_OP}: transpose_lhs with a group_offset needs num_local_groups, got None")
    else:
        group_count = sizes.shape[0] if num_local_groups is None else num_local_groups
    if not has_offset:
        require_shape(_OP, "group_sizes", sizes, (group_count,), f"for {group_count} groups and no group_offset")
    return group_count


def _resolve_out_sharding(out_sharding: Any, operands: Sequence[Array], rank: int) -> NamedSharding:
    if isinstance(out_sharding, NamedSharding):
        mesh, spec = out_sharding.mesh.abstract_mesh, out_sharding.spec
    elif isinstance(out_sharding, PartitionSpec):
        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in operands)]
        mesh, spec = get_common_mesh(meshes), out_sharding
    else:
        raise TypeError(f"{_OP}: out_sharding must be a NamedSharding or a PartitionSpec, got {out_sharding!r}")
    axes = spec.partitions
    used_axes = {*jax.tree.leaves(axes), *spec.unreduced, *spec.reduced}
    if len(axes) > rank or not used_axes <= set(mesh.explicit_axes):
        raise ValueError(
            f"{_OP}: out_sharding must have at most {rank} entries, from the explicit mesh axes {mesh.explicit_axes}, "
            f"got {spec}. On automatic axes, use jax.lax.with_sharding_constraint on the result."
        )
    return NamedSharding(mesh, spec.update(partitions=(*axes, *[None] * (rank - len(axes)))))


def _convert_offset(group_offset: Array, sizes: Array, group_count: int) -> Array:
    for count in (sizes.shape[0], group_count):
        if not jax.export.is_symbolic_dim(count) and count >= _OFFSET_LIMIT:
            raise ValueError(f"{_OP}: with a group_offset there must be fewer than 2^30 groups, got {count}")
    return saturate_to_int32(_OP, "group_offset", validate_offset(_OP, group_offset), _OFFSET_LIMIT)


def _check_option_conflicts(options: _Options, rhs: WeightArgument, bias: Array | None, layer: Array | None) -> None:
    conflicts = {
        "transpose_rhs": options.transpose_rhs,
        "bias": bias is not None,
        "layer": layer is not None,
        "a quantised rhs": rhs.quantization is not None,
        "batch_invariant": options.batch_invariant,
    }
    for name, is_given in conflicts.items():
        if options.transpose_lhs and is_given:
            raise ValueError(f"{_OP}: transpose_lhs cannot be combined with {name}")


def _check_shapes(lhs: Array, rhs: Array, options: _Options, has_layer: bool) -> int:
    """Validates the shapes of `lhs` and `rhs`, and returns N."""
    require_rank(_OP, "lhs", lhs, "[M, K]")
    m, k = lhs.shape
    if options.transpose_lhs:
        require_rank(_OP, "rhs", rhs, "[M, N]")
        require_shape(_OP, "rhs", rhs, (m, rhs.shape[1]), f"for lhs {lhs.shape}")
        return rhs.shape[1]
    leading_axes = "L, G" if has_layer else "G"
    require_rank(_OP, "rhs", rhs, f"[{leading_axes}, N, K]" if options.transpose_rhs else f"[{leading_axes}, K, N]")
    n = rhs.shape[-2 if options.transpose_rhs else -1]
    matrix_shape = (n, k) if options.transpose_rhs else (k, n)
    require_shape(_OP, "rhs", rhs, (*rhs.shape[:-2], *matrix_shape), f"for lhs {lhs.shape}")
    return n


@partial(jax.jit, static_argnums=6)
def _grouped_matmul(
    lhs: Array,
    rhs_argument: Array | Quantized,
    sizes: Array,
    group_offset: Array | None,
    bias: Array | None,
    layer: Array | None,
    options: _Options,
) -> Array:
    lhs, sizes = map(jnp.asarray, (lhs, sizes))
    weights = WeightArgument.from_argument(_OP, "rhs", rhs_argument, None if options.transpose_lhs else lhs)
    rhs = weights.values
    has_offset = group_offset is not None
    _check_option_conflicts(options, weights, bias, layer)
    n = _check_shapes(lhs, rhs, options, layer is not None)
    require_rank(_OP, "group_sizes", sizes, "[G]")
    group_count = _count_groups(rhs, sizes, has_offset, options.transpose_lhs, options.num_local_groups)

    promotion_operands = get_promotion_operands(_OP, "lhs", lhs, weights)
    numerics, dtype = options.gemm_options.resolve_numerics(
        _OP, promotion_operands, batch_invariant=options.batch_invariant
    )
    offset = jnp.int32(0) if group_offset is None else _convert_offset(jnp.asarray(group_offset), sizes, group_count)
    sizes = saturate_to_int32(_OP, "group_sizes", sizes)
    if bias is not None:
        bias = jnp.asarray(bias)
        require_shape(_OP, "bias", bias, (*rhs.shape[:-2], n), f"for rhs {rhs.shape}")
        bias = cast_epilogue_operand(_OP, "bias", bias, numerics)
    operands = GemmOperands(
        numerics.cast_operand(lhs),
        weights.cast_operand(numerics),
        sizes,
        offset,
        bias,
        normalize_layer_index(_OP, layer, rhs),
    )

    subscripts, out = make_grouped_subscripts(
        operands, transpose_lhs=options.transpose_lhs, transpose_rhs=options.transpose_rhs
    )
    shardings = None
    if options.out_sharding is not None:
        shardings = (_resolve_out_sharding(options.out_sharding, operands.to_tuple(), len(out)),)
    op = Gemm.create(_OP, subscripts, out, numerics, dtype, group_count, shardings=shardings, has_offset=has_offset)
    op, operands = op.attach_quantization(operands, weights.quantization)
    return apply_differentiable(op, *operands.to_tuple())
