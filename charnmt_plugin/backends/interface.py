"""The interface between the search and the three decoding backends."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.precision import Precision
from charnmt_plugin.models.source import ModelSource
from charnmt_plugin.search.hypothesis import Candidates, Hypothesis
from charnmt_plugin.search.options import SearchSettings

Logits = Any  # [num_hypotheses, vocab_size]: a torch tensor or a NumPy array, depending on the backend.
CandidateSelector = Callable[[list[Logits]], Candidates]  # Takes the logits of each model of an ensemble.


class BatchLimits(NamedTuple):
    max_hypotheses: int  # batch_size × beam_size
    max_slots: int  # batch_size × beam_size × maximum output length, which bounds the KV cache


class DecoderState(Protocol):
    """The KV cache, or the recurrent state, of one batch's hypotheses."""

    def decode_step(self, token_ids: np.ndarray, parent_indices: np.ndarray) -> Logits:
        """Append one token to each hypothesis and return logits of shape [num_hypotheses, vocab_size].

        `parent_indices[i]` is the previous step's hypothesis that `token_ids[i]` extends; on the first step it is the
        batch index. Hypotheses must be sorted by batch index. The next step may overwrite the logits.
        """


class DecodingBackend(Protocol):
    """Runs one model's encoder and decoder steps. It may copy the weights, and does not see later changes to them."""

    name: str
    batch_limits: BatchLimits

    def __init__(self, model: ModelSource) -> None: ...

    @classmethod
    def is_supported(cls, config: ModelConfig, device: str, precision: Precision) -> bool: ...

    def activate(self) -> AbstractContextManager[object]:
        """Return the context in which the calling thread may use the backend and its decoder states."""

    def encode_batch(self, source_ids: list[np.ndarray], beam_size: int) -> DecoderState:
        """Run the encoder, and return the state for at most `beam_size` hypotheses per source."""

    def create_candidate_selector(
        self, penalties: np.ndarray, temperature: float, top_k: int | None
    ) -> CandidateSelector:
        """Return a function that copies at least EOS and the `top_k` best other tokens of each hypothesis to the host.

        A token's score is its log-probability minus its entry in `penalties`. Without `top_k`, all tokens are copied.
        """


@runtime_checkable
class CompiledSearchBackend(Protocol):
    """A backend that runs the whole beam search of one model in compiled code."""

    def search(
        self,
        sources: list[np.ndarray],
        max_lengths: np.ndarray,
        settings: SearchSettings,
        batch_size: int,
        thread_count: int,
    ) -> list[list[Hypothesis]]:
        """Return the n-best list of each source. Each thread runs `batch_size` sources, and refills its batch."""
