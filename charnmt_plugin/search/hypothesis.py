"""The inputs and outputs that beam search and sampling share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from charnmt_plugin.tokenization.tokenizer import EOS


class Candidates(NamedTuple):
    """The tokens that can extend each hypothesis in one step."""

    scores: np.ndarray  # [num_hypotheses, num_candidates], float32: log-probabilities minus penalties
    token_ids: np.ndarray  # The same shape, or one row that is broadcast to all hypotheses; int32


@dataclass
class Hypothesis:
    tokens: np.ndarray  # Token IDs, ending with EOS.
    token_scores: np.ndarray  # Log-probabilities, in nats.
    score: float  # Their sum divided by length ** lenpen.
    is_truncated: bool = False  # Whether it reached the maximum output length.


SearchFunction = Callable[[list[np.ndarray]], list[list[Hypothesis]]]  # Maps encoded sources to their n-best lists.


def make_empty_hypothesis() -> Hypothesis:
    """Return the output for a blank source: only EOS, with a score of 0."""
    return Hypothesis(np.array([EOS]), np.zeros(1, np.float32), 0.0)


def make_hypothesis(tokens: np.ndarray, token_scores: np.ndarray, lenpen: float, is_truncated: bool) -> Hypothesis:
    """Return a hypothesis with the length-normalized score of `token_scores`."""
    return Hypothesis(tokens, token_scores, float(token_scores.sum()) / len(token_scores) ** lenpen, is_truncated)
