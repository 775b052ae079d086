"""Expands a study into commands. A stage's directory name has a hash of its inputs, so no result is overwritten."""

import hashlib
import json
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from charnmt_bridge import TASK_FLAGS
from charnmt_plugin.data.corpora.corpus import find_corpus_file
from charnmt_plugin.errors import InputError
from charnmt_plugin.evaluation.noise import SYNTHETIC_NOISE_TYPES
from charnmt_plugin.models.config import ModelConfig, format_flag
from charnmt_plugin.study.config import Flags, Study, System, reject_named_pipe

DONE_FILENAME = "stage.json"
LOG_FILENAME = "log.txt"
RESULT_FILENAME = "result.json"
TRANSLATION_FILENAME = "test.txt"

_MIN_KEPT_CHECKPOINTS = 5  # Raising `average` up to this count does not change a training fingerprint.
_RAW_FLAG = "--raw"  # A study always translates raw, so this flag is not part of a fingerprint.


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    fingerprint: str
    directory: Path  # Relative to the output directory, which is every command's working directory.
    command: list[str]
    dependencies: list["Stage"]
    device_count: int

    @property
    def is_training(self) -> bool:
        return self.command[0] == "fairseq-train"

    @property
    def prints_result(self) -> bool:
        return "--json" in self.command

    def __str__(self) -> str:
        command = shlex.join(self.command)
        return f"{command} > {shlex.quote(str(self.directory / RESULT_FILENAME))}" if self.prints_result else command


class _InputPath(NamedTuple):
    """A path from the study file. The fingerprint depends on the content of `files`, not on `path`."""

    path: Path
    files: list[Path]


class _OutputPath(NamedTuple):
    """A path within a stage's directory."""

    stage: Stage | None  # None refers to the stage under construction.
    name: str


_Argument = str | int | float | _InputPath | _OutputPath


@dataclass(frozen=True)
class SystemStages:
    distillation: Stage | None
    training: list[Stage]
    average: Stage
    evaluations: dict[str, Stage]  # Keyed by charnmt subcommand.


class Plan:
    """The dependency graph of a study's stages."""

    def __init__(self, study: Study, output_directory: Path) -> None:
        self._study, self._output_directory = study, output_directory
        self._stages_by_fingerprint: dict[str, Stage] = {}
        self.data = self._add_data_stage()
        self.systems: dict[str, SystemStages] = {}
        for system in study.systems:
            distillation = self._add_distillation_stage(system) if system.teachers else None
            training = self._add_training_stages(system, distillation or self.data)
            average = self._add_average_stage(system, training[-1])
            evaluations = self._add_evaluation_stages(system, average)
            self.systems[system.name] = SystemStages(distillation, training, average, evaluations)
        self.stages = list(self._stages_by_fingerprint.values())  # In topological order.

    def _add_stage(self, name: str, *arguments: _Argument, device_count: int = 1) -> Stage:
        """Return the stage for a command. Equal commands share a directory, even if the system was renamed."""
        cache_keys = [_get_cache_key(argument) for argument in arguments if argument != _RAW_FLAG]
        fingerprint = hashlib.sha256(json.dumps(cache_keys).encode()).hexdigest()[:10]
        if fingerprint not in self._stages_by_fingerprint:
            existing = next((self._output_directory / "stages").glob(f"*-{fingerprint}"), None)
            directory = Path("stages", existing.name if existing else f"{name}-{fingerprint}")
            command = [_format_argument(argument, directory) for argument in arguments]
            dependencies = [path.stage for path in arguments if isinstance(path, _OutputPath) and path.stage]
            stage = Stage(name, fingerprint, directory, command, dependencies, device_count)
            self._stages_by_fingerprint[fingerprint] = stage
        return self._stages_by_fingerprint[fingerprint]

    def _resolve_input(self, path: str | Path) -> _InputPath:
        resolved = self._study.resolve_path(str(path))
        return _InputPath(resolved, [resolved])

    def _add_data_stage(self) -> Stage:
        data = self._study.data
        train, valid = (
            _InputPath(prefix, _find_corpus_files(self._study, prefix))
            for prefix in map(self._study.resolve_path, (data.train, data.valid))
        )
        corpus = ("-s", data.source, "-t", data.target, "--trainpref", train, "--validpref", valid)
        limits = ("--merges", data.merges, "--alphabet-size", data.alphabet_size, "--max-chars", data.max_chars)
        destination = ("--destdir", _OutputPath(None, "data-bin"), "--overwrite")
        return self._add_stage("data", "charnmt", "prepare", *corpus, *limits, *destination)

    def _add_distillation_stage(self, system: System) -> Stage:
        models = [_OutputPath(self.systems[teacher].average, "model.pt") for teacher in system.teachers]
        beam = next(other.beam for other in self._study.systems if other.name == system.teachers[0])
        arguments: list[_Argument] = [*models, "--data-bin", _OutputPath(self.data, "data-bin")]
        arguments += ["--beam", beam, "--lenpen", self._study.evaluation.lenpen]
        if system.keeps_references:
            arguments.append("--keep-references")
        arguments += ["--destdir", _OutputPath(None, "data-bin"), "--overwrite", "--json"]
        return self._add_stage(f"{system.name}.distill", "charnmt", "distill", *arguments)

    def _add_training_stages(self, system: System, data: Stage) -> list[Stage]:
        stages: list[Stage] = []
        parent = self.systems[system.parent].training[-1] if system.parent else None
        keep_count = max(self._study.evaluation.average, _MIN_KEPT_CHECKPOINTS)
        for flags in system.runs:
            flags = {"distributed-world-size": 1, **flags}
            arguments: list[_Argument] = [
                _OutputPath(data, "data-bin"),
                *TASK_FLAGS,
                *format_flag_arguments(flags),
            ]
            if parent:
                arguments += ["--finetune-from-parent", _OutputPath(parent, "checkpoint_best.pt")]
            arguments += ["--keep-last-epochs", keep_count, "--keep-interval-updates", keep_count]
            arguments += ["--log-format", "json", "--save-dir", _OutputPath(None, "")]
            name = f"{system.name}.train-{flags['merges']}" if len(system.runs) > 1 else f"{system.name}.train"
            device_count = int(flags["distributed-world-size"])
            parent = self._add_stage(name, "fairseq-train", *arguments, device_count=device_count)
            stages.append(parent)
        return stages

    def _add_average_stage(self, system: System, training: Stage) -> Stage:
        checkpoints = (_OutputPath(training, ""), "--last", self._study.evaluation.average)
        destination = ("--out", _OutputPath(None, "model.pt"), "--overwrite")
        return self._add_stage(f"{system.name}.average", "charnmt", "average", *checkpoints, *destination)

    def _add_evaluation_stages(self, system: System, average: Stage) -> dict[str, Stage]:
        config, resolve_input = self._study.evaluation, self._resolve_input
        model = _OutputPath(average, "model.pt")
        source, *references = map(resolve_input, get_test_paths(self._study))
        search_flags = ("--beam", system.beam, "--lenpen", config.lenpen)
        commands: dict[str, list[_Argument]] = {
            "translate": ["-i", source, "-o", _OutputPath(None, TRANSLATION_FILENAME), *search_flags, _RAW_FLAG]
        }
        if config.noise:
            arguments: list[_Argument] = ["--source", source]
            for reference in references:
                arguments += ["--reference", reference]
            is_synthetic = config.noise in SYNTHETIC_NOISE_TYPES
            arguments += ["--noise", config.noise if is_synthetic else resolve_input(config.noise)]
            if config.keyboard:
                arguments += ["--keyboard", resolve_input(config.keyboard)]
            commands["robustness"] = [*arguments, "--seed", config.noise_seed, *search_flags]
        if config.diagnose:
            commands["diagnose"] = ["--source", source, "--data-bin", _OutputPath(self.data, "data-bin"), *search_flags]
        if config.morpheval_info:
            arguments = ["--sentences", resolve_input(config.morpheval_sentences)]
            arguments += ["--info", resolve_input(config.morpheval_info)]
            if config.analyser:
                arguments += ["--analyser", resolve_input(config.analyser)]
            commands["morpheval"] = [*arguments, *search_flags]
        if config.contrastive:
            commands["contrastive"] = [resolve_input(config.contrastive)]
        return {
            name: self._add_stage(f"{system.name}.{name}", "charnmt", name, model, *arguments, "--json")
            for name, arguments in commands.items()
        }


def get_test_paths(study: Study) -> list[Path]:
    """Return the path of the test source, followed by those of the references."""
    corpus_files = _find_corpus_files(study, study.resolve_path(study.data.test))
    return [*corpus_files, *map(study.resolve_path, study.data.references)]


def _find_corpus_files(study: Study, prefix: Path) -> list[Path]:
    languages = study.data.source, study.data.target
    return [reject_named_pipe(find_corpus_file(str(prefix), language)) for language in languages]


def format_flag_arguments(flags: Flags) -> list[str]:
    """Return `flags` as command-line arguments, sorted so that key order does not affect a fingerprint."""
    arguments = []
    for name, value in sorted(flags.items()):
        if not isinstance(value, bool):
            arguments += [f"--{name}", ",".join(map(str, value)) if isinstance(value, list) else str(value)]
        elif value or name.replace("-", "_") in vars(ModelConfig()):  # Only the model's flags have a --no- form.
            arguments.append(format_flag(name, value))
    return arguments


def _get_cache_key(argument: _Argument) -> object:
    """Return the JSON value that represents `argument` in a fingerprint. It is a stored format."""
    if isinstance(argument, _InputPath):
        return list(map(_hash_file, argument.files))
    if isinstance(argument, _OutputPath):
        return [argument.stage.fingerprint if argument.stage else None, argument.name]
    return str(argument)


def _format_argument(argument: _Argument, stage_directory: Path) -> str:
    if isinstance(argument, _OutputPath):
        return str((argument.stage.directory if argument.stage else stage_directory) / argument.name)
    return str(argument.path if isinstance(argument, _InputPath) else argument)


@cache
def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
