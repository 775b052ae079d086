"""Noise augmentation with synthetic typos. Inserted letters come from the line itself, so it works in any script.

The edits of a whole batch are sampled with NumPy, and only their application is a Python loop.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex

PROTECTED_TEXT = regex.compile(r"<[^\s<>]+>|&\w+;")  # A tag such as <2de>, or one of Moses's escapes.

_MARK = regex.compile(r"\p{M}")
_GRAPHEME = regex.compile(r"\P{M}\p{M}*")
_EXTRA_EDIT_PROBABILITY = 0.3  # After each edit of a word.
_MAX_WORD_LENGTH = 12  # Text without spaces is split into words of this many letters.
_SUBSTITUTE, _INSERT_BEFORE, _INSERT_AFTER, _DUPLICATE, _TRANSPOSE, _DELETE, _SWAP_CASE = range(7)
_EDIT_WEIGHTS = np.array([1, 1, 1, 1, 2, 2, 2])


class _Edits(NamedTuple):
    """One element per edit. Indices refer to the graphemes of the batch."""

    types: np.ndarray
    indices: np.ndarray
    random_letter_indices: np.ndarray


def add_typos(lines: Sequence[str], word_fraction: float, rng: np.random.Generator) -> list[str]:
    """Misspell `word_fraction` of the words on average, and between none and twice that in each line."""
    text = "\n".join(["", *lines, ""])
    base_characters = _MARK.sub("", text) if not text.isascii() else text  # One per grapheme.
    graphemes = list(text) if len(base_characters) == len(text) else _GRAPHEME.findall(text)
    if "<" in text or "&" in text:
        base_characters = PROTECTED_TEXT.sub(lambda match: " " * len(match[0]), base_characters)
    edits = _sample_edits(np.array([base_characters]).view("U1"), word_fraction, rng)
    for edit_type, index, random_letter_index in zip(*(array.tolist() for array in edits), strict=True):
        letter = graphemes[index]
        if edit_type == _SUBSTITUTE:
            graphemes[index] = graphemes[random_letter_index].lower() or letter  # It is empty if it was deleted.
        elif edit_type == _INSERT_BEFORE:
            graphemes[index] = graphemes[random_letter_index].lower() + letter
        elif edit_type == _INSERT_AFTER:
            graphemes[index] = letter + graphemes[random_letter_index].lower()
        elif edit_type == _DUPLICATE:
            graphemes[index] = letter * 2
        elif edit_type == _TRANSPOSE:
            graphemes[index], graphemes[index + 1] = graphemes[index + 1], letter
        elif edit_type == _DELETE:
            graphemes[index] = ""
        else:
            graphemes[index] = letter.swapcase()
    return "".join(graphemes).split("\n")[1:-1]


def _sample_edits(characters: np.ndarray, word_fraction: float, rng: np.random.Generator) -> _Edits:
    """Sample the edits of `characters`, which has a line break before and after each line."""
    letter_indices = np.flatnonzero(np.strings.isalpha(characters))
    word_starts, word_lengths = _find_words(letter_indices)
    line_starts = letter_indices.searchsorted(np.flatnonzero(characters.view(np.uint32) == ord("\n")))
    line_indices = line_starts.searchsorted(word_starts, "right") - 1  # [word_count]

    probabilities = word_fraction + min(word_fraction, 1 - word_fraction) * rng.uniform(-1, 1, len(line_starts))
    misspelt_words = np.flatnonzero(rng.random(len(word_starts)) < probabilities[line_indices])
    edit_counts = rng.geometric(1 - _EXTRA_EDIT_PROBABILITY, len(misspelt_words))
    word_indices = misspelt_words.repeat(edit_counts)  # [edit_count], like every array below.
    lengths, line_indices = word_lengths[word_indices], line_indices[word_indices]
    offset_samples, type_samples, letter_samples = rng.random((3, len(word_indices)))
    offsets = (offset_samples * lengths).astype(np.int64)

    weights = np.tile(_EDIT_WEIGHTS, (len(word_indices), 1))
    weights[:, _TRANSPOSE] *= offsets + 1 < lengths
    weights[:, _DELETE] *= edit_counts.repeat(edit_counts) < lengths  # No word loses all its letters.
    weights[:, _SWAP_CASE] *= offsets == 0
    cumulative_weights = weights.cumsum(1)
    types = (type_samples[:, None] * cumulative_weights[:, -1:] < cumulative_weights).argmax(1)

    first_letters, letter_counts = line_starts[line_indices], np.diff(line_starts)[line_indices]
    random_letters = first_letters + (letter_samples * letter_counts).astype(np.int64)
    return _Edits(types, letter_indices[word_starts[word_indices] + offsets], letter_indices[random_letters])


def _find_words(letter_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the length of each word, as a slice of `letter_indices`."""
    positions = np.arange(len(letter_indices))
    run_starts = np.maximum.accumulate(positions * (np.diff(letter_indices, prepend=-1) > 1))
    word_starts = np.flatnonzero((positions - run_starts) % _MAX_WORD_LENGTH == 0)
    return word_starts, np.diff(word_starts, append=len(letter_indices))
