"""Runs the scripts in examples/."""

import importlib
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, compute_vjp, make_normal

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
TINY_ARGUMENTS = ["--steps=8", "--tokens=64", "--experts=4", "--width=16", "--hidden=16", "--dtype=float32"]


@pytest.fixture
def import_example(monkeypatch):
    """Imports an example by name. Its GEMMs are true f32, so that results can be compared on a GPU too."""
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    with jax.default_matmul_precision("highest"):
        yield importlib.import_module


def test_train_moe_learns_as_ragged_dot_does(import_example, capsys):
    runs = import_example("train_moe").main([*TINY_ARGUMENTS, "--implementation=reference"])
    for layer in ("grouped_matmul", "moe_mlp"):
        assert runs[layer].losses[-1] < 0.8 * runs[layer].losses[0]
        np.testing.assert_allclose(runs[layer].losses, runs["ragged_dot"].losses, rtol=1e-5)
    assert capsys.readouterr().out.count("jnp reference") == 2


@pytest.mark.cpu
def test_train_moe_reports_the_cpu_kernels(import_example, capsys):
    runs = import_example("train_moe").main(TINY_ARGUMENTS)
    for layer in ("grouped_matmul", "moe_mlp"):
        np.testing.assert_allclose(runs[layer].losses, runs["ragged_dot"].losses, rtol=1e-5)
    assert capsys.readouterr().out.count("CPU kernels: ") == 2


@pytest.mark.kernels
@pytest.mark.parametrize("layer", ["grouped_matmul", "moe_mlp"])
def test_train_moe_has_the_same_losses_on_the_kernels(layer, import_example):
    script = import_example("train_moe")
    reference_run, cuda_run = (
        script.train(layer, script.parse_arguments([*TINY_ARGUMENTS, f"--implementation={name}"]), 8)
        for name in ("reference", "cuda")
    )
    assert "jaxgemm_product" in cuda_run.kernels
    assert not reference_run.kernels
    np.testing.assert_allclose(cuda_run.losses, reference_run.losses, rtol=1e-5)


def test_replace_ragged_dot(import_example):
    ragged_dot_results, jaxgemm_results = import_example("replace_ragged_dot").main()
    for expected, actual in zip(jax.tree.leaves(ragged_dot_results), jax.tree.leaves(jaxgemm_results), strict=True):
        assert_close(actual, expected, 32)


def test_multi_lora_matches_merged_weights(import_example):
    np.testing.assert_array_less(import_example("multi_lora").main(), np.full(5, 1e-5))


def test_recommender_learns(import_example):
    losses = import_example("recommender").main()
    assert np.mean(losses[-10:]) < 0.5 * losses[0]


def test_expert_lora_matches_merged_weights(import_example):
    script = import_example("expert_lora")
    rng = np.random.default_rng(0)
    base_weights = script.draw_base_weights(rng)
    operands = (script.draw_adapters(rng, 1.0), make_normal(0, (37, script.WIDTH), jnp.float32))

    def merge_adapter(weights, adapter):
        return weights.values.astype(jnp.float32) * weights.scales.repeat(32, 1) + adapter.shrink @ adapter.expand

    def apply_merged_weights(adapters, x):
        logits, ids = jax.lax.top_k(x @ base_weights.router, script.TOP_K)
        gate, up = jnp.split(
            jnp.einsum("td,tkdf->tkf", x, merge_adapter(base_weights.gate_up, adapters.gate_up)[ids]), 2, -1
        )
        rows = jnp.einsum("tkf,tkfd->tkd", jax.nn.silu(gate) * up, merge_adapter(base_weights.down, adapters.down)[ids])
        return jnp.einsum("tk,tkd->td", jax.nn.softmax(logits), rows)

    cotangent = make_normal(1, operands[1].shape, jnp.float32)
    actual = compute_vjp(lambda *operands: script.apply_lora_experts(base_weights, *operands), operands, cotangent)
    expected = compute_vjp(apply_merged_weights, operands, cotangent)
    jax.tree.map(lambda actual_leaf, expected_leaf: assert_close(actual_leaf, expected_leaf, 64), actual, expected)


def test_expert_lora_learns(import_example):
    losses = import_example("expert_lora").main()
    assert np.mean(losses[-10:]) < 0.2 * losses[0]


HUGGINGFACE_BLOCKS = ["Qwen3-MoE", "Qwen3-MoE's files", "Mixtral", "gpt-oss", "DeepSeek-V3", "Granite"]


@pytest.fixture(scope="module")
def huggingface():
    """Returns the example's module, and its blocks."""
    pytest.importorskip("torch")
    pytest.importorskip("transformers", minversion="5")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES_DIRECTORY)
        script = importlib.import_module("huggingface_moe")
    return script, script.make_tiny_blocks()


@pytest.mark.parametrize("name", HUGGINGFACE_BLOCKS)
def test_huggingface_blocks_match_transformers(name, huggingface):
    script, blocks = huggingface
    results = script.compute_both_results(blocks[name])
    assert {"output", "x", "experts.gate_up_proj", "experts.down_proj"} < set(results)
    for expected_leaf, actual_leaf in results.values():
        assert_close(actual_leaf, expected_leaf, 64)


@pytest.mark.cpu
@pytest.mark.parametrize("name", HUGGINGFACE_BLOCKS)
def test_huggingface_blocks_copy_no_weight(name, huggingface):
    """In both passes, every array of a projection's size is a parameter or the result of a custom call."""
    script, blocks = huggingface
    block = blocks[name]
    x = np.zeros((2, 12, script.WIDTH), np.float32)
    program = script.compute_jax_results.lower(block.jax_function, block.weights, x, x).compile().as_text()
    instructions = re.findall(r"= f32\[([\d,]+)\]\S* ([\w-]+)\(", program)
    min_weight_size = block.weights["experts.down_proj"].size
    weight_sized_opcodes = {
        opcode for shape, opcode in instructions if math.prod(map(int, shape.split(","))) >= min_weight_size
    }
    assert {"parameter"} < weight_sized_opcodes <= {"parameter", "custom-call", "get-tuple-element", "bitcast"}
