"""Selection of the source and target columns from the first rows of a table or of a JSON Lines file."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from charnmt_plugin.data.corpora.labels import find_language_labels, find_role_labels
from charnmt_plugin.errors import InputError
from charnmt_plugin.tokenization.language_codes import normalize_language_code

SAMPLE_ROW_COUNT = 200
NUMBER = re.compile(r"[-+]?[\d.,:/ -]*\d(e[-+]?\d+)?%?", re.IGNORECASE)
_METADATA = re.compile(r"https?://\S+|CC[- ]BY.*")  # Tatoeba's exports for Anki have an attribution column.
_LANGUAGE_WORD = re.compile(r"lang(uage)?|code", re.IGNORECASE)
_IDENTIFIER = re.compile(r"(?=.*\d)[!-~]+")
_MIN_IDENTIFIABLE_CHARS = 200
_MAX_IDENTIFIED_CHARS = 10_000
_MAX_LISTED_COLUMNS = 12


@dataclass(frozen=True)
class Column:
    label: str  # Empty in a table without a header.
    values: list[str]  # The first values that are not blank.

    @property
    def is_numeric(self) -> bool:
        return bool(self.values) and all(map(NUMBER.fullmatch, self.values))

    @property
    def is_identifier(self) -> bool:
        """Whether this is a column of numbers or IDs, whose label id or no means neither Indonesian nor Norwegian."""
        has_identifier_label = self.label.casefold() in ("id", "no")
        return self.is_numeric or (has_identifier_label and all(map(_IDENTIFIER.fullmatch, self.values)))


@dataclass(frozen=True)
class ColumnSelection:
    indices: tuple[int, int]  # Of the source and the target.
    # By column index: the language code of all sampled rows. A later row with another code is another language pair.
    language_codes: dict[int, str] = field(default_factory=dict)


def select_columns(
    path: Path, columns: list[Column], languages: Sequence[str], requested: tuple[str, str] | None
) -> ColumnSelection:
    """Return the source and target columns, or raise `InputError` if they are ambiguous."""
    if requested:
        source, target = (_find_requested_column(path, columns, name) for name in requested)
        if source == target:
            raise InputError(f"--columns names column {source + 1} of {path} twice. Pass two different columns.")
        return ColumnSelection((source, target))
    labels = ["" if column.is_identifier else column.label for column in columns]
    source_indices, target_indices = (find_language_labels(labels, language) for language in languages)
    if len(source_indices) == len(target_indices) == 1 and source_indices != target_indices:
        return ColumnSelection((source_indices[0], target_indices[0]))
    if source_indices or target_indices:
        indices = None
    elif any(column.label for column in columns):
        indices = find_role_labels(labels)
    else:
        indices = _find_text_columns(columns)
    if not indices:
        raise InputError(
            f"Cannot tell which columns of {path} are {' and '.join(languages)}. It has {_list_columns(columns)}. "
            "Pass --columns SOURCE TARGET."
        )
    language_codes = _find_language_codes(path, columns, languages)
    source, target = indices
    is_reversed = _has_reversed_codes(columns, language_codes, languages) or _is_reversed(
        columns[source], columns[target], languages
    )
    return ColumnSelection((target, source) if is_reversed else (source, target), language_codes)


def make_mixed_languages_error(location: str, codes: Sequence[str]) -> InputError:
    return InputError(
        f"{location} has several languages ({', '.join(codes[:5])}), so its rows are not all one language pair. "
        "Filter the file, or pass --columns SOURCE TARGET to read every row."
    )


def _find_requested_column(path: Path, columns: list[Column], name: str) -> int:
    indices = [index for index, column in enumerate(columns) if column.label.casefold() == name.casefold()]
    if name.isdecimal() and 1 <= int(name) <= len(columns):
        return int(name) - 1
    if len(indices) != 1:
        raise InputError(
            f"{path} has {len(indices) or 'no'} columns named {name!r}. It has {_list_columns(columns)}. "
            "Correct --columns."
        )
    return indices[0]


def _list_columns(columns: list[Column]) -> str:
    examples = (column.label or textwrap.shorten("".join(column.values[:1]), 40) for column in columns)
    items = [f"{number}: {example!r}" for number, example in enumerate(examples, 1)]
    return ", ".join(items[:_MAX_LISTED_COLUMNS] + ["..."] * (len(items) > _MAX_LISTED_COLUMNS))


def _find_text_columns(columns: list[Column]) -> tuple[int, int] | None:
    """Return the only two columns that are not IDs, scores, URLs, attributions or, among more than two, constants."""
    indices = [
        index
        for index, column in enumerate(columns)
        if not column.is_numeric and not all(map(_METADATA.fullmatch, column.values))
    ]
    if len(columns) > 2:
        indices = [index for index in indices if not _is_constant(columns[index].values)]
    return (indices[0], indices[1]) if len(indices) == 2 else None


def _is_constant(values: list[str]) -> bool:
    return len(values) > 1 and len(set(values)) == 1


def _find_language_codes(path: Path, columns: list[Column], languages: Sequence[str]) -> dict[int, str]:
    """Return the value of each column of language codes, by index. Reject a column that has several."""
    codes = {}
    for index, column in enumerate(columns):
        values = sorted(set(column.values))
        is_categorical = len(values) <= len(column.values) / 2
        if is_categorical and any(find_language_labels(values, language) for language in languages):
            if len(values) > 1:
                raise make_mixed_languages_error(f"Column {index + 1} of {path}", values)
            codes[index] = values[0]
    return codes


def _has_reversed_codes(columns: list[Column], language_codes: dict[int, str], languages: Sequence[str]) -> bool:
    """Return whether columns such as src_lang and tgt_lang, or two unnamed ones, give the opposite direction."""
    codes = list(language_codes.values())
    if len(codes) != 2:
        return False
    roles = find_role_labels([_LANGUAGE_WORD.sub("", columns[index].label) for index in language_codes]) or (0, 1)
    return [find_language_labels(codes, language) for language in reversed(languages)] == [[role] for role in roles]


def _is_reversed(source: Column, target: Column, languages: Sequence[str]) -> bool:
    """Return whether language identification finds each language only in the other one's column."""
    texts = [" ".join(column.values)[:_MAX_IDENTIFIED_CHARS] for column in (source, target)]
    if min(map(len, texts)) < _MIN_IDENTIFIABLE_CHARS:
        return False
    import py3langid  # Imported lazily: its model takes 0.6 seconds to load.

    first, second = (normalize_language_code(py3langid.classify(text)[0]) for text in texts)
    source_code, target_code = map(normalize_language_code, languages)
    return (first == target_code or second == source_code) and first != source_code and second != target_code
