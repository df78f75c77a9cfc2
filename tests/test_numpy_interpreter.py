"""The NumPy interpreter that evaluates the oracles, against XLA."""

from functools import partial

import jax
import numpy as np
import pytest
from cases import CASES, VARIANTS, evaluate_in_f64, jit_unoptimized
from transformations import VMAP_ORDERS


@pytest.mark.parametrize(
    "case_name", ["grouped_transpose_rhs", "moe_gpt_oss", "moe_pair_stack", "moe_ungated", "dispatch_combine"]
)
def test_oracle_values_and_gradients_match_xla(case_name, x64):
    case = (CASES | VARIANTS)[case_name]
    function = partial(VMAP_ORDERS["grad_of_vmap"](list(case.axes), 0), case.compute_oracle)
    inputs = case.make_batched_inputs(case.axes, dtype=np.float64)
    assert_allclose = partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-13, strict=True)
    jax.tree.map(assert_allclose, evaluate_in_f64(function, inputs), jit_unoptimized(function)(inputs))
