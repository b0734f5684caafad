"""Keeps lowered functions in the cache, so that a later process need not fuse and lower again."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import IndexType, TensorType, i1, i64
from xdsl.dialects.func import Func, FuncOp
from xdsl.dialects.scf import Scf
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from fusec.dialects.dtypes import BY_NAME
from fusec.dialects.errors import named_place, places
from fusec.dialects.fused import FUSED
from fusec.dialects.fusion import FUSION
from fusec.dialects.graph import GRAPH
from fusec.dialects.graph.control import pattern_of, unsized_type
from fusec.dialects.graph.parameters import Parameter, parameters_in
from fusec.dialects.host import HOST
from fusec.dialects.index import Index
from fusec.dialects.literals import LiteralAttr
from fusec.dialects.nn import NN
from fusec.dialects.op import Op
from fusec.dialects.tensors import Spec, tensor_type
from fusec.fusion.named import plugins
from fusec.targets import cache
from fusec.targets.cpu.engine import environment

_OPS = {
    op.name: op for each in (Func, Scf, GRAPH, NN, FUSED, FUSION, HOST) for op in each.operations
}
_OPS[ConstantOp.name] = ConstantOp
_SCALAR_TYPES = {str(each): each for each in (i1, i64, IndexType())}
_Type = tuple[tuple[Index | None, ...], str] | str
"""A tensor's shape and element type, or the name of a scalar type."""


class _Listed(NamedTuple):
    """An op as plain data, which is several times quicker to write and read than its text."""

    name: str
    operands: list[int]
    types: list[_Type]
    params: dict[str, Any]
    attributes: dict[str, Any]
    places: list[str]
    regions: "list[list[_Block]]"


_Block = tuple[list[_Type], list[_Listed]]


def _listed_type(type_: Attribute) -> _Type:
    if not isinstance(type_, TensorType):
        return str(type_)
    shape, dtype = pattern_of(type_)
    return shape, dtype.name


def _type(listed: _Type) -> Attribute:
    if isinstance(listed, str):
        return _SCALAR_TYPES[listed]
    shape: Any = listed[0]
    dtype = BY_NAME[listed[1]]
    return unsized_type(shape, dtype) if None in shape else tensor_type(Spec(shape, dtype))


class _Lister:
    def __init__(self) -> None:
        self.numbers: dict[SSAValue, int] = {}
        self.places: dict[int, list[str]] = {}
        self.has_foreign_ops = False

    def _number(self, values: Sequence[SSAValue]) -> list[_Type]:
        for value in values:
            self.numbers[value] = len(self.numbers)
        return [_listed_type(x.type) for x in values]

    def _block(self, block: Block) -> _Block:
        return self._number(block.args), [*map(self.listed, block.ops)]

    def listed(self, op: Operation) -> _Listed:
        if id(op.location) not in self.places:
            self.places[id(op.location)] = places(op.location)
        self.has_foreign_ops |= _OPS.get(op.name) is not type(op)
        params = op.stated if isinstance(op, Op) else {}
        if isinstance(op, ConstantOp):
            params = {"value": str(op.value)}
        return _Listed(
            op.name,
            [self.numbers[x] for x in op.operands],
            self._number(op.results),
            {"key": str(op.key)} if isinstance(op, Parameter) else params,
            {k: a.data if isinstance(a, LiteralAttr) else str(a) for k, a in op.attributes.items()},
            self.places[id(op.location)],
            [[*map(self._block, region.blocks)] for region in op.regions],
        )


def _build(listed: _Block, values: list[SSAValue], keys: Mapping[str, str]) -> Block:
    block = Block(arg_types=[*map(_type, listed[0])])
    values += block.args
    for name, numbers, types, params, _, where, regions in listed[1]:
        operands, result_types = [values[number] for number in numbers], [*map(_type, types)]
        if (kind := _OPS[name]) is Parameter:
            params = {"key": keys[params["key"]]}
        if issubclass(kind, Op):
            op: Operation = kind.make(operands, result_types, **params)
        else:
            op = kind.create(operands=operands, result_types=result_types)
        if where:
            op.location = named_place(where[0])
        values += op.results
        if op.regions:
            op.detach_region(0)
        for blocks in regions:
            op.add_region(Region([_build(each, values, keys) for each in blocks]))
        block.add_op(op)
    return block


class Entry:
    """The place of a function's lowered form, and of any plain data that goes with that.

    Its key covers all that lowering reads but the code of users' ops and fusions, and the values of
    weights. A function whose lowering may have depended on either has no entry.
    """

    def __init__(self, function: FuncOp, policy: str) -> None:
        source = (lister := _Lister()).listed(function)
        self.is_possible = not plugins.PASSES and not lister.has_foreign_ops
        parameters = parameters_in(function)
        bound = [op.is_bound for op in parameters]
        self.key = cache.key_of(environment(), np.__version__, policy, source, bound)
        self.names = {str(op.key): op.key for op in parameters}
        self.reads = Parameter.reads

    def read(self) -> tuple[FuncOp, Any] | None:
        if not self.is_possible or (stored := cache.read(self.key)) is None:
            return None
        listed, facts = pickle.loads(stored)
        block = _build(listed.regions[0][0], [], self.names)
        function = FuncOp("main", (block.arg_types, ()), Region(block))
        function.update_function_type()
        function.attributes = {name: LiteralAttr(each) for name, each in listed.attributes.items()}
        return function, facts

    def write(self, lowered: FuncOp, facts: object) -> None:
        has_new_weights = any(op.key not in self.names for op in parameters_in(lowered))
        if self.is_possible and Parameter.reads == self.reads and not has_new_weights:
            cache.write(self.key, pickle.dumps((_Lister().listed(lowered), facts)))
