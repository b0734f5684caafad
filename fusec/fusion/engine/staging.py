"""Turns a block of primitives into stages, and finds the dependencies between them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Self

from xdsl.ir import Operation, SSAValue

from fusec.dialects.control import reads_of
from fusec.dialects.function import estimate
from fusec.dialects.graph.accumulations import Check, MultiTensorReduction, ScatterAdd
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Concat, Indexing
from fusec.dialects.graph.reductions import Reduction, Scan
from fusec.dialects.graph.scatters import AssignAt
from fusec.dialects.graph.storage import Assign, Barrier
from fusec.dialects.index import (
    Index,
    Indices,
    calls,
    coefficient,
    dot,
    exact_quotient,
    names,
    substitute,
    terms,
    variable,
)
from fusec.dialects.ranges import Extents, is_nonnegative
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.fusion.engine.elements import ReadFinder
from fusec.fusion.engine.policy import MAX_FUSED_PIECES
from fusec.fusion.engine.roots import FUSABLE, assigned_stack
from fusec.fusion.engine.stages import Access, Dependency, Stage
from fusec.transforms.layout_analysis import (
    Layouts,
    Steps,
    fixed_layout,
    layout_following,
    memory_order,
    steps_of,
)


def has_pieces(op: Operation) -> bool:
    """Returns whether the op runs as several stages, one for each operand."""
    is_many = isinstance(op, Concat | MultiTensorReduction) and len(op.operands) > 1
    return is_many or assigned_stack(op) is not None


class Staging:
    """The stages of some ops, in an order in which they can run.

    With `split_pieces`, a concat or a multi-tensor reduction is a stage for each operand. That is
    how they run, but an op cannot be shared between regions, so fusion sees them whole.
    """

    def __init__(
        self,
        ops: Sequence[Operation],
        inlined: Collection[Operation],
        layouts: Layouts,
        split_pieces: bool = False,
    ) -> None:
        self.layouts = layouts
        self.split_pieces = split_pieces
        self.inlined = inlined
        self.stages: list[Stage] = []
        self._writes: dict[SSAValue, Access] = {}
        for op in sorted(ops, key=lambda op: isinstance(op, Assign)):
            if op not in self.inlined:
                self._add_op(op)
        self._link()

    @classmethod
    def of_kernel(
        cls, ops: Sequence[Operation], inlined: Collection[Operation], layouts: Layouts
    ) -> Self:
        """Returns the stages as they run. It takes only the layouts of values from outside."""
        own = set(ops)
        outside = (x for op in ops for x in op.operands if x.owner not in own)
        return cls(ops, inlined, {x: layouts[x] for x in outside}, split_pieces=True)

    def _add_op(self, op: Operation) -> None:
        if (strides := fixed_layout(op)) is not None:
            self.layouts[op.results[0]] = strides
        if not isinstance(op, FUSABLE):
            self._add_opaque(op)
        elif isinstance(op, AssignAt):
            self._add(op, op.operands[1], op.argument, lambda index: index)
        elif isinstance(op, Assign) and self.split_pieces and assigned_stack(op) in self.inlined:
            self._add_stores(op)
        elif isinstance(op, Assign):
            self._add(op, op.operands[1], op.argument, op.destination)
        elif isinstance(op, Reduction) and op.count != 0:
            self._add(op, op.operands[0], op.result, lambda index: op.drop_reduced(index, 0))
        elif isinstance(op, Contract):
            self._add(op, op.result, op.result, op.kept)
        elif isinstance(op, Scan | ScatterAdd):
            self._add(op, op.operands[0], op.result, lambda index: index)
        elif isinstance(op, Concat | MultiTensorReduction) and (
            self.split_pieces or not has_pieces(op)
        ):
            self._add_pieces(op)
        elif isinstance(op, MultiTensorReduction) or (
            isinstance(op, Concat) and len(op.operands) > MAX_FUSED_PIECES
        ):
            self._add_opaque(op)
        else:
            self._add(op, op.result, op.result, lambda index: index)

    def _add_pieces(self, op: Concat | MultiTensorReduction) -> None:
        if isinstance(op, MultiTensorReduction):
            for number, operand in enumerate(op.operands):
                self._add(op, operand, op.result, _always(op.place(number)))
            return
        for operand, origin in zip(op.operands, op.origins(), strict=True):
            self._add(op, operand, op.result, _shifted_by(origin))

    def _add_stores(self, op: Assign) -> None:
        stack = assigned_stack(op)
        assert stack is not None
        for operand, origin in zip(stack.operands, stack.origins(), strict=True):
            self._add(op, operand, op.argument, _shifted_by(origin, op.destination))

    def _add_opaque(self, op: Operation) -> None:
        backward_slice, leaves = self._backward_slice(reads_of(op))
        checks_bounds = any(
            isinstance(x, Check) or (isinstance(x, Indexing) and x.is_checked)
            for x in (*backward_slice, *op.walk())
        )
        reads = [Access(leaf) for leaf in leaves]
        self.stages.append(
            Stage(len(self.stages), op, backward_slice, reads, checks_bounds=checks_bounds)
        )
        for result in op.results:
            self.layouts[result] = fixed_layout(op) or dense_strides(spec_of(result).shape)
        if isinstance(op, Barrier):
            self.layouts[op.result] = self.layouts[op.operands[0]]

    def _backward_slice(self, values: Sequence[SSAValue]) -> tuple[list[Operation], list[SSAValue]]:
        """Returns the inlined ops that compute these values, and the tensors that those read."""
        backward_slice: dict[Operation, None] = {}
        leaves: dict[SSAValue, None] = {}
        pending = list(values)
        while pending:
            value = pending.pop()
            if not isinstance(op := value.owner, GraphOp) or op not in self.inlined:
                leaves[value] = None
            elif op not in backward_slice:
                backward_slice[op] = None
                pending += op.operands
        return list(backward_slice), list(leaves)

    def _add(
        self, op: GraphOp, source: SSAValue, target: SSAValue, place: Callable[[Indices], Indices]
    ) -> None:
        """Adds the stage that puts `source[index]` at `target[place(index)]`."""
        shape = op.domain if isinstance(op, Contract) else spec_of(source).shape
        extents = {f"i.{axis}": size for axis, size in enumerate(shape) if size != 1}
        index: Indices = tuple(0 if n == 1 else variable(f"i.{a}") for a, n in enumerate(shape))
        scatters = isinstance(op, ScatterAdd | AssignAt)
        in_order = op.axis if isinstance(op, Scan) else 0 if scatters else None
        in_order = op.batch if isinstance(op, AssignAt) else in_order
        scanned = None if in_order is None or shape[in_order] == 1 else str(index[in_order])
        columns = (
            str(index[op.long_axes[-1]]) if isinstance(op, Contract) and op.long_axes else None
        )
        # A micro-kernel takes neighbouring terms together, so they stay in one loop.
        grouped = None
        if isinstance(op, Contract) and (op.dot or op.nibbles):
            grouped = str(index[op.reduced_axes[-1]])
        guides: list[SSAValue] = []
        while True:
            finder = ReadFinder(self.inlined, extents, f"g{len(self.stages)}")
            written = place(index)
            if 0 in shape:
                break
            if isinstance(op, ScatterAdd | AssignAt):
                written = finder.scattered(op, index)
            if source.owner is not op:
                finder.element(source, index)
            elif not isinstance(op, Reduction):
                finder.compute(op, index)
            splits = [*_splits(finder, extents)]
            # A chain of products must agree on its rows, whatever one of them reads.
            if not (isinstance(op, Contract) and op.blocked):
                splits += self._inherited_splits(finder, extents)
            if not splits:
                break
            guides += (tensor for tensor, _ in finder.reads if self._may_guide(tensor))
            whole = {scanned, columns, grouped, *self._loops_of_contractions(finder)}
            split = next((s for s in splits if s[0] not in whole), None)
            if split is None:
                break
            extents, index = _split_loop(extents, index, *split)

        backward_slice, leaves = self._backward_slice(
            reads_of(op) if scatters or source.owner is op else [source]
        )
        reads = [Access(tensor, at, finder.extents) for tensor, at in finder.reads]
        write = Access(target, written, extents)
        self._writes[target] = write
        order = self._loop_order(extents, reads, write, finder.follows)
        kept = {name for at in written for name in names(at)} | {scanned}
        if columns:
            order = sorted(extents, key=lambda name: (name == columns, name not in kept))
        if target not in self.layouts:
            self.layouts[target] = layout_following(spec_of(target).shape, written, order)
        # A tensor that no element needs still has to exist before the ops that name it.
        unread = set(leaves).difference(read.tensor for read in reads)
        stage = Stage(
            len(self.stages),
            op,
            [*backward_slice, *op.views()] if isinstance(op, Assign) else backward_slice,
            reads + [Access(leaf) for leaf in leaves if leaf in unread],
            write,
            source,
            index,
            {name: extents[name] for name in order},
            frozenset(extents.keys() - kept),
            scanned,
            finder.checks_bounds or isinstance(op, Check),
            columns,
            guides,
        )
        self.stages.append(stage)

    def _loop_order(
        self, extents: Extents, reads: Sequence[Access], write: Access, follows: dict[str, Index]
    ) -> list[str]:
        def steps(access: Access) -> Steps:
            if access.index is None or access.tensor not in self.layouts:
                return {}
            address = dot(access.index, self.layouts[access.tensor])
            # A gather's result lies as its table does, with its new loops for the gathered axis.
            new = {name: at for name, at in follows.items() if names(at).isdisjoint(names(address))}
            return steps_of(substitute(address, new), extents)

        if len(extents) < 2:
            return list(extents)
        return memory_order(extents, [*map(steps, reads)], steps(write))

    def _may_guide(self, tensor: SSAValue) -> bool:
        """Returns whether the loops that wrote the tensor may cause or prevent a reader's split."""
        if (write := self._writes.get(tensor)) is None:
            return False
        return isinstance(tensor.owner, Contract) or any(
            x.unit != 1 for x in write.coordinates.values()
        )

    def _inherited_splits(
        self, finder: ReadFinder, extents: Extents
    ) -> Iterator[tuple[str, Index]]:
        """Yields the splits that make a loop match the several loops that wrote its axis."""
        for tensor, index in finder.reads:
            coordinates = (
                self._writes[tensor].coordinates.values() if tensor in self._writes else ()
            )
            for axis, unit, base in coordinates:
                for name in sorted(names(index[axis]) & extents.keys()) if unit != 1 else ():
                    if coefficient(index[axis], name) == 1 and extents[name] == unit * base:
                        yield name, unit

    def _loops_of_contractions(self, finder: ReadFinder) -> Iterator[str]:
        """Yields the loops that can be shared with a contraction, as long as they are not split."""
        for tensor, index in finder.reads:
            if isinstance(tensor.owner, Contract) and tensor in self._writes:
                for axis, _, base in self._writes[tensor].coordinates.values():
                    if base == spec_of(tensor).shape[axis]:
                        yield str(index[axis])

    def _is_ordered_anyway(self, reader: Stage, store: Stage) -> bool:
        """Returns whether a reader cannot end up in a later kernel than a plain store."""
        if type(store.op) is not Assign:
            return False
        return reader.op is store.op.operands[1].owner or (
            self.split_pieces and has_pieces(store.op)
        )

    def _link(self) -> None:
        writers: dict[SSAValue, list[tuple[Stage, Access]]] = defaultdict(list)
        readers: dict[SSAValue, list[tuple[Stage, Access]]] = defaultdict(list)
        # A store checks its own positions only in a function that assigns no argument.
        checkers = [x for x in self.stages if x.checks_bounds and not isinstance(x.op, AssignAt)]
        for stage in self.stages:
            for read in stage.reads:
                stage.dependencies += [
                    Dependency(s, stage, w, read) for s, w in writers[read.tensor]
                ]
                readers[read.tensor].append((stage, read))
            if isinstance(stage.op, Assign):
                write = stage.write
                assert write is not None
                stage.dependencies += [
                    Dependency(s, stage, r, write)
                    for s, r in readers[write.tensor]
                    if not (self._is_ordered_anyway(s, stage) and _are_apart(r, write))
                ]
                # A failed bounds check must leave the caller's arrays as they were.
                stage.dependencies += [Dependency(s, stage, write, write, True) for s in checkers]
            else:
                for write in [stage.write] if stage.write else map(Access, stage.op.results):
                    writers[write.tensor].append((stage, write))


def _are_apart(read: Access, write: Access) -> bool:
    """Returns whether a read of an assigned tensor is beside the stored window, or in its gaps."""
    if read.index is None or write.index is None or read.index == write.index:
        return False
    apart = {name: variable(f"stored.{name}") for name in write.extents}
    extents = {**read.extents, **{str(apart[name]): n for name, n in write.extents.items()}}
    pairs = zip(read.index, write.index, strict=True)
    gaps = (at - substitute(stored, apart) for at, stored in pairs)
    return any(_is_never_zero(gap, extents) for gap in gaps)


def _is_never_zero(gap: Index, extents: Extents) -> bool:
    unit = math.gcd(*(scale for monomial, scale in terms(gap).items() if monomial))
    is_between = unit > 1 and terms(gap).get((), 0) % unit != 0
    return is_between or any(is_nonnegative(side - 1, extents) for side in (gap, -gap))


def _always(place: Indices) -> Callable[[Indices], Indices]:
    return lambda _: place


def _shifted_by(
    origin: Indices, place: Callable[[Indices], Indices] = tuple
) -> Callable[[Indices], Indices]:
    return lambda index: place(tuple(i + start for i, start in zip(index, origin, strict=True)))


def _splits(finder: ReadFinder, extents: Extents) -> Iterator[tuple[str, Index]]:
    """Yields each loop to split, with its inner extent, so that a reshape's division disappears."""
    for _, index in finder.reads:
        for call in (call for at in index for call in calls(at) if call.function == "floordiv"):
            for name in sorted(names(call.left) & extents.keys()):
                slope = coefficient(call.left, name)
                if slope is None:
                    continue
                inner = exact_quotient(call.right, abs(slope) if isinstance(slope, int) else slope)
                if inner is None or inner == 1 or estimate(inner) < 1:
                    continue
                if exact_quotient(extents[name], inner) not in (None, 1):
                    yield name, inner


def _split_loop(
    extents: Extents, index: Indices, name: str, inner: Index
) -> tuple[dict[str, Index], Indices]:
    high, low = f"{name}.0", f"{name}.1"
    split: dict[str, Index] = {}
    for each, extent in extents.items():
        split |= {high: extent // inner, low: inner} if each == name else {each: extent}
    joined = {name: variable(high) * inner + variable(low)}
    return split, tuple(substitute(at, joined) for at in index)
