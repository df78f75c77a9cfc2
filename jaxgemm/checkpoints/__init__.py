"""Loads published quantised formats as `Quantized`, and saves and restores pytrees that contain them.

Each `from_*` function takes one weight's tensors under the names that its files use. Leading axes, such as the expert
axis, are preserved. `save` and `restore` need the `orbax` extra.
"""

from ._compressed_tensors import from_compressed_tensors
from ._float_formats import from_block_fp8, from_modelopt_nvfp4, from_mxfp4
from ._gguf import from_gguf
from ._gptq_awq import from_awq, from_gptq
from ._orbax import restore, save

__all__ = [
    "from_awq",
    "from_block_fp8",
    "from_compressed_tensors",
    "from_gguf",
    "from_gptq",
    "from_modelopt_nvfp4",
    "from_mxfp4",
    "restore",
    "save",
]
