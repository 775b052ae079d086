"""A search step as one CUDA graph, over a KV cache that is written once and never reordered."""

from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from charnmt_plugin.backends.candidates import create_candidate_selector
from charnmt_plugin.backends.cuda.attention import attend_prefix, attend_source, extend_slot_table
from charnmt_plugin.backends.cuda.candidates import select_candidates
from charnmt_plugin.backends.cuda.fused_layers import VarlenAttention, run_layers
from charnmt_plugin.backends.cuda.graph_capture import CudaGraphCapturer, next_power_of_two
from charnmt_plugin.backends.cuda.support import supports_triton_kernels, supports_varlen_layers
from charnmt_plugin.backends.cuda.triton_setup import configure_triton
from charnmt_plugin.backends.interface import BatchLimits, CandidateSelector, DecoderState
from charnmt_plugin.backends.torch_context import use_inference_device
from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.embeddings import get_sinusoid_table
from charnmt_plugin.models.layers import Attention, fuse_projections
from charnmt_plugin.models.packing import PackedLayout, copy_to_device, pad_batch
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.models.seq2seq import Seq2SeqModel
from charnmt_plugin.models.source import ModelSource
from charnmt_plugin.models.transformer import Decoder, StepInputBuilder

_MIN_ROWS, _MIN_POSITIONS = 16, 256  # A graph's minimum shape. Each new shape costs a graph capture.


class _GraphInputs[Array: (np.ndarray, Tensor)](NamedTuple):
    """A step's inputs, one value per row. They are views of one int32 buffer, which is copied to the device at once."""

    slots: Array  # The KV cache slot that the row writes.
    table_rows: Array  # Its row in the slot table.
    parent_table_rows: Array
    prefix_lengths: Array
    source_slots: Array  # The first slot of its source.
    source_lengths: Array
    token_ids: Array
    positions: Array
    ngram_ids: Array  # [rows, ngram_count]


_VECTOR_FIELD_COUNT = len(_GraphInputs._fields) - 1


def _split_fields[Array: (np.ndarray, Tensor)](buffer: Array) -> _GraphInputs[Array]:
    """Return the named views of a [_VECTOR_FIELD_COUNT + ngram_count, rows] buffer."""
    return _GraphInputs._make([*buffer[:_VECTOR_FIELD_COUNT], buffer[_VECTOR_FIELD_COUNT:].T])


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input_buffer: Tensor
    logits: Tensor
    sinusoids: Tensor  # The graph reads this tensor, so it must stay allocated after eviction from its LRU cache.


class CudaGraphBackend:
    """Captures one graph per step shape. It is not thread-safe, and decodes one batch at a time."""

    name = "cuda_graph"

    def __init__(self, model: ModelSource) -> None:
        configure_triton()
        with use_inference_device(torch.device(model.device_name)):
            self._initialize_buffers(model.get_module().cast_for_inference())

    def _initialize_buffers(self, model: Seq2SeqModel) -> None:
        self._model = model
        layers = model.decoder.layers
        self._qkv_projections = {layer.self_attn: fuse_projections(*layer.self_attn.projections) for layer in layers}
        self._source_projection = fuse_projections(
            *(projection for layer in layers for projection in layer.encoder_attn.projections[1:])
        )
        # [slots, layers × keys and values]: the source's positions, then each row of each step.
        self._kv_cache = self._source_projection[0].new_empty(0, len(self._source_projection[0]))
        # [2 × rows, positions]. Even steps write the even rows and read the odd ones, and odd steps the reverse.
        self._slot_table = self._kv_cache.new_empty((0, 0), dtype=torch.int32)
        self._discard_graphs()
        total_memory = torch.cuda.get_device_properties(model.device).total_memory
        slot_size = self._kv_cache.shape[1] * self._kv_cache.itemsize
        self.batch_limits = BatchLimits(max_hypotheses=32_768, max_slots=total_memory // 4 // slot_size)

    @classmethod
    def is_supported(cls, config: ModelConfig, device: str, precision: Precision) -> bool:
        return precision != "int8" and supports_triton_kernels(config, torch.device(device))

    def activate(self) -> AbstractContextManager[None]:
        return use_inference_device(self._model.device)

    def create_candidate_selector(
        self, penalties: np.ndarray, temperature: float, top_k: int | None
    ) -> CandidateSelector:
        device_penalties = copy_to_device(penalties, self._model.device)
        return create_candidate_selector(select_candidates, device_penalties, temperature, top_k)

    def encode_batch(self, source_ids: list[np.ndarray], beam_size: int) -> DecoderState:
        hidden_states, layout = self._run_encoder(pad_batch(source_ids))
        slot_count = max(len(hidden_states), min(4 * len(hidden_states), self.batch_limits.max_slots // 2))
        self._ensure_capacity(slot_count, len(source_ids), _MIN_POSITIONS)
        weight, bias = self._source_projection
        torch.addmm(bias, hidden_states, weight.T, out=self._kv_cache[: len(hidden_states)])
        return CudaGraphDecoderState(self, self._model.decoder, layout)

    def run_step(self, host_buffer: Tensor, position: int, slot_count: int) -> Tensor:
        """Return the logits for the buffer of a `_GraphInputs`. The next step overwrites them.

        `slot_count` is the number of KV cache slots in use after this step, including those of padding rows.
        """
        row_count, max_length = host_buffer.shape[1], max(next_power_of_two(position + 1), _MIN_POSITIONS)
        self._ensure_capacity(slot_count, row_count, max_length)
        if captured := self._graphs.get((row_count, max_length)):
            captured.input_buffer.copy_(host_buffer, non_blocking=True)
            captured.graph.replay()
            return captured.logits
        input_buffer = host_buffer.to(self._kv_cache.device, non_blocking=True, copy=True)
        compute_logits = partial(self._compute_logits, _split_fields(input_buffer), max_length)
        logits = self._capturer.warm_up(compute_logits)
        try:
            graph, graph_logits = self._capturer.capture_graph(compute_logits)
        except torch.OutOfMemoryError:  # A memory pool whose only graph failed cannot be used again.
            self._discard_graphs()
            raise
        sinusoids = get_sinusoid_table(max_length, self._model.config.decoder_embed_dim, input_buffer.device)
        self._graphs[row_count, max_length] = _CapturedStep(graph, input_buffer, graph_logits, sinusoids)
        return logits

    def _run_encoder(self, source: Tensor) -> tuple[Tensor, PackedLayout]:
        if not supports_varlen_layers(self._model):
            return self._model.encode(source)[:2]
        encoder, dtype = self._model.encoder, self._kv_cache.dtype
        hidden_states, layout = encoder.embed_batch(source, dtype)
        offsets = copy_to_device(np.append(layout.host_starts, layout.token_count).astype(np.int32), encoder.device)
        attend = VarlenAttention(offsets, offsets, int(layout.host_lengths.max()))
        return run_layers(encoder, hidden_states[: layout.token_count].to(dtype), attend), layout

    def _discard_graphs(self) -> None:
        self._graphs: dict[tuple[int, int], _CapturedStep] = {}
        self._capturer = CudaGraphCapturer(self._model.device)

    def _ensure_capacity(self, slot_count: int, row_count: int, position_count: int) -> None:
        is_cache_full = slot_count > self._kv_cache.shape[0]
        is_table_full = 2 * row_count > self._slot_table.shape[0] or position_count > self._slot_table.shape[1]
        if not (is_cache_full or is_table_full):
            return
        self._discard_graphs()  # They hold the old addresses. This comes first, because either allocation can fail.
        if is_cache_full:
            self._kv_cache = _grow_tensor(self._kv_cache, 2 * slot_count, self._kv_cache.shape[1])
        if is_table_full:
            self._slot_table = _grow_tensor(self._slot_table, 16 * next_power_of_two(row_count), position_count)
        torch.cuda.empty_cache()  # Only this frees a discarded graph's memory.

    def _compute_logits(self, inputs: _GraphInputs[Tensor], max_length: int) -> Tensor:
        decoder, slot_table = self._model.decoder, self._slot_table
        extend_slot_table(slot_table, inputs.table_rows, inputs.parent_table_rows, inputs.prefix_lengths, inputs.slots)
        kv_caches = {}
        for layer, kv_cache in zip(decoder.layers, self._kv_cache.chunk(len(decoder.layers), dim=1), strict=True):
            kv_caches[layer.self_attn] = kv_caches[layer.encoder_attn] = kv_cache

        def compute_self_attention(attention: Attention, hidden_states: Tensor) -> Tensor:
            projections = functional.linear(hidden_states, *self._qkv_projections[attention])
            prefixes = slot_table, inputs.table_rows, inputs.prefix_lengths
            return attend_prefix(projections, attention.num_heads, kv_caches[attention], *prefixes)

        def compute_cross_attention(attention: Attention, hidden_states: Tensor) -> Tensor:
            sources = inputs.source_slots, inputs.source_lengths
            return attend_source(attention.q_proj(hidden_states), attention.num_heads, kv_caches[attention], *sources)

        embeddings = decoder.embed_inputs(inputs.token_ids, inputs.positions, inputs.ngram_ids, max_length)
        hidden_states = embeddings.to(self._kv_cache.dtype)
        hidden_states = run_layers(decoder, hidden_states, compute_self_attention, compute_cross_attention)
        return decoder.project_output(hidden_states)


def _grow_tensor(tensor: Tensor, row_count: int, column_count: int) -> Tensor:
    grown = tensor.new_empty(max(row_count, len(tensor)), max(column_count, tensor.shape[1]))
    grown[: len(tensor), : tensor.shape[1]] = tensor
    return grown


class CudaGraphDecoderState:
    """Assigns KV cache slots on the host, and fills each step's `_GraphInputs`."""

    def __init__(self, backend: CudaGraphBackend, decoder: Decoder, source_layout: PackedLayout) -> None:
        self._backend = backend
        self._input_builder = StepInputBuilder(decoder, len(source_layout.host_lengths))
        self._is_cuda = decoder.device.type == "cuda"
        self._position = 0
        self._used_slot_count = source_layout.token_count
        self._source_slots = source_layout.host_starts.astype(np.int32)  # [num_hypotheses]
        self._source_lengths = source_layout.host_lengths.astype(np.int32)

    def decode_step(self, token_ids: np.ndarray, parent_indices: np.ndarray) -> Tensor:
        row_count, parity, first_slot = len(token_ids), self._position % 2, self._used_slot_count
        step_inputs = self._input_builder.build_inputs(token_ids, parent_indices)
        self._source_slots = self._source_slots[parent_indices]
        self._source_lengths = self._source_lengths[parent_indices]
        # Pad to the graph's row count. Padding rows attend to one source slot; the next step overwrites their slots.
        padded_count = max(next_power_of_two(row_count), _MIN_ROWS)
        # torch reuses pinned memory only after the copy that reads it has completed.
        field_count = _VECTOR_FIELD_COUNT + self._input_builder.ngram_count
        buffer = torch.empty(field_count, padded_count, dtype=torch.int32, pin_memory=self._is_cuda)
        array = buffer.numpy()
        array.fill(0)
        inputs = _split_fields(array)
        inputs.slots[:] = np.arange(first_slot, first_slot + padded_count, dtype=np.int32)
        inputs.table_rows[:] = np.arange(parity, 2 * padded_count, 2, dtype=np.int32)
        inputs.parent_table_rows[:row_count] = 2 * parent_indices + (1 - parity)
        inputs.prefix_lengths[:row_count] = self._position
        inputs.source_slots[:row_count] = self._source_slots
        inputs.source_lengths[:row_count] = self._source_lengths
        inputs.source_lengths[row_count:] = 1
        inputs.token_ids[:row_count] = step_inputs.token_ids
        inputs.positions[:row_count] = step_inputs.positions
        inputs.ngram_ids[:row_count] = step_inputs.ngram_ids
        logits = self._backend.run_step(buffer, self._position, first_slot + padded_count)
        self._position += 1
        self._used_slot_count += row_count
        return logits[:row_count]
