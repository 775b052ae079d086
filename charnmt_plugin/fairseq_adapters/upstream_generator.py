"""Runs upstream fairseq's generator, for the options that charnmt's search lacks, under charnmt's output rules."""

from collections.abc import Callable, Mapping, Sequence
from typing import NotRequired, TypedDict

import numpy as np
import torch
from fairseq.search import Search
from fairseq.sequence_generator import SequenceGenerator, SequenceGeneratorWithAlignment
from torch import Tensor, nn

from charnmt_plugin.fairseq_adapters.datasets import Sample
from charnmt_plugin.tokenization.tokenizer import EOS
from charnmt_plugin.tokenization.vocabulary import Vocabulary

# Subtracted from the log-probability of every token but EOS at the length limit. It is finite because fairseq fails
# an assertion if a source runs out of hypotheses before `beam_size` of them have ended.
_OVERRUN_PENALTY = 1e6
_MIN_EOS_LOG_PROB = -80.0  # Sampling fails if the probability of the only allowed token underflows to 0.


class FairseqHypothesis(TypedDict):
    tokens: Tensor
    score: Tensor
    positional_scores: Tensor
    attention: Tensor
    alignment: Tensor
    is_truncated: NotRequired[bool]  # charnmt's addition.


def block_repeated_ngrams(log_probs: Tensor, tokens: Tensor, ngram_size: int) -> None:
    """Mask each token in `log_probs` [num_hypotheses, vocab_size] that would repeat an n-gram of its row of `tokens`.

    fairseq's own blocker compares the padding, and so blocks nothing, unless its CUDA extension is built.
    """
    if 0 < ngram_size <= (length := tokens.shape[1]):
        ngrams = tokens.unfold(1, ngram_size, 1)  # [num_hypotheses, num_ngrams, ngram_size]
        rows, starts = (ngrams[..., :-1] == tokens[:, None, length + 1 - ngram_size :]).all(2).nonzero().unbind(1)
        log_probs[rows, ngrams[rows, starts, -1]] = -torch.inf


class RestrictedSearch:
    """Wraps a fairseq search strategy for one batch, and masks the tokens that must not be generated."""

    def __init__(
        self,
        strategy: Search,
        vocabulary: Vocabulary,
        ngram_size: int,
        prefix_length: int,
        max_lengths: np.ndarray | None,
    ) -> None:
        """`max_lengths` has each source's maximum output length in characters, or is None to use fairseq's limit."""
        self._strategy, self._vocabulary = strategy, vocabulary
        self._ngram_size, self._prefix_length, self._max_lengths = ngram_size, prefix_length, max_lengths

    def __getattr__(self, name: str) -> object:
        return getattr(self._strategy, name)

    def prune_sentences(self, batch_idxs: Tensor) -> None:
        """Keep only the unfinished sources, whose indices are `batch_idxs`."""
        self._strategy.prune_sentences(batch_idxs)
        if self._max_lengths is not None:
            self._max_lengths = self._max_lengths[batch_idxs.cpu().numpy()]

    def step(self, step: int, lprobs: Tensor, scores: Tensor, prev_output_tokens: Tensor, *args: object) -> object:
        log_probs = lprobs.view(-1, lprobs.shape[-1])  # [batch_size * beam_size, vocab_size]
        tokens = prev_output_tokens[:, 1:]  # Without the initial EOS.
        if step >= self._prefix_length:
            log_probs[:, self._vocabulary.suppressed_token_ids] = -torch.inf
        block_repeated_ngrams(log_probs, tokens, self._ngram_size)
        if self._max_lengths is not None:
            self._force_eos_at_limit(log_probs, tokens, self._max_lengths.repeat(lprobs.shape[1]))
        return self._strategy.step(step, lprobs, scores, prev_output_tokens, *args)

    def _force_eos_at_limit(self, log_probs: Tensor, tokens: Tensor, max_lengths: np.ndarray) -> None:
        """End the hypotheses at their limit, unless a prefix, --min-len or an unmet constraint forbids EOS."""
        must_end = _measure_length(tokens, self._vocabulary) >= max_lengths
        if not must_end.any():
            return
        if constraint_states := getattr(self._strategy, "constraint_states", None):
            must_end &= [state.finished for source_states in constraint_states for state in source_states]
        rows = torch.from_numpy(must_end).to(log_probs.device) & log_probs[:, EOS].isfinite()
        eos_log_probs = log_probs[rows, EOS].clamp(min=_MIN_EOS_LOG_PROB)
        log_probs[rows] -= _OVERRUN_PENALTY
        log_probs[rows, EOS] = eos_log_probs


def _measure_length(tokens: Tensor, vocabulary: Vocabulary) -> np.ndarray:
    """Return the length of `tokens` [..., length] as the default limit counts it: in characters, or tokens if more."""
    return np.maximum(vocabulary.character_counts[tokens.cpu().numpy()].sum(-1), tokens.shape[-1])


class UpstreamGenerator:
    """Builds fairseq's generator for each batch, with that batch's length limits."""

    def __init__(
        self,
        build_generator: Callable[..., SequenceGenerator],
        models: Sequence[nn.Module],
        settings: Mapping[str, object],
        vocabulary: Vocabulary,
        *,
        has_explicit_max_length: bool,
    ) -> None:
        self._build_generator, self._models = build_generator, models
        self._settings, self._vocabulary = settings, vocabulary
        self._counts_characters = not (has_explicit_max_length or settings.get("match_source_len"))

    def generate(
        self, sample: Sample, max_lengths: np.ndarray, **extras: Tensor | None
    ) -> list[list[FairseqHypothesis]]:
        """Return each source's hypotheses, best first. `max_lengths` has each source's maximum output length."""
        prefix_tokens = extras.get("prefix_tokens")
        prefix_length = 0 if prefix_tokens is None else prefix_tokens.shape[1]
        max_token_count = int(max_lengths.max())

        def construct_generator(
            *args: object, search_strategy: Search, no_repeat_ngram_size: int, **options: object
        ) -> SequenceGenerator:
            character_limits = max_lengths if self._counts_characters else None
            search = RestrictedSearch(
                search_strategy, self._vocabulary, no_repeat_ngram_size, prefix_length, character_limits
            )
            options |= {"search_strategy": search, "max_len_a": 0, "max_len_b": max_token_count}
            if callable(generator_class := self._settings.get("seq_gen_cls")):
                return generator_class(*args, **options)
            if alignment_mode := self._settings.get("print_alignment"):
                return SequenceGeneratorWithAlignment(*args, print_alignment=alignment_mode, **options)
            return SequenceGenerator(*args, **options)

        results = self._build_generator(seq_gen_cls=construct_generator).generate(self._models, sample, **extras)
        if self._settings.get("score_reference"):
            return results
        if self._counts_characters:
            return [self._rank_hypotheses(*arguments) for arguments in zip(results, max_lengths, strict=True)]
        for hypotheses in results:
            for hypothesis in hypotheses:
                hypothesis["is_truncated"] = len(hypothesis["tokens"]) > max_token_count
        return results

    def _rank_hypotheses(self, hypotheses: list[FairseqHypothesis], max_length: int) -> list[FairseqHypothesis]:
        """Drop the hypotheses that exceed `max_length`, and sort the truncated ones after the finished ones."""
        for hypothesis in hypotheses:
            hypothesis["is_truncated"] = bool(
                _measure_length(hypothesis["tokens"][:-1], self._vocabulary) >= max_length
            )
        within_limit = [
            hypothesis for hypothesis in hypotheses if hypothesis["positional_scores"].min() > -_OVERRUN_PENALTY / 2
        ]
        return sorted(within_limit or hypotheses, key=lambda hypothesis: hypothesis["is_truncated"])
