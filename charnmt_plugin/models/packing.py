"""Packed batches: the tokens of all sentences, concatenated in one [rows, embed_dim] matrix.

Only attention depends on sentence boundaries, so only attention uses a padded layout.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from charnmt_plugin.tokenization.tokenizer import PAD

# oneDNN compiles and caches a kernel per matrix shape. Without rounding, that takes much of an update's time
# and fragments the heap. CUDA's attention kernels also need aligned lengths.
ROW_MULTIPLE, _LENGTH_MULTIPLE = 64, 16


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` without waiting for its queued kernels, which takes pinned memory. A CPU shares it."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class PackedLayout:
    """Maps each packed row to its batch index and position. Padding rows round the row count up to `ROW_MULTIPLE`.

    The host computes every shape from its own copy of the lengths, so no method synchronizes with the device.
    """

    host_token_ids: np.ndarray  # [rows]. Only `from_padded` sets it.

    def __init__(self, host_lengths: np.ndarray, device: torch.device) -> None:
        self.host_lengths = host_lengths
        self.host_starts = starts = host_lengths.cumsum() - host_lengths
        self.token_count = int(host_lengths.sum())
        # A padding row repeats the first token. Nothing reads it, so its gradient is zero.
        batch_indices, positions = np.zeros((2, _round_up(self.token_count, ROW_MULTIPLE)), np.int64)
        batch_indices[: self.token_count] = np.arange(len(starts)).repeat(host_lengths)
        positions[: self.token_count] = np.arange(self.token_count) - starts.repeat(host_lengths)
        fields = batch_indices, positions, starts, host_lengths
        on_device = copy_to_device(np.concatenate(fields), device).split([len(field) for field in fields])
        self.batch_indices, self.positions, self.starts, self.lengths = on_device
        self._gather_indices: dict[int, tuple[_GatherIndices, _GatherIndices]] = {}

    @classmethod
    def from_padded(cls, padded: Tensor, device: torch.device | None = None) -> tuple[Tensor, "PackedLayout"]:
        """Return the packed token IDs and the layout of a left- or right-padded [batch_size, length] batch.

        Both are on `device`, by default that of `padded`. It costs one synchronization unless `padded` is on the host.
        """
        host_padded = padded.cpu().numpy()
        is_token = host_padded != PAD
        layout, token_ids = cls(is_token.sum(1), device or padded.device), host_padded[is_token]
        layout.host_token_ids = np.append(token_ids, token_ids[:1].repeat(len(layout.positions) - len(token_ids)))
        return copy_to_device(layout.host_token_ids, layout.positions.device), layout

    @cached_property
    def mask(self) -> Tensor:
        """The [batch_size, length] non-padding mask of the right-padded batch."""
        max_length = _round_up(int(self.host_lengths.max()), _LENGTH_MULTIPLE)
        return torch.arange(max_length, device=self.lengths.device) < self.lengths[:, None]

    def pad_rows(self, packed: Tensor, max_length: int) -> Tensor:
        """Return [batch_size, max_length, embed_dim], with zeros for padding, without a device synchronization."""
        padded = packed.new_zeros(len(self.lengths) * max_length, packed.shape[1])
        destinations = torch.add(self.positions, self.batch_indices, alpha=max_length)[: self.token_count]
        return padded.index_copy_(0, destinations, packed[: self.token_count]).unflatten(0, (-1, max_length))

    def split_heads(self, packed: Tensor, num_heads: int) -> Tensor:
        """Convert [rows, num_heads × head_dim] to [num_heads, batch_size, length, head_dim], padded with zeros."""
        rows = packed.reshape(-1, packed.shape[1] // num_heads)
        return _PermuteRows.apply(rows, *self._get_gather_indices(num_heads)).view(num_heads, *self.mask.shape, -1)

    def merge_heads(self, padded: Tensor) -> Tensor:
        """Invert `split_heads`."""
        rows = padded.reshape(-1, padded.shape[-1])
        return _PermuteRows.apply(rows, *self._get_gather_indices(len(padded))[::-1]).view(len(self.positions), -1)

    def _get_gather_indices(self, num_heads: int) -> tuple["_GatherIndices", "_GatherIndices"]:
        """Return the indices from the packed to the padded layout, and those of the inverse."""
        if num_heads not in self._gather_indices:
            counts = num_heads, self.mask.shape[1], len(self.positions)
            head_indices, positions, row_indices = (torch.arange(count, device=self.mask.device) for count in counts)
            head_offsets = head_indices * self.mask.numel()
            slot_to_row = (self.starts[:, None] + positions).flatten().clamp(max=len(row_indices) - 1)
            row_to_slot = self.batch_indices * len(positions) + self.positions
            host_padding_slots = np.flatnonzero(np.arange(len(positions)) >= self.host_lengths[:, None])
            padding_slots = copy_to_device(host_padding_slots, self.mask.device)
            padding_rows = row_indices[self.token_count :]
            self._gather_indices[num_heads] = (
                _GatherIndices(slot_to_row * num_heads + head_indices[:, None], padding_slots + head_offsets[:, None]),
                _GatherIndices(row_to_slot[:, None] + head_offsets, padding_rows[:, None] * num_heads + head_indices),
            )
        return self._gather_indices[num_heads]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class _GatherIndices:
    """Selects the rows at `source_indices`, then zeroes the output rows at `padding_indices`."""

    def __init__(self, source_indices: Tensor, padding_indices: Tensor) -> None:
        self._source_indices = source_indices.flatten()
        self._padding_indices = padding_indices.flatten()

    def __call__(self, rows: Tensor) -> Tensor:
        return rows.contiguous().index_select(0, self._source_indices).index_fill_(0, self._padding_indices, 0)


class _PermuteRows(torch.autograd.Function):
    """Gathers rows. Each has one destination, so the backward pass is a gather, not autograd's slower scatter-add."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, forward_indices: _GatherIndices, backward_indices: _GatherIndices
    ) -> Tensor:
        context.backward_indices = backward_indices
        return forward_indices(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.backward_indices(gradient), None, None


def pad_batch(sequences: list[np.ndarray]) -> Tensor:
    """Return the token IDs as [batch_size, max_length], padded on the right."""
    lengths = np.fromiter(map(len, sequences), np.int64)
    padded = np.full((len(sequences), lengths.max()), PAD)
    padded[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(sequences)
    return torch.from_numpy(padded)
