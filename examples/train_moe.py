"""Trains a small mixture-of-experts model on jaxgemm, and times it against the same model on `jax.lax.ragged_dot`.

Each token comes from one of many clusters, and its target is that cluster's own linear map of it. No one matrix fits
them all, so the router has to learn to tell the clusters apart.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxgemm

Params = dict[str, Array]
State = tuple[Params, Params, Params]  # the weights and Adam's two moments
ExpertsFunction = Callable[[Array, Array, Array, Array, Array], Array]  # takes moe_mlp's arguments

LEARNING_RATE, BALANCE_LOSS_WEIGHT = 5e-3, 0.01
RAGGED_DOT_STEP_COUNT = 10  # enough steps to time the ragged_dot baseline


def make_unfused_layer(matmul: Callable[..., Array], gate: Callable[[Array], Array]) -> ExpertsFunction:
    """Composes an MoE layer from the grouped GEMM `matmul` and `gate`. `jaxgemm.moe_mlp` is the fused equivalent."""

    def apply_experts(x: Array, w_gate_up: Array, w_down: Array, ids: Array, weights: Array) -> Array:
        sort_indices = jnp.argsort(ids.ravel())
        group_sizes = jnp.bincount(ids.ravel(), length=len(w_down))
        hidden = gate(matmul(x[sort_indices // ids.shape[1]], w_gate_up, group_sizes))
        outputs = matmul(hidden, w_down, group_sizes)[jnp.argsort(sort_indices)]
        return (outputs.reshape(*ids.shape, -1) * weights[..., None]).sum(1).astype(x.dtype)

    return apply_experts


def apply_jnp_swiglu(x: Array) -> Array:
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


def make_layers(implementation: jaxgemm.Implementation) -> dict[str, ExpertsFunction]:
    grouped_matmul, swiglu, moe_mlp = (
        partial(op, implementation=implementation) for op in (jaxgemm.grouped_matmul, jaxgemm.swiglu, jaxgemm.moe_mlp)
    )
    return {
        "grouped_matmul": make_unfused_layer(grouped_matmul, swiglu),
        "moe_mlp": moe_mlp,
        "ragged_dot": make_unfused_layer(jax.lax.ragged_dot, apply_jnp_swiglu),
    }


def initialize_state(options: argparse.Namespace) -> State:
    e, d, f = options.experts, options.width, options.hidden
    shapes = {"router": (d, e), "w_gate_up": (e, d, 2 * f), "w_down": (e, f, d)}
    rng = np.random.default_rng(0)
    params = {name: jnp.asarray(rng.normal(0, shape[-2] ** -0.5, shape), jnp.float32) for name, shape in shapes.items()}
    return params, jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.zeros_like, params)


def generate_batches(options: argparse.Namespace) -> Iterator[tuple[Array, Array]]:
    rng, d = np.random.default_rng(1), options.width
    cluster_count = max(options.experts // 2, 1)
    centers = rng.standard_normal((cluster_count, 1, d), np.float32)
    linear_maps = rng.standard_normal((cluster_count, d, d), np.float32) / d**0.5
    while True:
        x = 0.8 * centers + 0.6 * rng.standard_normal(
            (cluster_count, -(-options.tokens // cluster_count), d), np.float32
        )
        inputs, targets = (v.reshape(-1, d)[: options.tokens] for v in (x, x @ linear_maps))
        yield jnp.asarray(inputs, options.dtype), jnp.asarray(targets)


def compute_objective(
    params: Params, x: Array, targets: Array, apply_experts: ExpertsFunction, top_k: int
) -> tuple[Array, Array]:
    probabilities = jax.nn.softmax(x @ params["router"])
    weights, ids = jax.lax.top_k(probabilities, top_k)
    y = apply_experts(x, params["w_gate_up"].astype(x.dtype), params["w_down"].astype(x.dtype), ids, weights)
    loss = jnp.mean((y - targets) ** 2)
    # The load-balancing loss, which is minimal when all experts get the same number of tokens.
    expert_load = jnp.bincount(ids.ravel(), length=probabilities.shape[1]) / ids.size
    imbalance = len(expert_load) * expert_load @ probabilities.mean(0)
    return loss + BALANCE_LOSS_WEIGHT * imbalance, loss


def apply_adam(state: State, gradients: Params, step: int) -> State:
    params, first_moment, second_moment = state
    first_moment = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first_moment, gradients)
    second_moment = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, second_moment, gradients)
    learning_rate = LEARNING_RATE * jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
    return (
        jax.tree.map(lambda p, m, s: p - learning_rate * m / (jnp.sqrt(s) + 1e-8), params, first_moment, second_moment),
        first_moment,
        second_moment,
    )


class TrainingRun(NamedTuple):
    losses: list[float]
    step_seconds: float  # the median over the steps
    kernels: list[str]  # jaxgemm's custom calls in the compiled step


def train(name: str, options: argparse.Namespace, step_count: int) -> TrainingRun:
    apply_experts = make_layers(options.implementation)[name]

    def run_train_step(state: State, step: int, x: Array, targets: Array) -> tuple[State, Array]:
        gradients, loss = jax.grad(compute_objective, has_aux=True)(state[0], x, targets, apply_experts, options.top_k)
        return apply_adam(state, gradients, step), loss

    state, batches = initialize_state(options), generate_batches(options)
    compiled = jax.jit(run_train_step, donate_argnums=0).lower(state, 1, *next(batches)).compile()
    losses, step_seconds = [], []
    print(f"\n{name}")
    for step in range(1, step_count + 1):
        batch = jax.block_until_ready(next(batches))
        start = time.perf_counter()
        state, loss = jax.block_until_ready(compiled(state, step, *batch))
        step_seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
        if step in (1, RAGGED_DOT_STEP_COUNT, step_count) or step % -(-options.steps // 4) == 0:
            print(f"  step {step:4}  loss {losses[-1]:.4f}", flush=True)
    kernels = set(re.findall(r'custom_call_target="(jaxgemm_\w+)"', compiled.as_text() or ""))
    return TrainingRun(losses, statistics.median(step_seconds), sorted(kernels))


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=parse_positive_int, default=200, help="training steps")
    parser.add_argument("--tokens", type=parse_positive_int, default=2048, help="tokens in a step")
    parser.add_argument("--experts", type=parse_positive_int, default=32, help="experts in the layer")
    parser.add_argument("--top-k", type=parse_positive_int, default=2, help="experts for each token")
    parser.add_argument("--width", type=parse_positive_int, default=64, help="the width of a token")
    parser.add_argument("--hidden", type=parse_positive_int, default=128, help="width inside an expert")
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default=dtype, help="the GEMMs' dtype")
    parser.add_argument("--implementation", choices=["cuda", "cpu", "reference"], help="None chooses by platform")
    options = parser.parse_args(arguments)
    if options.top_k > options.experts:
        parser.error(f"--top-k must be at most the {options.experts} experts, got {options.top_k}")
    return options


def describe_implementation(kernels: Sequence[str]) -> str:
    if not kernels:
        return "jnp reference"
    device = "CPU" if kernels[0].startswith("jaxgemm_cpu_") else "CUDA"
    return f"{device} kernels: {', '.join(kernels)}"


def main(arguments: Sequence[str] | None = None) -> dict[str, TrainingRun]:
    options = parse_arguments(arguments)
    print(
        f"{options.experts} experts of {options.width} x {options.hidden}, top {options.top_k}, "
        f"{options.tokens} tokens per step, {options.dtype} on {jax.devices()[0].device_kind}"
    )
    runs = {name: train(name, options, options.steps) for name in ("grouped_matmul", "moe_mlp")}
    baseline = train("ragged_dot", options, min(options.steps, RAGGED_DOT_STEP_COUNT))
    runs["ragged_dot"] = baseline

    print(f"\n{'layer':16}{'ms/step':>10}{'speed':>8}  implementation")
    for name, run in runs.items():
        implementation = describe_implementation(run.kernels)
        speedup = baseline.step_seconds / run.step_seconds
        print(f"{name:16}{run.step_seconds * 1e3:10.2f}{speedup:7.1f}x  {'XLA' if run is baseline else implementation}")
    return runs


if __name__ == "__main__":
    main()
