"""Process termination, a full disk and mistyped options cause no data loss."""

import os
import random
import shutil
import signal
import subprocess
import sys
from functools import partial
from itertools import count

import pytest
import torch
from helpers.commands import (
    get_error_message,
    kill_after_update,
    kill_at_file_change,
    limit_file_size,
    run_command,
    run_successful_command,
)
from helpers.toy_task import IS_THOROUGH, TINY_MODEL_FLAGS, format_schedule_flags, format_train_command

from charnmt_plugin.checkpoints.format import get_update_count, read_state
from charnmt_plugin.data.data_bin import DataBin
from charnmt_plugin.errors import InputError

CHILD_FLAGS = "--arch char_transformer_small --merges 0 --finetune-from-parent parent/checkpoint_last.pt"
OUTPUT_COMMANDS = {
    "import": "import upstream/model/checkpoint_last.pt --data upstream/data-bin "
    "--bpe-codes upstream/codes --overwrite --out",
    "translate": "translate parent/checkpoint_last.pt -i corpus/test.en -o",
    "export": "export parent/checkpoint_last.pt --to ctranslate2 --out",
    "prepare": "prepare -s en -t toy --trainpref corpus/train --merges 9 --overwrite --destdir",
}


def read_directory(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_visible_files(directory):
    return {name: content for name, content in read_directory(directory).items() if "/." not in f"/{name}"}


def test_repeatedly_killed_training_ends_with_the_same_weights(parent, tmp_path):
    kill_count, rng = 20 if IS_THOROUGH else 4, random.Random(0)
    save_flags = "--save-interval-updates 2 --keep-interval-updates 2 --save-interval 1"
    command = format_train_command(
        f"{CHILD_FLAGS} {format_schedule_flags(7 * kill_count)} --dropout 0.1 --store-ema --cpu "
        f"{save_flags} --save-dir {tmp_path}"
    )
    run_successful_command(f"{command}/uninterrupted", parent)
    update_counts = []
    for index in range(kill_count):
        kill_during_save = partial(kill_at_file_change, rng.randrange(5) if index else 1, ["os.rename"])
        kill_during_training = partial(kill_after_update, rng.randrange(1, 6), rng.uniform(0, 0.03))
        result = run_command(
            f"{command}/killed", parent, inject_fault=kill_during_training if index % 2 else kill_during_save
        )
        assert result.exit_code == -signal.SIGKILL, result.log[-2000:]
        update_counts.append(max(get_update_count(read_state(path)) for path in tmp_path.glob("killed/*.pt")))
    assert update_counts == sorted(update_counts) and update_counts[-1] > update_counts[0]
    run_successful_command(f"{command}/killed", parent)
    for name in ("checkpoint_last.pt", "checkpoint_best.pt"):
        uninterrupted, killed = (read_state(tmp_path / directory / name) for directory in ("uninterrupted", "killed"))
        torch.testing.assert_close(killed["model"], uninterrupted["model"], atol=0, rtol=0)
        torch.testing.assert_close(killed["extra_state"]["ema"], uninterrupted["extra_state"]["ema"], atol=0, rtol=0)


def test_training_on_a_full_disk_keeps_the_last_checkpoint_and_resumes(parent, tmp_path):
    shutil.copy(parent / "parent/checkpoint_last.pt", tmp_path)
    command = format_train_command(
        f"--arch char_transformer_small {TINY_MODEL_FLAGS} {format_schedule_flags(121)} --save-dir {tmp_path}"
    )
    assert "Free disk space" in get_error_message(command, parent, inject_fault=partial(limit_file_size, 200_000))
    original = (parent / "parent/checkpoint_last.pt").read_bytes()
    assert set(filter(None, read_directory(tmp_path).values())) == {original}
    run_successful_command(command, parent)
    assert get_update_count(read_state(tmp_path / "checkpoint_last.pt")) == 121


def test_child_never_overwrites_a_parent_that_has_no_last_checkpoint(parent, tmp_path):
    model = shutil.copy(parent / "parent/checkpoint_last.pt", tmp_path / "checkpoint_best.pt")
    before = read_directory(tmp_path)
    command = format_train_command(
        f"{CHILD_FLAGS} --finetune-from-parent {model} {format_schedule_flags(1)} --save-dir {tmp_path}"
    )
    assert "Pass a new --save-dir" in get_error_message(command, parent)
    misspelled_command = format_train_command(
        f"--arch char_transformer_small {format_schedule_flags(1)} --save-dir {tmp_path} --restore-file lsat.pt"
    )
    assert "There is no lsat.pt to resume" in get_error_message(misspelled_command, parent)
    assert "replace the model" in get_error_message(f"charnmt {OUTPUT_COMMANDS['translate']} {model}", parent)
    assert read_directory(tmp_path) == before


def test_prepare_rejects_overwrite_of_directory_with_unknown_files(work_directory, tmp_path):
    shutil.copytree(work_directory / "data-bin", tmp_path / "data-bin")
    (tmp_path / "data-bin/my-model.bin").touch()
    assert "contains other files" in get_error_message(
        f"charnmt {OUTPUT_COMMANDS['prepare']} {tmp_path}/data-bin", work_directory
    )


def test_average_rejects_directory_with_two_runs(parent, tmp_path):
    for suffix in ("_a", "_b"):
        shutil.copy(parent / "parent/checkpoint_last.pt", tmp_path / f"checkpoint3{suffix}.pt")
    assert "different --checkpoint-suffix" in get_error_message("charnmt average . --out mean.pt", tmp_path)


def test_kill_during_data_bin_replacement_never_mixes_old_and_new_files(work_directory, tmp_path):
    command = f"charnmt {OUTPUT_COMMANDS['prepare']} {tmp_path}"
    run_successful_command(f"{command}/new", work_directory)
    old, new = read_directory(work_directory / "data-bin"), read_directory(tmp_path / "new")
    for step in count():
        shutil.rmtree(tmp_path / "replaced", ignore_errors=True)
        shutil.copytree(work_directory / "data-bin", tmp_path / "replaced")
        result = run_command(f"{command}/replaced", work_directory, inject_fault=partial(kill_at_file_change, step))
        if result.exit_code == 0:
            break
        remaining = read_visible_files(tmp_path / "replaced")
        assert remaining.items() <= old.items() or remaining.items() <= new.items()
        assert remaining == old or set(new.values()) <= set(read_directory(tmp_path / "replaced").values())
        if remaining not in (old, new):
            with pytest.raises(InputError, match="incomplete"):
                DataBin(tmp_path / "replaced")
        if IS_THOROUGH or step % 4 == 0:
            run_successful_command(f"{command}/replaced", work_directory)
            assert read_directory(tmp_path / "replaced") == new
    assert step > len(old) + len(new)


@pytest.mark.parametrize("name", OUTPUT_COMMANDS)
def test_failed_write_keeps_old_output_and_rerun_removes_temporary_files(parent, upstream_model, tmp_path, name):
    command = f"charnmt {OUTPUT_COMMANDS[name]} {tmp_path}/output"
    if name in ("import", "translate"):
        (tmp_path / "output").write_text("old")
    before = read_directory(tmp_path)
    assert "Cannot write" in get_error_message(command, parent, inject_fault=partial(limit_file_size, 500))
    assert read_directory(tmp_path) == before
    result = run_command(command, parent, inject_fault=partial(kill_at_file_change, 0, ["os.rename"]))
    assert result.exit_code == -signal.SIGKILL
    assert read_visible_files(tmp_path) == before != read_directory(tmp_path)
    run_successful_command(command, parent)
    assert read_visible_files(tmp_path) == read_directory(tmp_path) != before


@pytest.mark.parametrize(
    ("arguments", "unbuffered"),
    [
        ("--version", ""),
        ("stats data-bin", ""),
        ("stats data-bin", "1"),
        ("translate parent/checkpoint_last.pt -i corpus/test.en", ""),
    ],
)
def test_stdout_on_full_disk_gives_one_error(parent, arguments, unbuffered):
    command = [sys.executable, "-m", "charnmt_plugin", *arguments.split()]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with open("/dev/full", "w") as full_device:
        result = subprocess.run(command, cwd=parent, env=environment, stdout=full_device, stderr=subprocess.PIPE)
    (message,) = result.stderr.decode().splitlines()
    assert result.returncode == 1 and message.startswith("error: Cannot write") and "No space left" in message
