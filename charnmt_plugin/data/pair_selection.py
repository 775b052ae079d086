"""The choice of the training pairs to keep, to remove, and to hold out for validation and test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from charnmt_plugin.data.misalignment import find_misaligned_pairs
from charnmt_plugin.data.pair_index import PairIndex

_MAX_DEFAULT_HELD_OUT_SIZE = 1_000
_PAIRS_PER_HELD_OUT_PAIR = 20
_CANDIDATES_PER_HELD_OUT_PAIR = 10


@dataclass(frozen=True)
class CleaningOptions:
    remove_duplicates: bool = False
    remove_leaks: bool = False  # The pairs that share a sentence with a given validation or test set.
    remove_suspicious: bool = False
    held_out_size: int | None = 0  # The pairs in each missing split. None means 5% of the corpus, at most 1,000.


@dataclass(frozen=True)
class PairSelection:
    """The masks have one entry per pair of the training corpora."""

    is_kept: np.ndarray
    suspicious_masks: dict[str, np.ndarray]  # By reason.
    held_out_masks: dict[str, np.ndarray]  # By split.
    removed_counts: dict[str, int]  # By the first reason that applies.
    flagged_counts: dict[str, int]  # The kept pairs that have each reason.


def select_pairs(
    index: PairIndex,
    evaluation_index: PairIndex,
    missing_splits: Sequence[str],
    options: CleaningOptions,
    *,
    max_chars: int,
    seed: int,
) -> PairSelection:
    """Select among the pairs of `index`. `evaluation_index` has the given validation and test pairs."""
    is_blank = (index.source_lengths == 0) | (index.target_lengths == 0)
    is_too_long = np.maximum(index.source_lengths, index.target_lengths) > max_chars
    is_duplicate = index.find_duplicates()
    is_leaked = index.find_overlap(evaluation_index.source_hashes, evaluation_index.target_hashes)
    is_misaligned = find_misaligned_pairs(index.source_lengths, index.target_lengths)
    suspicious_masks = {"untranslated": index.is_untranslated, "misaligned": is_misaligned}

    is_candidate = ~(is_blank | is_too_long | is_duplicate | is_leaked)
    held_out_masks = _hold_out_pairs(
        index, is_candidate, index.is_untranslated | is_misaligned, missing_splits, options.held_out_size, seed
    )
    is_held_out = np.any([np.zeros(len(index), bool), *held_out_masks.values()], axis=0)
    overlaps_held_out = index.find_overlap(index.source_hashes[is_held_out], index.target_hashes[is_held_out])

    is_kept = np.ones(len(index), bool)
    removed_counts: dict[str, int] = {}
    for reason, mask, is_enabled in [
        ("blank", is_blank, True),
        ("too_long", is_too_long, True),
        ("held_out", is_held_out, True),
        ("duplicate", is_duplicate, options.remove_duplicates),
        ("leaked", (overlaps_held_out | is_leaked) if options.remove_leaks else overlaps_held_out, True),
        *((reason, mask, options.remove_suspicious) for reason, mask in suspicious_masks.items()),
    ]:
        removed_counts[reason] = int((is_kept & mask).sum()) if is_enabled else 0
        if is_enabled:
            is_kept &= ~mask
    flag_masks = {"duplicate": is_duplicate, "leaked": is_leaked, **suspicious_masks}
    flagged_counts = {reason: int((is_kept & mask).sum()) for reason, mask in flag_masks.items()}
    return PairSelection(is_kept, suspicious_masks, held_out_masks, removed_counts, flagged_counts)


def _hold_out_pairs(
    index: PairIndex,
    is_candidate: np.ndarray,
    is_suspicious: np.ndarray,
    splits: Sequence[str],
    size: int | None,
    seed: int,
) -> dict[str, np.ndarray]:
    """Return a random mask of at most `size` pairs for each of `splits`. No two held-out pairs share a sentence."""
    if size is None:
        size = min(int(is_candidate.sum()) // _PAIRS_PER_HELD_OUT_PAIR, _MAX_DEFAULT_HELD_OUT_SIZE)
    if not (total_size := size * len(splits)):
        return {}
    candidates = np.flatnonzero(is_candidate)
    sample_size = min(len(candidates), _CANDIDATES_PER_HELD_OUT_PAIR * total_size)
    sample = np.random.default_rng(seed).choice(candidates, sample_size, replace=False)
    # A sentence with several translations comes later, because all of them would be removed from training.
    is_shared = np.zeros(sample_size, bool)
    for hashes in (index.source_hashes, index.target_hashes):
        sorted_hashes = np.sort(hashes[candidates])
        is_shared |= (
            sorted_hashes.searchsorted(hashes[sample], "right") - sorted_hashes.searchsorted(hashes[sample]) > 1
        )
    selected: list[int] = []
    used_sentences: set[tuple[str, int]] = set()
    for pair_index in sample[np.lexsort((is_shared, is_suspicious[sample]))]:
        sentences = {("source", index.source_hashes[pair_index]), ("target", index.target_hashes[pair_index])}
        if len(selected) < total_size and used_sentences.isdisjoint(sentences):
            selected.append(pair_index)
            used_sentences |= sentences
    masks = {split: np.zeros(len(index), bool) for split in splits}
    for offset, mask in enumerate(masks.values()):
        mask[selected[offset :: len(splits)]] = True
    return {split: mask for split, mask in masks.items() if mask.any()}
