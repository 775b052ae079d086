"""Child processes and cluster jobs that are terminated when their parent command exits."""

import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from charnmt_plugin.study.entry_points import resolve_command


class ChildGroup:
    """Starts children from any thread. `supervise_children` creates one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stop_callbacks = ExitStack()
        self._is_stopped = False

    def start_job[Job](self, start: Callable[[], Job], stop: Callable[[Job], None]) -> Job:
        """Return `start()`. `stop_all` calls `stop` on the result, even if that job has finished."""
        with self._lock:
            if self._is_stopped:
                raise RuntimeError("Cannot start a job in a stopped ChildGroup.")
            job = start()
            self._stop_callbacks.callback(stop, job)
            return job

    def start_command(self, command: list[str], **popen_options: Any) -> "subprocess.Popen[Any]":
        """Start a charnmt or fairseq command in this Python environment."""
        return self.start_job(lambda: subprocess.Popen(resolve_command(command), **popen_options), _terminate_process)

    def stop_all(self) -> None:
        with self._lock:
            self._is_stopped = True
            self._stop_callbacks.close()


@contextmanager
def supervise_children() -> Iterator[ChildGroup]:
    """Yield a group whose children are stopped when the block exits. SIGTERM exits it with status 143."""
    children = ChildGroup()
    previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield children
    finally:
        children.stop_all()
        signal.signal(signal.SIGTERM, previous_handler)


def _terminate_process(process: "subprocess.Popen[str] | subprocess.Popen[bytes]") -> None:
    process.terminate()
    process.wait()
