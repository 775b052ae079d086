"""The augmentations of sentence pairs, their lexicon, and the checks of a corpus."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from charnmt_plugin.data.augmentation.augmenter import Augmenter
from charnmt_plugin.data.augmentation.config import DEFAULT_FRACTIONS
from charnmt_plugin.data.augmentation.corpus_checks import find_contradicted_kinds
from charnmt_plugin.data.augmentation.lexicon import learn_lexicon
from charnmt_plugin.data.augmentation.pair_editor import PairEditor
from charnmt_plugin.data.synthetic_corpus import generate_sentence_pairs
from charnmt_plugin.tokenization.lossless_bpe import LosslessBpe
from charnmt_plugin.tokenization.subword_nmt import SubwordNmtBpe
from charnmt_plugin.tokenization.tokenizer import SPECIAL_TOKENS, UNK
from charnmt_plugin.tokenization.vocabulary import Vocabulary, VocabularyPair

PAIRS = generate_sentence_pairs(400, seed=0, with_objects=False)
LEXICON = learn_lexicon(PAIRS)
TOKENIZER = LosslessBpe(list("▁abcdefghijklmnopqrstuvwxyz."), ["er", "▁t"])  # Anything else is encoded as bytes.
CHARACTERS = Vocabulary(TOKENIZER, 0)


def augment_pairs(pairs, fractions, *, vocabulary=CHARACTERS, typo_fraction=0, batch_key=(1, 0)):
    editor = PairEditor(LEXICON, ["en", "de"], ("<2de>",))
    vocabularies = VocabularyPair("en", "de", vocabulary, vocabulary)
    augmenter = Augmenter(vocabularies, editor, fractions, typo_fraction=typo_fraction, seed=1)
    sides = (vocabulary.encode(side) for side in zip(*pairs, strict=True))
    batch = augmenter.augment_batch(*((np.concatenate(side), [*map(len, side)]) for side in sides), batch_key)
    texts = ([vocabulary.decode(ids) for ids in np.split(tokens, np.cumsum(sizes)[:-1])] for tokens, sizes in batch)
    return list(zip(*texts, strict=True))


@pytest.mark.parametrize(
    ("kind", "pair", "expected"),
    [
        ("uppercase", ("<2de> A &quot;road&quot;", "Die Straße"), ("<2de> A &quot;ROAD&quot;", "DIE STRAẞE")),
        ("title_case", ("<2de> a dog's <b> day", "ein Tag"), ("<2de> A Dog's <b> Day", "ein Tag")),
        ("punctuation", ("Really?", "Vraiment ?"), ("Really", "Vraiment")),
        ("punctuation", ("Good.", "好。"), ("Good", "好")),
        ("punctuation", ("Well...", "Nun."), ("Well...", "Nun.")),
        ("single_words", ("<2de> A tiger.", "Gromu xyz."), ("<2de> tiger", "Gromu")),
        ("single_words", ("No link.", "Kein Link."), ("No link.", "Kein Link.")),
    ],
)
def test_deterministic_kind_gives_the_expected_pair(kind, pair, expected):
    assert augment_pairs([pair], {kind: 1}) == [expected]


@pytest.mark.parametrize("merges", [0, 2])
@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("numbers", r"[1-9]\d+"),
        ("codes", r"(?i)(?=.*\d)(?=.*[a-z])[a-z\d-]+"),
        ("urls", r"(https?://|www\.)[a-z.]+(/\w+)*"),
        ("emoji", "[\U0001f300-\U0001f6ff]+"),
    ],
)
def test_span_is_the_same_on_both_sides_despite_typos_and_uppercase(kind, pattern, merges):
    fractions, vocabulary = {kind: 1, "uppercase": 0.5}, Vocabulary(TOKENIZER, merges)
    spans = set()
    for source, target in augment_pairs(
        [("<2de> The tiger", "Gromu")] * 50, fractions, vocabulary=vocabulary, typo_fraction=1
    ):
        (span,) = set(target.split()) - {"Gromu", "GROMU"}
        assert re.fullmatch(pattern, span)
        assert source.split()[0] == "<2de>" and span in source.split()
        spans.add(span)
    assert len(spans) > 35


def test_span_is_adjacent_to_a_word_and_its_translation():
    pairs = augment_pairs([("One tiger helps.", "Parna xyz gromu.")] * 100, {"numbers": 1})
    assert {tuple(re.sub(r"\d+", "#", side) for side in pair) for pair in pairs} == {
        ("# One tiger helps.", "# Parna xyz gromu."),
        ("One # tiger helps.", "Parna xyz # gromu."),
        ("One tiger # helps.", "Parna xyz gromu #."),
        ("One tiger # helps.", "# Parna xyz gromu."),
        ("One tiger helps #.", "Parna # xyz gromu."),
        ("One tiger helps. #", "Parna xyz gromu. #"),
    }


def test_fraction_of_edited_pairs_matches_and_depends_on_the_batch_key():
    first, again, second = (augment_pairs(PAIRS, {"numbers": 0.25}, batch_key=(epoch, 0)) for epoch in (1, 1, 2))
    assert first == again != second
    assert sum(map(tuple.__ne__, first, PAIRS)) == pytest.approx(100, abs=25)


LINES = st.text(st.characters(codec="utf-8", exclude_characters="\n"), min_size=1, max_size=20)


@given(st.lists(st.tuples(LINES, LINES), min_size=1, max_size=3), st.integers(0, 999))
def test_any_pair_gets_the_same_digits_on_both_sides(pairs, epoch):
    pairs = [tuple(re.sub(r"\d", "x", side) for side in pair) for pair in pairs]
    fractions = dict.fromkeys(DEFAULT_FRACTIONS, 0.5) | {"numbers": 1}
    for source, target in augment_pairs(pairs, fractions, typo_fraction=0.5, batch_key=(epoch, 0)):
        assert sorted(re.findall(r"\d+", source)) == sorted(re.findall(r"\d+", target)) != []


def test_pair_is_restored_if_an_external_vocabulary_lacks_a_character():
    tokens = [f"{character}{suffix}" for character in "ab12345678" for suffix in ("", "@@")]
    vocabulary = Vocabulary(SubwordNmtBpe(["#version: 0.2"], [*SPECIAL_TOKENS, *tokens], "@@"), 0)
    pairs = augment_pairs([("a", "b")] * 50 + [("a", "z")], {"numbers": 1}, vocabulary=vocabulary)
    assert pairs.pop() == ("a", SPECIAL_TOKENS[UNK])
    assert 10 < pairs.count(("a", "b")) < 40
    assert all(source.replace("a", "b") == target and "<unk>" not in target for source, target in pairs)


def test_lexicon_has_the_translations_of_the_toy_language():
    translations = {word: entry.translation for word, entry in LEXICON.items()}
    expected = {"tiger": "gromu", "tigers": "gromun", "doctor": "sälo", "helps": "parna", "help": "parnin"}
    assert translations.items() >= expected.items()
    assert learn_lexicon([("42", "---")]) == {}


@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        (("Room 12 at www.example.org 🙂", "Raum 12 auf www.example.org 🙂"), ""),
        (("Hello.", "你好。"), ""),
        (("Room 12.", "Room twelve."), "numbers codes urls"),
        (("The B52.", "Ein Б52."), "codes"),
        (("See www.example.org.", "Siehe Link."), "urls"),
        (("Hi 🙂.", "Hallo."), "emoji"),
        (("hello world", "Hello world."), "uppercase title_case punctuation"),
        (("HELLO WORLD.", "Hello world."), "uppercase"),
        (("Hello.", "hallo."), "uppercase"),
    ],
)
def test_corpus_contradicts_the_expected_kinds(pair, expected):
    assert set(find_contradicted_kinds([pair] * 10)) == set(expected.split())
    assert not find_contradicted_kinds([pair] * 9)
