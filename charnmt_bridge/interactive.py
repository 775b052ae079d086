"""Patches to fairseq-interactive. Only charnmt's task applies them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from fairseq.tasks import FairseqTask
from omegaconf import DictConfig

from charnmt_bridge.command_line import get_command_module

INTERACTIVE_BATCH_KEY = "interactive_batch"  # The key under which a sample carries its `InteractiveBatch`.


class InteractiveBatch(NamedTuple):
    """The source text of a batch, of which fairseq-interactive passes only the token IDs to the task."""

    lines: list[str]
    line_numbers: list[int]  # In the whole input, counted from 1.
    tokenize: Callable[[str], str]  # Applies --tokenizer.


def patch_interactive_input(
    read_buffers: Callable[[str, int], Iterable[list[str]]], on_batch: Callable[[InteractiveBatch], None]
) -> None:
    """Read the input with `read_buffers(path, buffer_size)`, and call `on_batch` before each batch is translated.

    fairseq's own reader splits lines at a lone CR, crashes on invalid UTF-8, and blocks until a buffer is full.
    """
    if not (interactive := get_command_module("interactive")):
        return
    make_batches = interactive.make_batches
    first_line_number = 1

    def read_and_flush(path: str, buffer_size: int) -> Iterator[list[str]]:
        nonlocal first_line_number
        for lines in read_buffers(path, buffer_size):
            yield lines
            first_line_number += len(lines)
            sys.stdout.flush()  # The writer may wait for these translations before it sends more lines.

    def make_observed_batches(
        lines: list[str], cfg: DictConfig, task: FairseqTask, max_positions: object, encode: Callable[[str], str]
    ) -> Iterator[object]:
        for batch in make_batches(lines, cfg, task, max_positions, encode):
            indices = batch.ids.tolist()
            line_numbers = [first_line_number + index for index in indices]
            on_batch(InteractiveBatch([lines[index] for index in indices], line_numbers, encode))
            yield batch

    vars(interactive).update(buffered_read=read_and_flush, make_batches=make_observed_batches)
