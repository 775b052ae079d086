"""Ancestral sampling, optionally from the top k tokens or from the nucleus (Holtzman et al., 2020)."""

import math
import random
from collections.abc import Sequence
from itertools import batched

import numpy as np

from charnmt_plugin.search.hypothesis import Candidates, Hypothesis, make_hypothesis
from charnmt_plugin.search.options import SamplingOptions, SearchOptions
from charnmt_plugin.tokenization.tokenizer import EOS


class SamplingState:
    """Draws `nbest` independent samples for each source. It has the interface of `BeamSearchState`.

    Each sample has its own random generator, seeded by its source's entry in `source_indices`, so the result does not
    depend on batches or threads.
    """

    def __init__(
        self,
        max_lengths: np.ndarray,
        character_counts: np.ndarray,
        options: SearchOptions,
        sampling: SamplingOptions,
        source_indices: Sequence[int],
    ) -> None:
        self._options, self._sampling, self._character_counts = options, sampling, character_counts
        self._rngs = [
            random.Random(f"{sampling.seed} {index} {rank}")
            for index in source_indices
            for rank in range(options.nbest)
        ]
        sample_count = len(self._rngs)
        self._max_lengths = max_lengths.repeat(options.nbest)
        self._output_character_counts = np.zeros(sample_count, np.int64)
        self._is_truncated = np.zeros(sample_count, bool)
        self._active_samples = np.arange(sample_count)
        self._steps: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # Sample indices, token IDs, scores.
        self.token_ids = np.full(sample_count, EOS)
        self.parent_indices = self._active_samples // options.nbest

    def extend_hypotheses(self, candidates: Candidates) -> None:
        """Draw one token for each active sample."""
        samples, step, scores = self._active_samples, len(self._steps), candidates.scores
        is_eos = candidates.token_ids == EOS
        must_end = np.maximum(step, self._output_character_counts[samples]) >= self._max_lengths[samples]
        must_end &= step >= self._options.min_len
        is_forbidden = is_eos if step < self._options.min_len else ~is_eos & must_end[:, None]
        columns = self._sample_columns(np.where(is_forbidden, -np.inf, scores))
        rows = np.arange(len(samples))
        token_ids = np.broadcast_to(candidates.token_ids, scores.shape)[rows, columns].astype(np.int64)
        token_scores = scores[rows, columns]

        self._steps.append((samples, token_ids, token_scores))
        self._output_character_counts[samples] += self._character_counts[token_ids]
        self._is_truncated[samples] = must_end
        self.parent_indices = np.flatnonzero((token_ids != EOS) & np.isfinite(token_scores))
        self.token_ids, self._active_samples = token_ids[self.parent_indices], samples[self.parent_indices]

    def get_results(self) -> list[list[Hypothesis]]:
        """Return each source's samples, unsorted. A sample with a non-finite score is omitted.

        Sorting here would correlate the samples of a line's segments, which are concatenated by index.
        """
        samples, token_ids, token_scores = map(np.concatenate, zip(*self._steps, strict=True))
        order, ends = samples.argsort(kind="stable"), np.bincount(samples).cumsum()[:-1]
        hypotheses = [
            make_hypothesis(token_ids[indices], token_scores[indices], self._options.lenpen, is_truncated)
            for indices, is_truncated in zip(np.split(order, ends), self._is_truncated.tolist(), strict=True)
        ]
        groups = batched(hypotheses, self._options.nbest)
        return [[sample for sample in group if math.isfinite(sample.score)] for group in groups]

    def _sample_columns(self, scores: np.ndarray) -> np.ndarray:
        """Sample a column of each row by inverting the cumulative distribution."""
        top_k, top_p = self._sampling.top_k, self._sampling.top_p
        order = (-scores).argsort(axis=1, kind="stable")[:, :top_k] if top_k or top_p else None
        if order is not None:
            scores = np.take_along_axis(scores, order, axis=1)
        with np.errstate(invalid="ignore"):  # A diverged model's scores are NaN.
            cumulative = np.exp(scores - scores.max(axis=1, keepdims=True)).cumsum(axis=1, dtype=np.float64)
        total_mass = cumulative[:, -1:]
        if top_p:  # The nucleus ends with the token that brings its mass to top_p.
            total_mass = np.take_along_axis(
                cumulative, (cumulative < top_p * total_mass).sum(axis=1, keepdims=True), axis=1
            )
        uniforms = np.array([self._rngs[sample].random() for sample in self._active_samples.tolist()])
        columns = (cumulative <= uniforms[:, None] * total_mass).sum(axis=1)
        return columns if order is None else order[np.arange(len(order)), columns]
