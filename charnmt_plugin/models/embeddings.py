"""Token and position embeddings, equal to upstream fairseq's."""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn

from charnmt_plugin.models.sinusoids import FIRST_POSITION, compute_sinusoids
from charnmt_plugin.tokenization.tokenizer import PAD


class Embedding(nn.Embedding):
    def __init__(self, vocab_size: int, embed_dim: int) -> None:
        super().__init__(vocab_size, embed_dim, padding_idx=PAD)
        self.scale = math.sqrt(embed_dim)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.embedding_dim**-0.5)
        self._fill_padding_idx_with_zero()


class PositionEmbedding(nn.Module):
    """Sinusoidal embeddings if `learned_count` is 0. Otherwise learned ones, and later positions reuse the last."""

    def __init__(self, embed_dim: int, learned_count: int) -> None:
        super().__init__()
        self._embed_dim, self._learned_count = embed_dim, learned_count
        if learned_count:
            self.weight = nn.Parameter(torch.randn(FIRST_POSITION + learned_count, embed_dim) * embed_dim**-0.5)

    def forward(self, positions: Tensor, max_length: int) -> Tensor:
        """Return the embeddings of `positions`, which must be below `max_length`."""
        if self._learned_count:
            return nn.functional.embedding(positions.clamp(max=self._learned_count - 1) + FIRST_POSITION, self.weight)
        return get_sinusoid_table(max_length, self._embed_dim, positions.device)[positions]


def resize_position_embeddings(weight: Tensor, position_count: int) -> Tensor:
    """Truncate a learned position embedding matrix to `position_count` positions, or repeat its last row."""
    return weight[torch.arange(FIRST_POSITION + position_count).clamp(max=len(weight) - 1)]


def get_sinusoid_table(position_count: int, embed_dim: int, device: torch.device) -> Tensor:
    """Return the cached sinusoidal embeddings of at least `position_count` positions."""
    return _compute_sinusoid_table(max(256, 1 << (position_count - 1).bit_length()), embed_dim, device)


@lru_cache(maxsize=16)
def _compute_sinusoid_table(position_count: int, embed_dim: int, device: torch.device) -> Tensor:
    return torch.from_numpy(compute_sinusoids(position_count, embed_dim)).to(device)
