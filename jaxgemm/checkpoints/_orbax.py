"""Orbax checkpoints that keep each `Quantized`'s block shape and dtypes.

The arrays are stored as Orbax stores any pytree, with `uint4` as the same bits in `int4`, since TensorStore has no
`uint4`. The checkpoint's custom metadata lists the block shapes and the `uint4` arrays, by key path.
"""

import dataclasses
import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import KeyPath, keystr

from .._quantization.block_shapes import resolve_block_shape
from .._quantization.quantized import Quantized

_METADATA_KEY = "jaxgemm"
_FORMAT_VERSION = 1
_QUANTIZED_KEYS = {"values", "scales", "zero_points"}


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a pytree of arrays and `Quantized` weights to a new directory, and returns once it is complete."""
    weights = jax.tree.leaves_with_path(tree, is_leaf=_is_quantized)
    metadata = {
        "version": _FORMAT_VERSION,
        "block_shapes": {_encode_path(key_path): _list_block_shape(w) for key_path, w in weights if _is_quantized(w)},
        "uint4": [
            _encode_path(key_path) for key_path, x in jax.tree.leaves_with_path(tree) if _has_dtype(x, jnp.uint4)
        ],
    }
    stored_tree = jax.tree.map(lambda x: _bitcast(x, jnp.int4) if _has_dtype(x, jnp.uint4) else x, tree)
    with _open_checkpointer() as checkpointer:
        checkpointer.save(_resolve_path(path), stored_tree, custom_metadata={_METADATA_KEY: metadata})


def restore(path: str | os.PathLike[str], target: Any = None) -> Any:
    """Restores a checkpoint from `save`, or a plain Orbax checkpoint of a pytree with `Quantized` weights.

    Args:
        path: the checkpoint's directory.
        target: the same pytree, of arrays or `jax.ShapeDtypeStruct`s. The result has its structure and shardings. A
            `Quantized` in it must have the stored shapes, block shape and value dtype. With None, containers are
            restored as dicts and lists, and each `Quantized` with its block shape and dtypes.
    """
    with _open_checkpointer() as checkpointer:
        checkpoint_metadata = checkpointer.metadata(_resolve_path(path))
        if checkpoint_metadata.item_metadata is None:
            raise FileNotFoundError(f"restore: path must be the directory of an Orbax checkpoint, got {str(path)!r}")
        metadata = (checkpoint_metadata.custom_metadata or {}).get(_METADATA_KEY)
        if metadata is not None and metadata["version"] != _FORMAT_VERSION:
            raise ValueError(f"restore: {path} must have format version {_FORMAT_VERSION}, got {metadata['version']}")
        if target is None:
            return _rebuild_weights(checkpointer.restore(_resolve_path(path)), metadata)
        target = _check_target(target, checkpoint_metadata.item_metadata.tree, metadata)
        stored_tree = checkpointer.restore(_resolve_path(path), jax.tree.map(_describe_storage, target))
    return jax.tree.map(
        lambda x, target_leaf: _bitcast(x, jnp.uint4) if _has_dtype(target_leaf, jnp.uint4) else x, stored_tree, target
    )


def _open_checkpointer() -> Any:
    try:
        import orbax.checkpoint  # type: ignore[import-not-found, import-untyped, unused-ignore]
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("save and restore need Orbax: pip install orbax-checkpoint") from error
    return orbax.checkpoint.StandardCheckpointer()


def _resolve_path(path: str | os.PathLike[str]) -> str:
    """Makes `path` absolute, as Orbax requires. A URL, such as gs://, is returned unchanged."""
    return str(path) if "://" in str(path) else os.path.abspath(path)


def _is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized)


def _has_dtype(leaf: Any, dtype: Any) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype == dtype


def _bitcast(array: Any, dtype: Any) -> Any:
    return array.view(dtype) if isinstance(array, np.ndarray) else lax.bitcast_convert_type(array, dtype)


def _list_block_shape(weight: Quantized) -> list[int] | None:
    return None if weight.block_shape is None else list(map(int, weight.block_shape))


def _encode_path(key_path: KeyPath) -> str:
    """Serializes `key_path`. A dataclass or named tuple field encodes like the dict key that Orbax restores it as."""
    return json.dumps([keystr((key,), simple=True) for key in key_path])


def _describe_storage(leaf: Any) -> Any:
    if not _has_dtype(leaf, jnp.uint4):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, jnp.int4, sharding=getattr(leaf, "sharding", None))


def _check_target(target: Any, stored_tree: Any, metadata: dict[str, Any] | None) -> Any:
    """Returns `target` with the stored block shapes. Checks its dtypes and block shapes, which Orbax does not."""
    stored_leaves = {_encode_path(key_path): leaf for key_path, leaf in jax.tree.leaves_with_path(stored_tree)}

    def check_array(key_path: KeyPath, leaf: Any) -> None:
        stored_leaf = stored_leaves.get(_encode_path(key_path))
        if stored_leaf is None:
            raise ValueError(f"restore: target{keystr(key_path)} must be in the checkpoint, which has no such array")
        stored_dtype, dtype = np.dtype(stored_leaf.dtype), _describe_storage(leaf).dtype
        if metadata is not None:
            stored_dtype, dtype = (
                np.dtype(jnp.uint4) if _encode_path(key_path) in metadata["uint4"] else stored_dtype,
                leaf.dtype,
            )
        is_scales = keystr(key_path[-1:], simple=True) == "scales"
        if tuple(stored_leaf.shape) != leaf.shape or (dtype != stored_dtype and not is_scales):
            raise ValueError(
                f"restore: target{keystr(key_path)} must be {stored_dtype} {tuple(stored_leaf.shape)} as stored, "
                f"got {leaf.dtype} {leaf.shape}"
            )

    def check_weight(key_path: KeyPath, weight: Any) -> Any:
        if not _is_quantized(weight):
            return weight
        for array_key_path, leaf in jax.tree.leaves_with_path(weight):
            check_array((*key_path, *array_key_path), leaf if hasattr(leaf, "dtype") else np.asarray(leaf))
        if (
            weight.zero_points is None
            and _encode_path((*key_path, jax.tree_util.DictKey("zero_points"))) in stored_leaves
        ):
            raise ValueError(f"restore: target{keystr(key_path)} must have zero_points as stored, got None")
        block_shape = metadata and metadata["block_shapes"].get(_encode_path(key_path))
        if block_shape is None:
            return weight
        if weight.block_shape is None:
            return dataclasses.replace(weight, block_shape=block_shape)
        shape_arguments = "restore", f"target{keystr(key_path)}", weight.shape, np.shape(weight.scales)
        if resolve_block_shape(*shape_arguments, weight.block_shape) != resolve_block_shape(
            *shape_arguments, tuple(block_shape)
        ):
            raise ValueError(
                f"restore: target{keystr(key_path)} must have block_shape {tuple(block_shape)} as stored, "
                f"got {weight.block_shape}"
            )
        return weight

    return jax.tree.map_with_path(check_weight, target, is_leaf=_is_quantized)


def _rebuild_weights(tree: Any, metadata: dict[str, Any] | None) -> Any:
    def is_weight(node: Any) -> bool:
        return isinstance(node, dict) and node.keys() == _QUANTIZED_KEYS

    if metadata is None:
        return jax.tree.map_with_path(
            lambda key_path, node: _rebuild_without_metadata(key_path, node) if is_weight(node) else node,
            tree,
            is_leaf=is_weight,
        )
    uint4_paths, block_shapes = set(metadata["uint4"]), metadata["block_shapes"]

    def restore_dtype(key_path: KeyPath, array: Any) -> Any:
        return _bitcast(array, jnp.uint4) if _encode_path(key_path) in uint4_paths else array

    def restore_weight(key_path: KeyPath, node: Any) -> Any:
        path = _encode_path(key_path)
        return Quantized(**node, block_shape=block_shapes[path]) if path in block_shapes else node

    return jax.tree.map_with_path(restore_weight, jax.tree.map_with_path(restore_dtype, tree), is_leaf=is_weight)


def _rebuild_without_metadata(key_path: KeyPath, arrays: dict[str, Any]) -> Quantized:
    """Builds a `Quantized` from a plain Orbax checkpoint, inferring the block shape and whether `int4` was `uint4`."""
    weight, name = Quantized(**arrays), f"checkpoint{keystr(key_path)}"
    try:
        resolve_block_shape("restore", name, weight.shape, np.shape(weight.scales), None)
    except ValueError as error:
        raise ValueError(f"{error}. The checkpoint stores none, so pass a target.") from None
    if weight.zero_points is None or not any(_has_dtype(array, jnp.int4) for array in arrays.values()):
        return weight
    # quantize and symmetric GPTQ give uint4 with every zero point 8, whose bits are -8 in int4.
    is_symmetric = _has_dtype(weight.zero_points, jnp.int4) and jnp.all(weight.zero_points.astype(np.int8) == -8)
    if not is_symmetric or weight.dtype != jnp.int4:
        raise ValueError(
            f"restore: {name} has zero points, and is either int4 or uint4 saved as int4. The checkpoint does not say "
            "which, so pass a target."
        )
    return Quantized(_bitcast(weight.values, jnp.uint4), weight.scales, _bitcast(weight.zero_points, jnp.uint4))
