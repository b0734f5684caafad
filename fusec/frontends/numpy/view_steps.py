"""The steps that lead from an array to a view of it, and how neighbouring steps compose."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusec.dialects.dtypes import I64
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.complex import Complex, Imag, Real
from fusec.dialects.graph.indexing import Indexed
from fusec.dialects.graph.movement import UpdateSlice, window_of
from fusec.dialects.index import Indices
from fusec.frontends.numpy.checks import gathered
from fusec.frontends.numpy.guards import Source, call, expression, tuple_of
from fusec.frontends.numpy.positions import Position
from fusec.frontends.numpy.trace import Trace


class Step:
    def refusal(self) -> str | None:
        """Returns why a view that takes this step cannot be written to, or None if it can."""
        return None

    def after(self, earlier: Step) -> list[Step] | None:
        """Returns simpler steps that do what `earlier` and then this one do, or None."""
        return None

    def keeps(self, shape: Indices) -> bool:
        """Returns whether the step leaves an array of this shape as it is."""
        return False

    def read(self, whole: Tensor) -> Tensor:
        raise NotImplementedError

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        """Returns the whole array, after the view has been given the value `part`."""
        raise NotImplementedError

    def replay(self, trace: Trace, whole: Source) -> Source:
        """Returns the expression that has NumPy take the same view of a real array."""
        raise NotImplementedError


def _sizes(trace: Trace, sizes: Indices) -> Source:
    return tuple_of([trace.size_source(size) for size in sizes])


@dataclass(frozen=True)
class Reshaped(Step):
    shape: Indices

    def after(self, earlier: Step) -> list[Step] | None:
        return [self] if isinstance(earlier, Reshaped) else None

    def keeps(self, shape: Indices) -> bool:
        return self.shape == shape

    def read(self, whole: Tensor) -> Tensor:
        return whole.reshape(self.shape)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        return part.reshape(whole.shape)

    def replay(self, trace: Trace, whole: Source) -> Source:
        return expression("{}.reshape({})", whole, _sizes(trace, self.shape), late=True)


@dataclass(frozen=True)
class Transposed(Step):
    permutation: tuple[int, ...]

    def after(self, earlier: Step) -> list[Step] | None:
        if not isinstance(earlier, Transposed):
            return None
        return [Transposed(tuple(earlier.permutation[axis] for axis in self.permutation))]

    def keeps(self, shape: Indices) -> bool:
        return self.permutation == tuple(range(len(shape)))

    def read(self, whole: Tensor) -> Tensor:
        return whole.transpose(self.permutation)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        return part.transpose(np.argsort(self.permutation).tolist())

    def replay(self, trace: Trace, whole: Source) -> Source:
        return expression("{}.transpose({})", whole, self.permutation, late=True)


@dataclass(frozen=True)
class Component(Step):
    """The `real` or the `imag` part of a complex array."""

    name: str

    def read(self, whole: Tensor) -> Tensor:
        return whole.apply(Real if self.name == "real" else Imag)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        re, im = (part, whole.apply(Imag)) if self.name == "real" else (whole.apply(Real), part)
        return re.apply(Complex, im)

    def replay(self, trace: Trace, whole: Source) -> Source:
        return expression(f"{{}}.{self.name}", whole, late=True)


@dataclass(frozen=True)
class Sliced(Step):
    start: Indices
    size: Indices
    step: Indices

    def after(self, earlier: Step) -> list[Step] | None:
        """Merges two slices, or moves this one ahead of a transpose so that slices meet."""
        if isinstance(earlier, Component):  # A write then touches only the slice.
            return [self, earlier]
        if isinstance(earlier, Transposed):
            axes = np.argsort(earlier.permutation).tolist()
            moved = Sliced(
                tuple(self.start[axis] for axis in axes),
                tuple(self.size[axis] for axis in axes),
                tuple(self.step[axis] for axis in axes),
            )
            return [moved, earlier]
        if not isinstance(earlier, Sliced):
            return None
        starts = zip(earlier.start, self.start, earlier.step, strict=True)
        steps = zip(earlier.step, self.step, self.size, strict=True)
        start = tuple(first + offset * by for first, offset, by in starts)
        return [Sliced(start, self.size, tuple(1 if n in (0, 1) else a * b for a, b, n in steps))]

    def keeps(self, shape: Indices) -> bool:
        return self.size == shape and set(self.start) <= {0} and set(self.step) <= {1}

    def read(self, whole: Tensor) -> Tensor:
        return whole.slice(self.start, self.size, self.step)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        if all(isinstance(each, int) for each in self.step):
            step = self.step if set(self.step) - {1} else None
            return whole.apply(UpdateSlice, part, start=self.start, step=step)
        # An update takes only steps that are numbers.
        windows = enumerate(zip(self.start, self.size, self.step, strict=True))
        lines = {n: whole.builder.iota(size) * step + start for n, (start, size, step) in windows}
        positions = {axis: line.along(axis, whole.rank) for axis, line in lines.items()}
        return Indexed(whole, positions, first=0).scatter(part, unchecked=True)

    def replay(self, trace: Trace, whole: Source) -> Source:
        start, size = _sizes(trace, self.start), _sizes(trace, self.size)
        return call(window_of, whole, start, size, _sizes(trace, self.step), late=True)


@dataclass(frozen=True)
class DynamicSliced(Step):
    """Short slices along some axes, at positions that each call gives and that are in bounds."""

    axes: tuple[int, ...]
    identities: tuple[object, ...]
    """Keys that are equal for the same positions, so that `x[k] += y` writes once."""
    positions: tuple[Any, ...] = field(compare=False)
    """The position on each axis: a `Position`, or a traced scalar for a slice of length 1."""

    def _indexed(self, whole: Tensor) -> Indexed:
        index_arrays = {}
        for number, (axis, position) in enumerate(zip(self.axes, self.positions, strict=True)):
            start = position.tensor.reshape([1])
            if type(position) is not Position:
                start = start.cast(I64)
            elif position.length > 1:
                start += start.builder.iota(position.length, start.dtype)
            index_arrays[axis] = start.along(number, len(self.axes))
        return Indexed(whole, index_arrays, first=0)

    def read(self, whole: Tensor) -> Tensor:
        indexed = self._indexed(whole)
        return indexed.from_table(gathered(indexed))

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        indexed = self._indexed(whole)
        return indexed.scatter(part.transpose(indexed.table_order), unchecked=True)

    def replay_at(self, whole: Source, scalar_source: Callable[[Any], Source]) -> Source:
        for axis, position in zip(self.axes, self.positions, strict=True):
            if type(position) is Position:
                key, operands = "{1}:{1} + {2}", [position.source, position.length]
            else:
                key, operands = "{1}, None", [scalar_source(position)]
            whole = expression(f"{{0}}[{':, ' * axis}{key}]", whole, *operands, late=True)
        return whole


@dataclass(frozen=True)
class Broadcasted(Step):
    shape: Indices

    def refusal(self) -> str | None:
        return "a broadcast array is read-only"

    def after(self, earlier: Step) -> list[Step] | None:
        return [self] if isinstance(earlier, Broadcasted) else None

    def read(self, whole: Tensor) -> Tensor:
        return whole.broadcast_to(self.shape)

    def replay(self, trace: Trace, whole: Source) -> Source:
        return call(np.broadcast_to, whole, _sizes(trace, self.shape), late=True)


@dataclass(frozen=True)
class Derived(Step):
    """Any other view. `take` makes it of a real array, and `name` says what it is."""

    name: str
    derive: Callable[[Tensor], Tensor]
    take: Callable[[Any], Any]

    def read(self, whole: Tensor) -> Tensor:
        return self.derive(whole)

    def refusal(self) -> str | None:
        return f"a view from {self.name} cannot be written to"

    def replay(self, trace: Trace, whole: Source) -> Source:
        return call(self.take, whole, late=True)
