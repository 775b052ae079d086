"""Candidate selection with torch's operators: from a step's logits to scores on the host."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from charnmt_plugin.backends.interface import CandidateSelector
from charnmt_plugin.search.hypothesis import Candidates
from charnmt_plugin.tokenization.tokenizer import EOS


def create_candidate_selector(
    select_top_k: Callable[[Tensor, Tensor, int], Candidates], penalties: Tensor, temperature: float, top_k: int | None
) -> CandidateSelector:
    """Return the selector of a backend whose top-k selection is `select_top_k`."""

    def select_candidates(member_logits: list[Tensor]) -> Candidates:
        logits = combine_logits(member_logits, temperature)
        return select_top_k(logits, penalties, top_k) if top_k else list_all_candidates(logits, penalties)

    return select_candidates


def combine_logits(logits: list[Tensor], temperature: float = 1.0) -> Tensor:
    """Apply the temperature, and return logits whose softmax is the mean of the models' probabilities."""
    if temperature != 1:
        logits = [member.float() / temperature for member in logits]
    if len(logits) == 1:
        return logits[0]
    return torch.stack([member.log_softmax(-1, torch.float32) for member in logits]).logsumexp(0)


def list_all_candidates(logits: Tensor, penalties: Tensor) -> Candidates:
    """Return every token of the vocabulary."""
    scores = logits.log_softmax(1, torch.float32).sub_(penalties)
    return Candidates(scores.cpu().numpy(), np.arange(len(penalties), dtype=np.int32)[None])


def select_top_candidates(logits: Tensor, penalties: Tensor, top_k: int) -> Candidates:
    """Return each hypothesis's EOS and its `top_k` best other tokens."""
    scores = logits.log_softmax(1, torch.float32).sub_(penalties)
    eos_scores = scores[:, EOS].clone()
    scores[:, EOS] = math.inf
    top_scores, token_ids = scores.topk(min(top_k + 1, scores.shape[1]))
    top_scores[:, 0] = eos_scores
    score_bits, host_token_ids = torch.stack([top_scores.view(torch.int32), token_ids.int()]).cpu().numpy()  # One copy.
    return Candidates(score_bits.view(np.float32), host_token_ids)
