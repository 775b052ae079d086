"""The only dispatch on device, precision and architecture."""

from collections.abc import Iterator, Sequence

from charnmt_plugin.backends.cpu_int8.backend import Int8Backend
from charnmt_plugin.backends.interface import DecodingBackend
from charnmt_plugin.errors import InputError
from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.precision import Precision


def _iterate_backends(device: str) -> Iterator[type[DecodingBackend]]:
    """Yield the backends, fastest first. torch and Triton are imported only when a backend that needs them is next."""
    yield Int8Backend
    import torch

    from charnmt_plugin.backends.cuda.support import has_triton
    from charnmt_plugin.backends.eager import EagerBackend

    if has_triton(torch.device(device)):
        from charnmt_plugin.backends.cuda.backend import CudaGraphBackend

        yield CudaGraphBackend
    yield EagerBackend


def select_backend(configs: Sequence[ModelConfig], device: str, precision: Precision) -> type[DecodingBackend]:
    """Return the fastest backend that supports every model of an ensemble."""
    for backend in _iterate_backends(device):
        if all(backend.is_supported(config, device, precision) for config in configs):
            return backend
    cause = "char_rnn" if any(config.is_recurrent for config in configs) else f"the device {device}"
    raise InputError(
        f"--precision {precision} needs a Transformer on an x86 CPU with AVX2, and does not support {cause}. "
        "Pass --precision auto."
    )
