"""Parses and validates the weight and bias arguments of `moe_mlp`."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._gate import Gate, GateLayout
from .._quantization.block_shapes import has_ambiguous_parts
from .arguments import (
    require_rank,
    require_separate_inputs_supported,
    require_shape,
    unwrap_array,
    validate_flag,
    validate_operand,
    validate_optional_operand,
)
from .weights import WeightArgument, validate_weights


def _make_argument_names(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}[{index}]" for index in range(count)]


def _unpack_pair(op: str, name: str, argument: Any) -> tuple[Any, ...]:
    """The two arrays of a pair, or a tuple of one array. A nested list counts as one array."""
    argument = unwrap_array(argument)
    is_pair = isinstance(argument, tuple) or (
        isinstance(argument, list) and len(argument) == 2 and hasattr(argument[0], "shape")
    )
    if not is_pair:
        return (argument,)
    if len(argument) != 2:
        raise ValueError(f"{op}: {name} must be one array, or a pair for gate and up, got {len(argument)} arrays")
    return tuple(argument)


class ProjectionArguments(NamedTuple):
    """The weight and bias arguments as a pytree, which is passed to jit."""

    up: tuple[Any, ...]  # the gate and up weights, or one array
    down: Any
    up_biases: tuple[Any, ...]  # one for each entry of `up`, or empty
    down_bias: Any

    @classmethod
    def from_arguments(
        cls, op: str, w_gate_up: Any, w_down: Any, gate_up_bias: Any, down_bias: Any
    ) -> "ProjectionArguments":
        up = _unpack_pair(op, "w_gate_up", w_gate_up)
        biases = () if gate_up_bias is None else _unpack_pair(op, "gate_up_bias", gate_up_bias)
        if biases and len(biases) != len(up):
            expected, actual = ("a pair", "one array") if len(up) == 2 else ("one array", "a pair")
            raise ValueError(f"{op}: gate_up_bias must be {expected}, as w_gate_up is, got {actual}")
        return cls(
            up=tuple(
                validate_weights(op, name, w)
                for name, w in zip(_make_argument_names("w_gate_up", len(up)), up, strict=True)
            ),
            down=validate_weights(op, "w_down", w_down),
            up_biases=tuple(validate_operand(op, "gate_up_bias", bias) for bias in biases),
            down_bias=validate_optional_operand(op, "down_bias", down_bias),
        )


def validate_transposes(op: str, transpose_weights: Any) -> tuple[bool, bool]:
    """Whether the up- and the down-projection are transposed."""
    is_pair = isinstance(transpose_weights, tuple | list) and len(transpose_weights) == 2
    up, down = transpose_weights if is_pair else (transpose_weights, transpose_weights)
    return validate_flag(op, "transpose_weights", up), validate_flag(op, "transpose_weights", down)


class NamedProjection(NamedTuple):
    weights: WeightArgument
    bias: Array | None
    bias_name: str
    transposed: bool

    def require_shapes(
        self, op: str, leading_shape: tuple[int, ...], input_width: int, output_width: int, reason: str
    ) -> None:
        matrix_shape = (output_width, input_width) if self.transposed else (input_width, output_width)
        require_shape(op, self.weights.name, self.weights.values, (*leading_shape, *matrix_shape), reason)
        if self.bias is not None:
            reason = f"for {self.weights.name} {self.weights.values.shape}"
            require_shape(op, self.bias_name, self.bias, (*leading_shape, output_width), reason)

    def describe_types(self) -> str:
        """The shapes and dtypes that must be equal for the gate and up weights."""
        quantization = self.weights.quantization
        arrays = {"weights": self.weights.values, "bias": self.bias}
        if quantization is not None:
            arrays |= {
                f"scales for blocks of {quantization.block_shape}": quantization.scales,
                "zero points": quantization.zero_points,
            }
        return ", ".join(f"{name} {x.dtype}{list(x.shape)}" for name, x in arrays.items() if x is not None)


def _require_unambiguous_halves(op: str, half_width: int, block_length: int) -> None:
    if has_ambiguous_parts(half_width, 2, block_length):
        raise ValueError(
            f"{op}: w_gate_up is ambiguous with F = {half_width} in blocks of {block_length}: the up half either "
            f"starts a new block at {half_width}, as when two weights are concatenated with their scales, or continues "
            "the gate's last block. For the first, pass the pair (w_gate, w_up). For the second, call split_blocks "
            f"with a block length that divides both, such as {math.gcd(half_width, block_length)}."
        )


def validate_projections(
    op: str, arguments: ProjectionArguments, x: Array, gate: Gate, transposed: tuple[bool, bool], has_layer: bool
) -> list[NamedProjection]:
    """Returns the one or two up-projections, then the down-projection. Runs under jit."""
    up_count = len(arguments.up)
    up_biases, down_bias = jax.tree.map(jnp.asarray, (arguments.up_biases or (None,) * up_count, arguments.down_bias))
    named_arguments = zip(
        _make_argument_names("w_gate_up", up_count),
        arguments.up,
        up_biases,
        _make_argument_names("gate_up_bias", up_count),
        strict=True,
    )
    up = [
        NamedProjection(WeightArgument.from_argument(op, name, w, x), bias, bias_name, transposed[0])
        for name, w, bias, bias_name in named_arguments
    ]
    down = NamedProjection(
        WeightArgument.from_argument(op, "w_down", arguments.down, x), down_bias, "down_bias", transposed[1]
    )
    if up_count == 2:
        require_separate_inputs_supported(op, gate, "a pair as w_gate_up")
        if up[0].describe_types() != up[1].describe_types():
            raise ValueError(
                f"{op}: the gate and up halves of w_gate_up and gate_up_bias must have the same shapes and types, "
                f"got ({up[0].describe_types()}) and ({up[1].describe_types()})"
            )

    layout = GateLayout.from_gate(gate, up_count)
    first_up_weights = up[0].weights
    width_label = "2F" if layout.is_packed else "F"
    matrix_axes = f"{width_label}, D" if transposed[0] else f"D, {width_label}"
    require_rank(
        op,
        first_up_weights.name,
        first_up_weights.values,
        f"[L, E, {matrix_axes}]" if has_layer else f"[E, {matrix_axes}]",
    )
    shape = first_up_weights.values.shape
    column_count = shape[-2 if transposed[0] else -1]
    up[0].require_shapes(op, shape[:-2], x.shape[-1], column_count, f"for x {x.shape}")
    if layout.is_packed and column_count % 2 != 0:
        raise ValueError(f"{op}: w_gate_up must have an even number, 2F, of gate and up columns, got {shape}")
    if layout == GateLayout.HALVES and first_up_weights.quantization is not None:
        _require_unambiguous_halves(
            op, column_count // 2, first_up_weights.quantization.block_shape[-2 if transposed[0] else -1]
        )
    down.require_shapes(
        op, shape[:-2], layout.get_output_width(column_count), x.shape[-1], f"for {first_up_weights.name} {shape}"
    )
    return [*up, down]
