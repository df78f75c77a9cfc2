from typing import Any

import jax
from jax.extend.core import Primitive

from .._primitives.gemm.primitive import gemm_p
from .._primitives.moe.operation import Moe
from .._private_jax import ragged_dot_general_p
from .._transforms.fused import DerivedOperation, fused_p


def dots_saveable(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves the results of GEMMs.

    It extends `jax.checkpoint_policies.dots_saveable` to jaxgemm's GEMMs, `moe_mlp` and `jax.lax.ragged_dot`. Use it as
    `jax.checkpoint(function, policy=jaxgemm.dots_saveable)`.
    """
    if primitive is fused_p:
        op = params["op"]
        while isinstance(op, DerivedOperation):
            op = op.base
        return isinstance(op, Moe)
    return primitive in (gemm_p, ragged_dot_general_p) or jax.checkpoint_policies.dots_saveable(
        primitive, *avals, **params
    )
