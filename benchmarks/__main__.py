"""The benchmark runner: python -m benchmarks MULTI30K_DIRECTORY NEWS_DIRECTORY"""

import argparse
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import decoding, gil, interfaces, limits, preprocessing, quality, quick, training
from benchmarks.measure import CORE_COUNT, get_gpu_name, has_gpu
from benchmarks.models import PRETRAINED_MODEL_FILES
from benchmarks.report import Report
from benchmarks.systems import stop_workers
from benchmarks.workloads import Workloads

_SECTIONS = {
    "tests": quick.run_cuda_tests,
    "decoding": decoding.measure_throughput,
    "quality": quality.measure_quality,
    "startup": interfaces.measure_startup,
    "gil": gil.measure_gil,
    "interfaces": interfaces.measure_interfaces,
    "training": training.measure_training,
    "preparing": preprocessing.measure_preprocessing,
    "limits": limits.measure_large_inputs,
}
_QUICK_SECTIONS = ["tests", "decoding", "training"]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks")
    for corpus in ("multi30k", "news"):
        parser.add_argument(corpus, type=Path, help="a directory with train, valid and test in .en and .de")
    parser.add_argument(
        "--work", type=Path, default=Path("runs"), help="the directory for models and results (default: runs)"
    )
    parser.add_argument("--models", type=Path, help="a directory with plain.pt and recipe.pt, to skip their training")
    parser.add_argument("--only", nargs="+", choices=_SECTIONS, help="the sections to run")
    parser.add_argument(
        "--cases", default="", metavar="REGEX", help="run only the decoding and training cases whose names match"
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="run the CUDA tests and the GPU's decoding and training cases; without a GPU, implies --rehearse",
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="use tiny sizes and WORK/rehearsal, to check that the benchmarks run"
    )
    args = parser.parse_args()
    required_paths = [args.multi30k, args.news]
    if args.models:
        required_paths += [args.models / name for name in PRETRAINED_MODEL_FILES.values()]
    for path in required_paths:
        if not path.exists():
            parser.error(f"{path} does not exist.")
    try:
        re.compile(args.cases)
    except re.error as error:
        parser.error(f"--cases {args.cases!r} is not a regular expression: {error}.")
    return args


def _format_header(workloads: Workloads) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "fairseq", "ctranslate2", "numba"))
    machine = ", ".join(filter(None, (get_gpu_name(), f"{CORE_COUNT} {platform.machine()} cores")))
    header = f"{machine}; Python {platform.python_version()}, {versions}"
    return f"{header}\n\nA rehearsal at tiny sizes: the figures mean nothing." if workloads.is_rehearsal else header


def main() -> None:
    args = _parse_arguments()
    is_rehearsal = args.rehearse or (args.quick and not has_gpu())
    work_directory = args.work / "rehearsal" if is_rehearsal else args.work
    work_directory.mkdir(parents=True, exist_ok=True)
    workloads = Workloads(
        work_directory.resolve(),
        args.multi30k.resolve(),
        args.news.resolve(),
        args.models and args.models.resolve(),
        args.cases,
        args.quick,
        is_rehearsal,
    )
    report = Report(work_directory, _format_header(workloads))
    sections = args.only or (_QUICK_SECTIONS if args.quick else [name for name in _SECTIONS if name != "tests"])
    if args.quick:
        quick.prepare_in_parallel(workloads, report, sections)
        sections = [name for name in sections if name != "tests"]
    for name in sections:
        report.print_progress(f"Section: {name}")
        with report.catch_failure(name):
            _SECTIONS[name](workloads, report)
        stop_workers(workloads)
    print(report.format_markdown())
    report.print_progress(f"Wrote {report.path}.")
    if report.failure_count:
        sys.exit(f"error: {report.failure_count} steps failed. Their errors are above.")


main()
