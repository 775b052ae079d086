"""Reading of tables and JSON Lines. Unlike plain text, spreadsheets and PowerShell save them as UTF-16 too."""

import io
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.text_reader import open_binary, report_read_errors

MAX_RECORD_CHARS = 10_000_000
_HEAD_BYTES = 1 << 16


def read_structured_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a plain or compressed Unicode file, without BOMs, line endings and trailing spaces."""
    with report_read_errors(str(path)):
        with open_binary(path) as file:
            head = file.read(_HEAD_BYTES)
        encoding = json.detect_encoding(head)
        # Crawled text has CR inside sentences, so CR ends a line only in a file without LF.
        newline = "\r" if b"\r" in head and b"\n" not in head else "\n"
        line_number = 0
        with open_binary(path) as file, io.TextIOWrapper(file, encoding, newline=newline) as text:
            try:
                for line_number, line in enumerate(iter(partial(text.readline, MAX_RECORD_CHARS), ""), 1):
                    if len(line) == MAX_RECORD_CHARS:
                        raise InputError(
                            f"Line {line_number:,} of {path} has over {MAX_RECORD_CHARS:,} characters. "
                            "Put one sentence pair on each line."
                        )
                    yield line.lstrip("\ufeff").rstrip(" \r\n")
            except UnicodeDecodeError as error:
                line_number += 1 + error.object.count(newline.encode(), 0, error.start)
                raise InputError(
                    f"Line {line_number:,} of {path} is not {error.encoding.upper()}. Save the file as UTF-8."
                ) from None
