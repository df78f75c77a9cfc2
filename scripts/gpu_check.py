#!/usr/bin/env python3
"""Builds, tests, sanitizes and times jaxgemm on a machine with a GPU and no network.

  scripts/gpu_check.sh --fetch 3.12     with a network: fill wheels/ for that machine's Python
  scripts/gpu_check.sh OUT              on that machine: run every step, within 10 minutes
  scripts/gpu_check.sh OUT --steps build headline    run only these steps, with the whole time limit
  scripts/gpu_check.sh OUT --steps layer decode --commit HASH --cases qwen3    tables, on a build that is on PYTHONPATH
  scripts/gpu_check.sh OUT --rehearse   a dry run with no GPU: the simulator, tiny shapes and the installed build

The steps run in order of priority. Each may use a fraction of the remaining time. Results are written to the directory
OUT incrementally: summary.txt, log.txt, tuning.json, and the benchmark's table.md, results.json and chart.png. A hang,
a trap or a peer out of memory fails only one case. The exit status is 1 if a step fails or times out.

The steps layer, decode, dense and configs share one process, as the step "tables". They and the step peers each write
OUT/STEP.csv and add to OUT/environment.json; layer and decode also write each kernel's time to OUT/layer_kernels.csv.
They need torch (a CPU-only build for --rehearse), and take the options of benchmarks/tables.py.

It needs nvcc, compute-sanitizer, and a Python with jax for CUDA, scikit-build-core, nanobind, cmake, ninja, pytest,
pytest-xdist, hypothesis, scipy and tqdm. matplotlib is optional. It installs into build/gpu_check, which a
later run reuses.
"""

import argparse
import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
WHEEL_DIRECTORY = ROOT / "wheels"
WORK_DIRECTORY = ROOT / "build/gpu_check"
SITE_DIRECTORY = WORK_DIRECTORY / "site"
PEER_DIRECTORY = WORK_DIRECTORY / "peers"
PEER_SOURCE_DIRECTORY = WHEEL_DIRECTORY / "sources"  # packages that have no wheel of their own

# Matches the benchmark cases for training and decoding in Qwen3-30B-A3B, and for small matrices.
HEADLINE_PATTERN = (
    r"^(grouped(_transpose_lhs)?/qwen3-30b-up/.*/skewed|moe_mlp/qwen3-30b(-decode)?/.*|grouped/qwen3-30b-decode/8x.*"
    r"|bmm/tiny/.*/forward|batch_fc/few-slots/.*)/.*jit/bfloat16$"
)
FAST_PEER_PATTERN = "torch|ragged_dot|tokamax|mosaic-128x128|liger|jnp"
TABLES = ("layer", "decode", "dense", "configs")
TABLE_OPTIONS = ("commit", "cases", "candidates", "sample-seconds", "rounds", "timeout")
# With no network, the machine's Python is the only one available, so its version is not checked.
_PIP_INSTALL = (
    *(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"),
    *("--ignore-requires-python", "--no-cache-dir", "--no-compile", "--upgrade", "--target"),
)
_GRACE_SECONDS = 5  # between interrupting a command and killing it


@dataclasses.dataclass(frozen=True)
class Command:
    argv: Sequence[object]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    is_optional: bool = False  # its failure is logged, and does not fail the step


@dataclasses.dataclass(frozen=True)
class GpuCheck:
    """The settings of a run. Each public method yields one step's commands, given that step's time limit."""

    output_directory: Path
    is_dry_run: bool
    python_path: list[str]
    table_names: Sequence[str] = TABLES
    table_options: Sequence[str] = ()

    def _make_python_argv(self, *arguments: object) -> list[object]:
        simulator = [ROOT / "tools/ptxsim/run"] if self.is_dry_run else []
        return [*simulator, sys.executable, *arguments]

    def _extend_python_path(self, *directories: Path) -> dict[str, str]:
        return {"PYTHONPATH": os.pathsep.join([*self.python_path, *map(str, directories)])}

    def _make_peer_install_command(self) -> Command:
        return Command([*_PIP_INSTALL, PEER_DIRECTORY, *WHEEL_DIRECTORY.glob("peers/*.whl")], is_optional=True)

    def run_build(self, timeout_seconds: float) -> Iterator[Command]:
        yield Command(["nvidia-smi"], is_optional=True)
        yield self._make_peer_install_command()
        # CUTLASS may be installed already.
        yield Command([*_PIP_INSTALL, SITE_DIRECTORY, *WHEEL_DIRECTORY.glob("build/*.whl")], is_optional=True)

        settings = [f"-Cbuild-dir={WORK_DIRECTORY / 'cmake'}"]
        settings.append(f"-Ccmake.define.CMAKE_CUDA_RUNTIME_LIBRARY={'Shared' if self.is_dry_run else 'Static'}")
        flags = f"{os.environ.get('CUDAFLAGS', '')} -lineinfo"
        environment = {"JAXGEMM_CPU": "OFF", "JAXGEMM_CUDA": "ON", "CUDAFLAGS": flags}
        yield Command([*_PIP_INSTALL, SITE_DIRECTORY, "--verbose", *settings, ROOT], environment)

    def run_smoke_test(self, timeout_seconds: float) -> Iterator[Command]:
        yield Command(self._make_python_argv(ROOT / "benchmarks/smoke.py", "--timeout", 120 if self.is_dry_run else 25))

    def _make_benchmark_command(self, timeout_seconds: float, pattern: str) -> Command:
        timeout = 120 if self.is_dry_run else 40
        budget = 0.75 * timeout_seconds  # the remaining time is for the last case and the chart
        options = [
            "--peers",
            FAST_PEER_PATTERN,
            "--output",
            self.output_directory,
            "--resume",
            "--budget",
            budget,
            "--timeout",
            timeout,
        ]
        if self.is_dry_run:
            options += ["--tiny", "--duration", 0]
        environment = self._extend_python_path(PEER_DIRECTORY) | {
            "LIGER_FUSED_MOE_AUTOTUNE": "0"
        }  # autotuning takes minutes
        return Command(self._make_python_argv(ROOT / "benchmarks/run.py", pattern, *options), environment)

    def time_headline_cases(self, timeout_seconds: float) -> Iterator[Command]:
        yield self._make_benchmark_command(timeout_seconds, HEADLINE_PATTERN)

    def _make_tables_command(self, names: Sequence[str], timeout_seconds: float, *peer_directories: Path) -> Command:
        options: list[object] = ["--budget", round(0.95 * timeout_seconds)]  # the remaining time is for the last case
        if self.is_dry_run:
            options += ["--tiny", "--sample-seconds", 0, "--rounds", 1]
        argv = self._make_python_argv(
            ROOT / "benchmarks/tables.py", self.output_directory, *names, *options, *self.table_options
        )
        return Command(argv, self._extend_python_path(*peer_directories))

    def time_tables(self, timeout_seconds: float) -> Iterator[Command]:
        yield self._make_tables_command(self.table_names, timeout_seconds)

    def time_peers(self, timeout_seconds: float) -> Iterator[Command]:
        yield self._make_peer_install_command()
        yield self._make_tables_command(["peers"], timeout_seconds, PEER_DIRECTORY, PEER_SOURCE_DIRECTORY)

    def _make_pytest_command(self, markers: str, *, test_timeout: int, dry_run_test_count: int) -> Command:
        # Each worker has its own CUDA context, and the GPU time-slices them.
        worker_count = 1 if self.is_dry_run else min(os.cpu_count() or 1, 12)
        options: list[object] = ["-m", markers, "--require-kernels", "-v", "--tb=short", "-p", "no:cacheprovider"]
        options += ["-p", "gpu_isolation", "-n", worker_count, "--max-worker-restart", 1000]
        options += [f"--test-timeout={test_timeout}"]
        if self.is_dry_run:
            options += [f"--max-tests={dry_run_test_count}"]
        environment = self._extend_python_path(ROOT / "scripts/pytest_plugins")
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        # Some tests compare with the reference, and XLA would tune each of its many GEMMs.
        environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
        return Command(self._make_python_argv("-m", "pytest", ROOT / "tests", *options), environment)

    def run_tests(self, timeout_seconds: float) -> Iterator[Command]:
        yield self._make_pytest_command(
            "kernels and not slow and not accelerator", test_timeout=90, dry_run_test_count=6
        )

    def run_sanitizer(self, timeout_seconds: float) -> Iterator[Command]:
        test_command = self._make_pytest_command("kernels and sanitize", test_timeout=90, dry_run_test_count=3)
        if self.is_dry_run:
            yield test_command  # the simulator checks every access itself
            return
        sanitizer_arguments = ["compute-sanitizer", "--error-exitcode", 1, "--target-processes", "all"]
        sanitizer_arguments += ["--kernel-name", "kns=jaxgemm"]
        sanitizer_arguments += ["--report-api-errors", "no"]  # XLA makes calls that it expects to fail
        # Inside XLA's memory pool, an access out of bounds would look valid.
        yield Command(
            [*sanitizer_arguments, *test_command.argv],
            test_command.environment | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
        )

    def time_layer_variants(self, timeout_seconds: float) -> Iterator[Command]:
        options = ["--tiny", "--duration", 0] if self.is_dry_run else []
        yield Command(
            self._make_python_argv(ROOT / "benchmarks/layer.py", "quantized", "forms", "--rounds", 3, *options)
        )

    def run_tuning(self, timeout_seconds: float) -> Iterator[Command]:
        shapes = (
            ["--moe-mlp", 8, 4, 2, 64, 64] if self.is_dry_run else ["--model", "qwen3-30b-a3b", "--tokens", 8, 16384]
        )
        yield Command(self._make_python_argv("-m", "jaxgemm", "tune", self.output_directory / "tuning.json", *shapes))

    def run_large_tests(self, timeout_seconds: float) -> Iterator[Command]:
        markers = "kernels and accelerator" if self.is_dry_run else "kernels and (slow or accelerator)"
        yield self._make_pytest_command(markers, test_timeout=120, dry_run_test_count=1)  # it is skipped in a dry run

    def run_benchmark(self, timeout_seconds: float) -> Iterator[Command]:
        yield self._make_benchmark_command(
            timeout_seconds, "^(swiglu/joined|gemm/square)/.*/forward/jit" if self.is_dry_run else ""
        )


class Step(NamedTuple):
    list_commands: Callable[[GpuCheck, float], Iterator[Command]]
    time_fraction: float  # the step's time limit, as a fraction of the time that remains when it starts
    is_prerequisite: bool = False  # if the step fails, the later steps are skipped


# A step may use most of the remaining time, since later steps have lower priority.
# The last selected step gets all of the remaining time.
STEPS = {
    "build": Step(GpuCheck.run_build, 1, is_prerequisite=True),
    "smoke": Step(GpuCheck.run_smoke_test, 0.25),
    "headline": Step(GpuCheck.time_headline_cases, 0.45),
    "tests": Step(GpuCheck.run_tests, 0.7),
    "sanitizer": Step(GpuCheck.run_sanitizer, 0.8),
    "tables": Step(GpuCheck.time_tables, 0.7),
    "peers": Step(GpuCheck.time_peers, 0.5),
    "forms": Step(GpuCheck.time_layer_variants, 0.5),
    "tune": Step(GpuCheck.run_tuning, 0.5),
    "large_tests": Step(GpuCheck.run_large_tests, 0.5),
    "benchmark": Step(GpuCheck.run_benchmark, 1),
}


def _stop_process_group(process: subprocess.Popen[bytes]) -> None:
    """Stops the process group, since a child would keep its GPU memory. SIGINT lets pytest print a summary first."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(_GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_command(command: Command, python_path: Sequence[str], log_path: Path, deadline: float) -> str:
    """Runs `command` until `deadline`, logs to `log_path`, and returns "passed", "FAILED" or "TIMED OUT"."""
    argv = list(map(str, command.argv))
    environment = {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(python_path)} | command.environment
    with log_path.open("a") as output:
        print(f"$ {shlex.join(argv)}", file=output, flush=True)
        try:
            # In the checkout, the source directory would shadow the installed Python code.
            process = subprocess.Popen(
                argv,
                cwd=WORK_DIRECTORY,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        except OSError as error:
            print(error, file=output)
            return "FAILED"
    try:
        return "passed" if process.wait(max(deadline - time.monotonic(), 0)) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        return "TIMED OUT"
    finally:
        _stop_process_group(process)


def run_step(check: GpuCheck, name: str, timeout_seconds: float) -> bool:
    log_path = check.output_directory / "log.txt"
    start = time.monotonic()
    print(f"== {name}, for up to {timeout_seconds:.0f} s", flush=True)
    with log_path.open("a") as output:
        print(f"\n== {name}", file=output)
        log_start = output.tell()

    status = "passed"
    for command in STEPS[name].list_commands(check, timeout_seconds):
        command_status = run_command(command, check.python_path, log_path, deadline=start + timeout_seconds)
        if not command.is_optional:
            status = command_status
        if status != "passed":
            break

    step_output = log_path.read_bytes()[log_start:].decode(errors="replace")
    print(*(line[:160] for line in step_output.splitlines()[-8:]), sep="\n", flush=True)
    with (check.output_directory / "summary.txt").open("a") as summary:
        print(f"{name}: {status} after {time.monotonic() - start:.0f} s", file=summary)
    return status == "passed"


def run_steps(check: GpuCheck, step_names: Sequence[str], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    all_passed = True
    for name in step_names:
        step = STEPS[name]
        time_fraction = 1 if name == step_names[-1] else step.time_fraction
        passed = run_step(check, name, time_fraction * max(deadline - time.monotonic() - _GRACE_SECONDS, 0))
        all_passed &= passed
        if step.is_prerequisite and not passed:
            break
    print(f"== summary\n{(check.output_directory / 'summary.txt').read_text()}", end="")
    return all_passed


def fetch_wheels(python_version: str) -> None:
    download_argv = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--python-version", python_version]
    download_argv += ["--platform", "manylinux_2_28_x86_64", "--platform", "manylinux2014_x86_64"]
    (cutlass_requirement,) = re.findall(
        r"nvidia-cutlass==[\d.]+", (ROOT / "build_backend/jaxgemm_backend.py").read_text()
    )
    # 0.0.14 is the last Tokamax version whose Triton back end needs no jax-triton.
    peer_requirements = ["tokamax==0.0.14", "typeguard==2.13.3", "qwix", "einshape", "immutabledict", "tensorboardx"]
    peer_requirements += [
        "liger-kernel",
        "sgl-deep-gemm==0.1.4.post1",
        "apache-tvm-ffi==0.1.11",
        "humming-kernels==0.1.22",
    ]
    for stale_wheel in WHEEL_DIRECTORY.glob("*/*.whl"):
        stale_wheel.unlink()
    # Their other requirements are large, and come with jax, flax and torch.
    subprocess.run([*download_argv, "-d", WHEEL_DIRECTORY / "build", "--no-deps", cutlass_requirement], check=True)
    subprocess.run([*download_argv, "-d", WHEEL_DIRECTORY / "peers", "--no-deps", *peer_requirements], check=True)
    subprocess.run([*download_argv, "-d", WHEEL_DIRECTORY / "peers", "pydantic"], check=True)
    # OpenAI's triton_kernels is published only inside vLLM's wheel, of 280 MB. PyPI's triton-kernels is unrelated.
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([*download_argv, "-d", directory, "--no-deps", "vllm==0.24.0"], check=True)
        (wheel,) = Path(directory).glob("*.whl")
        package = "vllm/third_party/triton_kernels/"
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(directory, [name for name in archive.namelist() if name.startswith(package)])
        shutil.copytree(Path(directory, package), PEER_SOURCE_DIRECTORY / "triton_kernels", dirs_exist_ok=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument(
        "out", nargs="?", type=Path, metavar="OUT", help="the output directory; a second run adds to it"
    )
    action.add_argument("--fetch", metavar="PYTHON_VERSION")
    choices = [*STEPS, *TABLES]
    parser.add_argument("--steps", nargs="+", choices=choices, metavar="STEP", help=f"from: {' '.join(choices)}")
    parser.add_argument("--seconds", type=float, help="for all steps together (default: 570, or 3000 with --rehearse)")
    parser.add_argument("--rehearse", action="store_true", help="a dry run; it builds only if --steps has build")
    for name in TABLE_OPTIONS:
        parser.add_argument(f"--{name}", dest=name, help="as for benchmarks/tables.py")
    options = parser.parse_args()
    if options.fetch:
        fetch_wheels(options.fetch)
        return 0

    default_steps = [name for name in STEPS if name != "build" or not options.rehearse]
    selected_steps = options.steps or default_steps
    table_names = TABLES if "tables" in selected_steps else [name for name in selected_steps if name in TABLES]
    table_options = [f"--{name}={value}" for name in TABLE_OPTIONS if (value := getattr(options, name)) is not None]
    step_names = [name for name in STEPS if name in selected_steps or (name == "tables" and table_names)]
    python_path = [str(Path(entry).resolve()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if "build" in step_names or not options.rehearse:
        python_path.insert(0, str(SITE_DIRECTORY))
    check = GpuCheck(options.out.resolve(), options.rehearse, python_path, table_names, table_options)
    check.output_directory.mkdir(parents=True, exist_ok=True)
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running command is stopped too
    return 0 if run_steps(check, step_names, options.seconds or (3000 if options.rehearse else 570)) else 1


if __name__ == "__main__":
    sys.exit(main())
