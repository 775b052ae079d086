"""A script that compiles each branch of the Triton kernels for sm_90 without a GPU, and prints each kernel's name.

Run it without TRITON_INTERPRET.
"""

from types import SimpleNamespace
from unittest.mock import Mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from charnmt_plugin.backends.cuda.add_norm import add_and_normalize
from charnmt_plugin.backends.cuda.attention import attend_prefix, attend_source, extend_slot_table
from charnmt_plugin.backends.cuda.candidates import select_candidates
from charnmt_plugin.backends.cuda.triton_setup import configure_triton


def replace_launch_with_compilation():
    run_kernel = JITFunction.run

    def compile_kernel(kernel, *args, warmup, **kwargs):
        assert run_kernel(kernel, *args, warmup=True, **kwargs).asm["cubin"]
        print(kernel.__name__)

    JITFunction.run = compile_kernel
    stub_driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device=0: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    driver.set_active(stub_driver)
    torch.cuda.Event = Mock


def launch_kernels(embed_dim=64, num_heads=2, row_count=16, dtype=torch.bfloat16):
    inputs = torch.zeros(row_count, embed_dim, dtype=dtype, requires_grad=True)
    for pre_norm, dropout_rate, weight_dtype in ((False, 0.1, dtype), (True, 0.0, torch.float32)):
        norm = torch.nn.LayerNorm(embed_dim, dtype=weight_dtype)
        outputs = add_and_normalize(inputs, inputs, norm.bias, norm, dropout_rate, pre_norm=pre_norm)
        sum(outputs).sum().backward()
    indices, slot_table = torch.zeros(row_count, dtype=torch.int32), torch.zeros(32, 256, dtype=torch.int32)
    kv_cache = torch.zeros(10, 2 * embed_dim, dtype=dtype)
    extend_slot_table(slot_table, indices, indices, indices, indices)
    attend_source(inputs.detach(), num_heads, kv_cache, indices, indices)
    attend_prefix(inputs.detach().repeat(1, 3), num_heads, kv_cache, slot_table, indices, indices)
    select_candidates(torch.zeros(row_count, 371, dtype=dtype), torch.zeros(371), 5)


if __name__ == "__main__":
    replace_launch_with_compilation()
    configure_triton()
    launch_kernels()
