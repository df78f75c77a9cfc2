"""Grouped GEMM and a fused expert layer for JAX, on CUDA and CPU kernels."""

from . import blas
from ._backends.ffi.library import CUSTOM_CALLS
from ._gate import Gate
from ._numerics import Implementation
from ._ops.batched import batch_fc, bmm
from ._ops.checkpoint import dots_saveable
from ._ops.grouped_matmul import grouped_matmul
from ._ops.moe_mlp import moe_mlp
from ._ops.ragged_dot import patch_ragged_dot
from ._ops.routing import Routing, combine, dispatch, route
from ._ops.swiglu import swiglu
from ._primitives.moe.operation import PRE_ACTIVATION
from ._quantization.quantize import fake_quantize, quantize
from ._quantization.quantized import Quantized
from ._tuning.context import use_tuning

__all__ = [
    "CUSTOM_CALLS",
    "PRE_ACTIVATION",
    "Gate",
    "Implementation",
    "Quantized",
    "Routing",
    "batch_fc",
    "blas",
    "bmm",
    "combine",
    "dispatch",
    "dots_saveable",
    "fake_quantize",
    "grouped_matmul",
    "moe_mlp",
    "patch_ragged_dot",
    "quantize",
    "route",
    "swiglu",
    "use_tuning",
]
