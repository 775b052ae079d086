"""The benchmarks' corpora and trained models. The `ensure_*` methods cache their results in the work directory."""

import hashlib
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from itertools import chain, cycle, islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import Measurement, has_gpu, measure_command, quote_path
from benchmarks.models import PRETRAINED_MODEL_FILES, TRAINING_PLANS
from charnmt_plugin.data.data_bin import MANIFEST_FILENAME, DataBin, write_dictionary
from charnmt_plugin.data.indexed_dataset import MMapIndexedDatasetWriter
from charnmt_plugin.fileio.atomic_write import write_atomically
from charnmt_plugin.fileio.text_reader import read_lines

LANGUAGES = ("en", "de")
_QUICK_TIMEOUT_SECONDS = 150
_BUILD_RESULTS: dict[Path, Future[None]] = {}
_BUILD_RESULTS_LOCK = threading.Lock()


class Pair(NamedTuple):
    source: str
    reference: str


def _build_once(path: Path, build: Callable[[], object]) -> Path:
    """Call `build` unless `path` exists, and return `path`. Other callers wait for the first, and share its error."""
    with _BUILD_RESULTS_LOCK:
        is_first_caller = path not in _BUILD_RESULTS
        result = _BUILD_RESULTS.setdefault(path, Future())
    if is_first_caller:
        try:
            if not path.exists():
                build()
            result.set_result(None)
        except BaseException as error:
            result.set_exception(error)
    result.result()
    return path


@cache
def _compute_digest(checkpoint: Path) -> str:
    """Return a suffix for the files that derive from `checkpoint`, so that another checkpoint does not reuse them."""
    with checkpoint.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:8]


@cache
def _read_split(directory: Path, split: str, language: str) -> list[str]:
    paths = sorted(directory.glob(f"{split}.{language}*"))
    if not paths:
        raise FileNotFoundError(f"{directory} has no {split}.{language}. Pass a directory with train, valid and test.")
    return list(read_lines(paths[0]))


@dataclass(frozen=True)
class Workloads:
    work_directory: Path
    multi30k: Path
    news: Path
    models_directory: Path | None = None  # Contains the checkpoints in `PRETRAINED_MODEL_FILES`.
    case_pattern: str = ""  # A regular expression that selects decoding and training cases by name.
    is_quick: bool = False
    is_rehearsal: bool = False

    @property
    def uses_gpu_cases(self) -> bool:
        return self.is_quick or has_gpu()

    @property
    def timeout_seconds(self) -> int | None:
        """The timeout of one command or job. On the GPU, a step that hangs must not use up the others' time."""
        return _QUICK_TIMEOUT_SECONDS if self.is_quick and has_gpu() else None

    def limit_count(self, count: int, rehearsal_limit: int = 2) -> int:
        """Return `count`, or at most `rehearsal_limit` in a rehearsal."""
        return min(count, rehearsal_limit) if self.is_rehearsal else count

    def measure_command(self, command: str) -> Measurement:
        """Run `command` in the work directory."""
        return measure_command(command, self.work_directory, self.timeout_seconds)

    def get_timed_pairs(self, count: int, min_length: int = 0) -> list[Pair]:
        """Return distinct Multi30k pairs: the test set, and then the start of the training set."""
        return self._select_pairs(self._read_pairs("test") + self._read_pairs("train"), count, min_length)

    def get_tuning_lines(self, count: int, min_length: int = 0) -> list[str]:
        """Return distinct Multi30k sources: the validation set, and then the end of the training set."""
        pairs = self._select_pairs(self._read_pairs("valid") + self._read_pairs("train")[::-1], count, min_length)
        return [pair.source for pair in pairs]

    def write_text(self, corpus: str, split: str, language: str, line_count: int) -> Path:
        """Write the lines of `_get_lines` to a file."""
        path = self.work_directory / f"{corpus}.{split}.{line_count}.{language}"
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in self._get_lines(corpus, split, language, line_count))
        return path

    def ensure_data_bin(self, corpus: str) -> Path:
        """Return the data-bin of the whole corpus."""
        directory = self.work_directory / corpus / "data-bin"
        splits = ("train", "valid", "test")
        prefixes = " ".join(f"--{split}pref {quote_path(getattr(self, corpus) / split)}" for split in splits)
        command = f"charnmt prepare -s en -t de {prefixes} --merges 8000 --destdir {quote_path(directory)}"
        return _build_once(directory, lambda: self._run_build_command(command))

    def ensure_partial_data_bin(self, corpus: str, split: str, line_count: int, *, is_upstream: bool) -> Path:
        """Return a data-bin with the lines of `_get_lines`, for charnmt or, as characters, for upstream fairseq.

        The split that it stores is the first one in `split`.
        """
        destination = self.work_directory / f"{corpus}.{split}.{line_count}.{'upstream' if is_upstream else 'charnmt'}"

        def write_data_bin() -> None:
            data_bin, merges = DataBin(self.ensure_data_bin(corpus)), 0 if is_upstream else None
            vocabulary = data_bin.build_vocabulary_pair(data_bin.build_tokenizers(), [merges, merges]).source
            with write_atomically(destination) as directory:
                directory.mkdir()
                if not is_upstream:
                    shutil.copy(data_bin.path / MANIFEST_FILENAME, directory)
                for language in LANGUAGES:
                    write_dictionary(directory, language, vocabulary.tokens)
                    prefix = directory / f"{split.partition('+')[0]}.en-de.{language}"
                    writer = MMapIndexedDatasetWriter(prefix, len(vocabulary))
                    encoded = vocabulary.encode(self._get_lines(corpus, split, language, line_count))
                    writer.append([token_ids[:-1].tolist() for token_ids in encoded])
                    writer.finish()

        return _build_once(destination, write_data_bin)

    def ensure_model(self, name: str) -> Path:
        """Return the checkpoint of a model in `TRAINING_PLANS`, or of `base`, which is `small` widened."""
        if self.models_directory and name in PRETRAINED_MODEL_FILES:
            return self.models_directory / PRETRAINED_MODEL_FILES[name]
        directory_name = f"base-{_compute_digest(self.ensure_model('small'))}" if name == "base" else name
        path = self.work_directory / directory_name / "checkpoint_last.pt"
        marker_path = path.with_name("done")  # An interrupted training run also leaves a checkpoint.

        def build_model() -> None:
            if name == "base":
                command = f"python -m benchmarks.widen {quote_path(self.ensure_model('small'))} {quote_path(path)}"
            else:
                plan = TRAINING_PLANS[name]
                flags = plan._replace(update_count=self.limit_count(plan.update_count)).format_flags()
                if plan.parent:
                    flags += f" --finetune-from-parent {quote_path(self.ensure_model(plan.parent))}"
                command = f"fairseq-train {quote_path(self.ensure_data_bin('multi30k'))} {flags} --save-dir {name}"
            print(f"Building the model '{name}', which later runs reuse.", flush=True)
            self._run_build_command(command)
            marker_path.touch()

        _build_once(marker_path, build_model)
        return path

    def ensure_export(self, name: str, engine: str) -> Path:
        """Return the directory of the model `name`, exported for `engine`."""
        checkpoint = self.ensure_model(name)
        directory = self.work_directory / f"{name}-{engine}-{_compute_digest(checkpoint)}"
        command = f"charnmt export {quote_path(checkpoint)} --to {engine} --out {quote_path(directory)}"
        return _build_once(directory, lambda: self._run_build_command(command))

    def _run_build_command(self, command: str) -> None:
        # --quick runs these commands in parallel, so each must leave cores to the others.
        self.measure_command(f"OMP_NUM_THREADS=1 {command}" if self.is_quick else command)

    def _get_lines(self, corpus: str, split: str, language: str, line_count: int) -> list[str]:
        """Return a split's first `line_count` lines, repeating it if needed. `test+train` concatenates two splits."""
        splits = (_read_split(getattr(self, corpus), name, language) for name in split.split("+"))
        return list(islice(cycle(chain.from_iterable(splits)), line_count))

    def _read_pairs(self, split: str) -> list[Pair]:
        return list(map(Pair, *(_read_split(self.multi30k, split, language) for language in LANGUAGES)))

    def _select_pairs(self, pairs: list[Pair], count: int, min_length: int) -> list[Pair]:
        """Return the first `count` pairs whose sources are distinct and have at least `min_length` characters."""
        distinct_pairs: dict[str, Pair] = {}
        for pair in pairs:
            if len(pair.source) >= min_length:
                distinct_pairs.setdefault(pair.source, pair)
        if len(distinct_pairs) < count:
            raise ValueError(
                f"{self.multi30k} has {len(distinct_pairs):,} distinct lines of at least {min_length} characters, "
                f"but the benchmark needs {count:,}. Pass the whole Multi30k corpus."
            )
        return list(distinct_pairs.values())[:count]
