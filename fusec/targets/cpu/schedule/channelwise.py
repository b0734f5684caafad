"""Schedules channelwise contractions: those in which both operands vary by column.

Convolutions that are depthwise or in small groups are such. No element of the first operand serves
a whole row of accumulators, so each product would need a load of its own. But the rows slide over
that operand as the terms do, and a few unrolled terms share their loads:

    x[0] x[1] x[2] x[3] x[4]          acc[row] += x[row + term] * w[term]
    row 0 ---------
         row 1 ---------              5 loads of x, for 9 products
              row 2 ---------

That also makes it cheap to test each load against the image's edges, so nothing is padded.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusec.costs import NEGLIGIBLE, CostModel, costs_of
from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import View
from fusec.dialects.index import (
    Index,
    Indices,
    call_function,
    calls,
    coefficient,
    exact_quotient,
    memoized,
    minimum,
    names,
    rebuild,
    substitute,
    terms,
)
from fusec.dialects.ranges import Conditions, simplify, without_short_runs
from fusec.dialects.scalar import Scalar, ScalarBuilder, value_type
from fusec.lowering.lanes import shuffle
from fusec.lowering.loop_nests import producers_of
from fusec.targets.cpu.schedule.limits import LONGEST_UNROLLED, WIDEST_VECTOR
from fusec.targets.cpu.schedule.vector_body import LANE, VectorBody

MOST_ROWS = 12
"""The most rows in a tile. Each is unrolled for several terms, so more would be slow to compile."""


def unrolled_terms(count: Index) -> int:
    """Returns the steps of a loop over terms to unroll, so that the fewest are left over."""
    if not isinstance(count, int):
        return LONGEST_UNROLLED // 2
    lengths = range(LONGEST_UNROLLED, LONGEST_UNROLLED // 2, -1)
    return min(count, min(lengths, key=lambda length: count % length))


def is_multiple(extent: Index, step: int) -> bool:
    """Returns whether the step divides an extent, which may be the lesser of two."""
    if exact_quotient(extent, step) is not None:
        return True
    return any(
        extent == minimum(call.left, call.right)
        and all(is_multiple(side, step) for side in (call.left, call.right))
        for call in calls(extent)
    )


def sliding_height(
    costs: CostModel, vectors: int, rows: Sequence[Index], count: Index, is_irregular: bool
) -> int:
    """Returns the rows of a tile, given the extents of the loops of rows and of the last terms.

    Registers also hold the second operand of a few terms. Irregular vectors share no loads and take
    turns with those registers, so there a short last loop is stacked to make a taller tile.
    """
    held, (*_, outer, last) = unrolled_terms(count) + 1, (1, 1, *rows)
    free = costs.target.registers - 1
    most = (free - held) // vectors if is_irregular else free // vectors - held
    most = min(max(most, -(-costs.chains // vectors)), MOST_ROWS)
    if not isinstance(last, int) or last > most:
        most = min(most, LONGEST_UNROLLED)
        return -(-last // -(-last // most)) if isinstance(last, int) else most
    counts = range(1, most // last + 1) if is_irregular else ()
    return last * max((n for n in counts if exact_quotient(outer, n)), default=1)


def _period(op: Contract) -> int:
    """Returns the number of columns after which the pattern of the operands' addresses repeats."""
    divisors: list[Index] = []
    for value in op.operands:
        index: Indices = tuple(loop.LANE * (a == op.long_axes[-1]) for a in range(len(op.domain)))
        while isinstance(view := value.owner, View):
            value, index = view.operands[0], view.source(index)
            index = tuple(simplify(at, {LANE: op.domain[op.long_axes[-1]]}) for at in index)
        divisors += (c.right for at in index for c in calls(at) if c.function == "floordiv")
    return math.lcm(*(each for each in divisors if isinstance(each, int)))


def _fewest_lanes(each: int, period: int, registers: int) -> int:
    """Returns the columns of whole periods that best fill a few registers of `each` lanes."""
    if period > WIDEST_VECTOR or (
        period % each == 0 and period // each * LONGEST_UNROLLED > 2 * registers
    ):
        return each  # A whole period would leave no registers for rows.
    if (exact := math.lcm(each, period)) <= min(
        registers // LONGEST_UNROLLED * each, WIDEST_VECTOR
    ):
        return exact
    most = max(min(registers // LONGEST_UNROLLED * each, WIDEST_VECTOR), period + -period % each)
    widths = [lanes - lanes % period for lanes in range(each, most + 1, each) if lanes >= period]
    fullest = max(width / (width + -width % each) for width in widths)
    full_enough = fullest * (1 - 1 / NEGLIGIBLE)
    return next(width for width in widths if width / (width + -width % each) > full_enough)


def panel_lanes(op: Contract) -> int:
    """Returns the width of a panel: whole groups of columns, in nearly whole registers."""
    costs, columns = costs_of(op), op.domain[op.long_axes[-1]]
    each, period = costs.target.lanes(max(op.spec.dtype.bits, 32)), _period(op)
    least = _fewest_lanes(each, period, costs.target.registers)
    rows = [op.domain[axis] for axis in op.row_axes]
    count = [op.domain[axis] for axis in op.reduced_axes if op.domain[axis] != 1][-1]

    def height(lanes: int) -> int:
        return sliding_height(costs, -(-lanes // each), rows, count, period > 1)

    def suits(lanes: int) -> bool:
        wasted = estimate(-columns % lanes) - estimate(-columns % least)
        is_tall = height(lanes) * NEGLIGIBLE >= height(least) * (NEGLIGIBLE - 1)
        fits = lanes <= min(WIDEST_VECTOR, each * costs.target.registers // LONGEST_UNROLLED)
        return is_tall and fits and wasted * NEGLIGIBLE <= estimate(columns)

    return next(filter(suits, (4 * least, 2 * least)), least)


class Slide(NamedTuple):
    """A load, as it is repeated for a few rows and a few terms."""

    load: loop.Load
    row: str
    rows: Sequence[Index]
    term: str
    terms: Sequence[Index]

    def _at(self, row: int, term: int) -> dict[str, Index]:
        return {self.row: self.rows[row], self.term: self.terms[term]}

    def _run(self) -> int:
        """Returns the number of rows that follow the first at one stride."""
        at = [_canonical(substitute(self.load.at, {self.row: row})) for row in self.rows]
        steps = [later - earlier for earlier, later in itertools.pairwise(at)]
        return next((n for n, step in enumerate(steps, 1) if step != steps[0]), len(at))

    def positions(self) -> Iterator[tuple[int, dict[str, Index]]]:
        """Yields each row's number and the loops' values, in the order of the addresses.

        A loaded value is then soon finished with. Each row still meets its terms in order.
        """
        height, width = len(self.rows), len(self.terms)
        ends = (0, 0), (min(1, height - 1), 0), (0, min(1, width - 1))
        first, *others = (_canonical(substitute(self.load.at, self._at(*each))) for each in ends)
        down, along = (abs(gap) if isinstance(gap := at - first, int) else 0 for at in others)
        pairs = itertools.product(range(height), range(width))
        for row, term in sorted(pairs, key=lambda pair: pair[0] * down + pair[1] * along):
            yield row, self._at(row, term)

    def interior(self, terms_are_taps: bool, varying: Collection[str]) -> Conditions:
        """Returns the conditions under which the middle tap reads no padding, as it seldom does."""
        height, width = len(self.rows), len(self.terms)
        ends = [(0, width // 2), (height - 1, width // 2)]
        if not terms_are_taps:
            middle = self._run() // 2
            ends = [(middle, 0), (middle, width - 1)]
        scalar = [c for c in self.load.when if names(c).isdisjoint(varying)]
        found = dict.fromkeys(
            _canonical(substitute(c, self._at(*at))) for c in scalar for at in ends
        )
        return tuple(c for c in found if not _follows(c, [x for x in found if x != c]))


def _follows(condition: Index, known: Sequence[Index]) -> bool:
    return any(isinstance(gap := condition - each, int) and gap >= 0 for each in (0, *known))


def places_in_run(at: Index, lanes: int) -> list[int] | None:
    """Returns each lane's distance from the first, if they all lie in one short run of memory."""
    first = substitute(at, {LANE: 0})
    places: list[int] = []
    for lane in range(lanes):
        place = substitute(at, {LANE: lane}) - first
        if not isinstance(place, int) or not max(places, default=0) <= place < WIDEST_VECTOR:
            return None
        places.append(place)
    return places


@memoized
def _canonical(index: Index) -> Index:
    """Drops what cannot change a quotient, so that (6*i + 1) // 18 and (6*i + 2) // 18 are one."""

    def apply(function: str, left: Index, right: Index) -> Index:
        if function == "floordiv":
            offset = terms(left).get((), 0)
            left -= offset % math.gcd(*terms(right).values(), *terms(left - offset).values())
        return call_function(function, left, right)

    return rebuild(index, lambda _: True, apply, {})


class SharingBody(VectorBody):
    """A vector body whose copies share their loads, so it must not store to what they read."""

    known: Conditions = ()
    """Conditions that hold wherever the body runs."""

    def __init__(self, scalars: ScalarBuilder, lanes: int, remaining: Index | None) -> None:
        super().__init__(scalars, lanes, remaining, lambda *_: None, {})
        self.used = lanes
        """A bound on the lanes in use."""
        self.loaded: dict[tuple[SSAValue, Index, Conditions], Scalar] = {}

    def evaluate(self, value: SSAValue, position: Mapping[str, Index]) -> Scalar:
        """Copies only what computes one value of the body, and returns that in every lane."""
        self.position = dict(position)
        for op in producers_of(value):
            self._copy_op(op)
        return self._get(value, self.lanes)

    def _placed(self, index: Index) -> Index:
        placed = without_short_runs(substitute(index, self.position), {LANE: self.used})
        return _canonical(placed) if calls(placed) else placed

    def _copy_op(self, op: Operation) -> None:
        if not isinstance(op, loop.Load):
            super()._copy_op(op)
            return
        when = tuple(c for c in map(self._placed, op.when) if not _follows(c, self.known))
        if (key := (op.buffer, self._placed(op.at), when)) not in self.loaded:
            self.loaded[key] = self._load(*key)
        self.values[op.result] = self.loaded[key].value

    def _load(self, buffer: SSAValue, at: Index, when: Conditions) -> Scalar:
        """Loads a vector. Lanes that repeat elements, as those of a group do, are shuffled."""
        lanes, places = self.lanes if self._varies(at, *when) else 1, None
        is_irregular = coefficient(at, LANE) is None and names(at) & self.varying_names == {LANE}
        if is_irregular and not self._varies(*when):
            places = places_in_run(at, self.used)
        if places is not None:
            last = lanes - 1 if self.remaining is None else minimum(self.remaining, lanes) - 1
            start = substitute(at, {LANE: 0})
            when += (substitute(at, {LANE: last}) - start - loop.LANE,)
            at, lanes = start + loop.LANE, max(1 << places[-1].bit_length(), 2)
        elif lanes > 1:
            when += self.in_use
        type_ = value_type(loop.element_of(buffer), lanes)
        load = self.scalars.insert(loop.Load.make([buffer], [type_], at=at, when=when))
        value = self.scalars.wrap(load.result)
        return (
            value
            if places is None
            else shuffle(value, value, places + [0] * (self.lanes - self.used))
        )


def evaluated(
    scalars: ScalarBuilder,
    value: SSAValue,
    position: Mapping[str, Index],
    lanes: int,
    remaining: Index | None = None,
) -> Scalar:
    """Emits one value of a nest's body, with its loop variables replaced."""
    return SharingBody(scalars, lanes, remaining).evaluate(value, position)
