"""Banar et al.'s encoder front-end: convolutions, max-pooling and highway layers downsample the source."""

import torch
from torch import Tensor, nn

from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.embeddings import Embedding
from charnmt_plugin.models.layers import Linear
from charnmt_plugin.models.packing import PackedLayout


class Highway(nn.Module):
    def __init__(self, num_channels: int) -> None:
        super().__init__()
        # The gain gives each half Glorot's scale.
        self.transform_and_gate = Linear(num_channels, 2 * num_channels, gain=1.5**0.5)
        nn.init.constant_(self.transform_and_gate.bias[num_channels:], -2.0)  # Initially close to the identity.

    def forward(self, hidden_states: Tensor) -> Tensor:
        transformed, gate = self.transform_and_gate(hidden_states).chunk(2, dim=1)
        return torch.lerp(hidden_states, transformed.relu(), gate.sigmoid())


class ConvPoolHighway(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.stride = config.pool_stride
        self.embed_tokens = Embedding(vocab_size, config.char_embed_dim)
        # A convolution with kernel size k is a linear layer on k adjacent embeddings.
        self.convolutions = nn.ModuleList(
            Linear(kernel_size * config.char_embed_dim, filter_count)
            for kernel_size, filter_count in enumerate(config.filters, 1)
        )
        num_channels = sum(config.filters)
        self.highways = nn.Sequential(*(Highway(num_channels) for _ in range(config.highway_layers)))
        if not config.is_recurrent:
            self.projection = Linear(num_channels, config.encoder_embed_dim)

    def forward(self, token_ids: Tensor, char_layout: PackedLayout, dtype: torch.dtype) -> tuple[Tensor, PackedLayout]:
        hidden_states, pooled_layout = self.compute_pooled_features(token_ids, char_layout, dtype)
        return self.projection(hidden_states), pooled_layout

    def compute_pooled_features(
        self, token_ids: Tensor, char_layout: PackedLayout, dtype: torch.dtype
    ) -> tuple[Tensor, PackedLayout]:
        """Return the [pooled rows, num_channels] features before the projection, and their layout."""
        pooled_layout = PackedLayout(-(-char_layout.host_lengths // self.stride), token_ids.device)
        contexts = self._gather_contexts(token_ids, char_layout, pooled_layout, dtype)
        center = contexts.shape[1] // 2
        features = []
        for kernel_size, convolution in enumerate(self.convolutions, 1):
            start = center - kernel_size // 2
            convolved = convolution(contexts[:, start : start + kernel_size].flatten(1))
            features.append(convolved.unflatten(0, (-1, self.stride)).amax(1))
        # ReLU commutes with the maximum, and is cheaper after it.
        return self.highways(torch.cat(features, dim=1).relu()), pooled_layout

    def _gather_contexts(
        self, token_ids: Tensor, char_layout: PackedLayout, pooled_layout: PackedLayout, dtype: torch.dtype
    ) -> Tensor:
        """Return the embeddings around each character: [pooled rows × stride, max_kernel_size, char_embed_dim].

        Pooling windows start at each sentence's first character, so the output does not depend on the batch.
        """
        device, max_kernel_size = token_ids.device, len(self.convolutions)
        lengths = char_layout.lengths[pooled_layout.batch_indices, None]
        centers = pooled_layout.positions[:, None] * self.stride + torch.arange(self.stride, device=device)
        # A short last window repeats the last character, which does not change its maximum.
        offsets = torch.arange(max_kernel_size, device=device) - max_kernel_size // 2
        positions = centers.minimum(lengths - 1)[..., None] + offsets
        is_in_sentence = (positions >= 0) & (positions < lengths[..., None])
        starts = char_layout.starts[pooled_layout.batch_indices, None, None]
        row_indices = (starts + positions).where(is_in_sentence, len(token_ids))
        embeddings = (self.embed_tokens(token_ids) * self.embed_tokens.scale).to(dtype)
        with_zero_row = nn.functional.pad(embeddings, (0, 0, 0, 1))
        return with_zero_row.index_select(0, row_indices.flatten()).unflatten(0, (-1, max_kernel_size))
