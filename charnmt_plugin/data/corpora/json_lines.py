"""The reader of JSON Lines files: flat objects, or objects with Hugging Face's `translation` object."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import regex

from charnmt_plugin.data.corpora.columns import SAMPLE_ROW_COUNT, Column, make_mixed_languages_error, select_columns
from charnmt_plugin.data.corpora.reader import LayoutOptions, NumberedPair
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.structured_text import read_structured_lines

_SURROGATE = regex.compile(r"\p{Cs}")


class JsonLinesReader:
    def __init__(self, path: Path, languages: Sequence[str], options: LayoutOptions) -> None:
        self._path = path
        values_by_key: dict[str, list[str]] = defaultdict(list)
        for _, record in islice(self._read_records(Counter()), SAMPLE_ROW_COUNT):
            for key, value in record.items():
                values_by_key[key] += [str(value)] if value not in (None, "") else []
        if not values_by_key:
            raise InputError(f"{path} is empty.")
        columns = [Column(key, values) for key, values in values_by_key.items()]
        selection = select_columns(path, columns, languages, options.columns)
        self._keys = [columns[index].label for index in selection.indices]
        self._language_codes = {columns[index].label: code for index, code in selection.language_codes.items()}
        self.layout = ", ".join(
            f"{language} has the key {key!r}" for language, key in zip(languages, self._keys, strict=True)
        )

    def read_pairs(self, row_counts: Counter[str]) -> Iterator[NumberedPair]:
        source_key, target_key = self._keys
        for line_number, record in self._read_records(row_counts):
            if source_key not in record and target_key not in record:
                raise InputError(
                    f"Line {line_number:,} of {self._path} has neither {source_key!r} nor {target_key!r}. "
                    "Pass records with other keys as their own corpus."
                )
            for key, code in self._language_codes.items():
                if (value := str(record.get(key) or code)) != code:
                    location = f"From line {line_number:,}, the key {key!r} of {self._path}"
                    raise make_mixed_languages_error(location, [code, value])
            yield (
                line_number,
                self._get_text(record, source_key, line_number),
                self._get_text(record, target_key, line_number),
            )

    def _get_text(self, record: dict[str, object], key: str, line_number: int) -> str:
        value = record.get(key)
        if value is None:
            return ""
        if not isinstance(value, str):
            raise InputError(f"In line {line_number:,} of {self._path}, {key!r} is {value!r:.40}, not a string.")
        if not value.isascii() and _SURROGATE.search(value):
            raise InputError(f"In line {line_number:,} of {self._path}, {key!r} has an unpaired surrogate. Remove it.")
        return value

    def _read_records(self, row_counts: Counter[str]) -> Iterator[tuple[int, dict[str, object]]]:
        for line_number, line in enumerate(read_structured_lines(self._path), 1):
            if not line.strip():
                row_counts["empty_rows"] += 1
                continue
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise self._make_syntax_error(line_number, f"is not JSON ({getattr(error, 'msg', error)})") from None
            if not isinstance(record, dict):
                raise self._make_syntax_error(line_number, "is not a JSON object")
            if isinstance(record.get("translation"), dict):
                record |= record.pop("translation")
            yield line_number, record

    def _make_syntax_error(self, line_number: int, cause: str) -> InputError:
        return InputError(f"Line {line_number:,} of {self._path} {cause}. Put one complete object on each line.")
