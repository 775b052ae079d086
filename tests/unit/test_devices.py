"""A GPU that torch's build cannot run is an error, unless the CPU was requested. The GPUs here are test doubles."""

import ctypes
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers.commands import TASK_FLAGS, get_error_message, run_command
from helpers.paths import TESTS_DIRECTORY
from helpers.toy_task import TINY_MODEL_FLAGS, format_generate_command, format_schedule_flags, format_train_command

import charnmt_plugin
from charnmt_plugin.devices import select_device, validate_gpu
from charnmt_plugin.errors import InputError

FROZEN_MODEL = TESTS_DIRECTORY / "format_2" / "model.pt"
TRAIN_COMMAND = format_train_command(
    f"--arch char_transformer_small {TINY_MODEL_FLAGS} {format_schedule_flags(1)} --no-save"
)


def install_mock_gpu(capability, set_attribute=setattr):
    """Simulate one GPU. With `capability` None, NVML lists it but CUDA initialization fails, as with an old driver."""

    def initialize():
        if capability is None:
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    set_attribute(torch.cuda, "init", initialize)
    set_attribute(torch.cuda, "device_count", lambda: 1)
    set_attribute(torch.cuda, "is_available", lambda: capability is not None)
    set_attribute(torch.cuda, "get_device_name", lambda index: "Test GPU")
    set_attribute(torch.cuda, "get_device_capability", lambda index: capability)
    set_attribute(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "compute_120"])


@pytest.mark.parametrize(
    ("capability", "message"),
    [(None, "driver on your system is too old"), ((7, 0), "sm_70"), ((8, 0), "sm_80"), ((11, 0), "sm_110")],
)
def test_load_reports_an_unusable_gpu_and_accepts_an_explicit_cpu(monkeypatch, capability, message):
    install_mock_gpu(capability, monkeypatch.setattr)
    for device in (None, "cuda:0"):
        with pytest.raises(InputError, match=f'{message}.*device="cpu"'):
            charnmt_plugin.load(FROZEN_MODEL, device=device)
    assert charnmt_plugin.load(FROZEN_MODEL, device="cpu").source_lang == "en"


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (13, 0)])
def test_gpu_with_compatible_machine_code_or_ptx_is_accepted(monkeypatch, capability):
    install_mock_gpu(capability, monkeypatch.setattr)
    validate_gpu(0, "--cpu")


@pytest.mark.parametrize(
    ("command", "cpu_option"),
    [
        ("charnmt translate parent/checkpoint_last.pt -i corpus/test.en", "--device cpu"),
        (TRAIN_COMMAND, "--cpu"),
        (format_generate_command("--beam 1", model="parent"), "--cpu"),
        (f"fairseq-validate data-bin {TASK_FLAGS} --path parent/checkpoint_last.pt --max-tokens 600", "--cpu"),
    ],
)
def test_command_rejects_an_old_driver_and_runs_with_the_suggested_option(parent, command, cpu_option):
    install_old_driver = partial(install_mock_gpu, None)
    message = get_error_message(command, parent, inject_fault=install_old_driver)
    assert "too old" in message and cpu_option in message
    result = run_command(f"{command} {cpu_option}", parent, inject_fault=install_old_driver)
    assert result.exit_code == 0, result.log[-2000:]


@pytest.mark.parametrize(
    ("cuda_version", "hip_version", "driver_status", "asks_torch"),
    [
        ("13.0", None, 0, True),
        ("13.0", None, 803, True),  # A driver mismatch, which must not become a silent CPU run.
        ("13.0", None, 100, False),  # No GPU is visible.
        ("13.0", None, None, False),  # No driver is installed.
        (None, None, 0, False),
        (None, "7.0", None, True),
    ],
)
def test_default_device_imports_torch_only_if_it_may_find_a_gpu(
    monkeypatch, tmp_path, cuda_version, hip_version, driver_status, asks_torch
):
    def load_driver(name):
        if driver_status is None:
            raise OSError(f"{name}: cannot open shared object file")
        return SimpleNamespace(cuInit=lambda flags: driver_status)

    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError('the mock torch was imported')")
    (tmp_path / "torch/version.py").write_text(f"cuda, hip = {cuda_version!r}, {hip_version!r}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setattr(ctypes, "CDLL", load_driver)
    with pytest.raises(ImportError, match="mock torch") if asks_torch else nullcontext():
        assert select_device(None) == "cpu"
    assert select_device("cpu") == "cpu"
