"""The thread-local state of torch that the eager and CUDA backends need."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_inference_device(device: torch.device) -> Iterator[None]:
    """Disable autograd, and make a GPU the current device, on which Triton launches its kernels.

    Inference mode is disabled too, because a backend's buffers and CUDA graphs outlive the caller's mode.
    """
    with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
        yield
