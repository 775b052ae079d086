"""Forced scoring: the log-probabilities that a model assigns to given translations."""

from collections.abc import Iterator

import numpy as np
import torch

from charnmt_plugin.backends.candidates import combine_logits
from charnmt_plugin.errors import InputError
from charnmt_plugin.models.packing import pad_batch
from charnmt_plugin.models.seq2seq import Seq2SeqModel
from charnmt_plugin.tokenization.tokenizer import EOS, PAD

MAX_UNSPLIT_TOKENS = 5_000  # Attention's memory is quadratic in the length.
_MAX_BATCH_TOKENS = {"cpu": 4_000, "cuda": 30_000}


@torch.no_grad()
def compute_forced_scores(
    models: list[Seq2SeqModel], sources: list[np.ndarray], targets: list[np.ndarray]
) -> list[float]:
    """Return each target's mean token log-probability. Pairs with the same source share its encoder output."""
    lengths = [max(len(source), len(target)) for source, target in zip(sources, targets, strict=True)]
    if max(lengths, default=0) > MAX_UNSPLIT_TOKENS:
        raise InputError(
            f"A sentence has {max(lengths):,} tokens, and scoring takes at most {MAX_UNSPLIT_TOKENS:,}. Split it."
        )
    keys = [source.tobytes() for source in sources]
    sorted_indices = sorted(range(len(sources)), key=lambda index: (len(sources[index]), keys[index]))
    scores, device = np.zeros(len(sources)), models[0].device
    max_tokens = _MAX_BATCH_TOKENS.get(device.type, _MAX_BATCH_TOKENS["cpu"])
    for batch in _make_token_batches(sorted_indices, lengths, max_tokens):
        distinct_sources = {keys[index]: sources[index] for index in batch}
        row_by_key = dict(zip(distinct_sources, range(len(distinct_sources)), strict=True))
        source = pad_batch(list(distinct_sources.values())).to(device)
        source_rows = torch.tensor([row_by_key[keys[index]] for index in batch], device=device)
        target = pad_batch([targets[index] for index in batch]).to(device)
        prev_output_tokens = pad_batch([np.append(EOS, targets[index][:-1]) for index in batch]).to(device)
        logits = [
            model.decoder(prev_output_tokens, model.encode(source).select_sentences(source_rows)) for model in models
        ]
        log_probs = combine_logits(logits).log_softmax(2, torch.float32).gather(2, target[..., None])
        non_padding_mask = target != PAD
        scores[batch] = ((log_probs[..., 0] * non_padding_mask).sum(1) / non_padding_mask.sum(1)).cpu().numpy()
    return scores.tolist()


def _make_token_batches(sorted_indices: list[int], lengths: list[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield consecutive slices of `sorted_indices` with at most `max_tokens` tokens, padding included."""
    batch: list[int] = []
    max_length = 0
    for index in sorted_indices:
        if batch and max(max_length, lengths[index]) * (len(batch) + 1) > max_tokens:
            yield batch
            batch, max_length = [], 0
        batch.append(index)
        max_length = max(max_length, lengths[index])
    if batch:
        yield batch
