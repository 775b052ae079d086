"""Conversion of raw parallel text to one data-bin that serves every merge count."""

import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import IO

import numpy as np

from charnmt_plugin.data.binarization import binarize_split
from charnmt_plugin.data.corpora.corpus import Corpus
from charnmt_plugin.data.data_bin import MANIFEST_FILENAME, TOKENIZERS_FILENAME, write_manifest
from charnmt_plugin.data.merge_sample import MergeSample
from charnmt_plugin.data.pair_selection import CleaningOptions
from charnmt_plugin.data.preparation_report import PreparationReport, format_split_counts, log_split_report
from charnmt_plugin.data.splits import PAIR_CHUNK_SIZE, EvaluationSplit, TrainingSplit
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.atomic_write import commit_pending_files, list_directory, write_atomically
from charnmt_plugin.fileio.directory_lock import lock_directory
from charnmt_plugin.fileio.named_pipes import spool_named_pipes
from charnmt_plugin.fileio.text_reader import MAX_LINE_CHARS
from charnmt_plugin.tokenization.lossless_bpe import BYTE_TOKENS
from charnmt_plugin.tokenization.vocabulary import Vocabulary, VocabularyPair

logger = logging.getLogger(__name__)

_SUSPICIOUS_FILENAME = "suspicious.tsv"
_TEXT_PREFIX = "text."
_MAX_FALLBACK_TOKEN_FRACTION = 0.05


@dataclass(frozen=True)
class MergeOptions:
    merges: int
    alphabet_size: int


@dataclass(frozen=True)
class DataBinConfig:
    languages: Sequence[str]
    vocabulary: MergeOptions | VocabularyPair  # How to learn a vocabulary, or a model's vocabularies to keep.
    max_chars: int
    train: Sequence[Corpus]  # Joined into one split. It may be empty with a model's vocabularies.
    valid: Sequence[Corpus] = ()  # Each becomes a split: valid, valid1, ...
    test: Sequence[Corpus] = ()
    cleaning: CleaningOptions = field(default_factory=CleaningOptions)
    seed: int = 1

    @property
    def corpora(self) -> list[Corpus]:
        return [*self.train, *self.valid, *self.test]


def prepare_data_bin(config: DataBinConfig, destination: Path, *, overwrite: bool) -> PreparationReport:
    """Write a data-bin to `destination` atomically, and return the counts that were logged."""
    _validate_config(config, destination)
    with lock_directory(destination):
        commit_pending_files(destination)
        with (
            write_atomically(destination, _list_files_to_replace(destination, overwrite)) as directory,
            _open_corpora(config.corpora, directory.parent),
            tempfile.TemporaryFile(dir=directory.parent) as spool_file,
        ):
            directory.mkdir()
            report = _write_data_bin(config, directory, destination, spool_file)
    logger.info(f"Wrote {destination}: it serves --merges 0 to {report.max_merges}.")
    return report


def _validate_config(config: DataBinConfig, destination: Path) -> None:
    if not config.train and isinstance(config.vocabulary, MergeOptions):
        raise InputError("There is no training corpus to learn merges from. Pass --trainpref or --vocabulary-from.")
    if not config.corpora:
        raise InputError("There is no corpus to binarize. Pass --trainpref, --validpref or --testpref.")
    for corpus in config.corpora:
        if any(path.resolve().parent == destination.resolve() for path in corpus.paths):
            raise InputError(f"{destination} contains the corpus {corpus.name}. Pass another directory as --destdir.")


def _list_files_to_replace(destination: Path, overwrite: bool) -> list[str]:
    names = list_directory(destination)
    split = r"(?:train|valid|test)\d*"
    matches = (re.fullmatch(rf"{split}\..+-.+?\.(.+)\.idx", name) for name in names)
    languages = "|".join(re.escape(match[1]) for match in matches if match) if MANIFEST_FILENAME in names else ""
    filename_pattern = re.compile(
        rf"{MANIFEST_FILENAME}|{TOKENIZERS_FILENAME}|{_SUSPICIOUS_FILENAME}|dict\.({languages})\.txt"
        rf"|{split}\..+-.+\.({languages})\.(bin|idx)|{_TEXT_PREFIX}{split}\.({languages})"
    )
    if names and not (languages and all(map(filename_pattern.fullmatch, names))):
        raise InputError(f"{destination} contains other files. Pass a new or empty directory as --destdir.")
    if names and not overwrite:
        raise InputError(f"{destination} already contains a data-bin. Pass --overwrite to replace it.")
    return names


@contextmanager
def _open_corpora(corpora: Sequence[Corpus], temporary_directory: Path) -> Iterator[None]:
    """Make every corpus readable several times, and infer its layout before any long pass."""
    with spool_named_pipes([path for corpus in corpora for path in corpus.paths], temporary_directory) as copies:
        for corpus in corpora:
            corpus.paths = [copies.get(path, path) for path in corpus.paths]
            if not corpus.is_prefix:
                logger.info(f"{corpus.name}: {corpus.layout}")
        yield


def _write_data_bin(
    config: DataBinConfig, directory: Path, destination: Path, spool_file: IO[bytes]
) -> PreparationReport:
    """Write the files to the temporary `directory`. The report refers to their final paths in `destination`."""
    max_chars = min(config.max_chars, MAX_LINE_CHARS)
    corpora_by_kind = {"valid": config.valid, "test": config.test}
    splits = {
        f"{kind}{index or ''}": EvaluationSplit.from_corpus(corpus)
        for kind, corpora in corpora_by_kind.items()
        for index, corpus in enumerate(corpora)
    }
    train = None
    if config.train:
        missing_splits = [kind for kind, corpora in corpora_by_kind.items() if not corpora]
        train = TrainingSplit(
            config.train,
            splits.values(),
            missing_splits,
            config.cleaning,
            spool_file=spool_file,
            max_chars=max_chars,
            seed=config.seed,
        )
        splits |= _finish_training_split(train, config, missing_splits, directory, max_chars)

    pair = _build_vocabularies(config, train)
    token_counts = {}
    if train:
        token_counts["train"] = binarize_split(directory, "train", train.read_kept_chunks("Tokenizing"), pair)
    for name, split in splits.items():
        token_counts[name] = binarize_split(directory, name, batched(split.pairs, PAIR_CHUNK_SIZE), pair)
        if not split.report.text_prefix:
            split.write_text(directory / f"{_TEXT_PREFIX}{name}", config.languages)
            split.report.text_prefix = str(destination / f"{_TEXT_PREFIX}{name}")
        log_split_report(name, split.report, max_chars)
    first_split_counts = next(iter(token_counts.values()))
    write_manifest(directory, pair, first_split_counts)
    if isinstance(config.vocabulary, VocabularyPair):
        _warn_about_fallback_tokens(pair, first_split_counts)
    if (directory / _SUSPICIOUS_FILENAME).exists():
        logger.info(f"{destination / _SUSPICIOUS_FILENAME} lists the pairs that look untranslated or misaligned.")
    reports = ({"train": train.report} if train else {}) | {name: split.report for name, split in splits.items()}
    return PreparationReport(pair.source.merges, reports)


def _finish_training_split(
    train: TrainingSplit, config: DataBinConfig, missing_splits: list[str], directory: Path, max_chars: int
) -> dict[str, EvaluationSplit]:
    """Validate and log the selection of training pairs, and return the splits that it holds out."""
    if not train.report.pair_count:
        remedy = " Pass --keep-leaks, or other validation and test sets." if train.report.removed["leaked"] else ""
        if train.report.removed["held_out"]:
            remedy = " Lower --held-out-size."
        raise InputError(
            f"There is no pair to train on in {' and '.join(corpus.name for corpus in config.train)} "
            f"({format_split_counts(train.report, max_chars)}).{remedy}"
        )
    log_split_report("train", train.report, max_chars)
    is_cleaned = config.cleaning != CleaningOptions()
    if not is_cleaned and any(train.report.flagged.values()):
        logger.warning("Pass --clean to remove duplicates and shared sentences, and to list suspicious pairs.")
    held_out_splits = train.extract_held_out_splits(directory / _SUSPICIOUS_FILENAME if is_cleaned else None)
    for name in missing_splits:
        if name not in held_out_splits and config.cleaning.held_out_size != 0:
            logger.warning(f"The corpus is too small to hold out a {name} split. Pass --{name}pref.")
    return held_out_splits


def _build_vocabularies(config: DataBinConfig, train: TrainingSplit | None) -> VocabularyPair:
    """Return the vocabularies that have every merge, whose token IDs the data-bin stores."""
    if isinstance(config.vocabulary, MergeOptions):
        assert train
        sample = MergeSample(train.report.pair_count, train.report.character_count, config.seed)
        for chunk in train.read_kept_chunks("Sampling"):
            sample.add_pairs(chunk)
        bpe = sample.learn_bpe(config.vocabulary.merges, config.vocabulary.alphabet_size)
        return VocabularyPair.from_merges(config.languages, [bpe, bpe], [bpe.merges] * 2)
    model = config.vocabulary
    tokenizers = [model.source.tokenizer, model.target.tokenizer]
    if config.languages[0] == model.target_lang or config.languages[1] == model.source_lang:
        tokenizers.reverse()
    source, target = (Vocabulary(tokenizer, tokenizer.merges) for tokenizer in tokenizers)
    return VocabularyPair(config.languages[0], config.languages[1], source, target)


def _warn_about_fallback_tokens(pair: VocabularyPair, token_counts: list[np.ndarray]) -> None:
    fallback_tokens = {"<unk>", *BYTE_TOKENS}
    sides = zip((pair.source_lang, pair.target_lang), (pair.source, pair.target), token_counts, strict=True)
    for language, vocabulary, counts in sides:
        fraction = counts[[token in fallback_tokens for token in vocabulary.tokens]].sum() / counts.sum()
        if fraction > _MAX_FALLBACK_TOKEN_FRACTION:
            logger.warning(
                f"{fraction:.0%} of the {language} tokens are bytes or <unk>, because the model's vocabulary lacks "
                "their characters. For a new script, remove --vocabulary-from and finetune at --merges 0."
            )
