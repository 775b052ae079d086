"""What decoding needs from a model. This module does not import torch, because the int8 backend runs without it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import numpy as np

from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.tokenization.vocabulary import TokenHashTable

if TYPE_CHECKING:
    from charnmt_plugin.models.seq2seq import Seq2SeqModel


class ModelSource(Protocol):
    """A model that provides its weights as NumPy arrays or as a torch module, whichever a backend asks for."""

    config: ModelConfig
    precision: Precision

    @property
    def device_name(self) -> str:
        """The torch device's name, such as `cpu` or `cuda:1`."""

    @property
    def target_vocab_size(self) -> int: ...

    @property
    def hash_tables(self) -> tuple[TokenHashTable, TokenHashTable] | None:
        """The source's and the target's, if the model has word-level options."""

    def get_weight_arrays(self) -> Mapping[str, np.ndarray]:
        """Return every entry of the `state_dict`, tied ones included, in float16 or float32."""

    def get_module(self) -> "Seq2SeqModel":
        """Return the torch module, on the device and in evaluation mode."""
