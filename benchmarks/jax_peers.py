"""Grouped GEMMs that run in JAX, each with the signature of `lax.ragged_dot`."""

import importlib.util
import sys
from functools import partial
from typing import Any
from unittest import mock

import jax
from jax import Array


def run_tokamax_dot(x: Array, w: Array, sizes: Array, implementation: str | None = None) -> Array:
    if "xprof.cli.tools" not in sys.modules and not importlib.util.find_spec("xprof"):
        sys.modules["xprof.cli.tools"] = mock.Mock()  # a large import, for a profiler that is not used here
    import tokamax  # type: ignore[import-not-found, unused-ignore]

    return tokamax.ragged_dot(x, w, tokamax.RaggedDotGroupSizes(sizes, len(x)), implementation=implementation)


# block_m, block_n, block_k and max_concurrent_steps
MOSAIC_BLOCK_CONFIGS = ((128, 128, 64, 4), (64, 128, 64, 4), (128, 64, 64, 6))
BlockConfig = tuple[int, int, int, int]


def _make_mosaic_options(block_config: BlockConfig, sizes: Array) -> dict[str, Any]:
    names = "block_m", "block_n", "block_k", "max_concurrent_steps"
    return dict(zip(names, block_config, strict=True), grid_block_n=8, group_sizes=sizes)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_mosaic_dot(block_config: BlockConfig, x: Array, w: Array, sizes: Array) -> Array:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    return ragged_dot(x, w, **_make_mosaic_options(block_config, sizes))


def _compute_mosaic_gradients(
    block_config: BlockConfig, residuals: tuple[Array, Array, Array], dy: Array
) -> tuple[Array, Array, None]:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    x, w, sizes = residuals
    options = _make_mosaic_options(block_config, sizes)
    return ragged_dot(dy, w, transpose_rhs=True, **options), transposed_ragged_dot(x, dy, **options), None


run_mosaic_dot.defvjp(
    lambda block_config, *operands: (run_mosaic_dot(block_config, *operands), operands), _compute_mosaic_gradients
)
