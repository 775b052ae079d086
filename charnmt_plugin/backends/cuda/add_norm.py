"""A sublayer's output bias, dropout, residual connection and layer normalization as one Triton kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

_TILE_SIZE = 2048  # Elements that a program holds in registers.
_MAX_BACKWARD_PROGRAMS = 512  # Each writes one partial sum of the parameters' gradients.


def add_and_normalize(
    residual: Tensor, update: Tensor, update_bias: Tensor, norm: nn.LayerNorm, dropout_rate: float, *, pre_norm: bool
) -> tuple[Tensor, Tensor]:
    """Return the next residual, and `norm(residual + dropout(update + update_bias))`. All are [rows, embed_dim].

    With `pre_norm`, the next residual is the sum before normalization. Otherwise it is the normalized sum.
    """
    constants = {"epsilon": norm.eps, "dropout_rate": dropout_rate, "pre_norm": pre_norm}
    return _AddAndNormalize.apply(residual.contiguous(), update, update_bias, norm.weight, norm.bias, constants)


class _AddAndNormalize(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        residual: Tensor,
        update: Tensor,
        update_bias: Tensor,
        weight: Tensor,
        bias: Tensor,
        constants: dict[str, float],
    ) -> tuple[Tensor, Tensor]:
        row_count, embed_dim = residual.shape
        block_size = triton.next_power_of_2(embed_dim)
        tile_rows = max(_TILE_SIZE // block_size, 1)
        context.tile_count = triton.cdiv(row_count, tile_rows)
        context.constants = constants | {"embed_dim": embed_dim, "block_size": block_size, "tile_rows": tile_rows}
        # The seed is drawn on the device, so each replay of a CUDA graph gets a new dropout mask.
        seed = residual.new_empty(1, dtype=torch.int64).random_() if constants["dropout_rate"] else None
        summed, normalized = torch.empty_like(residual), torch.empty_like(residual)
        tensors = residual, update, update_bias, weight, bias, seed, summed, normalized
        _compute_forward[(context.tile_count,)](*tensors, row_count, **context.constants, enable_fp_fusion=True)
        context.save_for_backward(summed, weight, seed)
        # Two distinct outputs receive separate gradients, which the backward kernel adds without another pass.
        return summed if constants["pre_norm"] else normalized.detach(), normalized

    @staticmethod
    def backward(context: Any, residual_gradient: Tensor, normalized_gradient: Tensor) -> tuple[Tensor | None, ...]:
        summed, weight, seed = context.saved_tensors
        program_count = min(context.tile_count, _MAX_BACKWARD_PROGRAMS)
        sum_gradient = torch.empty_like(summed)
        update_gradient = sum_gradient if seed is None else torch.empty_like(summed)
        partial_sums = summed.new_empty(program_count, 3, summed.shape[1], dtype=torch.float32)
        inputs = residual_gradient.contiguous(), normalized_gradient.contiguous(), summed, weight, seed
        outputs = sum_gradient, update_gradient, partial_sums
        _compute_backward[(program_count,)](*inputs, *outputs, len(summed), **context.constants, enable_fp_fusion=True)
        return sum_gradient, update_gradient, *partial_sums.sum(0).to(weight.dtype), None


@triton.jit
def _apply_dropout(values: tl.tensor, seed: tl.tensor, rows: tl.tensor, rate: tl.constexpr) -> tl.tensor:
    """Apply dropout. The mask depends only on `seed` and the element's index, so the backward pass recomputes it."""
    counters = rows[:, None] * (values.shape[1] // 4) + tl.arange(0, values.shape[1] // 4)[None, :]
    first, second, third, fourth = tl.rand4x(tl.load(seed), counters)
    uniform = tl.reshape(tl.join(tl.join(first, second), tl.join(third, fourth)), values.shape)
    return tl.where(uniform >= rate, values * (1 / (1 - rate)), 0.0)


@triton.jit
def _standardize_rows(
    values: tl.tensor, mask: tl.tensor, embed_dim: tl.constexpr, epsilon: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the rows with zero mean and unit variance, and their inverse standard deviations."""
    centered = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / embed_dim, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / embed_dim + epsilon)
    return centered * inverse_deviation, inverse_deviation


@triton.jit(do_not_specialize=["row_count"])
def _compute_forward(
    residual: tl.tensor,
    update: tl.tensor,
    update_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    summed: tl.tensor,
    normalized: tl.tensor,
    row_count: tl.tensor,
    epsilon: tl.constexpr,
    dropout_rate: tl.constexpr,
    pre_norm: tl.constexpr,
    embed_dim: tl.constexpr,
    block_size: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows), tl.arange(0, block_size)[None, :]
    offsets = rows[:, None].to(tl.int64) * embed_dim + columns
    mask = (rows[:, None] < row_count) & (columns < embed_dim)
    values = tl.load(update + offsets, mask, 0.0).to(tl.float32)
    values += tl.load(update_bias + columns, columns < embed_dim, 0.0)
    if dropout_rate > 0:
        values = _apply_dropout(values, seed, rows, dropout_rate)
    # Rounding before normalization lets the backward pass recompute the same statistics from `summed`.
    rounded = (values + tl.load(residual + offsets, mask, 0.0)).to(summed.dtype.element_ty)
    tl.store(summed + offsets, rounded, mask)
    standardized, _ = _standardize_rows(rounded.to(tl.float32), mask, embed_dim, epsilon)
    scaled = standardized * tl.load(weight + columns, columns < embed_dim, 0.0)
    tl.store(normalized + offsets, scaled + tl.load(bias + columns, columns < embed_dim, 0.0), mask)


@triton.jit(do_not_specialize=["row_count"])
def _compute_backward(
    residual_gradient: tl.tensor,
    normalized_gradient: tl.tensor,
    summed: tl.tensor,
    weight: tl.tensor,
    seed: tl.tensor,
    sum_gradient: tl.tensor,
    update_gradient: tl.tensor,
    partial_sums: tl.tensor,
    row_count: tl.tensor,
    epsilon: tl.constexpr,
    dropout_rate: tl.constexpr,
    pre_norm: tl.constexpr,
    embed_dim: tl.constexpr,
    block_size: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    columns = tl.arange(0, block_size)[None, :]
    scale = tl.load(weight + columns, columns < embed_dim, 0.0).to(tl.float32)
    update_bias_sum = tl.zeros([tile_rows, block_size], tl.float32)
    weight_sum = tl.zeros([tile_rows, block_size], tl.float32)
    bias_sum = tl.zeros([tile_rows, block_size], tl.float32)
    for first_row in range(tl.program_id(0) * tile_rows, row_count, tl.num_programs(0) * tile_rows):
        rows = first_row + tl.arange(0, tile_rows)
        offsets = rows[:, None].to(tl.int64) * embed_dim + columns
        mask = (rows[:, None] < row_count) & (columns < embed_dim)
        values = tl.load(summed + offsets, mask, 0.0).to(tl.float32)
        gradient = tl.load(normalized_gradient + offsets, mask, 0.0).to(tl.float32)
        skip_gradient = tl.load(residual_gradient + offsets, mask, 0.0).to(tl.float32)
        if not pre_norm:
            gradient += skip_gradient
        standardized, inverse_deviation = _standardize_rows(values, mask, embed_dim, epsilon)
        weight_sum += gradient * standardized
        bias_sum += gradient
        gradient *= scale
        projection = standardized * tl.sum(gradient * standardized, 1, keep_dims=True)
        gradient = (gradient - (tl.sum(gradient, 1, keep_dims=True) + projection) / embed_dim) * inverse_deviation
        if pre_norm:
            gradient += skip_gradient
        tl.store(sum_gradient + offsets, gradient, mask)
        if dropout_rate > 0:
            gradient = _apply_dropout(gradient, seed, rows, dropout_rate)
            tl.store(update_gradient + offsets, gradient, mask)
        update_bias_sum += gradient
    destination = partial_sums + tl.program_id(0) * 3 * embed_dim + columns
    tl.store(destination, tl.sum(update_bias_sum, 0, keep_dims=True), columns < embed_dim)
    tl.store(destination + embed_dim, tl.sum(weight_sum, 0, keep_dims=True), columns < embed_dim)
    tl.store(destination + 2 * embed_dim, tl.sum(bias_sum, 0, keep_dims=True), columns < embed_dim)
