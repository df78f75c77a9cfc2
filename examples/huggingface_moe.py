"""Runs the MoE blocks of five models from `transformers` on `jaxgemm.moe_mlp`. Needs the huggingface extra.

The blocks here are tiny and random, so nothing is downloaded. In a pretrained model they are
`model.model.layers[i].mlp`, or Granite's `block_sparse_moe`, and their weights are passed in the stored layout.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.torch
import torch
import transformers
from jax import Array

import jaxgemm

# Keyed by the block's parameter names. "experts.gate_up_proj" may be a (gate, up) pair.
Weights = dict[str, Any]


def convert_to_jax(tensor: torch.Tensor) -> Array:
    """Converts through f32, since NumPy has no bf16."""
    return jnp.asarray(tensor.detach().cpu().float().numpy(), str(tensor.dtype).removeprefix("torch."))


def load_weights(block: torch.nn.Module) -> Weights:
    return {name: convert_to_jax(tensor) for name, tensor in block.state_dict().items()}


def load_per_expert_weights(tensors: dict[str, torch.Tensor], prefix: str, expert_count: int) -> Weights:
    """Reads a checkpoint that has a gate_proj, up_proj and down_proj for each expert, as Qwen3-MoE's files do."""

    def stack_experts(name: str) -> Array:
        return jnp.stack(
            [convert_to_jax(tensors[f"{prefix}.experts.{index}.{name}.weight"]) for index in range(expert_count)]
        )

    return {
        "gate.weight": convert_to_jax(tensors[f"{prefix}.gate.weight"]),
        "experts.gate_up_proj": (stack_experts("gate_proj"), stack_experts("up_proj")),
        "experts.down_proj": stack_experts("down_proj"),
    }


def _apply_experts(weights: Weights, x: Array, ids: Array, expert_weights: Array) -> Array:
    # Stored as [E, out, in], like torch.nn.Linear.
    w_gate_up, w_down = weights["experts.gate_up_proj"], weights["experts.down_proj"]
    return jaxgemm.moe_mlp(x, w_gate_up, w_down, ids, expert_weights, transpose_weights=True)


def apply_qwen3_moe(config: transformers.Qwen3MoeConfig, weights: Weights, x: Array) -> Array:
    probabilities = jax.nn.softmax((x @ weights["gate.weight"].T).astype(jnp.float32))
    expert_weights, ids = jax.lax.top_k(probabilities, config.num_experts_per_tok)
    if config.norm_topk_prob:
        expert_weights /= expert_weights.sum(-1, keepdims=True)
    return _apply_experts(weights, x, ids, expert_weights)


def apply_mixtral(config: transformers.MixtralConfig, weights: Weights, x: Array) -> Array:
    logits, ids = jax.lax.top_k((x @ weights["gate.weight"].T).astype(jnp.float32), config.num_experts_per_tok)
    return _apply_experts(weights, x, ids, jax.nn.softmax(logits))


def apply_granite(config: transformers.GraniteMoeConfig, weights: Weights, x: Array) -> Array:
    logits, ids = jax.lax.top_k((x @ weights["router.weight"].T).astype(jnp.float32), config.num_experts_per_tok)
    return _apply_experts(weights, x, ids, jax.nn.softmax(logits))


def apply_gpt_oss(config: transformers.GptOssConfig, weights: Weights, x: Array) -> Array:
    logits, ids = jax.lax.top_k(x @ weights["router.weight"].T + weights["router.bias"], config.num_experts_per_tok)
    return jaxgemm.moe_mlp(
        x,
        weights["experts.gate_up_proj"],
        weights["experts.down_proj"],
        ids,
        jax.nn.softmax(logits),
        gate_up_bias=weights["experts.gate_up_proj_bias"],
        down_bias=weights["experts.down_proj_bias"],
        gate=jaxgemm.Gate(alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True),
    )


def _select_group_limited_experts(config: transformers.DeepseekV3Config, scores: Array) -> Array:
    """Group-limited routing: the top-k experts of the top groups. A group's score is the sum of its top two."""
    groups = scores.reshape(*scores.shape[:-1], config.n_group, -1)
    group_scores = jax.lax.top_k(groups, 2)[0].sum(-1)
    _, best_groups = jax.lax.top_k(group_scores, config.topk_group)
    is_selected = jax.nn.one_hot(best_groups, config.n_group, dtype=bool).any(-2)
    masked_scores = jnp.where(is_selected[..., None], groups, -jnp.inf).reshape(scores.shape)
    return jax.lax.top_k(masked_scores, config.num_experts_per_tok)[1]


def apply_deepseek_v3(config: transformers.DeepseekV3Config, weights: Weights, x: Array) -> Array:
    scores = jax.nn.sigmoid(x.astype(jnp.float32) @ weights["gate.weight"].T)
    ids = _select_group_limited_experts(config, scores + weights["gate.e_score_correction_bias"])
    expert_weights = jnp.take_along_axis(scores, ids, -1)
    if config.norm_topk_prob:
        expert_weights /= expert_weights.sum(-1, keepdims=True) + 1e-20
    routed_output = _apply_experts(weights, x, ids, config.routed_scaling_factor * expert_weights)

    w_gate, w_up, w_down = (weights[f"shared_experts.{name}_proj.weight"] for name in ("gate", "up", "down"))
    return routed_output + jaxgemm.swiglu(x @ w_gate.T, x @ w_up.T) @ w_down.T


class Block(NamedTuple):
    torch_module: torch.nn.Module
    jax_function: Callable[[Weights, Array], Array]
    weights: Weights


WIDTH = 32
HIDDEN_WIDTH = 48
EXPERT_COUNT = 16


def _make_tiny_model(model_type: str, **settings: Any) -> Any:
    config = transformers.AutoConfig.for_model(
        model_type,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN_WIDTH,
        num_experts_per_tok=3,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        vocab_size=8,
        **settings,
    )
    model = transformers.AutoModel.from_config(config, experts_implementation="eager").eval()
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.7)  # large enough to reach gpt-oss's clamp
    return model


def _make_block(model: Any, jax_function: Callable[..., Array], name: str = "mlp") -> Block:
    torch_module = getattr(model.layers[0], name)
    return Block(torch_module, partial(jax_function, model.config), load_weights(torch_module))


def _export_tensors(model: Any) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        return safetensors.torch.load(Path(directory, "model.safetensors").read_bytes())


def make_tiny_blocks() -> dict[str, Block]:
    qwen = _make_tiny_model(
        "qwen3_moe", moe_intermediate_size=HIDDEN_WIDTH, num_experts=EXPERT_COUNT, norm_topk_prob=True
    )
    checkpoint_weights = load_per_expert_weights(_export_tensors(qwen), "layers.0.mlp", EXPERT_COUNT)
    group_settings = {"n_routed_experts": EXPERT_COUNT, "n_group": 4, "topk_group": 2}
    deepseek = _make_tiny_model(
        "deepseek_v3", moe_intermediate_size=HIDDEN_WIDTH, first_k_dense_replace=0, **group_settings
    )
    return {
        "Qwen3-MoE": _make_block(qwen, apply_qwen3_moe),
        "Qwen3-MoE's files": _make_block(qwen, apply_qwen3_moe)._replace(weights=checkpoint_weights),
        "Mixtral": _make_block(_make_tiny_model("mixtral", num_local_experts=EXPERT_COUNT), apply_mixtral),
        "gpt-oss": _make_block(_make_tiny_model("gpt_oss", num_local_experts=EXPERT_COUNT), apply_gpt_oss),
        "DeepSeek-V3": _make_block(deepseek, apply_deepseek_v3),
        "Granite": _make_block(
            _make_tiny_model("granitemoe", num_local_experts=EXPERT_COUNT), apply_granite, "block_sparse_moe"
        ),
    }


def compute_torch_results(block: Block, x: np.ndarray, cotangent: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the output, and the gradients of x and of each parameter."""
    inputs = {"x": torch.tensor(x, requires_grad=True)} | dict(block.torch_module.named_parameters())
    output = block.torch_module(inputs["x"])
    output = output[0] if isinstance(output, tuple) else output  # gpt-oss also returns its routing weights
    gradients = torch.autograd.grad(output, list(inputs.values()), torch.tensor(cotangent))
    results = {"output": output.detach()} | dict(zip(inputs, gradients, strict=True))
    return {name: tensor.numpy() for name, tensor in results.items()}


@partial(jax.jit, static_argnums=0)
def compute_jax_results(
    jax_function: Callable[..., Array], weights: Weights, x: Array, cotangent: Array
) -> dict[str, Any]:
    with jax.default_matmul_precision("highest"):  # PyTorch's default for f32
        output, vjp_function = jax.vjp(jax_function, weights, x)
        weight_gradients, x_gradient = vjp_function(cotangent)
    return {"output": output, "x": x_gradient} | weight_gradients


def compute_both_results(block: Block) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns the (transformers, jaxgemm) pair of each result, keyed by name."""
    x, cotangent = np.random.default_rng(0).standard_normal((2, 2, 12, WIDTH), np.float32)
    expected = compute_torch_results(block, x, cotangent)
    actual = compute_jax_results(block.jax_function, block.weights, x, cotangent)
    # A pair's gradient is a pair, which transformers stores concatenated.
    return {name: (expected[name], np.hstack(jax.tree.leaves(actual[name]))) for name in expected}


def main() -> None:
    for name, block in make_tiny_blocks().items():
        error = max(
            abs(actual - expected).max() / abs(expected).max()
            for expected, actual in compute_both_results(block).values()
        )
        print(f"{name}: the output and every gradient are within {error:.1e} of transformers', relative to the largest")


if __name__ == "__main__":
    main()
