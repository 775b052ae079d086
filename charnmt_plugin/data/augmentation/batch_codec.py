"""Conversion between a batch's token IDs and its text, vectorized for charnmt's own tokenizer."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from charnmt_plugin.tokenization.lossless_bpe import BYTE_TOKENS, SPACE
from charnmt_plugin.tokenization.tokenizer import EOS
from charnmt_plugin.tokenization.vocabulary import SplitTable, Vocabulary


def split_packed_lines(token_ids: np.ndarray) -> list[np.ndarray]:
    """Split concatenated lines after each EOS."""
    return [token_ids[start:end] for start, end in pairwise([0, *(np.flatnonzero(token_ids == EOS) + 1).tolist()])]


class _CharacterTable(dict[int, str]):
    """A table for `str.translate` that maps a character to its token IDs, represented as code points."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__({ord("\n"): chr(EOS)})
        self._vocabulary = vocabulary

    def __missing__(self, code_point: int) -> str:
        token_ids = self._vocabulary.encode([chr(code_point)])[0][1:-1]  # Without the leading space and EOS.
        return self.setdefault(code_point, "".join(map(chr, token_ids.tolist())))


class BatchCodec:
    """Gives the results of `Vocabulary.decode` and `Vocabulary.encode` for many lines at once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._is_lossless = not vocabulary.tokenizer.is_external
        self._character_table = _CharacterTable(vocabulary)
        special_bytes = {token: [byte] for byte, token in enumerate(BYTE_TOKENS)} | {vocabulary.tokens[EOS]: [*b"\n"]}
        self._utf8_table = SplitTable(
            [special_bytes.get(token) or [*token.replace(SPACE, " ").encode()] for token in vocabulary.tokens]
        )

    def decode(self, token_ids: np.ndarray) -> list[str]:
        """Return the text of concatenated lines."""
        if not self._is_lossless:
            return [self._vocabulary.decode(line.tolist()) for line in split_packed_lines(token_ids)]
        text = self._utf8_table(token_ids).astype(np.uint8).tobytes().decode()
        return [line[1:] for line in text.split("\n")[:-1]]

    def encode(self, lines: Sequence[str]) -> list[np.ndarray]:
        if not self._is_lossless or self._vocabulary.merges:
            return self._vocabulary.encode(lines)
        code_points = "".join([f" {line}\n" if line else "\n" for line in lines]).translate(self._character_table)
        token_ids = np.frombuffer(code_points.encode("utf-32-le", "surrogatepass"), "<u4")
        return split_packed_lines(token_ids.astype(np.int64))
