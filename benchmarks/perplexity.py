"""Computes the perplexity of examples/granite.py on a text, for each weight format.

It scores the tokens that `llama-perplexity -f TEXT -c 512 --chunks 8` does: the second half of each window.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax import Array

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import granite
import granite_checkpoint as checkpoint


@partial(jax.jit, static_argnums=0)
def _compute_mean_loss(model: granite.Model, weights: granite.Weights, window: Array) -> Array:
    first_scored_index = len(window) // 2
    x, _ = model.compute_hidden_states(weights, model.empty_cache(len(window)), window, 0)
    log_probabilities = jax.nn.log_softmax(model.compute_logits(weights, x[first_scored_index:-1]))
    labels = window[first_scored_index + 1 :]
    return -log_probabilities[np.arange(len(labels)), labels].mean()


def compute_perplexity(model: granite.Model, weights: granite.Weights, windows: np.ndarray) -> float:
    return math.exp(np.mean([float(_compute_mean_loss(model, weights, window)) for window in windows]))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_argument = parser.add_argument
    add_argument("text", type=Path, help="a file in UTF-8")
    add_argument("--model", type=Path, help="a checkpoint's directory; without one, the example's model is downloaded")
    add_argument(
        "--weights", nargs="+", choices=checkpoint.FORMATS, default=list(checkpoint.FORMATS), help="the formats"
    )
    add_argument("--window", type=int, default=512, help="tokens in each window")
    add_argument("--windows", type=int, default=8, help="the number of windows, from the start of the text")
    options = parser.parse_args(arguments)
    if options.window < 3 or options.windows < 1:
        parser.error(f"expected --window >= 3 and --windows >= 1, got {options.window} and {options.windows}")

    directory = options.model or checkpoint.download()
    text = options.text.read_text(encoding="utf-8")
    tokens = checkpoint.load_tokenizer(directory).encode(text, add_special_tokens=False).ids
    required_token_count = options.windows * options.window
    if len(tokens) < required_token_count:
        parser.error(f"the windows need {required_token_count} tokens, and {options.text} has {len(tokens)}")
    windows = np.asarray(tokens[:required_token_count], np.int32).reshape(options.windows, options.window)

    model = granite.Model(checkpoint.load_config(directory))
    for name in options.weights:
        print(
            f"{name}: {compute_perplexity(model, checkpoint.load_weights(directory, model.config, name), windows):.3f}"
        )


if __name__ == "__main__":
    main()
