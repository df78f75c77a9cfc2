"""The GEMM that an op requests, and its conversion to one shard's `GemmProblem`.

Its subscripts are m, k and n (matrix axes), g (local groups), s (all groups, in the sizes) and l (layers).
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array, lax

from ..._backends.problem import GemmProblem, Groups, Operand
from ..._backends.protocol import Backend
from ..._backends.reference import REFERENCE
from ..._dtypes import FLOAT_DTYPES, get_accumulator_dtype, get_arithmetic_dtype, promote_dtypes
from ..._numerics import Numerics, raise_batch_invariance_error
from ..._quantization.blocks import QuantizationParams, has_scale_gradient
from ..._transforms.limits import MAX_BATCH_RANK, require_index_range
from ..._transforms.operation import Operation
from ..._transforms.sharding.rule import BlockSubscript
from ..._transforms.sharding.shard import Shard
from ..scale_gradient import compute_scale_gradient
from ..weight_shards import ShardBlocks, StoredWeights, get_zero_point_subscripts, prepare_weights
from .batch_merging import compute_with_merged_batch
from .operands import GemmOperands


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmOperation(Operation):
    operand_names: tuple[str, ...]  # the fields of `GemmOperands` that are present, in input order
    numerics: Numerics
    group_count: int | None  # the number of groups in the weights; None for a dense GEMM
    has_offset: bool = False  # if False, the first group is statically 0
    replicated_subscripts: str = "sl"  # a shard needs every group size to locate its rows, and may read any layer

    @classmethod
    def create(
        cls,
        name: str,
        subscripts: GemmOperands,
        out: str,
        numerics: Numerics,
        dtype: np.dtype,
        group_count: int | None = None,
        **fields: Any,
    ) -> Self:
        return cls(
            name=name,
            inputs=subscripts.to_tuple(),
            outputs=(out,),
            dtypes=(dtype,),
            implementation=numerics.implementation,
            operand_names=subscripts.get_names(),
            numerics=numerics,
            group_count=group_count,
            **fields,
        )

    def unflatten_operands(self, items: Sequence[Any]) -> GemmOperands:
        """Builds `GemmOperands` from one item for each input."""
        return GemmOperands(**dict(zip(self.operand_names, items, strict=True)))

    @property
    def subscripts(self) -> GemmOperands:
        return self.unflatten_operands(self.inputs)

    @property
    def out(self) -> str:
        return self.outputs[0]

    def replace_subscripts(self, subscripts: GemmOperands, **changes: Any) -> Self:
        if subscripts.scales is None and subscripts.cotangent is None:
            changes["block_subscripts"] = ()
        return dataclasses.replace(self, inputs=subscripts.to_tuple(), operand_names=subscripts.get_names(), **changes)

    def attach_quantization(
        self, operands: GemmOperands, quantization: QuantizationParams | None
    ) -> tuple[Self, GemmOperands]:
        """Adds the scales and zero points of b to the operation and to `operands`, if `quantization` is given."""
        if quantization is None:
            return self, operands
        b_subscripts = self.subscripts.b
        block_subscripts = BlockSubscript.for_matrix(b_subscripts[-2:], quantization.block_shape)
        scale_subscripts = b_subscripts[:-2] + "".join(block.subscript for block in block_subscripts)
        subscripts = self.subscripts._replace(
            scales=scale_subscripts, zero_points=get_zero_point_subscripts(quantization.zero_points, scale_subscripts)
        )
        operands = operands._replace(scales=quantization.scales, zero_points=quantization.zero_points)
        return self.replace_subscripts(subscripts, block_subscripts=block_subscripts), operands

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The quantisation block shape of b, or () if b is not quantised."""
        return tuple(block.block_length for block in self.block_subscripts)

    def get_lengths(self, operands: Sequence[Any]) -> dict[str, int]:
        lengths = super().get_lengths(operands)
        if self.group_count is not None:
            lengths["g"] = self.group_count
        for block in self.block_subscripts:
            lengths.setdefault(block.subscript, -(-lengths[block.parent] // block.block_length))
        return lengths

    def get_differentiable_mask(self, operands: Sequence[Array]) -> tuple[bool, ...]:
        scales = self.unflatten_operands(operands).scales
        mask = {
            "b": not self.block_subscripts,
            "scales": scales is None or has_scale_gradient(scales.dtype),
            "zero_points": False,
        }
        return tuple(mask.get(name, True) for name in self.operand_names)

    def check_limits(self, lengths: dict[str, int]) -> None:
        is_dense = self.group_count is None
        if is_dense and self.implementation == "reference":
            return  # XLA's dot has no such limits
        for subscript in "mkn":
            require_index_range(self.name, f"the length {subscript.upper()}", lengths[subscript])
        batch_subscripts = sorted(filter(str.isupper, lengths))
        batch_size = math.prod(lengths[subscript] for subscript in batch_subscripts)
        group_count = 1 if is_dense else lengths["g"]
        require_index_range(self.name, "the number of matrices", batch_size * group_count * lengths.get("l", 1))
        if "g" in self.out:
            reduced_batch_size = math.prod(
                lengths[subscript] for subscript in batch_subscripts if subscript not in self.out
            )
            require_index_range(self.name, "the number of rows in one reduction", reduced_batch_size * lengths["m"])

        # The kernels merge adjacent batch axes that appear in the same set of arrays.
        occurrences = [
            [subscript in array_subscripts for array_subscripts in self.inputs + self.outputs]
            for subscript in batch_subscripts
            if lengths[subscript] != 1
        ]
        batch_rank = len(list(itertools.groupby(occurrences)))
        if batch_rank > MAX_BATCH_RANK and self.implementation != "reference":
            raise ValueError(
                f"{self.name}: at most {MAX_BATCH_RANK} nested batch axes can map different operands, "
                f"got {batch_rank}. Merge some of them, or pass implementation='reference'."
            )

    def compute(self, backend: Backend, shard: Shard, *operands: Array) -> Sequence[Array]:
        if self.numerics.batch_invariant and backend is REFERENCE:
            raise_batch_invariance_error(self.name)
        named_operands = self.unflatten_operands(list(map(Operand, operands, self.inputs)))
        if named_operands.cotangent is not None:
            return [self._compute_scale_gradient(backend, shard, named_operands)]
        stored_weights, weight_subscripts = self._align_weights(named_operands)
        matrices, bias, layer = prepare_weights(stored_weights, self.block_subscripts, shard, self.numerics)
        a, b = named_operands.a, matrices._replace(subscripts=weight_subscripts)
        if bias is not None:
            named_operands = named_operands._replace(bias=Operand(bias, named_operands.bias.subscripts))
        dtype = self.numerics.get_compute_dtype(a.array.dtype, a.array.dtype if b.quantization else b.array.dtype)
        # Backends support only a quantised rhs, so a quantised lhs is computed as the transposed GEMM.
        is_transposed = b.quantization is not None and self.out[-2] in b.subscripts
        out = self.out[:-2] + self.out[-1] + self.out[-2] if is_transposed else self.out
        lhs, rhs = (a, b) if out[-2] in a.subscripts else (b, a)
        problem = GemmProblem(
            lhs=_downcast_if_wider(dtype, lhs),
            rhs=_downcast_if_wider(dtype, rhs),
            groups=self._get_local_groups(shard, named_operands, self.get_lengths(operands)),
            bias=self._get_local_bias(shard, named_operands),
            out=out,
            dtype=get_arithmetic_dtype(self.dtypes[0]),
            numerics=dataclasses.replace(self.numerics, dtype=dtype),
            layer=layer,
        )
        result = compute_with_merged_batch(backend.compute_gemm, problem).astype(self.dtypes[0])
        return [result.mT if is_transposed else result]

    def _align_weights(self, named_operands: GemmOperands) -> tuple[StoredWeights, str]:
        """Gives the values, scales and zero points the same leading axes, of length 1 where one lacks a subscript."""
        weight_operands = (named_operands.b, named_operands.scales, named_operands.zero_points)
        used_subscripts = "".join(x.subscripts for x in weight_operands if x is not None)
        batch_subscripts = sorted(set(filter(str.isupper, used_subscripts)), reverse=True)
        subscripts = "".join([*batch_subscripts, *filter(str.islower, named_operands.b.subscripts)])
        scale_subscripts = subscripts[:-2] + "".join(block.subscript for block in self.block_subscripts)
        scales, zero_points = (
            None if x is None else x.expand_dims(scale_subscripts)
            for x in (named_operands.scales, named_operands.zero_points)
        )
        bias, layer = (None if x is None else x.array for x in (named_operands.bias, named_operands.layer))
        return StoredWeights(named_operands.b.expand_dims(subscripts), bias, scales, zero_points, layer), subscripts

    def _compute_scale_gradient(self, backend: Backend, shard: Shard, named_operands: GemmOperands) -> Array:
        """The gradient of one layer's scales, reduced from tiles of the weight gradient."""
        weights, subscripts = self._align_weights(named_operands)
        operands = named_operands.drop_quantization()._replace(b=named_operands.cotangent, layer=None)
        operand_subscripts = GemmOperands._make(None if x is None else x.subscripts for x in operands)
        # The weights' gradient keeps the batch axes of the result and of the values, and is summed over the others.
        batch_subscripts = sorted(set(filter(str.isupper, subscripts + self.out)), reverse=True)
        stack_subscripts = "".join(batch_subscripts + [subscript for subscript in subscripts if subscript.islower()])
        tile_subscripts = stack_subscripts.replace("l", "")
        computed_subscripts = "".join(
            x for x in tile_subscripts if x.islower() or x in "".join(operand_subscripts.to_tuple())
        )
        dtype = get_accumulator_dtype(self.numerics.dtype)
        wgrad = self.replace_subscripts(operand_subscripts, outputs=(computed_subscripts,), dtypes=(dtype,))

        def compute_weight_gradient(start: Array, row_count: int) -> Array:
            arrays = [
                lax.dynamic_slice_in_dim(x.array, start, row_count, x.subscripts.index(subscripts[-2]))
                if subscripts[-2] in x.subscripts
                else x.array
                for x in operands.to_tuple()
            ]
            return Operand(wgrad.compute(backend, shard, *arrays)[0], computed_subscripts).expand_dims(tile_subscripts)

        def add_batch_axes(array: Array) -> Array:
            return Operand(array, subscripts).expand_dims(stack_subscripts)

        shard_blocks = ShardBlocks.from_shard(self.block_subscripts, shard, weights.values.shape)
        values, zero_points = jax.tree.map(add_batch_axes, (weights.values, weights.zero_points))
        if zero_points is not None:
            zero_points = shard_blocks.split_blocks(zero_points)
        gradient = compute_scale_gradient(
            values, zero_points, shard_blocks.shape, weights.layer, compute_weight_gradient
        )
        summed_axes = [axis for axis, subscript in enumerate(batch_subscripts) if subscript not in self.out]
        return shard_blocks.merge_blocks(gradient.sum(summed_axes)).astype(self.dtypes[0])

    def _get_local_groups(self, shard: Shard, named_operands: GemmOperands, lengths: dict[str, int]) -> Groups | None:
        if self.group_count is None:
            return None
        local_group_count = self.group_count // shard.get_shard_count("g")
        offset = named_operands.first_group
        return Groups(
            sizes=named_operands.sizes,
            first_group=Operand(offset.array + shard.get_offset("g", local_group_count), offset.subscripts),
            first_row=shard.get_offset("m", lengths["m"]),
            local_group_count=local_group_count,
            has_origin=self.has_offset or shard.get_shard_count("g") * shard.get_shard_count("m") > 1,
        )

    def _get_local_bias(self, shard: Shard, named_operands: GemmOperands) -> Operand | None:
        bias = named_operands.bias
        if bias is None:
            return None
        reduced_subscripts = set(named_operands.a.subscripts + named_operands.b.subscripts) - set(
            self.out + bias.subscripts
        )
        return Operand(shard.keep_on_first_shard(bias.array, reduced_subscripts), bias.subscripts)


def _downcast_if_wider(dtype: np.dtype, operand: Operand) -> Operand:
    operand_dtype = operand.array.dtype
    is_wider = operand_dtype in FLOAT_DTYPES and promote_dtypes(operand_dtype, dtype) != dtype
    return operand.astype(dtype) if is_wider else operand
