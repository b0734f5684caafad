"""Recognises a contraction's nest, and chooses the tile of its result that a block computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.dialects import arith
from xdsl.ir import SSAValue

from fusec.dialects import loop
from fusec.dialects.index import Index, ceildiv, coefficient, names, product
from fusec.dialects.simt import WARP
from fusec.dialects.target import Target
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.loop_nests import backward_slice
from fusec.targets.cuda.schedule.nests import inner_loops
from fusec.targets.cuda.schedule.sizes import KernelSizes

SIDE, LONG_SIDE, THIN_SIDE = 64, 128, 256
"""A tile's side: as a rule, where there are tiles to spare, and opposite a short one."""
TILE_THREADS = 128
VECTOR = 4
LONGEST_PLAIN = 1024
"""The most terms that one accumulator may take, given the bound on a contraction's error."""


@dataclass(frozen=True)
class Factor:
    """One operand of the products."""

    nest: loop.Nest
    """A nest whose reduction has this operand as its term."""
    loops: dict[str, Index]
    """The loops of the grid that only this operand varies along."""

    @property
    def extent(self) -> Index:
        return product(self.loops.values())

    @property
    def lies_along_terms(self) -> bool:
        """If true, neighbours along this operand's own loops are far apart in memory."""
        last = list(self.loops)[-1]
        loads = (op for op in self.nest.body.ops if isinstance(op, loop.Load))
        steps = [coefficient(op.at, last) for op in loads if last in names(op.at)]
        return not any(isinstance(step, int) and abs(step) <= VECTOR for step in steps)


def _isolated(nest: loop.Nest, value: SSAValue) -> tuple[loop.Nest, set[str]]:
    """Returns a nest that adds up the value in place of the product, and the names that it uses."""
    reduce = nest.body.last_op
    assert isinstance(reduce, loop.Reduce)
    term, at = reduce.operands[0], reduce.at
    reduce.operands[0], reduce.at = value, 0
    found = backward_slice(nest, [reduce])
    reduce.operands[0], reduce.at = term, at
    return found


def _factors(nest: loop.Nest) -> Sequence[SSAValue]:
    """Returns what a contraction's nest multiplies, or nothing if the nest does anything else."""
    effects = [op for op in nest.body.ops if isinstance(op, loop.Access) and not op.gives_value]
    reduce = nest.body.last_op
    if effects != [reduce] or not (isinstance(reduce, loop.Reduce) and reduce.contracts):
        return ()
    term = reduce.operands[0].owner
    is_wide = Accumulator.of(reduce).dtype.bits >= 32
    return term.operands if isinstance(term, arith.MulfOp | arith.MuliOp) and is_wide else ()


@dataclass(frozen=True)
class Product:
    """A nest that is a batch of matrix products. `columns` has the result's contiguous loop."""

    nest: loop.Nest
    rows: Factor
    columns: Factor
    batch: dict[str, Index]
    terms: dict[str, Index]

    @classmethod
    def of(cls, nest: loop.Nest, grid: Mapping[str, Index]) -> Self | None:
        """Returns the nest as a product, or None unless each of its operands is reused."""
        if not (operands := _factors(nest)) or not (terms := inner_loops(nest, grid)):
            return None
        (first, in_first), (second, in_second) = (_isolated(nest, x) for x in operands)
        rows = Factor(first, {n: e for n, e in grid.items() if n in in_first - in_second})
        columns = Factor(second, {n: e for n, e in grid.items() if n in in_second - in_first})
        batch = {n: e for n, e in grid.items() if (n in in_first) == (n in in_second)}
        if not (rows.loops and columns.loops):
            return None
        if list(grid)[-1] in rows.loops:
            rows, columns = columns, rows
        return cls(nest, rows, columns, batch, terms)

    @property
    def reduce(self) -> loop.Reduce:
        op = self.nest.body.last_op
        assert isinstance(op, loop.Reduce)
        return op

    @property
    def depth(self) -> Index:
        return product(self.terms.values())

    def tiles(self, height: int = SIDE, width: int = SIDE) -> Index:
        down, across = ceildiv(self.rows.extent, height), ceildiv(self.columns.extent, width)
        return product(self.batch.values()) * down * across


@dataclass(frozen=True)
class Side:
    """One side of a tile, along which each of `threads` has `each` elements."""

    threads: int
    each: int

    @property
    def length(self) -> int:
        return self.threads * self.each

    @property
    def vector(self) -> int:
        return min(self.each, VECTOR)


@dataclass(frozen=True)
class Tile:
    rows: Side
    columns: Side
    depth: int
    """The terms of each sum that the block has in shared memory at a time."""
    is_compensated: bool
    """If true, the sums are long, and each has a second accumulator."""

    @property
    def threads(self) -> int:
        return self.rows.threads * self.columns.threads


def choose_tile(work: Product, sizes: KernelSizes, target: Target) -> Tile:
    accumulator = Accumulator.of(work.reduce)
    is_compensated = accumulator.dtype.is_float and not sizes.at_most(work.depth, LONGEST_PLAIN)
    is_narrow = accumulator.dtype.bits == 32
    extents = work.rows.extent, work.columns.extent
    height, width = (sizes.power_of_two(extent, 1, SIDE) for extent in extents)
    if height == width == SIDE:
        has_registers = is_narrow and not is_compensated
        if has_registers and sizes.seems_at_least(work.tiles(LONG_SIDE, SIDE), 2 * target.cores):
            height = LONG_SIDE
    elif height == SIDE:
        height = sizes.power_of_two(extents[0], 1, min(SIDE * SIDE // width, THIN_SIDE))
    elif width == SIDE:
        width = sizes.power_of_two(extents[1], 1, min(SIDE * SIDE // height, THIN_SIDE))
    height = max(height, WARP // width)
    each = height * width // min(height * width, TILE_THREADS)
    across = min(max(min(each, VECTOR), each // min(height, 2 * VECTOR)), width)
    down = each // across
    depth = 16 if is_narrow and height == width == SIDE else 8
    return Tile(Side(height // down, down), Side(width // across, across), depth, is_compensated)
