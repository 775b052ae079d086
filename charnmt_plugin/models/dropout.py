"""Dropout with fast mask generation on CPUs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_INT16_RANGE = 2**16


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.is_retained = False  # fairseq-generate --retain-dropout

    @property
    def active_rate(self) -> float:
        return self.rate if self.training or self.is_retained else 0.0

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.active_rate or inputs.is_cuda:
            return functional.dropout(inputs, self.active_rate, training=bool(self.active_rate))
        # torch's CPU dropout samples a float64 per element. Here one random int64 covers four elements.
        random_bits = torch.empty(-(-inputs.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        samples = random_bits.view(torch.int16)[: inputs.numel()].view(inputs.shape)
        threshold = int(self.rate * _INT16_RANGE) - _INT16_RANGE // 2
        keep_mask = torch.ge(samples, threshold, out=inputs.new_empty(inputs.shape))
        return inputs * keep_mask.mul_(1 / (1 - self.rate))
