"""Values that are known before the program runs, and their replacement by parameters."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from xdsl.ir import Block, SSAValue

from fusec import recycling
from fusec.dialects.dtypes import Array
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Unpack
from fusec.dialects.graph.movement import After
from fusec.dialects.graph.parameters import (
    BoundName,
    Origin,
    Parameter,
    deferred_parameter,
    derived_key,
    parameter,
)
from fusec.dialects.graph.sources import Data, Source
from fusec.dialects.graph.storage import Barrier
from fusec.dialects.index import Expr
from fusec.dialects.listing import OPS
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.transforms.pieces import DIVISIBLE, evaluate_into
from fusec.transforms.reference import Evaluator

ALIGNMENT = 64
LONGEST_RECIPE = 64
LARGEST_EAGER = 1 << 16
"""The size in bytes up to which a fold is not worth deferring."""

_derived: WeakValueDictionary[object, Array] = WeakValueDictionary()
"""A cache, so that a weight which many layers or programs share is folded and packed once."""


def recipe_of(value: SSAValue, longest: int = LONGEST_RECIPE) -> list[GraphOp] | None:
    """Returns a constant's backward slice, producers first, or None for any other value.

    A constant depends on no argument and no symbolic size.
    """
    found: dict[GraphOp, None] = {}

    def visit(op: object, depth: int) -> bool:
        if op in found:
            return True
        if not isinstance(op, GraphOp) or isinstance(op, After | Barrier) or depth > longest:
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
    recipe = recipe_of(value, 2 * LONGEST_RECIPE)  # A constant may have been built upon.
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
    if count < recycling.SMALLEST_RECYCLED:
        memory = np.empty(count + ALIGNMENT, np.uint8)
    else:  # Without the heap's huge pages, a product that streams its weights waits for the TLB.
        memory = np.asarray(recycling.lease(count + ALIGNMENT))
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


def _stored(value: SSAValue) -> Array:
    """Returns a constant's elements in new memory."""
    spec = spec_of(value)
    result = aligned_empty(concrete(spec.shape), spec.dtype.numpy)
    evaluate_into(result, _recipe(value), value, value_of)
    return result


class Derivation(NamedTuple):
    """How a parameter is made from others, as data that can be pickled."""

    ops: list[tuple[str, list[int], dict[str, Any], list[Spec]]]
    """Each op's name, its operands' value numbers, its parameters and its result types."""
    sources: list[int]
    function: Callable[..., Array] | None
    """A function of the sources' values. Without one, the parameter is the only source's value."""

    @property
    def inputs(self) -> dict[str, Spec]:
        return {x["key"]: specs[0] for name, _, x, specs in self.ops if name == Parameter.name}

    @contextmanager
    def built(self, inputs: Mapping[str, BoundName]) -> Iterator[list[SSAValue]]:
        """Gives the sources as ops for a while, on the parameters that they are made from."""
        block, values = Block(), list[SSAValue]()
        for name, operands, stated, specs in self.ops:
            kind = OPS[name]
            assert issubclass(kind, GraphOp)
            params = {"key": inputs[stated["key"]]} if kind is Parameter else stated
            op = kind.make([values[n] for n in operands], [*map(tensor_type, specs)], **params)
            block.add_op(op)
            values += op.results
        try:
            yield [values[n] for n in self.sources]
        finally:
            block.drop_all_references()

    def computed(self, inputs: Mapping[str, BoundName]) -> Array:
        with self.built(inputs) as sources:
            if self.function is None:
                return _stored(*sources)
            return aligned_copy(self.function(*map(value_of, sources)))


@dataclass(frozen=True, eq=False)
class Derived:
    """Computes a derived parameter, unless some program holds its value already."""

    key: str
    derivation: Derivation
    inputs: Mapping[str, BoundName]

    @property
    def identity(self) -> Hashable:
        return self.key, *(each.origin.identity for each in self.inputs.values())

    @property
    def is_done(self) -> bool:
        return self.identity in _derived

    def __call__(self) -> Array:
        if (array := _derived.get(self.identity)) is None:
            array = _derived[self.identity] = self.derivation.computed(self.inputs)
        return array


Sources = dict[str, Derivation | Callable[[], Array] | Array]
"""Maps each parameter to its derivation, or else to a way to reread it, or else to its value."""
_sources: ContextVar[Sources | None] = ContextVar("sources", default=None)
_defers: ContextVar[bool] = ContextVar("defers", default=False)


@contextmanager
def recorded_sources() -> Iterator[Sources]:
    """Records how each parameter that is derived within it can be made again."""
    token = _sources.set(sources := Sources())
    try:
        yield sources
    finally:
        _sources.reset(token)


@contextmanager
def deferred_folds() -> Iterator[None]:
    """Defers the large folds within it that cannot fail. `loading.load_parameters` does them."""
    token = _defers.set(True)
    try:
        yield
    finally:
        _defers.reset(token)


def defers_folds() -> bool:
    return _defers.get()


def add_leaves(sources: Sources, parameters: Iterable[Parameter]) -> None:
    for op in parameters:
        sources.setdefault(str(op.key), op.origin.reread or op.array)


def remade(key: str, sources: Sources, origins: Mapping[str, Origin]) -> BoundName:
    """Returns a recorded parameter, deferred. `origins` are those of the ones that are reread."""
    if not isinstance(source := sources[key], Derivation):
        return BoundName(key, None if callable(source) else source, origins.get(key) or Origin())
    derive = Derived(key, source, {each: remade(each, sources, origins) for each in source.inputs})
    return BoundName(key, None, Origin(derive.identity, derive))


def _unbound(op: GraphOp) -> dict[str, Any]:
    return {"key": str(op.key)} if isinstance(op, Parameter) else op.stated


def _may_wait(recipe: Sequence[GraphOp]) -> bool:
    is_large = max(concrete([op.spec.nbytes for op in recipe])) > LARGEST_EAGER
    return is_large and all(isinstance(op, (Source, *DIVISIBLE)) for op in recipe)


def _new_parameter(
    sources: Sequence[Tensor], method: object, how: Callable[..., Array] | Array | None
) -> Tensor:
    recipe = list(dict.fromkeys(op for x in sources for op in _recipe(x.value)))
    values: list[SSAValue] = [x for op in recipe for x in op.results]
    numbers = {x: number for number, x in enumerate(values)}
    ops = [
        (op.name, [numbers[x] for x in op.operands], _unbound(op), [*map(spec_of, op.results)])
        for op in recipe
    ]
    parameters = [op for op in recipe if isinstance(op, Parameter)]
    outputs, builder = [numbers[x.value] for x in sources], sources[0].builder
    key = derived_key((op.key for op in parameters), (ops, outputs, method))
    if isinstance(how, np.ndarray):  # The key covers its bits.
        return parameter(builder, key, _derived.setdefault(key, aligned_copy(how)), Origin(key))
    derive = Derived(key, Derivation(ops, outputs, how), {str(x.key): x.bound for x in parameters})
    if how is None and defers_folds() and _may_wait(recipe):
        result = deferred_parameter(builder, key, sources[0].spec, Origin(derive.identity, derive))
    else:
        result = parameter(builder, key, derive(), Origin(derive.identity))
    if (recorded := _sources.get()) is not None:
        add_leaves(recorded, parameters)
        recorded[key] = derive.derivation
    return result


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
    return _new_parameter([x], "value", None)
