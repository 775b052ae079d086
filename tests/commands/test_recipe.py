"""Training with word pooling, decoder n-grams, word positions and noise augmentation."""

import random

import pytest
import torch
from helpers.commands import get_error_message, run_successful_command
from helpers.paths import TESTS_DIRECTORY
from helpers.toy_task import (
    FINETUNING_FLAGS,
    NO_OP_UPDATE_FLAGS,
    SMALL_ARCH_FLAGS,
    TINY_MODEL_FLAGS,
    compute_test_bleu,
    format_generate_command,
    format_schedule_flags,
    format_train_command,
    read_text_lines,
)

import charnmt_plugin
from charnmt_plugin.checkpoints.format import Checkpoint, read_state
from charnmt_plugin.data import synthetic_corpus
from charnmt_plugin.models.config import WORD_OPTION_FIELDS


def test_recipe_learns_the_toy_task_and_is_more_robust_to_typos_than_the_baseline(child, tmp_path):
    noise_flags = "--source-merges 0 --source-typos 0.3"
    flags = f"--arch char_ngram_small {TINY_MODEL_FLAGS} --ngram-rows 1000 {noise_flags} {format_schedule_flags(200)}"
    run_successful_command(format_train_command(f"{flags} --save-dir {tmp_path}/parent"), child)
    flags = f"--finetune-from-parent {tmp_path}/parent/checkpoint_last.pt --merges 0"
    flags += f" --arch char_ngram_small {noise_flags} {format_schedule_flags(150)}"
    run_successful_command(format_train_command(f"{flags} --save-dir {tmp_path}"), child)
    assert compute_test_bleu(child, tmp_path) > 90
    configs = [
        Checkpoint.read(directory / "checkpoint_last.pt").config for directory in (tmp_path / "parent", tmp_path)
    ]
    assert [config.word_options for config in configs] == [["pool_words"], [*WORD_OPTION_FIELDS]]

    rng, references = random.Random(0), read_text_lines(child / "corpus/test.toy")
    sources = [synthetic_corpus.add_swap_typo(line, rng) for line in read_text_lines(child / "corpus/test.en")]
    recipe_model, baseline_model = (
        charnmt_plugin.load(directory / "checkpoint_last.pt") for directory in (tmp_path, child / "parent")
    )
    correct_counts = [
        sum(map(str.__eq__, model.translate(sources), references)) for model in (recipe_model, baseline_model)
    ]
    assert correct_counts[0] >= 30 and correct_counts[1] <= 20

    aligned = run_successful_command(format_generate_command("--print-alignment --beam 2", model=tmp_path), child)
    assert len({link.split("-")[0] for link in aligned.get_numbered_lines("A")[0].split()}) > 1
    assert "has --pool-words" in get_error_message("charnmt export checkpoint_last.pt --to fairseq --out out", tmp_path)


def test_ngram_hashes_are_independent_of_token_ids(tmp_path):
    parent, corpus = TESTS_DIRECTORY / "format_2" / "model.pt", TESTS_DIRECTORY / "format_1/corpus"
    run_successful_command(
        f"charnmt prepare -s en -t toy --trainpref {corpus}/test --validpref {corpus}/test --destdir data-bin", tmp_path
    )
    flags = f"--arch char_transformer_small --merges 0 --finetune-from-parent {parent} {NO_OP_UPDATE_FLAGS}"
    run_successful_command(format_train_command(flags), tmp_path)
    child = tmp_path / "checkpoints/checkpoint_last.pt"
    old, new = (Checkpoint.read(path).metadata.vocabularies.source.token_to_id for path in (parent, child))
    assert sum(old[token] != token_id for token, token_id in new.items()) > 10
    translations = charnmt_plugin.load(child).translate(read_text_lines(corpus / "test.en"))
    assert translations == read_text_lines(corpus / "test.toy")


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA reductions are not bitwise deterministic")
def test_augmentation_is_independent_of_worker_count_across_epochs(work_directory, tmp_path):
    flags = f"{SMALL_ARCH_FLAGS} {format_schedule_flags(6)} --max-tokens 3000 --source-typos 0.3 --validate-interval 99"
    flags += " --augment --augment-urls 0 --augment-emoji 0.5"
    for workers in "01":
        result = run_successful_command(
            format_train_command(f"{flags} --num-workers {workers} --save-dir {tmp_path / workers}"), work_directory
        )
    assert "--augment-codes 0.04 --augment-emoji 0.5, and a lexicon" in result.log
    assert read_state(tmp_path / "1/checkpoint_last.pt")["extra_state"]["train_iterator"]["epoch"] > 2
    weights = (Checkpoint.read(tmp_path / workers / "checkpoint_last.pt").weights for workers in "01")
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_new_decoder_ngrams_preserve_parent_scores(child, tmp_path):
    flags = "--arch char_transformer_small --merges 0 --finetune-from-parent child/checkpoint_last.pt --decoder-ngrams"
    run_successful_command(format_train_command(f"{flags} {NO_OP_UPDATE_FLAGS} --save-dir {tmp_path}"), child)
    assert Checkpoint.read(tmp_path / "checkpoint_last.pt").weights["decoder.ngrams"].shape == (16_384, 64)
    new, old = (charnmt_plugin.load(directory / "checkpoint_last.pt") for directory in (tmp_path, child / "child"))
    pairs = [("The tiger helps.", "Kupi parna.")]
    assert new.score(pairs) == pytest.approx(old.score(pairs), abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--arch char_transformer_small --pool-words {FINETUNING_FLAGS}", "Pass --source-merges 0"),
        ("--arch conv_pool_highway_small --pool-words --merges 0", "does not apply"),
        (f"{SMALL_ARCH_FLAGS} --source-typos 15", "a fraction from 0 to 1"),
        (f"{SMALL_ARCH_FLAGS} --augment-numbers -1", "--augment-numbers -1.0 must be a fraction"),
        ("--arch char_ngram_base --merges 50", "Pass --source-merges 0"),
    ],
)
def test_invalid_flag_is_rejected(parent, tmp_path, flags, message):
    command = format_train_command(f"{NO_OP_UPDATE_FLAGS} --save-dir {tmp_path} {flags}")
    assert message in get_error_message(command, parent)
