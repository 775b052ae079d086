"""The model interface for training, scoring and search."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from charnmt_plugin.models.compute_dtype import select_compute_dtype
from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.packing import PackedLayout
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.tokenization.vocabulary import TokenHashTable


class EncoderOutput(NamedTuple):
    hidden_states: Tensor  # [rows, embed_dim], packed
    layout: PackedLayout
    attention_bias: Tensor  # [batch_size, 1, length]: -inf at padding

    def select_sentences(self, batch_indices: Tensor) -> "EncoderOutput":
        """Return the output for the sentences at `batch_indices`, which may repeat."""
        layout = PackedLayout(self.layout.host_lengths[batch_indices.cpu().numpy()], self.hidden_states.device)
        row_indices = self.layout.starts[batch_indices][layout.batch_indices] + layout.positions
        attention_bias = self.attention_bias[batch_indices, :, : layout.mask.shape[1]]
        return EncoderOutput(self.hidden_states[row_indices], layout, attention_bias)


class Seq2SeqModel(nn.Module):
    """An encoder and a decoder, which implement `ModelSource`.

    They take padded token IDs on any device. With those on the host, a pass does not synchronize with the device.
    """

    encoder: Any  # (source, dtype) -> EncoderOutput
    decoder: Any  # (prev_output_tokens, EncoderOutput, alignments) -> [batch_size, length, vocab_size] logits
    hash_tables: tuple[TokenHashTable, TokenHashTable] | None = None

    def __init__(self, config: ModelConfig, precision: Precision) -> None:
        super().__init__()
        self.config = config
        self.precision = precision

    @property
    def device(self) -> torch.device:
        return self.decoder.embed_tokens.weight.device

    @property
    def device_name(self) -> str:
        return str(self.device)

    @property
    def target_vocab_size(self) -> int:
        return self.decoder.vocab_size

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.decoder.embed_tokens.weight.dtype

    @property
    def compute_dtype(self) -> torch.dtype:
        return select_compute_dtype(self.precision, self.weight_dtype, self.device)

    def get_weight_arrays(self) -> dict[str, np.ndarray]:
        return {key: weight.float().cpu().numpy() for key, weight in self.state_dict().items()}

    def get_module(self) -> "Seq2SeqModel":
        return self

    def encode(self, source: Tensor) -> EncoderOutput:
        return self.encoder(source, self.compute_dtype)

    def forward(self, source: Tensor, prev_output_tokens: Tensor) -> Tensor:
        return self.decoder(prev_output_tokens, self.encode(source))

    def cast_for_inference(self) -> "Seq2SeqModel":
        """Return the model, or a copy of it, with its weights in the compute dtype, so that no step casts them."""
        return self if self.compute_dtype == self.weight_dtype else copy.deepcopy(self).to(self.compute_dtype)
