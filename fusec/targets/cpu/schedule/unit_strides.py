"""Rewrites tiled nests so that neighbouring lanes touch neighbouring elements.

A convolution's epilogue shows both of the ways in which they may not. Its loop runs over the pixels
of several images, and its accumulators lie by pixel where its result lies by channel:

    for c, for p:    y[floordiv(p, HW)*C*HW + c*HW + p % HW] = f(sums[p*C + c])

Index-set splitting cuts the loop where the quotient changes, which leaves a run of memory in each
piece. What is then contiguous along another loop is transposed in registers, a strip at a time.
A loop is also cut where its conditions change.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import costs_of
from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import (
    Call,
    Expr,
    Index,
    call_function,
    calls,
    ceildiv,
    coefficient,
    exact_quotient,
    maximum,
    minimum,
    names,
    rebuild,
    round_up,
    substitute,
    variable,
)
from fusec.dialects.op import Op
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.scalar import ScalarBuilder
from fusec.dialects.target import target_of
from fusec.lowering.calls import bound_names, kernels, substitute_all
from fusec.lowering.transposed_access import SHORTEST_TRANSPOSED, runs_along
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.limits import (
    LONGEST_UNROLLED,
    MOST_PARTS,
    MOST_UNROLLED_STORES,
    WIDEST_VECTOR,
)
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.loop_order import CHEAP_BODY
from fusec.targets.cpu.schedule.steps import LONGEST_SHUFFLED_STEP, likely_steps
from fusec.targets.cpu.schedule.subnests import (
    add_local,
    hoist,
    mask_last_vectors,
    moves_in,
    restrict,
    strip_mine,
    wrap,
)
from fusec.targets.cpu.schedule.transposing import SQUARE, packing_nest, unpacking_nest
from fusec.targets.cpu.schedule.work import body_cost


def _is_a_map(nest: loop.Nest) -> bool:
    """Returns whether the nest's iterations are independent, and its last loop is the vector's."""
    if nest.vector is None or nest.transposed is not None or nest.serial is not None:
        return False
    combines = any(isinstance(op, loop.Combining) for op in nest.body.ops)
    return nest.loops[-1][0] == nest.vector and not combines


def _lengths(nest: loop.Nest, origin: Mapping[str, Index]) -> dict[str, int]:
    """Returns the typical extent of each loop, which is that in the first tile."""
    return {name: estimate(substitute(n, origin)) for name, n in nest.extents.items()}


def _turning_points(nest: loop.Nest, name: str) -> dict[Index, tuple[Index, bool]]:
    """Returns where along one loop each condition changes, and its new value."""
    inner = nest.extents.keys() | nest.gathered
    masked = (op for op in nest.body.ops if isinstance(op, loop.Access | loop.Holds))
    found: dict[Index, tuple[Index, bool]] = {}
    for condition in (each for op in masked for each in op.when):
        slope, rest = coefficient(condition, name), substitute(condition, {name: 0})
        if slope in (1, -1) and inner.isdisjoint(names(rest)):
            found[condition] = (-rest, True) if slope == 1 else (rest + 1, False)
    return found


def _decide(nest: loop.Nest, decided: Mapping[Index, bool]) -> None:
    """Gives conditions their values, and drops the accesses that are then never made."""
    for op in list(nest.body.ops):
        if isinstance(op, loop.Access | loop.Holds):
            op.when = tuple(-1 if x in decided else x for x in op.when if not decided.get(x))
        if isinstance(op, loop.Load | loop.Store) and -1 in op.when:
            scalars = ScalarBuilder(nest.body, before=op)
            zeros = [scalars.constant(0, loop.element_of(op.buffer)).value for _ in op.results]
            Rewriter.replace_op(op, [], zeros)


def _cuts(nest: loop.Nest, origin: Mapping[str, Index]) -> Iterator[tuple[str, Index]]:
    """Yields the loops and places where a cut pays: between long parts of the vector loop, or
    between the rows of a cheap body that take their elements from different loads.
    """
    vector, lanes = str(nest.vector), target_of(nest).lanes()
    streamed = [op for op in moves_in(nest) if isinstance(op, loop.Store) and op.stream != 0]
    for cut, _ in _turning_points(nest, vector).values():
        parts = cut, nest.extents[vector] - cut
        is_long = min(estimate(substitute(x, origin)) for x in parts) >= lanes
        lines = (exact_quotient(cut, elements_per_line(op.buffer)) for op in streamed)
        if is_long and None not in lines:
            yield vector, cut
    loads = [op for op in moves_in(nest) if isinstance(op, loop.Load)]
    if body_cost(nest) > CHEAP_BODY or nest.unroll:
        return
    for name in list(nest.extents)[:-1]:
        points = _turning_points(nest, name)
        turns = [points[each] for op in loads for each in op.when if each in points]
        yield from ((name, cut) for cut, new in turns if (cut, not new) in turns)


def _split_by_conditions(
    nest: loop.Nest, origin: Mapping[str, Index], most: int
) -> list[loop.Nest]:
    """Returns up to `most` nests in place of one whose loops have parts that differ.

    Each part of a concatenation then has an interior, in which it alone is computed.
    """
    if most < 2 or (found := next(_cuts(nest, origin), None)) is None:
        return [nest]
    name, cut = found
    points, extent = _turning_points(nest, name), nest.extents[name]
    mask_last_vectors(nest)
    Rewriter.insert_op(second := nest.clone(), InsertPoint.after(nest))
    gaps = {x: (gap, new) for x, (at, new) in points.items() if isinstance(gap := at - cut, int)}
    _decide(nest, {x: not new for x, (gap, new) in gaps.items() if gap >= 0})
    _decide(second, {x: new for x, (gap, new) in gaps.items() if gap <= 0})
    inside = minimum(maximum(cut, 0), extent)
    restrict(nest, name, 0, inside)
    restrict(second, name, inside, extent - inside)
    first = _split_by_conditions(nest, origin, most - 1)
    return first + _split_by_conditions(second, origin, most - len(first))


class _Rewriter:
    def __init__(self, nest: loop.Nest, origin: Mapping[str, Index]) -> None:
        self.nest, self.vector = nest, str(nest.vector)
        self.lengths = _lengths(nest, origin)

    def _divisions(self) -> Iterator[Call]:
        """Yields the divisions of the vector loop that would leave an access with no stride."""
        inner = self.nest.extents.keys() | self.nest.gathered
        for op, call in ((x, each) for x in moves_in(self.nest) for each in calls(x.at)):
            if call.function != "floordiv" or coefficient(call.left, self.vector) != 1:
                continue
            base, period = call.left - variable(self.vector), call.right
            if inner & (names(base) | names(period)):
                continue
            if not isinstance(period, int):
                is_wanted = estimate(period) > LONGEST_SHUFFLED_STEP
            elif period <= LONGEST_SHUFFLED_STEP:
                is_wanted = not any(self._is_transposed(op, name) for name in self._long_loops())
            else:
                # The vectoriser picks a width that divides a power of two, which needs no pieces.
                is_power = period.bit_count() == 1
                is_wanted = not is_power or exact_quotient(base, min(period, WIDEST_VECTOR)) is None
            if is_wanted:
                yield call

    def split(self) -> None:
        """Splits the vector loop by each divisor, the least first."""
        number = 0
        while call := min(self._divisions(), key=lambda x: estimate(x.right), default=None):
            piece, number = variable(f"{self.vector}.piece{number}"), number + 1
            if isinstance(call.right, int) and call.right <= LONGEST_SHUFFLED_STEP:
                self._split_into_phases(call.right, piece)
            else:
                self._split_by(call, piece)
        if number:
            mask_last_vectors(self.nest)

    def _split_into_phases(self, period: int, phase: Expr) -> None:
        """Makes a piece of the iterations with each remainder, as a quotient soon changes."""
        nest, extent = self.nest, self.nest.extents[self.vector]
        for store in moves_in(nest):
            if isinstance(store, loop.Store):
                store.stream = 0
        if is_even := exact_quotient(extent, period) is not None:
            nest.loops = (*nest.loops[:-1], (phase, period), nest.loops[-1])
            self.lengths[phase.text] = period
        else:
            wrap(nest, phase, period)
        count = ceildiv(extent if is_even else extent - phase, period)
        restrict(nest, self.vector, phase, count, period)
        self.lengths[self.vector] //= period

    def _split_by(self, call: Call, quotient: Expr) -> None:
        """Makes a piece of the iterations with each quotient."""
        nest, period = self.nest, call.right
        base, extent = call.left - variable(self.vector), nest.extents[self.vector]

        def within_piece(function: str, left: Index, right: Index) -> Index:
            """Writes any division by a multiple of the period in terms of the quotient."""
            if function == "floordiv" and self.vector not in names(left - call.left):
                shift, ratio = (exact_quotient(x, period) for x in (left - call.left, right))
                if shift is not None and ratio is not None:
                    return (quotient + shift) // ratio
            return call_function(function, left, right)

        for op in nest.body.ops:
            if isinstance(op, Op):
                op.map_expressions(
                    lambda x: rebuild(x, lambda each: self.vector in each.names, within_piece, {})
                )
        if not is_nonnegative(period - 1, {}):  # Even beside an empty tensor, the loop must run.
            period = maximum(period, 1)
        wrap(nest, quotient, (base + extent - 1) // period + 1, base // period)
        start = maximum(quotient * period - base, 0)
        stop = minimum((quotient + 1) * period - base, extent)
        restrict(nest, self.vector, start, maximum(stop - start, 0))
        self.lengths[self.vector] = min(self.lengths[self.vector], estimate(period))

    def _long_loops(self) -> list[str]:
        """Returns the loops that could be a side of a square, or none if the vector's is short."""
        long = [name for name, n in self.lengths.items() if n >= SHORTEST_TRANSPOSED]
        return long if self.vector in long else []

    def _is_transposed(self, op: loop.Load | loop.Store, across: str) -> bool:
        step = coefficient(op.at, self.vector)
        if likely_steps(step) or not runs_along(op, across):
            return False
        if isinstance(step, int) and abs(step) <= LONGEST_SHUFFLED_STEP:
            return False
        if any(each.names & self.nest.gathered for each in op.expressions()):
            return False
        # The access moves out of the nest, so it must be in no order with another.
        others = (x for x in moves_in(self.nest) if x is not op and x.buffer is op.buffer)
        return not any(isinstance(op, loop.Store) or isinstance(x, loop.Store) for x in others)

    def join_short_loops(self) -> None:
        """Joins a loop that is too short to transpose with the one that goes on where it ends."""
        nest = self.nest
        *rows, _ = extents = nest.extents
        for op, (short, outer) in itertools.product(
            moves_in(nest), itertools.permutations(rows, 2)
        ):
            width = extents[short]
            if not isinstance(width, int) or width >= SHORTEST_TRANSPOSED:
                continue
            is_long = min(self.lengths[outer] * width, self.lengths[self.vector]) >= SQUARE
            is_run = coefficient(op.at, outer) == width and self._is_transposed(op, short)
            is_run = is_run and coefficient(op.at, short) == 1
            if is_long and is_run and coefficient(op.at, self.vector) != width:
                joined = variable(outer)
                for each in nest.body.ops:
                    substitute_all(each, {outer: joined // width, short: joined % width})
                del extents[short], self.lengths[short]
                nest.loops = loop.pairs(extents | {outer: extents[outer] * width})
                self.lengths[outer] *= width
                return

    def transpose(self) -> None:
        """Passes the accesses that are contiguous along another loop through locals."""
        nest = self.nest
        long = self._long_loops()
        found = {
            name: [op for op in moves_in(nest) if self._is_transposed(op, name)] for name in long
        }
        if not any(found.values()):
            return
        across = max(found, key=lambda name: len(found[name]))
        hoist(nest, [name for name in nest.extents if name not in (across, self.vector)])
        widest = round_up(max(costs_of(nest).tile_elements // SQUARE, 1), WIDEST_VECTOR)
        bounds = {
            across: strip_mine(nest, across, SQUARE),
            self.vector: strip_mine(nest, self.vector, widest),
        }
        for op in found[across]:
            if isinstance(op, loop.Load):
                local, moving = packing_nest(op, across, nest, bounds)
                Rewriter.insert_op(moving, InsertPoint.before(nest))
            else:
                local, moving = unpacking_nest(op, across, nest, bounds)
                Rewriter.insert_op(moving, InsertPoint.after(nest))
            add_local(nest, local)

    def interleave(self) -> None:
        """Unrolls a short loop that fills the gaps between an access's lanes, to merge them."""
        nest = self.nest
        stores = sum(isinstance(op, loop.Store) for op in moves_in(nest))
        for name, extent in list(nest.extents.items())[:-1]:
            if not isinstance(extent, int) or not 1 < extent <= LONGEST_UNROLLED:
                continue
            steps = (
                (coefficient(x.at, self.vector), coefficient(x.at, name)) for x in moves_in(nest)
            )
            if (extent, 1) in steps and extent * stores <= MOST_UNROLLED_STORES:
                others = (each for each in nest.loops if each[0].text != name)
                nest.loops, nest.unroll = (*others, (variable(name), extent)), (variable(name),)
                return


@dataclass(frozen=True)
class CpuUnitStrides(ModulePass):
    """Splits and transposes the nests of tiled kernels that would otherwise gather or scatter."""

    name = "cpu-unit-strides"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op)
        for kernel in kernels(op).values():
            origin = dict.fromkeys(bound_names(kernel), 0)
            for nest in kernel.nests() if kernel.is_tiled else ():
                if _is_a_map(nest):
                    for part in _split_by_conditions(nest, origin, MOST_PARTS):
                        rewriter = _Rewriter(part, origin)
                        rewriter.split()
                        rewriter.join_short_loops()
                        rewriter.transpose()
                        rewriter.interleave()
