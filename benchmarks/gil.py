"""The fraction of decoding time in which a thread holds the GIL, sampled by py-spy."""

import json
import os

from benchmarks.measure import quote_path
from benchmarks.report import Report
from benchmarks.systems import System
from benchmarks.worker import translate_timed_lines
from benchmarks.workloads import Workloads

_SAMPLES_PER_SECOND = 200
_LINE_COUNTS = {"small": 1000, "recipe": 4000}


def _count_timed_samples(profile: str) -> int:
    """Count the samples in collapsed stacks that are in the timed function or in a thread other than the main one."""
    stacks = (line.rpartition(" ") for line in profile.splitlines())
    return sum(
        int(count)
        for stack, _, count in stacks
        if translate_timed_lines.__name__ in stack or stack.startswith("_bootstrap ")
    )


def measure_gil(workloads: Workloads, report: Report) -> None:
    """Decode on one core, so that the fraction is the serial part that limits the speedup from more cores."""
    profile_path = workloads.work_directory / "gil-profile.txt"
    wrapper = (
        f"py-spy record --gil --idle --rate {_SAMPLES_PER_SECOND} --format raw --output {quote_path(profile_path)} -- "
        f"env OMP_NUM_THREADS=1 taskset --cpu-list {max(os.sched_getaffinity(0))}"
    )
    for model, line_count in _LINE_COUNTS.items():
        with report.catch_failure(f"GIL, {model}"):
            lines = [pair.source for pair in workloads.get_timed_pairs(workloads.limit_count(line_count, 50))]
            command = System("charnmt", model).format_command(workloads, lines, wrapper, warms_up=True)
            output_lines = workloads.measure_command(command).output.splitlines()
            seconds = next(json.loads(line)["seconds"] for line in output_lines if line.startswith('{"seconds"'))
            sample_count = _count_timed_samples(profile_path.read_text())
            report.add_row("Time holding the GIL, at beam 5 on one core", {
                "Model": model,
                "Lines": len(lines),
                "Seconds": seconds,
                "Samples with the GIL": sample_count,
                "GIL held, %": 100 * sample_count / (_SAMPLES_PER_SECOND * seconds),
            })  # fmt: skip
