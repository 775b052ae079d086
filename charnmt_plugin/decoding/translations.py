"""Conversion of hypotheses to the text and scores that the API returns."""

from dataclasses import dataclass

from charnmt_plugin.decoding.document_rules import DocumentRules, Segment
from charnmt_plugin.decoding.long_inputs import concatenate_hypotheses
from charnmt_plugin.search.hypothesis import Hypothesis
from charnmt_plugin.tokenization.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Translation:
    """One entry of an n-best list.

    Attributes:
        text: The translation.
        score: The sum of the generated tokens' log-probabilities, in nats, divided by length ** lenpen. It is 0 for a
            blank or copied line.
        is_truncated: Whether the output reached the maximum length.
    """

    text: str
    score: float
    is_truncated: bool


def decode_hypotheses(hypotheses: list[Hypothesis], vocabulary: Vocabulary) -> list[Translation]:
    """Detokenize an n-best list."""
    return [
        Translation(vocabulary.decode(hypothesis.tokens.tolist()), hypothesis.score, hypothesis.is_truncated)
        for hypothesis in hypotheses
    ]


def join_segment_hypotheses(
    segments: list[Segment],
    results: list[list[Hypothesis]],
    rules: DocumentRules,
    vocabulary: Vocabulary,
    lenpen: float,
) -> list[Translation]:
    """Build a line's n-best list from `results`, which has one list for each segment that is not copied."""
    translations = []
    for rank, concatenated in enumerate(concatenate_hypotheses(results, lenpen)):
        outputs = (vocabulary.decode(hypotheses[rank].tokens.tolist()) for hypotheses in results)
        translations.append(
            Translation(rules.join_outputs(segments, outputs), concatenated.score, concatenated.is_truncated)
        )
    return translations
