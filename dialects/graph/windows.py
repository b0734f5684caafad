"""Sliding windows, as a view."""

from collections.abc import Sequence

from numpy.lib.stride_tricks import as_strided

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import concrete
from fusec.dialects.graph.movement import View
from fusec.dialects.index import Index, Indices, floordiv_once
from fusec.dialects.op import INDICES, INTEGERS, param
from fusec.dialects.tensors import Spec, normalize_axes


class Windows(View):
    """Each of `axes` counts windows, `step` apart. New last axes count `size` elements in each,
    `dilation` apart.
    """

    name = "graph.windows"
    axes = param(INTEGERS)
    size = param(INDICES)
    step = param(INTEGERS)
    dilation = param(INTEGERS)

    @property
    def geometry(self) -> list[tuple[int, Index, int, int]]:
        axes = normalize_axes(self.axes, self.operand_specs[0].rank)
        return list(zip(axes, self.size, self.step, self.dilation, strict=True))

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        if len({*map(len, (self.axes, self.size, self.step, self.dilation))}) > 1:
            raise FusecError("needs a size, a step and a dilation for each axis")
        if min((*self.step, *self.dilation), default=1) < 1:
            raise FusecError("steps and dilations must be at least 1")
        shape = list(operands[0].shape)
        for axis, size, step, dilation in self.geometry:
            shape[axis] = floordiv_once(shape[axis] - (size - 1) * dilation - 1, step) + 1
        return [Spec((*shape, *self.size), operands[0].dtype)]

    def requirements(self) -> list[tuple[Index, str]]:
        x = self.operand_specs[0]
        return [
            (constraint, f"a window of {list(self.size)} does not fit {x}")
            for axis, size, _, dilation in self.geometry
            for constraint in (size - 1, x.shape[axis] - (size - 1) * dilation - 1)
        ]

    def source(self, index: Indices) -> Indices:
        rank = len(index) - len(self.axes)
        source = list(index[:rank])
        for inside, (axis, _, step, dilation) in zip(index[rank:], self.geometry, strict=True):
            source[axis] = source[axis] * step + inside * dilation
        return tuple(source)

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        strides = list(x.strides)
        for axis, _, step, dilation in self.geometry:
            strides[axis] *= step
            strides.append(x.strides[axis] * dilation)
        words = x.view(f"V{x.itemsize}")  # as_strided does not know bfloat16.
        return as_strided(words, concrete(self.spec.shape), strides, writeable=False).view(x.dtype)


OPS = (Windows,)
