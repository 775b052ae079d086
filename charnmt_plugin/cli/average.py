"""Average the weights of several checkpoints of one run."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from charnmt_plugin.cli.arguments import add_checkpoint_output_arguments, make_min_integer_parser, validate_output_path


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoints", nargs="+", type=Path, metavar="CHECKPOINT", help="files, model directories, or a --save-dir")
    add(
        "--last",
        type=make_min_integer_parser(1),
        default=5,
        metavar="N",
        help="use a --save-dir's latest N checkpoints (default: %(default)s)",
    )
    add_checkpoint_output_arguments(parser)


def run_subcommand(options: Namespace) -> None:
    from charnmt_plugin.checkpoints.average import average_checkpoints, find_latest_checkpoints
    from charnmt_plugin.checkpoints.model_directory import is_model_directory

    validate_output_path(options)
    groups = (
        find_latest_checkpoints(path, options.last) if path.is_dir() and not is_model_directory(path) else [path]
        for path in options.checkpoints
    )
    average_checkpoints([path for group in groups for path in group], options.out, ema=options.ema)
