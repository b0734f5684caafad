"""Adds a trace's host calls to its graph."""

import operator
import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import BuiltinFunctionType, WrapperDescriptorType
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BY_NUMPY_NAME
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.control import HOST_FUNCTIONS, unsized_type
from fusec.dialects.tensors import Spec, tensor_type
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.proxies import Watcher, watcher_of
from fusec.frontends.numpy.capture.state import ABSENT
from fusec.frontends.numpy.capture.trust import is_proxy
from fusec.frontends.numpy.conversions import Converted, require_small
from fusec.frontends.numpy.frames import user_location
from fusec.frontends.numpy.guards import Source, expression, source_of
from fusec.frontends.numpy.host import libraries
from fusec.frontends.numpy.host.callees import register
from fusec.frontends.numpy.host.generators import MAKERS, Generators
from fusec.frontends.numpy.host.lessons import Lessons, Retrace
from fusec.frontends.numpy.host.probes import Leaf, Node, Outcome, Tree, guess_outcome, leaves
from fusec.frontends.numpy.host.running import GENERATORS, GLOBAL_GENERATOR, counted_print
from fusec.frontends.numpy.host.scalar_draws import from_standard, slowing_draw
from fusec.frontends.numpy.host.templates import Template, Unsuitable, inverse
from fusec.frontends.numpy.host.texts import Texts, is_print_builtin
from fusec.frontends.numpy.storage import Storage
from fusec.frontends.numpy.trace import Interruption, current_trace, dtype_of

_GLOBAL = source_of(GLOBAL_GENERATOR)


def _callee(function: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """Returns the real function and its arguments, where a graph break would call its proxy."""
    is_slot = type(function) is WrapperDescriptorType and function.__name__ == "__call__"
    if not (function is operator.call or is_slot) or not is_proxy(args[0]):
        return function, args
    proxy, watcher = args[0], watcher_of(args[0])
    owner = watcher.real.__self__ if watcher.kind is BuiltinFunctionType else None
    if type(owner) in GENERATORS or libraries.is_passive(owner):
        return getattr(type(owner), proxy.__name__), (proxy.__self__, *args[1:])
    if watcher.real is ABSENT or not libraries.is_callee(watcher.real):
        raise Unsuitable
    current_trace().guards.require_same(watcher.source, watcher.real)
    return watcher.real, args[1:]


def _transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else x.transpose(order)


def _from_memory(x: Tensor, order: Sequence[int], kind: type) -> Any:
    if not issubclass(kind, np.ndarray | np.generic):
        if kind is int:
            require_small(x)
        return Converted(x, kind)
    return TracedArray.ordered(_transposed(x, inverse(order)), order, kind is not np.ndarray)


class HostCalls:
    """The host calls of one trace."""

    def __init__(self, lessons: Lessons) -> None:
        self.lessons = lessons
        self.made: dict[str, FusecError] = {}
        """An account of each call, with its line."""
        self.objects: list[Source] = []
        """The objects that each run needs, beside the graph's arguments."""
        self.solver_efforts: dict[Hashable, int] = {}
        """The work of compiling each solver that is not a host call, by its place."""
        self._generators = Generators()
        self._texts = Texts()
        self._held: list[tuple[Watcher, list[Storage]]] = []
        """The objects of SciPy's that callees read, each with its arrays."""
        self._is_in_library = False

    @property
    def are_possible(self) -> bool:
        """False where the plain function could not take over from a call that fails."""
        trace = current_trace()
        return trace.is_reusable and not trace.is_on_device

    @contextmanager
    def tracing_source_of(self, function: Any) -> Iterator[None]:
        """Has the trace start again if a library's source cannot be traced, and call it instead."""
        if self._is_in_library or not self.are_possible:
            yield
            return
        self._is_in_library = True
        try:
            yield
        except (FusecError, Interruption) as error:
            if type(error) not in (FusecError, Interruption):
                raise  # NumPy would raise it too.
            self.lessons.opaque.add(function)
            raise Retrace from None
        finally:
            self._is_in_library = False

    def is_opaque(self, function: Any) -> bool:
        return self.are_possible and function in self.lessons.opaque

    def placeholder(self, formatter: Any, *args: Any) -> str | None:
        """Returns a string that stands for a formatter's text, if only `print` will see it."""
        with suppress(Unsuitable):
            if self.are_possible and not current_trace().depth:
                return self._texts.placeholder(formatter, args)
        return None

    def may_defer_print(self, values: Sequence[Any]) -> bool:
        """Returns whether a `print` may wait until the kernels have run."""
        trace = current_trace()
        is_in_turn = self.lessons.prints_in_order or trace.scope.parent is not None
        return trace.is_reusable and not is_in_turn and not any(map(self._texts.is_in, values))

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], cause: str) -> Any:
        """Returns the tracer for a call's result, or NotImplemented if it has to be a break."""
        trace = current_trace()
        with suppress(Unsuitable):
            if any(function is maker for maker in MAKERS):
                may_draw = self.are_possible and not self.lessons.is_strict
                return self._generators.make(function, args, kwargs, may_draw)
            if trace.depth or self._is_in_library:
                raise Unsuitable
            if function is print:
                return self._print(args, kwargs)
            function, args = _callee(function, args)
            if libraries.is_drawing(function):
                with suppress(LookupError):
                    return self._generators.constant_draw(function, args, kwargs)
            is_quieted = trace.captures.is_catching_warnings
            if self.are_possible and libraries.is_callee(function) and not is_quieted:
                return self._call(function, args, kwargs, cause)
        return NotImplemented

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], cause: str) -> Any:
        def draw(standard: Any, *operands: Any) -> Any:
            return self._as_written(standard, [args[0], *operands], {}, cause)

        is_repeated = args and current_trace().scope.parent is not None
        drawn = from_standard(function, args[1:], kwargs, draw) if is_repeated else None
        return self._as_written(function, args, kwargs, cause) if drawn is None else drawn

    def _as_written(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], cause: str
    ) -> Any:
        template = Template(function, args, kwargs, has_sizes=True)
        if template.key in self.lessons.refused:
            raise Unsuitable
        for watcher in template.objects:
            self._admit(watcher)
        outcome = self._outcome(template)
        for number in outcome.written:
            if type(template.operands[number].tracer) is not TracedArray:
                raise Unsuitable
        if outcome.tree is None and function.__name__ == "shuffle" and not outcome.written:
            raise Unsuitable  # It changes a list, of which the callee would have a copy.
        if outcome.draws or (libraries.is_drawing(function) and not template.objects):
            self._place_of(_GLOBAL)
        results = iter(self._emit(libraries.name_of(function), template, outcome, cause))
        returned = self._rebuilt(outcome.tree, template, results)
        for number, result in zip(sorted(outcome.written), results, strict=True):
            operand = template.operands[number]
            operand.tracer.overwrite(_transposed(result, inverse(operand.order)))
        return returned

    def _print(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        named = {name: self._texts.restored(x) for name, x in kwargs.items()}
        template = Template(counted_print, [*map(self._texts.restored, args)], named, False)
        streams = (sys.stdout, sys.stderr)
        for watcher in template.objects:
            if watcher.real is ABSENT or not any(watcher.real is each for each in streams):
                raise Unsuitable
            current_trace().guards.require(
                expression("{0} is {1}.stdout or {0} is {1}.stderr", watcher.source, sys)
            )
        if not (self.are_possible and is_print_builtin()):
            raise Unsuitable
        if current_trace().captures.printed:
            self.lessons.prints_in_order = True
            raise Retrace
        self._emit("print", template, Outcome(None, frozenset(), draws=False))

    def _admit(self, watcher: Watcher) -> None:
        """Checks that a callee may be given the real object, as it is before the call's stores."""
        if watcher.kind in GENERATORS:
            self._generators.require_host_draws(watcher.real)
            return
        if watcher.real is ABSENT or not libraries.is_passive(watcher.real):
            raise Unsuitable
        storages = []
        for name, value in getattr(watcher.real, "__dict__", {}).items():
            if type(value) is np.ndarray and value.dtype.name in BY_NUMPY_NAME:
                assert watcher.attributes is not None
                if type(array := watcher.attributes.get(name)) is TracedArray:
                    storages.append(array.storage)
        self._held.append((watcher, storages))

    def finish(self) -> None:
        """Makes the call a graph break if what followed a host call has ruled that out."""
        trace = current_trace()
        if (self.made or self.solver_efforts) and trace.is_on_device:
            trace.interruption = Interruption("a host call comes before a GPU array", None, True)
        if self.made and (draw := slowing_draw(trace.block)) is not None:
            cause = "this draw takes longer to call than Python takes for the whole step"
            trace.interruption = Interruption(cause, draw.location, False)
        for watcher, storages in self._held:
            has_stores = watcher.attributes is not None and watcher.attributes.changes()
            if has_stores or any(storage.is_changed for storage in storages):
                cause = f"{watcher.name} is both changed and given to SciPy"
                trace.interruption = Interruption(cause, None, True)
            if any(storage.is_changed for storage in trace.input_storages):
                for storage in storages:
                    _ = storage.original  # Each call then checks that no write overlaps it.

    def _outcome(self, template: Template) -> Outcome:
        shapes = current_trace().shapes
        types = [(x.tensor.spec, x.kind, tuple(x.order), x.size) for x in template.operands]
        sizes = [n for x in template.operands for n in (*x.tensor.shape, x.size or 0)]
        objects = [id(watcher.real) for watcher in template.objects]
        key = template.key, *types, *map(shapes.example, sizes), *objects
        outcome: Outcome = self.lessons.outcomes.get(key) or guess_outcome(template)
        self.lessons.outcomes[key] = outcome
        if any(x.dtype.name not in BY_NUMPY_NAME for x in leaves(outcome.tree)):
            raise Unsuitable
        return outcome

    def _place_of(self, source: Source) -> int:
        if source not in self.objects:
            self.objects.append(source)
        return self.objects.index(source)

    def _emit(
        self, label: str, template: Template, outcome: Outcome, cause: str = ""
    ) -> list[Tensor]:
        """Adds the op. It returns the results, then the written operands, as they lie in memory."""
        trace = current_trace()
        places = [self._place_of(watcher.source) for watcher in template.objects]
        name = register(label, template, outcome, places)
        self.lessons.calls[name] = template.key
        operands = [_transposed(x.tensor, x.order) for x in template.operands]
        shapes = [
            [
                None if (template.key, n, at) in self.lessons.open_sizes else leaf.shape[axis]
                for at, axis in enumerate(leaf.order)
            ]
            for n, leaf in enumerate(leaves(outcome.tree))
        ]
        types = [
            _type_of(shape, leaf) for shape, leaf in zip(shapes, leaves(outcome.tree), strict=True)
        ]
        types += (operands[n].value.type for n in sorted(outcome.written))
        results = flow.call_host(trace.builder, name, operands, types)
        for n, shape in enumerate(shapes):
            for size, bound in zip(shape, results[n].shape, strict=True):
                if size is not None:  # An unsized type names none of its sizes.
                    trace.shapes.unify(size, bound)
        is_plain = cause.endswith((f"{label} is not supported", "cannot be guarded"))
        why = f" ({cause})" if cause and not is_plain else ""
        text = f"{label} is not compiled{why}, and runs between kernels"
        if trace.scope.parent is not None and getattr(HOST_FUNCTIONS[name], "native", None):
            text = f"{label} is not compiled, but in a loop the CPU's kernels call its C function"
        account = FusecError(text, user_location())
        self.made.setdefault(str(account), account)
        return results

    def _rebuilt(self, tree: Tree, template: Template, results: Iterator[Tensor]) -> Any:
        if isinstance(tree, Node):
            parts = [self._rebuilt(part, template, results) for part in tree.parts]
            items = zip(tree.keys, parts, strict=True) if tree.kind is dict else parts
            return getattr(tree.kind, "_make", tree.kind)(items)
        if isinstance(tree, Leaf):
            return _from_memory(next(results), tree.order, tree.kind)
        return None if tree is None else template.operands[tree].tracer


def _type_of(shape: Sequence[Any], leaf: Leaf) -> Any:
    dtype = dtype_of(leaf.dtype)
    if None not in shape:
        return tensor_type(Spec(tuple(shape), dtype))
    return unsized_type([size if isinstance(size, int) else None for size in shape], dtype)


def host_calls() -> HostCalls:
    return current_trace().numpy.host  # type: ignore[no-any-return]
