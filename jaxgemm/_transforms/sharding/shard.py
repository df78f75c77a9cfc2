"""The mesh axes and offsets of the shard that an operation computes."""

import dataclasses
from collections.abc import Container, Mapping

import jax.numpy as jnp
from jax import Array, lax

from .rule import PairedAxis, get_base_subscript


@dataclasses.dataclass(frozen=True)
class Shard:
    """This device's slice of each sharded subscript."""

    axes: Mapping[str, tuple[str, ...]]  # the manual mesh axes of each sharded subscript
    paired_axis: PairedAxis | None = None
    # The shard is a contiguous slice of a concatenated `paired_axis`, so the operation must call `exchange_halves`.
    has_unaligned_halves: bool = False

    def get_base_subscript(self, subscript: str) -> str:
        return get_base_subscript(self.paired_axis, subscript)

    def get_shard_count(self, subscript: str) -> int:
        return lax.axis_size(self.axes[subscript]) if subscript in self.axes else 1

    def get_offset(self, subscript: str, length: int) -> Array | int:
        """The global index of this shard's first entry along `subscript`, whose local length is `length`."""
        return lax.axis_index(self.axes[subscript]) * length if subscript in self.axes else 0

    def keep_on_first_shard(self, x: Array, subscripts: Container[str]) -> Array:
        """`x` on the first shard along `subscripts` and zeros on the others, so that an all-reduce counts it once."""
        axes = tuple(axis for subscript, axes in self.axes.items() if subscript in subscripts for axis in axes)
        return jnp.where(lax.axis_index(axes) == 0, x, 0) if axes else x
