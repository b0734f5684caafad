"""A loop whose body is compiled once, and the parts that a function with such loops is cut into.

The IR has no loops. `Repeat` stands for one until its function is compiled, and no pass sees it.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Data, Region, SSAValue

from fusec.dialects.dtypes import BOOL
from fusec.dialects.function import return_op
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.index import names, variable
from fusec.dialects.op import any_number
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.frontends.onnx.statics import ancestors


@dataclass(frozen=True, eq=False)
class Part:
    function: FuncOp
    symbols: list[str]
    """The sizes that it needs besides its operands'. Each is the length of one more argument."""


@dataclass(frozen=True, eq=False)
class Loop:
    """The body takes the states, a row of each scanned tensor, and then what it only reads.

    It gives new states, and a row of each further result.
    """

    body: Part
    state_count: int
    scanned_count: int
    is_conditional: bool
    """Whether the loop ends once its first state is false."""


class LoopAttr(Data[Loop]):
    """A property, so that copies of the op have the loop too. It has no text."""

    name = "onnx.loop"

    @classmethod
    def parse_parameter(cls, parser: object) -> Loop:
        raise NotImplementedError

    def print_parameter(self, printer: object) -> None:
        pass


class Repeat(GraphOp):
    """`(count, *states, *scanned, *read)` gives the last states, and the stacked rows."""

    name = "onnx.repeat"
    arity = any_number(1)

    @property
    def loop(self) -> Loop:
        held = self.properties["loop"]
        assert isinstance(held, LoopAttr)
        return held.data


def outline(
    ops: Sequence[GraphOp], inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]
) -> Part:
    """A function with copies of the ops."""
    values = [*inputs, *(x for op in ops for x in op.results)]
    sizes = {n for x in values for n in spec_of(x).shape} | {
        n for op in ops for n in op.expressions()
    }
    needed = {name for size in sizes for name in names(size)}
    needed.update(name for op in ops if isinstance(op, Repeat) for name in op.loop.body.symbols)
    symbols = sorted(needed - {str(size) for x in inputs for size in spec_of(x).shape})
    carriers = [tensor_type(Spec((variable(name),), BOOL)) for name in symbols]
    block = Block(arg_types=[*(x.type for x in inputs), *carriers])
    copies: dict[SSAValue, SSAValue] = dict(zip(inputs, block.args, strict=False))
    block.add_ops([op.clone(copies) for op in ops])
    block.add_op(ReturnOp(*(copies[x] for x in outputs)))
    function = FuncOp("main", (block.arg_types, [x.type for x in outputs]), Region(block))
    return Part(function, symbols)


def read_by(
    ops: Iterable[GraphOp], outputs: Iterable[SSAValue], available: Container[SSAValue]
) -> list[SSAValue]:
    used = [*(x for op in ops for x in op.operands), *outputs]
    return [x for x in dict.fromkeys(used) if x in available]


@dataclass(frozen=True)
class Step:
    action: Part | Loop
    inputs: Sequence[SSAValue]
    outputs: Sequence[SSAValue]


def has_loops(function: FuncOp) -> bool:
    return any(isinstance(op, Repeat) for op in function.body.ops)


def cut(function: FuncOp) -> list[Step]:
    """The last step gives the results. A part copies the constants, and computes the rest once."""
    varying: set[SSAValue] = set(function.args)
    for op in function.body.ops:
        if isinstance(op, Repeat) or not varying.isdisjoint(op.operands):
            varying.update(op.results)
    available: set[SSAValue] = set(function.args)
    steps: list[Step] = []

    def add_part(ops: list[GraphOp], outputs: Sequence[SSAValue]) -> None:
        inputs = read_by(ops, outputs, available)
        steps.append(Step(part := outline(ops, inputs, outputs), inputs, outputs))
        part.function.location = function.location
        available.update(varying.intersection(outputs))

    for loop in (op for op in function.body.ops if isinstance(op, Repeat)):
        ops = ancestors(loop.operands, available)
        inside = set(ops)
        made = (x for op in ops for x in op.results)
        outputs = [
            x
            for x in made
            if x in loop.operands
            or (x in varying and not inside.issuperset(use.operation for use in x.uses))
        ]
        if outputs:
            add_part(ops, outputs)
        steps.append(Step(loop.loop, list(loop.operands), list(loop.results)))
        available.update(loop.results)
    results = list(return_op(function).operands)
    add_part(ancestors(results, available), results)
    return steps
