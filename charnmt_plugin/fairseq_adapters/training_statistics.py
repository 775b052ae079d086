"""Measures the statistics that a checkpoint stores about its training data, over all shards."""

from collections.abc import Iterable, Sequence

import numpy as np

from charnmt_plugin.data.length_statistics import LengthStatistics
from charnmt_plugin.data.text_statistics import TextStatistics
from charnmt_plugin.fairseq_adapters.datasets import TrainingDataset
from charnmt_plugin.tokenization.vocabulary import VocabularyPair

_MAX_SAMPLE_PAIRS = 10_000
_MAX_SAMPLE_CHARACTERS = 2_000_000
_SAMPLE_SEED = 0  # Independent of --seed, so that every rank and every resumed run stores the same statistics.


def measure_training_data(
    shards: Iterable[tuple[TrainingDataset, np.ndarray]], vocabularies: VocabularyPair, languages: Sequence[str]
) -> tuple[LengthStatistics, TextStatistics, list[tuple[str, str]]]:
    """Measure the lengths of all usable pairs, and the text of a uniform sample of them, which is returned too.

    `shards` yields each shard's dataset with the mask of its usable pairs. Only one needs to be loaded at a time.
    """
    rng = np.random.default_rng(_SAMPLE_SEED)
    source_lengths, target_lengths = [], []
    sample: list[tuple[float, str, str]] = []  # The pairs with the lowest random keys so far.
    for dataset, is_usable in shards:
        source_lengths.append(dataset.src.character_counts[is_usable])
        target_lengths.append(dataset.tgt.character_counts[is_usable])
        keys = rng.random(len(source_lengths[-1]))
        sample_size = _get_sample_size(source_lengths[0].mean() + target_lengths[0].mean())
        max_key = sample[-1][0] if len(sample) == sample_size else 1.0
        threshold = np.partition(keys, sample_size - 1)[sample_size - 1] if len(keys) > sample_size else 1.0
        is_sampled = keys <= min(threshold, max_key)
        for key, index in zip(keys[is_sampled].tolist(), np.flatnonzero(is_usable)[is_sampled].tolist(), strict=True):
            # U+FFFD represents <unk>, which would otherwise look like a tag.
            source = vocabularies.source.decode(dataset.src[index].tolist(), "\ufffd")
            sample.append((key, source, vocabularies.target.decode(dataset.tgt[index].tolist(), "\ufffd")))
        sample = sorted(sample)[:sample_size]
    _, sources, targets = zip(*sample, strict=True)
    lengths = LengthStatistics.from_lengths(np.concatenate(source_lengths), np.concatenate(target_lengths))
    return lengths, TextStatistics.from_sentence_pairs(sources, targets, languages), [row[1:] for row in sample]


def _get_sample_size(characters_per_pair: float) -> int:
    return max(min(_MAX_SAMPLE_PAIRS, int(_MAX_SAMPLE_CHARACTERS / characters_per_pair)), 1)
