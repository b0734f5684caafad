"""Shares a scatter among warps, although the updates of each element must be made in order.

Each warp *owns* the destinations whose position has one remainder. It reads all the positions, 32
at a time, and makes only its own updates, with its threads across the columns. Sums of integers
need no owners, since their order does not matter.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from xdsl.dialects import arith
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from fusec.dialects import loop, simt
from fusec.dialects.index import Index, ceildiv, names
from fusec.dialects.simt import WARP
from fusec.lowering.loop_nests import backward_slice
from fusec.targets.cuda.schedule.block_shape import BLOCK, THREADS
from fusec.targets.cuda.schedule.groups import Group
from fusec.targets.cuda.schedule.nests import combining_ops, inner_loops, item_bytes
from fusec.targets.cuda.schedule.sizes import KernelSizes
from fusec.targets.cuda.schedule.sweeps import Sweep
from fusec.targets.cuda.schedule.thread_body import ThreadBody
from fusec.targets.cuda.schedule.thread_code import ThreadCode

OWNERS = {4: 1021, 16: 251, 64: 61, 256: 13}
"""The owners for rows of up to so many warps. Each reads every position, so they are only enough to
fill the device. They are primes, so that positions at any stride reach them all.
"""
FEWEST_SHARED = 8
"""The most updates that are not worth sharing out."""
PROBES = 8
"""The positions that a thread loads before it waits."""


def _addition(store: loop.Store) -> tuple[Operation, loop.Load] | None:
    """Returns the sum and the load with which a store adds to its element, if it only does so."""
    total = store.operands[0]
    if not isinstance(add := total.owner, arith.AddiOp) or item_bytes(store.buffer) < 4:
        return None
    if not isinstance(old := add.lhs.owner, loop.Load) or old.when or store.when:
        return None
    uses = [use.operation for use in store.buffer.uses if use.operation.parent is store.parent]
    is_private = total.has_one_use() and old.result.has_one_use() and set(uses) == {old, store}
    return (add, old) if is_private and old.at == store.at else None


def make_atomic(nest: loop.Nest) -> None:
    """Lets a scatter that only adds integers run in any order."""
    found = {op: _addition(op) for op in nest.body.ops if isinstance(op, loop.Store)}
    additions = {store: pair for store, pair in found.items() if pair is not None}
    if nest.serial is None or combining_ops(nest) or len(additions) < len(found):
        return
    for store, (add, old) in additions.items():
        store.operands[0], store.adds = add.operands[1], True
        Rewriter.erase_op(add)
        Rewriter.erase_op(old)
    nest.serial = None


@dataclass(frozen=True)
class OwnedScatter:
    nest: loop.Nest
    probe: loop.Nest
    """The part of the nest that finds an update's position."""
    keys: list[str]
    """The names of that position's coordinates."""
    columns: Sweep
    owners: int

    @classmethod
    def of(
        cls, nest: loop.Nest, grid: Mapping[str, Index], width: int, sizes: KernelSizes
    ) -> Self | None:
        """Returns how to share the nest, or None if it is no scatter that gains from that."""
        if nest.serial is None or sizes.at_most(nest.extents[nest.serial.text], FEWEST_SHARED):
            return None
        stores = {op.buffer: op.at for op in nest.body.ops if isinstance(op, loop.Store)}
        accesses = (op for op in nest.body.ops if isinstance(op, loop.Access))
        keys, *others = {names(at) & nest.gathered for at in stores.values()} or [None]
        if others or not keys or combining_ops(nest):
            return None
        if any(stores.get(op.buffer, op.at) != op.at for op in accesses):
            return None
        lets = [op for op in nest.body.ops if isinstance(op, loop.Let) and op.var.text in keys]
        probe, used = backward_slice(nest, lets)
        columns = Sweep(grid, width)
        fitting = (n for warps, n in OWNERS.items() if sizes.at_most(columns.count, warps * WARP))
        if not used.isdisjoint(grid) or (owners := next(fitting, None)) is None:
            return None
        return cls(nest, probe, sorted(keys), columns, owners)

    @property
    def blocks(self) -> Index:
        return ceildiv(ceildiv(self.columns.count, WARP) * self.owners, THREADS // WARP)

    def _owner(self, lane: Mapping[str, Index]) -> Index:
        owner: Index = 0
        for key in self.keys:
            owner = (owner * WARP + lane[key] % self.owners) % self.owners
        return owner

    def emit(self, code: ThreadCode, group: Group) -> None:
        warp = code.define(BLOCK * (THREADS // WARP) + loop.THREAD // WARP)
        place, mine = code.define(loop.THREAD % WARP), code.define(warp % self.owners)
        column = self.columns.site(code, warp // self.owners * WARP + place, False)
        updates = Sweep(inner_loops(self.nest, self.columns.extents))
        code, first = code.repeat(0, updates.count, PROBES * WARP)
        starts = [first + copy * WARP for copy in range(PROBES)]
        sites = [updates.site(code, start + place, False) for start in starts]
        (probe := ThreadBody(code, self.probe, group, {})).emit(sites)
        for start, site, lane in zip(starts, sites, probe.lanes, strict=True):
            owner = code.define(self._owner(lane))
            is_mine = code.holds((*site.mask, owner - mine, mine - owner))
            inside = code.enter(each := simt.EachLane.make([is_mine.value], var=code.fresh_name()))
            update = updates.site(inside, start + each.var, True)
            ThreadBody(inside, self.nest, group, {}).emit([update.within(column)])
