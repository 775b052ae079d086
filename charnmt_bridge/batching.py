"""A patch to fairseq's batching. It applies once the plugin is registered."""

from collections.abc import Iterable

import numpy as np
from fairseq.data import data_utils


def patch_batch_by_size() -> None:
    """Restore the last batch, which fairseq's main branch drops unless it fits --required-batch-size-multiple."""
    batch_by_size = data_utils.batch_by_size

    def batch_all_indices(indices: Iterable[int], *args: object, **kwargs: object) -> list[np.ndarray]:
        index_array = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, np.int64)
        batches = list(batch_by_size(index_array, *args, **kwargs)) if len(index_array) else []
        remainder = index_array[sum(map(len, batches)) :]  # Batches are consecutive slices of the indices.
        return [*batches, remainder] if len(remainder) else batches

    data_utils.batch_by_size = batch_all_indices
