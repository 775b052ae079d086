"""Checks for what the CUDA code supports. Unlike the kernels' modules, this one does not import Triton."""

import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from charnmt_plugin.models.config import ModelConfig
from charnmt_plugin.models.seq2seq import Seq2SeqModel

_MIN_CAPABILITY = 8, 0  # Ampere
_FLASH_ATTENTION_DTYPES = torch.float16, torch.bfloat16


@cache
def has_triton(device: torch.device) -> bool:
    """Return whether Triton can run on `device`. To build its launcher, it needs a C compiler and Python.h."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _MIN_CAPABILITY:
        return False
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    has_headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file()
    return find_spec("triton") is not None and has_compiler and has_headers


def supports_triton_kernels(config: ModelConfig, device: torch.device) -> bool:
    return not config.is_recurrent and has_triton(device)


def supports_varlen_layers(model: Seq2SeqModel) -> bool:
    """Return whether whole sentences can run on the fused layers, with FlashAttention on packed rows."""
    if not supports_triton_kernels(model.config, model.device) or model.compute_dtype not in _FLASH_ATTENTION_DTYPES:
        return False
    head_dims = (stack.embed_dim // stack.num_heads for stack in (model.config.encoder, model.config.decoder))
    return torch.backends.cuda.is_flash_attention_available() and all(dim % 8 == 0 and dim <= 128 for dim in head_dims)
