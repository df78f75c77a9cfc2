"""Every use of JAX's private API. The tests of sharding and of `patch_ragged_dot` cover each use."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax import Array
from jax._src import config
from jax._src.interpreters.mlir import _lowerings, _platform_specific_lowerings
from jax._src.lax.lax import ragged_dot_general_p as ragged_dot_general_p
from jax._src.sharding_impls import ShardingContext
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

_placeholder_devices_p = Primitive("jaxgemm_placeholder_devices")
_placeholder_devices_p.multiple_results = True
_placeholder_devices_p.def_abstract_eval(lambda *operands, traced: traced.out_avals)


def _lower_with_placeholder_devices(ctx: Any, *operands: Any, traced: Any) -> Any:
    module = ctx.module_context.replace(axis_context=ShardingContext(2, (jax.local_devices()[0],) * 2))
    return mlir.lower_fun(jaxpr_as_fun(traced))(ctx.replace(module_context=module), *operands)


mlir.register_lowering(_placeholder_devices_p, _lower_with_placeholder_devices)


def call_without_devices(partitioned: Callable[..., Sequence[Array]], *operands: Array) -> Sequence[Array]:
    """Calls a `custom_partitioning` function from a lowering rule.

    `partitioned` requires several devices, but only to label the shardings that it reports, so it gets placeholders.
    Requesting the real devices would prevent any program with a jaxgemm op from using an AbstractMesh or a second mesh.
    """
    return _placeholder_devices_p.bind(*operands, traced=jax.make_jaxpr(partitioned)(*operands))


def get_lowering_rule(primitive: Primitive, platform: str) -> Callable[..., Any]:
    entry = _platform_specific_lowerings[platform].get(primitive) or _lowerings[primitive]
    return entry.rule


def has_variance_types() -> bool:
    """Whether the enclosing `shard_map` has `check_vma=True`."""
    return config._check_vma.value


def disable_variance_types() -> AbstractContextManager[None]:
    """Traces as `shard_map` does with `check_vma=False`."""
    return config._check_vma(False)


def get_device_grid(x: jax.ShapeDtypeStruct) -> np.ndarray:
    """The id of one device for each shard of `x`. JAX decodes this itself only when it has the whole mesh."""
    sharding = x.sharding._to_xla_hlo_sharding(x.ndim)
    if not sharding.is_tiled():
        return np.zeros((1,) * x.ndim, int)
    grid = np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())
    return grid.min(tuple(range(x.ndim, grid.ndim)))
