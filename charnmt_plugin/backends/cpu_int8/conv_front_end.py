"""The convolutional front-end with int8 linear layers. It is the only part of the int8 backend that needs torch."""

import copy
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn

from charnmt_plugin.backends.cpu_int8.gemm import STORE, compute_gemm
from charnmt_plugin.backends.cpu_int8.quantize import pad_features, quantize_linear
from charnmt_plugin.models.packing import pad_batch
from charnmt_plugin.models.seq2seq import Seq2SeqModel

_BATCH_SIZE = 8  # Each character's context takes several kilobytes.


class _Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._matrix = quantize_linear(linear.weight.detach().float().numpy(), linear.bias.detach().float().numpy())
        self._out_features = linear.out_features

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = np.empty((len(inputs), self._matrix.out_features), np.float32)
        compute_gemm(*self._matrix, pad_features(inputs.numpy()), outputs, STORE)
        return torch.from_numpy(outputs)[:, : self._out_features]


class ConvFrontEnd:
    def __init__(self, model: Seq2SeqModel) -> None:
        self._encoder, front_end = model.encoder, model.encoder.front
        # As the memo of `deepcopy`, this replaces each linear layer with its quantized version.
        memo = {id(module): _Int8Linear(module) for module in front_end.modules() if isinstance(module, nn.Linear)}
        self._front_end = copy.deepcopy(front_end, memo).float()

    @torch.no_grad()
    def embed_sources(self, sources: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `embeddings.embed_sources`."""
        embeddings, lengths = [], []
        for batch in batched(sources, _BATCH_SIZE):
            rows, layout = self._encoder.embed_batch(pad_batch(list(batch)), torch.float32, self._front_end)
            embeddings.append(rows[: layout.token_count].numpy())
            lengths.append(layout.host_lengths)
        return pad_features(np.concatenate(embeddings)), np.concatenate(lengths)
