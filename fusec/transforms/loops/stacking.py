"""Builds the ops of all of a loop's steps at once, as `vmap` does.

    for i:                                  a = slice x {start = [0], size = [N]}
      a = slice x {start = [i], size = [1]}  -->
      y = update_slice y, exp(a) {start = [i]}    y = update_slice y, exp(a) {start = [0]}

A value that differs between steps is *stacked*: it gains a first axis. A state is not, since its
windows are read and written for all steps by one op. An inner loop stays, with a batched body.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, Region, SSAValue

from fusec.dialects.control import inner_blocks, own_sizes, terminator_of
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor, select
from fusec.dialects.graph.composites import Composite, MatMul
from fusec.dialects.graph.control import Bind, Holds, Item, Require, is_sized
from fusec.dialects.graph.movement import Broadcast, Slice, UpdateSlice, Window
from fusec.dialects.graph.sources import Fill
from fusec.dialects.index import Index, Indices, coefficient, names, variable
from fusec.dialects.placement import is_apart
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.transforms.control.facts import Counter, Facts
from fusec.transforms.loops.moving import MovingBox, in_each_step
from fusec.transforms.loops.rules import Batched, batched, has_rule, restated
from fusec.transforms.loops.windows import Box, source_axes
from fusec.transforms.patterns import Refusal

UNEVEN = "its steps differ in size"


class Ragged(NamedTuple):
    """An axis whose `size` depends on the step, as in a triangle.

    Every step computes all `length` elements that any needs. Its own start at `shift`, and only
    those are stored. Only a product may sum along the axis, and its terms are masked.
    """

    size: Index
    shift: Index
    length: Index


def ragged_axis(body: Block, counter: Counter) -> Ragged | None:
    for op in body.ops:
        for start, size, _ in op.axes if isinstance(op, Window) else ():
            slope = coefficient(start, counter.name)
            if counter.name in names(size) and isinstance(slope, int):
                shift = slope * (variable(counter.name) - (counter.count - 1) * (slope < 0))
                least = counter.least(-shift - size)
                return None if least is None else Ragged(size, shift, -least)
    return None


def _may_be_ragged(op: Operation) -> bool:
    kinds = ew.Elementwise, Broadcast, Fill, Window, MatMul
    return isinstance(op, kinds) or source_axes(op) is not None


def _reason_against(op: Operation) -> str:
    match op:
        case scf.WhileOp():
            return "it holds a while loop"
        case Item():
            return "each step takes a branch or a size from its own data"
        case Holds():
            return "its steps take different branches"
        case Require():
            return "a check depends on the step"
    return UNEVEN


class Stacker:
    """Batches ops into `block`. It raises a Refusal if it cannot, and the loop is as it was."""

    def __init__(
        self,
        loop: scf.ForOp,
        counter: Counter,
        facts: Facts,
        versions: Collection[SSAValue] = (),
        ragged: Ragged | None = None,
    ) -> None:
        self.loop, self.counter, self.versions, self.ragged = loop, counter, versions, ragged
        self.facts = facts.given(counter.count - 1)
        self.block = Block(arg_types=loop.result_types)
        self.builder = GraphBuilder(self.block.add_op, loop.location)
        self.values: dict[SSAValue, Batched] = {}
        self.unmasked: list[Tensor] = []
        """The factors that meet a mask's zeros. The block is right only if they are finite."""

    def __getitem__(self, value: SSAValue) -> Batched:
        return self.values.get(value) or Batched(Tensor(self.builder, value), False)

    def stacked(self, value: SSAValue) -> Tensor:
        return self[value].stacked(self.counter.count)

    def share(self, value: SSAValue, x: Tensor) -> None:
        """Gives a value of the body the same tensor in every step."""
        self.values[value] = Batched(x, False)

    def discard(self) -> None:
        self.block.drop_all_references()

    def _varies(self, sizes: Iterable[Index]) -> bool:
        return any(self.counter.name in names(size) for size in sizes)

    def _even(self, shape: Indices) -> Indices:
        """Returns a shape that is the same in every step."""
        if (ragged := self.ragged) is not None and shape.count(ragged.size) == 1:
            shape = tuple(ragged.length if size == ragged.size else size for size in shape)
        if self._varies(shape):
            raise Refusal(UNEVEN)
        return shape

    def _even_box(self, op: Window) -> Box:
        box = Box.of(op)
        size = self._even(box.size)
        if self._varies(box.step):
            raise Refusal(UNEVEN)
        if size == box.size:
            return box
        assert self.ragged is not None
        axis = box.size.index(self.ragged.size)
        start = tuple(x - self.ragged.shift * (n == axis) for n, x in enumerate(box.start))
        margins = start[axis], op.operand_specs[0].shape[axis] - start[axis] - size[axis]
        if (
            box.step[axis] != 1
            or self._varies(margins)
            or not all(map(self.facts.assures, margins))
        ):
            raise Refusal(UNEVEN)
        return Box(start, size, box.step)

    def _is_own(self, shape: Indices) -> Tensor:
        """Returns which elements of a stacked, ragged tensor belong to their step."""
        assert self.ragged is not None
        size, shift, length = self.ragged
        rank, ends = len(shape) + 1, (shift, shift + size)
        at = self.builder.iota(length).along(1 + shape.index(size), rank)
        low, high = (in_each_step(x, self.counter, self.builder).along(0, rank) for x in ends)
        return ~(at < low) & (at < high)

    def _window(self, op: Slice | UpdateSlice) -> Batched:
        box, (x, is_stacked), count = self._even_box(op), self[op.operands[0]], self.counter.count
        moving = MovingBox(box, self.counter, self.facts) if self._varies(box.start) else None
        if isinstance(op, Slice):
            if moving is not None:
                return Batched(moving.read(x, is_stacked), True)
            return Batched((box.stacked(count) if is_stacked else box).read(x), is_stacked)
        part = self.stacked(op.operands[1])
        if moving is not None and op.result in self.versions:
            if box.size != op.window_shape:
                part = select(self._is_own(op.window_shape), part, moving.read(x, False))
            return Batched(moving.write(x, part), False)
        if moving is not None or op.result in self.versions or box.size != op.window_shape:
            raise Refusal("a step updates an array of its own at a place that depends on the step")
        return Batched(box.stacked(count).write(self.stacked(op.operands[0]), part), True)

    def _masked(self, op: MatMul, factors: list[Batched]) -> list[Batched]:
        """Returns the factors with zeros for the terms that a step does not have."""
        if not any(x.is_stacked for x in factors):
            raise Refusal(UNEVEN)
        self.unmasked += (x for x, is_stacked in factors if not is_stacked and x.dtype.is_float)
        return [
            Batched(select(self._is_own(spec.shape), x.tensor, 0), True) if x.is_stacked else x
            for x, spec in zip(factors, op.operand_specs, strict=True)
        ]

    def _tensor_op(self, op: GraphOp) -> Batched:
        shape, operands = self._even(op.spec.shape), [self[x] for x in op.operands]
        sizes = [size for spec in (op.spec, *op.operand_specs) for size in spec.shape]
        if self._varies(sizes):
            is_whole = isinstance(op, Window) and self._varies(op.operand_specs[0].shape)
            if self.ragged is None or is_whole or not _may_be_ragged(op):
                raise Refusal(UNEVEN)
        if isinstance(op, Slice | UpdateSlice):
            return self._window(op)
        if isinstance(op, Fill) and not isinstance(op.value, float) and self._varies([op.value]):
            steps = in_each_step(op.value, self.counter, self.builder).cast(op.spec.dtype)
            return Batched(
                steps.along(0, 1 + len(shape)).broadcast_to((*steps.shape, *shape)), True
            )
        if self._varies(op.expressions()) or op.result in self.versions:
            raise Refusal(f"{op.name} depends on the step")
        if isinstance(op, MatMul) and self._varies(op.operand_specs[0].shape[-1:]):
            operands = self._masked(op, operands)
        if any(x.is_stacked for x in operands):
            return Batched(batched(op, (self.counter.count, *shape), *operands), True)
        if isinstance(op, Fill):
            return Batched(self.builder.fill(op.value, op.spec.dtype, shape), False)
        return Batched(restated(op, shape, [x.tensor for x in operands]), False)

    def _passed(self, values: Iterable[SSAValue], like: Iterable[SSAValue]) -> list[SSAValue]:
        pairs = zip(values, like, strict=True)
        return [(self[x].tensor if y in self.versions else self.stacked(x)).value for x, y in pairs]

    def _receive(self, old: Iterable[SSAValue], new: Iterable[SSAValue]) -> None:
        for a, b in zip(old, new, strict=True):
            is_stacked = is_sized(a.type) and a not in self.versions
            self.values[a] = Batched(Tensor(self.builder, b), is_stacked)

    def _structured(self, op: scf.ForOp | scf.IfOp) -> None:
        if not all(is_sized(x.type) and not self._varies(spec_of(x).shape) for x in op.results):
            raise Refusal(UNEVEN)
        stacks = [Spec((self.counter.count, *x.shape), x.dtype) for x in map(spec_of, op.results)]
        pairs = zip(op.results, stacks, strict=True)
        types = [x.type if x in self.versions else tensor_type(stack) for x, stack in pairs]
        is_loop = isinstance(op, scf.ForOp)
        operands = [self[x].tensor.value for x in op.operands[: 3 if is_loop else 1]]
        operands += self._passed(op.operands[3:], op.results) if is_loop else ()
        new = type(op).create(
            operands=operands, result_types=types, regions=[Region() for _ in op.regions]
        )
        new.attributes.update(op.attributes)
        new.location, insert, facts = op.location, self.builder.insert, self.facts
        insert(new)
        for old, region in zip(inner_blocks(op), new.regions, strict=False):
            region.add_block(
                block := Block(arg_types=[old.args[0].type, *types] if is_loop else ())
            )
            self.builder.insert, self.facts = block.add_op, facts.inside(old)
            self._receive(old.args, block.args)
            self.add(list(old.ops)[:-1])
            block.add_op(scf.YieldOp(*self._passed(terminator_of(old).operands, op.results)))
        self.builder.insert, self.facts = insert, facts
        self._receive(op.results, new.results)

    def add(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            self.builder.location = op.location
            if isinstance(op, scf.ForOp | scf.IfOp):
                self._structured(op)
            elif isinstance(op, Bind) and op.size.text == self.counter.name:
                continue
            elif not op.regions and self._is_uniform(op):
                new = op.clone({x: self[x].tensor.value for x in op.operands})
                self.builder.insert(new)
                pairs = zip(op.results, new.results, strict=True)
                self.values |= {a: Batched(Tensor(self.builder, b), False) for a, b in pairs}
            elif isinstance(op, Composite) and not has_rule(op) and not is_apart(op):
                self._decompose(op)
            elif isinstance(op, GraphOp) and len(op.results) == 1:
                try:
                    self.values[op.result] = self._tensor_op(op)
                except FusecError as error:  # The loop fails as it runs, or the rank is too high.
                    raise Refusal(error.cause) from None
            else:
                raise Refusal(_reason_against(op))

    def _decompose(self, op: Composite) -> None:
        parts = Block()
        try:
            results = op.expand(parts.add_op)
            self.add(parts.ops)
        finally:
            parts.drop_all_references()
        self.values |= {old: self[new] for old, new in zip(op.results, results, strict=True)}

    def _is_uniform(self, op: Operation) -> bool:
        """Returns whether the op does the same in every step."""
        if self.counter.name in own_sizes(op) or self.loop.body.block.args[0] in op.operands:
            return False
        if any(x in self.versions for x in op.results):
            return False
        shapes = (spec_of(x).shape for x in op.operands if is_sized(x.type))
        return not any(self[x].is_stacked for x in op.operands) and not any(
            map(self._varies, shapes)
        )
