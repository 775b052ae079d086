"""Sequence-level knowledge distillation (Kim and Rush, 2016): a teacher's translations become the training targets."""

import logging
import shutil
from collections.abc import Iterable
from itertools import batched
from pathlib import Path

from charnmt_plugin.data.indexed_dataset import MMapIndexedDatasetWriter
from charnmt_plugin.data.training_text import TrainingText
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.atomic_write import commit_pending_files, list_directory, write_atomically
from charnmt_plugin.fileio.directory_lock import lock_directory
from charnmt_plugin.fileio.progress import track_progress

logger = logging.getLogger(__name__)

_PAIR_CHUNK_SIZE = 5_000


def write_distilled_data_bin(
    text: TrainingText, translations: Iterable[str], destination: Path, *, keep_references: bool, overwrite: bool
) -> int:
    """Copy the data-bin of `text`, with `translations` as its training targets. Return the number of training pairs.

    A source whose translation is empty keeps its reference. With `keep_references`, every source does, in addition.
    """
    if destination.resolve() == text.path.resolve():
        raise InputError(f"--destdir {destination} is the input data-bin. Pass a new or empty directory.")
    filenames = {name for name in list_directory(text.path) if (text.path / name).is_file()}
    with lock_directory(destination):
        commit_pending_files(destination)
        existing_names = list_directory(destination)
        if other_names := set(existing_names) - filenames:
            raise InputError(f"{destination} contains {min(other_names)}. Pass a new or empty directory as --destdir.")
        if existing_names and not overwrite:
            raise InputError(f"{destination} already contains a data-bin. Pass --overwrite to replace it.")
        with write_atomically(destination, existing_names) as directory:
            directory.mkdir()
            pair_count = _write_training_split(text, translations, directory, keep_references=keep_references)
            for name in filenames - set(list_directory(directory)):
                shutil.copyfile(text.path / name, directory / name)
    logger.info(f"Wrote {destination}, with {pair_count:,} training pairs.")
    return pair_count


def _write_training_split(
    text: TrainingText, translations: Iterable[str], directory: Path, *, keep_references: bool
) -> int:
    source_writer = MMapIndexedDatasetWriter(directory / text.sources.prefix.name, len(text.source_vocabulary))
    target_writer = MMapIndexedDatasetWriter(directory / text.targets.prefix.name, len(text.target_vocabulary))
    pair_count = failure_count = 0
    for chunk in batched(enumerate(track_progress(translations, "Translating", len(text.sources))), _PAIR_CHUNK_SIZE):
        translated = {index: translation for index, translation in chunk if translation}
        kept_indices = [index for index, _ in chunk if keep_references or index not in translated]
        sources = [text.sources[index] for index in (*translated, *kept_indices)]
        targets = text.target_vocabulary.encode([*translated.values()]) + [text.targets[i] for i in kept_indices]
        for writer, lines in ((source_writer, sources), (target_writer, targets)):
            writer.append([line[:-1].tolist() for line in lines])  # The writer appends EOS.
        pair_count += len(sources)
        failure_count += len(chunk) - len(translated)
    source_writer.finish()
    target_writer.finish()
    if failure_count:
        logger.warning(f"{failure_count:,} translations are empty or truncated, so their sources keep the reference.")
    return pair_count
