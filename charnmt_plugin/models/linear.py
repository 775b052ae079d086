"""The linear operator, with mixed precision and with oneDNN's fp32 GEMM, which can be twice as fast as MKL's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from charnmt_plugin.models.packing import ROW_MULTIPLE
from charnmt_plugin.torch_compat import apply_onednn_linear

# MKL does not use AVX-512 on AMD CPUs. With only AVX2, MKL is faster than oneDNN.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_ONEDNN_ROWS = 256


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a linear layer in the dtype of `inputs`. Casting `weight` and `bias` here implements mixed precision."""
    weight, bias = weight.to(inputs.dtype), None if bias is None else bias.to(inputs.dtype)
    # oneDNN compiles a kernel per shape. Only large packed batches, which have few shapes, amortize that.
    is_packed = inputs.dim() == 2 and len(inputs) >= _MIN_ONEDNN_ROWS and not len(inputs) % ROW_MULTIPLE
    if is_packed and inputs.dtype == torch.float32 and inputs.is_cpu and _HAS_ONEDNN:
        return _OneDnnLinear.apply(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return apply_onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs, weight = context.saved_tensors
        output_gradient, inputs = output_gradient.contiguous(), inputs.contiguous()
        # Transposing the left operand copies it, so the smaller matrix is the left operand.
        if output_gradient.shape[1] <= inputs.shape[1]:
            weight_gradient = apply_onednn_linear(output_gradient.T, inputs.T)
        else:
            weight_gradient = apply_onednn_linear(inputs.T, output_gradient.T).T
        bias_gradient = output_gradient.sum(0) if context.needs_input_grad[2] else None
        return apply_onednn_linear(output_gradient, weight.T), weight_gradient, bias_gradient
