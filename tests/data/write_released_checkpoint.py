"""Writes released_checkpoint/ and released_weights.npz with the code and the docs' code sample of commit 74ebbf9.

git archive 74ebbf9 jaxgemm docs | tar -x -C DIRECTORY
PYTHONPATH=DIRECTORY python tests/data/write_released_checkpoint.py
"""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm

manual_text = (Path(jaxgemm.__file__).parents[1] / "docs" / "quantization.md").read_text()
sample_globals = {"jax": jax, "jnp": jnp}
exec(re.search(r"^```py\n(.*?)^```", manual_text, re.DOTALL | re.MULTILINE)[1], sample_globals)

w = np.random.default_rng(0).standard_normal((2, 2, 64), np.float32)
dtypes = ["int8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
weights = {dtype: jaxgemm.quantize(w, dtype, (1, 32)) for dtype in dtypes}
output_directory = Path(__file__).resolve().parent
sample_globals["save"](output_directory / "released_checkpoint", weights)
np.savez_compressed(
    output_directory / "released_weights.npz",
    **{dtype_name: quantized.dequantize(jnp.float32) for dtype_name, quantized in weights.items()},
)
