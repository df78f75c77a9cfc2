"""scripts/gpu_check.py confines a fault to one case. The faults are injected, so no GPU is needed."""

import os
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif("PTXSIM" in os.environ, reason="it runs no kernels")

SCRIPTS_DIRECTORY = Path(__file__).parents[1] / "scripts"
# This stub makes the tests below start quickly, and lets one of them simulate a corrupted CUDA context.
JAX_NUMPY_STUB = """
from numpy import zeros
"""
FAULTY_TESTS = """
import time
import jax.numpy as jnp
def test_hangs(): time.sleep(600)
def test_after_the_hang(): jnp.zeros(1)
def test_traps():
    del jnp.zeros
    raise RuntimeError("an illegal instruction")
def test_after_the_trap(): jnp.zeros(1)
"""


def test_a_hang_or_a_trap_fails_only_one_test(tmp_path):
    pytest.importorskip("xdist")
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax/__init__.py").touch()
    (tmp_path / "jax/numpy.py").write_text(JAX_NUMPY_STUB)
    (tmp_path / "test_faulty.py").write_text(FAULTY_TESTS)
    environment = {"PYTHONPATH": str(SCRIPTS_DIRECTORY / "pytest_plugins"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = ["-p", "xdist.plugin", "-p", "gpu_isolation", "-n1", "-v", "--test-timeout=3"]
    command = [sys.executable, "-m", "pytest", *options]
    process = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    outcomes = set(re.findall(r"\] (PASSED|FAILED) test_faulty.py::test_(\w+)", process.stdout))
    expected_passes = {("PASSED", "after_the_hang"), ("PASSED", "after_the_trap")}
    assert outcomes == expected_passes | {("FAILED", "hangs"), ("FAILED", "traps")}
    assert process.stdout.index("an illegal instruction") < process.stdout.index("test_after_the_trap")


def test_a_step_that_hangs_keeps_its_output_and_leaves_time_for_the_next(tmp_path):
    script_globals = runpy.run_path(str(SCRIPTS_DIRECTORY / "gpu_check.py"))
    script_globals["WORK_DIRECTORY"].mkdir(parents=True, exist_ok=True)

    def make_step(shell_line, time_fraction):
        return script_globals["Step"](
            lambda check, seconds: [script_globals["Command"](["sh", "-c", shell_line])], time_fraction
        )

    script_globals["STEPS"].update(hangs=make_step("echo so far; sleep 600", 0.02), passes=make_step("true", 1))
    start_time = time.monotonic()
    assert not script_globals["run_steps"](
        script_globals["GpuCheck"](tmp_path, False, []), ["hangs", "passes"], seconds=60
    )
    assert time.monotonic() - start_time < 60
    assert re.fullmatch(
        r"hangs: TIMED OUT after \d+ s\npasses: passed after \d+ s\n", (tmp_path / "summary.txt").read_text()
    )
    assert "\nso far\n" in (tmp_path / "log.txt").read_text()


def test_table_steps_share_one_command_that_gets_their_options_and_needs_no_build(tmp_path, monkeypatch):
    main = runpy.run_path(str(SCRIPTS_DIRECTORY / "gpu_check.py"))["main"]
    commands = []
    monkeypatch.setitem(main.__globals__, "run_command", lambda command, *_, **__: commands.append(command) or "passed")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    options = ["--steps", "configs", "layer", "--commit", "abc", "--sample-seconds", "0.002"]
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", str(tmp_path), *options])
    assert main() == 0
    (command,) = commands
    assert command.argv[1:5] == [SCRIPTS_DIRECTORY.parent / "benchmarks/tables.py", tmp_path, "configs", "layer"]
    assert command.argv[-2:] == ["--commit=abc", "--sample-seconds=0.002"]
