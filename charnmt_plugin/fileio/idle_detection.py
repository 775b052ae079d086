"""Idle detection on pipes and terminals, so that a writer that waits for a response receives it.

`charnmt export` copies this module, so it imports only other copied modules.
"""

import io
import select
import time
from collections.abc import Iterable, Iterator
from typing import IO, Any

_READ_SIZE = 1 << 20
_TIMEOUT_SECONDS_PER_BYTE = 1e-6
_MAX_TIMEOUT_SECONDS = 0.25


class IdleMarker:
    """A sentinel between two lines of a stream, where reading the second line would block."""


class _IdleDetector:
    """Polls a file descriptor with a timeout that grows with the bytes read, as in a token bucket.

    One short line is answered immediately, whereas a bulk writer gets time to refill the pipe, so batches stay full.
    """

    def __init__(self, file_descriptor: int) -> None:
        self._poller = select.poll()
        self._poller.register(file_descriptor, select.POLLIN)
        self._timeout_seconds = 0.0

    def is_idle_after(self, byte_count: int) -> bool:
        timeout = min(self._timeout_seconds + byte_count * _TIMEOUT_SECONDS_PER_BYTE, _MAX_TIMEOUT_SECONDS)
        start_time = time.monotonic()
        is_readable = bool(self._poller.poll(int(timeout * 1_000)))
        self._timeout_seconds = max(timeout - (time.monotonic() - start_time), 0.0) if is_readable else 0.0
        return not is_readable


def read_lines_until_idle(file: Any, max_line_bytes: int) -> Iterator[bytes | IdleMarker]:
    """Yield the lines of a buffered binary file, each with its LF, and a marker wherever the writer pauses.

    Reading stops at an unterminated line of `max_line_bytes` or more, which is yielded for the caller to reject.
    """
    detector, partial_line = _IdleDetector(file.fileno()), b""
    while len(partial_line) < max_line_bytes and (block := file.read1(_READ_SIZE)):
        lines = io.BytesIO(partial_line + block).readlines()
        partial_line = b"" if block.endswith(b"\n") else lines.pop()
        yield from lines
        if detector.is_idle_after(len(block)):
            yield IdleMarker()
    if partial_line:
        yield partial_line


def mark_idle_input[Line](lines: Iterable[Line]) -> Iterable[Line | str | IdleMarker]:
    """Add markers if `lines` is a text file on a pipe or terminal, such as `sys.stdin`."""
    if isinstance(lines, io.TextIOWrapper) and isinstance(getattr(lines.buffer, "raw", None), io.FileIO):
        return lines if lines.seekable() else _mark_idle_text_file(lines)
    return lines


def _mark_idle_text_file(file: IO[str]) -> Iterator[str | IdleMarker]:
    detector = _IdleDetector(file.fileno())
    for line in file:
        yield line
        if detector.is_idle_after(len(line)):
            yield IdleMarker()
