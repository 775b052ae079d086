"""The `charnmt` command. Each subcommand imports torch only if and when it needs it."""

import argparse
import logging
import sys
from importlib import import_module

from charnmt_plugin import __version__
from charnmt_plugin.errors import exit_on_input_error, exit_on_output_error, report_missing_torch

_COMMANDS = (
    "install-fairseq prepare stats translate average distill import export "
    "score robustness diagnose morpheval contrastive study demo"
)
_FAIRSEQ_PACKAGES = ("fairseq", "fairseq_cli", "hydra", "omegaconf")


def main(arguments: list[str] | None = None) -> None:
    """Run the subcommand that `arguments` names. The default is `sys.argv[1:]`."""
    try:
        with exit_on_output_error(), exit_on_input_error(), report_missing_torch():
            _dispatch_subcommand(arguments)
    except KeyboardInterrupt:
        sys.exit(130)  # 128 + SIGINT, as a shell reports it.
    except ModuleNotFoundError as error:
        if error.name in _FAIRSEQ_PACKAGES:
            sys.exit("error: This command needs fairseq, which is not installed. Run `charnmt install-fairseq`.")
        if not error.name or "." in error.name:
            raise
        sys.exit(f"error: This command needs {error.name}, which is not installed. Install charnmt without --no-deps.")


def _dispatch_subcommand(arguments: list[str] | None) -> None:
    parser = argparse.ArgumentParser("charnmt", description="Character-level machine translation for fairseq.")
    parser.add_argument("--version", action="version", version=f"charnmt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {name: import_module(f"{__name__}.{name.replace('-', '_')}") for name in _COMMANDS.split()}
    for name, command in modules.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    options = parser.parse_args(arguments)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # For locales without α.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("charnmt_plugin").setLevel(logging.INFO)
    modules[options.command].run_subcommand(options)
