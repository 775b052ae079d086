"""CUDA graph capture: kernel launches are recorded once, on fixed addresses, and then replayed in one call."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from charnmt_plugin import torch_compat

_CAPTURE_LOCK = threading.Lock()


def next_power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream that all captures share, because the allocator does not reuse memory across streams."""
    return torch.cuda.Stream(device)


class CudaGraphCapturer:
    """Captures graphs in one memory pool, so a replay can overwrite the outputs of the other graphs."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _get_capture_stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up[T](self, function: Callable[[], T]) -> T:
        """Run `function` eagerly on the capture stream, so that lazy library initialization precedes graph capture."""
        with self._use_capture_stream():
            return function()

    def capture_graph[T](self, function: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """Return the graph of `function` and its result, whose tensors are uninitialized until the first replay.

        Unlike `torch.cuda.graph`, this neither synchronizes the device nor empties the allocator's cache.
        """
        graph = torch.cuda.CUDAGraph()
        with self._use_capture_stream():
            # cuBLAS then allocates its workspace in the graph's memory pool, where nothing else can free it.
            torch_compat.clear_cublas_workspaces()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # A data loader may use CUDA.
            try:
                return graph, function()
            finally:
                graph.capture_end()
                torch_compat.clear_cublas_workspaces()

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        with _CAPTURE_LOCK:
            current_stream, was_gc_enabled = torch.cuda.current_stream(self._stream.device), gc.isenabled()
            self._stream.wait_stream(current_stream)
            gc.disable()  # Destroying an old graph would invalidate the capture.
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                current_stream.wait_stream(self._stream)
                if was_gc_enabled:
                    gc.enable()
