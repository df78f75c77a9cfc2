"""Reads and writes a tuning file. docs/tuning.md describes its format."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._backends.ffi.library import LIBRARIES

FORMAT = "jaxgemm tuning"
VERSION = 1


@dataclasses.dataclass(frozen=True)
class TunedConfig:
    kernel: str
    speedup: float  # of the whole timed call, relative to the default config


@dataclasses.dataclass(frozen=True)
class DeviceTuning:
    """The tuning results for one device kind."""

    implementation: str
    jaxgemm_version: str
    configs: dict[str, TunedConfig]  # keyed by signature; the file's key is "winners"


# Keyed by device kind.
Tuning = dict[str, DeviceTuning]


class _FormatError(Exception):
    """The file's content does not follow the format."""


def _get_field(record: Any, name: str, *types: type) -> Any:
    value = record.get(name) if isinstance(record, dict) else None
    if type(value) not in types:
        raise _FormatError(f"{name!r} is missing or has the wrong type")
    return value


def _parse_config(record: Any) -> TunedConfig:
    kernel = _get_field(record, "kernel", str)
    if not kernel or "/" in kernel:
        raise _FormatError(f"{kernel!r} is not a kernel's name")
    return TunedConfig(kernel, _get_field(record, "speedup", float, int))


def _parse_device_tuning(record: Any) -> DeviceTuning:
    implementation = _get_field(record, "implementation", str)
    if implementation not in LIBRARIES:
        raise _FormatError(f"'implementation' must be one of {list(LIBRARIES)}, got {implementation!r}")
    configs = {signature: _parse_config(entry) for signature, entry in _get_field(record, "winners", dict).items()}
    return DeviceTuning(implementation, _get_field(record, "jaxgemm_version", str), configs)


def _parse_file(path: Path) -> tuple[dict[str, Any], Tuning]:
    """Returns the JSON document, with any keys that the format does not define, and its validated content."""
    try:
        document = json.loads(path.read_bytes())
        if _get_field(document, "format", str) != FORMAT:
            raise _FormatError(f"'format' must be {FORMAT!r}")
        version = _get_field(document, "version", int)
        if version < 1:
            raise _FormatError(f"'version' must be positive, got {version}")
        if version <= VERSION:
            device_records = _get_field(document, "devices", dict)
            return document, {
                device_kind: _parse_device_tuning(record) for device_kind, record in device_records.items()
            }
    except (_FormatError, ValueError) as error:
        raise ValueError(f"{path} is corrupt, or is not a tuning file: {error}") from None
    raise ValueError(
        f"{path} is a tuning file of version {version}, and this jaxgemm reads up to version {VERSION}. "
        "Upgrade jaxgemm, or tune again into another file."
    )


def read_tuning(path: Path) -> Tuning:
    return _parse_file(path)[1]


def require_writable(path: Path) -> None:
    """Raises OSError if `update_tuning` could not write `path`. Modifies no file."""
    target_path = path.resolve()
    if target_path.exists():
        target_path.open("r+").close()
    tempfile.TemporaryFile(dir=target_path.parent).close()


def _replace_text(path: Path, text: str) -> None:
    """Atomically replaces the content of `path` with `text`. Follows symlinks, and preserves the file mode."""
    target_path = path.resolve()
    temporary_path = target_path.with_name(f"{target_path.name}.{os.getpid()}.tmp")
    try:
        temporary_path.touch()
        if target_path.exists():
            shutil.copymode(target_path, temporary_path)
        temporary_path.write_text(text)
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def update_tuning(
    path: Path, device_kind: str, implementation: str, jaxgemm_version: str, results: Mapping[str, TunedConfig | None]
) -> None:
    """Merges `results`, keyed by signature, into the file's configs for `device_kind`. None removes a config.

    That device's configs are dropped if they are from another `implementation` or `jaxgemm_version`, since they cannot
    be used with the new ones. Every other key of the file is preserved.
    """
    document: dict[str, Any]
    document = _parse_file(path)[0] if path.exists() else {"format": FORMAT, "version": VERSION, "devices": {}}
    device_record = document["devices"].setdefault(device_kind, {})
    provenance = {"implementation": implementation, "jaxgemm_version": jaxgemm_version}
    if not provenance.items() <= device_record.items():
        device_record |= provenance | {"winners": {}}
    for signature, config in results.items():
        if config is None:
            device_record["winners"].pop(signature, None)
        else:
            device_record["winners"].setdefault(signature, {}).update(dataclasses.asdict(config))
    _replace_text(path, json.dumps(document, indent=2) + "\n")
