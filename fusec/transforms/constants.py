"""Values that are known before the program runs, and their replacement by parameters."""

import numpy as np
from xdsl.ir import Operation, SSAValue

from fusec.dialects.dtypes import Array
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.movement import After
from fusec.dialects.graph.parameters import Parameter, derived_key, parameter
from fusec.dialects.graph.storage import Barrier
from fusec.dialects.tensors import spec_of
from fusec.transforms.reference import Evaluator

ALIGNMENT = 64
LONGEST_RECIPE = 64


def recipe_of(value: SSAValue) -> list[GraphOp] | None:
    """The ops that make the value, producers first, if they need no argument and no size."""
    found: dict[GraphOp, None] = {}

    def visit(op: object, depth: int) -> bool:
        if op in found:
            return True
        if not isinstance(op, GraphOp) or isinstance(op, After | Barrier) or depth > LONGEST_RECIPE:
            return False
        if isinstance(op, Parameter) and not op.is_bound:
            return False
        if op.expressions() or not all(isinstance(spec_of(x).size, int) for x in op.results):
            return False
        if is_known := all(visit(operand.owner, depth + 1) for operand in op.operands):
            found[op] = None
        return is_known

    return list(found) if visit(value.owner, 0) else None


def is_constant(value: SSAValue) -> bool:
    return recipe_of(value) is not None


def _aligned_copy(array: Array) -> Array:
    """Row-major, and such that no vector of it straddles two cache lines."""
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def folded(x: Tensor) -> Tensor:
    """A new parameter with the value of a constant. Those that it is made from stay as they are."""
    recipe = recipe_of(x.value)
    assert recipe is not None
    evaluator = Evaluator({})
    evaluator.run(recipe)
    number: dict[Operation, int] = {op: position for position, op in enumerate(recipe)}
    numbers: dict[SSAValue, tuple[int, int]] = {
        x: (number[op], x.index) for op in recipe for x in op.results
    }
    text = [(op.name, [*map(numbers.get, op.operands)], op.stated, op.spec) for op in recipe]
    sources = (op.key for op in recipe if isinstance(op, Parameter))
    key = derived_key(sources, (text, numbers[x.value]))
    return parameter(x.builder, key, _aligned_copy(evaluator.values[x.value]))
