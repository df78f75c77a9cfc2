"""The gated activation's custom calls. `inputs` is the gate and up arrays, or one array that contains both."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct

from ..._gate import ACTIVATIONS, Gate, GateLayout
from .library import KernelLibrary


def make_gate_attributes(gate: Gate, layout: GateLayout) -> dict[str, Any]:
    return {
        "activation": np.int32(ACTIVATIONS.index(gate.activation)),
        "alpha": np.float64(gate.alpha),
        "limit": np.float64(math.inf if gate.limit is None else gate.limit),
        "up_offset": np.float64(gate.up_offset),
        "limit_after_activation": bool(gate.limit_after_activation),
        "gate_layout": np.int32(layout.value),
    }


def _pad_to_pair(inputs: Sequence[Array]) -> list[Array | None]:
    return [*inputs] if len(inputs) == 2 else [*inputs, None]


def compute_activation(library: KernelLibrary, gate: Gate, inputs: Sequence[Array]) -> Array:
    layout = GateLayout.from_gate(gate, len(inputs))
    shape = inputs[0].shape
    if layout.is_packed:
        shape = (*shape[:-1], layout.get_output_width(shape[-1]))
    result_type = ShapeDtypeStruct(shape, inputs[0].dtype)
    return library.call("swiglu", _pad_to_pair(inputs), [result_type], **make_gate_attributes(gate, layout))[0]


def compute_activation_gradients(
    library: KernelLibrary, gate: Gate, inputs: Sequence[Array], cotangent: Array
) -> Sequence[Array]:
    layout = GateLayout.from_gate(gate, len(inputs))
    input_pair = _pad_to_pair(inputs)
    result_types = [None if x is None else ShapeDtypeStruct(x.shape, x.dtype) for x in input_pair]
    gradients = library.call(
        "swiglu_backward", [*input_pair, cotangent], result_types, **make_gate_attributes(gate, layout)
    )
    return gradients[: len(inputs)]
