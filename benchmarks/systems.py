"""The decoding systems under comparison, and their worker processes."""

import json
import select
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from benchmarks.measure import CommandError, get_environment, has_gpu, quote_path
from benchmarks.worker import Job, Settings, TimedTranslation
from benchmarks.workloads import Workloads

ENGINE_LABELS = {"charnmt": "charnmt", "ctranslate2": "CTranslate2", "fairseq": "upstream fairseq"}
_WARM_UP_LINE = "A dog runs."
# CTranslate2 is faster if freed memory is kept, and with AVX-512, which it does not select by default.
_CTRANSLATE2_PREAMBLE = (
    "export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000; "
    "grep -qs avx512bw /proc/cpuinfo && export CT2_FORCE_CPU_ISA=AVX512; "
)


@dataclass(frozen=True)
class System:
    """An engine in `ENGINE_LABELS`, with a model and a search."""

    engine: str
    model: str
    beam: int = 5
    is_unbatched: bool = False
    settings: Settings = field(default_factory=dict)

    def ensure_model(self, workloads: Workloads) -> Path:
        if self.engine == "charnmt":
            return workloads.ensure_model(self.model)
        return workloads.ensure_export(self.model, self.engine)

    def build_job(self, workloads: Workloads, lines: list[str], min_seconds: float = 0) -> Job:
        return Job(
            model_path=str(self.ensure_model(workloads)),
            lines=lines,
            warm_up_lines=[_WARM_UP_LINE],
            settings=self.settings,
            beam=self.beam,
            is_unbatched=self.is_unbatched,
            on_cuda=has_gpu(),
            min_seconds=min_seconds,
        )

    def time_translation(self, workloads: Workloads, lines: list[str], min_seconds: float = 0) -> TimedTranslation:
        """Translate `lines` in the engine's worker."""
        return _get_worker(workloads, self.engine).run_job(self.build_job(workloads, lines, min_seconds))

    def format_command(self, workloads: Workloads, lines: list[str], wrapper: str = "", warms_up: bool = False) -> str:
        """Return a command that translates `lines` in a new process, which the command `wrapper` starts."""
        job = self.build_job(workloads, lines)
        if not warms_up:
            job["warm_up_lines"] = []
        job_path = workloads.work_directory / f"job.{self.engine}.{self.model}.{len(lines)}.json"
        job_path.write_text(json.dumps(job))
        return f"{_format_worker_command(workloads, self.engine, wrapper)} < {quote_path(job_path)}"


def _link_cublas(work_directory: Path) -> str:
    """Link torch's cuBLAS as libcublas.so.12, which CTranslate2 opens. Return the library path that this needs."""
    spec = find_spec("nvidia")
    package_directories = map(Path, (spec and spec.submodule_search_locations) or ())
    link = work_directory / "lib/libcublas.so.12"
    for library in (path for directory in package_directories for path in directory.glob("*/lib/libcublas.so.*")):
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(library)
        return f"{quote_path(link.parent)}:{quote_path(library.parent)}"  # The second has libcublasLt.
    return quote_path(link.parent)


def _format_worker_command(workloads: Workloads, engine: str, wrapper: str = "") -> str:
    preamble = ""
    if engine == "ctranslate2":
        preamble = _CTRANSLATE2_PREAMBLE
        if workloads.uses_gpu_cases:
            library_path = _link_cublas(workloads.work_directory)
            preamble += f"export LD_LIBRARY_PATH=${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{library_path}; "
    return f"{preamble}exec {wrapper} python -m benchmarks.worker {engine}"


class _Worker:
    """The process of one engine. It starts with the first job, and again after a failure."""

    def __init__(self, workloads: Workloads, engine: str) -> None:
        self._workloads, self._engine = workloads, engine
        self._log_path = workloads.work_directory / f"{engine}.log"
        self._process: subprocess.Popen[str] | None = None

    def run_job(self, job: Job) -> TimedTranslation:
        self._process = process = self._process or self._start_process()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=process.stdin, flush=True)
        is_readable = select.select([process.stdout], [], [], self._workloads.timeout_seconds)[0]
        if is_readable and (result := process.stdout.readline()):
            return json.loads(result)
        reason = f"exited with code {process.wait()}" if is_readable else "timed out"
        self.stop_process()
        log_tail = self._log_path.read_text(errors="replace")[-3000:]
        raise CommandError(f"The {self._engine} worker {reason}.\n{log_tail}")

    def stop_process(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _start_process(self) -> subprocess.Popen[str]:
        with open(self._log_path, "w") as log:
            return subprocess.Popen(
                ["bash", "-ec", _format_worker_command(self._workloads, self._engine)],
                cwd=self._workloads.work_directory,
                env=get_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )


@cache
def _get_worker(workloads: Workloads, engine: str) -> _Worker:
    return _Worker(workloads, engine)


def stop_workers(workloads: Workloads) -> None:
    """Stop the engines' processes, which frees their memory."""
    for engine in ENGINE_LABELS:
        _get_worker(workloads, engine).stop_process()
