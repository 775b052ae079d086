"""`charnmt export`, and the script that it writes."""

import json
import subprocess
import sys

import pytest
from helpers.commands import get_error_message, run_successful_command
from helpers.toy_task import COMMON_TRAINING_FLAGS, UPSTREAM_BPE_FLAGS, format_train_command, read_text_lines

import charnmt_plugin
from charnmt_plugin.conversion.export import export_model
from charnmt_plugin.conversion.standalone_script import ExportedModel


def read_sample_lines(work_directory):
    """Return 12 test sentences, a blank line and one very long line."""
    sources = read_text_lines(work_directory / "corpus/test.en")
    return [*sources[:12], "", " ".join(sources * 2)]


def translate_in_fp32(path, lines, beam=5):
    return charnmt_plugin.load(path, precision="fp32").translate(lines, beam=beam, prune_margin=0)


@pytest.mark.parametrize("engine", ["fairseq", "ctranslate2"])
def test_exported_script_matches_charnmt_including_long_lines(child, tmp_path, engine):
    run_successful_command(f"charnmt export {child}/child/checkpoint_last.pt --to {engine} --out out", tmp_path)
    lines = read_sample_lines(child)
    result = subprocess.run(
        [sys.executable, "out/translate.py"],
        cwd=tmp_path,
        input="\n".join(lines),
        capture_output=True,
        encoding="utf-8",
    )
    expected = translate_in_fp32(child / "child/checkpoint_last.pt", lines)
    assert result.stdout.splitlines() == expected, result.stderr
    assert len(result.stdout.splitlines()[-1]) > 1024


def test_export_of_post_norm_subword_nmt_model_with_different_merge_counts(upstream_model, tmp_path):
    flags = (
        f"{UPSTREAM_BPE_FLAGS} --arch char_transformer_base --finetune-from-parent upstream/model/checkpoint_last.pt"
    )
    schedule_flags = f"{COMMON_TRAINING_FLAGS} --optimizer muon --lr 3e-3 --max-update 100 --dropout 0"
    flags += f" --source-merges 0 {schedule_flags} --save-dir {tmp_path}"
    run_successful_command(format_train_command(flags, "upstream/data-bin"), upstream_model)
    lines = read_sample_lines(upstream_model)[:13]
    # Greedy search, because the engines' beam termination rules differ for a model with low confidence.
    expected = translate_in_fp32(tmp_path / "checkpoint_last.pt", lines, beam=1)
    for engine in ("fairseq", "ctranslate2"):
        export_model(str(tmp_path / "checkpoint_last.pt"), engine, tmp_path / engine)
        assert ExportedModel(tmp_path / engine).translate(lines, beam=1) == expected


def test_upstream_fairseq_interactive_runs_export(oracle):
    flags = "-s en -t toy --bpe sentencepiece --sentencepiece-model oracle/source.sentencepiece.model"
    command = f"fairseq-interactive oracle --path oracle/model.pt {flags}"
    assert run_successful_command(command, oracle, "The tiger helps.\n").get_numbered_lines("D") == ["Gromu parna."]


def test_export_rejects_non_empty_output_directory(child):
    command = "charnmt export child/checkpoint_last.pt --to fairseq --out corpus"
    assert "is not empty" in get_error_message(command, child)


def test_exported_script_reports_full_disk_without_traceback(child, tmp_path):
    export_model(str(child / "child/checkpoint_last.pt"), "ctranslate2", tmp_path / "out")
    with open("/dev/full", "w") as full_device:
        result = subprocess.run(
            [sys.executable, tmp_path / "out/translate.py"],
            input="The tiger helps.\n",
            stdout=full_device,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: Cannot write the output: No space left on device.")
    assert "Traceback" not in result.stderr


def test_exported_script_limits_characters_and_prefers_a_finished_hypothesis(parent, tmp_path, caplog):
    export_model(str(parent / "parent/checkpoint_last.pt"), "ctranslate2", tmp_path / "out")
    source = "The tiger helps."
    # This subword model's translation exceeds the limit in characters, but not in tokens.
    settings = json.loads((tmp_path / "out/charnmt-export.json").read_text())
    settings["lengths"]["target_per_source"] = -0.55  # A limit of 8 characters for this source.
    (tmp_path / "out/charnmt-export.json").write_text(json.dumps(settings))
    model = ExportedModel(tmp_path / "out")
    assert model.translate(["", source], beam=1) == ["", "Gromu pa"]
    assert caplog.messages == ["The output reached the maximum length and was truncated for line 2."]
    model._search = lambda *_: [[list("▁Gromu" * 3), list("▁Gromu.")]]
    assert model.translate([source]) == ["Gromu."]
