"""Pins every name that charnmt stores in a file, so that renaming a Python identifier cannot change a format.

A failure means that existing files may no longer load. Restore the name, or add a format version.
"""

import json
import re
from dataclasses import fields

import pytest
from fairseq.tasks.translation import TranslationConfig
from helpers.random_models import build_random_model
from helpers.sentencepiece_models import train_sentencepiece_model

from charnmt_plugin.checkpoints.format import read_state
from charnmt_plugin.tokenization.tokenizer import SPECIAL_TOKENS
from charnmt_plugin.tokenization.vocabulary import Vocabulary


def parse_names(text):
    return set(text.split())


def list_parameter_keys(prefix, module_names):
    """Return the weight and bias keys of the whitespace-separated `module_names`."""
    return {f"{prefix}.{name}.{parameter}" for name in module_names.split() for parameter in ("weight", "bias")}


# N stands for any index.
TRANSFORMER_KEYS = {
    *list_parameter_keys("encoder.layers.N.self_attn", "q_proj k_proj v_proj out_proj"),
    *list_parameter_keys("encoder.layers.N", "self_attn_layer_norm fc1 fc2 final_layer_norm"),
    *list_parameter_keys("decoder.layers.N.self_attn", "q_proj k_proj v_proj out_proj"),
    *list_parameter_keys("decoder.layers.N.encoder_attn", "q_proj k_proj v_proj out_proj"),
    *list_parameter_keys("decoder.layers.N", "self_attn_layer_norm encoder_attn_layer_norm fc1 fc2 final_layer_norm"),
    "decoder.embed_tokens.weight",
    "decoder.output_projection.weight",
}
PRE_NORM_KEYS = {
    *TRANSFORMER_KEYS,
    *list_parameter_keys("encoder", "layer_norm"),
    *list_parameter_keys("decoder", "layer_norm"),
}
FRONT_END_KEYS = {
    "encoder.front.embed_tokens.weight",
    *list_parameter_keys("encoder.front", "convolutions.N highways.N.transform_and_gate"),
}
STATE_DICT_KEYS = {
    "post-norm": {*TRANSFORMER_KEYS, "encoder.embed_tokens.weight"},
    "learned": {
        *PRE_NORM_KEYS,
        "encoder.embed_tokens.weight",
        "encoder.embed_positions.weight",
        "decoder.embed_positions.weight",
    },
    "conv": {*PRE_NORM_KEYS, *FRONT_END_KEYS, *list_parameter_keys("encoder.front", "projection")},
    "words": {*PRE_NORM_KEYS, "encoder.front.ngrams", "decoder.ngrams"},
    "rnn": {
        *FRONT_END_KEYS,
        *list_parameter_keys("encoder.forwards.N", "from_input from_state"),
        *list_parameter_keys("encoder.backwards.N", "from_input from_state"),
        *list_parameter_keys("decoder.layers.N", "from_input from_state"),
        *list_parameter_keys("decoder", "first_states keys query readout"),
        "decoder.energy",
        "decoder.embed_tokens.weight",
        "decoder.output_projection.weight",
    },
}
LENGTH_KEYS = {"usual_source", "longest_source", "target_per_source"}
TEXT_STATISTICS_KEYS = parse_names("""
    multi_sentence_fraction uppercase_fraction source_cased_fraction target_cased_fraction number_rewrite_fraction
    symbol_rewrite_fraction digit_rewrite_fraction source_spacing source_tags cased_words sentence_separator
""")


def normalize_indices(keys):
    return {re.sub(r"\.\d+\.", ".N.", key) for key in keys}


@pytest.fixture
def checkpoint_state(child):
    """The contents of a checkpoint that fairseq-train has just written."""
    return read_state(child / "child/checkpoint_last.pt")


@pytest.mark.parametrize("kind", STATE_DICT_KEYS)
def test_state_dict_keys(kind):
    assert normalize_indices(build_random_model(kind).state_dict()) == STATE_DICT_KEYS[kind]


def test_checkpoint_weight_keys(checkpoint_state):
    expected = {f"network.{key}" for key in (*PRE_NORM_KEYS, "encoder.embed_tokens.weight")}
    assert normalize_indices(checkpoint_state["model"]) == expected


def test_model_config_keys(checkpoint_state):
    assert checkpoint_state["cfg"]["model"].keys() == parse_names("""
        _name base_layers has_own_vocabulary
        encoder_layers encoder_embed_dim encoder_ffn_embed_dim encoder_attention_heads encoder_normalize_before
        decoder_layers decoder_embed_dim decoder_ffn_embed_dim decoder_attention_heads decoder_normalize_before
        share_all_embeddings share_decoder_input_output_embed activation_fn dropout attention_dropout activation_dropout
        conv_filters char_embed_dim pool_stride highway_layers encoder_hidden_size decoder_hidden_size
        encoder_learned_pos decoder_learned_pos learned_positions pool_words decoder_ngrams word_positions ngram_rows
    """)


def test_task_config_keys(checkpoint_state):
    task_config = checkpoint_state["cfg"]["task"]
    assert task_config["_name"] == "bpe_truncation"
    assert task_config.keys() - {field.name for field in fields(TranslationConfig)} == parse_names("""
        merges source_merges target_merges finetune_from_parent source_typos precision prune_margin raw
        augment augment_uppercase augment_title_case augment_punctuation augment_single_words augment_numbers
        augment_codes augment_urls augment_emoji
        bpe_codes bpe_separator sentencepiece_model tokenizer moses_no_dash_splits moses_no_escape
        model_paths post_process save_dir no_save no_last_checkpoints restore_file finetune_from_model continue_once
        checkpoint_suffix reset_optimizer reset_meters max_update stop_time_hours most_patience
        write_checkpoints_asynchronously store_ema seed tpu
    """)


def test_optimizer_name(checkpoint_state):
    assert checkpoint_state["optimizer_history"][-1]["optimizer_name"] == "MuonWithAdam"


def test_metadata_keys(checkpoint_state):
    metadata = checkpoint_state["task_state"]["charnmt"]
    assert metadata.keys() == {"format", "pair", "lengths", "lineage", "patience", "text_statistics"}
    assert metadata["format"] == 3
    assert metadata["lengths"].keys() == LENGTH_KEYS
    assert metadata["text_statistics"].keys() == TEXT_STATISTICS_KEYS
    assert metadata["lineage"][0].keys() == {"checkpoint", "updates", "source_merges", "target_merges"}
    assert metadata["pair"].keys() == {"source_lang", "target_lang", "source", "target"}
    for side in ("source", "target"):
        vocabulary = metadata["pair"][side]
        assert vocabulary.keys() == {"segmenter", "merges", "symbols"}
        assert vocabulary["segmenter"].keys() == {"kind", "alphabet", "merged"}
        assert vocabulary["segmenter"]["kind"] == "lossless"


@pytest.mark.parametrize(
    "optional_entries",
    [{}, {"vocabulary": ["a@@", "b"]}, {"moses": {"language": "en", "split_dashes": True, "escape": False}}],
)
def test_subword_nmt_tokenizer_state_round_trips(optional_entries):
    tokens = [*SPECIAL_TOKENS, "a@@", "b"]
    tokenizer = {"kind": "subword_nmt", "codes": ["#version: 0.2", "a b</w>"], "stored": tokens, "separator": "@@"}
    state = {"segmenter": tokenizer | optional_entries, "merges": 0, "symbols": tokens}
    assert Vocabulary.from_state(state).get_state() == state


def test_sentencepiece_tokenizer_state_round_trips():
    tokens = [*SPECIAL_TOKENS, "▁", "a", "b"]
    model = train_sentencepiece_model(["a b ab"], model_type="bpe", vocab_size=8)
    state = {"segmenter": {"kind": "sentencepiece", "model": model, "stored": tokens}, "merges": 0, "symbols": tokens}
    assert Vocabulary.from_state(state).get_state() == state


def test_data_bin_manifest_keys(work_directory):
    manifest = json.loads((work_directory / "data-bin/charnmt.json").read_bytes())
    assert manifest.keys() == {"format", "languages", "bpe"}
    assert manifest["format"] == 1
    assert manifest["bpe"].keys() == {"alphabet", "merged"}


def test_export_settings_keys(oracle):
    settings = json.loads((oracle / "oracle/charnmt-export.json").read_bytes())
    assert settings.keys() == {"engine", "separator", "languages", "lengths", "text_statistics", "unwritable"}
    assert settings["lengths"].keys() == LENGTH_KEYS
    assert settings["text_statistics"].keys() == TEXT_STATISTICS_KEYS
