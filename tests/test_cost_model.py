"""Replays the GEMMs that were timed on an H100 through config selection. It needs no GPU."""

import sys
from pathlib import Path

import pytest
from gemm_checks import is_hopper

from jaxgemm._backends.ffi import library
from jaxgemm._backends.protocol import GatherGemm

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from config_timings import read_timed_gemms

pytestmark = pytest.mark.skipif(not library.CUDA.is_built, reason="the CUDA kernels were not built")

GEMMS_WITH_SLOWER_CONFIGS = [gemm for gemm in read_timed_gemms() if gemm.slower_configs]
# For this GEMM, the same tile with a cluster was fastest. The listed config was slower; its time was not recorded.
HELD_OUT_MISPREDICTIONS = {"h100-74ebbf9/qwen3-30b-down/16384x768x2048x128/zipf/dw": "sm90-wgmma-tma-128x256"}
# Each model's (expert_count, top_k, D, F).
LAYERS = {"mixtral": (8, 2, 4096, 14336), "fine-grained": (128, 8, 1536, 256), "qwen3-30b-a3b": (128, 8, 2048, 768)}


def select_gemms(is_held_out):
    gemms = [gemm for gemm in GEMMS_WITH_SLOWER_CONFIGS if gemm.is_held_out == is_held_out]
    assert gemms
    return gemms


@pytest.mark.parametrize("is_held_out", [False, True], ids=["fitted", "held_out"])
def test_config_faster_by_over_5_percent_is_ranked_higher(is_held_out):
    misranked_configs = []
    for gemm in select_gemms(is_held_out):
        _, estimates = library.CUDA.module.estimate_h100_times(gemm.form, *gemm.shape)
        fastest_estimate = estimates[gemm.fastest_config]
        misranked_configs += [
            (gemm.name, config) for config in gemm.slower_configs if estimates[config] <= fastest_estimate
        ]
    assert not misranked_configs


@pytest.mark.parametrize("is_held_out", [False, True], ids=["fitted", "held_out"])
def test_default_config_is_among_the_fastest_timed(is_held_out):
    mispredictions = {}
    for gemm in select_gemms(is_held_out):
        default_config, _ = library.CUDA.module.estimate_h100_times(gemm.form, *gemm.shape)
        if default_config not in gemm.microseconds or default_config in gemm.slower_configs:
            mispredictions[gemm.name] = default_config
    assert mispredictions == (HELD_OUT_MISPREDICTIONS if is_held_out else {})


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("model", "token_count", "kind", "weight_bits", "is_sorted"),
    [
        ("mixtral", 8192, "wgrad", 16, True),
        ("fine-grained", 24576, "wgrad", 16, False),
        ("qwen3-30b-a3b", 16384, "gate", 16, False),
        ("qwen3-30b-a3b", 8192, "gate", 4, True),
        ("qwen3-30b-a3b", 1, "gate", 4, False),
    ],
)
def test_rows_are_sorted_for_wide_experts_and_quantised_prefill(model, token_count, kind, weight_bits, is_sorted):
    """With a gather, Mixtral's wgrad took 1.2 times as long as its dx on an H100, and the fine-grained layer's 1.06."""
    expert_count, top_k, width, hidden_width = LAYERS[model]
    gather_gemms = [GatherGemm(kind, 2 * hidden_width, weight_bits, is_transposed=False)]
    assert library.CUDA.module.should_sort_rows(token_count * top_k, width, expert_count, 2, gather_gemms) == (
        is_sorted and is_hopper()
    )
