"""Reads and writes, for all of a loop's steps at once, a window that moves with the counter."""

from functools import reduce
from operator import add, mul

from fusec.dialects.dtypes import I64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.indexing import Indexed
from fusec.dialects.graph.movement import Concat
from fusec.dialects.graph.moves import moved, narrowed, replaced
from fusec.dialects.graph.windows import Windows
from fusec.dialects.index import (
    Call,
    Index,
    coefficient,
    from_terms,
    names,
    terms,
    variable,
)
from fusec.transforms.control.facts import Counter, Facts
from fusec.transforms.loops.windows import Box
from fusec.transforms.patterns import Refusal

LONGEST_EDGE = 3
"""The most steps at either end whose windows are read apart from the others'."""
_FUNCTIONS = {"floordiv": ew.FloorDiv, "min": ew.Minimum, "max": ew.Maximum}


def in_each_step(index: Index, counter: Counter, builder: GraphBuilder) -> Tensor:
    """Returns an expression's value in each step, or just one if they are all the same."""

    def factor(name: str) -> Tensor:
        if not isinstance(name, Call):
            return builder.iota(counter.count)
        left, right = (in_each_step(x, counter, builder) for x in (name.left, name.right))
        return left.apply(_FUNCTIONS[name.function], right)

    fixed, summands = index, list[Tensor]()
    for monomial, scale in terms(index).items():
        varying = [x for x in monomial if counter.name in names(from_terms({(x,): 1}))]
        if varying:
            fixed -= from_terms({monomial: scale})
            rest = from_terms({tuple(x for x in monomial if x not in varying): scale})
            term = reduce(mul, map(factor, varying))
            summands.append(term if rest == 1 else term * rest)
    if fixed != 0 or not summands:
        summands.append(builder.fill(fixed, I64))
    total: Tensor = reduce(add, summands)
    return total


class MovingBox:
    """A box whose start depends on a counter. Its elements have the steps as their first axis."""

    def __init__(self, box: Box, counter: Counter, facts: Facts) -> None:
        self.box, self.counter, self.facts = box, counter, facts
        self.moving = [a for a, start in enumerate(box.start) if counter.name in names(start)]
        self.axis = axis = self.moving[0]
        self.size, self.step = box.size[axis], box.step[axis]
        is_straight = len(self.moving) == 1
        self.slope = coefficient(box.start[axis], counter.name) if is_straight else None
        """How far the box moves in a step, if it does so evenly and along one axis."""

    def _swept(self, length: Index, step: Index = 1) -> Box:
        start, size, steps = self.box.substituted({self.counter.name: 0})
        return Box(start, replaced(size, self.axis, length), replaced(steps, self.axis, step))

    def _tiling(self) -> Box | None:
        """Returns the box that the steps' boxes make up, if they follow each other as one slice."""
        if self.size == 1 and self.slope is not None:
            is_forward = isinstance(self.slope, int) or self.facts.assures(self.slope - 1)
            return self._swept(self.counter.count, self.slope) if is_forward else None
        is_tiling = self.slope == self.size * self.step
        return self._swept(self.counter.count * self.size, self.step) if is_tiling else None

    def _indexed(self, x: Tensor, is_stacked: bool = False) -> Indexed:
        """Returns x with positions along the moving axes, after one for the step if it has that."""
        if self.moving[-1] == len(self.box.size) - 1 and self.box.size[-1] != 1:
            raise Refusal("a run of elements moves unevenly, and would be taken one at a time")
        rank = 1 + len(self.moving)
        positions = {0: x.builder.iota(self.counter.count).along(0, rank)} if is_stacked else {}
        for number, axis in enumerate(self.moving, 1):
            start, size, step = (part[axis] for part in self.box)
            at = in_each_step(start, self.counter, x.builder).along(0, rank)
            if size != 1:
                at += (x.builder.iota(size) * step).along(number, rank)
            positions[axis + is_stacked] = at
        return Indexed(x, positions, first=0)

    def _across(self, shape: tuple[Index, ...]) -> Box:
        """Returns the box with all of each moving axis."""
        whole = Box.whole(shape)
        pairs = zip(self.box, whole, strict=True)
        return Box(
            *(tuple((b if n in self.moving else a)[n] for n in range(len(a))) for a, b in pairs)
        )

    def _gathered_order(self) -> list[int]:
        rest = (axis for axis in range(len(self.box.size)) if axis not in self.moving)
        return [0, *(1 + axis for axis in (*self.moving, *rest))]

    def _gather(self, x: Tensor, is_stacked: bool) -> Tensor:
        across = self._across(x.shape[is_stacked:])
        table = (across.stacked(self.counter.count) if is_stacked else across).read(x)
        order = self._gathered_order()
        rows = self._indexed(table, is_stacked).gather(clamp=True)
        return rows.transpose([*map(order.index, range(len(order)))])

    def _pieces(self, x: Tensor) -> list[Tensor]:
        """Returns the windows in runs, if only the first and last few wrap or are clamped."""
        name, count, start = self.counter.name, self.counter.count, self.box.start[self.axis]
        if len(self.moving) > 1 or not self.facts.assures(count - 2 * LONGEST_EDGE - 1):
            return []
        inner = self.facts.counting(Counter(name, count - 2 * LONGEST_EDGE))
        even = inner.simplified(self.counter.at(start, variable(name) + LONGEST_EDGE))
        if coefficient(even, name) in (None, 0):
            return []
        even = self.counter.at(even, variable(name) - LONGEST_EDGE)

        def box_at(position: Index) -> Box:
            return self.box._replace(start=replaced(self.box.start, self.axis, position))

        def edge(steps: list[Index]) -> list[Tensor]:
            starts = [self.facts.simplified(self.counter.at(start, n)) for n in steps]
            while starts and starts[-1] == self.counter.at(even, steps[len(starts) - 1]):
                starts.pop()
            return [box_at(at).read(x).reshape((1, *self.box.size)) for at in starts]

        front, back = (
            edge([*range(LONGEST_EDGE)]),
            edge([count - 1 - n for n in range(LONGEST_EDGE)]),
        )
        box = box_at(self.counter.at(even, variable(name) + len(front)))
        middle = MovingBox(box, Counter(name, count - len(front) - len(back)), self.facts)
        return [*front, middle.read(x, False), *back[::-1]]

    def read(self, x: Tensor, is_stacked: bool) -> Tensor:
        """Returns each step's window of x, or of its own part of x if that is stacked."""
        axis, count, size = self.axis, self.counter.count, self.size
        if is_stacked:
            return self._gather(x, is_stacked)
        if (tiling := self._tiling()) is not None:
            return moved(tiling.read(x).reshape(replaced(tiling.size, axis, count, size)), axis, 0)
        if self.slope is None and (pieces := self._pieces(x)):
            return pieces[0].apply(Concat, *pieces[1:])
        slope, step = self.slope, self.step
        if (
            not isinstance(slope, int)
            or not isinstance(step, int)
            or not self.facts.assures(size - 1)
        ):
            return self._gather(x, is_stacked)
        # Windows go forwards only, so they are cut from the lowest element and then reversed.
        reaches = (count - 1) * slope, (size - 1) * step
        back = sum(reach for reach, by in zip(reaches, (slope, step), strict=True) if by < 0)
        swept = self._swept(sum(reaches) - 2 * back + 1)
        swept = swept._replace(start=replaced(swept.start, axis, swept.start[axis] + back))
        geometry = {
            "axes": (axis,),
            "size": (size,),
            "step": (abs(slope),),
            "dilation": (abs(step),),
        }
        windows = moved(moved(swept.read(x).apply(Windows, **geometry), axis, 0), x.rank, axis + 1)
        for along, by in ((0, slope), (axis + 1, step)):
            if by < 0:
                windows = narrowed(
                    windows, along, windows.shape[along] - 1, windows.shape[along], -1
                )
        return windows

    def write(self, x: Tensor, parts: Tensor) -> Tensor:
        """Returns x with each step's part in its window. No two of those may overlap."""
        if (tiling := self._tiling()) is not None and isinstance(tiling.step[self.axis], int):
            return tiling.write(x, moved(parts, 0, self.axis).reshape(tiling.size))
        across, rows = self._across(x.shape), parts.transpose(self._gathered_order())
        updated = self._indexed(across.read(x)).scatter(rows, unchecked=True)
        return across.write(x, updated)
