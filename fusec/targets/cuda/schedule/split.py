"""Splits kernels until their blocks of threads need no synchronisation with each other.

Afterwards every nest reduces or scans either all of its inner loops or none, and no reduction
crosses the grid except through `parts`. Nests stay together wherever that leaves enough blocks.
A reduction that too few blocks would share leaves partial results, which another kernel combines
in a fixed order.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import costs_of, power_of_two
from fusec.dialects import host, loop, simt
from fusec.dialects.dtypes import DType
from fusec.dialects.errors import FusecError
from fusec.dialects.function import Sizes, immediate_arguments
from fusec.dialects.index import (
    Index,
    ceildiv,
    maximum,
    minimum,
    product,
    substitute,
    variable,
)
from fusec.dialects.scalar import ScalarBuilder
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.calls import (
    calls_by_kernel,
    calls_to,
    function_of,
    launch_of,
    may_leave_partials,
    size_arguments,
    temporary,
    unshare,
)
from fusec.lowering.loop_nests import iteration_number
from fusec.targets.cuda.description import select_gpu
from fusec.targets.cuda.schedule.block_shape import (
    MOST_THREADS,
    THREADS,
    longest_resident_row,
    resident_elements,
)
from fusec.targets.cuda.schedule.nests import (
    combined_loops,
    combining_ops,
    inner_loops,
    is_columnar,
    largest,
)
from fusec.targets.cuda.schedule.products import SIDE, TILE_THREADS, Product
from fusec.targets.cuda.schedule.scans import can_cut, cut_scan
from fusec.targets.cuda.schedule.scatters import make_atomic
from fusec.targets.cuda.schedule.transposing import tile_transposes

LEAST_PER_PART = 1 << 13
"""The fewest elements that a block reduces to a partial result."""
MOST_CARRIED_ROWS = 32
"""The most rows that a column accumulator adds one by one. With more, it would be less accurate
than a pairwise sum.
"""

SHARE = variable("p.1")

Extents = dict[str, Index]


@dataclass
class _Piece:
    """The nests that will become one kernel."""

    grid: Extents
    nests: list[loop.Nest]
    parts: Index | None = None


def _with_setups(nests: Sequence[loop.Nest]) -> Iterator[list[loop.Nest]]:
    """Yields each nest, after any nests that only initialise the accumulators of its scans."""
    accumulators = {
        op.buffer for nest in nests for op in nest.body.ops if isinstance(op, loop.Scan)
    }
    unit: list[loop.Nest] = []
    for nest in nests:
        unit.append(nest)
        if not any(
            isinstance(op, loop.Store) and op.buffer in accumulators for op in nest.body.ops
        ):
            yield unit
            unit = []


class _Splitter:
    def __init__(self, kernel: loop.Kernel, given: Mapping[str, Index], sizes: Sizes) -> None:
        self.kernel = kernel
        self.sizes = sizes
        self.given = given
        self.costs = costs_of(kernel)
        self.wanted_blocks = power_of_two(self.costs.target.threads / THREADS)
        """The number of blocks that fill every multiprocessor."""
        self.allocations: list[host.Alloc] = []
        self.pieces: list[_Piece] = []
        self.grid = loop.by_name(kernel.grid)
        self.locals = [op for op in kernel.body.ops if isinstance(op, loop.Local)]

    def split(self) -> list[_Piece]:
        units = list(_with_setups(self.kernel.nests()))
        main = largest(unit[-1] for unit in units)
        if len(units) > 1 and len(self.grid) > 1 and not self.locals and self._crosses(main):
            # The nests reduce one matrix by rows and by columns, so the rows become the points.
            self.grid = {n: e for n, e in self.grid.items() if n != list(main.extents)[-1]}
        stays_whole = len(units) > 1 and (
            self._fills_device(main, self.grid) or self._fits_cluster(main)
        )
        combines: list[loop.Nest] = []
        for *setups, nest in units:
            is_minor = not inner_loops(nest, self.grid)
            if not (stays_whole or is_minor) or not self._fits(nest, main):
                make_atomic(nest)
                self._add_alone(nest, setups, combined_loops(nest, self.grid))
                continue
            if not self.pieces or self.pieces[-1].grid != self.grid:
                self.pieces.append(_Piece(self.grid, []))
            self.pieces[-1].nests += [*setups, nest]
            if self._crosses(nest):
                combines.append(self._leave_partials_by_point(nest, self.pieces[-1]))
        for combine in combines:
            self._add_alone(combine, [], combined_loops(combine, ()))
        for local in self.locals:
            self._place(local)
        return self.pieces

    def _crosses(self, nest: loop.Nest) -> bool:
        return not combined_loops(nest, self.grid).isdisjoint(self.grid)

    def _blocks_and_share(self, nest: loop.Nest, grid: Extents) -> tuple[Index, Index]:
        """Returns about how many blocks the nest would have, and how many elements each."""
        if (work := Product.of(nest, grid)) is not None:
            return ceildiv(work.tiles() * TILE_THREADS, THREADS), work.depth * SIDE
        run = self.costs.shortest_run
        band = minimum(list(grid.values())[-1], run) if grid and is_columnar(nest, grid) else 1
        inner = product(inner_loops(nest, grid).values())
        return ceildiv(product(grid.values()), band), inner * band

    def _fills_device(self, nest: loop.Nest, grid: Extents) -> bool:
        blocks, each = self._blocks_and_share(nest, grid)
        is_quick = self.sizes.at_most(each, self.costs.serial_elements)
        return is_quick or self.sizes.at_least(blocks, power_of_two(self.costs.target.cores))

    def _fits_cluster(self, main: loop.Nest) -> bool:
        """Returns whether a row fits in registers. If so, one launch is best, even for one row."""
        nests = self.kernel.nests()
        long = [nest for nest in nests if inner_loops(nest, self.grid)]
        if is_columnar(main, self.grid) or len(long) < 2 or any(map(self._crosses, nests)):
            return False
        longest = longest_resident_row(nests, self.grid, self.costs.target)
        return self.sizes.at_most(product(inner_loops(main, self.grid).values()), longest)

    def _fits(self, nest: loop.Nest, main: loop.Nest) -> bool:
        """Returns whether the threads that share a point of the kernel's grid can run the nest."""
        inner, combined = inner_loops(nest, self.grid), combined_loops(nest, self.grid)
        if nest.serial is not None:
            return False
        if not combined or (inner and inner.keys() <= combined):
            return True
        longest = MOST_THREADS * resident_elements(
            self.kernel.nests(), self.grid, self.costs.target
        )
        return (
            bool(inner)
            and combined == self.grid.keys()
            and not is_columnar(main, self.grid)
            and self.sizes.at_most(product(inner.values()), longest)
        )

    def _leave_partials_by_point(self, nest: loop.Nest, piece: _Piece) -> loop.Nest:
        inner = inner_loops(nest, self.grid)
        if inner.keys() <= combined_loops(nest, self.grid):
            return self._leave_partials(nest, self.grid, iteration_number(self.grid))
        points = product(self.grid.values())
        piece.parts = maximum(
            ceildiv(points, MOST_CARRIED_ROWS), minimum(points, self.wanted_blocks)
        )
        at = loop.PART * product(inner.values()) + iteration_number(inner)
        return self._leave_partials(nest, {"p.0": piece.parts} | inner, at)

    def _leave_partials(self, nest: loop.Nest, extents: Extents, at: Index) -> loop.Nest:
        """Redirects the nest's reductions to partial results, and returns their combiner."""
        combine = loop.Nest.make(location=nest.location, loops=loop.pairs(extents))
        scalars = ScalarBuilder(combine.body)
        for op in combining_ops(nest):
            accumulator = Accumulator.of(op)
            partials = self._temporary(product(extents.values()), accumulator.dtype)
            types = [accumulator.dtype.scalar_type]
            term = scalars.insert(
                loop.Load.make([partials], types, at=iteration_number(extents))
            ).result
            params = replace(accumulator, plain=False).params
            scalars.insert(loop.Reduce.make([term, op.buffer], at=op.at, **params))
            op.operands, op.at = [op.operands[0], partials], at
        return combine

    def _add_alone(self, nest: loop.Nest, setups: list[loop.Nest], combined: set[str]) -> None:
        """Gives the nest a kernel of its own, whose grid is every loop not in `combined`."""
        grid = {name: extent for name, extent in nest.extents.items() if name not in combined}
        if setups and len(combined) == 1 and (length := self._scan_part(nest, grid)) is not None:
            cut = cut_scan(nest, setups, grid, length, SHARE, self._temporary)
            self.pieces += [_Piece(*each) for each in cut]
            return
        if setups or nest.serial or not combined or self._fills_device(nest, grid):
            self.pieces.append(_Piece(grid, [*setups, nest]))
            return
        blocks, each = self._blocks_and_share(nest, grid)
        nest.parts = minimum(ceildiv(each, LEAST_PER_PART), ceildiv(self.wanted_blocks, blocks))
        reductions = [op for op in nest.body.ops if isinstance(op, loop.Reduce)]
        if (slots := min(op.spread for op in reductions)) > 1:
            nest.parts = minimum(nest.parts, slots)
        nest.part = SHARE
        nest.loops = ((nest.part, nest.parts), *nest.loops)
        shares = {nest.part.text: nest.parts} | grid
        self.pieces.append(_Piece(shares, [nest]))
        if slots > 1:
            for op in reductions:
                op.at += nest.part
        else:
            self.pieces.append(
                _Piece(grid, [self._leave_partials(nest, shares, iteration_number(shares))])
            )

    def _scan_part(self, nest: loop.Nest, grid: Extents) -> Index | None:
        """Returns the length of the parts to cut a scan into, or None to leave it whole."""
        blocks, each = self._blocks_and_share(nest, grid)
        across = is_columnar(nest, grid)
        enough = power_of_two(self.costs.target.cores) * (4 if across else 1)
        if self.sizes.at_most(each, LEAST_PER_PART) or self.sizes.at_least(blocks, enough):
            return None
        if not can_cut(nest):
            return None
        unit = simt.WARP if across else LEAST_PER_PART // 4
        parts = ceildiv(self.wanted_blocks, maximum(blocks, 1))
        return unit * maximum(ceildiv(product(inner_loops(nest, grid).values()), unit * parts), 1)

    def _temporary(self, size: Index, dtype: DType) -> SSAValue:
        self.allocations.append(temporary(substitute(size, self.given), dtype))
        return loop.add_buffer(self.kernel.body, dtype)

    def _place(self, local: loop.Local) -> None:
        """Moves a local to global memory, unless it is confined to the points of one piece."""
        accesses = [op for use in local.result.uses if isinstance(op := use.operation, loop.Access)]
        nests = {op.parent_op() for op in accesses}
        if any(isinstance(op, loop.Scan) for op in accesses):
            local.size = 1
            for op in accesses:
                op.at = 0
            return
        if any(piece.grid == self.grid and nests <= set(piece.nests) for piece in self.pieces):
            return
        points, point = product(self.grid.values()), iteration_number(self.grid)
        buffer = self._temporary(points * local.size, loop.element_of(local.result))
        across = is_columnar(largest(n for n in nests if isinstance(n, loop.Nest)), self.grid)
        for op in accesses:
            op.at = op.at * points + point if across else point * local.size + op.at
        local.result.replace_all_uses_with(buffer)

    def build(self, piece: _Piece, symbol: str) -> tuple[loop.Kernel, list[int]]:
        """Returns the piece's kernel, and which of the old kernel's buffers it takes."""
        kernel = loop.new_kernel(symbol)
        kernel.location = self.kernel.location
        kernel.grid, kernel.parts = loop.pairs(piece.grid), piece.parts
        buffers: dict[SSAValue, SSAValue] = {}
        used: list[int] = []
        for op in (op for nest in piece.nests for op in nest.body.ops):
            if isinstance(op, loop.Access | simt.Immediate):
                if (old := op.operands[-1]) not in buffers and isinstance(old, BlockArgument):
                    buffers[old] = loop.add_buffer(kernel.body, loop.element_of(old))
                    used.append(old.index)
                elif old not in buffers and isinstance(old.owner, loop.Local):
                    kernel.body.add_op(copy := old.owner.clone())
                    buffers[old] = copy.result
                op.operands = [*op.operands[:-1], buffers[old]]
        for nest in piece.nests:
            if nest.parent is not None:
                nest.detach()
            kernel.body.add_op(nest)
        tile_transposes(kernel)
        return kernel, used


def _is_plain(kernel: loop.Kernel) -> bool:
    is_scheduled = (kernel.work, kernel.parts, kernel.threads) != (None, None, None)
    return not is_scheduled and not any(nest.stops or nest.parts != 1 for nest in kernel.nests())


def _use_immediates(kernel: loop.Kernel, call: host.Call, immediates: Collection[SSAValue]) -> None:
    for buffer, operand in zip(kernel.body.args, call.operands, strict=True):
        for load in [use.operation for use in buffer.uses] if operand in immediates else ():
            Rewriter.replace_op(load, simt.Immediate.make([buffer], load.result_types))


def _split(
    kernel: loop.Kernel, calls: Sequence[host.Call], waves: dict[Operation, list[host.Launch]]
) -> None:
    """Splits a kernel, and adds its calls to `waves`. Only a lone call can need temporaries."""
    function, givens = function_of(calls[0]), [size_arguments(kernel, call) for call in calls]
    _use_immediates(kernel, calls[0], immediate_arguments(function))
    splitter = _Splitter(kernel, givens[0], Sizes(function))
    pieces = splitter.split()
    temporaries = [op.result for op in splitter.allocations]
    for number, piece in enumerate(pieces):
        built, used = splitter.build(
            piece, f"{kernel.symbol}_{number}" if number else kernel.symbol
        )
        Rewriter.insert_op(built, InsertPoint.before(kernel))
        operands = ([[*call.operands, *temporaries][n] for n in used] for call in calls)
        for old, new in zip(
            calls, calls_to(built, zip(operands, givens, strict=True)), strict=True
        ):
            launch = launch_of(old)
            if number == len(waves[launch]):
                waves[launch].append(host.Launch.make(location=launch.location))
            waves[launch][number].body.add_op(new)
    Rewriter.insert_op(splitter.allocations, InsertPoint.before(launch_of(calls[0])))
    Rewriter.erase_op(kernel)


@dataclass(frozen=True)
class CudaSplit(ModulePass):
    """Splits kernels where blocks would have to wait for each other, or would be too few."""

    name = "cuda-split"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_gpu(op)
        for kernel, calls in calls_by_kernel(op).items():
            if not _is_plain(kernel):
                cause = f"{self.name} needs kernels as lower-to-loops makes them"
                raise FusecError(cause, kernel.location)
            immediates = set(immediate_arguments(function_of(calls[0])))
            kinds = {tuple(x in immediates for x in call.operands) for call in calls}
            if len(kinds) > 1 or may_leave_partials(kernel) or len(kernel.nests()) > 1:
                unshare(kernel, calls)
        waves: dict[Operation, list[host.Launch]] = defaultdict(list)
        for kernel, calls in calls_by_kernel(op).items():
            _split(kernel, calls, waves)
        for launch, replacements in waves.items():
            Rewriter.replace_op(launch, replacements)
