"""Inference of a table's delimiter and quoting, and parsing of its rows.

Spreadsheets and pandas enclose cells in quotes, whereas in OPUS's and Tatoeba's files a quote is ordinary text. Either
reading of the other kind changes sentences or merges rows, so the whole file is checked for evidence of both.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from charnmt_plugin.data.corpora.columns import SAMPLE_ROW_COUNT
from charnmt_plugin.data.corpora.reader import LayoutOptions
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.progress import track_progress
from charnmt_plugin.fileio.structured_text import MAX_RECORD_CHARS, read_structured_lines

_DELIMITERS = "\t,;|"
_EXCEL_DELIMITER_LINE = re.compile(r"sep=(.)")
_QUOTED_CELL = r'"(?:[^"]|"")*+"'
_MIN_PLAIN_EVIDENCE_RATIO = 10  # A large unquoted corpus has a few cells that look quoted.
_MIN_QUOTE_ALL_FRACTION = 0.9


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    is_quoted: bool


@dataclass
class _Evidence:
    row_count: int = 0
    first_line_number: int = 0

    def add_rows(self, line_number: int, row_count: int = 1) -> None:
        self.first_line_number = self.first_line_number or line_number
        self.row_count += row_count


def infer_dialect(path: Path, options: LayoutOptions, *, prefers_tab: bool) -> Dialect:
    head = list(islice(filter(None, read_structured_lines(path)), SAMPLE_ROW_COUNT))
    if not head:
        raise InputError(f"{path} is empty.")
    delimiter = options.delimiter or _infer_delimiter(path, head, prefers_tab)
    if options.quoting:
        return Dialect(delimiter, options.quoting == "csv")
    _, column_count = _measure_consistency(head, delimiter)
    return Dialect(delimiter, _infer_quoting(path, delimiter, column_count))


def read_table_rows(path: Path, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and cells."""
    lines = read_structured_lines(path)
    if not dialect.is_quoted:
        yield from enumerate((line.split(dialect.delimiter) for line in lines), 1)
        return
    for line_number, _, cells in _parse_quoted_rows(lines, dialect.delimiter):
        if cells is None:
            raise InputError(
                f"The row at line {line_number:,} of {path} has a stray quote. Enclose its cell in quotes and double "
                "the quotes inside, or pass --quoting none if all quotes are text."
            )
        yield line_number, cells


def _parse_quoted_rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str], list[str] | None]]:
    """Yield each row's first line number, its lines, and its cells, which are None if its quotes are invalid."""
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line.replace("\r", " ") + "\n"  # `csv` rejects a CR in an unquoted cell.

    csv.field_size_limit(MAX_RECORD_CHARS)
    reader = csv.reader(record_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line_number, row_lines = reader.line_num + 1, []
        try:
            cells: list[str] | None = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        yield line_number, row_lines, cells


def _measure_consistency(head: list[str], delimiter: str) -> tuple[int, int]:
    """Return how many rows have the most frequent cell count above 1, and that count, under the better quoting."""
    quoted_counts = Counter(len(cells or ()) for _, _, cells in _parse_quoted_rows(head, delimiter))
    plain_counts = Counter(line.count(delimiter) + 1 for line in head)
    candidates = [(rows, cells) for counts in (quoted_counts, plain_counts) for cells, rows in counts.items()]
    return max((item for item in candidates if item[1] > 1), key=lambda item: item[0], default=(0, 1))


def _infer_delimiter(path: Path, head: list[str], prefers_tab: bool) -> str:
    if match := _EXCEL_DELIMITER_LINE.fullmatch(head[0]):
        return match[1]
    row_counts = {delimiter: _measure_consistency(head, delimiter)[0] for delimiter in _DELIMITERS}
    max_row_count = max(row_counts.values())
    if not max_row_count:
        raise InputError(
            f"{path} has only one column: it has no tab, comma, semicolon or |. Pass --delimiter for another "
            "character, or pass aligned text files as the prefix of PREFIX.LANG."
        )
    best_delimiters = [delimiter for delimiter, count in row_counts.items() if count == max_row_count]
    if prefers_tab and row_counts["\t"]:
        return "\t"
    if len(best_delimiters) > 1:
        raise InputError(
            f"The delimiter of {path} could be {' or '.join(map(repr, best_delimiters))}. Pass --delimiter."
        )
    return best_delimiters[0]


def _infer_quoting(path: Path, delimiter: str, column_count: int) -> bool:
    """Return whether quotes enclose cells. Raise `InputError` if the rows contradict each other."""
    is_tsv, separator = delimiter == "\t", re.escape(delimiter)
    cell_pattern = f'(?: *{_QUOTED_CELL}|[^"{separator}]*+)'
    well_formed_row = re.compile(f"{cell_pattern}(?:{separator}{cell_pattern})*+")
    quoted, plain = _Evidence(), _Evidence()
    optional = _Evidence()  # Rows that have an enclosed cell but would also be valid without the quotes.
    merged = _Evidence()  # Rows whose quotes merge cells or lines, though each line is a complete row without them.
    row_count, encloses_only_commas = 0, True
    lines = track_progress(read_structured_lines(path), f"Checking {path.name}", None)
    for line_number, row_lines, cells in _parse_quoted_rows(lines, delimiter):
        text = "\n".join(row_lines)
        row_count += bool(text.strip())
        if '"' not in text:
            encloses_only_commas &= "," not in text
        elif cells is None:
            plain.add_rows(line_number)
        elif (len(row_lines) > 1 or len(cells) != column_count) and all(
            line.count(delimiter) + 1 == column_count for line in row_lines if line
        ):
            (plain if is_tsv else merged).add_rows(line_number)
        elif not well_formed_row.fullmatch(text):  # A quote inside an unquoted cell, which is common in typed CSV.
            if is_tsv:
                plain.add_rows(line_number)
            elif re.search(f'(?:^|{separator}) *"', text):
                quoted.add_rows(line_number)
        elif not is_tsv or any(character in cell for cell in cells for character in '"\t\n'):
            quoted.add_rows(line_number)
        else:
            optional.add_rows(line_number)
            encloses_only_commas &= all(("," in cell) == ('"' in cell) for cell in text.split(delimiter))
    # Excel encloses exactly the cells with a comma, even in TSV. R encloses all text.
    if encloses_only_commas or optional.row_count >= _MIN_QUOTE_ALL_FRACTION * (row_count - 1):
        quoted.add_rows(optional.first_line_number, optional.row_count)
    if merged.row_count and not quoted.row_count:
        raise InputError(
            f"A quote in line {merged.first_line_number:,} of {path} closes in a later cell or line. Pass "
            "--quoting csv if that is one cell, or --quoting none if all quotes are text."
        )
    if plain.row_count >= _MIN_PLAIN_EVIDENCE_RATIO * quoted.row_count:
        return False
    if plain.row_count:
        raise InputError(
            f"Line {plain.first_line_number:,} of {path} has a stray quote, but line {quoted.first_line_number:,} has "
            "a quoted cell. Correct the stray quote, or pass --quoting none if all quotes are text."
        )
    return True
