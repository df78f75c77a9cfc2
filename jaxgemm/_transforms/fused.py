"""The primitive for all nonlinear kernels.

On the reference backend, a fused operation consists of operations that JAX can transform, and its GEMMs still run on
the kernels. Transforming it gives a derived operation, whose shards run the transformed reference version. So every
result can be transformed again, is sharded by the same subscripts, and stays opaque: JAX saves only its operands.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching

from .._backends.protocol import Backend
from .._backends.reference import REFERENCE
from .operation import Operation, prepend_subscript
from .primitive import broadcast_to_batch, cast_to_unreduced, define_primitive, match_variance, move_batch_to_front
from .sharding.shard import Shard

fused_p = define_primitive("jaxgemm_fused")

Mask = tuple[bool, ...]


def select_masked(mask: Sequence[bool], items: Sequence[Any], mask_value: bool = True) -> tuple[Any, ...]:
    return tuple(item for item, flag in zip(items, mask, strict=True) if flag == mask_value)


def merge_masked(mask: Mask, masked: Sequence[Any], unmasked: Sequence[Any]) -> list[Any]:
    sources = {True: iter(masked), False: iter(unmasked)}
    return [next(sources[flag]) for flag in mask]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedOperation(Operation):
    def __call__(self, *operands: Array) -> Sequence[Array]:
        return fused_p.bind(*operands, op=self)

    def get_row_masks(self) -> tuple[Mask, Mask]:
        """Masks of the inputs and outputs whose leading axes, of any number, index independent rows."""
        return (False,) * len(self.inputs), (False,) * len(self.outputs)

    @property
    def is_batch_invariant(self) -> bool:
        return False

    def is_linear_in(self, mask: Mask) -> bool:
        """Whether the operation is linear in the masked inputs, and so is its own JVP."""
        return False

    def add_row_axis(self, subscript: str) -> Self:
        """The same operation, with `subscript` as an extra leading row axis."""
        input_mask, output_mask = self.get_row_masks()
        return dataclasses.replace(
            self,
            inputs=prepend_subscript(subscript, self.inputs, input_mask),
            outputs=prepend_subscript(subscript, self.outputs, output_mask),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DerivedOperation(FusedOperation):
    base: FusedOperation = dataclasses.field(repr=False)
    mask: Mask  # selects among the inputs of `base`

    @classmethod
    def from_base(
        cls, base: FusedOperation, mask: Mask, inputs: Sequence[str], outputs: Sequence[str], avals: Sequence[Any]
    ) -> Self:
        """An operation with the sharding constraints of `base`. `avals` has the abstract value of each result."""
        return cls(
            name=base.name,
            implementation=base.implementation,
            paired_axis=base.paired_axis,
            replicated_subscripts=base.replicated_subscripts,
            known_lengths=base.known_lengths,
            placement=base.placement,
            block_subscripts=base.block_subscripts,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            dtypes=tuple(x.dtype for x in avals),
            shardings=tuple(x.sharding for x in avals),
            base=base,
            mask=mask,
        )

    def add_row_axis(self, subscript: str) -> Self:
        return dataclasses.replace(super().add_row_axis(subscript), base=self.base.add_row_axis(subscript))

    @property
    def is_batch_invariant(self) -> bool:
        return self.base.is_batch_invariant

    def exchanges_own_halves(self, lengths: dict[str, int]) -> bool:
        return self.base.exchanges_own_halves(lengths)

    def _compute_base(
        self, backend: Backend, shard: Shard, unmasked: Sequence[Array], *masked: Array
    ) -> tuple[Array, ...]:
        return tuple(self.base.compute(backend, shard, *merge_masked(self.mask, masked, unmasked)))


class TangentOperation(DerivedOperation):
    """The JVP of `base`. Takes its operands, then the tangents of the masked ones."""

    def compute(self, backend: Backend, shard: Shard, *operands: Array) -> Sequence[Array]:
        primals = operands[: len(self.mask)]
        tangents = operands[len(self.mask) :]
        function = partial(self._compute_base, REFERENCE, shard, select_masked(self.mask, primals, False))
        return jax.jvp(function, select_masked(self.mask, primals), tangents)[1]


class TransposedOperation(DerivedOperation):
    """The transpose of `base`, which is linear in its masked operands. Takes the unmasked ones, then the cotangents."""

    def compute(self, backend: Backend, shard: Shard, *operands: Array) -> Sequence[Array]:
        known_count = self.mask.count(False)
        lengths = self.get_lengths(operands)
        linear_operands = [
            jnp.zeros([lengths[subscript] for subscript in subscripts], dtype)
            for subscripts, dtype in zip(self.outputs, self.dtypes, strict=True)
        ]
        return jax.linear_transpose(
            partial(self._compute_base, REFERENCE, shard, operands[:known_count]), *linear_operands
        )(operands[known_count:])

    def get_row_masks(self) -> tuple[Mask, Mask]:
        input_mask, output_mask = self.base.get_row_masks()
        return select_masked(self.mask, input_mask, False) + output_mask, select_masked(self.mask, input_mask)


class BatchedOperation(DerivedOperation):
    """`base` mapped over the first axis of its masked operands."""

    def compute(self, backend: Backend, shard: Shard, *operands: Array) -> Sequence[Array]:
        shared_operands = select_masked(self.mask, operands, False)
        mapped_operands = select_masked(self.mask, operands)
        if self.is_batch_invariant:  # only the kernels fix the accumulation order, and they cannot be vmapped
            return lax.map(
                lambda element: self._compute_base(backend, shard, shared_operands, *element), mapped_operands
            )
        return jax.vmap(partial(self._compute_base, REFERENCE, shard, shared_operands))(*mapped_operands)


def _jvp_rule(
    operands: Sequence[Array], tangents: Sequence[Any], *, op: FusedOperation
) -> tuple[Sequence[Array], Sequence[Array]]:
    results = op(*operands)
    is_perturbed = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    if op.is_linear_in(is_perturbed):
        constants = select_masked(is_perturbed, operands, False)
        return results, op(*merge_masked(is_perturbed, select_masked(is_perturbed, tangents), constants))
    tangent_op = TangentOperation.from_base(
        op,
        is_perturbed,
        op.inputs + select_masked(is_perturbed, op.inputs),
        op.outputs,
        [jax.typeof(x) for x in results],
    )
    return results, tangent_op(*operands, *select_masked(is_perturbed, tangents))


def _transpose_rule(cotangents: Sequence[Any], *operands: Any, op: FusedOperation) -> list[Array | None]:
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    is_linear = tuple(map(ad.is_undefined_primal, operands))
    if isinstance(op, TransposedOperation) and not any(is_linear[: (known_count := op.mask.count(False))]):
        # Transposing twice gives `base`, which runs on the kernels.
        avals = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x).to_ct_aval() for x in operands[known_count:]]
        base = dataclasses.replace(op.base, shardings=tuple(x.sharding for x in avals))
        results = select_masked(
            is_linear[known_count:], base(*merge_masked(op.mask, cotangents, operands[:known_count]))
        )
    else:
        inputs = select_masked(is_linear, op.inputs, False) + op.outputs
        avals = [x.aval for x in select_masked(is_linear, operands)]
        transposed_op = TransposedOperation.from_base(op, is_linear, inputs, select_masked(is_linear, op.inputs), avals)
        results = tuple(transposed_op(*select_masked(is_linear, operands, False), *cotangents))
    results = tuple(
        cast_to_unreduced(match_variance(result, x.aval), x.aval)
        for result, x in zip(results, select_masked(is_linear, operands), strict=True)
    )
    return merge_masked(is_linear, results, [None] * len(is_linear))


def _batching_rule(
    operands: Sequence[Array], axes: Sequence[int | None], *, op: FusedOperation
) -> tuple[Sequence[Array], list[int]]:
    subscript = op.make_batch_subscript()
    mapped_mask = tuple(axis is not None for axis in axes)
    operands, shardings = move_batch_to_front(op, operands, axes)
    row_inputs, row_outputs = op.get_row_masks()
    if all(row_outputs) and all(select_masked(mapped_mask, row_inputs)):
        mapped_operand = select_masked(mapped_mask, operands)[0]
        operands = [
            broadcast_to_batch(mapped_operand, x) if is_row and not is_mapped else x
            for x, is_row, is_mapped in zip(operands, row_inputs, mapped_mask, strict=True)
        ]
        batched_op = op.add_row_axis(subscript)
    else:
        batched_op = BatchedOperation.from_base(
            op,
            mapped_mask,
            prepend_subscript(subscript, op.inputs, mapped_mask),
            prepend_subscript(subscript, op.outputs),
            (),
        )
    batched_op = dataclasses.replace(batched_op, dtypes=op.dtypes, shardings=shardings)
    return batched_op(*operands), [0] * len(op.outputs)


ad.primitive_jvps[fused_p] = _jvp_rule
ad.primitive_transposes[fused_p] = _transpose_rule
batching.primitive_batchers[fused_p] = _batching_rule
