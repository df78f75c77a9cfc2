"""Measures the small-matrix, upcasting, quantized and routing kernels on a simulated H100, and enforces bounds.

Usage: PTXSIM_SMS=132 PTXSIM_STATS=FILE tools/ptxsim/run python scripts/check_portable_metrics.py
The metrics are counts, not timings.
"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from launch_stats import H100_SM_COUNT, Metric, enforce_bounds, make_ones, record_launches

from jaxgemm import Quantized, batch_fc, bmm, grouped_matmul, moe_mlp
from jaxgemm._backends.ffi.launches import record_launches as record_selected_configs
from jaxgemm._backends.ffi.library import CUDA
from jaxgemm._backends.ffi.routing import route

# Warp instructions per 100 bytes of operands and result. An SM can issue about 30 while DRAM transfers those bytes.
NARROW_INSTRUCTION_BOUND = 25
# The bound for tiny matrices, and widths just above a multiple of 16, where much of a warp tile is padding.
PADDED_INSTRUCTION_BOUND = 35
WARP_SIZE = 32
QUANTIZED_16_ROW_CONFIG = "quantized-mma-cp_async-16x128"


def measure_small_matrices() -> Iterator[Metric]:
    cases = [
        (100, 1024, 9, 13, NARROW_INSTRUCTION_BOUND),
        (40, 2048, 33, 31, NARROW_INSTRUCTION_BOUND),
        (26, 2048, 16, 16, NARROW_INSTRUCTION_BOUND),
        (150, 400, 45, 27, NARROW_INSTRUCTION_BOUND),
        (12000, 8, 8, 8, NARROW_INSTRUCTION_BOUND),
        (77, 900, 11, 19, PADDED_INSTRUCTION_BOUND),
        (20000, 4, 5, 7, PADDED_INSTRUCTION_BOUND),
    ]
    for batch_size, row_count, width, output_width, bound in cases:
        x, w, bias = (
            make_ones(batch_size, row_count, width),
            make_ones(batch_size, width, output_width),
            make_ones(batch_size, output_width),
        )
        (launch,) = record_launches(batch_fc, x, w, bias)
        hundreds_of_bytes = (x.nbytes + w.nbytes + row_count * bias.nbytes) / 100
        name = f"batch_fc {batch_size} x {row_count} x {width} x {output_width}"
        yield f"{name}: warp instructions / 100 bytes", launch["warp_instructions"] / hundreds_of_bytes, bound
        yield f"{name}: bank conflict factor", launch["bank_conflict_factor"], 2


def measure_small_wgrads() -> Iterator[Metric]:
    for batch_size, row_count, width, output_width in [(40, 2048, 33, 31), (26, 700, 9, 13)]:
        launch, *_ = record_launches(
            partial(bmm, transpose_x=True),
            make_ones(batch_size, row_count, width),
            make_ones(batch_size, row_count, output_width),
        )
        yield (
            f"wgrad of batch_fc {batch_size} x {row_count} x {width} x {output_width}: SMs / blocks",
            H100_SM_COUNT / launch["blocks"],
            1,
        )


def measure_upcast_loads() -> Iterator[Metric]:
    expert_count, k, n = 4, 512, 512
    for is_transposed in (False, True):
        weights = make_ones(expert_count, k, n)
        gemm = partial(grouped_matmul, group_sizes=[1] * expert_count, transpose_rhs=is_transposed)
        (launch,) = record_launches(gemm, make_ones(expert_count, k, dtype=jnp.float32), weights)
        name = f"f32 rows on {expert_count} bf16 experts {k} x {n}{', transposed' * is_transposed}"
        yield f"{name}: bytes loaded / weights", launch["bytes_loaded"] / weights.nbytes, 1.3


# The dtypes of the values, scales and zero points, and the block shape along K and N. None is the whole axis.
FAST_PATH_FORMATS = {
    "int8 by column": ("int8", "float32", None, (None, 1)),
    "e5m2 by expert": ("float8_e5m2", "float32", None, (None, None)),
    "e4m3 in 128 x 128": ("float8_e4m3fn", "float32", None, (128, 128)),
    "int8 in 32": ("int8", "float16", None, (32, 1)),
    "int4 in 32": ("int4", "float32", None, (32, 1)),
    "uint4 in 64": ("uint4", "float16", "uint4", (64, 1)),
    "uint4 in 128": ("uint4", "float32", "int8", (128, 1)),
    "MXFP4": ("float4_e2m1fn", "float8_e8m0fnu", None, (32, 1)),
    "e2m1 in 16": ("float4_e2m1fn", "bfloat16", None, (16, 1)),
}


def make_quantized(format_name: str, expert_count: int, k: int, n: int, *, is_transposed: bool) -> Quantized:
    value_dtype, scale_dtype, zero_point_dtype, block_shape = FAST_PATH_FORMATS[format_name]
    axis_slice = slice(None, None, -1 if is_transposed else 1)
    block_counts = [k // (block_shape[0] or k), n // (block_shape[1] or n)][axis_slice]
    shape = (n, k) if is_transposed else (k, n)
    values, scales = (
        make_ones(expert_count, *shape, dtype=value_dtype),
        make_ones(expert_count, *block_counts, dtype=scale_dtype),
    )
    return Quantized(values, scales, jnp.ones_like(scales, zero_point_dtype) if zero_point_dtype else None)


def measure_quantized_decoding() -> Iterator[Metric]:
    """Measures the GEMV kernel and QUANTIZED_16_ROW_CONFIG, which uses split-K in the last case."""
    cases = [
        (format_name, [0, 1, 1], 384, 256, is_transposed)
        for format_name in FAST_PATH_FORMATS
        for is_transposed in (False, True)
    ]
    for format_name, sizes, k, n, is_transposed in [*cases, ("MXFP4", [1, 0, 1], 4096, 2048, True)]:
        weights = make_quantized(format_name, len(sizes), k, n, is_transposed=is_transposed)
        bit_count = sum(x.size * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(weights))
        active_bytes = bit_count / 8 / len(sizes) * sum(sizes)
        gemm = partial(grouped_matmul, group_sizes=sizes, transpose_rhs=is_transposed)
        record_gemm_launches = partial(record_launches, gemm, make_ones(sum(sizes), k, dtype=jnp.float16), weights)
        (launch,), (default_launch,) = record_selected_configs(record_gemm_launches)
        launch_by_config = {default_launch.config: launch}
        if QUANTIZED_16_ROW_CONFIG in default_launch.candidates:
            (launch_by_config[QUANTIZED_16_ROW_CONFIG],), _ = record_selected_configs(
                record_gemm_launches, {default_launch.signature: QUANTIZED_16_ROW_CONFIG}
            )
        for config, launch in launch_by_config.items():
            name = f"{format_name}, 1 row on each of {sum(sizes)} experts {k} x {n}{', transposed' * is_transposed}"
            name += f", {config}"
            yield f"{name}: bytes loaded / packed weights", launch["bytes_loaded"] / active_bytes, 1.3
            yield f"{name}: bank conflict factor", launch["bank_conflict_factor"], 1.15


def measure_quantized_layer() -> Iterator[Metric]:
    """Measures one token on 8 experts of Qwen3-30B-A3B. The instruction count sums over all the layer's kernels."""
    expert_count, width, hidden_width = 8, 2048, 768
    ids, routing_weights = jnp.arange(expert_count)[None], make_ones(1, expert_count, dtype=jnp.float32)
    cases = [(format_name, True, "bfloat16") for format_name in FAST_PATH_FORMATS]
    cases += [("e4m3 in 128 x 128", False, "bfloat16"), ("e2m1 in 16", False, "float16")]
    for format_name, is_transposed, dtype in cases:
        shapes = (width, 2 * hidden_width), (hidden_width, width)
        weights = [make_quantized(format_name, expert_count, k, n, is_transposed=is_transposed) for k, n in shapes]
        layer = partial(moe_mlp, transpose_weights=is_transposed)
        launches = record_launches(layer, make_ones(1, width, dtype=dtype), *weights, ids, routing_weights)
        instruction_count = WARP_SIZE * sum(launch["warp_instructions"] for launch in launches)
        name = f"decoding layer, {dtype} by {format_name}{', transposed' * is_transposed}"
        yield f"{name}: launches", len(launches), 4
        yield f"{name}: memsets", sum(launch["preceding_memsets"] for launch in launches), 0
        yield f"{name}: PTX instructions / weight", instruction_count / (3 * expert_count * width * hidden_width), 7


def measure_routing() -> Iterator[Metric]:
    rng = np.random.default_rng(0)
    for token_count, top_k, expert_count in [(1, 8, 128), (128, 10, 512), (24576, 8, 128), (9000, 10, 512)]:
        ids = rng.integers(0, expert_count, (token_count, top_k), np.int32)
        launches = record_launches(partial(route, CUDA, expert_count=expert_count), ids)
        name = f"route {token_count} x {top_k} to {expert_count} experts"
        is_decoding = token_count <= 128
        yield f"{name}: launches", len(launches), 1 if is_decoding else 2
        # The ids are read for the histograms and again for the scatter. Summing the histograms takes at most 2 rounds.
        round_count = sum(launch["load_rounds"] for launch in launches)
        yield f"{name}: serial rounds of global loads", round_count, 2 if is_decoding else 4


def measure_all_metrics() -> Iterator[Metric]:
    yield from measure_small_matrices()
    yield from measure_small_wgrads()
    yield from measure_upcast_loads()
    yield from measure_quantized_decoding()
    yield from measure_quantized_layer()
    yield from measure_routing()


if __name__ == "__main__":
    enforce_bounds(measure_all_metrics())
