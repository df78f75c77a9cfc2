from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._gate import Gate
from .._numerics import Implementation, Numerics, PrecisionLike
from .._primitives.moe.operation import Moe, MoeOperands, Projection, WeightLayout
from .._quantization.quantized import Quantized
from .._transforms.autodiff import apply_differentiable
from .._transforms.primitive import cast_to_varying
from .arguments import (
    cast_epilogue_operand,
    require_shape,
    validate_flag,
    validate_gate,
    validate_operand,
    validate_static_argument,
)
from .expert_ids import compute_local_ids, validate_ids_and_offset
from .options import GemmOptions
from .projections import NamedProjection, ProjectionArguments, validate_projections, validate_transposes
from .weights import get_promotion_operands, get_weight_shape, normalize_layer_index, validate_layer

_OP = "moe_mlp"

Weight = ArrayLike | Quantized


class _Options(NamedTuple):
    gate: Gate
    transposed: tuple[bool, bool]  # whether the up- and the down-projection are transposed
    expert_axes: tuple[str, ...]
    batch_invariant: bool
    gemm_options: GemmOptions


def moe_mlp(
    x: ArrayLike,
    w_gate_up: Weight | tuple[Weight, Weight],
    w_down: Weight,
    expert_ids: ArrayLike,
    expert_weights: ArrayLike,
    *,
    gate_up_bias: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    down_bias: ArrayLike | None = None,
    gate: Gate = Gate(),
    transpose_weights: bool | tuple[bool, bool] = False,
    group_offset: ArrayLike | None = None,
    expert_axis: str | Sequence[str] | None = None,
    layer: ArrayLike | None = None,
    batch_invariant: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """The experts of a mixture-of-experts layer: sorting, up-projection, activation, down-projection and weighted sum.

    With `e = expert_ids[t, j] - group_offset`, the result for token t is the sum over j of
    `expert_weights[t, j] * (swiglu(x[t] @ w_gate_up[e] + gate_up_bias[e]) @ w_down[e] + down_bias[e])`.
    In plain JAX, that is `jnp.argsort` of the ids, a gather of x, two `jax.lax.ragged_dot` calls around the activation,
    and a weighted sum in token order.

    No token is dropped, and no weight is copied. Any weight may be `Quantized`. The backward pass saves only the inputs
    and the [..., k, 2F] pre-activation, whose `jax.checkpoint` name is `PRE_ACTIVATION`.

    Args:
        x: [..., D].
        w_gate_up: [E, D, 2F], or a pair `(w_gate, w_up)` of [E, D, F], or one [E, D, F] with `Gate(gated=False)`.
        w_down: [E, F, D].
        expert_ids: [..., k], where k is top_k. An id of -1, or of an expert that is not local, adds nothing and gets
            no gradient. Without `group_offset`, a concrete id of E or more raises.
        expert_weights: [..., k].
        gate_up_bias: [E, 2F], or a pair of [E, F] if `w_gate_up` is a pair, or one [E, F] with `Gate(gated=False)`.
        down_bias: [E, D].
        gate: the activation, and the layout of the gate and up columns.
        transpose_weights: the weights are [E, 2F, D] and [E, D, F], as PyTorch stores them. A pair sets this for the
            up- and the down-projection separately.
        group_offset: a scalar: the id of the first local expert, when experts are sharded and tokens are replicated.
        expert_axis: the `shard_map` axis, or axes, that shard both tokens and experts. Each device passes its tokens,
            their global expert ids and its equal, contiguous shard of the experts, and gets its tokens' results. It
            cannot be combined with `group_offset`.
        layer: as for `grouped_matmul`, for all weights and biases.
        batch_invariant: as for `grouped_matmul`, for a token's result.
        precision: as for `grouped_matmul`.
        implementation: as for `grouped_matmul`.

    Returns:
        [..., D].
    """
    projections = ProjectionArguments.from_arguments(_OP, w_gate_up, w_down, gate_up_bias, down_bias)
    options = _Options(
        gate=validate_gate(_OP, gate),
        transposed=validate_transposes(_OP, transpose_weights),
        expert_axes=_validate_expert_axes(expert_axis, group_offset),
        batch_invariant=validate_flag(_OP, "batch_invariant", batch_invariant),
        gemm_options=GemmOptions.from_arguments(_OP, precision, None, implementation),
    )
    first_up_weights = projections.up[0]
    ids, offset = validate_ids_and_offset(
        _OP, expert_ids, group_offset, _count_experts(first_up_weights, options.expert_axes)
    )
    x = validate_operand(_OP, "x", x)
    weights = validate_operand(_OP, "expert_weights", expert_weights)
    return _moe_mlp(
        x, ids, weights, projections, offset, validate_layer(_OP, layer, "w_gate_up", first_up_weights), options
    )


def _validate_expert_axes(expert_axis: Any, group_offset: Any) -> tuple[str, ...]:
    if expert_axis is None:
        return ()
    if group_offset is not None:
        raise ValueError(f"{_OP}: expert_axis cannot be combined with group_offset, since it determines the offset")
    axis_argument = validate_static_argument(_OP, "expert_axis", expert_axis)
    axes = axis_argument if isinstance(axis_argument, tuple) else (axis_argument,)
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes or not set(axes) <= set(manual_axes) or len(set(axes)) < len(axes):
        raise ValueError(
            f"{_OP}: expert_axis must name axes of the shard_map around the call, which are {manual_axes}, "
            f"got {expert_axis!r}. On an explicit mesh, omit it and shard tokens and experts on one axis."
        )
    return axes


def _count_experts(w_gate_up: Any, expert_axes: tuple[str, ...]) -> Any:
    """The global expert count over `expert_axes`. None if `w_gate_up` has too few axes, which raises later."""
    shape = get_weight_shape(w_gate_up)
    if len(shape) < 3:
        return None
    return shape[-3] * lax.axis_size(expert_axes) if expert_axes else shape[-3]


def _make_projection_operands(projection: NamedProjection, numerics: Numerics) -> Projection:
    weights, bias = projection.weights, projection.bias
    if bias is not None:
        bias = cast_epilogue_operand(_OP, projection.bias_name, bias, numerics)
    if weights.quantization is None:
        return Projection(weights.cast_operand(numerics), bias)
    return Projection(weights.values, bias, weights.quantization.scales, weights.quantization.zero_points)


def _get_weight_layout(projection: NamedProjection) -> WeightLayout:
    quantization = projection.weights.quantization
    return WeightLayout(projection.transposed, quantization.block_shape if quantization else None)


@partial(jax.jit, static_argnums=6)
def _moe_mlp(
    x: Array,
    ids: Array,
    weights: Array,
    arguments: ProjectionArguments,
    offset: Array | None,
    layer: Array | None,
    options: _Options,
) -> Array:
    x, ids, weights = map(jnp.asarray, (x, ids, weights))
    if x.ndim == 0:
        raise ValueError(f"{_OP}: x must have shape [..., D], got ()")
    projections = validate_projections(_OP, arguments, x, options.gate, options.transposed, layer is not None)
    require_shape(_OP, "expert_ids", ids, (*x.shape[:-1], ids.shape[-1] if ids.ndim else "k"), f"for x {x.shape}")
    require_shape(_OP, "expert_weights", weights, ids.shape, "like expert_ids")

    promotion_operands = get_promotion_operands(_OP, "x", x, *(projection.weights for projection in projections))
    numerics, dtype = options.gemm_options.resolve_numerics(
        _OP, promotion_operands, inexact=True, batch_invariant=options.batch_invariant
    )
    operands = MoeOperands(
        x=cast_to_varying(options.expert_axes, x.astype(numerics.dtype)),
        ids=compute_local_ids(_OP, ids, offset),
        weights=cast_epilogue_operand(_OP, "expert_weights", weights, numerics),
        projections=tuple(_make_projection_operands(projection, numerics) for projection in projections),
        layer=normalize_layer_index(_OP, layer, projections[0].weights.values),
    )
    op = Moe.create(operands, tuple(map(_get_weight_layout, projections)), options.gate, numerics, options.expert_axes)
    return apply_differentiable(op, *jax.tree.leaves(operands)).astype(dtype)
