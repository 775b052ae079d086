"""Sampling of the first GPU's utilization and memory through NVML."""

import threading
import time
from statistics import fmean
from typing import NamedTuple, Self

import pynvml

from benchmarks.measure import has_gpu

_SAMPLING_INTERVAL_SECONDS = 0.05
_NVML_DELAY_SECONDS = 0.5  # NVML reports the utilization of a period that has already ended.
MIN_INTERVAL_SECONDS = 3 * _NVML_DELAY_SECONDS  # The shortest interval to pass to `get_busy_percentage`.


class _Sample(NamedTuple):
    timestamp: float
    busy_percentage: int
    memory_mb: int


class GpuMonitor:
    """A context manager that samples in a thread. Without a GPU it has no samples, and its getters return None."""

    def __init__(self) -> None:
        self._samples: list[_Sample] = []
        self._stop_event = threading.Event()

    def __enter__(self) -> Self:
        if has_gpu():
            threading.Thread(target=self._collect_samples, daemon=True).start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_event.set()

    def get_busy_percentage(self, start_timestamp: float, end_timestamp: float) -> int | None:
        """Return the percentage of the time between two Unix timestamps in which a kernel was running."""
        percentages = [
            sample.busy_percentage
            for sample in self._samples
            if start_timestamp + _NVML_DELAY_SECONDS <= sample.timestamp <= end_timestamp
        ]
        return round(fmean(percentages)) if percentages else None

    def get_peak_memory_mb(self) -> int | None:
        """Return the peak memory use above that of the first sample."""
        sizes = [sample.memory_mb for sample in self._samples]
        return max(sizes) - sizes[0] if sizes else None

    def _collect_samples(self) -> None:
        pynvml.nvmlInit()
        device = pynvml.nvmlDeviceGetHandleByIndex(0)
        while not self._stop_event.wait(_SAMPLING_INTERVAL_SECONDS):
            utilization, memory = pynvml.nvmlDeviceGetUtilizationRates(device), pynvml.nvmlDeviceGetMemoryInfo(device)
            self._samples.append(_Sample(time.time(), utilization.gpu, memory.used // 2**20))
