"""The rules of beam search, compiled: fairseq's, plus pruning of the hypotheses that trail the best by a margin.

Hypotheses are paths in an append-only tree of backpointers, so reordering the beam copies no tokens. Each sentence
advances independently, so a backend may start one at any step.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from charnmt_plugin.search.numba_jit import jit_entry_point, jit_kernel
from charnmt_plugin.tokenization.tokenizer import EOS

Array = np.ndarray

SENTENCE, NODE, TOKEN, PARENT = range(4)  # Rows of `active`. PARENT is a column of the previous step.
# Columns of `sentences`. The nodes of a sentence's finished hypotheses start at FIRST_FINISHED.
MAX_LENGTH, FINISHED_COUNT, FIRST_FINISHED = range(3)
PREVIOUS_NODE, LAST_TOKEN, TOKEN_COUNT, CHARACTER_COUNT = range(4)  # Columns of `nodes`.
ACTIVE_COUNT, NODE_COUNT = range(2)  # Elements of `counts`.


class Beams(NamedTuple):
    active: Array  # A column for each unfinished hypothesis. Those of a sentence are adjacent.
    sentences: Array
    best_finished_scores: Array  # [sentences]
    nodes: Array  # Node 0 is the root.
    cumulative_scores: Array  # [nodes]
    counts: Array
    character_counts: Array  # [vocab_size]
    min_len: int
    lenpen: float
    margin: float


_INDICES, _INDEX_MATRIX = types.int64[::1], types.int64[:, ::1]
_ARRAY_TYPES = (
    _INDEX_MATRIX,
    _INDEX_MATRIX,
    types.float64[::1],
    types.int32[:, ::1],
    types.float32[::1],
    _INDICES,
    _INDICES,
)
BEAMS_TYPE = types.NamedTuple([*_ARRAY_TYPES, types.int64, types.float64, types.float64], Beams)


@jit_entry_point(_INDEX_MATRIX, _INDICES, types.int64, types.int64)
def start_sentences(active: Array, counts: Array, start: int, end: int) -> None:
    """Add an empty hypothesis for each sentence from `start` to `end`. Its parent is the sentence's index."""
    for sentence in range(start, end):
        column = counts[ACTIVE_COUNT]
        active[SENTENCE, column] = active[PARENT, column] = sentence
        active[NODE, column], active[TOKEN, column] = 0, EOS  # fairseq's decoders start from EOS.
        counts[ACTIVE_COUNT] += 1


@jit_entry_point(BEAMS_TYPE, types.float32[:, ::1], types.int32[:, ::1])
def extend_beams(beams: Beams, log_probs: Array, candidate_ids: Array) -> None:
    """Append each sentence's best `Candidates` to the tree, and replace the active hypotheses.

    `beams.nodes` must have room for twice the capacity of `beams.active`.
    """
    active, sentences, best_finished_scores, nodes, cumulative_scores, counts, character_counts, _, _, _ = beams
    min_len, margin, beam_size = beams.min_len, beams.margin, sentences.shape[1] - FIRST_FINISHED
    row_sentences, row_nodes = active[SENTENCE, : len(log_probs)].copy(), active[NODE, : len(log_probs)].copy()
    # The 2 × beam_size best candidates, since each hypothesis can contribute an EOS, plus one overflow entry.
    top_scores = np.empty(2 * beam_size + 1, np.float32)
    top_candidates = np.empty((2 * beam_size + 1, 2), np.int64)  # The parent's row and the token ID.
    row = active_count = 0
    while row < len(log_probs):
        sentence, step, top_count = row_sentences[row], nodes[row_nodes[row], TOKEN_COUNT], 0
        length_penalty = float(step + 1) ** beams.lenpen
        # The threshold uses the best finished hypothesis's normalized score, extrapolated to the current length.
        prune_threshold = best_finished_scores[sentence] * length_penalty - margin
        while row < len(log_probs) and row_sentences[row] == sentence:
            prefix_score, id_row = cumulative_scores[row_nodes[row]], row if len(candidate_ids) > 1 else 0
            must_end = max(step, nodes[row_nodes[row], CHARACTER_COUNT]) >= sentences[sentence, MAX_LENGTH]
            for column in range(log_probs.shape[1]):
                score = prefix_score + log_probs[row, column]
                if not score > prune_threshold:
                    continue
                token_id = candidate_ids[id_row, column]
                if (token_id == EOS and step < min_len) or (token_id != EOS and must_end and step >= min_len):
                    continue
                index = top_count
                while index and top_scores[index - 1] < score:  # Insertion sort.
                    top_scores[index] = top_scores[index - 1]
                    top_candidates[index, 0] = top_candidates[index - 1, 0]
                    top_candidates[index, 1] = top_candidates[index - 1, 1]
                    index -= 1
                top_scores[index], top_candidates[index, 0], top_candidates[index, 1] = score, row, token_id
                top_count = min(top_count + 1, 2 * beam_size)
                min_top_score = top_scores[top_count - 1] if top_count == 2 * beam_size else -np.inf
                prune_threshold = max(prune_threshold, top_scores[0] - margin, min_top_score)
            row += 1

        beam_start = active_count
        for rank in range(top_count):
            parent, token_id, score = top_candidates[rank, 0], top_candidates[rank, 1], top_scores[rank]
            finished_count = sentences[sentence, FINISHED_COUNT]
            if finished_count == beam_size or active_count - beam_start == beam_size or score < top_scores[0] - margin:
                break
            if token_id == EOS and rank >= beam_size:
                continue
            node, previous_node = counts[NODE_COUNT], row_nodes[parent]
            counts[NODE_COUNT] += 1
            cumulative_scores[node] = score
            nodes[node, PREVIOUS_NODE], nodes[node, LAST_TOKEN] = previous_node, token_id
            nodes[node, TOKEN_COUNT] = step + 1
            nodes[node, CHARACTER_COUNT] = nodes[previous_node, CHARACTER_COUNT] + character_counts[token_id]
            if token_id == EOS:
                sentences[sentence, FIRST_FINISHED + finished_count] = node
                sentences[sentence, FINISHED_COUNT] = finished_count + 1
                best_finished_scores[sentence] = max(best_finished_scores[sentence], score / length_penalty)
            else:
                active[SENTENCE, active_count], active[NODE, active_count] = sentence, node
                active[TOKEN, active_count], active[PARENT, active_count] = token_id, parent
                active_count += 1
        if sentences[sentence, FINISHED_COUNT] == beam_size:
            active_count = beam_start
    counts[ACTIVE_COUNT] = active_count


@jit_kernel
def has_free_nodes(beams: Beams) -> bool:
    """Return whether the tree has room for a call of `extend_beams`."""
    return beams.counts[NODE_COUNT] + 2 * beams.active.shape[1] <= len(beams.nodes)
