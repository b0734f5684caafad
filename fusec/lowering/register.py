"""A mutable value in a kernel."""

from functools import cache

from xdsl.dialects import memref
from xdsl.dialects.builtin import DenseArrayBase, MemRefType, i32
from xdsl.ir import Attribute, SSAValue

from fusec._private.xdsl import new_op
from fusec.dialects.dtypes import DType
from fusec.dialects.scalar import Scalar, ScalarBuilder, value_type

_NO_SIZES = {"operandSegmentSizes": DenseArrayBase.from_list(i32, [0, 0])}


@cache
def _cell_type(dtype: DType, lanes: int) -> Attribute:
    return MemRefType(value_type(dtype, lanes), [])


class Register:
    """A variable in a `memref.alloca`, which LLVM promotes. It saves loop-carried values."""

    def __init__(self, initial: Scalar) -> None:
        self.dtype: DType = initial.dtype
        self.type = initial.value.type
        cell = new_op(memref.AllocaOp, (), [_cell_type(self.dtype, initial.lanes)], _NO_SIZES)
        self.cell: SSAValue = initial.builder.insert(cell).results[0]
        self.set(initial)

    def get(self, scalars: ScalarBuilder) -> Scalar:
        load = new_op(memref.LoadOp, [self.cell], [self.type])
        return scalars.wrap(scalars.insert(load).results[0], self.dtype)

    def set(self, value: Scalar) -> None:
        value.builder.insert(new_op(memref.StoreOp, [value.value, self.cell], ()))
