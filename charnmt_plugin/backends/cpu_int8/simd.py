"""A 16-lane float32 SIMD type for Numba, whose auto-vectorizer does not keep tiles in registers.

Loads and stores take a contiguous array and an offset into its flattened elements, and check no bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing import Context
from numba.extending import overload

from charnmt_plugin.backends.cpu_int8.llvm_emitter import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Emitter,
    Lowering,
    VectorType,
    define_lowering,
    has_cpu_feature,
    intrinsic,
)
from charnmt_plugin.search.numba_jit import jit_kernel

LANES = 16
HAS_AVX2 = has_cpu_feature("avx2")

Vector = Any  # A SIMD value, which exists only in compiled code.
FloatVector = VectorType(F32, LANES)
_FLOATS, _INTEGERS = FloatVector.llvm_type, ir.VectorType(I32, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_INTEGER_VECTORS: dict[types.Type, ir.VectorType] = {
    types.int8: ir.VectorType(I8, LANES),
    types.int16: ir.VectorType(I16, LANES),
    types.int32: _INTEGERS,
}
_ROUNDING_BIAS = 1.5 * 2**23  # Adding it rounds a float to an integer, which the low mantissa bits then hold.


@intrinsic
def load(_: Context, array: types.Array, offset: types.Integer) -> Lowering:
    """Load a vector from an array of float32, of float16 bits (uint16), or of signed integers."""

    def emit_ir(emitter: Emitter) -> ir.Value:
        if array.dtype == types.float32:
            return emitter.load_value(0, _FLOATS)
        if array.dtype == types.uint16:
            return emitter.builder.fpext(emitter.load_value(0, _HALVES), _FLOATS)
        return emitter.builder.sitofp(emitter.load_value(0, _INTEGER_VECTORS[array.dtype]), _FLOATS)

    return define_lowering(FloatVector(array, types.intp), emit_ir)


@intrinsic
def store(_: Context, array: types.Array, offset: types.Integer, vector: types.Type) -> Lowering:
    """Store a vector as float32, or rounded to int8 or int16, without saturation."""

    def emit_ir(emitter: Emitter) -> None:
        builder, value = emitter.builder, emitter.get_float_vector(2, LANES)
        if array.dtype != types.float32:
            bits = builder.bitcast(builder.fadd(value, _FLOATS([_ROUNDING_BIAS] * LANES)), _INTEGERS)
            value = builder.trunc(bits, _INTEGER_VECTORS[array.dtype])
        emitter.store_value(0, value)

    return define_lowering(types.void(array, types.intp, vector), emit_ir)


@intrinsic
def store_quad(_: Context, array: types.Array, offset: types.Integer, scalar: types.Type) -> Lowering:
    """Store four copies of `scalar` as float32."""
    return define_lowering(
        types.void(array, types.intp, scalar), lambda emitter: emitter.store_value(0, emitter.get_float_vector(2, 4))
    )


@intrinsic
def prefetch(_: Context, array: types.Array, offset: types.Integer) -> Lowering:
    """Prefetch one cache line into L2. The offset may lie outside the array."""

    def emit_ir(emitter: Emitter) -> None:
        is_write, locality, is_data = I32(0), I32(2), I32(1)
        emitter.call_intrinsic("prefetch.p0", ir.VoidType(), emitter.get_address(0, I8), is_write, locality, is_data)

    return define_lowering(types.void(array, types.intp), emit_ir)


@intrinsic
def broadcast_scalar(_: Context, scalar: types.Type) -> Lowering:
    return define_lowering(FloatVector(scalar), lambda emitter: emitter.get_float_vector(0, LANES))


@intrinsic
def multiply_add(_: Context, left: types.Type, right: types.Type, addend: types.Type) -> Lowering:
    def emit_ir(emitter: Emitter) -> ir.Value:
        operands = (emitter.get_float_vector(index, LANES) for index in range(3))
        return emitter.call_intrinsic(f"fma.v{LANES}f32", _FLOATS, *operands)

    return define_lowering(FloatVector(left, right, addend), emit_ir)


def _define_elementwise(emit_operation: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> Callable[..., Any]:
    def emit_ir(emitter: Emitter) -> ir.Value:
        return emit_operation(emitter.builder, emitter.get_float_vector(0, LANES), emitter.get_float_vector(1, LANES))

    @intrinsic
    def apply_elementwise(_: Context, left: types.Type, right: types.Type) -> Lowering:
        return define_lowering(FloatVector(left, right), emit_ir)

    return apply_elementwise


def _emit_maximum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


maximum = _define_elementwise(_emit_maximum)  # If either operand is NaN, the result is the right one.


def _define_operator(python_operator: Callable[..., object], operation: Callable[..., object]) -> None:
    # Numba requires this signature to equal the lambda's, so it has no annotations.
    @overload(python_operator)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        return (lambda left, right: operation(left, right)) if FloatVector in (left, right) else None


for _operator_name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_operator(getattr(operator, _operator_name), _define_elementwise(getattr(ir.IRBuilder, _instruction)))


def _define_reduction(
    emit_operation: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value], distances: tuple[int, ...]
) -> Callable[..., Any]:
    """Return a function that combines lane i with lane i ^ distance, for each of `distances` in turn.

    If that covers all lanes, the function returns a scalar.
    """
    is_scalar = 2 ** len(distances) == LANES

    def emit_ir(emitter: Emitter) -> ir.Value:
        vector = emitter.values[0]
        for distance in distances:
            swapped = emitter.shuffle_lanes(vector, [lane ^ distance for lane in range(LANES)])
            vector = emit_operation(emitter.builder, vector, swapped)
        return emitter.builder.extract_element(vector, I32(0)) if is_scalar else vector

    @intrinsic
    def reduce_vector(_: Context, vector: types.Type) -> Lowering:
        return define_lowering((types.float32 if is_scalar else FloatVector)(FloatVector), emit_ir)

    return reduce_vector


reduce_sum = _define_reduction(ir.IRBuilder.fadd, (8, 4, 2, 1))
reduce_max = _define_reduction(_emit_maximum, (8, 4, 2, 1))
# These combine the lanes that have the same index within their group of four.
sum_quads = _define_reduction(ir.IRBuilder.fadd, (8, 4))
max_quads = _define_reduction(_emit_maximum, (8, 4))
sum_half_quads = _define_reduction(ir.IRBuilder.fadd, (8, 4, 1))  # Sums indices 0 and 1, and indices 2 and 3.


@intrinsic
def compare_at_least(_: Context, vector: types.Type, threshold: types.Type) -> Lowering:
    """Return a bit mask of the lanes that are at least `threshold`."""

    def emit_ir(emitter: Emitter) -> ir.Value:
        builder = emitter.builder
        lanes = builder.fcmp_ordered(">=", emitter.values[0], emitter.get_float_vector(1, LANES))
        return builder.zext(builder.bitcast(lanes, ir.IntType(LANES)), I64)

    return define_lowering(types.int64(FloatVector, threshold), emit_ir)


@intrinsic
def count_set_bits(_: Context, mask: types.Type) -> Lowering:
    return define_lowering(types.int64(types.int64), lambda emitter: emitter.builder.ctpop(emitter.values[0]))


@intrinsic
def count_trailing_zeros(_: Context, mask: types.Type) -> Lowering:
    return define_lowering(
        types.int64(types.int64), lambda emitter: emitter.builder.cttz(emitter.values[0], ir.IntType(1)(0))
    )


@intrinsic
def _convert_to_power_of_two(_: Context, biased_exponents: types.Type) -> Lowering:
    """Return 2 ** n for each lane n + _ROUNDING_BIAS + 127."""

    def emit_ir(emitter: Emitter) -> ir.Value:
        builder = emitter.builder
        return builder.bitcast(
            builder.shl(builder.bitcast(emitter.values[0], _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS
        )

    return define_lowering(FloatVector(FloatVector), emit_ir)


@jit_kernel
def compute_exp(exponents: Vector) -> Vector:
    """Return e ** exponents, for exponents up to 87. Those below -60 count as -60, which avoids denormals."""
    exponents = maximum(-60.0, exponents)
    biased = multiply_add(exponents, math.log2(math.e), _ROUNDING_BIAS + 127)
    remainder = multiply_add(biased - (_ROUNDING_BIAS + 127), -math.log(2), exponents)
    series = multiply_add(multiply_add(multiply_add(remainder, 1 / 120, 1 / 24), remainder, 1 / 6), remainder, 1 / 2)
    return multiply_add(multiply_add(series, remainder, 1.0), remainder, 1.0) * _convert_to_power_of_two(biased)
