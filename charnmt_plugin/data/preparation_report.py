"""The counts that `charnmt prepare` reports. The field names are the keys of its --json output."""

import logging
from dataclasses import dataclass, field

logger = logging.getLogger(__name__)

_DESCRIPTIONS = {
    "header_rows": "title and header rows skipped",
    "empty_rows": "empty rows skipped",
    "other_language_units": "units without both languages skipped",
    "multiline_pairs": "pairs with line breaks joined",
    "held_out": "held out",
    "duplicate": "duplicates",
    "leaked": "that share a sentence with validation or test",
    "untranslated": "that look untranslated",
    "misaligned": "that look misaligned",
}


@dataclass
class CorpusReport:
    name: str
    layout: str
    pair_count: int
    row_counts: dict[str, int]  # See `Corpus.row_counts`.


@dataclass
class SplitReport:
    pair_count: int
    character_count: int  # Of both languages.
    corpora: list[CorpusReport]  # Empty if the split was held out from the training corpora.
    removed: dict[str, int] = field(default_factory=dict)  # With `pair_count`, these sum to the corpora's pairs.
    flagged: dict[str, int] = field(default_factory=dict)  # Among the kept pairs.
    text_prefix: str | None = None  # For validation and test: the prefix of the split's aligned text files.


@dataclass
class PreparationReport:
    max_merges: int
    splits: dict[str, SplitReport]


def log_split_report(name: str, report: SplitReport, max_chars: int) -> None:
    for corpus in report.corpora:
        if corpus.row_counts:
            logger.info(f"{corpus.name}: {corpus.pair_count:,} pairs; {_format_counts(corpus.row_counts)}")
    logger.info(f"{name}: {format_split_counts(report, max_chars)}")
    if flagged := _format_counts(report.flagged):
        logger.warning(f"{name} still has these pairs: {flagged}.")


def format_split_counts(report: SplitReport, max_chars: int) -> str:
    removed, parts = dict(report.removed), [f"{report.pair_count:,} pairs"]
    if "too_long" in removed:
        parts.append(
            f"skipped {removed.pop('blank'):,} blank and {removed.pop('too_long'):,} over {max_chars} characters"
        )
    elif blank_count := removed.pop("blank", 0):
        parts.append(f"skipped {blank_count:,} blank")
    if any(removed.values()):
        parts.append(f"removed {_format_counts(removed)}")
    if not report.corpora:
        parts.append(f"held out, with their text at the prefix {report.text_prefix}")
    return "; ".join(parts)


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {_DESCRIPTIONS[kind]}" for kind, count in counts.items() if count)
