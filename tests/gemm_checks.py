"""The check of a grouped GEMM and its gradients, and the loop that repeats a check on each kernel config."""

import os

import jax
import numpy as np
import oracles
from checks import assert_exact, compute_vjp, make_integers

from jaxgemm import grouped_matmul
from jaxgemm._backends.ffi.launches import record_launches


def check_grouped_gemm(
    implementation, dtype, m, k, n, sizes, *, group_count=None, offset=None, transpose=False, result_dtype=None
):
    """Checks a biased GEMM with traced sizes, and its three gradients: the M-grouped and K-grouped kernels."""
    group_count = len(sizes) if group_count is None else group_count
    x = make_integers(0, (m, k), dtype)
    w = make_integers(1, (group_count, k, n), dtype)
    bias = make_integers(2, (group_count, n), result_dtype or dtype)
    dy = make_integers(3, (m, n), result_dtype or dtype)

    @jax.jit
    def run_with_gradients(x, w, bias, dy, sizes, offset):
        def run_gemm(x, w, bias):
            options = {"bias": bias, "transpose_rhs": transpose, "implementation": implementation}
            return grouped_matmul(x, w.mT if transpose else w, sizes, None, result_dtype, offset, **options)

        return compute_vjp(run_gemm, (x, w, bias), dy)

    y, gradients = run_with_gradients(x, w, bias, dy, np.array(sizes, np.int32), offset)
    assert_exact(y, oracles.compute_grouped_gemm(x, w, sizes, bias, offset or 0), dy.dtype)
    expected_gradients = oracles.compute_grouped_gradients(x, w, sizes, dy, offset or 0)
    for operand, gradient, expected in zip((x, w, bias), gradients, expected_gradients, strict=True):
        assert_exact(gradient, expected, operand.dtype)


def is_hopper():
    if "PTXSIM" in os.environ:
        return os.environ.get("PTXSIM_ARCH", "90") == "90"
    return jax.devices()[0].compute_capability == "9.0"


def run_on_every_config(run_check, pattern="", config_prefix=""):
    """Calls `run_check` until each GEMM whose signature contains `pattern` has run on each `config_prefix` config.

    Returns the launches of the first call, which uses the default configs.
    """
    _, default_launches = record_launches(run_check)
    remaining_configs = {}
    for launch in (launch for launch in default_launches if pattern in launch.signature):
        configs = [config for config in launch.candidates if config.startswith(config_prefix)]
        assert configs, launch
        remaining_configs[launch.signature] = [config for config in configs if config != launch.config]
    assert remaining_configs
    while forced_configs := {signature: configs.pop() for signature, configs in remaining_configs.items() if configs}:
        try:
            _, launches = record_launches(run_check, forced_configs)
        except AssertionError as error:
            error.add_note(f"forced: {forced_configs}")
            raise
        assert forced_configs.items() <= {(launch.signature, launch.config) for launch in launches}
    return default_launches
