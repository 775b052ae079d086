"""The token, n-gram and position embeddings of the int8 backend."""

from typing import NamedTuple

import numpy as np
from numba import types

from charnmt_plugin.backends.cpu_int8.gemm import MATRIX
from charnmt_plugin.backends.cpu_int8.simd import HAS_AVX2, LANES, broadcast_scalar, load, multiply_add, store
from charnmt_plugin.search.numba_jit import jit_entry_point, jit_kernel
from charnmt_plugin.tokenization.ngram_hashing import HASH_MODULUS, HASH_MULTIPLIERS, NGRAM_SIZES

Array = np.ndarray


class EmbeddingTables(NamedTuple):
    """The embeddings of the encoder or of the decoder. A matrix that it lacks has no rows."""

    tokens: Array  # [vocab_size, dim], float16 bits
    ngrams: Array  # [ngram_rows, dim], float16 bits
    positions: Array  # [positions, dim], float32. Later positions reuse the last row.
    token_hashes: Array
    ends_word: Array
    scale: float
    uses_word_positions: int


_HALF_MATRIX, _INDICES = types.uint16[:, ::1], types.int64[::1]
EMBEDDINGS_TYPE = types.NamedTuple(
    [_HALF_MATRIX, _HALF_MATRIX, MATRIX, _INDICES, types.boolean[::1], types.float64, types.int64], EmbeddingTables
)


@jit_kernel
def embed_tokens(tables: EmbeddingTables, token_ids: Array, spans: Array, positions: Array) -> Array:
    """Return one embedding for each row of `spans`.

    A row lists three indices into `token_ids`: the start of a word, and the start and end of the tokens in that word
    whose embeddings are summed. Their n-grams extend back to the word's start.
    """
    tokens, ngrams, position_table, hashes = tables.tokens, tables.ngrams, tables.positions, tables.token_hashes
    dim, ngram_count = tokens.shape[1], len(NGRAM_SIZES) if len(ngrams) else 0
    output, ngram_offsets = np.zeros((len(spans), dim), np.float32), np.empty(ngram_count, np.int64)
    for row in range(len(spans)):
        word_start, start, end = spans[row, 0], spans[row, 1], spans[row, 2]
        for index in range(start, end):
            ngram_hash = size = 0
            for ngram in range(ngram_count):
                while size < min(NGRAM_SIZES[ngram], index + 1 - word_start):
                    ngram_hash += hashes[token_ids[index - size]] * HASH_MULTIPLIERS[size]
                    size += 1
                ngram_offsets[ngram] = ngram_hash % HASH_MODULUS % len(ngrams) * dim
            for offset in range(0, dim, LANES):
                sums = load(tokens, token_ids[index] * dim + offset) if len(tokens) else broadcast_scalar(0.0)
                for ngram in range(ngram_count):
                    sums = sums + load(ngrams, ngram_offsets[ngram] + offset)
                store(output, row * dim + offset, sums + load(output, row * dim + offset))
        scale, position = tables.scale / np.sqrt(end - start), min(positions[row], len(position_table) - 1)
        for offset in range(0, dim, LANES):
            position_embedding = load(position_table, position * dim + offset)
            store(output, row * dim + offset, multiply_add(load(output, row * dim + offset), scale, position_embedding))
    return output


@jit_entry_point(EMBEDDINGS_TYPE, _INDICES, _INDICES, is_supported=HAS_AVX2)
def embed_sources(tables: EmbeddingTables, token_ids: Array, lengths: Array) -> tuple[Array, Array]:
    """Return the embeddings of concatenated sources, and each source's row count.

    With n-grams, a row is a word. Otherwise it is a token.
    """
    spans, positions = np.empty((len(token_ids), 3), np.int64), np.empty(len(token_ids), np.int64)
    row_counts, row, start = np.zeros(len(lengths), np.int64), 0, 0
    for source in range(len(lengths)):
        source_end = start + lengths[source]
        for end in range(start + 1, source_end + 1):
            if end == source_end or not len(tables.ngrams) or tables.ends_word[token_ids[end - 1]]:
                spans[row, 0], spans[row, 1], spans[row, 2] = start, start, end
                positions[row] = row_counts[source]
                row_counts[source] += 1
                row, start = row + 1, end
    return embed_tokens(tables, token_ids, spans[:row], positions), row_counts
