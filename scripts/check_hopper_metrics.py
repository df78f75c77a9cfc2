"""Measures wasted work, load imbalance and bank conflicts on a simulated H100, and fails if any exceeds its bound.

Usage: PTXSIM_SMS=132 PTXSIM_STATS=FILE tools/ptxsim/run python scripts/check_hopper_metrics.py
The metrics are counts, not timings.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from launch_stats import H100_SM_COUNT, Metric, enforce_bounds, make_ones, record_launches

from jaxgemm import Quantized, batch_fc, grouped_matmul, moe_mlp, swiglu
from jaxgemm._backends.ffi.cuda_moe_steps import TOKEN_ROWS_SIGNATURE
from jaxgemm._backends.ffi.launches import record_launches as record_selected_configs
from jaxgemm._kernel_choice import KernelChoice, kernel_choice


def make_zipf_sizes(row_count: int, group_count: int) -> np.ndarray:
    """Returns Zipf-distributed group sizes in descending order, so that the groups with the longest K are adjacent."""
    frequencies = 1 / np.arange(1, group_count + 1)
    return (row_count * frequencies / frequencies.sum()).astype(np.int32)


def measure_wgrad_imbalance(sizes: Sequence[int] | np.ndarray, k: int, n: int) -> float:
    """Returns the maximum FLOPs of a block in a K-grouped GEMM, divided by the useful FLOPs per SM."""
    row_count = int(sum(sizes))
    (launch,) = record_launches(
        partial(grouped_matmul, transpose_lhs=True), make_ones(row_count, k), make_ones(row_count, n), jnp.array(sizes)
    )
    return launch["busiest_block_flops"] / (2 * row_count * k * n / H100_SM_COUNT)


def measure_skewed_wgrads() -> Iterator[Metric]:
    # Each block has only a few K tiles, so that one extra K tile changes the ratio measurably.
    for row_count, k, n, group_count in [(32768, 128, 128, 16), (16384, 256, 512, 33), (8192, 512, 1024, 9)]:
        sizes = [row_count // 2 // (group_count - 1)] * group_count
        sizes[group_count // 2] = row_count // 2
        name = f"wgrad {row_count} x {k} x {n}, half of the rows in 1 of {group_count} groups"
        yield f"{name}: max / mean block FLOPs", measure_wgrad_imbalance(sizes, k, n), 1.35
    # The shapes have 12 and 47 output tiles per group: 12 divides the SM count of 132, and 47 does not.
    for row_count, k, n, group_count in [(32768, 64, 1536, 16), (8192, 64, 6016, 4)]:
        name = f"wgrad {row_count} x {k} x {n}, {group_count} groups by Zipf's law"
        yield (
            f"{name}: max / mean block FLOPs",
            measure_wgrad_imbalance(make_zipf_sizes(row_count, group_count), k, n),
            1.08,
        )


def measure_group_count_scaling() -> Iterator[Metric]:
    def count_loaded_bytes(group_count: int) -> int:
        def compute_weight_gradient(x: Array, sizes: Array) -> Array:
            mapped_matmul = jax.vmap(grouped_matmul, (0, None, 0))
            return jax.grad(lambda w: mapped_matmul(x, w, sizes).sum())(make_ones(group_count, 64, 64))

        launches = record_launches(
            compute_weight_gradient, make_ones(2, 64 * group_count, 64), jnp.full((2, group_count), 64)
        )
        return sum(launch["bytes_loaded"] for launch in launches)

    yield (
        "wgrad under vmap over sizes: bytes loaded for 640 groups / for 64 groups",
        count_loaded_bytes(640) / count_loaded_bytes(64),
        10.5,
    )


def measure_row_padding() -> Iterator[Metric]:
    """N is one tile wide, so a cluster could extend only along M."""
    sizes = np.random.default_rng(0).integers(1024, 1536, 16)
    row_count = int(sizes.sum())
    (launch,) = record_launches(grouped_matmul, make_ones(row_count, 64), make_ones(16, 64, 128), jnp.array(sizes))
    yield (
        "groups of 8 to 12 tiles of rows: FLOPs / useful FLOPs",
        launch["tensor_flops"] / (2 * row_count * 64 * 128),
        1.07,
    )


def measure_bias_loads() -> Iterator[Metric]:
    """Each block has one tile. A dense GEMM reads no sizes, so a warp's only loads are of the bias."""
    operands = make_ones(1, 256, 128), make_ones(1, 128, 512)
    (launch,) = record_launches(partial(batch_fc, implementation="cuda"), *operands, make_ones(1, 512))
    yield "bias: serial rounds of global loads in a warp", launch["load_rounds"], 3


def measure_shared_memory_traffic() -> Iterator[Metric]:
    """The tile config depends only on shapes, so all assignments but one can be invalid."""
    token_count, expert_count, width, hidden_width = 1024, 8, 2048, 768
    ids = np.full((token_count, expert_count), -1)
    ids[0, 0] = 0
    weights = make_ones(expert_count, width, 2 * hidden_width), make_ones(expert_count, hidden_width, width)
    launches = record_launches(
        moe_mlp, make_ones(token_count, width), *weights, ids, make_ones(token_count, expert_count)
    )
    for name, launch in zip(("up", "down"), (launch for launch in launches if launch["tensor_flops"]), strict=True):
        row_count, column_count = map(int, re.findall(r"Shape<(\d+), (\d+)", launch["kernel"])[0])
        # For each 16 elements of K, TMA writes both operands once, and each wgmma of 64 rows reads both.
        shared_bytes = 32 * (row_count + column_count + row_count // 64 * (64 + column_count))
        cycle_count = row_count * column_count / 128
        yield (
            f"{name}-projection of Qwen3-30B-A3B: shared memory bytes per cycle at peak",
            shared_bytes / cycle_count,
            139,
        )


def measure_decoding() -> Iterator[Metric]:
    for active_count, row_count, k, n in [
        (8, 1, 2048, 1536),
        (8, 1, 768, 2048),
        (2, 16, 4096, 1024),
        (32, 2, 4096, 16),
    ]:
        sizes = jnp.array([0, row_count] * active_count)
        (launch,) = record_launches(
            grouped_matmul, make_ones(active_count * row_count, k), make_ones(2 * active_count, k, n), sizes
        )
        name = f"{active_count} of {2 * active_count} experts {k} x {n}, {row_count} row{'s' * (row_count > 1)} each"
        yield f"{name}: bytes loaded / active weights", launch["bytes_loaded"] / (2 * active_count * k * n), 1.3
        yield (
            f"{name}: max / mean block FLOPs",
            launch["busiest_block_flops"] * H100_SM_COUNT / launch["tensor_flops"],
            1.5,
        )


def measure_decoding_layer() -> Iterator[Metric]:
    expert_count, width, hidden_width = 8, 2048, 768
    weights = make_ones(expert_count, width, 2 * hidden_width), make_ones(expert_count, hidden_width, width)
    operands = (
        make_ones(1, width),
        *weights,
        jnp.arange(expert_count)[None],
        make_ones(1, expert_count, dtype=jnp.float32),
    )
    launches = record_launches(moe_mlp, *operands)
    name = "one token through 8 experts of Qwen3-30B-A3B"
    flops = sum(launch["tensor_flops"] for launch in launches)
    yield f"{name}: kernels", len(launches), 4
    yield f"{name}: FLOPs / useful FLOPs", flops / (2 * sum(w.size for w in weights)), 16
    # Split-K would store its partials, and need a launch to clear their counters.
    stored_bytes = sum(launch["bytes_stored"] for launch in launches if launch["tensor_flops"])
    yield (
        f"{name}: bytes that its GEMMs store / bytes of their results",
        stored_bytes / (2 * expert_count * (hidden_width + width)),
        1,
    )


def measure_bank_conflicts() -> Iterator[Metric]:
    def run_with_gradients(function: Callable[..., Array], *operands: Array) -> Any:
        result, vjp_function = jax.vjp(function, *operands)
        return result, vjp_function(result)

    def measure_max_conflict_factor(function: Callable[..., Array], *operands: Array) -> float:
        return max(
            launch["bank_conflict_factor"]
            for launch in record_launches(partial(run_with_gradients, function), *operands)
        )

    kernels = [
        ("Hopper", "bfloat16", 512),
        ("mma.sync bf16", "bfloat16", 511),
        ("Hopper TF32", "float32", 512),
        ("mma.sync TF32", "float32", 511),
        ("FMA", "float32", 512),
    ]
    for kernel_name, dtype, width in kernels:
        gemm = partial(grouped_matmul, group_sizes=[500, 12], precision="highest" if kernel_name == "FMA" else None)
        yield (
            f"{kernel_name}, forward, dgrad and wgrad: bank conflict factor",
            measure_max_conflict_factor(
                gemm, make_ones(512, width, dtype=dtype), make_ones(2, width, width, dtype=dtype)
            ),
            1.15,
        )

    def run_layer(x: Array, w_gate_up: Array, w_down: Array) -> Array:
        return moe_mlp(x, w_gate_up, w_down, np.arange(512).reshape(256, 2) % 2, make_ones(256, 2))

    yield (
        "moe_mlp on Hopper, both passes: bank conflict factor",
        measure_max_conflict_factor(run_layer, make_ones(256, 256), make_ones(2, 256, 256), make_ones(2, 128, 256)),
        1.15,
    )


def measure_quantized_prefill() -> Iterator[Metric]:
    """The groups' last tiles use every wgmma width. A tile reads its rows and its packed weights once."""
    sizes, k, n = [512, 300, 360, 420], 256, 256
    useful_flops = 2 * sum(sizes) * k * n
    formats = [("int4", 32), ("uint4", 128), ("int8", k), ("float8_e4m3fn", 128), ("float4_e2m1fn", 16)]
    for (value_dtype, block_k), is_transposed in zip(formats, itertools.cycle([True, False])):
        axis_slice = slice(None, None, -1 if is_transposed else 1)
        scales = make_ones(len(sizes), *(k // block_k, n)[axis_slice], dtype="float16")
        zero_points = jnp.ones_like(scales, value_dtype) if value_dtype == "uint4" else None
        weights = Quantized(make_ones(len(sizes), *(k, n)[axis_slice], dtype=value_dtype), scales, zero_points)
        gemm = partial(grouped_matmul, group_sizes=sizes, transpose_rhs=is_transposed)
        x = make_ones(sum(sizes), k)
        _, (default_launch,) = record_selected_configs(partial(gemm, x, weights))
        (launch,), _ = record_selected_configs(
            partial(record_launches, gemm, x, weights), {default_launch.signature: "sm90-wgmma-tma-256x128"}
        )

        tile_count = sum(-(-size // 256) for size in sizes) * n // 128
        tile_bytes = k * (256 * 2 + 128 * jax.dtypes.itemsize_bits(jnp.dtype(value_dtype)) / 8)
        name = f"prefill, {value_dtype} in blocks of {block_k}{', transposed' * is_transposed}"
        yield f"{name}: bytes loaded / those of whole tiles", launch["bytes_loaded"] / (tile_count * tile_bytes), 1
        yield f"{name}: FLOPs / useful FLOPs", launch["tensor_flops"] / useful_flops, 1.06
        yield f"{name}: bank conflict factor", launch["bank_conflict_factor"], 1.15


def measure_layer_backward() -> Iterator[Metric]:
    """D and F end half way through a tile, as gpt-oss's do, which leaves spare columns for the bias gradients."""
    token_count, expert_count, width, hidden_width = 512, 2, 320, 192
    ids = np.arange(2 * token_count).reshape(token_count, 2) % expert_count

    def list_gemms(dtype: str, *, has_biases: bool) -> list[dict[str, Any]]:
        def compute_loss(x: Array, w_gate_up: Array, w_down: Array, biases: dict[str, Array]) -> Array:
            return moe_mlp(x, w_gate_up, w_down, ids, make_ones(token_count, 2), **biases).sum()

        shapes = (token_count, width), (expert_count, width, 2 * hidden_width), (expert_count, hidden_width, width)
        biases = (
            {"gate_up_bias": make_ones(expert_count, 2 * hidden_width), "down_bias": make_ones(expert_count, width)}
            if has_biases
            else {}
        )
        with kernel_choice(KernelChoice().force_configs({TOKEN_ROWS_SIGNATURE: "sorted"})):
            launches = record_launches(
                jax.grad(compute_loss, range(4)), *(make_ones(*shape, dtype=dtype) for shape in shapes), biases
            )
        return [launch for launch in launches if re.search("sm[89]0_kernel", launch["kernel"])]

    unbiased_gemms, biased_gemms = (list_gemms("bfloat16", has_biases=has_biases) for has_biases in (False, True))
    yield "training: GEMMs that two bias gradients add", len(biased_gemms) - len(unbiased_gemms), 0
    unbiased_bytes, biased_bytes = (
        sum(launch["bytes_loaded"] for launch in launches) for launches in (unbiased_gemms, biased_gemms)
    )
    yield "training: bytes that its GEMMs load with biases / without", biased_bytes / unbiased_bytes, 1.15
    f16_gemms = list_gemms("float16", has_biases=False)
    yield (
        "training in f16: GEMMs not on f16 wgmma",
        sum("sm90_kernel<__half" not in launch["kernel"] for launch in f16_gemms),
        0,
    )


def measure_memory_bound_kernels() -> Iterator[Metric]:
    for batch_size, row_count, width, output_width in [(20000, 4, 5, 7), (100, 1024, 9, 13), (40, 2048, 33, 31)]:
        operands = make_ones(batch_size, row_count, width), make_ones(batch_size, width, output_width)
        (launch,) = record_launches(batch_fc, *operands)
        load_ratio = launch["bytes_loaded"] / sum(x.nbytes for x in operands)
        name = f"batch_fc {batch_size} x {row_count} x {width} x {output_width}"
        yield f"{name}: bytes loaded / operands", load_ratio, 1.3
        yield f"{name}: sector bytes / bytes used", 1 / launch["sector_use"], 1.1
    (launch,) = record_launches(swiglu, make_ones(512, 1536))
    yield "swiglu 512 x 1536: sector bytes / bytes used", 1 / launch["sector_use"], 1.1


def measure_all_metrics() -> Iterator[Metric]:
    yield from measure_skewed_wgrads()
    yield from measure_group_count_scaling()
    yield from measure_row_padding()
    yield from measure_bias_loads()
    yield from measure_shared_memory_traffic()
    yield from measure_decoding()
    yield from measure_decoding_layer()
    yield from measure_bank_conflicts()
    yield from measure_quantized_prefill()
    yield from measure_layer_backward()
    yield from measure_memory_bound_kernels()


if __name__ == "__main__":
    enforce_bounds(measure_all_metrics())
