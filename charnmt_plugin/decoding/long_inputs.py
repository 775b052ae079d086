"""Splitting a source that is longer than the training data's into segments, and concatenating their hypotheses."""

from dataclasses import replace
from itertools import islice

import numpy as np

from charnmt_plugin.data.length_statistics import LengthStatistics
from charnmt_plugin.search.hypothesis import Hypothesis, SearchFunction, make_empty_hypothesis, make_hypothesis
from charnmt_plugin.tokenization.tokenizer import EOS
from charnmt_plugin.tokenization.vocabulary import Vocabulary

_UNK_PLACEHOLDER = "\U0010fffd"  # A private-use character that no vocabulary has, so it encodes to <unk> again.


def search_in_segments(
    search: SearchFunction, sources: list[np.ndarray], vocabulary: Vocabulary, lengths: LengthStatistics, lenpen: float
) -> list[list[Hypothesis]]:
    """Split each over-long source into segments, search them, and concatenate each source's hypotheses."""
    segments_by_source = []
    # A source with at most this many tokens cannot be too long, which avoids counting its characters.
    safe_token_count = lengths.typical_source_length // int(vocabulary.character_counts.max())
    for source in sources:
        if len(source) > safe_token_count and vocabulary.count_line_characters(source) > lengths.typical_source_length:
            text = vocabulary.decode(source.tolist(), _UNK_PLACEHOLDER)
            segments_by_source.append(vocabulary.encode(lengths.split_line(text)))
        else:
            segments_by_source.append([source])
    results = iter(search([segment for segments in segments_by_source for segment in segments]))
    return [concatenate_hypotheses(list(islice(results, len(segments))), lenpen) for segments in segments_by_source]


def concatenate_hypotheses(segment_results: list[list[Hypothesis]], lenpen: float) -> list[Hypothesis]:
    """Return a line's n-best list, whose n-th entry concatenates the n-th hypothesis of each segment."""
    if len(segment_results) <= 1:
        return segment_results[0] if segment_results else [make_empty_hypothesis()]
    hypotheses = []
    for parts in zip(*segment_results, strict=False):
        tokens = np.concatenate([part.tokens for part in parts])
        token_scores = np.concatenate([part.token_scores for part in parts])
        hypothesis = make_hypothesis(tokens, token_scores, lenpen, any(part.is_truncated for part in parts))
        is_kept = np.append(tokens[:-1] != EOS, True)  # Each EOS counts in the score, but only the last is output.
        hypotheses.append(replace(hypothesis, tokens=tokens[is_kept], token_scores=token_scores[is_kept]))
    return hypotheses
