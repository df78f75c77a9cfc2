"""Merges `vmap` batch elements that share their weights into one grouped GEMM.

Unmerged, each batch element reads a whole matrix for each of its groups, however few rows the group has. Merging sorts
the rows by group and then by batch element, which copies the rows but reads each matrix only once.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ..._backends.problem import GemmProblem, Groups, Operand
from ..._backends.reference.bounds import compute_group_bounds
from ..._transforms.limits import MAX_COUNT

# The cost of reading one matrix element, relative to copying one row element.
_MATRIX_READ_COST = 2
# With at least this many rows in a group, the GEMM is compute-bound and merging gives no speedup.
_COMPUTE_BOUND_ROWS = 128


def compute_with_merged_batch(compute_gemm: Callable[[GemmProblem], Array], problem: GemmProblem) -> Array:
    """Computes `compute_gemm(problem)`, merging batch axes where that is required or faster.

    `compute_gemm` never receives a K-grouped GEMM that reduces over a batch of group sizes.
    """
    merged_subscripts = _select_merged_subscripts(problem)
    if problem.groups is None or not merged_subscripts:
        return compute_gemm(problem)
    lengths = problem.lengths
    if 0 in (lengths["m"], lengths["g"], *(lengths[subscript] for subscript in problem.batch_subscripts)):
        return jnp.zeros([lengths[subscript] for subscript in problem.out], problem.dtype)

    merger = _BatchMerger(problem, problem.groups, merged_subscripts)
    merged_problem = dataclasses.replace(
        problem,
        lhs=merger.merge_rows(problem.lhs),
        rhs=merger.merge_rows(problem.rhs) if "m" in problem.rhs.subscripts else problem.rhs,
        groups=merger.merge_groups(),
        out=merger.drop_merged_subscripts(problem.out),
    )
    result = compute_gemm(merged_problem)
    return merger.unmerge_rows(Operand(result, merged_problem.out)) if "m" in problem.out else result


def _select_merged_subscripts(problem: GemmProblem) -> str:
    """The batch subscripts to merge into the rows, outermost first."""
    if problem.groups is None:
        return ""
    if "g" in problem.out:
        merged_subscripts = [subscript for subscript in problem.batch_subscripts if subscript not in problem.out]
        if any(subscript in problem.group_subscripts for subscript in merged_subscripts):
            return "".join(merged_subscripts)
    elif set(problem.batch_subscripts) <= set(problem.out):
        weight_subscripts = problem.rhs.subscripts + (problem.bias.subscripts if problem.bias else "")
        merged_subscripts = [subscript for subscript in problem.batch_subscripts if subscript not in weight_subscripts]
    else:
        return ""
    return "".join(merged_subscripts) if _is_merge_profitable(problem.lengths, merged_subscripts) else ""


def _is_merge_profitable(lengths: dict[str, int], merged_subscripts: list[str]) -> bool:
    if any(map(jax.export.is_symbolic_dim, lengths.values())):
        return False
    batch_size = math.prod(lengths[subscript] for subscript in merged_subscripts)
    if batch_size < 2 or batch_size * lengths["m"] > MAX_COUNT:
        return False
    mean_row_count = lengths["m"] / max(lengths["s"], 1)
    copied_element_count = mean_row_count * (lengths["k"] + lengths["n"])
    return (
        mean_row_count < _COMPUTE_BOUND_ROWS and copied_element_count < _MATRIX_READ_COST * lengths["k"] * lengths["n"]
    )


class _BatchMerger:
    """Permutes rows to and from merged order. Its arrays have one leading axis for each unmerged batch subscript."""

    def __init__(self, problem: GemmProblem, groups: Groups, merged_subscripts: str) -> None:
        self._problem = problem
        self._merged_subscripts = merged_subscripts
        self._kept_subscripts = self.drop_merged_subscripts("".join(problem.batch_subscripts))
        self._merged_shape = [problem.lengths[subscript] for subscript in merged_subscripts]
        self._row_count = problem.lengths["m"]

        sizes, first_group = (
            groups.sizes.expand_dims(problem.batch_subscripts),
            groups.first_group.expand_dims(problem.batch_subscripts),
        )
        bounds = compute_group_bounds(sizes, first_group, groups.local_group_count, groups.first_row, self._row_count)
        # [*kept batch axes, merged batch size, G + 1]
        self._bounds = self._flatten_batch(Operand(bounds, "".join(problem.batch_subscripts) + "g"), "g")

    def drop_merged_subscripts(self, subscripts: str) -> str:
        return "".join(subscript for subscript in subscripts if subscript not in self._merged_subscripts)

    def merge_groups(self) -> Groups:
        sizes = jnp.diff(self._bounds).sum(-2, jnp.int32)
        return Groups(
            Operand(sizes, self._kept_subscripts + "s"), Operand(jnp.int32(0), ""), 0, sizes.shape[-1], has_origin=False
        )

    def merge_rows(self, operand: Operand) -> Operand:
        inner_subscripts = operand.subscripts[-2:]
        batched_rows = self._flatten_batch(operand, inner_subscripts)
        stacked_rows = jax.lax.collapse(batched_rows, len(self._kept_subscripts), len(self._kept_subscripts) + 2)
        source_indices = self._compute_indices(_compute_source_indices)
        return Operand(
            jnp.take_along_axis(stacked_rows, source_indices[..., None], -2, mode="clip"),
            self._kept_subscripts + inner_subscripts,
        )

    def unmerge_rows(self, merged_operand: Operand) -> Array:
        merged_indices = self._compute_indices(_compute_merged_indices)
        stacked_rows = jnp.take_along_axis(
            merged_operand.array, merged_indices[..., None], -2, mode="fill", fill_value=0
        )
        *kept_shape, _, column_count = stacked_rows.shape
        batched_rows = stacked_rows.reshape(*kept_shape, *self._merged_shape, self._row_count, column_count)
        subscripts = self._kept_subscripts + self._merged_subscripts + merged_operand.subscripts[-2:]
        return batched_rows.transpose([subscripts.index(subscript) for subscript in self._problem.out])

    def _compute_indices(self, function: Callable[..., Array]) -> Array:
        """Maps `function(bounds, row_count)` over the kept batch axes."""
        return jnp.vectorize(partial(function, row_count=self._row_count), signature="(b,g)->(i)")(self._bounds)

    def _flatten_batch(self, operand: Operand, inner_subscripts: str) -> Array:
        """Reshapes `operand` to [*kept batch axes, merged batch size, *inner axes]."""
        subscripts = [*self._problem.batch_subscripts, *inner_subscripts]
        permuted_subscripts = self._kept_subscripts + self._merged_subscripts + inner_subscripts
        array = operand.expand_dims(subscripts).transpose(
            [subscripts.index(subscript) for subscript in permuted_subscripts]
        )
        kept_shape = [self._problem.lengths[subscript] for subscript in self._kept_subscripts]
        inner_shape = array.shape[-len(inner_subscripts) :]
        array = jnp.broadcast_to(array, (*kept_shape, *self._merged_shape, *inner_shape))
        return array.reshape(*kept_shape, math.prod(self._merged_shape), *inner_shape)


def _compute_segment_starts(bounds: Array) -> Array:
    """The first merged row of each segment, in merged order. A segment is one batch element's rows of one group."""
    sizes = jnp.diff(bounds).T.ravel()
    return jnp.cumsum(sizes, dtype=jnp.int32) - sizes


def _find_segments(starts: Array, row_count: int) -> Array:
    """For each row, the index of the last entry of the sorted `starts` that is at most that row, or -1."""
    start_counts = jnp.zeros(row_count, jnp.int32).at[starts].add(1, mode="drop")
    return jnp.cumsum(start_counts, dtype=jnp.int32) - 1


def _compute_source_indices(bounds: Array, row_count: int) -> Array:
    """For each merged row, its index in the flattened batch. Padding rows come last, and get arbitrary indices."""
    batch_size = bounds.shape[0]
    starts = _compute_segment_starts(bounds)
    merged_row_indices = jnp.arange(batch_size * row_count, dtype=jnp.int32)
    segment_index = _find_segments(starts, batch_size * row_count)
    group_index, batch_index = jnp.divmod(segment_index, batch_size)
    return batch_index * row_count + bounds[batch_index, group_index] + (merged_row_indices - starts[segment_index])


def _compute_merged_indices(bounds: Array, row_count: int) -> Array:
    """For each row of the flattened batch, its merged index. Padding rows get an out-of-bounds index."""
    batch_size, group_count = bounds.shape[0], bounds.shape[1] - 1
    batch_index = jnp.arange(batch_size, dtype=jnp.int32)[:, None]
    row_index = jnp.arange(row_count, dtype=jnp.int32)
    group_index = jax.vmap(partial(_find_segments, row_count=row_count))(bounds)
    is_valid = (group_index >= 0) & (group_index < group_count)
    segment_starts = _compute_segment_starts(bounds)[group_index * batch_size + batch_index]
    merged_index = segment_starts + (row_index[None] - bounds[batch_index, group_index])
    return jnp.where(is_valid, merged_index, batch_size * row_count).ravel()
