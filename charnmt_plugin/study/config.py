"""Parses a study file and validates its schema. `validation.py` validates the flags and files that it names."""

import difflib
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.text_reader import read_raw_lines
from charnmt_plugin.search.options import SearchOptions

Table = dict[str, Any]  # A TOML table with arbitrary keys.
Flags = Table  # fairseq-train flags, without their leading dashes.

_String = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]  # Paths and arguments cannot contain U+0000.
_Count = Annotated[int, msgspec.Meta(ge=0)]
_TYPE_DESCRIPTIONS: dict[object, str] = {
    _String: "a quoted string without null characters",
    list[_String]: "a list in brackets of quoted strings without null characters",
    _Count: "an integer of at least 0",
    _Count | list[_Count]: "an integer of at least 0, or a list of such integers",
    _String | list[_String]: "a quoted string, or a list in brackets of such strings",
    bool: "true or false",
    float: "a number",
    Table: "a table",
}
_SYSTEM_NAME_PATTERN = re.compile(r"\w[\w.-]{0,60}")


class _Section(msgspec.Struct, frozen=True, rename="kebab"):
    """A TOML table with a fixed schema. Field names are stored keys."""


class DataConfig(_Section, frozen=True):
    source: _String
    target: _String
    train: _String
    valid: _String
    test: _String
    references: list[_String] = []  # Additional references for the test set.
    merges: _Count = 32_000
    alphabet_size: _Count = 1_000
    max_chars: _Count = 1_000


class EvaluationConfig(_Section, frozen=True):
    average: _Count = 5
    beam: _Count = SearchOptions.beam
    lenpen: float = SearchOptions.lenpen
    metrics: list[_String] = msgspec.field(default_factory=lambda: ["bleu", "chrf"])
    samples: _Count = 5
    noise: _String = ""
    keyboard: _String = ""
    noise_seed: _Count = 1
    morpheval_sentences: _String = ""
    morpheval_info: _String = ""
    analyser: _String = ""
    contrastive: _String = ""
    diagnose: bool = False


class _StudyFile(_Section, frozen=True):
    data: Table
    systems: Table
    title: _String = ""
    train: Table = {}
    finetune: Table = {}
    evaluate: Table = {}
    slurm: Table = {}


class _SystemConfig(_Section, frozen=True):
    """The keys of a [systems.NAME] table that are not passed to fairseq-train verbatim."""

    beam: _Count
    parent: _String = ""
    merges: _Count | list[_Count] = []
    teacher: _String | list[_String] = []
    keep_references: bool = False


_SYSTEM_KEYS = [field.encode_name for field in msgspec.structs.fields(_SystemConfig)]


@dataclass(frozen=True)
class System:
    name: str
    parent: str | None
    runs: list[Flags]  # Each training run is finetuned from the previous one.
    beam: int
    teachers: list[str]  # If there are any, every run trains on their ensemble's translations.
    keeps_references: bool


@dataclass(frozen=True)
class Study:
    title: str
    root: Path  # The base directory of relative paths in the study file.
    data: DataConfig
    evaluation: EvaluationConfig
    systems: list[System]  # Parents precede their children, and teachers their students.
    slurm: Table

    def resolve_path(self, path: str) -> Path:
        """Return the absolute path of an input that the study file names."""
        return reject_named_pipe(self.root / Path(path).expanduser())


def get_merge_counts(flags: Flags) -> tuple[int, int]:
    """Return the source's and the target's merge counts in one training run."""
    flags = {"source-merges": flags["merges"], "target-merges": flags["merges"]} | flags
    return int(flags["source-merges"]), int(flags["target-merges"])


def reject_named_pipe(path: Path) -> Path:
    """Return `path`, or raise `InputError` if it is a named pipe."""
    if path.is_fifo():
        raise InputError(f"{path} is a named pipe, but a study reads its inputs on every run. Save it as a file.")
    return path


def read_study(path: Path, root: Path | None = None) -> Study:
    """Parse the study file at `path`. Its relative paths start at `root`, by default the file's directory."""
    try:
        file = _parse_section(_StudyFile, tomllib.loads("\n".join(read_raw_lines(path))), "The file")
        evaluation = _parse_section(EvaluationConfig, file.evaluate, "[evaluate]")
        data = _parse_section(DataConfig, file.data, "[data]")
        systems = _parse_systems(file, evaluation.beam)
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {str(error).rstrip('.')}.") from None
    return Study(file.title or path.stem, (root or path.parent).absolute(), data, evaluation, systems, file.slurm)


def make_unknown_key_error(location: str, key_type: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Return the error for an unknown `name`, with the closest of `valid_names` as a suggestion."""
    matches = difflib.get_close_matches(name, list(valid_names), n=1)
    suggestion = f" Did you mean '{matches[0]}'?" if matches else ""
    return InputError(f"{location} has an unknown {key_type} '{name}'.{suggestion}")


def _normalize_keys(table: Table, location: str) -> Table:
    """Return `table` with kebab-case keys and no leading dashes."""
    normalized: Table = {}
    for raw_key, value in table.items():
        key = raw_key.lstrip("-").replace("_", "-")
        if key in normalized:
            raise InputError(f"{location} has the key '{key}' in two spellings. Remove '{raw_key}'.")
        normalized[key] = value
    return normalized


def _parse_section[Section: _Section](schema: type[Section], table: Table, location: str) -> Section:
    """Convert `table` to `schema`. Values are validated one by one, because msgspec's errors omit the value."""
    fields = {field.encode_name: field for field in msgspec.structs.fields(schema)}
    table = _normalize_keys(table, location)
    for key, value in table.items():
        if key not in fields:
            raise make_unknown_key_error(location, "key", key, fields)
        _validate_type(value, fields[key].type, f"{location}'s '{key}'")
    for key, field in fields.items():
        if field.required and key not in table:
            raise InputError(f"{location} lacks the required key '{key}'. Add it.")
    return msgspec.convert(table, schema)


def _validate_type(value: object, annotation: object, location: str) -> None:
    try:
        msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        raise InputError(f"{location} must be {_TYPE_DESCRIPTIONS[annotation]}, not {value!r}.") from None


def _merge_flags(*layers: Flags) -> Flags:
    """Merge `layers`, with later ones taking precedence. `false` unsets a flag that has a non-boolean value."""
    flags: Flags = {}
    for layer in layers:
        unset_names = {
            name for name, value in layer.items() if value is False and not isinstance(flags.get(name, True), bool)
        }
        flags = {name: value for name, value in (flags | layer).items() if name not in unset_names}
    return flags


def _parse_systems(file: _StudyFile, default_beam: int) -> list[System]:
    """Return the systems in file order, but parents and teachers first. The order names the shared stages."""
    if not file.systems:
        raise InputError("[systems] is empty. Add a table such as [systems.characters].")
    systems: dict[str, System] = {}

    def add_system(name: str, descendants: tuple[str, ...]) -> None:
        location = f"[systems.{name}]"
        if not _SYSTEM_NAME_PATTERN.fullmatch(name):
            raise InputError(f"{location} needs a name of at most 60 letters, digits, dots, dashes and underscores.")
        if name in descendants:
            raise InputError(f"{location} is its own ancestor. Remove the cycle of 'parent' and 'teacher' keys.")
        _validate_type(file.systems[name], Table, location)
        system_flags = _normalize_keys(file.systems[name], location)
        system_keys = {key: system_flags.pop(key) for key in _SYSTEM_KEYS if key in system_flags}
        config = _parse_section(_SystemConfig, {"beam": default_beam, **system_keys}, location)
        parent = config.parent
        merge_counts = config.merges if isinstance(config.merges, list) else [config.merges]
        if not merge_counts:
            raise InputError(f"{location} lacks 'merges'. Set a merge count, or a list of counts to finetune through.")
        train_flags = _normalize_keys(file.train, "[train]")
        finetune_flags = _normalize_keys(file.finetune, "[finetune]")
        teachers = config.teacher if isinstance(config.teacher, list) else [config.teacher]
        if config.keep_references and not teachers:
            raise InputError(f"{location} has 'keep-references' but no 'teacher'. Add one, or remove the key.")
        for key, dependencies in (("parent", [parent] if parent else []), ("teacher", teachers)):
            for dependency in dependencies:
                if dependency not in file.systems:
                    raise make_unknown_key_error(location, key, dependency, file.systems)
                if dependency not in systems:
                    add_system(dependency, (*descendants, name))
        if parent:
            train_flags["arch"] = systems[parent].runs[-1].get("arch")
        runs = [
            _merge_flags(train_flags, finetune_flags if parent or index > 0 else {}, system_flags, {"merges": merges})
            for index, merges in enumerate(merge_counts)
        ]
        systems[name] = System(name, parent or None, runs, config.beam, teachers, config.keep_references)

    for name in file.systems:
        add_system(name, ())
    return list(systems.values())
