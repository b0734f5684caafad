"""Turns a kernel's nests into the code of one thread.

A block takes a few points of the grid, and runs each nest for them. It strides on to other points
only where the blocks must be few: the compiler keeps a loop's invariants in scarce registers.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from xdsl.ir import Block, Operation
from xdsl.rewriter import Rewriter

from fusec.dialects import loop
from fusec.dialects.index import Index, ceildiv, minimum, product
from fusec.dialects.target import target_of
from fusec.targets.cuda.schedule.barriers import place_barriers
from fusec.targets.cuda.schedule.block_shape import BLOCK, THREADS, choose_block_shape
from fusec.targets.cuda.schedule.groups import Group
from fusec.targets.cuda.schedule.locals import SHARED_BYTES, SLOT, Locals
from fusec.targets.cuda.schedule.nests import inner_loops
from fusec.targets.cuda.schedule.products import Product, choose_tile
from fusec.targets.cuda.schedule.rows import Rows
from fusec.targets.cuda.schedule.scatters import OwnedScatter
from fusec.targets.cuda.schedule.sizes import KernelSizes
from fusec.targets.cuda.schedule.sweeps import Site, Sweep
from fusec.targets.cuda.schedule.thread_body import ThreadBody
from fusec.targets.cuda.schedule.thread_code import ThreadCode, open_conditions
from fusec.targets.cuda.schedule.tiles import TiledProduct, block_shape

MOST_BLOCKS = 1 << 16
MOST_BLOCKS_WITH_SCRATCH = 512
ROUNDS_FROM_A_TABLE = 4
"""The factor by which a block's work grows if it must look its arguments up in a table."""


class ThreadMapper:
    def __init__(self, kernel: loop.Kernel, sizes: KernelSizes, alignment: int) -> None:
        self.kernel = kernel
        self.sizes = sizes
        self.grid = loop.by_name(kernel.grid)
        self.nests = kernel.nests()
        first, *others = self.nests
        is_alone = kernel.parts is None and not any(inner_loops(x, self.grid) for x in others)
        self.product = Product.of(first, self.grid) if is_alone else None
        self.tile = choose_tile(self.product, sizes, target_of(kernel)) if self.product else None
        if self.tile is None:
            self.shape = shape = choose_block_shape(kernel, sizes, alignment)
        else:
            self.shape = shape = block_shape(self.tile)
        self.locals = Locals(kernel, shape, sizes, alignment)
        self.group = Group(shape, self.locals.new_shared)
        self.rows = Rows(self.grid, self.group, sizes)
        self.phases: dict[Operation, int] = {}
        self.phase_numbers = count()
        self.strides = True

    def run(self) -> None:
        kernel, shape = self.kernel, self.shape
        kernel.index_bits = 32 if self.sizes.fits_32_bits(kernel) else 64
        self.locals.widen(0 if self.tile else SHARED_BYTES)
        scatter = OwnedScatter.of(self.nests[0], self.grid, shape.width, self.sizes)
        blocks, self.strides = self._block_count()
        code = ThreadCode(Block(), self.sizes, self.locals.widest)
        self.group.define_names(code)
        if self.product and self.tile:
            tiled = TiledProduct(self.product, self.tile, self.group, self.locals)
            self._emit_nests(code, tiled.emit(code), self.nests[1:])
            blocks = tiled.blocks
        elif scatter is not None:
            scatter.emit(code, self.group)
            blocks, shape = scatter.blocks, replace(shape, threads=THREADS)
        elif kernel.parts is not None:
            self._sweep_parts(code, kernel.parts)
        else:
            sweep = Sweep(self.grid, shape.width if shape.is_columnar else 1)
            self._sweep_points(code, sweep, shape.copies, blocks)
            if shape.has_tails and sweep.has_tail:
                self._sweep_points(code, sweep.tail(), 1, blocks)
        for nest in self.nests:
            Rewriter.erase_op(nest)
        block = code.scalars.block
        kernel.body.add_ops([block.detach_op(op) for op in list(block.ops)])
        self.locals.drop_unread()
        for op in kernel.body.ops:
            if isinstance(op, loop.For | loop.If) and shape.group > 1:
                place_barriers(op.body, self.phases, self.strides, shape.cluster > 1)
        for local in self.locals.scratch:
            local.size *= blocks
        kernel.grid, kernel.parts = ((BLOCK, blocks * shape.cluster),), None
        kernel.threads, kernel.cluster = shape.threads // shape.cluster, shape.cluster

    def _block_count(self) -> tuple[Index, bool]:
        """Returns the number of blocks or clusters, and whether each may have to stride on."""
        shape, points = self.shape, product(self.grid.values())
        if self.kernel.parts is not None:
            return ceildiv(self.kernel.parts, shape.groups), True
        rounds = ROUNDS_FROM_A_TABLE if self.kernel.tabled and shape.group == 1 else 1
        blocks = ceildiv(points, shape.points * rounds)
        if self.locals.has_long_rows and not all(map(self.rows.is_resident, self.nests)):
            return minimum(blocks, MOST_BLOCKS_WITH_SCRATCH // shape.cluster), True
        if self.kernel.index_bits == 32:
            return blocks, rounds > 1
        return minimum(blocks, MOST_BLOCKS), True

    def _sweep_points(self, code: ThreadCode, sweep: Sweep, copies: int, blocks: Index) -> None:
        groups = self.shape.groups
        tile = groups * copies
        first = self.shape.block * tile
        if self.strides:
            code, first = code.repeat(first, sweep.count, blocks * tile)
        else:
            code = code.enter(loop.If.make(when=open_conditions(sweep.count - 1 - first)))
        points = []
        for slot in (self.group.number + copy * groups for copy in range(copies)):
            site = sweep.site(code, first + slot, is_inside=sweep.count % tile == 0)
            for number, lane in enumerate(site.lanes):
                lane[SLOT.text] = slot * sweep.width + number
            points.append(site)
        self._emit_nests(code, points, self.nests)

    def _sweep_parts(self, code: ThreadCode, parts: Index) -> None:
        """Emits a grid in which each group is one part, with column accumulators in registers."""
        part = code.define(BLOCK * self.shape.groups + self.group.number)
        worker = Site([{loop.PART.text: part, SLOT.text: self.group.number}], (parts - 1 - part,))
        self.rows.start_carrying(code, self.nests, worker)
        sweep = Sweep(self.grid)
        inside, first = code.repeat(0, sweep.count, parts)
        self._emit_nests(
            inside, [sweep.site(inside, first + part, False).within(worker)], self.nests
        )
        self.rows.store_carried(code)

    def _emit_nests(
        self, code: ThreadCode, points: Sequence[Site], nests: Sequence[loop.Nest]
    ) -> None:
        for nest in nests:
            code.scalars.location = nest.location
            if inner_loops(nest, self.grid):
                stored = self.rows.emit(code, nest, points)
                self._end_phase(code, by_op=False)
            else:
                # Every member computes the point's own values, and the first stores them.
                body = ThreadBody(code, nest, self.group, {})
                body.emit(points, writer=open_conditions(-self.group.member))
                stored = body.stored
                self._end_phase(code, by_op=True)
            writes = (op for op in nest.body.ops if isinstance(op, loop.Store | loop.Reduce))
            code.forget({op.buffer for op in writes}, but=stored)

    def _end_phase(self, code: ThreadCode, by_op: bool) -> None:
        phase = next(self.phase_numbers)
        for op in code.scalars.block.ops:
            if op not in self.phases:
                self.phases[op] = next(self.phase_numbers) if by_op else phase
