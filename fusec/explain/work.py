"""Counts the bytes that each kernel moves and the operations that it does.

Trip counts, branches and sizes may come from data, so the work of a whole call is found by running
as much of it as decides those.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from fusec._private.xdsl import walk
from fusec.dialects.dtypes import Array
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.control import CallHost, Item
from fusec.dialects.index import Index, evaluate, names
from fusec.dialects.ports import passed_in
from fusec.dialects.tensors import spec_of
from fusec.programs.summaries import summarize
from fusec.runtime.observing import Work
from fusec.transforms.reference import Evaluator


def value_at(size: Index, sizes: Mapping[str, int]) -> int:
    """Returns a size's value. A name that `sizes` lacks, since it comes from data, counts as 1."""
    return evaluate(size, {name: sizes.get(name, 1) for name in names(size)})


def work_at(work: Work[Index], sizes: Mapping[str, int]) -> Work[int]:
    return Work(*(value_at(each, sizes) for each in work))


class WorkCounter(Evaluator):
    """Evaluates a fused function, and notes the work of each region each time that it runs."""

    def __init__(self, function: FuncOp, arrays: Sequence[Array], sizes: Mapping[str, int]) -> None:
        copies = map(np.copy, passed_in(function, arrays))  # It may assign to its arguments.
        super().__init__(dict(zip(function.args, copies, strict=True)), widens=False)
        self.sizes.update(sizes)
        self.runs: dict[FusionRegion, list[Work[int]]] = defaultdict(list)
        self.computes = True
        """If false, the regions that follow give zeros, since nothing depends on their values."""

    def count(self, region: FusionRegion) -> None:
        self.runs[region].append(work_at(summarize(region, 0).work, self.sizes))

    def run(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            if isinstance(op, FusionRegion):
                self.count(op)
            if self.computes or not isinstance(op, FusionRegion):
                super().run([op])
                continue
            for result, spec in zip(op.results, map(spec_of, op.results), strict=True):
                zero = np.zeros((), spec.dtype.numpy)
                self.values[result] = np.broadcast_to(zero, [*map(self.size, spec.shape)])


def count_work(
    function: FuncOp, arrays: Sequence[Array], sizes: Mapping[str, int]
) -> list[Work[int]]:
    """Returns the work of each run of a region, in one call of a fused function."""
    counter, (*ops, _) = WorkCounter(function, arrays, sizes), function.body.ops
    reads_data = [any(isinstance(x, Item | CallHost) for x in walk(op)) for op in ops]
    decided = max((n + 1 for n, reads in enumerate(reads_data) if reads), default=0)
    counter.run(ops[:decided])
    counter.computes = False
    counter.run(ops[decided:])
    return [work for runs in counter.runs.values() for work in runs]
