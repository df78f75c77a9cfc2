"""Every op in plain jnp and lax: the definition of its result, and the backend for platforms with no kernels."""

from ..._gate import Gate, GateLayout
from ..._numerics import Numerics
from ..protocol import Backend, Routing
from .activation import compute_activation, compute_activation_gradients
from .gemm import compute_gemm
from .routing import combine, dispatch, route


class _ReferenceBackend:
    compute_gemm = staticmethod(compute_gemm)
    compute_activation = staticmethod(compute_activation)
    compute_activation_gradients = staticmethod(compute_activation_gradients)
    route = staticmethod(route)
    dispatch = staticmethod(dispatch)
    combine = staticmethod(combine)

    def make_fused_steps(self, routing: Routing, gate: Gate, layout: GateLayout, numerics: Numerics) -> None:
        return None


REFERENCE: Backend = _ReferenceBackend()
