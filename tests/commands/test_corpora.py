"""`charnmt prepare` on corpus files, with cleaning, and with a model's vocabulary."""

import csv
import json

import pytest
from helpers.commands import get_error_message, run_successful_command
from helpers.data_bins import decode_split, read_directory
from helpers.toy_task import (
    NO_OP_UPDATE_FLAGS,
    SMALL_ARCH_FLAGS,
    format_generate_command,
    format_train_command,
    parse_validation_logs,
    read_text_lines,
)

PREPARE_COMMAND = "charnmt prepare -s en -t de --merges 0"
PAIRS = [(f"Dog {index} runs.", f"Hund {index} läuft.") for index in range(100)]
SUSPICIOUS_PAIRS = [("Not translated.", "Not translated."), ("Yes.", "Ein ganz anderer Satz. " * 5 + "Ende.")]
EVALUATION_PAIRS = [(PAIRS[0][0], "Anders."), ("Different.", PAIRS[1][1])]


def write_pairs(path, pairs):
    """Write a TSV file, or aligned text files if `path` has no suffix."""
    if path.suffix:
        path.write_text("".join(f"{source}\t{target}\n" for source, target in [("en", "de"), *pairs]), "utf-8")
    else:
        for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
            path.with_suffix(f".{language}").write_text("\n".join(lines), "utf-8")


def decode_pairs(directory, split):
    return list(zip(decode_split(directory, split, "en"), decode_split(directory, split, "de"), strict=True))


def test_corpus_file_is_cleaned_and_split_and_every_count_is_reported(tmp_path):
    write_pairs(tmp_path / "all.tsv", [*PAIRS, *PAIRS, ("", "Leer."), ("", ""), *SUSPICIOUS_PAIRS])
    command = f"{PREPARE_COMMAND} --trainpref all.tsv --json --overwrite --destdir"
    result = run_successful_command(f"{command} out", tmp_path)
    train, valid, test = (decode_pairs(tmp_path / "out", split) for split in ("train", "valid", "test"))
    assert len(valid) == len(test) == 5
    assert sorted(train + valid + test) == sorted(PAIRS + SUSPICIOUS_PAIRS)
    assert read_text_lines(tmp_path / "out/text.test.de") == [target for _, target in test]

    splits = json.loads(result.stdout)["splits"]
    removed = {"blank": 1, "too_long": 0, "held_out": 10, "duplicate": 100, "leaked": 0}
    assert splits["train"]["removed"] == removed | {"untranslated": 0, "misaligned": 0}
    assert splits["train"]["flagged"] == {"duplicate": 0, "leaked": 0, "untranslated": 1, "misaligned": 1}
    assert splits["train"]["corpora"][0]["row_counts"] == {"header_rows": 1, "empty_rows": 1}
    assert splits["test"]["text_prefix"] == "out/text.test"
    assert "train: 92 pairs; skipped 1 blank and 0 over 1000 characters; removed 10 held out, 100 dup" in result.stderr
    assert list(csv.reader(read_text_lines(tmp_path / "out/suspicious.tsv"), delimiter="\t"))[1:] == [
        ["all.tsv", "204", "untranslated", *SUSPICIOUS_PAIRS[0]],
        ["all.tsv", "205", "misaligned", *SUSPICIOUS_PAIRS[1]],
    ]

    first_files = read_directory(tmp_path / "out")
    run_successful_command(f"{command} out", tmp_path)
    assert read_directory(tmp_path / "out") == first_files
    assert "contains the corpus" in get_error_message(f"{command} out --testpref out/text.test", tmp_path)
    run_successful_command(f"{command} out --seed 2", tmp_path)
    assert decode_pairs(tmp_path / "out", "test") != test


@pytest.mark.parametrize(
    ("corpus", "flags", "expected"),
    [
        ("train", "", PAIRS * 2 + SUSPICIOUS_PAIRS),
        ("train", "--clean", PAIRS[2:] + SUSPICIOUS_PAIRS),
        ("train.tsv", "--keep-duplicates", PAIRS[2:] * 2 + SUSPICIOUS_PAIRS),
        ("train.tsv", "--keep-leaks --remove-suspicious", PAIRS),
    ],
)
def test_cleaning_is_the_default_only_for_corpus_files(tmp_path, corpus, flags, expected):
    write_pairs(tmp_path / corpus, PAIRS * 2 + SUSPICIOUS_PAIRS)
    write_pairs(tmp_path / "valid", EVALUATION_PAIRS[:1])
    write_pairs(tmp_path / "test.tsv", EVALUATION_PAIRS[1:])
    command = f"{PREPARE_COMMAND} --trainpref {corpus} --validpref valid --testpref test.tsv --destdir out {flags}"
    result = run_successful_command(command, tmp_path)
    assert decode_pairs(tmp_path / "out", "train") == expected
    assert ("still has these pairs: 100 duplicates, 4 that share a sentence" in result.stderr) == (not flags)


def test_joined_formats_give_the_same_data_bin_as_aligned_text(tmp_path):
    write_pairs(tmp_path / "all", PAIRS[:3])
    write_pairs(tmp_path / "first", PAIRS[:1])
    (tmp_path / "second.jsonl").write_text(json.dumps({"translation": {"en": PAIRS[1][0], "de": PAIRS[1][1]}}))
    (tmp_path / "third.csv").write_text("German;English\r\n{1};{0}\r\n".format(*PAIRS[2]), "utf-16")
    run_successful_command(f"{PREPARE_COMMAND} --trainpref all --destdir expected", tmp_path)
    corpora = "--trainpref first --trainpref second.jsonl --trainpref third.csv"
    result = run_successful_command(f"{PREPARE_COMMAND} {corpora} --destdir actual", tmp_path)
    assert "too small to hold out a valid split" in result.stderr
    assert read_directory(tmp_path / "actual") == read_directory(tmp_path / "expected")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trainpref all.tsv --validpref all.tsv", "Pass --keep-leaks"),
        ("--trainpref all.tsv --held-out-size 50", "Lower --held-out-size"),
        ("--trainpref all.tsv --columns en fr", "no columns named 'fr'"),
        ("--trainpref missing.csv", "missing.csv does not exist"),
        ("--testpref all.tsv", "Pass --trainpref or --vocabulary-from"),
        ("--testpref all.tsv --vocabulary-from model.pt", "Remove --merges"),
    ],
)
def test_unusable_options_are_rejected_without_output(tmp_path, flags, message):
    write_pairs(tmp_path / "all.tsv", PAIRS)
    assert message in get_error_message(f"{PREPARE_COMMAND} --destdir out {flags}", tmp_path)
    assert not (tmp_path / "out").exists()


def test_child_on_a_data_bin_with_its_parents_vocabulary_starts_at_the_parents_loss(parent, tmp_path):
    model = "parent/checkpoint_last.pt"
    prepare = "charnmt prepare -s en -t toy --trainpref corpus/test --validpref corpus/valid"
    run_successful_command(f"{prepare} --vocabulary-from {model} --destdir {tmp_path}/kept", parent)
    run_successful_command(f"{prepare} --merges 100 --destdir {tmp_path}/learned", parent)
    flags = (
        f"{SMALL_ARCH_FLAGS} --finetune-from-parent {model} {NO_OP_UPDATE_FLAGS} --save-dir {tmp_path}/run --no-save"
    )
    original, kept, learned = (
        run_successful_command(format_train_command(flags, data), parent)
        for data in ("data-bin", tmp_path / "kept", tmp_path / "learned")
    )
    assert parse_validation_logs(kept)[-1]["valid_loss"] == parse_validation_logs(original)[-1]["valid_loss"]
    assert "--vocabulary-from" not in kept.log
    assert f"charnmt prepare --vocabulary-from {model}" in learned.log


def test_test_set_for_an_imported_model_has_the_token_ids_of_fairseq_preprocess(upstream_model, tmp_path):
    run_successful_command(
        "charnmt import upstream/model/checkpoint_last.pt --data upstream/data-bin --bpe-codes upstream/codes "
        f"--out {tmp_path}/checkpoint_last.pt",
        upstream_model,
    )
    command = "charnmt prepare -s en -t toy --vocabulary-from checkpoint_last.pt --destdir out --overwrite --testpref"
    (tmp_path / "russian.tsv").write_text("en\ttoy\nA dog.\tСобака.\n", "utf-8")
    assert "of the toy tokens are bytes or <unk>" in run_successful_command(f"{command} russian.tsv", tmp_path).stderr
    run_successful_command(f"{command} {upstream_model}/corpus/test", tmp_path)
    actual, expected = read_directory(tmp_path / "out"), read_directory(upstream_model / "upstream/data-bin")
    for name in ("test.en-toy.en.bin", "test.en-toy.toy.bin", "test.en-toy.toy.idx"):
        assert actual[name] == expected[name]
    result = run_successful_command(format_generate_command("--beam 1", "out", "."), tmp_path)
    assert result.get_numbered_lines("T") == read_text_lines(upstream_model / "corpus/test.toy")
