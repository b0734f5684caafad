"""NumPy's mutable memory and its views, on top of the graph's immutable values.

A storage holds the current value of a whole array. Its views form a tree, with one step on each
edge. A step is applied to read, and undone to write. A write travels towards the root only as far
as a later read needs it to, so each link of a long chain of views costs a constant number of ops.
"""

from __future__ import annotations

import numpy as np
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.index import Indices
from fusec.dialects.lazy import cached_property
from fusec.dialects.tensors import Spec
from fusec.frontends.tracing.frames import caller_location
from fusec.frontends.tracing.script import Source
from fusec.frontends.tracing.trace import Trace, dtype_of
from fusec.frontends.tracing.view_steps import Step
from fusec.runtime.arguments import Strided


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
        """The view that a step leads to from this one, which has that shape if it is known."""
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
        """The views from below the root down to this one."""
        views, view = [], self
        while view.depth:
            views.append(view)
            view = view.parent
        return views[::-1]


class Storage:
    def __init__(self, trace: Trace, value: Tensor | None) -> None:
        self.trace = trace
        self.root = View()
        self._version = 0
        self._spine = [self.root]
        """The path to the view that was last written. Only its end has seen that write."""
        self._written_at: LocationAttr | None = None
        self.root.held = value

    def _initial(self) -> Tensor:
        raise NotImplementedError

    @property
    def value(self) -> Tensor:
        return self.read(self.root)

    @property
    def replaced(self) -> Tensor | None:
        """The whole value, or None for an input that has not been written to."""
        return None if self.root.held is None and len(self._spine) == 1 else self.value

    @replaced.setter
    def replaced(self, value: Tensor | None) -> None:
        self._version += 1
        self._spine, self.root.held = [self.root], value

    def _is_on_spine(self, view: View) -> bool:
        return view.depth < len(self._spine) and self._spine[view.depth] is view

    def _held(self, view: View) -> Tensor:
        return view.held or self._initial()

    def _write_back(self, ancestor: View) -> None:
        while self._spine[-1] is not ancestor:
            view = self._spine.pop()
            part, view.version = self._held(view), self._version
            view.parent.held = whole = view.step.write(self._held(view.parent), part)
            if whole is not part and self._written_at and isinstance(whole.value.owner, Operation):
                whole.value.owner.location = self._written_at

    def read(self, view: View) -> Tensor:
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
            raise FusecError(view.refusal)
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
        view.held = value

    def replay(self, view: View, whole: Source) -> Source:
        """The view, as NumPy takes it of a real array."""
        missing = []
        while view.depth and whole not in view.replays:
            missing.append(view)
            view = view.parent
        source = view.replays.get(whole, whole)
        for view in reversed(missing):
            view.replays[whole] = source = view.step.replay(self.trace, source)
        return source


class InputStorage(Storage):
    """An array that is the caller's. It becomes an argument of the graph when first used."""

    def __init__(self, trace: Trace, example: Strided, source: Source, name: str) -> None:
        super().__init__(trace, None)
        self.example = example
        self.source = source
        self.name = name
        trace.shapes.note_static(example.shape)
        trace.input_storages.append(self)

    @cached_property
    def original(self) -> Tensor:
        shape = self.trace.shapes.symbolic(self.example.shape)
        if len(shape) > 1 and not self.example.flags.c_contiguous:
            self.trace.shapes.fix_if_unrolled(shape[np.abs(self.example.strides).argmin()])
        self.trace.declare_sizes(self.source, shape)
        return self.trace.input(self.source, Spec(shape, dtype_of(self.example.dtype)), self.name)

    def _initial(self) -> Tensor:
        return self.original
