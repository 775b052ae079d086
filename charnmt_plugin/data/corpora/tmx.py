"""The streaming reader of TMX translation memories. It expands no entity and opens no other file."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from xml.parsers import expat

from charnmt_plugin.data.corpora.labels import find_language_labels
from charnmt_plugin.data.corpora.reader import NumberedPair
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.structured_text import MAX_RECORD_CHARS
from charnmt_plugin.fileio.text_reader import open_binary, report_read_errors

_BLOCK_BYTES = 1 << 16
_MAX_UNIT_BYTES = 4 * MAX_RECORD_CHARS
_NATIVE_CODE_ELEMENTS = {"bpt", "ept", "it", "ph", "ut"}  # They contain the original document's markup, not text.
_BREAK_CODE = re.compile(r"^lb$|[<:](br|tab)\b|\\(line|par|tab)\b", re.IGNORECASE)  # In TMX, HTML, OOXML and RTF.
_MAX_LISTED_TAGS = 30

type _Unit = tuple[int, dict[str, str]]  # The line number, and the text by language tag.


class TmxReader:
    def __init__(self, path: Path, languages: Sequence[str]) -> None:
        self._path, self._languages = path, languages
        self._select_tags = lru_cache(self._match_tags)
        seen_tags: dict[str, str] = {}
        for _, texts in _read_units(path):
            tags = self._select_tags(tuple(texts))
            if None not in tags:
                self.layout = ", ".join(
                    f"{language} has the tag {tag!r}" for language, tag in zip(languages, tags, strict=True)
                )
                return
            seen_tags |= texts
        raise InputError(
            f"No translation unit of {path} has both {' and '.join(languages)}. Its languages are: "
            f"{', '.join(islice(seen_tags, _MAX_LISTED_TAGS)) or 'none'}. Correct -s and -t."
        )

    def read_pairs(self, row_counts: Counter[str]) -> Iterator[NumberedPair]:
        for line_number, texts in _read_units(self._path):
            source_tag, target_tag = self._select_tags(tuple(texts))
            if source_tag and target_tag:
                yield line_number, texts[source_tag], texts[target_tag]
            else:
                row_counts["other_language_units"] += 1

    def _match_tags(self, tags: tuple[str, ...]) -> list[str | None]:
        """Return the source's and the target's tag among the `tags` of one unit."""
        matches = [[tags[index] for index in find_language_labels(tags, language)] for language in self._languages]
        for language, matching_tags in zip(self._languages, matches, strict=True):
            if len(matching_tags) > 1 and all(matches):
                raise InputError(
                    f"In {self._path}, {language} could be {' or '.join(matching_tags)}. Pass one of them as -s or -t."
                )
        source_tag, target_tag = (matching_tags[0] if matching_tags else None for matching_tags in matches)
        return [source_tag, None if target_tag == source_tag else target_tag]


def _read_units(path: Path) -> Iterator[_Unit]:
    parser, unit_byte_count = _UnitParser(path), 0
    with report_read_errors(str(path)), open_binary(path) as file:
        while block := file.read(_BLOCK_BYTES):
            units = parser.parse_block(block)
            unit_byte_count = 0 if units else unit_byte_count + len(block)
            if unit_byte_count > _MAX_UNIT_BYTES:
                raise InputError(f"{path} has {_MAX_UNIT_BYTES:,} bytes without a complete <tu>. Pass a TMX file.")
            yield from units
        yield from parser.parse_block(b"")


class _UnitParser:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._units: list[_Unit] = []
        self._unit: _Unit = (0, {})
        self._tag = ""
        self._segment_parts: list[str] | None = None  # None outside <seg>.
        self._native_code_depth = 0
        self._parser = expat.ParserCreate()
        self._parser.buffer_text = True
        self._parser.StartElementHandler = self._start_element
        self._parser.EndElementHandler = self._end_element
        self._parser.CharacterDataHandler = self._add_text
        # expat never loads an external DTD by default, and would silently skip the entities that one could declare.
        self._parser.EntityDeclHandler = self._parser.SkippedEntityHandler = self._reject_entity

    def parse_block(self, block: bytes) -> list[_Unit]:
        """Return the units that end in `block`. An empty block ends the document."""
        try:
            self._parser.Parse(block, not block)
        except expat.ExpatError as error:
            raise InputError(
                f"Line {error.lineno:,} of {self._path} is not valid XML: {expat.ErrorString(error.code)} at column "
                f"{error.offset + 1}. Correct it, or export the file again."
            ) from None
        units, self._units = self._units, []
        return units

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        if name == "tu":
            self._unit = (self._parser.CurrentLineNumber, {})
        elif name == "tuv":
            self._tag = attributes.get("xml:lang") or attributes.get("lang", "")  # TMX 1.1 has the second.
        elif name == "seg":
            self._segment_parts = []
        elif name in _NATIVE_CODE_ELEMENTS:
            self._native_code_depth += 1
            self._add_break(attributes.get("type", ""))

    def _end_element(self, name: str) -> None:
        if name == "tu":
            self._units.append(self._unit)
        elif name == "seg":
            self._unit[1].setdefault(self._tag, "".join(self._segment_parts or ()))
            self._segment_parts = None
        elif name in _NATIVE_CODE_ELEMENTS:
            self._native_code_depth -= 1

    def _add_text(self, text: str) -> None:
        if self._native_code_depth:
            self._add_break(text)
        elif self._segment_parts is not None:
            self._segment_parts.append(text)

    def _add_break(self, native_code: str) -> None:
        """Keep the words apart where a dropped tag is a line break or a tab."""
        if self._segment_parts is not None and _BREAK_CODE.search(native_code):
            self._segment_parts.append("\n")

    def _reject_entity(self, name: str, *_: object) -> None:
        raise InputError(
            f"Line {self._parser.CurrentLineNumber:,} of {self._path} has the entity {name!r}. TMX allows only XML's "
            "predefined entities. Replace it with its text."
        )
