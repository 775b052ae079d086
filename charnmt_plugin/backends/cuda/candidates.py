"""Log-softmax and top-k selection as one Triton kernel, so that a search step copies one small array to the host."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from charnmt_plugin.search.hypothesis import Candidates
from charnmt_plugin.tokenization.tokenizer import EOS

_MAX_BLOCK_SIZE = 4096
_ELEMENTS_PER_WARP = 512


def select_candidates(logits: Tensor, penalties: Tensor, beam_size: int) -> Candidates:
    """Return the scores and token IDs of each row's EOS and its `beam_size` best other tokens.

    A score is the token's log-probability minus its penalty. Both arrays are [rows, 1 + beam_size].
    """
    row_count, vocab_size = logits.shape
    output = logits.new_empty(2, row_count, 1 + beam_size, dtype=torch.int32)
    block_size = min(triton.next_power_of_2(vocab_size), _MAX_BLOCK_SIZE)
    _select_candidates[(row_count,)](
        *(logits, penalties, output, 1 + beam_size, logits.stride(0), vocab_size, EOS, block_size),
        num_warps=triton.cdiv(block_size, _ELEMENTS_PER_WARP),
        enable_fp_fusion=True,
    )
    score_bits, token_ids = output.cpu().numpy()
    return Candidates(score_bits.view(np.float32), token_ids)


@triton.jit(do_not_specialize=["candidate_count"])
def _select_candidates(
    logits: tl.tensor,
    penalties: tl.tensor,
    output: tl.tensor,
    candidate_count: tl.tensor,
    row_stride: tl.constexpr,
    vocab_size: tl.constexpr,
    eos: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    row_logits = logits + tl.program_id(0).to(tl.int64) * row_stride
    max_logit, exponent_sum = -float("inf"), 0.0
    for block_start in range(0, vocab_size, block_size):
        token_ids = block_start + tl.arange(0, block_size)
        values = tl.load(row_logits + token_ids, token_ids < vocab_size, -float("inf")).to(tl.float32)
        new_max_logit = tl.maximum(max_logit, tl.max(values, 0))
        exponent_sum = exponent_sum * tl.exp(max_logit - new_max_logit) + tl.sum(tl.exp(values - new_max_logit), 0)
        max_logit = new_max_logit
    log_normalizer = max_logit + tl.log(exponent_sum)

    score_output = output + tl.program_id(0) * candidate_count
    token_output = score_output + tl.num_programs(0) * candidate_count
    eos_score = tl.load(row_logits + eos).to(tl.float32) - tl.load(penalties + eos) - log_normalizer
    tl.store(score_output, eos_score.to(tl.int32, bitcast=True))
    tl.store(token_output, eos)
    # Each pass finds the token that follows the previous one in the order (descending score, ascending ID).
    previous_score, previous_id = float("inf"), -1
    for rank in range(1, candidate_count):
        best_score, best_id = -float("inf"), 0
        for block_start in range(0, vocab_size, block_size):
            token_ids = block_start + tl.arange(0, block_size)
            scores = tl.load(row_logits + token_ids, token_ids < vocab_size, -float("inf")).to(tl.float32)
            scores -= tl.load(penalties + token_ids, token_ids < vocab_size, 0.0)
            is_later = (scores < previous_score) | ((scores == previous_score) & (token_ids > previous_id))
            scores = tl.where(is_later & (token_ids != eos), scores, -float("inf"))
            block_score, block_index = tl.max(scores, 0, return_indices=True)
            best_id = tl.where(block_score > best_score, block_start + block_index, best_id)
            best_score = tl.maximum(best_score, block_score)
        tl.store(score_output + rank, (best_score - log_normalizer).to(tl.int32, bitcast=True))
        tl.store(token_output + rank, best_id)
        previous_score, previous_id = best_score, best_id
