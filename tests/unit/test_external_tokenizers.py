"""Tokenizers from a user's own SentencePiece model or subword-nmt codes."""

import functools
from argparse import Namespace

import numpy as np
import pytest
import sentencepiece
from fairseq.data import encoders
from fairseq.tokenizer import tokenize_line
from helpers.sentencepiece_models import train_sentencepiece_model
from helpers.toy_task import (
    read_text_lines,
)
from hypothesis import given
from hypothesis import strategies as st

from charnmt_plugin.checkpoints.parent import SimilarTokenIndex
from charnmt_plugin.data.data_bin import read_dictionary
from charnmt_plugin.data.length_statistics import LengthStatistics
from charnmt_plugin.decoding.long_inputs import search_in_segments
from charnmt_plugin.errors import InputError
from charnmt_plugin.search.hypothesis import Hypothesis
from charnmt_plugin.tokenization.sentencepiece import SentencePieceModel
from charnmt_plugin.tokenization.subword_nmt import SubwordNmtBpe, read_codes
from charnmt_plugin.tokenization.tokenizer import SPECIAL_TOKENS
from charnmt_plugin.tokenization.vocabulary import Vocabulary

CORPUS = ["The tiger visits the teacher.", "Some sailors help the clever painters!", "Gromun rashan tevin hestin."]


def build_sentencepiece_tokenizer(model):
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return SentencePieceModel(model, [*SPECIAL_TOKENS, *map(processor.id_to_piece, range(3, len(processor)))])


def build_character_vocabulary(tokens):
    return Vocabulary(SubwordNmtBpe(["#version: 0.2"], [*SPECIAL_TOKENS, *tokens], "@@"), 0)


@functools.cache
def train_bpe_model(merges, byte_fallback):
    base_vocab_size = 3 + len(set("".join(CORPUS))) + (256 if byte_fallback else 0)
    return train_sentencepiece_model(
        CORPUS, model_type="bpe", vocab_size=base_vocab_size + merges, byte_fallback=byte_fallback
    )


@given(st.text("aehiorstT .ﬁ猫", max_size=40), st.integers(0, 25), st.booleans())
def test_truncated_bpe_model_matches_model_trained_with_fewer_merges(line, merges, byte_fallback):
    tokenizer = build_sentencepiece_tokenizer(train_bpe_model(30, byte_fallback))
    reference = sentencepiece.SentencePieceProcessor(model_proto=train_bpe_model(merges, byte_fallback))
    expected = [
        part
        for token in reference.encode(line, out_type=str)
        for part in ([token] if token in tokenizer.data_bin_tokens else token)
    ]
    assert tokenizer.tokenize([line], merges) == [expected]
    (stored_tokens,) = tokenizer.tokenize([line], 30)
    assert [part for parts in tokenizer.split_tokens(stored_tokens, merges) for part in parts] == expected


def test_unigram_model_splits_only_into_characters_and_keeps_user_defined_tokens():
    model = train_sentencepiece_model(CORPUS * 5, vocab_size=50, user_defined_symbols=["<2de>"])
    tokenizer = build_sentencepiece_tokenizer(model)
    vocabulary = Vocabulary(tokenizer, 0)
    (token_ids,) = vocabulary.encode(["<2de>The tiger"])
    assert [vocabulary.tokens[token_id] for token_id in token_ids[:-1]] == ["▁", "<2de>", *"The▁tiger"]
    (stored_ids,) = Vocabulary(tokenizer, tokenizer.merges).encode(["<2de>The tiger"])
    assert len(stored_ids) < len(token_ids)
    assert vocabulary.split_table(stored_ids).tolist() == token_ids.tolist()
    with pytest.raises(InputError, match="cannot truncate a unigram model"):
        Vocabulary(tokenizer, 1)


def test_fastbpe_codes_are_read_as_subword_nmt_codes(upstream_data, tmp_path):
    codes_path = upstream_data / "upstream/codes"
    (tmp_path / "codes").write_text("".join(f"{code} 7\n" for code in read_text_lines(codes_path)[1:]), "utf-8")
    assert read_codes(tmp_path / "codes") == read_codes(codes_path)


def test_byte_order_marks_and_no_break_spaces_are_tokenized_as_in_upstream_fairseq(tmp_path):
    (tmp_path / "dict.txt").write_text("\ufeffab 5\n\ufeff -1\n\ufeffab 1\n@@ 1\na@@ 1\nb 1\n", encoding="utf-8")
    (tmp_path / "codes").write_text("#version: 0.2\na b</w>\n\ufeff ab</w>\n", encoding="utf-8")
    tokens = read_dictionary(tmp_path / "dict.txt")
    assert tokens[4:7] == ["ab", "\ufeff", "\ufeffab"]
    tokenizer, line = SubwordNmtBpe(read_codes(tmp_path / "codes"), tokens, "@@"), "ab \ufeffab a\xa0b"
    reference = encoders.build_bpe(Namespace(bpe="subword_nmt", bpe_codes=str(tmp_path / "codes"), bpe_separator="@@"))
    (token_ids,) = Vocabulary(tokenizer, 2).encode([line])
    assert [tokens[token_id] for token_id in token_ids[:-1]] == tokenize_line(reference.encode(line))
    character_vocabulary = Vocabulary(tokenizer, 0)
    assert character_vocabulary.split_table(token_ids).tolist() == character_vocabulary.encode([line])[0].tolist()


def test_unknown_character_stays_one_token_when_a_long_line_is_split():
    def copy_segments(segments):
        return [[Hypothesis(segment, np.zeros(len(segment)), 0)] for segment in segments]

    vocabulary = build_character_vocabulary(["A", "."])
    sources = vocabulary.encode(["A 猫 . A 犬 ."])
    ((hypothesis,),) = search_in_segments(copy_segments, sources, vocabulary, LengthStatistics(9, 9), 1)
    assert hypothesis.tokens.tolist() == sources[0].tolist()


def test_similar_token_index_matches_text_then_character_then_case_and_diacritics():
    index = SimilarTokenIndex(build_character_vocabulary(["e@@", "qu@@", "iq", "the"]))
    assert [index.find_token_ids(text) for text in ("e", "q", "É", "k")] == [[4], [5, 6], [4], []]
