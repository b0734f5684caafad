"""The steps that lead from an array to a view of it, and how neighbouring steps compose."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusec.dialects.dtypes import I64
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import UpdateSlice, window_of
from fusec.dialects.graph.moves import moved
from fusec.dialects.index import Indices
from fusec.frontends.numpy.checks import gathered
from fusec.frontends.numpy.guards import Source, call, expression, tuple_of
from fusec.frontends.numpy.trace import Trace


class Step:
    def refusal(self) -> str | None:
        """Why a view that takes this step cannot be written to, if it cannot."""
        return None

    def after(self, earlier: Step) -> list[Step] | None:
        """Steps that do what `earlier` and then this one do, if there is a simpler form."""
        return None

    def keeps(self, shape: Indices) -> bool:
        """Whether the step leaves an array of this shape as it is."""
        return False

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
class Sliced(Step):
    start: Indices
    size: Indices
    step: tuple[int, ...]

    def after(self, earlier: Step) -> list[Step] | None:
        """Slices merge, and move ahead of a transpose so that they meet."""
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
        step = self.step if set(self.step) - {1} else None
        return whole.apply(UpdateSlice, part, start=self.start, step=step)

    def replay(self, trace: Trace, whole: Source) -> Source:
        start, size = _sizes(trace, self.start), _sizes(trace, self.size)
        return call(window_of, whole, start, size, self.step, late=True)


@dataclass(frozen=True)
class Picked(Step):
    """The slice of length 1 along an axis at a traced scalar, which is known to be in bounds."""

    axis: int
    identity: object
    """Equal for the same scalar, so that `x[k] += y` writes once."""
    position: Any = field(compare=False)

    def read(self, whole: Tensor) -> Tensor:
        rows = gathered(moved(whole, self.axis, 0), [self.position.tensor.cast(I64).reshape([1])])
        return moved(rows, 0, self.axis)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        at = self.position.tensor.cast(I64)
        at = select(at < 0, at + whole.shape[self.axis], at)
        return select(whole.positions(self.axis, I64).equals(at), part, whole)

    def replay_at(self, whole: Source, position: Source) -> Source:
        return expression(f"{{}}[{':, ' * self.axis}{{}}, None]", whole, position, late=True)


@dataclass(frozen=True)
class Stretched(Step):
    shape: Indices

    def refusal(self) -> str | None:
        return "a broadcast array is read-only"

    def after(self, earlier: Step) -> list[Step] | None:
        return [self] if isinstance(earlier, Stretched) else None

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
