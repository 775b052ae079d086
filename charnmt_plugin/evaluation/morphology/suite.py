"""Reads the MorphEval test suite and scores its translations."""

import operator
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import TypedDict

import regex

from charnmt_plugin.errors import InputError
from charnmt_plugin.evaluation.morphology import rules
from charnmt_plugin.evaluation.morphology.analysers import Analyser
from charnmt_plugin.evaluation.morphology.rules import RULES, SYNONYM_CATEGORIES, Sentence, Word
from charnmt_plugin.fileio.progress import track_progress
from charnmt_plugin.fileio.text_reader import read_parallel

_TOKEN_PATTERN = regex.compile(r"[\p{L}\p{M}\p{N}]+(?:-[\p{L}\p{M}\p{N}]+)*|\S")
_SYNONYM_GROUP_SIZE = 5
# The German mean of Libovický and Fraser (2020) is over the other 15 rows.
_EXCLUDED_FROM_MEAN = {"de": ("pron2nouns", "pron_relative"), "cs": ()}


@dataclass(frozen=True)
class Group:
    category: str
    line_indices: list[int]  # The line indices of a base sentence and its variants.


class CategoryResult(TypedDict):
    accuracy: float | None  # In percent. None if no pair was scored.
    passed: int
    scored: int
    left_out: int


class MorphologyResult(TypedDict):
    language: str
    categories: dict[str, CategoryResult]
    mean: float | None
    entropy: dict[str, float]
    not_scored: list[str]


class Suite:
    def __init__(self, sentences: str | Path, info: str | Path, language: str) -> None:
        """Read the suite. `sentences` is the file of English sentences, or of their translations."""
        self._language = language
        self.sentences, labels = read_parallel([sentences, info])
        groups = _parse_groups(self.sentences, labels, info)
        supported_categories = {name.partition(":")[0] for name in RULES[language]} | set(SYNONYM_CATEGORIES[language])
        self.groups = [group for group in groups if group.category in supported_categories]
        self._unsupported_categories = sorted({group.category for group in groups} - supported_categories)
        if not self.groups:
            raise InputError(
                f"{info} has no category that is scored for '{language}': {', '.join(sorted(supported_categories))}."
            )
        for group in self.groups:
            expected_size = _SYNONYM_GROUP_SIZE if group.category in SYNONYM_CATEGORIES[language] else 2
            if len(group.line_indices) != expected_size:
                raise InputError(
                    f"The group at line {group.line_indices[0] + 1:,} of {info} has {len(group.line_indices)} lines, "
                    f"but {group.category} needs {expected_size}."
                )

    @property
    def scored_sentences(self) -> list[str]:
        return [self.sentences[index] for group in self.groups for index in group.line_indices]

    def score(self, translations: Mapping[str, str], analyser: Analyser) -> MorphologyResult:
        """Score `translations`, which maps each of `scored_sentences` to its translation."""
        outcomes: dict[str, list[bool | None]] = defaultdict(list)
        entropies: dict[str, list[float]] = defaultdict(list)
        for group in track_progress(self.groups, "Analysing", len(self.groups)):
            sentences = _analyse_sentences(
                [translations[self.sentences[index]] for index in group.line_indices], analyser
            )
            word_class, features = SYNONYM_CATEGORIES[self._language].get(group.category, ("", ""))
            for feature in features.split():
                entropies[f"{group.category}:{feature}"].append(rules.compute_entropy(sentences, word_class, feature))
            for name, rule in RULES[self._language].items():
                if name.partition(":")[0] == group.category:
                    outcomes[name] += self._apply_rule(group.category, rule, *sentences)
        categories = {name: _summarize_outcomes(outcomes[name]) for name in sorted(outcomes)}
        rows = (row for name, row in categories.items() if not name.startswith(_EXCLUDED_FROM_MEAN[self._language]))
        accuracies = [row["accuracy"] for row in rows if row["accuracy"] is not None]
        return {
            "language": self._language,
            "categories": categories,
            "mean": fmean(accuracies) if accuracies else None,
            "entropy": {name: fmean(entropies[name]) for name in sorted(entropies)},
            "not_scored": self._unsupported_categories,
        }

    def _apply_rule(self, category: str, rule: rules.Rule, base: Sentence, variant: Sentence) -> list[bool | None]:
        pairs = [(base, variant)]
        if category in rules.BIDIRECTIONAL_CATEGORIES:
            pairs.append((variant, base))
        if category not in rules.REORDERING_CATEGORIES and not any(word.is_new for word in variant):
            return [False] * len(pairs)
        # A pair that the analyser cannot analyse is excluded in German, and fails in Czech.
        return [rule(*pair) if self._language == "de" else bool(rule(*pair)) for pair in pairs]


def _parse_groups(sentences: list[str], labels: list[str], path: str | Path) -> list[Group]:
    fields = {index: label.split() for index, label in enumerate(labels) if label or sentences[index]}
    for index, parts in fields.items():
        if len(parts) < 2:
            raise InputError(f"Line {index + 1:,} of {path} is not `group-id category[:subcategory]`.")
    runs = groupby(fields, key=lambda index: (fields[index][0], fields[index][1].partition(":")[0]))
    return [Group(category, list(indices)) for (_, category), indices in runs]


def _analyse_sentences(lines: Sequence[str], analyser: Analyser) -> list[Sentence]:
    tokens = [_TOKEN_PATTERN.findall(line) for line in lines]
    counts = [Counter(map(str.lower, line)) for line in tokens]
    min_counts = reduce(operator.and_, counts)  # Each word's minimum count over the group.
    return [
        [Word(token.lower(), analyser(token), line_counts[token.lower()] > min_counts[token.lower()]) for token in line]
        for line, line_counts in zip(tokens, counts, strict=True)
    ]


def _summarize_outcomes(outcomes: list[bool | None]) -> CategoryResult:
    passed, excluded = outcomes.count(True), outcomes.count(None)
    scored = len(outcomes) - excluded
    return {
        "accuracy": 100 * passed / scored if scored else None,
        "passed": passed,
        "scored": scored,
        "left_out": excluded,
    }


def format_morphology_column(result: MorphologyResult) -> dict[str, str]:
    """Return the formatted values of `result`, keyed by row label."""
    percentages = {name: row["accuracy"] for name, row in result["categories"].items()} | {"mean": result["mean"]}
    column = {name: "" if value is None else f"{value:.1f}" for name, value in percentages.items()}
    return column | {f"{name} (entropy)": f"{value:.3f}" for name, value in result["entropy"].items()}
