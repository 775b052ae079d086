"""User-facing errors and their exit statuses. Exports copy this module, so it imports only the standard library."""

import errno
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BROKEN_PIPE_EXIT_STATUS = 141  # 128 + SIGPIPE, as a shell reports it.


class InputError(ValueError):
    """A file or option cannot be used. The message names the input, the rule and the remedy."""


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Convert an `InputError` into a one-line message and exit status 1."""
    try:
        yield
    except InputError as error:
        raise SystemExit(f"error: {error}") from None


@contextmanager
def report_missing_torch() -> Iterator[None]:
    """Convert a failed `import torch`, in an installation without it, into an `InputError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise InputError(
            "torch is not installed. Without it, charnmt only translates: from a model directory "
            "(`charnmt export --to charnmt`) of a char_transformer, in int8, on an x86 CPU with AVX2. Install torch."
        ) from None


@contextmanager
def exit_on_output_error() -> Iterator[None]:
    """Flush standard output on exit, and convert a broken pipe or a full disk into an exit without a traceback."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()  # A write error in the interpreter's own final flush could not be handled.
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        _discard_standard_output()
        sys.exit(_BROKEN_PIPE_EXIT_STATUS)
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        _discard_standard_output()
        sys.exit(f"error: Cannot write {error.filename or 'the output'}: {error.strerror}. Free disk space.")


def _discard_standard_output() -> None:
    """Redirect standard output to the null device, so that the interpreter's final flush cannot fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def get_extra_requirements(extra: str) -> list[str]:
    """Return the requirements that the installed charnmt declares for `extra`."""
    from importlib.metadata import requires  # Imported lazily: it would add to every command's startup latency.

    marker = f'; extra == "{extra}"'
    return [line.removesuffix(marker) for line in requires("charnmt") or () if line.endswith(marker)]


def build_install_command(requirements: list[str]) -> list[str]:
    """Return a command that installs `requirements` into the running environment, which need not have pip."""
    return [sys.executable, "-P", "-m", "uv", "pip", "install", *requirements]


def make_missing_extra_error(extra: str, feature: str) -> InputError:
    """Return the error for using `feature` without `extra`."""
    # charnmt is not on PyPI, so the command names the extra's requirements instead of `charnmt[extra]`.
    command = shlex.join(build_install_command(get_extra_requirements(extra)))
    return InputError(f"{feature} needs the '{extra}' extra. Run: {command}")


def import_extra(module: str, extra: str, feature: str) -> ModuleType:
    """Import `module`, which belongs to `extra`, or raise an `InputError` saying that `feature` needs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise make_missing_extra_error(extra, feature) from None
