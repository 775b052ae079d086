"""The interface of the corpus readers, and the options for files whose layout cannot be inferred."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

type NumberedPair = tuple[int, str, str]  # The line number, the source and the target.


@dataclass(frozen=True)
class LayoutOptions:
    """None means that the value is inferred from each file."""

    columns: tuple[str, str] | None = None  # The source's and the target's name, or number counted from 1.
    delimiter: str | None = None
    quoting: Literal["csv", "none"] | None = None


class CorpusReader(Protocol):
    layout: str  # Describes where the two languages are in the file.

    def read_pairs(self, row_counts: Counter[str]) -> Iterator[NumberedPair]:
        """Yield unnormalized pairs, with "" for a missing side, and add the rows that are no pairs to `row_counts`."""
