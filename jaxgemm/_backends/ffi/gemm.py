"""The custom call for every GEMM. The handlers in ffi/xla/ document the shapes of its buffers."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from ..._dtypes import get_accumulator_dtype, promote_dtypes
from ..._numerics import Numerics
from ..._quantization.formats import KERNEL_SCALE_DTYPES, KERNEL_ZERO_POINT_DTYPES
from ..problem import GemmProblem, Groups, Operand
from .library import KernelLibrary


class WeightBuffers(NamedTuple):
    b: Array | None = None
    bias: Array | None = None
    scales: Array | None = None
    zero_points: Array | None = None


@dataclasses.dataclass(frozen=True)
class GemmCall:
    """The kernel's parameters: the buffers and attributes that all GEMM handlers share."""

    library: KernelLibrary
    a: Operand
    b: Operand
    numerics: Numerics
    sizes: Array | None = None
    origin: Array | None = None
    bias: Array | None = None
    layer: Array | None = None
    gather: Array | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    gather_b: bool = False
    zero_padding_rows: bool = True

    def compute_result(self, shape: Sequence[int], dtype: np.dtype) -> Array:
        (result,) = self.emit_custom_call("product", ShapeDtypeStruct(shape, self.get_output_dtype(dtype)))
        return result.astype(dtype)

    def get_output_dtype(self, dtype: np.dtype) -> np.dtype:
        """The dtype that the kernel writes for a result of `dtype`: `dtype` if supported, or else the accumulator's."""
        downcasts_f32 = self._operand_dtype == np.float32 and dtype.itemsize == 2
        return dtype if dtype == self._operand_dtype or downcasts_f32 else get_accumulator_dtype(self._operand_dtype)

    def get_weight_buffers(self) -> WeightBuffers:
        accumulator_dtype = get_accumulator_dtype(self._operand_dtype)

        def cast_if_unsupported(x: Array | None, supported_dtypes: Sequence[np.dtype]) -> Array | None:
            return x if x is None or x.dtype in supported_dtypes else x.astype(accumulator_dtype)

        bias = cast_if_unsupported(self.bias, [self._operand_dtype])
        quantization = self.b.quantization
        if quantization is None:
            return WeightBuffers(self.b.array, bias)
        scales = cast_if_unsupported(quantization.scales, KERNEL_SCALE_DTYPES)
        return WeightBuffers(
            self.b.array, bias, scales, cast_if_unsupported(quantization.zero_points, KERNEL_ZERO_POINT_DTYPES)
        )

    def emit_custom_call(
        self,
        handler: str,
        result_type: ShapeDtypeStruct,
        extra_result_types: Sequence[ShapeDtypeStruct | None] = (),
        extra_operands: Sequence[Array | None] = (),
        **extra_attributes: Any,
    ) -> Sequence[Array]:
        if self.b.quantization is not None:
            block_rows, block_columns = map(np.int32, self.b.quantization.block_shape)
            extra_attributes |= {"block_rows": block_rows, "block_columns": block_columns}
        workspace = ShapeDtypeStruct((self._get_workspace_bytes(result_type.shape),), np.uint8)
        kernel_choice = self.numerics.kernel_choice
        signature = self._make_signature("product" if handler == "wgrad" else handler, result_type)
        *results, _ = self.library.call(
            handler,
            (
                self.a.array,
                *self.get_weight_buffers(),
                self.layer,
                self.sizes,
                self.origin,
                self.gather,
                *extra_operands,
            ),
            (result_type, *extra_result_types, workspace),
            transpose_a=self.transpose_a,
            transpose_b=self.transpose_b,
            ragged_reduction=self._is_k_grouped,
            gather_b=self.gather_b,
            fill_unowned=self.zero_padding_rows,
            true_f32=self._uses_true_f32,
            batch_invariant=self._is_batch_invariant,
            config="" if self._is_batch_invariant else kernel_choice.get_forced_config(signature),
            label=signature if kernel_choice.logs_launches else "",
            **extra_attributes,
        )
        return results

    @property
    def _is_k_grouped(self) -> bool:
        return self.transpose_a and self.sizes is not None

    @property
    def _operand_dtype(self) -> np.dtype:
        return self.a.array.dtype if self.b.quantization else promote_dtypes(self.a.array.dtype, self.b.array.dtype)

    @property
    def _uses_true_f32(self) -> bool:
        return self._operand_dtype == np.float32 and self.numerics.precision == lax.Precision.HIGHEST

    @property
    def _is_batch_invariant(self) -> bool:
        """A K-grouped GEMM reduces over the rows, so batch invariance does not apply to it."""
        return self.numerics.batch_invariant and not self._is_k_grouped

    def _make_signature(self, handler: str, result_type: ShapeDtypeStruct) -> str:
        """The tuning key: everything that kernel selection depends on, except the device."""
        arrays = {"a": self.a.array, "b": self.b.array, "sizes": self.sizes, "bias": self.bias, "gather": self.gather}
        if self.b.quantization is not None:
            arrays |= {"scales": self.b.quantization.scales, "zero_points": self.b.quantization.zero_points}
        flags = {
            "transpose_a": self.transpose_a,
            "transpose_b": self.transpose_b,
            "gather_b": self.gather_b,
            "true_f32": self._uses_true_f32,
        }
        fields = [
            f"{name}={_format_type(x, self._get_layer_shape(name, x))}" for name, x in arrays.items() if x is not None
        ]
        fields += [name for name, is_set in flags.items() if is_set]
        return " ".join([handler, *fields, "->", _format_type(result_type, result_type.shape)])

    def _get_layer_shape(self, name: str, x: Array) -> tuple[int, ...]:
        """The shape of the buffer `name` without its layer axis, which does not affect kernel selection."""
        if self.layer is None or name not in WeightBuffers._fields:
            return x.shape
        batch_rank = self.a.array.ndim - 2
        return (*x.shape[:batch_rank], *x.shape[batch_rank + 1 :])

    def _get_reduction_length(self, result_shape: Sequence[int]) -> int:
        """The maximum number of terms in one accumulator, including the batch axes that are reduced."""
        a, b = self.a.array, self.b.array
        if self._is_k_grouped:
            ungathered_operand = a if self.gather_b else b
            k = ungathered_operand.shape[-2]
        else:
            k = a.shape[-2 if self.transpose_a else -1]
        batched_arrays = [x for x in (a, b, self.sizes, self.origin) if x is not None]
        for axis in range(a.ndim - 2):
            if result_shape[axis] == 1:
                k *= next((x.shape[axis] for x in batched_arrays if x.shape[axis] != 1), 1)
        return k

    def _get_workspace_bytes(self, result_shape: Sequence[int]) -> int:
        """The workspace size for split-K partial sums. The kernels limit their split count to what fits in it."""
        *batch_shape, m, n = result_shape
        k = self._get_reduction_length(result_shape)
        is_k_grouped = self._is_k_grouped
        matrix_count = math.prod(batch_shape[:-1] if is_k_grouped else batch_shape)
        group_count = 1 if is_k_grouped else self.b.array.shape[-3]
        module = self.library.module
        if any(map(jax.export.is_symbolic_dim, (*result_shape, k, group_count))):
            return module.max_scratch_bytes(is_k_grouped)
        if 0 in result_shape:
            return 0
        accumulator_bytes = get_accumulator_dtype(self._operand_dtype).itemsize
        return module.scratch_bytes(matrix_count, m, n, k, group_count, is_k_grouped, accumulator_bytes)


def _format_type(x: Array | ShapeDtypeStruct, shape: Sequence[int]) -> str:
    return f"{x.dtype}[{','.join(map(str, shape))}]"


def _upcast_for_accumulator(accumulator_dtype: np.dtype, lhs: Operand, rhs: Operand) -> Operand:
    """Upcasts `lhs` if `accumulator_dtype` is f64 and `rhs` is not: f64 accumulation needs an f64 operand."""
    needs_f64 = accumulator_dtype == np.float64 and rhs.array.dtype != np.float64
    return lhs.astype(accumulator_dtype) if needs_f64 else lhs


def _make_origin(groups: Groups, batch_subscripts: Sequence[str]) -> Array | None:
    """[*B, 2]: the indices of this shard's first group and first row. None if both are statically 0."""
    if not groups.has_origin:
        return None  # XLA would launch a kernel even to fill an array with zeros
    first_group = groups.first_group.expand_dims(batch_subscripts)
    first_row = jnp.full_like(first_group, groups.first_row)
    return jnp.stack([first_group, first_row], -1)


def compute_gemm(library: KernelLibrary, problem: GemmProblem) -> Array:
    batch_subscripts, groups = problem.batch_subscripts, problem.groups
    weight_subscripts = batch_subscripts if groups else [*batch_subscripts, "g"]  # a dense GEMM has one group
    lhs, rhs = problem.lhs.align_axes(batch_subscripts), problem.rhs.align_axes(weight_subscripts)
    call = GemmCall(
        library,
        _upcast_for_accumulator(get_accumulator_dtype(problem.numerics.dtype), lhs, rhs),
        rhs,
        problem.numerics,
        sizes=groups.sizes.expand_dims(batch_subscripts) if groups else None,
        origin=_make_origin(groups, batch_subscripts) if groups else None,
        bias=problem.bias.expand_dims(weight_subscripts) if problem.bias else None,
        layer=problem.layer,
        transpose_a=problem.transpose_lhs,
        transpose_b=problem.transpose_rhs,
    )
    matrix_shape = tuple(problem.lengths[subscript] for subscript in problem.out if subscript.islower())
    result = call.compute_result(
        problem.batch_shape + matrix_shape, problem.get_output_dtype(problem.unreduced_subscripts)
    )
    return problem.finalize_result(result)
