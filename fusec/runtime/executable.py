"""A graph function that can be called: it is compiled for each layout that it meets."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.collector import paused_collector
from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.function import (
    Sizes,
    argument_names,
    preconditions,
    set_argument_strides,
    size_constraints,
    substitute_sizes,
)
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import evaluate
from fusec.dialects.tensors import spec_of
from fusec.dialects.verify import verify
from fusec.fusion.engine.policy import check_policy
from fusec.runtime import entry
from fusec.runtime.arguments import (
    Strided,
    bind_sizes,
    describe_strides,
    is_addressable,
    overlaps_itself,
)
from fusec.runtime.program import Program
from fusec.runtime.weights import Weights
from fusec.targets.cpu.engine import compile_lock

ProgramT = TypeVar("ProgramT", bound=Program)
MAX_LAYOUTS = 256
"""There is no end to them, since each shape of empty tensor is one."""


def concrete_copy(function: FuncOp, sizes: dict[str, int]) -> FuncOp:
    """The function with numbers for its sizes, or the error that they cause."""
    copy = function.clone()
    substitute_sizes(copy, sizes)
    verify(ModuleOp([copy]))
    copy.detach()
    return copy


class Executable:
    """With `uses_hints`, the schedule may depend on the actual sizes, and so be compiled again.

    It takes over the values of the function's parameters, and prepares them for `target`.
    """

    def __init__(
        self, function: FuncOp, policy: str, uses_hints: bool = False, target: str = "cpu"
    ) -> None:
        if max(len(function.args), len(function.function_type.outputs)) > entry.MAX_ARGUMENTS:
            cause = f"a function may have at most {entry.MAX_ARGUMENTS} arguments and results"
            raise FusecError(cause, function.location)
        check_policy(policy)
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
        self.preconditions = preconditions(function)
        self.weights = Weights(function, target)
        self.programs: dict[object, list[Any]] = {}

    def bind(self, arrays: Sequence[Strided]) -> dict[str, int]:
        try:
            sizes = bind_sizes(self.specs, arrays, self.labels)
        except FusecError as error:
            raise FusecError(error.cause, self.function.location) from None
        for slack in self.preconditions:
            if (value := evaluate(slack, sizes)) < 0:
                cause = f"it is only for sizes at which {slack} is at least 0, and that is {value}"
                raise FusecError(cause, self.function.location)
        return sizes

    def _variant(
        self, arrays: Sequence[Strided]
    ) -> tuple[object, dict[str, int], Callable[[], FuncOp]]:
        """The key of the program for these arrays, its sizes, and a way to make its source."""
        sizes = self.bind(arrays)
        # Kernels take every size to be positive, so empty tensors get a program of their own.
        is_generic = all(evaluate(slack, sizes) >= 0 for slack in self.constraints)
        fixed = {} if is_generic else dict(sizes)
        strides = tuple(
            describe_strides(array, spec.shape if is_generic else array.shape, sizes)
            for array, spec in zip(arrays, self.specs, strict=True)
        )
        hints = dict(sizes) if self.uses_hints and is_generic else {}

        def source() -> FuncOp:
            prepared = self.weights.prepared
            if fixed and prepared is not self.function:
                concrete_copy(self.function, fixed)  # So that an error names the op as written.
            function = concrete_copy(prepared, fixed) if fixed else prepared.clone()
            set_argument_strides(function, strides)
            if hints:
                Sizes(function).set_hints(hints)
            return function

        return (strides, tuple(fixed.items())), sizes, source

    def source_for(self, arrays: Sequence[Strided]) -> tuple[FuncOp, dict[str, int]]:
        """The function as it would be compiled for these arrays, and its sizes."""
        _, sizes, source = self._variant(arrays)
        return source(), sizes

    def program_for(
        self, arrays: Sequence[Strided], build: Callable[[FuncOp, str], ProgramT]
    ) -> tuple[ProgramT, dict[str, int]]:
        """Programs are shared between equal values of `build`."""
        key, sizes, source = self._variant(arrays)
        with compile_lock, paused_collector():
            if len(self.programs) >= MAX_LAYOUTS:
                self.programs.clear()
            known = self.programs.setdefault((key, build), [])
            if (program := next((each for each in known if each.suits(sizes)), None)) is None:
                known.append(program := build(source(), self.policy))
        return program, sizes

    def needs_copies(self, arrays: Sequence[Strided]) -> bool:
        for position in self.assigned:
            if not arrays[position].flags.writeable:
                cause = f"{self.labels[position]} is assigned to, but is read-only"
                raise FusecValueError(cause, self.function.location)
        return not all(map(is_addressable, arrays)) or any(
            overlaps_itself(arrays[position]) for position in self.assigned
        )
