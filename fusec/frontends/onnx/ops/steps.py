"""Applies a body step after step: by unrolling it, or as a loop whose body is compiled once."""

from collections.abc import Callable, Sequence
from typing import Any

from fusec.dialects.dtypes import I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Flip
from fusec.dialects.graph.moves import picked, stacked
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index
from fusec.dialects.tensors import Spec, tensor_type
from fusec.frontends.onnx.context import Context, DependsOnStep
from fusec.frontends.onnx.model import Unsupported
from fusec.frontends.onnx.parts import Loop, LoopAttr, Repeat, outline, read_by
from fusec.frontends.onnx.statics import ancestors

ALWAYS_UNROLLED = 32
"""So few steps compile quickly, and then run in one native call."""
MOST_UNROLLED = 1024
MOST_PER_CALL = 8
"""Steps of a scan that share the cost of one call from Python, where they divide its length."""

Body = Callable[..., Sequence[Any]]
"""From the states and a row of each scanned tensor, gives new states and the rows of results."""


def unrolled(count: int) -> range:
    if count > MOST_UNROLLED:
        cause = f"loops of more than {MOST_UNROLLED} steps that have to be unrolled"
        raise Unsupported(f"unsupported ops: {cause}")
    return range(count)


def is_long(c: Context, count: Index) -> bool:
    if not c.keeps_loops or isinstance(count, int):
        return c.keeps_loops and isinstance(count, int) and count > ALWAYS_UNROLLED
    return c.sizes.holds(count - 1, checked=True)


def _row_major(x: Tensor) -> Tensor:
    """So that every step has the same layout, and thus the same kernels."""
    return x.apply(Copy, order=tuple(range(x.rank))) if x.rank > 1 else x


def repeated(
    c: Context,
    body: Body,
    count: Tensor,
    states: Sequence[Any],
    scanned: Sequence[Tensor] = (),
    length: Index = 0,
    is_conditional: bool = False,
) -> list[Tensor] | None:
    """The last states and the stacks, of `length` rows. None if the steps are not all alike."""
    if not all(isinstance(x, Tensor) for x in states):
        return None
    location, outer = c.builder.location, set(c.varying)
    specs = [*(x.spec for x in states), *(Spec(x.shape[1:], x.dtype) for x in scanned)]
    try:
        with c.stepping(specs) as given:
            results = list(body(*given))
    except (DependsOnStep, FusecError):  # Unrolling it gives the error again, if it is one.
        return None
    finally:
        c.builder.location = location
    if not all(isinstance(x, Tensor) for x in results):
        return None
    if not results or [x.spec for x in results[: len(states)]] != specs[: len(states)]:
        return None
    outputs = [_row_major(x).value for x in results]
    ops = ancestors(outputs, outer)
    read = read_by(ops, outputs, outer)
    part = outline(ops, [*(x.value for x in given), *read], outputs)
    part.function.location = location or part.function.location
    stacks = (Spec((length, *x.shape), x.dtype) for x in results[len(states) :])
    op = Repeat.create(
        operands=[count.value, *(_row_major(x).value for x in (*states, *scanned)), *read],
        result_types=[*map(tensor_type, (*specs[: len(states)], *stacks))],
        properties={"loop": LoopAttr(Loop(part, len(states), len(scanned), is_conditional))},
        location=location,
    )
    c.builder.insert(op)
    c.varying.update(op.results)
    return [Tensor(c.builder, x) for x in op.results]


def scan(
    c: Context, body: Body, states: Sequence[Tensor], scanned: Sequence[Tensor]
) -> list[Tensor]:
    """Along the first axis. It gives the last states, and the stacks."""
    for x in scanned:
        c.sizes.unify(scanned[0].shape[0], x.shape[0])
    if len(lengths := {x.shape[0] for x in scanned}) != 1:
        raise FusecError(f"the scanned inputs have the lengths {sorted(lengths, key=str)}")
    (length,) = lengths
    if is_long(c, length):
        each = max(n for n in range(1, MOST_PER_CALL + 1) if length % n == 0)

        def block(*given: Tensor) -> list[Tensor]:
            return _unrolled_scan(c, body, given[: len(states)], given[len(states) :])

        blocks = [x.reshape((length // each, each, *x.shape[1:])) for x in scanned]
        limit = c.literal([length // each], Spec((), I64))
        if (results := repeated(c, block, limit, states, blocks, length // each)) is not None:
            stacks = (x.reshape((length, *x.shape[2:])) for x in results[len(states) :])
            return [*results[: len(states)], *stacks]
    return _unrolled_scan(c, body, states, scanned)


def _unrolled_scan(
    c: Context, body: Body, states: Sequence[Tensor], scanned: Sequence[Tensor]
) -> list[Tensor]:
    length, count = scanned[0].shape[0], len(states)
    steps: list[Sequence[Tensor]] = []
    for at in unrolled(c.sizes.fix(length)):
        made = body(*states, *(picked(x, 0, at) for x in scanned))
        states = made[:count]
        steps.append(made[count:])
    if not steps:
        blanks = (c.builder.fill(0, x.dtype, x.shape[1:]) for x in scanned)
        return [*states, *map(no_steps, body(*states, *blanks)[count:])]
    return [*states, *(stacked(parts, 0) for parts in zip(*steps, strict=True))]


def no_steps(x: Tensor) -> Tensor:
    """What is stacked up by a loop that never runs, given what one step would give."""
    return x.builder.fill(0, x.dtype, (0, *x.shape))


def ordered(x: Tensor, is_reversed: object) -> Tensor:
    """Along the first axis."""
    return x.apply(Flip, axes=(0,)) if is_reversed else x
