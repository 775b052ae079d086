"""A summary of every training pair in 25 bytes, from which pairs are selected without holding their text."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from charnmt_plugin.data.corpora.reader import NumberedPair


@dataclass(frozen=True)
class PairIndex:
    """Each array has one entry per pair. The hashes are Python's, so they are valid only in this process."""

    source_hashes: np.ndarray
    target_hashes: np.ndarray
    source_lengths: np.ndarray  # In characters.
    target_lengths: np.ndarray
    is_untranslated: np.ndarray  # Whether both sides are the same text, with at least one letter.

    @classmethod
    def from_chunks(cls, chunks: Iterable[Sequence[NumberedPair]]) -> "PairIndex":
        hashes, lengths, is_untranslated = (array("q"), array("q")), (array("i"), array("i")), array("b")
        for chunk in chunks:
            _, *sides = zip(*chunk, strict=True)
            for lines, side_hashes, side_lengths in zip(sides, hashes, lengths, strict=True):
                side_hashes.extend(map(hash, lines))
                side_lengths.extend(map(len, lines))
            is_untranslated.extend([source == target and any(map(str.isalpha, source)) for _, source, target in chunk])
        source_hashes, target_hashes, source_lengths, target_lengths = map(np.asarray, (*hashes, *lengths))
        return cls(source_hashes, target_hashes, source_lengths, target_lengths, np.asarray(is_untranslated).view(bool))

    def __len__(self) -> int:
        return len(self.source_hashes)

    def find_duplicates(self) -> np.ndarray:
        """Return the mask of the pairs that equal an earlier pair."""
        # The odd multiplier distinguishes (a, b) from (b, a).
        _, first_indices = np.unique(self.source_hashes * 1_000_003 + self.target_hashes, return_index=True)
        is_duplicate = np.ones(len(self), bool)
        is_duplicate[first_indices] = False
        return is_duplicate

    def find_overlap(self, source_hashes: np.ndarray, target_hashes: np.ndarray) -> np.ndarray:
        """Return the mask of the pairs whose source is in `source_hashes` or whose target is in `target_hashes`."""
        return _is_member(self.source_hashes, source_hashes) | _is_member(self.target_hashes, target_hashes)


def _is_member(values: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Like `np.isin`, which would sort a copy of the much larger `values`."""
    if not len(members):
        return np.zeros(len(values), bool)
    members = np.sort(members)
    return members.take(members.searchsorted(values), mode="clip") == values
