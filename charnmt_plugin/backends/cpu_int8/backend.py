"""The int8 backend: a quantized copy of a model, its compiled beam search, and its decoder state."""

import math
import threading
from contextlib import AbstractContextManager, nullcontext
from itertools import batched

import numpy as np

from charnmt_plugin.backends.cpu_int8.candidates import convert_to_scores
from charnmt_plugin.backends.cpu_int8.kv_cache import KVCache, clear_kv_cache, create_kv_cache, ensure_free_slots
from charnmt_plugin.backends.cpu_int8.quantize import pad_features, quantize_decoder, quantize_encoder
from charnmt_plugin.backends.cpu_int8.search_loop import run_beam_search
from charnmt_plugin.backends.cpu_int8.simd import HAS_AVX2
from charnmt_plugin.backends.cpu_int8.stack_embeddings import StackEmbeddings
from charnmt_plugin.backends.cpu_int8.steps import QuantizedModel, decode_tokens, encode_source
from charnmt_plugin.backends.interface import BatchLimits, CandidateSelector
from charnmt_plugin.backends.threads import map_in_threads, raise_if_cancelled
from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.models.source import ModelSource
from charnmt_plugin.search.beam_search import BeamSearchState
from charnmt_plugin.search.hypothesis import Candidates, Hypothesis
from charnmt_plugin.search.options import SearchSettings

_INITIAL_SLOT_COUNT, _MAX_REUSED_SLOT_COUNT = 1024, 32_768
_MAX_BATCH_SIZE = 12  # More sentences would evict each other's keys and values from the CPU cache.


class Int8Backend:
    name = "cpu_int8"
    batch_limits = BatchLimits(max_hypotheses=48, max_slots=48_000)

    def __init__(self, model: ModelSource) -> None:
        config, weights = model.config, model.get_weight_arrays()
        self._encoder = quantize_encoder(weights, config)
        self._decoder = quantize_decoder(weights, config, model.target_vocab_size)
        self._target_embeddings = StackEmbeddings(weights, config, "decoder", model.hash_tables)
        if config.filters:
            from charnmt_plugin.backends.cpu_int8.conv_front_end import ConvFrontEnd  # It imports torch.

            self._embed_sources = ConvFrontEnd(model.get_module()).embed_sources
        else:
            self._embed_sources = StackEmbeddings(weights, config, "encoder", model.hash_tables).embed_sources
        self._thread_local = threading.local()

    @classmethod
    def is_supported(cls, config: ModelConfig, device: str, precision: Precision) -> bool:
        return HAS_AVX2 and device == "cpu" and precision in ("auto", "int8") and not config.is_recurrent

    def activate(self) -> AbstractContextManager[None]:
        return nullcontext()

    def search(
        self,
        sources: list[np.ndarray],
        max_lengths: np.ndarray,
        settings: SearchSettings,
        batch_size: int,
        thread_count: int,
    ) -> list[list[Hypothesis]]:
        thread_count = min(thread_count, len(sources))
        batch_size = min(batch_size, _MAX_BATCH_SIZE, math.ceil(len(sources) / thread_count))
        options, penalties = settings.options, pad_features(settings.penalties, math.inf)
        shared_inputs = *self._embed_in_threads(sources, thread_count), np.zeros(1, np.int64)

        def search_in_thread(_: int) -> list[list[Hypothesis]]:
            state = BeamSearchState(max_lengths, settings.character_counts, options, settings.margin, batch_size)
            slots = np.empty(len(sources), np.int64), np.empty(batch_size * options.beam, np.int64)
            inputs = *shared_inputs, *slots, batch_size, options.temperature, penalties
            self._reset_kv_cache()
            slot_count = 1
            while slot_count:
                raise_if_cancelled()
                state.ensure_free_nodes()
                cache = self.reserve_slots(slot_count)
                model = self.get_model(min(int(max_lengths.max()) + 1, cache.entries.shape[1]))
                slot_count = run_beam_search(model, cache, state.beams, *inputs)
            return state.get_results()

        # Only the thread that took a sentence has hypotheses for it.
        results = map_in_threads(search_in_thread, range(thread_count), thread_count)
        return [max(lists, key=len) for lists in zip(*results, strict=True)]

    def encode_batch(self, source_ids: list[np.ndarray], beam_size: int) -> "Int8DecoderState":
        embeddings, row_starts = self._embed_in_threads(source_ids, 1)
        self._reset_kv_cache()
        model, cache = self.get_model(1), self.reserve_slots(len(embeddings))
        slots = [encode_source(model, cache, source) for source in np.split(embeddings, row_starts[1:])[:-1]]
        return Int8DecoderState(self, np.array(slots))

    def create_candidate_selector(
        self, penalties: np.ndarray, temperature: float, top_k: int | None
    ) -> CandidateSelector:
        padded_penalties, token_ids = pad_features(penalties, math.inf), np.arange(len(penalties), dtype=np.int32)[None]

        def select_candidates(member_logits: list[np.ndarray]) -> Candidates:
            for logits in member_logits:
                convert_to_scores(logits, temperature, padded_penalties)
            scores = np.logaddexp.reduce(member_logits) - math.log(len(member_logits))
            return Candidates(np.ascontiguousarray(scores[:, : len(penalties)]), token_ids)

        return select_candidates

    def get_model(self, position_count: int) -> QuantizedModel:
        """Return the weights, with embeddings for at least `position_count` target positions."""
        return QuantizedModel(self._encoder, self._decoder, self._target_embeddings.get_tables(position_count))

    def reserve_slots(self, slot_count: int) -> KVCache:
        """Return this thread's KV cache, with at least `slot_count` free slots."""
        cache = self._thread_local.kv_cache = ensure_free_slots(self._thread_local.kv_cache, slot_count)
        return cache

    def _embed_in_threads(self, sources: list[np.ndarray], thread_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated embeddings, and each source's first row, followed by the row count."""
        chunks = [list(chunk) for chunk in batched(sources, math.ceil(len(sources) / thread_count))]
        embeddings, lengths = zip(*map_in_threads(self._embed_sources, chunks, thread_count), strict=True)
        return np.concatenate(embeddings), np.concatenate([[0], *lengths]).cumsum()

    def _reset_kv_cache(self) -> None:
        """Free all slots. A thread reuses its KV cache across batches, which avoids page faults."""
        cache = getattr(self._thread_local, "kv_cache", None)
        if cache is None or cache.entries.shape[1] > _MAX_REUSED_SLOT_COUNT:
            num_layers, entry_size = len(self._decoder.weight_offsets) - 1, self._decoder.kv_entry_size
            self._thread_local.kv_cache = create_kv_cache(num_layers, entry_size, _INITIAL_SLOT_COUNT)
        clear_kv_cache(self._thread_local.kv_cache)


class Int8DecoderState:
    """The step interface, for sampling and ensembles. Its logits are padded with -inf."""

    def __init__(self, backend: Int8Backend, slots: np.ndarray) -> None:
        self._backend = backend
        self._slots = slots  # [num_hypotheses]
        self._length = 0

    def decode_step(self, token_ids: np.ndarray, parent_indices: np.ndarray) -> np.ndarray:
        self._length += 1
        model, cache = self._backend.get_model(self._length), self._backend.reserve_slots(len(token_ids))
        logits, self._slots = decode_tokens(model, cache, token_ids, self._slots[parent_indices])
        return logits
