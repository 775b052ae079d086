"""Score LingEval97-format pairs: how often a model prefers the reference to a version with an error."""

from argparse import ArgumentParser, Namespace

from charnmt_plugin.cli.arguments import add_json_argument, add_model_arguments
from charnmt_plugin.cli.printing import print_json, print_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="the model to evaluate")
    parser.add_argument("pairs", help="a JSON file of contrastive pairs")
    add_model_arguments(parser, precision="fp32")  # A pair's scores can differ by less than bf16's rounding error.
    add_json_argument(parser)


def run_subcommand(options: Namespace) -> None:
    from charnmt_plugin import load
    from charnmt_plugin.evaluation.contrastive import evaluate_contrastive_pairs, read_contrastive_pairs

    pairs = read_contrastive_pairs(options.pairs)
    translator = load(options.checkpoint, device=options.device, precision=options.precision)
    result = evaluate_contrastive_pairs(translator, pairs)
    if options.json:
        print_json(result)
        return
    categories = [*result["categories"].items(), ("total", result["total"])]
    rows = [
        [name, f"{counts['accuracy']:.1f}", str(counts["correct"]), str(counts["pairs"])] for name, counts in categories
    ]
    print_table([["Category", "Accuracy, %", "Correct", "Pairs"], *rows])
