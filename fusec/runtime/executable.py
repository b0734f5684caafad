"""A graph function that can be called: it is compiled for each layout that it meets."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.backends.engine import compile_lock
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import (
    Sizes,
    argument_names,
    set_argument_strides,
    size_constraints,
    specialize,
)
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import evaluate
from fusec.dialects.tensors import spec_of
from fusec.dialects.verify import verify
from fusec.runtime import entry, threads
from fusec.runtime.arguments import bind_sizes, describe_strides, is_addressable, overlaps_itself
from fusec.runtime.plan import Planner
from fusec.runtime.program import Program

MAX_PLANS = 1024


def concrete_copy(function: FuncOp, sizes: dict[str, int]) -> FuncOp:
    """The function with numbers for its sizes, or the error that they cause."""
    copy = function.clone()
    specialize(copy, sizes)
    verify(ModuleOp([copy]))
    copy.detach()
    return copy


class Executable:
    """With `uses_hints`, the schedule may depend on the actual sizes, and so be compiled again."""

    def __init__(self, function: FuncOp, policy: str, uses_hints: bool = False) -> None:
        if max(len(function.args), len(function.function_type.outputs)) > entry.MAX_ARGUMENTS:
            cause = f"a function may have at most {entry.MAX_ARGUMENTS} arguments and results"
            raise FusecError(cause, function.location)
        self.function = function
        self.policy = policy
        self.uses_hints = uses_hints
        self.specs = [spec_of(argument) for argument in function.args]
        self.labels = [
            f"argument {n} ({name})" for n, name in enumerate(argument_names(function), 1)
        ]
        assigned = {op.argument for op in function.walk() if isinstance(op, Assign)}
        self.assigned = [argument.index for argument in function.args if argument in assigned]
        self.constraints = size_constraints(function)
        self.programs: dict[object, list[Program]] = {}

    def bind(self, arrays: Sequence[Array]) -> dict[str, int]:
        try:
            return bind_sizes(self.specs, arrays, self.labels)
        except FusecError as error:
            raise FusecError(error.cause, self.function.location) from None

    def _variant(
        self, arrays: Sequence[Array]
    ) -> tuple[object, dict[str, int], Callable[[], FuncOp]]:
        """The key of the program for these arrays, its sizes, and a way to make its source."""
        sizes = self.bind(arrays)
        # Kernels take every size to be positive, so empty tensors get a program of their own.
        is_generic = all(evaluate(slack, sizes) >= 0 for slack in self.constraints)
        fixed = {} if is_generic else dict(sizes)
        hints = dict(sizes) if self.uses_hints and is_generic else {}
        strides = tuple(
            describe_strides(array, spec.shape if is_generic else array.shape, sizes)
            for array, spec in zip(arrays, self.specs, strict=True)
        )

        def source() -> FuncOp:
            function = concrete_copy(self.function, fixed) if fixed else self.function.clone()
            set_argument_strides(function, strides)
            if hints:
                Sizes(function).set_hints(hints)
            return function

        return (strides, tuple(fixed.items())), sizes, source

    def source_for(self, arrays: Sequence[Array]) -> tuple[FuncOp, dict[str, int]]:
        """The function as it would be compiled for these arrays, and its sizes."""
        _, sizes, source = self._variant(arrays)
        return source(), sizes

    def program_for(self, arrays: Sequence[Array]) -> tuple[Program, dict[str, int]]:
        key, sizes, source = self._variant(arrays)
        with compile_lock:
            known = self.programs.setdefault(key, [])
            if (program := next((each for each in known if each.suits(sizes)), None)) is None:
                known.append(program := Program(source(), self.policy))
        return program, sizes

    def needs_copies(self, arguments: Sequence[Any]) -> bool:
        arrays = [np.asarray(argument) for argument in arguments]
        for position in self.assigned:
            if not arrays[position].flags.writeable:
                cause = f"{self.labels[position]} is assigned to, but is read-only"
                raise FusecError(cause, self.function.location)
        return not all(map(is_addressable, arrays)) or any(
            overlaps_itself(arrays[position]) for position in self.assigned
        )


class Dispatcher:
    """The plans for the argument shapes seen so far. `run` gives None for any other."""

    def __init__(self) -> None:
        self.plans: dict[bytes, Any] = {}
        self.run = entry.runner(self.plans)

    def plan_and_run(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        """Runs on arrays, floats and ints. Gives None if they cannot be used where they lie."""
        key = entry.key_of(*arguments)
        if (plan := self.plans.get(key)) is None:
            if executable.needs_copies(arguments):
                return None
            program, sizes = executable.program_for([np.asarray(x) for x in arguments])
            plan = Planner(program, sizes, arguments).plan()
        if plan[0][entry.Table.NEEDS_WORKERS]:
            threads.start_workers()
        if len(self.plans) >= MAX_PLANS:
            self.plans.clear()
        self.plans[key] = plan
        return entry.runner({key: plan})(*arguments)

    def run_on_copies(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        """Runs on private copies of any awkward arguments, and copies the assignments back."""
        copies = [
            x.astype(x.dtype.newbyteorder("="))
            if isinstance(x, np.ndarray) and (i in executable.assigned or not is_addressable(x))
            else x
            for i, x in enumerate(arguments)
        ]
        result = self.plan_and_run(executable, copies)
        for position in executable.assigned:
            arguments[position][...] = copies[position]
        return result
