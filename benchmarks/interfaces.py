"""Whole-process wall time and peak memory: the startup latency, and each of charnmt's interfaces."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks.measure import TASK_FLAGS, Measurement, has_gpu, quote_path
from benchmarks.report import Report
from benchmarks.systems import System
from benchmarks.tuning import apply_initial_settings
from benchmarks.workloads import Workloads

_STARTUP_ROUND_COUNT = 5
_TORCH_IMPORT = "`import torch`"
_SPLITS = "test+train"  # Distinct lines, also where the test set has too few.
_CHARNMT_INTERFACES = ("charnmt translate", "Python", "fairseq-generate", "fairseq-interactive")
_BASELINE_INTERFACES = ("CTranslate2", "upstream fairseq-generate", "upstream fairseq-interactive")


def measure_startup(workloads: Workloads, report: Report) -> None:
    """Translate one line in a new process. The commands alternate, and the medians are reported."""
    line = workloads.get_timed_pairs(1)[0].source
    input_path = quote_path(workloads.write_text("multi30k", "test", "en", 1))

    def format_translate_command(model: str, is_directory: bool) -> str:
        path = workloads.ensure_export(model, "charnmt") if is_directory else workloads.ensure_model(model)
        return f"charnmt translate {quote_path(path)} < {input_path}"

    ctranslate2 = apply_initial_settings(System("ctranslate2", "small", is_unbatched=True))
    command_builders: dict[str, Callable[[], str]] = {_TORCH_IMPORT: lambda: "python -c 'import torch'"}
    for model in ("small", "recipe"):
        command_builders[f"charnmt, {model}, checkpoint"] = partial(format_translate_command, model, False)
        command_builders[f"charnmt, {model}, model directory"] = partial(format_translate_command, model, True)
    command_builders["CTranslate2, small"] = partial(ctranslate2.format_command, workloads, [line])
    commands = {}
    for name, build_command in command_builders.items():
        with report.catch_failure(f"startup of {name}"):
            workloads.measure_command(command := build_command())  # Fills the kernel, bytecode and page caches.
            commands[name] = command

    runs: defaultdict[str, list[Measurement]] = defaultdict(list)
    for _ in range(workloads.limit_count(_STARTUP_ROUND_COUNT, 1)):
        for name, command in commands.items():
            runs[name].append(workloads.measure_command(command))
    seconds = {name: median(run.seconds for run in measurements) for name, measurements in runs.items()}
    for name, measurements in runs.items():
        report.add_row("Startup: one line at beam 5, whole process", {
            "Command": name,
            "Seconds": seconds[name],
            f"Relative to {_TORCH_IMPORT}": seconds[name] / seconds[_TORCH_IMPORT],
            "Peak MB": max(run.peak_memory_mb for run in measurements),
        })  # fmt: skip


def _format_interface_command(workloads: Workloads, name: str, line_count: int) -> str:
    if engine := {"Python": "charnmt", "CTranslate2": "ctranslate2"}.get(name):
        lines = [pair.source for pair in workloads.get_timed_pairs(line_count)]
        return apply_initial_settings(System(engine, "small")).format_command(workloads, lines)
    checkpoint = quote_path(workloads.ensure_model("small"))
    input_path = quote_path(workloads.write_text("multi30k", _SPLITS, "en", line_count))
    if name == "charnmt translate":
        return f"charnmt translate {checkpoint} < {input_path}"
    flags, is_upstream = f"{TASK_FLAGS} --path {checkpoint}", name.startswith("upstream")
    if is_upstream:
        export = quote_path(workloads.ensure_export("small", "fairseq"))
        batch_size = apply_initial_settings(System("fairseq", "small")).settings["batch_size"]
        flags = f"--path {export}/model.pt --batch-size {batch_size} --max-len-b 400"
        if has_gpu():
            flags += " --fp16"
        if name.endswith("interactive"):
            flags += f" --bpe sentencepiece --sentencepiece-model {export}/source.sentencepiece.model"
    data_bin = quote_path(workloads.ensure_partial_data_bin("multi30k", _SPLITS, line_count, is_upstream=is_upstream))
    if name.endswith("interactive"):
        return f"fairseq-interactive {data_bin} --buffer-size 1024 {flags} < {input_path}"
    return f"fairseq-generate {data_bin} {flags}"


def measure_interfaces(workloads: Workloads, report: Report) -> None:
    """Measure each interface as a whole process, including its startup latency."""
    workloads.measure_command(_format_interface_command(workloads, "charnmt translate", 1))  # Compiles the kernels.
    line_counts = (1, workloads.limit_count(1000, 2), workloads.limit_count(10_000, 3))
    for name in (*_CHARNMT_INTERFACES, *_BASELINE_INTERFACES):
        with report.catch_failure(name):
            runs = {
                line_count: workloads.measure_command(_format_interface_command(workloads, name, line_count))
                for line_count in (line_counts if name in _CHARNMT_INTERFACES else line_counts[:2])
            }
            seconds_after_startup = runs[max(runs)].seconds - runs[1].seconds
            report.add_row("Interfaces: small, beam 5, process wall time in seconds by line count", {
                "Interface": name,
                **{f"{count:,}": runs[count].seconds if count in runs else None for count in line_counts},
                "Throughput after startup (sentences/s)": (max(runs) - 1) / seconds_after_startup,
                **{
                    f"Peak MB at {count:,}": runs[count].peak_memory_mb if count in runs else None
                    for count in line_counts[1:]
                },
            })  # fmt: skip
