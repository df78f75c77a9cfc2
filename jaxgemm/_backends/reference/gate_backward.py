"""The MoE layer's backward pass through the gated activation, in jnp."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._dtypes import get_accumulator_dtype
from ..._gate import Gate, GateLayout
from ..protocol import GateGradients, Routing
from .activation import compute_activation, compute_activation_gradients
from .routing import permute_to_assignments, permute_to_rows


def compute_gate_gradients(
    gate: Gate, layout: GateLayout, routing: Routing, d_activation: Array, pre_activation: Array, weights: Array
) -> GateGradients:
    """`d_activation` is `dy @ w_down.T` for each row, before its routing weight. The results have its dtype."""
    dtype: np.dtype = d_activation.dtype
    accumulator_dtype = get_accumulator_dtype(dtype)
    inputs = jnp.split(permute_to_rows(pre_activation, routing).astype(dtype), layout.array_count, 1)
    row_weights = permute_to_rows(weights.ravel(), routing)[:, None]
    d_activation = d_activation.astype(accumulator_dtype)
    # The activation is rounded to the dtype in which the forward pass stored it.
    activation = compute_activation(gate, inputs).astype(pre_activation.dtype).astype(accumulator_dtype)
    d_row_weights = jnp.sum(activation * d_activation, 1)
    return GateGradients(
        pre_activation=compute_activation_gradients(gate, inputs, row_weights * d_activation),
        scaled_activation=(row_weights * activation).astype(dtype),
        weights=permute_to_assignments(d_row_weights, routing).reshape(weights.shape),
    )
