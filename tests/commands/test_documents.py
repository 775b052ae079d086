"""Documents through every interface: charnmt translate, Python, fairseq-interactive and the exported script."""

import os
import re
import select
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from helpers.commands import TASK_FLAGS, get_error_message, run_successful_command
from helpers.toy_task import (
    COMMON_TRAINING_FLAGS,
    SMALL_ARCH_FLAGS,
    UPSTREAM_BPE_FLAGS,
    format_train_command,
    read_text_lines,
)

import charnmt_plugin
from charnmt_plugin.checkpoints.format import read_state

MODEL_PATH = "child/checkpoint_last.pt"
INTERACTIVE_COMMAND = f"fairseq-interactive data-bin {TASK_FLAGS} --path {MODEL_PATH}"
TIMEOUT_SECONDS = 300  # Reached only if a response never arrives.
DOCUMENT = {
    "The tiger helps.": "Gromu parna.",
    "The tiger helps. Some rabbits visit.": "Gromu parna. Kupin wendin.",
    "": "",
    "THE TIGER HELPS.": "GROMU PARNA.",
    "The\xa0ti\xadger  helps.": "Gromu parna.",
    "https://example.org/猫?a=1&b=2": "https://example.org/猫?a=1&b=2",
    "The tiger helps. 🙂": "Gromu parna. 🙂",
}


@pytest.fixture(scope="module")
def exported_script(child, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    run_successful_command(f"charnmt export {child / MODEL_PATH} --to ctranslate2 --out model", directory)
    return directory / "model/translate.py"


def run_script(script, text, *flags):
    """Run the exported script in an interpreter that cannot import charnmt_plugin or torch."""
    program = (
        "import runpy, sys; sys.modules.update(charnmt_plugin=None, torch=None); del sys.argv[0];"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-P", "-c", program, script, *flags]
    return subprocess.run(command, input=text, capture_output=True, encoding="utf-8")


def test_every_interface_applies_text_processing_rules(child, exported_script):
    text, expected = "\n".join(DOCUMENT), list(DOCUMENT.values())
    assert charnmt_plugin.load(child / MODEL_PATH).translate(DOCUMENT) == expected
    assert run_successful_command(f"charnmt translate {MODEL_PATH}", child, text).stdout.splitlines() == expected
    for flags in ("", "--buffer-size 4 --remove-bpe", "--buffer-size 9 --sampling --sampling-topk 1 --beam 1"):
        assert run_successful_command(f"{INTERACTIVE_COMMAND} {flags}", child, text).get_numbered_lines("D") == expected
    result = run_script(exported_script, text)
    assert result.stdout.splitlines() == expected, result.stderr


def test_raw_output_equals_fairseq_generate(child, exported_script, tmp_path):
    sources = [line for line in DOCUMENT if line]
    text = "\n".join(sources)
    for language in ("en", "toy"):
        (tmp_path / f"test.{language}").write_text(text, encoding="utf-8")
    splits = f"--trainpref {child}/corpus/train --validpref {child}/corpus/valid --testpref test"
    run_successful_command(f"charnmt prepare -s en -t toy {splits} --destdir data-bin --merges 100", tmp_path)
    expected = run_successful_command(
        f"fairseq-generate data-bin {TASK_FLAGS} --path {child / MODEL_PATH} --beam 1", tmp_path
    ).get_numbered_lines("D")
    assert [output == DOCUMENT[source] for source, output in zip(sources, expected, strict=True)].count(False) >= 3
    assert charnmt_plugin.load(child / MODEL_PATH).translate(sources, raw=True, beam=1) == expected
    assert (
        run_successful_command(f"charnmt translate {MODEL_PATH} --raw --beam 1", child, text).stdout.splitlines()
        == expected
    )
    assert (
        run_successful_command(f"{INTERACTIVE_COMMAND} --raw --beam 1", child, text).get_numbered_lines("D") == expected
    )
    fp32_translations = charnmt_plugin.load(child / MODEL_PATH, precision="fp32").translate(sources, raw=True, beam=1)
    assert run_script(exported_script, text, "1", "--raw").stdout.splitlines() == fp32_translations


def test_interactive_prints_consistent_nbest_lists(child):
    result = run_successful_command(
        f"{INTERACTIVE_COMMAND} --nbest 2", child, "The tiger helps. 🙂\nThe tiger helps.\n"
    )
    assert result.get_numbered_lines("S")[0].replace(" ", "") == "▁The▁tiger▁helps.▁<0xF0><0x9F><0x99><0x82>"
    first, second, *without_emoji = result.get_numbered_lines("D")
    assert [first, second] == [f"{text} 🙂" for text in without_emoji] and first != second
    hypotheses = result.get_numbered_lines("H")
    assert hypotheses[:2] == [f"{tokens} ▁ <0xF0> <0x9F> <0x99> <0x82>" for tokens in hypotheses[2:]]
    for tokens, scores in zip(result.get_numbered_lines("H"), result.get_numbered_lines("P"), strict=True):
        assert len(scores.split()) == len(tokens.split()) + 1
    scores = [float(score) for score in re.findall(r"^H-\d\t(\S+)", result.stdout, re.MULTILINE)]
    assert scores[:2] == pytest.approx(scores[2:], abs=1e-2)


def test_copied_text_is_preserved_with_a_vocabulary_that_has_unk(upstream_data, tmp_path):
    flags = f"{UPSTREAM_BPE_FLAGS} {SMALL_ARCH_FLAGS} {COMMON_TRAINING_FLAGS} --optimizer muon --lr 1e-3 --max-update 1"
    run_successful_command(format_train_command(f"{flags} --save-dir {tmp_path}", "upstream/data-bin"), upstream_data)
    text = "🙂  42 @@ 7\nhttps://example.org/?a=1"
    result = run_successful_command(
        f"fairseq-interactive data-bin {TASK_FLAGS} --path checkpoint_last.pt", tmp_path, text
    )
    assert "<unk>" in result.get_numbered_lines("H")[0]
    assert result.get_numbered_lines("D") == text.splitlines()


def test_truncation_warning_names_lines_across_batches(child, caplog):
    sources = ["42", "The tiger helps.", "", "The tiger helps. 42", "The tiger helps.", "42"]
    translator = charnmt_plugin.load(child / MODEL_PATH)
    translator.translate([*["-" * 100_000] * 21, *sources], max_len_b=5)  # More characters than fit in one batch.
    assert caplog.messages == ["The output reached the maximum length and was truncated for lines 23, 25-26."]
    log = run_successful_command(f"{INTERACTIVE_COMMAND} --max-len-b 5 --buffer-size 3", child, "\n".join(sources)).log
    assert re.findall("truncated for (.*)", log) == ["line 2.", "lines 4-5."]
    log = run_successful_command(f"fairseq-generate data-bin {TASK_FLAGS} --path {MODEL_PATH} --max-len-b 5", child).log
    assert re.findall("truncated for (.*)", log) == ["sample IDs 0-39."]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_without_a_bom_in_another_unicode_encoding_is_rejected(child, tmp_path, encoding):
    (tmp_path / "input").write_bytes("Кот\nСад\n".encode(encoding))
    for command in (f"charnmt translate {child / MODEL_PATH} -i input", "charnmt score input input"):
        assert "contains a NUL character, so the text is probably UTF-16" in get_error_message(command, tmp_path)


def test_nul_is_rejected_by_every_interface_unless_raw(child, exported_script):
    text, message = "The tiger helps.\n\nThe\0tiger.\n", "Line 3 contains a NUL character"
    translator = charnmt_plugin.load(child / MODEL_PATH)
    with pytest.raises(charnmt_plugin.InputError, match=message):
        translator.translate(text.splitlines())
    assert len(translator.translate(text.splitlines(), raw=True)) == 3
    assert message in get_error_message(INTERACTIVE_COMMAND, child, text)
    result = run_script(exported_script, text)
    assert result.returncode == 1 and result.stderr.startswith(f"error: {message}")


STREAM_PROGRAM = f"""
import sys, charnmt_plugin
for line in charnmt_plugin.load("{MODEL_PATH}").stream(sys.stdin):
    print(line, flush=True)"""


@pytest.mark.parametrize("interface", ["stdin", "path", "python", "interactive", "exported"])
def test_each_line_is_translated_before_the_next_is_written(child, exported_script, interface):
    command = {
        "stdin": ["-m", "charnmt_plugin", "translate", MODEL_PATH],
        "path": ["-m", "charnmt_plugin", "translate", MODEL_PATH, "-i", "/dev/stdin"],
        "python": ["-c", STREAM_PROGRAM],
        "interactive": ["-m", "fairseq_cli.interactive", *shlex.split(INTERACTIVE_COMMAND)[1:], "--buffer-size", "100"],
        "exported": [exported_script],
    }[interface]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-P", *command], cwd=child, env=environment, **pipes) as process:
        for source, expected in list(DOCUMENT.items())[:2]:
            process.stdin.write(f"{source}\n".encode())
            output = b""
            while f"{expected}\n".encode() not in output:
                assert select.select([process.stdout], [], [], TIMEOUT_SECONDS)[0]
                block = process.stdout.read(65_536)
                assert block
                output += block
        process.communicate()
    assert process.returncode == 0


def test_output_replaces_portuguese_text_but_never_a_model(child, tmp_path):
    command = f"charnmt translate {child / MODEL_PATH} -o"
    (tmp_path / "test.pt").write_text("Um texto já antigo.\n", encoding="utf-8")
    run_successful_command(f"{command} test.pt", tmp_path, "The tiger helps.\n")
    assert read_text_lines(tmp_path / "test.pt") == ["Gromu parna."]
    shutil.copy(child / MODEL_PATH, tmp_path / "model.bin")
    (tmp_path / "truncated.pt").write_bytes((child / MODEL_PATH).read_bytes()[:5_000])
    torch.save({}, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    for name in ("model.bin", "truncated.pt", "legacy.pt"):
        assert f"would replace the model {name}" in get_error_message(f"{command} {name}", tmp_path, "a\n")


def test_statistics_describe_all_shards_and_are_preserved_by_resuming_and_averaging(work_directory, tmp_path):
    sources, targets = (read_text_lines(work_directory / f"corpus/train.{language}") for language in ("en", "toy"))
    # The same words, so that both data-bins get the same vocabulary: 400 single sentences, and 100 lines of four.
    for name, group_size in (("sentences", 1), ("paragraphs", 4)):
        for language, text in (("en", sources), ("toy", targets)):
            rows = (" ".join(text[start : start + group_size]) for start in range(0, len(text), group_size))
            (tmp_path / f"{name}.{language}").write_text("\n".join(rows), encoding="utf-8")
        splits = f"--trainpref {name} --validpref {work_directory}/corpus/valid"
        run_successful_command(f"charnmt prepare -s en -t toy {splits} --destdir {name}-bin --merges 0", tmp_path)
    flags = f"{SMALL_ARCH_FLAGS} {COMMON_TRAINING_FLAGS} --optimizer muon --lr 1e-3 --max-tokens 9000"

    def read_metadata(path):
        metadata = read_state(tmp_path / path)["task_state"]["charnmt"]
        return metadata["lengths"], metadata["text_statistics"]

    run_successful_command(format_train_command(f"{flags} --max-epoch 1", "sentences-bin:paragraphs-bin"), tmp_path)
    lengths, statistics = read_metadata("checkpoints/checkpoint_last.pt")
    assert lengths["longest_source"] == max(map(len, read_text_lines(tmp_path / "paragraphs.en")))
    assert statistics["multi_sentence_fraction"] == 100 / 500
    run_successful_command(format_train_command(f"{flags} --max-epoch 2", "sentences-bin:paragraphs-bin"), tmp_path)
    run_successful_command("charnmt average checkpoints/checkpoint_last.pt --out average.pt", tmp_path)
    assert read_metadata("checkpoints/checkpoint_last.pt") == read_metadata("average.pt") == (lengths, statistics)
