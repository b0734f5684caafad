"""Keeps lowered functions in the cache, so that a later process need not fuse and lower again."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.func import Func, FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from fusec.dialects.dtypes import BY_NAME
from fusec.dialects.errors import named_place, places
from fusec.dialects.fused import FUSED
from fusec.dialects.fusion import FUSION
from fusec.dialects.graph import GRAPH
from fusec.dialects.graph.parameters import Parameter, parameters_in
from fusec.dialects.host import HOST
from fusec.dialects.index import Indices
from fusec.dialects.literals import LiteralAttr
from fusec.dialects.nn import NN
from fusec.dialects.op import Op
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.fusion.named import plugins
from fusec.targets import cache
from fusec.targets.cpu.engine import environment

_OPS = {op.name: op for each in (Func, GRAPH, NN, FUSED, FUSION, HOST) for op in each.operations}
_Types = list[tuple[Indices, str]]


class _Listed(NamedTuple):
    """An op as plain data, which is several times quicker to write and read than its text."""

    name: str
    operands: list[int]
    types: _Types
    """Of its results, or of a function's arguments."""
    params: dict[str, Any]
    attributes: dict[str, Any]
    places: list[str]
    body: "list[_Listed]"


class _Lister:
    def __init__(self) -> None:
        self.numbers: dict[SSAValue, int] = {}
        self.places: dict[int, list[str]] = {}
        self.has_foreign_ops = False

    def listed(self, op: Operation) -> _Listed:
        values = op.args if isinstance(op, FuncOp) else op.results
        for value in values:
            self.numbers[value] = len(self.numbers)
        if id(op.location) not in self.places:
            self.places[id(op.location)] = places(op.location)
        self.has_foreign_ops |= _OPS.get(op.name) is not type(op)
        params = op.stated if isinstance(op, Op) else {}
        return _Listed(
            op.name,
            [self.numbers[x] for x in op.operands],
            [(spec.shape, spec.dtype.name) for spec in map(spec_of, values)],
            {"key": str(op.key)} if isinstance(op, Parameter) else params,
            {k: a.data if isinstance(a, LiteralAttr) else str(a) for k, a in op.attributes.items()},
            self.places[id(op.location)],
            [self.listed(inner) for region in op.regions for inner in region.ops],
        )


def _types(types: _Types) -> list[Attribute]:
    return [tensor_type(Spec(shape, BY_NAME[name])) for shape, name in types]


def _build(
    ops: Sequence[_Listed], block: Block, values: list[SSAValue], keys: Mapping[str, str]
) -> None:
    for name, numbers, types, params, _, where, body in ops:
        operands = [values[number] for number in numbers]
        if not issubclass(kind := _OPS[name], Op):
            block.add_op(ReturnOp(*operands))
            continue
        if kind is Parameter:
            params = {"key": keys[params["key"]]}
        location = named_place(where[0]) if where else None
        block.add_op(op := kind.make(operands, _types(types), location, **params))
        values += op.results
        if body:
            _build(body, op.body, values, keys)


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
        block = Block(arg_types=_types(listed.types))
        _build(listed.body, block, list(block.args), self.names)
        function = FuncOp("main", (block.arg_types, ()), Region(block))
        function.update_function_type()
        function.attributes = {name: LiteralAttr(each) for name, each in listed.attributes.items()}
        return function, facts

    def write(self, lowered: FuncOp, facts: object) -> None:
        has_new_weights = any(op.key not in self.names for op in parameters_in(lowered))
        if self.is_possible and Parameter.reads == self.reads and not has_new_weights:
            cache.write(self.key, pickle.dumps((_Lister().listed(lowered), facts)))
