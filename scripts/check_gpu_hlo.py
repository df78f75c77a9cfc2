"""Checks what XLA compiles for an H100 around jaxgemm's custom calls, in a Qwen3-30B-A3B layer. It needs no GPU.

Usage: python scripts/check_gpu_hlo.py. tools/gpu_hlo.py lists what must be installed. For each case it checks
jaxgemm's launches, the number of XLA's launches, that XLA creates no weight-sized array, and that no float scatter
may repeat an index.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))
import gpu_hlo  # isort: skip - it configures jax

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

import jaxgemm
from jaxgemm._backends.ffi.cuda_moe_steps import TOKEN_ROWS_SIGNATURE
from jaxgemm._kernel_choice import KernelChoice, kernel_choice
from jaxgemm._tuning.models import MODELS

EXPERT_COUNT, TOP_K, WIDTH, HIDDEN_WIDTH, *_ = MODELS["qwen3-30b-a3b"]
# The element counts of w_gate_up and w_down; w_gate or w_up alone equals w_down. No activation below has either count.
WEIGHT_SIZES = {EXPERT_COUNT * WIDTH * 2 * HIDDEN_WIDTH, EXPERT_COUNT * HIDDEN_WIDTH * WIDTH}
LAYER_COUNT = 3
WEIGHT_SIZES |= {LAYER_COUNT * size for size in WEIGHT_SIZES}
TRAINING_TOKEN_COUNT = 5120

FORWARD_LAUNCHES = {"route": 1, "gated_product": 1, "product": 1, "combine": 1}
TRAINING_LAUNCHES = {"route": 1, "gated_product": 1, "gated_product_backward": 1, "product": 4, "combine": 2}
# XLA's launches: the loop, its condition, its counter, the layer's index, and their initial values.
SCAN_LAUNCH_COUNT = 8


class Case(NamedTuple):
    function: Callable[..., Any]
    operands: list[Any]  # trees of ShapeDtypeStruct
    expected_launches: dict[str, int]  # launch counts, keyed by handler name
    max_xla_launches: int


def make_layer_operands(
    token_count: int, *, is_transposed: bool = False, has_biases: bool = False, dtype: Any = jnp.bfloat16
) -> list[ShapeDtypeStruct]:
    matrix_shapes = (
        [(2 * HIDDEN_WIDTH, WIDTH), (WIDTH, HIDDEN_WIDTH)]
        if is_transposed
        else [(WIDTH, 2 * HIDDEN_WIDTH), (HIDDEN_WIDTH, WIDTH)]
    )
    bias_shapes = [(2 * HIDDEN_WIDTH,), (WIDTH,)] if has_biases else []
    return [
        ShapeDtypeStruct((token_count, TOP_K), jnp.int32),
        ShapeDtypeStruct((token_count, WIDTH), dtype),
        ShapeDtypeStruct((token_count, TOP_K), jnp.float32),
        *(ShapeDtypeStruct((EXPERT_COUNT, *shape), dtype) for shape in matrix_shapes + bias_shapes),
    ]


def run_layer(
    ids: Array, x: Array, weights: Array, w_gate_up: Array, w_down: Array, *biases: Array, **options: Any
) -> Array:
    options |= zip(("gate_up_bias", "down_bias"), biases, strict=False)
    return jaxgemm.moe_mlp(x, w_gate_up, w_down, ids, weights, **options)


def add_gradients(function: Callable[..., Array]) -> Callable[..., Any]:
    """Differentiates in every operand but the ids, with the result as its cotangent, as for a squared loss."""

    def run_step(ids: Array, *operands: Array) -> Any:
        result, vjp_function = jax.vjp(partial(function, ids), *operands)
        return result, vjp_function(result)

    return run_step


def force_sorted_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    def run_sorted(*operands: Array) -> Any:
        with kernel_choice(KernelChoice().force_configs({TOKEN_ROWS_SIGNATURE: "sorted"})):
            return function(*operands)

    return run_sorted


def make_quantized(
    weight: ShapeDtypeStruct, value_dtype: str, scale_dtype: str, block_shape: tuple[int, int]
) -> jaxgemm.Quantized:
    *leading_shape, row_count, column_count = weight.shape
    scale_shape = *leading_shape, row_count // block_shape[0], column_count // block_shape[1]
    arrays: list[Any] = [ShapeDtypeStruct(weight.shape, value_dtype), ShapeDtypeStruct(scale_shape, scale_dtype)]
    if value_dtype == "uint4":
        arrays.append(ShapeDtypeStruct(scale_shape, value_dtype))
    return jaxgemm.Quantized(*arrays)


def make_checkpoint_operands(
    convert_weight: Callable[[ShapeDtypeStruct], Any], *, layer_shape: tuple[int, ...] = ()
) -> list[Any]:
    """Operands in PyTorch's layout, with separate gate and up weights."""
    w_gate = ShapeDtypeStruct((*layer_shape, EXPERT_COUNT, HIDDEN_WIDTH, WIDTH), jnp.bfloat16)
    w_down = ShapeDtypeStruct((*layer_shape, EXPERT_COUNT, WIDTH, HIDDEN_WIDTH), jnp.bfloat16)
    return [*make_layer_operands(8)[:3], (convert_weight(w_gate), convert_weight(w_gate)), convert_weight(w_down)]


def scan_layers(ids: Array, x: Array, weights: Array, w_gate_up: Any, w_down: Any) -> Array:
    def run_iteration(x: Array, index: Array) -> tuple[Array, None]:
        return run_transposed_layer(ids, x, weights, w_gate_up, w_down, layer=index), None

    return lax.scan(run_iteration, x, jnp.arange(LAYER_COUNT))[0]


def keep_unquantized(weight: ShapeDtypeStruct) -> ShapeDtypeStruct:
    return weight


make_fp8 = partial(make_quantized, value_dtype="float8_e4m3fn", scale_dtype="float32", block_shape=(128, 128))
make_uint4 = partial(make_quantized, value_dtype="uint4", scale_dtype="float16", block_shape=(1, 128))
make_mxfp4 = partial(make_quantized, value_dtype="float4_e2m1fn", scale_dtype="float8_e8m0fnu", block_shape=(1, 32))
run_transposed_layer = partial(run_layer, transpose_weights=True)
CASES = {
    "decoding": Case(run_layer, make_layer_operands(1), FORWARD_LAUNCHES, max_xla_launches=0),
    "decoding on PyTorch's layout": Case(
        run_transposed_layer, make_layer_operands(8, is_transposed=True), FORWARD_LAUNCHES, max_xla_launches=0
    ),
    "decoding on separate gate and up weights": Case(
        run_transposed_layer, make_checkpoint_operands(keep_unquantized), FORWARD_LAUNCHES, max_xla_launches=0
    ),
    "decoding on fp8": Case(
        run_transposed_layer, make_checkpoint_operands(make_fp8), FORWARD_LAUNCHES, max_xla_launches=0
    ),
    "decoding on uint4": Case(
        run_transposed_layer, make_checkpoint_operands(make_uint4), FORWARD_LAUNCHES, max_xla_launches=0
    ),
    "a scan": Case(
        scan_layers,
        make_checkpoint_operands(keep_unquantized, layer_shape=(LAYER_COUNT,)),
        FORWARD_LAUNCHES,
        max_xla_launches=SCAN_LAUNCH_COUNT,
    ),
    "a scan on MXFP4": Case(
        scan_layers,
        make_checkpoint_operands(make_mxfp4, layer_shape=(LAYER_COUNT,)),
        FORWARD_LAUNCHES,
        max_xla_launches=SCAN_LAUNCH_COUNT,
    ),
    # The cost model sorts dy, which the gate's backward pass and the down-projection's wgrad both read, and gathers x.
    "training": Case(
        add_gradients(run_layer),
        make_layer_operands(TRAINING_TOKEN_COUNT),
        TRAINING_LAUNCHES | {"scatter_rows": 1},
        max_xla_launches=2,
    ),
    "training on PyTorch's layout, with biases": Case(
        add_gradients(run_transposed_layer),
        make_layer_operands(TRAINING_TOKEN_COUNT, is_transposed=True, has_biases=True),
        # Each wgrad also computes a bias gradient, for which XLA writes the row weights and sums the partial results.
        # The third GEMM is the down bias's term in the routing weights' gradient.
        TRAINING_LAUNCHES | {"product": 3, "wgrad": 2, "scatter_rows": 1},
        max_xla_launches=6,
    ),
    # x is sorted in each pass, and dy once. Fewer sorts would mean that XLA saves the forward pass's sorted rows.
    "training on sorted rows": Case(
        force_sorted_rows(add_gradients(run_layer)),
        make_layer_operands(TRAINING_TOKEN_COUNT),
        TRAINING_LAUNCHES | {"scatter_rows": 3},
        max_xla_launches=2,
    ),
    "training in f16": Case(
        add_gradients(run_layer),
        make_layer_operands(TRAINING_TOKEN_COUNT, dtype=jnp.float16),
        {"route": 1, "gated_product": 1, "product": 3, "wgrad": 2, "scatter_rows": 2, "combine": 2},
        max_xla_launches=20,
    ),
}


def is_unpacked(operand: gpu_hlo.Instruction, call: gpu_hlo.Instruction) -> bool:
    """The kernels read two values from each byte, so the operand's layout must have the element size E(4)."""
    is_operand = operand.name in re.findall(r"%([\w.-]+)", call.arguments)
    return is_operand and bool(re.match(r"s4|u4|f4e2m1fn", operand.result_types)) and "E(4)" not in operand.result_types


def check_case(case: Case, compiled: jax.stages.Compiled) -> Iterator[str]:
    instructions = list(gpu_hlo.list_instructions(compiled))
    launches = [instruction for instruction in instructions if instruction.is_launch]
    jaxgemm_launches = Counter(
        launch.target.removeprefix("jaxgemm_") for launch in launches if launch.target in jaxgemm.CUSTOM_CALLS
    )
    xla_launches = [launch for launch in launches if launch.target not in jaxgemm.CUSTOM_CALLS]
    if jaxgemm_launches != case.expected_launches:
        yield f"jaxgemm's launches are {dict(jaxgemm_launches)}, expected {case.expected_launches}"
    if len(xla_launches) > case.max_xla_launches:
        yield f"XLA adds {len(xla_launches)} launches, more than {case.max_xla_launches}"
    # A loop's results are the weights that it closes over, in place.
    for launch in (launch for launch in xla_launches if launch.opcode != "while"):
        if any(element_count in WEIGHT_SIZES for _, element_count in launch.results):
            yield f"{launch.name} copies, converts or transposes a weight or its gradient: {launch.result_types}"
    for call in (launch for launch in launches if launch.target in jaxgemm.CUSTOM_CALLS):
        yield from (
            f"{call.name} takes {x.name} with a byte for each 4 bits" for x in instructions if is_unpacked(x, call)
        )
    for scatter in instructions:
        is_float = any(dtype.startswith(("f", "bf")) for dtype, _ in scatter.results)
        if scatter.opcode == "scatter" and is_float and "unique_indices=true" not in scatter.arguments:
            yield f"{scatter.name} scatters floats to indices that may repeat"


def detects_injected_faults() -> bool:
    """The checks parse HLO text, so a change in its format could make them pass vacuously."""

    def run_faulty_layer(ids: Array, x: Array, weights: Array, w_gate_up: Array, w_down: Array) -> Array:
        return run_layer(ids, x.at[ids[:, 0]].add(x), weights, w_gate_up.mT, w_down.mT)

    case = Case(run_faulty_layer, make_layer_operands(8, is_transposed=True), FORWARD_LAUNCHES, max_xla_launches=0)
    errors = " ".join(check_case(case, gpu_hlo.compile_for_h100(case.function, *case.operands)))
    return all(fault in errors for fault in ("XLA adds", "transposes a weight", "scatters floats"))


def main() -> str | None:
    errors = [] if detects_injected_faults() else ["the checks miss an injected fault"]
    for name, case in CASES.items():
        print(f"== {name}")
        compiled = gpu_hlo.compile_for_h100(case.function, *case.operands)
        gpu_hlo.print_launches(compiled)
        errors += [f"{name}: {error}" for error in check_case(case, compiled)]
    return "\n".join(errors) or None


if __name__ == "__main__":
    sys.exit(main())
