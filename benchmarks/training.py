"""Training throughput of fairseq-train, with the same model sizes and batches for each system."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_monitor import GpuMonitor
from benchmarks.measure import TASK_FLAGS, has_gpu, quote_path
from benchmarks.report import Report
from benchmarks.workloads import Workloads
from charnmt_plugin.models.config import format_flag, resolve_model_config

_COMMON_FLAGS = (
    "--lr 1e-4 --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --log-format json "
    "--no-save --disable-validation --valid-subset train --distributed-world-size 1"
)
_UPSTREAM = "upstream fairseq"
# On an H100, torch selects cuDNN's attention, whose plan for each new batch shape makes upstream several times slower.
_UPSTREAM_PROGRAM = (
    "python -c 'import torch; torch.backends.cuda.enable_cudnn_sdp(False); "
    "from fairseq_cli.train import cli_main; cli_main()'"
)
_RECIPE_FLAGS = "--optimizer muon --pool-words --decoder-ngrams --word-positions --source-typos 0.2"
_RECIPE_OPTIONS = {
    "encoder_embed_dim": 128,
    "encoder_ffn_embed_dim": 512,
    "encoder_layers": 4,
    "decoder_layers": 1,
    "dropout": 0.0,
}
# charnmt captures a CUDA graph for each new batch size, so it takes more updates to reach its steady throughput.
_GPU_UPDATE_FACTOR = 3
_LOG_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) \| INFO \| train_inner \| (\{.*\})")


class Case(NamedTuple):
    model: str  # "small", "base" or "recipe".
    corpus: str
    max_tokens: int
    update_count: int
    includes_conv_pool_highway: bool = False

    def __str__(self) -> str:
        return f"{self.model}, {self.corpus}, {self.max_tokens:,}"

    def ensure_data_bin(self, workloads: Workloads, *, is_upstream: bool) -> Path:
        """Return a data-bin that is large enough for the case's updates to be within one epoch."""
        pair_count = workloads.limit_count(60_000 if workloads.uses_gpu_cases else 20_000, 200)
        return workloads.ensure_partial_data_bin(self.corpus, "train", pair_count, is_upstream=is_upstream)


_CPU_CASES = [Case("small", "multi30k", 4000, 18), Case("base", "news", 4000, 5, includes_conv_pool_highway=True)]
_GPU_CASES = [Case("base", "news", 4000, 150), Case("base", "news", 16_000, 120), Case("recipe", "multi30k", 4000, 240)]


class _TrainingResult(NamedTuple):
    throughput: float  # Target characters per second.
    seconds_per_update: float
    peak_memory_mb: int | None
    busy_percentage: int | None


def get_cases(workloads: Workloads) -> list[Case]:
    cases = _GPU_CASES if workloads.uses_gpu_cases else _CPU_CASES
    return [case for case in cases if re.search(workloads.case_pattern, str(case))]


def _format_flags_by_system(case: Case) -> dict[str, str]:
    """Return each system's model and optimizer flags, upstream fairseq's first. Only the recipe uses Muon."""
    is_recipe = case.model == "recipe"
    arch = "char_transformer_base" if case.model == "base" else "char_transformer_small"
    options = _RECIPE_OPTIONS if is_recipe else {}
    upstream_options = resolve_model_config(arch, dict(options), can_tie=True).upstream_options
    upstream_flags = " ".join(format_flag(*option) for option in upstream_options.items() if option[1] is not False)
    device_flags = "--fp16 --num-workers 4" if has_gpu() else "--num-workers 0"
    size_flags = " ".join(format_flag(*option) for option in options.items())
    charnmt_flags = f"{TASK_FLAGS} --merges 0"
    flags = {
        _UPSTREAM: f"--arch transformer {upstream_flags} --optimizer adam {device_flags}",
        "charnmt": f"{charnmt_flags} --arch {arch} {size_flags} {_RECIPE_FLAGS if is_recipe else '--optimizer adam'}",
    }
    if case.includes_conv_pool_highway:
        flags["charnmt, conv_pool_highway"] = f"{charnmt_flags} --arch conv_pool_highway --dropout 0.1 --optimizer adam"
    return flags


def _measure_run(workloads: Workloads, case: Case, system: str, flags: str) -> _TrainingResult:
    """Run fairseq-train and time its updates. The first third of them is excluded as warm-up."""
    log_interval = workloads.limit_count(10 if workloads.uses_gpu_cases else 1, 1)
    update_count = case.update_count * (_GPU_UPDATE_FACTOR if workloads.uses_gpu_cases and system != _UPSTREAM else 1)
    command = (
        f"{_UPSTREAM_PROGRAM if system == _UPSTREAM else 'fairseq-train'} "
        f"{quote_path(case.ensure_data_bin(workloads, is_upstream=system == _UPSTREAM))} {_COMMON_FLAGS} "
        f"{flags} --max-tokens {workloads.limit_count(case.max_tokens, 600)} --log-interval {log_interval} "
        f"--max-update {workloads.limit_count(update_count, 3)}"
    )
    with GpuMonitor() as monitor:
        measurement = workloads.measure_command(command)
    logs = _LOG_PATTERN.findall(measurement.output)
    warm_up_count = max(len(logs) // 3, 2)
    statistics = [json.loads(text) for _, text in logs[warm_up_count:]]
    seconds = sum(float(entry["wpb"]) / float(entry["wps"]) for entry in statistics)
    start_timestamp, end_timestamp = (
        datetime.fromisoformat(logs[index][0]).timestamp() for index in (warm_up_count - 1, -1)
    )
    return _TrainingResult(
        sum(float(entry["wpb"]) for entry in statistics) / seconds,
        seconds / len(statistics),
        monitor.get_peak_memory_mb() if has_gpu() else measurement.peak_memory_mb,
        monitor.get_busy_percentage(start_timestamp + 1, end_timestamp),  # The log's timestamps are rounded down.
    )


def measure_training(workloads: Workloads, report: Report) -> None:
    for case in get_cases(workloads):
        results: dict[str, _TrainingResult] = {}
        for system, flags in _format_flags_by_system(case).items():
            with report.catch_failure(f"training {case}: {system}"):
                result = results[system] = _measure_run(workloads, case, system, flags)
                upstream = results.get(_UPSTREAM)
                report.add_row("Training", {
                    "Model, corpus, batch": str(case),
                    "System": system,
                    "Throughput (characters/s)": result.throughput,
                    "Speedup over upstream fairseq": result.throughput / upstream.throughput if upstream else None,
                    "ms per update": 1000 * result.seconds_per_update,
                    "GPU busy, %": result.busy_percentage,
                    "Peak GPU MB" if has_gpu() else "Peak MB": result.peak_memory_mb,
                })  # fmt: skip
