"""The compiled steps of decoding: encoding a source, and extending hypotheses by one token."""

from typing import NamedTuple

import numpy as np
from numba import types

from charnmt_plugin.backends.cpu_int8.attention import KVSlotTable, write_kv_cache
from charnmt_plugin.backends.cpu_int8.embeddings import EMBEDDINGS_TYPE, EmbeddingTables, embed_tokens
from charnmt_plugin.backends.cpu_int8.gemm import MATRIX
from charnmt_plugin.backends.cpu_int8.kv_cache import (
    KV_CACHE_TYPE,
    LENGTH,
    PREVIOUS_SLOT,
    SOURCE_SLOT,
    TOKEN,
    WORD_INDEX,
    WORD_LENGTH,
    KVCache,
    allocate_slots,
)
from charnmt_plugin.backends.cpu_int8.layers import LAYERS_TYPE, QuantizedLayers, run_layers
from charnmt_plugin.backends.cpu_int8.simd import (
    HAS_AVX2,
)
from charnmt_plugin.search.numba_jit import jit_entry_point, jit_kernel
from charnmt_plugin.tokenization.ngram_hashing import MAX_NGRAM_SIZE

Array = np.ndarray


class QuantizedModel(NamedTuple):
    encoder: QuantizedLayers  # Its output projection computes every decoder layer's cross-attention keys and values.
    decoder: QuantizedLayers  # Its output projection gives the padding tokens a logit of -inf.
    target_embeddings: EmbeddingTables


MODEL_TYPE = types.NamedTuple([LAYERS_TYPE, LAYERS_TYPE, EMBEDDINGS_TYPE], QuantizedModel)


@jit_entry_point(MODEL_TYPE, KV_CACHE_TYPE, MATRIX, is_supported=HAS_AVX2)
def encode_source(model: QuantizedModel, cache: KVCache, embeddings: Array) -> int:
    """Run the encoder on one source, which takes a free slot for each row. Return the slot of the empty hypothesis."""
    length, entry_size = len(embeddings), model.encoder.kv_entry_size
    table = KVSlotTable(np.empty(length, np.int64), np.empty((length, 2), np.int64))
    slots = allocate_slots(cache.free_slots, length)
    _link_source_slots(cache.links, slots, table.slots, table.spans)
    entries, scales = np.empty((1, length, entry_size), np.int16), np.empty((1, length, 2), np.float32)
    keys_values = run_layers(model.encoder, embeddings, entries, scales, table.slots, table, table)
    for layer in range(len(cache.entries)):
        write_kv_cache(keys_values, layer * cache.entries.shape[2], cache.entries[layer], cache.scales[layer], slots)
    return slots[-1]


@jit_kernel
def _link_source_slots(links: Array, slots: Array, encoder_slots: Array, encoder_spans: Array) -> None:
    for index, slot in enumerate(slots):
        links[PREVIOUS_SLOT, slot], links[SOURCE_SLOT, slot] = slots[index - 1], slots[-1]
        links[LENGTH, slot], links[WORD_INDEX, slot], links[WORD_LENGTH, slot] = index + 1, 0, 0
        encoder_slots[index], encoder_spans[index, 0], encoder_spans[index, 1] = index, 0, len(slots)


@jit_kernel
def _build_slot_table(links: Array, last_slots: Array) -> KVSlotTable:
    """List the source or the prefix that ends at each slot. Adjacent rows with one last slot share their list."""
    spans, slot_count = np.empty((len(last_slots), 2), np.int64), 0
    for slot in last_slots:
        slot_count += links[LENGTH, slot]
    slots, start, length = np.empty(slot_count, np.int64), 0, 0
    for row, slot in enumerate(last_slots):
        if row == 0 or slot != last_slots[row - 1]:
            start, length = start + length, links[LENGTH, slot]
            for index in range(start + length - 1, start - 1, -1):
                slots[np.uint64(index)], slot = slot, links[PREVIOUS_SLOT, np.uint64(slot)]
        spans[row, 0], spans[row, 1] = start, length
    return KVSlotTable(slots, spans)


@jit_kernel
def _append_tokens(
    tables: EmbeddingTables, links: Array, token_ids: Array, parent_slots: Array, slots: Array
) -> tuple[Array, Array]:
    """Link each token's slot to its parent's. Return the tokens' embeddings and their sources' last slots."""
    windows = np.empty(len(slots) * MAX_NGRAM_SIZE, np.int64)  # Each row's last tokens.
    spans, positions = np.empty((len(slots), 3), np.int64), np.empty(len(slots), np.int64)
    source_slots = np.empty(len(slots), np.int64)
    for row, slot in enumerate(slots):
        parent, token_id = parent_slots[row], token_ids[row]
        source_slots[row], word_index = links[SOURCE_SLOT, parent], links[WORD_INDEX, parent]
        length = 1 if parent == source_slots[row] else links[LENGTH, parent] + 1
        word_length, ends_word = links[WORD_LENGTH, parent] + 1, tables.ends_word[token_id]
        links[PREVIOUS_SLOT, slot], links[SOURCE_SLOT, slot] = parent, source_slots[row]
        links[LENGTH, slot], links[TOKEN, slot] = length, token_id
        links[WORD_INDEX, slot], links[WORD_LENGTH, slot] = word_index + ends_word, 0 if ends_word else word_length
        positions[row] = word_index if tables.uses_word_positions else length - 1
        end = (row + 1) * MAX_NGRAM_SIZE
        spans[row, 0], spans[row, 1], spans[row, 2] = end - min(word_length, MAX_NGRAM_SIZE), end - 1, end
        for index in range(end - 1, spans[row, 0] - 1, -1):
            windows[index], slot = links[TOKEN, slot], links[PREVIOUS_SLOT, slot]
    return embed_tokens(tables, windows, spans, positions), source_slots


@jit_entry_point(MODEL_TYPE, KV_CACHE_TYPE, types.int64[::1], types.int64[::1], is_supported=HAS_AVX2)
def decode_tokens(model: QuantizedModel, cache: KVCache, token_ids: Array, parent_slots: Array) -> tuple[Array, Array]:
    """Append each token to the hypothesis at its parent slot. Return the logits and the slots, which must be free."""
    slots = allocate_slots(cache.free_slots, len(token_ids))
    embeddings, source_slots = _append_tokens(model.target_embeddings, cache.links, token_ids, parent_slots, slots)
    prefix_table, source_table = _build_slot_table(cache.links, slots), _build_slot_table(cache.links, source_slots)
    return run_layers(model.decoder, embeddings, cache.entries, cache.scales, slots, prefix_table, source_table), slots
