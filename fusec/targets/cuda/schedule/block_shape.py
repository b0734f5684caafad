"""Chooses how a block's threads are arranged over the points of the grid and their inner loops.

A *group* of threads shares each point. In a kernel of rows its members are neighbours, and each
takes vectors along the row. In a *columnar* kernel neighbours take neighbouring vectors of points.
The choice depends on shapes and the target's description alone, so results repeat bit for bit.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from fusec.costs import (
    power_of_two,
)
from fusec.dialects import loop
from fusec.dialects.index import Index, coefficient, names, product, substitute
from fusec.dialects.simt import WARP
from fusec.dialects.target import Target, target_of
from fusec.targets.cuda.schedule.nests import (
    combining_ops,
    inner_loops,
    is_columnar,
    item_bytes,
    largest,
)
from fusec.targets.cuda.schedule.sizes import KernelSizes

THREADS, MOST_THREADS = 256, 512
WIDEST_ACCESS, WIDEST_VECTOR = 16, 8
"""The widest access in bytes, and the widest vector in elements."""
SECTOR = 32
"""The fewest bytes that one memory transaction moves."""
BYTES_IN_FLIGHT = 64
"""The bytes that a thread should request from memory before it waits."""
MOST_COPIES = 4
"""The most copies of a loop body, one for each vector. Each makes the kernel slower to compile."""
ELEMENTS_PER_THREAD = 16
"""A thread's least share of a row. With less, the cross-thread reduction costs more than the rest.
"""
LONGEST_PRIVATE_ROW = 8


@dataclass(frozen=True)
class BlockShape:
    threads: int
    group: int
    is_columnar: bool
    width: int
    """The number of elements in a vector."""
    copies: int
    """The number of vectors of points that a thread works on at a time."""
    has_tails: bool
    """If true, a single loop that is not whole vectors may end with a scalar remainder loop."""
    resident: int
    """The most vectors of a row that a thread keeps between nests. It is 0 if none need keeping."""

    @property
    def groups(self) -> int:
        return self.threads // self.group

    @property
    def points(self) -> int:
        """The number of points that a block works on at a time."""
        return self.groups * self.copies * (self.width if self.is_columnar else 1)


def streams(nest: loop.Nest) -> list[loop.Access]:
    """Returns the nest's global loads and stores whose addresses depend on its last loop."""
    last = list(nest.extents)[-1:]
    return [
        op
        for op in nest.body.ops
        if isinstance(op, loop.Load | loop.Store)
        and not op.is_local
        and not names(op.at).isdisjoint(last)
    ]


def copies_in_flight(nest: loop.Nest, width: int) -> int:
    """Returns how many vectors the body should be unrolled for, to hide the latency of memory."""
    moved = width * sum(item_bytes(op.buffer) for op in streams(nest))
    return min(max(BYTES_IN_FLIGHT // max(moved, 1), 1), MOST_COPIES)


def splits_evenly(nest: loop.Nest, width: int, sizes: KernelSizes) -> bool:
    """Returns whether the last loop is a whole number of vectors."""
    name, extent = nest.loops[-1]
    stop = loop.by_name(nest.stops).get(name.text, 0)
    return sizes.divides(width, extent) and sizes.divides(width, stop)


def resident_elements(nests: Sequence[loop.Nest], grid: Collection[str], target: Target) -> int:
    """Returns how many elements of a row a thread has registers for, given the live rows."""

    def rows(nest: loop.Nest, kind: type[loop.Access]) -> set[SSAValue]:
        inner, ops = inner_loops(nest, grid), nest.body.ops
        return {op.buffer for op in ops if isinstance(op, kind) and names(op.at) & inner.keys()}

    loads, stores, accumulators = (
        [rows(nest, kind) for nest in nests] for kind in (loop.Load, loop.Store, loop.Reduce)
    )
    words = 2  # A row and what is computed from it.
    for now in range(len(nests)):
        kept = set().union(*loads[: now + 1], *stores[:now]) & set().union(*loads[now + 1 :])
        for live in (kept.union(each, *accumulators) for each in (loads[now], stores[now])):
            words = max(words, sum(-(-item_bytes(row) // 4) for row in live))
    return max(target.registers // words, 1)


class _Chooser:
    def __init__(self, kernel: loop.Kernel, sizes: KernelSizes, widest: int) -> None:
        self.kernel = kernel
        self.sizes = sizes
        self.target = target_of(kernel)
        self.nests = kernel.nests()
        self.grid = loop.by_name(kernel.grid)
        self.main = largest(self.nests)
        self.inner = inner_loops(self.main, self.grid)
        self.long_nests = [nest for nest in self.nests if inner_loops(nest, self.grid)]
        self.is_columnar = is_columnar(self.main, self.grid) and kernel.parts is None
        self.keeps_rows = len(self.long_nests) > 1 or kernel.parts is not None
        self.has_tails = not (self.long_nests if self.is_columnar else self.keeps_rows)
        self.item = max((item_bytes(op.buffer) for op in streams(self.main)), default=4)
        self.is_narrow = (
            self.is_columnar
            and bool(self.long_nests)
            and sizes.at_most(product(self.grid.values()), power_of_two(self.target.cores) * WARP)
        )
        """If true, there are enough blocks only if each takes fewer columns than a warp would."""
        self.width = 1 if self.is_narrow else self._width(min(widest // self.item, WIDEST_VECTOR))

    def _width(self, width: int) -> int:
        """Returns the widest vector, up to `width`, for which at least half the accesses are
        aligned.
        """
        if not self.main.loops or is_columnar(self.main, self.grid) != self.is_columnar:
            return 1
        last = list(self.main.extents)[-1]
        if self.is_columnar and last != list(self.grid)[-1]:
            return 1
        may_have_tail = self.has_tails and len(self.grid if self.is_columnar else self.inner) == 1
        accesses = streams(self.main)
        starts = [substitute(op.at, {last: 0}) for op in accesses if coefficient(op.at, last) == 1]
        while width > 1:
            aligned = sum(self.sizes.divides(width, start) for start in starts)
            if 2 * aligned >= max(len(accesses), 1) and (
                may_have_tail or splits_evenly(self.main, width, self.sizes)
            ):
                break
            width //= 2
        return max(width, 1)

    def _power_of_two(self, size: Index, unit: int, most: int) -> int:
        """Returns the least power of two of units that hold the size, up to `most`."""
        count = 1
        while count < most and not self.sizes.at_most(size, count * unit):
            count *= 2
        return count

    def _column_group(self, length: Index, resident: int) -> int:
        points = product(self.grid.values())
        plenty = power_of_two(self.target.threads / 2)  # Half of them hide the latency of memory.
        is_plenty = self.sizes.seems_at_least(points, plenty * self.width)
        if is_plenty and not self.keeps_rows:
            return 1
        run = SECTOR if self.is_narrow else self.target.line_bytes
        beside = min(max(run // (self.item * self.width), 1), WARP)
        columns = list(self.grid.values())[-1] if self.grid else 1
        most = THREADS // self._power_of_two(columns, self.width, beside)
        if names(length) and not self.keeps_rows:
            return most
        each = resident if is_plenty else min(resident, MOST_COPIES)
        return self._power_of_two(length, each, most)

    def _row_group(self, length: Index, resident: int) -> int:
        """Returns the threads for a row. A symbolic length gets few guards, to recompile less."""
        if names(length) and not self.keeps_rows:
            return WARP if self.sizes.at_most(length, WARP * self.target.registers) else THREADS
        if self.sizes.at_most(length, LONGEST_PRIVATE_ROW):
            return 1
        each = MOST_COPIES
        if any(map(combining_ops, self.nests)):
            each = max(ELEMENTS_PER_THREAD // self.width, each)
        fewest = self._power_of_two(length, self.width, 2 * SECTOR // (self.item * self.width))
        most = MOST_THREADS if self.keeps_rows else THREADS
        return max(self._power_of_two(length, self.width * min(each, resident), most), fewest)

    def shape(self) -> BlockShape:
        if not self.long_nests:
            copies = copies_in_flight(self.main, self.width) if self.grid else 1
            return BlockShape(THREADS, 1, True, self.width, copies, True, 0)
        if any(nest.serial for nest in self.nests):
            width = self.width if self.is_columnar else 1
            return BlockShape(WARP, 1, self.is_columnar, width, 1, False, 0)
        resident = MOST_COPIES
        if self.keeps_rows:
            resident = max(
                resident_elements(self.long_nests, self.grid, self.target) // self.width, 1
            )
        choose = self._column_group if self.is_columnar else self._row_group
        group = choose(product(self.inner.values()), resident)
        along = 1 if self.is_columnar else self.width
        # Rows of one vector for each thread are too little to keep memory busy.
        is_short = (
            bool(self.grid)
            and self.kernel.parts is None
            and not any(nest.parts != 1 or nest.stops for nest in self.nests)
            and all(
                isinstance(length := product(inner_loops(nest, self.grid).values()), int)
                and length <= group * along
                for nest in self.long_nests
            )
        )
        copies = min(copies_in_flight(self.main, self.width), resident) if is_short else 1
        resident = resident if self.keeps_rows else 0
        return BlockShape(
            max(group, THREADS),
            group,
            self.is_columnar,
            self.width,
            copies,
            self.has_tails,
            resident,
        )


def choose_block_shape(kernel: loop.Kernel, sizes: KernelSizes, alignment: int) -> BlockShape:
    """Returns the arrangement of a block's threads, for buffers aligned to `alignment` bytes."""
    return _Chooser(kernel, sizes, min(alignment, WIDEST_ACCESS)).shape()
