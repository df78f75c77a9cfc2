"""Draws group sizes and expert ids from the named routing distributions."""

import numpy as np


def _draw_probabilities(routing: str, group_count: int, rng: np.random.Generator) -> np.ndarray:
    if routing == "dirichlet":
        return rng.dirichlet(np.ones(group_count))
    rank = np.arange(1, group_count + 1)
    weights = {
        "balanced": np.ones(group_count),
        "uniform": np.ones(group_count),  # the name of "balanced" in benchmarks/timings
        "skewed": 1 / rank,  # Zipf's law
        "zipf": rank**-0.8,
        "hot": np.where(rank == 1, group_count - 1, 1),  # one group gets half of the rows
        "sparse": np.where(rank <= max(group_count // 8, 1), 1, 1e-12),  # seven groups in eight are empty
    }[routing]
    return rng.permutation(weights / weights.sum())


def draw_group_sizes(routing: str, row_count: int, group_count: int, rng: np.random.Generator) -> np.ndarray:
    if routing == "equal":
        return np.full(group_count, row_count // group_count, np.int32)
    return rng.multinomial(row_count, _draw_probabilities(routing, group_count, rng)).astype(np.int32)


def draw_expert_ids(
    routing: str, token_count: int, expert_count: int, top_k: int, rng: np.random.Generator
) -> np.ndarray:
    """Returns [token_count, top_k] ids, sampled without replacement by the Gumbel top-k trick."""
    scores = np.log(_draw_probabilities(routing, expert_count, rng)) + rng.gumbel(size=(token_count, expert_count))
    return np.argsort(-scores)[:, :top_k].astype(np.int32)
