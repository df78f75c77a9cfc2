"""Trains an MoE layer whose tokens and experts are both sharded over every device of every host.

By default it uses this host's devices. On several hosts, start it on each with the same coordinator, process 0:

    python examples/expert_parallel.py --coordinator HOST:PORT --processes 2 --process 0
"""

import argparse

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

import jaxgemm

TOKEN_COUNT, WIDTH, HIDDEN_WIDTH, EXPERT_COUNT, TOP_K = 256, 32, 16, 8, 2
LEARNING_RATE = 2.0

Parameters = dict[str, Array]
PARAMETER_SPECS = {"router": P(), "w_gate_up": P("expert"), "w_down": P("expert")}


@jax.shard_map(in_specs=(PARAMETER_SPECS, P("expert")), out_specs=P("expert"))
def apply_layer(parameters: Parameters, x: Array) -> Array:
    """Each device routes its own tokens, and all-to-alls send them to their experts and back. No token is dropped."""
    logits, expert_ids = lax.top_k(x @ parameters["router"], TOP_K)
    expert_weights = jax.nn.softmax(logits)
    return jaxgemm.moe_mlp(
        x, parameters["w_gate_up"], parameters["w_down"], expert_ids, expert_weights, expert_axis="expert"
    )


@jax.jit
def run_train_step(parameters: Parameters, x: Array, target: Array) -> tuple[Parameters, Array, Parameters]:
    """Returns the updated parameters, the loss and the gradients."""
    loss, gradients = jax.value_and_grad(lambda p: jnp.mean((apply_layer(p, x) - target) ** 2))(parameters)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, parameters, gradients), loss, gradients


@jax.jit
def initialize() -> tuple[Parameters, Array, Array]:
    """Returns parameters, inputs and targets. Each device draws only its shard; the values are mesh-independent."""
    shapes = {
        "router": (WIDTH, EXPERT_COUNT),
        "w_gate_up": (EXPERT_COUNT, WIDTH, 2 * HIDDEN_WIDTH),
        "w_down": (EXPERT_COUNT, HIDDEN_WIDTH, WIDTH),
    }
    x_key, *keys = jax.random.split(jax.random.key(0), 4)
    parameters = {
        name: jax.random.normal(key, shape, out_sharding=PARAMETER_SPECS[name]) * shape[-2] ** -0.5
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    x = jax.random.normal(x_key, (TOKEN_COUNT, WIDTH), out_sharding=P("expert"))
    return parameters, x, jnp.sin(x)


def train_layer(step_count: int) -> tuple[list[float], Parameters]:
    """Returns each step's loss, and the last step's gradients."""
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("expert",))):
        parameters, x, target = initialize()
        losses = []
        for _ in range(step_count):
            parameters, loss, gradients = run_train_step(parameters, x, target)
            losses.append(float(loss))
    return losses, gradients


def main() -> tuple[list[float], Parameters]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--coordinator", help="the address of process 0, which listens there")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if options.coordinator:
        address = options.coordinator
        jax.distributed.initialize(address, options.processes, options.process, coordinator_bind_address=address)
    losses, gradients = train_layer(options.steps)
    if jax.process_index() == 0:
        print(f"{jax.device_count()} devices in {jax.process_count()} processes")
        print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    return losses, gradients


if __name__ == "__main__":
    main()
