"""How a contraction's operands lie in memory, and a copy of the first that suits it better."""

import math

from xdsl.ir import OpResult, SSAValue

from fusec.dialects.function import Sizes, argument_strides, estimate, function_around
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import After, Broadcast, Movement, Pad, View, beneath_views
from fusec.dialects.graph.sources import Fill
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, Indices, coefficient, dot, names, variable
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.fusion.engine.layouts import Layouts

NARROW = 64
"""Terms that lie this many elements apart still share pages, and spread over the cache."""
FAR, MANY_COLUMNS = 512, 128
"""What makes it worth turning an operand that was computed just before, and is still in cache."""


def _along(axis: int, rank: int) -> Indices:
    return tuple(variable("i") if each == axis else 0 for each in range(rank))


def _own_strides(value: SSAValue, given: Layouts) -> Indices:
    order = value.owner.order if isinstance(value.owner, Copy) else None
    return given.get(value) or dense_strides(spec_of(value).shape, order)


def _inherited_step(value: SSAValue, index: Indices, given: Layouts) -> float:
    """In the tensor whose layout a computed value will follow."""
    while isinstance(value, OpResult):
        if isinstance(op := value.owner, FusionRegion):
            value = op.yielded[value.index]
        elif isinstance(op, Movement):
            piece = op.pieces(index)[0]
            value, index = op.operands[piece.operand], piece.at
        elif isinstance(op, Elementwise) and (full := _full_operands(op)):
            value = full[0]
        else:
            break
    return abs(estimate(coefficient(dot(index, _own_strides(value, given)), "i") or 0)) or math.inf


def _full_operands(op: Elementwise) -> list[SSAValue]:
    full = (x for x in op.operands if spec_of(x).shape == op.spec.shape)
    return [x for x in full if not isinstance(x.owner, Broadcast | Fill)]


def step_along(op: Contract, operand: int, axis: int) -> Index | None:
    """In elements. Only an argument has a layout yet, so that of anything else is an estimate."""
    given = argument_strides(function_around(op))
    value, index = op.operands[operand], _along(axis, len(op.domain))
    while isinstance(view := value.owner, View):
        value, index = view.operands[0], view.source(index)
    strides, shape = _own_strides(value, given), spec_of(value).shape
    if isinstance(value.owner, FusionRegion | Movement | Elementwise):
        steps = [_inherited_step(value, _along(a, len(shape)), given) for a in range(len(shape))]
        strides = dense_strides(shape, sorted(range(len(shape)), key=lambda a: -steps[a]))
    return coefficient(dot(index, strides), "i")


def is_worth_turning(op: Contract) -> bool:
    """Whether the first operand's terms lie far apart, and many panels read them."""
    sizes, source = Sizes(function_around(op)), beneath_views(op.operands[0])
    source = source.owner.operands[0] if isinstance(source.owner, Pad) else source
    step, columns = (FAR, MANY_COLUMNS) if isinstance(source, OpResult) else (NARROW + 1, NARROW)
    last_term = [axis for axis in op.reduced_axes if op.domain[axis] != 1][-1]
    return sizes.at_least(step_along(op, 0, last_term) or 0, step) and sizes.at_least(
        op.domain[op.long_axes[-1]], columns
    )


def turned(op: Contract, a: Tensor) -> Tensor:
    """A copy with the terms last. It is made beneath any views that repeat, as windows do."""
    index = tuple(variable(f"t{axis}") if n != 1 else 0 for axis, n in enumerate(a.shape))
    chain = [(a.value, index)]
    while isinstance(view := chain[-1][0].owner, View) and not isinstance(view, After):
        chain.append((view.operands[0], view.source(chain[-1][1])))
    depth = min(range(len(chain)), key=lambda n: estimate(spec_of(chain[n][0]).size))
    smallest, index = chain[depth]
    terms = [max((t for t in op.reduced_axes if f"t{t}" in names(at)), default=-1) for at in index]
    order = tuple(sorted(range(len(index)), key=terms.__getitem__))
    value = Tensor(a.builder, smallest).apply(Copy, order=order).value
    for above, _ in reversed(chain[:depth]):
        assert isinstance(above.owner, View)
        a.builder.insert(view := above.owner.clone({above.owner.operands[0]: value}))
        value = view.result
    return Tensor(a.builder, value)
