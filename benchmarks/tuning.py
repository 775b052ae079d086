"""Tuning of the baselines' settings for throughput. The results are cached in the work directory."""

import json
from dataclasses import replace
from importlib.metadata import version
from itertools import batched
from typing import Any

from benchmarks.measure import CORE_COUNT, CommandError, get_gpu_name, has_gpu
from benchmarks.systems import System
from benchmarks.worker import Settings
from benchmarks.workloads import Workloads

_MAX_ROUND_COUNT = 3
# After a round, a candidate is eliminated if its total time exceeds the lowest by this factor.
_ELIMINATION_FACTOR = 1.2


def _get_search_space(system: System) -> dict[str, list[Any]]:
    """Return each setting's candidate values, starting with the one that is usually fastest."""
    space: dict[str, list[Any]]
    if system.engine == "fairseq":
        space = {"batch_size": [1024, 512], "half": [True]} if has_gpu() else {"batch_size": [16, 32]}
    elif has_gpu():
        space = {"compute_type": ["float16", "int8_float16"], "workers": [4, 8, 2], "batch_size": [512, 256, 1024]}
    else:
        space = {
            "compute_type": ["int8", "float32"],
            "workers": list(dict.fromkeys([CORE_COUNT, 1])),
            "batch_size": [8, 2, 4, 16, 32, 64],
        }
    if system.is_unbatched:
        space["batch_size"] = [1]
        if "workers" in space:
            space["workers"] = [1] if has_gpu() else space["workers"]
    return space


def apply_initial_settings(system: System) -> System:
    """Return `system` with the settings from which tuning starts. charnmt always keeps its own."""
    if system.engine == "charnmt":
        return system
    return replace(system, settings={name: values[0] for name, values in _get_search_space(system).items()})


def _select_fastest(workloads: Workloads, candidates: list[System], rounds: list[list[str]]) -> System:
    """Return the candidate with the lowest total time. They alternate, so a drift in speed affects them all."""
    total_seconds = dict.fromkeys(range(len(candidates)), 0.0)
    for lines in rounds:
        if len(total_seconds) == 1:
            break
        for index in list(total_seconds):
            try:
                if has_gpu() and candidates[index].engine == "ctranslate2":  # Each worker allocates on first use.
                    candidates[index].time_translation(workloads, lines)
                total_seconds[index] += candidates[index].time_translation(workloads, lines)["seconds"]
            except CommandError as error:  # For example an unsupported compute type, or too large a batch.
                del total_seconds[index]
                if not total_seconds:
                    raise
                print(f"Skipping the settings {candidates[index].settings}. {error}", flush=True)
        max_seconds = _ELIMINATION_FACTOR * min(total_seconds.values())
        total_seconds = {index: total_seconds[index] for index in reversed(total_seconds)}
        total_seconds = {index: seconds for index, seconds in total_seconds.items() if seconds <= max_seconds}
    return candidates[min(total_seconds, key=total_seconds.__getitem__)]


def _run_coordinate_descent(workloads: Workloads, system: System, rounds: list[list[str]]) -> Settings:
    best_system = apply_initial_settings(system)
    for name, values in _get_search_space(system).items():
        if name == "batch_size":  # A batch size that leaves a worker without lines cannot be measured.
            max_batch_size = len(rounds[0]) // best_system.settings.get("workers", 1)
            values = [value for value in values if value <= max_batch_size] or values[:1]
        candidates = [replace(system, settings=best_system.settings | {name: value}) for value in values]
        best_system = _select_fastest(workloads, candidates, rounds)
    return best_system.settings


def apply_tuned_settings(workloads: Workloads, system: System, line_count: int, min_length: int = 0) -> System:
    """Return a baseline with its fastest settings, from rounds of `line_count` tuning lines. charnmt is not tuned."""
    if system.engine == "charnmt":
        return system
    line_count = workloads.limit_count(line_count)
    key = (
        f"{system.engine} {version(system.engine)}, {system.ensure_model(workloads).name}, beam {system.beam}, "
        f"{'unbatched' if system.is_unbatched else 'batched'}, {line_count} lines of at least {min_length} characters, "
        f"{CORE_COUNT} cores, {get_gpu_name() or 'no GPU'}"
    )
    cache_path = workloads.work_directory / "tuning.json"
    cached_settings = json.loads(cache_path.read_bytes()) if cache_path.exists() else {}
    if key not in cached_settings:
        round_count = 1 if workloads.uses_gpu_cases else workloads.limit_count(_MAX_ROUND_COUNT)
        lines = workloads.get_tuning_lines(round_count * line_count, min_length)
        cached_settings[key] = _run_coordinate_descent(workloads, system, list(map(list, batched(lines, line_count))))
        cache_path.write_text(json.dumps(cached_settings, indent=2))
    return replace(system, settings=cached_settings[key])
