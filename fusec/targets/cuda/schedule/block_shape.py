"""Chooses how a block's threads are arranged over the points of the grid and their inner loops.

A *group* of threads shares each point. In a kernel of rows its members are neighbours, and each
takes vectors along the row. In a *columnar* kernel neighbours take neighbouring vectors of points.
A row that one block has too few registers for is shared by a *cluster* of blocks.
The choice depends on shapes and the target's description alone, so results repeat bit for bit.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from fusec.costs import power_of_two
from fusec.dialects import loop
from fusec.dialects.index import Index, coefficient, names, product, substitute, variable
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

BLOCK = variable("block")
THREADS, MOST_THREADS = 256, 512
ROW_THREADS = 128
"""The fewest threads in a block of rows. A small block waits at its barriers for few others."""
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
MOST_RESIDENT = 32
"""The most elements of a row that a thread keeps. Each has its own copy of the kernel's code."""
LONGEST_PRIVATE_ROW = 8


@dataclass(frozen=True)
class BlockShape:
    threads: int
    """The threads of a block, or of a whole cluster."""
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
    def cluster(self) -> int:
        return max(self.threads // MOST_THREADS, 1)

    @property
    def block(self) -> Index:
        """The number of this thread's block, or of its cluster."""
        return BLOCK // self.cluster

    @property
    def thread(self) -> Index:
        """This thread's place among the `threads`."""
        return BLOCK % self.cluster * (self.threads // self.cluster) + loop.THREAD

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


def copies_in_flight(nest: loop.Nest, width: int, nbytes: int = BYTES_IN_FLIGHT) -> int:
    """Returns how many vectors of the body move this many bytes, to hide the latency of memory.

    Loads from one buffer count once, since the neighbours in a stencil come from the cache.
    """
    moved = width * sum(item_bytes(x) for x, _ in {(op.buffer, op.name) for op in streams(nest)})
    return max(nbytes // max(moved, 1), 1)


def copies_in_loop(nest: loop.Nest, shape: BlockShape) -> int:
    """Returns the copies for a loop along a row. Rows may be few, so each thread asks for more."""
    elements = 2 * MOST_COPIES
    if has_scan([nest]):  # A copy of a group's scan has its own shuffles and barriers.
        elements = 4 * MOST_COPIES if shape.group == 1 else MOST_COPIES
    most = max(elements // shape.width, MOST_COPIES)
    return min(copies_in_flight(nest, shape.width, 2 * BYTES_IN_FLIGHT), most)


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
    return min(max(target.registers // words, 1), MOST_RESIDENT)


def has_scan(nests: Sequence[loop.Nest]) -> bool:
    return any(isinstance(op, loop.Scan) for nest in nests for op in combining_ops(nest))


def longest_resident_row(nests: Sequence[loop.Nest], grid: Collection[str], target: Target) -> int:
    """Returns the most elements of a row that one block, or one cluster, keeps in registers."""
    blocks = 1 if has_scan(nests) else target.cluster
    return blocks * MOST_THREADS * resident_elements(nests, grid, target)


class _Chooser:
    def __init__(self, kernel: loop.Kernel, sizes: KernelSizes, widest: int) -> None:
        self.kernel = kernel
        self.sizes = sizes
        self.target = target_of(kernel)
        self.plenty = power_of_two(self.target.threads / 2)
        """The threads that it takes to hide the latency of memory."""
        self.nests = kernel.nests()
        self.grid = loop.by_name(kernel.grid)
        self.main = largest(self.nests)
        self.inner = inner_loops(self.main, self.grid)
        self.long_nests = [nest for nest in self.nests if inner_loops(nest, self.grid)]
        self.is_columnar = is_columnar(self.main, self.grid) and kernel.parts is None
        self.keeps_rows = len(self.long_nests) > 1 or kernel.parts is not None
        self.has_tails = not (self.long_nests if self.is_columnar else self.keeps_rows)
        self.item = max((item_bytes(op.buffer) for op in streams(self.main)), default=4)
        self.scans = has_scan(self.nests)
        self.is_narrow = (
            self.is_columnar
            and self.main.serial is None
            and bool(self.long_nests)
            and sizes.at_most(product(self.grid.values()), power_of_two(self.target.cores) * WARP)
        )
        """If true, there are enough blocks only if each takes fewer columns than a warp would."""
        is_scalar = self.is_narrow or (self.is_columnar and self.scans)
        self.width = 1 if is_scalar else self._width(min(widest // self.item, WIDEST_VECTOR))

    def _width(self, width: int) -> int:
        """Returns the widest vector, up to `width`, that leaves half the accesses aligned."""
        if not self.main.loops or is_columnar(self.main, self.grid) != self.is_columnar:
            return 1
        last = list(self.main.extents)[-1]
        if self.is_columnar and last != list(self.grid)[-1]:
            return 1
        may_have_tail = self.has_tails and len(self.grid if self.is_columnar else self.inner) == 1
        accesses = streams(self.main)
        if any(isinstance(op, loop.Store) and coefficient(op.at, last) != 1 for op in accesses):
            return 1  # A warp's stores would be spread over still more sectors.
        starts = [substitute(op.at, {last: 0}) for op in accesses if coefficient(op.at, last) == 1]
        while width > 1:
            aligned = sum(self.sizes.divides(width, start) for start in starts)
            if 2 * aligned >= max(len(accesses), 1) and (
                may_have_tail or splits_evenly(self.main, width, self.sizes)
            ):
                break
            width //= 2
        return max(width, 1)

    def _is_irregular(self, nest: loop.Nest) -> bool:
        """Returns whether each element of a row needs registers for an index of its own."""
        is_deep = len(inner_loops(nest, self.grid)) > 1
        return is_deep and (self.width == 1 or not splits_evenly(nest, self.width, self.sizes))

    def _resident_in_cluster(self, resident: int) -> int:
        """Returns the vectors that a thread keeps, if even the largest cluster is short of them.

        Reading a row once is worth having a multiprocessor to itself, but not spilling indices.
        """
        if any(map(self._is_irregular, self.nests)):
            return 1
        return min(resident * 3 // 2, MOST_RESIDENT // self.width)

    def _slides(self) -> bool:
        """Returns whether neighbouring points read neighbouring elements, as a filter's do."""
        last = list(self.grid)[-1:]
        steps = (coefficient(op.at, name) for op in streams(self.main) for name in last)
        return not self.keeps_rows and bool(last) and set(steps) <= {0, 1}

    def _column_group(self, length: Index, resident: int) -> int:
        points = product(self.grid.values())
        is_plenty = self.sizes.seems_at_least(points, self.plenty * self.width)
        if is_plenty and not self.keeps_rows:
            return 1
        # A group that shares a scan waits at two barriers in every step.
        if self.scans and self.sizes.seems_at_least(points, self.plenty // 8):
            return 1
        run = SECTOR if self.is_narrow else self.target.line_bytes
        beside = min(max(run // (self.item * self.width), 1), WARP)
        columns = list(self.grid.values())[-1] if self.grid else 1
        most = THREADS // self.sizes.power_of_two(columns, self.width, beside)
        if names(length) and not self.keeps_rows:
            return most
        each = resident if is_plenty else min(resident, MOST_COPIES)
        return self.sizes.power_of_two(length, each, most)

    def _row_group(self, length: Index, resident: int) -> int:
        """Returns the threads for a row. A symbolic length gets few guards, to recompile less."""
        if self._slides() and self.sizes.seems_at_least(product(self.grid.values()), self.plenty):
            return 1
        if names(length) and not self.keeps_rows:
            return WARP if self.sizes.at_most(length, WARP * self.target.registers) else THREADS
        if self.sizes.at_most(length, LONGEST_PRIVATE_ROW):
            return 1
        each = MOST_COPIES
        if any(map(combining_ops, self.nests)):
            each = max(ELEMENTS_PER_THREAD // self.width, each)
        fewest = self.sizes.power_of_two(length, self.width, 2 * SECTOR // (self.item * self.width))
        group = max(
            self.sizes.power_of_two(length, self.width * min(each, resident), THREADS), fewest
        )
        if not self.keeps_rows or group < THREADS:
            return group
        is_alone = self.kernel.parts is not None or self.scans
        most = MOST_THREADS * (1 if is_alone else self.target.cluster)
        return max(self.sizes.power_of_two(length, self.width * resident, most), group)

    def shape(self) -> BlockShape:
        if not self.long_nests:
            copies = min(copies_in_flight(self.main, self.width), MOST_COPIES) if self.grid else 1
            return BlockShape(THREADS, 1, True, self.width, copies, True, 0)
        if any(nest.serial for nest in self.nests):
            width = self.width if self.is_columnar else 1
            return BlockShape(WARP, 1, self.is_columnar, width, 1, False, 0)
        resident = MOST_COPIES
        if self.keeps_rows:
            elements = resident_elements(self.long_nests, self.grid, self.target)
            resident = max(elements // self.width, 1)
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
        most = min(resident, MOST_COPIES) if is_short else 1
        copies = min(copies_in_flight(self.main, self.width), most)
        resident = resident if self.keeps_rows else 0
        if group > MOST_THREADS:
            resident = self._resident_in_cluster(resident)
        is_small = group > 1 and self.kernel.parts is None
        if self.is_columnar:  # A scan of columns may have few threads, for many multiprocessors.
            is_small = self.scans and group == 1
        return BlockShape(
            max(group, ROW_THREADS if is_small else THREADS),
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
