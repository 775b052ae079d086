"""Files of every released format still load. tests/format_1 is a complete study, with its data-bin and checkpoints."""

import json
import re
import shutil

import pytest
import torch
from helpers.commands import TASK_FLAGS, get_error_message, run_successful_command
from helpers.paths import FROZEN_MODEL_DIRECTORY, TESTS_DIRECTORY
from helpers.toy_task import NO_OP_UPDATE_FLAGS, format_train_command, read_text_lines

import charnmt_plugin
from charnmt_plugin.checkpoints.format import Checkpoint, read_state
from charnmt_plugin.checkpoints.metadata import CheckpointMetadata

FORMAT_1, FORMAT_2, FORMAT_3 = (TESTS_DIRECTORY / f"format_{version}" for version in (1, 2, 3))


@pytest.fixture
def study_root(tmp_path):
    """Return a writable copy of tests/format_1."""
    return shutil.copytree(FORMAT_1, tmp_path / "format_1")


def read_expected_results(directory):
    return json.loads((directory / "expected.json").read_text("utf-8"))


def find_stage_directory(study_root, stage_name):
    (directory,) = study_root.glob(f"runs/study/stages/{stage_name}-*")
    return directory


def read_corpus_split(split):
    return [read_text_lines(FORMAT_1 / f"corpus/{split}.{language}") for language in ("en", "toy")]


def load_in_fp32(path):
    return charnmt_plugin.load(path, device="cpu", precision="fp32")


def test_format_1_checkpoint_reproduces_scores_and_translations():
    expected = read_expected_results(FORMAT_1)
    translator = load_in_fp32(find_stage_directory(FORMAT_1, "characters.train") / "checkpoint_last.pt")
    sources, references = read_corpus_split("test")
    assert translator.score(list(zip(sources, references, strict=True))) == pytest.approx(expected["scores"], abs=1e-4)
    assert translator.translate(sources, prune_margin=0) == expected["translations"]


@pytest.mark.parametrize(("path", "tolerance"), [(FORMAT_2 / "model.pt", 1e-4), (FROZEN_MODEL_DIRECTORY, 1e-3)])
def test_frozen_model_with_ngram_embeddings_reproduces_scores_and_translations(path, tolerance):
    expected = read_expected_results(FORMAT_2)
    translator = load_in_fp32(path)
    assert translator.score(expected["pairs"]) == pytest.approx(expected["scores"], abs=tolerance)
    sources, references = read_corpus_split("test")
    assert translator.translate(sources) == references


def test_format_3_checkpoint_reproduces_scores_and_applies_text_statistics():
    expected = read_expected_results(FORMAT_3)
    translator = load_in_fp32(FORMAT_3 / "model.pt")
    assert translator.score(expected["pairs"]) == pytest.approx(expected["scores"], abs=1e-4)
    assert translator.translate(expected["translations"]) == list(expected["translations"].values())
    task_state = read_state(FORMAT_3 / "model.pt")["task_state"]
    statistics = CheckpointMetadata.from_state(task_state, "model.pt").text_statistics
    assert statistics.get_state() == task_state["charnmt"]["text_statistics"]


def test_format_1_training_resumes_and_data_bin_reproduces_its_text(study_root):
    data_bin = find_stage_directory(study_root, "data") / "data-bin"
    save_dir = find_stage_directory(study_root, "characters.train")
    arguments = json.loads((save_dir / "stage.json").read_text())["command"]
    run_successful_command(f"{' '.join(arguments)} --max-update 201", study_root / "runs/study")
    history = read_state(save_dir / "checkpoint_last.pt")["optimizer_history"]
    assert [entry["num_updates"] for entry in history] == [200, 201]
    command = f"fairseq-generate {data_bin} {TASK_FLAGS} --path checkpoint_last.pt --gen-subset valid --beam 1"
    result = run_successful_command(command, save_dir)
    assert [result.get_numbered_lines(prefix) for prefix in "ST"] == read_corpus_split("valid")


@pytest.mark.parametrize("directory", [FORMAT_2, FORMAT_3], ids=["format_2", "format_3"])
def test_frozen_checkpoint_without_optimizer_state_is_finetuned(directory, tmp_path):
    flags = f"--arch char_transformer_small --merges 0 {NO_OP_UPDATE_FLAGS} --finetune-from-parent {directory}/model.pt"
    run_successful_command(format_train_command(flags, find_stage_directory(FORMAT_1, "data") / "data-bin"), tmp_path)
    parent, child = map(Checkpoint.read, (directory / "model.pt", tmp_path / "checkpoints/checkpoint_last.pt"))
    assert child.weights.keys() == parent.weights.keys()
    for key in (key for key in parent.weights if ".layers." in key):
        torch.testing.assert_close(child.weights[key], parent.weights[key].float())


def test_format_1_study_reruns_no_stage_and_reproduces_its_report(study_root):
    assert "7 of 7 stages are done" in run_successful_command("charnmt study study.toml", study_root).stdout
    systems = json.loads((study_root / "runs/study/report/report.json").read_text())["systems"]
    scores = {name: system["quality"]["chrf"]["score"] for name, system in systems.items()}
    assert scores == read_expected_results(FORMAT_1)["chrf"]


def test_data_bin_and_study_of_newer_format_are_rejected(study_root):
    data_bin = find_stage_directory(study_root, "data") / "data-bin"
    for path in (data_bin / "charnmt.json", study_root / "runs/study/charnmt-study.json"):
        path.write_text(json.dumps({"format": 9}))
    train_command = format_train_command("--arch char_transformer_small --max-tokens 600 --optimizer adam", data_bin)
    for command in ("charnmt study study.toml", f"charnmt stats {data_bin}", train_command):
        assert re.search(r"format 9, newer than \d\. Upgrade charnmt\.", get_error_message(command, study_root))
