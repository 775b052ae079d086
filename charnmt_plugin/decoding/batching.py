"""Dividing sources into batches, and running the batches within the available memory."""

import logging
import math
from collections.abc import Callable, Iterator

import numpy as np

from charnmt_plugin.backends.interface import BatchLimits

logger = logging.getLogger(__name__)

_MAX_BATCHES_PER_QUEUE = 16


class SourceTooLargeError(Exception):
    """Decoding ran out of memory with only the source at `source_index` in the batch."""

    def __init__(self, source_index: int) -> None:
        self.source_index = source_index


def get_max_batch_size(max_length: int, beam_size: int, limits: BatchLimits) -> int:
    return max(min(limits.max_hypotheses, limits.max_slots // max_length) // beam_size, 1)


def sort_sources(sources: list[np.ndarray], max_lengths: np.ndarray) -> list[int]:
    """Return the indices of the sources that have more than EOS, by descending `max_lengths`."""
    return [index for index in np.argsort(-max_lengths, kind="stable").tolist() if len(sources[index]) > 1]


def make_batches(
    sorted_indices: list[int], max_lengths: np.ndarray, beam_size: int, thread_count: int, limits: BatchLimits
) -> Iterator[list[int]]:
    """Split `sorted_indices` into batches. Each round of `thread_count` has equal sizes, so threads finish together."""
    start = 0
    while start < len(sorted_indices):
        max_batch_size = get_max_batch_size(int(max_lengths[sorted_indices[start]]), beam_size, limits)
        remaining_count = len(sorted_indices) - start
        round_count = math.ceil(remaining_count / (max_batch_size * thread_count))
        batch_size = math.ceil(remaining_count / (round_count * thread_count))
        for _ in range(thread_count):
            if start < len(sorted_indices):
                yield sorted_indices[start : start + batch_size]
            start += batch_size


def make_queues(
    sorted_indices: list[int], max_lengths: np.ndarray, beam_size: int, thread_count: int, limits: BatchLimits
) -> Iterator[list[int]]:
    """Split `sorted_indices` into queues, from each of which all threads refill their batches."""
    start = 0
    while start < len(sorted_indices):
        max_length = int(max_lengths[sorted_indices[start]])
        batch_size = get_max_batch_size(max_length, beam_size, limits)
        # A queue's source embeddings and search trees are in memory together.
        size_per_thread = max(min(_MAX_BATCHES_PER_QUEUE * batch_size, limits.max_slots // max_length), batch_size)
        remaining_count = len(sorted_indices) - start
        queue_size = math.ceil(remaining_count / math.ceil(remaining_count / (size_per_thread * thread_count)))
        yield sorted_indices[start : start + queue_size]
        start += queue_size


def decode_with_oom_retry[Result](decode: Callable[[list[int]], list[Result]], batch: list[int]) -> list[Result]:
    """Decode `batch`, halving it while memory runs out. Raise `SourceTooLargeError` if one source does not fit."""
    try:
        return decode(batch)
    except (MemoryError, RuntimeError) as error:
        # torch is not imported here. Its CPU allocator raises a plain RuntimeError, which only its message identifies.
        if not type(error).__name__.endswith("MemoryError") and "can't allocate memory" not in str(error):
            raise
    if len(batch) == 1:
        raise SourceTooLargeError(batch[0])
    logger.warning(f"Out of memory with a batch of {len(batch):,} lines. Retrying with half as many.")
    halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    return [result for half in halves for result in decode_with_oom_retry(decode, half)]
