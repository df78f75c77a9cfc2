"""Trains a LoRA adapter for each expert of a layer whose weights stay in 4 bits.

`moe_mlp` takes no adapters, so the layer is composed from `route`, `dispatch`, `grouped_matmul` and `combine`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxgemm
from jaxgemm import Quantized

EXPERT_COUNT = 4
TOP_K = 2
WIDTH = 64
HIDDEN_WIDTH = 32
RANK = 4


class BaseWeights(NamedTuple):
    """The frozen weights."""

    router: Array  # [D, E]
    gate_up: Quantized  # [E, D, 2F]
    down: Quantized  # [E, F, D]


class Adapter(NamedTuple):
    """The update of expert e's matrix is `shrink[e] @ expand[e]`."""

    shrink: Array  # [E, in, rank]
    expand: Array  # [E, rank, out]


class Adapters(NamedTuple):
    gate_up: Adapter
    down: Adapter


def _apply_projection(rows: Array, weights: Quantized, adapter: Adapter, group_sizes: Array) -> Array:
    low_rank_rows = jaxgemm.grouped_matmul(rows, adapter.shrink, group_sizes)
    update = jaxgemm.grouped_matmul(low_rank_rows, adapter.expand, group_sizes)
    return jaxgemm.grouped_matmul(rows, weights, group_sizes) + update


@jax.jit
def apply_lora_experts(base_weights: BaseWeights, adapters: Adapters, x: Array) -> Array:
    logits, expert_ids = jax.lax.top_k(x @ base_weights.router, TOP_K)
    routing = jaxgemm.route(expert_ids, EXPERT_COUNT)
    rows = jaxgemm.dispatch(x, routing)
    rows = jaxgemm.swiglu(_apply_projection(rows, base_weights.gate_up, adapters.gate_up, routing.group_sizes))
    rows = _apply_projection(rows, base_weights.down, adapters.down, routing.group_sizes)
    return jaxgemm.combine(rows, routing, jax.nn.softmax(logits))


@jax.jit
def run_train_step(base_weights: BaseWeights, adapters: Adapters, x: Array, target: Array) -> tuple[Adapters, Array]:
    def compute_loss(adapters: Adapters) -> Array:
        return jnp.mean((apply_lora_experts(base_weights, adapters, x) - target) ** 2)

    learning_rate = 15.0
    loss, gradients = jax.value_and_grad(compute_loss)(adapters)
    return jax.tree.map(lambda value, gradient: value - learning_rate * gradient, adapters, gradients), loss


def _draw_matrices(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> Array:
    return jnp.asarray(rng.normal(0, scale * shape[-2] ** -0.5, shape), jnp.float32)


def draw_base_weights(rng: np.random.Generator) -> BaseWeights:
    gate_up = jaxgemm.quantize(_draw_matrices(rng, EXPERT_COUNT, WIDTH, 2 * HIDDEN_WIDTH), jnp.int4, (32, 1))
    down = jaxgemm.quantize(_draw_matrices(rng, EXPERT_COUNT, HIDDEN_WIDTH, WIDTH), jnp.int4, (32, 1))
    return BaseWeights(_draw_matrices(rng, WIDTH, EXPERT_COUNT), gate_up, down)


def draw_adapters(rng: np.random.Generator, scale: float) -> Adapters:
    """With scale=0 the update is zero, which is the initialization for training."""

    def draw_adapter(input_count: int, output_count: int) -> Adapter:
        return Adapter(
            _draw_matrices(rng, EXPERT_COUNT, input_count, RANK),
            _draw_matrices(rng, EXPERT_COUNT, RANK, output_count, scale=scale),
        )

    return Adapters(draw_adapter(WIDTH, 2 * HIDDEN_WIDTH), draw_adapter(HIDDEN_WIDTH, WIDTH))


def main(step_count: int = 100) -> list[float]:
    """Fits the adapters to a teacher: the same layer with other adapters."""
    rng = np.random.default_rng(0)
    base_weights = draw_base_weights(rng)
    teacher_adapters = draw_adapters(rng, 0.5)
    adapters = draw_adapters(rng, 0.0)
    losses = []
    for step in range(step_count):
        x = rng.standard_normal((128, WIDTH), np.float32)
        adapters, loss = run_train_step(
            base_weights, adapters, x, apply_lora_experts(base_weights, teacher_adapters, x)
        )
        losses.append(float(loss))
        if step % 20 == 0 or step == step_count - 1:
            print(f"step {step:3}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()
