"""Inference: a chain of layers in one program, on [E, N, K] weights as checkpoints store them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cases import Case
from jax import Array
from non_jax_peers import run_torch_layer
from problem import BaseProblem
from torch_problem import convert_to_jax, convert_to_torch, make_normal_tensor, synchronize
from weight_formats import WEIGHT_FORMATS, count_packed_bytes
from workloads import Workload

import jaxgemm
from jaxgemm._tuning.routing import draw_expert_ids

RESIDUAL_SCALE = 0.125  # multiplies each layer's output, which keeps the activations in range
_WEIGHT_COPY_COUNT = 3  # the layers cycle through the copies, so that no expert stays in L2
_DECODE_LAYER_COUNT = 12  # enough layers to amortize the program's dispatch time
_MIN_PREFILL_TOKEN_COUNT = 1000

LayerWeights = tuple[Any, Any]  # w_gate_up and w_down


class _ModelWeights:
    """The copies of one model's weights, in each format that has been requested."""

    def __init__(self, expert_count: int, width: int, hidden_width: int, copy_count: int) -> None:
        def make_weight(n: int, k: int) -> Array:
            return convert_to_jax(make_normal_tensor((expert_count, n, k), "bfloat16", k**-0.5))

        copies = [(make_weight(2 * hidden_width, width), make_weight(width, hidden_width)) for _ in range(copy_count)]
        self._copies_by_format: dict[str, list[LayerWeights]] = {"bf16": copies}

    def get_copies(self, weight_format: str) -> list[LayerWeights]:
        if weight_format not in self._copies_by_format:
            quantize_weight = functools.partial(WEIGHT_FORMATS[weight_format].quantize_weight, is_transposed=True)
            self._copies_by_format[weight_format] = jax.tree.map(quantize_weight, self._copies_by_format["bf16"])
        return self._copies_by_format[weight_format]


_get_model_weights = functools.lru_cache(maxsize=1)(_ModelWeights)


def _run_chain(x: Array, copies: Sequence[LayerWeights], layer_ids: Sequence[Array], weights: Array) -> Any:
    """Returns the first layer's output, which is checked since the residual would mask errors, and the final x."""
    outputs = []
    for index, ids in enumerate(layer_ids):
        outputs.append(jaxgemm.moe_mlp(x, *copies[index % len(copies)], ids, weights, transpose_weights=True))
        x = outputs[-1] * RESIDUAL_SCALE + x
    return outputs[0], x


class ChainProblem(BaseProblem):
    """A chain of layers. `flops` and `weight_bytes` (the selected experts and their scales) are per layer."""

    def __init__(self, case: Case, seed: int, weight_format: str) -> None:
        token_count, expert_count, top_k, width, hidden_width = case.dims
        super().__init__(case, Workload(_run_chain, _run_chain, [], 6 * token_count * top_k * width * hidden_width))
        self.weight_format = weight_format
        is_decode = token_count < _MIN_PREFILL_TOKEN_COUNT and not case.tiny
        self.layer_count = _DECODE_LAYER_COUNT if is_decode else _WEIGHT_COPY_COUNT
        rng = np.random.default_rng(seed)
        layer_ids = [
            draw_expert_ids(case.routing, token_count, expert_count, top_k, rng) for _ in range(self.layer_count)
        ]
        copies = _get_model_weights(expert_count, width, hidden_width, _WEIGHT_COPY_COUNT).get_copies(weight_format)
        x = convert_to_jax(make_normal_tensor((token_count, width), "bfloat16"))
        weights = np.full((token_count, top_k), 1 / top_k, np.float32)
        self.inputs = [[x, copies, list(map(jnp.asarray, layer_ids)), jnp.asarray(weights)]]

        selected_fraction = np.mean([len(np.unique(ids)) for ids in layer_ids]) / expert_count
        self.weight_bytes = round(selected_fraction * count_packed_bytes(copies[0]))

    def compute_first_output(self, gate: jaxgemm.Gate = jaxgemm.Gate()) -> Any:
        """Returns the first layer's expected output, computed in torch on the dequantised weights."""
        x, copies, layer_ids, weights = self.inputs[0]
        matrices = [w.dequantize(x.dtype) if isinstance(w, jaxgemm.Quantized) else w for w in copies[0]]
        ids, x, w_gate_up, w_down, weights = map(convert_to_torch, (layer_ids[0], x, *matrices, weights))
        output = run_torch_layer(gate, ids, x, w_gate_up.mT, w_down.mT, weights)
        synchronize()  # XLA may reuse the memory of `matrices` as soon as this returns
        return output
