"""NumPy's mutable memory and its views, on top of the graph's immutable values.

A storage holds the current value of a whole array. A view is a list of steps from it, which are
applied to read, and undone to write.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.movement import UpdateSlice, window_of
from fusec.dialects.index import Indices
from fusec.dialects.lazy import cached_property
from fusec.dialects.tensors import Spec
from fusec.frontends.tracing.script import Source, call, expression, tuple_of
from fusec.frontends.tracing.trace import Trace, dtype_of
from fusec.runtime.arguments import Strided


class Storage:
    def __init__(self, trace: Trace, value: Tensor | None) -> None:
        self.trace = trace
        self.replaced = value

    @property
    def value(self) -> Tensor:
        assert self.replaced is not None
        return self.replaced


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

    @property
    def value(self) -> Tensor:
        return self.replaced or self.original


class Step:
    def read(self, whole: Tensor) -> Tensor:
        raise NotImplementedError

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        """The whole, after the view has been given the value `part`."""
        raise NotImplementedError

    def replay(self, trace: Trace, whole: Source) -> Source:
        """The same view, taken by NumPy of a real array."""
        raise NotImplementedError


def _sizes(trace: Trace, sizes: Indices) -> Source:
    return tuple_of([trace.size_source(size) for size in sizes])


@dataclass
class Reshaped(Step):
    shape: Indices

    def read(self, whole: Tensor) -> Tensor:
        return whole.reshape(self.shape)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        return part.reshape(whole.shape)

    def replay(self, trace: Trace, whole: Source) -> Source:
        return expression("{}.reshape({})", whole, _sizes(trace, self.shape), late=True)


@dataclass
class Transposed(Step):
    permutation: tuple[int, ...]

    def read(self, whole: Tensor) -> Tensor:
        return whole.transpose(self.permutation)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        return part.transpose(np.argsort(self.permutation).tolist())

    def replay(self, trace: Trace, whole: Source) -> Source:
        return expression("{}.transpose({})", whole, self.permutation, late=True)


@dataclass
class Sliced(Step):
    start: Indices
    size: Indices
    step: tuple[int, ...]

    def read(self, whole: Tensor) -> Tensor:
        return whole.slice(self.start, self.size, self.step)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        step = self.step if set(self.step) - {1} else None
        return whole.apply(UpdateSlice, part, start=self.start, step=step)

    def replay(self, trace: Trace, whole: Source) -> Source:
        start, size = _sizes(trace, self.start), _sizes(trace, self.size)
        return call(window_of, whole, start, size, self.step, late=True)


@dataclass
class Stretched(Step):
    shape: Indices

    def read(self, whole: Tensor) -> Tensor:
        return whole.broadcast_to(self.shape)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        raise FusecError("a broadcast array is read-only")

    def replay(self, trace: Trace, whole: Source) -> Source:
        return call(np.broadcast_to, whole, _sizes(trace, self.shape), late=True)


@dataclass
class Derived(Step):
    """Any other view. `take` makes it of a real array, and `name` says what it is."""

    name: str
    derive: Callable[[Tensor], Tensor]
    take: Callable[[Any], Any]

    def read(self, whole: Tensor) -> Tensor:
        return self.derive(whole)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        raise FusecError(f"a view from {self.name} cannot be written to")

    def replay(self, trace: Trace, whole: Source) -> Source:
        return call(self.take, whole, late=True)
