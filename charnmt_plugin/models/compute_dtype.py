"""The dtype that a model computes in."""

from functools import cache

import torch

from charnmt_plugin.models.precision import Precision

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def select_compute_dtype(precision: Precision, weight_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype of torch's layers. int8 applies only to the search backend, so here it means `auto`."""
    if weight_dtype != torch.float32 or torch.is_autocast_enabled(device.type):
        return weight_dtype  # fairseq's --fp16 or --amp has chosen the dtype.
    return _DTYPES.get(precision) or (torch.bfloat16 if has_native_bf16(device) else torch.float32)


@cache
def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
