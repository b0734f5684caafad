"""A mutable value in a kernel."""

from xdsl.dialects import memref
from xdsl.dialects.builtin import DenseArrayBase, MemRefType, i32
from xdsl.ir import SSAValue

from fusec.dialects.dtypes import DType
from fusec.dialects.scalar import Scalar, ScalarBuilder


class Register:
    """It saves threading values through loops and branches, and LLVM undoes it."""

    def __init__(self, initial: Scalar) -> None:
        self.dtype: DType = initial.dtype
        self.type = initial.value.type
        cell = memref.AllocaOp.create(
            result_types=[MemRefType(self.type, [])],
            properties={"operandSegmentSizes": DenseArrayBase.from_list(i32, [0, 0])},
        )
        self.cell: SSAValue = initial.builder.insert(cell).results[0]
        self.set(initial)

    def get(self, scalars: ScalarBuilder) -> Scalar:
        load = memref.LoadOp.create(operands=[self.cell], result_types=[self.type])
        return scalars.wrap(scalars.insert(load).results[0], self.dtype)

    def set(self, value: Scalar) -> None:
        value.builder.insert(memref.StoreOp.create(operands=[value.value, self.cell]))
