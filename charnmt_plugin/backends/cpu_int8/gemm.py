"""The int8 GEMM, with one scale per input row and per output feature.

AVX2 multiplies bytes at twice the rate if the sums stay in int16. So the scales limit the Euclidean norms of the 32
inputs and the 32 weights that share an int16 sum, and by the Cauchy-Schwarz inequality, that sum cannot overflow.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from charnmt_plugin.backends.cpu_int8.integer_simd import (
    BLOCK_SIZE,
    HAS_VNNI,
    PANEL_SIZE,
    TILE_ROWS,
    WEIGHT_ZERO_POINT,
    add_row_product,
    add_tile_product,
    compute_zero_point_correction,
)
from charnmt_plugin.backends.cpu_int8.simd import (
    HAS_AVX2,
    LANES,
    broadcast_scalar,
    compute_exp,
    load,
    maximum,
    multiply_add,
    prefetch,
    reduce_max,
    store,
    sum_half_quads,
)
from charnmt_plugin.search.numba_jit import jit_entry_point

Array = np.ndarray
MATRIX = types.float32[:, ::1]

STORE, ADD, RELU, GELU = range(4)  # The epilogues.

# Rounding adds at most sqrt(32) / 2 to each norm, and 210.9 × 154.9 < 2 ** 15.
_MAX_INPUT_NORM, _MAX_WEIGHT_NORM = (math.inf, math.inf) if HAS_VNNI else (208.0, 152.0)
_MAX_INPUT = 127.0
_ROW_BLOCK_SIZE = 96  # A block of quantized rows stays in the CPU cache.
_CACHE_LINE_SIZE = 64
_PREFETCH_SIZE = BLOCK_SIZE * PANEL_SIZE // 4  # Four tiles share the prefetching of the next panel.


class QuantizedMatrix(NamedTuple):
    weights: Array  # uint8, flattened: [out_features / PANEL_SIZE, in_features / 4, PANEL_SIZE, 4]
    constants: Array  # float32, flattened: the scales, then the biases

    @property
    def out_features(self) -> int:
        return len(self.constants) // 2


def quantize_matrix(weight: Array, bias: Array) -> QuantizedMatrix:
    """Quantize a float32 [out_features, in_features] `weight`. Both sizes are multiples of BLOCK_SIZE."""
    quantized, scales = _quantize_rows(weight, WEIGHT_ZERO_POINT - 1.0, _MAX_WEIGHT_NORM)
    quads = (quantized[: len(weight)].view(np.uint8) + WEIGHT_ZERO_POINT).view(np.uint32)
    panels = quads.reshape(-1, PANEL_SIZE, quads.shape[1]).transpose(0, 2, 1)
    return QuantizedMatrix(panels.ravel().view(np.uint8), np.concatenate([scales, bias]))


@jit_entry_point(MATRIX, types.float64, types.float64, is_supported=HAS_AVX2)
def _quantize_rows(inputs: Array, max_value: float, max_norm: float) -> tuple[Array, Array]:
    """Return the rows in int8, followed by unused rows that a last tile may read, and their scales."""
    row_count, dim = inputs.shape
    quantized, scales = np.empty((row_count + TILE_ROWS, dim), np.int8), np.empty(row_count, np.float32)
    value_factor, norm_factor = np.float32(1 / (max_value * max_value)), np.float32(1 / (max_norm * max_norm))
    for row in range(row_count):
        max_squares = max_sums = broadcast_scalar(1e-30)
        for block in range(row * dim, (row + 1) * dim, BLOCK_SIZE):
            sums = broadcast_scalar(0.0)
            for lane in range(0, BLOCK_SIZE, LANES):
                squares = load(inputs, block + lane) * load(inputs, block + lane)
                sums, max_squares = sums + squares, maximum(max_squares, squares)
            max_sums = maximum(max_sums, sum_half_quads(sums))
        scales[row] = math.sqrt(reduce_max(maximum(max_squares * value_factor, max_sums * norm_factor)))
    for row in range(row_count):
        factor = np.float32(1) / scales[row]
        for block in range(row * dim, (row + 1) * dim, BLOCK_SIZE):
            for lane in range(0, BLOCK_SIZE, LANES):
                store(quantized, block + lane, load(inputs, block + lane) * factor)
    return quantized, scales


@jit_entry_point(types.uint8[::1], types.float32[::1], MATRIX, MATRIX, types.int64, is_supported=HAS_AVX2)
def compute_gemm(weights: Array, constants: Array, inputs: Array, output: Array, epilogue: int) -> None:
    """Multiply `inputs` by a `QuantizedMatrix` into `output`. Each row's result is independent of the other rows."""
    (row_count, dim), out_features = inputs.shape, output.shape[1]
    quantized, input_scales = _quantize_rows(inputs, _MAX_INPUT, _MAX_INPUT_NORM)
    block_count = dim // BLOCK_SIZE
    corrections = np.empty((row_count + TILE_ROWS) * block_count, np.int32)
    for block in range(row_count * block_count):
        corrections[block] = compute_zero_point_correction(quantized, block * BLOCK_SIZE)
    floor = np.float32(0 if epilogue == RELU else -np.inf)
    tile = np.zeros(TILE_ROWS * PANEL_SIZE, np.int32)
    tile_bits = tile.view(np.float32)  # A float 0 is an integer 0.
    for first_row in range(0, row_count, _ROW_BLOCK_SIZE):
        end_row = min(first_row + _ROW_BLOCK_SIZE, row_count)
        for column in range(0, out_features, PANEL_SIZE):
            row = first_row
            while row < end_row:
                tile_rows = min(end_row - row, TILE_ROWS) if end_row - row > TILE_ROWS // 2 else 1
                prefetch_distance = dim * PANEL_SIZE + row // TILE_ROWS % 4 * _PREFETCH_SIZE
                for feature in range(0, dim, BLOCK_SIZE):
                    start, panel = row * dim + feature, column * dim + feature * PANEL_SIZE
                    for offset in range(0, _PREFETCH_SIZE, _CACHE_LINE_SIZE):
                        prefetch(weights, panel + prefetch_distance + offset)
                    if tile_rows > 1:
                        add_tile_product(tile, 0, quantized, start, dim, corrections, weights, panel)
                    else:
                        add_row_product(tile, 0, quantized, start, dim, corrections, weights, panel)
                for lane in range(0, PANEL_SIZE, LANES):
                    scales, biases = load(constants, column + lane), load(constants, out_features + column + lane)
                    for tile_row in range(TILE_ROWS):
                        sums, offset = (
                            load(tile, tile_row * PANEL_SIZE + lane),
                            (row + tile_row) * out_features + column + lane,
                        )
                        store(tile_bits, tile_row * PANEL_SIZE + lane, 0.0)
                        if tile_row < tile_rows:
                            result = multiply_add(sums, scales * input_scales[np.uint64(row + tile_row)], biases)
                            if epilogue == ADD:
                                result = result + load(output, offset)
                            store(output, offset, maximum(floor, result))
                row += tile_rows
    if epilogue == GELU:  # The tanh approximation. Its error is far below the quantization error.
        for offset in range(0, output.size, LANES):
            x = load(output, offset)
            clamped = maximum(-9.0, x)  # This keeps the exponent below 87.
            exponents = clamped * multiply_add(clamped * clamped, -0.0713548163, -1.5957691216)
            store(output, offset, x / (compute_exp(exponents) + 1.0))
