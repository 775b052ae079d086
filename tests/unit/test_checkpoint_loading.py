"""The Python entry points reject a corrupted or unsafe checkpoint with an `InputError`."""

import math
from argparse import Namespace

import pytest
import torch
from fairseq.models import BaseFairseqModel
from helpers.modified_checkpoints import (
    BIAS_KEY,
    BIAS_PATH,
    CTC_CONFIG,
    DELETE,
    FCONV_CONFIG,
    replace_last_element,
    write_modified_copy,
)
from helpers.paths import TESTS_DIRECTORY

import charnmt_plugin
from charnmt_plugin.errors import InputError

FROZEN_CHECKPOINT = TESTS_DIRECTORY / "format_2" / "model.pt"
METADATA_PATH = ("task_state", "charnmt")


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (BIAS_PATH, DELETE, f"{BIAS_KEY} is missing"),
        (BIAS_PATH, lambda bias: bias[:1], r"has shape \[1\]"),
        (BIAS_PATH, lambda bias: bias.long(), "has dtype torch.int64"),
        (BIAS_PATH, [0.0], "is not a named tensor"),
        (BIAS_PATH, replace_last_element(math.nan), f"not finite in {BIAS_KEY}"),
        (BIAS_PATH, replace_last_element(-math.inf), f"not finite in {BIAS_KEY}"),
        (("model", "network.extra"), torch.ones(1), "extra is unexpected"),
        (("model", BIAS_KEY), torch.ones(1), f"{BIAS_KEY} is unexpected"),
        (("model",), None, "is not a dictionary"),
        (("optimizer_history",), [3], "optimizer history is invalid"),
        (("cfg", "model"), DELETE, "model config is invalid"),
        (("cfg", "model", "decoder_attention_heads"), DELETE, "decoder_attention_heads"),
        (("cfg", "model", "decoder_attention_heads"), 7, "multiple of --decoder-attention-heads 7"),
        (("cfg", "model", "decoder_normalize_before"), "no", "decoder_normalize_before is 'no'"),
        (("cfg", "model", "decoder_layers"), 10**9, "layers"),
        (METADATA_PATH, "text", "metadata is invalid"),
        ((*METADATA_PATH, "pair"), DELETE, "metadata is invalid"),
        ((*METADATA_PATH, "format"), "2", "metadata"),
        ((*METADATA_PATH, "pair", "source", "segmenter", "kind"), "unknown", "metadata is invalid"),
        ((*METADATA_PATH, "pair", "source", "segmenter", "alphabet", 0), 7, "7 is not a string"),
        ((*METADATA_PATH, "pair", "source", "merges"), 1.5, "metadata is invalid"),
        ((*METADATA_PATH, "pair", "target", "symbols", 0), "x", "does not start with <s>"),
        ((*METADATA_PATH, "pair", "target_lang"), None, "None is not a string"),
        ((*METADATA_PATH, "lengths", "target_per_source"), math.nan, "metadata"),
        ((*METADATA_PATH, "lineage"), [{}], "metadata is invalid"),
    ],
)
def test_load_error_names_the_file_and_the_corrupted_entry(tmp_path, keys, value, message):
    path = write_modified_copy(FROZEN_CHECKPOINT, tmp_path / "corrupted.pt", keys, value)
    with pytest.raises(InputError, match=message) as error:
        charnmt_plugin.load(path)
    assert str(path) in str(error.value)


def test_finite_half_precision_weights_are_accepted_even_if_their_sum_overflows(tmp_path):
    path = tmp_path / "half.pt"
    write_modified_copy(
        FROZEN_CHECKPOINT, path, BIAS_PATH, lambda bias: torch.full_like(bias, 6e4, dtype=torch.float16)
    )
    assert charnmt_plugin.load(path).parameters == charnmt_plugin.load(FROZEN_CHECKPOINT).parameters


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("cfg", "criterion"), CTC_CONFIG, "the criterion 'ctc'"),
        (("cfg", "criterion"), Namespace(criterion="composite_loss"), "the criterion 'composite_loss'"),
        (("cfg", "criterion"), CTC_CONFIG | {"_name": "${.post_process}", "post_process": "ctc"}, "interpolation"),
        (("cfg", "model", "_name"), "fconv", "the model 'fconv'"),
        (("cfg", "model"), FCONV_CONFIG, "config is invalid"),
        (("cfg", "task", "_name"), "translation", "the task 'translation'"),
        (("cfg", "task", "task"), "translation", "the task 'translation'"),
        (("args",), FCONV_CONFIG, "`args` entry"),
        (("task_state",), DELETE, "was not trained with --task bpe_truncation"),
        (BIAS_PATH, replace_last_element(math.nan), "not finite"),
    ],
)
def test_from_pretrained_rejects_unsafe_config(tmp_path, keys, value, message):
    write_modified_copy(FROZEN_CHECKPOINT, tmp_path / "model.pt", keys, value)
    with pytest.raises(InputError, match=message):
        BaseFairseqModel.from_pretrained(str(tmp_path))


@pytest.mark.parametrize("task_config", [Namespace(task="bpe_truncation"), {"task": "bpe_truncation", "_name": None}])
def test_from_pretrained_rejects_legacy_task_config_without_metadata(tmp_path, task_config):
    path = write_modified_copy(FROZEN_CHECKPOINT, tmp_path / "without_metadata.pt", ("task_state",), DELETE)
    write_modified_copy(path, tmp_path / "model.pt", ("cfg", "task"), task_config)
    with pytest.raises(InputError, match=r"model\.pt"):
        BaseFairseqModel.from_pretrained(str(tmp_path))
