"""fairseq's main branch, emulated by applying its four differences to the installed 0.12.2 release."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import fairseq
import pytest
import torch
from helpers.commands import CommandResult
from helpers.toy_task import (
    COMMON_TRAINING_FLAGS,
    SMALL_ARCH_FLAGS,
    format_generate_command,
    format_train_command,
    read_text_lines,
)

from charnmt_plugin.checkpoints.format import read_state

APPENDED_SOURCE = {
    "data/data_utils.py": """
def batch_by_size(*args, required_batch_size_multiple=1, _release=batch_by_size, **kwargs):
    *batches, last = _release(*args, required_batch_size_multiple=required_batch_size_multiple, **kwargs)
    return batches if len(last) % required_batch_size_multiple else [*batches, last]
""",
    "distributed/utils.py": """
def infer_init_method(cfg, _release=infer_init_method):
    if cfg.distributed_world_size != 1:
        _release(cfg)
""",
    "modules/transformer_layer.py": """
def _initialize_without_duplicates(layer, *args, _release=TransformerEncoderLayerBase.__init__, **kwargs):
    _release(layer, *args, **kwargs)
    layer._parameters.clear()

TransformerEncoderLayerBase.__init__ = _initialize_without_duplicates
del TransformerEncoderLayerBase._load_from_state_dict
""",
}


class CreatesDirectoryWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.fixture(scope="module")
def run_on_main_branch(tmp_path_factory):
    release, package = Path(fairseq.__file__).parent, tmp_path_factory.mktemp("main_branch") / "fairseq"
    shutil.copytree(release, package, copy_function=os.symlink, ignore=shutil.ignore_patterns("examples"))
    sources = {name: (release / name).read_text("utf-8") + code for name, code in APPENDED_SOURCE.items()}
    safe_call = 'torch.load(f, map_location=torch.device("cpu")'
    sources["checkpoint_utils.py"] = (release / "checkpoint_utils.py").read_text("utf-8")
    assert safe_call in sources["checkpoint_utils.py"]
    sources["checkpoint_utils.py"] = sources["checkpoint_utils.py"].replace(
        safe_call, f"{safe_call}, weights_only=False"
    )
    for name, source in sources.items():
        (package / name).unlink()  # It is a link to the installed file.
        (package / name).write_text(source, "utf-8")

    def run_command(command, cwd, launcher=""):
        program, *arguments = command.split()
        module = program.replace("fairseq-", "fairseq_cli.")
        environment = os.environ | {"PYTHONPATH": str(package.parent), "CUDA_VISIBLE_DEVICES": ""}
        full_command = [sys.executable, *launcher.split(), "-m", module, *arguments]
        process = subprocess.run(full_command, cwd=cwd, env=environment, capture_output=True, text=True)
        return CommandResult(process.returncode, process.stdout, process.stderr)

    return run_command


def test_generate_keeps_the_last_batch(child, run_on_main_branch):
    result = run_on_main_branch(
        format_generate_command("--beam 1 --batch-size 14 --required-batch-size-multiple 7"), child
    )
    assert result.get_numbered_lines("S") == read_text_lines(child / "corpus/test.en"), result.log[-2000:]


def test_checkpoint_loading_executes_no_pickled_code(upstream_data, tmp_path, run_on_main_branch):
    torch.save({"model": CreatesDirectoryWhenUnpickled()}, tmp_path / "unsafe.pt")
    result = run_on_main_branch(f"fairseq-generate {upstream_data}/upstream/data-bin --path unsafe.pt", tmp_path)
    assert not (tmp_path / "unpickled").exists()
    assert "Weights only load failed" in result.stderr


@pytest.mark.xdist_group("ranks")
def test_torchrun_ranks_train_together_at_the_default_world_size(work_directory, tmp_path, run_on_main_branch):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    loopback = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    flags = f"{SMALL_ARCH_FLAGS} {COMMON_TRAINING_FLAGS} --optimizer adam --max-update 1 --save-dir {tmp_path}"
    result = run_on_main_branch(format_train_command(flags), work_directory, f"{torchrun} {loopback}")
    assert result.exit_code == 0, result.log[-2000:]
    assert read_state(tmp_path / "checkpoint_last.pt")["cfg"]["distributed_training"]["distributed_world_size"] == 2


def test_an_export_loads_without_the_duplicate_parameters(oracle, run_on_main_branch):
    command = "fairseq-interactive oracle --path oracle/model.pt -s en -t toy --beam 1 --input corpus/test.en"
    result = run_on_main_branch(f"{command} --buffer-size 40 --batch-size 40 --max-len-b 2", oracle)
    assert len(result.get_numbered_lines("H")) == 40, result.log[-2000:]
