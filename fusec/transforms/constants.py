"""Values that are known before the program runs, and their replacement by parameters."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from xdsl.ir import SSAValue

from fusec.dialects.dtypes import Array
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Unpack
from fusec.dialects.graph.movement import After
from fusec.dialects.graph.parameters import Origin, Parameter, derived_key, parameter
from fusec.dialects.graph.sources import Data
from fusec.dialects.graph.storage import Barrier
from fusec.dialects.index import Expr
from fusec.dialects.listing import OPS
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.transforms.reference import Evaluator

ALIGNMENT = 64
LONGEST_RECIPE = 64

_derived: WeakValueDictionary[object, Array] = WeakValueDictionary()
"""A cache, so that a weight which many layers or programs share is folded and packed once."""


def recipe_of(value: SSAValue) -> list[GraphOp] | None:
    """Returns a constant's backward slice, producers first, or None for any other value.

    A constant depends on no argument and no symbolic size.
    """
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


def stored_elements(recipe: Iterable[GraphOp]) -> int:
    """Returns how many numbers a constant's weights hold. A packed byte holds several."""
    return sum(concrete([op.spec.size for op in recipe if isinstance(op, Data | Unpack)]))


def _recipe(value: SSAValue) -> list[GraphOp]:
    recipe = recipe_of(value)
    assert recipe is not None, "the value is not a constant"
    return recipe


def value_of(value: SSAValue) -> Array:
    """Returns a constant's elements, which may be a view of a parameter's."""
    recipe, evaluator = _recipe(value), Evaluator({})
    last_reader = {operand: op for op in recipe for operand in op.operands}
    for op in recipe:
        evaluator.run([op])
        for operand in op.operands:
            if last_reader[operand] is op:
                evaluator.values.pop(operand, None)
    return np.asarray(evaluator.values[value])


def aligned_empty(shape: Sequence[int], dtype: np.dtype[np.generic]) -> Array:
    """Returns an uninitialised row-major array that starts on a cache line."""
    count = math.prod(shape) * dtype.itemsize
    memory = np.empty(count + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + count].view(dtype).reshape(shape)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def digest_of(array: Array) -> str:
    """Returns a hash of the array's type, shape and bits."""
    digest = hashlib.sha256(repr((array.dtype.name, array.shape)).encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class Derivation(NamedTuple):
    """How a parameter is made from others, as data that can be pickled."""

    ops: list[tuple[str, list[int], dict[str, Any], list[Spec]]]
    """Each op's name, its operands' value numbers, its parameters and its result types."""
    sources: list[int]
    function: Callable[..., Array]

    @property
    def keys(self) -> list[str]:
        return [stated["key"] for name, _, stated, _ in self.ops if name == Parameter.name]

    def computed(self, arrays: Mapping[str, Array]) -> Array:
        """Returns the parameter's value, given the values of those that it is made from."""
        evaluator, values = Evaluator({}), list[SSAValue]()
        for name, operands, stated, specs in self.ops:
            kind = OPS[name]
            assert issubclass(kind, GraphOp)
            op = kind.make([values[n] for n in operands], [*map(tensor_type, specs)], **stated)
            if kind is Parameter:
                evaluator.values[op.result] = arrays[stated["key"]]
            else:
                evaluator.run([op])
            values += op.results
        return aligned_copy(self.function(*(evaluator.values[values[n]] for n in self.sources)))


Sources = dict[str, Derivation | Callable[[], Array] | Array]
"""Maps each parameter to its derivation, or else to a way to reread it, or else to its value."""
_sources: ContextVar[Sources | None] = ContextVar("sources", default=None)


@contextmanager
def recorded_sources() -> Iterator[Sources]:
    """Records how each parameter that is derived within it can be made again."""
    token = _sources.set(sources := Sources())
    try:
        yield sources
    finally:
        _sources.reset(token)


def add_leaves(sources: Sources, parameters: Iterable[Parameter]) -> None:
    for op in parameters:
        sources.setdefault(str(op.key), op.origin.reread or op.array)


def remade(key: str, sources: Sources, origins: Mapping[str, Origin]) -> tuple[Array, Origin]:
    """Returns a recorded parameter's value and origin. Later passes share a derived one."""
    if not isinstance(source := sources[key], Derivation):
        return source() if callable(source) else source, origins.get(key) or Origin()
    inputs = {each: remade(each, sources, origins) for each in source.keys}
    identity = key, *(inputs[each][1].identity for each in source.keys)
    array = _derived[identity] = source.computed({name: x for name, (x, _) in inputs.items()})
    return array, Origin(identity)


def _unbound(op: GraphOp) -> dict[str, Any]:
    return {"key": str(op.key)} if isinstance(op, Parameter) else op.stated


def _new_parameter(
    sources: Sequence[Tensor], method: object, how: Callable[..., Array] | Array
) -> Tensor:
    recipe = list(dict.fromkeys(op for x in sources for op in _recipe(x.value)))
    values: list[SSAValue] = [x for op in recipe for x in op.results]
    numbers = {x: number for number, x in enumerate(values)}
    text = [(op.name, [numbers[x] for x in op.operands], op.stated, op.spec) for op in recipe]
    parameters = [op for op in recipe if isinstance(op, Parameter)]
    outputs = [numbers[x.value] for x in sources]
    key = derived_key((op.key for op in parameters), (text, outputs, method))
    identity = key, *(op.origin.identity for op in parameters)
    if (array := _derived.get(identity)) is None:
        value = how(*(value_of(x.value) for x in sources)) if callable(how) else how
        array = _derived[identity] = aligned_copy(value)
    if (recorded := _sources.get()) is not None and callable(how):
        add_leaves(recorded, parameters)
        ops = [
            (op.name, operands, _unbound(op), [*map(spec_of, op.results)])
            for op, (_, operands, *_) in zip(recipe, text, strict=True)
        ]
        recorded[key] = Derivation(ops, outputs, how)
    return parameter(sources[0].builder, key, array, Origin(identity))


def derived(sources: Sequence[Tensor], method: object, function: Callable[..., Array]) -> Tensor:
    """Returns a new parameter: a function, which can be pickled, of the values of some constants.

    The text of `method` must tell this function from any other.
    """
    return _new_parameter(sources, method, function)


def stored_beside(sources: Sequence[Tensor], role: str, array: Array) -> Tensor:
    """Returns a new parameter with this value, such as a bias, that is named after the sources."""
    return _new_parameter(sources, (role, digest_of(array)), array)


def folded(x: Tensor) -> Tensor:
    """Returns a new parameter with the value of a constant."""
    return derived([x], "value", np.asarray)
