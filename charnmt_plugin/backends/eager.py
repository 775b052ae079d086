"""The eager backend: torch's own operators, for every architecture, device and floating-point precision."""

from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from charnmt_plugin.backends.candidates import create_candidate_selector, select_top_candidates
from charnmt_plugin.backends.interface import BatchLimits, CandidateSelector, DecoderState
from charnmt_plugin.backends.torch_context import use_inference_device
from charnmt_plugin.models import char_rnn
from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.layers import Attention, build_attention_bias
from charnmt_plugin.models.packing import copy_to_device, pad_batch
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.models.seq2seq import EncoderOutput, Seq2SeqModel
from charnmt_plugin.models.source import ModelSource
from charnmt_plugin.models.transformer import Decoder, StepInputBuilder

_INITIAL_CAPACITY = 64  # In positions. The KV cache doubles when it is full.


class EagerBackend:
    name = "eager"

    def __init__(self, model: ModelSource) -> None:
        with use_inference_device(torch.device(model.device_name)):
            self._model = model.get_module().cast_for_inference()
        self.batch_limits = get_eager_batch_limits(self._model.device)

    @classmethod
    def is_supported(cls, config: ModelConfig, device: str, precision: Precision) -> bool:
        return precision != "int8"

    def encode_batch(self, source_ids: list[np.ndarray], beam_size: int) -> DecoderState:
        encoder_output = self._model.encode(pad_batch(source_ids))
        return create_eager_state(self._model, encoder_output, beam_size)

    def activate(self) -> AbstractContextManager[None]:
        return use_inference_device(self._model.device)

    def create_candidate_selector(
        self, penalties: np.ndarray, temperature: float, top_k: int | None
    ) -> CandidateSelector:
        device_penalties = copy_to_device(penalties, self._model.device)
        top_k = None if device_penalties.is_cpu else top_k
        return create_candidate_selector(select_top_candidates, device_penalties, temperature, top_k)


def get_eager_batch_limits(device: torch.device) -> BatchLimits:
    return BatchLimits(320, 72_000) if device.type == "cpu" else BatchLimits(4_096, 360_000)


def create_eager_state(model: Seq2SeqModel, encoder_output: EncoderOutput, beam_size: int) -> DecoderState:
    if model.config.is_recurrent:
        return RnnDecoderState(model.decoder, encoder_output)
    return EagerDecoderState(model.decoder, encoder_output, beam_size)


class RnnDecoderState:
    def __init__(self, decoder: char_rnn.Decoder, encoder_output: EncoderOutput) -> None:
        self._decoder = decoder
        self._memory, self._states = decoder.initialize_states(encoder_output)

    def decode_step(self, token_ids: np.ndarray, parent_indices: np.ndarray) -> Tensor:
        tokens, parents = copy_to_device(np.stack([token_ids, parent_indices]), self._memory.keys.device)
        self._memory = char_rnn.AttentionMemory(*(tensor.index_select(0, parents) for tensor in self._memory))
        states = [state.index_select(0, parents) for state in self._states]
        embeddings = self._decoder.embed_inputs(tokens, self._memory.keys.dtype)
        self._states, features, _ = self._decoder.compute_step(embeddings, states, self._memory)
        return self._decoder.compute_logits(features)


class EagerDecoderState:
    """A KV cache with `beam_size` slots per sentence and position, which is never reordered.

    A hypothesis writes the slot of its beam index, and attends to the sentence's slots through a mask of its prefix.
    With beam_size 2, a prefix that had the beam indices 0 and then 1 has the mask [1 0 | 0 1].
    """

    def __init__(self, decoder: Decoder, encoder_output: EncoderOutput, beam_size: int) -> None:
        memory, source_layout, self._source_bias = encoder_output
        self._decoder = decoder
        self._beam_size = beam_size
        self._position = 0
        self._host_batch_indices = np.arange(len(self._source_bias))  # [num_hypotheses]
        self._input_builder = StepInputBuilder(decoder, len(self._source_bias))
        # Per layer, keys and then values, each [num_heads, batch_size, slots, head_dim].
        self._source_kv = [
            layer.encoder_attn.split_heads(layer.encoder_attn.project_kv(memory), source_layout)
            for layer in decoder.layers
        ]
        num_heads, batch_size, _, head_dim = self._source_kv[0][0].shape
        shape = (2 * num_heads, batch_size, _INITIAL_CAPACITY * beam_size, head_dim)
        self._kv_caches = [memory.new_zeros(shape) for _ in decoder.layers]
        self._prefix_mask = memory.new_zeros((batch_size, 0), dtype=torch.bool)  # [num_hypotheses, slots]

    def decode_step(self, token_ids: np.ndarray, parent_indices: np.ndarray) -> Tensor:
        self._host_batch_indices = self._host_batch_indices[parent_indices]
        self._drop_finished_sentences()
        self._ensure_capacity()
        batch_indices = self._host_batch_indices
        beam_indices = np.arange(len(parent_indices)) - np.searchsorted(batch_indices, batch_indices)
        inputs = self._input_builder.build_inputs(token_ids, parent_indices)
        # Stacked, so that a step makes one copy to the device.
        fields = parent_indices, batch_indices, beam_indices, inputs.token_ids, inputs.positions
        stacked = copy_to_device(np.vstack([*fields, inputs.ngram_ids.T]), self._prefix_mask.device)
        parents, self._batch_indices, self._beam_indices, tokens, positions = stacked[: len(fields)]
        ngram_ids = stacked[len(fields) :].T
        attention_bias = self._extend_prefix_mask(parents)

        decoder = self._decoder
        embeddings = decoder.embed_inputs(tokens, positions, ngram_ids, self._position + 1)
        hidden_states = decoder.dropout(embeddings.to(attention_bias.dtype))
        for layer, kv_cache, source_kv in zip(decoder.layers, self._kv_caches, self._source_kv, strict=True):
            attend_self = partial(self._attend_self, layer.self_attn, kv_cache, attention_bias)
            attend_source = partial(self._attend_source, layer.encoder_attn, source_kv)
            hidden_states = layer(hidden_states, attend_self, attend_source)
        self._position += 1
        return decoder.compute_logits(hidden_states)

    def _extend_prefix_mask(self, parent_indices: Tensor) -> Tensor:
        """Add this step's slots to the mask, and return the [batch_size, beam_size, slots] self-attention bias."""
        step_mask = self._beam_indices[:, None] == torch.arange(self._beam_size, device=parent_indices.device)
        self._prefix_mask = torch.cat([self._prefix_mask[parent_indices], step_mask], dim=1)
        attention_mask = self._prefix_mask.new_ones(len(self._source_bias), self._beam_size, self._prefix_mask.shape[1])
        attention_mask[self._batch_indices, self._beam_indices] = self._prefix_mask
        return build_attention_bias(attention_mask, self._source_bias.dtype)

    def _attend_self(
        self, attention: Attention, kv_cache: Tensor, attention_bias: Tensor, hidden_states: Tensor
    ) -> Tensor:
        embed_dim = hidden_states.shape[1]
        queries, keys_values = attention.project_qkv(hidden_states).split([embed_dim, 2 * embed_dim], dim=1)
        slots = self._position * self._beam_size + self._beam_indices
        kv_cache[:, self._batch_indices, slots] = keys_values.unflatten(1, (len(kv_cache), -1)).transpose(0, 1)
        prefix_kv = kv_cache[:, :, : attention_bias.shape[-1]].chunk(2)
        return self._compute_attention(attention, queries, prefix_kv, attention_bias)

    def _attend_source(self, attention: Attention, source_kv: tuple[Tensor, ...], hidden_states: Tensor) -> Tensor:
        return self._compute_attention(attention, attention.q_proj(hidden_states), source_kv, self._source_bias)

    def _compute_attention(
        self, attention: Attention, queries: Tensor, keys_values: tuple[Tensor, ...], attention_bias: Tensor
    ) -> Tensor:
        num_heads, batch_size, _, head_dim = keys_values[0].shape
        padded_queries = queries.new_zeros(num_heads, batch_size, self._beam_size, head_dim)
        queries = queries.unflatten(1, (num_heads, head_dim)).transpose(0, 1)
        padded_queries[:, self._batch_indices, self._beam_indices] = queries
        outputs = attention.compute_attention(padded_queries, *keys_values, attention_bias=attention_bias)
        return attention.out_proj(outputs[:, self._batch_indices, self._beam_indices].transpose(0, 1).flatten(1))

    def _drop_finished_sentences(self) -> None:
        """Compact the batch once at least half of its sentences have no hypothesis left."""
        active_indices, compacted_indices = np.unique(self._host_batch_indices, return_inverse=True)
        if 2 * len(active_indices) <= len(self._source_bias):
            self._host_batch_indices = compacted_indices
            active = copy_to_device(active_indices, self._source_bias.device)
            self._source_bias = self._source_bias[active]
            self._source_kv = [(keys[:, active], values[:, active]) for keys, values in self._source_kv]
            self._kv_caches = [kv_cache[:, active] for kv_cache in self._kv_caches]

    def _ensure_capacity(self) -> None:
        if self._position * self._beam_size == self._kv_caches[0].shape[2]:
            self._kv_caches = [torch.cat([kv_cache, torch.zeros_like(kv_cache)], dim=2) for kv_cache in self._kv_caches]
