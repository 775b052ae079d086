"""The augmentations that edit the text of one sentence pair."""

import random
from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import NamedTuple

import regex

from charnmt_plugin.data.augmentation.copy_spans import SPAN_GENERATORS
from charnmt_plugin.data.augmentation.lexicon import Lexicon, align_words
from charnmt_plugin.data.augmentation.typos import PROTECTED_TEXT
from charnmt_plugin.tokenization.casing import convert_to_uppercase
from charnmt_plugin.tokenization.line_patterns import split_tags

FINAL_PUNCTUATION = regex.compile(r"(?<=[^\s\p{Sentence_Terminal}])\s?\p{Sentence_Terminal}$", regex.REVERSE)

_WORD_INITIAL = regex.compile(r"(?<!\S)\p{Ll}")
_PROTECTED_PARTS = regex.compile(f"({PROTECTED_TEXT.pattern})")
_LINE_EDGE_PROBABILITY = 0.2  # That a span starts or ends a line, although the pair has aligned words.
_FIRST_PLACEHOLDER = 0xD800  # Decoded text has no surrogates, and typos and casing leave them unchanged.


class EditedPair(NamedTuple):
    """The source has a placeholder for each span, so that typos can still be added to the rest."""

    source: str
    target: str
    spans: dict[int, str]  # By the placeholder's code point, for `str.translate`.


class PairEditor:
    """`languages` has the source's and the target's ISO 639-1 codes. Leading `source_tags` are never edited."""

    def __init__(self, lexicon: Lexicon, languages: Sequence[str], source_tags: Collection[str] | None) -> None:
        self._lexicon = lexicon
        self._source_language, self._target_language = languages
        self._source_tags = source_tags

    def edit_pair(self, source: str, target: str, kinds: Collection[str], rng: random.Random) -> EditedPair:
        """Apply each of the augmentation `kinds` that the pair allows."""
        tags, source = split_tags(source, self._source_tags)
        if "single_words" in kinds and (links := align_words(source, target, self._lexicon)):
            link = min(links, key=attrgetter("frequency"))  # Otherwise most would be function words.
            source, target = link.source[0], link.target[0]
        if "punctuation" in kinds and FINAL_PUNCTUATION.search(source) and FINAL_PUNCTUATION.search(target):
            source, target = FINAL_PUNCTUATION.sub("", source), FINAL_PUNCTUATION.sub("", target)
        spans = {
            _FIRST_PLACEHOLDER + index: generate_span(source, rng)
            for index, (kind, generate_span) in enumerate(SPAN_GENERATORS.items())
            if kind in kinds
        }
        for placeholder in spans:
            source, target = self._insert_on_both_sides(source, target, chr(placeholder), rng)
        if "uppercase" in kinds:
            source = _convert_unprotected_text_to_uppercase(source, self._source_language)
            target = _convert_unprotected_text_to_uppercase(target, self._target_language)
        elif "title_case" in kinds:  # Few languages have title case, so the target keeps its own.
            source = _WORD_INITIAL.sub(lambda letter: convert_to_uppercase(letter[0], self._source_language), source)
        return EditedPair(tags + source, target.translate(spans), spans)

    def _insert_on_both_sides(self, source: str, target: str, span: str, rng: random.Random) -> tuple[str, str]:
        """Insert `span` before or after a word and its translation, or else before or after both lines."""
        links = align_words(source, target, self._lexicon) if rng.random() > _LINE_EDGE_PROBABILITY else []
        if links:
            link = rng.choice(links)
            source_bounds, target_bounds = link.source.span(), link.target.span()
        else:
            source_bounds, target_bounds = (0, len(source)), (0, len(target))
        bound_index, text = rng.choice(((0, f"{span} "), (1, f" {span}")))
        source_offset, target_offset = source_bounds[bound_index], target_bounds[bound_index]
        return (
            source[:source_offset] + text + source[source_offset:],
            target[:target_offset] + text + target[target_offset:],
        )


def _convert_unprotected_text_to_uppercase(line: str, language: str) -> str:
    parts = _PROTECTED_PARTS.split(line)  # The protected parts have odd indices.
    parts[::2] = [convert_to_uppercase(part, language) for part in parts[::2]]
    return "".join(parts)
