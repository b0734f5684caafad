"""The one rule for how a computed tensor lies in memory, and an analysis that applies it early.

Some ops fix their result's layout. Any other result follows the tensors that it is computed from,
each of which votes for an order of the loops. The fusion engine holds that vote for each stage.
A pass that runs before fusion asks `LayoutAnalysis`, which holds it for each op.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue

from fusec.dialects.control import beneath_fences, host_ops, inner_blocks, is_boundary
from fusec.dialects.function import argument_strides, estimate
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.accumulations import Accumulation
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.control import Fence, is_sized
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import (
    Concat,
    Gather,
    Movement,
    Reshape,
    Transpose,
    View,
    beneath_views,
)
from fusec.dialects.graph.reductions import Reduction, Scan
from fusec.dialects.graph.sources import Data, Fill, Iota
from fusec.dialects.graph.storage import Barrier, Copy
from fusec.dialects.index import (
    Index,
    Indices,
    coefficient,
    dot,
    names,
    product,
    substitute,
    variable,
)
from fusec.dialects.nn.convolution import Conv, is_stencil
from fusec.dialects.nn.windowed import channels_last
from fusec.dialects.placement import placement_of
from fusec.dialects.ranges import Extents
from fusec.dialects.tensors import Spec, broadcast_index, dense_strides, spec_of

Layouts = dict[SSAValue, Indices]
"""The strides, in elements, of each tensor that is in memory."""
Steps = Mapping[str, int]
"""The stride of an access along each loop, in elements. Loops that it ignores are absent."""


def given_layouts(function: FuncOp) -> Layouts:
    """Returns the layouts of the arguments, and those of the constants and of control flow."""
    layouts = argument_strides(function)
    for op in host_ops(function.body.block):
        if isinstance(op, Data) or is_boundary(op):
            for value in (*op.results, *(x for block in inner_blocks(op) for x in block.args)):
                if is_sized(value.type):
                    dense = dense_strides(spec_of(value).shape)
                    layouts[value] = layouts.get(beneath_fences(value), dense)
    return layouts


def convolution_order(weight: Spec, groups: int) -> tuple[int, ...] | None:
    """Returns the order of a convolution's result, unless it is a stencil and follows its image."""
    return None if is_stencil(weight, groups) else channels_last(weight.rank)


def fixed_layout(op: Operation) -> Indices | None:
    """Returns the strides of the op's result, if they do not depend on those of its operands."""
    if isinstance(op, Copy | Concat) and op.order is not None:
        return dense_strides(op.spec.shape, op.order)
    if isinstance(op, Conv) and (order := convolution_order(op.operand_specs[1], op.groups)):
        return dense_strides(op.spec.shape, order)
    return dense_strides(op.spec.shape) if isinstance(op, Contract | Accumulation) else None


def steps_of(address: Index, extents: Extents) -> Steps:
    """Returns each loop's step. Where a reshape divides a loop, it is the first that counts."""
    steps = {name: coefficient(address, name) for name in extents}
    for name in [name for name, step in steps.items() if step is None]:
        origin = dict.fromkeys(extents, 0)
        start = substitute(address, origin)
        moves = (substitute(address, origin | {name: 1 << n}) - start for n in range(4))
        steps[name] = next(filter(None, moves), None)
    return {name: abs(estimate(step)) for name, step in steps.items() if step}


def memory_order(extents: Extents, reads: Sequence[Steps], write: Steps) -> list[str]:
    """Returns the loops, slowest first. Each access votes with the elements that it touches."""
    order = list(extents)
    votes: Counter[tuple[str, str]] = Counter()
    for steps in (*reads, write):
        # A strided store costs more than a strided load.
        weight = estimate(product(extents[name] for name in steps)) + (steps is write)
        for slow, fast in permutations(steps, 2):
            if steps[slow] > steps[fast]:
                votes[slow, fast] += weight
    for name in list(order):
        position = target = order.index(name)
        for earlier in reversed(range(position)):
            preference = votes[name, order[earlier]] - votes[order[earlier], name]
            if preference < 0:
                break
            if preference > 0:
                target = earlier
        order.insert(target, order.pop(position))
    return order


def layout_following(shape: Indices, index: Indices, order: Sequence[str]) -> Indices:
    """Returns dense strides that follow the loops. An axis with several goes by the fastest."""
    ranks: list[int] = []
    for at in index:
        positions = [position for position, name in enumerate(order) if name in names(at)]
        ranks.append(max(positions, default=ranks[-1] if ranks else -1))
    return dense_strides(shape, sorted(range(len(ranks)), key=ranks.__getitem__))


def is_channelwise(op: Contract) -> bool:
    """Returns whether both operands vary by column, as those of a depthwise convolution do."""
    a, b, *_ = op.operand_specs
    return any(1 not in (a.shape[axis], b.shape[axis]) for axis in op.long_axes[-1:])


def stored_beneath(value: SSAValue) -> SSAValue:
    """Returns the tensor in memory that a contraction reads for this operand.

    That is what lies beneath its views, unless they regroup a transposed result, as attention's
    heads do. Its producer can then store it in the order in which it is read.
    """
    while isinstance(op := value.owner, View):
        if isinstance(op, Reshape) and isinstance(op.operands[0].owner, Transpose):
            new, old = (x.rank - x.shape.count(1) for x in (op.spec, *op.operand_specs))
            if new < old and isinstance(beneath_views(value).owner, (Contract, Elementwise)):
                break
        value = op.operands[0]
    return value


def _reads(op: Operation, index: Indices) -> Iterator[tuple[SSAValue, Indices]]:
    """Yields each tensor that the op reads for one element, beneath its views, with the index."""
    if isinstance(op, Movement):
        reads = [(op.operands[piece.operand], piece.at) for piece in op.pieces(index)]
    elif isinstance(op, Gather):
        reads = [(op.operands[0], index)]
    else:
        reads = [(x, broadcast_index(index, spec_of(x).shape)) for x in op.operands]
    for value, at in reads:
        while isinstance(view := value.owner, View):
            value, at = view.operands[0], view.source(at)
        if not isinstance(value.owner, Fill | Iota):
            yield value, at


class LayoutAnalysis:
    """Predicts the layout that each tensor gets if it is stored. One object serves one pass."""

    def __init__(self) -> None:
        self._known: Layouts = {}

    def strides(self, value: SSAValue) -> Indices:
        pending = [value]
        while value not in self._known:
            if missing := [x for x in self._sources(pending[-1]) if x not in self._known]:
                pending += missing
            elif (ready := pending.pop()) not in self._known:
                self._known[ready] = self._infer(ready)
        return self._known[value]

    def order(self, value: SSAValue) -> tuple[int, ...]:
        """Returns the axes, slowest first. An axis of length 1 may stand anywhere."""
        strides = self.strides(value)
        return tuple(sorted(range(len(strides)), key=lambda axis: -abs(estimate(strides[axis]))))

    def step_along(self, value: SSAValue, axis: int) -> Index | None:
        """Returns how far apart an operand's elements lie along an axis, unless that varies."""
        index: Indices = tuple(variable("i") * (a == axis) for a in range(spec_of(value).rank))
        stored = stored_beneath(value)
        while value is not stored and isinstance(view := value.owner, View):
            value, index = view.operands[0], view.source(index)
        return coefficient(dot(index, self.strides(stored)), "i")

    def _sources(self, value: SSAValue) -> Sequence[SSAValue]:
        """Returns the tensors on whose layouts this one's depends."""
        if not isinstance(value, OpResult) or placement_of(op := value.op) == "library":
            return ()
        if isinstance(op, FusionRegion):
            return [op.yielded[value.index]]
        if isinstance(op, Barrier | Fence):
            return [op.operands[value.index]]
        if isinstance(op, Gather) and [x.rank for x in op.operand_specs[1:]] == [1]:
            return [beneath_views(op.operands[0])]
        follows = isinstance(op, Elementwise | Movement | Copy | Reduction | Scan | Composite)
        return [*map(beneath_views, op.operands)] if follows and fixed_layout(op) is None else ()

    def _infer(self, value: SSAValue) -> Indices:
        op, shape = value.owner, spec_of(value).shape
        if isinstance(op, Block):
            if isinstance(function := op.parent_op(), FuncOp):
                self._known.update(argument_strides(function))
            return self._known.get(value) or dense_strides(shape)
        if 0 in shape or not (sources := self._sources(value)):
            return fixed_layout(op) or dense_strides(shape)
        if isinstance(op, FusionRegion | Barrier | Fence):
            return self._known[sources[0]]
        if isinstance(op, Composite):
            parts = op.expand((block := Block()).add_op)
            self._known.update(zip(op.results, [*map(self.strides, parts)], strict=True))
            block.drop_all_references()
            return self._known[value]
        return self._vote(op, shape) if len(shape) - shape.count(1) > 1 else dense_strides(shape)

    def _vote(self, op: Operation, shape: Indices) -> Indices:
        domain = op.operand_specs[0].shape if isinstance(op, Reduction) else shape
        extents = {f"i.{axis}": size for axis, size in enumerate(domain) if size != 1}
        index = tuple(0 if size == 1 else variable(f"i.{a}") for a, size in enumerate(domain))
        reads = [steps_of(dot(at, self._known[x]), extents) for x, at in _reads(op, index)]
        written = op.drop_reduced(index, 0) if isinstance(op, Reduction) else index
        return layout_following(shape, written, memory_order(extents, reads, {}))
