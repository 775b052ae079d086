"""Attention of one query per row to slots of the KV cache, as Triton kernels.

The KV cache is [slots, keys and values]. A row of the slot table lists the slots of one hypothesis's prefix.
"""

import triton
import triton.language as tl
from torch import Tensor

_MAX_LATENCY_BOUND_PROGRAMS = 1024  # Fewer programs leave the GPU partly idle, so each takes more warps.
_COPY_BLOCK_SIZE = 256


def extend_slot_table(slot_table: Tensor, rows: Tensor, parent_rows: Tensor, lengths: Tensor, slots: Tensor) -> None:
    """Set `slot_table[rows[i]]` to the first `lengths[i]` slots of `slot_table[parent_rows[i]]`, then `slots[i]`.

    `rows` and `parent_rows` must be disjoint.
    """
    arguments = slot_table, rows, parent_rows, lengths, slots, slot_table.stride(0), _COPY_BLOCK_SIZE
    _extend_slot_table[(len(rows),)](*arguments, num_warps=1, enable_fp_fusion=True)


def attend_source(queries: Tensor, num_heads: int, kv_cache: Tensor, first_slots: Tensor, lengths: Tensor) -> Tensor:
    """Attend from row i of the [rows, embed_dim] `queries` to `lengths[i]` slots, starting at `first_slots[i]`."""
    return _launch_attention(queries, num_heads, kv_cache, first_slots, lengths, None)


def attend_prefix(
    projections: Tensor, num_heads: int, kv_cache: Tensor, slot_table: Tensor, rows: Tensor, lengths: Tensor
) -> Tensor:
    """Attend from row i to itself and to the first `lengths[i]` slots of `slot_table[rows[i]]`.

    `projections` has each row's query, key and value. The key and value are stored in the next slot of that list.
    """
    return _launch_attention(projections, num_heads, kv_cache, rows, lengths, slot_table)


def _launch_attention(
    projections: Tensor, num_heads: int, kv_cache: Tensor, starts: Tensor, lengths: Tensor, slot_table: Tensor | None
) -> Tensor:
    row_count, embed_dim = len(projections), kv_cache.shape[1] // 2
    output = projections.new_empty(row_count, embed_dim)
    num_warps = 4 if row_count * num_heads <= _MAX_LATENCY_BOUND_PROGRAMS else 1
    _compute_attention[(row_count * num_heads,)](
        *(projections, kv_cache, starts, lengths, slot_table, output),
        table_stride=0 if slot_table is None else slot_table.stride(0),
        projection_stride=projections.stride(0),
        cache_stride=kv_cache.stride(0),
        embed_dim=embed_dim,
        head_dim=embed_dim // num_heads,
        padded_head_dim=triton.next_power_of_2(embed_dim // num_heads),
        block_size=32 * num_warps,
        num_warps=num_warps,
        enable_fp_fusion=True,  # Triton warns if this is left to its default.
    )
    return output


@triton.jit
def _extend_slot_table(
    slot_table: tl.tensor,
    rows: tl.tensor,
    parent_rows: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    table_stride: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    source = slot_table + tl.load(parent_rows + index).to(tl.int64) * table_stride
    destination = slot_table + tl.load(rows + index).to(tl.int64) * table_stride
    length = tl.load(lengths + index)
    for block_start in range(0, length, block_size):
        positions = block_start + tl.arange(0, block_size)
        tl.store(destination + positions, tl.load(source + positions, positions < length), positions < length)
    tl.store(destination + length, tl.load(slots + index))


@triton.jit
def _compute_attention(
    projections: tl.tensor,
    kv_cache: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    slot_table: tl.tensor,
    output: tl.tensor,
    table_stride: tl.tensor,
    projection_stride: tl.constexpr,
    cache_stride: tl.constexpr,
    embed_dim: tl.constexpr,
    head_dim: tl.constexpr,
    padded_head_dim: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    row, head = tl.program_id(0) // (embed_dim // head_dim), tl.program_id(0) % (embed_dim // head_dim)
    columns, head_mask = head * head_dim + tl.arange(0, padded_head_dim), tl.arange(0, padded_head_dim) < head_dim
    projection = projections + row * projection_stride + columns
    query = tl.load(projection, head_mask, 0.0).to(tl.float32) * head_dim**-0.5
    start, length = tl.load(starts + row).to(tl.int64), tl.load(lengths + row)
    # Online softmax: the sums are rescaled whenever the maximum score rises.
    if slot_table is None:
        max_score, weight_sum, weighted_values = -float("inf"), 0.0, tl.zeros([padded_head_dim], tl.float32)
    else:
        prefix_slots = slot_table + start * table_stride
        key = tl.load(projection + embed_dim, head_mask, 0.0)
        value = tl.load(projection + 2 * embed_dim, head_mask, 0.0)
        entry = kv_cache + tl.load(prefix_slots + length).to(tl.int64) * cache_stride + columns
        tl.store(entry, key, head_mask)
        tl.store(entry + embed_dim, value, head_mask)
        max_score, weight_sum, weighted_values = tl.sum(key.to(tl.float32) * query, 0), 1.0, value.to(tl.float32)
    for block_start in range(0, length, block_size):
        positions = block_start + tl.arange(0, block_size)
        is_valid = positions < length
        slots = start + positions if slot_table is None else tl.load(prefix_slots + positions, is_valid, 0).to(tl.int64)
        entries = kv_cache + slots[:, None] * cache_stride + columns[None, :]
        mask = is_valid[:, None] & head_mask[None, :]
        keys, values = tl.load(entries, mask, 0.0), tl.load(entries + embed_dim, mask, 0.0)
        scores = tl.where(is_valid, tl.sum(keys.to(tl.float32) * query[None, :], 1), -float("inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 0))
        weights, rescale = tl.exp(scores - new_max_score), tl.exp(max_score - new_max_score)
        weighted_values = weighted_values * rescale + tl.sum(values.to(tl.float32) * weights[:, None], 0)
        max_score, weight_sum = new_max_score, weight_sum * rescale + tl.sum(weights, 0)
    tl.store(output + row * embed_dim + columns, weighted_values / weight_sum, head_mask)
