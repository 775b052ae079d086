"""Other fairseq features with charnmt's models: hydra, EMA, TensorBoard, shards and distributed training."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import sacrebleu
import torch
from fairseq.models import BaseFairseqModel
from helpers.commands import TASK_FLAGS, get_error_message, run_successful_command
from helpers.toy_task import (
    COMMON_TRAINING_FLAGS,
    SMALL_ARCH_FLAGS,
    format_generate_command,
    format_schedule_flags,
    format_train_command,
    parse_validation_logs,
    read_text_lines,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import charnmt_plugin
from charnmt_plugin.checkpoints.format import Checkpoint, read_state
from charnmt_plugin.fairseq_adapters.config import UNSET_MAX_LEN

CHILD_FLAGS = "--arch char_transformer_small --merges 0 --finetune-from-parent parent/checkpoint_last.pt"
DETERMINISTIC_FLAGS = (
    f"{CHILD_FLAGS} {COMMON_TRAINING_FLAGS} --max-tokens 1200 "
    "--optimizer sgd --lr 0.05 --dropout 0 --precision fp32 --cpu"
)
HYDRA_CONFIG = """
# @package _group_
common: {{user_dir: charnmt_plugin, cpu: true}}
task:
  _name: bpe_truncation
  data: {work_directory}/data-bin
  merges: 0
  precision: fp32
  finetune_from_parent: {work_directory}/parent/checkpoint_last.pt
model: {{_name: char_transformer_small, dropout: 0}}
criterion: {{_name: cross_entropy}}
dataset: {{max_tokens: 1200, num_workers: 0}}
optimizer: {{_name: muon}}
optimization: {{lr: [0.001], max_update: 3}}
lr_scheduler: {{_name: fixed}}
distributed_training: {{distributed_world_size: 1}}
checkpoint: {{save_dir: {save_directory}}}
"""


def read_weights(directory):
    return Checkpoint.read(directory / "checkpoint_last.pt").weights


def test_hydra_train_gives_the_weights_that_train_gives(parent, tmp_path):
    (tmp_path / "child.yaml").write_text(HYDRA_CONFIG.format(work_directory=parent, save_directory=tmp_path / "hydra"))
    command = [Path(sys.executable).with_name("fairseq-hydra-train"), "--config-dir", ".", "--config-name", "child"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    run_successful_command(
        format_train_command(
            f"{DETERMINISTIC_FLAGS} --optimizer muon --lr 0.001 --max-update 3 --save-dir {tmp_path}/flags"
        ),
        parent,
    )
    torch.testing.assert_close(read_weights(tmp_path / "hydra"), read_weights(tmp_path / "flags"), atol=0, rtol=0)
    generated = run_successful_command(
        f"fairseq-generate data-bin {TASK_FLAGS} --path {tmp_path}/hydra/checkpoint_last.pt --beam 1", parent
    )
    assert len(generated.get_numbered_lines("D")) == 40
    hub = BaseFairseqModel.from_pretrained(str(tmp_path / "hydra"), "checkpoint_last.pt")
    assert hub.cfg.generation.max_len_b == UNSET_MAX_LEN


def test_moving_average_can_be_extracted_and_tensorboard_gets_logged_loss(parent, tmp_path):
    flags = f"--store-ema --ema-decay 0.75 --tensorboard-logdir {tmp_path}/board --save-interval-updates 1"
    command = format_train_command(f"{DETERMINISTIC_FLAGS} --max-update 2 {flags} --save-dir {tmp_path}")
    script = [Path(sys.executable).with_name("fairseq-train"), *command.split()[1:]]  # Logs are closed at exit.
    log = subprocess.run(script, cwd=parent, capture_output=True, text=True, check=True).stdout
    logged = EventAccumulator(str(tmp_path / "board/valid")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx(
        list(map(float, re.findall(r'valid_loss": "(.*?)"', log)))
    )
    assert [event.step for event in logged] == [1, 2]

    run_successful_command("charnmt average checkpoint_last.pt --ema --out ema.pt", tmp_path)
    first, second = (Checkpoint.read(tmp_path / f"checkpoint_1_{update}.pt").weights for update in (1, 2))
    # fairseq updates a tied matrix once for each of its three names.
    decays = {name: 0.75 ** (3 if "embed" in name or "output" in name else 1) for name in first}
    expected = {name: second[name].lerp(first[name], decay) for name, decay in decays.items()}
    torch.testing.assert_close(Checkpoint.read(tmp_path / "ema.pt").weights, expected)
    assert "--store-ema" in get_error_message(
        f"charnmt average parent/checkpoint_last.pt --ema --out {tmp_path}/no.pt", parent
    )


def test_epochs_cycle_through_shards_across_resume(upstream_data, tmp_path):
    for language in ("en", "toy"):
        text = read_text_lines(upstream_data / f"upstream/train.{language}")[:100]
        (tmp_path / f"part.{language}").write_text("".join(f"{line}\n" for line in text), encoding="utf-8")
    dictionary = f"--srcdict {upstream_data}/upstream/data-bin/dict.en.txt --joined-dictionary"
    run_successful_command(f"fairseq-preprocess -s en -t toy --trainpref part {dictionary} --destdir shard", tmp_path)
    flags = f"--bpe-codes upstream/codes --merges 0 {SMALL_ARCH_FLAGS} {COMMON_TRAINING_FLAGS} --max-tokens 9000"
    command = format_train_command(
        f"{flags} --optimizer adam --save-dir {tmp_path}", f"upstream/data-bin:{tmp_path}/shard"
    )
    log = "".join(run_successful_command(f"{command} --max-epoch {epochs}", upstream_data).log for epochs in (1, 3))
    epochs = re.findall(r'"train_bsz": "(.*?)", "train_num_updates": "(\d+)"', log)
    ends = [0] + [int(updates) for _, updates in epochs]
    pair_counts = [
        round(float(size) * (end - start)) for (size, _), start, end in zip(epochs, ends, ends[1:], strict=False)
    ]
    assert pair_counts == [400, 100, 400]


def test_from_pretrained_rejects_ensemble_with_different_vocabularies(child):
    with pytest.raises(charnmt_plugin.InputError, match="An ensemble needs identical ones"):
        BaseFairseqModel.from_pretrained(str(child), "child/checkpoint_last.pt:parent/checkpoint_last.pt")


def test_chinese_script_selects_sacrebleu_zh_tokenizer(work_directory, tmp_path):
    for split in ("train", "valid"):
        shutil.copy(work_directory / f"corpus/{split}.en", tmp_path)
        text = [
            [chr(0x4E00 + len(word) + ord(word[0])) for word in line.split()]
            for line in read_text_lines(tmp_path / f"{split}.en")
        ]
        (tmp_path / f"{split}.target").write_text("".join("".join(line) * 2 + "\n" for line in text), encoding="utf-8")
    run_successful_command(
        "charnmt prepare -s en -t target --trainpref train --validpref valid --destdir data-bin --merges 100", tmp_path
    )
    command = format_train_command(f"{SMALL_ARCH_FLAGS} {format_schedule_flags(25)} --eval-bleu")
    (logged,) = parse_validation_logs(run_successful_command(command, tmp_path))
    generated = run_successful_command(format_generate_command("--gen-subset valid", model="checkpoints"), tmp_path)
    expected = sacrebleu.corpus_bleu(
        generated.get_numbered_lines("D"), [read_text_lines(tmp_path / "valid.target")], tokenize="zh"
    )
    assert str(expected) in generated.stdout
    assert 0 < float(logged["valid_bleu"]) == pytest.approx(expected.score, abs=0.01)


def launch_directly(command, cwd, _):
    return [subprocess.Popen([sys.executable, *command], cwd=cwd)]


def launch_with_torchrun(command, cwd, temporary_directory):
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return launch_directly(
        ["-m", "torch.distributed.run", "--nproc-per-node", "2", *loopback, *command], cwd, temporary_directory
    )


def launch_as_slurm_tasks(command, cwd, temporary_directory):
    """Start two ranks with the environment variables that srun sets, and a stub of scontrol."""
    (temporary_directory / "scontrol").write_text("#!/bin/sh\necho 127.0.0.1\n")
    (temporary_directory / "scontrol").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        command = [sys.executable, *command, "--distributed-port", str(probe.getsockname()[1])]
    job = {
        "PATH": f"{temporary_directory}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": "a",
        "SLURM_NNODES": "2",
        "SLURM_NTASKS": "2",
    }
    tasks = ({"SLURM_PROCID": rank, "SLURM_NODEID": rank, "CUDA_VISIBLE_DEVICES": ""} for rank in "01")
    return [subprocess.Popen(command, cwd=cwd, env=os.environ | job | task) for task in tasks]


@pytest.mark.xdist_group("ranks")
def test_two_ranks_match_update_freq_2_across_launchers_and_resumes(parent, tmp_path):
    expected = run_successful_command(
        format_train_command(f"{DETERMINISTIC_FLAGS} --update-freq 2 --max-update 9 --save-dir {tmp_path}/one"), parent
    )
    for launch, updates in ((launch_with_torchrun, 3), (launch_directly, 7), (launch_as_slurm_tasks, 9)):
        flags = f"{DETERMINISTIC_FLAGS} --distributed-world-size 2 --max-update {updates} --save-dir {tmp_path}/two"
        ranks = launch(["-m", "fairseq_cli.train", *format_train_command(flags).split()[1:]], parent, tmp_path)
        assert not any([rank.wait() for rank in ranks])  # noqa: C419
    state = read_state(tmp_path / "two/checkpoint_last.pt")
    assert [entry["num_updates"] for entry in state["optimizer_history"]] == [3, 7, 9]
    assert state["extra_state"]["train_iterator"]["epoch"] == 2
    assert state["extra_state"]["val_loss"] == pytest.approx(
        float(parse_validation_logs(expected)[-1]["valid_loss"]), abs=0.002
    )
    torch.testing.assert_close(read_weights(tmp_path / "two"), read_weights(tmp_path / "one"), atol=1e-5, rtol=0)


def test_resume_rejects_options_that_checkpoint_cannot_support(parent, tmp_path):
    shutil.copy(parent / "parent/checkpoint_last.pt", tmp_path)
    command = format_train_command(f"{SMALL_ARCH_FLAGS} {format_schedule_flags(121)} --save-dir {tmp_path}")
    assert "no moving average for --store-ema" in get_error_message(f"{command} --store-ema", parent)
    assert "would count the time" in get_error_message(f"{command} --reset-optimizer --stop-time-hours 1", parent)
