"""The bounded, seeded sample of training text from which merges are learned.

A corpus within all three limits is used whole, so its merges do not depend on the seed.
"""

import logging
import random
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import batched, islice

import numpy as np

from charnmt_plugin.fileio.progress import track_progress
from charnmt_plugin.tokenization.lossless_bpe import LosslessBpe

logger = logging.getLogger(__name__)

_MAX_PAIRS = 1_000_000
_MAX_CHARS = 128_000_000
# The trainer's memory is proportional to the total length of the distinct words. Without spaces, each line is one.
_MAX_DISTINCT_WORD_CHARS = 8_000_000
_COUNTING_CHUNK_SIZE = 500


class MergeSample:
    def __init__(self, pair_count: int, character_count: int, seed: int) -> None:
        """`pair_count` and `character_count` describe the whole training set, which is then passed to `add_pairs`."""
        self._pair_count = pair_count
        self._probability = min(_MAX_PAIRS / pair_count, _MAX_CHARS / character_count)
        self._rng = random.Random(seed)
        self._texts: list[str] = []
        self._code_point_counts = np.zeros(sys.maxunicode + 1, np.int64)

    def add_pairs(self, pairs: Sequence[tuple[str, str]]) -> None:
        texts = list(map(" ".join, pairs))
        counts = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), "<u4"))
        self._code_point_counts[: len(counts)] += counts
        self._texts += [text for text in texts if self._rng.random() < self._probability]

    def learn_bpe(self, merges: int, alphabet_size: int) -> LosslessBpe:
        """Learn the alphabet from all pairs and the merges from the sample, which this call consumes."""
        word_counts, sampled_count = self._count_words() if merges else (Counter(), self._pair_count)
        note = f" in a sample of {sampled_count:,} pairs" if sampled_count < self._pair_count else ""
        if merges:
            logger.info(f"Learning {merges:,} merges from {len(word_counts):,} distinct words{note}.")
        counts = self._code_point_counts
        character_counts = Counter({chr(code_point): int(counts[code_point]) for code_point in counts.nonzero()[0]})
        bpe = LosslessBpe.learn(
            word_counts, merges=merges, alphabet_size=alphabet_size, character_counts=character_counts
        )
        if bpe.merges < merges:
            logger.warning(f"The corpus allows only {bpe.merges:,} merges.")
        logger.info(f"The alphabet has {len(bpe.alphabet):,} characters; any other is encoded as bytes.")
        return bpe

    def _count_words(self) -> tuple[Counter[str], int]:
        """Count the words of the pairs in random order, up to the limit. Also return the number of counted pairs."""
        texts, self._texts = self._texts, []
        self._rng.shuffle(texts)
        word_counts: Counter[str] = Counter()
        pair_count = distinct_char_count = 0
        for chunk in batched(track_progress(texts, "Counting words", len(texts)), _COUNTING_CHUNK_SIZE):
            previous_word_count = len(word_counts)
            word_counts.update(" ".join(chunk).split(" "))
            new_words = islice(reversed(word_counts), len(word_counts) - previous_word_count)
            distinct_char_count += sum(map(len, new_words))
            pair_count += len(chunk)
            if distinct_char_count >= _MAX_DISTINCT_WORD_CHARS:
                break
        return word_counts, pair_count
