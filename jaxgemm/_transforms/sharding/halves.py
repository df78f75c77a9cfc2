"""Aligns the two halves of a sharded axis that is a concatenation [first | second].

With n shards, each has two consecutive chunks out of 2n, but shard i needs chunks i and n + i. Two collective permutes
move every chunk once, with no all-gather.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def exchange_halves(x: Array, dimension: int, mesh_axes: tuple[str, ...], *, inverse: bool = False) -> Array:
    """Converts a contiguous shard of [first | second] to [shard of first | shard of second], or the `inverse`."""
    shard_count = lax.axis_size(mesh_axes)
    shard_indices = np.arange(shard_count)
    # With an even `shard_count`, shards i and i + n/2 send to the same two shards, so they send in opposite orders.
    is_send_swapped = (shard_indices >= shard_count // 2) & (shard_count % 2 == 0)
    chunks_by_round = [2 * shard_indices + (is_send_swapped ^ is_second_round) for is_second_round in (False, True)]
    is_receive_swapped = np.zeros(shard_count, bool)
    is_receive_swapped[chunks_by_round[0] % shard_count] = chunks_by_round[0] >= shard_count

    def swap_chunks(chunks: list[Array], swap_table: np.ndarray) -> list[Array]:
        should_swap = jnp.asarray(swap_table)[lax.axis_index(mesh_axes)]
        return [jnp.where(should_swap, chunks[1 - i], chunks[i]) for i in (0, 1)]

    swap_before, swap_after = is_send_swapped, is_receive_swapped
    permutations = [
        [(source, int(chunk) % shard_count) for source, chunk in enumerate(sent_chunks)]
        for sent_chunks in chunks_by_round
    ]
    if inverse:
        swap_before, swap_after = swap_after, swap_before
        permutations = [[(target, source) for source, target in permutation] for permutation in permutations]
    chunks = swap_chunks(jnp.split(x, 2, dimension), swap_before)
    received_chunks = [
        lax.ppermute(chunk, mesh_axes, permutation) for chunk, permutation in zip(chunks, permutations, strict=True)
    ]
    return jnp.concatenate(swap_chunks(received_chunks, swap_after), dimension)
