"""Records the operations that make the host wait for the device: on a GPU with torch's detector, else by simulation."""

import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from helpers.simulated_cuda import SimulatedGraph, has_data_dependent_result, list_tensors


class _SimulatedDevice(TorchDispatchMode):
    """Treats tensors that are created from host data as host memory, and all other tensors as device memory."""

    def __init__(self, synchronizations):
        super().__init__()
        self.synchronizations = synchronizations
        self._host_storages = {}  # By address. The references keep the addresses unique.

    def mark_as_host(self, tensor):
        self._host_storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def is_on_host(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._host_storages

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        # A scalar on the host is a kernel argument, and needs no copy.
        tensors = [tensor for tensor in list_tensors(args) if tensor.dim() or not self.is_on_host(tensor)]
        locations = {self.is_on_host(tensor) for tensor in tensors}
        if operator is torch.ops.aten.lift_fresh.default or locations == {True}:
            for result in list_tensors(results):
                self.mark_as_host(result)
        elif len(locations) == 2:
            if not (operator is torch.ops.aten.copy_.default and any(args[2:])):  # `non_blocking`
                self.synchronizations.append(f"blocking copy in {operator}")
        elif locations and has_data_dependent_result(operator, args):
            self.synchronizations.append(str(operator))
        return results


class _SimulatedTransfers(TorchFunctionMode):
    """Simulates the transfer methods, which bypass the dispatcher for CPU tensors."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, device = function(*args, **(kwargs or {})), self._device
        if function in (torch.Tensor.cpu, torch.Tensor.tolist) and not device.is_on_host(args[0]):
            device.synchronizations.append(function.__name__)
            return device.mark_as_host(result.clone()) if function is torch.Tensor.cpu else result
        if function is torch.Tensor.to and isinstance(args[-1], torch.device) and device.is_on_host(args[0]):
            return torch.empty(result.shape, dtype=result.dtype).copy_(
                result, (kwargs or {}).get("non_blocking", False)
            )
        return result


def _run_on_device(function):
    """Return `function` without the detection, since it simulates work that never involves the host."""

    def run_function(*args, **kwargs):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return run_function


@contextmanager
def record_synchronizations():
    """Yield a list that, on exit, describes each synchronization in the block."""
    synchronizations = []
    with ExitStack() as stack:
        if torch.cuda.is_available():
            records = stack.enter_context(warnings.catch_warnings(record=True, action="always"))
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        else:
            records, device = [], stack.enter_context(_SimulatedDevice(synchronizations))
            stack.enter_context(_SimulatedTransfers(device))
            for owner, name in ((InterpretedFunction, "run"), (SimulatedGraph, "replay")):
                stack.enter_context(mock.patch.object(owner, name, _run_on_device(getattr(owner, name))))
        yield synchronizations
    synchronizations += [
        f"{record.filename}:{record.lineno}" for record in records if "called a synchronizing" in str(record.message)
    ]
