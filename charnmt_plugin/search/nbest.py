"""The n-best lists of a finished beam search."""

import numpy as np
from numba import types

from charnmt_plugin.search.beam_rules import (
    BEAMS_TYPE,
    CHARACTER_COUNT,
    FINISHED_COUNT,
    FIRST_FINISHED,
    LAST_TOKEN,
    MAX_LENGTH,
    PREVIOUS_NODE,
    TOKEN_COUNT,
    Beams,
)
from charnmt_plugin.search.hypothesis import Hypothesis
from charnmt_plugin.search.numba_jit import jit_entry_point
from charnmt_plugin.search.options import SearchOptions

Array = np.ndarray


def build_nbest_lists(beams: Beams, options: SearchOptions) -> list[list[Hypothesis]]:
    """Return each sentence's `nbest` hypotheses, best first.

    Under the default maximum length, a truncated hypothesis ranks after all that are not truncated.
    """
    paths, scores = _rank_hypotheses(beams, options.nbest, not options.has_explicit_max_length)
    tokens, token_scores = _backtrack_paths(beams, paths)
    results: list[list[Hypothesis]] = [[] for _ in range(len(beams.sentences))]
    for (sentence, _, start, end, is_truncated), score in zip(paths.tolist(), scores.tolist(), strict=True):
        results[sentence].append(Hypothesis(tokens[start:end], token_scores[start:end], score, bool(is_truncated)))
    return results


@jit_entry_point(BEAMS_TYPE, types.int64, types.boolean)
def _rank_hypotheses(beams: Beams, nbest: int, demotes_truncated: bool) -> tuple[Array, Array]:
    """Return the selected paths and their normalized scores.

    A path's columns are its sentence, its last node, its start and end among all paths' tokens, and its truncation.
    """
    nodes, sentences, beam_size = beams.nodes, beams.sentences, beams.sentences.shape[1] - FIRST_FINISHED
    paths, path_scores = np.empty((len(sentences) * nbest, 5), np.int64), np.empty(len(sentences) * nbest, np.float64)
    scores, is_truncated = np.empty(beam_size, np.float64), np.empty(beam_size, np.int64)
    order = np.empty(beam_size, np.int64)
    path = end = 0
    for sentence in range(len(sentences)):
        finished_count = sentences[sentence, FINISHED_COUNT]
        for index in range(finished_count):
            node = sentences[sentence, FIRST_FINISHED + index]
            scores[index] = beams.cumulative_scores[node] / np.float64(nodes[node, TOKEN_COUNT]) ** beams.lenpen
            length = max(nodes[node, TOKEN_COUNT] - 1, nodes[node, CHARACTER_COUNT])
            is_truncated[index], rank = length >= sentences[sentence, MAX_LENGTH], index
            while rank:  # Insertion sort.
                other = order[rank - 1]
                demotion = (is_truncated[index] - is_truncated[other]) * demotes_truncated
                if demotion > 0 or (demotion == 0 and scores[other] >= scores[index]):
                    break
                order[rank], rank = other, rank - 1
            order[rank] = index
        for rank in range(min(nbest, finished_count)):
            node = sentences[sentence, FIRST_FINISHED + order[rank]]
            paths[path, 0], paths[path, 1], paths[path, 2] = sentence, node, end
            end += nodes[node, TOKEN_COUNT]
            paths[path, 3], paths[path, 4], path_scores[path] = end, is_truncated[order[rank]], scores[order[rank]]
            path += 1
    return paths[:path], path_scores[:path]


@jit_entry_point(BEAMS_TYPE, types.int64[:, ::1])
def _backtrack_paths(beams: Beams, paths: Array) -> tuple[Array, Array]:
    """Return the concatenated tokens and token scores of `paths`."""
    nodes, cumulative_scores, token_count = beams.nodes, beams.cumulative_scores, paths[-1, 3] if len(paths) else 0
    tokens, scores = np.empty(token_count, np.int64), np.empty(token_count, np.float32)
    for path in range(len(paths)):
        node, start, end = paths[path, 1], paths[path, 2], paths[path, 3]
        for offset in range(end - 1, start - 1, -1):
            previous_node = np.int64(nodes[node, PREVIOUS_NODE])
            tokens[offset] = nodes[node, LAST_TOKEN]
            scores[offset] = cumulative_scores[node] - cumulative_scores[previous_node]
            node = previous_node
    return tokens, scores
