"""Copy a data-bin with a teacher's translations as its training targets, for sequence-level distillation."""

import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from charnmt_plugin.cli.arguments import add_json_argument, add_search_arguments, parse_search_options
from charnmt_plugin.cli.printing import print_json
from charnmt_plugin.search.options import SearchOptions


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="the teacher, or several for an ensemble")
    add("--data-bin", required=True, type=Path, metavar="DIR", help="from `charnmt prepare`")
    add("--destdir", required=True, type=Path, metavar="DIR", help="a new or empty directory")
    add("--keep-references", action="store_true", help="keep the original training pairs too")
    add("--overwrite", action="store_true", help="replace a data-bin at --destdir")
    add_search_arguments(parser)
    add_json_argument(parser)


def run_subcommand(options: Namespace) -> None:
    from charnmt_plugin import load
    from charnmt_plugin.data.distillation import write_distilled_data_bin
    from charnmt_plugin.data.training_text import TrainingText
    from charnmt_plugin.fileio.text_reader import normalize_line

    search_options = SearchOptions(**parse_search_options(options))
    teacher = load(options.models, device=options.device, precision=options.precision)
    text = TrainingText(options.data_bin, teacher.source_lang, teacher.target_lang)
    start_time = time.perf_counter()
    results = teacher.stream_results(text.iterate_sources(), search_options, raw=True)
    translations = ("" if best.is_truncated else normalize_line(best.text) for _, (best,) in results)
    pair_count = write_distilled_data_bin(
        text, translations, options.destdir, keep_references=options.keep_references, overwrite=options.overwrite
    )
    if options.json:
        print_json({"lines": len(text.sources), "pairs": pair_count, "seconds": time.perf_counter() - start_time})
