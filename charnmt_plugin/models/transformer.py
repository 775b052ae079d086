"""The Transformer of every --arch except char_rnn, with an optional encoder front-end."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from charnmt_plugin.models.config import ModelConfig, StackConfig
from charnmt_plugin.models.conv_pool_highway import ConvPoolHighway
from charnmt_plugin.models.dropout import Dropout
from charnmt_plugin.models.embeddings import Embedding, PositionEmbedding
from charnmt_plugin.models.layers import (
    Layer,
    LayerNorm,
    ModuleList,
    PaddedAttention,
    build_attention_bias,
)
from charnmt_plugin.models.linear import linear
from charnmt_plugin.models.ngram_embeddings import NGRAM_COUNT, IncrementalNgramHasher, NgramHasher, WordPool
from charnmt_plugin.models.packing import PackedLayout
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.models.seq2seq import EncoderOutput, Seq2SeqModel
from charnmt_plugin.tokenization.vocabulary import TokenHashTable


class StepInputs(NamedTuple):
    """The decoder's inputs for one search step: C-contiguous int64 arrays, one row per hypothesis."""

    token_ids: np.ndarray  # [num_hypotheses]
    positions: np.ndarray  # [num_hypotheses]: the step's index, or the word index with --word-positions
    ngram_ids: np.ndarray  # [num_hypotheses, NGRAM_COUNT with --decoder-ngrams, otherwise 0]


class _LayerStack(nn.Module):
    embed_tokens: Embedding

    def __init__(self, config: ModelConfig, stack: StackConfig, *, has_cross_attention: bool) -> None:
        super().__init__()
        self.dropout = Dropout(config.dropout)
        self.normalize_before = stack.normalize_before
        self.layers = ModuleList(
            Layer(config, stack, has_cross_attention=has_cross_attention) for _ in range(stack.num_layers)
        )
        self.layer_norm = LayerNorm(stack.embed_dim) if stack.normalize_before else nn.Identity()
        self.embed_positions = PositionEmbedding(stack.embed_dim, stack.learned_position_count)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def embed_with_positions(self, token_ids: Tensor, positions: Tensor, max_length: int) -> Tensor:
        """Return the sum of the token and position embeddings. `positions` must be below `max_length`."""
        embedding = self.embed_tokens
        return torch.add(self.embed_positions(positions, max_length), embedding(token_ids), alpha=embedding.scale)


class Encoder(_LayerStack):
    def __init__(
        self, config: ModelConfig, vocab_size: int, shared_embedding: Embedding | None, hasher: NgramHasher | None
    ) -> None:
        super().__init__(config, config.encoder, has_cross_attention=False)
        self.front: nn.Module | None = None
        if config.filters:
            self.front = ConvPoolHighway(config, vocab_size)
        elif hasher:
            self.front = WordPool(hasher, config.encoder_embed_dim)
        else:
            self.embed_tokens = shared_embedding or Embedding(vocab_size, config.encoder_embed_dim)

    def embed_batch(
        self, source: Tensor, dtype: torch.dtype, front_end: nn.Module | None = None
    ) -> tuple[Tensor, PackedLayout]:
        """Return the packed embeddings of the padded `source`, and their layout. `front_end` overrides `self.front`."""
        token_ids, layout = PackedLayout.from_padded(source, self.device)
        if front_end := front_end or self.front:
            embeddings, pooled_layout = front_end(token_ids, layout, dtype)
            return embeddings + self.embed_positions(pooled_layout.positions, source.shape[1]), pooled_layout
        return self.embed_with_positions(token_ids, layout.positions, source.shape[1]), layout

    def forward(self, source: Tensor, dtype: torch.dtype) -> EncoderOutput:
        embeddings, layout = self.embed_batch(source, dtype)
        attention_bias = build_attention_bias(layout.mask[:, None], dtype)
        self_attention = PaddedAttention([layout], attention_bias)
        hidden_states = self.dropout(embeddings.to(dtype))
        for layer in self.layers:
            hidden_states = layer(hidden_states, partial(layer.self_attn, attend=self_attention))
        return EncoderOutput(self.layer_norm(hidden_states), layout, attention_bias)


class Decoder(_LayerStack):
    def __init__(
        self, config: ModelConfig, vocab_size: int, shared_embedding: Embedding | None, hasher: NgramHasher | None
    ) -> None:
        super().__init__(config, config.decoder, has_cross_attention=True)
        self.vocab_size = vocab_size
        self.embed_tokens = shared_embedding or Embedding(vocab_size, config.decoder_embed_dim)
        is_tied = config.share_decoder_input_output_embed
        self.output_projection = self.embed_tokens if is_tied else Embedding(vocab_size, config.decoder_embed_dim)
        self.hasher, self.uses_word_positions = hasher, config.word_positions
        # With zero initialization, a child model that adds n-grams starts with its parent's outputs.
        self.ngrams = (
            nn.Parameter(torch.zeros(config.ngram_rows, config.decoder_embed_dim)) if config.decoder_ngrams else None
        )

    def embed_batch(self, prev_output_tokens: Tensor) -> tuple[Tensor, PackedLayout]:
        """Return the packed embeddings of the padded `prev_output_tokens`, and their layout."""
        token_ids, layout = PackedLayout.from_padded(prev_output_tokens, self.device)
        positions, ngram_ids = layout.positions, None
        if self.hasher:
            _, word_indices, ngram_ids = self.hasher(token_ids, layout)
            positions = word_indices if self.uses_word_positions else positions
        return self.embed_inputs(token_ids, positions, ngram_ids, prev_output_tokens.shape[1]), layout

    def embed_inputs(self, token_ids: Tensor, positions: Tensor, ngram_ids: Tensor | None, max_length: int) -> Tensor:
        """Return the sum of the token, position and n-gram embeddings. `positions` must be below `max_length`."""
        embeddings = self.embed_with_positions(token_ids, positions, max_length)
        if self.ngrams is None or ngram_ids is None:
            return embeddings
        return torch.add(embeddings, functional.embedding(ngram_ids, self.ngrams).sum(1), alpha=self.embed_tokens.scale)

    def forward(
        self, prev_output_tokens: Tensor, encoder_output: EncoderOutput, alignments: list[Tensor] | None = None
    ) -> Tensor:
        """Return [batch_size, length, vocab_size] logits.

        Each layer appends its [batch_size, length, source_length] cross-attention weights to `alignments`.
        """
        embeddings, layout = self.embed_batch(prev_output_tokens)
        memory, source_layout, source_bias = encoder_output
        length = layout.mask.shape[1]
        # Padding is on the right, so the causal mask also masks it.
        causal_mask = memory.new_ones(1, length, length, dtype=torch.bool).tril()
        self_attention = PaddedAttention([layout], build_attention_bias(causal_mask, memory.dtype))
        cross_attention = PaddedAttention([layout, source_layout], source_bias, alignments)
        hidden_states = self.dropout(embeddings.to(memory.dtype))
        for layer in self.layers:
            attend_source = partial(layer.encoder_attn, attend=cross_attention, memory=memory)
            hidden_states = layer(hidden_states, partial(layer.self_attn, attend=self_attention), attend_source)
        return layout.pad_rows(self.compute_logits(hidden_states), prev_output_tokens.shape[1])

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.project_output(self.layer_norm(hidden_states))

    def project_output(self, normalized_states: Tensor) -> Tensor:
        # An embedding matrix shared with a larger source vocabulary has rows that the target never uses.
        return linear(normalized_states, self.output_projection.weight[: self.vocab_size])


class StepInputBuilder:
    """Tracks the positions and n-grams of one batch's hypotheses during search."""

    def __init__(self, decoder: Decoder, batch_size: int) -> None:
        self._hasher = IncrementalNgramHasher(decoder.hasher, batch_size) if decoder.hasher else None
        self._uses_word_positions = decoder.uses_word_positions
        self.ngram_count = 0 if decoder.ngrams is None else NGRAM_COUNT
        self._position = 0

    def build_inputs(self, token_ids: np.ndarray, parent_indices: np.ndarray) -> StepInputs:
        """Return the next step's inputs. The arguments are those of `DecoderState.decode_step`."""
        positions = np.empty(len(token_ids), np.int64)
        positions.fill(self._position)  # Faster than `np.full`.
        self._position += 1
        if self._hasher:
            word_indices, ngram_ids = self._hasher.decode_step(token_ids, parent_indices)
            positions = word_indices if self._uses_word_positions else positions
            ngram_ids = np.ascontiguousarray(ngram_ids[:, : self.ngram_count])
        else:
            ngram_ids = np.empty((len(token_ids), 0), np.int64)
        return StepInputs(np.ascontiguousarray(token_ids, np.int64), positions, ngram_ids)


class Transformer(Seq2SeqModel):
    def __init__(
        self,
        config: ModelConfig,
        source_vocab_size: int,
        target_vocab_size: int,
        precision: Precision = "auto",
        hash_tables: tuple[TokenHashTable, TokenHashTable] | None = None,
    ) -> None:
        super().__init__(config, precision)
        self.hash_tables, shared_embedding = hash_tables, None
        if config.share_all_embeddings:
            shared_embedding = Embedding(max(source_vocab_size, target_vocab_size), config.decoder_embed_dim)
        source_hasher = target_hasher = None
        if hash_tables and config.pool_words:
            source_hasher = NgramHasher(hash_tables[0], config.ngram_rows)
        if hash_tables and (config.decoder_ngrams or config.word_positions):
            target_hasher = NgramHasher(hash_tables[1], config.ngram_rows)
        self.encoder = Encoder(config, source_vocab_size, shared_embedding, source_hasher)
        self.decoder = Decoder(config, target_vocab_size, shared_embedding, target_hasher)
