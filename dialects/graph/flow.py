"""Builds loops, branches and sizes that come from data, for the front ends.

A body is a Python function on `Tensor`s, which may use any tensor or size from outside. It may be
called more than once, since a size that turns out to change between steps has to be given a name.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import Pure

from fusec.dialects.dtypes import BOOL, I64, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import control
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.elementwise import Maximum
from fusec.dialects.index import Expr, Index, minimum, names, variable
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
    """Redirects the builder, and so every tensor that it has made, into the block."""
    outer = builder.insert, builder.known, builder.location
    builder.insert = block.add_op
    builder.known = None if builder.known is None else dict(builder.known)
    try:
        yield
    except BaseException:
        block.drop_all_references()
        raise
    finally:
        builder.insert, builder.known, builder.location = outer


def _new_size(builder: GraphBuilder, stem: str) -> Expr:
    return variable(f"{stem}{next(builder.size_numbers)}")


def scalar_integer(builder: GraphBuilder, value: Tensor | Index) -> SSAValue:
    if isinstance(value, Tensor):
        return _insert(
            builder, control.Item.make([value.reshape(()).cast(I64).value], [i64])
        ).result
    return _insert(builder, control.Size.make((), [i64], value=value)).result


def scalar_truth(builder: GraphBuilder, condition: Condition) -> SSAValue:
    if not isinstance(condition, Tensor):
        return _insert(builder, control.Holds.make((), [i1], constraint=condition)).result
    return _insert(
        builder, control.Item.make([condition.reshape(()).cast(BOOL).value], [i1])
    ).result


def bind(builder: GraphBuilder, integer: SSAValue, stem: str) -> Index:
    op = _insert(builder, control.Bind.make([integer], size=_new_size(builder, stem)))
    return builder.on_bind(op.size)


def size_from(x: Tensor, is_positive: bool = False) -> Index:
    """Binds a tensor's one element as a size. A negative value is an error at run time."""
    return bind(x.builder, scalar_integer(x.builder, x), "bound_" if is_positive else "_n")


def step_from(x: Tensor) -> Index:
    """Binds a tensor's one element, of either sign, as the step of a slice.

    It is spelt as 1 plus a difference of sizes, so that layouts and schedules estimate it as 1.
    """
    above, below = (size_from(each.apply(Maximum, 0)) for each in (x - 1, 1 - x))
    return 1 + above - below


def require(builder: GraphBuilder, constraint: Index, message: str, **params: Any) -> None:
    """Checks a constraint as soon as its sizes are bound, and so before the checks of any op."""
    op = _insert(builder, control.Require.make(constraint=constraint, message=message, **params))
    first: Operation = op
    while (previous := first.prev_op) is not None and _may_follow(previous, constraint):
        first = previous
    if first is not op:
        op.detach()
        Rewriter.insert_op(op, InsertPoint.before(first))


def _may_follow(op: Operation, constraint: Index) -> bool:
    if isinstance(op, control.Bind | control.BindShape):
        return names(constraint).isdisjoint(op.binds())
    return op.has_trait(Pure)


def require_equal(
    builder: GraphBuilder, left: Index, right: Index, message: str, **params: Any
) -> None:
    require(builder, minimum(left - right, right - left), message, **params)


def named(builder: GraphBuilder, size: Index) -> Index:
    """Returns a new name for a size, which keeps later formulas short. It must not be negative."""
    return bind(builder, scalar_integer(builder, size), "_n")


def sized(builder: GraphBuilder, value: SSAValue) -> Tensor:
    """Returns the tensor, with a new name for each size that has none."""
    if not control.is_unsized(value.type):
        return Tensor(builder, value)
    shape, dtype = control.pattern_of(value.type)
    spec = Spec(tuple(_new_size(builder, "_n") if n is None else n for n in shape), dtype)
    op = _insert(builder, control.BindShape.make([value], [tensor_type(spec)]))
    pairs = zip(shape, spec.shape, strict=True)
    known = tuple(builder.on_bind(variable(str(b))) if a is None else a for a, b in pairs)
    x = Tensor(builder, op.result)
    return x if known == x.shape else x.slice([0] * x.rank, known)


@dataclass(frozen=True)
class Joined:
    """The type of a value that comes by several paths. A size on which they differ is None."""

    shape: tuple[Index | None, ...]
    dtype: DType

    @classmethod
    def of(cls, x: Tensor) -> "Joined":
        return cls(x.shape, x.dtype)

    def join(self, other: Spec, local: Collection[str] = ()) -> "Joined":
        """Returns the type widened by another path.

        Sizes in `local` are out of scope at the join.
        """
        if self.dtype is not other.dtype or len(self.shape) != other.rank:
            raise FusecError(f"a value is {self.type} on one path, and {other} on another")
        pairs = zip(self.shape, other.shape, strict=True)
        shape = tuple(b if a == b and names(b).isdisjoint(local) else None for a, b in pairs)
        return Joined(shape, self.dtype)

    @property
    def type(self) -> Attribute:
        known = tuple(size for size in self.shape if size is not None)
        if known == self.shape:
            return tensor_type(Spec(known, self.dtype))
        return control.unsized_type([n if type(n) is int else None for n in self.shape], self.dtype)

    def passed(self, x: Tensor) -> SSAValue:
        if None not in self.shape:
            return x.value
        return _insert(x.builder, control.ForgetShape.make([x.value], [self.type])).result

    def restored(self, x: Tensor) -> Tensor:
        """Restores, by a slice, the size names that all paths agree on and an unsized type lost."""
        shape = tuple(a if b is None else b for a, b in zip(x.shape, self.shape, strict=True))
        return x if shape == x.shape else x.slice([0] * x.rank, shape)


def _passed(types: Sequence[Joined], tensors: Sequence[Tensor]) -> list[SSAValue]:
    return [type_.passed(x) for type_, x in zip(types, tensors, strict=True)]


def received(
    builder: GraphBuilder, types: Sequence[Joined], values: Sequence[SSAValue]
) -> list[Tensor]:
    return [type_.restored(sized(builder, x)) for type_, x in zip(types, values, strict=True)]


def _bound_in(*blocks: Block) -> set[str]:
    ops = (op for block in blocks for op in block.ops if isinstance(op, control.ControlOp))
    return {name for op in ops for name in op.binds()}


def _step(
    builder: GraphBuilder, initial: Sequence[Tensor], body: Body, leading: Sequence[Attribute] = ()
) -> tuple[Block, list[Joined], list[Tensor]]:
    """Builds a loop's body, and again with wider types until the new states have them too.

    It returns the block, the states' types, and any further tensors that the body gives.
    """
    types, count = [Joined.of(x) for x in initial], len(leading)
    while True:
        block = Block(arg_types=[*leading, *(each.type for each in types)])
        with _inside(builder, block):
            counters = [bind(builder, x, "_i") for x in block.args[:count]]
            given = list(body(*counters, *received(builder, types, block.args[count:])))
            if len(given) < len(types):
                raise _miscounted(types, given)
            widened = [type_.join(x.spec) for type_, x in zip(types, given, strict=False)]
            if widened == types:
                _insert(builder, scf.YieldOp(*_passed(types, given[: len(types)])))
                return block, types, given[len(types) :]
        block.drop_all_references()
        types = widened


def _miscounted(states: Sequence[object], given: Sequence[object]) -> FusecError:
    return FusecError(f"a loop carries {len(states)} values, and gives {len(given)}")


def _loop_body(
    builder: GraphBuilder, states: Sequence[Tensor], body: Body, leading: Sequence[Attribute] = ()
) -> tuple[Block, list[Joined]]:
    block, types, extra = _step(builder, states, body, leading)
    if extra:
        block.drop_all_references()
        raise _miscounted(states, [*states, *extra])
    return block, types


def extra_results(
    builder: GraphBuilder, states: Sequence[Tensor], body: Body
) -> list[tuple[tuple[Index | None, ...], DType]]:
    """Returns the shape and type of each tensor that `body(i, *states)` gives after the states.

    A size that may differ between steps is None. The body's ops are built, and then dropped.
    """
    block, _, extra = _step(builder, states, body, [i64])
    local = _bound_in(block)
    block.drop_all_references()
    return [(Joined.of(x).join(x.spec, local).shape, x.dtype) for x in extra]


def for_loop(
    builder: GraphBuilder, count: Tensor | Index, states: Sequence[Tensor], body: Body
) -> list[Tensor]:
    """Replaces the states `count` times with `body(i, *states)`, where `i` is a size."""
    return _counted(builder, count, states, *_loop_body(builder, states, body, [i64]))


def repeat(
    builder: GraphBuilder, count: Index, states: Sequence[Tensor], body: Body
) -> list[Tensor]:
    """Replaces the states `count` times with `body(*states)`. It binds no counter."""
    block, types = _loop_body(builder, states, body)
    block.insert_arg(i64, 0)
    return _counted(builder, count, states, block, types)


def _counted(
    builder: GraphBuilder,
    count: Tensor | Index,
    states: Sequence[Tensor],
    block: Block,
    types: Sequence[Joined],
) -> list[Tensor]:
    initial = _passed(types, states)
    high, low, step = (scalar_integer(builder, each) for each in (count, 0, 1))
    loop = _insert(builder, scf.ForOp(low, high, step, initial, block))
    return received(builder, types, loop.results)


def while_loop(
    builder: GraphBuilder, states: Sequence[Tensor], condition: Callable[..., Condition], body: Body
) -> list[Tensor]:
    """Replaces the states with `body(*states)` for as long as `condition(*states)` holds."""
    after, types = _loop_body(builder, states, body)
    with _inside(builder, before := Block(arg_types=after.arg_types)):
        current = [sized(builder, x) for x in before.args]
        restored = [type_.restored(x) for type_, x in zip(types, current, strict=True)]
        goes_on = scalar_truth(builder, condition(*restored))
        _insert(builder, scf.ConditionOp(goes_on, *_passed(types, current)))
    loop = scf.WhileOp(_passed(types, states), after.arg_types, Region(before), Region(after))
    return received(builder, types, _insert(builder, loop).results)


def branch(builder: GraphBuilder, condition: Condition, then: Body, other: Body) -> list[Tensor]:
    """Returns the results of `then()` if the condition holds, and else those of `other()`."""
    blocks, results = (Block(), Block()), []
    try:
        for block, body in zip(blocks, (then, other), strict=True):
            with _inside(builder, block):
                results.append(body())
        if len(results[0]) != len(results[1]):
            raise FusecError(f"the branches give {len(results[0])} and {len(results[1])} results")
        local = _bound_in(*blocks)
        types = [Joined.of(a).join(b.spec, local) for a, b in zip(*results, strict=True)]
    except BaseException:
        for block in blocks:
            block.drop_all_references()
        raise
    for block, given in zip(blocks, results, strict=True):
        with _inside(builder, block):
            _insert(builder, scf.YieldOp(*_passed(types, given)))
    truth = scalar_truth(builder, condition)
    op = scf.IfOp(truth, [each.type for each in types], [blocks[0]], [blocks[1]])
    return received(builder, types, _insert(builder, op).results)


def call_host(
    builder: GraphBuilder, callee: str, operands: Sequence[Tensor], types: Sequence[Attribute]
) -> list[Tensor]:
    op = control.CallHost.make([x.value for x in operands], types, callee=callee)
    op.check()
    return [sized(builder, x) for x in _insert(builder, op).results]
