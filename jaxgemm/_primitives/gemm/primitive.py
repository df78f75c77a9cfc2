"""The bilinear GEMM primitive and its rules. Transposition swaps two subscript strings, and vmap adds a subscript."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching

from ..._dtypes import get_arithmetic_dtype
from ..._stacks import get_layer_aval, scatter_into_layer, slice_layer
from ..._transforms.autodiff import GradientMask
from ..._transforms.operation import prepend_subscript
from ..._transforms.primitive import cast_to_unreduced, define_primitive, match_variance, move_batch_to_front
from .operands import GemmOperands
from .operation import GemmOperation

gemm_p = define_primitive("jaxgemm_product")


class Gemm(GemmOperation):
    """The parameter of `gemm_p`. It implements `Differentiable`."""

    def primal(self, *operands: Array) -> Array:
        return gemm_p.bind(*operands, op=self)[0]

    def forward(self, *operands: Array) -> tuple[Array, Sequence[Array]]:
        return self.primal(*operands), ()

    def backward(self, needs_gradient: GradientMask, *operands_and_cotangent: Array) -> Sequence[Array | None]:
        *operands, cotangent = operands_and_cotangent
        named_operands = self.unflatten_operands(operands)
        return [
            _compute_gradient(self, name, jax.typeof(x).to_ct_aval(), named_operands, cotangent) if is_needed else None
            for name, x, is_needed in zip(self.operand_names, operands, needs_gradient, strict=True)
        ]


def _compute_gradient(op: Gemm, name: str, aval: Any, operands: GemmOperands, cotangent: Array) -> Array:
    """The gradient of the operand `name`, which is not read. `aval` is the gradient's abstract value."""
    if name == "bias":
        return _compute_bias_gradient(op, aval, operands, cotangent)
    if "l" in getattr(op.subscripts, name):
        return _compute_stack_gradient(op, name, aval, operands, cotangent)
    return _swap_with_result(op, name, getattr(op.subscripts, name), aval, operands, cotangent)


def _swap_with_result(op: Gemm, name: str, out: str, aval: Any, operands: GemmOperands, cotangent: Array) -> Array:
    """The GEMM that takes `cotangent` as an operand and computes the gradient of `name`, with the subscripts `out`.

    A quantised GEMM is a trilinear form in a, the scales and the cotangent. Its result is whichever is not an operand.
    """

    def swap_operand(items: GemmOperands, item: Any) -> GemmOperands:
        items = items._replace(bias=None)
        if items.cotangent is not None:
            return items._replace(a=items.cotangent if name == "a" else items.a, scales=item, cotangent=None)
        return items._replace(scales=None, cotangent=item) if name == "scales" else items._replace(**{name: item})

    return _compute_with_aval(
        op.replace_subscripts(swap_operand(op.subscripts, op.out), outputs=(out,)),
        aval,
        swap_operand(operands, cotangent),
    )


def _compute_bias_gradient(op: Gemm, aval: Any, operands: GemmOperands, cotangent: Array) -> Array:
    bias_gemm, ones = _make_bias_gemm(op, cotangent.shape[-2])
    spec = aval.sharding.spec
    *leading_axes, column_axes = spec.partitions
    sharding = aval.sharding.update(spec=spec.update(partitions=(*leading_axes, None, column_axes)))
    matrix_aval = aval.update(shape=(*aval.shape[:-1], 1, aval.shape[-1]), sharding=sharding)
    return _compute_gradient(
        bias_gemm, "b", matrix_aval, operands.drop_quantization()._replace(a=ones), cotangent
    ).squeeze(-2)


def _compute_stack_gradient(op: Gemm, name: str, aval: Any, operands: GemmOperands, cotangent: Array) -> Array:
    subscripts = getattr(op.subscripts, name)
    axis = subscripts.index("l")
    layer = operands.layer
    if name == "b":  # the gradient of b reads no stacked operand
        op, operands = op.replace_subscripts(op.subscripts._replace(layer=None)), operands._replace(layer=None)
    layer_gradient = _swap_with_result(
        op, name, subscripts.replace("l", ""), get_layer_aval(aval, axis), operands, cotangent
    )
    return scatter_into_layer(layer_gradient, layer, aval, axis)


def _make_bias_gemm(op: Gemm, row_count: int) -> tuple[Gemm, Array]:
    """Expresses the bias as a GEMM with a column of ones. Unlike segment_sum, its transpose needs no atomics."""
    bias = op.subscripts.bias
    subscripts = op.subscripts.drop_quantization()._replace(a="mk", b=f"{bias[:-1]}k{bias[-1]}", bias=None)
    dtype = get_arithmetic_dtype(op.dtypes[0])
    numerics = dataclasses.replace(op.numerics.with_highest_precision(), dtype=dtype)
    return op.replace_subscripts(subscripts, numerics=numerics), jnp.ones((row_count, 1), dtype)


def _slice_stacks(op: Gemm, operands: GemmOperands) -> tuple[Gemm, GemmOperands]:
    """Replaces each stacked operand with a copy of the selected layer. XLA removes the copies that are unused."""
    subscripts = op.subscripts._replace(layer=None)
    sliced_operands = operands._replace(layer=None)
    for name, operand_subscripts in zip(op.operand_names, op.inputs, strict=True):
        if "l" not in operand_subscripts:
            continue
        stack = getattr(operands, name)
        layer_copy = (
            None if ad.is_undefined_primal(stack) else slice_layer(stack, operands.layer, operand_subscripts.index("l"))
        )
        subscripts = subscripts._replace(**{name: operand_subscripts.replace("l", "")})
        sliced_operands = sliced_operands._replace(**{name: layer_copy})
    return op.replace_subscripts(subscripts), sliced_operands


def _compute_with_aval(op: Gemm, aval: Any, operands: GemmOperands) -> Array:
    """Computes `op` with the shape, dtype and sharding of `aval`, broadcast along batch axes that no operand has."""
    input_subscripts = "".join(op.inputs)
    present_axes = [
        axis for axis, subscript in enumerate(op.out) if subscript.islower() or subscript in input_subscripts
    ]
    spec = aval.sharding.spec
    typed_op = dataclasses.replace(
        op,
        outputs=("".join(op.out[axis] for axis in present_axes),),
        dtypes=(aval.dtype,),
        shardings=(
            aval.sharding.update(spec=spec.update(partitions=[spec.partitions[axis] for axis in present_axes])),
        ),
    )
    result = match_variance(typed_op.primal(*operands.to_tuple()), aval)
    if result.ndim == aval.ndim:
        return result
    return lax.broadcast_in_dim(result, aval.shape, present_axes, out_sharding=aval.sharding)


def _jvp_rule(primals: Sequence[Array], tangents: Sequence[Any], *, op: Gemm) -> tuple[list[Array], list[Any]]:
    result = op.primal(*primals)
    aval = jax.typeof(result).to_tangent_aval()
    unbiased_operands = op.unflatten_operands(primals)._replace(bias=None)
    bilinear_op = op.replace_subscripts(op.subscripts._replace(bias=None))
    terms = []
    differentiable_mask = op.get_differentiable_mask(primals)
    for name, tangent, is_differentiable in zip(op.operand_names, tangents, differentiable_mask, strict=True):
        if type(tangent) is ad.Zero or not is_differentiable:
            continue
        if name == "bias":
            bias_gemm, ones = _make_bias_gemm(op, result.shape[-2])
            bias_operands = unbiased_operands.drop_quantization()._replace(a=ones, b=jnp.expand_dims(tangent, -2))
            terms.append(_compute_with_aval(bias_gemm, aval, bias_operands))
        elif name in ("a", "b", "scales", "cotangent"):
            terms.append(_compute_with_aval(bilinear_op, aval, unbiased_operands._replace(**{name: tangent})))
    if not terms:
        return [result], [ad.Zero(aval)]
    return [result], [sum(terms[1:], terms[0])]


def _transpose_rule(cotangents: Sequence[Any], *operands: Any, op: Gemm) -> list[Array | None]:
    cotangent = ad.instantiate_zeros(cotangents[0])
    return [
        cast_to_unreduced(_compute_gradient(op, name, x.aval, op.unflatten_operands(operands), cotangent), x.aval)
        if ad.is_undefined_primal(x)
        else None
        for name, x in zip(op.operand_names, operands, strict=True)
    ]


def _compute_on_sliced_layer(op: Gemm, *operands: Array) -> Array:
    """Computes `op` on a copy of the selected layer, for a vmapped `layer`. A backend takes only a scalar index."""
    sliced_op, sliced_operands = _slice_stacks(op, op.unflatten_operands(operands))
    return sliced_op.primal(*sliced_operands.to_tuple())


def _batching_rule(operands: Sequence[Array], axes: Sequence[int | None], *, op: Gemm) -> tuple[list[Array], list[int]]:
    if op.unflatten_operands(axes).layer is not None:
        return [jax.vmap(partial(_compute_on_sliced_layer, op), tuple(axes))(*operands)], [0]
    subscript = op.make_batch_subscript()
    operands, shardings = move_batch_to_front(op, operands, axes)
    is_mapped = [axis is not None for axis in axes]
    inputs = prepend_subscript(subscript, op.inputs, is_mapped)
    batched_op = dataclasses.replace(
        op, inputs=inputs, outputs=prepend_subscript(subscript, op.outputs), shardings=shardings
    )
    return [batched_op.primal(*operands)], [0]


ad.primitive_jvps[gemm_p] = _jvp_rule
ad.primitive_transposes[gemm_p] = _transpose_rule
batching.primitive_batchers[gemm_p] = _batching_rule
