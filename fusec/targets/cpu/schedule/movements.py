"""Takes a contraction's operand apart, so that the same movements can be made of other elements."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from xdsl.ir import SSAValue

from fusec.dialects.function import estimate
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Operand, Tensor
from fusec.dialects.graph.movement import After, Pad, View
from fusec.dialects.graph.sources import Fill
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, Indices, coefficient, dot, names, product, variable
from fusec.dialects.placement import is_apart
from fusec.dialects.ranges import Extents, simplify
from fusec.dialects.tensors import Spec, dense_strides, spec_of


def _only_moves(op: object) -> bool:
    if isinstance(op, Pad):
        filler = op.operands[1].owner
        return isinstance(filler, Fill) and repr(filler.value) in ("0", "0.0") and not is_apart(op)
    return isinstance(op, View | Copy) and not isinstance(op, After) and not is_apart(op)


class Moved(NamedTuple):
    """A value that is made of a `base` by views, copies and padding with zeros."""

    base: SSAValue
    steps: tuple[GraphOp, ...]
    """The movements, from the base upwards."""

    @classmethod
    def of(cls, value: SSAValue, above: Sequence[GraphOp] = ()) -> Self:
        steps = tuple(above)
        while _only_moves(op := value.owner):
            assert isinstance(op, GraphOp)
            value, steps = op.operands[0], (op, *steps)
        return cls(value, steps)

    @property
    def is_padded(self) -> bool:
        return any(isinstance(op, Pad) for op in self.steps)

    @property
    def repeats(self) -> bool:
        """Whether a view has more elements than its operand, as a convolution's windows do."""
        views = (op for op in self.steps if isinstance(op, View))
        return any(estimate(op.spec.size) > estimate(op.operand_specs[0].size) for op in views)

    def source(self, index: Indices) -> Indices:
        """Returns the index in the base of an element that is not padding."""
        for op in reversed(self.steps):
            index = op.pieces(index)[0].at if isinstance(op, View | Pad) else index
        return index

    def rebuilt(self, x: Tensor, filler: Operand = 0) -> Tensor:
        """Returns the same movements of another base."""
        for op in self.steps:
            spec = Spec(op.spec.shape, x.dtype) if op.declares_type else None
            x = x.apply(type(op), *[filler] * isinstance(op, Pad), spec=spec, **op.stated)
        return x


def loops_over(shape: Indices) -> tuple[dict[str, Index], Indices]:
    """Returns a named loop for each axis, and the index that they make."""
    extents = {f"i.{axis}": size for axis, size in enumerate(shape)}
    return extents, tuple(0 if size == 1 else variable(name) for name, size in extents.items())


class Arrangement(NamedTuple):
    """A tensor whose elements some of these loops count through, in this `order`."""

    value: SSAValue
    extents: Extents
    order: list[str]

    @classmethod
    def of(cls, value: SSAValue, index: Indices, extents: Extents) -> Self | None:
        """Returns how a view could give `value[index]` for each point of the loops, if one can."""
        spec = spec_of(value)
        flat = simplify(dot(index, dense_strides(spec.shape)), extents)
        steps = {name: coefficient(flat, name) or 0 for name in extents if name in names(flat)}
        order = sorted(steps, key=lambda name: -estimate(steps[name]))
        sizes = tuple(extents[name] for name in order)
        is_dense = flat == dot(map(variable, order), dense_strides(sizes))
        return cls(value, extents, order) if is_dense and product(sizes) == spec.size else None

    def varies_along(self, axis: int) -> bool:
        return list(self.extents)[axis] in self.order

    def viewed(self, beside: Tensor) -> Tensor:
        """Returns the tensor with an axis for each loop, of length 1 where it does not vary."""
        x = Tensor(beside.builder, self.value).reshape([self.extents[n] for n in self.order])
        x = x.transpose([self.order.index(name) for name in self.extents if name in self.order])
        return x.reshape([n if name in self.order else 1 for name, n in self.extents.items()])
