"""The Transformer's layers: int8 GEMMs, int16 attention, and float32 elsewhere.

Each row is computed independently and in a fixed order, so no result depends on the batch. Feature dimensions are
zero-padded to a multiple of the GEMM's block size.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from charnmt_plugin.backends.cpu_int8.attention import KVSlotTable, compute_attention, write_kv_cache
from charnmt_plugin.backends.cpu_int8.gemm import ADD, STORE, compute_gemm
from charnmt_plugin.backends.cpu_int8.simd import LANES, broadcast_scalar, load, multiply_add, reduce_sum, store
from charnmt_plugin.search.numba_jit import jit_kernel

Array = np.ndarray

# A layer's modules, as indices into `weight_offsets`. An extra layer holds the final norm and the output projection.
SELF_NORM, SELF_QKV, SELF_OUT, CROSS_NORM, CROSS_QUERY, CROSS_OUT, FFN_NORM, FFN_IN, FFN_OUT = range(9)
FINAL_NORM, OUTPUT_PROJECTION = range(2)
# The columns of `weight_offsets`. OUT_FEATURES is 0 for a module that the layer lacks, and padded except for a norm.
WEIGHT_OFFSET, CONSTANT_OFFSET, OUT_FEATURES = range(3)


class QuantizedLayers(NamedTuple):
    weights: Array  # The `QuantizedMatrix.weights` of all modules.
    constants: Array  # Their `QuantizedMatrix.constants`, and each norm's gains and biases.
    weight_offsets: Array  # [num_layers + 1, modules, 3]
    group_dim: int  # The padded size of a group of attention heads.
    kv_entry_size: int  # The padded size of a key and a value.
    pre_norm: int
    activation: int


LAYERS_TYPE = types.NamedTuple(
    [types.uint8[::1], types.float32[::1], types.int64[:, :, ::1], *[types.int64] * 4], QuantizedLayers
)


@jit_kernel
def _apply_linear(model: QuantizedLayers, offsets: Array, inputs: Array, output: Array, epilogue: int) -> Array:
    weights, constants = model.weights[offsets[WEIGHT_OFFSET] :], model.constants[offsets[CONSTANT_OFFSET] :]
    compute_gemm(weights, constants, inputs, output, epilogue)
    return output


@jit_kernel
def _apply_layer_norm(constants: Array, offsets: Array, inputs: Array) -> Array:
    (row_count, dim), inverse_dim = inputs.shape, np.float32(1 / offsets[OUT_FEATURES])
    output, statistics = np.empty((row_count, dim), np.float32), np.empty((row_count, 2), np.float32)
    for row in range(row_count):
        sums = squares = broadcast_scalar(0.0)
        for offset in range(row * dim, (row + 1) * dim, 2 * LANES):
            left, right = load(inputs, offset), load(inputs, offset + LANES)
            sums, squares = sums + (left + right), squares + multiply_add(left, left, right * right)
        mean = reduce_sum(sums) * inverse_dim
        variance = max(reduce_sum(squares) * inverse_dim - mean * mean, np.float32(0))
        statistics[row, 0], statistics[row, 1] = mean, np.float32(1) / np.sqrt(variance + np.float32(1e-5))
    gain_offset = offsets[CONSTANT_OFFSET]
    for row in range(row_count):
        mean, scale = statistics[row, 0], statistics[row, 1]
        for offset in range(0, dim, LANES):
            standardized = (load(inputs, row * dim + offset) - mean) * scale
            gains, biases = load(constants, gain_offset + offset), load(constants, gain_offset + dim + offset)
            store(output, row * dim + offset, multiply_add(standardized, gains, biases))
    return output


@jit_kernel
def run_layers(
    model: QuantizedLayers,
    states: Array,
    kv_entries: Array,
    kv_scales: Array,
    row_slots: Array,
    prefix_table: KVSlotTable,
    source_table: KVSlotTable,
) -> Array:
    """Apply all layers to `states`, which they overwrite, and return the output projection.

    Row i writes its keys and values to `row_slots[i]`. An encoder's layers reuse a single-layer KV cache.
    """
    num_layers, row_count = len(model.weight_offsets) - 1, len(states)
    for layer_index in range(num_layers):
        modules, cache_index = model.weight_offsets[layer_index], layer_index % len(kv_entries)
        entries, scales = kv_entries[cache_index], kv_scales[cache_index]
        # Each norm is followed by its sublayer's two projections.
        for norm in range(SELF_NORM, FFN_NORM + 1, 3):
            if not modules[norm, OUT_FEATURES]:
                continue
            inputs = _apply_layer_norm(model.constants, modules[norm], states) if model.pre_norm else states
            activations = np.empty((row_count, modules[norm + 1, OUT_FEATURES]), np.float32)
            _apply_linear(
                model, modules[norm + 1], inputs, activations, model.activation if norm == FFN_NORM else STORE
            )
            if norm == SELF_NORM:
                write_kv_cache(activations, entries.shape[1] // 2, entries, scales, row_slots)
            if norm != FFN_NORM:
                table = prefix_table if norm == SELF_NORM else source_table
                activations = compute_attention(activations, model.group_dim, entries, scales, table)
            _apply_linear(model, modules[norm + 2], activations, states, np.int64(ADD))
            if not model.pre_norm:
                states = _apply_layer_norm(model.constants, modules[norm], states)
    modules = model.weight_offsets[num_layers]
    if model.pre_norm:
        states = _apply_layer_norm(model.constants, modules[FINAL_NORM], states)
    output = np.empty((row_count, modules[OUTPUT_PROJECTION, OUT_FEATURES]), np.float32)
    return _apply_linear(model, modules[OUTPUT_PROJECTION], states, output, np.int64(STORE))
