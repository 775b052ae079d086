"""Word boundaries and word pooling over character n-grams."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from charnmt_plugin.models.ngram_embeddings import NgramHasher, WordPool
from charnmt_plugin.models.packing import PackedLayout, pad_batch
from charnmt_plugin.tokenization.lossless_bpe import LosslessBpe
from charnmt_plugin.tokenization.subword_nmt import SubwordNmtBpe
from charnmt_plugin.tokenization.tokenizer import SPECIAL_TOKENS
from charnmt_plugin.tokenization.vocabulary import Vocabulary

ALPHABET = "abcяд猫狗12.,"
LOSSLESS = Vocabulary(LosslessBpe(["▁", *ALPHABET], []), 0)
SUBWORD_NMT = Vocabulary(SubwordNmtBpe(["#version: 0.2", "a b"], [*SPECIAL_TOKENS, *ALPHABET], "@@"), 0)


def pack_texts(vocabulary, texts):
    return PackedLayout.from_padded(pad_batch(vocabulary.encode(texts)))


@pytest.mark.parametrize(
    ("vocabulary", "text", "expected"),
    [
        (LOSSLESS, "ab, cab.", ["▁", "ab,", "▁", "cab."]),
        (LOSSLESS, "яд 12 猫狗", ["▁", "яд▁", "1", "2", "▁", "猫", "狗"]),
        (SUBWORD_NMT, "ab, cab яд", ["a@@b@@,", "c@@a@@b", "я@@д"]),
    ],
)
def test_word_includes_its_terminating_character(vocabulary, text, expected):
    (token_ids,) = vocabulary.encode([text])
    word_indices = (
        NgramHasher(vocabulary.token_hash_table, 97)(*pack_texts(vocabulary, [text]))
        .word_indices[: len(token_ids)]
        .numpy()
    )
    words = [
        "".join(vocabulary.tokens[token_id] for token_id in token_ids[word_indices == index])
        for index in range(word_indices.max() + 1)
    ]
    assert words == [*expected, "</s>"]


@given(st.lists(st.lists(st.text("abcя", min_size=1, max_size=14), min_size=1, max_size=4), min_size=1, max_size=3))
def test_pooled_word_is_independent_of_position(sentences):
    word_pool = WordPool(NgramHasher(LOSSLESS.token_hash_table, 997), 8)
    hidden_states, layout = word_pool(
        *pack_texts(LOSSLESS, [".".join(words) + "." for words in sentences]), torch.float32
    )
    assert layout.lengths.tolist() == [len(words) + 2 for words in sentences]
    for start, words in zip(layout.starts, sentences, strict=True):
        for index, word in enumerate(words, 1):
            isolated_states, _ = word_pool(*pack_texts(LOSSLESS, [f"{word}."]), torch.float32)
            torch.testing.assert_close(hidden_states[start + index], isolated_states[1])


def test_pooled_word_is_closer_to_its_typo_than_to_another_word():
    torch.manual_seed(0)
    word_pool = WordPool(NgramHasher(LOSSLESS.token_hash_table, 9_973), 256)
    word, typo, other = word_pool(*pack_texts(LOSSLESS, ["abcabba.abcabab.ядяддяя."]), torch.float32)[0][1:4]
    assert 0 < (word - typo).norm() < 0.7 * (word - other).norm()
