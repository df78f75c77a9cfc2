"""CUDA-specific steps of moe_mlp: sorted rows, the fused bias gradient and f16's scaled GEMMs."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, assert_exact, compute_vjp, make_normal
from gemm_checks import is_hopper, run_on_every_config
from moe_checks import check_moe, convert_to_pair, make_expert_ids, make_moe_function, make_operands

from jaxgemm import Gate
from jaxgemm._backends.ffi.cuda_moe_steps import TOKEN_ROWS_SIGNATURE
from jaxgemm._backends.ffi.launches import record_launches
from jaxgemm._kernel_choice import kernel_choice

pytestmark = pytest.mark.kernels


def force_token_rows(mode):
    return kernel_choice(kernel_choice.value.force_configs({TOKEN_ROWS_SIGNATURE: mode}))


def compute_gradients(operands, ids, dy, **options):
    """Returns the gradients of all operands, computed at the default precision."""
    return compute_vjp(make_moe_function(ids, "cuda", **options), operands, dy)[1]


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", ["sorted", "gathered"])
@pytest.mark.parametrize("width", [40, 33])
def test_sorted_and_gathered_rows_match_numpy(dtype, mode, width):
    """Experts 0 and 4 are not local, so their rows are never written."""
    operands = make_operands(dtype, 21, width, 24, 3, 2)
    with force_token_rows(mode):
        _, launches = record_launches(partial(check_moe, "cuda", operands, make_expert_ids(21, 5, 2), offset=1))
    assert any("gather" in launch.signature for launch in launches) == (mode == "gathered")


@pytest.mark.sanitize
@pytest.mark.parametrize(("mode", "is_pair"), [("sorted", False), ("gathered", True)])
def test_gate_backward_epilogue_on_every_config(mode, is_pair):
    """F is a multiple of the TMA epilogue's subtile width, but not of the tile's. Groups end in either TMA box."""
    group_sizes = [200, 0, 37, 130]
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(-1, 4), [3, *group_sizes]))[:, None]
    operands = make_operands(jnp.bfloat16, len(ids), 64, 192, len(group_sizes), 1, with_biases=False)
    run_check = partial(
        check_moe, "cuda", operands, ids, convert_weights=convert_to_pair if is_pair else None, is_pair=is_pair
    )
    with force_token_rows(mode):
        launches = run_on_every_config(run_check, pattern="gated_product_backward")
    assert any("tma_gate" in " ".join(launch.candidates) for launch in launches) == is_hopper()


def test_unknown_token_rows_mode_raises():
    with force_token_rows("copied"), pytest.raises(ValueError, match=r"'copied'.*sorted.*gathered"):
        make_moe_function(make_expert_ids(4, 2, 1), "cuda")(*make_operands(jnp.bfloat16, 4, 8, 8, 2, 1))


@pytest.mark.sanitize
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("token_count", "d", "f"), [(40, 128, 64), (650, 72, 40)])
def test_bias_gradients_on_every_wgrad_config(transposed, token_count, d, f):
    """The bias gradient's columns start a new tile, or share one with the result. The longer groups use split-K."""
    operands = make_operands(jnp.bfloat16, token_count, d, f, 3, 2)
    ids = 2 * make_expert_ids(token_count, 2, 2)  # expert 1 is empty
    dy = make_normal(6, (token_count, d), jnp.bfloat16)
    _, expected = oracles.compute_moe(Gate(), ids, dy, *operands)

    def run_check():
        jax.tree.map(
            partial(assert_close, roundoff_count=4),
            list(compute_gradients(operands, ids, dy, transposed=transposed)),
            expected,
        )

    with force_token_rows("sorted"):
        run_on_every_config(run_check, pattern="transpose_a")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_down_bias_gradient_keeps_every_bit_of_the_routing_weights(dtype):
    x, w_gate_up, w_down, _, gate_up_bias, down_bias = make_operands(dtype, 3, 16, 8, 3, 1)
    weights = make_normal(0, (3, 1), jnp.float32) * jnp.array([[2.0**-40], [1], [2.0**40]])
    operands = x, w_gate_up, w_down, weights, gate_up_bias, down_bias.astype(jnp.float32)
    with force_token_rows("sorted"):
        *_, d_down_bias = compute_gradients(operands, np.arange(3)[:, None], jnp.ones((3, 16), dtype))
    assert_exact(d_down_bias, np.broadcast_to(weights, (3, 16)))


@pytest.mark.sanitize
@pytest.mark.parametrize(("transposed", "convert_weights"), [(False, None), (True, convert_to_pair)])
def test_f16_gradients_run_on_f16_operands(transposed, convert_weights):
    operands = make_operands(jnp.float16, 70, 72, 40, 3, 2)
    ids, dy = make_expert_ids(70, 4, 2), make_normal(6, (70, 72), jnp.float16) / 16
    _, expected = oracles.compute_moe(Gate(), ids, dy, *operands, scales_f16=True)

    def run_check():
        gradients = compute_gradients(operands, ids, dy, transposed=transposed, convert_weights=convert_weights)
        jax.tree.map(partial(assert_close, roundoff_count=4), list(gradients), expected)

    launches = run_on_every_config(run_check, pattern="transpose_a")
    assert {dtype for launch in launches for dtype in re.findall(r" [ab]=(\w+)", launch.signature)} == {"float16"}


@pytest.mark.parametrize("outlier", [2.0**60, np.inf, np.nan])
def test_f16_outlier_changes_no_other_token_or_expert(outlier):
    x, w_gate_up, w_down, weights, *biases = make_operands(jnp.float16, 12, 16, 8, 2, 1)
    ids, dy = np.arange(12)[:, None] % 2, make_normal(6, (12, 16), jnp.float16)
    weights = weights.astype(jnp.float32)
    baseline_gradients, outlier_gradients = (
        compute_gradients([x, w_gate_up, w_down, w, *biases], ids, dy) for w in (weights, weights.at[0].set(outlier))
    )
    assert not jnp.isfinite(outlier_gradients[0][0]).all()
    # Index 0 of each gradient belongs to the outlier's token or expert.
    for actual, expected in zip(outlier_gradients, baseline_gradients, strict=True):
        assert_exact(actual[1:], expected[1:])
