"""The `ModelSource` of a checkpoint file or a model directory. It imports torch only when it must."""

import os
from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np

from charnmt_plugin.checkpoints.model_directory import read_model_directory, validate_checkpoint_path
from charnmt_plugin.checkpoints.numpy_checkpoint import NumpyCheckpoint
from charnmt_plugin.errors import InputError
from charnmt_plugin.models.precision import Precision

if TYPE_CHECKING:
    from charnmt_plugin.models.seq2seq import Seq2SeqModel


def read_numpy_checkpoint(path: str | PathLike[str]) -> NumpyCheckpoint:
    """Read and validate a model directory or a checkpoint file. Only the latter needs torch."""
    if os.path.isdir(path):
        return read_model_directory(path)
    validate_checkpoint_path(path)
    try:
        os.stat(path)  # A mistyped directory must not be reported as a missing torch.
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None
    from charnmt_plugin.checkpoints.format import Checkpoint, get_update_count, read_state

    state = read_state(path)
    return Checkpoint.from_state(state, str(path)).to_numpy(get_update_count(state))


class StoredModel:
    """Builds the torch module on first use, so that the int8 backend builds none."""

    def __init__(self, checkpoint: NumpyCheckpoint, precision: Precision, device_name: str) -> None:
        self.config, self.precision, self.device_name = checkpoint.config, precision, device_name
        self._checkpoint, vocabularies = checkpoint, checkpoint.metadata.vocabularies
        self.target_vocab_size = len(vocabularies.target)
        self.hash_tables = vocabularies.hash_tables if self.config.word_options else None
        if device_name != "cpu" or self.config.filters:  # These always need it, so loading reports any failure.
            self.get_module()

    def get_weight_arrays(self) -> Mapping[str, np.ndarray]:
        return self._checkpoint.weights

    def get_module(self) -> "Seq2SeqModel":
        return self._module

    @cached_property
    def _module(self) -> "Seq2SeqModel":
        from charnmt_plugin.checkpoints.format import Checkpoint

        return Checkpoint.from_numpy(self._checkpoint).build_model(self.precision).to(self.device_name)
