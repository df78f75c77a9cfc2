"""Build configuration and error messages with mocked compilers, GPUs, drivers and C libraries."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxgemm
from jaxgemm._backends import selection
from jaxgemm._backends.ffi import driver, library

ROOT = Path(__file__).parents[1]
KNOWN_TARGETS = {
    11: "sm_50 sm_61 sm_75 sm_80 sm_86",
    12: "sm_50 sm_61 sm_75 sm_80 sm_86 sm_89 sm_90",
    13: "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120",
}


def run_cmake(*arguments, **environment):
    """Returns cmake's stdout and stderr, joined into one line."""
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    process = subprocess.run(["cmake", *arguments], env=os.environ | environment, capture_output=True, text=True)
    return " ".join((process.stdout + process.stderr).split())


def run_cuda_toolchain(directory, *, nvcc=13, driver_cuda=13, gpus="", mode="AUTO", targets="", cudacxx="nvcc"):
    """Runs cmake/cuda_toolchain.cmake with mocks of nvcc and nvidia-smi."""
    mock_programs = {
        "nvcc": f'[ "$1" = --version ] && echo "tools, release {nvcc}.4" || printf "%s\\n" {KNOWN_TARGETS[nvcc]}',
        "nvidia-smi": f'[ $# = 0 ] && echo "| CUDA Version: {driver_cuda}.2 |" || printf "%s\\n" {gpus}',
    }
    for name, body in mock_programs.items():
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)
    script_path = directory / "script.cmake"
    script_path.write_text(
        "cmake_minimum_required(VERSION 3.24)\n"
        f"include({ROOT}/cmake/cuda_toolchain.cmake)\n"
        'message("targets=${CMAKE_CUDA_ARCHITECTURES}, reason=${cuda_unavailable_reason}.")\n'
    )
    environment = {
        "PATH": f"{directory}:{os.environ['PATH']}",
        "CUDACXX": str(directory / cudacxx),
        "CUDAARCHS": targets,
    }
    return run_cmake(f"-DJAXGEMM_CUDA={mode}", "-P", script_path, **environment)


@pytest.mark.parametrize(
    ("machine", "expected_output"),
    [
        ({"nvcc": 13, "driver_cuda": 13, "gpus": "9.0 9.0 12.0"}, "targets=90a;120, reason=."),
        ({"nvcc": 13, "driver_cuda": 13, "gpus": ""}, "targets=75;80;90a, reason=."),
        ({"nvcc": 12, "driver_cuda": 13, "gpus": "12.0"}, "targets=80, reason=."),
        ({"nvcc": 13, "driver_cuda": 13, "gpus": "6.1 8.6"}, "targets=86, reason=."),
        ({"nvcc": 12, "driver_cuda": 12, "gpus": "6.1"}, "reason=every GPU of the machine was older than sm_75."),
        ({"nvcc": 12, "driver_cuda": 12, "gpus": "6.1", "mode": "ON"}, "cannot be built, because every GPU"),
        ({"nvcc": 13, "driver_cuda": 12, "gpus": "8.0"}, "driver runs only CUDA 12"),
        ({"nvcc": 13, "driver_cuda": 12, "gpus": "8.0", "targets": "90"}, "targets=90a, reason=."),
    ],
)
def test_cuda_targets_match_the_gpus_and_the_driver(machine, expected_output, tmp_path):
    assert expected_output in run_cuda_toolchain(tmp_path, **machine)


@pytest.mark.parametrize(
    ("settings", "expected_output"),
    [
        ({"cudacxx": "absent"}, "absent', which is not a program. Set it to"),
        ({"cudacxx": "nvidia-smi"}, "nvidia-smi is not a working nvcc"),
        ({"nvcc": 11}, "reason=nvcc was from CUDA 11 (name one from CUDA 12.4"),
        ({"nvcc": 11, "mode": "ON"}, "cannot be built, because nvcc was from CUDA 11"),
        ({"targets": "sm_80"}, "names 'sm_80', but this nvcc builds the kernels for 75, 80, 86, 90, 100, 120."),
        ({"targets": "80,90"}, "names '80,90', but"),
        ({"targets": "80;61", "nvcc": 12}, "names '61', but"),
        ({"targets": "120", "nvcc": 12}, "names '120', but"),
        ({"targets": "80-real;90a;120f"}, "targets=80-real;90a;120f, reason=."),
    ],
)
def test_invalid_cuda_setting_is_reported(settings, expected_output, tmp_path):
    assert expected_output in run_cuda_toolchain(tmp_path, **settings)


@pytest.mark.parametrize("mode", ["AUTO", "ON"])
@pytest.mark.parametrize(
    ("setting", "expected_reason"),
    [
        ("-DCMAKE_CXX_COMPILER=NOTFOUND", "there was no C++ compiler (install"),
        ("-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON", "Python's headers were missing (Debian"),
        # CMake reads the version from these macros.
        ("-DCMAKE_CXX_FLAGS=-w -D__GNUC__=8 -D__clang_major__=8", "was too old (name version"),
    ],
    ids=["compiler", "headers", "version"],
)
def test_missing_cpu_build_dependency_is_reported(setting, expected_reason, mode, tmp_path):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    settings = [f"-DPython_EXECUTABLE={sys.executable}", f"-DJAXGEMM_CPU={mode}", "-DJAXGEMM_CUDA=OFF", setting]
    output = run_cmake("-S", ROOT, "-B", tmp_path, *settings)
    assert expected_reason in output
    assert ("Configuring done" in output) == (mode == "AUTO")


@pytest.mark.parametrize(("glibc", "versions"), [("2.9", "==13.0.*"), ("2.41", "==13.0.*"), ("2.42", ">=13.2,<14")])
def test_pypi_nvcc_version_matches_glibc(glibc, versions, monkeypatch):
    pytest.importorskip("scikit_build_core")
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", glibc))
    backend = runpy.run_path(str(ROOT / "build_backend/jaxgemm_backend.py"))
    assert backend["_get_nvcc_requirement"]().endswith(f"]{versions}")


@pytest.mark.skipif("PTXSIM" in os.environ, reason="the simulator takes CUDA's lowering rules")
def test_cuda_13_kernels_on_an_old_driver_raise_with_advice(monkeypatch):
    monkeypatch.setattr(driver, "get_cuda_major_version", lambda: 12)
    monkeypatch.setattr(library, "_record", SimpleNamespace(CUDA_MAJOR_VERSION=13))
    monkeypatch.setattr(library.CUDA, "module", object())
    selection._warn_missing_kernels.cache_clear()
    expected_message = "built with CUDA 13.*older than 580.*CUDA 12 toolkit"

    def lower_swiglu(implementation):
        function = jax.jit(lambda x: jaxgemm.swiglu(x, implementation=implementation))
        return function.trace(jnp.ones((7, 26))).lower(lowering_platforms=("cuda",))

    with pytest.raises(RuntimeError, match=expected_message):
        lower_swiglu("cuda")
    with pytest.warns(UserWarning, match=expected_message):
        assert library.find_implementation(lower_swiglu(None).as_text()) == "reference"
    selection._warn_missing_kernels.cache_clear()
