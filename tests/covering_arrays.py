"""Greedy construction of a covering array: a small subset of a table's rows that keeps every required interaction."""

import collections
import random

_ATTEMPT_COUNT = 8


def find_covering_rows(row_interactions, row_costs):
    """Returns the sorted indices of rows that together contain every interaction in `row_interactions`.

    `row_interactions` has a list of hashable interactions for each valid row. The lower `row_costs` entry breaks ties.
    The result depends only on the order of the inputs, so it is identical across Python versions and xdist workers.
    """
    rows_by_interaction = collections.defaultdict(list)
    for row, interactions in enumerate(row_interactions):
        for interaction in interactions:
            rows_by_interaction[interaction].append(row)
    # The interactions with the fewest candidate rows come first, and take the lowest bits of each row's mask.
    candidates_by_bit = sorted(rows_by_interaction.values(), key=len)
    row_masks = [0] * len(row_interactions)
    for bit, rows in enumerate(candidates_by_bit):
        for row in rows:
            row_masks[row] |= 1 << bit
    covers = (_build_cover(row_masks, candidates_by_bit, row_costs, seed) for seed in range(_ATTEMPT_COUNT))
    return sorted(min(covers, key=len))


def _build_cover(row_masks, candidates_by_bit, row_costs, seed):
    """For each uncovered interaction, adds the candidate row that covers the most uncovered interactions."""
    rng = random.Random(seed)
    tie_breakers = [-cost + rng.random() / 2 for cost in row_costs]  # random() is stable across Python versions
    uncovered_mask, cover = (1 << len(candidates_by_bit)) - 1, []
    for bit, candidates in enumerate(candidates_by_bit):
        if uncovered_mask >> bit & 1:
            _, _, row = max(
                ((row_masks[row] & uncovered_mask).bit_count(), tie_breakers[row], row) for row in candidates
            )
            cover.append(row)
            uncovered_mask &= ~row_masks[row]
    return _remove_redundant_rows(cover, row_masks)


def _remove_redundant_rows(cover, row_masks):
    for row in cover.copy():
        unique_interactions = row_masks[row]
        for other_row in cover:
            if other_row != row:
                unique_interactions &= ~row_masks[other_row]
        if not unique_interactions:
            cover.remove(row)
    return cover
