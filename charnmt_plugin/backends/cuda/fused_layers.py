"""The Transformer's layers with fused elementwise operations, for training and for search."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from charnmt_plugin import torch_compat
from charnmt_plugin.backends.cuda.add_norm import add_and_normalize
from charnmt_plugin.models.layers import Attention, Layer, LayerNorm, Linear
from charnmt_plugin.models.linear import linear
from charnmt_plugin.models.transformer import Decoder, Encoder

# Maps an attention module and its [rows, embed_dim] input to the attention's result before `out_proj`.
AttentionFunction = Callable[[Attention, Tensor], Tensor]


def run_layers(
    stack: Encoder | Decoder,
    hidden_states: Tensor,
    attend_self: AttentionFunction,
    attend_source: AttentionFunction | None = None,
) -> Tensor:
    """Apply the stack's input dropout, layers and final normalization to packed `hidden_states`."""
    sublayers: list[tuple[Callable[[Tensor], Tensor], Linear, LayerNorm]] = []
    for layer in stack.layers:
        sublayers.append((partial(attend_self, layer.self_attn), layer.self_attn.out_proj, layer.self_attn_layer_norm))
        if attend_source:
            attention = layer.encoder_attn
            sublayers.append((partial(attend_source, attention), attention.out_proj, layer.encoder_attn_layer_norm))
        sublayers.append((partial(_compute_ffn_activations, layer), layer.fc2, layer.final_layer_norm))
    functions, projections, norms = zip(*sublayers, strict=True)

    residual = normalized = stack.dropout(hidden_states)
    if pre_norm := stack.normalize_before:
        # Each residual addition is fused with the normalization of the following sublayer.
        normalized, norms = norms[0](residual), (*norms[1:], stack.layer_norm)
    for function, projection, norm in zip(functions, projections, norms, strict=True):
        update = linear(function(normalized), projection.weight)
        residual, normalized = add_and_normalize(
            residual, update, projection.bias, norm, stack.dropout.active_rate, pre_norm=pre_norm
        )
    return normalized


def _compute_ffn_activations(layer: Layer, hidden_states: Tensor) -> Tensor:
    if layer.activation is not torch.relu_:
        return layer.activation_dropout(layer.activation(layer.fc1(hidden_states)))
    weight, bias = layer.fc1.weight.to(hidden_states.dtype), layer.fc1.bias.to(hidden_states.dtype)
    return layer.activation_dropout(_LinearRelu.apply(hidden_states, weight, bias))


class _LinearRelu(torch.autograd.Function):
    """ReLU in the GEMM's epilogue. torch has the operator, but not its derivative."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        outputs = torch_compat.apply_linear_relu(inputs, weight, bias)
        context.save_for_backward(inputs, weight, outputs)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, weight, outputs = context.saved_tensors
        gradient = torch_compat.compute_relu_gradient(gradient, outputs)
        return gradient @ weight, gradient.T @ inputs, gradient.sum(0)


@dataclass
class VarlenAttention:
    """FlashAttention on packed rows: cross-attention to `memory` if it is given, and otherwise self-attention."""

    query_offsets: Tensor  # [batch_size + 1], int32: each sentence's first row, then the row count
    key_offsets: Tensor
    max_length: int
    is_causal: bool = False
    memory: Tensor | None = None

    def __call__(self, attention: Attention, hidden_states: Tensor) -> Tensor:
        if self.memory is None:
            projected = [attention.project_qkv(hidden_states)]
        else:
            projected = [attention.q_proj(hidden_states), attention.project_kv(self.memory)]
        head_shape = attention.num_heads, attention.head_dim
        parts = [part for fused in projected for part in _split_columns(fused, hidden_states.shape[1])]
        queries, keys, values = (part.unflatten(1, head_shape) for part in parts)
        sequences = self.query_offsets, self.key_offsets, self.max_length
        dropout_rate = attention.dropout.active_rate
        return torch_compat.apply_varlen_flash_attention(
            queries, keys, values, *sequences, dropout_rate, self.is_causal
        ).flatten(1)


def _split_columns(fused: Tensor, embed_dim: int) -> tuple[Tensor, ...]:
    """Split fused projections. A single one is returned as is, because `split` would copy its gradient."""
    return (fused,) if fused.shape[1] == embed_dim else fused.split(embed_dim, dim=1)
