"""The reader of CSV and TSV files."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path

from charnmt_plugin.data.corpora.columns import (
    NUMBER,
    SAMPLE_ROW_COUNT,
    Column,
    make_mixed_languages_error,
    select_columns,
)
from charnmt_plugin.data.corpora.dialect import infer_dialect, read_table_rows
from charnmt_plugin.data.corpora.labels import find_language_labels, find_role_labels, is_language_label
from charnmt_plugin.data.corpora.reader import LayoutOptions, NumberedPair
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.text_reader import normalize_line

_MAX_TITLE_ROWS = 10
_MIN_SENTENCE_ROW_FRACTION = 0.9
_SHORT_PHRASE = re.compile(r"(?=.{1,30}$)\S+( \S+){0,2}(?<![.!?…。！？।؟])")

type _Row = list[str]


class TableReader:
    def __init__(self, path: Path, languages: Sequence[str], options: LayoutOptions, *, prefers_tab: bool) -> None:
        self._path = path
        self._dialect = infer_dialect(path, options, prefers_tab=prefers_tab)
        line_numbers, rows = self._read_head()
        header_index = _find_header(rows, languages, options.columns)
        first_index = 0 if header_index is None else header_index + 1
        if first_index == len(rows):
            raise InputError(f"{path} has a header but no sentence pair.")
        self._header = [] if header_index is None else rows[header_index]
        self._first_line_number, rows = line_numbers[first_index], rows[first_index:]
        # Spreadsheets pad rows with empty cells, so the used columns can be fewer than the cells of a row.
        self._usual_cell_count = Counter(map(len, rows)).most_common(1)[0][0]
        self._cell_count = len(self._header) or self._usual_cell_count
        self._column_count = min(
            max(map(_count_used_cells, [self._header] if self._header else rows)), self._cell_count
        )
        columns = [
            Column(self._header[index] if self._header else "", _list_values(rows, index))
            for index in range(self._column_count)
        ]
        selection = select_columns(path, columns, languages, options.columns)
        self._indices, self._language_codes = selection.indices, selection.language_codes
        if not self._header and not options.columns:
            self._validate_first_row(rows)
        locations = [
            f"{language} is column {index + 1}" + (f" ({self._header[index]!r})" if self._header else "")
            for language, index in zip(languages, self._indices, strict=True)
        ]
        quoting = "quoted cells" if self._dialect.is_quoted else "no quoted cells"
        self.layout = f"{', '.join(locations)}; delimiter {self._dialect.delimiter!r}, {quoting}"

    def read_pairs(self, row_counts: Counter[str]) -> Iterator[NumberedPair]:
        source_index, target_index = self._indices
        labels = [self._header[index] for index in self._indices] if self._header else []
        previous_cell_count = 0
        for line_number, cells in read_table_rows(self._path, self._dialect):
            if not "".join(cells).strip():
                row_counts["empty_rows"] += 1
                continue
            if line_number < self._first_line_number:
                row_counts["header_rows"] += 1
                continue
            if len(cells) != self._column_count:
                self._validate_cell_count(line_number, cells, previous_cell_count)
            previous_cell_count = len(cells)
            source, target = cells[source_index], cells[target_index]
            if source in labels and target in labels and source != target:  # Files that were joined with `cat`.
                if [source, target] != labels:
                    raise InputError(
                        f"Line {line_number:,} of {self._path} is a header with another column order. "
                        "Pass each part as its own corpus."
                    )
                row_counts["header_rows"] += 1
            else:
                self._validate_language_codes(line_number, cells)
                yield line_number, source, target

    def _read_head(self) -> tuple[list[int], list[_Row]]:
        """Return the line numbers and normalized cells of the first rows, after any title of one cell."""
        rows = (
            (line_number, list(map(normalize_line, cells)))
            for line_number, cells in read_table_rows(self._path, self._dialect)
        )
        head = islice((row for row in rows if any(row[1])), SAMPLE_ROW_COUNT)
        if not (table := list(dropwhile(lambda row: sum(map(bool, row[1])) < 2, head))):
            raise InputError(f"{self._path} has no row with two cells separated by {self._dialect.delimiter!r}.")
        return [line_number for line_number, _ in table], [cells for _, cells in table]

    def _validate_first_row(self, rows: list[_Row]) -> None:
        """Reject a first row of short phrases above rows of sentences, since it may be an unknown header."""
        is_short = [all(_SHORT_PHRASE.fullmatch(cell) for cell in self._get_pair(row)) for row in rows]
        if is_short[0] and len(rows) > 1 and is_short.count(False) >= _MIN_SENTENCE_ROW_FRACTION * (len(rows) - 1):
            source, target = self._get_pair(rows[0])
            raise InputError(
                f"Line {self._first_line_number:,} of {self._path} may be a header. If it is, pass --columns "
                f"{source!r} {target!r}. If it is a sentence pair, pass --columns {self._indices[0] + 1} "
                f"{self._indices[1] + 1}."
            )

    def _get_pair(self, row: _Row) -> list[str]:
        return [row[index] if index < len(row) else "" for index in self._indices]

    def _validate_language_codes(self, line_number: int, cells: _Row) -> None:
        for index, code in self._language_codes.items():
            if index < len(cells) and (value := normalize_line(cells[index])) not in (code, ""):
                location = f"From line {line_number:,}, column {index + 1} of {self._path}"
                raise make_mixed_languages_error(location, [code, value])

    def _validate_cell_count(self, line_number: int, cells: _Row, previous_cell_count: int) -> None:
        """Accept padded or omitted trailing cells, unless a delimiter or line break in a sentence could cause them."""
        location, last_index = f"Line {line_number:,} of {self._path}", max(self._indices)
        if len(cells) < self._column_count:
            # If rows may omit cells, an unquoted comma in a sentence cannot be detected. Sentences have no tabs.
            can_omit_cells = self._dialect.delimiter == "\t" and len(cells) > last_index
            if not can_omit_cells or previous_cell_count + len(cells) - 1 == self._usual_cell_count:
                raise InputError(
                    f"{location} has {len(cells)} of {self._column_count} cells. Add the missing cells, or enclose "
                    "a cell that has a line break in quotes."
                )
        elif _count_used_cells(cells) > self._column_count or (
            len(cells) > self._cell_count and last_index < self._column_count - 1
        ):
            raise InputError(
                f"{location} has {len(cells)} cells, but the table has {self._column_count} columns. Enclose a cell "
                f"that contains {self._dialect.delimiter!r} in quotes."
            )


def _count_used_cells(row: _Row) -> int:
    return max((number for number, cell in enumerate(row, 1) if cell.strip()), default=0)


def _list_values(rows: list[_Row], index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row) and row[index]]


def _find_header(rows: list[_Row], languages: Sequence[str], requested: tuple[str, str] | None) -> int | None:
    """Return the index of the header among `rows`. The rows above it are a title."""
    requested_names = {name.casefold() for name in requested or () if not name.isdecimal()}
    for index in range(min(len(rows), _MAX_TITLE_ROWS)):
        labels = _list_labels(rows, index)
        if (
            (requested_names and requested_names <= set(map(str.casefold, labels)))
            or all(find_language_labels(labels, language) for language in languages)
            or find_role_labels(labels)
        ):
            return index
    labels = _list_labels(rows, 0)
    is_header = (
        requested_names
        or any(find_language_labels(labels, language) for language in languages)
        or sum(map(is_language_label, labels)) > 1
        or any(
            label and not NUMBER.fullmatch(label) and Column(label, _list_values(rows[1:], index)).is_numeric
            for index, label in enumerate(labels)
        )
    )
    return 0 if is_header else None


def _list_labels(rows: list[_Row], row_index: int) -> _Row:
    """Return a row without the cells that are frequent values of their column, such as each row's language code."""
    other_rows = rows[:row_index] + rows[row_index + 1 :]
    return [
        "" if _list_values(other_rows, index).count(cell) > len(other_rows) / 4 else cell
        for index, cell in enumerate(rows[row_index])
    ]
