"""Bootstrap resampling over segments (Koehn, 2004). All systems use the same resamples, so comparisons are paired."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from charnmt_plugin.evaluation.metrics import Metric, compute_corpus_score

RESAMPLE_COUNT = 1_000
_SEED = 12345


class PairedDifference(TypedDict):
    difference: float
    difference_interval: list[float]
    p_value: float


@dataclass(frozen=True)
class BootstrapEstimate:
    score: float
    resampled: np.ndarray  # [RESAMPLE_COUNT]

    @property
    def interval(self) -> list[float]:
        """Return the bounds of the 95% percentile confidence interval."""
        sorted_scores = np.sort(self.resampled).tolist()
        return [sorted_scores[RESAMPLE_COUNT // 40], sorted_scores[-1 - RESAMPLE_COUNT // 40]]

    def compute_paired_difference(self, other: "BootstrapEstimate") -> PairedDifference:
        """Return this score minus that of `other`, with a confidence interval and a two-sided p-value."""
        delta = BootstrapEstimate(self.score - other.score, self.resampled - other.resampled)
        is_as_extreme = np.abs(delta.resampled - delta.resampled.mean()) >= abs(delta.score)
        p_value = (int(is_as_extreme.sum()) + 1) / (RESAMPLE_COUNT + 1)
        return {"difference": delta.score, "difference_interval": delta.interval, "p_value": p_value}


def compute_bootstrap_estimate(metric: Metric, hypotheses: Sequence[str]) -> BootstrapEstimate:
    """Return the corpus score of `hypotheses`, and their score on each resample."""
    statistics = metric.compute_statistics(hypotheses)
    matrix = np.array(statistics, np.float64)  # [segment_count, statistic_count]
    segment_count = len(statistics)
    rng = np.random.default_rng(_SEED)
    resamples = (rng.integers(segment_count, size=segment_count) for _ in range(RESAMPLE_COUNT))
    totals = (np.bincount(indices, minlength=segment_count) @ matrix for indices in resamples)
    resampled = [metric.compute_score(total.tolist()) for total in totals]
    return BootstrapEstimate(compute_corpus_score(metric, statistics), np.array(resampled))
