"""Ensembles: several models with one vocabulary, whose probabilities are averaged."""

from collections.abc import Sequence

from charnmt_plugin.errors import InputError
from charnmt_plugin.tokenization.vocabulary import VocabularyPair


def validate_ensemble(vocabularies: Sequence[VocabularyPair], paths: Sequence[object]) -> None:
    """Raise `InputError` unless the checkpoints at `paths` have equal `vocabularies`."""
    for other, path in zip(vocabularies[1:], paths[1:], strict=True):
        if other != vocabularies[0]:
            raise InputError(f"{path} and {paths[0]} have different vocabularies. An ensemble needs identical ones.")
