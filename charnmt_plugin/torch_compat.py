"""Every private torch API that charnmt calls. None has a public replacement in both torch 2.11 and 2.16."""

import torch
from torch import Tensor

# One kernel launch for a whole list of tensors.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
fused_adamw_ = torch._fused_adamw_
unflatten_dense_tensors = torch._utils._unflatten_dense_tensors


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def apply_linear_relu(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `relu(linear(inputs, weight, bias))` from one GEMM. It has no derivative."""
    return torch._addmm_activation(bias, inputs, weight.T)


def compute_relu_gradient(output_gradient: Tensor, outputs: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward(output_gradient, outputs, 0)


def apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `linear(inputs, weight, bias)` from oneDNN's GEMM. It has no derivative."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def apply_varlen_flash_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_length: int,
    dropout_rate: float,
    is_causal: bool,
) -> Tensor:
    """Attend within each sequence of [rows, num_heads, head_dim] tensors. The public `varlen_attn` has no dropout."""
    sequences = query_offsets, key_offsets, max_length, max_length
    flash_attention = torch.ops.aten._flash_attention_forward.default
    return flash_attention(queries, keys, values, *sequences, dropout_rate, is_causal, False)[0]
