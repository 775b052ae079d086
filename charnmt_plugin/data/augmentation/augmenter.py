"""Applies the augmentations to the token IDs of a training batch."""

import random
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from charnmt_plugin.data.augmentation.batch_codec import BatchCodec, split_packed_lines
from charnmt_plugin.data.augmentation.pair_editor import EditedPair, PairEditor
from charnmt_plugin.data.augmentation.typos import add_typos
from charnmt_plugin.tokenization.tokenizer import UNK
from charnmt_plugin.tokenization.vocabulary import VocabularyPair

PackedLines = tuple[np.ndarray, np.ndarray]  # The concatenated token IDs of several lines, and each line's length.


class Augmenter:
    """Gives each kind in `pair_fractions` to that fraction of the pairs, and then adds typos to the sources."""

    def __init__(
        self,
        vocabularies: VocabularyPair,
        editor: PairEditor,
        pair_fractions: Mapping[str, float],
        *,
        typo_fraction: float,
        seed: int,
    ) -> None:
        self._source_codec, self._target_codec = BatchCodec(vocabularies.source), BatchCodec(vocabularies.target)
        self._editor = editor
        self._pair_fractions = pair_fractions
        self._typo_fraction = typo_fraction
        self._seed = seed

    def augment_batch(
        self, source: PackedLines, target: PackedLines, batch_key: Sequence[int]
    ) -> tuple[PackedLines, PackedLines]:
        """Return the augmented batch, which depends only on the arguments and the seed."""
        rng = np.random.default_rng([self._seed, *batch_key])
        texts = self._source_codec.decode(source[0])
        edited_pairs = self._edit_pairs(texts, target, rng) if self._pair_fractions else {}
        for row, pair in edited_pairs.items():
            texts[row] = pair.source
        if self._typo_fraction:
            texts = add_typos(texts, self._typo_fraction, rng)
        for row, pair in edited_pairs.items():
            texts[row] = texts[row].translate(pair.spans)
        sources = self._source_codec.encode(texts)
        edited_targets = self._target_codec.encode([pair.target for pair in edited_pairs.values()])
        targets = dict(zip(edited_pairs, edited_targets, strict=True))

        # Only an external tokenizer has <unk>. Text with it cannot be decoded or copied, so its pair is restored.
        packed_source = _pack_lines(sources)
        if any(UNK in token_ids for token_ids in (source[0], target[0], packed_source[0], *edited_targets)):
            old_targets = split_packed_lines(target[0])
            for row, old_source in enumerate(split_packed_lines(source[0])):
                edited_lines = (sources[row], old_targets[row], targets[row]) if row in targets else ()
                if any(UNK in line for line in (old_source, *edited_lines)):
                    sources[row], targets[row] = old_source, old_targets[row]
            packed_source = _pack_lines(sources)
        if targets:
            target = _pack_lines([targets.get(row, line) for row, line in enumerate(split_packed_lines(target[0]))])
        return packed_source, target

    def _edit_pairs(self, sources: list[str], target: PackedLines, rng: np.random.Generator) -> dict[int, EditedPair]:
        """Return the pairs for which at least one kind is sampled, by row."""
        is_sampled = rng.random((len(sources), len(self._pair_fractions))) < list(self._pair_fractions.values())
        targets, scalar_rng = self._target_codec.decode(target[0]), random.Random(rng.random())
        return {
            row: self._editor.edit_pair(sources[row], targets[row], [*compress(self._pair_fractions, mask)], scalar_rng)
            for row, mask in enumerate(is_sampled.tolist())
            if any(mask)
        }


def _pack_lines(lines: list[np.ndarray]) -> PackedLines:
    return np.concatenate(lines), np.array([len(line) for line in lines])
