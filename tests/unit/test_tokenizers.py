"""Lossless BPE, and merge truncation against SentencePiece and subword-nmt."""

import io
import unicodedata
from collections import Counter

import numpy as np
import pytest
import regex
import sentencepiece
from helpers.toy_task import read_text_lines
from hypothesis import example, given
from hypothesis import strategies as st
from subword_nmt.apply_bpe import BPE

from charnmt_plugin.data.data_bin import DataBin
from charnmt_plugin.data.external_tokenizer import ExternalTokenizerConfig
from charnmt_plugin.data.synthetic_corpus import generate_sentence_pairs
from charnmt_plugin.fileio.text_reader import normalize_line
from charnmt_plugin.tokenization.lossless_bpe import LosslessBpe
from charnmt_plugin.tokenization.tokenizer import UNK
from charnmt_plugin.tokenization.vocabulary import Vocabulary

TEXT = [line for pair in generate_sentence_pairs(300, seed=1) for line in pair] + ["(a b) 12,5% x-ray, x-ray (a)"] * 20
LEARNED_BPE = LosslessBpe.learn(Counter(" ".join(TEXT).split()), merges=120, alphabet_size=100)
ANY_LINE = st.text(st.one_of(st.characters(codec="utf-8"), st.sampled_from(" \t▁▅\u00a0\u2028the<s>")))


def test_zero_merges_give_characters_with_space_markers():
    assert LEARNED_BPE.tokenize(["The cat."], 0) == [list("▁The▁cat.")]


def test_no_merge_crosses_a_pretoken_boundary():
    assert [token for token in LEARNED_BPE.merged if not regex.fullmatch(r".\w*", token)] == []
    full_bpe = LosslessBpe.learn(Counter(["x-ray", "(a)"]), merges=99, alphabet_size=99)
    assert full_bpe.tokenize(["x-ray (a)"], full_bpe.merges) == [["▁x", "-ray", "▁", "(a", ")"]]


@given(ANY_LINE, st.sampled_from([0, 30, 120]))
@example("▁ a ▁▁ <unk> <0x41> </s>  \t\r👩‍👩‍👧 кошка 猫\x00 e\u0301", 120)
def test_encode_decode_round_trip_is_lossless(raw_line, merges):
    line = normalize_line(raw_line)
    vocabulary = Vocabulary(LEARNED_BPE, merges)
    (token_ids,) = vocabulary.encode([line])
    assert vocabulary.decode(token_ids) == line == unicodedata.normalize("NFC", line)
    assert UNK not in token_ids
    assert vocabulary.count_line_characters(token_ids) == len(line)


@given(st.one_of(ANY_LINE, st.sampled_from(TEXT)), st.integers(0, 120))
def test_splitting_stored_tokens_equals_tokenizing_with_fewer_merges(raw_line, merges):
    lines = [normalize_line(raw_line)]
    vocabulary = Vocabulary(LEARNED_BPE, merges)
    assert (
        vocabulary.split_table(Vocabulary(LEARNED_BPE, 120).encode(lines)[0]).tolist()
        == vocabulary.encode(lines)[0].tolist()
    )


@pytest.mark.parametrize("merges", [1, 17, 60, 100])
def test_truncation_equals_a_sentencepiece_model_trained_with_fewer_merges(work_directory, merges):
    text = read_text_lines(work_directory / "corpus/train.en") + read_text_lines(work_directory / "corpus/train.toy")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_writer=model,
        model_type="bpe",
        vocab_size=3 + len(set("".join(text))) + merges,
        character_coverage=1.0,
        minloglevel=2,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    data_bin = DataBin(work_directory / "data-bin")
    expected = oracle.encode(read_text_lines(work_directory / "corpus/test.toy"), out_type=str)
    assert split_test_set(data_bin, data_bin.build_tokenizers(), merges) == expected


@pytest.mark.parametrize("merges", [0, 1, 17, 60, 80])
def test_truncation_equals_subword_nmt_with_fewer_merges(upstream_data, merges):
    with open(upstream_data / "upstream/codes", encoding="utf-8") as codes:
        oracle = BPE(codes, merges=merges)
    data_bin = DataBin(upstream_data / "upstream/data-bin")
    expected = [oracle.segment(line).split() for line in read_text_lines(upstream_data / "corpus/test.toy")]
    tokenizers = data_bin.build_tokenizers(ExternalTokenizerConfig(upstream_data / "upstream/codes"))
    assert split_test_set(data_bin, tokenizers, merges) == expected


def split_test_set(data_bin, tokenizers, merges):
    vocabulary = data_bin.build_vocabulary_pair(tokenizers, [merges, merges]).target
    dataset = data_bin.open_split("test", "toy")
    tokens = np.array(vocabulary.tokens)
    return [tokens[vocabulary.split_table(dataset[index])[:-1]].tolist() for index in range(len(dataset))]


def test_characters_beyond_alphabet_size_become_bytes():
    bpe = LosslessBpe.learn(Counter({"aaa": 5, "é": 1}), merges=0, alphabet_size=2)
    assert bpe.tokenize(["aé"], 0) == [["▁", "a", "<0xC3>", "<0xA9>"]]
