"""Time and peak memory for typical and tenfold inputs, on the CPU and under a memory limit."""

import shutil

from benchmarks.measure import quote_path
from benchmarks.report import Report
from benchmarks.workloads import LANGUAGES, Workloads
from charnmt_plugin.fileio.text_reader import read_lines

_LIMITS_PREAMBLE = f"export CUDA_VISIBLE_DEVICES=; ulimit -d {4 * 2**20}; "  # All private memory, in KiB.


def measure_large_inputs(workloads: Workloads, report: Report) -> None:
    title = "Large inputs, under a memory limit of 4 GiB"

    def measure_workload(name: str, command: str) -> None:
        measurement = workloads.measure_command(_LIMITS_PREAMBLE + command)
        report.add_row(title, {"Workload": name, "Seconds": measurement.seconds, "Peak MB": measurement.peak_memory_mb})

    for pair_count in (100_000, 1_000_000):
        paths = [workloads.write_text("news", "train", language, pair_count) for language in LANGUAGES]
        measure_workload(
            f"prepare {pair_count:,} pairs",
            f"charnmt prepare -s en -t de --trainpref {paths[0].stem} --destdir prepared",
        )
        shutil.rmtree(workloads.work_directory / "prepared")
        for path in paths:
            path.unlink()
    translate_command = f"charnmt translate {quote_path(workloads.ensure_model('small'))} -o translated.txt -i"
    workloads.measure_command(f"{_LIMITS_PREAMBLE}{translate_command} - <<< Hello")  # Compiles the kernels.
    for line_count in (2_000, 20_000):
        measure_workload(
            f"translate {line_count:,} lines",
            f"{translate_command} {quote_path(workloads.write_text('multi30k', 'train', 'en', line_count))}",
        )
    text = " ".join(read_lines(workloads.write_text("multi30k", "train", "en", 200_000)))
    for character_count in (5_000, 50_000):
        (workloads.work_directory / "line.txt").write_text(text[:character_count], encoding="utf-8")
        measure_workload(f"translate a line of {character_count:,} characters", f"{translate_command} line.txt")
    (workloads.work_directory / "line.txt").write_text(text[:10_000_000], encoding="utf-8")
    measure_workload("reject a line of 10 MB", f"{translate_command} line.txt 2>&1 | grep 'is longer than'")
