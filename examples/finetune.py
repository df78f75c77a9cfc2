"""Trains a LoRA adapter for each 4-bit expert of a pretrained Granite model, then saves and restores the adapters.

Needs the examples, generate and orbax extras.

python examples/finetune.py --text notes.txt --output adapters
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import granite
import granite_checkpoint
import jax
import jax.numpy as jnp
import numpy as np
import optax
from expert_lora import Adapter, Adapters
from jax import Array

import jaxgemm
from jaxgemm import checkpoints


def initialize_adapters(config: granite.Config, rank: int) -> Adapters:
    """Returns f32 adapters [L, E, ...]. `expand` is zero-initialized, so they do not change the initial model."""
    rng = np.random.default_rng(0)
    stack_shape = config.num_hidden_layers, config.num_local_experts

    def initialize_adapter(input_count: int, output_count: int) -> Adapter:
        shrink = rng.standard_normal((*stack_shape, input_count, rank), np.float32) * input_count**-0.5
        return Adapter(jnp.asarray(shrink), jnp.zeros((*stack_shape, rank, output_count), jnp.float32))

    width, hidden_width = config.hidden_size, config.intermediate_size
    return Adapters(initialize_adapter(width, 2 * hidden_width), initialize_adapter(hidden_width, width))


def apply_experts(model: granite.Model, adapters: Adapters, layers: granite.Layers, layer: Array, x: Array) -> Array:
    """`model.apply_experts`, with an adapter on each projection. `layer=` reads every stack in place."""
    ids, expert_weights = model.choose(layers, layer, x)
    routing = jaxgemm.route(ids, model.config.num_local_experts)
    grouped_matmul = partial(jaxgemm.grouped_matmul, group_sizes=routing.group_sizes, layer=layer)

    def apply_projection(rows: Array, weights: granite.Matrices, adapter: Adapter) -> Array:
        update = grouped_matmul(grouped_matmul(rows, adapter.shrink), adapter.expand)
        return grouped_matmul(rows, weights, transpose_rhs=True) + update.astype(rows.dtype)

    rows = jaxgemm.swiglu(apply_projection(jaxgemm.dispatch(x, routing), layers.gate_up, adapters.gate_up))
    return jaxgemm.combine(apply_projection(rows, layers.down, adapters.down), routing, expert_weights).astype(
        jnp.float32
    )


@partial(jax.jit, static_argnames="model")
def compute_loss(adapters: Adapters, model: granite.Model, weights: granite.Weights, window: Array) -> Array:
    """Returns the mean next-token cross-entropy over `window`."""
    tokens, labels = window[:-1], window[1:]
    positions = granite.Positions.create(jnp.arange(len(tokens)), model.config)
    # Training does not reuse keys or values, so each layer writes to a temporary one-layer KV cache.
    cache = jax.tree.map(lambda stack: stack[:1], model.empty_cache(len(tokens)))
    apply_lora_experts = partial(apply_experts, model, adapters)

    def run_layer(x: Array, layer: Array) -> tuple[Array, None]:
        return model.apply_layer(weights.layers, layer, x, cache, positions, 0, apply_lora_experts)[0], None

    x, _ = jax.lax.scan(run_layer, model.embed_tokens(weights, tokens), np.arange(model.config.num_hidden_layers))
    return optax.softmax_cross_entropy_with_integer_labels(model.compute_logits(weights, x), labels).mean()


def train_adapters(
    adapters: Adapters, model: granite.Model, weights: granite.Weights, windows: np.ndarray, options: argparse.Namespace
) -> Adapters:
    optimizer = optax.adam(options.learning_rate)

    @partial(jax.jit, donate_argnames=("adapters", "state"))
    def run_step(
        adapters: Adapters, state: optax.OptState, weights: granite.Weights, window: Array
    ) -> tuple[Adapters, optax.OptState, Array]:
        loss, gradients = jax.value_and_grad(compute_loss)(adapters, model, weights, window)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, updates), state, loss

    state = optimizer.init(adapters)
    for step in range(options.steps):
        adapters, state, loss = run_step(adapters, state, weights, windows[step % len(windows)])
        print(f"step {step:3}: loss {loss:.4f}", flush=True)
    return adapters


def read_windows(model_directory: Path, options: argparse.Namespace) -> np.ndarray:
    """Tokenizes `--text`, and returns shuffled rows of `--tokens` + 1 tokens."""
    text = options.text.read_text(encoding="utf-8")
    tokens = np.int32(granite_checkpoint.load_tokenizer(model_directory).encode(text, add_special_tokens=False).ids)
    window_length = options.tokens + 1
    window_count = len(tokens) // window_length
    if window_count < 2:
        sys.exit(
            f"--text must have at least {2 * window_length} tokens for --tokens {options.tokens}, got {len(tokens)}."
        )
    return np.random.default_rng(0).permutation(tokens[: window_count * window_length].reshape(window_count, -1))


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument(
        "--model", type=Path, help=f"a checkpoint's directory (default: download {granite_checkpoint.DEFAULT_MODEL})"
    )
    add_argument(
        "--text", type=Path, default=Path(__file__).parents[1] / "docs" / "api.md", help="(default: %(default)s)"
    )
    add_argument("--output", type=Path, default=Path("adapters"), help="a new directory (default: %(default)s)")
    add_argument("--steps", type=int, default=30, help="(default: %(default)s)")
    add_argument("--tokens", type=int, default=128, help="tokens per step (default: %(default)s)")
    add_argument("--rank", type=int, default=8, help="the rank of each adapter (default: %(default)s)")
    add_argument("--learning-rate", type=float, default=3e-4, help="for Adam (default: %(default)s)")
    options = parser.parse_args(arguments)
    for name in ("steps", "tokens", "rank"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1, got {getattr(options, name)}")
    return options


def run_finetuning(options: argparse.Namespace) -> None:
    if options.output.exists():
        sys.exit(f"--output {options.output} already exists. Pass a new directory.")
    model_directory = options.model or granite_checkpoint.download()
    model = granite.Model(granite_checkpoint.load_config(model_directory))
    windows = read_windows(model_directory, options)
    weights = granite_checkpoint.load_weights(model_directory, model.config, "int4")

    def print_held_out_loss(label: str, adapters: Adapters) -> None:
        print(f"Held-out loss {label}: {compute_loss(adapters, model, weights, windows[0]):.4f}", flush=True)

    adapters = initialize_adapters(model.config, options.rank)
    print_held_out_loss("before training", adapters)
    adapters = train_adapters(adapters, model, weights, windows[1:], options)
    print_held_out_loss("after training", adapters)
    checkpoints.save(options.output, adapters)
    print_held_out_loss(f"restored from {options.output}", checkpoints.restore(options.output, adapters))


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        run_finetuning(parse_arguments(arguments))
    except (granite_checkpoint.CheckpointError, OSError, UnicodeDecodeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
