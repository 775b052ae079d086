"""The checkpoint format: fairseq's, with charnmt's metadata in `task_state`. This module does not import fairseq."""

import operator
import os
import pickle
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from charnmt_bridge import TASK, allow_fairseq_globals
from charnmt_plugin.checkpoints.metadata import CheckpointMetadata
from charnmt_plugin.checkpoints.model_directory import read_model_directory, validate_checkpoint_path
from charnmt_plugin.checkpoints.numpy_checkpoint import NumpyCheckpoint, tie_weights
from charnmt_plugin.checkpoints.uninitialized_model import build_uninitialized_model
from charnmt_plugin.checkpoints.validation import (
    make_corruption_error,
    parse_metadata,
    parse_model_config,
    report_as_corruption,
    validate_weight_shapes,
)
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.atomic_write import write_atomically
from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.models.seq2seq import Seq2SeqModel
from charnmt_plugin.tokenization.vocabulary import VocabularyPair

type CheckpointState = dict[str, Any]  # The unpickled contents of a fairseq checkpoint file.

# Matches the checkpoint files in a --save-dir. `suffix` is the --checkpoint-suffix.
CHECKPOINT_NAME_PATTERN = re.compile(
    r"checkpoint(?P<label>_last|_best|\.best_.*?_[\d.]+|\d+|_\d+_\d+)(?P<suffix>.*)\.pt"
)
_WEIGHT_PREFIX = "network."  # The attribute under which the fairseq model adapter holds the `Seq2SeqModel`.
_LEGACY_FILE_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)  # Written by torch before 1.6.
_RESAVE_PROGRAM = "import sys, torch; torch.save(torch.load(sys.argv[1], 'cpu', weights_only=False), sys.argv[2])"


def read_state(path: str | PathLike[str]) -> CheckpointState:
    """Read any fairseq checkpoint, or a model directory, without running code. A file's tensors are memory-mapped."""
    if os.path.isdir(path):
        return _build_state(read_model_directory(path))
    validate_checkpoint_path(path)
    try:
        with open(path, "rb") as file:
            header = file.read(len(_LEGACY_FILE_HEADER))
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None
    if header == _LEGACY_FILE_HEADER:
        raise InputError(
            f"{path} has the format of torch before 1.6, which cannot be read safely. If you trust the file, "
            f'convert it with: python -c "{_RESAVE_PROGRAM}" OLD.pt NEW.pt'
        )
    try:
        with allow_fairseq_globals():
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # Unpickling corrupted bytes can raise any exception.
        is_unsafe = isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error)
        cause = "contains objects that could run code when loaded" if is_unsafe else "is corrupted or not a checkpoint"
        raise InputError(f"{path} {cause}. Use another checkpoint, or copy this one again.") from None
    validate_structure(state, str(path))
    return state


def _build_state(checkpoint: NumpyCheckpoint) -> CheckpointState:
    """Return the state of a checkpoint without a training config. See `conversion.training_config`."""
    return {
        "args": None,
        "cfg": {"task": {"_name": TASK}, "model": asdict(checkpoint.config)},
        "model": {_WEIGHT_PREFIX + key: weight for key, weight in Checkpoint.from_numpy(checkpoint).weights.items()},
        "task_state": checkpoint.metadata.get_state(),
        "optimizer_history": build_optimizer_history(checkpoint.update_count),
        "extra_state": {},
    }


def validate_structure(state: object, name: str) -> None:
    """Check the containers that every fairseq checkpoint has, without reading any tensor."""
    if not isinstance(state, dict) or "model" not in state or not (state.get("cfg") or state.get("args")):
        raise InputError(f"{name} is not a fairseq checkpoint. Pass a file that fairseq-train saved.")
    for key in ("model", "task_state", "extra_state"):
        if not isinstance(state.get(key, {}), dict):
            raise make_corruption_error(name, f"its {key!r} entry is not a dictionary")
    for key, weight in state["model"].items():
        if not (isinstance(key, str) and isinstance(weight, Tensor)):
            raise make_corruption_error(name, f"the model's entry {key!r} is not a named tensor")
    with report_as_corruption(name, "optimizer history"):
        operator.index(get_update_count(state) or 0)


def read_moving_average(path: str | PathLike[str]) -> CheckpointState:
    """Read a checkpoint, with its exponential moving average (EMA) in place of its weights."""
    if os.path.isdir(path):
        raise InputError(f"{path} is a directory, and only a checkpoint file stores a moving average. Remove --ema.")
    state = read_state(path)
    if "ema" not in state.get("extra_state", {}):
        raise InputError(f"{path} was trained without --store-ema. Remove --ema.")
    state["model"] = state["extra_state"]["ema"]
    validate_structure(state, str(path))
    return state


def write_state(state: CheckpointState, file: BinaryIO) -> None:
    """Serialize `state` to `file`. A failed write raises `OSError`."""
    try:
        torch.save(state, file)
    except RuntimeError as error:  # On a full disk, torch's failure to close the archive masks the OSError.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def get_update_count(state: CheckpointState) -> int | None:
    return state["optimizer_history"][-1].get("num_updates") if state.get("optimizer_history") else None


def build_optimizer_history(update_count: int | None) -> list[dict[str, object]]:
    """Return the minimal `optimizer_history` with which fairseq loads a checkpoint that has no optimizer state."""
    return [{"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}, "num_updates": update_count}]


def validate_weights(weights: Mapping[str, Tensor], pair: VocabularyPair, config: ModelConfig, name: str) -> None:
    """Require exactly the tensors of the model that `pair` and `config` describe, with finite values."""
    validate_weight_shapes({key: tuple(weight.shape) for key, weight in weights.items()}, pair, config, name)
    for key, weight in weights.items():
        if weight.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise make_corruption_error(name, f"{key} has dtype {weight.dtype}, not a floating-point dtype")
    if non_finite_key := find_non_finite_tensor(weights):
        raise InputError(
            f"{name} has values that are not finite in {non_finite_key}: training diverged. Use an earlier checkpoint."
        )


def find_non_finite_tensor(tensors: Mapping[str, Tensor]) -> str | None:
    """Return the key of the first tensor that contains NaN or infinity."""
    # `aminmax` propagates both without a temporary tensor, and cannot overflow as a half-precision sum can.
    return next((key for key, tensor in tensors.items() if not torch.stack(tensor.aminmax()).isfinite().all()), None)


@dataclass
class Checkpoint:
    """A model's metadata, config and weights. `read` and `from_state` raise `InputError` unless all are valid."""

    metadata: CheckpointMetadata
    config: ModelConfig
    weights: dict[str, Tensor]  # With the keys of upstream fairseq's `transformer`.

    @classmethod
    def read(cls, path: str | PathLike[str]) -> "Checkpoint":
        return cls.from_state(read_state(path), str(path))

    @classmethod
    def from_state(cls, state: CheckpointState, name: str) -> "Checkpoint":
        metadata = parse_metadata(state.get("task_state"), name)
        with report_as_corruption(name, "model config"):
            config = parse_model_config(state["cfg"]["model"])
        for key in state["model"]:
            if not key.startswith(_WEIGHT_PREFIX):
                raise make_corruption_error(name, f"the tensor {key} is unexpected")
        weights = {key.removeprefix(_WEIGHT_PREFIX): weight for key, weight in state["model"].items()}
        validate_weights(weights, metadata.vocabularies, config, name)
        return cls(metadata, config, weights)

    @classmethod
    def from_numpy(cls, checkpoint: NumpyCheckpoint) -> "Checkpoint":
        """Return a view of `checkpoint` that shares its memory."""
        weights = {key: torch.from_numpy(weight) for key, weight in checkpoint.weights.items()}
        return cls(checkpoint.metadata, checkpoint.config, weights)

    def to_numpy(self, update_count: int | None) -> NumpyCheckpoint:
        """Return a copy, which does not depend on the memory-mapped file."""
        weights = {
            key: weight.detach()
            .to(torch.float16 if weight.dtype == torch.float16 else torch.float32, copy=True)
            .numpy()
            for key, weight in self.weights.items()
        }
        return NumpyCheckpoint(self.metadata, self.config, tie_weights(weights, self.config), update_count)

    def save(self, path: Path, base_state: CheckpointState) -> None:
        """Write the checkpoint to `path` atomically.

        `base_state` supplies the other entries that fairseq expects, such as the training config. Its optimizer state
        is omitted, because that belongs to other weights.
        """
        state = base_state | {
            "cfg": base_state["cfg"] | {"model": base_state["cfg"]["model"] | asdict(self.config)},
            "model": {_WEIGHT_PREFIX + key: weight for key, weight in self.weights.items()},
            "task_state": self.metadata.get_state(),
        }
        state.pop("last_optimizer_state", None)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            write_state(state, file)

    def build_model(self, precision: Precision) -> Seq2SeqModel:
        """Return a model with these weights, in evaluation mode."""
        model = build_uninitialized_model(self.metadata.vocabularies, self.config, precision)
        model.load_state_dict(self.weights)
        return model.eval()
