"""Binarize raw parallel text into one data-bin that serves every merge count."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from charnmt_plugin.cli.arguments import add_json_argument, make_min_integer_parser
from charnmt_plugin.cli.printing import print_json
from charnmt_plugin.errors import InputError

if TYPE_CHECKING:
    from charnmt_plugin.data.prepare import DataBinConfig, MergeOptions
    from charnmt_plugin.tokenization.vocabulary import VocabularyPair

_DEFAULT_MERGES, _DEFAULT_ALPHABET_SIZE = 32_000, 1_000
_parse_non_negative, _parse_positive = make_min_integer_parser(0), make_min_integer_parser(1)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-s", "--source-lang", required=True, help="the source language: a file suffix, column name or TMX tag")
    add("-t", "--target-lang", required=True, help="the target language")
    add_corpus = partial(add, action="append", default=[], metavar="CORPUS")
    add_corpus(
        "--trainpref",
        help="the prefix of CORPUS.LANG, or a .tsv, .csv, .jsonl or .tmx file, plain or compressed; repeat it to join "
        "corpora",
    )
    add_corpus("--validpref", help="repeat it, or use commas, for the splits valid, valid1, ...")
    add_corpus("--testpref", help="repeat it, or use commas, for the splits test, test1, ...")
    add("--destdir", required=True, type=Path, help="a new or empty directory")
    add(
        "--merges",
        type=_parse_non_negative,
        default=_DEFAULT_MERGES,
        help="the maximum merge count (default: %(default)s)",
    )
    add(
        "--alphabet-size",
        type=_parse_positive,
        default=_DEFAULT_ALPHABET_SIZE,
        help="rarer characters become bytes (default: %(default)s)",
    )
    add("--vocabulary-from", metavar="MODEL", help="keep this model's alphabet and merges instead of learning them")
    add("--max-chars", type=_parse_positive, default=1_000, help="skip longer training pairs (default: %(default)s)")
    add("--seed", type=_parse_non_negative, default=1, help="of held-out sets and sampling (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace a data-bin at --destdir")
    add_json_argument(parser)
    add_layout_arguments(parser)
    add_cleaning_arguments(parser)


def add_layout_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("layout", "Each is inferred unless a file is ambiguous.").add_argument
    add("--columns", nargs=2, metavar=("SOURCE", "TARGET"), help="column names, JSON keys, or numbers from 1")
    add("--delimiter", type=_parse_delimiter, metavar="CHARACTER", help="of CSV and TSV files: a character, or tab")
    add("--quoting", choices=["csv", "none"], help="whether quotes enclose cells (csv) or are text (none)")


def add_cleaning_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("cleaning", "On by default if a training corpus is not a prefix.").add_argument
    add("--clean", action="store_true", help="remove duplicates and leaks, and hold out missing splits")
    add("--keep-duplicates", action="store_true", help="keep repeated training pairs")
    add("--keep-leaks", action="store_true", help="keep pairs that share a sentence with --validpref or --testpref")
    add("--remove-suspicious", action="store_true", help="remove pairs that look untranslated or misaligned")
    add(
        "--held-out-size",
        type=_parse_non_negative,
        metavar="N",
        help="the pairs to hold out for each missing split (default when cleaning: 5%%, at most 1000)",
    )


def _parse_delimiter(text: str) -> str:
    delimiter = "\t" if text in ("tab", r"\t") else text
    if len(delimiter) != 1 or delimiter in '" \r\n':
        raise ArgumentTypeError(f"must be tab, or one character that is not a quote or whitespace, not {text!r}")
    return delimiter


def run_subcommand(options: Namespace) -> None:
    from dataclasses import asdict

    from charnmt_plugin.data.prepare import prepare_data_bin

    report = prepare_data_bin(_build_config(options), options.destdir, overwrite=options.overwrite)
    if options.json:
        print_json(asdict(report))


def _build_config(options: Namespace) -> "DataBinConfig":
    from charnmt_plugin.data.corpora.corpus import Corpus
    from charnmt_plugin.data.corpora.reader import LayoutOptions
    from charnmt_plugin.data.pair_selection import CleaningOptions
    from charnmt_plugin.data.prepare import DataBinConfig

    languages = [options.source_lang, options.target_lang]
    layout = LayoutOptions(options.columns and tuple(options.columns), options.delimiter, options.quoting)
    train = [Corpus(name, languages, layout) for name in options.trainpref]
    valid, test = (
        [Corpus(name, languages, layout) for value in values if value for name in _split_corpus_list(value)]
        for values in (options.validpref, options.testpref)
    )
    is_cleaned = options.clean or not all(corpus.is_prefix for corpus in train)
    cleaning = CleaningOptions(
        remove_duplicates=is_cleaned and not options.keep_duplicates,
        remove_leaks=is_cleaned and not options.keep_leaks,
        remove_suspicious=options.remove_suspicious,
        held_out_size=options.held_out_size if is_cleaned else options.held_out_size or 0,
    )
    vocabulary = _resolve_vocabulary(options)
    return DataBinConfig(languages, vocabulary, options.max_chars, train, valid, test, cleaning, options.seed)


def _split_corpus_list(value: str) -> list[str]:
    return [value] if Path(value).is_file() else value.split(",")


def _resolve_vocabulary(options: Namespace) -> "MergeOptions | VocabularyPair":
    from charnmt_plugin.data.prepare import MergeOptions

    merge_options = MergeOptions(options.merges, options.alphabet_size)
    if options.vocabulary_from is None:
        return merge_options
    if merge_options != MergeOptions(_DEFAULT_MERGES, _DEFAULT_ALPHABET_SIZE):
        raise InputError(
            "--vocabulary-from keeps the model's alphabet and merges. Remove --merges and --alphabet-size."
        )
    from charnmt_plugin.checkpoints.stored_model import read_numpy_checkpoint

    return read_numpy_checkpoint(options.vocabulary_from).metadata.vocabularies
