"""Arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from charnmt_plugin.errors import InputError
from charnmt_plugin.search.options import PRUNE_MARGIN_HELP, SearchOptions


def make_min_integer_parser(minimum: int) -> Callable[[str], int]:
    """Return an argparse `type` that accepts integers from `minimum` up."""

    def parse_integer(text: str) -> int:
        if int(text) < minimum:
            raise ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return int(text)

    parse_integer.__name__ = "integer"  # argparse prints it: "invalid integer value".
    return parse_integer


def add_model_arguments(parser: ArgumentParser, precision: str = "auto") -> None:
    add = parser.add_argument
    add("--precision", default=precision, help="auto, int8, fp16, bf16 or fp32 (default: %(default)s)")
    add("--device", help="a torch device, such as cpu or cuda:1 (default: the GPU, if there is one)")


def add_search_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--beam", type=int, default=SearchOptions.beam, help="the beam size (default: %(default)s)")
    add("--lenpen", type=float, default=SearchOptions.lenpen, help="divide scores by length ** LENPEN (default: 1)")
    add("--prune-margin", type=float, help=PRUNE_MARGIN_HELP)
    add_model_arguments(parser)


def parse_search_options(options: Namespace) -> dict[str, Any]:
    """Return the search flags as keyword arguments of `Translator.translate`."""
    search_arguments = {name: getattr(options, name) for name in ("beam", "lenpen", "prune_margin")}
    SearchOptions(**search_arguments)  # Validates them before a model is loaded.
    return search_arguments


def add_json_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_segmentation_arguments(parser: ArgumentParser, *, required: bool) -> None:
    add = parser.add_mutually_exclusive_group(required=required).add_argument
    add("--bpe-codes", metavar="FILE", help="the subword-nmt codes of a data-bin from fairseq-preprocess")
    add("--sentencepiece-model", metavar="FILE", help="the SentencePiece model of such a data-bin")
    parser.add_argument(
        "--bpe-separator", default="@@", metavar="MARK", help="subword-nmt's marker (default: %(default)s)"
    )


def add_checkpoint_output_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--ema", action="store_true", help="use the moving average that --store-ema saved")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the checkpoint to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a file at --out")


def validate_output_path(options: Namespace) -> None:
    from charnmt_plugin.checkpoints.model_directory import is_in_model_directory

    if is_in_model_directory(options.out):
        raise InputError(f"--out {options.out} would replace part of a model directory. Pass another path.")
    if options.out.is_dir():
        raise InputError(f"--out {options.out} is a directory. Pass a file path.")
    if options.out.exists() and not options.overwrite:
        raise InputError(f"--out {options.out} exists. Pass a new path, or add --overwrite.")
