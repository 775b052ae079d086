"""The result tables. results.md is rewritten after each row, so an interrupted run keeps its results."""

import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tabulate import tabulate

type Row = dict[str, str | float | None]

_FAILURES_TITLE = "Failures"


def format_cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.2f}"


def _format_table(title: str, rows: list[Row]) -> str:
    """Return a Markdown section. A column without any value is omitted."""
    columns = [column for column in rows[0] if any(row[column] is not None for row in rows)]
    cells = [[format_cell(row[column]) for column in columns] for row in rows]
    return f"## {title}\n\n{tabulate(cells, columns, tablefmt='github', disable_numparse=True)}\n"


class Report:
    """The tables of one run, by title. Threads can share it."""

    def __init__(self, directory: Path, header: str) -> None:
        self.path, self._header = directory / "results.md", header
        self._tables: dict[str, list[Row]] = {}
        self._lock = threading.Lock()
        self._start_time = time.monotonic()

    @property
    def failure_count(self) -> int:
        return len(self._tables.get(_FAILURES_TITLE, ()))

    def print_progress(self, message: str) -> None:
        print(f"[{time.monotonic() - self._start_time:4.0f} s] {message}", flush=True)

    def add_row(self, title: str, row: Row) -> None:
        """Append `row` to the table `title`, print it, and write the report."""
        self.print_progress(" | ".join(format_cell(value) for value in row.values() if value is not None))
        with self._lock:
            self._tables.setdefault(title, []).append(row)
            self.path.write_text(self.format_markdown(), encoding="utf-8")

    def format_markdown(self) -> str:
        return "\n".join([f"{self._header}\n", *(_format_table(*table) for table in self._tables.items())])

    @contextmanager
    def catch_failure(self, step: str) -> Iterator[None]:
        """Print an exception and record it as a failure of `step`, so that the other steps still run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            last_line = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
            self.add_row(_FAILURES_TITLE, {"Failed step": step, "Error": last_line[:200].replace("|", "/")})
