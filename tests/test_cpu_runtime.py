"""Selection of the CPU backend, and its use of XLA's thread pool."""

import os
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from cases import make_mesh
from checks import assert_exact, make_integers
from jax.sharding import PartitionSpec as P

from jaxgemm import bmm, grouped_matmul, moe_mlp, swiglu
from jaxgemm._backends import selection
from jaxgemm._backends.ffi import library

pytestmark = pytest.mark.cpu

SIZES = [200, 0, 3, 90]


def make_operands(seed=0):
    return make_integers(seed, (300, 200), "float32"), make_integers(seed + 1, (4, 200, 260), "float32")


def find_custom_calls(lowered):
    return re.findall(r"custom_call @(jaxgemm_\w+)", lowered.as_text())


def run_python(program, **environment):
    command = [sys.executable, "-P", "-c", program]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def test_cpu_kernels_are_the_default_on_cpu():
    traced = jax.jit(grouped_matmul).trace(*make_operands(), jnp.array(SIZES))
    assert find_custom_calls(traced.lower()) == ["jaxgemm_cpu_product"]
    assert find_custom_calls(traced.lower(lowering_platforms=("tpu",))) == []


@pytest.mark.parametrize(
    ("size", "dtype", "options", "uses_kernels"),
    [
        (512, "float32", {}, False),
        (512, "float32", {"implementation": "cpu"}, True),
        (512, "float32", {"transpose_y": True}, True),
        (512, "bfloat16", {}, True),
        (128, "float32", {}, True),
    ],
)
def test_large_untransposed_f32_bmm_defaults_to_xla(size, dtype, options, uses_kernels):
    x = make_integers(0, (1, size, size), dtype)
    run_gemm = jax.jit(partial(bmm, **options))
    assert bool(find_custom_calls(run_gemm.lower(x, x))) == uses_kernels
    assert_exact(run_gemm(x, x), oracles.to_f64(x) @ oracles.to_f64(x.mT if "transpose_y" in options else x))


def test_moe_lowers_to_fused_kernels():
    x, w = make_operands()
    lowered = jax.jit(moe_mlp).lower(x, w, w[:, :, :130].mT, jnp.zeros((300, 2), int), x[:, :2])
    assert find_custom_calls(lowered) == [
        f"jaxgemm_cpu_{name}" for name in ("route", "gated_product", "product", "combine")
    ]


def test_default_export_needs_neither_disabled_checks_nor_jaxgemm():
    x, w = make_operands()
    exported = jax.export.export(jax.jit(grouped_matmul))(x, w, jnp.array(SIZES))
    assert "custom_call @jaxgemm" not in exported.mlir_module()
    assert_exact(exported.call(x, w, jnp.array(SIZES)), oracles.compute_grouped_gemm(x, w, SIZES))


def test_forced_cpu_implementation_never_falls_back(monkeypatch):
    run_cpu_swiglu = jax.jit(partial(swiglu, implementation="cpu"))
    with pytest.raises(RuntimeError, match=r"swiglu: implementation='cpu'.*compiled for tpu, not for a CPU"):
        run_cpu_swiglu.trace(jnp.ones((3, 18))).lower(lowering_platforms=("tpu",))
    with pytest.raises(TypeError, match=r"implementation='cpu' takes .* operands, got int32"):
        run_cpu_swiglu(jnp.ones(4, jnp.int32))
    monkeypatch.setattr(library.CPU, "module", None)
    with pytest.raises(RuntimeError, match=r"without its CPU kernels.*JAXGEMM_CPU=ON pip install"):
        run_cpu_swiglu(jnp.ones((5, 18)))


def test_missing_kernels_warn_once_unless_disabled(monkeypatch):
    monkeypatch.setattr(library.CPU, "module", None)
    selection._warn_missing_kernels.cache_clear()
    with monkeypatch.context() as patch_context, warnings.catch_warnings(action="error"):
        patch_context.setattr(library.CPU, "is_disabled", True)
        assert find_custom_calls(jax.jit(swiglu).lower(jnp.ones((7, 18)))) == []
    with pytest.warns(UserWarning, match="on a CPU.*JAXGEMM_CPU=ON pip install"):
        jax.jit(swiglu).lower(jnp.ones((9, 18)))
    with warnings.catch_warnings(action="error"):
        jax.jit(swiglu).lower(jnp.ones((11, 18)))


def test_instruction_set_can_be_forced():
    program = "import jaxgemm_kernels.cpu as cpu; print(cpu.instruction_set)"
    for name in library.CPU.module.instruction_sets:
        assert run_python(program, JAXGEMM_CPU_ISA=name).stdout.strip() == name
    assert re.search("JAXGEMM_CPU_ISA must be.*baseline.*got 'mmx'", run_python(program, JAXGEMM_CPU_ISA="mmx").stderr)


# Random floats expose the accumulation order. One group dominates each GEMM, so several threads partition it.
DIGEST_PROGRAM = """
import hashlib, jax, numpy as np, jaxgemm
rng = np.random.default_rng(0)

def print_digests(function, *shapes):
    operands = [rng.standard_normal(shape, np.float32) for shape in shapes]
    def run_forward_and_backward(*operands):
        result, pull_back = jax.vjp(function, *operands)
        return result, *pull_back(result)
    print([hashlib.sha1(np.asarray(x)).hexdigest() for x in jax.jit(run_forward_and_backward)(*operands)])

for k, n, sizes in [(700, 900, [500, 20, 1]), (1100, 3000, [2]), (1100, 1500, [28]), (24, 40, [30000, 5]),
                    (900, 4, [5000]), (900, 68, [600])]:
    run_gemm = lambda x, w: jaxgemm.grouped_matmul(x, w, sizes, implementation="cpu")
    print_digests(run_gemm, (sum(sizes), k), (len(sizes), k, n))
ids = rng.integers(0, 2, (100, 1))
run_moe = lambda x, up, down: jaxgemm.moe_mlp(x, up, down, ids, np.ones((100, 1), "f"), implementation="cpu")
print_digests(run_moe, (100, 300), (2, 300, 1000), (2, 500, 300))
weights = [jaxgemm.quantize(rng.standard_normal(w, "f"), "int4", (32, 1)) for w in [(2, 700, 1334), (2, 667, 700)]]
transposed_weights = [jaxgemm.Quantized(w.values.mT, w.scales.mT, block_shape=(1, 32)) for w in weights]
ids = np.array([[0], [1], [1], [1]])
for transposed, (up, down) in [(False, weights), (True, transposed_weights)]:
    print_digests(lambda x: jaxgemm.moe_mlp(x.astype("bfloat16"), up, down, ids, np.ones((4, 1), "f"),
                                     transpose_weights=transposed, implementation="cpu"), (4, 700))
print_digests(lambda x: jaxgemm.swiglu(x, implementation="cpu"), (301, 1002))
"""


def test_results_are_bitwise_independent_of_thread_count():
    processes = [run_python(DIGEST_PROGRAM, PJRT_NPROC=thread_count) for thread_count in ("1", "3", "32")]
    assert [process.returncode for process in processes] == [0, 0, 0], processes[0].stderr
    assert len(processes[0].stdout.splitlines()) == 10
    assert processes[0].stdout == processes[1].stdout == processes[2].stdout


def test_calls_from_many_python_threads():
    run_gemm = jax.jit(partial(grouped_matmul, group_sizes=SIZES, implementation="cpu"))
    problems = [make_operands(seed) for seed in range(12)]
    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(
            pool.map(lambda operands: [np.asarray(run_gemm(*operands)) for _ in range(10)], problems, timeout=300)
        )
    for (x, w), repeated_results in zip(problems, results, strict=True):
        assert_exact(np.stack(repeated_results), np.stack([oracles.compute_grouped_gemm(x, w, SIZES)] * 10))


def test_concurrent_calls_on_all_devices_between_collectives():
    """The pool has a thread for each device, so every thread is inside a call that schedules more pool tasks."""
    mesh = make_mesh(data=8)
    x, w = make_operands()

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=(P("data"), P()), out_specs=P())
    def run_scan(x, w):
        def run_step(accumulator, scale):
            y = grouped_matmul(scale * x, w, SIZES, implementation="cpu")
            return accumulator + jax.lax.psum(y, "data"), None

        return jax.lax.scan(run_step, jnp.zeros((300, 260)), jnp.ones(20))[0]

    assert_exact(run_scan(jnp.tile(x, (8, 1)), w), 8 * 20 * oracles.compute_grouped_gemm(x, w, SIZES))
