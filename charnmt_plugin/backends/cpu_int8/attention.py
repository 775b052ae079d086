"""Attention in int16, to any list of KV cache slots, with one scale per query, key and value.

Four heads are interleaved, so that each SIMD lane belongs to one head and no dot product needs a horizontal sum. A
group of four heads has the layout [head_dim / 2, 4, 2] in queries and keys, and [head_dim, 4] in values and outputs.
"""

from typing import NamedTuple

import numpy as np

from charnmt_plugin.backends.cpu_int8.integer_simd import (
    CHUNK_SIZE,
    add_weighted_chunk,
    create_zero_chunk,
    dot_four_keys,
    load_chunk,
    store_chunk,
)
from charnmt_plugin.backends.cpu_int8.simd import (
    LANES,
    broadcast_scalar,
    compute_exp,
    load,
    max_quads,
    maximum,
    multiply_add,
    prefetch,
    reduce_max,
    store,
    store_quad,
    sum_quads,
)
from charnmt_plugin.search.numba_jit import jit_kernel

Array = np.ndarray

HEADS_PER_GROUP = 4
_MAX_KEY = 8191  # Also for queries: the 32 products of a head in one chunk sum to less than 2 ** 31.
_MAX_VALUE = 32_000
_WEIGHT_SUM = 32_767
_LINE_SIZE = 32  # The int16 elements in a CPU cache line.


class KVSlotTable(NamedTuple):
    """Lists the KV cache slots that each row attends to: `slots[start : start + length]`."""

    slots: Array
    spans: Array  # [rows, 2]: start, length


@jit_kernel
def _quantize_to_int16(inputs: Array, start: int, dim: int, output: Array, output_start: int, max_value: int) -> float:
    """Quantize `dim` elements to at most `max_value`, and return their scale."""
    max_squares = broadcast_scalar(1e-30)
    for chunk in range(start, start + dim, CHUNK_SIZE):
        chunk_squares = broadcast_scalar(0.0)
        for lane in range(0, CHUNK_SIZE, LANES):
            chunk_squares = maximum(chunk_squares, load(inputs, chunk + lane) * load(inputs, chunk + lane))
        max_squares = maximum(max_squares, chunk_squares)
    max_magnitude = np.sqrt(reduce_max(max_squares))
    factor = np.float32(max_value) / max_magnitude
    for chunk in range(0, dim, CHUNK_SIZE):
        for lane in range(0, CHUNK_SIZE, LANES):
            store(output, output_start + chunk + lane, load(inputs, start + chunk + lane) * factor)
    return max_magnitude / np.float32(max_value)


@jit_kernel
def write_kv_cache(projected: Array, first_column: int, entries: Array, scales: Array, slots: Array) -> None:
    """Store each row's key and value, which start at `first_column`, in one layer's KV cache."""
    dim = entries.shape[1] // 2
    for row, slot in enumerate(slots):
        start = row * projected.shape[1] + first_column
        for part, max_value in enumerate((_MAX_KEY, _MAX_VALUE)):
            entry = (2 * slot + part) * dim
            scales[slot, part] = _quantize_to_int16(projected, start + part * dim, dim, entries, entry, max_value)


@jit_kernel
def compute_attention(queries: Array, group_dim: int, entries: Array, scales: Array, table: KVSlotTable) -> Array:
    """Attend with pre-scaled `queries` to one layer's [slots, key and value] `entries` and their `scales`."""
    slots, spans, dim = table.slots, table.spans, entries.shape[1] // 2
    output = np.empty((len(queries), dim), np.float32)
    capacity = 4 + spans[:, 1].max()  # Keys are processed in fours.
    offsets = np.empty(capacity, np.int64)
    key_scales, value_scales = np.empty(4 * capacity, np.float32), np.empty(4 * capacity, np.float32)
    scores, weights = np.empty(4 * capacity, np.float32), np.empty(4 * capacity, np.int16)  # [keys, 4 heads]
    query, sums = np.empty(dim, np.int16), np.empty(CHUNK_SIZE, np.int16)
    for row in range(len(queries)):
        start, length = spans[row, 0], spans[row, 1]
        padded_length = (length + 3) & ~3
        if row == 0 or start != spans[row - 1, 0]:
            for index in range(padded_length):
                slot = np.uint64(slots[np.uint64(start + min(index, length - 1))])
                offsets[index] = np.int64(slot) * 2 * dim
                store_quad(key_scales, 4 * index, scales[slot, 0])
                store_quad(value_scales, 4 * index, scales[slot, 1])
        # The hardware cannot predict scattered slots. A sentence's later hypotheses find them in the CPU cache.
        if row == 0 or slots[start] != slots[spans[row - 1, 0]]:
            for index in range(length):
                for chunk in range(offsets[index], offsets[index] + 2 * dim, CHUNK_SIZE):
                    for line in range(0, CHUNK_SIZE, _LINE_SIZE):
                        prefetch(entries, chunk + line)
        query_scale = _quantize_to_int16(queries, row * queries.shape[1], dim, query, np.int64(0), np.int64(_MAX_KEY))
        for group in range(0, dim, group_dim):
            for offset in range(0, 4 * padded_length, LANES):
                store(scores, offset, 0.0)
            for index in range(length, padded_length):
                store_quad(scores, 4 * index, -np.inf)
            max_scores = broadcast_scalar(0.0)
            for column in range(group, group + group_dim, CHUNK_SIZE):
                query_chunk, max_scores = load_chunk(query, column), broadcast_scalar(-np.inf)
                for index in range(0, padded_length, 4):
                    products = dot_four_keys(query_chunk, entries, column, offsets, index)
                    partial_scores = multiply_add(products, load(key_scales, 4 * index), load(scores, 4 * index))
                    store(scores, 4 * index, partial_scores)
                    max_scores = maximum(max_scores, partial_scores)

            max_scores, exp_sums, weight_sums = max_quads(max_scores), broadcast_scalar(0.0), broadcast_scalar(0.0)
            for offset in range(0, 4 * padded_length, LANES):
                exps = compute_exp((load(scores, offset) - max_scores) * query_scale)
                scaled_exps = exps * load(value_scales, offset)
                store(scores, offset, scaled_exps)
                exp_sums, weight_sums = exp_sums + exps, weight_sums + scaled_exps
            weight_sums = sum_quads(weight_sums)
            weight_factors = _WEIGHT_SUM / weight_sums
            for offset in range(0, 4 * padded_length, LANES):
                store(weights, offset, load(scores, offset) * weight_factors)

            output_scales = weight_sums / sum_quads(exp_sums)
            for column in range(group, group + group_dim, CHUNK_SIZE):
                chunk_sums = create_zero_chunk()
                for index in range(length):
                    values = load_chunk(entries, offsets[index] + dim + column)
                    chunk_sums = add_weighted_chunk(chunk_sums, values, weights, 4 * index)
                store_chunk(sums, 0, chunk_sums)
                for lane in range(0, CHUNK_SIZE, LANES):
                    store(output, row * dim + column + lane, load(sums, lane) * output_scales)
    return output
