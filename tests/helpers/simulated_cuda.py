"""Test doubles that run the CUDA code on the CPU, together with Triton's interpreter.

As on a GPU, a capture records kernel launches with their addresses and scalar arguments, and has no side effects.
A replay runs those launches and none of the captured function's Python code.
"""

import weakref
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from charnmt_plugin import torch_compat
from charnmt_plugin.backends.cuda import add_norm, backend, support
from charnmt_plugin.training import cuda_graphs

_POISON_BYTE = 0xFF  # NaN in every floating-point dtype, and -1 in every signed integer dtype.


class HostSynchronizationError(RuntimeError):
    """The captured function transfers data between the host and the device."""


class StaleBufferError(RuntimeError):
    """A replay accesses memory that was freed or reallocated after the capture."""


class _TensorAddress:
    """A tensor as a graph refers to it: an address and a layout, which do not keep the memory allocated."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self._storage_reference, self._address = weakref.ref(storage), storage.data_ptr()
        self._dtype, self._layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def get_tensor(self):
        storage = self._storage_reference()
        if storage is None or storage.data_ptr() != self._address:
            raise StaleBufferError(f"The graph uses a freed tensor of shape {tuple(self._layout[1])}.")
        # The alias does not own the memory, which reference cycles in Triton's interpreter would keep allocated.
        alias = torch._C._construct_storage_from_data_pointer(self._address, storage.device, storage.nbytes())
        return torch.empty(0, dtype=self._dtype).set_(alias, *self._layout)


class SimulatedGraph:
    def __init__(self, memory_pool):
        self._launches = []
        self._memory_pool, self._pool_offset = memory_pool, len(memory_pool)

    def record_launch(self, function, args, kwargs, outputs=()):
        """Record a call of `function`. A replay copies its results to `outputs`, which the memory pool owns."""
        self._memory_pool += [output.untyped_storage() for output in outputs]
        self._launches.append((function, tree_map_only(torch.Tensor, _TensorAddress, (args, kwargs, outputs))))

    def poison_memory(self):
        """Overwrite the allocations of this graph and of the pool's later graphs, which can share its memory."""
        for storage in self._memory_pool[self._pool_offset :]:
            storage.fill_(_POISON_BYTE)

    @torch.no_grad()
    def replay(self):
        self.poison_memory()
        for function, addresses in self._launches:
            args, kwargs, outputs = tree_map_only(_TensorAddress, _TensorAddress.get_tensor, addresses)
            results = function(*args, **kwargs)
            if outputs:
                for output, result in zip(outputs, list_tensors(results), strict=True):
                    output.copy_(result)


class _CaptureMode(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if has_data_dependent_result(operator, args) or operator is torch.ops.aten.lift_fresh.default:  # Host data.
            _reject_synchronization(operator)
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            self._graph.record_launch(operator, args, kwargs)
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        results = operator(*args, **kwargs)  # Allocates the outputs. Their values are poisoned after the capture.
        input_addresses = {tensor.untyped_storage().data_ptr() for tensor in list_tensors((args, kwargs))}
        outputs = list_tensors(results)
        is_view = all(output.untyped_storage().data_ptr() in input_addresses for output in outputs)
        if not is_view:
            self._graph.record_launch(operator, args, kwargs, outputs)
        return results


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def has_data_dependent_result(operator, args):
    """Return whether the host must read device memory to return the operator's result."""
    if operator is torch.ops.aten.index.Tensor:  # Only a boolean index makes the output shape depend on the data.
        return any(index.dtype == torch.bool for index in list_tensors(args[1]))
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _reject_synchronization(operation, *args, **kwargs):
    raise HostSynchronizationError(f"{operation} synchronizes with the host during graph capture.")


class SimulatedGraphCapturer:
    """A test double for `CudaGraphCapturer`."""

    def __init__(self, device):
        self._memory_pool = []

    def warm_up(self, function):
        return function()

    def capture_graph(self, function):
        graph, run_kernel = SimulatedGraph(self._memory_pool), InterpretedFunction.run

        def record_kernel(kernel, *args, **kwargs):
            graph.record_launch(partial(run_kernel, kernel), args, kwargs)

        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(mock.patch.object(InterpretedFunction, "run", record_kernel))
            # For CPU tensors, these functions bypass the dispatcher.
            for name in ("cpu", "numpy", "tolist"):
                stack.enter_context(mock.patch.object(torch.Tensor, name, partial(_reject_synchronization, name)))
            synchronize = partial(_reject_synchronization, "synchronize")
            stack.enter_context(mock.patch.object(torch.cuda, "synchronize", synchronize))
            stack.enter_context(_CaptureMode(graph))
            result = function()
        graph.poison_memory()
        return graph, result


def apply_masked_attention(queries, keys, values, query_offsets, key_offsets, max_length, dropout_rate, is_causal):
    """A test double for `apply_varlen_flash_attention` that supports fp32 and the CPU, and can be captured."""

    def locate_rows(row_count, offsets):
        rows = torch.arange(row_count, device=offsets.device)
        sequence_indices = (rows[:, None] >= offsets[1:]).sum(1)
        return sequence_indices, rows - offsets[sequence_indices]

    query_sequences, query_positions = locate_rows(len(queries), query_offsets)
    key_sequences, key_positions = locate_rows(len(keys), key_offsets)
    mask = (query_sequences[:, None] == key_sequences) & (key_positions < max_length)
    if is_causal:
        mask = mask & (key_positions <= query_positions[:, None])
    heads_first = (tensor.transpose(0, 1) for tensor in (queries, keys, values))
    return functional.scaled_dot_product_attention(*heads_first, mask, dropout_rate).transpose(0, 1)


def enable_fp32_varlen_attention(set_attribute=setattr):
    """Let the fused layers run in fp32, so that tests can use tight tolerances."""
    set_attribute(torch_compat, "apply_varlen_flash_attention", apply_masked_attention)
    set_attribute(support, "_FLASH_ATTENTION_DTYPES", (torch.float32,))
    set_attribute(torch.backends.cuda, "is_flash_attention_available", lambda: True)


def simulate_cuda(set_attribute=setattr):
    """Select the CUDA graph backend and the graphed training step on the CPU."""
    set_attribute(support, "has_triton", lambda device: True)
    for module in (backend, cuda_graphs):
        set_attribute(module, "CudaGraphCapturer", SimulatedGraphCapturer)
    set_attribute(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=2**30))
    set_attribute(add_norm, "_TILE_SIZE", 2**15)  # The interpreter's cost is per program, not per element.
