"""The CPU threads that decode in parallel. A single step is too small to divide among cores."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from importlib import import_module
from types import ModuleType

import numba

_worker_state = threading.local()


def get_thread_count() -> int:
    """Return torch's thread count if torch is imported, and otherwise OMP_NUM_THREADS or the number of cores."""
    if torch := _get_imported_torch():
        return torch.get_num_threads()
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return (requested.isdecimal() and int(requested)) or vars(numba.config)["NUMBA_DEFAULT_NUM_THREADS"]


def map_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], thread_count: int
) -> list[Result]:
    """Apply `function` to each task. In each thread, torch's own operators use one core."""
    if min(thread_count, len(tasks)) <= 1:
        return list(map(function, tasks))
    torch_thread_count = get_thread_count()
    cancellation = threading.Event()
    pool = ThreadPoolExecutor(thread_count, initializer=_initialize_worker, initargs=(cancellation,))
    try:
        return list(pool.map(function, tasks))
    finally:
        cancellation.set()
        pool.shutdown(cancel_futures=True)
        _set_torch_thread_count(torch_thread_count)


def raise_if_cancelled() -> None:
    """End a task of `map_in_threads` whose caller has been interrupted or has failed."""
    if (cancellation := getattr(_worker_state, "cancellation", None)) and cancellation.is_set():
        raise CancelledError


def _initialize_worker(cancellation: threading.Event) -> None:
    _worker_state.cancellation = cancellation
    _set_torch_thread_count(1)


def _set_torch_thread_count(thread_count: int) -> None:
    if torch := _get_imported_torch():
        torch.set_num_threads(thread_count)


def _get_imported_torch() -> ModuleType | None:
    """Return torch if the program uses it. `import_module` waits if another thread is still importing it."""
    return import_module("torch") if sys.modules.get("torch") else None
