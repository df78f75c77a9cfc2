"""Times a Granite MoE model on the CPU: examples/granite.py in each variant, against transformers and llama.cpp."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from arguments import parse_positive_int
from formatting import format_table

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
EXAMPLES_DIRECTORY = BENCHMARKS_DIRECTORY.parent / "examples"

# The options of each variant of examples/granite.py, keyed by its name in the table.
JAXGEMM_VARIANTS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "unrolled": {"unroll": True},
    "int8": {"weights": "int8"},
    "int4": {"weights": "int4"},
}
# The variant that a GGUF file is compared with, keyed by the type that llama-bench reports. The default is bf16.
VARIANT_BY_GGUF_TYPE = {"Q8_0": "int8", "Q4_0": "int4"}


class Rates(NamedTuple):
    """A candidate's prefill and decode rates in tokens per second, from its fastest repetition."""

    version: str
    prefill: float
    decode: float
    compared_variant: str = "bf16"  # the jaxgemm variant that it is compared with


def _parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_argument = parser.add_argument
    add_argument("--model", type=Path, help="a checkpoint's directory; without one, the example's model is downloaded")
    add_argument("--prefill", type=parse_positive_int, default=256, help="tokens in the prompt")
    add_argument("--decode", type=parse_positive_int, default=32, help="tokens to decode after it")
    add_argument("--repeats", type=parse_positive_int, default=3, help="timed runs; the fastest is reported")
    add_argument("--implementation", choices=["reference", "cpu"], help="jaxgemm's implementation")
    add_argument(
        "--forms", nargs="+", choices=JAXGEMM_VARIANTS, default=list(JAXGEMM_VARIANTS), help="jaxgemm's variants"
    )
    add_argument("--transformers-python", default=sys.executable, help="an interpreter that has torch and transformers")
    add_argument("--no-transformers", action="store_true", help="skip transformers")
    add_argument("--llama-bench", type=Path, help="the path of llama.cpp's llama-bench")
    add_argument("--gguf", type=Path, nargs="+", help="the same model, converted for llama.cpp: in BF16, Q8_0 and Q4_0")
    options = parser.parse_args(arguments)
    if bool(options.llama_bench) != bool(options.gguf):
        parser.error("--llama-bench and --gguf must be given together")
    return options


def _run_command(*command: object) -> str:
    arguments = [str(argument) for argument in command]
    python_path = os.pathsep.join(filter(None, [str(EXAMPLES_DIRECTORY), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": python_path}
    try:
        return subprocess.run(arguments, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"`{shlex.join(arguments)}` failed: {error}")


def _time_in_python(python: str, candidate: str, directory: Path, options: argparse.Namespace, **variant: Any) -> Rates:
    job = {
        "candidate": candidate,
        "directory": str(directory),
        "prefill": options.prefill,
        "decode": options.decode,
        "repeats": options.repeats,
        "implementation": options.implementation,
    }
    output = _run_command(python, BENCHMARKS_DIRECTORY / "model_worker.py", json.dumps(job | variant))
    return Rates(**json.loads(output.splitlines()[-1]))


def _time_llama_cpp(gguf: Path, options: argparse.Namespace) -> tuple[str, Rates]:
    """Returns the file's quantisation type and its rates."""
    # llama.cpp gets as many cores as the other candidates use.
    thread_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    command = [options.llama_bench, "-m", gguf, "-t", thread_count, "-ngl", 0, "-r", options.repeats, "-o", "json"]
    (prefill,) = json.loads(_run_command(*command, "-p", options.prefill, "-n", 0))
    # Without -d, llama-bench would decode from an empty cache, while the other candidates decode after the prompt.
    (decode,) = json.loads(_run_command(*command, "-p", 0, "-n", options.decode, "-d", options.prefill))
    _, _, gguf_type = prefill["model_type"].split(maxsplit=2)  # after the architecture and the size
    compared_variant = VARIANT_BY_GGUF_TYPE.get(gguf_type, "bf16")
    return gguf_type, Rates(
        prefill["build_commit"], max(prefill["samples_ts"]), max(decode["samples_ts"]), compared_variant
    )


def _download_model() -> Path:
    sys.path.insert(0, str(EXAMPLES_DIRECTORY))
    import granite_checkpoint

    return granite_checkpoint.download()


def _print_table(results: dict[str, Rates], options: argparse.Namespace) -> None:
    print("Tokens per second. A ratio is the rate of the jaxgemm variant in the last column over the row's.\n")
    phases = [f"prefill of {options.prefill}", "ratio", f"decode of {options.decode}", "ratio"]
    body = []
    for name, rates in results.items():
        jaxgemm_rates = results.get(f"jaxgemm {rates.compared_variant}")
        prefill = f"{rates.prefill:.1f}", f"{jaxgemm_rates.prefill / rates.prefill:.2f}x" if jaxgemm_rates else ""
        decode = f"{rates.decode:.1f}", f"{jaxgemm_rates.decode / rates.decode:.2f}x" if jaxgemm_rates else ""
        body.append([name, rates.version, *prefill, *decode, rates.compared_variant])
    print(format_table(["candidate", "version", *phases, "compared with"], body))


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse_options(arguments)
    directory = options.model or _download_model()
    results = {}
    for variant in options.forms:
        results[f"jaxgemm {variant}"] = _time_in_python(
            sys.executable, "jaxgemm", directory, options, **JAXGEMM_VARIANTS[variant]
        )
    for gguf in options.gguf or []:
        gguf_type, rates = _time_llama_cpp(gguf, options)
        results[f"llama.cpp {gguf_type}"] = rates
    if not options.no_transformers:
        results["transformers"] = _time_in_python(options.transformers_python, "transformers", directory, options)
    _print_table(results, options)


if __name__ == "__main__":
    main()
