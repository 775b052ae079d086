"""Hooks into fairseq's command-line parsing. They apply once the plugin is registered."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from types import ModuleType

from charnmt_bridge import TASK
from charnmt_bridge.error_reporting import raise_output_errors
from charnmt_plugin.errors import exit_on_input_error


def get_command_module(name: str) -> ModuleType | None:
    """Return the module of `fairseq-NAME` if it is loaded, whether by its script or through `python -m`."""
    main = sys.modules["__main__"]
    if getattr(getattr(main, "__spec__", None), "name", None) == f"fairseq_cli.{name}":
        return main
    return sys.modules.get(f"fairseq_cli.{name}")


def register_command_line_hooks(
    *,
    before_help: Callable[[ArgumentParser], None],
    before_parsing: Callable[[ArgumentParser, Namespace], None],
    after_parsing: Callable[[Namespace], None],
) -> None:
    """Register functions to call when fairseq parses `sys.argv`.

    Args:
        before_help: Receives the parser if the command line has --help, whatever its task.
        before_parsing: Receives the parser and the flags that do not depend on the task, model or optimizer, if the
            task is charnmt's. A flag that was not passed has its default, except that `lr` is None.
        after_parsing: Receives all flags, if the task is charnmt's.
    """
    from fairseq import options

    parse_args_and_arch = options.parse_args_and_arch

    def parse_with_hooks(
        parser: ArgumentParser, input_args: list[str] | None = None, *args: object, **kwargs: object
    ) -> object:
        if input_args is not None or kwargs.get("suppress_defaults"):  # The latter calls this function again.
            return parse_args_and_arch(parser, input_args, *args, **kwargs)
        if {"-h", "--help"} & set(sys.argv[1:]):
            before_help(parser)
        known_args, _ = parser.parse_known_args(namespace=Namespace(lr=None))
        if getattr(known_args, "task", None) != TASK:
            return parse_args_and_arch(parser, None, *args, **kwargs)
        with exit_on_input_error(), raise_output_errors():
            before_parsing(parser, known_args)
            result = parse_args_and_arch(parser, None, *args, **kwargs)
            after_parsing(result[0] if isinstance(result, tuple) else result)  # `parse_known` returns a pair.
        return result

    options.parse_args_and_arch = parse_with_hooks
