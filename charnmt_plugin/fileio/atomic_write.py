"""Atomic writes of files and directories."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.directory_lock import LOCK_FILE_PREFIX

_TEMPORARY_PREFIX = ".charnmt-draft."
_PENDING_DIRECTORY = ".charnmt-ready"  # Holds complete output until it has replaced the directory's files.


def list_directory(directory: Path) -> list[str]:
    """Return the names in `directory`, which need not exist, except lock files and temporary directories."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Pass a new or empty directory.")
    return [
        path.name for path in directory.glob("*") if not path.name.startswith((_TEMPORARY_PREFIX, LOCK_FILE_PREFIX))
    ]


def has_pending_files(directory: Path) -> bool:
    """Return whether `write_atomically` has begun to move files into `directory` and has not finished."""
    return any((directory / _PENDING_DIRECTORY).glob("new/*"))


def validate_empty_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` is empty or absent. Pending files count as content."""
    if names := list_directory(directory):
        raise InputError(f"{directory} is not empty: it contains {min(names)}. Pass a new or empty directory.")


@contextmanager
def write_atomically(destination: Path, obsolete_names: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `destination` if the block succeeds.

    In an existing directory, files are added, and only those in `obsolete_names` are deleted.
    """
    resolved = destination.resolve()
    # An existing directory may be a mount point or a process's working directory, so only its files are replaced.
    is_existing_directory = resolved.is_dir()
    parent = resolved if is_existing_directory else resolved.parent
    prefix = f"{_TEMPORARY_PREFIX}{zlib.crc32(bytes(Path(resolved.name))):08x}."
    try:
        parent.mkdir(parents=True, exist_ok=True)
        # A terminated process's temporary files may be filling the disk.
        for stale_directory in parent.glob(f"{prefix}*"):
            process_id = stale_directory.name.removeprefix(prefix).partition(".")[0]
            if process_id == str(os.getpid()) or not Path("/proc", process_id).exists():
                shutil.rmtree(stale_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}.", dir=parent) as temporary_directory:
            temporary_path = Path(temporary_directory, "new" if is_existing_directory else resolved.name)
            yield temporary_path
            if is_existing_directory and temporary_path.is_dir():
                commit_pending_files(resolved)
                Path(temporary_directory, "old.json").write_text(json.dumps(obsolete_names))
                Path(temporary_directory).rename(resolved / _PENDING_DIRECTORY)
                commit_pending_files(resolved)
            else:
                if resolved.is_file():
                    shutil.copymode(resolved, temporary_path)
                temporary_path.replace(resolved)
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {error.strerror or error}.") from None


def commit_pending_files(directory: Path) -> None:
    """Complete an interrupted `write_atomically` of `directory`, if there is one. Only a writer may call this.

    Obsolete files are deleted before any new file is moved in, so the two sets are never mixed.
    """
    pending_directory = directory / _PENDING_DIRECTORY
    if (obsolete_list := pending_directory / "old.json").exists():
        for name in json.loads(obsolete_list.read_text()):
            (directory / Path(name).name).unlink(missing_ok=True)
        obsolete_list.unlink()
    if pending_directory.exists():
        for path in list(pending_directory.glob("new/*")):
            path.rename(directory / path.name)
        shutil.rmtree(pending_directory)
