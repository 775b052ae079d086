"""`charnmt translate`."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest
from helpers.commands import get_error_message, run_successful_command
from helpers.search_oracle import OUT_OF_DISTRIBUTION_LINES
from helpers.toy_task import DEVICES, read_text_lines

import charnmt_plugin


@pytest.fixture
def model_path(child, tmp_path):
    """Return a copy of the checkpoint in a directory without its data-bin."""
    return shutil.copy(child / "child/checkpoint_last.pt", tmp_path / "model.pt")


@pytest.mark.parametrize("device", DEVICES)
def test_each_input_line_gives_one_output_line(child, model_path, device):
    sources, references = read_text_lines(child / "corpus/test.en"), read_text_lines(child / "corpus/test.toy")
    text = "\n".join([*sources, "", "  ", "猫\u2028🐈\rx\x0b"])
    result = run_successful_command(f"charnmt translate model.pt --device {device}", model_path.parent, text)
    *translations, empty_output, spaces_output, separators_output, remainder = result.stdout.split("\n")
    assert sum(map(str.__eq__, translations, references)) >= 36
    assert (empty_output, spaces_output, remainder, len(translations)) == ("", "", "", 40)
    assert separators_output
    assert translations == charnmt_plugin.load(model_path, device=device).translate(iter(sources))


def test_input_and_output_files_can_be_compressed(model_path):
    (model_path.parent / "in.gz").write_bytes(gzip.compress(b"The tiger helps.\n"))
    run_successful_command("charnmt translate model.pt -i in.gz -o new/out.gz --beam 2", model_path.parent)
    assert gzip.decompress((model_path.parent / "new/out.gz").read_bytes()) == b"Gromu parna.\n"


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--format jsonl", {"nbest": 1}),
        ("--nbest 3 --beam 4 --lenpen 0.5 --raw", {"nbest": 3, "beam": 4, "lenpen": 0.5, "raw": True}),
        ("--nbest 7 --sampling --temperature 2 --seed 5", {"nbest": 7, "sampling": True, "temperature": 2, "seed": 5}),
        ("--nbest 2 --sampling --sampling-topk 2", {"nbest": 2, "sampling": True, "sampling_topk": 2}),
        ("--nbest 2 --sampling --sampling-topp 0.6", {"nbest": 2, "sampling": True, "sampling_topp": 0.6}),
    ],
)
def test_jsonl_has_the_source_and_the_nbest_list_of_each_line(model_path, flags, options):
    lines = [*OUT_OF_DISTRIBUTION_LINES, "", 'The "猫"\thelps\\.', "123"]
    result = run_successful_command(f"charnmt translate model.pt {flags}", model_path.parent, "\n".join(lines))
    records = [json.loads(line) for line in result.stdout.splitlines()]
    expected_results = charnmt_plugin.load(model_path).translate_nbest(lines, **options)
    assert records == [
        {"source": line, "translations": list(map(asdict, translations))}
        for line, translations in zip(lines, expected_results, strict=True)
    ]
    assert records[-3] == {"source": "", "translations": [{"text": "", "score": 0.0, "is_truncated": False}]}
    assert len(records[0]["translations"]) == options["nbest"]


def test_text_format_has_nbest_lines_for_each_input_line(model_path):
    command = "charnmt translate model.pt --nbest 3 --format text"
    result = run_successful_command(command, model_path.parent, "\n123\nThe tgier\n")
    (translations,) = charnmt_plugin.load(model_path).translate_nbest(["The tgier"], nbest=3)
    assert result.stdout.splitlines() == [""] * 3 + ["123"] * 3 + [translation.text for translation in translations]


def test_several_models_form_an_ensemble(model_path):
    command = "charnmt translate model.pt model.pt --precision fp16 -o out --json"
    summary = json.loads(run_successful_command(command, model_path.parent, "The tiger helps.").stdout)
    assert (summary["lines"], summary["parameters"]) == (1, 2 * charnmt_plugin.load(model_path).parameters)
    assert read_text_lines(model_path.parent / "out") == ["Gromu parna."]


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ("model.pt -o out", b"fine\n\xff\n", "Line 2 of standard input is not UTF-8"),
        ("model.pt -o out -i missing", b"", "Cannot read missing"),
        ("model.pt -o out -i out", b"", "would replace out"),
        ("model.pt -o model.pt", b"a", "would replace model.pt"),
        ("model.pt out -o out", b"a", "would replace out"),
        ("model.pt -o .", b"a", "is a directory"),
        ("model.pt --json", b"a", "Pass -o FILE"),
        ("model.pt -o out --beam 0", b"a", "--beam 0 must be from 1"),
        ("model.pt -o out --nbest 6", b"a", "--nbest 6 exceeds --beam 5"),
        ("model.pt -o out --sampling-topk 3", b"a", "need --sampling"),
        ("model.pt -o out --precision int4", b"a", "'int4' is not one of"),
        ("model.pt -o out --device abacus", b"a", "Cannot use the device abacus"),
        ("out -o other", b"a", "out is corrupted or not a checkpoint"),
    ],
)
def test_invalid_input_gives_one_error_and_modifies_no_file(model_path, arguments, stdin, message):
    directory = model_path.parent
    (directory / "out").write_text("previous content\n")
    assert message in get_error_message(f"charnmt translate {arguments}", directory, stdin)
    assert sorted(os.listdir(directory)) == ["model.pt", "out"]
    assert (directory / "out").read_text() == "previous content\n"


def test_new_process_shares_a_translator_between_threads_and_never_imports_fairseq(model_path):
    program = """
import sys
from concurrent.futures import ThreadPoolExecutor
import charnmt_plugin
from charnmt_plugin.cli import main

translator = charnmt_plugin.load("model.pt")
print(*ThreadPoolExecutor(3).map(translator.translate, [["The tiger helps."]] * 3), flush=True)
translator.score([("a", "b")])
main("translate model.pt model.pt --nbest 2 --sampling -o out".split())
print("fairseq" in sys.modules)"""
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, cwd=model_path.parent, input="The tiger helps.", text=True)
    assert output.splitlines() == [" ".join(["['Gromu parna.']"] * 3), "False"]


def test_version_flag_prints_the_package_version(tmp_path):
    assert run_successful_command("charnmt --version", tmp_path).stdout == f"charnmt {charnmt_plugin.__version__}\n"
