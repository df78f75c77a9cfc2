"""The base class of the parameter that every jaxgemm primitive carries.

An operation computes one shard at a time. Its einsum subscripts, which `sharding/rule.py` describes, define its result
shapes, its batching and its sharding.
"""

import abc
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from .._backends.protocol import Backend
from .._numerics import Implementation
from .sharding.rule import ShardingRule
from .sharding.shard import Shard


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation(ShardingRule, abc.ABC):
    """The `op` parameter of a jaxgemm primitive. JAX requires it to be hashable."""

    dtypes: tuple[np.dtype, ...]  # one for each output
    shardings: tuple[NamedSharding, ...] | None = None  # one for each output, on an explicit mesh
    implementation: Implementation

    @abc.abstractmethod
    def compute(self, backend: Backend, shard: Shard, *operands: Array) -> Sequence[Array]:
        """Computes one shard's results. On the reference backend, JAX must be able to transform this method."""

    def get_differentiable_mask(self, operands: Sequence[Array]) -> tuple[bool, ...]:
        """For each operand, whether it has a gradient. Quantised values and zero points have none, even as floats."""
        return (True,) * len(operands)

    def check_limits(self, lengths: dict[str, int]) -> None:
        """Raises if `lengths` exceed what the kernels can index."""

    def make_batch_subscript(self) -> str:
        used_subscripts = [subscript for subscript in "".join(self.inputs + self.outputs) if subscript.isupper()]
        used_count = ord(max(used_subscripts)) - ord("A") + 1 if used_subscripts else 0
        return make_batch_subscripts(used_count + 1)[0]


def make_batch_subscripts(count: int) -> str:
    if count > 26:
        raise ValueError(f"jaxgemm supports 26 batch axes, got {count}")
    return "".join(chr(ord("A") + i) for i in reversed(range(count)))


def prepend_subscript(subscript: str, specs: Iterable[str], where: Iterable[bool] | None = None) -> tuple[str, ...]:
    if where is None:
        return tuple(subscript + spec for spec in specs)
    return tuple(subscript + spec if mapped else spec for spec, mapped in zip(specs, where, strict=True))
