"""Replaces `jax.lax.ragged_dot` with `jaxgemm.grouped_matmul` in a model, with the same arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxgemm

Params = dict[str, Array]


def apply_switch_layer(params: Params, x: Array, ragged_dot: Callable[..., Array]) -> Array:
    """Applies a top-1 MoE layer, whose grouped GEMM is `ragged_dot`."""
    probabilities = jax.nn.softmax(x @ params["router"])
    expert_ids = probabilities.argmax(-1)
    sort_indices = jnp.argsort(expert_ids)
    group_sizes = jnp.bincount(expert_ids, length=len(params["w_in"]))
    hidden = jax.nn.gelu(ragged_dot(x[sort_indices], params["w_in"], group_sizes))
    y = ragged_dot(hidden, params["w_out"], group_sizes, preferred_element_type=jnp.float32)
    return y[jnp.argsort(sort_indices)] * probabilities.max(-1, keepdims=True)


def compute_loss_and_gradients(ragged_dot: Callable[..., Array]) -> tuple[Array, Params]:
    shapes = {"router": (32, 8), "w_in": (8, 32, 64), "w_out": (8, 64, 32)}
    initializer, keys = jax.nn.initializers.lecun_normal(), jax.random.split(jax.random.key(0), 4)
    params = {name: initializer(key, shape) for key, (name, shape) in zip(keys[1:], shapes.items(), strict=True)}
    x = jax.random.normal(keys[0], (100, 32))
    return jax.jit(jax.value_and_grad(lambda params: jnp.mean((apply_switch_layer(params, x, ragged_dot) - x) ** 2)))(
        params
    )


def main() -> tuple[Any, Any]:
    ragged_dot_results = compute_loss_and_gradients(jax.lax.ragged_dot)
    jaxgemm_results = compute_loss_and_gradients(jaxgemm.grouped_matmul)  # the only change to the model
    print(f"loss: {ragged_dot_results[0]:.6f} on ragged_dot, {jaxgemm_results[0]:.6f} on grouped_matmul")
    for name, gradient in ragged_dot_results[1].items():
        print(f"largest difference in the gradient of {name}: {jnp.abs(jaxgemm_results[1][name] - gradient).max():.1e}")
    return ragged_dot_results, jaxgemm_results


if __name__ == "__main__":
    main()
