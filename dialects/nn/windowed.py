"""The window geometry that convolutions and pools share."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.graph.builder import Operand, Tensor
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import Pad
from fusec.dialects.graph.windows import Windows
from fusec.dialects.index import Index, Indices, floordiv_once
from fusec.dialects.op import INDICES, INTEGERS, optional
from fusec.dialects.tensors import Spec

T = TypeVar("T")
MOST_UNROLLED_TAPS = 16


class Axis(NamedTuple):
    """How a window moves along one axis of space."""

    length: Index
    size: Index
    stride: int
    dilation: int
    before: Index
    after: Index

    @property
    def span(self) -> Index:
        return (self.size - 1) * self.dilation + 1

    @property
    def padded(self) -> Index:
        return self.before + self.length + self.after

    @property
    def windows(self) -> Index:
        return floordiv_once(self.padded - self.span, self.stride) + 1


class Windowed(Composite):
    """Tensors are `[batch, channels, *space]`, in any layout. `stride`, `dilation` and the padding
    `before` and `after` have an entry for each axis of space.
    """

    stride = optional(INTEGERS)
    dilation = optional(INTEGERS)
    before = optional(INDICES)
    after = optional(INDICES)

    @property
    def window(self) -> Indices:
        raise NotImplementedError

    @property
    def forward_operands(self) -> list[Spec]:
        """The types of the image and any weights. Only in a gradient does another come first."""
        return self.operand_specs

    def forward_spec(self) -> Spec:
        """Returns the type of the forward op's result, having checked its operands."""
        raise NotImplementedError

    @property
    def axes(self) -> list[Axis]:
        x, count = self.forward_operands[0], len(self.window)
        if x.rank != count + 2 or not count:
            raise FusecError(f"a window of {list(self.window)} does not suit {x}")
        ones, zeros = (1,) * count, (0,) * count
        steps = self.stride or ones, self.dilation or ones
        widths = self.before or zeros, self.after or zeros
        if any(len(each) != count for each in (*steps, *widths)):
            raise FusecError(f"needs {count} strides, dilations and widths of padding")
        if min(*steps[0], *steps[1]) < 1:
            raise FusecError("strides and dilations must be at least 1")
        return list(map(Axis, x.shape[2:], self.window, *steps, *widths))

    def requirements(self) -> list[tuple[Index, str]]:
        misfit = f"a window of {list(self.window)} does not fit {self.forward_operands[0]}"
        return [
            requirement
            for axis in self.axes
            for requirement in (
                (axis.size - 1, misfit),
                (axis.padded - axis.span, misfit),
                *((width, "padding cannot be negative") for width in (axis.before, axis.after)),
            )
        ]


class WindowedGrad(Windowed):
    """A gradient has the parameters of its forward op, and takes dy before that op's operands."""

    @property
    def forward_operands(self) -> list[Spec]:
        return self.operand_specs[1:]

    def _misfit(self) -> str:
        return f"dy must be {self.forward_spec()}, not {self.operand_specs[0]}"

    def check_gradient(self) -> None:
        dy, y = self.operand_specs[0], self.forward_spec()
        if (dy.dtype, dy.rank, dy.shape[:2]) != (y.dtype, y.rank, y.shape[:2]):
            raise FusecValueError(self._misfit())

    def requirements(self) -> list[tuple[Index, str]]:
        """Adds constraints that dy has the result's sizes, which may be different expressions."""
        pairs = zip(self.operand_specs[0].shape[2:], self.axes, strict=True)
        gaps = [gap for size, axis in pairs if (gap := size - axis.windows) != 0]
        equalities = [(constraint, self._misfit()) for gap in gaps for constraint in (gap, -gap)]
        return [*super().requirements(), *equalities]


def respelt(x: Tensor, shape: Indices) -> Tensor:
    """Returns x with a shape of equal sizes that are written as other expressions."""
    return x if x.shape == shape else x.slice([0] * x.rank, shape)


def channels_last(rank: int) -> tuple[int, ...]:
    """Returns the order of an image's axes, slowest first, in which convolutions are fastest."""
    return (0, *range(2, rank), 1)


def per_axis(values: Sequence[T], count: int) -> tuple[T, ...]:
    """Returns a window's parameter for each axis of space. A single value stands for all."""
    return tuple(values) * count if len(values) == 1 else tuple(values)


def params_of(axes: Sequence[Axis]) -> dict[str, Any]:
    """Returns the non-default parameters of a `Windowed` op with these axes."""
    defaults = {"stride": 1, "dilation": 1, "before": 0, "after": 0}
    stated = {name: tuple(getattr(axis, name) for axis in axes) for name in defaults}
    return {name: values for name, values in stated.items() if set(values) != {defaults[name]}}


def padded(x: Tensor, axes: list[Axis], value: Operand) -> Tensor:
    """Pads the last axes."""
    zeros = (0,) * (x.rank - len(axes))
    before, after = (*zeros, *(a.before for a in axes)), (*zeros, *(a.after for a in axes))
    return x.apply(Pad, value, before=before, after=after) if any((*before, *after)) else x


def windows(x: Tensor, axes: list[Axis]) -> Tensor:
    """Returns the sliding windows over the last axes of x."""
    return x.apply(
        Windows,
        axes=tuple(range(x.rank - len(axes), x.rank)),
        size=tuple(axis.size for axis in axes),
        step=tuple(axis.stride for axis in axes),
        dilation=tuple(axis.dilation for axis in axes),
    )
