"""The validation that checkpoints and model directories share, without torch. `name` is the path in error messages."""

import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from charnmt_plugin.checkpoints.metadata import CheckpointMetadata
from charnmt_plugin.errors import InputError
from charnmt_plugin.models.config import WORD_OPTION_FIELDS, ModelConfig, extract_model_options
from charnmt_plugin.models.weight_shapes import WeightShapes, compute_weight_shapes
from charnmt_plugin.tokenization.tokenizer import SPECIAL_TOKENS
from charnmt_plugin.tokenization.vocabulary import VocabularyPair

_OPTIONAL_CONFIG_FIELDS = (*WORD_OPTION_FIELDS, "ngram_rows")  # Format 1 does not store them.


def make_corruption_error(name: str, cause: str) -> InputError:
    return InputError(f"{name} is corrupted: {cause}. Use another checkpoint, or copy this one again.")


@contextmanager
def report_as_corruption(name: str, section: str) -> Iterator[None]:
    """Convert any failure to interpret the stored `section` to an `InputError`."""
    try:
        yield
    except InputError as error:
        if name in str(error):
            raise
        raise InputError(f"Cannot use the {section} of {name}: {error}") from None
    except Exception as error:  # Values of the wrong type can raise any exception.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise make_corruption_error(name, f"its {section} is invalid ({cause})") from None


def parse_model_config(stored_config: Mapping[str, Any]) -> ModelConfig:
    """Parse a stored model config. Every field is required: a default head count would silently change the output."""
    options = extract_model_options(stored_config)
    for field in fields(ModelConfig):
        if field.name in _OPTIONAL_CONFIG_FIELDS and field.name not in options:
            continue
        value = options[field.name]
        if type(value) is not field.type and not (field.type is float and type(value) is int):
            raise TypeError(f"{field.name} is {value!r}, which has the wrong type")
    return ModelConfig(**options)


def parse_metadata(task_state: dict[str, Any] | None, name: str) -> CheckpointMetadata:
    """Return the validated metadata in `task_state`."""
    with report_as_corruption(name, "metadata"):
        metadata = CheckpointMetadata.from_state(task_state, name)
        pair, lengths = metadata.vocabularies, metadata.lengths
        strings = [pair.source_lang, pair.target_lang]
        for vocabulary in (pair.source, pair.target):
            strings += [*vocabulary.tokens, *vocabulary.tokenizer.data_bin_tokens]
            if vocabulary.tokens[: len(SPECIAL_TOKENS)] != SPECIAL_TOKENS:
                raise ValueError(f"a vocabulary does not start with {' '.join(SPECIAL_TOKENS)}")
        for value in [*strings, *(entry["checkpoint"] for entry in metadata.lineage)]:
            if not isinstance(value, str):
                raise TypeError(f"{value!r} is not a string")
        counts = [operator.index(pair.source.merges), operator.index(pair.target.merges)]
        counts += [lengths.typical_source_length, lengths.max_source_length]
        for entry in metadata.lineage:
            counts += [entry["updates"] or 0, entry["source_merges"], entry["target_merges"]]
        for number in [*counts, lengths.length_ratio, metadata.patience.get("num_runs", 0)]:
            if not 0 <= number < math.inf:
                raise ValueError(f"{number} is not a finite, non-negative number")
    return metadata


def validate_weight_shapes(shapes: WeightShapes, pair: VocabularyPair, config: ModelConfig, name: str) -> None:
    """Require exactly the keys and shapes of the model that `pair` and `config` describe."""
    with report_as_corruption(name, "model config"):
        layer_count = max(config.encoder_layers, config.decoder_layers, config.highway_layers)
        if layer_count > len(shapes):  # Listing millions of layers would look like a hang.
            raise ValueError(f"{layer_count:,} layers but {len(shapes):,} tensors")
        config.validate_merges(source=pair.source.merges, target=pair.target.merges)
        expected = compute_weight_shapes(config, len(pair.source), len(pair.target))
    for key in sorted(shapes.keys() ^ expected.keys()):
        raise make_corruption_error(name, f"the tensor {key} is {'missing' if key in expected else 'unexpected'}")
    for key, shape in shapes.items():
        if shape != expected[key]:
            raise make_corruption_error(name, f"{key} has shape {list(shape)}, not {list(expected[key])}")
