"""Granite's mixture-of-experts language models in JAX, as a `lax.scan` over the layers.

Every GEMM is jaxgemm's, and with `layer=` reads the weights or the cache in place, where XLA would copy a layer.
`granite_checkpoint.py` loads one, `generate.py` generates text with it, and `finetune.py` trains adapters on it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxgemm
from jaxgemm import Quantized, blas

Matrices = Array | Quantized


@dataclass(frozen=True)
class Config:
    """The model's hyperparameters. The field names are the keys of config.json."""

    hidden_size: int
    intermediate_size: int
    vocab_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    num_local_experts: int
    num_experts_per_tok: int
    max_position_embeddings: int
    attention_multiplier: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int | tuple[int, ...]

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        return self.eos_token_id if isinstance(self.eos_token_id, tuple) else (self.eos_token_id,)

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


class Layers(NamedTuple):
    """Each field is a stack of all L layers. Matrices are [out, in], as PyTorch stores them.

    A dense projection has an axis for its one group, as `grouped_matmul` takes it.
    """

    attention_norm: Array  # [L, D]
    query_key_value: Matrices  # [L, 1, all heads x head size, D]
    output: Matrices  # [L, 1, D, D]
    experts_norm: Array  # [L, D]
    router: Matrices  # [L, 1, E, D]
    gate_up: Matrices  # [L, E, 2F, D]
    down: Matrices  # [L, E, D, F]


class Weights(NamedTuple):
    embedding: Matrices  # tied to the output head
    layers: Layers
    final_norm: Array


class Cache(NamedTuple):
    """The KV cache. `keys` and `values` are [L, key heads, head size, positions], so that attention reads long rows.

    They are f32, since jax 0.10 on a CPU rewrites a whole bf16 array to update a part of it.
    """

    keys: Array
    values: Array


class Positions(NamedTuple):
    """The positions of the new tokens, and their rotary embeddings."""

    indices: Array  # [tokens]
    cos: Array  # [tokens, head size / 2]
    sin: Array

    @classmethod
    def create(cls, indices: Array, config: Config) -> "Positions":
        exponents = np.arange(0, config.head_size, 2, dtype=np.float32) / config.head_size
        angles = indices[:, None] * config.rope_theta**-exponents
        # Without the barrier, XLA recomputes cos and sin for each head.
        cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
        return cls(indices, cos, sin)

    def apply_rotary_embedding(self, heads: Array) -> Array:
        first_half, second_half = jnp.split(heads, 2, axis=-1)
        return jnp.concatenate(
            [first_half * self.cos - second_half * self.sin, second_half * self.cos + first_half * self.sin], axis=-1
        )


@dataclass(frozen=True)
class Model:
    """The static configuration. The GEMMs take rows of `dtype`; the activations between them are f32."""

    config: Config
    dtype: str = "bfloat16"
    implementation: Any = None
    unroll: bool = False

    def empty_cache(self, position_count: int) -> Cache:
        config = self.config
        shape = (config.num_hidden_layers, config.num_key_value_heads, config.head_size, position_count)
        return Cache(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32))

    @partial(jax.jit, static_argnames="self", donate_argnames="cache")
    def forward(self, weights: Weights, cache: Cache, tokens: Array, start: int) -> tuple[Array, Cache]:
        """Writes `tokens` to `cache` at position `start`, and returns the next token's logits and the new cache."""
        x, cache = self.compute_hidden_states(weights, cache, tokens, start)
        return self.compute_logits(weights, x[-1:])[0], cache

    def compute_hidden_states(self, weights: Weights, cache: Cache, tokens: Array, start: int) -> tuple[Array, Cache]:
        config = self.config
        layers = weights.layers
        positions = Positions.create(start + jnp.arange(len(tokens)), config)

        # `run_layer` closes over the weight stacks, since the scan would slice them if they were its inputs.
        def run_layer(state: tuple[Array, Cache], layer: Array) -> tuple[tuple[Array, Cache], None]:
            return self.apply_layer(layers, layer, *state, positions, layer, self.apply_experts), None

        state = self.embed_tokens(weights, tokens), cache
        return jax.lax.scan(run_layer, state, np.arange(config.num_hidden_layers), unroll=self.unroll)[0]

    def embed_tokens(self, weights: Weights, tokens: Array) -> Array:
        return self.config.embedding_multiplier * _look_up_embeddings(weights.embedding, tokens)

    def apply_layer(
        self,
        layers: Layers,
        layer: Array,
        x: Array,
        cache: Cache,
        positions: Positions,
        cache_index: Array | int,
        apply_experts: Callable[[Layers, Array, Array], Array],
    ) -> tuple[Array, Cache]:
        """Applies attention with entry `cache_index` of `cache`, and then `apply_experts(layers, layer, x)`."""
        normed = self._apply_rms_norm(x, layers.attention_norm[layer])
        attention_output, cache = self._apply_attention(layers, layer, cache, cache_index, normed, positions)
        x += self.config.residual_multiplier * attention_output
        normed = self._apply_rms_norm(x, layers.experts_norm[layer])
        return x + self.config.residual_multiplier * apply_experts(layers, layer, normed), cache

    def compute_logits(self, weights: Weights, x: Array) -> Array:
        return blas.gemm(
            self._apply_rms_norm(x, weights.final_norm),
            weights.embedding,
            alpha=1 / self.config.logits_scaling,
            trans_b=True,
            preferred_element_type=jnp.float32,
            implementation=self.implementation,
        )

    def choose(self, layers: Layers, layer: Array | int, x: Array) -> tuple[Array, Array]:
        """Returns each token's top-k expert ids, and their routing weights."""
        scores, ids = jax.lax.top_k(self._run_grouped_matmul(x, layers.router, layer), self.config.num_experts_per_tok)
        return ids, jax.nn.softmax(scores)

    def apply_experts(self, layers: Layers, layer: Array | int, x: Array) -> Array:
        ids, weights = self.choose(layers, layer, x)
        y = jaxgemm.moe_mlp(
            x,
            layers.gate_up,
            layers.down,
            ids,
            weights,
            transpose_weights=True,
            layer=layer,
            implementation=self.implementation,
        )
        return y.astype(jnp.float32)

    def _run_grouped_matmul(self, rows: Array, stack: Matrices, layer: Array | int, transposed: bool = True) -> Array:
        """A grouped GEMM in which each of the layer's matrices gets the same number of rows."""
        group_count = stack.shape[1]
        return jaxgemm.grouped_matmul(
            rows,
            stack,
            [len(rows) // group_count] * group_count,
            preferred_element_type=jnp.float32,
            transpose_rhs=transposed,
            layer=layer,
            implementation=self.implementation,
        )

    def _apply_rms_norm(self, x: Array, scale: Array) -> Array:
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
        normed = x * jax.lax.rsqrt(mean_square + self.config.rms_norm_eps)
        return (normed * scale).astype(self.dtype)

    def _apply_attention(
        self, layers: Layers, layer: Array, cache: Cache, cache_index: Array | int, x: Array, positions: Positions
    ) -> tuple[Array, Cache]:
        config = self.config
        projected = self._run_grouped_matmul(x, layers.query_key_value, layer)
        heads = projected.reshape(len(x), -1, config.head_size).swapaxes(0, 1)  # [heads, tokens, head size]
        head_counts = [config.num_attention_heads, config.num_key_value_heads]
        queries, new_keys, new_values = jnp.split(heads, np.cumsum(head_counts))
        start_indices = (cache_index, 0, 0, positions.indices[0])
        keys = jax.lax.dynamic_update_slice(
            cache.keys, positions.apply_rotary_embedding(new_keys).mT[None], start_indices
        )
        values = jax.lax.dynamic_update_slice(cache.values, new_values.mT[None], start_indices)

        # Each key head is a group, whose rows are the queries of all the heads that share it.
        query_rows = config.attention_multiplier * positions.apply_rotary_embedding(queries).reshape(
            -1, config.head_size
        )
        scores = self._run_grouped_matmul(query_rows, keys, cache_index, transposed=False)
        causal_mask = jnp.arange(keys.shape[-1]) <= jnp.tile(positions.indices, len(queries))[:, None]
        attention_output = self._run_grouped_matmul(
            jax.nn.softmax(jnp.where(causal_mask, scores, -jnp.inf)), values, cache_index
        )
        rows = attention_output.reshape(queries.shape).swapaxes(0, 1).reshape(x.shape)
        return self._run_grouped_matmul(rows.astype(self.dtype), layers.output, layer), Cache(keys, values)


def _look_up_embeddings(embedding: Matrices, tokens: Array) -> Array:
    """Returns the embeddings of `tokens` in f32. No block spans two rows, so a `Quantized` can be indexed too."""
    rows = embedding[tokens]
    return rows.dequantize(jnp.float32) if isinstance(rows, Quantized) else rows.astype(jnp.float32)


def greedy_tokens(model: Model, weights: Weights, prompt: Sequence[int], token_count: int) -> Iterator[int]:
    """Yields `token_count` tokens by greedy decoding: the first from the prefill, and the others from one step each."""
    # The last token is never fed back.
    cache = model.empty_cache(len(prompt) + token_count - 1)
    tokens = np.asarray(prompt, np.int32)
    start = 0
    for _ in range(token_count):
        logits, cache = model.forward(weights, cache, tokens, start)
        token = int(np.asarray(logits).argmax())
        yield token
        start += len(tokens)
        tokens = np.asarray([token], np.int32)


def warm_up(model: Model, weights: Weights, prompt: Sequence[int], token_count: int) -> None:
    """Compiles the prefill and decoding programs of `greedy_tokens`, so that timings exclude compilation."""
    cache = model.empty_cache(len(prompt) + token_count - 1)
    for length in {len(prompt), 1}:
        Model.forward.lower(model, weights, cache, np.zeros(length, np.int32), 0).compile()
