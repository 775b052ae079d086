"""The state of a beam search. `beam_rules.py` has the rules."""

import math

import numpy as np

from charnmt_plugin.search.beam_rules import (
    ACTIVE_COUNT,
    FIRST_FINISHED,
    MAX_LENGTH,
    NODE_COUNT,
    PARENT,
    TOKEN,
    Beams,
    extend_beams,
    has_free_nodes,
    start_sentences,
)
from charnmt_plugin.search.hypothesis import Candidates, Hypothesis
from charnmt_plugin.search.nbest import build_nbest_lists
from charnmt_plugin.search.options import SearchOptions

Array = np.ndarray

_MIN_NODE_COUNT = 2**15


class BeamSearchState:
    """The beams of a batch or queue. `token_ids` and `parent_indices` are the next decoder step's inputs."""

    def __init__(
        self,
        max_lengths: Array,
        character_counts: Array,
        options: SearchOptions,
        margin: float,
        batch_size: int | None = None,
    ) -> None:
        """Create one empty hypothesis per sentence.

        `max_lengths` has each sentence's maximum output length, and `character_counts` each token's length. With
        `batch_size`, the caller starts the sentences in `beams` itself, and runs at most that many at a time.
        """
        sentence_count = len(max_lengths)
        self._options = options
        self.beams = beams = Beams(
            active=np.empty((4, (batch_size or sentence_count) * options.beam), np.int64),
            sentences=np.zeros((sentence_count, FIRST_FINISHED + options.beam), np.int64),
            best_finished_scores=np.full(sentence_count, -np.inf),
            nodes=np.zeros((1, 4), np.int32),
            cumulative_scores=np.zeros(1, np.float32),
            counts=np.zeros(2, np.int64),
            character_counts=character_counts,
            min_len=math.ceil(options.min_len),
            lenpen=float(options.lenpen),
            margin=float(margin),
        )
        beams.sentences[:, MAX_LENGTH], beams.counts[NODE_COUNT] = max_lengths, 1
        start_sentences(beams.active, beams.counts, 0, 0 if batch_size else sentence_count)

    @property
    def token_ids(self) -> Array:
        return self.beams.active[TOKEN, : self.beams.counts[ACTIVE_COUNT]]

    @property
    def parent_indices(self) -> Array:
        return self.beams.active[PARENT, : self.beams.counts[ACTIVE_COUNT]]

    def extend_hypotheses(self, candidates: Candidates) -> None:
        """Select the hypotheses of the next step. This overwrites `token_ids` and `parent_indices`."""
        self.ensure_free_nodes()
        extend_beams(self.beams, candidates.scores, candidates.token_ids)

    def ensure_free_nodes(self) -> None:
        """Replace `beams` if its tree has no room for another step."""
        beams = self.beams
        if not has_free_nodes.py_func(beams):
            node_count = max(4 * (len(beams.nodes) + 2 * beams.active.shape[1]), _MIN_NODE_COUNT)
            self.beams = beams._replace(
                nodes=_grow_array(beams.nodes, node_count),
                cumulative_scores=_grow_array(beams.cumulative_scores, node_count),
            )

    def get_results(self) -> list[list[Hypothesis]]:
        return build_nbest_lists(self.beams, self._options)


def _grow_array(array: Array, length: int) -> Array:
    grown = np.empty((length, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
