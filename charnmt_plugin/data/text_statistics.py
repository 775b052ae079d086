"""The properties of a model's training text that decide which document rules apply to it.

`charnmt export` copies this module, so it imports only other copied modules.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex

from ..tokenization import casing, line_patterns
from ..tokenization.sentence_splitting import split_sentences

# A property of fewer training lines than this is noise, from which a model learns nothing.
_MIN_LINE_FRACTION = 0.005
_MIN_BOUNDARY_COUNT = 10
_DIGIT = regex.compile(r"\d")


@dataclass(frozen=True)
class TextStatistics:
    """The defaults describe an ordinary sentence-level translator whose training text is unknown."""

    multi_sentence_fraction: float = 0.0  # Of sources: those with several sentences.
    uppercase_fraction: float = 0.0  # Of sources: those in all capitals.
    source_cased_fraction: float = 1.0  # Of sources: those with a capital letter.
    target_cased_fraction: float = 1.0
    number_rewrite_fraction: float = 0.0  # Of sources with digits but no words: those whose target differs.
    symbol_rewrite_fraction: float = 0.0  # Of sources with neither: those whose target differs.
    digit_rewrite_fraction: float = 0.0  # Of sources with digits: those whose target has none.
    source_spacing: tuple[str, ...] = ()  # The irregular spaces and invisible characters that sources contain.
    source_tags: tuple[str, ...] | None = None  # The tags that sources start with.
    cased_words: tuple[str, ...] = ()  # Frequent source words that lowercasing their capitals does not restore.
    sentence_separator: str | None = None  # The text between two target sentences.

    @classmethod
    def from_sentence_pairs(
        cls, sources: Sequence[str], targets: Sequence[str], languages: Sequence[str]
    ) -> "TextStatistics":
        """Measure a sample of training pairs. `languages` has the source's and the target's ISO 639-1 codes."""
        min_count = _MIN_LINE_FRACTION * len(sources)
        tags = _find_source_tags(sources, targets, min_count)
        sources = [line_patterns.split_tags(source, tags)[1] for source in sources]
        pairs = list(zip(sources, targets, strict=True))
        wordless_pairs = [(source, target) for source, target in pairs if not line_patterns.has_words(source)]
        sentences = [split_sentences(source, languages[0]) for source in sources]
        spacing = Counter(item for source in sources for item in set(line_patterns.IRREGULAR_SPACING.findall(source)))
        return cls(
            multi_sentence_fraction=_compute_fraction(
                [len(line) > 1 and sum(map(line_patterns.has_words, line)) > 1 for line in sentences]
            ),
            uppercase_fraction=_compute_fraction([casing.is_uppercase(source) for source in sources]),
            source_cased_fraction=_compute_fraction([source != source.lower() for source in sources]),
            target_cased_fraction=_compute_fraction([target != target.lower() for target in targets]),
            number_rewrite_fraction=_compute_fraction(
                [source != target for source, target in wordless_pairs if _DIGIT.search(source)], min_count
            ),
            symbol_rewrite_fraction=_compute_fraction(
                [source != target for source, target in wordless_pairs if not _DIGIT.search(source)], min_count
            ),
            digit_rewrite_fraction=_compute_fraction(
                [not _DIGIT.search(target) for source, target in pairs if _DIGIT.search(source)], min_count
            ),
            source_spacing=tuple(sorted(item for item, count in spacing.items() if count >= min_count)),
            source_tags=tags,
            cased_words=casing.find_cased_words(sentence for line in sentences for sentence in line),
            sentence_separator=_find_sentence_separator(targets, languages[1]),
        )

    def get_state(self) -> dict[str, object]:
        return {
            "multi_sentence_fraction": self.multi_sentence_fraction,
            "uppercase_fraction": self.uppercase_fraction,
            "source_cased_fraction": self.source_cased_fraction,
            "target_cased_fraction": self.target_cased_fraction,
            "number_rewrite_fraction": self.number_rewrite_fraction,
            "symbol_rewrite_fraction": self.symbol_rewrite_fraction,
            "digit_rewrite_fraction": self.digit_rewrite_fraction,
            "source_spacing": list(self.source_spacing),
            "source_tags": None if self.source_tags is None else list(self.source_tags),
            "cased_words": list(self.cased_words),
            "sentence_separator": self.sentence_separator,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "TextStatistics":
        """Deserialize `state`. Raise `KeyError`, `TypeError` or `ValueError` if it is malformed."""
        if (separator := state["sentence_separator"]) not in (None, "", " "):
            raise ValueError(f"sentence_separator is {separator!r}, not a space or empty")
        return cls(
            multi_sentence_fraction=float(state["multi_sentence_fraction"]),
            uppercase_fraction=float(state["uppercase_fraction"]),
            source_cased_fraction=float(state["source_cased_fraction"]),
            target_cased_fraction=float(state["target_cased_fraction"]),
            number_rewrite_fraction=float(state["number_rewrite_fraction"]),
            symbol_rewrite_fraction=float(state["symbol_rewrite_fraction"]),
            digit_rewrite_fraction=float(state["digit_rewrite_fraction"]),
            source_spacing=tuple(map(str, state["source_spacing"])),
            source_tags=None if state["source_tags"] is None else tuple(map(str, state["source_tags"])),
            cased_words=tuple(map(str, state["cased_words"])),
            sentence_separator=separator,
        )


def _compute_fraction(flags: list[bool], min_count: float = 0) -> float:
    """Return the fraction of true flags, or 0 if there are fewer than `min_count` flags."""
    return sum(flags) / len(flags) if flags and len(flags) >= min_count else 0.0


def _find_source_tags(sources: Sequence[str], targets: Sequence[str], min_count: float) -> tuple[str, ...]:
    """Find the leading tags that control the model. Unlike them, markup and "[Music]" also start the target."""
    counts = Counter(
        tag
        for source, target in zip(sources, targets, strict=True)
        if not line_patterns.find_leading_tags(target)
        for tag in line_patterns.find_leading_tags(source)
    )
    return tuple(
        sorted(tag for tag, count in counts.items() if count >= min_count or line_patterns.is_language_tag(tag))
    )


def _find_sentence_separator(targets: Sequence[str], language: str) -> str:
    is_spaced = [sentence[-1].isspace() for target in targets for sentence in split_sentences(target, language)[:-1]]
    if len(is_spaced) < _MIN_BOUNDARY_COUNT:
        return line_patterns.infer_sentence_separator(targets)
    return " " if _compute_fraction(is_spaced) >= 0.5 else ""
