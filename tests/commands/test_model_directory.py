"""Every command takes a model directory in place of a checkpoint."""

import shutil
from functools import partial

import pytest
import torch
from helpers.commands import TASK_FLAGS, get_error_message, limit_file_size, run_successful_command
from helpers.modified_checkpoints import write_modified_copy
from helpers.paths import FROZEN_MODEL_DIRECTORY
from helpers.toy_task import NO_OP_UPDATE_FLAGS, format_train_command, parse_validation_logs, read_text_lines

import charnmt_plugin
from charnmt_plugin.checkpoints.format import Checkpoint
from charnmt_plugin.conversion.standalone_script import ExportedModel

CHECKPOINT = "child/checkpoint_last.pt"
TRAIN_COMMAND = format_train_command(f"--arch char_transformer_small --merges 0 {NO_OP_UPDATE_FLAGS}")


@pytest.fixture(scope="module")
def model_directory(child, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "model"
    run_successful_command(f"charnmt export {CHECKPOINT} --to charnmt --out {directory}", child)
    return directory


@pytest.fixture(scope="module")
def sources(child):
    return read_text_lines(child / "corpus/test.en")


@pytest.fixture(scope="module")
def half_checkpoint(child, tmp_path_factory):
    """Return a checkpoint file with the directory's weights. Rounding them can change an uncertain translation."""
    path = tmp_path_factory.mktemp("half") / "model.pt"
    return write_modified_copy(
        child / CHECKPOINT, path, ["model"], lambda weights: {key: weight.half() for key, weight in weights.items()}
    )


@pytest.fixture(scope="module")
def expected_translations(half_checkpoint, sources):
    return charnmt_plugin.load(half_checkpoint).translate(sources)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_translate_takes_a_directory_alone_and_in_an_ensemble(child, model_directory, half_checkpoint):
    for others in ("", CHECKPOINT):
        actual, expected = (
            run_successful_command(f"charnmt translate {path} {others} -i corpus/test.en --format jsonl", child).stdout
            for path in (model_directory, half_checkpoint)
        )
        assert actual == expected


def test_fairseq_generate_and_interactive_take_a_directory(child, model_directory, sources, expected_translations):
    result = run_successful_command(f"fairseq-generate data-bin {TASK_FLAGS} --path {model_directory}", child)
    assert result.get_numbered_lines("D") == expected_translations
    command = f"fairseq-interactive data-bin {TASK_FLAGS} --path {model_directory}:{model_directory}"
    assert run_successful_command(command, child, sources[0]).get_numbered_lines("D") == expected_translations[:1]


def test_fairseq_validate_gives_the_checkpoints_loss(child, model_directory):
    command = f"fairseq-validate data-bin {TASK_FLAGS} --max-tokens 600 --log-format json --path"
    actual, expected = (
        float(parse_validation_logs(run_successful_command(f"{command} {path}", child))[-1]["valid_loss"])
        for path in (model_directory, CHECKPOINT)
    )
    assert actual == pytest.approx(expected, abs=0.003)


def test_average_of_directories_is_a_checkpoint_that_fairseq_restores(child, model_directory, tmp_path):
    run_successful_command(f"charnmt average {CHECKPOINT} {model_directory} --out {tmp_path}/mean.pt", child)
    first, second = (Checkpoint.read(path).weights for path in (child / CHECKPOINT, model_directory))
    expected = {key: (first[key] + second[key]) / 2 for key in first}
    torch.testing.assert_close(Checkpoint.read(tmp_path / "mean.pt").weights, expected, atol=0, rtol=0)
    run_successful_command(f"{TRAIN_COMMAND} --restore-file {tmp_path}/mean.pt --save-dir {tmp_path}/restored", child)
    torch.testing.assert_close(Checkpoint.read(tmp_path / "restored/checkpoint_last.pt").weights, expected)
    command = f"charnmt average {model_directory} --ema --out {tmp_path}/ema.pt"
    assert "only a checkpoint file stores a moving average" in get_error_message(command, child)


def test_child_of_a_directory_has_its_weights_and_lineage(child, model_directory, tmp_path):
    run_successful_command(f"{TRAIN_COMMAND} --finetune-from-parent {model_directory} --save-dir {tmp_path}", child)
    actual = Checkpoint.read(tmp_path / "checkpoint_last.pt")
    expected = {key: weight.half().float() for key, weight in Checkpoint.read(child / CHECKPOINT).weights.items()}
    torch.testing.assert_close(actual.weights, expected)
    lineage = [(entry["checkpoint"], entry["updates"]) for entry in actual.metadata.lineage]
    assert lineage == [("parent/checkpoint_last.pt", 120), (str(model_directory), 200)]


def test_training_rejects_a_directory_that_fairseq_would_ignore(child, model_directory):
    command = f"{TRAIN_COMMAND} --finetune-from-model {model_directory} --no-save"
    assert "Start from it with --finetune-from-parent" in get_error_message(command, child)


def test_directory_is_exported_again(model_directory, half_checkpoint, sources, tmp_path):
    for engine in ("charnmt", "ctranslate2"):
        run_successful_command(f"charnmt export {model_directory} --to {engine} --out {engine}", tmp_path)
    assert read_files(tmp_path / "charnmt") == read_files(model_directory)
    expected = charnmt_plugin.load(half_checkpoint, precision="fp32").translate(sources[:5], beam=1)
    assert ExportedModel(tmp_path / "ctranslate2").translate(sources[:5], beam=1) == expected


def test_existing_directory_survives_export_and_translate(child, tmp_path):
    shutil.copytree(FROZEN_MODEL_DIRECTORY, tmp_path / "model")
    command = f"charnmt export {child / CHECKPOINT} --to charnmt --out model"
    assert "is not empty" in get_error_message(command, tmp_path)
    for name in ("config.json", "model.safetensors"):
        command = f"charnmt translate model -o model/{name}"
        assert "would replace the model" in get_error_message(command, tmp_path, "The tiger helps.\n")
        command = f"charnmt average model --out model/{name} --overwrite"
        assert "would replace part of a model directory" in get_error_message(command, tmp_path)
        assert "Pass the directory" in get_error_message(f"charnmt translate model/{name}", tmp_path, "A\n")
    assert read_files(tmp_path / "model") == read_files(FROZEN_MODEL_DIRECTORY)


def test_export_to_a_full_disk_leaves_nothing(tmp_path):
    command = f"charnmt export {FROZEN_MODEL_DIRECTORY} --to charnmt --out model"
    assert "Cannot write model" in get_error_message(command, tmp_path, inject_fault=partial(limit_file_size, 20_000))
    assert list(tmp_path.iterdir()) == []
