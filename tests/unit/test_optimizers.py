"""The fused parameter updates and Muon's fp32 mode, against upstream fairseq and torch."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from fairseq.optim.adam import Adam
from fairseq.utils import clip_grad_norm_

from charnmt_plugin.training import fused_updates
from charnmt_plugin.training.muon import Float32NewtonSchulzMode


def test_fused_adam_and_clipping_match_upstream():
    device = "cuda" if torch.cuda.is_available() else "cpu"  # fairseq's clipping uses the GPU if there is one.
    actual, expected = (
        [torch.ones(size, requires_grad=True, device=device) for size in ((3, 5), 7, 2)] for _ in range(2)
    )
    fused_adam, upstream_adam = (
        Adam(parameters, lr=0.1, eps=0.01, weight_decay=0.1) for parameters in (actual, expected)
    )
    for update in range(4):
        for parameter, reference in list(zip(actual, expected, strict=True))[: 2 + update % 2]:  # The last skips steps.
            parameter.grad = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(update)).to(device)
            reference.grad = parameter.grad.clone()
        torch.testing.assert_close(fused_updates.clip_grad_norm(actual, 4.0), clip_grad_norm_(expected, 4.0))
        fused_updates.step_adam(fused_adam)
        upstream_adam.step()
        torch.testing.assert_close((actual, fused_adam.state_dict()), (expected, upstream_adam.state_dict()))
        for optimizer in (fused_adam, upstream_adam):
            optimizer.zero_grad()


def test_a_small_factor_does_not_round_half_precision_gradients_to_zero():
    weight = torch.zeros(3, dtype=torch.float16, requires_grad=True)
    weight.grad = torch.full_like(weight, 2**15)
    fused_updates.multiply_grads(SimpleNamespace(params=[weight]), 2**-26)
    assert weight.grad.tolist() == [2**-11] * 3


def test_muon_update_in_fp32_matches_bf16():
    updates = []
    for mode in (nullcontext(), Float32NewtonSchulzMode()):
        weight = torch.zeros(16, 32, requires_grad=True)
        weight.grad = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))
        with mode:
            torch.optim.Muon([weight], lr=1.0).step()
        updates.append(weight.detach())
    torch.testing.assert_close(*updates, atol=0.03, rtol=0)
    assert not torch.equal(updates[1], updates[1].bfloat16().float())
