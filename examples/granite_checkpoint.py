"""Reads a Granite MoE checkpoint in Hugging Face's format, without PyTorch, and optionally quantises it."""

import dataclasses
import json
import math
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import jinja2.sandbox
import numpy as np
import safetensors
import tokenizers
from granite import Config, Layers, Matrices, Weights
from jax import Array

import jaxgemm

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Quantization(NamedTuple):
    """The quantisation parameters of a matrix."""

    dtype: str
    block_length: int  # the number of input features that share a scale


class Format(NamedTuple):
    """A weight format. A field of None keeps the stored dtype. The small norms and routers are never quantised."""

    query_key_value: Quantization | None
    other_matrices: Quantization | None  # the experts, attention's output, and the embedding, which is also the head


_INT8 = Quantization("int8", 128)
_INT4 = Quantization("int4", 64)
FORMATS = {
    "bf16": Format(None, None),
    "int8": Format(_INT8, _INT8),
    # With queries, keys and values in 4 bits too, Granite's perplexity diverges on some texts.
    "int4": Format(_INT8, _INT4),
}

# The settings for which granite.py supports only one value.
_FIXED_SETTINGS = {
    "model_type": "granitemoe",
    "hidden_act": "silu",
    "attention_bias": False,
    "tie_word_embeddings": True,
    "rope_scaling": None,
    "rope_type": "default",
}


class CheckpointError(ValueError):
    """The directory does not contain a model that granite.py can run."""


def download() -> Path:
    patterns = ["*.json", "*.jinja", "*.safetensors"]
    try:
        return Path(huggingface_hub.snapshot_download(DEFAULT_MODEL, allow_patterns=patterns))
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        raise CheckpointError(
            f"Cannot download {DEFAULT_MODEL}. Connect to the network, or pass its directory as --model.\n{error}"
        ) from error


def _require_file(directory: Path, name: str) -> Path:
    if not (directory / name).is_file():
        raise CheckpointError(
            f"{directory} has no {name}. Pass a directory that holds a model such as {DEFAULT_MODEL}."
        )
    return directory / name


def _read_json(directory: Path, name: str) -> dict[str, Any]:
    try:
        return json.loads(_require_file(directory, name).read_bytes())
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{directory / name} is not JSON: {error}") from error


def load_config(directory: Path) -> Config:
    path = directory / "config.json"
    stored_settings = _read_json(directory, path.name)
    # Since version 5, transformers nests rope_theta and rope_type.
    settings = {"rope_type": "default"} | stored_settings | (stored_settings.get("rope_parameters") or {})
    for name, supported_value in _FIXED_SETTINGS.items():
        if settings.get(name) != supported_value:
            raise CheckpointError(
                f"{path} must have {name} = {supported_value!r}, as {DEFAULT_MODEL} does, got {settings.get(name)!r}."
            )
    field_names = [field.name for field in dataclasses.fields(Config) if field.name != "eos_token_id"]
    missing_names = [name for name in field_names if not isinstance(settings.get(name), int | float)]
    if missing_names:
        raise CheckpointError(f"{path} must give a number for {', '.join(missing_names)}.")
    eos_token_id = settings.get("eos_token_id")
    config = Config(
        **{name: settings[name] for name in field_names},
        eos_token_id=tuple(eos_token_id) if isinstance(eos_token_id, list) else eos_token_id,
    )
    if not all(isinstance(token, int) for token in config.eos_token_ids):
        raise CheckpointError(f"{path} must give an integer or a list of integers for eos_token_id.")
    return config


class _TensorReader:
    """A directory's .safetensors files, read one tensor at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._paths: dict[str, Path] = {}
        for path in sorted(directory.glob("*.safetensors")):
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    self._paths |= dict.fromkeys(file.keys(), path)
            except safetensors.SafetensorError as error:
                raise CheckpointError(f"{path} cannot be read: {error}") from error

    def read_tensor(self, module: str, *shape: int) -> np.ndarray:
        name = f"model.{module}.weight"
        if name not in self._paths:
            raise CheckpointError(f"No .safetensors file in {self._directory} holds {name}.")
        # An open file keeps every page that was read in the process's memory.
        with safetensors.safe_open(self._paths[name], "numpy") as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise CheckpointError(f"By {self._directory / 'config.json'}, {name} must be {shape}, got {tensor.shape}.")
        return tensor


def _quantize_matrices(matrices: np.ndarray, quantization: Quantization | None) -> Any:
    return (
        matrices
        if quantization is None
        else jaxgemm.quantize(matrices, quantization.dtype, (1, quantization.block_length))
    )


def _allocate_stack(layer_count: int, layer_array: Any) -> np.ndarray:
    """Allocates [layer_count, *layer_array.shape], aligned so that JAX on a CPU uses the buffer without a copy."""
    alignment = 64
    byte_count = layer_count * math.prod(layer_array.shape) * layer_array.dtype.itemsize
    memory = np.empty(byte_count + alignment, np.uint8)
    byte_offset = -memory.ctypes.data % alignment
    return (
        memory[byte_offset : byte_offset + byte_count].view(layer_array.dtype).reshape(layer_count, *layer_array.shape)
    )


@jax.jit
def _pack_int4(values: Array) -> Array:
    return jax.lax.bitcast_convert_type(values.reshape(-1, 2), jnp.uint8)


@partial(jax.jit, static_argnums=1)
def _unpack_int4(stack: np.ndarray, layer_shape: tuple[int, ...]) -> Array:
    return jax.lax.bitcast_convert_type(stack, jnp.int4).reshape(-1, *layer_shape)


def _stack_layers(
    layer_count: int, read_layer: Callable[[int], np.ndarray], quantization: Quantization | None
) -> Matrices:
    """Stacks the layers, reading one at a time. 4-bit values are staged as bytes, since NumPy does not pack them."""

    def convert_for_numpy(array: Array) -> Array:
        return _pack_int4(array) if array.dtype == jnp.int4 else array

    def convert_for_jax(stack: np.ndarray, array: Array) -> Array:
        return _unpack_int4(stack, array.shape) if array.dtype == jnp.int4 else jax.device_put(stack)

    stacks = None
    for index in range(layer_count):
        layer = _quantize_matrices(read_layer(index), quantization)
        arrays = jax.tree.map(convert_for_numpy, layer)
        if stacks is None:
            stacks = jax.tree.map(partial(_allocate_stack, layer_count), arrays)
        for stack, array in zip(jax.tree.leaves(stacks), jax.tree.leaves(arrays), strict=True):
            stack[index] = array
    return jax.block_until_ready(jax.tree.map(convert_for_jax, stacks, layer))


def load_weights(directory: Path, config: Config, weight_format: str = "bf16") -> Weights:
    """`weight_format` is a key of `FORMATS`. Each matrix is quantised as it is read, which bounds the peak memory."""
    tensor_reader = _TensorReader(directory)
    quantizations = FORMATS[weight_format]
    width = config.hidden_size
    hidden_width = config.intermediate_size
    expert_count = config.num_local_experts
    key_width = config.num_key_value_heads * config.head_size

    def load_stack(module: str, shape: tuple[int, ...], quantization: Quantization | None = None) -> Matrices:
        def read_layer(index: int) -> np.ndarray:
            return tensor_reader.read_tensor(f"layers.{index}.{module}", *shape)

        return _stack_layers(config.num_hidden_layers, read_layer, quantization)

    def load_dense_stack(output_widths: dict[str, int], quantization: Quantization | None = None) -> Matrices:
        """Projections of the same input are concatenated, so that they are one GEMM."""

        def read_layer(index: int) -> np.ndarray:
            arrays = [
                tensor_reader.read_tensor(f"layers.{index}.{module}", row_count, width)
                for module, row_count in output_widths.items()
            ]
            return np.concatenate(arrays)[None]

        return _stack_layers(config.num_hidden_layers, read_layer, quantization)

    qkv_widths = {"self_attn.q_proj": width, "self_attn.k_proj": key_width, "self_attn.v_proj": key_width}
    return Weights(
        embedding=jax.device_put(
            _quantize_matrices(
                tensor_reader.read_tensor("embed_tokens", config.vocab_size, width), quantizations.other_matrices
            )
        ),
        layers=Layers(
            attention_norm=load_stack("input_layernorm", (width,)),
            query_key_value=load_dense_stack(qkv_widths, quantizations.query_key_value),
            output=load_dense_stack({"self_attn.o_proj": width}, quantizations.other_matrices),
            experts_norm=load_stack("post_attention_layernorm", (width,)),
            router=load_dense_stack({"block_sparse_moe.router.layer": expert_count}),
            gate_up=load_stack(
                "block_sparse_moe.input_linear", (expert_count, 2 * hidden_width, width), quantizations.other_matrices
            ),
            down=load_stack(
                "block_sparse_moe.output_linear", (expert_count, width, hidden_width), quantizations.other_matrices
            ),
        ),
        final_norm=jax.device_put(tensor_reader.read_tensor("norm", width)),
    )


def load_tokenizer(directory: Path) -> Any:
    """Returns a tokenizer that has `encode` and `decode`."""
    tokenizer = tokenizers.Tokenizer.from_file(str(_require_file(directory, "tokenizer.json")))
    # In tokenizers 1.x, `encode` and `decode` need a compiled tokenizer. transformers still requires 0.x.
    return tokenizer if tokenizers.__version__.startswith("0.") else tokenizer.compile()


def chat_prompt(directory: Path, message: str) -> str:
    """Renders the user's `message` with the model's chat template, including the generation prompt."""
    # Since version 5, transformers saves the template in a file of its own.
    template_path = directory / "chat_template.jinja"
    if template_path.is_file():
        source = template_path.read_text(encoding="utf-8")
    else:
        source = _read_json(directory, "tokenizer_config.json").get("chat_template")
    if not source:
        raise CheckpointError(f"{directory} has no chat template. Pass an instruct model, such as {DEFAULT_MODEL}.")
    # The template is untrusted code from the checkpoint, so it runs in a sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(
        messages=[{"role": "user", "content": message}],
        add_generation_prompt=True,
        strftime_now=datetime.now().strftime,
    )
