"""One shard of a GEMM as every backend receives it: operands, transposes, batch axes and groups."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._dtypes import get_accumulator_dtype
from .._numerics import Numerics
from .._quantization.blocks import QuantizationParams


class Operand(NamedTuple):
    """An input of a GEMM. With `quantization` it represents `(array - zero_points) * scales`."""

    array: Array
    subscripts: str = ""  # einsum subscripts; empty where the consumer defines the axis order
    quantization: QuantizationParams | None = None

    def astype(self, dtype: np.dtype) -> "Operand":
        return self._replace(array=self.array.astype(dtype))

    def expand_dims(self, subscripts: Sequence[str]) -> Array:
        """`array`, with an axis of length 1 inserted for each of `subscripts` that it lacks."""
        missing_axes = [axis for axis, subscript in enumerate(subscripts) if subscript not in self.subscripts]
        return jnp.expand_dims(self.array, missing_axes)

    def align_axes(self, leading_subscripts: Sequence[str]) -> "Operand":
        """Applies `expand_dims` to the array, scales and zero points. The result's axes are positional."""

        def expand_array(array: Array) -> Array:
            return Operand(array, self.subscripts).expand_dims(leading_subscripts)

        return Operand(
            expand_array(self.array),
            quantization=self.quantization.map_arrays(expand_array) if self.quantization else None,
        )


class Groups(NamedTuple):
    sizes: Operand  # the sizes of all groups, including those on other shards
    first_group: Operand
    first_row: Array | int
    local_group_count: int
    has_origin: bool  # False if `first_group` and `first_row` are statically 0


@dataclasses.dataclass(frozen=True)
class GemmProblem:
    """`lhs @ rhs + bias`. The result's subscripts are `out`: its rows come from `lhs` and its columns from `rhs`.

    The operands are multiplied in `numerics.dtype`. A narrower operand is upcast one tile at a time.
    """

    lhs: Operand
    rhs: Operand
    groups: Groups | None
    bias: Operand | None
    out: str
    dtype: np.dtype
    numerics: Numerics
    layer: Array | None = None  # indexes the axis l of `rhs`, its scales and zero points, and `bias`

    def __post_init__(self) -> None:
        if self.lhs.quantization is not None:
            raise NotImplementedError(f"no backend implements a quantised lhs, got {self.lhs.array.dtype} with scales")

    @property
    def transpose_lhs(self) -> bool:
        return self.lhs.subscripts[-1] == self.out[-2]

    @property
    def transpose_rhs(self) -> bool:
        return self.rhs.subscripts[-2] == self.out[-1]

    @cached_property
    def lengths(self) -> dict[str, int]:
        operands = [self.lhs, self.rhs, *self._group_operands]
        if self.bias is not None:
            operands.append(self.bias)
        lengths: dict[str, int] = {}
        for operand in operands:
            lengths.update(zip(operand.subscripts, operand.array.shape, strict=True))
        lengths["g"] = self.groups.local_group_count if self.groups else 1
        return lengths

    @property
    def batch_subscripts(self) -> list[str]:
        """The subscripts of the batch axes, outermost first."""
        return sorted(filter(str.isupper, self.lengths), reverse=True)

    @property
    def unreduced_subscripts(self) -> str:
        """The subscripts that a kernel cannot reduce over, because a row's group varies along them."""
        return "" if "g" in self.out else self.group_subscripts

    @property
    def group_subscripts(self) -> str:
        return "".join(operand.subscripts for operand in self._group_operands)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The batch shape that a kernel writes: 1 along each axis that it reduces."""
        kept_subscripts = self.out + self.unreduced_subscripts
        return tuple(
            self.lengths[subscript] if subscript in kept_subscripts else 1 for subscript in self.batch_subscripts
        )

    def get_output_dtype(self, unreduced_subscripts: Sequence[str]) -> np.dtype:
        """The dtype that a kernel writes: the accumulator's if `finalize_result` still has to reduce a batch axis."""
        needs_reduction = any(
            subscript in unreduced_subscripts and subscript not in self.out for subscript in self.batch_subscripts
        )
        return get_accumulator_dtype(self.numerics.dtype) if needs_reduction else self.dtype

    def finalize_result(self, result: Array) -> Array:
        """Sums `result`, which has every batch axis, over those that are not in `out`, and casts it to `dtype`."""
        absent_axes = [axis for axis, subscript in enumerate(self.batch_subscripts) if subscript not in self.out]
        reduced_axes = [axis for axis in absent_axes if result.shape[axis] != 1]
        if reduced_axes:
            result = result.sum(reduced_axes)
        shape = [self.lengths[subscript] for subscript in self.out]
        return result.reshape(shape).astype(self.dtype)

    @property
    def _group_operands(self) -> list[Operand]:
        """The operands that define each group's row range."""
        return [self.groups.sizes, self.groups.first_group] if self.groups else []
