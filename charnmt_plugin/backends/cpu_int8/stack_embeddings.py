"""Conversion of the encoder's or the decoder's embedding matrices to the kernels' tables."""

import math

import numpy as np

from charnmt_plugin.backends.cpu_int8.embeddings import EmbeddingTables, embed_sources
from charnmt_plugin.backends.cpu_int8.quantize import Weights, pad_features
from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.sinusoids import FIRST_POSITION, compute_sinusoids
from charnmt_plugin.tokenization.vocabulary import TokenHashTable


class StackEmbeddings:
    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        side: str,
        hash_tables: tuple[TokenHashTable, TokenHashTable] | None,
    ) -> None:
        is_decoder = side == "decoder"
        stack = config.decoder if is_decoder else config.encoder
        self._embed_dim, self._has_sinusoids = stack.embed_dim, not stack.learned_position_count
        empty = np.empty((0, stack.embed_dim))
        tokens = weights.get(f"{side}.embed_tokens.weight", empty)
        ngrams = weights.get("decoder.ngrams" if is_decoder else "encoder.front.ngrams", empty)
        positions = weights.get(f"{side}.embed_positions.weight", empty)[FIRST_POSITION:]
        no_hashes = TokenHashTable(np.zeros(len(tokens), np.int64), np.ones(len(tokens), bool))
        hash_table = hash_tables[is_decoder] if hash_tables else no_hashes
        self._tables = EmbeddingTables(
            tokens=pad_features(tokens.astype(np.float16)).view(np.uint16),
            ngrams=pad_features(ngrams.astype(np.float16)).view(np.uint16),
            positions=pad_features(positions.astype(np.float32)),
            token_hashes=hash_table.hashes,
            ends_word=hash_table.ends_word,
            scale=math.sqrt(stack.embed_dim),
            uses_word_positions=int(is_decoder and config.word_positions),
        )

    def get_tables(self, position_count: int) -> EmbeddingTables:
        """Return the tables, with embeddings for at least `position_count` positions."""
        tables = self._tables
        if self._has_sinusoids and position_count > len(tables.positions):
            sinusoids = compute_sinusoids(2 * position_count, self._embed_dim)
            tables = self._tables = tables._replace(positions=pad_features(sinusoids))
        return tables

    def embed_sources(self, sources: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `embeddings.embed_sources`."""
        lengths = np.fromiter(map(len, sources), np.int64)
        return embed_sources(self.get_tables(int(lengths.max())), np.concatenate(sources, dtype=np.int64), lengths)
