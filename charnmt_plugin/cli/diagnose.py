"""Measure how often a model copies numbers, codes, URLs and emoji, and how often it loops on single words."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from charnmt_plugin.cli.arguments import add_json_argument, add_search_arguments, parse_search_options
from charnmt_plugin.cli.printing import print_json, print_table
from charnmt_plugin.errors import InputError

_MAX_VOCABULARY_LINES = 100_000  # The training lines that supply the single words.


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a model, or several for an ensemble")
    add("--source", required=True, metavar="FILE", help="held-out sentences to insert the spans into")
    add("--data-bin", type=Path, metavar="DIR", help="take the single words from its training set (default: --source)")
    add("--seed", type=int, default=1, help="the seed for the spans and words (default: %(default)s)")
    add_search_arguments(parser)
    add_json_argument(parser)


def run_subcommand(options: Namespace) -> None:
    from charnmt_plugin import load
    from charnmt_plugin.data.training_text import TrainingText
    from charnmt_plugin.evaluation import diagnostics
    from charnmt_plugin.fileio.text_reader import read_lines

    search_arguments = parse_search_options(options)
    if not (lines := list(filter(None, read_lines(options.source)))):
        raise InputError(f"--source {options.source} has no text. Pass a file with one sentence per line.")
    translator = load(options.models, device=options.device, precision=options.precision)
    vocabulary_lines = lines
    if options.data_bin:
        training_text = TrainingText(options.data_bin, translator.source_lang, translator.target_lang)
        vocabulary_lines = list(training_text.iterate_sources(_MAX_VOCABULARY_LINES))
    words = diagnostics.sample_words(vocabulary_lines, options.seed)
    results = diagnostics.run_diagnostics(translator, lines, words, options.seed, search_arguments)
    if options.json:
        print_json(results)
    else:
        print_table([["Test", "Passed"], *map(list, diagnostics.format_diagnostics_column(results).items())])
