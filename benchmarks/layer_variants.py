"""The MoE layer with each weight layout and format. All variants of one model do the same arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from weight_formats import WEIGHT_FORMATS

import jaxgemm
from jaxgemm import Quantized
from jaxgemm._tuning.models import Model
from jaxgemm._tuning.values import draw_normal

Matrices = Array | Quantized
_TIMED_FORMATS = ("int8-128", "fp8", "int4-32", "uint4-128", "mxfp4")


class LayerWeights(NamedTuple):
    """One layer's matrices, with gate and up joined."""

    up: Matrices
    down: Matrices
    transposed: bool = False
    gated: bool = True

    @classmethod
    def draw_random(
        cls, model: Model, rng: np.random.Generator, transposed: bool = False, gated: bool = True
    ) -> "LayerWeights":
        def draw_matrices(input_count: int, output_count: int) -> Array:
            shape = (output_count, input_count) if transposed else (input_count, output_count)
            return draw_normal(rng, (model.expert_count, *shape), "bfloat16", input_count**-0.5)

        # Two matrices of width 1.5 F have the same FLOPs as three of width F.
        hidden_width = model.hidden_width if gated else 3 * model.hidden_width // 2
        up = draw_matrices(model.width, 2 * hidden_width if gated else hidden_width)
        return cls(up, draw_matrices(hidden_width, model.width), transposed, gated)

    @property
    def matrices(self) -> tuple[Matrices, Matrices]:
        return self.up, self.down

    def compute_expected(self, token: Array, ids: Array, expert_weights: Array) -> np.ndarray:
        """Returns one token's result, computed in NumPy."""

        def gather_experts(matrices: Matrices) -> np.ndarray:
            selected_experts = jax.tree.map(lambda array: array[ids], matrices)
            f32_matrices = np.asarray(
                selected_experts.dequantize(jnp.float32)
                if isinstance(selected_experts, Quantized)
                else selected_experts,
                np.float32,
            )
            return f32_matrices.mT if self.transposed else f32_matrices

        projected = np.asarray(token, np.float32) @ gather_experts(self.up)
        gate, up = np.split(projected, 2, -1) if self.gated else (projected, 1)
        hidden = gate / (1 + np.exp(-gate)) * up
        return np.einsum("k,kf,kfd->d", np.asarray(expert_weights, np.float32), hidden, gather_experts(self.down))


class LayerVariant(NamedTuple):
    function: Callable[..., Array]  # takes x, the weights, the expert ids and the routing weights
    weights: tuple[Any, Any]
    reference: LayerWeights  # the same weights, for computing the expected result


def make_variant(reference: LayerWeights) -> LayerVariant:
    gate = jaxgemm.Gate(gated=reference.gated)
    return LayerVariant(
        partial(jaxgemm.moe_mlp, transpose_weights=reference.transposed, gate=gate), reference.matrices, reference
    )


def _run_unfused_layer(x: Array, w_gate_up: Array, w_down: Array, ids: Array, expert_weights: Array) -> Array:
    routing = jaxgemm.route(ids, len(w_down))
    rows = jaxgemm.grouped_matmul(jaxgemm.dispatch(x, routing), w_gate_up, routing.group_sizes)
    rows = jaxgemm.grouped_matmul(jaxgemm.swiglu(rows), w_down, routing.group_sizes)
    return jaxgemm.combine(rows, routing, expert_weights)


def _run_at_traced_layer(*operands: Array) -> Array:
    return jaxgemm.moe_mlp(*operands, layer=jax.lax.optimization_barrier(jnp.int32(1)))


def make_layout_variants(model: Model, rng: np.random.Generator) -> dict[str, LayerVariant]:
    """Returns a variant for each weight layout. The first variant is the baseline."""
    reference = LayerWeights.draw_random(model, rng)
    up, down = reference.up, reference.down
    stacks = (jnp.stack([-up, up]), jnp.stack([down, down]))
    return {
        "plain": make_variant(reference),
        "pair": LayerVariant(jaxgemm.moe_mlp, (tuple(jnp.split(up, 2, -1)), down), reference),
        "transposed": make_variant(LayerWeights.draw_random(model, rng, transposed=True)),
        "mixed orientation": LayerVariant(
            partial(jaxgemm.moe_mlp, transpose_weights=(False, True)), (up, down.mT), reference
        ),
        "ungated": make_variant(LayerWeights.draw_random(model, rng, gated=False)),
        "layer=, of 2": LayerVariant(_run_at_traced_layer, stacks, reference),
        "route, dispatch, combine": LayerVariant(_run_unfused_layer, (up, down), reference),
    }


def make_quantized_variants(model: Model, rng: np.random.Generator, transposed: bool) -> dict[str, LayerVariant]:
    """Returns the bf16 baseline, followed by a variant for each quantised format."""
    reference = LayerWeights.draw_random(model, rng, transposed)
    variants = {"bf16": make_variant(reference)}
    for weight_format in map(WEIGHT_FORMATS.__getitem__, _TIMED_FORMATS):
        up, down = (weight_format.quantize_weight(weight, transposed) for weight in reference.matrices)
        variants[weight_format.description] = make_variant(reference._replace(up=up, down=down))
    return variants
