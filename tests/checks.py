"""Test data and comparisons."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from oracles import to_f64


def copy_to_device(values, dtype=None):
    """Copies `values` to the device. Unlike jnp.asarray, it compiles no program for a new shape."""
    return jax.device_put(np.asarray(values, dtype))


def make_constant_array(shape, value, dtype):
    return copy_to_device(np.full(shape, value, dtype))


def make_numpy_integers(seed, shape, dtype):
    """Returns integers in [-3, 3], whose dot products are exact in f32 and TF32 in any accumulation order."""
    return np.arange(-3, 4).astype(dtype)[np.random.default_rng(seed).integers(0, 7, shape)]


def make_numpy_normal(seed, shape, dtype, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def make_integers(seed, shape, dtype):
    return copy_to_device(make_numpy_integers(seed, shape, dtype))


def make_normal(seed, shape, dtype, scale=1.0):
    return copy_to_device(make_numpy_normal(seed, shape, dtype, scale))


def assert_exact(actual, expected, dtype=None):
    """Asserts that `actual` equals `expected` after one rounding, or integer wraparound, to `actual.dtype`."""
    assert actual.shape == np.shape(expected)
    assert dtype is None or actual.dtype == dtype
    rounded_expected = (
        to_f64(expected).astype(np.int64) if jnp.issubdtype(actual.dtype, jnp.integer) else to_f64(expected)
    )
    actual, rounded_expected = to_f64(actual), to_f64(rounded_expected.astype(actual.dtype))
    if not np.array_equal(actual, rounded_expected):  # much faster than the assertion, which also matches NaN with NaN
        np.testing.assert_array_equal(actual, rounded_expected)


def assert_close(actual, expected, roundoff_count, dtype=None):
    """Asserts that each error is at most roundoff_count * u * (|expected| + rms).

    u is the unit roundoff of `dtype`, and rms the root mean square of the nonzero elements of `expected`.
    """
    expected = to_f64(expected)
    assert actual.shape == expected.shape
    tolerance = roundoff_count * float(jnp.finfo(dtype or actual.dtype).eps) / 2
    rms = np.sqrt(np.mean(expected[expected != 0] ** 2)) if expected.any() else 0
    np.testing.assert_allclose(to_f64(actual), expected, rtol=tolerance, atol=tolerance * rms, equal_nan=False)


def compute_vjp(function, operands, cotangent):
    @jax.jit
    def run_forward_and_backward(operands, cotangent):
        value, vjp_function = jax.vjp(function, *operands)
        return value, vjp_function(cotangent)

    return run_forward_and_backward(operands, cotangent)


def lower_for_cuda(function, *operands):
    """Returns the StableHLO text lowered for CUDA. No GPU is required."""
    return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


def find_float_scatters(program):
    """Returns the element type and the unique_indices flag of each floating-point scatter in `program`."""
    scatters = re.findall(r'"stablehlo\.scatter".*?unique_indices = (\w+).*?\^bb0\(%\w+: tensor<(\w+)>', program, re.S)
    assert len(scatters) == program.count('"stablehlo.scatter"')
    return [(dtype, unique == "true") for unique, dtype in scatters if not dtype.startswith("i")]


def find_atomic_scatters(program):
    """Returns the element types of the floating-point scatters with non-unique indices, which use atomics on a GPU."""
    return [dtype for dtype, is_unique in find_float_scatters(program) if not is_unique]


def get_residual_types(function, *operands):
    """Returns the abstract values of the VJP's residuals, excluding the operands themselves."""
    jaxpr = jax.make_jaxpr(lambda *operands: jax.vjp(function, *operands)[1])(*operands).jaxpr
    return [residual.aval for residual in jaxpr.outvars if not any(residual is operand for operand in jaxpr.invars)]
