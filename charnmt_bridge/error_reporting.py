"""Patches that end fairseq's commands with one message, instead of a traceback, on bad input or a full disk."""

from __future__ import annotations

import logging
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING

from charnmt_bridge import TASK
from charnmt_bridge.compatibility import ExecuteModule
from charnmt_bridge.plugin_hooks import load_plugin
from charnmt_plugin.errors import InputError, exit_on_input_error, exit_on_output_error

if TYPE_CHECKING:
    from omegaconf import DictConfig


@contextmanager
def _intercept_log_write_errors(*, should_raise: bool) -> Iterator[None]:
    """Raise or ignore each failure to log to standard output. `logging` would print a traceback and continue."""
    handle_error = logging.Handler.handleError

    def handle_write_error(handler: logging.Handler, record: logging.LogRecord) -> None:
        error = sys.exception()
        if not (isinstance(error, OSError) and getattr(handler, "stream", None) is sys.stdout):
            handle_error(handler, record)
        elif should_raise:
            raise error

    logging.Handler.handleError = handle_write_error  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        logging.Handler.handleError = handle_error  # type: ignore[method-assign]


@contextmanager
def raise_output_errors() -> Iterator[None]:
    """Convert a full disk under standard output into `InputError`, which a spawned rank can pass to its launcher."""
    try:
        with exit_on_output_error(), _intercept_log_write_errors(should_raise=True):
            yield
    except SystemExit as exit_request:
        if isinstance(exit_request.__context__, OSError) and isinstance(exit_request.code, str):
            raise InputError(exit_request.code.removeprefix("error: ")) from None
        raise


def _uses_plugin_task(config: DictConfig | Namespace) -> bool:
    return getattr(config.task, "_name", config.task) == TASK


def defer_log_write_errors(module: ModuleType, execute: ExecuteModule) -> None:
    """Ignore write errors while fairseq logs during its import. The task is not known yet, and the error will recur."""
    with _intercept_log_write_errors(should_raise=False):
        execute(module)


def patch_get_parser(module: ModuleType, execute: ExecuteModule) -> None:
    """Report an invalid `--user-dir`, which every command imports as it builds its parser."""
    execute(module)
    vars(module).update(get_parser=exit_on_input_error()(module.get_parser))


def patch_generate_command(module: ModuleType, execute: ExecuteModule) -> None:
    """Report the errors of fairseq-generate, the one command with a model that bypasses `call_main`."""
    execute(module)
    main = module.main

    @wraps(main)
    def run_main(config: DictConfig | Namespace) -> object:
        with raise_output_errors() if _uses_plugin_task(config) else nullcontext():
            return main(config)

    vars(module).update(main=run_main, cli_main=exit_on_input_error()(module.cli_main))


def patch_launcher(module: ModuleType, execute: ExecuteModule) -> None:
    """Start charnmt's task through the plugin's launcher, and report the errors of all ranks."""
    from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

    execute(module)
    call_main, distributed_main = module.call_main, module.distributed_main

    @exit_on_input_error()
    def launch_command(cfg: DictConfig, *args: object, **kwargs: object) -> None:
        try:
            if not _uses_plugin_task(cfg):
                return call_main(cfg, *args, **kwargs)
            with raise_output_errors():
                load_plugin().launch(call_main, cfg, *args, **kwargs)
        except ProcessRaisedException as error:  # A spawned rank reports its exception as text.
            _, separator, message = str(error).rpartition(f"{InputError.__module__}.{InputError.__name__}: ")
            if separator:
                raise InputError(message.strip()) from None
            raise
        except ProcessExitedException as error:
            if error.exit_code == 128 + signal.SIGPIPE:  # The reader of a rank's output closed the pipe.
                sys.exit(error.exit_code)
            raise

    @wraps(distributed_main)  # Spawned ranks unpickle it by name.
    def run_rank(index: int, main: Callable[..., None], cfg: DictConfig, kwargs: dict[str, object]) -> None:
        with raise_output_errors() if _uses_plugin_task(cfg) else nullcontext():
            distributed_main(index, main, cfg, kwargs)

    vars(module).update(call_main=launch_command, distributed_main=run_rank)
