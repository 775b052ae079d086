"""`charnmt prepare` and `charnmt stats`."""

import gzip
import json
import lzma
import os
import subprocess
import sys
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
from fairseq.data import Dictionary, data_utils
from helpers.commands import get_error_message, run_successful_command
from helpers.data_bins import decode_split, read_directory
from helpers.paths import SHARED_DATA, needs_shared_data
from helpers.toy_task import read_text_lines

from charnmt_plugin.data.data_bin import DataBin

PREPARE_COMMAND = "charnmt prepare -s en -t de --trainpref train --destdir out --merges 10"
ENGLISH, GERMAN = "A café opens.\nTwo\u2028dogs\rrun.\n", "Ein Café öffnet.\nZwei\tHunde\u00a0rennen.\n"


def write_files(directory, **files):
    directory.mkdir(exist_ok=True)
    for name, content in files.items():
        (directory / name.replace("_", ".")).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


@pytest.fixture(scope="module")
def reference_data_bin(tmp_path_factory):
    directory = write_files(tmp_path_factory.mktemp("reference"), train_en=ENGLISH, train_de=GERMAN)
    run_successful_command(PREPARE_COMMAND, directory)
    return directory / "out"


def test_upstream_fairseq_reads_the_data_bin(work_directory):
    dictionary = Dictionary.load(str(work_directory / "data-bin/dict.toy.txt"))
    dataset = data_utils.load_indexed_dataset(str(work_directory / "data-bin/test.en-toy.toy"), dictionary)
    expected = read_text_lines(work_directory / "corpus/test.toy")
    assert [dictionary.string(line, "sentencepiece") for line in dataset] == expected


@pytest.mark.parametrize(
    "files",
    [
        {"train_en": "\ufeff" + ENGLISH},
        {"train_en": ENGLISH.replace("\n", " \r\n")},
        {"train_en": ENGLISH.rstrip()},
        {"train_en": unicodedata.normalize("NFD", ENGLISH)},
        {"train_en_gz": gzip.compress(ENGLISH.encode())},
    ],
    ids=["bom", "crlf", "no-last-newline", "nfd", "gzip"],
)
def test_file_encoding_variants_give_the_same_data_bin(tmp_path, reference_data_bin, files):
    run_successful_command(PREPARE_COMMAND, write_files(tmp_path / "saved", train_de=GERMAN, **files))
    assert read_directory(tmp_path / "saved/out") == read_directory(reference_data_bin)
    assert decode_split(tmp_path / "saved/out", "train", "en") == ENGLISH.split("\n")[:2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train_en": "a\nb\nc\n"}, "train.de has 2 lines but train.en has 3"),
        ({"train_en": "a\né\n".encode("latin-1")}, "Line 2 of train.en is not UTF-8"),
        ({"train_en": ENGLISH.encode("utf-16")}, "Line 1 of train.en contains a NUL character"),
        ({"train_en": ""}, "train.en is empty"),
        ({}, "train.en does not exist"),
        ({"train_en": "\n \n"}, "no pair to train on"),
        ({"train_en_xz": lzma.compress(ENGLISH.encode())[:30] + bytes(40)}, "Cannot read train.en.xz"),
        ({"train_en_gz": gzip.compress(ENGLISH.encode())[:-12]}, "Cannot read train.en.gz"),
    ],
)
def test_invalid_files_are_rejected_without_output(tmp_path, files, message):
    before = read_directory(write_files(tmp_path, train_de=GERMAN, **files))
    assert message in get_error_message(PREPARE_COMMAND, tmp_path)
    assert read_directory(tmp_path) == before


def test_only_training_pairs_are_skipped(tmp_path):
    write_files(tmp_path, train_en="one\n\nthree\n" + "x" * 21, train_de="eins\nzwei\ndrei\nvier")
    result = run_successful_command(f"{PREPARE_COMMAND} --validpref train --max-chars 20", tmp_path)
    assert "1 blank and 1 over 20" in result.stderr
    assert decode_split(tmp_path / "out", "train", "de") == ["eins", "drei"]
    assert decode_split(tmp_path / "out", "valid", "en") == ["one", "", "three", "x" * 21]


def test_overlong_line_is_skipped_in_training_and_rejected_in_other_splits(tmp_path):
    write_files(tmp_path, train_en="one\n" + "猫" * 400_000 + "\nthree", train_de="eins\nzwei\ndrei")
    assert "Line 2 of train.en is longer than 100,000" in get_error_message(
        f"{PREPARE_COMMAND} --testpref train", tmp_path
    )
    assert "0 blank and 1 over 1000" in run_successful_command(PREPARE_COMMAND, tmp_path).stderr
    assert decode_split(tmp_path / "out", "train", "en") == ["one", "three"]


def test_only_a_data_bin_is_replaced_and_only_with_overwrite(tmp_path):
    run_successful_command(PREPARE_COMMAND, write_files(tmp_path, train_en=ENGLISH, train_de=GERMAN))
    assert "--overwrite" in get_error_message(PREPARE_COMMAND, tmp_path)
    run_successful_command(f"{PREPARE_COMMAND} --merges 3 --overwrite", tmp_path)
    assert DataBin(tmp_path / "out").build_tokenizers()[0].merges == 3
    write_files(tmp_path / "out", notes_txt="mine")
    assert "contains other files" in get_error_message(f"{PREPARE_COMMAND} --overwrite", tmp_path)


def test_repeated_prefix_flags_keep_every_corpus(tmp_path):
    write_files(tmp_path, train_en="one", train_de="eins", more_en="two\nthree", more_de="zwei\ndrei")
    run_successful_command(
        f"{PREPARE_COMMAND} --trainpref more --validpref more --validpref train,more --testpref more --testpref train",
        tmp_path,
    )
    first, second = ["eins"], ["zwei", "drei"]
    expected = {"train": first + second, "valid": second, "valid1": first, "valid2": second, "test": second}
    for split, text in (expected | {"test1": first}).items():
        assert decode_split(tmp_path / "out", split, "de") == text


def test_each_joined_corpus_must_be_parallel(tmp_path):
    write_files(tmp_path, train_en="a\nb\n", train_de="a\n", more_en="c\n", more_de="b\nc\n")
    assert "train.de has 1 lines but train.en has 2" in get_error_message(
        f"{PREPARE_COMMAND} --trainpref more", tmp_path
    )


def create_named_pipes(directory, contents_by_name):
    """Create the pipes, and write them sequentially from a thread."""
    directory.mkdir()
    for name in contents_by_name:
        os.mkfifo(directory / name)

    def write_pipes():
        for name, content in contents_by_name.items():
            (directory / name).write_bytes(content)

    threading.Thread(target=write_pipes, daemon=True).start()
    return directory


def test_named_pipes_give_the_same_data_bin_as_files(tmp_path):
    files = {"train.de": GERMAN.encode() * 3_000, "train.en.gz": gzip.compress(ENGLISH.encode() * 3_000)}
    for directory in (write_files(tmp_path / "files", **files), create_named_pipes(tmp_path / "pipes", files)):
        run_successful_command(f"{PREPARE_COMMAND} --validpref train", directory)
    assert read_directory(tmp_path / "pipes/out") == read_directory(tmp_path / "files/out")


def test_error_in_a_named_pipe_names_the_pipe(tmp_path):
    directory = create_named_pipes(tmp_path / "pipes", {"train.en": b"a\nb\n", "train.de": b"a\n"})
    assert "error: train.de has 1 lines but train.en has 2" in get_error_message(PREPARE_COMMAND, directory)
    assert not (directory / "out").exists()


def test_second_job_on_a_destination_is_rejected_and_the_first_is_unaffected(tmp_path):
    write_files(tmp_path, train_de=GERMAN, other_en="one", other_de="eins")
    os.mkfifo(tmp_path / "train.en")
    with ThreadPoolExecutor() as executor:
        first_job = executor.submit(run_successful_command, PREPARE_COMMAND, tmp_path)
        with open(tmp_path / "train.en", "wb") as pipe:  # This returns once the first job reads its input.
            message = get_error_message(f"{PREPARE_COMMAND.replace('pref train', 'pref other')} --overwrite", tmp_path)
            pipe.write(ENGLISH.encode())
        first_job.result()
    assert "Another job is writing to out" in message
    assert decode_split(tmp_path / "out", "train", "de") == GERMAN.split("\n")[:2]


@pytest.mark.parametrize("language", ["en", "de"])
def test_dictionary_from_another_data_bin_is_rejected(tmp_path, language):
    run_successful_command(PREPARE_COMMAND, write_files(tmp_path, train_en=ENGLISH, train_de=GERMAN))
    path = tmp_path / f"out/dict.{language}.txt"
    *entries, second_last, last = read_text_lines(path)
    path.write_text("\n".join([*entries, last, second_last]), encoding="utf-8")
    assert f"dict.{language}.txt does not match out/charnmt.json" in get_error_message("charnmt stats out", tmp_path)
    run_successful_command(f"{PREPARE_COMMAND} --overwrite", tmp_path)
    run_successful_command("charnmt stats out", tmp_path)


def test_stats_match_the_corpus_counts(work_directory):
    result = run_successful_command("charnmt stats data-bin --merges 0 --json", work_directory)
    (level,) = json.loads(result.stdout)["levels"]
    text = read_text_lines(work_directory / "corpus/train.en") + read_text_lines(work_directory / "corpus/train.toy")
    token_count = sum(len(line) + 1 for line in text)
    assert level == {
        "merges": 0,
        "units_per_sentence": pytest.approx(token_count / len(text)),
        "units_per_token": pytest.approx(token_count / len(" ".join(text).split())),
        "chars_per_unit": {"en": 1.0, "toy": 1.0},
    }
    message = get_error_message("charnmt stats data-bin --merges 101", work_directory)
    assert "--merges 101 exceeds the 100 merges" in message


def test_stats_does_not_import_torch(work_directory):
    program = "import sys; from charnmt_plugin.cli import main; main(['stats', 'data-bin']); print(*sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", program], cwd=work_directory, check=True, capture_output=True, text=True
    )
    assert "tokens/sentence" in output.stdout.split()
    assert "torch" not in output.stdout.split()


@needs_shared_data
def test_stats_on_news_is_close_to_the_papers(tmp_path):
    run_successful_command(
        f"charnmt prepare -s en -t de --trainpref {SHARED_DATA}/news/de-en/train --destdir news --merges 8000", tmp_path
    )
    result = run_successful_command("charnmt stats news --merges 500 2000 8000 --json", tmp_path)
    levels = json.loads(result.stdout)["levels"]
    assert [level["chars_per_unit"]["en"] for level in levels] == pytest.approx([2.03, 2.66, 3.46], rel=0.15)
