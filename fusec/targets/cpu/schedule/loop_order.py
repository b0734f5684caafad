"""Orders the loops of one nest for the vectoriser, and picks the one to run across lanes.

A reduction keeps its accumulators in registers while the innermost loops run, so those must be the
reduction axes. Either the vector loop is among them, and the lanes are combined at the end, or they
go inside it, a block of rows at a time, and each lane has a result of its own.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fusec.costs import (
    NEGLIGIBLE,
    CostModel,
)
from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import (
    Index,
    ceildiv,
    coefficient,
    minimum,
    names,
    product,
    terms,
    variable,
)
from fusec.dialects.op import Op
from fusec.dialects.target import target_of
from fusec.lowering.accumulator import BLOCK
from fusec.lowering.calls import substitute_all
from fusec.targets.cpu.schedule.grouped_runs import grouped_run, has_groups, wastes_lanes
from fusec.targets.cpu.schedule.limits import (
    LONGEST_UNROLLED,
    MOST_COPIES,
    MOST_UNROLLED_STORES,
)
from fusec.targets.cpu.schedule.steps import LONGEST_SHUFFLED_STEP
from fusec.targets.cpu.schedule.subnests import kernel_of
from fusec.targets.cpu.schedule.work import body_cost

CHEAP_BODY = 40
"""The cost up to which a body counts as only moving its data."""


def _at_most(extent: Index, limit: int) -> bool:
    return isinstance(extent, int) and extent <= limit


def rows_sharing_a_load(nest: loop.Nest, costs: CostModel) -> str | None:
    """Returns the loop over rows, if the nest only reduces each and all read one long vector."""
    if len(nest.loops) < 2:
        return None
    *_, row, last = nest.extents
    if _at_most(nest.extents[last], costs.shortest_run - 1):  # Each row is a stream of its own.
        return None
    accesses = [op for op in nest.body.ops if isinstance(op, loop.Access)]
    along = [names(op.at) for op in accesses if last in names(op.at) and not op.is_local]
    effects = [op for op in accesses if not isinstance(op, loop.Load)]
    if len(effects) != 1 or not isinstance(reduction := effects[0], loop.Reduce):
        return None
    is_shared = {row in used for used in along} == {True, False}
    return row if is_shared and last not in names(reduction.at) and not reduction.resume else None


def shared_positions(nest: loop.Nest) -> list[loop.Let]:
    """Returns the positions from data that change along a row, and are the same in the next."""
    rolled = [name for name in nest.extents if variable(name) not in nest.unroll]
    if not nest.gathered or len(rolled) < 2 or nest.vector is None:
        return []
    vector = nest.vector.text
    row = [name for name in rolled if name != vector][-1]
    inputs: dict[object, set[str]] = {}  # The names that each value or position depends on.
    for op in nest.body.ops:
        own = [x for each in op.expressions() for x in names(each)] if isinstance(op, Op) else []
        used = set(own).union(*(inputs.get(x, ()) for x in (*own, *op.operands)))
        defined = [op.var.text] if isinstance(op, loop.Let) else op.results
        inputs.update(dict.fromkeys(defined, used))
    lets = (op for op in nest.body.ops if isinstance(op, loop.Let))
    return [op for op in lets if inputs[op.var.text] & {vector, row} == {vector}]


def _gathers_if_unrolled(nest: loop.Nest, row: str, last: str, length: int) -> int:
    """Returns the accesses that would take each lane by itself, with the rows across the lanes."""
    moves = [op for op in nest.body.ops if isinstance(op, loop.Load | loop.Store)]
    places: dict[tuple[object, ...], set[int]] = defaultdict(set)
    keys = [(type(op), op.buffer, op.at - terms(op.at).get((), 0)) for op in moves]
    for op, key in zip(moves, keys, strict=True):
        if isinstance(step := coefficient(op.at, last), int) and not op.when:
            places[key].update(terms(op.at).get((), 0) + step * n for n in range(length))
    steps = (coefficient(op.at, row) for op in moves)
    # Accesses that together cover a run are merged, and a short stride is a shuffle.
    return sum(
        step != len(places[key]) and (step is None or abs(estimate(step)) > LONGEST_SHUFFLED_STEP)
        for op, key, step in zip(moves, keys, steps, strict=True)
        if last in names(op.at) and not op.is_local
    )


def copies_short_runs(nest: loop.Nest) -> bool:
    """Returns whether the nest's short rows are best not unrolled, as when they lie apart."""
    if has_groups(nest, loop.by_name(kernel_of(nest).grid)):
        return True
    if (run := grouped_run(nest)) is not None and wastes_lanes(nest, run.width):
        repeats = estimate(product(nest.extents[name] for name in run.repeating))
        if repeats >= NEGLIGIBLE:
            return True  # They will be collapsed.
    if len(nest.loops) < 2 or nest.gathered:
        return False
    *_, row, last = nest.extents
    length = estimate(nest.extents[last])
    accesses = [op for op in nest.body.ops if isinstance(op, loop.Access)]
    steps = [coefficient(op.at, last) for op in accesses]
    if not 2 < length <= LONGEST_UNROLLED or any(isinstance(x, loop.Combining) for x in accesses):
        return False
    if not all(isinstance(step, int) and abs(step) <= LONGEST_SHUFFLED_STEP for step in steps):
        return False
    # Per row, gathers cost two instructions a lane, where short vectors waste their other lanes.
    lanes = target_of(nest).lanes()
    wasted = body_cost(nest) * (-length % lanes) / lanes
    return 2 * length * _gathers_if_unrolled(nest, row, last, length) > wasted


@dataclass
class LoopOrder:
    """The order of a nest's loops. `bounds` gives each one's greatest extent, in memory order.

    An `uneven` loop is shorter in the last tile.
    """

    bounds: Mapping[str, Index]
    reduced: frozenset[str]
    uneven: Collection[str]
    serial: str = ""
    may_unroll: bool = True
    stores: int = 1
    """The most stores that the body makes to one buffer."""

    def __post_init__(self) -> None:
        self.rolled = list(self.bounds)
        self.unrolled: list[str] = []
        while self.may_unroll and len(self.rolled) > 1 and self._is_short(self.rolled[-1]):
            self.unrolled.insert(0, self.rolled.pop())
        self.vector = self.rolled[-1] if self.rolled else None
        if self.vector == self.serial:
            self.vector, self.rolled, self.unrolled = None, list(self.bounds), []

    def _is_short(self, name: str) -> bool:
        copies = product(self.bounds[each] for each in (name, *self.unrolled))
        is_short = _at_most(self.bounds[name], LONGEST_UNROLLED) and _at_most(copies, MOST_COPIES)
        has_few_stores = _at_most(copies * self.stores, MOST_UNROLLED_STORES)
        return is_short and has_few_stores and name not in self.uneven

    @property
    def is_tall(self) -> bool:
        """If true, each lane has more terms than a short sum, so accumulators live in memory."""
        rows = product(self.bounds[name] for name in self.rolled if name in self.reduced)
        return self.vector not in self.reduced and not _at_most(rows, 2 * BLOCK)

    def apply(self, nest: loop.Nest, costs: CostModel, block_rows: int = BLOCK) -> None:
        """Orders the nest. A tall one adds `block_rows` rows in registers at a time."""
        extents = nest.extents
        rows = [name for name in self.rolled if name in self.reduced]
        order = [name for name in self.rolled if name not in self.reduced] + rows
        shared = rows_sharing_a_load(nest, costs) or ""
        if self.is_tall:
            row, block = rows[-1], f"{rows[-1]}.block"
            order = [block if name == row else name for name in self.rolled] + [row]
            start = variable(block) * block_rows
            for op in nest.body.ops:
                substitute_all(op, {row: start + variable(row)})
            extents[block] = ceildiv(extents[row], block_rows)
            extents[row] = minimum(extents[row] - start, block_rows)
        elif not self.unrolled and shared in order and shared not in rows:
            # A row past the end repeats the last one.
            block, self.unrolled = f"{shared}.block", [shared]
            order[order.index(shared)] = block
            height, together = self.bounds[shared], costs.busy_rows
            height = height if _at_most(height, 2 * together - 1) else together
            clamped = minimum(variable(block) * height + variable(shared), extents[shared] - 1)
            for op in nest.body.ops:
                substitute_all(op, {shared: clamped})
            extents[block], extents[shared] = ceildiv(extents[shared], height), height
        nest.loops = loop.pairs({name: extents[name] for name in order + self.unrolled})
        nest.vector = None if self.vector is None else variable(self.vector)
        nest.unroll = tuple(map(variable, self.unrolled))
