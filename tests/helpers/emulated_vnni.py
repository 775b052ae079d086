"""Runs the GEMM's AVX-512 VNNI variant on any CPU, with portable LLVM IR in place of `vpdpbusd`. Prints its errors."""

from llvmlite import ir

from charnmt_plugin.backends.cpu_int8 import llvm_emitter
from charnmt_plugin.backends.cpu_int8.llvm_emitter import I8, I32, Emitter


def call_emulated_intrinsic(emitter, name, return_type, *arguments, call_intrinsic=Emitter.call_intrinsic):
    if "vpdpbusd" not in name:
        return call_intrinsic(emitter, name, return_type, *arguments)
    builder, (sums, unsigned, signed) = emitter.builder, arguments
    bytes_type, wide_type = ir.VectorType(I8, 64), ir.VectorType(I32, 64)
    products = builder.mul(
        builder.zext(builder.bitcast(unsigned, bytes_type), wide_type),
        builder.sext(builder.bitcast(signed, bytes_type), wide_type),
    )
    for byte_index in range(4):
        sums = builder.add(sums, emitter.shuffle_lanes(products, range(byte_index, 64, 4)))
    return sums


Emitter.call_intrinsic = call_emulated_intrinsic
llvm_emitter.has_cpu_feature = lambda feature: True

from helpers.int8_gemm import compute_gemm_error, make_gemm_operands  # noqa: E402

print(*(compute_gemm_error(*make_gemm_operands(kind, 103, 192, 128, seed=0)) for kind in ("normal", "aligned")))
