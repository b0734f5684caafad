"""A graph function that can be called: it is compiled for each layout that it meets."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fusec.collector import paused_collector
from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.function import (
    Sizes,
    argument_names,
    map_sizes,
    preconditions,
    size_constraints,
)
from fusec.dialects.graph.control import is_sized
from fusec.dialects.graph.elementwise import Cast
from fusec.dialects.graph.movement import Concat, Pad, Transpose
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import Index, Indices, evaluate, names, substitute
from fusec.dialects.ports import argument_specs, set_given_strides
from fusec.dialects.ranges import simplify
from fusec.dialects.tensors import Strided, spec_of
from fusec.dialects.verify import verify
from fusec.fusion.engine.policy import check_policy
from fusec.programs.weights import Weights
from fusec.runtime.arguments import (
    bind_sizes,
    describe_layout,
    is_addressable,
    overlaps_itself,
)
from fusec.runtime.cpu import entry
from fusec.runtime.program import Program
from fusec.stack import with_room
from fusec.targets.cpu.engine import compile_lock

ProgramT = TypeVar("ProgramT", bound=Program)
Source = Callable[[], FuncOp]
"""A function that returns a new copy of the graph to compile."""
Builder = Callable[[Source, str], ProgramT]
MAX_LAYOUTS = 256
"""The most layouts that are kept. They have no end, since each empty shape is one."""


def concrete_copy(function: FuncOp, sizes: dict[str, int]) -> FuncOp:
    """Returns a copy with numbers for these sizes, or raises the error that they cause."""

    def settled(size: Index) -> Index:
        return size if (changed := substitute(size, sizes)) == size else simplify(changed, {})

    map_sizes(copy := function.clone(), settled)
    verify(ModuleOp([copy]))
    copy.detach()
    return copy


def _only_joins_empty_tensors(function: FuncOp) -> bool:
    """Returns whether each empty tensor is an argument that is joined to others, as a cache is."""

    def is_empty(value: SSAValue) -> bool:
        return is_sized(value.type) and 0 in spec_of(value).shape

    for op in function.body.walk():
        if any(map(is_empty, op.results)):
            if not isinstance(op, Cast | Transpose):
                return False
        elif any(map(is_empty, op.operands)) and not isinstance(op, Concat | Pad):
            return False
    return True


def _source(
    written: FuncOp,
    weights: Weights,
    strides: Sequence[Indices],
    fixed: dict[str, int],
    hints: dict[str, int],
) -> FuncOp:
    prepared = weights.prepared
    if fixed and prepared is not written:
        concrete_copy(written, fixed)  # So that an error names the op as written.
    function = concrete_copy(prepared, fixed) if fixed else prepared.clone()
    set_given_strides(function, strides)
    if hints:
        Sizes(function).set_hints(hints)
    return function


class Specialization(NamedTuple):
    """A function's sizes, strides and source, as it is compiled for some arguments."""

    key: Hashable
    sizes: dict[str, int]
    constraints: frozenset[Index]
    """Expressions that are at least 0 for all the arguments that this specialisation serves."""
    source: Source
    fixed: dict[str, int]
    """The sizes that are numbers in the source, and so have no name in its program."""


class Executable:
    """A graph function, and the programs that have been compiled from it.

    It takes over the values of the function's parameters, and prepares them for `target`. With
    `uses_hints`, the schedule may depend on the actual sizes, and so be compiled again.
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
        self.specs = argument_specs(function)
        self.labels = [
            f"argument {n} ({name})" for n, name in enumerate(argument_names(function), 1)
        ]
        assigned = {op.argument for op in function.walk() if isinstance(op, Assign)}
        self.assigned = [argument.index for argument in function.args if argument in assigned]
        self.constraints = size_constraints(function)
        self.preconditions = preconditions(function)
        self.guards: Sequence[Index] = ()
        """The caller's own constraints on sizes. A plan matches no call that breaks one, unless
        it was made for that call's very shapes."""
        self.defers_writes = True
        """If false, Ctrl-C waits for any amount of work that follows a write to an argument."""
        self._constraints_with: dict[frozenset[str], set[Index] | None] = {
            frozenset(): self.constraints
        }
        self.weights = Weights(function, target)
        self.programs: dict[object, list[Any]] = {}

    def bind(self, arrays: Sequence[Strided]) -> dict[str, int]:
        try:
            sizes = bind_sizes(self.specs, arrays, self.labels)
        except FusecError as error:
            raise FusecError(error.cause, self.function.location) from None
        for constraint in self.preconditions:
            if (value := evaluate(constraint, sizes)) < 0:
                given = ", ".join(f"{name} = {sizes[name]}" for name in sorted(names(constraint)))
                cause = f"{constraint} is at least 0, and with {given} that is {value}"
                raise FusecError(f"it is only for sizes at which {cause}", self.function.location)
        return sizes

    def _constraints_without(self, empty: frozenset[str]) -> set[Index] | None:
        """Returns the constraints on the other sizes, if they can stay symbolic beside these 0s."""
        if empty not in self._constraints_with:
            found = None
            with suppress(FusecError):
                copy = concrete_copy(self.function, dict.fromkeys(empty, 0))
                found = size_constraints(copy) if _only_joins_empty_tensors(copy) else None
            self._constraints_with[empty] = found
        return self._constraints_with[empty]

    def symbolic_constraints(self, sizes: Mapping[str, int]) -> set[Index] | None:
        """Returns the constraints of a program whose sizes other than 0 are symbolic.

        Kernels take every such size to be positive, so it returns None for most empty tensors.
        """
        empty = {name: 0 for name, size in sizes.items() if size == 0}
        own = self._constraints_without(frozenset(empty))
        if own is None or any(evaluate(x, sizes) < 0 for x in own):
            return None
        if empty and any(evaluate(x, sizes) < 0 for x in self.guards):
            return None
        return {substitute(x, empty) for x in (*own, *self.preconditions, *self.guards)}

    def specialization(self, arrays: Sequence[Strided], is_exact: bool = False) -> Specialization:
        """Returns the specialisation for these arrays. With `is_exact`, its sizes are numbers."""
        sizes = self.bind(arrays)
        generic = None if is_exact else self.symbolic_constraints(sizes)
        fixed = {name: size for name, size in sizes.items() if generic is None or size == 0}
        shapes = ([substitute(size, fixed) for size in spec.shape] for spec in self.specs)
        layouts = [
            describe_layout(x, tuple(shape), sizes, n in self.assigned)
            for n, (x, shape) in enumerate(zip(arrays, shapes, strict=True))
        ]
        constraints = {x for layout in layouts for x in layout.constraints} | (generic or set())
        strides = tuple(layout.strides for layout in layouts)
        hints = {
            n: x
            for n, x in sizes.items()
            if self.uses_hints and generic is not None and n not in fixed
        }
        source = partial(_source, self.function, self.weights, strides, fixed, hints)
        key = strides, tuple(fixed.items())
        return Specialization(key, sizes, frozenset(constraints), source, fixed)

    def source_for(self, arrays: Sequence[Strided]) -> tuple[FuncOp, dict[str, int]]:
        """Returns the function as it would be compiled for these arrays, and its sizes."""
        chosen = self.specialization(arrays)
        return chosen.source(), chosen.sizes

    def program(self, chosen: Specialization, build: Builder[ProgramT]) -> ProgramT:
        """Returns a program that suits the sizes, and builds it unless an equal `build` has."""
        with compile_lock, paused_collector():
            if len(self.programs) >= MAX_LAYOUTS:
                self.programs.clear()
            known = self.programs.setdefault((chosen.key, build), [])
            if (program := next((x for x in known if x.suits(chosen.sizes)), None)) is None:
                known.append(program := with_room(build, chosen.source, self.policy))
        return program

    def program_for(
        self, arrays: Sequence[Strided], build: Builder[ProgramT]
    ) -> tuple[ProgramT, dict[str, int]]:
        chosen = self.specialization(arrays)
        return self.program(chosen, build), chosen.sizes

    def needs_copies(self, arrays: Sequence[Strided]) -> bool:
        for position in self.assigned:
            if not arrays[position].flags.writeable:
                cause = f"{self.labels[position]} is assigned to, but is read-only"
                raise FusecValueError(cause, self.function.location)
        return not all(map(is_addressable, arrays)) or any(
            overlaps_itself(arrays[position]) for position in self.assigned
        )
