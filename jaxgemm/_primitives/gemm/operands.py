"""The named operands of the GEMM primitive."""

from typing import Any, NamedTuple


class GemmOperands(NamedTuple):
    """One entry for each operand of a GEMM: its array, subscripts or tangent. An absent operand is None."""

    a: Any
    b: Any
    sizes: Any = None
    first_group: Any = None
    bias: Any = None
    layer: Any = None  # an index into b, the bias, the scales and the zero points
    scales: Any = None  # the scales of b, if it is quantised
    zero_points: Any = None
    cotangent: Any = None  # replaces the scales in the GEMM that computes their gradient

    def to_tuple(self) -> tuple[Any, ...]:
        """The operands that are present, in the primitive's input order."""
        return tuple(x for x in self if x is not None)

    def get_names(self) -> tuple[str, ...]:
        return tuple(name for name, x in self._asdict().items() if x is not None)

    def drop_quantization(self) -> "GemmOperands":
        return self._replace(scales=None, zero_points=None, cotangent=None)


def make_grouped_subscripts(
    operands: GemmOperands, *, transpose_lhs: bool = False, transpose_rhs: bool = False
) -> tuple[GemmOperands, str]:
    """The subscripts of a grouped GEMM's operands and of its result."""
    if transpose_lhs:
        return GemmOperands("mk", "mn", sizes="s", first_group=""), "gkn"
    leading_subscripts = "g" if operands.layer is None else "lg"
    weight_subscripts = leading_subscripts + ("nk" if transpose_rhs else "kn")
    bias_subscripts = None if operands.bias is None else leading_subscripts + "n"
    layer_subscripts = None if operands.layer is None else ""
    return GemmOperands(
        "mk", weight_subscripts, sizes="s", first_group="", bias=bias_subscripts, layer=layer_subscripts
    ), "mn"
