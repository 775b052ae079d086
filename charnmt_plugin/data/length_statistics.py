"""The lengths of a model's training lines, which determine input splitting and the maximum output length.

`charnmt export` copies this module, so it imports only other copied modules.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import regex

_SENTENCE_END = regex.compile(
    r"""
    (?<! \b (?: \p{Lu}\p{Ll}{0,2} | \p{L} | \d{1,2} ) \. )  # Not after "Mrs.", "e.g." or "3."
    (?<= [.!?…؟] \s? ["'”’»)\]]{0,2} ) \s+ (?= [^\s\p{Ll}] )
    | (?<= [。！？।] [”’」』）]{0,2} ) (?! [。！？”’」』）] )
    """,
    regex.VERBOSE,
)
_FALLBACK_BOUNDARIES = [regex.compile(pattern, regex.REVERSE) for pattern in (r"[.!?,;:]\s|[，；：、]", r"\s", r"\X")]
_MAX_LENGTH_FACTOR = 1.25  # A model can translate slightly beyond its longest training sentence.


class LengthStatisticsState(TypedDict):
    usual_source: int
    longest_source: int
    target_per_source: float


@dataclass(frozen=True)
class LengthStatistics:
    """Lengths are in characters, so they do not depend on the merge count."""

    typical_source_length: int = 1_000  # The 99.9th percentile.
    max_source_length: int = 1_000
    length_ratio: float = 1.0

    @classmethod
    def from_lengths(cls, source: np.ndarray, target: np.ndarray) -> "LengthStatistics":
        return cls(int(np.percentile(source, 99.9)), int(source.max()), float(target.sum() / source.sum()))

    def get_state(self) -> LengthStatisticsState:
        return {
            "usual_source": self.typical_source_length,
            "longest_source": self.max_source_length,
            "target_per_source": self.length_ratio,
        }

    @classmethod
    def from_state(cls, state: LengthStatisticsState) -> "LengthStatistics":
        return cls(state["usual_source"], state["longest_source"], state["target_per_source"])

    def get_max_output_length(self, source_length: int) -> int:
        """Return the maximum output length, in characters, for a source of `source_length` characters."""
        return int(2.5 * self.length_ratio * source_length) + 32

    @property
    def max_positions(self) -> int:
        """Return a position count that covers any segment and its translation, even at four bytes per character."""
        source_length = 4 * math.ceil(_MAX_LENGTH_FACTOR * self.max_source_length) + 2
        return max(source_length, self.get_max_output_length(source_length), 1_024) + 2

    def split_line(self, line: str) -> list[str]:
        """Return the segments of `line`: none if it is blank, and its sentences if it exceeds the typical length."""
        segments: list[str] = []
        for sentence in _SENTENCE_END.split(line) if len(line) > self.typical_source_length else [line]:
            segments += self.split_long_sentence(sentence)
        return segments

    def split_long_sentence(self, sentence: str) -> list[str]:
        """Split a sentence that is too long for the model at clauses or words. Blank segments are dropped."""
        is_too_long = len(sentence) > _MAX_LENGTH_FACTOR * self.max_source_length
        segments = _split_at_fallback_boundaries(sentence, self.typical_source_length) if is_too_long else [sentence]
        return [segment for segment in map(str.strip, segments) if segment]


def _split_at_fallback_boundaries(sentence: str, max_length: int) -> Iterator[str]:
    """Yield segments of similar length that end at a clause boundary if possible, else at a word or a grapheme."""
    start = 0
    while (remaining_length := len(sentence) - start) > max_length:
        segment_length = min(max_length, math.ceil(1.2 * remaining_length / math.ceil(remaining_length / max_length)))
        matches = (
            pattern.search(sentence, start + segment_length // 2, start + segment_length)
            for pattern in _FALLBACK_BOUNDARIES
        )
        end = next(match for match in matches if match).end()
        yield sentence[start:end]
        start = end
    yield sentence[start:]
