"""Every command rejects a corrupted or unsafe checkpoint with one error, and writes no output."""

import math
from argparse import Namespace

import pytest
from helpers.commands import TASK_FLAGS, get_error_message
from helpers.modified_checkpoints import (
    BIAS_KEY,
    BIAS_PATH,
    CTC_CONFIG,
    DELETE,
    FCONV_CONFIG,
    replace_last_element,
    write_modified_copy,
)
from helpers.toy_task import SMALL_ARCH_FLAGS, UPSTREAM_BPE_FLAGS, format_schedule_flags, format_train_command

FINETUNE_COMMAND = format_train_command(
    f"--arch char_transformer_small {format_schedule_flags(1)} --finetune-from-parent {{path}} --no-save"
)
RESUME_COMMAND = format_train_command(
    f"{SMALL_ARCH_FLAGS} {format_schedule_flags(121)} --restore-file {{path}} --no-save"
)


@pytest.mark.parametrize(
    ("command", "value"),
    [
        ("charnmt export {path} --to fairseq --out {output}", DELETE),
        ("charnmt export {path} --to ctranslate2 --out {output}", replace_last_element(math.nan)),
        ("charnmt average {path} parent/checkpoint_last.pt --out {output}", DELETE),
        ("charnmt average parent/checkpoint_last.pt {path} --out {output}", replace_last_element(math.nan)),
        (FINETUNE_COMMAND, DELETE),
        (RESUME_COMMAND, DELETE),
        (f"fairseq-generate data-bin {TASK_FLAGS} --path {{path}}", DELETE),
        (f"fairseq-validate data-bin {TASK_FLAGS} --path {{path}} --max-tokens 600", replace_last_element(math.nan)),
    ],
)
def test_every_command_rejects_corrupted_tensor(parent, tmp_path, command, value):
    path = write_modified_copy(parent / "parent/checkpoint_last.pt", tmp_path / "modified.pt", BIAS_PATH, value)
    assert BIAS_KEY in get_error_message(command.format(path=path, output=tmp_path / "output"), parent)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("keys", "value", "message", "as_parent"),
    [
        (("model", BIAS_KEY), lambda bias: bias[:1], f"{BIAS_KEY} has shape [1]", True),
        (("model", BIAS_KEY), replace_last_element(math.inf), f"not finite in {BIAS_KEY}", False),
        (("cfg", "model", "layernorm_embedding"), True, "--layernorm-embedding", False),
        (("cfg", "model", "encoder_layers"), "one", "model config is invalid", False),
        (("cfg", "task", "_name"), "translation_from_pretrained_bart", "--task translation_from_pretrained_bart", True),
        (("cfg", "task", "prepend_bos"), True, "--prepend-bos", False),
        (
            ("cfg", "task"),
            Namespace(task="translation_multi_simple_epoch", decoder_langtok=True, fixed_dictionary="dict.txt"),
            "--task translation_multi_simple_epoch --decoder-langtok --fixed-dictionary dict.txt",
            False,
        ),
    ],
)
def test_corrupted_or_unsupported_upstream_checkpoint_is_rejected(
    upstream_model, tmp_path, keys, value, message, as_parent
):
    path = write_modified_copy(
        upstream_model / "upstream/model/checkpoint_last.pt", tmp_path / "modified.pt", keys, value
    )
    command = f"charnmt import {path} --data upstream/data-bin --bpe-codes upstream/codes --out {tmp_path}/output"
    if as_parent:
        flags = f"{UPSTREAM_BPE_FLAGS} --arch char_transformer_base --finetune-from-parent {path}"
        flags += f" {format_schedule_flags(1)}"
        command = format_train_command(f"{flags} --save-dir {tmp_path}/output", "upstream/data-bin")
    assert message in get_error_message(command, upstream_model)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("save_dir", "data_bin", "keys", "value"),
    [
        ("parent", "data-bin", ("cfg", "criterion"), CTC_CONFIG),
        ("upstream/model", "upstream/data-bin", ("cfg", "model"), FCONV_CONFIG),
    ],
)
def test_fairseq_validate_does_not_evaluate_checkpoint_strings(
    parent, upstream_model, tmp_path, save_dir, data_bin, keys, value
):
    path = write_modified_copy(parent / save_dir / "checkpoint_last.pt", tmp_path / "unsafe.pt", keys, value)
    command = f"fairseq-validate {parent / data_bin} {TASK_FLAGS} --path {path} --max-tokens 600"
    assert str(path) in get_error_message(command, tmp_path)
    assert not (tmp_path / "evaluated").exists()
