"""Streams a mixture-of-experts language model's answer to a prompt, and prints its speed. Needs the generate extra.

python examples/generate.py "Why is the sky blue?"
python examples/generate.py "Why is the sky blue?" --weights int4
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import granite
import granite_checkpoint as checkpoint


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument("prompt", nargs="?", default="What is a mixture of experts? Answer in three sentences.")
    add_argument(
        "--model", type=Path, help=f"a checkpoint's directory (default: download {checkpoint.DEFAULT_MODEL}, 2.7 GB)"
    )
    add_argument("--max-tokens", type=int, default=200, help="the longest answer (default: %(default)s)")
    add_argument(
        "--weights", choices=checkpoint.FORMATS, default="bf16", help="as stored, or quantised while they are loaded"
    )
    add_argument("--unroll", action="store_true", help="unroll the loop over the layers")
    add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="the dtype of the activations")
    add_argument("--implementation", choices=["reference", "cpu", "cuda"], help="(default: the device's kernels)")
    options = parser.parse_args(arguments)
    if options.max_tokens < 1:
        parser.error(f"--max-tokens must be at least 1, got {options.max_tokens}")
    return options


def stream_tokens(tokens: Iterator[int], tokenizer: Any, end_tokens: Sequence[int]) -> list[float]:
    """Prints each token when it is generated, and returns each token's latency in seconds."""
    generated_tokens = []
    printed_text = ""
    token_seconds = []
    start = time.perf_counter()
    for token in tokens:
        token_seconds.append(time.perf_counter() - start)
        if token in end_tokens:
            break
        generated_tokens.append(token)
        # A character may span tokens, and decodes to the replacement character until its last byte is generated.
        text = tokenizer.decode(generated_tokens).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[len(printed_text) :], end="", flush=True)
        printed_text = text
        start = time.perf_counter()
    print()
    return token_seconds


def print_rate(phase: str, token_count: int, seconds: float) -> None:
    print(f"{phase}: {token_count} tokens, {token_count / seconds:.1f} tokens per second")


def run_generation(directory: Path, options: argparse.Namespace) -> None:
    config = checkpoint.load_config(directory)
    tokenizer = checkpoint.load_tokenizer(directory)
    prompt = tokenizer.encode(checkpoint.chat_prompt(directory, options.prompt), add_special_tokens=False).ids
    if len(prompt) + options.max_tokens > config.max_position_embeddings:
        sys.exit(
            f"The prompt's {len(prompt)} tokens and --max-tokens {options.max_tokens} "
            f"exceed the model's {config.max_position_embeddings} positions."
        )

    print("Loading and compiling...", file=sys.stderr)
    weights = checkpoint.load_weights(directory, config, options.weights)
    model = granite.Model(config, options.dtype, options.implementation, options.unroll)
    granite.warm_up(model, weights, prompt, options.max_tokens)

    tokens = granite.greedy_tokens(model, weights, prompt, options.max_tokens)
    prefill_seconds, *step_seconds = stream_tokens(tokens, tokenizer, config.eos_token_ids)
    print()
    print_rate("Prefill", len(prompt), prefill_seconds)
    if step_seconds:
        print_rate("Decode", len(step_seconds), sum(step_seconds))


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    try:
        run_generation(options.model or checkpoint.download(), options)
    except checkpoint.CheckpointError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
