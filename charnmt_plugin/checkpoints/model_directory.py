"""The model directory: config.json, model.safetensors and a model card. Reading and writing it need no torch."""

import base64
import json
import logging
import operator
import os
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from charnmt_bridge import METADATA_KEY
from charnmt_plugin.checkpoints.model_card import format_model_card
from charnmt_plugin.checkpoints.numpy_checkpoint import NumpyCheckpoint, tie_weights
from charnmt_plugin.checkpoints.validation import (
    make_corruption_error,
    parse_metadata,
    parse_model_config,
    report_as_corruption,
    validate_weight_shapes,
)
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.atomic_write import write_atomically
from charnmt_plugin.models.weight_shapes import get_weight_aliases

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # The `metadata` entry has the checkpoint format's own version.
CONFIG_FILE_NAME = "config.json"
WEIGHTS_FILE_NAME = "model.safetensors"
_VERSION_KEY = "charnmt_format"  # Other libraries' model directories have the same file names.
_BYTES_KEY = "base64"  # JSON has no bytes, and an external SentencePiece model is binary.
_REMEDY = "Pass a checkpoint file, or a directory that `charnmt export --to charnmt` wrote."


def is_model_directory(path: Path) -> bool:
    """Distinguish a model directory from a --save-dir, which may also have a config.json."""
    return os.path.exists(path / WEIGHTS_FILE_NAME)


def is_in_model_directory(path: Path) -> bool:
    """Return whether `path` is a model directory's config or weights, or a link to either."""
    files = path, path.resolve()
    return any(file.name in (CONFIG_FILE_NAME, WEIGHTS_FILE_NAME) and is_model_directory(file.parent) for file in files)


def validate_checkpoint_path(path: str | PathLike[str]) -> None:
    """Reject a model directory's file where the directory itself is meant."""
    if is_in_model_directory(Path(path)):
        raise InputError(f"{path} is part of a model directory. Pass the directory that contains it.")


def write_model_directory(checkpoint: NumpyCheckpoint, destination: Path) -> None:
    """Write `checkpoint` to the directory `destination` atomically."""
    from safetensors.numpy import save  # Imported lazily: checkpoint files do not need it.

    settings = {
        _VERSION_KEY: FORMAT_VERSION,
        "model": asdict(checkpoint.config),
        "updates": checkpoint.update_count,
        "metadata": checkpoint.metadata.get_state()[METADATA_KEY] | {"patience": {}},
    }
    texts = {
        CONFIG_FILE_NAME: json.dumps(settings, ensure_ascii=False, indent=1, default=_encode_bytes) + "\n",
        "README.md": format_model_card(checkpoint),
    }
    weights = {key: _convert_to_half(key, weight) for key, weight in checkpoint.distinct_weights.items()}
    with write_atomically(destination) as directory:
        directory.mkdir()
        (directory / WEIGHTS_FILE_NAME).write_bytes(save(weights))
        for file_name, text in texts.items():
            # The lineage's paths can contain surrogates, for which this error handler writes JSON's escape sequence.
            (directory / file_name).write_text(text, "utf-8", "backslashreplace")


def read_model_directory(path: str | PathLike[str]) -> NumpyCheckpoint:
    """Read a model directory. Raise `InputError` unless its metadata, config and weights are all valid."""
    from safetensors.numpy import load

    name = str(path)
    with report_as_corruption(name, CONFIG_FILE_NAME):
        settings = json.loads(_read_file(name, CONFIG_FILE_NAME), object_hook=_decode_bytes)
        if _VERSION_KEY not in settings:
            raise InputError(f"{name} is not a charnmt model: its {CONFIG_FILE_NAME} has no {_VERSION_KEY}. {_REMEDY}")
        if (version := settings[_VERSION_KEY]) > FORMAT_VERSION:
            raise InputError(f"{name} has format {version}, newer than {FORMAT_VERSION}. Upgrade charnmt.")
        operator.index(settings["updates"] or 0)
        metadata = parse_metadata({METADATA_KEY: settings["metadata"]}, name)
        config = parse_model_config(settings["model"])
    with report_as_corruption(name, WEIGHTS_FILE_NAME):
        stored_weights = load(_read_file(name, WEIGHTS_FILE_NAME))
    aliases = get_weight_aliases(config)
    for key, weight in stored_weights.items():
        if key in aliases:
            raise make_corruption_error(name, f"the tensor {key} is unexpected, because it is tied to {aliases[key]}")
        if weight.dtype not in (np.float16, np.float32):
            raise make_corruption_error(name, f"{key} has dtype {weight.dtype}, not float16 or float32")
        if not _is_finite(weight):
            raise make_corruption_error(name, f"it has values that are not finite in {key}")
    weights = tie_weights(stored_weights, config)
    validate_weight_shapes({key: weight.shape for key, weight in weights.items()}, metadata.vocabularies, config, name)
    return NumpyCheckpoint(metadata, config, weights, settings["updates"])


def _read_file(directory: str, file_name: str) -> bytes:
    try:
        return Path(directory, file_name).read_bytes()
    except FileNotFoundError:
        raise InputError(f"{directory} is a directory without {file_name}. {_REMEDY}") from None
    except OSError as error:
        raise InputError(f"Cannot read {file_name} in {directory}: {error.strerror}.") from None


def _is_finite(weight: np.ndarray) -> bool:
    if weight.dtype == np.float16:  # NumPy has no SIMD loop for it. Infinity and NaN have all five exponent bits set.
        return bool((weight.view(np.uint16) & 0x7C00).max(initial=0) < 0x7C00)
    return bool(np.isfinite(weight).all())


def _convert_to_half(key: str, weight: np.ndarray) -> np.ndarray:
    """Return `weight` as a contiguous float16 array, or as float32 if a value would overflow."""
    with np.errstate(over="ignore"):
        half_weight = np.ascontiguousarray(weight, np.float16)
    if _is_finite(half_weight):
        return half_weight
    logger.warning(f"{key} has values up to {np.abs(weight).max():g}, beyond float16's range. It stays in float32.")
    return np.ascontiguousarray(weight)


def _encode_bytes(value: bytes) -> dict[str, str]:
    return {_BYTES_KEY: base64.b64encode(value).decode()}


def _decode_bytes(entry: dict[str, Any]) -> object:
    return base64.b64decode(entry[_BYTES_KEY], validate=True) if entry.keys() == {_BYTES_KEY} else entry
