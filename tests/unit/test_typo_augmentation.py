"""Noise augmentation with synthetic typos, and the batch codec that it runs on."""

from collections import Counter

import numpy as np
import pytest
import regex
from hypothesis import example, given
from hypothesis import strategies as st

from charnmt_plugin.data.augmentation.batch_codec import BatchCodec
from charnmt_plugin.data.augmentation.typos import add_typos
from charnmt_plugin.tokenization.lossless_bpe import LosslessBpe
from charnmt_plugin.tokenization.vocabulary import Vocabulary

CHARACTERS = st.sampled_from("abя \u0301<>&;▁\0") | st.characters(codec="utf-8", exclude_characters="\n")
BATCHES = st.lists(st.text(CHARACTERS, max_size=30), min_size=1, max_size=4)


@given(BATCHES, st.floats(0, 1), st.integers(0))
@example(["a", "", "\u0301б в", "7"] * 20, 1, 0)
def test_typos_change_only_letters_and_take_new_ones_from_the_same_line(lines, word_fraction, seed):
    rng = np.random.default_rng(seed)
    for line, noisy in zip(lines, add_typos(lines, word_fraction, rng), strict=True):
        assert regex.sub(r"[\p{L}\p{M}]+", "x", noisy) == regex.sub(r"[\p{L}\p{M}]+", "x", line)
        assert set(noisy.upper().casefold()) <= set(line.upper().casefold())
    assert add_typos(lines, 0, rng) == lines


def test_tags_escapes_and_numbers_get_no_typos():
    assert add_typos(["<2de> &quot;42&quot;"], 1, np.random.default_rng(0)) == ["<2de> &quot;42&quot;"]


def test_combining_marks_stay_with_their_letters():
    noisy = " ".join(add_typos(["किताबें"] * 100, 1, np.random.default_rng(0)))
    assert set(regex.findall(r"\X", noisy)) == {"कि", "ता", "बें", " "}


def test_single_edits_cover_every_type():
    noisy = set(add_typos(["Ab"] * 500, 1, np.random.default_rng(0)))
    assert noisy >= {"bb", "bAb", "Aba", "AAb", "bA", "A", "b", "ab"}


@pytest.mark.parametrize("word_fraction", [0.2, 0.8])
def test_typo_rate_matches_word_fraction(word_fraction):
    words = ["Шустрая", "бурая", "лисица", "jumps", "over", "the", "lazy", "dog"]
    noisy = add_typos([" ".join(words)] * 500, word_fraction, np.random.default_rng(0))
    changed = Counter(old != new for line in noisy for old, new in zip(words, line.split(), strict=True))
    assert changed[True] / changed.total() == pytest.approx(word_fraction, abs=0.04)


@given(BATCHES, st.sampled_from([0, 2]))
def test_batch_codec_matches_the_vocabulary(lines, merges):
    vocabulary = Vocabulary(LosslessBpe(["▁", "a", "b", "я"], ["ab", "▁я"]), merges)
    codec, expected = BatchCodec(vocabulary), vocabulary.encode(lines)
    assert [line.tolist() for line in codec.encode(lines)] == [line.tolist() for line in expected]
    assert codec.decode(np.concatenate(expected)) == lines
