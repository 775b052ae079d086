"""A parallel corpus in any supported format, as a repeatable stream of normalized sentence pairs."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from charnmt_plugin.data.corpora.reader import CorpusReader, LayoutOptions, NumberedPair
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.text_reader import MAX_LINE_CHARS, make_line_length_error, normalize_line, read_rows

_COMPRESSION_SUFFIXES = ("", ".gz", ".bz2", ".xz", ".zst")
_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".tsv", ".tab", ".txt"), "tsv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".csv": "csv",
    ".tmx": "tmx",
}


def find_corpus_file(prefix: str, language: str) -> Path:
    if path := _find_aligned_file(prefix, language):
        return path
    raise InputError(f"{prefix}.{language} does not exist, plain or compressed.")


def _find_aligned_file(prefix: str, language: str) -> Path | None:
    return next(filter(Path.exists, (Path(f"{prefix}.{language}{suffix}") for suffix in _COMPRESSION_SUFFIXES)), None)


def _validate_languages(languages: Sequence[str]) -> None:
    for language in languages:
        if not re.fullmatch(r"[\w.-]+", language):
            raise InputError(f"The language {language!r} must be a file suffix such as en or pt_BR.")
    if languages[0] == languages[1]:
        raise InputError(f"-s and -t are both {languages[0]}. Use a different file suffix for each language.")


def _get_file_format(path: Path) -> str | None:
    suffix = path.suffix.lower()
    return _FORMAT_BY_SUFFIX.get(Path(path.stem).suffix.lower() if suffix in _COMPRESSION_SUFFIXES else suffix)


class Corpus:
    """`name` is the prefix of two aligned text files, or the path of a CSV, TSV, JSON Lines or TMX file.

    The constructor only locates the files, so `paths` can be replaced by copies before the first read.
    """

    def __init__(self, name: str, languages: Sequence[str], options: LayoutOptions = LayoutOptions()) -> None:
        _validate_languages(languages)
        self.name, self._languages, self._options = name, languages, options
        self.row_counts: Counter[str] = Counter()  # Of the last read: the rows that were skipped or changed, by kind.
        path = Path(name)
        is_prefix = any(_find_aligned_file(name, language) for language in languages)
        self._format = None if is_prefix else _get_file_format(path)
        if not (is_prefix or self._format) and path.is_file():
            raise InputError(
                f"{name} is not a .tsv, .csv, .jsonl or .tmx file. Convert it to one, or pass the prefix of the "
                f"aligned files PREFIX.{languages[0]} and PREFIX.{languages[1]}."
            )
        if self._format and not path.exists():
            raise InputError(f"{name} does not exist.")
        self.paths = [path] if self._format else [find_corpus_file(name, language) for language in languages]

    @property
    def is_prefix(self) -> bool:
        return self._format is None

    @property
    def layout(self) -> str:
        return "aligned text files" if self.is_prefix else self._reader.layout

    def read_pairs(self, *, reject_long_lines: bool = True) -> Iterator[NumberedPair]:
        """Yield every pair, including blank ones. A line break inside a sentence becomes a space."""
        self.row_counts = Counter()
        if self.is_prefix:
            rows = read_rows(self.paths, reject_long_lines=reject_long_lines)
            for line_number, (source, target) in enumerate(rows, 1):
                yield line_number, source, target
            return
        for line_number, source, target in self._reader.read_pairs(self.row_counts):
            source, target = normalize_line(source), normalize_line(target)
            if "\n" in source or "\n" in target or "\r" in source or "\r" in target:
                self.row_counts["multiline_pairs"] += 1
                source, target = _join_lines(source), _join_lines(target)
            if reject_long_lines and max(len(source), len(target)) > MAX_LINE_CHARS:
                raise make_line_length_error(f"A sentence in line {line_number:,} of {self.name}")
            yield line_number, source, target

    @cached_property
    def _reader(self) -> CorpusReader:
        # Imported lazily: their language tables would add 0.1 seconds to reading aligned text files.
        from charnmt_plugin.data.corpora.json_lines import JsonLinesReader
        from charnmt_plugin.data.corpora.table import TableReader
        from charnmt_plugin.data.corpora.tmx import TmxReader

        (path,) = self.paths
        if self._format == "tmx":
            return TmxReader(path, self._languages)
        if self._format == "jsonl":
            return JsonLinesReader(path, self._languages, self._options)
        return TableReader(path, self._languages, self._options, prefers_tab=self._format == "tsv")


def _join_lines(text: str) -> str:
    return " ".join(filter(None, map(str.strip, re.split("[\r\n]", text))))
