"""One run of a function on tracers: the graph so far, its inputs, and its guards."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from operator import attrgetter
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np
from xdsl.dialects.builtin import LocationAttr, NameLoc, NoneAttr, StringAttr
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects import dtypes
from fusec.dialects.control import block_of, own_sizes
from fusec.dialects.dtypes import Array, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import flow
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.control import ControlOp
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import (
    FUNCTIONS,
    Expr,
    Index,
    Indices,
    coefficient,
    names,
    substitute,
    variable,
)
from fusec.dialects.limits import MAX_OPS, require_within
from fusec.dialects.op import Op
from fusec.dialects.premises import Premises
from fusec.dialects.tensors import Spec, Strided, spec_of, tensor_type
from fusec.frontends.numpy.devices import Devices
from fusec.frontends.numpy.frames import caller_location, user_location
from fusec.frontends.numpy.guards import Guards, Source, call, expression, source_of
from fusec.frontends.numpy.scopes import Scope
from fusec.frontends.numpy.shapes import Shapes, is_bound, is_counter
from fusec.transforms.reference import Evaluator
from fusec.transforms.simplify import LARGEST_FOLDED

MOST_SCALAR_OPS = 1 << 13
"""The most ops on single elements that are worth compiling, if a graph has little else."""

_active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def dtype_of(spelling: Any) -> DType:
    name = np.dtype(spelling).name
    if name not in dtypes.BY_NUMPY_NAME:
        raise FusecError(f"arrays of {name} are not supported")
    return dtypes.BY_NUMPY_NAME[name]


def _without_repeats(array: Array) -> Array:
    """Returns the first slice along each axis on which all have the same bits, as in a grid."""
    for axis in range(array.ndim):
        slices = np.moveaxis(array, axis, 0)
        first = slices[0].tobytes()
        if slices[-1].tobytes() == first and slices.tobytes() == first * len(slices):
            array = array.take([0], axis)
    return array


class NumPy(Protocol):
    """The dispatcher that tracers hand NumPy's calls to."""

    host: Any
    """The trace's host calls."""

    def ufunc(
        self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any: ...
    def function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def get_item(self, array: Any, key: Any) -> Any: ...
    def set_item(self, array: Any, key: Any, value: Any) -> None: ...
    def input_array(self, example: Strided, source: Source, name: str = "") -> Any: ...


class Breaks(Protocol):
    """The handler of graph breaks in a single-use trace, which serves only one call."""

    @property
    def is_outlived(self) -> bool: ...

    def call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], cause: str
    ) -> Any: ...
    def real_value(self, value: Any) -> Any: ...
    def resumable(self, iterator: Iterator[Any]) -> Iterator[Any]: ...
    def call_loop(self, site: Hashable, args: tuple[Any, ...], steps: int | None) -> Any: ...
    def end_step(self) -> None: ...
    def count_step(self) -> bool: ...
    def note_input(self, storage: Any) -> None: ...
    def write_back(self, storage: Any) -> None: ...


class Interruption(BaseException):
    """Ends a trace that cannot be reused. It is not an Exception, so that handlers let it through.

    After a graph break the call gets a single-use trace. After any other cause, it runs unjitted.
    """

    def __init__(self, cause: str, place: LocationAttr | None, is_break: bool) -> None:
        self.cause, self.place, self.is_break = cause, place, is_break


class Strategy(Enum):
    """How a loop or a branch is traced, once an attempt has shown that the default will not do."""

    STAGED = auto()
    """A short loop becomes the IR's."""
    PEELED = auto()
    """A loop's first step is traced by itself, since it changes a variable's type."""
    UNROLLED = auto()
    """Python runs the loop or takes the branch, as the function is traced."""


class _SizeNumbers(Iterator[int]):
    """Numbers the bound sizes, each as it was in earlier attempts."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def __next__(self) -> int:
        numbers = self.trace.shapes.bound_numbers
        return numbers.setdefault(self.trace.scope.next_key(), len(numbers))


class Trace:
    captures: Any
    """The table of tracers for Python's objects."""

    def __init__(
        self,
        shapes: Shapes,
        numpy: NumPy,
        devices: Devices,
        location: LocationAttr,
        is_reusable: bool,
    ) -> None:
        self.devices = devices
        self.is_reusable = is_reusable
        """True if later calls may use the trace.

        Otherwise it is single-use, and its caller sets `breaks`.
        """
        self.shapes = shapes
        self.numpy = numpy
        self.location = location
        shapes.place = self
        self.builder = GraphBuilder(
            self._append, size_numbers=_SizeNumbers(self), on_bind=self._note_bound
        )
        self.breaks: Breaks | None = None
        self.interruption: Interruption | None = None
        self.depth = 0
        """The number of NumPy's functions that are running. None of them can span a graph break."""
        self.is_in_numpy = False
        """True if every operation is now a graph break."""
        self.storages: WeakSet[Any] = WeakSet()
        self.sizes: dict[Index, Source] = {}
        """The expression from which the guard function gets each size of an input."""
        self.relies_on_layout = False
        """True if a reshape was a view, or was not, because of how the inputs lie in memory."""
        self.mutates = False
        self.partial_writes = self.forced_steps = 0
        self.remarks: dict[str, None] = {}
        """What has become of each loop that the graph does not show."""
        self.has_choices = False
        """True if some value's type depends on the path that a run takes."""
        self.lists: dict[Hashable, Any] = {}
        """The latest `GrowingList` from each site."""
        self.list_sites: dict[int, tuple[list[Any], Hashable]] = {}
        """Each ordinary list that the function has made, with its site, by its `id`."""
        self.unrollings: list[Any] = []
        """The loops that Python is running, outermost first."""
        self.is_on_device = False
        """True if the function has been given an array that is on a GPU."""
        self.restart()

    def restart(self) -> None:
        """Begins an empty graph."""
        self.guards = Guards(self.is_reusable)
        self.scope = Scope()
        self.block = self.scope.block
        self.op_count = self.scalar_count = 0
        self.sites: dict[Block | Operation | str, Hashable] = {}
        """The loop or branch of the source that each block, `scf` op and counter comes from."""
        self.may_be_refuted = False
        """True if a failed check does not show which error the plain function raises, if any."""
        self.late_sizes: dict[Index, Source] = {}
        """The bound sizes that the guard function needs, which have to be among the results."""
        self.inputs: dict[Source, Tensor] = {}
        self.constants: dict[SSAValue, Array] = {}
        """The inputs that are the same on every call."""
        self.positions: dict[SSAValue, tuple[Source, int]] = {}
        """The dynamic positions among the inputs, with their sources and values.

        A guard can make constants of them.
        """
        self.integers: dict[SSAValue, Any] = {}
        """The tracer behind each input that is one of Python's integers."""
        self.size_integers: dict[int, Source] = {}
        """The Python integers that are symbolic sizes, by their values."""
        self.input_storages: dict[Any, None] = {}
        """The storages that the graph uses, which must outlive the arrays that they hold."""

    def live_storages(self) -> list[Any]:
        return sorted(self.storages, key=attrgetter("number"))

    def close(self) -> None:
        """Lets go of the caller's arrays, which would otherwise wait for the cycle collector."""
        for storage in list(self.storages):
            storage.release()
        self.shapes.place = None  # type: ignore[assignment]
        self.captures = self.breaks = self.interruption = None
        self.sizes, self.lists, self.list_sites = {}, {}, {}
        self.restart()

    @property
    def can_break(self) -> bool:
        """Returns whether what cannot be traced may simply be done in NumPy."""
        return self.breaks is not None and not self.depth

    def _interrupt(self, cause: str, is_break: bool) -> Interruption:
        place = user_location()
        self.interruption = self.interruption or Interruption(cause, place, is_break)
        return Interruption(cause, place, is_break)

    def give_up(self, cause: str) -> BaseException:
        """Returns the exception that abandons tracing.

        After a graph break the call cannot start again, so that is an error.
        """
        return self._interrupt(cause, False) if self.breaks is None else FusecError(cause)

    def break_off(self, cause: str) -> BaseException:
        """Returns the exception that ends a reusable trace, in favour of a single-use one."""
        return self._interrupt(cause, True)

    def graph_break(self, action: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a real function on the real values, and returns a tracer for its result."""
        return self.call_untraced(f"{action} cannot be guarded", function, args, kwargs)

    def call_untraced(
        self, cause: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Makes a call that cannot be traced, as a host call if possible, or else as a break."""
        if self.breaks is not None:
            return self.breaks.call(function, args, kwargs, cause)
        if (result := self.numpy.host.call(function, args, kwargs, cause)) is NotImplemented:
            raise self._interrupt(cause, True)
        return result

    def require_current(self, values: Iterable[SSAValue]) -> None:
        for owner in (value.owner for value in values):
            if (owner if isinstance(owner, Block) else owner.parent) is not self.block:
                raise FusecError("a call that is not traced was made in the middle of an operation")

    def _append(self, op: Operation) -> None:
        op.location = caller_location()
        if self.sites:
            self.require_in_scope(op.operands)
        if self.breaks is not None:
            if not isinstance(op, GraphOp):
                op.drop_all_references()
                raise FusecError("a size that comes from data is not known yet")
            self.require_current(op.operands)
            if isinstance(op, Check) and self.depth:
                raise FusecError("only NumPy can raise this error before the next line runs")
        if (
            isinstance(op, Elementwise | Copy)
            and op.spec.rank > 1
            and op.spec.shape[-1] != op.spec.size
        ):
            self.shapes.fix_if_unrolled(op.spec.shape[-1])
        self.op_count += 1
        self.scalar_count += isinstance(op, GraphOp) and all(
            spec_of(x).size == 1 for x in op.results
        )
        if (
            self.scalar_count > max(MOST_SCALAR_OPS, self.op_count * 3 // 4)
            and not self.is_on_device
        ):
            if self.breaks is None:
                raise self.give_up(
                    "Python repeats operations on single elements thousands of times"
                )
            self.is_in_numpy = True
        require_within(self.op_count, MAX_OPS, "the number of ops, with loops unrolled,")
        self.scope.block.add_op(op)

    @property
    def premises(self) -> Premises:
        return self.scope.premises

    def require(self, constraint: Index, message: str, error: type[Exception] = ValueError) -> None:
        """Has the program check what a bound size must satisfy. Later ops may rely on it."""
        if self.shapes.decide(constraint) is not True:
            flow.require(self.builder, constraint, message, error=error.__name__)
            self.scope.premises = self.premises.with_fact(constraint)

    def _note_bound(self, size: Expr) -> Index:
        self.may_be_refuted = True
        self.scope.premises = self.premises.with_size(size.text)
        if is_counter(size.text):
            self.sites[size.text] = self.scope.site
        known = self.shapes.equated.get(size.text)
        if known is None or not {x for x in names(known) if x[0] == "_"} <= {*self.premises.bound}:
            return size
        flow.require_equal(self.builder, size, known, "the shapes of two arrays do not match")
        return known

    def unstage(self, cause: str, site: Hashable = None, may_pick: bool = False) -> BaseException:
        """Returns the exception that has Python run a loop or a branch: by default, this one."""
        site = site or self.scope.site
        if site is None or self.shapes.strategies.get(site) is Strategy.UNROLLED:
            return FusecError(cause)
        self.shapes.causes[site] = cause, may_pick
        return self.shapes.revise(site, Strategy.UNROLLED)

    def site_behind(self, size: Index) -> Hashable:
        """Returns the innermost loop that a bound size follows from, or None if data has a part."""
        if all(name in self.sites for name in names(size) if name[0] == "_"):
            return self.sites.get(self.premises.newest(size) or "")
        return None

    def needs_number(self, size: Index, may_pick: bool = False) -> BaseException:
        """Returns the exception for a use of a bound size where only a number will do.

        If Python itself asks, the number `may_pick` one of its objects.
        """
        if (site := self.site_behind(size)) is not None:
            is_count = is_counter(self.premises.newest(size) or "")
            what = "its counter" if is_count else "a size that it changes"
            return self.unstage(f"{what} is needed as a number", site, may_pick)
        return FusecError("a size that comes from data is needed as a number")

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        """Traces into an inner block. Afterwards, arrays hold again what they did before it."""
        for storage in self.live_storages():
            storage.settle()
        outer, self.scope = self.scope, scope
        self.sites[scope.block], self.may_be_refuted = scope.site, True
        try:
            yield
            for storage in list(scope.outside):
                storage.leave(scope)
        finally:
            self.scope = outer

    def require_in_scope(self, values: Iterable[SSAValue]) -> None:
        for block in map(block_of, values):
            if block in self.sites and all(block is not x.block for x in self.scope.outwards()):
                raise self.unstage("it leaves a value in a Python object", self.sites[block])

    def backward_slice(self, value: SSAValue, known: Container[SSAValue]) -> list[Op] | None:
        """Returns the ops that compute a value, in order, or None if an input is not known."""
        needed: set[Operation] = set()
        pending = [value]
        while pending:
            if (value := pending.pop()) in known:
                continue
            if not isinstance(op := value.owner, Op) or isinstance(op, ControlOp):
                return None
            if self.may_be_refuted and any(name[0] == "_" for name in own_sizes(op)):
                return None
            if op not in needed:
                needed.add(op)
                pending += op.operands
        blocks = reversed([scope.block for scope in self.scope.outwards()])
        return [op for block in blocks for op in block.ops if op in needed and isinstance(op, Op)]

    def known_slice(self, value: SSAValue) -> list[Op] | None:
        """Returns the ops that compute a value, if it depends on no array."""
        return self.backward_slice(value, ChainMap[SSAValue, Any](self.constants, self.positions))

    def known_value(self, value: SSAValue) -> Array | None:
        """Returns the contents of a value that depends on no array, and guards that they recur."""
        if (ops := self.known_slice(value)) is None:
            return None
        for op in ops:
            for size in (*op.expressions(), *(n for x in op.results for n in spec_of(x).shape)):
                self.shapes.fix(size)
        evaluator = Evaluator(dict(self.constants))
        for used in (value, *(x for op in ops for x in op.operands)):
            if used in self.positions and used not in evaluator.values:
                self.guards.require(expression("{} == {}", *self.positions[used]))
                evaluator.values[used] = np.asarray(self.positions[used][1], np.int64)
        evaluator.run(ops)
        return np.asarray(evaluator.values[value])

    def input(self, source: Source, spec: Spec, name: str = "") -> Tensor:
        if source not in self.inputs:
            location = NameLoc(StringAttr(name), NoneAttr()) if name else None
            argument = self.block.insert_arg(tensor_type(spec), len(self.block.args), location)
            self.inputs[source] = Tensor(self.builder, argument)
        return self.inputs[source]

    def declare_sizes(self, source: Source, shape: Indices) -> None:
        """Notes that a call can learn these sizes, and their symbols, from an input."""
        for axis, size in enumerate(shape):
            actual = self.sizes.setdefault(size, expression("{}.shape[{}]", source, axis))
            for name in names(size):
                slope, offset = coefficient(size, name), substitute(size, {name: 0})
                if isinstance(slope, int) and isinstance(offset, int):
                    solved = expression("({} - {}) // {}", actual, offset, slope)
                    self.sizes.setdefault(variable(name), solved)

    def size_source(self, size: Index) -> Source:
        if isinstance(size, int):
            return source_of(size)
        if is_bound(size):
            return self.late_sizes.setdefault(size, Source("int({})", is_late=True))
        if size not in self.sizes:
            symbols = sorted(size.names)
            if not all(variable(name) in self.sizes for name in symbols):
                self.shapes.fix(size)
            function = eval(f"lambda {', '.join(symbols)}: {size}", dict(FUNCTIONS))
            self.sizes[size] = call(function, *(self.sizes[variable(name)] for name in symbols))
        return self.sizes[size]

    def constant(self, array: Array) -> Tensor:
        """Returns the array's contents as a constant.

        The function made it, from nothing that can change.
        """
        dtype = dtype_of(array.dtype)
        spec = Spec(array.shape, dtype)
        if array.size <= LARGEST_FOLDED:
            if array.ndim == 0:
                return self.builder.fill(array.item(), dtype)
            return self.builder.constant(array, dtype)
        if (distinct := _without_repeats(array)).size < array.size:
            return self.constant(distinct).broadcast_to(array.shape)
        kept = np.array(array, dtype.numpy)
        tensor = self.input(source_of(kept), spec, "constant")
        self.constants[tensor.value] = kept
        return tensor

    def activated(self) -> AbstractContextManager[None]:
        return _making_active(self)

    def suspended(self) -> AbstractContextManager[None]:
        """Returns a context in which code runs on real values."""
        return _making_active(None)


@contextmanager
def _making_active(trace: Trace | None) -> Iterator[None]:
    token = _active.set(trace)
    try:
        yield
    finally:
        _active.reset(token)


def active_trace() -> Trace | None:
    return _active.get()


def current_trace() -> Trace:
    if (trace := _active.get()) is None:
        raise FusecError("a traced value was kept, and used after its function had returned")
    return trace
