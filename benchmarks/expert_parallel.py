"""Counts one device's communication, residuals and temporaries in a training step of a layer with `expert_axis`.

The counts are read from the compiled program, so nothing runs, and a CPU can emulate any number of devices. They are
for Qwen3-30B-A3B's layer in bf16, with 4,096 tokens on each device. The minimum is what a device's own rows need.

With --time, it runs a smaller layer on this machine's GPUs or on two CPU devices. The baseline is the same arithmetic
with no all-to-all: a layer in which each token is routed to local experts.
"""

import argparse
import json
import math
import re
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgemm
from jaxgemm._tuning.models import MODELS
from jaxgemm._tuning.timing import Sampler, sample_in_rounds, time_call

EXPERT_COUNT, TOP_K, WIDTH, HIDDEN_WIDTH, *_ = MODELS["qwen3-30b-a3b"]
TOKEN_COUNT = 4096  # on each device
DEVICE_COUNTS = (8, 32)
ROW_COUNT = TOKEN_COUNT * TOP_K
BF16_BYTES = 2


def run_layer(
    x: Array, w_gate_up: Array, w_down: Array, weights: Array, ids: Array, axis: str | None = "expert"
) -> Array:
    return jaxgemm.moe_mlp(x, w_gate_up, w_down, ids, weights, expert_axis=axis)


def count_exchanged_bytes(hlo_text: str) -> int:
    """Counts the collectives of the entry computation, which excludes the extra rounds that skewed routing needs."""
    entry_computation = hlo_text[hlo_text.index("\nENTRY") :]
    result_types = re.findall(
        r"= (.*?) (?:all-\w+(?:-all)?|reduce-scatter|collective-permute)(?:-start)?\(", entry_computation
    )
    array_types = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", " ".join(result_types))
    return sum(int(bit_count) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bit_count, shape in array_types)


def count_step_resources(device_count: int) -> dict[str, int]:
    mesh = jax.make_mesh((device_count,), ("expert",))
    sharding = NamedSharding(mesh, P("expert"))
    token_count = device_count * TOKEN_COUNT
    shapes = [
        (token_count, WIDTH),
        (EXPERT_COUNT, WIDTH, 2 * HIDDEN_WIDTH),
        (EXPERT_COUNT, HIDDEN_WIDTH, WIDTH),
        (token_count, TOP_K),
    ]
    float_operands = [ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding) for shape in shapes]
    ids = ShapeDtypeStruct((token_count, TOP_K), jnp.int32, sharding=sharding)
    sharded_layer = jax.shard_map(run_layer, mesh=mesh, in_specs=P("expert"), out_specs=P("expert"))

    def run_forward(float_operands: list[Array], ids: Array) -> tuple[Array, Callable]:
        return jax.vjp(lambda *float_operands: sharded_layer(*float_operands, ids), *float_operands)

    # Compiled separately, as inside a scan, so that XLA cannot share an exchange between the passes.
    forward_pass = jax.jit(run_forward).lower(float_operands, ids).compile()
    _, vjp_function = jax.eval_shape(run_forward, float_operands, ids)
    vjp_function = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), vjp_function)
    backward_pass = jax.jit(lambda vjp_function, dy: vjp_function(dy)).lower(vjp_function, float_operands[0]).compile()
    passes = (forward_pass, backward_pass)
    jaxpr = jax.make_jaxpr(lambda *arguments: run_forward(*arguments)[1])(float_operands, ids).jaxpr
    residuals = [output.aval for output in jaxpr.outvars if not any(output is argument for argument in jaxpr.invars)]
    return {
        "devices": device_count,
        "sent": sum(count_exchanged_bytes(compiled.as_text()) for compiled in passes),
        "min_sent": 4 * ROW_COUNT * WIDTH * BF16_BYTES,  # x, the outputs, and the cotangent of each
        "saved": sum(x.size * x.dtype.itemsize for x in residuals) // device_count,
        "min_saved": ROW_COUNT * 2 * HIDDEN_WIDTH * BF16_BYTES,
        "rows": max(x.shape[0] for x in residuals) // device_count,
        "min_rows": ROW_COUNT,
        "temporary": max(compiled.memory_analysis().temp_size_in_bytes for compiled in passes),
    }


def time_against_local_routing(token_count: int = 256, local_expert_count: int = 16, round_count: int = 7) -> None:
    device_count = jax.device_count()
    mesh = jax.make_mesh((device_count,), ("expert",))
    shard_array = partial(jax.device_put, device=NamedSharding(mesh, P("expert")))
    rng = np.random.default_rng(0)
    shapes = [
        (token_count, WIDTH),
        (local_expert_count, WIDTH, 2 * HIDDEN_WIDTH),
        (local_expert_count, HIDDEN_WIDTH, WIDTH),
        (token_count, TOP_K),
    ]
    float_operands = [
        shard_array(rng.random((device_count * leading_dim, *other_dims), np.float32).astype(jnp.bfloat16) / 64)
        for leading_dim, *other_dims in shapes
    ]

    def make_step_sampler(axis: str | None, expert_count: int) -> Sampler:
        sharded_layer = jax.shard_map(
            partial(run_layer, axis=axis), mesh=mesh, in_specs=P("expert"), out_specs=P("expert")
        )

        def run_step(float_operands: list[Array], ids: Array) -> tuple[Array, ...]:
            y, vjp_function = jax.vjp(lambda *float_operands: sharded_layer(*float_operands, ids), *float_operands)
            return vjp_function(y)

        ids = shard_array(rng.integers(0, expert_count, (device_count * token_count, TOP_K), np.int32))
        return partial(time_call, partial(jax.jit(run_step).lower(float_operands, ids).compile(), float_operands, ids))

    samplers = {
        "no exchange": make_step_sampler(None, local_expert_count),
        "even routing": make_step_sampler("expert", device_count * local_expert_count),
        "every token on one device": make_step_sampler("expert", local_expert_count),
    }
    min_seconds = {name: min(samples) for name, samples in sample_in_rounds(samplers, round_count).items()}
    for name, seconds in min_seconds.items():
        print(f"{name}: {1e3 * seconds:.1f} ms, {seconds / min_seconds['no exchange']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the counts as JSON")
    parser.add_argument("--time", action="store_true", help="time a step instead")
    options = parser.parse_args()
    if options.time:
        jax.config.update("jax_num_cpu_devices", 2)
        time_against_local_routing()
        return
    jax.config.update("jax_num_cpu_devices", max(DEVICE_COUNTS))
    results = [count_step_resources(device_count) for device_count in DEVICE_COUNTS]
    if options.json:
        print(json.dumps(results))
        return
    for counts in results:
        descriptions = [
            f"{key} {counts[key] / 2**20:.0f} MiB ({counts[key] / counts[f'min_{key}']:.2f} of the minimum)"
            for key in ("sent", "saved")
        ]
        descriptions.append(f"capacity for {counts['rows'] / counts['min_rows']:.2f} of its rows")
        descriptions.append(f"temporaries {counts['temporary'] / 2**20:.0f} MiB")
        print(f"{counts['devices']} devices: {', '.join(descriptions)}")


if __name__ == "__main__":
    main()
