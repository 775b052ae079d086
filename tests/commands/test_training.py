"""Training, fine-tuning and resuming through fairseq-train."""

import re
import shutil
from dataclasses import fields

import pytest
import sacrebleu
import torch
from helpers.commands import TASK_FLAGS, get_error_message, run_successful_command
from helpers.toy_task import (
    COMMON_TRAINING_FLAGS,
    FINETUNING_FLAGS,
    NO_OP_UPDATE_FLAGS,
    SMALL_ARCH_FLAGS,
    TINY_MODEL_FLAGS,
    UPSTREAM_BPE_FLAGS,
    compute_test_bleu,
    format_generate_command,
    format_schedule_flags,
    format_train_command,
    needs_cuda,
    parse_validation_logs,
    read_text_lines,
)

import charnmt_plugin
from charnmt_plugin.checkpoints.format import Checkpoint, get_update_count, read_state
from charnmt_plugin.models.config import ARCHITECTURES, ModelConfig, format_flag

VALIDATION_FLAGS = "--max-tokens 600 --log-format json --distributed-world-size 1"
UPSTREAM_PARENT_FLAGS = (
    f"{UPSTREAM_BPE_FLAGS} --arch char_transformer_base --finetune-from-parent upstream/model/checkpoint_last.pt"
)
TINY_FRONT_END_FLAGS = "--conv-filters 16,16,32,32,32 --char-embed-dim 16"
TINY_RNN_FLAGS = "--encoder-hidden-size 32 --decoder-hidden-size 48 --decoder-embed-dim 32 --highway-layers 1"


def test_a_parent_and_its_character_child_learn_the_toy_task(child):
    assert min(compute_test_bleu(child, "parent"), compute_test_bleu(child, "child")) > 90


@pytest.mark.parametrize("arch", [arch for arch in ARCHITECTURES if "ngram" not in arch])  # See test_recipe.py.
def test_every_architecture_learns_the_toy_task(work_directory, arch):
    # A model with an encoder front-end has a character source and a subword target.
    front_end_flags = "" if "transformer" in arch else f"{TINY_FRONT_END_FLAGS} --source-merges 0"
    schedule_flags = format_schedule_flags(150 if front_end_flags else 120)
    size_flags = TINY_RNN_FLAGS if "rnn" in arch else TINY_MODEL_FLAGS
    run_successful_command(
        format_train_command(f"--arch {arch} {size_flags} {front_end_flags} {schedule_flags} --save-dir {arch}"),
        work_directory,
    )
    assert compute_test_bleu(work_directory, arch) > 80


@needs_cuda
@pytest.mark.parametrize(
    "mode", ["--fp16", "--amp", "--store-ema --dropout 0.05 --attention-dropout 0.05 --eval-bleu --validate-interval 3"]
)
def test_model_learns_on_cuda_with_upstream_options(work_directory, mode, tmp_path):
    run_successful_command(
        format_train_command(f"{SMALL_ARCH_FLAGS} {format_schedule_flags(150)} {mode} --save-dir {tmp_path}"),
        work_directory,
    )
    assert compute_test_bleu(work_directory, tmp_path) > 80


def test_every_size_flag_takes_effect(work_directory):
    expected = ModelConfig(
        1, 24, 40, 3, False, 2, 20, 28, 5, False, False, False, "gelu", 0.2, 0.3, 0.4, "5,6,7", 10, 3, 1
    )
    flags = " ".join(format_flag(option.name, getattr(expected, option.name)) for option in fields(ModelConfig))
    run_successful_command(
        format_train_command(f"--arch conv_pool_highway_small {flags} {NO_OP_UPDATE_FLAGS} --save-dir flags"),
        work_directory,
    )
    checkpoint = Checkpoint.read(work_directory / "flags/checkpoint_last.pt")
    assert checkpoint.config == expected
    model = checkpoint.build_model("fp32")
    (encoder,), (_, decoder), front_end = model.encoder.layers, model.decoder.layers, model.encoder.front
    assert (encoder.fc1.weight.shape, decoder.fc1.weight.shape) == ((40, 24), (28, 20))
    assert (encoder.self_attn.num_heads, decoder.self_attn.num_heads, decoder.encoder_attn.num_heads) == (3, 5, 5)
    assert (encoder.normalize_before, decoder.normalize_before) == (False, False)
    assert (decoder.dropout.rate, decoder.self_attn.dropout.rate, decoder.activation_dropout.rate) == (0.2, 0.3, 0.4)
    assert decoder.activation is torch.nn.functional.gelu
    assert not torch.equal(model.decoder.output_projection.weight, model.decoder.embed_tokens.weight)
    assert [tuple(conv.weight.shape) for conv in front_end.convolutions] == [(5, 10), (6, 20), (7, 30)]
    assert (front_end.stride, len(front_end.highways)) == (3, 1)


def test_a_child_at_its_parents_merges_starts_at_its_parents_loss(parent):
    (expected,) = parse_validation_logs(
        run_successful_command(
            f"fairseq-validate data-bin {TASK_FLAGS} --path parent/checkpoint_last.pt {VALIDATION_FLAGS}", parent
        )
    )
    result = run_successful_command(
        format_train_command(f"--arch char_transformer_small {FINETUNING_FLAGS} {NO_OP_UPDATE_FLAGS} --save-dir same"),
        parent,
    )
    assert float(parse_validation_logs(result)[0]["valid_loss"]) == pytest.approx(
        float(expected["valid_loss"]), abs=0.002
    )
    assert float(expected["valid_loss"]) < 0.5


def test_child_of_upstream_model_at_same_merges_starts_at_its_loss(upstream_model):
    model_path = "upstream/model/checkpoint_last.pt"
    validate_command = f"fairseq-validate upstream/data-bin --task translation --path {model_path} {VALIDATION_FLAGS}"
    (expected,) = parse_validation_logs(run_successful_command(validate_command, upstream_model))
    result = run_successful_command(
        format_train_command(
            f"{UPSTREAM_PARENT_FLAGS} {NO_OP_UPDATE_FLAGS} --precision fp32 --save-dir same-upstream",
            "upstream/data-bin",
        ),
        upstream_model,
    )
    assert float(parse_validation_logs(result)[0]["valid_loss"]) == pytest.approx(
        float(expected["valid_loss"]), abs=0.002
    )
    assert float(expected["valid_loss"]) < 0.5


def test_upstream_model_is_finetuned_to_characters_in_one_command(upstream_model):
    result = run_successful_command(
        format_train_command(
            f"{UPSTREAM_PARENT_FLAGS} --merges 0 {format_schedule_flags(200)} --save-dir upstream/child",
            "upstream/data-bin",
        ),
        upstream_model,
    )
    assert "initialized from similar tokens" in result.log
    generated = run_successful_command(
        format_generate_command("", "upstream/data-bin", "upstream/child"), upstream_model
    )
    assert all(len(token.removesuffix("@@")) == 1 for token in generated.get_numbered_lines("H")[0].split())
    assert generated.get_numbered_lines("T") == read_text_lines(upstream_model / "corpus/test.toy")
    assert compute_test_bleu(upstream_model, "upstream/child") > 80


def test_transformer_parent_initializes_conv_pool_highway_layers_and_embeddings(parent):
    flags = f"--arch conv_pool_highway {TINY_FRONT_END_FLAGS} --merges 0 {FINETUNING_FLAGS}"
    flags += f" {NO_OP_UPDATE_FLAGS} --save-dir initialized"
    log = run_successful_command(format_train_command(flags), parent).log
    parent_checkpoint, child_checkpoint = (
        Checkpoint.read(parent / name / "checkpoint_last.pt") for name in ("parent", "initialized")
    )
    vocab_size = len(child_checkpoint.metadata.vocabularies.target)
    assert f"kept {vocab_size} tokens, dropped 100, new 0" in log
    assert child_checkpoint.metadata.lineage == [
        {"checkpoint": "parent/checkpoint_last.pt", "updates": 120, "source_merges": 100, "target_merges": 100}
    ]
    for name in parent_checkpoint.weights.keys() - {"encoder.embed_tokens.weight"}:
        expected = (
            parent_checkpoint.weights[name][:vocab_size]
            if "embed" in name or "output" in name
            else parent_checkpoint.weights[name]
        )
        torch.testing.assert_close(child_checkpoint.weights[name], expected)
    assert read_state(parent / "initialized/checkpoint_last.pt")["optimizer_history"][-1]["num_updates"] == 1


@pytest.mark.parametrize("is_tied", [True, False])
def test_new_characters_take_no_probability_from_parent_tokens(child, tmp_path, is_tied):
    state = read_state(child / "child/checkpoint_last.pt")
    state["cfg"]["model"] |= {"share_all_embeddings": is_tied, "share_decoder_input_output_embed": is_tied}
    torch.save(state, tmp_path / "parent.pt")
    for language in ("en", "toy"):
        text = read_text_lines(child / f"corpus/train.{language}") + ["řáéňú"] * 20
        (tmp_path / f"train.{language}").write_text("\n".join(text), encoding="utf-8")
    run_successful_command(
        "charnmt prepare -s en -t toy --trainpref train --validpref train --destdir data-bin --merges 1", tmp_path
    )
    flags = "--arch char_transformer_small --merges 0 --finetune-from-parent parent.pt --disable-validation"
    assert "new 5" in run_successful_command(format_train_command(f"{flags} {NO_OP_UPDATE_FLAGS}"), tmp_path).log
    pairs = list(zip(*(read_text_lines(child / f"corpus/valid.{language}") for language in ("en", "toy")), strict=True))
    expected, actual = (
        charnmt_plugin.load(tmp_path / path, precision="fp32").score(pairs)
        for path in ("parent.pt", "checkpoints/checkpoint_last.pt")
    )
    assert actual == pytest.approx(expected, abs=0.02)


def test_subword_source_and_character_target_share_one_embedding_matrix(parent):
    run_successful_command(
        format_train_command(
            f"--arch char_transformer_small --target-merges 0 {FINETUNING_FLAGS} {NO_OP_UPDATE_FLAGS} --save-dir mixed"
        ),
        parent,
    )
    model = Checkpoint.read(parent / "mixed/checkpoint_last.pt").build_model("fp32")
    assert model.encoder.embed_tokens is model.decoder.output_projection
    logits = model(torch.tensor([[380, 2]]), torch.tensor([[2]]))
    assert logits.shape[-1] == model.encoder.embed_tokens.num_embeddings - 100


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA reductions are not deterministic")
def test_the_same_command_resumes_without_the_parent_and_ends_with_the_same_weights(parent):
    shutil.copy(parent / "parent/checkpoint_last.pt", parent / "temporary_parent.pt")
    flags = "--arch char_transformer_small --merges 0 --finetune-from-parent temporary_parent.pt"
    flags += f" {format_schedule_flags(8)} --dropout 0.1 --source-typos 0.2 --augment"
    run_successful_command(format_train_command(f"{flags} --save-dir uninterrupted"), parent)
    run_successful_command(format_train_command(f"{flags} --save-dir resumed --max-update 3"), parent)
    (parent / "temporary_parent.pt").unlink()
    run_successful_command(format_train_command(f"{flags} --save-dir resumed"), parent)
    uninterrupted, resumed = (
        Checkpoint.read(parent / name / "checkpoint_last.pt") for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(resumed.weights, uninterrupted.weights, atol=0, rtol=0)
    assert resumed.metadata.lineage == uninterrupted.metadata.lineage != []


def test_early_stopping_state_survives_resume(work_directory):
    flags = f"{SMALL_ARCH_FLAGS} {NO_OP_UPDATE_FLAGS} --patience 3"
    flags += " --save-interval-updates 1 --keep-interval-updates 1 --save-dir early-stopping"
    run_successful_command(format_train_command(f"{flags} --max-update 3"), work_directory)
    resumed = run_successful_command(format_train_command(f"{flags} --max-update 20"), work_directory)
    assert len(parse_validation_logs(resumed)) == 1
    rerun = run_successful_command(format_train_command(f"{flags} --max-update 20"), work_directory)
    assert "has reached --patience 3 already" in rerun.log and not parse_validation_logs(rerun)


def test_a_finished_run_is_not_trained_further(parent):
    shutil.copytree(parent / "parent", parent / "finished")
    command = format_train_command(f"{SMALL_ARCH_FLAGS} {format_schedule_flags(120)} --save-dir finished")
    assert "reached --max-update 120" in run_successful_command(command, parent).log
    assert get_update_count(read_state(parent / "finished/checkpoint_last.pt")) == 120


def test_learning_rate_decays_with_training_time_across_resume(work_directory):
    flags = f"{SMALL_ARCH_FLAGS} {COMMON_TRAINING_FLAGS} --optimizer sgd --lr 0.01"
    flags += " --lr-scheduler linear_in_time --stop-time-hours 1"
    run_successful_command(format_train_command(f"{flags} --max-update 1 --save-dir timed"), work_directory)
    state = read_state(work_directory / "timed/checkpoint_last.pt")
    state["extra_state"]["previous_training_time"] = 2700.0
    torch.save(state, work_directory / "timed/later.pt")
    (work_directory / "timed/later.pt").replace(work_directory / "timed/checkpoint_last.pt")
    log = run_successful_command(
        format_train_command(f"{flags} --max-update 3 --save-dir timed --log-interval 1"), work_directory
    ).log
    assert [float(lr) for lr in re.findall(r'"lr": "(.*?)"', log)] == pytest.approx([0.0025] * 2, abs=2e-4)


def test_an_average_is_the_mean_of_the_latest_checkpoints(work_directory):
    run_successful_command(
        format_train_command(
            f"{SMALL_ARCH_FLAGS} {format_schedule_flags(4)} --save-interval-updates 1 --save-dir several"
        ),
        work_directory,
    )
    run_successful_command("charnmt average several --last 2 --out mean.pt", work_directory)
    third, fourth = (Checkpoint.read(work_directory / f"several/checkpoint_1_{update}.pt").weights for update in (3, 4))
    expected = {name: (third[name] + fourth[name]) / 2 for name in third}
    torch.testing.assert_close(Checkpoint.read(work_directory / "mean.pt").weights, expected, atol=0, rtol=0)
    assert "mean.pt exists" in get_error_message("charnmt average several --out mean.pt", work_directory)


def test_muon_optimizes_layer_matrices_and_adam_other_parameters(parent):
    state = read_state(parent / "parent/checkpoint_last.pt")["last_optimizer_state"]
    muon, adam = ([state["state"][index] for index in group["params"]] for group in state["param_groups"])
    assert [set(entry) for entry in muon] == [{"momentum_buffer"}] * (6 + 2 * 10)
    assert [entry["exp_avg"].dim() for entry in adam].count(2) == 1  # The tied embeddings.


def test_overlong_validation_line_counts_for_bleu_but_not_for_loss(child, tmp_path):
    for language in ("en", "toy"):
        text = read_text_lines(child / f"corpus/valid.{language}")
        (tmp_path / f"long.{language}").write_text("\n".join([*text, " ".join(text * 2)]), encoding="utf-8")
    splits = f"--trainpref {child}/corpus/train --validpref {child}/corpus/valid,long"
    run_successful_command(f"charnmt prepare -s en -t toy {splits} --destdir data-bin --merges 100", tmp_path)
    flags = f"--arch char_transformer_small --merges 0 --finetune-from-parent {child}/child/checkpoint_last.pt"
    subset_flags = "--valid-subset valid,valid1 --ignore-unused-valid-subsets"
    result = run_successful_command(
        format_train_command(f"{flags} {NO_OP_UPDATE_FLAGS} --eval-bleu {subset_flags} --save-dir long"), tmp_path
    )
    baseline, with_long = parse_validation_logs(result)[0], parse_validation_logs(result, "valid1")[0]
    assert with_long["valid1_loss"] == baseline["valid_loss"]
    translations = charnmt_plugin.load(tmp_path / "long/checkpoint_last.pt").translate(
        read_text_lines(tmp_path / "long.en")
    )
    expected = sacrebleu.corpus_bleu(translations, [read_text_lines(tmp_path / "long.toy")]).score
    assert float(with_long["valid1_bleu"]) == pytest.approx(expected, abs=0.01)


def test_the_limit_on_training_pairs_counts_characters_at_any_merge_count(work_directory):
    long_count = sum(len(line) > 24 for line in read_text_lines(work_directory / "corpus/train.en"))
    result = run_successful_command(
        format_train_command(
            f"{SMALL_ARCH_FLAGS} {NO_OP_UPDATE_FLAGS} --max-source-positions 24 --no-save --disable-validation"
        ),
        work_directory,
    )
    assert (
        f"Training on {400 - long_count:,} pairs; excluded 0 blank and {long_count:,} over 24 characters" in result.log
    )


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("data-bin", f"{SMALL_ARCH_FLAGS} --merges 101", "--merges 101 exceeds the 100 merges in data-bin"),
        ("nowhere", SMALL_ARCH_FLAGS, "There is no data-bin at nowhere"),
        ("upstream/data-bin", SMALL_ARCH_FLAGS, "--bpe subword_nmt --bpe-codes FILE"),
        ("data-bin", "--arch transformer", "needs one of these as --arch"),
        ("data-bin", f"{SMALL_ARCH_FLAGS} --encoder-attention-heads 7", "multiple of --encoder-attention-heads 7"),
        (
            "data-bin",
            f"{SMALL_ARCH_FLAGS} --encoder-layers 3 {FINETUNING_FLAGS}",
            "conflicts with the parent's --encoder-layers 1",
        ),
        ("data-bin", f"--arch char_transformer_base_wide {FINETUNING_FLAGS}", "_wide conflicts with the parent's"),
        ("data-bin", f"{SMALL_ARCH_FLAGS} --finetune-from-parent corpus/test.en", "corrupted or not a checkpoint"),
        (
            "data-bin",
            f"{SMALL_ARCH_FLAGS} --finetune-from-parent upstream/model/checkpoint_last.pt",
            "is an upstream fairseq checkpoint",
        ),
        ("data-bin", f"--arch char_rnn_small {FINETUNING_FLAGS}", "The parent is a Transformer"),
        ("data-bin", "--arch char_rnn --encoder-attention-heads 2", "does not apply to --arch char_rnn"),
        pytest.param(
            "data-bin",
            f"{SMALL_ARCH_FLAGS} --optimizer muon --memory-efficient-fp16",
            "Muon needs fp32 weights",
            marks=needs_cuda,
        ),
        ("data-bin", f"{SMALL_ARCH_FLAGS} --eval-bleu --eval-bleu-args beam=4", "take JSON"),
    ],
)
def test_invalid_training_command_gives_one_error(parent, upstream_model, tmp_path, data, flags, message):
    command = format_train_command(f"{NO_OP_UPDATE_FLAGS} --save-dir {tmp_path} {flags}", data)
    assert message in get_error_message(command, parent)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--merges 0 {FINETUNING_FLAGS}", "pass a new --save-dir"),
        ("--arch conv_pool_highway_small", "The checkpoint to resume has"),
        (FINETUNING_FLAGS, "is not a child of"),
    ],
)
def test_command_that_conflicts_with_resumed_checkpoint_gives_one_error(parent, tmp_path, flags, message):
    shutil.copy(parent / "parent/checkpoint_last.pt", tmp_path)
    command = format_train_command(f"{NO_OP_UPDATE_FLAGS} {SMALL_ARCH_FLAGS} --save-dir {tmp_path} {flags}")
    assert message in get_error_message(command, parent)
