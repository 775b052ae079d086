"""fairseq-train applies its options or exits with one error, and never writes an invalid checkpoint."""

import math
import os
import shutil
import signal
from functools import partial

import pytest
import torch
from helpers.commands import TASK_FLAGS, get_error_message, run_command, run_successful_command
from helpers.toy_task import (
    COMMON_TRAINING_FLAGS,
    SMALL_ARCH_FLAGS,
    format_schedule_flags,
    format_train_command,
    parse_validation_logs,
)

from charnmt_plugin.checkpoints.format import get_update_count, read_state
from charnmt_plugin.fileio.directory_lock import lock_directory

ONE_UPDATE_FLAGS = f"{SMALL_ARCH_FLAGS} {COMMON_TRAINING_FLAGS} --optimizer adam --max-update 1"


@pytest.fixture
def resume_command(parent, tmp_path):
    """Return the command that resumes a copy of the parent, which stopped mid-epoch, for one update."""
    shutil.copy(parent / "parent/checkpoint_last.pt", tmp_path)
    assert read_state(tmp_path / "checkpoint_last.pt")["extra_state"]["train_iterator"]["iterations_in_epoch"] > 0
    return format_train_command(f"{SMALL_ARCH_FLAGS} {format_schedule_flags(121)} --save-dir {tmp_path}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{COMMON_TRAINING_FLAGS} --optimizer adam", "--arch is missing"),
        (f"{SMALL_ARCH_FLAGS} {COMMON_TRAINING_FLAGS}", "--optimizer is missing"),
        (f"{SMALL_ARCH_FLAGS} --optimizer adam", "Pass --max-tokens or --batch-size"),
        (f"{ONE_UPDATE_FLAGS} --cpu --fp16", "--fp16 needs a GPU"),
        (f"{ONE_UPDATE_FLAGS} --optimizer nag", "no safe default learning rate"),
        (f"{ONE_UPDATE_FLAGS} --lr 0.25", "diverges with the optimizer adam"),
        (f"{ONE_UPDATE_FLAGS} --best-checkpoint-metric chrf", "Pass one of loss, ppl, bleu."),
        (f"{ONE_UPDATE_FLAGS} --best-checkpoint-metric nll_loss", "not reported with --criterion cross_entropy"),
        (f"{ONE_UPDATE_FLAGS} --maximize-best-checkpoint-metric", "the worst loss"),
        (f"{ONE_UPDATE_FLAGS} --precision int8", "--precision int8 is for generation only"),
        (f"{ONE_UPDATE_FLAGS} --precision fp16", "--precision fp16 is for generation only"),
        (f"{ONE_UPDATE_FLAGS} --tokenizer moses", "--tokenizer moses needs the languages"),
    ],
)
def test_invalid_options_are_rejected_before_training(work_directory, tmp_path, flags, message):
    assert message in get_error_message(format_train_command(f"{flags} --save-dir {tmp_path}/run"), work_directory)
    assert not list(tmp_path.iterdir())


def test_required_seq_len_multiple_below_one_is_rejected(work_directory):
    command = format_train_command(f"{ONE_UPDATE_FLAGS} --no-save --required-seq-len-multiple 0")
    assert "--required-seq-len-multiple 0 must be at least 1" in get_error_message(command, work_directory)


def test_default_learning_rate_reduces_loss(work_directory):
    result = run_successful_command(
        format_train_command(f"{ONE_UPDATE_FLAGS} --optimizer muon --max-update 30 --no-save"), work_directory
    )
    losses = [float(validation["valid_loss"]) for validation in parse_validation_logs(result)]
    assert len(losses) > 1 and losses == sorted(losses, reverse=True) and '"train_lr": "0.001"' in result.log


def test_best_checkpoint_metric_bleu_is_maximized_without_other_flags(parent, tmp_path):
    # A rising learning rate degrades the parent, so the first validation is the best.
    flags = "--arch char_transformer_small --finetune-from-parent parent/checkpoint_last.pt --optimizer muon"
    flags += " --lr 0.2 --lr-scheduler inverse_sqrt --warmup-updates 4 --max-update 4 --save-interval-updates 2"
    flags += f""" {COMMON_TRAINING_FLAGS} --best-checkpoint-metric bleu --eval-bleu-args '{{"beam": 1}}'"""
    result = run_successful_command(format_train_command(f"{flags} --save-dir {tmp_path}"), parent)
    scores = [float(validation["valid_bleu"]) for validation in parse_validation_logs(result)]
    assert read_state(tmp_path / "checkpoint_best.pt")["extra_state"]["val_loss"] == max(scores) > min(scores)


def randomize_weights_in_each_update(scale):
    from fairseq.tasks import FairseqTask

    def optimizer_step(task, optimizer, model, update_num):
        for parameter in model.parameters():
            parameter.data.copy_(torch.randn_like(parameter) * scale)

    FairseqTask.optimizer_step = optimizer_step


@pytest.mark.parametrize(
    ("scale", "flags", "cause"),
    [
        (math.nan, "--disable-validation", "is not finite after update 121"),
        (1e30, "", "the validation loss is not finite"),
        (1e30, "--max-update 125", "gradients are Nan/Inf"),
    ],
)
def test_divergence_is_an_error_and_keeps_the_last_checkpoint(parent, tmp_path, resume_command, scale, flags, cause):
    message = get_error_message(
        f"{resume_command} {flags}", parent, inject_fault=partial(randomize_weights_in_each_update, scale)
    )
    assert "Training diverged" in message and cause in message
    assert (tmp_path / "checkpoint_last.pt").read_bytes() == (parent / "parent/checkpoint_last.pt").read_bytes()
    assert not (tmp_path / "checkpoint_best.pt").exists()


@pytest.mark.parametrize("option", ["--optimizer adam", "--criterion label_smoothed_cross_entropy"])
def test_resuming_with_another_optimizer_or_criterion_needs_a_reset(parent, resume_command, option):
    message = get_error_message(f"{resume_command} {option}", parent)
    assert option in message and "--reset-optimizer" in message
    run_successful_command(f"{resume_command} {option} --reset-optimizer --max-update 1", parent)


@pytest.mark.parametrize("batch_flags", ["--max-tokens 9000", "--batch-size 4"])
def test_resuming_with_another_batch_size_restarts_the_epoch(parent, tmp_path, resume_command, batch_flags):
    assert "restarts" in run_successful_command(f"{resume_command} {batch_flags}", parent).log
    state = read_state(tmp_path / "checkpoint_last.pt")
    assert get_update_count(state) == 121 and state["extra_state"]["train_iterator"]["iterations_in_epoch"] <= 1


def test_resuming_with_another_scheduler_and_metric_discards_their_state(work_directory, tmp_path):
    command = format_train_command(f"{ONE_UPDATE_FLAGS} --save-dir {tmp_path}")
    run_successful_command(command, work_directory)
    flags = "--lr-scheduler inverse_sqrt --best-checkpoint-metric ppl --max-update 2"
    (validation,) = parse_validation_logs(run_successful_command(f"{command} {flags}", work_directory))
    # Perplexity always exceeds its loss, so a stale best loss would prevent this save.
    assert read_state(tmp_path / "checkpoint_best.pt")["extra_state"]["best"] == float(validation["valid_ppl"])


def test_the_save_directory_is_locked_for_each_suffix(work_directory, tmp_path):
    command = format_train_command(f"{ONE_UPDATE_FLAGS} --save-dir {tmp_path}")
    with lock_directory(tmp_path):
        assert "Another job is writing" in get_error_message(command, work_directory)
        run_successful_command(f"{command} --checkpoint-suffix _other", work_directory)
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint_best_other.pt", "checkpoint_last_other.pt"}


def kill_trainer_and_orphan_worker(fifo_path):
    from fairseq.tasks import FairseqTask

    def optimizer_step(*_, **__):
        if os.fork() == 0:
            os.close(os.open(fifo_path, os.O_RDONLY))  # Blocks until the test opens the other end.
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    FairseqTask.optimizer_step = optimizer_step


def test_termination_releases_lock_even_if_worker_survives(work_directory, tmp_path):
    command = format_train_command(f"{ONE_UPDATE_FLAGS} --save-dir {tmp_path}/run")
    os.mkfifo(tmp_path / "fifo")
    result = run_command(
        command, work_directory, inject_fault=partial(kill_trainer_and_orphan_worker, tmp_path / "fifo")
    )
    assert result.exit_code == -signal.SIGKILL, result.log[-2000:]
    try:
        run_successful_command(command, work_directory)
    finally:
        (tmp_path / "fifo").write_bytes(b"")


@pytest.mark.parametrize("program", ["fairseq-generate", "fairseq-interactive"])
def test_replace_unk_is_rejected(parent, program):
    command = f"{program} data-bin {TASK_FLAGS} --path parent/checkpoint_last.pt --replace-unk"
    assert "--replace-unk is not supported" in get_error_message(command, parent)
