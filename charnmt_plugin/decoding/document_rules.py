"""The rules that turn a document's lines into the kind of segments that a model was trained on, and back.

`charnmt export` copies this module, so it imports only other copied modules.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import regex

from ..data.length_statistics import LengthStatistics
from ..data.text_statistics import TextStatistics
from ..tokenization import casing, line_patterns
from ..tokenization.sentence_splitting import get_terminator_class, split_at_missing_periods, split_sentences

# Thresholds on the fields of `TextStatistics`.
_PARAGRAPH_MODEL_FRACTION = 0.2
_UPPERCASE_MODEL_FRACTION = 0.02
_CASED_TEXT_FRACTION = 0.1
_WORDLESS_REWRITE_FRACTION = 0.5
_DIGIT_REWRITE_FRACTION = 0.9

_REPEATED_SPACES = re.compile("  +")


class Segment(NamedTuple):
    text: str
    is_copied: bool = False  # The text goes to the output, not to the model.
    is_uppercased: bool = False  # The model's output is converted to uppercase.


class DocumentRules:
    """The rules for one model. `languages` has the source's and the target's ISO 639-1 codes."""

    def __init__(self, statistics: TextStatistics, lengths: LengthStatistics, languages: Sequence[str]) -> None:
        self._statistics = statistics
        self._lengths = lengths
        self._source_language, self._target_language = languages
        self._match_single_sentence = _compile_single_sentence_pattern(self._source_language).fullmatch
        is_source_cased = statistics.source_cased_fraction >= _CASED_TEXT_FRACTION
        self._truecaser = casing.Truecaser(
            statistics.cased_words, self._source_language, capitalizes_sentences=is_source_cased
        )
        # A model from lowercase to cased text decides the output's casing itself.
        self._restores_uppercase = is_source_cased or statistics.target_cased_fraction < _CASED_TEXT_FRACTION

    def supports_fast_path(self, line: str) -> bool:
        """Check for the fast path. Return True only if `split_line(line)` would return `line` as the one segment."""
        return (
            len(line) <= self._lengths.typical_source_length
            and line[:1].isalpha()
            and line[0] != "ℹ"  # The one emoji that is a letter.
            and self._match_single_sentence(line) is not None
            and "  " not in line
            and not line.replace("ß", "").isupper()
        )

    def split_line(self, line: str) -> list[Segment]:
        """Return the segments of a normalized line. A line that is blank, apart from control tags, has none."""
        tags, text = line_patterns.split_tags(line, self._statistics.source_tags)
        if text and self._should_copy(text):
            return [Segment(text, is_copied=True)]
        return [
            segment
            for sentence in self._split_text(self._normalize_spacing(text), len(tags))
            for segment in self._prepare_sentence(sentence, tags)
        ]

    def join_outputs(self, segments: Sequence[Segment], outputs: Iterable[str]) -> str:
        """Build a line's translation from `outputs`, which has one text for each segment that is not copied."""
        remaining_outputs = iter(outputs)
        texts = [segment.text if segment.is_copied else next(remaining_outputs) for segment in segments]
        texts = [
            casing.convert_to_uppercase(text, self._target_language) if segment.is_uppercased else text
            for segment, text in zip(segments, texts, strict=True)
        ]
        separator = self._statistics.sentence_separator
        if separator is None:
            separator = line_patterns.infer_sentence_separator(texts)
        return separator.join(filter(None, texts))

    def _should_copy(self, text: str) -> bool:
        if line_patterns.has_words(text):
            return False
        if not any(map(str.isdecimal, text)):
            return self._statistics.symbol_rewrite_fraction <= _WORDLESS_REWRITE_FRACTION
        return (
            self._statistics.number_rewrite_fraction <= _WORDLESS_REWRITE_FRACTION
            and self._statistics.digit_rewrite_fraction < _DIGIT_REWRITE_FRACTION
        )

    def _normalize_spacing(self, text: str) -> str:
        known_spacing = self._statistics.source_spacing

        def replace_unknown(match: regex.Match[str]) -> str:
            if match[0] in known_spacing:
                return match[0]
            return " " if match[0].isspace() else ""

        text = line_patterns.IRREGULAR_SPACING.sub(replace_unknown, text)
        if "  " not in known_spacing:
            text = _REPEATED_SPACES.sub(" ", text)
        return unicodedata.normalize("NFC", text).strip()  # A removed character may have preceded a combining mark.

    def _split_text(self, text: str, tag_length: int) -> list[str]:
        """Split into sentences or, for a model trained on paragraphs, into sentence groups of the typical length."""
        sentences = split_sentences(text, self._source_language)
        # In a short line with one sentence, a capitalized article is too weak evidence of a boundary.
        if len(sentences) > 1 or len(text) > self._lengths.typical_source_length:
            sentences = [
                part for sentence in sentences for part in split_at_missing_periods(sentence, self._source_language)
            ]
        if self._statistics.multi_sentence_fraction < _PARAGRAPH_MODEL_FRACTION:
            return sentences
        paragraphs = sentences[:1]
        for sentence in sentences[1:]:
            if tag_length + len(paragraphs[-1]) + len(sentence.rstrip()) <= self._lengths.typical_source_length:
                paragraphs[-1] += sentence
            else:
                paragraphs.append(sentence)
        return paragraphs

    def _prepare_sentence(self, sentence: str, tags: str) -> Iterator[Segment]:
        sentence = sentence.strip()
        if sentence and self._should_copy(sentence):
            yield Segment(sentence, is_copied=True)
            return
        is_recased = self._statistics.uppercase_fraction < _UPPERCASE_MODEL_FRACTION and casing.is_uppercase(sentence)
        if is_recased:
            sentence = "".join(map(self._truecaser.restore_case, split_sentences(sentence, self._source_language)))
        for text in self._lengths.split_long_sentence(sentence):
            yield Segment(tags + text, is_uppercased=is_recased and self._restores_uppercase)


def _compile_single_sentence_pattern(language: str) -> re.Pattern[str]:
    """Match text without terminators, irregular spacing or URL and path syntax, then final punctuation.

    `re` is several times faster than `regex` here but lacks Unicode properties, so the class is expanded.
    """
    special_character = regex.compile(rf"[{get_terminator_class(language)}{line_patterns.INVISIBLE_CHARACTERS}]|[^\S ]")
    excluded = re.escape("".join(special_character.findall("".join(map(chr, range(0x10000))))) + "@/\\_")
    return re.compile(rf"[^{excluded}\U00010000-\U0010ffff]*+[.!?。！？।؟۔]?")


class SegmentedLines:
    """A batch of lines as model inputs (`sources`), and the mapping from the model's outputs back to lines."""

    def __init__(self, lines: Sequence[str], rules: DocumentRules) -> None:
        self._rules = rules
        self.sources: list[str] = []
        self.segments: dict[int, list[Segment]] = {}  # By line index, for the lines outside the fast path.
        self._offsets = [0]
        for index, line in enumerate(lines):
            if rules.supports_fast_path(line):
                self.sources.append(line)
            else:
                segments = self.segments[index] = rules.split_line(line)
                self.sources += [segment.text for segment in segments if not segment.is_copied]
            self._offsets.append(len(self.sources))

    def group_by_line[Output](self, outputs: list[Output]) -> list[list[Output]]:
        """Group `outputs`, which has one item for each of `sources`."""
        return [outputs[start:end] for start, end in pairwise(self._offsets)]

    def join_outputs(self, outputs: list[str], is_truncated: list[bool]) -> tuple[list[str], list[bool]]:
        """Return each line's translation, and whether any part of it is truncated."""
        texts = [
            self._rules.join_outputs(self.segments[index], group) if index in self.segments else group[0]
            for index, group in enumerate(self.group_by_line(outputs))
        ]
        return texts, list(map(any, self.group_by_line(is_truncated)))
