"""Times one system, excluding startup: worker.py SYSTEM

It reads one JSON job from each line of standard input, and writes one JSON result for each.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, TypedDict

type Settings = dict[str, Any]  # A system's tunable options.
type TranslateFunction = Callable[[list[str]], list[str]]


class Job(TypedDict):
    model_path: str
    lines: list[str]
    warm_up_lines: list[str]
    settings: Settings
    beam: int
    is_unbatched: bool
    on_cuda: bool
    min_seconds: float  # The lines are repeated, untimed, for this long, so that the GPU's utilization can be sampled.


class TimedTranslation(TypedDict):
    seconds: float
    translations: list[str]
    start_timestamp: float
    end_timestamp: float  # After the untimed repetitions.


@lru_cache(maxsize=1)
def _load_model(system: str, model_path: str, **engine_options: Any) -> Callable[..., list[str]]:
    """Load the model, and return its `translate` method."""
    if system == "charnmt":
        import charnmt_plugin

        return charnmt_plugin.load(model_path, **engine_options).translate
    if system == "ctranslate2":
        from benchmarks.ctranslate2_baseline import CTranslate2Baseline

        return CTranslate2Baseline(Path(model_path), **engine_options).translate
    import torch

    from charnmt_plugin.conversion.standalone_script import ExportedModel

    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a plan for each new batch shape.
    return ExportedModel(model_path, **engine_options).translate


def _build_translate_function(system: str, job: Job) -> TranslateFunction:
    settings = dict(job["settings"])
    if system == "charnmt":
        translate = _load_model(system, job["model_path"], precision=settings.pop("precision", "auto"))
        return lambda lines: translate(lines, beam=job["beam"], **settings)
    batch_size = settings.pop("batch_size")
    if worker_count := settings.pop("workers", None):
        thread_count = max(len(os.sched_getaffinity(0)) // worker_count, 1)
        settings |= {"inter_threads": worker_count, "intra_threads": thread_count}
    translate = _load_model(system, job["model_path"], device="cuda" if job["on_cuda"] else "cpu", **settings)
    options = {"raw": True} if system == "fairseq" else {}
    return lambda lines: translate(lines, job["beam"], batch_size, **options)


def translate_timed_lines(translate: TranslateFunction, job: Job) -> list[str]:
    """Translate the job's lines. A profile's timed samples are those with this function on the stack."""
    return [translate([line])[0] for line in job["lines"]] if job["is_unbatched"] else translate(job["lines"])


def _run_job(system: str, job: Job) -> TimedTranslation:
    translate = _build_translate_function(system, job)
    if job["warm_up_lines"]:
        translate(job["warm_up_lines"])
    start_timestamp, start_time = time.time(), time.perf_counter()
    translations = translate_timed_lines(translate, job)
    seconds = time.perf_counter() - start_time
    while time.perf_counter() - start_time < job["min_seconds"]:
        translate_timed_lines(translate, job)
    end_timestamp = time.time()
    if system == "fairseq":
        sys.modules["torch"].cuda.empty_cache()  # Its large batches would leave the other workers too little memory.
    return TimedTranslation(
        seconds=seconds, translations=translations, start_timestamp=start_timestamp, end_timestamp=end_timestamp
    )


def main(system: str) -> None:
    if system == "ctranslate2":
        sys.modules["torch"] = None  # type: ignore[assignment]  # ctranslate2 would import torch and never use it.
    # Libraries log to standard output, also from native code.
    with open(os.dup(sys.stdout.fileno()), "w") as result_stream:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for job in map(json.loads, sys.stdin):
            print(json.dumps(_run_job(system, job)), file=result_stream, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
