"""Transformer layers on packed [rows, embed_dim] hidden states. The parameters have upstream fairseq's names."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from charnmt_plugin.models.config import ModelConfig, StackConfig
from charnmt_plugin.models.dropout import Dropout
from charnmt_plugin.models.linear import linear
from charnmt_plugin.models.packing import PackedLayout

Sublayer = Callable[[Tensor], Tensor]
# Attends within each sentence of a batch. It takes the packed projections [QKV], or [Q, KV] for cross-attention.
PackedAttentionFunction = Callable[["Attention", list[Tensor]], Tensor]

# cuDNN's attention builds a new execution plan for each shape.
_DYNAMIC_SHAPE_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ModuleList[T: nn.Module](nn.ModuleList):
    """An `nn.ModuleList` whose element type is known to the type checker."""

    if TYPE_CHECKING:

        def __init__(self, modules: Iterable[T]) -> None: ...

        def __iter__(self) -> Iterator[T]: ...


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int, gain: float = 1.0) -> None:
        self.gain = gain
        super().__init__(in_features, out_features)

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight, self.gain)
        nn.init.zeros_(self.bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return linear(hidden_states, self.weight, self.bias)


def fuse_projections(*projections: Linear) -> tuple[Tensor, Tensor]:
    """Return the concatenated weight and bias, which compute all `projections` of one input in one GEMM."""
    return torch.cat([layer.weight for layer in projections]), torch.cat([layer.bias for layer in projections])


class LayerNorm(nn.LayerNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        # The CPU kernel takes fp32 weights with bf16 inputs, and then accumulates their gradients in fp32.
        dtype = hidden_states.dtype if hidden_states.is_cuda else self.weight.dtype
        return functional.layer_norm(hidden_states, self.normalized_shape, self.weight.to(dtype), self.bias.to(dtype))


class Attention(nn.Module):
    def __init__(self, embed_dim: int, kv_dim: int, num_heads: int, dropout_rate: float) -> None:
        super().__init__()
        self.num_heads, self.head_dim = num_heads, embed_dim // num_heads
        gain = 1 / math.sqrt(2) if embed_dim == kv_dim else 1.0
        self.q_proj = Linear(embed_dim, embed_dim, gain)
        self.k_proj = Linear(kv_dim, embed_dim, gain)
        self.v_proj = Linear(kv_dim, embed_dim, gain)
        self.out_proj = Linear(embed_dim, embed_dim)
        self.dropout = Dropout(dropout_rate)

    @property
    def projections(self) -> tuple[Linear, Linear, Linear]:
        return self.q_proj, self.k_proj, self.v_proj

    def project_qkv(self, hidden_states: Tensor) -> Tensor:
        return linear(hidden_states, *fuse_projections(*self.projections))

    def project_kv(self, memory: Tensor) -> Tensor:
        return linear(memory, *fuse_projections(self.k_proj, self.v_proj))

    def forward(self, hidden_states: Tensor, attend: PackedAttentionFunction, memory: Tensor | None = None) -> Tensor:
        if memory is None:
            return self.out_proj(attend(self, [self.project_qkv(hidden_states)]))
        return self.out_proj(attend(self, [self.q_proj(hidden_states), self.project_kv(memory)]))

    def split_heads(self, projected: Tensor, layout: PackedLayout) -> tuple[Tensor, ...]:
        """Return each of the fused projections as a padded [num_heads, batch_size, length, head_dim] tensor."""
        return layout.split_heads(projected, projected.shape[1] // self.head_dim).split(self.num_heads)

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor, *, attention_bias: Tensor) -> Tensor:
        """Apply scaled dot-product attention to [num_heads, batch_size, length, head_dim] tensors.

        `attention_bias` is [batch_size or 1, query_length or 1, key_length].
        """
        if not queries.is_cuda:  # On CPUs, two batched matmuls are faster than the fused kernel.
            return self.dropout(self.compute_weights(queries, keys, attention_bias)) @ values
        queries, keys, values = (part.transpose(0, 1) for part in (queries, keys, values))
        with sdpa_kernel(_DYNAMIC_SHAPE_KERNELS):
            outputs = functional.scaled_dot_product_attention(
                queries, keys, values, attn_mask=attention_bias[:, None], dropout_p=self.dropout.active_rate
            )
        return outputs.transpose(0, 1)

    @staticmethod
    def compute_weights(queries: Tensor, keys: Tensor, attention_bias: Tensor) -> Tensor:
        return torch.add(attention_bias, queries @ keys.mT, alpha=queries.shape[-1] ** -0.5).softmax(-1)


@dataclass
class PaddedAttention:
    """Attention on padded tensors, for any device and dtype."""

    layouts: list[PackedLayout]  # The queries' layout, then the memory's for cross-attention.
    attention_bias: Tensor
    alignments: list[Tensor] | None = None  # Collects each layer's [batch_size, query_length, key_length] weights.

    def __call__(self, attention: Attention, projected: list[Tensor]) -> Tensor:
        split_projections = map(attention.split_heads, projected, self.layouts)
        queries, keys, values = (part for parts in split_projections for part in parts)
        if self.alignments is not None:
            self.alignments.append(attention.compute_weights(queries, keys, self.attention_bias).float().mean(0))
        outputs = attention.compute_attention(queries, keys, values, attention_bias=self.attention_bias)
        return self.layouts[0].merge_heads(outputs)


def build_attention_bias(attention_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where `attention_mask` is true, and -inf elsewhere."""
    return torch.zeros_like(attention_mask, dtype=dtype).masked_fill_(~attention_mask, -math.inf)


class Layer(nn.Module):
    """An encoder or decoder layer. The caller supplies the attention, so training and search share this code."""

    def __init__(self, config: ModelConfig, stack: StackConfig, *, has_cross_attention: bool) -> None:
        super().__init__()
        embed_dim, num_heads = stack.embed_dim, stack.num_heads
        self.normalize_before = stack.normalize_before
        self.self_attn = Attention(embed_dim, embed_dim, num_heads, config.attention_dropout)
        self.self_attn_layer_norm = LayerNorm(embed_dim)
        if has_cross_attention:
            self.encoder_attn = Attention(embed_dim, config.encoder_embed_dim, num_heads, config.attention_dropout)
            self.encoder_attn_layer_norm = LayerNorm(embed_dim)
        self.fc1 = Linear(embed_dim, stack.ffn_embed_dim)
        self.fc2 = Linear(stack.ffn_embed_dim, embed_dim)
        self.final_layer_norm = LayerNorm(embed_dim)
        self.activation = {"relu": torch.relu_, "gelu": functional.gelu}[config.activation_fn]
        self.activation_dropout = Dropout(config.activation_dropout)
        self.dropout = Dropout(config.dropout)

    def forward(self, hidden_states: Tensor, attend_self: Sublayer, attend_source: Sublayer | None = None) -> Tensor:
        hidden_states = self._apply_residual(hidden_states, attend_self, self.self_attn_layer_norm)
        if attend_source:
            hidden_states = self._apply_residual(hidden_states, attend_source, self.encoder_attn_layer_norm)
        return self._apply_residual(hidden_states, self._apply_ffn, self.final_layer_norm)

    def _apply_ffn(self, hidden_states: Tensor) -> Tensor:
        return self.fc2(self.activation_dropout(self.activation(self.fc1(hidden_states))))

    def _apply_residual(self, hidden_states: Tensor, sublayer: Sublayer, norm: LayerNorm) -> Tensor:
        if self.normalize_before:
            return hidden_states + self.dropout(sublayer(norm(hidden_states)))
        return norm(hidden_states + self.dropout(sublayer(hidden_states)))
