"""Schedules each `loop.sort` as a bitonic sort on vectors. Each row is a task.

A few long rows are cut into eight *pieces* for the threads. Each level of merging above those
takes two launches: one for the first pass, and one in which the pieces are independent again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import NEGLIGIBLE, CostModel, costs_of, power_of_two
from fusec.dialects import host, loop
from fusec.dialects.dtypes import DType
from fusec.dialects.function import Sizes
from fusec.dialects.graph.compaction import BLOCK
from fusec.dialects.index import Index, exact_quotient, minimum, product, substitute, variable
from fusec.lowering.calls import calls_by_kernel, calls_to, function_of, launch_of, size_arguments
from fusec.lowering.left_packing import expand_left_pack
from fusec.lowering.sorting_loops import (
    LAYERS,
    RADIX,
    Sorter,
    tile_words,
    word_operations,
    words_of,
)
from fusec.targets.cpu.description import select_cpu

ROW, PIECE = variable("row"), variable("piece")
ROWS, PIECES, UNITS, LEVEL = map(variable, ("rows", "pieces", "units", "level"))


def _is_shared(rows: Index, length: Index, word: DType, costs: CostModel, sizes: Sizes) -> Index:
    """Returns 1 at the sizes at which threads should share each row, and otherwise 0."""
    operations = costs.operations_in(NEGLIGIBLE * 2 * LAYERS * costs.launch)
    worthwhile = power_of_two(operations / word_operations(costs, word))
    shortest = max(worthwhile, RADIX * tile_words(costs, word))
    most_rows = costs.target.cores - 1
    if sizes.at_most(length, shortest - 1):
        return 0
    if sizes.hinted(rows) is not None and not sizes.at_most(rows, most_rows):
        return 0
    return minimum(length // shortest, 1) * minimum(most_rows // rows, 1)


_STEPS: dict[str, Callable[[Sorter], None]] = {
    "pieces": Sorter.sort_pieces,
    "start": lambda sorter: sorter.start_merges(LEVEL),
    "finish": lambda sorter: sorter.finish_merges(LEVEL),
}


class _Scheduler:
    """Builds each distinct kernel once. Lengths are arguments, unless a row fits one block."""

    def __init__(self) -> None:
        self.kernels: dict[tuple[str, Index, DType], loop.Kernel] = {}

    def _call(
        self, old: loop.Kernel, call: host.Call, length: Index, step: str, **sizes: Index
    ) -> host.Call:
        costs, word = costs_of(old), words_of(old)
        lanes = costs.target.lanes(word.bits)
        unit = 1 if exact_quotient(length, lanes) is None else lanes
        is_short = isinstance(length, int) and length <= RADIX * lanes
        stated = length if is_short else unit * UNITS
        if (kernel := self.kernels.get(key := (step, stated, word))) is None:
            kernel = self.kernels[key] = loop.new_kernel(f"{old.symbol}_{step}", [word])
            _STEPS[step](Sorter(kernel, costs, lanes, ROW * stated, stated, PIECE, PIECES))
            kernel.grid = ((ROW, ROWS),) if is_short else ((ROW, ROWS), (PIECE, PIECES))
            kernel.location = old.location
            kernel.work = ROWS * stated * word_operations(costs, word)
            Rewriter.insert_op(kernel, InsertPoint.before(old))
        (new,) = calls_to(kernel, [(call.operands, sizes | {UNITS.text: length // unit})])
        new.location = call.location
        return new

    def schedule(self, old: loop.Kernel, sort: loop.Sort, call: host.Call) -> None:
        given, launch = size_arguments(old, call), launch_of(call)
        rows = substitute(product(loop.by_name(old.grid).values()), given)
        length = substitute(sort.length, given)
        is_shared = _is_shared(rows, length, words_of(old), costs_of(old), Sizes(function_of(call)))
        new_call = partial(self._call, old, call, length, pieces=1 + (RADIX - 1) * is_shared)
        merges = []
        for level in range(1, LAYERS + 1) if is_shared != 0 else ():
            for step in ("start", "finish"):
                merges.append(host.Launch.make(location=launch.location))
                merges[-1].body.add_op(new_call(step, rows=rows * is_shared, level=level))
        Rewriter.replace_op(call, new_call("pieces", rows=rows))
        Rewriter.insert_op(merges, InsertPoint.after(launch))


@dataclass(frozen=True)
class CpuSort(ModulePass):
    """Builds the loops of each kernel that sorts or left-packs. They need no tiling."""

    name = "cpu-sort"
    vector_bits: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op, self.vector_bits)
        scheduler = _Scheduler()
        for kernel, calls in calls_by_kernel(op).items():
            if isinstance(sort := kernel.body.first_op, loop.Sort):
                for call in calls:
                    scheduler.schedule(kernel, sort, call)
                Rewriter.erase_op(kernel)
            elif isinstance(pack := kernel.body.first_op, loop.LeftPack):
                target, bits = costs_of(kernel).target, loop.element_of(pack.operands[0]).bits
                if target.has("mask-registers") and bits >= 32:
                    expand_left_pack(kernel, pack, target.lanes(bits))
                else:
                    expand_left_pack(kernel, pack, 1, tested=BLOCK)
