"""The code that the GEMM routines share. Each arranges its operands as batches of matrices, then calls `multiply`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from .._dtypes import get_accumulator_dtype
from .._ops.arguments import validate_flag, validate_operand
from .._ops.options import GemmOptions
from .._ops.weights import WeightArgument, get_promotion_operands
from .._primitives.gemm.operands import GemmOperands
from .._primitives.gemm.primitive import Gemm
from .._transforms.autodiff import apply_differentiable
from .._transforms.operation import make_batch_subscripts
from ._scaling import Scaling


class GemmCall(NamedTuple):
    """A routine's static arguments."""

    op: str
    trans_a: bool
    trans_b: bool
    settings: GemmOptions

    @classmethod
    def create(cls, op: str, trans_a: Any, trans_b: Any, *settings: Any) -> "GemmCall":
        return cls(
            op,
            validate_flag(op, "trans_a", trans_a),
            validate_flag(op, "trans_b", trans_b),
            GemmOptions.from_arguments(op, *settings),
        )

    def convert_operands(self, **operands: Any) -> list[Any]:
        return [validate_operand(self.op, name, x) for name, x in operands.items()]

    def require_matching_shapes(
        self, a_shape: tuple[int, ...], b_shape: tuple[int, ...], error_context: str, head_count: int = 1
    ) -> None:
        """Raises ValueError unless a and b have matching batch shapes and K. op(a) has `head_count` x K columns."""
        if a_shape[:-2] and b_shape[:-2] and a_shape[:-2] != b_shape[:-2]:
            raise ValueError(
                f"{self.op}: b must have the batch shape {a_shape[:-2]} or none, got {b_shape[:-2]}: {error_context}"
            )
        k, b_k = a_shape[-2 if self.trans_a else -1] // head_count, b_shape[-1 if self.trans_b else -2]
        if b_k != k:
            axis_description = "columns, with trans_b" if self.trans_b else "rows"
            raise ValueError(f"{self.op}: b must have {k} {axis_description}, got {b_k}: {error_context}")

    def multiply(
        self,
        a: Array,
        weights: WeightArgument,
        scaling: Scaling,
        rearrange_result: Callable[[Array], Array] = lambda accumulators: accumulators,
        a_name: str = "a",
        c_name: str = "c",
    ) -> Array:
        """Returns `alpha * rearrange_result(op(a) @ op(weights)) + beta * c`, broadcasting missing batch axes."""
        numerics, dtype = self.settings.resolve_numerics(self.op, get_promotion_operands(self.op, a_name, a, weights))
        a, b = numerics.cast_operand(a), weights.cast_operand(numerics)
        a_subscripts = make_batch_subscripts(a.ndim - 2) + ("km" if self.trans_a else "mk")
        b_subscripts = make_batch_subscripts(b.ndim - 2) + ("nk" if self.trans_b else "kn")
        output_subscripts = make_batch_subscripts(max(a.ndim, b.ndim) - 2) + "mn"
        kernel_dtype = get_accumulator_dtype(numerics.dtype) if scaling.is_applied else dtype
        subscripts = GemmOperands(a_subscripts, b_subscripts)
        gemm = Gemm.create(self.op, subscripts, output_subscripts, numerics, kernel_dtype)
        gemm, operands = gemm.attach_quantization(GemmOperands(a, b), weights.quantization)
        accumulators = apply_differentiable(gemm, *operands.to_tuple())
        return scaling.apply(self.op, rearrange_result(accumulators), c_name).astype(dtype)
