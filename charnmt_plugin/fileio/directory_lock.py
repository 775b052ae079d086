"""An exclusive lock that keeps two jobs from writing to one output directory."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from charnmt_plugin.errors import InputError

logger = logging.getLogger(__name__)

LOCK_FILE_PREFIX = ".charnmt-lock"


@contextmanager
def lock_directory(directory: Path, suffix: str = "") -> Iterator[None]:
    """Lock `directory` against other processes that pass the same `suffix`, or raise `InputError` without waiting.

    The directory is created if necessary, and removed again if it is still empty at the end. The lock is a POSIX record
    lock, so the kernel releases it when this process terminates, even if forked workers keep running.
    """
    lock_path = directory.absolute() / f"{LOCK_FILE_PREFIX}{quote(os.fsencode(suffix), safe='')}"
    with ExitStack() as cleanup:
        try:
            resolved = directory.resolve()
            for path in reversed([resolved, *resolved.parents]):
                if not path.exists():
                    cleanup.callback(_remove_if_empty, path)
            while not _acquire_lock_file(lock_path, directory, cleanup):
                pass
        except FileExistsError:
            raise InputError(f"{directory} is a file. Pass a directory.") from None
        except OSError as error:
            raise InputError(f"Cannot write {directory}: {error.strerror}.") from None
        yield


def _acquire_lock_file(lock_path: Path, directory: Path, cleanup: ExitStack) -> bool:
    """Lock `lock_path`. Return False if the previous holder deleted it between the open and lock calls."""
    directory.resolve().mkdir(parents=True, exist_ok=True)
    descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
    cleanup.callback(os.close, descriptor)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise InputError(
                f"Another job is writing to {directory}. Wait until it ends, or pass another directory."
            ) from None
        # Some network file systems have no locks. A single job must still run on them.
        logger.warning(f"Cannot lock {directory}: {error.strerror}. Do not start a second job on this directory.")
    if not (lock_path.exists() and os.path.samestat(os.fstat(descriptor), lock_path.stat())):
        return False
    cleanup.callback(lock_path.unlink, missing_ok=True)
    return True


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
