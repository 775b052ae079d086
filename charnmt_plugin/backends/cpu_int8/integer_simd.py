"""The integer SIMD instructions of the GEMM and of attention, as Numba intrinsics. Offsets are as in `simd.py`."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing import Context

from charnmt_plugin.backends.cpu_int8.llvm_emitter import (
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
from charnmt_plugin.backends.cpu_int8.simd import FloatVector

HAS_VNNI = has_cpu_feature("avx512vnni")
TILE_ROWS, PANEL_SIZE = 4, 64 if HAS_VNNI else 16  # A tile's partial sums take half of the registers.
BLOCK_SIZE = 64  # Input features per partial sum.
WEIGHT_ZERO_POINT = 128 if HAS_VNNI else 64  # AVX2 adds pairs of products in saturating int16.
CHUNK_SIZE = 128  # The int16 elements that attention holds in registers.

_Chunk = VectorType(I16, CHUNK_SIZE)
_BYTES, _WORDS, _DOUBLE_WORDS = ir.VectorType(I8, 32), ir.VectorType(I16, 16), ir.VectorType(I32, 8)


def _emit_pair_products(emitter: Emitter, left: ir.Value, right: ir.Value) -> ir.Value:
    """Multiply 16 int16, and add adjacent products into 8 int32."""
    return emitter.call_intrinsic("x86.avx2.pmadd.wd", _DOUBLE_WORDS, left, right)


@intrinsic
def compute_zero_point_correction(_: Context, inputs: types.Array, offset: types.Integer) -> Lowering:
    """Return the initial lane of a partial sum that cancels WEIGHT_ZERO_POINT × a block of int8 `inputs`."""

    def emit_ir(emitter: Emitter) -> ir.Value:
        builder, lanes = emitter.builder, 1 if HAS_VNNI else 2
        halves = emitter.split_vector(emitter.load_value(0, ir.VectorType(I8, BLOCK_SIZE)), 32)
        sums = builder.add(
            *(emitter.call_intrinsic("x86.avx2.pmadd.ub.sw", _WORDS, _BYTES([1] * 32), half) for half in halves)
        )
        while sums.type.count > lanes:
            sums = builder.add(*emitter.split_vector(sums, sums.type.count // 2))
        lane_type = ir.VectorType(ir.IntType(32 // lanes), lanes)
        return builder.bitcast(builder.mul(builder.sext(sums, lane_type), lane_type([-WEIGHT_ZERO_POINT] * lanes)), I32)

    return define_lowering(types.int32(inputs, types.intp), emit_ir)


def _emit_dot_accumulate(emitter: Emitter, sums: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
    """Add to each lane the products of its four uint8 weights and its four int8 inputs.

    Without VNNI, a lane is two int16 sums: of the first two products, and of the last two.
    """
    if HAS_VNNI:
        return emitter.call_intrinsic("x86.avx512.vpdpbusd.512", sums.type, sums, weights, inputs)
    builder = emitter.builder
    operands = builder.bitcast(weights, _BYTES), builder.bitcast(inputs, _BYTES)
    words = builder.add(
        builder.bitcast(sums, _WORDS), emitter.call_intrinsic("x86.avx2.pmadd.ub.sw", _WORDS, *operands)
    )
    # The empty assembly keeps LLVM from reassociating the additions, which would spill registers.
    return builder.asm(ir.FunctionType(sums.type, [_WORDS]), "", "=x,0", [words], side_effect=True)


def _define_block_product(row_count: int) -> Callable[..., Any]:
    """Return a function that adds [row_count, BLOCK_SIZE] inputs × [BLOCK_SIZE, PANEL_SIZE] weights to an int32 tile.

    `corrections` has a `compute_zero_point_correction` for each block of `inputs`, whose rows have `dim` elements.
    """
    register = ir.VectorType(I32, 16 if HAS_VNNI else 8)
    register_columns = range(0, PANEL_SIZE, register.count)

    def emit_ir(emitter: Emitter) -> None:
        builder, (_, tile_offset, _, input_offset, dim, _, _, weight_offset) = emitter.builder, emitter.values
        starts = [builder.add(input_offset, builder.mul(dim, I64(row))) for row in range(row_count)]
        corrections = (emitter.load_value(5, I32, builder.udiv(start, I64(BLOCK_SIZE))) for start in starts)
        sums = [[emitter.broadcast_value(value, register.count)] * len(register_columns) for value in corrections]
        for feature in range(0, BLOCK_SIZE, 4):
            offsets = (
                builder.add(weight_offset, I64(feature * PANEL_SIZE + 4 * column)) for column in register_columns
            )
            weights = [emitter.load_value(6, register, offset) for offset in offsets]
            for row, start in enumerate(starts):
                inputs = emitter.broadcast_value(
                    emitter.load_value(2, I32, builder.add(start, I64(feature))), register.count
                )
                sums[row] = [
                    _emit_dot_accumulate(emitter, *pair, inputs) for pair in zip(sums[row], weights, strict=True)
                ]
        totals = [part for row_sums in sums for part in row_sums]
        if not HAS_VNNI:
            totals = [_emit_pair_products(emitter, builder.bitcast(part, _WORDS), _WORDS([1] * 16)) for part in totals]
        tile = emitter.concatenate_vectors(totals)
        emitter.store_value(0, builder.add(emitter.load_value(0, tile.type, tile_offset), tile))

    @intrinsic
    def add_block_product(
        _: Context,
        tile: types.Array,
        tile_offset: types.Integer,
        inputs: types.Array,
        input_offset: types.Integer,
        dim: types.Integer,
        corrections: types.Array,
        weights: types.Array,
        weight_offset: types.Integer,
    ) -> Lowering:
        index = types.intp
        return define_lowering(types.void(tile, index, inputs, index, index, corrections, weights, index), emit_ir)

    return add_block_product


add_row_product, add_tile_product = _define_block_product(1), _define_block_product(TILE_ROWS)


@intrinsic
def create_zero_chunk(_: Context) -> Lowering:
    return define_lowering(_Chunk(), lambda emitter: _Chunk.llvm_type(None))


@intrinsic
def load_chunk(_: Context, array: types.Array, offset: types.Integer) -> Lowering:
    return define_lowering(_Chunk(array, types.intp), lambda emitter: emitter.load_value(0, _Chunk.llvm_type))


@intrinsic
def store_chunk(_: Context, array: types.Array, offset: types.Integer, vector: types.Type) -> Lowering:
    return define_lowering(
        types.void(array, types.intp, vector), lambda emitter: emitter.store_value(0, emitter.values[2])
    )


@intrinsic
def dot_four_keys(
    _: Context, query: types.Type, keys: types.Array, column: types.Integer, offsets: types.Array, index: types.Integer
) -> Lowering:
    """Return the [4 keys, 4 heads] dot products of a query chunk with the chunks at `offsets[index:][:4] + column`.

    A chunk's layout is [16, 4 heads, 2].
    """

    def emit_ir(emitter: Emitter) -> ir.Value:
        builder, query_parts, sums = emitter.builder, emitter.split_vector(emitter.values[0], 16), []
        for key_index in range(4):
            offset = emitter.load_value(3, I64, builder.add(emitter.values[4], I64(key_index)))
            key = emitter.load_value(1, _Chunk.llvm_type, builder.add(offset, emitter.values[2]))
            pairs = zip(query_parts, emitter.split_vector(key, 16), strict=True)
            sums.append(reduce(builder.add, (_emit_pair_products(emitter, *pair) for pair in pairs)))
        quads = emitter.concatenate_vectors(sums)  # [4 keys, 2, 4 heads]
        halves = ([lane for lane in range(32) if lane // 4 % 2 == half] for half in range(2))
        totals = builder.add(*(emitter.shuffle_lanes(quads, lanes) for lanes in halves))
        return builder.sitofp(totals, FloatVector.llvm_type)

    return define_lowering(FloatVector(_Chunk, keys, types.intp, offsets, types.intp), emit_ir)


@intrinsic
def add_weighted_chunk(
    _: Context, sums: types.Type, chunk: types.Type, weights: types.Array, offset: types.Integer
) -> Lowering:
    """Return `sums` + `chunk` × each head's weight / 2 ** 15, with saturation. A chunk's layout is [32, 4 heads]."""

    def emit_ir(emitter: Emitter) -> ir.Value:
        factors = emitter.builder.bitcast(emitter.broadcast_value(emitter.load_value(2, I64), 4), _WORDS)
        products = [
            emitter.call_intrinsic("x86.avx2.pmul.hr.sw", _WORDS, factors, part)
            for part in emitter.split_vector(emitter.values[1], 16)
        ]
        operands = emitter.values[0], emitter.concatenate_vectors(products)
        return emitter.call_intrinsic(f"sadd.sat.v{CHUNK_SIZE}i16", _Chunk.llvm_type, *operands)

    return define_lowering(_Chunk(_Chunk, _Chunk, weights, types.intp), emit_ir)
