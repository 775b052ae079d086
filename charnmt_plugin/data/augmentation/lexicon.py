"""A bilingual lexicon from co-occurrence counts, which aligns some words of a sentence pair."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import regex

# Letters between spaces, except for trailing punctuation. This excludes tags, escapes and the parts of a URL.
WORD = regex.compile(r"(?<!\S)\p{L}[\p{L}\p{M}]*+(?=\p{P}*+(?!\S))")

_MAX_WORDS_PER_LINE = 60  # The cost of a pair is quadratic, and a long one is weak evidence.
_MIN_COOCCURRENCE_COUNT = 3
_MIN_DICE_COEFFICIENT = 0.3


class LexiconEntry(NamedTuple):
    translation: str
    frequency: int  # The number of pairs that have both words.


class WordLink(NamedTuple):
    source: regex.Match[str]
    target: regex.Match[str]
    frequency: int


Lexicon = dict[str, LexiconEntry]  # In lowercase.


def learn_lexicon(pairs: Iterable[tuple[str, str]]) -> Lexicon:
    """Return the source and target words that have their highest Dice coefficient with each other."""
    word_ids: dict[str, int] = {}
    lines = [
        [
            [word_ids.setdefault(word, len(word_ids)) for word in dict.fromkeys(WORD.findall(side.lower()))]
            for side in pair
        ]
        for pair in pairs
    ]
    lines = [pair for pair in lines if all(0 < len(side) <= _MAX_WORDS_PER_LINE for side in pair)]
    if not lines:
        return {}
    words = list(word_ids)
    source_counts, target_counts = (np.bincount(np.concatenate(side)) for side in zip(*lines, strict=True))
    keys = np.concatenate([np.add.outer(np.array(source) * len(words), target).ravel() for source, target in lines])
    keys, counts = np.unique(keys, return_counts=True)
    source_ids, target_ids = np.divmod(keys, len(words))
    coefficients = 2 * counts / (source_counts[source_ids] + target_counts[target_ids])
    candidates = np.flatnonzero((counts >= _MIN_COOCCURRENCE_COUNT) & (coefficients >= _MIN_DICE_COEFFICIENT))

    lexicon: Lexicon = {}
    seen_source_ids, seen_target_ids = set(), set()
    for index in candidates[np.argsort(-coefficients[candidates], kind="stable")]:
        source_id, target_id = source_ids[index], target_ids[index]
        if source_id not in seen_source_ids and target_id not in seen_target_ids:
            lexicon[words[source_id]] = LexiconEntry(words[target_id], int(counts[index]))
        seen_source_ids.add(source_id)
        seen_target_ids.add(target_id)
    return lexicon


def align_words(source: str, target: str, lexicon: Lexicon) -> list[WordLink]:
    """Return the links between the words that `lexicon` pairs, and that occur once on their side."""
    source_words, target_words = _find_unique_words(source), _find_unique_words(target)
    return [
        WordLink(match, target_words[entry.translation], entry.frequency)
        for word, match in source_words.items()
        if (entry := lexicon.get(word)) and entry.translation in target_words
    ]


def _find_unique_words(line: str) -> dict[str, regex.Match[str]]:
    matches: dict[str, regex.Match[str] | None] = {}
    for match in WORD.finditer(line):
        word = match[0].lower()
        matches[word] = None if word in matches else match
    return {word: match for word, match in matches.items() if match}
