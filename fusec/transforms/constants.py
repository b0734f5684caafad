"""Values that are known before the program runs, and their replacement by parameters."""

import hashlib
import math
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import numpy as np
from xdsl.ir import SSAValue

from fusec.dialects.dtypes import Array
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.movement import After
from fusec.dialects.graph.parameters import Origin, Parameter, derived_key, parameter
from fusec.dialects.graph.storage import Barrier
from fusec.dialects.index import Expr
from fusec.dialects.tensors import spec_of
from fusec.transforms.reference import Evaluator

ALIGNMENT = 64
LONGEST_RECIPE = 64

_derived: WeakValueDictionary[object, Array] = WeakValueDictionary()
"""So that a weight which many layers or programs share is folded and packed once."""


def recipe_of(value: SSAValue) -> list[GraphOp] | None:
    """The ops that make the value, producers first, if they need no argument and no size."""
    found: dict[GraphOp, None] = {}

    def visit(op: object, depth: int) -> bool:
        if op in found:
            return True
        if not isinstance(op, GraphOp) or isinstance(op, After | Barrier) or depth > LONGEST_RECIPE:
            return False
        for result in op.results:
            if Expr in map(type, spec_of(result).shape):
                return False
        for operand in op.operands:
            if not visit(operand.owner, depth + 1):
                return False
        if (isinstance(op, Parameter) and not op.is_bound) or op.expressions():
            return False
        found[op] = None
        return True

    return list(found) if visit(value.owner, 0) else None


def is_constant(value: SSAValue) -> bool:
    return recipe_of(value) is not None


def _recipe(value: SSAValue) -> list[GraphOp]:
    recipe = recipe_of(value)
    assert recipe is not None, "the value is not a constant"
    return recipe


def value_of(value: SSAValue) -> Array:
    """A constant's elements, which may be a view of a parameter's."""
    recipe, evaluator = _recipe(value), Evaluator({})
    last_reader = {operand: op for op in recipe for operand in op.operands}
    for op in recipe:
        evaluator.run([op])
        for operand in op.operands:
            if last_reader[operand] is op:
                evaluator.values.pop(operand, None)
    return np.asarray(evaluator.values[value])


def aligned_empty(shape: Sequence[int], dtype: np.dtype[np.generic]) -> Array:
    """Row-major, and such that no vector of it straddles two cache lines."""
    count = math.prod(shape) * dtype.itemsize
    memory = np.empty(count + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + count].view(dtype).reshape(shape)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def digest_of(array: Array) -> str:
    """Equal for arrays with the same type, shape and bits."""
    digest = hashlib.sha256(repr((array.dtype.name, array.shape)).encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def derived(sources: Sequence[Tensor], method: object, compute: Callable[[], Array]) -> Tensor:
    """A new parameter, made from constants that stay as they are.

    The text of `method` must tell this way of making one from any other.
    """
    recipe = list(dict.fromkeys(op for x in sources for op in _recipe(x.value)))
    values: list[SSAValue] = [x for op in recipe for x in op.results]
    numbers = {x: number for number, x in enumerate(values)}
    text = [(op.name, [numbers[x] for x in op.operands], op.stated, op.spec) for op in recipe]
    parameters = [op for op in recipe if isinstance(op, Parameter)]
    key = derived_key(
        (op.key for op in parameters), (text, [numbers[x.value] for x in sources], method)
    )
    identity = key, *(op.origin.identity for op in parameters)
    if (array := _derived.get(identity)) is None:
        array = _derived[identity] = aligned_copy(compute())
    return parameter(sources[0].builder, key, array, Origin(identity))


def folded(x: Tensor) -> Tensor:
    """A new parameter with the value of a constant."""
    return derived([x], "value", lambda: value_of(x.value))
