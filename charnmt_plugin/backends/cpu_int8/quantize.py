"""Conversion of a model's weights to the kernels' dtypes and memory layouts."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from charnmt_plugin.backends.cpu_int8.attention import HEADS_PER_GROUP
from charnmt_plugin.backends.cpu_int8.gemm import GELU, RELU, QuantizedMatrix, quantize_matrix
from charnmt_plugin.backends.cpu_int8.integer_simd import BLOCK_SIZE, CHUNK_SIZE
from charnmt_plugin.backends.cpu_int8.kv_cache import allocate_huge_page_array
from charnmt_plugin.backends.cpu_int8.layers import FFN_OUT, QuantizedLayers
from charnmt_plugin.models.config import ModelConfig, StackConfig

Array = np.ndarray
Weights = Mapping[str, Array]
WeightAndBias = tuple[Array, Array]


class _LayerNorm(NamedTuple):
    gains: Array
    biases: Array


_Module = QuantizedMatrix | _LayerNorm | None


def pad_features(array: Array, value: float = 0.0) -> Array:
    """Return `array` in C order, with its last dimension padded to a multiple of BLOCK_SIZE."""
    if not (padding := -array.shape[-1] % BLOCK_SIZE):
        return np.ascontiguousarray(array)
    return np.concatenate([array, np.full((*array.shape[:-1], padding), value, array.dtype)], axis=-1)


def quantize_linear(weight: Array, bias: Array, padding_bias: float = 0.0) -> QuantizedMatrix:
    """Pad and quantize a linear layer. Each added output feature is the constant `padding_bias`."""
    padded_bias = pad_features(bias.astype(np.float32), padding_bias)
    padded_weight = np.zeros((len(padded_bias), weight.shape[1] + -weight.shape[1] % BLOCK_SIZE), np.float32)
    padded_weight[: len(weight), : weight.shape[1]] = weight
    return quantize_matrix(padded_weight, padded_bias)


def quantize_encoder(weights: Weights, config: ModelConfig) -> QuantizedLayers:
    names = (f"decoder.layers.{index}.encoder_attn" for index in range(config.decoder_layers))
    keys_values = [part for name in names for part in _interleave_attention(weights, name, config.decoder)[1:3]]
    output_projection = quantize_linear(*_concatenate_projections(keys_values))
    return _quantize_stack(weights, "encoder", config.encoder, config.activation_fn, output_projection)


def quantize_decoder(weights: Weights, config: ModelConfig, vocab_size: int) -> QuantizedLayers:
    weight = weights["decoder.output_projection.weight"][:vocab_size]
    output_projection = quantize_linear(weight, np.zeros(vocab_size), padding_bias=-math.inf)
    return _quantize_stack(weights, "decoder", config.decoder, config.activation_fn, output_projection)


def _get_module(weights: Weights, name: str) -> WeightAndBias:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def _concatenate_projections(projections: Sequence[WeightAndBias]) -> WeightAndBias:
    return np.concatenate([weight for weight, _ in projections]), np.concatenate([bias for _, bias in projections])


def _get_group_count(stack: StackConfig) -> int:
    return -(-stack.num_heads // HEADS_PER_GROUP)


def _get_group_dim(stack: StackConfig) -> int:
    return -(-HEADS_PER_GROUP * stack.embed_dim // stack.num_heads // CHUNK_SIZE) * CHUNK_SIZE


def _interleave_heads(array: Array, stack: StackConfig, run_length: int) -> Array:
    """Pad the heads along the first axis, and interleave each group's in runs of `run_length` features."""
    group_count, padded_head_dim = _get_group_count(stack), _get_group_dim(stack) // HEADS_PER_GROUP
    heads = array.reshape(stack.num_heads, -1, *array.shape[1:])
    padded = np.zeros((group_count * HEADS_PER_GROUP, padded_head_dim, *array.shape[1:]), np.float32)
    padded[: stack.num_heads, : heads.shape[1]] = heads
    runs = padded.reshape(group_count, HEADS_PER_GROUP, -1, run_length, *array.shape[1:])
    return runs.swapaxes(1, 2).reshape(-1, *array.shape[1:])


def _interleave_attention(weights: Weights, name: str, stack: StackConfig) -> list[WeightAndBias]:
    """Return the query, key, value and output projections in `attention.py`'s layout, with the query pre-scaled."""
    projections: list[WeightAndBias] = []
    for part, run_length, scale in (("q", 2, (stack.num_heads / stack.embed_dim) ** 0.5), ("k", 2, 1), ("v", 1, 1)):
        weight, bias = _get_module(weights, f"{name}.{part}_proj")
        projections.append(
            (_interleave_heads(weight, stack, run_length) * scale, _interleave_heads(bias, stack, run_length) * scale)
        )
    weight, bias = _get_module(weights, f"{name}.out_proj")
    return [*projections, (_interleave_heads(weight.T, stack, 1).T, bias)]


def _quantize_layer(weights: Weights, layer: str, stack: StackConfig) -> list[_Module]:
    """Return the modules of `layer` in the order of the kernels' module indices."""
    *qkv, output = _interleave_attention(weights, f"{layer}.self_attn", stack)
    modules: list[_Module] = [_LayerNorm(*_get_module(weights, f"{layer}.self_attn_layer_norm"))]
    modules += [quantize_linear(*_concatenate_projections(qkv)), quantize_linear(*output)]
    if layer.startswith("decoder"):
        query, _, _, output = _interleave_attention(weights, f"{layer}.encoder_attn", stack)
        modules.append(_LayerNorm(*_get_module(weights, f"{layer}.encoder_attn_layer_norm")))
        modules += [quantize_linear(*query), quantize_linear(*output)]
    else:
        modules += [None] * 3
    modules.append(_LayerNorm(*_get_module(weights, f"{layer}.final_layer_norm")))
    return modules + [quantize_linear(*_get_module(weights, f"{layer}.{name}")) for name in ("fc1", "fc2")]


def _quantize_stack(
    weights: Weights, side: str, stack: StackConfig, activation: str, output_projection: QuantizedMatrix
) -> QuantizedLayers:
    layers = [_quantize_layer(weights, f"{side}.layers.{index}", stack) for index in range(stack.num_layers)]
    final_norm = _LayerNorm(*_get_module(weights, f"{side}.layer_norm")) if stack.normalize_before else None
    layers.append([final_norm, output_projection])
    weight_offsets = np.zeros((len(layers), FFN_OUT + 1, 3), np.int64)
    matrices: list[Array] = []
    constants: list[Array] = []
    for layer_offsets, modules in zip(weight_offsets, layers, strict=True):
        for module_index, module in enumerate(modules):
            offsets = sum(map(len, matrices)), sum(map(len, constants))
            if isinstance(module, QuantizedMatrix):
                layer_offsets[module_index] = *offsets, module.out_features
                matrices.append(module.weights)
                constants.append(module.constants)
            elif module:
                layer_offsets[module_index] = *offsets, len(module.gains)
                constants += [pad_features(vector.astype(np.float32)) for vector in module]
    return QuantizedLayers(
        np.concatenate(matrices, out=allocate_huge_page_array(sum(map(len, matrices)), np.uint8)),
        np.concatenate(constants),
        weight_offsets,
        _get_group_dim(stack),
        2 * _get_group_count(stack) * _get_group_dim(stack),
        int(stack.normalize_before),
        {"relu": RELU, "gelu": GELU}[activation],
    )
