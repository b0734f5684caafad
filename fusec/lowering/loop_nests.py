"""Builds loops in a kernel, numbers their iterations, and takes slices of their bodies."""

from collections.abc import Collection

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from fusec.dialects import loop
from fusec.dialects.dtypes import I64
from fusec.dialects.index import Index, dot, names, variable
from fusec.dialects.op import Op
from fusec.dialects.ranges import Extents
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.dialects.tensors import dense_strides


def add_loop(scalars: ScalarBuilder, name: str, stop: Index, start: Index = 0) -> ScalarBuilder:
    """Inserts a loop, and returns a builder for its body."""
    op = loop.For.make(var=variable(name), start=start, stop=stop)
    return ScalarBuilder(scalars.insert(op).body)


def add_branch(scalars: ScalarBuilder, *when: Index) -> ScalarBuilder:
    """Inserts a branch for where all the conditions hold, and returns a builder for its body."""
    return ScalarBuilder(scalars.insert(loop.If.make(when=when)).body)


def add_loops(scalars: ScalarBuilder, extents: Extents) -> ScalarBuilder:
    """Inserts nested loops, and returns a builder for the innermost body."""
    for name, extent in extents.items():
        scalars = add_loop(scalars, name, extent)
    return scalars


def iteration_number(extents: Extents) -> Index:
    """Returns the row-major number of an iteration of these loops."""
    return dot(map(variable, extents), dense_strides(tuple(extents.values())))


def backward_slice(nest: loop.Nest, wanted: Collection[Operation]) -> tuple[loop.Nest, set[str]]:
    """Returns a copy of the nest with only these ops and what they need, and the names it uses."""
    copy = nest.clone()
    values: set[SSAValue] = set()
    used: set[str] = set()
    for op, twin in reversed([*zip(nest.body.ops, copy.body.ops, strict=True)]):
        is_named = isinstance(op, loop.Let) and op.var.text in used
        if op in wanted or is_named or not values.isdisjoint(op.results):
            values.update(op.operands)
            used.update(*map(names, op.expressions() if isinstance(op, Op) else ()))
        else:
            Rewriter.erase_op(twin)
    return copy, used


def producers_of(value: SSAValue) -> list[Operation]:
    """Returns the ops of a nest's body that compute a value, in an order in which they can run."""
    op = value.owner
    if not isinstance(op, Operation) or isinstance(op, loop.Local):
        return []
    return [*dict.fromkeys(each for x in op.operands for each in producers_of(x)), op]


def value_of(scalars: ScalarBuilder, index: Index) -> Scalar:
    return scalars.wrap(scalars.insert(loop.Position.make((), [I64.scalar_type], at=index)).result)


def name_value(value: Scalar, name: str) -> Index:
    """Returns a variable that stands for an `i64` in later index expressions."""
    return value.builder.insert(loop.Let.make([value.value], var=variable(name))).var
