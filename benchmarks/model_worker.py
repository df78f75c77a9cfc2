"""Times one of model.py's candidates, and prints the rates as JSON. It imports only what that candidate needs."""

import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple


class Job(NamedTuple):
    candidate: str
    directory: str
    prefill: int
    decode: int
    repeats: int
    implementation: str | None
    weights: str = "bf16"
    unroll: bool = False


# Each call starts from an empty cache, and yields the token after the prompt and then one for each decoding step.
GenerateFunction = Callable[[], Iterator[int]]


def _load_jaxgemm_model(job: Job, prompt: list[int]) -> tuple[str, GenerateFunction]:
    import granite
    import granite_checkpoint
    import jax

    config = granite_checkpoint.load_config(Path(job.directory))
    weights = granite_checkpoint.load_weights(Path(job.directory), config, job.weights)
    model = granite.Model(config, "bfloat16", job.implementation, job.unroll)
    return f"jax {jax.__version__}", lambda: granite.greedy_tokens(model, weights, prompt, 1 + job.decode)


def _load_transformers_model(job: Job, prompt: list[int]) -> tuple[str, GenerateFunction]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(job.directory, dtype=torch.bfloat16)

    @torch.inference_mode()
    def generate_tokens() -> Iterator[int]:
        cache = transformers.DynamicCache(config=model.config)
        tokens = torch.tensor([prompt])
        for _ in range(1 + job.decode):
            # `cache` is positional: its keyword differs between transformers 5.x releases, which ignore unknown ones.
            logits = model(tokens, None, None, cache, logits_to_keep=1).logits
            tokens = logits.argmax(-1)
            yield int(tokens)

    return transformers.__version__, generate_tokens


def _time_generation(tokens: Iterator[int]) -> tuple[float, float]:
    """Returns the seconds of the prefill, and of all decoding steps together."""
    start = time.perf_counter()
    next(tokens)
    prefill_end = time.perf_counter()
    list(tokens)
    return prefill_end - start, time.perf_counter() - prefill_end


def main(job: Job) -> None:
    # The prompt is random tokens, as in llama-bench.
    vocabulary_size = json.loads(Path(job.directory, "config.json").read_bytes())["vocab_size"]
    prompt = random.Random(0).choices(range(vocabulary_size), k=job.prefill)
    load_model = {"jaxgemm": _load_jaxgemm_model, "transformers": _load_transformers_model}[job.candidate]
    version, generate_tokens = load_model(job, prompt)
    _time_generation(generate_tokens())  # compiles, and maps the weights
    prefill_seconds, decode_seconds = zip(
        *(_time_generation(generate_tokens()) for _ in range(job.repeats)), strict=True
    )
    print(
        json.dumps(
            {
                "version": version,
                "prefill": job.prefill / min(prefill_seconds),
                "decode": job.decode / min(decode_seconds),
            }
        )
    )


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
