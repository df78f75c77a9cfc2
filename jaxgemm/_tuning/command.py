"""Implements the command `python -m jaxgemm tune`."""

import argparse
import contextlib
import importlib.metadata
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax

from .._backends.ffi.library import LIBRARIES
from . import tuning_file
from .device import get_default_device, get_default_implementation, get_device_kind, is_out_of_memory
from .models import MODELS
from .quantization import SCALE_DTYPES, VALUE_DTYPES, ZERO_POINT_DTYPES, Quantization
from .trial import make_trials, validate_workload
from .tuner import Tuner
from .values import TOLERANCES
from .workloads import OPS, CallOptions, Workload, make_model_workload

SUMMARY = "Times every kernel that can compute the given shapes on this device, and saves the fastest to a file."
_MAX_SIZE = 2**31 - 1  # group sizes, expert ids and the kernels' indices are int32


class UsageError(Exception):
    """An error in the command line, or in the file that it names."""


def _parse_size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"a size must be a positive integer, got {text!r}")
    if int(text) > _MAX_SIZE:
        raise argparse.ArgumentTypeError(f"a size must be at most {_MAX_SIZE}, got {text}")
    return int(text)


def _parse_block_length(text: str) -> int:
    return _MAX_SIZE if text == "all" else _parse_size(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the JSON file to update; its other shapes and devices are kept")

    add_argument = parser.add_argument_group("what to tune", "An op's option may be given several times.").add_argument
    add_argument("--model", choices=MODELS, help="tune this model's moe_mlp")
    add_argument(
        "--tokens",
        type=_parse_size,
        nargs="+",
        metavar="COUNT",
        help="for --model: the tokens in a call, on one device",
    )
    for op, (_, dims) in OPS.items():
        add_argument(
            f"--{op.replace('_', '-')}", type=_parse_size, nargs=len(dims), metavar=dims, action="append", default=[]
        )
    add_argument("--gradients", action="store_true", help="also tune the GEMMs of the backward pass")

    add_argument = parser.add_argument_group("how the program calls the ops").add_argument
    add_argument("--dtype", choices=TOLERANCES, default="bfloat16", help="the operands' type (default: %(default)s)")
    weights_help = "the dtype of the weights and biases (default: --dtype). Quantised weights' biases have --dtype."
    add_argument("--weights-dtype", choices=[*TOLERANCES, *VALUE_DTYPES], help=weights_help)
    add_argument("--transpose-weights", action="store_true", help="weights are [..., N, K], in all ops but batch_fc")
    add_argument("--bias", action="store_true", help="grouped_matmul, moe_mlp and batch_fc add biases")
    add_argument("--highest-precision", action="store_true", help="as with precision='highest'")
    routings = "balanced", "skewed", "hot", "sparse"
    add_argument(
        "--routing", choices=routings, default="balanced", help="the distribution of rows (default: %(default)s)"
    )

    add_argument = parser.add_argument_group("for a quantised --weights-dtype").add_argument
    block_help = "a block's lengths along K and N, however the weights are stored; 'all' is the whole axis"
    add_argument("--block", type=_parse_block_length, nargs=2, metavar=("K", "N"), help=block_help)
    add_argument("--scales-dtype", choices=SCALE_DTYPES, help="default: as jaxgemm.quantize gives")
    add_argument("--zero-points-dtype", choices=ZERO_POINT_DTYPES, help="default: as jaxgemm.quantize gives")


def _make_call_options(options: argparse.Namespace) -> CallOptions:
    weights_dtype = options.weights_dtype or options.dtype
    call_options = CallOptions(options.dtype, weights_dtype, options.transpose_weights, options.bias, options.routing)
    if weights_dtype not in VALUE_DTYPES:
        if options.block or options.scales_dtype or options.zero_points_dtype:
            raise ValueError(
                "--block, --scales-dtype and --zero-points-dtype need a --weights-dtype among "
                f"{', '.join(VALUE_DTYPES)}, got {weights_dtype}"
            )
        return call_options
    if options.block is None:
        raise ValueError(f"--weights-dtype {weights_dtype} needs --block K N, as in: --block 128 1")
    quantization = Quantization(weights_dtype, tuple(options.block), options.scales_dtype, options.zero_points_dtype)
    return call_options._replace(weights_dtype=options.dtype, quantization=quantization)


def _make_workloads(options: argparse.Namespace) -> list[Workload]:
    if (options.model is None) != (options.tokens is None):
        raise ValueError("--model and --tokens must be given together, as in: --model qwen3-30b-a3b --tokens 1 4096")
    call_options = _make_call_options(options)
    workloads = [
        make_model_workload(call_options, token_count, MODELS[options.model]) for token_count in options.tokens or ()
    ]
    for op, (make_workload, _) in OPS.items():
        workloads += [make_workload(call_options, *dims) for dims in getattr(options, op)]
    if not workloads:
        raise ValueError("there is nothing to tune: give --model, or an op's sizes, as in: --bmm 8 512 512 512")
    return workloads


def _get_implementation_to_tune() -> str:
    implementation = get_default_implementation()
    if implementation not in LIBRARIES:
        raise ValueError("there are no kernels to tune on this device. `python -m jaxgemm` says why.")
    return implementation


def _check_tuning_file(path: Path, implementation: str) -> None:
    """Raises ValueError if `path` cannot be updated, before anything is timed. It does not modify the file."""
    try:
        tuning_file.require_writable(path)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
    previous_tuning = (
        tuning_file.read_tuning(path).get(get_device_kind(get_default_device())) if path.exists() else None
    )
    if previous_tuning and (previous_tuning.implementation, previous_tuning.jaxgemm_version) != (
        implementation,
        _get_version(),
    ):
        print(
            f"The first result will replace this device's {len(previous_tuning.configs)} tuned configs in {path}, "
            f"which are for the {previous_tuning.implementation} kernels of jaxgemm {previous_tuning.jaxgemm_version}."
        )


def _get_version() -> str:
    return importlib.metadata.version("jaxgemm")


def _prepare_run(options: argparse.Namespace) -> tuple[list[Workload], str]:
    """Returns the workloads and the implementation. Raises UsageError for errors detectable before allocation."""
    try:
        workloads = _make_workloads(options)
        implementation = _get_implementation_to_tune()
        for workload in workloads:
            validate_workload(workload, options.gradients)
        _check_tuning_file(options.file, implementation)
    except (TypeError, ValueError) as error:
        raise UsageError(error) from None
    return workloads, implementation


def _tune_workloads(workloads: Sequence[Workload], implementation: str, options: argparse.Namespace) -> int:
    """Saves each result as soon as it is known. Returns the number of candidates that failed."""
    device_kind = get_device_kind(get_default_device())
    print(f"Tuning the {implementation} kernels on {device_kind}", flush=True)
    tuner = Tuner(
        on_result=partial(tuning_file.update_tuning, options.file, device_kind, implementation, _get_version())
    )
    precision_context = (
        jax.default_matmul_precision("highest") if options.highest_precision else contextlib.nullcontext()
    )
    with precision_context:
        for index, workload in enumerate(workloads, 1):
            print(f"\n[{index}/{len(workloads)}] {workload.name}", flush=True)
            for trial in make_trials(workload, options.gradients):
                tuner.tune_trial(trial)
    if tuner.results:
        config_count = len(tuning_file.read_tuning(options.file)[device_kind].configs)
        print(f"\nTuned configs for this device in {options.file}: {config_count}")
        print(f"To use them: with jaxgemm.use_tuning({str(options.file)!r}): ...")
    return tuner.failure_count


def run_command(options: argparse.Namespace) -> int:
    file_status = f"{options.file} has every completed result, and is otherwise unchanged."
    try:
        workloads, implementation = _prepare_run(options)
        failure_count = _tune_workloads(workloads, implementation, options)
    except KeyboardInterrupt:
        print(f"\nInterrupted. {file_status}", file=sys.stderr)
        return 128 + signal.SIGINT
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print(f"\nOut of memory: {error}\n{file_status}", file=sys.stderr)
        return 1
    if failure_count:
        print(f"Candidates that FAILED, and were excluded: {failure_count}. That is a bug in jaxgemm.")
    return 1 if failure_count else 0
