"""The bridge's import hook, its effect on upstream jobs, and the command-line behavior that it adds."""

import copy
import logging
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from fairseq import checkpoint_utils
from helpers.commands import TASK_FLAGS, get_error_message, run_successful_command
from helpers.toy_task import (
    COMMON_TRAINING_FLAGS,
    NO_OP_UPDATE_FLAGS,
    SMALL_ARCH_FLAGS,
    TINY_MODEL_FLAGS,
    format_generate_command,
    format_train_command,
    read_text_lines,
)
from omegaconf import OmegaConf

import charnmt_plugin
from charnmt_plugin.fairseq_adapters.config import BpeTruncationConfig, MuonConfig
from charnmt_plugin.fairseq_adapters.lr_scheduler import LinearInTimeConfig
from charnmt_plugin.models.config import ModelConfig

# This dataset requires forked workers, since a lambda cannot be pickled.
THIRD_PARTY_PLUGIN = """
from fairseq.tasks import register_task, translation

@register_task("third_party", dataclass=translation.TranslationConfig)
class ThirdPartyTask(translation.TranslationTask):
    def load_dataset(self, split, **options):
        super().load_dataset(split, **options)
        collater = self.datasets[split].collater
        self.datasets[split].collater = lambda samples: print("the worker ran", flush=True) or collater(samples)
"""


def test_installed_script_finds_plugin_from_any_directory(work_directory, tmp_path):
    script = Path(sys.executable).with_name("fairseq-train")
    flags = f"--arch char_transformer_small {TINY_MODEL_FLAGS} --optimizer adam --max-tokens 500 --max-update 1"
    arguments = format_train_command(f"{flags} --distributed-world-size 1", work_directory / "data-bin").split()[1:]
    subprocess.run([script, *arguments], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "checkpoints/checkpoint_last.pt").exists()


def test_a_user_dir_path_must_be_the_installed_plugin(tmp_path):
    for name in ("charnmt_plugin", "other/charnmt_plugin"):
        (tmp_path / name).mkdir(parents=True)
    command = "fairseq-train --help --user-dir"
    assert "does not exist" in get_error_message(f"{command} missing/charnmt_plugin", tmp_path)
    assert f"PYTHONPATH={tmp_path}/other" in get_error_message(f"{command} other/charnmt_plugin/", tmp_path)
    for user_dir in ("charnmt_plugin", Path(charnmt_plugin.__file__).parent):
        assert "bpe_truncation" in get_error_message(f"fairseq-train --user-dir {user_dir} --task unknown", tmp_path)


def test_the_bridge_imports_nothing_until_fairseq_is_imported():
    result = subprocess.run([sys.executable, "-c", "import sys; print(*sys.modules)"], capture_output=True, text=True)
    assert [name for name in result.stdout.split() if name.startswith(("charnmt", "torch"))] == ["charnmt_bridge"]


@pytest.mark.parametrize("flags", ["--user-dir charnmt_plugin --help", f"{TASK_FLAGS} -h"])
def test_training_help_lists_all_plugin_flags(tmp_path, flags):
    help_text = run_successful_command(f"fairseq-train {flags}", tmp_path).stdout
    config_classes = BpeTruncationConfig, ModelConfig, MuonConfig, LinearInTimeConfig
    names = {field.name for config in config_classes for field in fields(config) if "help" in field.metadata}
    assert {"merges", "conv_filters", "muon_momentum", "warmup_updates"} <= names
    expected = {name.replace("_", "-") for name in names - {"data"}}
    assert expected <= set(re.findall(r"(?:^  |, )--([\w-]+)", help_text, re.M))


needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def redirect_output_to_full_disk():
    # The real commands log to standard output, but the fork server has configured logging before they can.
    logging.basicConfig(stream=sys.stdout, level=logging.INFO, force=True)
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


@needs_dev_full
@pytest.mark.parametrize(
    "command",
    [
        format_generate_command(""),
        f"fairseq-interactive data-bin {TASK_FLAGS} --path child/checkpoint_last.pt --input corpus/test.en",
        f"fairseq-validate data-bin {TASK_FLAGS} --path child/checkpoint_last.pt --max-tokens 600",
        format_train_command(f"{SMALL_ARCH_FLAGS} {NO_OP_UPDATE_FLAGS} --no-save"),
        format_train_command(f"{SMALL_ARCH_FLAGS} {COMMON_TRAINING_FLAGS} --optimizer adam --max-update 1 --no-save"),
    ],
    ids=["generate", "interactive", "validate", "train", "train-with-default-lr"],
)
def test_stdout_on_full_disk_gives_one_error(child, command):
    assert "No space left on device" in get_error_message(command, child, inject_fault=redirect_output_to_full_disk)


@needs_dev_full
@pytest.mark.xdist_group("ranks")
def test_stdout_on_full_disk_gives_one_error_with_spawned_ranks(work_directory):
    flags = f"{SMALL_ARCH_FLAGS} {NO_OP_UPDATE_FLAGS} --no-save --cpu --distributed-world-size 2"
    command = [Path(sys.executable).with_name("fairseq-train"), *format_train_command(flags).split()[1:]]
    with open("/dev/full", "w") as output:
        result = subprocess.run(command, cwd=work_directory, stdout=output, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr and result.stderr.count("No space left on device") == 1, result.stderr


def test_upstream_post_norm_model_generates_from_padded_batches_without_plugin(upstream_model):
    result = run_successful_command(
        "fairseq-generate upstream/data-bin --path upstream/model/checkpoint_last.pt --remove-bpe", upstream_model
    )
    references = read_text_lines(upstream_model / "corpus/test.toy")
    assert sum(map(str.__eq__, result.get_numbered_lines("D"), references)) >= 36


def test_upstream_job_runs_with_third_party_plugin_optional_flags_workers_and_buckets(upstream_model, tmp_path):
    (tmp_path / "third_party").mkdir()
    (tmp_path / "third_party/__init__.py").write_text(THIRD_PARTY_PLUGIN)
    flags = (
        f"--arch transformer {TINY_MODEL_FLAGS} --optimizer adam --batch-size 8 --max-update 1 {COMMON_TRAINING_FLAGS}"
    )
    command = (
        f"-m fairseq_cli.train {upstream_model}/upstream/data-bin --user-dir third_party --task third_party {flags}"
    )
    arguments = [*command.split(), "--num-workers", "1", "--num-batch-buckets", "2", "--disable-validation"]
    result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert "the worker ran" in result.stdout, result.stderr
    assert (tmp_path / "checkpoints/checkpoint_last.pt").exists()


def test_config_copy_shares_no_flags_or_cache_with_original():
    original = OmegaConf.create({"group": {"lr": 1}})
    OmegaConf.get_cache(original)["resolver"]["key"] = 1
    copied = copy.deepcopy(original)
    assert (copied._metadata, copied.group._metadata) == (original._metadata, original.group._metadata)
    OmegaConf.set_readonly(copied.group, True)
    OmegaConf.get_cache(copied)["resolver"]["key"] = OmegaConf.get_cache(copied.group)["resolver"]["key"] = 2
    original.group.lr = 2
    assert (OmegaConf.get_cache(original), OmegaConf.get_cache(original.group)) == ({"resolver": {"key": 1}}, {})


def test_fairseq_rejects_checkpoint_that_would_run_code(tmp_path):
    torch.save({"model": os.getcwd}, tmp_path / "unsafe.pt")
    with pytest.raises(Exception, match="Weights only load failed"):
        checkpoint_utils.load_checkpoint_to_cpu(str(tmp_path / "unsafe.pt"))
