"""Times the MoE layer with each weight layout, with quantised weights, and in a scanned training step.

It uses the GPU if JAX has one. The variants in a table are timed in interleaved rounds, so interference affects all.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from arguments import parse_positive_int
from cases import BASE_MODEL, GRANITE
from formatting import format_table
from jax import Array
from layer_variants import LayerVariant, make_layout_variants, make_quantized_variants
from machine import format_machine, measure_machine
from problem import get_rotation_bytes
from weight_formats import count_packed_bytes

import jaxgemm
from jaxgemm._tuning.models import MODELS_BY_LABEL, Model
from jaxgemm._tuning.routing import draw_expert_ids
from jaxgemm._tuning.timing import is_gpu_backend, measure_medians, time_for_duration
from jaxgemm._tuning.values import TOLERANCES, compute_relative_error, draw_normal, require_within_tolerance

Calls = list[Callable[[], Any]]


class Shapes(NamedTuple):
    model: Model
    decode_token_count: int
    token_count: int  # the token count of a prefill, and of a training step
    scanned_model: Model
    layer_counts: tuple[int, int] = (4, 40)


# The weights of even the shorter scan exceed the caches.
CPU_SHAPES = Shapes(GRANITE, 1, 256, Model(8, 2, 512, 256))
GPU_SHAPES = Shapes(MODELS_BY_LABEL[BASE_MODEL], 8, 16384, Model(16, 4, 1024, 512))
TINY_SHAPES = Shapes(Model(4, 2, 32, 32), 1, 8, Model(4, 2, 8, 8), (2, 3))


class BenchmarkRun(NamedTuple):
    shapes: Shapes
    machine: dict[str, Any]
    rng: np.random.Generator
    duration: float
    round_count: int

    def time_variants(self, variants: Sequence[Calls]) -> list[float]:
        """Returns the seconds per call of each of `variants`, as the median over the rounds."""
        jax.block_until_ready([calls[-1]() for calls in variants])
        samplers = {index: partial(time_for_duration, calls, self.duration) for index, calls in enumerate(variants)}
        return list(measure_medians(samplers, self.round_count, self.rng).values())


def _describe_model(model: Model) -> str:
    return f"{model.expert_count} experts, top {model.top_k}, D {model.width} and F {model.hidden_width}"


def _draw_routings(run: BenchmarkRun, phase: str) -> list[np.ndarray]:
    """Returns the expert ids that successive calls cycle through. Together they select every expert."""
    expert_count, top_k, *_ = run.shapes.model
    if phase == "decode":
        ids = run.rng.permutation(expert_count).astype(np.int32)
        return list(ids.reshape(-1, run.shapes.decode_token_count, top_k))
    return [draw_expert_ids("skewed", run.shapes.token_count, expert_count, top_k, run.rng)]


def _run_with_gradients(
    function: Callable[..., Array], x: Array, up: Any, down: Any, ids: Array, expert_weights: Array
) -> Any:
    y, vjp_function = jax.vjp(
        lambda x, up, down, expert_weights: function(x, up, down, ids, expert_weights), x, up, down, expert_weights
    )
    return y, vjp_function(x)  # x has the cotangent's shape


def _make_checked_calls(
    run: BenchmarkRun, name: str, variant: LayerVariant, phase: str, routings: list[np.ndarray]
) -> Calls:
    """Checks the result of `variant`, and returns calls that cycle through more weights than the caches hold."""
    ids = [jnp.asarray(routing) for routing in routings]
    x = draw_normal(run.rng, (len(ids[0]), run.shapes.model.width), "bfloat16")
    expert_weights = draw_normal(run.rng, ids[0].shape, "float32")
    function = partial(_run_with_gradients, variant.function) if phase == "training" else variant.function
    call = jax.jit(function).lower(x, *variant.weights, ids[0], expert_weights).compile()

    y = jax.tree.leaves(call(x, *variant.weights, ids[0], expert_weights))[0]
    expected = variant.reference.compute_expected(x[-1], ids[0][-1], expert_weights[-1])
    error = float(compute_relative_error(y[-1], expected))
    require_within_tolerance(f"the {phase} result of {name}", error, TOLERANCES["bfloat16"])

    weight_bytes = count_packed_bytes(variant.reference.matrices)
    copy_count = 1 if run.shapes is TINY_SHAPES else math.ceil(get_rotation_bytes() / weight_bytes)
    copies = [variant.weights, *(jax.device_put(variant.weights, may_alias=False) for _ in range(copy_count - 1))]
    return [partial(call, x, *weights, routing, expert_weights) for weights in copies for routing in ids]


def _compare_variants(run: BenchmarkRun, variants: dict[str, LayerVariant], phases: Sequence[str]) -> str:
    machine = run.machine
    bandwidth = machine["bytes_per_second" if machine["gpu"] else "read_bytes_per_second"]
    columns: dict[str, list[str]] = {"variant": list(variants)}
    for phase in phases:
        routings = _draw_routings(run, phase)
        calls = [_make_checked_calls(run, name, variant, phase, routings) for name, variant in variants.items()]
        variant_seconds = run.time_variants(calls)
        del calls  # frees the weight copies before the next phase allocates its own
        columns[f"{phase} ms"] = [f"{1e3 * seconds:.3f}" for seconds in variant_seconds]
        columns[f"{phase} ratio"] = [f"{variant_seconds[0] / seconds:.2f}x" for seconds in variant_seconds]
        if phase == "decode":
            read_bytes = [
                count_packed_bytes(variant.reference.matrices) / len(routings) for variant in variants.values()
            ]
            columns["of bandwidth"] = [
                f"{utilization:.0%}" for utilization in np.divide(read_bytes, variant_seconds) / bandwidth
            ]
    return format_table(list(columns), zip(*columns.values(), strict=True))


def _report_layouts(run: BenchmarkRun) -> Iterator[str]:
    yield "## Weight layouts"
    yield "Training is the forward pass and every gradient. With `layer=`, that is the gradient of the whole stack."
    yield _compare_variants(run, make_layout_variants(run.shapes.model, run.rng), ["decode", "prefill", "training"])


def _report_quantized(run: BenchmarkRun) -> Iterator[str]:
    for is_transposed, orientation in [(True, "[N, K]"), (False, "[K, N]")]:
        yield f"## Quantised weights, as {orientation}"
        yield _compare_variants(
            run, make_quantized_variants(run.shapes.model, run.rng, is_transposed), ["decode", "prefill"]
        )


def _compute_scanned_loss(
    is_in_place: bool, stacks: tuple[Array, Array], x: Array, ids: Array, expert_weights: Array
) -> Array:
    def run_indexed_layer(x: Array, layer: Array) -> tuple[Array, None]:
        return jaxgemm.moe_mlp(x, *stacks, ids, expert_weights, layer=layer) + x, None

    def run_sliced_layer(x: Array, weights: tuple[Array, Array]) -> tuple[Array, None]:
        return jaxgemm.moe_mlp(x, *weights, ids, expert_weights) + x, None

    if is_in_place:
        y, _ = jax.lax.scan(run_indexed_layer, x, jnp.arange(len(stacks[0])))
    else:
        y, _ = jax.lax.scan(run_sliced_layer, x, stacks)
    return jnp.mean(y.astype(jnp.float32) ** 2)


def _make_training_calls(run: BenchmarkRun, dtype: str, is_in_place: bool, layer_count: int) -> Calls:
    expert_count, top_k, width, hidden_width, *_ = run.shapes.scanned_model
    # Small updates keep x in range through all layers.
    up = draw_normal(run.rng, (layer_count, expert_count, width, 2 * hidden_width), dtype, width**-0.5)
    down = draw_normal(run.rng, (layer_count, expert_count, hidden_width, width), dtype, 0.1 * hidden_width**-0.5)
    x = draw_normal(run.rng, (run.shapes.token_count, width), dtype)
    ids = jnp.asarray(draw_expert_ids("skewed", run.shapes.token_count, expert_count, top_k, run.rng))
    step = jax.jit(jax.grad(partial(_compute_scanned_loss, is_in_place)))
    return [partial(step, (up, down), x, ids, jnp.full(ids.shape, 1 / top_k))]


def _report_scan(run: BenchmarkRun) -> Iterator[str]:
    layer_counts = run.shapes.layer_counts
    table_rows = []
    for dtype in ("float32", "bfloat16"):
        for name, is_in_place in [("layer=", True), ("sliced by the scan", False)]:
            scans = (_make_training_calls(run, dtype, is_in_place, layer_count) for layer_count in layer_counts)
            layer_ms = 1e3 * np.divide(run.time_variants(list(scans)), layer_counts)
            table_rows.append([dtype, name, *(f"{ms:.3f}" for ms in layer_ms), f"{layer_ms[1] / layer_ms[0]:.2f}x"])
    yield "## A scanned training step"
    yield f"The time per layer, with {_describe_model(run.shapes.scanned_model)}, which should not vary with depth."
    yield format_table(
        ["type", "weights", *(f"ms, {layer_count} layers" for layer_count in layer_counts), "growth"], table_rows
    )


SECTIONS = {"forms": _report_layouts, "quantized": _report_quantized, "scan": _report_scan}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    add_argument(
        "--duration", type=float, default=0.1, help="seconds for each variant in a round (default: %(default)s)"
    )
    add_argument(
        "--rounds",
        type=parse_positive_int,
        default=5,
        help="samples of each variant, for the median (default: %(default)s)",
    )
    add_argument("--seed", type=int, default=0, help="for the data and the routing")
    add_argument("--tiny", action="store_true", help="tiny shapes, to see that everything runs")
    options = parser.parse_args(arguments)
    if not set(options.sections) <= set(SECTIONS):
        parser.error(f"the sections are {', '.join(SECTIONS)}, got {', '.join(options.sections)}")

    shapes = TINY_SHAPES if options.tiny else GPU_SHAPES if is_gpu_backend() else CPU_SHAPES
    machine = measure_machine(4 * options.duration, options.tiny)
    run = BenchmarkRun(shapes, machine, np.random.default_rng(options.seed), options.duration, options.rounds)
    print(f"# {format_machine(machine)}\n")
    print(f"The layer is in bf16, with {_describe_model(shapes.model)}.")
    print(f"Decoding has {shapes.decode_token_count} token(s), and the other phases {shapes.token_count}.")
    print("A ratio is the first row's time over the variant's. The bandwidth is that of copying on a GPU and of")
    print("reading on a CPU, and its utilization counts the packed bytes of the selected experts, with their scales.")
    for section in options.sections or SECTIONS:
        for paragraph in SECTIONS[section](run):
            print(f"\n{paragraph}", flush=True)


if __name__ == "__main__":
    main()
