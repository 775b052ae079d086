"""The output directory lock, between real processes, and the recovery of interrupted writes."""

import errno
import fcntl
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.atomic_write import (
    commit_pending_files,
    list_directory,
    validate_empty_directory,
    write_atomically,
)
from charnmt_plugin.fileio.directory_lock import lock_directory

# The forked worker, like a data loader's, outlives a killed parent.
HOLDER_SCRIPT = """
import os, pathlib, sys
from charnmt_plugin.fileio.directory_lock import lock_directory
with lock_directory(pathlib.Path(sys.argv[1]), sys.argv[2]):
    if os.fork():
        print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def hold_lock_in_subprocess(directory, suffix=""):
    command = [sys.executable, "-c", HOLDER_SCRIPT, directory, suffix]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def test_lock_is_exclusive_per_suffix_and_released_by_sigkill(tmp_path):
    with hold_lock_in_subprocess(tmp_path, "-a") as holder:
        for _ in range(2):  # A rejected job must not delete the holder's lock file.
            with (
                pytest.raises(InputError, match=f"Another job is writing to {tmp_path}"),
                lock_directory(tmp_path, "-a"),
            ):
                pass
        with lock_directory(tmp_path), lock_directory(tmp_path, "-b/c"):
            pass
        holder.kill()
        holder.wait()
        validate_empty_directory(tmp_path)
        with lock_directory(tmp_path, "-a"):
            pass
    assert not os.listdir(tmp_path)


def test_lock_removes_only_the_empty_directories_that_it_created(tmp_path):
    with lock_directory(tmp_path / "unused/nested"), lock_directory(tmp_path / "used"):
        (tmp_path / "used/file").touch()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "used", tmp_path / "used/file"]


def test_job_runs_on_a_file_system_without_locks(tmp_path, monkeypatch, caplog):
    def reject_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", reject_lock)
    with lock_directory(tmp_path):
        assert f"Cannot lock {tmp_path}" in caplog.text


def test_only_commit_pending_files_completes_an_interrupted_write(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    (tmp_path / "old").touch()
    with (
        monkeypatch.context() as patch,
        pytest.raises(KeyboardInterrupt),
        write_atomically(tmp_path, ["old"]) as directory,
    ):
        directory.mkdir()
        (directory / "new").touch()
        patch.setattr(Path, "unlink", interrupt)
    paths = set(tmp_path.rglob("*"))
    assert "old" in list_directory(tmp_path)
    with pytest.raises(InputError, match="is not empty"):
        validate_empty_directory(tmp_path)
    assert set(tmp_path.rglob("*")) == paths
    commit_pending_files(tmp_path)
    assert os.listdir(tmp_path) == ["new"]
