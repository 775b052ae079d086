"""The search loop in Python, which calls a backend once per step. It does not import torch."""

from collections.abc import Sequence

import numpy as np

from charnmt_plugin.backends.interface import DecodingBackend
from charnmt_plugin.search.beam_search import BeamSearchState
from charnmt_plugin.search.hypothesis import Hypothesis
from charnmt_plugin.search.options import SearchSettings
from charnmt_plugin.search.sampling import SamplingState


def search_step_by_step(
    backends: Sequence[DecodingBackend],
    sources: list[np.ndarray],
    max_lengths: np.ndarray,
    source_indices: list[int],
    settings: SearchSettings,
) -> list[list[Hypothesis]]:
    """Return the n-best list of each source in one batch. `source_indices` seed the sources' sampling."""
    options, sampling = settings.options, settings.options.sampling_options
    search: BeamSearchState | SamplingState
    if sampling:
        search = SamplingState(max_lengths, settings.character_counts, options, sampling, source_indices)
    else:
        search = BeamSearchState(max_lengths, settings.character_counts, options, settings.margin)
    top_k = sampling.top_k if sampling else options.beam
    with backends[0].activate():
        select_candidates = backends[0].create_candidate_selector(
            settings.penalties, options.temperature, top_k and min(top_k, len(settings.penalties))
        )
        states = [backend.encode_batch(sources, options.hypotheses_per_source) for backend in backends]
        while len(search.token_ids):
            logits = [state.decode_step(search.token_ids, search.parent_indices) for state in states]
            search.extend_hypotheses(select_candidates(logits))
    return search.get_results()
