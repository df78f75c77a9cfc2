"""Fused operations that have a backward kernel, which their `jax.custom_vjp` rule runs."""

import abc
from collections.abc import Sequence
from typing import Self, cast

import jax
from jax import Array

from .._backends.protocol import Backend
from .._stacks import get_layer_aval, scatter_into_layer
from .autodiff import GradientMask
from .fused import DerivedOperation, FusedOperation, Mask, merge_masked, select_masked
from .primitive import match_variance
from .sharding.shard import Shard


class FusedWithBackward(FusedOperation):
    """A fused operation whose first output is the result. Any other outputs are saved for the backward pass."""

    @abc.abstractmethod
    def compute_gradients(
        self, backend: Backend, shard: Shard, needs_gradient: GradientMask, *arguments: Array
    ) -> Sequence[Array | None]:
        """One shard's gradient for each operand, from the operands, the saved outputs and the cotangent.

        For a stacked operand, it returns the gradient of the selected layer only.
        """

    def with_residuals(self) -> Self:
        """The same operation, with the outputs that its backward pass needs."""
        return self

    def primal(self, *operands: Array) -> Array:
        return self(*operands)[0]

    def forward(self, *operands: Array) -> tuple[Array, Sequence[Array]]:
        result, *saved = self.with_residuals()(*operands)
        return result, saved

    def get_layer_index(self, operands: Sequence[Array]) -> Array | None:
        """The index into the stacked operands, whose first subscript is l, or None if there are none."""
        return None

    def backward(self, needs_gradient: GradientMask, *arguments: Array) -> Sequence[Array | None]:
        op = self.with_residuals()
        operands = arguments[: len(needs_gradient)]
        avals = [jax.typeof(x).to_ct_aval() for x in select_masked(needs_gradient, operands)]
        subscripts = select_masked(needs_gradient, op.inputs)

        # The gradient of one layer is all-reduced first, and then scattered into the stack.
        stack_mask = [operand_subscripts.startswith("l") for operand_subscripts in subscripts]
        computed_avals = [
            get_layer_aval(x) if is_stacked else x for x, is_stacked in zip(avals, stack_mask, strict=True)
        ]
        computed_subscripts = [operand_subscripts.removeprefix("l") for operand_subscripts in subscripts]
        result_subscripts, *saved_subscripts = op.outputs
        computed_gradients = BackwardOperation.from_base(
            op, needs_gradient, (*op.inputs, *saved_subscripts, result_subscripts), computed_subscripts, computed_avals
        )(*arguments)
        computed_gradients = list(map(match_variance, computed_gradients, avals))
        gradients = [
            scatter_into_layer(gradient, self.get_layer_index(operands), x) if is_stacked else gradient
            for gradient, x, is_stacked in zip(computed_gradients, avals, stack_mask, strict=True)
        ]
        return merge_masked(needs_gradient, gradients, [None] * len(needs_gradient))


class BackwardOperation(DerivedOperation):
    """Computes the gradients of the masked operands of `base`."""

    def compute(self, backend: Backend, shard: Shard, *operands: Array) -> Sequence[Array]:
        base = cast(FusedWithBackward, self.base)
        return select_masked(self.mask, base.compute_gradients(backend, shard, self.mask, *operands))

    def is_linear_in(self, mask: Mask) -> bool:
        return not any(mask[:-1])  # the cotangent comes last

    def get_row_masks(self) -> tuple[Mask, Mask]:
        input_mask, output_mask = self.base.get_row_masks()
        return input_mask + output_mask[1:] + output_mask[:1], select_masked(self.mask, input_mask)
