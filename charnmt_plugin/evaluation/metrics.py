"""Translation metrics, expressed as additive sufficient statistics so that they share one bootstrap."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from charnmt_plugin.errors import InputError, import_extra
from charnmt_plugin.evaluation.bleu import build_bleu, group_references
from charnmt_plugin.fileio.progress import track_progress

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric as SacrebleuMetric

References = Sequence[Sequence[str]]  # One list of lines for each reference translation.
_MAX_CACHED_CHARACTERS = 500_000  # chrF's n-gram counts take about 400 bytes per reference character.


class Metric(Protocol):
    title: str
    signature: str
    lower_is_better: bool
    decimals: int

    def compute_statistics(self, hypotheses: Sequence[str]) -> list[list[float]]:
        """Return the sufficient statistics of each segment, with shape [segment_count, statistic_count]."""

    def compute_score(self, totals: list[float]) -> float:
        """Return the score for statistics that are summed over segments."""


class _SacrebleuAdapter:
    lower_is_better, decimals = False, 2

    def __init__(self, title: str, metric: "SacrebleuMetric", references: References) -> None:
        self.title = title
        self._metric = metric
        self._references = group_references(references)
        reference_counts = set(map(len, self._references))
        metric.num_refs = reference_counts.pop() if len(reference_counts) == 1 else -1  # -1 means "variable".
        self.signature = str(metric.get_signature())
        # A small test set's n-grams are shared by all systems. A large one's are counted one segment at a time.
        is_small = sum(len(line) for lines in references for line in lines) <= _MAX_CACHED_CHARACTERS
        self._cached_ngrams = list(self._count_reference_ngrams()) if is_small else None

    def _count_reference_ngrams(self) -> Iterator[dict[str, Any]]:
        for lines in track_progress(self._references, self.title, len(self._references)):
            yield self._metric._extract_reference_info(list(map(self._metric._preprocess_segment, lines)))

    def compute_statistics(self, hypotheses: Sequence[str]) -> list[list[float]]:
        self._metric._ref_cache = self._cached_ngrams or self._count_reference_ngrams()
        return self._metric._extract_corpus_statistics(hypotheses, None)

    def compute_score(self, totals: list[float]) -> float:
        return self._metric._compute_score_from_stats(totals).score


def _build_bleu_metric(references: References, language: str) -> Metric:
    return _SacrebleuAdapter("BLEU", build_bleu(language, references, cache_references=False), references)


def _build_chrf_metric(references: References, language: str) -> Metric:
    from sacrebleu.metrics import CHRF

    return _SacrebleuAdapter("chrF", CHRF(), references)


class _CharacTer:
    """CharacTER (Wang et al., 2016): the mean over segments of the edit rate to the closest reference."""

    title, lower_is_better, decimals = "CharacTER", True, 4

    def __init__(self, references: References, language: str) -> None:
        from importlib.metadata import version

        self._compute_edit_rate = import_extra("cer", "character", "CharacTER").calculate_cer
        self._references = group_references(references)
        self.signature = f"nrefs:{len(references)}|case:mixed|tok:none|cer:{version('cer')}"

    def compute_statistics(self, hypotheses: Sequence[str]) -> list[list[float]]:
        segments = track_progress(zip(hypotheses, self._references, strict=True), self.title, len(hypotheses))
        return [[self._compute_min_edit_rate(hypothesis.split(), references), 1] for hypothesis, references in segments]

    def compute_score(self, totals: list[float]) -> float:
        return totals[0] / totals[1]

    def _compute_min_edit_rate(self, words: list[str], references: Sequence[str]) -> float:
        # The library divides by the reference's length.
        return min(self._compute_edit_rate(words, line.split()) if line else float(bool(words)) for line in references)


def _build_meteor_metric(references: References, language: str) -> Metric:
    from charnmt_plugin.evaluation.meteor import Meteor

    return Meteor(references, language)


METRICS: dict[str, Callable[[References, str], Metric]] = {
    "bleu": _build_bleu_metric,
    "chrf": _build_chrf_metric,
    "character": _CharacTer,
    "meteor": _build_meteor_metric,
}


def compute_corpus_score(metric: Metric, statistics: list[list[float]]) -> float:
    return metric.compute_score([sum(column) for column in zip(*statistics, strict=True)])


def build_metrics(names: Sequence[str], references: References, language: str) -> dict[str, Metric]:
    """Return the metrics in `names`, keyed by lower-case name."""
    for name in names or [""]:
        if name.lower() not in METRICS:
            raise InputError(f"Unknown metric '{name}'. Choose from {', '.join(METRICS)}.")
    return {name: METRICS[name](references, language) for name in map(str.lower, names)}
