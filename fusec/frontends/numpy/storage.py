"""NumPy's mutable memory and its views, on top of the graph's immutable values.

A storage holds the current value of a whole array. Its views form a tree, with one step on each
edge. A step is applied to read, and undone to write. A write travels towards the root only as far
as a later read needs it to, so each link of a long chain of views costs a constant number of ops.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from xdsl.dialects.builtin import LocationAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, Region

from fusec.dialects.errors import FusecValueError
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import resized
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import Indices
from fusec.dialects.tensors import Spec, Strided
from fusec.frontends.numpy.frames import caller_location
from fusec.frontends.numpy.guards import Source
from fusec.frontends.numpy.scopes import Scope
from fusec.frontends.numpy.trace import Trace, dtype_of
from fusec.frontends.numpy.view_steps import DynamicSliced, Step

_numbers = itertools.count()


class View:
    """A node of a storage's tree. Equal steps from one view lead to the same node."""

    def __init__(self, parent: View | None = None, step: Step | None = None) -> None:
        self.parent = parent or self
        self.step = step or Step()
        self.depth: int = parent.depth + 1 if parent else 0
        self.refusal: str | None = (parent.refusal if parent else None) or self.step.refusal()
        self.children: dict[Step, View] = {}
        self.held: Tensor | None = None
        self.version = -1
        """The storage's count of writes when `held` was last up to date."""
        self.origin: Indices | None = None
        """The parent's shape, where it is known."""
        self.replays: dict[Source, Source] = {}

    def then(self, step: Step, shape: Indices | None) -> View:
        """Returns the view that a step leads to. `shape` is this view's, if it is known."""
        if self.depth and shape is not None and step.keeps(shape):
            return self
        if self.depth and (composed := step.after(self.step)) is not None:
            view = self.parent.then(composed[0], self.origin)
            for later in composed[1:]:
                view = view.then(later, None)
            return view
        if step not in self.children:
            self.children[step] = View(self, step)
        child = self.children[step]
        child.origin = child.origin if shape is None else shape
        return child

    def path(self) -> list[View]:
        """Returns the views from below the root down to this one."""
        views, view = [], self
        while view.depth:
            views.append(view)
            view = view.parent
        return views[::-1]


class Storage:
    """The memory of an array. One with a `source` is real, and is an argument once it is used."""

    def __init__(self, trace: Trace, value: Tensor | None = None, name: str = "") -> None:
        self.trace = trace
        self.name = name
        self.number = next(_numbers)
        self.source: Source | None = None
        self.example: Strided | None = None
        self.overlapping: Collection[Storage] = ()
        """The storages that share memory with this one.

        Only a single-use trace knows them, and any other has each call check for itself.
        """
        self.aliases: WeakKeyDictionary[Storage, Tensor | None] | None = None
        """The storages that a loop or a branch may have made this one, each with a flag that says
        whether it has. The flag is None if they might only overlap."""
        self.origins = frozenset([self.number])
        """The numbers of the storages that this one is among."""
        self.holders = self.origins
        """The numbers of some storages, one of which is this one."""
        self.site: Hashable = None
        """The loop or branch at which several arrays became this one, if they did."""
        self.has_known_layout = True
        """False if the strides of its arrays depend on the path that a run takes."""
        self.is_immutable = False
        self.home = self.scope = trace.scope
        """The scope that the storage was made in, and the one that its value is for."""
        self.root = View()
        self._version = 0
        self._spine = [self.root]
        """The path to the view that was last written. Only its end has seen that write."""
        self._written_at: LocationAttr | None = None
        self._original: Tensor | None = None
        self.root.held = value
        trace.storages.add(self)

    def bind(self, example: Strided, source: Source) -> None:
        """Makes a real array the contents of the storage."""
        self.example, self.overlapping = example, ()
        self.rebind(source)
        self.trace.shapes.note_static(example.shape)
        if self.trace.breaks is not None:
            self.trace.breaks.note_input(self)

    def rebind(self, source: Source) -> None:
        """Forgets what was read and written."""
        self.source, self._original = source, None
        *_, self.home = self.trace.scope.outwards()
        self._hold(None, self.home)

    def _hold(self, value: Tensor | None, scope: Scope) -> None:
        self._version += 1
        self._spine, self.root.held, self.scope = [self.root], value, scope

    def settle(self) -> None:
        """Takes every write to the root, as has to happen before the trace changes its scope."""
        if self.scope is self.trace.scope:
            self._write_back(self.root)

    def _enter_scope(self) -> None:
        """Follows the trace into the blocks that it has entered. A loop's gets an argument."""
        if not self.trace.scope.is_within(self.scope):
            raise self.trace.unstage("it leaves an array in a Python object", self.scope.site)
        entered = itertools.takewhile(lambda x: x is not self.scope, self.trace.scope.outwards())
        for scope in reversed([*entered]):
            if self not in scope.outside:
                scope.outside[self], value = self.root.held, self._held(self.root)
                if scope.is_loop:
                    argument = scope.block.insert_arg(value.value.type, len(scope.block.args))
                    value = Tensor(value.builder, argument)
                scope.initial[self] = scope.final[self] = value
            self._hold(scope.final[self], scope)

    def leave(self, scope: Scope) -> None:
        assert scope.parent is not None
        scope.final[self] = self.value
        self._hold(scope.outside[self], scope.parent)

    def is_written_in(self, scope: Scope) -> bool:
        return self.value.value is not scope.initial[self].value

    def assign(self, value: Tensor) -> None:
        """Replaces the whole, and leaves the aliases as they are."""
        self.read(self.root)
        self._hold(value, self.scope)

    def live_aliases(self) -> dict[Storage, Tensor | None]:
        found = sorted((self.aliases or {}).items(), key=lambda pair: pair[0].number)
        return {other: flag for other, flag in found if self.trace.scope.is_within(other.home)}

    def relate(self, other: Storage, flag: Tensor | None) -> None:
        """Notes that the two may be the same memory."""
        for one, another in (self, other), (other, self):
            one.aliases = WeakKeyDictionary() if one.aliases is None else one.aliases
            one.aliases[another] = flag

    def _write_aliases(self) -> None:
        for other, flag in self.live_aliases().items():
            if flag is None:
                cause = "an array that is written to may or may not overlap another"
                raise self.trace.unstage(cause, self.site or other.site)
            # Where the flag is set the shapes are equal, although their sizes may have two names.
            other.assign(select(flag, resized(self.value, other.value.shape), other.value))

    def release(self) -> None:
        self.example, self.source, self.overlapping = None, None, ()
        pending = [self.root]
        while pending:
            (view := pending.pop()).replays.clear()
            pending += view.children.values()

    @property
    def original(self) -> Tensor:
        if self._original is None:
            example, source, shapes = self.example, self.source, self.trace.shapes
            assert example is not None and source is not None
            shape = shapes.symbolic(example.shape)
            if len(shape) > 1 and not example.flags.c_contiguous:
                shapes.fix_if_unrolled(shape[np.abs(example.strides).argmin()])
            self.trace.declare_sizes(source, shape)
            self.trace.input_storages[self] = None
            self._original = self.trace.input(
                source, Spec(shape, dtype_of(example.dtype)), self.name
            )
        return self._original

    @property
    def is_changed(self) -> bool:
        """Returns whether the function has written to the real array."""
        return self.root.held is not None or len(self._spine) > 1

    @property
    def value(self) -> Tensor:
        return self.read(self.root)

    def _is_on_spine(self, view: View) -> bool:
        return view.depth < len(self._spine) and self._spine[view.depth] is view

    def _held(self, view: View) -> Tensor:
        return view.held or self.original

    def _write_back(self, ancestor: View) -> None:
        while self._spine[-1] is not ancestor:
            view = self._spine.pop()
            part, view.version = self._held(view), self._version
            view.parent.held = whole = view.step.write(self._held(view.parent), part)
            if whole is not part and self._written_at and isinstance(whole.value.owner, Operation):
                whole.value.owner.location = self._written_at

    def _follow_overlapping(self) -> None:
        if self.scope is not self.trace.scope and not self.is_immutable:
            self._enter_scope()
        for other in self.overlapping:
            if other.is_changed and self.trace.breaks is not None:
                self.trace.breaks.write_back(other)

    def read(self, view: View) -> Tensor:
        self._follow_overlapping()
        stale = []
        while not self._is_on_spine(view) and view.version != self._version:
            stale.append(view)
            view = view.parent
        if self._is_on_spine(view):
            self._write_back(view)
        value = self._held(view)
        for view in reversed(stale):
            view.held = value = view.step.read(value)
            view.version = self._version
        return value

    def write(self, view: View, value: Tensor) -> None:
        if view.refusal:
            raise FusecValueError(view.refusal)
        self._follow_overlapping()
        branch, fork = [], view
        while not self._is_on_spine(fork):
            branch.append(fork)
            fork = fork.parent
        if branch:
            self._write_back(fork)
            self.read(view.parent)
        self._spine[fork.depth + 1 :] = reversed(branch)
        self._version += 1
        self._written_at = caller_location()
        self.trace.partial_writes += bool(view.depth)
        if self.source is not None:
            self.trace.input_storages[self] = None
        view.held = value
        if self.aliases:
            self._write_aliases()

    def replay(self, view: View, whole: Source, scalar_source: Callable[[Any], Source]) -> Source:
        """Returns the view as NumPy takes it of a real array, given each traced index's source."""
        missing = []
        while view.depth and whole not in view.replays:
            missing.append(view)
            view = view.parent
        source = view.replays.get(whole, whole)
        for view in reversed(missing):
            if isinstance(step := view.step, DynamicSliced):
                source = step.replay_at(source, scalar_source)
            else:
                source = step.replay(self.trace, source)
            view.replays[whole] = source
        return source


def finished_graph(trace: Trace, outputs: Sequence[Tensor]) -> FuncOp:
    """Returns the graph: the trace's ops, an assignment to each written input, and a return."""
    for storage in list(trace.input_storages):
        if storage.is_changed:
            value = storage.value.value
            location = value.owner.location if isinstance(value.owner, Operation) else None
            trace.require_current([value])
            trace.block.add_op(Assign.build([storage.original.value, value], location=location))
    trace.require_in_scope(output.value for output in outputs)
    trace.block.add_op(terminator := ReturnOp(*(output.value for output in outputs)))
    trace.require_current(terminator.operands)
    graph = FuncOp("main", (trace.block.arg_types, terminator.operand_types), Region(trace.block))
    graph.location = terminator.location = trace.location
    return graph
