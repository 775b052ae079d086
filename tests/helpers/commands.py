"""Runs the installed commands' entry points, each in a process forked from one that has imported fairseq."""

import gc
import multiprocessing
import os
import re
import resource
import shlex
import signal
import sys
import tempfile
import threading
from dataclasses import dataclass
from importlib.metadata import entry_points
from itertools import count
from pathlib import Path

import charnmt_bridge

TASK_FLAGS = shlex.join(charnmt_bridge.TASK_FLAGS)

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["helpers.fork_server_preload"])
_STREAM_FLAGS = {"stdin": os.O_RDONLY, "stdout": os.O_WRONLY, "stderr": os.O_WRONLY}  # In file descriptor order.
_GC_THRESHOLD = 200_000  # At the default, collections take a fifth of a short command's time.


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def log(self):
        return self.stdout + self.stderr

    def get_numbered_lines(self, kind):
        """Return the last column of fairseq's lines with the prefix `kind`, such as `D-3`, sorted by sample ID."""
        lines = re.findall(rf"^{kind}-(\d+)\t(?:-?[\d.e-]+\t)?(.*)$", self.stdout, re.MULTILINE)
        return [text for _, text in sorted(lines, key=lambda line: int(line[0]))]


def kill_at_file_change(change_index, events=("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")):
    """Inject a fault: SIGKILL immediately before the file system change at `change_index`, counted from 0."""
    change_indices = count()

    def handle_audit_event(event, arguments):
        is_change = event in events and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and "__pycache__" not in str(arguments[0]) and next(change_indices) == change_index:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(handle_audit_event)


def kill_after_update(update_count, delay_seconds):
    """Inject a fault: SIGKILL `delay_seconds` after about `update_count` more updates."""
    from fairseq.trainer import Trainer

    set_num_updates, call_indices = Trainer.set_num_updates, count()

    def set_num_updates_and_schedule_kill(trainer, num_updates):
        set_num_updates(trainer, num_updates)
        if next(call_indices) == update_count:
            threading.Timer(delay_seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()

    Trainer.set_num_updates = set_num_updates_and_schedule_kill


def limit_file_size(max_bytes):
    """Inject a fault: writes beyond `max_bytes` fail, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))


def _run_entry_point(arguments, cwd, stream_directory, inject_fault):
    gc.freeze()  # Collecting inherited objects would copy every page that holds one.
    gc.set_threshold(_GC_THRESHOLD)
    # As in a new interpreter. With the inherited method, every data loader would start another fork server.
    multiprocessing.set_start_method(None, force=True)
    os.chdir(cwd)
    for file_descriptor, (name, flags) in enumerate(_STREAM_FLAGS.items()):
        os.dup2(os.open(stream_directory / name, flags), file_descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.argv = arguments
    (entry_point,) = entry_points(group="console_scripts", name=arguments[0])
    main = entry_point.load()
    if inject_fault:
        inject_fault()
    main()


def run_command(command, cwd, stdin=b"", inject_fault=None):
    """Run `command` in a forked process, which calls `inject_fault` before the command's entry point."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        stream_directory = Path(temporary_directory)
        stdin_path, *output_paths = (stream_directory / name for name in _STREAM_FLAGS)
        stdin_path.write_bytes(stdin.encode() if isinstance(stdin, str) else stdin)
        for path in output_paths:
            path.touch()
        arguments = shlex.split(command), cwd, stream_directory, inject_fault
        process = _CONTEXT.Process(target=_run_entry_point, args=arguments)
        process.start()
        process.join()
        return CommandResult(process.exitcode, *(path.read_bytes().decode() for path in output_paths))


def run_successful_command(command, cwd, stdin=b""):
    result = run_command(command, cwd, stdin)
    assert result.exit_code == 0, result.log[-3000:]
    return result


def get_error_message(command, cwd, stdin=b"", inject_fault=None):
    """Return the only error message of a command that must fail without a traceback."""
    result = run_command(command, cwd, stdin, inject_fault)
    assert result.exit_code != 0
    assert "Traceback" not in result.log, result.log[-3000:]
    (message,) = [line for line in result.stderr.splitlines() if "error: " in line]
    return message
