"""Finds the numba target's program for a call's arguments, or compiles one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusec.dialects.control import LOOPS
from fusec.dialects.dtypes import Array
from fusec.pipelines import LowerToNumba
from fusec.programs.dispatch import MAX_SHAPES
from fusec.programs.executable import Executable, Source
from fusec.programs.interruptible import with_late_writes
from fusec.programs.lower import lower
from fusec.runtime.numba.executor import NumbaExecutor, interrupts_deferred
from fusec.runtime.numba.program import NumbaProgram
from fusec.runtime.overlap import any_overlap
from fusec.runtime.program import Program
from fusec.targets.numba.emitter import emit_kernel

_PLAIN = (np.ndarray, complex, float, int, bool)


def _compile(source: Source, policy: str) -> NumbaProgram:
    from fusec.targets.numba.compiler import compiled  # Importing numba is slow.

    kernels = lower(function := source(), policy, LowerToNumba(policy))
    # Ctrl-C waits from the first write to an argument, so no loop may come after that.
    if any(isinstance(op, LOOPS) for op in Program(function).from_first_write()):
        kernels = lower(function := with_late_writes(source), policy, LowerToNumba(policy))
    functions = {symbol: compiled(emit_kernel(kernel)) for symbol, kernel in kernels.items()}
    return NumbaProgram(function, kernels, functions)


def _key(arguments: Sequence[Any], arrays: Sequence[Array]) -> tuple[object, ...]:
    return tuple(
        (type(given), x.dtype, x.shape, x.strides, x.flags.writeable, x.flags.aligned)
        for given, x in zip(arguments, arrays, strict=True)
    )


def _run(program: NumbaProgram, sizes: dict[str, int], arrays: Sequence[Array]) -> Any:
    if written := set(program.written_arguments):
        spans = ((*byte_bounds(x), position) for position, x in enumerate(arrays) if x.size)
        if any_overlap(spans, written, arrays.__getitem__):
            return None
    results = NumbaExecutor(program, sizes).call(arrays)
    return results[0] if len(results) == 1 else tuple(results)


class NumbaDispatcher:
    def __init__(self) -> None:
        self.known: dict[object, tuple[NumbaProgram, dict[str, int]]] = {}
        """The program and the sizes for the last layouts that have been checked."""

    def run(self, *arguments: Any) -> Any:
        if not all(type(x) in _PLAIN or isinstance(x, np.generic) for x in arguments):
            return None
        arrays = [*map(np.asarray, arguments)]
        found = self.known.get(_key(arguments, arrays))
        return found and _run(*found, arrays)

    def plan_and_run(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        arrays = [*map(np.asarray, arguments)]
        if executable.needs_copies(arrays) or not all(x.flags.aligned for x in arrays):
            return None
        if len(self.known) >= MAX_SHAPES:
            self.known.clear()
        self.known[_key(arguments, arrays)] = found = executable.program_for(arrays, _compile)
        return _run(*found, arrays)

    def run_on_copies(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        copies = [x.astype(x.dtype.newbyteorder("=")) for x in map(np.asarray, arguments)]
        result = self.plan_and_run(executable, copies)
        with interrupts_deferred():
            for position in executable.assigned:
                arguments[position][...] = copies[position]
        return result
