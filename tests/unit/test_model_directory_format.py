"""Writing, reading and validating a model directory."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.modified_checkpoints import BIAS_KEY, BIAS_PATH, DELETE, replace_last_element, write_modified_copy
from helpers.paths import FROZEN_MODEL_DIRECTORY, TESTS_DIRECTORY
from helpers.random_models import ALL_MODELS, build_random_model
from helpers.sentencepiece_models import train_sentencepiece_model
from helpers.toy_task import read_text_lines
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from safetensors.numpy import load_file, save_file

import charnmt_plugin
from charnmt_plugin.checkpoints.format import Checkpoint
from charnmt_plugin.checkpoints.metadata import CheckpointMetadata
from charnmt_plugin.checkpoints.model_card import format_model_card
from charnmt_plugin.checkpoints.model_directory import read_model_directory, write_model_directory
from charnmt_plugin.conversion.export import export_model
from charnmt_plugin.errors import InputError
from charnmt_plugin.models.factory import build_model_for_vocabularies
from charnmt_plugin.tokenization.sentencepiece import SentencePieceModel
from charnmt_plugin.tokenization.tokenizer import SPECIAL_TOKENS
from charnmt_plugin.tokenization.vocabulary import VocabularyPair

FROZEN = read_model_directory(FROZEN_MODEL_DIRECTORY)
FROZEN_CHECKPOINT = TESTS_DIRECTORY / "format_2/model.pt"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FROZEN_MODEL_DIRECTORY, tmp_path / "model")


def get_load_error(path):
    with pytest.raises(InputError) as error:
        charnmt_plugin.load(path)
    assert str(path) in str(error.value) and "\n" not in str(error.value)
    return str(error.value)


def write_random_model(model_name, metadata, destination):
    config = build_random_model(model_name).config
    model = build_model_for_vocabularies(metadata.vocabularies, config, "fp32")
    write_model_directory(Checkpoint(metadata, config, model.state_dict()).to_numpy(None), destination)
    return model


@pytest.mark.parametrize("model_name", ALL_MODELS)
def test_every_architecture_is_stored_in_half_precision_with_tied_tensors_once(model_name, tmp_path):
    model = write_random_model(model_name, FROZEN.metadata, tmp_path)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    assert sum(weight.nbytes for weight in load_file(tmp_path / "model.safetensors").values()) == 2 * parameter_count
    checkpoint = Checkpoint.read(tmp_path)
    assert (checkpoint.config, checkpoint.metadata) == (model.config, FROZEN.metadata)
    torch.testing.assert_close(checkpoint.weights, model.half().state_dict(), atol=0, rtol=0)
    translator = charnmt_plugin.load(tmp_path, device="cpu")
    assert translator.parameters == parameter_count
    assert len(translator.translate(["The tiger helps."], max_len_b=3)) == 1


def test_binary_sentencepiece_model_and_undecodable_path_survive_json(tmp_path):
    model = train_sentencepiece_model(read_text_lines(TESTS_DIRECTORY / "format_1/corpus/train.en"), vocab_size=50)
    tokenizer = SentencePieceModel(model, [*SPECIAL_TOKENS, "▁", "a"])
    entry = {"checkpoint": "caf\udce9.pt", "updates": None, "source_merges": 0, "target_merges": 0}
    metadata = CheckpointMetadata(VocabularyPair.from_merges(["en", "de"], [tokenizer] * 2, [0, 0]), lineage=[entry])
    write_random_model("pre-norm", metadata, tmp_path)
    assert read_model_directory(tmp_path).metadata == metadata


def test_tensor_beyond_half_precision_range_keeps_its_values(tmp_path, caplog):
    def add_large_value(bias):
        return replace_last_element(-70_000)(bias.float())

    path = write_modified_copy(FROZEN_CHECKPOINT, tmp_path / "large.pt", BIAS_PATH, add_large_value)
    export_model(str(path), "charnmt", tmp_path / "model")
    assert f"{BIAS_KEY} has values up to 70000" in caplog.text
    weights = Checkpoint.read(tmp_path / "model").weights
    assert weights[BIAS_KEY][-1] == -70_000
    assert [key for key, weight in weights.items() if weight.dtype != torch.float16] == [BIAS_KEY]


def test_loaded_model_does_not_depend_on_its_file(tmp_path):
    path = shutil.copy(FROZEN_CHECKPOINT, tmp_path / "model.pt")
    translator, pairs = charnmt_plugin.load(path), [("The tiger helps.", "Gromu parna.")]
    path.write_bytes(bytes(path.stat().st_size))
    assert translator.score(pairs) == charnmt_plugin.load(FROZEN_CHECKPOINT).score(pairs)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (BIAS_KEY, DELETE, f"{BIAS_KEY} is missing"),
        (BIAS_KEY, lambda bias: bias[:1], "has shape [1]"),
        (BIAS_KEY, lambda bias: bias[:0], "has shape [0]"),
        (BIAS_KEY, lambda bias: bias.astype(np.int16), "has dtype int16"),
        (BIAS_KEY, lambda bias: np.append(bias[1:], np.float16(math.nan)), f"not finite in {BIAS_KEY}"),
        (BIAS_KEY, lambda bias: np.append(bias[1:], np.float16(-math.inf)), f"not finite in {BIAS_KEY}"),
        (BIAS_KEY, lambda bias: np.append(bias[1:], np.float32(math.inf)), f"not finite in {BIAS_KEY}"),
        ("decoder.output_projection.weight", DELETE, "weight is missing"),
        ("decoder.embed_tokens.weight", lambda bias: bias, "is tied to decoder.output_projection.weight"),
        ("extra", lambda bias: bias, "extra is unexpected"),
    ],
)
def test_corrupted_tensor_is_named(directory, key, value, message):
    weights = load_file(directory / "model.safetensors")
    if value is DELETE:
        del weights[key]
    else:
        weights[key] = value(weights[BIAS_KEY]).copy()
    save_file(weights, directory / "model.safetensors")
    assert message in get_load_error(directory)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["charnmt_format"], 2, "format 2, newer than 1. Upgrade charnmt."),
        (["charnmt_format"], DELETE, "is not a charnmt model"),
        (["charnmt_format"], "1", "config.json is invalid"),
        (["updates"], "many", "config.json is invalid"),
        (["metadata", "format"], 99, "Upgrade charnmt."),
        (["metadata", "pair"], DELETE, "metadata is invalid"),
        (["metadata", "lineage"], [{"checkpoint": "parent.pt"}], "metadata is invalid"),
        (["model", "decoder_attention_heads"], DELETE, "decoder_attention_heads"),
        (["model", "decoder_layers"], 2, "decoder.layers.1"),
        (["model", "decoder_layers"], 10**9, "1,000,000,000 layers"),
    ],
)
def test_corrupted_config_entry_is_named(directory, keys, value, message):
    settings = json.loads((directory / "config.json").read_bytes())
    container = settings[keys[0]] if keys[1:] else settings
    if value is DELETE:
        del container[keys[-1]]
    else:
        container[keys[-1]] = value
    (directory / "config.json").write_text(json.dumps(settings))
    assert message in get_load_error(directory)


@pytest.mark.parametrize("file_name", ["config.json", "model.safetensors"])
def test_truncated_or_missing_file_is_named(directory, file_name):
    content = (directory / file_name).read_bytes()
    for length in (0, 5, 200, len(content) - 2):
        (directory / file_name).write_bytes(content[:length])
        assert f"its {file_name} is invalid" in get_load_error(directory)
    (directory / file_name).unlink()
    assert f"without {file_name}" in get_load_error(directory)


@given(st.text("`*_<>[]()#|\\&! \n\rä", min_size=1).filter(str.strip))
@example("<script>a</script> [link](page.html)\n# Title")
def test_model_card_shows_user_text_literally(text):
    entry = {"checkpoint": text, "updates": 7, "source_merges": 500, "target_merges": 0}
    pair = replace(FROZEN.metadata.vocabularies, source_lang=text)
    card = format_model_card(replace(FROZEN, metadata=CheckpointMetadata(pair, lineage=[entry])))
    title, *_, lineage = (token.children for token in MarkdownIt().parse(card) if token.type == "inline")
    expected = text.replace("\n", "\\n").replace("\r", "\\r")
    assert [token.content for token in title] == ["Translation from ", expected, " to ", "toy"]
    assert [token.content for token in lineage] == [expected, ": 500 BPE merges to characters, 7 updates"]
