"""Run the MorphEval suite on a model that translates into German or Czech."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping

from charnmt_plugin.cli.arguments import add_json_argument, add_search_arguments, parse_search_options
from charnmt_plugin.cli.printing import print_json, print_table
from charnmt_plugin.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", nargs="?", help="the model to evaluate")
    add("--sentences", metavar="FILE", help="the suite's English sentences")
    add("--info", required=True, metavar="FILE", help="the suite's info file")
    add("--translations", metavar="FILE", help="score this file instead of translating --sentences")
    add("-l", "--language", help="de or cs (default: the checkpoint's target)")
    add("--analyser", metavar="FILE", help="a SMOR automaton (default: dwdsmor's) or a MorphoDiTa dictionary")
    add_search_arguments(parser)
    add_json_argument(parser)


def run_subcommand(options: Namespace) -> None:
    from charnmt_plugin import load
    from charnmt_plugin.evaluation.morphology.analysers import load_analyser
    from charnmt_plugin.evaluation.morphology.suite import Suite, format_morphology_column
    from charnmt_plugin.evaluation.robustness import translate_distinct
    from charnmt_plugin.tokenization.language_codes import normalize_language_code

    search_arguments = parse_search_options(options)
    has_model, has_translations = options.checkpoint and options.sentences, options.translations and options.language
    if not (has_model or has_translations) or (options.checkpoint and options.translations):
        raise InputError("Pass either a checkpoint with --sentences, or --translations with --language.")
    translator = options.checkpoint and load(options.checkpoint, device=options.device, precision=options.precision)
    language = normalize_language_code(options.language or translator.target_lang)
    analyser = load_analyser(language, options.analyser)
    suite = Suite(options.translations or options.sentences, options.info, language)
    lines = suite.scored_sentences
    translations = (
        translate_distinct(translator, lines, search_arguments) if translator else {line: line for line in lines}
    )
    result = suite.score(translations, analyser)
    if options.json:
        print_json(result)
        return
    rows = [["Category", "Score", "Passed", "Scored", "Excluded"]]
    for name, score in format_morphology_column(result).items():
        counts: Mapping[str, object] = result["categories"].get(name, {})
        rows.append([name, score, *(str(counts.get(key, "")) for key in ("passed", "scored", "left_out"))])
    print_table(rows)
    if result["not_scored"]:
        print(f"Not scored for '{language}': {', '.join(result['not_scored'])}.")
