"""Word-level features for character models: each token's word index, and hashed n-gram embeddings.

A word runs up to and including the character that ends it, so `A dog.` is `▁`, `A▁`, `dog.` and EOS.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from charnmt_plugin.models.packing import PackedLayout, copy_to_device
from charnmt_plugin.tokenization.ngram_hashing import HASH_MODULUS, HASH_MULTIPLIERS, MAX_NGRAM_SIZE, NGRAM_SIZES
from charnmt_plugin.tokenization.vocabulary import TokenHashTable

NGRAM_COUNT = len(NGRAM_SIZES)


def _hash_ngrams[Array: (np.ndarray, Tensor)](
    windows: Array, multipliers: Array, sizes: Array, bucket_count: int
) -> Array:
    """Return the [rows, NGRAM_COUNT] IDs of the n-grams that end at each token.

    A row of `windows` has the hashes of the word's tokens up to that one, in reverse order and padded with zeros.
    """
    return (windows * multipliers).cumsum(1)[:, sizes - 1] % HASH_MODULUS % bucket_count


class WordFeatures(NamedTuple):
    is_word_start: np.ndarray  # [rows]: whether the token is the first of its word. It determines shapes on the host.
    word_indices: Tensor  # [rows]: the index of the token's word in its sentence
    ngram_ids: Tensor  # [rows, NGRAM_COUNT]: rows of the n-gram embedding matrix


class NgramHasher(nn.Module):
    """Computes the `WordFeatures` of a packed batch."""

    hashes: Tensor
    is_word_end: Tensor
    _multipliers: Tensor
    _ngram_sizes: Tensor

    def __init__(self, hash_table: TokenHashTable, bucket_count: int) -> None:
        super().__init__()
        self.token_hash_table, self.bucket_count = hash_table, bucket_count
        buffers = {"hashes": hash_table.hashes, "is_word_end": hash_table.ends_word}
        buffers |= {"_multipliers": HASH_MULTIPLIERS, "_ngram_sizes": NGRAM_SIZES}
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, token_ids: Tensor, layout: PackedLayout) -> WordFeatures:
        is_word_start = np.roll(self.token_hash_table.ends_word[layout.host_token_ids], 1)
        is_word_start[layout.host_starts] = is_word_start[layout.token_count :] = True
        word_counts = copy_to_device(is_word_start.cumsum(), token_ids.device)
        indices = torch.arange(len(token_ids), device=token_ids.device)
        window_indices = indices[:, None] - torch.arange(MAX_NGRAM_SIZE, device=token_ids.device)
        is_same_word = (word_counts[window_indices] == word_counts[:, None]) & (window_indices >= 0)
        windows = self.hashes[token_ids][window_indices] * is_same_word
        word_indices = word_counts - word_counts[indices - layout.positions]
        ngram_ids = _hash_ngrams(windows, self._multipliers, self._ngram_sizes, self.bucket_count)
        return WordFeatures(is_word_start, word_indices, ngram_ids)


class IncrementalNgramHasher:
    """The equivalent of `NgramHasher` for search, which appends one token to each hypothesis per step."""

    def __init__(self, hasher: NgramHasher, batch_size: int) -> None:
        (self._hashes, self._is_word_end), self._bucket_count = hasher.token_hash_table, hasher.bucket_count
        self._state = np.zeros((batch_size, 1 + MAX_NGRAM_SIZE), np.int64)  # The word index, then the window.

    def decode_step(self, token_ids: np.ndarray, parent_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Append `token_ids`, and return each hypothesis's word index and n-gram IDs."""
        state = self._state = self._state[parent_indices]
        state[:, 2:], state[:, 1] = state[:, 1:-1], self._hashes[token_ids]
        word_indices = state[:, 0].copy()
        ngram_ids = _hash_ngrams(state[:, 1:], HASH_MULTIPLIERS, NGRAM_SIZES, self._bucket_count)
        is_word_end = self._is_word_end[token_ids]
        state[:, 0] += is_word_end
        state[is_word_end, 1:] = 0
        return word_indices, ngram_ids


class WordPool(nn.Module):
    """An encoder front-end that embeds each word as the normalized sum of its n-gram embeddings."""

    def __init__(self, hasher: NgramHasher, embed_dim: int) -> None:
        super().__init__()
        self.hasher = hasher
        self.ngrams = nn.Parameter(torch.randn(hasher.bucket_count, embed_dim) * (NGRAM_COUNT * embed_dim) ** -0.5)

    def forward(self, token_ids: Tensor, char_layout: PackedLayout, dtype: torch.dtype) -> tuple[Tensor, PackedLayout]:
        is_word_start, _, ngram_ids = self.hasher(token_ids, char_layout)
        # Each padding row of `char_layout` starts a word, so no padding is pooled into the batch's last word.
        word_counts = np.add.reduceat(is_word_start[: char_layout.token_count], char_layout.host_starts)
        word_layout = PackedLayout(word_counts, token_ids.device)
        word_bounds = copy_to_device(np.append(np.flatnonzero(is_word_start), len(token_ids)), token_ids.device)
        sums = functional.embedding_bag(ngram_ids.flatten(), self.ngrams, word_bounds[:-1] * NGRAM_COUNT, mode="sum")
        hidden_states = sums * (self.ngrams.shape[1] / word_bounds.diff()[:, None]).sqrt()
        row_indices = word_layout.starts[word_layout.batch_indices] + word_layout.positions
        return hidden_states[row_indices].to(dtype), word_layout
