"""Assigns mesh axes to the subscripts of an operation."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import partial

from jax.sharding import AbstractMesh, PartitionSpec

from .rule import PairedAxis, ShardingRule, get_base_subscript


def get_mesh_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a PartitionSpec."""
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


@dataclasses.dataclass(frozen=True)
class Layout:
    axes: Mapping[str, tuple[str, ...]]  # the mesh axes of each sharded subscript
    paired_axis: PairedAxis | None  # sharded like its base subscript

    def get_spec(self, subscripts: str) -> PartitionSpec:
        return PartitionSpec(*(self._get_mesh_axes(subscript) or None for subscript in subscripts))

    def get_reduction_axes(self, subscripts: str) -> tuple[str, ...]:
        """The mesh axes over which a result with these subscripts is a partial sum."""
        kept_axes = {axis for subscript in subscripts for axis in self._get_mesh_axes(subscript)}
        used_axes = dict.fromkeys(axis for axes in self.axes.values() for axis in axes)
        return tuple(axis for axis in used_axes if axis not in kept_axes)

    def _get_mesh_axes(self, subscript: str) -> tuple[str, ...]:
        return self.axes.get(get_base_subscript(self.paired_axis, subscript), ())


def _get_priority(subscript: str, subscripts: str) -> tuple[int, bool]:
    """If two subscripts request one mesh axis, the lower priority value gets it and the other operand is all-gathered.

    Groups come first, so expert parallelism moves activations. Batch axes and rows come next, so FSDP moves weights.
    Among the other subscripts the weights take precedence, so tensor parallelism never moves them.
    """
    priority = 1 if subscript.isupper() else {"g": 0, "m": 2}.get(subscript, 3)
    is_activation = "m" in subscripts
    return priority, is_activation


def _list_requested_axes(
    op: ShardingRule, specs: Sequence[PartitionSpec], candidate_subscripts: str | None
) -> list[tuple[str, tuple[str, ...]]]:
    """Each subscript with the mesh axes that an operand or result shards it on, in order of priority."""
    fixed_subscripts = {
        *op.replicated_subscripts,
        *dict(op.placement),
        *(block.subscript for block in op.block_subscripts),
    }
    resolve_subscript = partial(get_base_subscript, op.paired_axis)
    requests = []
    for subscripts, spec in zip(op.inputs + op.outputs, specs, strict=False):
        for subscript, entry in zip(subscripts, spec.partitions, strict=False):
            is_candidate = candidate_subscripts is None or resolve_subscript(subscript) in map(
                resolve_subscript, candidate_subscripts
            )
            if entry and is_candidate and subscript not in fixed_subscripts:
                requests.append(
                    (_get_priority(subscript, subscripts), resolve_subscript(subscript), get_mesh_axes(entry))
                )
    requests.sort(key=lambda request: request[0])
    return [(subscript, axes) for _, subscript, axes in requests]


def select_layout(
    op: ShardingRule,
    specs: Sequence[PartitionSpec],
    lengths: Mapping[str, int],
    mesh: AbstractMesh,
    candidate_subscripts: str | None = None,
) -> Layout:
    """Assigns the axes of `mesh` to the subscripts of `op`, or only to `candidate_subscripts` if they are given.

    `specs` has an entry for each input and then, if known, for each output.
    """
    paired_axis = op.paired_axis
    axes = {
        subscript: fixed_axes
        for subscript, fixed_axes in op.placement
        if fixed_axes and (candidate_subscripts is None or subscript in candidate_subscripts)
    }
    for subscript, requested_axes in _list_requested_axes(op, specs, candidate_subscripts):
        if subscript in axes:
            continue
        assigned_axes = []
        assigned_device_count = 1
        for axis in requested_axes:
            is_unused = not any(axis in used_axes for used_axes in axes.values())
            if is_unused and lengths[subscript] % (assigned_device_count * mesh.shape[axis]) == 0:
                assigned_axes.append(axis)
                assigned_device_count *= mesh.shape[axis]
        if (
            paired_axis is not None
            and paired_axis.is_concatenated
            and subscript == paired_axis.base
            and candidate_subscripts is None
        ):
            assigned_axes.sort(key=mesh.axis_names.index)  # ppermute numbers devices in the mesh's order
        if assigned_axes:
            axes[subscript] = tuple(assigned_axes)
    for block in op.block_subscripts:
        mesh_axes = axes.get(get_base_subscript(paired_axis, block.parent), ())
        shard_count = math.prod(mesh.shape[axis] for axis in mesh_axes)
        if (
            mesh_axes
            and lengths[block.subscript] > 1
            and lengths[block.parent] % (shard_count * block.block_length) == 0
        ):
            axes[block.subscript] = mesh_axes
    return Layout(axes, paired_axis)
