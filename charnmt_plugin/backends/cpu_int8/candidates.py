"""Candidate selection in the int8 backend: from a step's logits to the scores of its best tokens."""

import numpy as np
from numba import types

from charnmt_plugin.backends.cpu_int8.gemm import MATRIX
from charnmt_plugin.backends.cpu_int8.simd import (
    HAS_AVX2,
    LANES,
    broadcast_scalar,
    compare_at_least,
    compute_exp,
    count_set_bits,
    count_trailing_zeros,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    store,
)
from charnmt_plugin.search.numba_jit import jit_entry_point, jit_kernel
from charnmt_plugin.tokenization.tokenizer import EOS

Array = np.ndarray


@jit_entry_point(MATRIX, types.float64, types.float32[::1], is_supported=HAS_AVX2)
def convert_to_scores(logits: Array, temperature: float, penalties: Array) -> None:
    """Replace `logits` by their log-softmax at `temperature`, minus `penalties`."""
    row_count, dim = logits.shape
    factor = np.float32(min(max(1 / temperature, 1e-30), 1e30))
    for start in range(0, row_count * dim, dim):
        max_logits, sums = broadcast_scalar(-np.inf), broadcast_scalar(0.0)
        for offset in range(start, start + dim, LANES):
            max_logits = maximum(max_logits, load(logits, offset))
        max_logit = reduce_max(max_logits)
        for offset in range(start, start + dim, LANES):
            shifted = (load(logits, offset) - max_logit) * factor
            store(logits, offset, shifted)
            sums = sums + compute_exp(shifted)
        log_sum = np.log(reduce_sum(sums))
        for offset in range(0, dim, LANES):
            store(logits, start + offset, load(logits, start + offset) - log_sum - load(penalties, offset))


@jit_kernel
def select_top_candidates(scores: Array, top_k: int) -> tuple[Array, Array]:
    """Return `Candidates` that include EOS and the `top_k` best other tokens, in order. `scores` is overwritten."""
    row_count, dim = scores.shape
    token_ids, counts = np.empty((row_count, dim), np.int32), np.empty(row_count, np.int64)
    lane_maxima, width = np.empty(LANES, np.float32), 0
    for row in range(row_count):
        maxima = broadcast_scalar(-np.inf)
        for offset in range(row * dim, (row + 1) * dim, LANES):
            maxima = maximum(load(scores, offset), maxima)
        # More than `top_k` tokens reach the threshold if more than `top_k` of the lanes' maxima do.
        store(lane_maxima, 0, maxima)
        threshold = np.float32(-np.inf)
        for lane in range(LANES):
            is_lower_bound = count_set_bits(compare_at_least(maxima, lane_maxima[lane])) > top_k
            threshold = max(threshold, lane_maxima[lane] if is_lower_bound else np.float32(-np.inf))
        count = 0
        for column in range(0, dim, LANES):
            mask = compare_at_least(load(scores, row * dim + column), threshold) | (0 if column else 1 << EOS)
            while mask:
                token_ids[row, count] = token_id = column + count_trailing_zeros(mask)
                scores[row, count] = scores[row, token_id]
                count, mask = count + 1, mask & (mask - 1)
        counts[row], width = count, max(width, count)
    top_scores, top_ids = np.empty((row_count, width), np.float32), np.empty((row_count, width), np.int32)
    for row in range(row_count):
        for column in range(width):
            is_candidate = column < counts[row]
            top_scores[row, column] = scores[row, column] if is_candidate else -np.inf
            top_ids[row, column] = token_ids[row, column] if is_candidate else 0
    return top_scores, top_ids
