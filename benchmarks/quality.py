"""Translation quality of the default search, against fp32 search without pruning."""

from itertools import product

from sacrebleu import BLEU, CHRF

from benchmarks.report import Report, Row
from benchmarks.systems import System
from benchmarks.workloads import Workloads

_TEST_LINE_COUNT = 1000
_METRICS = {"BLEU": BLEU(), "chrF": CHRF()}


def measure_quality(workloads: Workloads, report: Report) -> None:
    pairs = workloads.get_timed_pairs(workloads.limit_count(_TEST_LINE_COUNT))
    sources, references = [pair.source for pair in pairs], [[pair.reference for pair in pairs]]
    for model, beam in product(("small", "narrow", "recipe"), (1, 5)):
        with report.catch_failure(f"quality of {model}, beam {beam}"):
            outputs = [
                System("charnmt", model, beam, settings=settings).time_translation(workloads, sources)["translations"]
                for settings in ({}, {"precision": "fp32", "prune_margin": 0})
            ]
            row: Row = {"Model": model, "Beam": beam}
            for metric, scorer in _METRICS.items():
                default_score, exact_score = (scorer.corpus_score(lines, references).score for lines in outputs)
                row |= {
                    f"{metric}, default": default_score,
                    f"{metric}, fp32 unpruned": exact_score,
                    f"{metric} difference": f"{default_score - exact_score:+.2f}",
                }
            report.add_row(f"Quality on {len(pairs):,} test lines", row)
