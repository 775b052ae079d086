"""fairseq-generate's search options under charnmt's task, against upstream fairseq with the same weights."""

import re
import shutil
from itertools import product

import pytest
import torch
from helpers.commands import run_successful_command
from helpers.toy_task import NO_OP_UPDATE_FLAGS, format_generate_command

from charnmt_plugin.checkpoints.format import read_state

COMMON_FLAGS = "--cpu --beam 4 --nbest 4 --num-shards 10"  # One shard has 4 of the 40 test sentences.


@pytest.fixture(scope="module")
def models_directory(upstream_model, tmp_path_factory):
    """Return a directory with a data-bin and two models, each in `upstream/` and imported into `plugin/`."""
    models_directory = tmp_path_factory.mktemp("generation_options")
    shutil.copytree(upstream_model / "upstream/data-bin", models_directory / "data-bin")
    for name in ("upstream", "plugin"):
        (models_directory / name).mkdir()
    state = read_state(upstream_model / "upstream/model/checkpoint_last.pt")
    for name in ("first.pt", "second.pt"):
        torch.save(state, models_directory / "upstream" / name)
        paths = f"{models_directory}/upstream/{name} --data {models_directory}/data-bin"
        paths += f" --out {models_directory}/plugin/{name}"
        run_successful_command(f"charnmt import {paths} --bpe-codes upstream/codes", upstream_model)
        state["model"]["decoder.layers.1.final_layer_norm.weight"] *= 0.5
    return models_directory


def generate_hypotheses(command, models_directory):
    """Return the sample ID and tokens of each H- line, and their scores."""
    lines = re.findall(
        r"^H-(\d+)\t(\S+)\t(.*)$", run_successful_command(command, models_directory).stdout, re.MULTILINE
    )
    lines.sort(key=lambda line: int(line[0]))
    return [(index, tokens) for index, _, tokens in lines], [float(score) for _, score, _ in lines]


def generate_with_plugin(flags, models_directory):
    flags = f"--path plugin/first.pt --precision fp32 {COMMON_FLAGS} {flags.format(models='plugin')}"
    return generate_hypotheses(format_generate_command(flags), models_directory)


@pytest.fixture(scope="module")
def default_hypotheses_and_scores(models_directory):
    return generate_with_plugin("", models_directory)


def assert_matches_upstream(flags, models_directory, default_hypotheses_and_scores):
    hypotheses, scores = generate_with_plugin(flags, models_directory)
    command = f"fairseq-generate data-bin --path upstream/first.pt {COMMON_FLAGS} {flags.format(models='upstream')}"
    expected_hypotheses, expected_scores = generate_hypotheses(command, models_directory)
    assert hypotheses == expected_hypotheses != []
    assert scores == pytest.approx(expected_scores, rel=1e-3, abs=1e-3)
    assert scores != pytest.approx(default_hypotheses_and_scores[1], rel=1e-3, abs=1e-3), "The flags had no effect."


@pytest.mark.parametrize(
    "flags",
    [
        "--lenpen 0.3",
        "--unnormalized",
        "--unkpen -9 --max-len-b 30",
        "--temperature 2",
        "--min-len 14",
        "--max-len-a 0.5 --max-len-b 1 --batch-size 1",  # Upstream multiplies the padded length of the batch.
        "--path {models}/first.pt:{models}/second.pt",
        "--diverse-beam-groups 2 --diverse-beam-strength 5",
        "--diversity-rate 2",
        "--match-source-len",
        "--sampling --sampling-topp 0.01 --temperature 2",  # The nucleus has one token, so the samples are fixed.
    ],
)
def test_search_option_matches_upstream(models_directory, default_hypotheses_and_scores, flags):
    assert_matches_upstream(flags, models_directory, default_hypotheses_and_scores)


def test_language_model_fusion_matches_upstream(models_directory, default_hypotheses_and_scores):
    shutil.copy(models_directory / "data-bin/dict.toy.txt", models_directory / "data-bin/dict.txt")
    for split, suffix in product(("train", "valid"), ("bin", "idx")):
        shutil.copy(
            models_directory / f"data-bin/{split}.en-toy.toy.{suffix}", models_directory / f"data-bin/{split}.{suffix}"
        )
    flags = "--arch transformer_lm --decoder-layers 1 --decoder-embed-dim 16 --decoder-ffn-embed-dim 16"
    flags += f" --tokens-per-sample 256 --disable-validation {NO_OP_UPDATE_FLAGS} --save-dir lm"
    run_successful_command(f"fairseq-train data-bin --task language_modeling {flags}", models_directory)
    assert_matches_upstream(
        "--lm-path lm/checkpoint_last.pt --lm-weight 0.2", models_directory, default_hypotheses_and_scores
    )


def test_prune_margin_0_matches_upstream_and_small_margin_prunes(models_directory):
    flags = "--nbest 1 --temperature 4 --lenpen 3"  # A flat distribution, in which trailing hypotheses can win.
    command = f"fairseq-generate data-bin --path upstream/first.pt {COMMON_FLAGS} {flags}"
    expected_hypotheses, _ = generate_hypotheses(command, models_directory)
    assert generate_with_plugin(f"{flags} --prune-margin 0", models_directory)[0] == expected_hypotheses
    assert generate_with_plugin(f"{flags} --prune-margin 0.01", models_directory)[0] != expected_hypotheses
