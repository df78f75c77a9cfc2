"""Converts XLA's shardings, which are grids of device ids, to partition specs on a mesh.

A mesh numbers its devices in row-major order, so each of its axes is a range of strides: (1, 2) and (2, 8) for a 4 x 2
mesh. Any sharding that does not fit this form is treated as replicated, which is always correct.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jax.sharding import AbstractMesh, AxisType, PartitionSpec


def _list_stride_ranges(grid: np.ndarray, dimension: int) -> Iterator[tuple[int, int]]:
    """The stride ranges of the mesh axes that shard `dimension` of `grid`, from minor to major."""
    device_ids = np.moveaxis(grid, dimension, 0).reshape(grid.shape[dimension], -1)[:, 0].tolist()
    while len(device_ids) > 1 and device_ids[0] == 0:
        axis_size = next(
            (i for i, device_id in enumerate(device_ids) if device_id != i * device_ids[1]), len(device_ids)
        )
        yield device_ids[1], axis_size * device_ids[1]
        device_ids = device_ids[::axis_size]


def _make_automatic_mesh(sizes: Mapping[str, int]) -> AbstractMesh:
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def infer_mesh(grids: Sequence[np.ndarray], device_count: int) -> AbstractMesh:
    """The coarsest mesh whose axes can express all `grids`."""
    strides = {1, device_count}
    for grid in grids:
        for dimension in range(grid.ndim):
            for stride in itertools.chain(*_list_stride_ranges(grid, dimension)):
                if (
                    all(stride % other_stride == 0 or other_stride % stride == 0 for other_stride in strides)
                    and stride < device_count
                ):
                    strides.add(stride)
    sizes = tuple(major // minor for major, minor in itertools.pairwise(sorted(strides, reverse=True)))
    return _make_automatic_mesh({f"axis{i}": size for i, size in enumerate(sizes)})


def infer_mesh_from_probe(grid: np.ndarray, sizes: Mapping[str, int]) -> AbstractMesh:
    """A mesh with the axes in `sizes`, ordered to match the device ids in `grid`, which has those same axes."""
    axis_order = sorted(range(grid.ndim), key=lambda i: -grid.take(0 if grid.shape[i] == 1 else 1, i).min())
    is_row_major = grid.transpose(axis_order).ravel().tolist() == list(range(math.prod(sizes.values())))
    return _make_automatic_mesh(dict(list(sizes.items())[i] for i in axis_order) if is_row_major else {})


def infer_spec(grid: np.ndarray, mesh: AbstractMesh) -> PartitionSpec:
    strides = dict(zip(reversed(mesh.axis_names), np.cumprod((1, *mesh.axis_sizes[::-1])), strict=False))

    def get_axes(dimension: int) -> tuple[str, ...]:
        stride_ranges = _list_stride_ranges(grid, dimension)
        return tuple(
            axis
            for min_stride, end_stride in stride_ranges
            for axis, stride in strides.items()
            if min_stride <= stride < end_stride
        )[::-1]

    return PartitionSpec(*map(get_axes, range(grid.ndim)))
