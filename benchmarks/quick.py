"""The untimed first phase of --quick, which runs the CUDA tests and all preparation in parallel."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import decoding, training
from benchmarks.measure import CORE_COUNT, PROJECT_ROOT, quote_path
from benchmarks.report import Report
from benchmarks.systems import ENGINE_LABELS, System
from benchmarks.tuning import apply_initial_settings
from benchmarks.workloads import Workloads

type _Task = tuple[str, Callable[[], object]]

_WARM_UP_LINE_COUNT = 4


def run_cuda_tests(workloads: Workloads, report: Report) -> None:
    """Run the tests of the CUDA code, and report pytest's summary. A rehearsal only collects them."""
    log_path = workloads.work_directory / "tests.log"
    flags = "--collect-only --numprocesses 0" if workloads.is_rehearsal else f"--numprocesses {max(CORE_COUNT // 2, 1)}"
    try:
        workloads.measure_command(
            f"cd {quote_path(PROJECT_ROOT)}; python -m pytest -k 'cuda or triton or graphed' {flags} -q --tb=short "
            f"--durations 10 -p no:cacheprovider &> {quote_path(log_path)}"
        )
    finally:
        summary = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        report.add_row("CUDA tests", {"Summary": summary, "Log": str(log_path)})


def _warm_up_engine(workloads: Workloads, systems: list[System]) -> None:
    """Translate a few lines with each of one engine's `systems`, so that it compiles its kernels."""
    lines = workloads.get_tuning_lines(workloads.limit_count(_WARM_UP_LINE_COUNT, 1))
    for system in systems:
        apply_initial_settings(system).time_translation(workloads, lines)


def _list_tasks(workloads: Workloads, report: Report, sections: Collection[str]) -> Iterator[_Task]:
    if "tests" in sections:
        yield "CUDA tests", partial(run_cuda_tests, workloads, report)
    if "decoding" in sections:
        cases = decoding.get_cases(workloads)
        systems = {(system.engine, system.model): system for case in cases for system in case.list_systems()}
        for (engine, model), system in systems.items():
            yield f"preparing {model} for {engine}", partial(system.ensure_model, workloads)
        for engine in ENGINE_LABELS:
            engine_systems = [system for system in systems.values() if system.engine == engine]
            yield f"warming up {engine}", partial(_warm_up_engine, workloads, engine_systems)
    if "training" in sections:
        for case in training.get_cases(workloads):
            for is_upstream in (False, True):
                yield f"binarizing {case.corpus}", partial(case.ensure_data_bin, workloads, is_upstream=is_upstream)


def prepare_in_parallel(workloads: Workloads, report: Report, sections: Collection[str]) -> None:
    """Run the CUDA tests if they are in `sections`, and meanwhile build what the other `sections` need."""

    def run_task(task: _Task) -> None:
        name, function = task
        with report.catch_failure(name):
            function()
            report.print_progress(f"Finished {name}.")

    with ThreadPoolExecutor(2 * CORE_COUNT) as pool:
        list(pool.map(run_task, _list_tasks(workloads, report, sections)))
