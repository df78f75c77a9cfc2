"""The sharding of an MoE layer's experts, and the resulting layout of its saved pre-activation.

The saved rows are valid only under the layout that produced them. So if the experts are sharded, the layout is fixed at
trace time for both the forward and the backward pass.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax import Array, lax

from ..._transforms.sharding.layout import get_mesh_axes
from ..._transforms.sharding.meshes import get_common_mesh
from ..._transforms.sharding.rule import Placement
from .expert_parallel import compute_capacity


class ExpertPlacement(NamedTuple):
    saved_row_subscripts: str | None  # the leading subscripts of the saved pre-activation; None if nothing is saved
    placement: Placement = ()
    known_lengths: tuple[tuple[str, int], ...] = ()
    manual_axes: tuple[str, ...] = ()  # the axes of the caller's shard_map that shard both tokens and experts
    exchange_axes: tuple[str, ...] = ()  # the all-to-all axes: manual or explicit, sharding tokens and experts

    @classmethod
    def from_shardings(
        cls, token_subscripts: str, x: Array, ids: Array, matrices: Array, manual_axes: tuple[str, ...]
    ) -> "ExpertPlacement":
        """The placement for the shardings of `x` and `matrices`. `token_subscripts` labels the leading axes of `x`."""
        sharding = jax.typeof(matrices).sharding
        mesh = get_common_mesh([sharding.mesh, jax.typeof(x).sharding.mesh])

        def count_devices(axes: Iterable[str]) -> int:
            return math.prod(mesh.shape[axis] for axis in axes)

        # Mesh axes of size 1 are ignored.
        manual_axes = tuple(axis for axis in manual_axes if lax.axis_size(axis) > 1)
        expert_axes = tuple(axis for axis in get_mesh_axes(sharding.spec.partitions[-3]) if mesh.shape[axis] > 1)
        if 0 in (ids.size, matrices.shape[-3]):
            return cls(token_subscripts + "j")  # there are no assignments or no experts
        has_static_shape = not jax.export.is_symbolic_dim(ids.size)  # the capacity depends on `ids.size`
        if manual_axes and not has_static_shape:
            raise ValueError(f"moe_mlp: expert_axis needs expert_ids of a shape that is not symbolic, got {ids.shape}")
        if count_devices(mesh.auto_axes) > 1:
            # XLA chooses the layout at compile time, separately for each pass.
            return cls(None, (), (), manual_axes, manual_axes) if manual_axes else cls(token_subscripts + "j")

        token_placement = tuple(
            zip(token_subscripts, map(get_mesh_axes, jax.typeof(x).sharding.spec.partitions), strict=False)
        )
        token_axes = tuple(axis for _, axes in token_placement for axis in axes)
        exchange_axes = manual_axes + tuple(axis for axis in expert_axes if axis in token_axes)
        if exchange_axes and has_static_shape:
            shard_count = lax.axis_size(manual_axes) * count_devices(expert_axes)
            row_axes = tuple(dict.fromkeys(token_axes + expert_axes))
            destination_count = shard_count // count_devices(axis for axis in expert_axes if axis not in token_axes)
            row_count = (
                count_devices(row_axes)
                * destination_count
                * compute_capacity(ids.size // count_devices(token_axes), shard_count)
            )
            placement = (("g", expert_axes), ("c", row_axes), *token_placement)
            return cls("c", placement, (("c", row_count),), manual_axes, exchange_axes)
        if expert_axes:
            return cls(
                token_subscripts + "pj", (("g", expert_axes), ("p", expert_axes)), (("p", count_devices(expert_axes)),)
            )
        return cls(token_subscripts + "j")
