"""fairseq datasets that read a data-bin at the task's merge counts."""

import itertools
import logging
from functools import cached_property
from typing import Any

import numpy as np
import torch
from fairseq.data import ConcatDataset, LanguagePairDataset
from torch import Tensor

from charnmt_plugin.data.augmentation.augmenter import Augmenter, PackedLines
from charnmt_plugin.data.data_bin import DataBin, count_characters_per_line
from charnmt_plugin.data.indexed_dataset import MMapIndexedDataset
from charnmt_plugin.errors import InputError
from charnmt_plugin.tokenization.tokenizer import EOS, PAD, UNK
from charnmt_plugin.tokenization.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

Sample = dict[str, Any]  # A fairseq batch: `id`, `net_input`, `target`, `ntokens` and so on.


class MonolingualDataset(torch.utils.data.Dataset):
    """One language of one split. Stored tokens are split to the merge count as each line is read."""

    def __init__(self, lines: MMapIndexedDataset, vocabulary: Vocabulary) -> None:
        self.lines = lines
        self._split_table = vocabulary.split_table
        self.sizes = lines.sum_per_line(self._split_table.sizes)
        self.character_counts = count_characters_per_line(lines, vocabulary)
        if unknown_count := lines.count_ids(len(vocabulary.tokenizer.data_bin_tokens))[UNK]:
            logger.warning(
                f"{lines.prefix} has {unknown_count:,} <unk>s. Their text is not in the data-bin, so they remain."
            )

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Tensor:
        return torch.from_numpy(self._split_table(self.lines[index]))


class ConcatMonolingualDataset(ConcatDataset):
    """One language of a split such as `train`, and with `combine` also `train1`, `train2` and so on."""

    def __init__(
        self, data_bin: DataBin, split: str, language: str, vocabulary: Vocabulary, *, combine: bool, upsample: int
    ) -> None:
        additional_parts = (data_bin.find_split(f"{split}{index}", language) for index in itertools.count(1))
        parts = [
            data_bin.open_split(split, language),
            *(itertools.takewhile(bool, additional_parts) if combine else ()),
        ]
        datasets = [MonolingualDataset(lines, vocabulary) for lines in parts if lines]
        repeats = [max(upsample, 1) if len(datasets) > 1 else 1, *[1] * (len(datasets) - 1)]
        super().__init__(datasets, repeats)
        self.character_counts = np.concatenate(
            [np.tile(dataset.character_counts, count) for dataset, count in zip(datasets, repeats, strict=True)]
        )
        self._split_table = vocabulary.split_table

    def read_lines(self, indices: list[int]) -> PackedLines:
        """Return the concatenated token IDs of the lines at `indices`, and their lengths."""
        locations = map(self._get_dataset_and_sample_index, indices)
        tokens = self._split_table(
            np.concatenate([self.datasets[dataset_index].lines[line_index] for dataset_index, line_index in locations])
        )
        return tokens, self._all_sizes[indices]

    @cached_property
    def _all_sizes(self) -> np.ndarray:
        return self.sizes  # fairseq concatenates them on every access.


def _pad_packed_batch(tokens: np.ndarray, sizes: np.ndarray, length_multiple: int, *, left_pad: bool) -> np.ndarray:
    """Arrange concatenated lines as a [batch_size, length] array, with `length` a multiple of `length_multiple`."""
    non_padding_mask = np.arange(-(-sizes.max() // length_multiple) * length_multiple) < sizes[:, None]
    batch = np.full(non_padding_mask.shape, PAD)
    batch[non_padding_mask[:, ::-1] if left_pad else non_padding_mask] = tokens
    return batch


class TrainingDataset(LanguagePairDataset):
    """Excludes blank and over-long pairs. Length is in characters, so every merge count gets the same pairs."""

    augmenter: Augmenter | None = None
    _epoch = 1

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def filter_pairs(self, max_lengths: tuple[int, int]) -> np.ndarray:
        """Exclude pairs that are blank or exceed the source and target `max_lengths`. Return a mask of the rest."""
        source, target = self.src.character_counts, self.tgt.character_counts
        is_blank = (source == 0) | (target == 0)
        is_too_long = ~is_blank & ((source > max_lengths[0]) | (target > max_lengths[1]))
        self._is_usable = ~(is_blank | is_too_long)
        summary = f"excluded {is_blank.sum():,} blank and {is_too_long.sum():,} over {min(max_lengths):,} characters"
        if not self._is_usable.any():
            raise InputError(f"No training pair is usable: {summary}. Increase --max-source/target-positions.")
        logger.info(f"Training on {self._is_usable.sum():,} pairs; {summary}.")
        return self._is_usable

    def ordered_indices(self) -> np.ndarray:
        indices = super().ordered_indices()
        return indices[self._is_usable[indices]]

    def __getitem__(self, index: int) -> int:
        """Return `index` for `collater`, which reads a whole batch. Reading by line takes as long as a GPU's update."""
        return index

    def collater(self, indices: list[int]) -> Sample:
        if not indices:
            return {}
        (tokens, sizes), (target_tokens, target_sizes) = self._read_pairs(indices)
        source = _pad_packed_batch(tokens, sizes, self.pad_to_multiple, left_pad=self.left_pad_source)
        target = _pad_packed_batch(target_tokens, target_sizes, self.pad_to_multiple, left_pad=False)
        prev_output_tokens = np.where(target == PAD, PAD, np.roll(target, 1, axis=1))
        prev_output_tokens[:, 0] = EOS
        inputs = {"src_tokens": source, "src_lengths": sizes, "prev_output_tokens": prev_output_tokens}
        return {
            "id": torch.from_numpy(np.array(indices)),
            "nsentences": len(indices),
            "ntokens": len(target_tokens),
            "net_input": {
                **{name: torch.from_numpy(array) for name, array in inputs.items()},
                "host_tokens": (source, prev_output_tokens),  # fairseq moves only tensors to the GPU.
            },
            "target": torch.from_numpy(target),
        }

    def _read_pairs(self, indices: list[int]) -> tuple[PackedLines, PackedLines]:
        source, target = self.src.read_lines(indices), self.tgt.read_lines(indices)
        if self.augmenter is None:
            return source, target
        # Seeded by the batch alone, so that a resumed run and any worker sample the same augmentation.
        return self.augmenter.augment_batch(source, target, (self._epoch, indices[0]))


class EvaluationDataset(LanguagePairDataset):
    """Keeps every line. One that is longer than a whole batch gets a batch of its own."""

    def filter_indices_by_size(self, indices: np.ndarray, max_sizes: object) -> tuple[np.ndarray, list[int]]:
        return indices, []

    def batch_by_size(
        self, indices: np.ndarray, max_tokens: int | None = None, **limits: int | None
    ) -> list[np.ndarray]:
        is_within_limit = self.num_tokens_vec(indices) <= (max_tokens or np.inf)
        short_indices, long_indices = indices[is_within_limit], indices[~is_within_limit]
        batches = super().batch_by_size(short_indices, max_tokens=max_tokens, **limits) if len(short_indices) else []
        return [*batches, *long_indices[:, None]]


def mask_batch_rows(sample: Sample, rows: list[int]) -> Sample:
    """Return `sample` with the pairs at `rows` replaced by padding, which adds nothing to the loss."""

    def mask_rows(tokens: Tensor, first_token: int) -> Tensor:
        tokens = tokens.clone()
        tokens[rows] = PAD
        tokens[rows, 0] = first_token
        return tokens

    inputs = sample["net_input"]
    source, prev_output_tokens = mask_rows(inputs["src_tokens"], EOS), mask_rows(inputs["prev_output_tokens"], EOS)
    target_length = int((prev_output_tokens != PAD).sum(1).max())
    target = mask_rows(sample["target"], PAD)[:, :target_length].contiguous()
    inputs = {**inputs, "src_tokens": source, "prev_output_tokens": prev_output_tokens[:, :target_length]}
    return {**sample, "net_input": inputs, "target": target, "ntokens": int((target != PAD).sum())}
