"""examples/generate.py and its model, on a tiny random Granite model in Hugging Face's checkpoint layout."""

import dataclasses
import importlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from checks import assert_close, make_normal

from jaxgemm import Quantized

for package in ("huggingface_hub", "jinja2", "tokenizers"):
    pytest.importorskip(package)
safetensors = pytest.importorskip("safetensors.flax")

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1] / "examples")
    generate = importlib.import_module("generate")
granite = generate.granite
checkpoint = generate.checkpoint

BENCHMARKS_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
WORDS = ["<end>", "<user>", "<assistant>", *(f"w{index}" for index in range(3, 67))]
TEMPLATE = "<user> {{ messages[0]['content'] }}{% if add_generation_prompt %} <assistant>{% endif %}"
PROMPT = [1, 9, 33, 66, 9, 20, 2]
MESSAGE = "w9 w33 w66 w9 w20"
CONFIG = {
    "model_type": "granitemoe",
    "hidden_act": "silu",
    "attention_bias": False,
    "tie_word_embeddings": True,
    "hidden_size": 48,
    "intermediate_size": 16,
    "vocab_size": len(WORDS),
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.8,
    "logits_scaling": 2.0,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100.0,
    "eos_token_id": 0,
}
LAYER_SHAPES = {
    "input_layernorm": (48,),
    "self_attn.q_proj": (48, 48),
    "self_attn.k_proj": (16, 48),
    "self_attn.v_proj": (16, 48),
    "self_attn.o_proj": (48, 48),
    "post_attention_layernorm": (48,),
    "block_sparse_moe.router.layer": (5, 48),
    "block_sparse_moe.input_linear": (5, 32, 48),
    "block_sparse_moe.output_linear": (5, 48, 16),
}


def write_config(model_directory, **overrides):
    (model_directory / "config.json").write_text(json.dumps(CONFIG | overrides))


@pytest.fixture(autouse=True)
def use_highest_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def model_directory(tmp_path):
    shapes = {"embed_tokens": (len(WORDS), 48), "norm": (48,)}
    for index in range(CONFIG["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in LAYER_SHAPES.items()}
    tensors = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        scale = 1.0 if len(shape) == 1 else shape[-1] ** -0.5
        tensors[f"model.{name}.weight"] = make_normal(seed, shape, jax.numpy.bfloat16, scale)
    safetensors.save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})

    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<end>"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    write_config(tmp_path)
    return tmp_path


def load_model(model_directory, dtype, implementation, weight_format="bf16"):
    config = checkpoint.load_config(model_directory)
    return granite.Model(config, dtype, implementation), checkpoint.load_weights(model_directory, config, weight_format)


def compute_next_logits(model, weights, *chunks):
    cache = model.empty_cache(16)
    start_position = 0
    for chunk in chunks:
        logits, cache = model.forward(weights, cache, np.asarray(chunk, np.int32), start_position)
        start_position += len(chunk)
    return logits


@pytest.mark.parametrize(("activations", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-2)])
def test_logits_match_transformers(activations, tolerance, model_directory, implementation):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers", minversion="5")
    torch_model = transformers.AutoModelForCausalLM.from_pretrained(
        model_directory, dtype=torch.float32, experts_implementation="eager"
    )
    expected = torch_model(torch.tensor([PROMPT])).logits[0, -1].detach().numpy()
    actual = compute_next_logits(*load_model(model_directory, activations, implementation), PROMPT)
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def test_cached_decoding_equals_prefill(model_directory, implementation):
    model, weights = load_model(model_directory, "float32", implementation)
    decoded_logits = compute_next_logits(model, weights, *([token] for token in PROMPT))
    assert_close(decoded_logits, compute_next_logits(model, weights, PROMPT), 256)


@pytest.mark.cpu
def test_unrolled_equals_scanned(model_directory):
    model, weights = load_model(model_directory, "float32", "cpu")
    unrolled = dataclasses.replace(model, unroll=True)
    assert_close(compute_next_logits(unrolled, weights, PROMPT), compute_next_logits(model, weights, PROMPT), 256)


@pytest.mark.parametrize(("weight_format", "max_value"), [("int8", 127), ("int4", 7)])
def test_quantised_weights_are_near_the_stored_ones_and_give_their_own_logits(
    weight_format, max_value, model_directory, kernels
):
    model, weights = load_model(model_directory, "float32", kernels, weight_format)
    assert weights.layers.gate_up.values.dtype == weights.embedding.values.dtype == weight_format

    def is_quantized(array):
        return isinstance(array, Quantized)

    dequantized = jax.tree.map(
        lambda w: w.dequantize("float32") if is_quantized(w) else w, weights, is_leaf=is_quantized
    )
    _, stored_weights = load_model(model_directory, "float32", kernels)
    for actual, expected in zip(jax.tree.leaves(dequantized), jax.tree.leaves(stored_weights), strict=True):
        expected = np.float32(expected)
        half_step = abs(expected).max(-1, keepdims=True) / max_value / 2
        assert np.all(abs(np.float32(actual) - expected) <= 1.0001 * half_step)
    assert_close(compute_next_logits(model, weights, PROMPT), compute_next_logits(model, dequantized, PROMPT), 256)


def test_a_step_updates_the_cache_in_place(model_directory):
    model, weights = load_model(model_directory, "bfloat16", None)
    cache = model.empty_cache(16)
    compiled_step = granite.Model.forward.lower(model, weights, cache, np.zeros(1, np.int32), 0).compile()
    assert compiled_step.memory_analysis().alias_size_in_bytes == sum(x.nbytes for x in jax.tree.leaves(cache))


@pytest.mark.cpu
@pytest.mark.parametrize("unroll", [False, True])
def test_a_step_copies_no_layer_of_the_weights_or_of_the_cache(unroll, model_directory):
    model, weights = load_model(model_directory, "bfloat16", "cpu", "int4")
    model = dataclasses.replace(model, unroll=unroll)
    cache = model.empty_cache(4096)
    # With 256 times as many experts, one layer of the weights is larger than one layer of cache.keys.
    repeated_experts = jax.tree.map(
        lambda array: np.repeat(array, 256, 1), (weights.layers.gate_up, weights.layers.down)
    )
    layers = weights.layers._replace(gate_up=repeated_experts[0], down=repeated_experts[1])
    lowered_step = granite.Model.forward.lower(model, weights._replace(layers=layers), cache, np.zeros(1, np.int32), 0)
    assert lowered_step.compile().memory_analysis().temp_size_in_bytes < cache.keys[0].nbytes


def test_nothing_compiles_after_the_warm_up(model_directory, caplog):
    model, weights = load_model(model_directory, "bfloat16", None)
    granite.warm_up(model, weights, PROMPT, 3)
    with jax.log_compiles():
        list(granite.greedy_tokens(model, weights, PROMPT, 3))
    assert "XLA compilation" not in caplog.text


def test_the_command_streams_an_answer_and_prints_rates(model_directory, implementation, capsys):
    model, weights = load_model(model_directory, "bfloat16", implementation)
    tokens = list(granite.greedy_tokens(model, weights, PROMPT, 5))
    generate.main([MESSAGE, f"--model={model_directory}", "--max-tokens=5", f"--implementation={implementation}"])
    answer, _, prefill_line, decode_line = capsys.readouterr().out.splitlines()
    assert answer.split() == [WORDS[token] for token in tokens]
    assert re.fullmatch(r"Prefill: 7 tokens, [\d.]+ tokens per second", prefill_line)
    assert re.fullmatch(r"Decode: 4 tokens, [\d.]+ tokens per second", decode_line)


@pytest.mark.cpu
def test_the_command_quantises_and_unrolls_when_asked(model_directory, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(granite, "warm_up", lambda model, weights, *_: calls.append((model, weights)))
    generate.main([MESSAGE, f"--model={model_directory}", "--max-tokens=1", "--weights=int4", "--unroll"])
    ((model, weights),) = calls
    assert model.unroll
    assert weights.layers.down.values.dtype == "int4"
    (token,) = granite.greedy_tokens(model, weights, PROMPT, 1)
    assert capsys.readouterr().out.splitlines()[0] == WORDS[token]


def test_each_token_is_printed_before_the_next_and_the_end_token_stops_them(model_directory, capsys):
    def generate_tokens():
        yield 5
        assert capsys.readouterr().out == "w5"
        yield from (6, 0, 7)

    seconds = generate.stream_tokens(generate_tokens(), checkpoint.load_tokenizer(model_directory), end_tokens=[4, 0])
    assert capsys.readouterr().out == " w6\n"
    assert len(seconds) == 3


def test_eos_token_id_may_be_a_list(model_directory):
    write_config(model_directory, eos_token_id=[0, 5])
    assert checkpoint.load_config(model_directory).eos_token_ids == (0, 5)


def test_a_failed_download_exits_with_the_cause(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    process = subprocess.run([sys.executable, generate.__file__], env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    assert "Cannot download" in process.stderr and "Traceback" not in process.stderr


@pytest.mark.cpu
def test_finetuning_lowers_the_loss_and_restores_the_adapters(model_directory, monkeypatch, capsys):
    for package in ("optax", "orbax.checkpoint"):
        pytest.importorskip(package)
    monkeypatch.syspath_prepend(Path(generate.__file__).parent)
    finetune = importlib.import_module("finetune")
    (model_directory / "text").write_text("w9 w33 w66 w20 " * 20)
    arguments = [
        f"--model={model_directory}",
        f"--text={model_directory / 'text'}",
        f"--output={model_directory / 'adapters'}",
        "--tokens=16",
    ]
    finetune.main([*arguments, "--steps=30", "--learning-rate=0.02"])
    initial_loss, final_loss, restored_loss = map(float, re.findall(r"Held-out loss .*: (.*)", capsys.readouterr().out))
    assert restored_loss == final_loss < initial_loss / 2
    with pytest.raises(SystemExit, match="already exists"):
        finetune.main(arguments)


def test_a_directory_that_transformers_saved_loads(model_directory, tmp_path_factory):
    transformers = pytest.importorskip("transformers", minversion="5")
    saved_directory = tmp_path_factory.mktemp("saved")
    transformers.AutoModelForCausalLM.from_pretrained(model_directory).save_pretrained(
        saved_directory, max_shard_size="20KB"
    )
    (saved_directory / "chat_template.jinja").write_text(TEMPLATE)
    model, weights = load_model(saved_directory, "bfloat16", None)
    original_model, original_weights = load_model(model_directory, "bfloat16", None)
    assert model == original_model
    jax.tree.map(np.testing.assert_array_equal, weights, original_weights)
    assert checkpoint.chat_prompt(saved_directory, "w3") == "<user> w3 <assistant>"


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (shutil.rmtree, "has no config.json"),
        (lambda model_directory: (model_directory / "config.json").write_text("{"), "config.json is not JSON"),
        (
            lambda model_directory: write_config(model_directory, model_type="llama"),
            "model_type = 'granitemoe'.* got 'llama'",
        ),
        (
            lambda model_directory: write_config(model_directory, tie_word_embeddings=False),
            "tie_word_embeddings = True",
        ),
        (
            lambda model_directory: write_config(model_directory, rope_parameters={"rope_type": "yarn"}),
            "rope_type = 'default'",
        ),
        (lambda model_directory: write_config(model_directory, rope_theta=None), "must give a number for rope_theta"),
        (
            lambda model_directory: write_config(model_directory, num_hidden_layers=3),
            "holds model.layers.2.input_layernorm",
        ),
        (
            lambda model_directory: write_config(model_directory, intermediate_size=8),
            r"must be \(5, 16, 48\), got \(5, 32, 48\)",
        ),
        (
            lambda model_directory: write_config(model_directory, max_position_embeddings=8),
            "exceed the model's 8 positions",
        ),
        (
            lambda model_directory: (model_directory / "model.safetensors").write_text("truncated"),
            "model.safetensors cannot be read",
        ),
        (lambda model_directory: (model_directory / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda model_directory: (model_directory / "tokenizer_config.json").write_text("{}"), "has no chat template"),
    ],
)
def test_an_invalid_model_directory_exits_with_the_cause(corrupt, message, model_directory):
    corrupt(model_directory)
    with pytest.raises(SystemExit, match=message):
        generate.main([MESSAGE, f"--model={model_directory}", "--max-tokens=5"])


@pytest.mark.skipif("PTXSIM" in os.environ, reason="it times the CPU")
def test_the_model_benchmark_prints_a_row_for_each_candidate(model_directory, monkeypatch, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("transformers", minversion="5")
    monkeypatch.syspath_prepend(BENCHMARKS_DIRECTORY)
    monkeypatch.syspath_prepend(Path(generate.__file__).parent)
    main = runpy.run_path(str(BENCHMARKS_DIRECTORY / "model.py"))["main"]
    run_in_subprocess = main.__globals__["_run_command"]

    def run_worker(python, script, job):
        """Imports dominate a worker's run time, so only the first worker runs in a subprocess."""
        if json.loads(job)["candidate"] == "jaxgemm" and "weights" not in json.loads(job):
            return run_in_subprocess(python, script, job)
        monkeypatch.setattr(sys, "argv", [str(script), job])
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.setitem(main.__globals__, "_run_command", run_worker)
    main([f"--model={model_directory}", "--prefill=8", "--decode=2", "--repeats=1", "--forms", "bf16", "int4"])
    candidate_names = re.findall(r"^\| (\w+(?: \w+)*) .*\dx ", capsys.readouterr().out, re.MULTILINE)
    assert candidate_names == ["jaxgemm bf16", "jaxgemm int4", "transformers"]


@pytest.mark.cpu
def test_the_perplexity_is_that_of_the_second_half_of_each_window(model_directory, capsys):
    tokens = np.random.default_rng(0).integers(3, len(WORDS), (2, 6))
    (model_directory / "text").write_text(" ".join(WORDS[token] for token in tokens.flat))
    script_globals = runpy.run_path(str(BENCHMARKS_DIRECTORY / "perplexity.py"))
    script_globals["main"](
        [str(model_directory / "text"), f"--model={model_directory}", "--weights=bf16", "--window=6", "--windows=2"]
    )

    model, weights = load_model(model_directory, "bfloat16", None)
    losses = []
    for window in tokens:
        for position in (4, 5):
            logits = compute_next_logits(model, weights, *([token] for token in window[:position]))
            losses.append(-jax.nn.log_softmax(logits)[window[position]])
    printed_perplexity = float(capsys.readouterr().out.removeprefix("bf16: "))
    assert printed_perplexity == pytest.approx(np.exp(np.mean(losses)), rel=0.01)


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.skipif(os.environ.get("JAXGEMM_REAL_MODEL") != "1", reason="downloads 2.7 GB: set JAXGEMM_REAL_MODEL=1")
def test_a_real_layer_agrees_on_the_cuda_kernels():
    model_directory = checkpoint.download()
    config = checkpoint.load_config(model_directory)
    layers = checkpoint.load_weights(model_directory, config).layers
    layer_index = config.num_hidden_layers // 2
    x = make_normal(0, (3, config.hidden_size), jax.numpy.bfloat16) * layers.experts_norm[layer_index]
    models = [granite.Model(config, implementation=name) for name in ("cuda", "reference")]
    cuda_result, reference_result = (model.apply_experts(layers, layer_index, x) for model in models)
    assert_close(cuda_result, reference_result, 8, jax.numpy.bfloat16)
