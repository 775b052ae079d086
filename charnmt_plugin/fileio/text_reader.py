"""Reading and validation of all text input.

`charnmt export` copies this module, so it imports only other copied modules, and xopen only to open a file.
"""

import math
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import InputError
from .idle_detection import IdleMarker, read_lines_until_idle

MAX_LINE_CHARS = 100_000
_MAX_LINE_BYTES = 4 * MAX_LINE_CHARS + 8  # Allows for a BOM and CRLF.


def normalize_line(line: str) -> str:
    # Joining files with `cat` leaves a BOM at the start of any line.
    return unicodedata.normalize("NFC", line.lstrip("\ufeff")).strip()


def make_line_length_error(location: str) -> InputError:
    return InputError(f"{location} is longer than {MAX_LINE_CHARS:,} characters. Put one sentence on each line.")


def _make_nul_error(location: str) -> InputError:
    return InputError(f"{location} contains a NUL character, so the text is probably UTF-16. Save it as UTF-8.")


def read_raw_lines(path: str | Path, *, reject_long_lines: bool = True) -> Iterator[str]:
    """Yield the lines of a plain or compressed UTF-8 file, or of standard input for "-". Only LF ends a line.

    Without `reject_long_lines`, a line over the limit is replaced by a placeholder that also exceeds the limit.
    """
    return (line for line in _read_decoded_lines(path, reject_long_lines, mark_idle=False) if isinstance(line, str))


def read_input_lines(path: str | Path) -> Iterator[str | IdleMarker]:
    """Yield the lines to translate, and an `IdleMarker` whenever the writer of a pipe or terminal pauses."""
    return _read_decoded_lines(path, reject_long_lines=True, mark_idle=path == "-" or not Path(path).is_file())


def open_binary(path: str | Path) -> AbstractContextManager[IO[bytes]]:
    if path == "-":
        return nullcontext(sys.stdin.buffer)
    from xopen import xopen

    return xopen(path, "rb", threads=0)


@contextmanager
def report_read_errors(name: str) -> Iterator[None]:
    """Convert a failure to open, read or decompress the file `name` into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each decompressor has its own exception type.
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def _read_decoded_lines(path: str | Path, reject_long_lines: bool, mark_idle: bool) -> Iterator[str | IdleMarker]:
    name = "standard input" if path == "-" else str(path)
    line_number = 0
    with report_read_errors(name), open_binary(path) as file:
        try:
            read_line = partial(file.readline, _MAX_LINE_BYTES)
            for raw_line in read_lines_until_idle(file, _MAX_LINE_BYTES) if mark_idle else iter(read_line, b""):
                if isinstance(raw_line, IdleMarker):
                    yield raw_line
                    continue
                line_number += 1
                # In UTF-16 and UTF-32, a NUL byte precedes (big-endian) or follows (little-endian) every LF.
                if (line_number == 1 and raw_line.endswith(b"\0\n")) or (
                    line_number == 2 and raw_line.startswith(b"\0")
                ):
                    raise _make_nul_error(f"Line {line_number} of {name}")
                if line_number == 1 and not raw_line.endswith(b"\n") and raw_line.count(b"\r") > 1:
                    raise InputError(f"The lines of {name} end in CR alone. Save it with LF or CRLF line endings.")
                is_complete = len(raw_line) < _MAX_LINE_BYTES
                line = (
                    raw_line.decode().removesuffix("\n").removesuffix("\r")
                    if is_complete
                    else "x" * (MAX_LINE_CHARS + 1)
                )
                if len(line) > MAX_LINE_CHARS and reject_long_lines:
                    raise make_line_length_error(f"Line {line_number:,} of {name}")
                while len(raw_line) == _MAX_LINE_BYTES and not raw_line.endswith(b"\n"):
                    raw_line = read_line()
                yield line.removeprefix("\ufeff") if line_number == 1 else line
        except UnicodeDecodeError:
            raise InputError(f"Line {line_number:,} of {name} is not UTF-8. Save the file as UTF-8.") from None


def read_lines(path: str | Path, *, reject_long_lines: bool = True) -> Iterator[str]:
    """Yield normalized lines. An empty file is an error; empty standard input is not."""
    line = None
    for line in read_raw_lines(path, reject_long_lines=reject_long_lines):
        yield normalize_line(line)
    if line is None and path != "-":
        raise InputError(f"{path} is empty.")


def read_rows(paths: Sequence[str | Path], *, reject_long_lines: bool = True) -> Iterator[tuple[str, ...]]:
    """Yield one line from each parallel file. Blank lines past the end of another file are ignored."""
    row_count, extra_counts, has_extra_lines = 0, [0] * len(paths), False
    for row in zip_longest(*(read_lines(path, reject_long_lines=reject_long_lines) for path in paths)):
        if None in row:
            extra_counts = [count + (line is not None) for count, line in zip(extra_counts, row, strict=True)]
            has_extra_lines |= any(row)
        else:
            row_count += 1
            yield row
    if has_extra_lines:
        line_counts = [row_count + count for count in extra_counts]
        mismatch_index = next(index for index, count in enumerate(line_counts) if count != line_counts[0])
        raise InputError(
            f"{paths[mismatch_index]} has {line_counts[mismatch_index]:,} lines but {paths[0]} has {line_counts[0]:,}. "
            "Parallel files need one line per sentence pair."
        )


def read_parallel(paths: Sequence[str | Path]) -> list[list[str]]:
    """Return the normalized lines of each parallel file."""
    if not (files := [list(lines) for lines in zip(*read_rows(paths), strict=True)]):
        raise InputError("Standard input is empty.")
    return files


class LineBatch(NamedTuple):
    first_line_number: int  # Counted from 1.
    lines: list[str]


def batch_lines(
    lines: Iterable[str | IdleMarker], *, raw: bool, max_characters: float = math.inf, max_lines: float = math.inf
) -> Iterator[LineBatch]:
    """Validate and normalize the lines to translate. A batch ends at either limit, or at an `IdleMarker`."""
    batch, character_count, line_number = LineBatch(1, []), 0, 0
    for line in lines:
        if not isinstance(line, IdleMarker):
            line_number += 1
            if len(line) > MAX_LINE_CHARS:
                raise make_line_length_error(f"Line {line_number:,}")
            if not raw and "\0" in line:
                raise _make_nul_error(f"Line {line_number:,}")
            batch.lines.append(normalize_line(line))
            character_count += len(line) + 1
            if character_count < max_characters and len(batch.lines) < max_lines:
                continue
        if batch.lines:
            yield batch
            batch, character_count = LineBatch(line_number + 1, []), 0
    if batch.lines:
        yield batch
