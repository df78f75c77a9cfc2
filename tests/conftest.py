"""Runs each test on every implementation. The CUDA kernels need a GPU, or the ptxsim simulator."""

import gc
import os

import hypothesis
import jax
import jax.numpy as jnp
import pytest
import sampling

from jaxgemm._backends.ffi import library
from jaxgemm._backends.reference import schedule

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(100_000)  # tracing allocates many objects, and JAX's caches keep most of them reachable
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("JAXGEMM_EXAMPLES", "20")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-kernels", action="store_true", help="fail, not skip, where the CUDA kernels cannot run")
    parser.addoption("--require-cpu", action="store_true", help="fail, not skip, where the CPU kernels cannot run")


def get_cuda_unavailable_reason():
    if not library.CUDA.is_built:
        return "jaxgemm was built without its CUDA kernels"
    if jax.default_backend() != "gpu" and "PTXSIM" not in os.environ:
        return "no NVIDIA GPU and no simulator"
    return None


def get_cpu_unavailable_reason():
    if not library.CPU.is_built:
        return "jaxgemm was built without its CPU kernels"
    if jax.default_backend() != "cpu" or "PTXSIM" in os.environ:
        return "the default device is a GPU, or the simulator"
    return None


def pytest_report_header(config):
    return f"sample: JAXGEMM_TESTS={sampling.get_sample_name(config)}"


@pytest.hookimpl(tryfirst=True)  # before -m and -k, so that they do not change a sample's rows
def pytest_collection_modifyitems(config, items):
    config.stash[sampling.COLLECTED_ITEMS] = items.copy()
    selected_items = sampling.select_items(sampling.get_sample_name(config), items)
    config.hook.pytest_deselected(items=[item for item in items if item not in selected_items])
    items[:] = [item for item in items if item in selected_items]


def pytest_runtest_setup(item):
    if item.get_closest_marker("accelerator") and jax.default_backend() == "cpu":
        pytest.skip("too large without an accelerator")
    for marker, get_reason in [("kernels", get_cuda_unavailable_reason), ("cpu", get_cpu_unavailable_reason)]:
        if item.get_closest_marker(marker) and (reason := get_reason()):
            fail_or_skip = pytest.fail if item.config.getoption(f"--require-{marker}") else pytest.skip
            fail_or_skip(reason)
    if item.get_closest_marker("kernels") and jax.default_backend() == "gpu":
        # Fill device memory with NaN: newly mapped pages read as zero, which would hide unwritten results.
        jnp.full(1 << 26, jnp.nan).block_until_ready().delete()


KERNELS = [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.kernels)]


@pytest.fixture(autouse=True)
def reduce_compile_time(request, monkeypatch):
    """Small tests spend most of their time in XLA's optimization passes."""
    is_small_test = not any(map(request.node.get_closest_marker, ["slow", "accelerator"]))
    disables_optimizations = is_small_test and not request.node.get_closest_marker("default_xla_flags")
    jax.config.update("jax_disable_most_optimizations", disables_optimizations)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(disables_optimizations))  # for subprocesses
    if is_small_test and not request.node.get_closest_marker("all_tile_heights"):
        monkeypatch.setattr(schedule, "_TILE_HEIGHTS", (48,))  # the reference compiles a loop per tile height


@pytest.fixture(params=["reference", *KERNELS])
def implementation(request):
    return request.param


@pytest.fixture(params=KERNELS)
def kernels(request):
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["bfloat16", "float16", "float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jnp.dtype(request.param)
