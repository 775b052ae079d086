"""The int8 backend's KV cache: a pool of slots, each for one source position or one token of a hypothesis.

Each slot links to the one before it, and a hypothesis's first slot to its source's last. So one slot number identifies
a hypothesis, and no step copies or reorders the cache.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from charnmt_plugin.search.numba_jit import jit_kernel

Array = np.ndarray

# The rows of `links`. SOURCE_SLOT is the source's last slot, or -1 in a free slot. LENGTH counts the source's slots
# or the hypothesis's, up to this one. WORD_INDEX and WORD_LENGTH describe the word that the next token belongs to.
PREVIOUS_SLOT, SOURCE_SLOT, LENGTH, TOKEN, WORD_INDEX, WORD_LENGTH = range(6)
_HUGE_PAGE_SIZE = 2**21


class KVCache(NamedTuple):
    entries: Array  # [num_layers, slots, key and value], int16
    scales: Array  # [num_layers, slots, 2]
    links: Array  # [6, slots], int32
    free_slots: Array  # A stack. Element 0 is its size.


KV_CACHE_TYPE = types.NamedTuple(
    [types.int16[:, :, ::1], types.float32[:, :, ::1], types.int32[:, ::1], types.int64[::1]], KVCache
)


def allocate_huge_page_array(element_count: int, dtype: type) -> Array:
    """Return an uninitialized array that is aligned to a huge page, so that scattered reads cause few TLB misses."""
    byte_count = element_count * np.dtype(dtype).itemsize
    block = np.empty(byte_count + 2 * _HUGE_PAGE_SIZE, np.uint8)  # NumPy requests huge pages from this size on.
    start = -block.ctypes.data % _HUGE_PAGE_SIZE
    return block[start : start + byte_count].view(dtype)


def create_kv_cache(num_layers: int, entry_size: int, slot_count: int) -> KVCache:
    entries = allocate_huge_page_array(num_layers * slot_count * entry_size, np.int16)
    cache = KVCache(
        entries.reshape(num_layers, slot_count, entry_size),
        np.empty((num_layers, slot_count, 2), np.float32),
        np.empty((6, slot_count), np.int32),
        np.empty(slot_count + 1, np.int64),
    )
    clear_kv_cache(cache)
    return cache


def clear_kv_cache(cache: KVCache) -> None:
    cache.links[SOURCE_SLOT, :] = -1
    _list_free_slots(cache)


def ensure_free_slots(cache: KVCache, free_count: int) -> KVCache:
    """Return `cache`, or a larger copy of it if it has fewer than `free_count` free slots."""
    if cache.free_slots[0] >= free_count:
        return cache
    num_layers, slot_count, entry_size = cache.entries.shape
    grown = create_kv_cache(num_layers, entry_size, 2 * (slot_count + free_count))
    grown.entries[:, :slot_count], grown.scales[:, :slot_count] = cache.entries, cache.scales
    grown.links[:, :slot_count] = cache.links
    _list_free_slots(grown)
    return grown


def _list_free_slots(cache: KVCache) -> None:
    slots = np.flatnonzero(cache.links[SOURCE_SLOT, :] < 0)
    cache.free_slots[0], cache.free_slots[1 : 1 + len(slots)] = len(slots), slots[::-1]


@jit_kernel
def allocate_slots(free_slots: Array, slot_count: int) -> Array:
    """Pop `slot_count` slots. The caller has checked that they exist."""
    slots = np.empty(slot_count, np.int64)
    for index in range(slot_count):
        slots[index] = free_slots[free_slots[0] - index]
    free_slots[0] -= slot_count
    return slots


@jit_kernel
def release_slots(links: Array, free_slots: Array, source_slot: int) -> None:
    """Free the slots of a source and of all its hypotheses."""
    for slot in range(links.shape[1] - 1, -1, -1):
        if links[SOURCE_SLOT, np.uint64(slot)] == source_slot:
            links[SOURCE_SLOT, slot] = -1
            free_slots[0] += 1
            free_slots[free_slots[0]] = slot
