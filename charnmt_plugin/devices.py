"""Device selection. Selecting the CPU does not import torch."""

import ctypes
import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

from charnmt_plugin.errors import InputError

_CUDA_ERROR_NO_DEVICE = 100


def select_device(name: str | None) -> str:
    """Return the device's full name. The default is the GPU if the machine has one, with no fallback to the CPU."""
    if name == "cpu" or not (name or _may_have_gpu()):
        return "cpu"
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.device_count() else "cpu"))
        if device.type == "cuda":
            validate_gpu(device.index, '--device cpu (device="cpu" in Python)')
        return str(torch.empty(0, device=device).device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {name or 'cuda'}: {str(error).splitlines()[0]}.") from None


def _may_have_gpu() -> bool:
    """Return False only if torch would find no GPU, without the second that importing it takes."""
    if sys.modules.get("torch"):
        return True
    if not ((spec := find_spec("torch")) and spec.origin):
        return False
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if not build["cuda"]:
        return bool(build["hip"])  # A ROCm build counts its GPUs itself.
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    # The driver applies CUDA_VISIBLE_DEVICES. `validate_gpu` explains its other errors.
    return driver.cuInit(0) != _CUDA_ERROR_NO_DEVICE


def validate_gpu(index: int | None, cpu_option: str) -> None:
    """Raise `InputError` if GPU `index` (None: the current one) is visible but this build of torch cannot run it.

    `cpu_option` is the caller's option that selects the CPU.
    """
    import torch

    # `device_count` queries NVML, which also lists the GPUs that `is_available` hides because their driver is too old.
    if (index or 0) >= torch.cuda.device_count():
        return
    build = f"torch {torch.__version__} (CUDA {torch.version.cuda})"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = re.split(r"\.\s|\n", str(error))[0]
        raise InputError(
            f"This machine has a GPU, but {build} cannot initialize it: {cause}. Update the NVIDIA driver, "
            f"install a build of torch for an older CUDA version, or pass {cpu_option}."
        ) from None
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))  # Empty on ROCm.
    # Machine code (sm) runs on later GPUs of its major version, and PTX (compute) on all later GPUs.
    supported = (
        int(target) <= capability and (prefix == "compute" or int(target) // 10 == major) for prefix, target in targets
    )
    if targets and not any(supported):
        raise InputError(
            f"The GPU {torch.cuda.get_device_name(index)} has the architecture sm_{capability}, but {build} supports "
            f"only {', '.join(map('_'.join, targets))}. Install a build of torch for this GPU, or pass {cpu_option}."
        )
