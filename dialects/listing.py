"""Ops as nested tuples, which can be pickled, and are several times quicker to read than text."""

from collections.abc import Mapping
from typing import NamedTuple

from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import LocationAttr
from xdsl.dialects.func import Func, FuncOp
from xdsl.dialects.scf import Scf
from xdsl.ir import Attribute, Block, Dialect, Operation, Region, SSAValue

from fusec._private.xdsl import append, new_op, walk
from fusec.dialects.errors import places
from fusec.dialects.fused import FUSED
from fusec.dialects.fusion import FUSION
from fusec.dialects.graph import GRAPH
from fusec.dialects.graph.parameters import Parameter
from fusec.dialects.host import HOST
from fusec.dialects.literals import LiteralAttr
from fusec.dialects.nn import NN

_DIALECTS = Dialect("arith", [ConstantOp]), Func, Scf, GRAPH, NN, FUSED, FUSION, HOST
OPS: dict[str, type[Operation]] = {op.name: op for each in _DIALECTS for op in each.operations}
"""The ops that a listing may hold, by name."""


class Listing(NamedTuple):
    name: str
    operands: list[int]
    """The number of each operand, among the values in the order of their definitions."""
    types: list[Attribute]
    properties: Mapping[str, Attribute]
    attributes: Mapping[str, Attribute]
    location: LocationAttr
    regions: "list[list[tuple[list[Attribute], list[Listing]]]]"
    """The argument types and the ops of each block of each region."""


def is_listable(root: FuncOp) -> bool:
    """Returns whether a function has no op of a user's, which a listing could not build."""
    return all(OPS.get(op.name) is type(op) for op in walk(root))


def listed(root: FuncOp) -> Listing:
    """Returns a function as a listing, in which parameters have no values."""
    numbers: dict[SSAValue, int] = {}

    def list_block(block: Block) -> tuple[list[Attribute], list[Listing]]:
        for argument in block.args:
            numbers[argument] = len(numbers)
        return [*block.arg_types], [*map(list_op, block.ops)]

    def list_op(op: Operation) -> Listing:
        operands, types = [numbers[x] for x in op.operands], [x.type for x in op.results]
        for result in op.results:
            numbers[result] = len(numbers)
        stated = {"key": LiteralAttr(str(op.key))} if isinstance(op, Parameter) else op.properties
        regions = [[*map(list_block, region.blocks)] for region in op.regions]
        return Listing(op.name, operands, types, stated, op.attributes, op.location, regions)

    return list_op(root)


def built(root: Listing) -> FuncOp:
    values: list[SSAValue] = []

    def build_block(types: list[Attribute], ops: list[Listing]) -> Block:
        values.extend((block := Block(arg_types=types)).args)
        for each in ops:
            append(block, build_op(each))
        return block

    def build_op(listing: Listing) -> Operation:
        name, operands, types, properties, attributes, location, regions = listing
        op = new_op(OPS[name], [values[number] for number in operands], types, properties)
        op.attributes, op.location = {**attributes}, location
        values.extend(op.results)
        for blocks in regions:
            op.add_region(Region([build_block(*block) for block in blocks]))
        return op

    function = build_op(root)
    assert isinstance(function, FuncOp)
    return function


def canonical(root: Listing) -> object:
    """Returns plain data whose text is the same, in any process, for equal functions alone."""
    texts: dict[int, object] = {}

    def plain(attribute: Attribute) -> object:
        if id(attribute) not in texts:
            texts[id(attribute)] = (
                attribute.data if type(attribute) is LiteralAttr else str(attribute)
            )
        return texts[id(attribute)]

    def of_op(op: Listing) -> object:
        if id(op.location) not in texts:
            texts[id(op.location)] = places(op.location)
        named = [
            (name, plain(x)) for each in (op.properties, op.attributes) for name, x in each.items()
        ]
        regions = [
            [([*map(plain, types)], [*map(of_op, ops)]) for types, ops in blocks]
            for blocks in op.regions
        ]
        return op.name, op.operands, [*map(plain, op.types)], named, texts[id(op.location)], regions

    return of_op(root)
