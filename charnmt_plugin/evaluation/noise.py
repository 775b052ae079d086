"""Source noise (Belinkov and Bisk, 2018): natural misspellings from a table, and three synthetic noise types."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import regex

from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.text_reader import read_lines

SYNTHETIC_NOISE_TYPES = ("swap", "keyboard", "deletion")

NoiseFunction = Callable[[str], Sequence[str]]  # Returns a word's misspellings, possibly none.

# A word excludes surrounding punctuation, but includes the internal punctuation of "don't" and "well-known".
_WORD_PATTERN = regex.compile(r"[\p{L}\p{M}\p{N}]+(?:['’-][\p{L}\p{M}\p{N}]+)*")
_GRAPHEME_PATTERN = regex.compile(r"\X")
_KEYBOARD_LAYOUTS = (("qwertyuiop", "asdfghjkl", "zxcvbnm"), ("йцукенгшщзхъ", "фывапролджэ", "ячсмитьбю"))
_NEIGHBOUR_OFFSETS = ((-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0))  # (row, column)
_MAX_EDITED_LETTERS = 100


def read_noise_table(path: str | Path) -> dict[str, list[str]]:
    """Read a table in which each line has a word or a keyboard key, then its variants, separated by whitespace."""
    table: dict[str, list[str]] = {}
    for line in read_lines(path):
        if line:
            word, *variants = line.split()
            table[word] = table.get(word, []) + variants
    if not any(table.values()):
        raise InputError(f"{path} is not a noise table. Each line needs a word, then its space-separated variants.")
    return table


def build_noise_function(noise: str, keyboard: str | None = None) -> NoiseFunction:
    """Return the function for `noise`, a table's path or a synthetic type. `keyboard` is a key table's path."""
    if keyboard and noise != "keyboard":
        raise InputError(
            f"A keyboard table needs the noise type 'keyboard', not '{noise}'. Set it, or remove the table."
        )
    if noise == "keyboard":
        return partial(_generate_keyboard_typos, read_noise_table(keyboard) if keyboard else _build_neighbour_table())
    if noise in SYNTHETIC_NOISE_TYPES:
        return _generate_swaps if noise == "swap" else _generate_deletions
    if not Path(noise).exists():
        raise InputError(f"The noise '{noise}' is neither a file nor one of {', '.join(SYNTHETIC_NOISE_TYPES)}.")
    table = read_noise_table(noise)
    return lambda word: table.get(word, ())


def add_noise(
    lines: Sequence[str], get_variants: NoiseFunction, probabilities: Sequence[float], seed: int
) -> list[list[str]]:
    """Return a noisy copy of `lines` for each of `probabilities`.

    Each word is sampled once, so a typo at one probability recurs at all higher ones. These common random numbers
    preserve each copy's distribution, and reduce the variance of the slope and the number of distinct lines.
    """
    rng = random.Random(seed)
    noisy_copies: list[list[str]] = [[] for _ in probabilities]
    for line in lines:
        words = [(word, get_variants(word[0])) for word in _WORD_PATTERN.finditer(line)]
        typos = [(word.span(), rng.random(), rng.choice(choices)) for word, choices in words if choices]
        for noisy_lines, probability in zip(noisy_copies, probabilities, strict=True):
            parts, offset = [], 0
            for (start, end), threshold, typo in typos:
                if threshold < probability:
                    parts += [line[offset:start], typo]
                    offset = end
            noisy_lines.append("".join([*parts, line[offset:]]))
    return noisy_copies


def _generate_variants(
    word: str, window_size: int, edit: Callable[..., Sequence[str]], *, interior_only: bool
) -> list[str]:
    """Apply `edit` to each window of `window_size` letters. `interior_only` preserves the first and last letter."""
    letters = _GRAPHEME_PATTERN.findall(word) if not any(map(str.isdigit, word)) else []
    margin = 1 if interior_only else 0
    edited = (
        "".join([*letters[:start], replacement, *letters[start + window_size :]])
        for start in range(margin, min(len(letters), _MAX_EDITED_LETTERS) - window_size + 1 - margin)
        for replacement in edit(*letters[start : start + window_size])
    )
    return [variant for variant in edited if variant != word]


def _generate_swaps(word: str) -> list[str]:
    return _generate_variants(word, 2, lambda first, second: [second + first], interior_only=True)


def _generate_deletions(word: str) -> list[str]:
    return _generate_variants(word, 1, lambda _: [""], interior_only=True)


def _generate_keyboard_typos(neighbours: dict[str, list[str]], word: str) -> list[str]:
    def get_neighbours(letter: str) -> list[str]:
        keys = neighbours.get(letter.lower(), [])
        return [key.upper() for key in keys] if letter.isupper() else keys

    return _generate_variants(word, 1, get_neighbours, interior_only=False)


def _build_neighbour_table() -> dict[str, list[str]]:
    """Return the adjacent keys of each key. Each keyboard row is offset half a key to the right of the row above."""
    neighbours: dict[str, list[str]] = {}
    for rows in _KEYBOARD_LAYOUTS:
        keys = {(row, column): key for row, letters in enumerate(rows) for column, key in enumerate(letters)}
        for (row, column), key in keys.items():
            positions = ((row + row_offset, column + column_offset) for row_offset, column_offset in _NEIGHBOUR_OFFSETS)
            neighbours[key] = [keys[position] for position in positions if position in keys]
    return neighbours
