"""Contrastive evaluation (Sennrich, 2017): compares the scores of a reference and of a copy with one error."""

import json
from collections import defaultdict
from itertools import batched, chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from xopen import xopen

from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.progress import track_progress
from charnmt_plugin.fileio.text_reader import normalize_line

if TYPE_CHECKING:
    from charnmt_plugin.translator import Translator

_SCORING_CHUNK_SIZE = 2_000


class ContrastivePair(NamedTuple):
    category: str
    source: str
    reference: str
    contrastive: str


class Accuracy(TypedDict):
    accuracy: float  # In percent.
    correct: int
    pairs: int


class ContrastiveResult(TypedDict):
    categories: dict[str, Accuracy]
    total: Accuracy


def read_contrastive_pairs(path: str | Path) -> list[ContrastivePair]:
    """Read a JSON file in LingEval97's format, plain or compressed."""
    try:
        with xopen(path, "rb", threads=0) as file:
            entries = json.load(file)
    except Exception as error:  # Each decompressor raises a different exception type.
        raise InputError(f"Cannot read {path} as JSON: {getattr(error, 'strerror', None) or error}.") from None
    pairs = []
    for entry_number, entry in enumerate(entries if isinstance(entries, list) else [{}], 1):
        try:
            for error_entry in entry["errors"]:
                texts = error_entry["type"], entry["source"], entry["reference"], error_entry["contrastive"]
                pairs.append(ContrastivePair(*(normalize_line(text.encode().decode()) for text in texts)))
        except (KeyError, TypeError, AttributeError, UnicodeError):
            raise InputError(
                f"Entry {entry_number:,} of {path} is not in LingEval97's format: a list of objects with the strings "
                "`source` and `reference`, and `errors` with the strings `type` and `contrastive`."
            ) from None
    if not pairs:
        raise InputError(f"{path} contains no contrastive pair. Add an entry with `errors`.")
    return pairs


def evaluate_contrastive_pairs(translator: "Translator", pairs: list[ContrastivePair]) -> ContrastiveResult:
    """Return the accuracy by category and in total. A tie counts as incorrect.

    Scores are mean token log-probabilities, so a deletion has no advantage from its length.
    """
    all_inputs = ((pair.source, target) for pair in pairs for target in (pair.reference, pair.contrastive))
    inputs = list(dict.fromkeys(all_inputs))
    score_stream = (score for chunk in batched(inputs, _SCORING_CHUNK_SIZE) for score in translator.score(chunk))
    scores = dict(zip(inputs, track_progress(score_stream, "Scoring", len(inputs)), strict=True))
    outcomes: dict[str, list[bool]] = defaultdict(list)
    for category, source, reference, contrastive in pairs:
        outcomes[category].append(scores[source, reference] > scores[source, contrastive])
    categories = {category: _compute_accuracy(outcomes[category]) for category in sorted(outcomes)}
    return {"categories": categories, "total": _compute_accuracy(list(chain.from_iterable(outcomes.values())))}


def _compute_accuracy(outcomes: list[bool]) -> Accuracy:
    return {"accuracy": 100 * sum(outcomes) / len(outcomes), "correct": sum(outcomes), "pairs": len(outcomes)}
