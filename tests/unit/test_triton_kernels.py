"""The Triton kernels against torch's operators, their compilation for a GPU, and Triton's requirements."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.toy_task import KERNEL_DEVICE
from triton import knobs

from charnmt_plugin.backends.cuda import add_norm, support
from charnmt_plugin.backends.cuda.candidates import select_candidates
from charnmt_plugin.backends.cuda.triton_setup import configure_triton
from charnmt_plugin.tokenization.tokenizer import EOS


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("dropout_rate", [0.0, 0.3])
def test_add_and_normalize_matches_torch_forward_and_backward(pre_norm, dropout_rate, monkeypatch):
    monkeypatch.setattr(add_norm, "_MAX_BACKWARD_PROGRAMS", 2)  # So that a program accumulates several tiles.
    torch.manual_seed(0)
    norm = torch.nn.LayerNorm(72, device=KERNEL_DEVICE)
    for parameter in norm.parameters():
        parameter.data.normal_()
    residual, update = (torch.randn(75, 72, device=KERNEL_DEVICE, requires_grad=True) for _ in range(2))
    bias = torch.randn(72, device=KERNEL_DEVICE, requires_grad=True)

    def run_kernel(pre_norm):
        torch.manual_seed(1)
        return add_norm.add_and_normalize(residual, update, bias, norm, dropout_rate, pre_norm=pre_norm)

    is_kept = run_kernel(pre_norm=True)[0] != residual
    assert is_kept.float().mean().item() == pytest.approx(1 - dropout_rate, abs=0.02)
    if dropout_rate:
        assert (len(is_kept.unique(dim=0)), is_kept.unique(dim=1).shape[1]) == is_kept.shape
    summed = residual + (update + bias) * is_kept / (1 - dropout_rate)
    actual, expected = run_kernel(pre_norm), (summed if pre_norm else norm(summed), norm(summed))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)

    leaves, output_gradients = (
        [residual, update, bias, *norm.parameters()],
        [torch.randn_like(output) for output in actual],
    )
    gradients = (torch.autograd.grad(outputs, leaves, output_gradients) for outputs in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("vocab_size", "beam_size"), [(7, 12), (300, 1), (9_000, 5)])
def test_select_candidates_returns_eos_and_the_best_other_tokens(vocab_size, beam_size):
    torch.manual_seed(0)
    logits = (3 * torch.randn(3, vocab_size)).round()  # With many ties.
    logits[0, EOS] = 20
    penalties = torch.zeros(vocab_size)
    penalties[[0, 1]], penalties[3] = torch.inf, 1
    scores, token_ids = select_candidates(logits.to(KERNEL_DEVICE), penalties.to(KERNEL_DEVICE), beam_size)

    log_probabilities = (logits.log_softmax(1) - penalties).numpy()
    allowed_token_ids = [token_id for token_id in range(vocab_size) if token_id not in (0, 1, EOS)]
    for row, row_logits in enumerate((logits - penalties).tolist()):
        expected = [EOS, *sorted(allowed_token_ids, key=lambda token_id: -row_logits[token_id])[:beam_size]]
        assert token_ids[row, : len(expected)].tolist() == expected
        assert scores[row, : len(expected)] == pytest.approx(log_probabilities[row, expected], abs=1e-5)
        assert np.isneginf(scores[row, len(expected) :]).all()


def test_kernels_compile_for_sm_90_without_a_writable_cache_directory(tmp_path):
    (tmp_path / "home").touch()  # Unlike permission bits, a file blocks directory creation for root too.
    (tmp_path / "temporary").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    environment |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "temporary")}
    command = [sys.executable, "-m", "helpers.compile_triton_kernels"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    expected = [
        *["_compute_forward", "_compute_backward", "_compute_attention"] * 2,
        "_extend_slot_table",
        "_select_candidates",
    ]
    assert sorted(process.stdout.split()) == sorted(expected)
    assert process.stderr.count("Set TRITON_CACHE_DIR") == 1
    assert not list((tmp_path / "temporary").glob("charnmt-triton-*"))


def test_only_the_first_compilation_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(knobs.compilation, "listener", None)
    configure_triton.__wrapped__()
    assert Path(knobs.cache.dir) == tmp_path / "cache"
    for cache_hit, expected_count in ((True, 0), (False, 1), (False, 1)):
        if listener := knobs.compilation.listener:
            listener(src=None, metadata={}, metadata_group={}, times=None, cache_hit=cache_hit)
        assert caplog.text.count("Compiling the GPU kernels") == expected_count


@pytest.mark.parametrize(("has_compiler", "has_headers"), [(True, True), (True, False), (False, True)])
def test_triton_requires_a_c_compiler_and_python_headers(has_compiler, has_headers, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(shutil, "which", lambda name: name if has_compiler else None)
    monkeypatch.setattr(sysconfig, "get_path", lambda *args: str(tmp_path))
    if has_headers:
        (tmp_path / "Python.h").touch()
    assert support.has_triton.__wrapped__(torch.device("cuda")) == (has_compiler and has_headers)
