"""Decides which tensors share memory: updates are made in place, and loops own what they carry.

Kernels give each result new memory. An op may instead take over its operand's if that is a buffer
that nothing reads afterwards (`liveness.py`). Where it cannot, it gets a copy, which usually fuses
with the op that makes the operand.

An argument is updated in place only if the function assigns all of it anyway. An error must
leave the caller's arrays as they were, so checks come first, or else the stores can be undone
(`rollback.py`). Loops may be lent its memory (`lending.py`).

A step of a loop makes one pass over a tensor that it changes. It stores in place, unless the new
elements need their old neighbours (`hazards.py`). It then writes a new tensor, and the loop
alternates between two.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue, Use
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.costs import costs_of
from fusec.dialects.control import (
    LOOPS,
    Segment,
    beneath_fences,
    block_of,
    has_boundaries,
    host_ops,
    in_place_of,
    is_argument,
    is_boundary,
    is_buffer,
    reads_of,
    replace_with_block,
    segments_of,
)
from fusec.dialects.function import Sizes, argument_strides, functions, return_op
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.compaction import LeftPack
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.control import CallHost, Fence, Item, is_sized
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import After, Gather, Slice, UpdateSlice
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.placement import is_apart
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.transforms.control.bounds import is_in_loop
from fusec.transforms.control.chains import LONGEST_FUSED_CHAIN, join_long_chains
from fusec.transforms.control.fences import may_fail, order_by_fences
from fusec.transforms.control.hazards import hazards_of, is_small_part, stencil_updates
from fusec.transforms.control.lending import lend_arguments, settle_loans
from fusec.transforms.control.liveness import Order, late_readers
from fusec.transforms.control.parts import save, save_parts
from fusec.transforms.control.rollback import Rollback
from fusec.transforms.control.segments import is_rematerialized, rematerialize_cheap_ops
from fusec.transforms.control.updates import (
    Update,
    builder_before,
    cancel,
    fenced,
    rearranged,
    split_check,
    store_in_place,
)
from fusec.transforms.ownership import localize_destinations
from fusec.transforms.patterns import apply_patterns, users
from fusec.transforms.simplify import AssignWindowOnly

SMALLEST_UPDATED = 256
"""The size up to which rewriting a whole tensor takes less time than launching a kernel."""


def starts_long_chain(first: Operation) -> bool:
    op: Operation | None = first
    for _ in range(LONGEST_FUSED_CHAIN):
        uses = op.results[0].uses if op else ()
        following = (x.operation for x in uses if x.index == 0)
        op = next((x for x in following if isinstance(x, UpdateSlice | Scatter)), None)
    return op is not None


def _checked_by(op: Operation) -> Sequence[SSAValue]:
    """Returns the values that decide whether the op fails."""
    if not may_fail(op):
        return ()
    return op.operands[1:] if isinstance(op, Gather) else reads_of(op)


def _feeding_checks(ops: list[Operation]) -> set[SSAValue]:
    """Returns the values on which it depends whether any of the ops fails."""
    found: set[SSAValue] = set()
    for op in reversed(ops):
        found.update(_checked_by(op) if found.isdisjoint(op.results) else reads_of(op))
    return found


def _dependents(sources: list[Operation], ops: list[Operation]) -> list[Operation]:
    """Returns the ops that read the results of the sources, directly or not."""
    reached, found = {x for op in sources for x in op.results}, []
    for op in ops:
        if not reached.isdisjoint(reads_of(op)):
            reached.update(op.results)
            found.append(op)
    return found


def _can_defer(checks: list[Operation], ops: list[Operation]) -> bool:
    """Returns whether the checks, and so every assignment, can move to the end of the ops."""
    regions = (op for op in ops if isinstance(op, FusionRegion))
    if any(isinstance(x, Assign) for region in regions for x in region.body.ops):
        return False
    return all(isinstance(op, Check) and op.result.first_use is None for op in checks)


def _is_large(value: SSAValue) -> bool:
    return not isinstance(size := spec_of(value).size, int) or size > SMALLEST_UPDATED


def _save_broadcast_parts(update: Update) -> None:
    """Copies what the new value broadcasts from the base, as an outer product's row and column."""
    if isinstance(op := update.op, UpdateSlice):
        hazards = hazards_of([op.operands[1]], lambda x: x is update.base, op)
        for part, sources in hazards.broadcast.items():
            if sources and part is not update.base:
                save(part)


def _buffer_for(value: SSAValue) -> SSAValue:
    """Returns a buffer in which an op's result is stored as it is computed."""
    op = value.owner
    assert isinstance(op, Operation) and op.next_op is not None
    builder, order = builder_before(op.next_op), tuple(range(spec_of(value).rank))
    builder.location = op.location
    return fenced(Tensor(builder, value).apply(Copy, order=order).value, builder)


def _give_buffer(update: Update) -> None:
    """Has an update of a computed base, and the readers of its parts, use a buffer for it."""
    base = update.base
    parts = (x for x in users(base) if isinstance(x, Slice) and is_small_part(x.result, base))
    readers = [*(x for x in parts if x.parent is block_of(base)), (update.op, *update.views)[-1]]
    buffer = _buffer_for(base)
    for reader in readers:
        reader.operands[0] = buffer


def _takes(use: Use) -> bool:
    """Returns whether an op would take over this operand, if that were a buffer."""
    if isinstance(use.operation, UpdateSlice | Scatter):
        return use.index == 0
    return isinstance(use.operation, (*LOOPS, scf.YieldOp, scf.ConditionOp))


class _SegmentUpdater:
    def __init__(
        self, segment: Segment, sizes: Sizes, chained: set[Operation], checks_first: bool
    ) -> None:
        self.segment, self.sizes, self.order = segment, sizes, Order()
        self.chained = chained
        """The updates of long pointwise chains, which are stored whatever their size."""
        self.checks_first = checks_first
        """If false, no store reaches the caller, so a scatter may check positions as it stores."""
        self.first = segment.ops[0].prev_op
        self.final_stores: dict[SSAValue, Assign] = {}
        """The assignment of the whole of each argument that may be updated in place."""
        self.rollback: Rollback | None = None
        self.is_repeated = is_in_loop(segment.end)
        self.computed = set(segment.ops)

    def _ops(self) -> list[Operation]:
        """Returns the segment's current ops, including the fences that it has gained."""
        ops, op = [], self.segment.end.prev_op
        while op is not None and op is not self.first:
            ops.append(op)
            op = op.prev_op
        return ops[::-1]

    def run(self) -> None:
        updates = [op for op in self.segment.ops if isinstance(op, UpdateSlice | Scatter)]
        for op in updates:
            if isinstance(op, Scatter) and (self.checks_first or op.spec.size == 0):
                split_check(op)
        if updates and isinstance(self.segment.end, ReturnOp):
            self._open_arguments([Update.of(op) for op in updates])
        if self.is_repeated:
            fused = stencil_updates(updates)
            updates = [op for op in updates if op not in fused]
        stored = [op.parent is not None and self._store(op) for op in updates]
        stored += self._store_pointwise_results()
        stored += map(self._keep_for_later, self._ops()) if self.is_repeated else ()
        if any(stored):
            self._close_arguments()
            if self.rollback is not None:
                self.rollback.undo_stores(self._ops())
            order_by_fences(self._ops(), self.segment.end)
            if self.rollback is not None:
                self.rollback.finish()

    def _open_arguments(self, updates: list[Update]) -> None:
        """Moves the ops that may fail before the first update of an argument, or defers them."""
        ops = self._ops()
        whole = (x for x in ops if type(x) is Assign and not x.views())
        # An update in place would come before the values for which such an assignment waits.
        stores = {x.argument: x for x in whole if not isinstance(x.operands[1].owner, After)}
        firsts = [x for x in updates if x.base in stores and self._gains(x)]
        feeding = _feeding_checks(ops) if firsts else set()
        # To copy a small argument is quicker than to undo its updates.
        most = len(updates) * costs_of(ops[0]).tile_elements
        for x in firsts:
            if x.op.result in feeding and self.sizes.at_most(spec_of(x.base).size, most):
                stores.pop(x.base, None)
        if not (opening := [x.op for x in firsts if x.base in stores]):
            return
        for op in _dependents([*opening], ops):
            if isinstance(op, Gather):
                split_check(op)
        ops = self._ops()
        late = [op for op in _dependents([*opening], ops) if may_fail(op)]
        if late and not _can_defer(late, ops):
            return
        if late:  # The checks that follow keep their turn.
            following = ops[ops.index(late[0]) :]
            deferred = [x for x in following if isinstance(x, Check) and not x.result.first_use]
            self.rollback, late = Rollback(deferred, self.segment.end), [*deferred]
            self.order = Order()
        self.order.move_up([op for op in ops if may_fail(op) and op not in late], opening[0])
        self.final_stores = stores

    def _close_arguments(self) -> None:
        for argument, store in self.final_stores.items():
            source, views = rearranged(store.operands[1])
            if source is argument and cancel(views):
                Rewriter.erase_op(store)

    def _gains(self, update: Update) -> bool:
        """Returns whether a store is quicker than the fused update, which writes everything."""
        if isinstance(update.op, Scatter) or is_buffer(update.base) or update.op in self.chained:
            return True
        is_small = self.sizes.at_most(spec_of(update.base).size, SMALLEST_UPDATED)
        is_part = is_small_part(update.op.operands[1], update.base)
        return is_part and (not is_small or starts_long_chain(update.outer))

    def _store(self, op: UpdateSlice | Scatter) -> bool:
        update = Update.of(op)
        if is_apart(op) and isinstance(op, UpdateSlice):
            return False
        may_take = is_buffer(update.base) or update.base in self.final_stores
        if may_take and self._gains(update) and self._free(update):
            if self.is_repeated:
                _save_broadcast_parts(update)
            updated = store_in_place(update, copies=False)
            if (store := self.final_stores.pop(update.base, None)) is not None:
                store.operands[0], self.final_stores[updated] = updated, store
                self.order.move([store], self.segment.end)
            return True
        is_edge = isinstance(op, UpdateSlice) and update.base.owner in self.computed
        if self.is_repeated and is_edge and self._gains(update):
            # A boundary condition would otherwise be tested at every element of the grid.
            _give_buffer(update)
            self._store(op)
            return True
        is_long = op in self.chained or (self._gains(update) and starts_long_chain(update.outer))
        if isinstance(op, Scatter) or is_long:
            store_in_place(update, copies=True)
            return True
        return False

    def _store_pointwise_results(self) -> list[bool]:
        """Stores in place each tensor that an elementwise step computes from its old value."""
        end, block = self.segment.end, self.segment.end.parent
        if not isinstance(end, scf.YieldOp) or not isinstance(end.parent_op(), LOOPS):
            return []
        assert block is not None
        ops, carried = set(self._ops()), block.args[len(block.args) - len(end.operands) :]
        computed = {
            place: value
            for place, value in enumerate(end.operands[: len(carried)])
            if isinstance(value.owner, Elementwise) and value.owner in ops and _is_large(value)
        }
        hazards = hazards_of(computed.values(), lambda x: is_buffer(x) and block_of(x) is block)
        if hazards.shifted or any(isinstance(op, Contract | MatMul) for op in ops):
            return []
        # Only a tensor's latest version has not been passed on, or ended by a fence.
        latest = (x for x in hazards.pointwise if not any(map(is_boundary, users(x))))
        bases = {in_place_of(x): x for x in latest}
        stored = []
        for place, value in computed.items():
            base = bases.get(carried[place])
            if base is None or base.type != value.type:
                continue
            assert isinstance(value.owner, Operation)
            start, location = (0,) * spec_of(base).rank, value.owner.location
            op = UpdateSlice.build([base, end.operands[place]], location=location, start=start)
            Rewriter.insert_op(op, InsertPoint.before(end))
            end.operands[place] = op.result
            stored.append(self._store(op))
            if not stored[-1]:
                Rewriter.replace_op(op, [], [op.operands[1]])
        return stored

    def _keep_for_later(self, op: Operation) -> bool:
        """Gives a result a buffer as it is computed, if a later segment would copy it to one."""
        if is_boundary(op) or len(op.results) != 1 or is_rematerialized(op):
            return False
        value, end = op.results[0], self.segment.end
        beside = (x for x in value.uses if x.operation.parent is op.parent)
        own = {x for x in beside if self._is_member(x.operation)}
        later = [x for x in value.uses if x not in own]
        takers = (x for x in later if x.operation is not end and _takes(x))
        if not _is_large(value) or not any(takers):
            return False
        buffer = _buffer_for(value)
        for use in later:
            use.operation.operands[use.index] = buffer
        return True

    def _free(self, update: Update) -> bool:
        """Moves all other readers of the base before the update, and returns whether it could."""
        if late_readers(update.base, update.outer, self.order):
            save_parts(update, update.base, update.outer, self.order)
        late = late_readers(update.base, update.outer, self.order)
        if late is None or not all(map(self._is_member, late)):
            return False
        return self.order.move_up(late, update.outer)

    def _is_member(self, op: Operation) -> bool:
        """Returns whether an op after an update is still in the segment."""
        return self.order.is_after(self.segment.end, op)


def is_fresh(value: SSAValue) -> bool:
    """Returns whether the tensor is a row-major copy, or a left-pack, that has no other use."""
    has_one_use = value.has_one_use()
    if isinstance(value.owner, FusionRegion):
        value = value.owner.yielded[value.owner.results.index(value)]
    row_major = tuple(range(spec_of(value).rank))
    is_copy = isinstance(value.owner, Copy) and value.owner.order == row_major
    return has_one_use and (is_copy or isinstance(value.owner, LeftPack))


def _own_operands(op: Operation, order: Order, row_major: set[SSAValue]) -> None:
    """Copies each operand that a boundary op cannot take over. A host call only reads its own.

    `row_major` has the arguments that lie as a buffer does.
    """
    taken: set[SSAValue] = set()
    for position, value in enumerate(list(op.operands)):
        source, views = rearranged(value)
        if views and cancel(views):  # An update through a reshape leaves these.
            op.operands[position] = value = source
        if not is_sized(value.type) or (is_fresh(value) and block_of(value) is op.parent):
            continue
        if isinstance(op, Fence) and (is_buffer(value) or is_argument(value)):
            continue
        if isinstance(op, CallHost) and beneath_fences(value) in row_major:
            continue
        is_free = is_buffer(value) and value not in taken and late_readers(value, op, order) == []
        if is_free or (is_buffer(value) and isinstance(op, CallHost)):
            taken.add(value)
            continue
        copy = Copy.build([value], location=op.location, order=tuple(range(spec_of(value).rank)))
        point = op
        if isinstance(fence := op.prev_op, Fence) and value not in fence.results:
            point = fence  # The copy can then fuse with the ops before the fence.
        Rewriter.insert_op(copy, InsertPoint.before(point))
        op.operands[position] = copy.result


def _drop_final_copies(function: FuncOp) -> None:
    """Returns a tensor that was updated in place itself, where a row-major copy of it would be."""
    for value in return_op(function).operands:
        if isinstance(copy := value.owner, Copy) and is_fresh(value):
            source, views = rearranged(copy.operands[0])
            is_last = not any(isinstance(use.operation, Fence) for use in source.uses)
            if isinstance(source.owner, Fence) and is_buffer(source) and is_last and cancel(views):
                Rewriter.replace_op(copy, [], [source])


def bufferize(function: FuncOp, lends: bool = False) -> None:
    updates = [op for op in walk(function) if isinstance(op, UpdateSlice | Scatter)]
    if not updates and not has_boundaries(function):
        return
    for op in updates:
        if isinstance(op, Scatter) and isinstance(region := op.parent_op(), FusionRegion):
            replace_with_block(region, region.body)
    localize_destinations(function)
    body, sizes = function.body.block, Sizes(function)
    loans = lend_arguments(function) if lends else {}
    chained = join_long_chains(updates, sizes)
    checks_first = any(isinstance(op, Assign) for op in walk(function))
    for segment in list(segments_of(body)):
        _SegmentUpdater(segment, sizes, chained, checks_first).run()
    if updates:
        _drop_final_copies(function)
        apply_patterns(function, [AssignWindowOnly(is_early=False)])
    order, strides = Order(), argument_strides(function)
    row_major = {x for x in strides if strides[x] == dense_strides(spec_of(x).shape)}
    for boundary in filter(is_boundary, host_ops(body)):
        if not isinstance(boundary, ReturnOp | CallOp | Item):
            _own_operands(boundary, order, row_major)
    settle_loans(function, loans)
    if has_boundaries(function):
        rematerialize_cheap_ops(function)


@dataclass(frozen=True)
class Bufferize(ModulePass):
    """Makes updates in place, and gives loops and branches tensors that they own.

    With `lend_arguments`, loops may update arguments in place. Only the CPU's runtime can then
    keep an interrupted call from leaving one half-written.
    """

    name = "bufferize"
    lend_arguments: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            bufferize(function, self.lend_arguments)
