"""The rules that all jaxgemm primitives share. Each has one parameter, `op`, and a list of results."""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from .._backends.ffi.library import LIBRARIES
from .lowering import lower_operation
from .operation import Operation
from .sharding.layout import select_layout
from .sharding.meshes import get_common_mesh


def _get_varying_axes(aval: Any) -> frozenset[str]:
    return aval.manual_axis_type.varying


def _merge_varying_axes(avals: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*map(_get_varying_axes, avals))


def cast_to_varying(axes: Iterable[str], x: Array) -> Array:
    """Casts `x` to vary over the manual `axes`. The transpose sums the gradient over the axes that were added."""
    missing_axes = tuple(sorted(set(axes) - _get_varying_axes(jax.typeof(x)), key=str))
    return lax.pcast(x, missing_axes, to="varying") if missing_axes else x


def unify_varying_axes(operands: Sequence[Array]) -> list[Array]:
    all_axes = _merge_varying_axes(map(jax.typeof, operands))
    return [cast_to_varying(all_axes, x) for x in operands]


def match_variance(x: Array, aval: Any) -> Array:
    """Inside shard_map, gives a gradient or tangent the varying axes of `aval`, summing over any others.

    Operands are not cast to common varying axes, since a scan would save the cast weights at each step. The unreduced
    axes of `aval` are handled by `cast_to_unreduced`.
    """
    kept_axes = _get_varying_axes(aval) | aval.manual_axis_type.unreduced
    extra_axes = tuple(sorted(_get_varying_axes(jax.typeof(x)) - kept_axes, key=str))
    return cast_to_varying(_get_varying_axes(aval), lax.psum(x, extra_axes) if extra_axes else x)


def cast_to_unreduced(gradient: Any, aval: Any) -> Any:
    """Inside shard_map, the gradient of a reduced operand stays a partial sum. `aval` is that gradient's type."""
    if gradient is None:
        return None
    axes = tuple(sorted(_get_varying_axes(jax.typeof(gradient)) & aval.manual_axis_type.unreduced, key=str))
    return lax.pcast(gradient, axes, to="unreduced") if axes else gradient


def _infer_result_avals(*operands: Any, op: Operation) -> list[Any]:
    for x in operands:
        if x.sharding.spec.unreduced or x.manual_axis_type.unreduced:
            raise NotImplementedError(
                f"{op.name}: operands cannot be unreduced, got {x}. Pass it through jax.sharding.reshard "
                "first, or lax.psum inside shard_map."
            )
    lengths = op.get_lengths(operands)
    op.check_limits(lengths)
    meshes = [x.sharding.mesh for x in operands] + [sharding.mesh for sharding in op.shardings or ()]
    mesh = get_common_mesh(meshes)
    specs = [x.sharding.spec for x in operands]
    template_aval = max(operands, key=lambda x: len(_get_varying_axes(x)))
    template_aval = template_aval.update(
        manual_axis_type=template_aval.manual_axis_type.update(varying=_merge_varying_axes(operands))
    )
    results = []
    for i, (subscripts, dtype) in enumerate(zip(op.outputs, op.dtypes, strict=True)):
        spec = (
            op.shardings[i].spec
            if op.shardings
            else select_layout(op, specs, lengths, mesh, subscripts).get_spec(subscripts)
        )
        shape = tuple(lengths[subscript] for subscript in subscripts)
        results.append(
            template_aval.update(shape=shape, dtype=dtype, weak_type=False, sharding=NamedSharding(mesh, spec))
        )
    return [result.lo_ty()[0] for result in results] if op.stacks_partial_sums else results


def _needs_stacking(*operands: Any, op: Operation) -> bool:
    is_unreduced = any(sharding.spec.unreduced for sharding in op.shardings or ())
    return is_unreduced and any(result.is_high for result in _infer_result_avals(*operands, op=op))


def _bind_stacked(primitive: Primitive, *operands: Array, op: Operation) -> list[Any]:
    result_avals = _infer_result_avals(*map(jax.typeof, operands), op=op)
    stacks = primitive.bind(*operands, op=dataclasses.replace(op, stacks_partial_sums=True))
    return [aval.raise_val(stack) for aval, stack in zip(result_avals, stacks, strict=True)]


def define_primitive(name: str) -> Primitive:
    """A primitive with abstract evaluation, eager execution and lowering. The caller adds autodiff and vmap rules."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    compiled = jax.jit(lambda *operands, op: primitive.bind(*operands, op=op), static_argnames="op")

    @primitive.def_impl
    def run_eagerly(*operands: Array, op: Operation) -> Sequence[Array]:
        with jax.disable_jit(False):  # otherwise it would recurse infinitely
            return compiled(*operands, op=op)

    primitive.def_abstract_eval(_infer_result_avals)
    primitive.is_high = _needs_stacking  # type: ignore[method-assign]
    primitive.to_lojax = partial(_bind_stacked, primitive)  # type: ignore
    for platform in (None, *LIBRARIES):
        mlir.register_lowering(primitive, partial(lower_operation, platform=platform), platform=platform)
    return primitive


def move_batch_to_front(
    op: Operation, operands: Sequence[Array], axes: Sequence[int | None]
) -> tuple[list[Array], tuple[NamedSharding, ...] | None]:
    """For a vmap rule: the operands with the mapped axis first, and the result shardings with that axis added."""
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    if op.shardings is None:
        return operands, None
    mapped_operand = next(x for x, axis in zip(operands, axes, strict=True) if axis is not None)
    return operands, tuple(add_batch_axis_sharding(mapped_operand, sharding) for sharding in op.shardings)


def broadcast_to_batch(mapped_operand: Array, x: Array) -> Array:
    """Broadcasts `x` along the leading axis of `mapped_operand`."""
    sharding = add_batch_axis_sharding(mapped_operand, jax.typeof(x).sharding)
    return jnp.broadcast_to(x, (mapped_operand.shape[0], *x.shape), out_sharding=sharding)


def add_batch_axis_sharding(mapped_operand: Array, sharding: NamedSharding) -> NamedSharding:
    """`sharding` with an extra leading axis, sharded like the leading axis of `mapped_operand`."""
    mapped_sharding = jax.typeof(mapped_operand).sharding
    mesh = mapped_sharding.mesh if sharding.mesh.empty else sharding.mesh
    return NamedSharding(
        mesh, sharding.spec.update(partitions=(mapped_sharding.spec.partitions[0], *sharding.spec.partitions))
    )
