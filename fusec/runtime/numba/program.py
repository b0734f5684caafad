"""A function lowered to plain loops, and compiled by numba."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from xdsl.dialects.func import FuncOp

from fusec.dialects import host, loop
from fusec.dialects.control import blocks_of, last_uses
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import Index, substitute
from fusec.lowering.calls import size_arguments
from fusec.runtime.observing import Site
from fusec.runtime.program import Program


class CompiledCall(NamedTuple):
    """A call's kernel, with its quantities in terms of the function's sizes."""

    function: Callable[..., None]
    tasks: Index | None
    """The extent of the grid, or None if the kernel has none."""
    work: Index


def _compiled_call(
    call: host.Call, kernel: loop.Kernel, function: Callable[..., None]
) -> CompiledCall:
    assert kernel.work is not None
    given = size_arguments(kernel, call)
    tasks = substitute(kernel.grid[0][1], given) if kernel.grid else None
    return CompiledCall(function, tasks, substitute(kernel.work, given))


class NumbaProgram(Program):
    def __init__(
        self,
        function: FuncOp,
        kernels: Mapping[str, loop.Kernel],
        functions: Mapping[str, Callable[..., None]],
    ) -> None:
        super().__init__(function)
        self.calls = {
            call: _compiled_call(call, kernels[call.kernel], functions[call.kernel])
            for op in self.ops
            for call in (op.calls if isinstance(op, host.Launch) else ())
        }
        self.constants = {
            op: np.require(op.evaluate(), requirements=("C", "A"))
            for op in self.ops
            if isinstance(op, Data)
        }
        self.last_uses = {
            op: dead for x in blocks_of(function) for op, dead in last_uses(x).items()
        }
        self.site_of = cache(partial(Site.of, target="numba"))
        ops, writing = list(function.body.ops)[:-1], self.from_first_write()
        first = ops.index(writing[0]) if writing else len(ops)
        self.before_writes, self.from_writes = ops[:first], ops[first:]
