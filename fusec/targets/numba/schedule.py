"""Turns each kernel's nests into plain loops, in the order of memory.

    for i:                          the loops that every nest starts with
        acc[:] = 0                  an accumulator starts just outside its first reduction axis,
        for k:
            for j:                  and has an element for each kept iteration inside that
                acc[j] += ...
        out[i, :] = acc[:]
        for j: ...                  the next nest

The outermost loop stays the kernel's grid, for threads to share, unless a reduction runs along it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import costs_of
from fusec.dialects import loop
from fusec.dialects.dtypes import DType
from fusec.dialects.errors import FusecError
from fusec.dialects.index import Index, names, product
from fusec.dialects.ranges import Extents
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.calls import kernels
from fusec.lowering.left_packing import expand_left_pack
from fusec.lowering.loop_nests import add_loops, iteration_number
from fusec.lowering.sorting_loops import Sorter, word_operations, words_of


def _store(values: Iterable[Scalar], buffers: Iterable[SSAValue], at: Index) -> None:
    for value, buffer in zip(values, buffers, strict=True):
        value.builder.insert(loop.Store.make([value.value, buffer], at=at))


def _shared_loops(kernel: loop.Kernel) -> dict[str, Index]:
    """Returns the loops of the grid that every nest has outermost, in the same order."""
    grid, levels = (
        loop.by_name(kernel.grid),
        zip(*(x.extents for x in kernel.nests()), strict=False),
    )
    shared = takewhile(lambda level: len(set(level)) == 1 and level[0] in grid, levels)
    return {level[0]: grid[level[0]] for level in shared}


def _widen(local: loop.Local, extents: Extents) -> None:
    """Gives the local a part for each iteration of the grid's loops that the nests repeat."""
    count = product(extents.values())
    local.size *= count
    for op in (use.operation for use in local.result.uses):
        assert isinstance(op, loop.Access)
        op.at = op.at * count + iteration_number(extents)


def _expand_scan(op: loop.Scan) -> None:
    assert op.parent is not None
    scalars, accumulator = (
        ScalarBuilder(op.parent, before=op),
        replace(Accumulator.of(op), plain=True),
    )
    so_far = accumulator.load(scalars, [op.buffer], op.at)
    running = accumulator.absorb(so_far, scalars.wrap(op.operands[0], accumulator.dtype))
    _store(running, [op.buffer], op.at)
    Rewriter.replace_op(op, [], [running[0].value])


def _expand_sort(kernel: loop.Kernel, op: loop.Sort) -> None:
    costs = costs_of(kernel)
    Sorter(kernel, costs, 1, op.at, op.length).sort_pieces()
    words = product(loop.by_name(kernel.grid).values()) * op.length
    kernel.work = words * word_operations(costs, words_of(kernel))
    Rewriter.erase_op(op)


class _Scheduler:
    def __init__(self, kernel: loop.Kernel) -> None:
        self.kernel = kernel
        self.nests = kernel.nests()
        self.shared = _shared_loops(kernel)
        self.locals = [op for op in kernel.body.ops if isinstance(op, loop.Local)]

    def run(self) -> None:
        kernel = self.kernel
        repeated = {name.text: n for name, n in kernel.grid if name.text not in self.shared}
        for local in self.locals:
            local.detach()
            _widen(local, repeated)
        kernel.work = sum(product(x.extents.values()) * len(x.body.ops) for x in self.nests)
        tasks = {name: n for name, n in [*self.shared.items()][:1] if self._is_parallel(name)}
        kernel.grid = loop.pairs(tasks)
        outer = {name: n for name, n in self.shared.items() if name not in tasks}
        inside = add_loops(ScalarBuilder(kernel.body), outer)
        for nest in self.nests:
            nest.detach()
            own = {name: n for name, n in nest.extents.items() if name not in self.shared}
            body = add_loops(inside, own).block
            ops = [nest.body.detach_op(op) for op in list(nest.body.ops)]
            body.add_ops(ops)
            for op in ops:
                if isinstance(op, loop.Reduce):
                    self._expand_reduction(op, nest)
                elif isinstance(op, loop.Scan):
                    _expand_scan(op)
        Rewriter.insert_op(self.locals, InsertPoint.at_start(kernel.body))

    def _reduction_axes(self, op: loop.Reduce, nest: loop.Nest) -> list[str]:
        """Returns the reduction axes, outermost first. A local restarts each shared iteration."""
        kept = names(op.at) | (self.shared.keys() if op.is_local else set())
        return [name for name in nest.extents if name not in kept]

    def _is_parallel(self, name: str) -> bool:
        ops = ((op, nest) for nest in self.nests for op in nest.body.ops)
        axes = (self._reduction_axes(op, nest) for op, nest in ops if isinstance(op, loop.Reduce))
        return all(name not in each for each in (*axes, [str(x.serial) for x in self.nests]))

    def _local(self, size: Index, dtype: DType) -> SSAValue:
        self.locals.append(local := loop.Local.make((), [loop.buffer_type(dtype)], size=size))
        return local.result

    def _expand_reduction(self, op: loop.Reduce, nest: loop.Nest) -> None:
        """Replaces a reduction by an accumulator, which is wide for every float sum."""
        accumulator, axes = replace(Accumulator.of(op), plain=False), self._reduction_axes(op, nest)
        depth = [*nest.extents].index(axes[0]) if axes else len(nest.extents)
        inner = [*nest.extents.items()][depth:]
        kept = {name: extent for name, extent in inner if name not in axes}
        buffers = [self._local(product(kept.values()), part) for part in accumulator.parts]
        at = iteration_number(kept)
        outermost: Operation = op
        for _ in inner:
            outermost = outermost.parent_op() or outermost
        assert outermost.parent is not None and op.parent is not None

        scalars = add_loops(ScalarBuilder(outermost.parent, outermost), kept)
        _store(accumulator.start(scalars), buffers, at)
        scalars = ScalarBuilder(op.parent, before=op)
        term = scalars.wrap(op.operands[0], accumulator.dtype)
        _store(accumulator.absorb(accumulator.load(scalars, buffers, at), term), buffers, at)
        scalars = add_loops(ScalarBuilder(outermost.parent, outermost.next_op), kept)
        finished = accumulator.finish(accumulator.load(scalars, buffers, at))
        _store([accumulator.rounded(finished, op.buffer)], [op.buffer], op.at)
        Rewriter.erase_op(op)


@dataclass(frozen=True)
class NumbaLoops(ModulePass):
    """Makes plain loops of each kernel's nests, with an accumulator for each reduction."""

    name = "numba-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels(op).values():
            if kernel.work is not None or kernel.threads is not None or kernel.parts is not None:
                raise FusecError("the kernel has been scheduled already", kernel.location)
            if isinstance(sort := kernel.body.first_op, loop.Sort):
                _expand_sort(kernel, sort)
            elif isinstance(pack := kernel.body.first_op, loop.LeftPack):
                expand_left_pack(kernel, pack, 1)
            else:
                _Scheduler(kernel).run()
