"""The einsum subscripts of an operation, and its constraints on how they are sharded.

An operation labels each axis of its operands and results with one character. Lowercase letters are its own axes, of
which g is the groups or experts, m the rows and l the layers of a stack. A-Z are batch axes, and each new one is
prepended. Greek letters are the block axes of scales and zero points.

A result that lacks a sharded subscript is the sum over those shards.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

# Subscripts, each with the mesh axes that must shard it. Unlike other subscripts, two of these may share a mesh axis.
Placement = tuple[tuple[str, tuple[str, ...]], ...]


class BlockSubscript(NamedTuple):
    """An axis of the scales. It is sharded like `parent` if each shard has whole blocks, and otherwise replicated."""

    subscript: str
    parent: str  # the axis of the values that is divided into blocks
    block_length: int

    @classmethod
    def for_matrix(
        cls, subscripts: str, block_shape: Sequence[int] | None, used_count: int = 0
    ) -> tuple["BlockSubscript", ...]:
        """A matrix's block subscripts, after the `used_count` that are already in use. () if `block_shape` is None."""
        first_code_point = ord("\N{GREEK SMALL LETTER ALPHA}") + used_count
        return tuple(
            cls(chr(first_code_point + axis), subscripts[axis], block_length)
            for axis, block_length in enumerate(block_shape or ())
        )


class PairedAxis(NamedTuple):
    """An axis with two entries for each index of the axis `base`, and which is sharded like `base`."""

    subscript: str
    base: str
    is_concatenated: bool  # the layout is [first entries | second entries]; otherwise they are interleaved


def get_base_subscript(paired_axis: PairedAxis | None, subscript: str) -> str:
    """The subscript whose mesh axes shard `subscript`."""
    return paired_axis.base if paired_axis is not None and subscript == paired_axis.subscript else subscript


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardingRule:
    """The part of an operation that partitioning depends on."""

    name: str  # the public op, for error messages
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    known_lengths: tuple[tuple[str, int], ...] = ()  # for subscripts that no input has
    replicated_subscripts: str = ""  # the subscripts that are never sharded
    placement: Placement = ()
    block_subscripts: tuple[BlockSubscript, ...] = ()
    paired_axis: PairedAxis | None = None
    stacks_partial_sums: bool = False  # unreduced results are in their lowered form: see `partial_sums.py`

    def get_lengths(self, operands: Sequence[Any]) -> dict[str, int]:
        """The length of every subscript. `operands` may be arrays or abstract values."""
        lengths = dict(self.known_lengths)
        for subscripts, x in zip(self.inputs, operands, strict=True):
            lengths.update(zip(subscripts, x.shape, strict=True))
        if self.paired_axis is not None and self.paired_axis.subscript in lengths:
            lengths.setdefault(self.paired_axis.base, lengths[self.paired_axis.subscript] // 2)
        return lengths

    def exchanges_own_halves(self, lengths: dict[str, int]) -> bool:
        """Whether the operation accepts contiguous shards of a concatenated `paired_axis`.

        If not, `exchange_halves` is applied to its operands and results.
        """
        return False
