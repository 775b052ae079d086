"""Printing a command's results to standard output."""

import json
from collections.abc import Mapping


def print_json(result: Mapping[str, object]) -> None:
    print(json.dumps(result))


def print_table(rows: list[list[str]]) -> None:
    """Print `rows`, header included, with the first column left-aligned and the others right-aligned."""
    from tabulate import tabulate  # Imported lazily: it would add to every command's startup latency.

    print(tabulate(rows, tablefmt="plain", stralign="right", colalign=["left"], disable_numparse=True))
