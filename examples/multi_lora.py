"""Serves a batch in which each request has its own LoRA adapter, or none, with two grouped GEMMs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxgemm


@jax.jit
def apply_lora_linear(x: Array, w: Array, down: Array, up: Array, adapter_ids: Array) -> Array:
    """`x[t] @ (w + down[a] @ up[a])` with `a = adapter_ids[t]`, or `x[t] @ w` if `a` is -1.

    x is [T, in], w [in, out], down [adapters, in, rank] and up [adapters, rank, out]. Any rank is supported, and new
    `adapter_ids` do not cause recompilation.
    """
    # A token with id -1 becomes a padding row, so its update is zero.
    routing = jaxgemm.route(adapter_ids[:, None], len(down))
    low_rank_rows = jaxgemm.grouped_matmul(jaxgemm.dispatch(x, routing), down, routing.group_sizes)
    update = jaxgemm.grouped_matmul(low_rank_rows, up, routing.group_sizes)
    return x @ w + jaxgemm.combine(update, routing)


def main() -> list[float]:
    rng, adapter_count, rank, width = np.random.default_rng(0), 6, 4, 64
    w, down, up = (
        jnp.asarray(rng.normal(0, shape[-2] ** -0.5, shape), jnp.float32)
        for shape in ((width, width), (adapter_count, width, rank), (adapter_count, rank, width))
    )
    requests = [(3, 17), (-1, 5), (0, 1), (3, 9), (5, 30)]  # (adapter id, token count)
    prompts = [jnp.asarray(rng.standard_normal((length, width)), jnp.float32) for _, length in requests]
    adapter_ids, lengths = np.array(requests).T
    y = apply_lora_linear(jnp.concatenate(prompts), w, down, up, np.repeat(adapter_ids, lengths))

    differences = []
    for adapter, prompt, output in zip(adapter_ids, prompts, jnp.split(y, np.cumsum(lengths)[:-1]), strict=True):
        merged_weights = w if adapter < 0 else w + down[adapter] @ up[adapter]
        differences.append(float(jnp.abs(output - prompt @ merged_weights).max()))
        print(f"adapter {adapter:2}, {len(prompt):2} tokens: within {differences[-1]:.1e} of the merged weights")
    return differences


if __name__ == "__main__":
    main()
