"""Checks that resident Hopper blocks steal the work of blocks that cannot start while another kernel occupies SMs.

Usage: PTXSIM_SMS=6 PTXSIM_STATS=FILE tools/ptxsim/run python scripts/check_work_stealing.py
Work stealing is enabled only from 1 GFLOP per SM, so the simulated GPU has few SMs.
"""

import json
import os
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgemm import grouped_matmul

SM_COUNT, BUSY_SM_COUNT = 6, 2
ROW_COUNT, WIDTH, GROUP_COUNT = 12000, 512, 40
MAX_IMBALANCE = 1.1  # a static schedule gives 1.33


def run_gemm(lhs: Array, rhs: Array, sizes: np.ndarray, busy_sm_count: int) -> tuple[bytes, float]:
    """Returns the result's bytes, and the maximum FLOPs of a block divided by the mean FLOPs of a free SM."""
    os.environ["PTXSIM_BUSY_SMS"] = str(busy_sm_count)
    result = np.asarray(grouped_matmul(lhs, rhs, sizes, transpose_lhs=rhs.ndim == 2))
    launch = json.loads(Path(os.environ["PTXSIM_STATS"]).read_text().splitlines()[-1])
    return result.tobytes(), launch["busiest_block_flops"] * (SM_COUNT - busy_sm_count) / launch["tensor_flops"]


def main() -> str | None:
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(ROW_COUNT, rng.dirichlet(np.full(GROUP_COUNT, 2)))
    lhs = jnp.asarray(rng.normal(size=(ROW_COUNT, WIDTH)), jnp.bfloat16)
    for name, shape in [("forward", (GROUP_COUNT, WIDTH, WIDTH)), ("weight gradient", (ROW_COUNT, WIDTH))]:
        rhs = jnp.asarray(rng.normal(size=shape), jnp.bfloat16)
        expected, _ = run_gemm(lhs, rhs, sizes, 0)
        actual, imbalance = run_gemm(lhs, rhs, sizes, BUSY_SM_COUNT)
        print(f"{name}, {BUSY_SM_COUNT} of {SM_COUNT} SMs busy: imbalance {imbalance:.2f}, bound {MAX_IMBALANCE}")
        if actual != expected:
            return f"{name}: the result with {BUSY_SM_COUNT} busy SMs differs from the result with none"
        if imbalance > MAX_IMBALANCE:
            return f"{name}: imbalance {imbalance:.2f} exceeds {MAX_IMBALANCE}, so too little work was stolen"
    return None


if __name__ == "__main__":
    sys.exit(main())
