"""The Transformer's layers in training: FlashAttention on packed rows, and a CUDA graph per batch shape.

A graph has static shapes, so padding sequences extend each batch to a bucket's shape. The loss does not read them, so
they contribute nothing to any gradient.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from charnmt_plugin import torch_compat
from charnmt_plugin.backends.cuda.fused_layers import VarlenAttention, run_layers
from charnmt_plugin.backends.cuda.graph_capture import CudaGraphCapturer, next_power_of_two
from charnmt_plugin.backends.cuda.triton_setup import configure_triton
from charnmt_plugin.models.packing import copy_to_device
from charnmt_plugin.models.seq2seq import Seq2SeqModel

_MAX_GRAPHED_ELEMENTS = 2**23  # Rows × embed_dim. A larger batch saturates the GPU without a graph.
_MIN_BATCH_SIZE, _MIN_MAX_LENGTH = 64, 256  # A bucket's minimum shape. Each new shape costs a graph capture.


class BucketShape(NamedTuple):
    source_rows: int
    target_rows: int
    batch_size: int
    max_length: int


def pad_to_bucket(lengths: np.ndarray) -> tuple[BucketShape, np.ndarray]:
    """Return the bucket for the [2, batch_size] source and target `lengths`, and the padded batch's sequence offsets.

    The offsets are [2, bucket's batch_size + 1]: each sequence's first row, then the row count.
    """
    ends, batch_size = lengths.cumsum(1), lengths.shape[1]
    row_multiple = int(np.clip(next_power_of_two(int(ends.max())) // 8, 512, 2048))
    # There are enough padding sequences that none is longer than _MIN_MAX_LENGTH.
    padded_batch_size = max(next_power_of_two(batch_size + row_multiple // 128), _MIN_BATCH_SIZE)
    padding_count, token_counts = padded_batch_size - batch_size, ends[:, -1:]
    row_counts = -(-(token_counts + padding_count) // row_multiple) * row_multiple
    padding_ends = token_counts + (row_counts - token_counts) * np.arange(1, padding_count + 1) // padding_count
    max_length = max(next_power_of_two(int(lengths.max())), _MIN_MAX_LENGTH)
    offsets = np.hstack([np.zeros_like(token_counts), ends, padding_ends]).astype(np.int32)
    return BucketShape(int(row_counts[0, 0]), int(row_counts[1, 0]), padded_batch_size, max_length), offsets


class _LayerStacks(nn.Module):
    """The encoder and decoder layers, without the embeddings and the output projection."""

    def __init__(self, model: Seq2SeqModel) -> None:
        super().__init__()
        # A tuple does not register its modules, so the embeddings are not among this module's parameters.
        self._stacks = model.encoder, model.decoder
        self.blocks = nn.ModuleList(block for stack in self._stacks for block in (stack.layers, stack.layer_norm))

    def forward(self, source: Tensor, target: Tensor, offsets: Tensor, max_length: int) -> Tensor:
        (encoder, decoder), (source_offsets, target_offsets) = self._stacks, offsets
        memory = run_layers(encoder, source, VarlenAttention(source_offsets, source_offsets, max_length))
        attend_self = VarlenAttention(target_offsets, target_offsets, max_length, is_causal=True)
        attend_source = VarlenAttention(target_offsets, source_offsets, max_length, memory=memory)
        return run_layers(decoder, target, attend_self, attend_source)


class GraphedForward:
    """Replaces a Transformer's forward pass in training."""

    def __init__(self, model: Seq2SeqModel) -> None:
        configure_triton()
        self._model = model
        self._layers = _LayerStacks(model)
        self._parameters = list(self._layers.parameters())
        self._graph_cache: _GraphCache | None = None
        # A weak reference to the execution whose activations the graphs hold until its backward pass.
        self._pending_backward: Callable[[], _GraphExecution | None] = lambda: None

    def __deepcopy__(self, memo: dict[int, object]) -> "GraphedForward":
        """Copy the model without its graphs, which cannot be copied. --store-ema does this after the first update."""
        return GraphedForward(copy.deepcopy(self._model, memo))

    def __call__(self, source: Tensor, prev_output_tokens: Tensor) -> Tensor:
        """Return the same logits as the model's `forward`."""
        model, dtype = self._model, self._model.compute_dtype
        source_embeddings, source_layout = model.encoder.embed_batch(source, dtype)
        target_embeddings, target_layout = model.decoder.embed_batch(prev_output_tokens)
        shape, offsets = pad_to_bucket(np.stack([source_layout.host_lengths, target_layout.host_lengths]))
        embeddings = [
            functional.pad(tensor.to(dtype), (0, 0, 0, row_count - len(tensor)))
            for tensor, row_count in ((source_embeddings, shape.source_rows), (target_embeddings, shape.target_rows))
        ]
        is_large = max(tensor.numel() for tensor in embeddings) > _MAX_GRAPHED_ELEMENTS
        if is_large or self._pending_backward() or not all(parameter.requires_grad for parameter in self._parameters):
            hidden_states = self._layers(*embeddings, copy_to_device(offsets, model.device), shape.max_length)
        else:
            hidden_states = self._run_graphs(embeddings, shape, offsets)
        return target_layout.pad_rows(model.decoder.project_output(hidden_states), prev_output_tokens.shape[1])

    def _run_graphs(self, embeddings: list[Tensor], shape: BucketShape, offsets: np.ndarray) -> Tensor:
        if self._graph_cache is None or not self._graph_cache.can_fit(shape):
            # Capturing the largest shape first limits the shared memory pool to what one batch needs.
            row_counts = np.maximum(shape[:2], self._graph_cache.row_counts if self._graph_cache else 0).tolist()
            self._graph_cache = None
            torch.cuda.empty_cache()
            self._graph_cache = _GraphCache(self._layers, embeddings, row_counts)
        # If the capture runs out of memory, fairseq continues training, and the cache must not be reused.
        graph_cache, self._graph_cache = self._graph_cache, None
        execution = _GraphExecution(graph_cache, shape, offsets)
        self._graph_cache, self._pending_backward = graph_cache, weakref.ref(execution)
        execution.launch_forward(embeddings)  # The per-parameter overhead of `apply` then overlaps with the kernels.
        return _GraphedLayersFunction.apply(execution, *embeddings, *self._parameters)


class _CapturedGraphs(NamedTuple):
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    offsets: Tensor


class _GraphCache:
    """The graphs of each bucket, and the static buffers that they share."""

    def __init__(self, layers: _LayerStacks, embeddings: list[Tensor], row_counts: list[int]) -> None:
        self._layers, self.row_counts = layers, row_counts
        self.inputs = [
            tensor.new_zeros(row_count, tensor.shape[1])
            for tensor, row_count in zip(embeddings, row_counts, strict=True)
        ]
        source, target = self.inputs
        self.output = torch.zeros_like(target)  # The backward pass reuses `inputs` and `output` for their gradients.
        self.parameters = list(layers.parameters())
        self.weights = [torch.zeros_like(parameter, dtype=source.dtype) for parameter in self.parameters]
        self.gradients = source.new_empty(sum(weight.numel() for weight in self.weights))
        self._capturer = CudaGraphCapturer(source.device)
        self._graphs: dict[BucketShape, _CapturedGraphs] = {}

    def can_fit(self, shape: BucketShape) -> bool:
        return shape.source_rows <= self.row_counts[0] and shape.target_rows <= self.row_counts[1]

    def slice_buffers(self, shape: BucketShape) -> tuple[list[Tensor], Tensor]:
        """Return the rows of the input buffers and of the output buffer that the bucket `shape` uses."""
        source, target = self.inputs
        return [source[: shape.source_rows], target[: shape.target_rows]], self.output[: shape.target_rows]

    def get_graphs(self, shape: BucketShape, offsets: np.ndarray) -> _CapturedGraphs:
        """Return the graphs of the bucket `shape`, and capture them on first use."""
        if shape not in self._graphs:
            self._graphs[shape] = self._capture_graphs(shape, torch.from_numpy(offsets).to(self.output.device))
        return self._graphs[shape]

    def _capture_graphs(self, shape: BucketShape, offsets: Tensor) -> _CapturedGraphs:
        inputs, output = self.slice_buffers(shape)
        names = [name for name, _ in self._layers.named_parameters()]

        def run_forward() -> tuple[Tensor, list[Tensor]]:
            # `data` has its own version counter, so autograd allows later writes to the buffers.
            source, target, *weights = leaves = [tensor.data.requires_grad_() for tensor in (*inputs, *self.weights)]
            arguments = source, target, offsets, shape.max_length
            hidden_states = torch.func.functional_call(self._layers, dict(zip(names, weights, strict=True)), arguments)
            output.copy_(hidden_states.detach())
            return hidden_states, leaves

        def run_backward(hidden_states: Tensor, leaves: list[Tensor]) -> None:
            gradients = torch.autograd.grad(hidden_states, leaves, output)
            torch_compat.foreach_copy_(inputs, gradients[:2])
            torch.cat([gradient.flatten() for gradient in gradients[2:]], out=self.gradients)

        if not self._graphs:
            self._capturer.warm_up(lambda: run_backward(*run_forward()))
            torch.cuda.empty_cache()
        forward_graph, result = self._capturer.capture_graph(run_forward)
        backward_graph, _ = self._capturer.capture_graph(lambda: run_backward(*result))
        return _CapturedGraphs(forward_graph, backward_graph, offsets)


class _GraphExecution:
    """One batch's forward and backward replay."""

    def __init__(self, graph_cache: _GraphCache, shape: BucketShape, offsets: np.ndarray) -> None:
        self._graph_cache, self._captured = graph_cache, graph_cache.get_graphs(shape, offsets)
        self._captured.offsets.copy_(copy_to_device(offsets, graph_cache.output.device))
        self._inputs, self._output = graph_cache.slice_buffers(shape)

    @torch.no_grad()
    def launch_forward(self, embeddings: list[Tensor]) -> None:
        torch_compat.foreach_copy_(self._inputs, embeddings)
        torch_compat.foreach_copy_(self._graph_cache.weights, list(self._graph_cache.parameters))
        self._captured.forward.replay()

    def copy_output(self) -> Tensor:
        return self._output.clone()

    def compute_gradients(self, gradient: Tensor) -> list[Tensor]:
        """Return the gradients of the two inputs and of the parameters, from the output's `gradient`."""
        self._output.copy_(gradient)
        self._captured.backward.replay()
        parameters = self._graph_cache.parameters
        flat_gradients = self._graph_cache.gradients.to(parameters[0].dtype, copy=True)
        input_gradients = [tensor.clone() for tensor in self._inputs]
        return [*input_gradients, *torch_compat.unflatten_dense_tensors(flat_gradients, parameters)]


class _GraphedLayersFunction(torch.autograd.Function):
    """Takes the inputs and the parameters, so that gradient accumulation and all-reduce work as in eager mode."""

    @staticmethod
    def forward(context: Any, execution: _GraphExecution, *_: Tensor) -> Tensor:
        context.execution = execution
        return execution.copy_output()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        execution, context.execution = context.execution, None
        if execution is None:
            raise RuntimeError("A CUDA graph supports one backward pass per forward pass. Pass --precision fp32.")
        return None, *execution.compute_gradients(gradient)
