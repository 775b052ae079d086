"""Runs a study's pending stages concurrently, in dependency order."""

import fcntl
import json
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path
from queue import Empty, SimpleQueue
from subprocess import DEVNULL
from typing import TYPE_CHECKING

import torch

from charnmt_plugin.decoding.batch_decoder import load_kernels
from charnmt_plugin.errors import InputError, import_extra
from charnmt_plugin.fileio.atomic_write import validate_empty_directory, write_atomically
from charnmt_plugin.study.child_processes import ChildGroup
from charnmt_plugin.study.config import Table
from charnmt_plugin.study.stages import DONE_FILENAME, LOG_FILENAME, RESULT_FILENAME, Stage

if TYPE_CHECKING:
    from submitit import Job

FORMAT_VERSION = 1
_METADATA_FILENAME = "charnmt-study.json"
_PROGRESS_INTERVAL_SECONDS = 60
_MAX_DEFAULT_CPU_JOBS = 4  # Each training process needs gigabytes of memory.
_LOG_TAIL_BYTES = 4_000

Worker = Callable[[Stage, ChildGroup], None]  # Runs one stage to completion.


def validate_output_directory(output_directory: Path) -> None:
    """Reject a directory that is neither empty nor a study in a supported format."""
    metadata_path = output_directory / _METADATA_FILENAME
    if not metadata_path.exists():
        return validate_empty_directory(output_directory)
    try:
        version = int(json.loads(metadata_path.read_bytes())["format"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{metadata_path} is corrupt: it has no integer 'format'. Pass another --out.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{output_directory} has format {version}, newer than {FORMAT_VERSION}. Upgrade charnmt.")


def is_done(stage: Stage, output_directory: Path) -> bool:
    return (output_directory / stage.directory / DONE_FILENAME).exists()


def find_stale_stages(stages: list[Stage], output_directory: Path) -> list[Stage]:
    """Return the stages downstream of a training run that has not started. Their model was deleted."""
    stale_stages: list[Stage] = []
    for stage in stages:
        if any(
            dependency in stale_stages
            or (dependency.is_training and not (output_directory / dependency.directory).exists())
            for dependency in stage.dependencies
        ):
            stale_stages.append(stage)
    return stale_stages


def run_stage(output_directory: Path, environment: dict[str, str], stage: Stage, children: ChildGroup) -> None:
    """Run the command of `stage` with `environment` added, and mark the stage as done if it succeeds."""
    directory = output_directory / stage.directory
    directory.mkdir(parents=True, exist_ok=True)
    log_path = directory / LOG_FILENAME
    with open(log_path, "ab") as log:
        # The command inherits the lock, so this awaits a terminated study's orphan process instead of duplicating it.
        fcntl.flock(log, fcntl.LOCK_EX)
        if is_done(stage, output_directory):
            return
        with open(directory / RESULT_FILENAME, "wb") if stage.prints_result else nullcontext(log) as stdout:
            exit_status = children.start_command(
                stage.command,
                cwd=output_directory,
                env=os.environ | environment,
                stdin=DEVNULL,
                stdout=stdout,
                stderr=log,
            ).wait()
        if exit_status:
            last_line = _read_log_tail(directory).strip().rpartition("\n")[2].removeprefix("error: ").rstrip(".")
            cause = f"terminated by signal {-exit_status}" if exit_status < 0 else last_line
            raise InputError(f"{stage.name} failed: {cause}. See {log_path}.")
        with write_atomically(directory / DONE_FILENAME) as temporary_path:
            temporary_path.write_text(json.dumps({"command": stage.command}))


def _run_stage_in_slurm_job(output_directory: Path, stage: Stage) -> None:
    run_stage(output_directory, {}, stage, ChildGroup())  # Slurm itself terminates the processes of a cancelled job.


def _cancel_slurm_job(job: "Job") -> None:
    if not job.done():
        job.cancel(check=False)


def create_local_workers(stages: list[Stage], output_directory: Path, job_count: int | None) -> list[Worker]:
    """Return `job_count` workers, and partition the GPUs and CPU cores among them."""
    core_count, gpu_count = torch.get_num_threads(), torch.cuda.device_count()
    world_size = max(stage.device_count for stage in stages)
    if world_size > max(gpu_count, 1):
        raise InputError(f"distributed-world-size {world_size} exceeds the {gpu_count} visible GPUs. Reduce it.")
    gpu_ids = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")[:gpu_count]
    gpu_groups = [gpu_ids[start : start + world_size] for start in range(0, gpu_count - world_size + 1, world_size)]
    root_training_count = sum(stage.is_training and stage.dependencies == stages[:1] for stage in stages)
    job_count = job_count or len(gpu_groups) or min(core_count, root_training_count, _MAX_DEFAULT_CPU_JOBS)
    workers: list[Worker] = []
    for index in range(job_count):
        environment = {"OMP_NUM_THREADS": str(max(core_count // job_count, 1))}
        if gpu_groups:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_groups[index % len(gpu_groups)])
        workers.append(partial(run_stage, output_directory, environment))
    return workers


def create_slurm_workers(
    stages: list[Stage], output_directory: Path, job_count: int | None, slurm_config: Table
) -> list[Worker]:
    """Return workers that submit each stage as a Slurm job, with at most `job_count` jobs at a time."""
    submitit = import_extra("submitit", "slurm", "[slurm]")
    log_directory = output_directory / "slurm"
    parameters = {key.replace("-", "_"): value for key, value in slurm_config.items()}

    def run_on_slurm(stage: Stage, children: ChildGroup) -> None:
        python = shlex.join([sys.executable, "-P"])
        executor = submitit.SlurmExecutor(log_directory / "%j", max_num_timeout=100, python=python)
        executor.update_parameters(**{"job_name": stage.name, **parameters})
        task = submitit.helpers.FunctionSequence()  # submitit requeues a FunctionSequence when its job times out.
        task.add(_run_stage_in_slurm_job, output_directory.absolute(), stage)
        if error := children.start_job(partial(executor.submit, task), _cancel_slurm_job).exception():
            cause = re.search(r"InputError: (.*)", str(error))
            raise InputError(cause[1] if cause else f"{stage.name} failed on Slurm. See {log_directory}.")

    return [run_on_slurm] * (job_count or len(stages))


def run_stages(stages: list[Stage], output_directory: Path, workers: list[Worker], children: ChildGroup) -> None:
    """Run every stage that is not done. A failure blocks only the stages that depend on the failed one."""
    with write_atomically(output_directory / _METADATA_FILENAME) as temporary_path:
        temporary_path.write_text(json.dumps({"format": FORMAT_VERSION}))
    for stage in find_stale_stages(stages, output_directory):
        if (directory := output_directory / stage.directory).exists():
            os.renames(directory, output_directory / "outdated" / f"{directory.name}-{time.time_ns()}")
    pending = _sort_by_critical_path([stage for stage in stages if not is_done(stage, output_directory)])
    done_count = len(stages) - len(pending)
    print(f"{done_count} of {len(stages)} stages are done. Commands run in {output_directory}.", flush=True)
    if pending:
        load_kernels()  # Otherwise each concurrent stage would compile them.
    if errors := _schedule_stages(pending, output_directory, workers, children):
        raise InputError(f"{errors[0]} Finished stages are kept: run the study again to resume.")


def _schedule_stages(
    stages: list[Stage], output_directory: Path, workers: list[Worker], children: ChildGroup
) -> list[Exception]:
    """Dispatch ready stages to idle workers, with the order of `stages` as priority. Return the stages' errors."""
    graph = TopologicalSorter({stage: set(stage.dependencies).intersection(stages) for stage in stages})
    graph.prepare()
    ready: list[Stage] = []
    errors: list[Exception] = []
    idle_workers, remaining_count = list(workers), len(stages)
    running: dict[Stage, tuple[Worker, float]] = {}
    completions: SimpleQueue[tuple[Stage, Exception | None]] = SimpleQueue()

    def run_worker(worker: Worker, stage: Stage) -> None:
        try:
            worker(stage, children)
            completions.put((stage, None))
        except Exception as error:
            completions.put((stage, error))

    while True:
        ready = sorted([*ready, *graph.get_ready()], key=stages.index)
        while ready and idle_workers:
            stage, worker = ready.pop(0), idle_workers.pop(0)
            running[stage] = worker, time.monotonic()
            print(f"$ {stage}", flush=True)
            # ThreadPoolExecutor joins its threads at exit, so a worker blocked on a lock or on Slurm would hang it.
            threading.Thread(target=run_worker, args=(worker, stage), daemon=True).start()
        if not running:
            return errors
        try:
            stage, error = completions.get(timeout=_PROGRESS_INTERVAL_SECONDS)
        except Empty:
            print("Running:", "; ".join(_format_progress(stage, output_directory) for stage in running), flush=True)
            continue
        worker, start_time = running.pop(stage)
        idle_workers.append(worker)
        remaining_count -= 1
        if error:
            errors.append(error)
        else:
            graph.done(stage)
        outcome = f"{'failed' if error else 'finished'} after {time.monotonic() - start_time:,.0f} s"
        print(f"{stage.name} {outcome}; {remaining_count} stages remaining.", flush=True)


def _sort_by_critical_path(stages: list[Stage]) -> list[Stage]:
    """Sort by the longest chain of training runs that starts at each stage, so that no worker idles at the end."""
    path_lengths: dict[Stage, int] = {}
    for stage in reversed(stages):
        downstream_lengths = (length for other, length in path_lengths.items() if stage in other.dependencies)
        path_lengths[stage] = int(stage.is_training) + max(downstream_lengths, default=0)
    return sorted(stages, key=lambda stage: -path_lengths[stage])


def _read_log_tail(directory: Path) -> str:
    with open(directory / LOG_FILENAME, "a+b") as log:
        log.seek(max(log.tell() - _LOG_TAIL_BYTES, 0))
        return log.read().decode(errors="replace")


def _format_progress(stage: Stage, output_directory: Path) -> str:
    directory = output_directory / stage.directory
    if not directory.exists():
        return f"{stage.name} is queued"
    entries = re.findall(r'"loss": "([\d.]+)".*"num_updates": "(\d+)"', _read_log_tail(directory))
    if not entries:
        return stage.name
    loss, update = entries[-1]
    return f"{stage.name} at update {update}, loss {loss}"
