"""Builds loops, branches and sizes that come from data, for the front ends.

A body is a Python function on `Tensor`s, which may use any tensor or size from outside. It may be
called more than once, since a size that turns out to change between steps has to be given a name.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import control
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.index import Expr, Index, names, variable
from fusec.dialects.tensors import Spec, tensor_type

OpT = TypeVar("OpT", bound=Operation)
Body = Callable[..., Sequence[Tensor]]
Condition = Tensor | Index
"""A tensor of one boolean, or an expression of sizes that holds where it is at least 0."""


def _insert(builder: GraphBuilder, op: OpT) -> OpT:
    if builder.location is not None:
        op.location = builder.location
    builder.insert(op)
    return op


@contextmanager
def _inside(builder: GraphBuilder, block: Block) -> Iterator[None]:
    """Has the builder, and so every tensor that it has made, build into the block."""
    outer = builder.insert, builder.known, builder.location
    builder.insert, builder.known = block.add_op, builder.known and dict(builder.known)
    try:
        yield
    except BaseException:
        block.drop_all_references()
        raise
    finally:
        builder.insert, builder.known, builder.location = outer


def _new_size(builder: GraphBuilder, stem: str) -> Expr:
    return variable(f"{stem}{next(builder.size_numbers)}")


def _integer(builder: GraphBuilder, value: Tensor | Index) -> SSAValue:
    if isinstance(value, Tensor):
        return _insert(
            builder, control.Item.make([value.reshape(()).cast(I64).value], [i64])
        ).result
    return _insert(builder, control.Size.make((), [i64], value=value)).result


def _truth(builder: GraphBuilder, condition: Condition) -> SSAValue:
    if not isinstance(condition, Tensor):
        return _insert(builder, control.Holds.make((), [i1], constraint=condition)).result
    return _insert(
        builder, control.Item.make([condition.reshape(()).cast(BOOL).value], [i1])
    ).result


def _bind(builder: GraphBuilder, integer: SSAValue, stem: str) -> Expr:
    return _insert(builder, control.Bind.make([integer], size=_new_size(builder, stem))).size


def size_from(x: Tensor, is_positive: bool = False) -> Expr:
    """The one element of a tensor, as a size. It is an error if that is negative when it runs."""
    return _bind(x.builder, _integer(x.builder, x), "bound_" if is_positive else "_n")


def require(builder: GraphBuilder, constraint: Index, message: str, **params: Any) -> None:
    _insert(builder, control.Require.make(constraint=constraint, message=message, **params))


def _common_type(first: Attribute, other: Spec, is_known: Callable[[Index], bool]) -> Attribute:
    """The type that describes both, with a `?` for each size that differs or is not known."""
    shape, dtype = control.pattern_of(first)
    if dtype is not other.dtype or len(shape) != other.rank:
        raise FusecError(f"a value is {first} on one path, and {other} on another")
    if shape == other.shape and all(map(is_known, other.shape)):
        return first
    pairs = zip(shape, other.shape, strict=True)
    return control.unsized_type([a if a == b and type(a) is int else None for a, b in pairs], dtype)


def _as_type(x: Tensor, type_: Attribute) -> SSAValue:
    if not control.is_unsized(type_):
        return x.value
    return _insert(x.builder, control.ForgetShape.make([x.value], [type_])).result


def sized(builder: GraphBuilder, value: SSAValue) -> Tensor:
    """The tensor, with a new name for each size that has none."""
    if not control.is_unsized(value.type):
        return Tensor(builder, value)
    shape, dtype = control.pattern_of(value.type)
    spec = Spec(tuple(_new_size(builder, "_n") if n is None else n for n in shape), dtype)
    op = _insert(builder, control.BindShape.make([value], [tensor_type(spec)]))
    return Tensor(builder, op.result)


def _step(
    builder: GraphBuilder, types: list[Attribute], body: Body, leading: Sequence[Attribute] = ()
) -> Block:
    """A loop's body. It widens `types` until the new states have them too."""
    while True:
        block, count = Block(arg_types=[*leading, *types]), len(leading)
        with _inside(builder, block):
            counters = [_bind(builder, x, "_i") for x in block.args[:count]]
            states = body(*counters, *[sized(builder, x) for x in block.args[count:]])
            if len(states) != len(types):
                raise FusecError(f"a loop carries {len(types)} values, and gives {len(states)}")
            pairs = list(zip(states, types, strict=True))
            widened = [_common_type(type_, x.spec, lambda _: True) for x, type_ in pairs]
            if widened == types:
                _insert(builder, scf.YieldOp(*(_as_type(*pair) for pair in pairs)))
                return block
        block.drop_all_references()
        types[:] = widened


def for_loop(
    builder: GraphBuilder, count: Tensor | Index, states: Sequence[Tensor], body: Body
) -> list[Tensor]:
    """Replaces the states `count` times with `body(i, *states)`, where `i` is a size."""
    types = [x.value.type for x in states]
    block = _step(builder, types, body, [i64])
    initial = [_as_type(*pair) for pair in zip(states, types, strict=True)]
    high, low, step = (_integer(builder, each) for each in (count, 0, 1))
    loop = _insert(builder, scf.ForOp(low, high, step, initial, block))
    return [sized(builder, x) for x in loop.results]


def while_loop(
    builder: GraphBuilder, states: Sequence[Tensor], condition: Callable[..., Condition], body: Body
) -> list[Tensor]:
    """Replaces the states with `body(*states)` for as long as `condition(*states)` holds."""
    types = [x.value.type for x in states]
    after, before = _step(builder, types, body), Block(arg_types=types)
    with _inside(builder, before):
        current = [sized(builder, x) for x in before.args]
        goes_on = _truth(builder, condition(*current))
        passed = (_as_type(*pair) for pair in zip(current, types, strict=True))
        _insert(builder, scf.ConditionOp(goes_on, *passed))
    initial = [_as_type(*pair) for pair in zip(states, types, strict=True)]
    loop = _insert(builder, scf.WhileOp(initial, types, Region(before), Region(after)))
    return [sized(builder, x) for x in loop.results]


def branch(builder: GraphBuilder, condition: Condition, then: Body, other: Body) -> list[Tensor]:
    """The results of `then()` if the condition holds, and else those of `other()`."""
    blocks, results = (Block(), Block()), []
    try:
        for block, body in zip(blocks, (then, other), strict=True):
            with _inside(builder, block):
                results.append(body())
        if len(results[0]) != len(results[1]):
            raise FusecError(f"the branches give {len(results[0])} and {len(results[1])} results")
        ops = (op for block in blocks for op in block.ops if isinstance(op, control.ControlOp))
        local = {name for op in ops for name in op.binds()}
        types = [
            _common_type(a.value.type, b.spec, lambda size: local.isdisjoint(names(size)))
            for a, b in zip(*results, strict=True)
        ]
    except BaseException:
        for block in blocks:
            block.drop_all_references()
        raise
    for block, given in zip(blocks, results, strict=True):
        with _inside(builder, block):
            _insert(builder, scf.YieldOp(*(_as_type(*x) for x in zip(given, types, strict=True))))
    op = _insert(builder, scf.IfOp(_truth(builder, condition), types, [blocks[0]], [blocks[1]]))
    return [sized(builder, x) for x in op.results]


def call_host(
    builder: GraphBuilder, callee: str, operands: Sequence[Tensor], types: Sequence[Attribute]
) -> list[Tensor]:
    op = control.CallHost.make([x.value for x in operands], types, callee=callee)
    op.check()
    return [sized(builder, x) for x in _insert(builder, op).results]
