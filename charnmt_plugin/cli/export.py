"""Export a model as a model directory, or to upstream fairseq or CTranslate2."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="the model to export")
    parser.add_argument("--to", required=True, choices=["charnmt", "fairseq", "ctranslate2"], help="the output format")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty directory")


def run_subcommand(options: Namespace) -> None:
    from charnmt_plugin.conversion.export import export_model

    export_model(options.checkpoint, options.to, options.out)
    command = (
        ["charnmt", "translate", options.out] if options.to == "charnmt" else ["python", options.out / "translate.py"]
    )
    print(f"Wrote {options.out}. Translate with: {shlex.join(map(str, command))} < source.txt")
