"""Beam search as one compiled loop, which starts the next source whenever one finishes (continuous batching)."""

import numpy as np
from numba import types
from numba.core.typing import Context

from charnmt_plugin.backends.cpu_int8.candidates import convert_to_scores, select_top_candidates
from charnmt_plugin.backends.cpu_int8.gemm import MATRIX
from charnmt_plugin.backends.cpu_int8.kv_cache import KV_CACHE_TYPE, KVCache, release_slots
from charnmt_plugin.backends.cpu_int8.llvm_emitter import I64, Emitter, Lowering, define_lowering, intrinsic
from charnmt_plugin.backends.cpu_int8.simd import HAS_AVX2
from charnmt_plugin.backends.cpu_int8.steps import (
    MODEL_TYPE,
    QuantizedModel,
    decode_tokens,
    encode_source,
)
from charnmt_plugin.search.beam_rules import (
    ACTIVE_COUNT,
    BEAMS_TYPE,
    FIRST_FINISHED,
    PARENT,
    SENTENCE,
    TOKEN,
    Beams,
    extend_beams,
    has_free_nodes,
    start_sentences,
)
from charnmt_plugin.search.numba_jit import jit_entry_point

Array = np.ndarray
_INDICES = types.int64[::1]
_MAX_STEPS_PER_CALL = 256  # Python handles signals only between calls.


@intrinsic
def _increment_atomically(_: Context, counter: types.Array) -> Lowering:
    """Add 1 to `counter[0]`, and return its previous value."""

    def emit_ir(emitter: Emitter) -> object:
        return emitter.builder.atomic_rmw("add", emitter.get_address(0, I64, I64(0)), I64(1), "monotonic")

    return define_lowering(types.int64(counter), emit_ir)


@jit_entry_point(
    *(MODEL_TYPE, KV_CACHE_TYPE, BEAMS_TYPE, MATRIX, _INDICES, _INDICES, _INDICES, _INDICES),
    *(types.int64, types.float64, types.float32[::1]),
    is_supported=HAS_AVX2,
)
def run_beam_search(
    model: QuantizedModel,
    cache: KVCache,
    beams: Beams,
    embeddings: Array,
    row_starts: Array,
    next_sentence: Array,
    source_slots: Array,
    parent_slots: Array,
    batch_size: int,
    temperature: float,
    penalties: Array,
) -> int:
    """Run up to `_MAX_STEPS_PER_CALL` steps. Return the free slot count that the next call needs, or 0 when done.

    `row_starts` divides `embeddings` into sentences. Threads take sentences from the shared counter
    `next_sentence`. The search resumes from `source_slots`, which has an entry for each sentence, and `parent_slots`,
    which has one for each column of `beams.active`.
    """
    active, counts = beams.active, beams.counts
    beam_size = beams.sentences.shape[1] - FIRST_FINISHED
    running, max_source_length = np.empty(batch_size, np.int64), 0
    for sentence in range(len(source_slots)):
        max_source_length = max(max_source_length, row_starts[sentence + 1] - row_starts[sentence])
    for _ in range(_MAX_STEPS_PER_CALL):
        running_count = 0
        for row in range(counts[ACTIVE_COUNT]):
            if row == 0 or active[SENTENCE, row] != active[SENTENCE, row - 1]:
                running[running_count] = active[SENTENCE, row]
                running_count += 1
        while running_count < batch_size:
            if cache.free_slots[0] < max_source_length:
                return max_source_length
            sentence = _increment_atomically(next_sentence)
            if sentence >= len(source_slots):
                break
            source = embeddings[row_starts[sentence] : row_starts[sentence + 1]]
            source_slots[sentence] = parent_slots[counts[ACTIVE_COUNT]] = encode_source(model, cache, source)
            start_sentences(active, counts, sentence, sentence + 1)
            running[running_count] = sentence
            running_count += 1

        row_count = counts[ACTIVE_COUNT]
        if not row_count or cache.free_slots[0] < row_count or not has_free_nodes(beams):
            return row_count
        scores, slots = decode_tokens(model, cache, active[TOKEN][:row_count], parent_slots[:row_count])
        convert_to_scores(scores, temperature, penalties)
        top_scores, token_ids = select_top_candidates(scores, beam_size)
        extend_beams(beams, top_scores, token_ids)
        row = 0
        for index in range(running_count):
            first_row = row
            while row < counts[ACTIVE_COUNT] and active[SENTENCE, row] == running[index]:
                parent_slots[row] = slots[active[PARENT, row]]
                row += 1
            if row == first_row:
                release_slots(cache.links, cache.free_slots, source_slots[running[index]])
    return max(counts[ACTIVE_COUNT], 1)
