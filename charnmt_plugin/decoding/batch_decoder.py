"""The search loop: beam search or sampling over any number of sources, on the selected backend."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import chain

import numpy as np

from charnmt_plugin.backends.interface import BatchLimits, CompiledSearchBackend, DecodingBackend
from charnmt_plugin.backends.selection import select_backend
from charnmt_plugin.backends.threads import get_thread_count, map_in_threads
from charnmt_plugin.data.length_statistics import LengthStatistics
from charnmt_plugin.decoding.batching import (
    SourceTooLargeError,
    decode_with_oom_retry,
    get_max_batch_size,
    make_batches,
    make_queues,
    sort_sources,
)
from charnmt_plugin.decoding.step_search import search_step_by_step
from charnmt_plugin.errors import InputError
from charnmt_plugin.models.source import ModelSource
from charnmt_plugin.search.hypothesis import Hypothesis, SearchFunction, make_empty_hypothesis
from charnmt_plugin.search.numba_jit import load_registered_kernels
from charnmt_plugin.search.options import SearchOptions, SearchSettings
from charnmt_plugin.tokenization.tokenizer import UNK
from charnmt_plugin.tokenization.vocabulary import VocabularyPair

_MAX_OUTPUT_LENGTH = 2**30  # The search counts tokens and characters in int32.
_MAX_SAMPLING_SCORES = 2**24  # Hypotheses × vocab_size: sampling copies a step's whole distribution to the host.


def load_kernels(backend_name: str = "cpu_int8") -> None:
    """Load the Numba kernels of a backend from the cache, and compile those that it lacks. `cpu_int8` has them all.

    This module's imports register them. `BatchDecoder` calls this itself, so other callers only prefill the cache.
    """
    load_registered_kernels(("charnmt_plugin.search.", f"charnmt_plugin.backends.{backend_name}."))


class BatchDecoder:
    """Decodes with one model or an ensemble. Its backends copy the weights, so it must be rebuilt when they change."""

    def __init__(self, models: Sequence[ModelSource], vocabularies: VocabularyPair, lengths: LengthStatistics) -> None:
        self._models, self._vocabularies, self._lengths = models, vocabularies, lengths
        self._device = models[0].device_name
        self.backend_class = select_backend([model.config for model in models], self._device, models[0].precision)
        # Concurrent calls would overwrite the tensors of a CUDA graph.
        self._lock = nullcontext() if self._device == "cpu" else threading.Lock()

    def decode(self, sources: list[np.ndarray], options: SearchOptions, first_index: int = 0) -> list[list[Hypothesis]]:
        """Return the `nbest` hypotheses of each source, in order.

        `first_index` is the number of sources that precede these in a stream, which seeds their sampling.
        """
        load_kernels(self.backend_class.name)
        settings = self._build_settings(options)
        with self._lock:
            backends = self._backends
        limits, beam_size = self._get_batch_limits(options), options.hypotheses_per_source
        max_lengths = self.get_max_output_lengths(sources, options)
        default_lengths = self._get_default_lengths(sources) if options.has_explicit_max_length else max_lengths
        thread_count = get_thread_count() if self._device == "cpu" else 1
        compiled_backend = None
        if isinstance(backends[0], CompiledSearchBackend) and len(backends) == 1 and not options.sampling_options:
            compiled_backend = backends[0]

        def decode_batch(batch: list[int]) -> list[list[Hypothesis]]:
            inputs = [sources[index] for index in batch], max_lengths[batch]
            if compiled_backend:
                batch_size = get_max_batch_size(int(default_lengths[batch[0]]), beam_size, limits)
                results = compiled_backend.search(*inputs, settings, batch_size, thread_count)
            else:
                results = search_step_by_step(backends, *inputs, [first_index + index for index in batch], settings)
            if not all(results):
                raise InputError("The model's scores are not finite: training diverged. Use an earlier checkpoint.")
            return results

        group_sources = make_queues if compiled_backend else make_batches
        batches = group_sources(
            sort_sources(sources, default_lengths), default_lengths, beam_size, thread_count, limits
        )
        return self._run_batches(decode_batch, list(batches), sources, options, 1 if compiled_backend else thread_count)

    def decode_with(
        self, search: SearchFunction, sources: list[np.ndarray], options: SearchOptions
    ) -> list[list[Hypothesis]]:
        """Batch `sources` as `decode` does, but run `search` on each batch."""
        from charnmt_plugin.backends.eager import get_eager_batch_limits  # Imported lazily: it imports torch.

        limits, lengths = (
            get_eager_batch_limits(self._models[0].get_module().device),
            self._get_default_lengths(sources),
        )
        batches = make_batches(sort_sources(sources, lengths), lengths, options.hypotheses_per_source, 1, limits)
        return self._run_batches(lambda batch: search([sources[i] for i in batch]), list(batches), sources, options, 1)

    def get_max_output_lengths(self, sources: list[np.ndarray], options: SearchOptions) -> np.ndarray:
        """Return each source's maximum output length."""
        if options.has_explicit_max_length:
            token_counts = np.fromiter(map(len, sources), np.int64)
            limits = options.max_len_a * token_counts + (200 if options.max_len_b is None else options.max_len_b)
        else:
            limits = self._get_default_lengths(sources)
        return limits.clip(max(options.min_len, 0), _MAX_OUTPUT_LENGTH).astype(np.int64)

    @cached_property
    def _backends(self) -> list[DecodingBackend]:
        return [self.backend_class(model) for model in self._models]

    def _get_default_lengths(self, sources: list[np.ndarray]) -> np.ndarray:
        """Return the default maximum output lengths, which predict the actual ones better than explicit limits do."""
        token_counts = np.fromiter(map(len, sources), np.int64)
        source_lengths = np.maximum(self._vocabularies.source.count_characters(sources), token_counts)
        return np.fromiter(map(self._lengths.get_max_output_length, source_lengths.tolist()), np.int64)

    def _get_batch_limits(self, options: SearchOptions) -> BatchLimits:
        max_hypotheses, max_slots = map(min, zip(*(backend.batch_limits for backend in self._backends), strict=True))
        if options.sampling_options:
            max_hypotheses = min(max_hypotheses, _MAX_SAMPLING_SCORES // len(self._vocabularies.target))
        return BatchLimits(max_hypotheses, max_slots // len(self._backends))

    def _build_settings(self, options: SearchOptions) -> SearchSettings:
        target = self._vocabularies.target
        penalties = np.zeros(len(target), np.float32)
        penalties[UNK] = options.unkpen
        penalties[target.suppressed_token_ids] = math.inf
        # The default limit counts both characters and tokens. An explicit one counts only tokens, as in fairseq.
        character_counts = (
            np.zeros(len(target), np.int64) if options.has_explicit_max_length else target.character_counts
        )
        return SearchSettings(options, options.get_margin(target.merges), penalties, character_counts)

    def _run_batches(
        self,
        decode_batch: Callable[[list[int]], list[list[Hypothesis]]],
        batches: list[list[int]],
        sources: list[np.ndarray],
        options: SearchOptions,
        thread_count: int,
    ) -> list[list[Hypothesis]]:
        """Call `decode_batch` with each list of indices into `sources`. A source in no batch gets an empty output."""
        try:
            with self._lock:
                outputs = map_in_threads(partial(decode_with_oom_retry, decode_batch), batches, thread_count)
        except SourceTooLargeError as error:
            option = "nbest" if options.sampling_options else "beam"
            raise InputError(
                f"Out of memory while decoding one source of {len(sources[error.source_index]):,} tokens with "
                f"{option}={options.hypotheses_per_source} on {self._device}. Reduce --{option}."
            ) from None
        results = dict(zip(chain.from_iterable(batches), chain.from_iterable(outputs), strict=True))
        return [results[index] if index in results else [make_empty_hypothesis()] for index in range(len(sources))]
