"""The helpers with which SIMD intrinsics emit LLVM IR."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.registry import cpu_target
from numba.core.typing import Signature

intrinsic: Any = extending.intrinsic  # Numba's annotations omit that the first argument is dropped.
Lowering = tuple[Signature, Callable[..., ir.Value | None]]  # An intrinsic's signature and code generator.

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def has_cpu_feature(feature: str) -> bool:
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


class VectorType(types.Type):
    """The Numba type of an LLVM vector."""

    def __init__(self, element: ir.Type, lanes: int) -> None:
        self.llvm_type = ir.VectorType(element, lanes)
        super().__init__(name=f"Vector({self.llvm_type})")


@extending.register_model(VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm_type)


class Emitter:
    """An intrinsic's arguments and IR builder."""

    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> None:
        self._context, self._types, self.values, self.builder = context, signature.args, values, builder

    def get_float_vector(self, argument_index: int, lanes: int) -> ir.Value:
        """Return an argument as a float vector. A scalar is broadcast."""
        value, value_type = self.values[argument_index], self._types[argument_index]
        if isinstance(value_type, VectorType):
            return value
        return self.broadcast_value(self._context.cast(self.builder, value, value_type, types.float32), lanes)

    def get_address(self, argument_index: int, pointee: ir.Type, offset: ir.Value | None = None) -> ir.Value:
        """Return a pointer into the array at `argument_index`. By default, the next argument is the offset."""
        array = self._context.make_array(self._types[argument_index])(
            self._context, self.builder, self.values[argument_index]
        )
        address = self.builder.gep(array.data, [offset or self.values[argument_index + 1]])
        return self.builder.bitcast(address, pointee.as_pointer())

    def load_value(self, argument_index: int, pointee: ir.Type, offset: ir.Value | None = None) -> ir.Value:
        return self.builder.load(self.get_address(argument_index, pointee, offset), align=1, typ=pointee)

    def store_value(self, argument_index: int, value: ir.Value) -> None:
        self.builder.store(value, self.get_address(argument_index, value.type), align=1)

    def broadcast_value(self, scalar: ir.Value, lanes: int) -> ir.Value:
        single = self.builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
        return self.shuffle_lanes(single, [0] * lanes)

    def shuffle_lanes(self, vector: ir.Value, lanes: Sequence[int], second_vector: ir.Value | None = None) -> ir.Value:
        indices = ir.VectorType(I32, len(lanes))([I32(lane) for lane in lanes])
        return self.builder.shuffle_vector(vector, second_vector or vector, indices)

    def split_vector(self, vector: ir.Value, lanes: int) -> list[ir.Value]:
        starts = range(0, vector.type.count, lanes)
        return [self.shuffle_lanes(vector, range(start, start + lanes)) for start in starts]

    def concatenate_vectors(self, vectors: Sequence[ir.Value]) -> ir.Value:
        """Concatenate a power of two of vectors."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.shuffle_lanes(left, range(2 * left.type.count), right) for left, right in pairs]
        return vectors[0]

    def call_intrinsic(
        self, name: str, return_type: ir.Type, *arguments: ir.Value, fastmath: tuple[str, ...] = ()
    ) -> ir.Value:
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, f"llvm.{name}")
        return self.builder.call(function, arguments, fastmath=fastmath)


def define_lowering(signature: Signature, emit_ir: Callable[[Emitter], ir.Value | None]) -> Lowering:
    return signature, lambda *arguments: emit_ir(Emitter(*arguments))
