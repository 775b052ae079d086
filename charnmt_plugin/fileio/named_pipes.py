"""Copies of named pipes, for commands that read their input more than once."""

import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

from charnmt_plugin.errors import InputError


@contextmanager
def spool_named_pipes(paths: Iterable[Path], temporary_directory: Path) -> Iterator[dict[Path, Path]]:
    """Copy each named pipe among `paths` into `temporary_directory`, and yield a map from path to copy.

    An `InputError` from the block is reworded to name the pipe instead of its copy.
    """
    pipes = [path for path in paths if path.is_fifo()]
    # The suffix selects the decompressor.
    unique_copies = {pipe.resolve(): temporary_directory / f"{index}-{pipe.name}" for index, pipe in enumerate(pipes)}
    errors: SimpleQueue[InputError | None] = SimpleQueue()
    copies = {pipe: unique_copies[pipe.resolve()] for pipe in pipes}
    pipe_by_copy = {copy: pipe for pipe, copy in copies.items()}

    def copy_pipe(pipe: Path, copy: Path) -> None:
        try:
            with pipe.open("rb") as source, copy.open("wb") as destination:
                shutil.copyfileobj(source, destination)
            errors.put(None)
        except OSError as error:
            errors.put(InputError(f"Cannot copy the named pipe {pipe} to {temporary_directory}: {error.strerror}."))

    # One thread per pipe, because a single writer may fill them in any order. A daemon thread cannot block the exit.
    for copy, pipe in pipe_by_copy.items():
        threading.Thread(target=copy_pipe, args=(pipe, copy), daemon=True).start()
    for _ in pipe_by_copy:
        if copy_error := errors.get():
            raise copy_error
    try:
        yield copies
    except InputError as error:
        message = str(error)
        for copy, pipe in pipe_by_copy.items():
            message = message.replace(str(copy), str(pipe))
        raise InputError(message) from None
