"""Cleaning, held-out sets, misalignment detection and the merge sample."""

import random
import signal
import subprocess
from collections import Counter
from itertools import compress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from charnmt_plugin.data import merge_sample
from charnmt_plugin.data.misalignment import find_misaligned_pairs
from charnmt_plugin.data.pair_index import PairIndex
from charnmt_plugin.data.pair_selection import CleaningOptions, select_pairs
from charnmt_plugin.tokenization import bpe_trainer

sentences = st.sampled_from(["", "too long", *"abcdefghijkl"])
pair_lists = st.lists(st.tuples(sentences, sentences), min_size=1, max_size=30)


def build_index(pairs):
    return PairIndex.from_chunks([[(0, *pair) for pair in pairs]])


@given(pair_lists, pair_lists.map(lambda pairs: pairs[:2]), st.booleans(), st.booleans(), st.integers(0, 2))
def test_selection_matches_a_filter_on_the_text(pairs, given_pairs, remove_duplicates, remove_leaks, held_out_size):
    options = CleaningOptions(remove_duplicates, remove_leaks, held_out_size=held_out_size)
    selection = select_pairs(
        build_index(pairs), build_index(given_pairs), ["valid", "test"], options, max_chars=5, seed=1
    )

    def shares_sentence(pair, other_pairs):
        return any(pair[0] == other[0] or pair[1] == other[1] for other in other_pairs)

    held_out = [pair for mask in selection.held_out_masks.values() for pair in compress(pairs, mask)]
    for index, pair in enumerate(held_out):
        assert not shares_sentence(pair, held_out[:index] + given_pairs)
    excluded = held_out + given_pairs if remove_leaks else held_out
    expected = [pair for pair in pairs if len(pair[0]) == len(pair[1]) == 1 and not shares_sentence(pair, excluded)]
    expected = list(dict.fromkeys(expected)) if remove_duplicates else expected
    assert list(compress(pairs, selection.is_kept)) == expected
    assert sum(selection.removed_counts.values()) == len(pairs) - len(expected)
    assert selection.flagged_counts["duplicate"] == len(expected) - len(set(expected))


@pytest.mark.parametrize("length_ratio", [0.3, 1.1])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_only_shifted_blocks_and_extreme_ratios_are_misaligned(length_ratio, is_sorted):
    rng = np.random.default_rng(0)
    source = rng.integers(20, 200, 1_050)
    source = np.sort(source) if is_sorted else source
    target = (source * length_ratio * rng.uniform(0.85, 1.15, len(source))).astype(int)
    target[7] *= 6
    assert np.flatnonzero(find_misaligned_pairs(source, target)).tolist() == [7]
    if not is_sorted:
        shifted = np.append(np.delete(target, 500), 50)
        assert np.flatnonzero(find_misaligned_pairs(source, shifted)).tolist() == [7, *range(500, 1_050)]


@pytest.mark.parametrize(
    ("limit", "value"), [("_MAX_PAIRS", 500), ("_MAX_CHARS", 10_000), ("_MAX_DISTINCT_WORD_CHARS", 10_000)]
)
def test_merges_come_from_a_bounded_seeded_sample_of_the_whole_corpus(monkeypatch, limit, value):
    rng = random.Random(0)
    pairs = [
        tuple("".join(rng.choices(letters, k=10)) for _ in "st") for letters in ["abcdef"] * 2_000 + ["uvwxyz"] * 2_000
    ]
    pairs[0] = ("é", "é")
    samples = []
    monkeypatch.setattr(merge_sample, limit, value)
    monkeypatch.setattr(bpe_trainer, "train_bpe", lambda run_counts, *_: samples.append(run_counts) or [])
    for seed in (1, 1, 2):
        sample = merge_sample.MergeSample(len(pairs), 20 * len(pairs), seed)
        sample.add_pairs(pairs)
        assert "é" in sample.learn_bpe(merges=10, alphabet_size=100).alphabet
    assert samples[0] == samples[1] != samples[2]
    assert 800 < len(samples[0]) < 2_100
    assert 0.4 < np.mean([run[1] in "abcdef" for run in samples[0]]) < 0.6


def test_interrupt_terminates_the_trainer_process(monkeypatch):
    processes, create_process = [], subprocess.Popen

    def record_process(*args, **kwargs):
        processes.append(create_process(*args, **kwargs))
        return processes[-1]

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess, "Popen", record_process)
    monkeypatch.setattr(bpe_trainer, "_track_merges", interrupt)
    with pytest.raises(KeyboardInterrupt):
        bpe_trainer.train_bpe(Counter(["abc"]), 20, 2)
    assert processes[0].wait() == -signal.SIGKILL
