"""Cuts a sweep into *parts* for the threads, where the kernel's grid has too few tiles for them.

    the first call, for each tile and part:     sweep the part, and save its totals
    the second call, for each tile:             merge those, and run the nests after the sweep

Both are calls of one kernel. Where there is one part the first does it all, and the second has no
tasks. The parts depend on sizes alone, so the bits do not depend on the threads.
"""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import costs_of
from fusec.dialects import host, loop
from fusec.dialects.graph.blockwise import shifted_exp
from fusec.dialects.index import (
    Index,
    ceildiv,
    maximum,
    minimum,
    names,
    product,
    substitute,
    variable,
)
from fusec.dialects.scalar import ScalarBuilder
from fusec.lowering.calls import calls_to, launch_of, temporary
from fusec.lowering.loop_nests import add_branch, add_loop, iteration_number, name_value, value_of
from fusec.targets.cpu.schedule.sweep_totals import Total, load
from fusec.targets.cpu.schedule.work import body_cost

TAKEN, MERGED = variable("_parts"), variable("_merged")
"""The sizes that tell a call how many parts to take, and how many saved ones to merge."""
_PART, _SAVED = variable("_part"), variable("_saved")


def can_take_parts(kernel: loop.Kernel, last: loop.Nest) -> bool:
    """Returns whether the nests up to the sweep's `last` may be repeated, and the rest put off.

    Those must write only locals. The rest must leave no partial results, which would be combined
    in the same launch.
    """
    nests, grid = kernel.nests(), loop.by_name(kernel.grid)
    for number, nest in enumerate(nests):
        for op in nest.body.ops:
            if isinstance(op, loop.Store | loop.Flag | loop.Combining) and not op.is_local:
                is_partial = isinstance(op, loop.Combining) and not grid.keys() <= names(op.at)
                if is_partial or number <= nests.index(last):
                    return False
    return True


class Parts:
    def __init__(self, kernel: loop.Kernel, totals: Sequence[Total], last: loop.Nest) -> None:
        """Adds the nests that save and merge the totals, after the sweep's `last` one."""
        self.kernel = kernel
        self.count: Index = 1
        self.shortest = 1
        self.saved: dict[SSAValue, Index] = {}
        """Each buffer that holds the parts' totals, with the elements of one part."""
        self.saving: list[loop.Nest] = []
        self.merging: list[loop.Nest] = []
        self.share: SSAValue | None = None
        """The local that rescales a part's online sums, from its own maximum to the running one."""
        for total in totals:
            self._add(total)
        Rewriter.insert_op([*self.saving, *self.merging], InsertPoint.after(last))

    def _add(self, total: Total) -> None:
        grid, accumulator = loop.by_name(self.kernel.grid), total.accumulator
        saved = loop.add_buffer(self.kernel.body, accumulator.dtype)
        size = self.saved[saved] = product(grid.values()) * total.size
        at = iteration_number(grid) * total.size + total.at
        nest, scalars = total.nest()
        value = accumulator.finish(accumulator.load(scalars, total.locals, total.at))
        value = accumulator.rounded(value, saved)
        scalars.insert(loop.Store.make([value.value, saved], at=_PART * size + at))
        self.saving.append(nest)

        nest, scalars = total.nest()
        term = load(scalars, saved, _SAVED * size + at, accumulator.dtype)
        if total.op.online and self.share is not None:
            term *= load(scalars, self.share, 0, accumulator.dtype)
        new = total.absorb(term)
        if total.is_running:
            self.share = loop.add_local(self.kernel, 1, accumulator.dtype)
            share = shifted_exp(term, new, only_finite=True)
            scalars.insert(loop.Store.make([share.value, self.share], at=0))
        self.merging.append(nest)

    def choose(self, tiles: Index, length: Index, shortest: int) -> None:
        """Takes enough parts for each core to get two tasks, if the length allows."""
        wanted = ceildiv(2 * costs_of(self.kernel).target.cores, tiles)
        self.count, self.shortest = maximum(minimum(length // shortest, wanted), 1), shortest

    def if_sweeping(self, scalars: ScalarBuilder) -> ScalarBuilder:
        """Returns a body that only the first call runs."""
        return add_branch(scalars, -MERGED)

    def range(
        self, scalars: ScalarBuilder, start: Index, stop: Index, unit: int
    ) -> tuple[Index, Index]:
        """Returns the task's share of a range. Of a short range, the later tasks get nothing."""
        even = ceildiv(stop - start, maximum(TAKEN, 1))
        units = name_value(value_of(scalars, ceildiv(maximum(even, self.shortest), unit)), "units")
        first = start + _PART * units * unit
        return first, name_value(value_of(scalars, minimum(first + units * unit, stop)), "_stop")

    def add_ending(self, scalars: ScalarBuilder, tiled: dict[loop.Nest, list[Operation]]) -> None:
        """Moves the nests after the sweep to where they run only in the call that needs them."""
        places = dict.fromkeys(self.saving, add_branch(scalars, TAKEN - 2))
        places |= dict.fromkeys(self.merging, add_loop(scalars, _SAVED.text, MERGED))
        finishing, nests = add_branch(scalars, 1 - TAKEN), list(tiled)
        for nest in nests[nests.index(self.saving[0]) :]:
            places.get(nest, finishing).block.add_ops(tiled[nest])
            tiled[nest] = []

    def finish(self) -> None:
        kernel, merging = self.kernel, sum(self.saved.values()) * body_cost(self.merging[-1])
        assert kernel.work is not None
        kernel.grid = (*kernel.grid, (_PART, TAKEN))
        kernel.work = (1 - minimum(MERGED, 1)) * kernel.work + MERGED * merging

    def second_call(
        self, call: host.Call, operands: list[SSAValue], given: dict[str, Index]
    ) -> host.Call:
        """Adds what the first call needs to its operands and sizes, and returns the second."""
        count = substitute(self.count, given)
        is_cut = minimum(count - 1, 1)
        for buffer, size in self.saved.items():
            elements = maximum(is_cut * count * substitute(size, given), 1)
            (saved := temporary(elements, loop.element_of(buffer))).location = call.location
            Rewriter.insert_op(saved, InsertPoint.before(launch_of(call)))
            operands.append(saved.result)
        sizes = given | {TAKEN.text: is_cut, MERGED.text: count}
        given.update({TAKEN.text: count, MERGED.text: 0})
        (second,) = calls_to(self.kernel, [(operands, sizes)])
        second.location = call.location
        return second
