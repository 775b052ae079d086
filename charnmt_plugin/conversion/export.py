"""Export of a model to a self-contained directory: charnmt's own format, or another engine's with a script."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from charnmt_plugin.checkpoints.format import Checkpoint
from charnmt_plugin.checkpoints.model_directory import write_model_directory
from charnmt_plugin.checkpoints.stored_model import read_numpy_checkpoint
from charnmt_plugin.conversion import standalone_script
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.atomic_write import commit_pending_files, validate_empty_directory, write_atomically
from charnmt_plugin.models.config import format_flag
from charnmt_plugin.models.embeddings import resize_position_embeddings

# The modules that the exported script needs. They import each other relatively, and nothing else of charnmt.
_RUNTIME_MODULES = (
    "errors",
    "data/length_statistics",
    "data/text_statistics",
    "decoding/document_rules",
    "decoding/truncation_warning",
    "fileio/idle_detection",
    "fileio/text_reader",
    "tokenization/casing",
    "tokenization/line_patterns",
    "tokenization/sentence_splitting",
)


def export_model(path: str, engine: str, destination: Path) -> None:
    """Export the checkpoint at `path` for `engine`, which is "charnmt", "fairseq" or "ctranslate2"."""
    commit_pending_files(destination)
    validate_empty_directory(destination)
    if engine == "charnmt":
        write_model_directory(read_numpy_checkpoint(path), destination)
    else:
        _export_with_script(path, engine, destination)


def _export_with_script(path: str, engine: str, destination: Path) -> None:
    checkpoint = Checkpoint.read(path)
    if checkpoint.config.filters:
        raise InputError(
            f"{path} has a convolutional encoder front-end, which {engine} does not support. Pass --to charnmt."
        )
    for option in checkpoint.config.word_options:
        raise InputError(f"{path} has {format_flag(option, True)}, which {engine} does not support. Pass --to charnmt.")
    if checkpoint.metadata.vocabularies.source.tokenizer.uses_moses:
        raise InputError(f"{path} tokenizes with Moses, which the exported script lacks. Pass --to charnmt.")
    if engine == "fairseq":
        from charnmt_plugin.conversion.to_fairseq import write_model
    else:
        from charnmt_plugin.conversion.to_ctranslate2 import write_model
    pair = checkpoint.metadata.vocabularies
    with write_atomically(destination) as directory:
        directory.mkdir()
        write_model(_resize_embeddings(checkpoint), directory)
        for side, vocabulary in (("source", pair.source), ("target", pair.target)):
            for name, content in vocabulary.tokenizer.export_files(vocabulary.merges).items():
                (directory / f"{side}.{name}").write_bytes(content)
        settings = {
            "engine": engine,
            "separator": pair.source.tokenizer.separator,
            "languages": checkpoint.metadata.get_language_codes(),
            "lengths": checkpoint.metadata.lengths.get_state(),
            "text_statistics": checkpoint.metadata.text_statistics.get_state(),
            "unwritable": [pair.target.tokens[token_id] for token_id in pair.target.suppressed_token_ids],
        }
        (directory / standalone_script.SETTINGS_FILE_NAME).write_text(json.dumps(settings, indent=1))
        shutil.copy(standalone_script.__file__, directory / "translate.py")
        _copy_runtime_modules(directory / standalone_script.RUNTIME_PACKAGE)


def _copy_runtime_modules(package_directory: Path) -> None:
    for name in _RUNTIME_MODULES:
        (package_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(__file__).parents[1] / f"{name}.py", package_directory / f"{name}.py")


def _resize_embeddings(checkpoint: Checkpoint) -> Checkpoint:
    """Return float32 weights with embedding matrices sized for each side's vocabulary and the maximum length.

    Neither engine can tie a vocabulary to a prefix of a larger one, or decode past its learned positions.
    """
    pair, weights = checkpoint.metadata.vocabularies, dict(checkpoint.weights)
    for name in ("encoder.embed_tokens", "decoder.embed_tokens", "decoder.output_projection"):
        vocab_size = len(pair.source if name.startswith("encoder") else pair.target)
        weights[f"{name}.weight"] = weights[f"{name}.weight"][:vocab_size]
    for name in weights.keys() & {"encoder.embed_positions.weight", "decoder.embed_positions.weight"}:
        weights[name] = resize_position_embeddings(weights[name], checkpoint.metadata.lengths.max_positions)
    is_tied = checkpoint.config.share_all_embeddings and len(pair.source) == len(pair.target)
    config = replace(checkpoint.config, share_all_embeddings=is_tied)
    return Checkpoint(checkpoint.metadata, config, {name: weight.float() for name, weight in weights.items()})
