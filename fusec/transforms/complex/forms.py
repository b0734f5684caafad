"""The two forms that a complex tensor takes among real ops.

    planes    %z = graph.complex %re, %im       what arithmetic gives, and loops carry
    pairs     %z = graph.as_complex %pairs      what lies interleaved in memory, and views of that

Each pattern looks through those ops for its operands, in the form that it needs, and leaves one of
them for its result. They are all dead by the end.
"""

from typing import ClassVar

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.complex import AsComplex, Complex
from fusec.dialects.graph.complex_arithmetic import Parts
from fusec.dialects.graph.control import pattern_of
from fusec.dialects.graph.movement import View
from fusec.dialects.graph.moves import picked, stacked
from fusec.dialects.graph.sources import Source
from fusec.dialects.index import Indices
from fusec.dialects.placement import placement_of, set_placement
from fusec.dialects.tensors import broadcast_shapes
from fusec.transforms.patterns import OpT, Pattern

FORMS = (Complex, AsComplex)


def is_complex(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType) and pattern_of(value.type)[1].is_complex


def is_paired(z: Tensor) -> bool:
    return isinstance(z.value.owner, AsComplex)


def parts(z: Tensor) -> Parts:
    """Returns the parts of a tensor in either form. They may lack axes along which it repeats."""
    op = z.value.owner
    assert isinstance(op, FORMS)
    sources = [Tensor(z.builder, x) for x in op.operands]
    return Parts(*(picked(sources[0], -1, n) for n in (0, 1))) if is_paired(z) else Parts(*sources)


def planes(z: Tensor) -> Parts:
    """Returns the parts, each with the tensor's whole shape."""
    return Parts(*(x.broadcast_to(z.shape) for x in parts(z)))


def pairs(z: Tensor) -> Tensor:
    if isinstance(op := z.value.owner, AsComplex):
        return Tensor(z.builder, op.operands[0])
    return stacked(planes(z), z.rank)


def from_parts(z: Parts, shape: Indices) -> Tensor:
    is_whole = broadcast_shapes(z.re.shape, z.im.shape) == shape
    return (z if is_whole else Parts(z.re.broadcast_to(shape), z.im)).joined()


class Expansion(Pattern[OpT]):
    """The rewrite of an op, once each of its complex operands has one of the two forms."""

    guards_placement = True
    needs_complex_operand: ClassVar[bool] = True

    @classmethod
    def may_apply(cls, kind: type, *sources: type) -> bool:
        has_form = not cls.needs_complex_operand or any(issubclass(x, FORMS) for x in sources)
        return has_form and super().may_apply(kind)

    def expanded(self, op: OpT, *operands: Tensor) -> list[Tensor] | None:
        """Returns the replacements, or None. It builds nothing unless it returns them."""
        raise NotImplementedError

    def rewrite(self, op: OpT, rewriter: PatternRewriter) -> None:
        if not all(isinstance(x.owner, FORMS) for x in op.operands if is_complex(x)):
            return
        placement = placement_of(op)

        def insert(new: Operation) -> None:
            if isinstance(new, GraphOp) and not isinstance(new, (View, Source, *FORMS)):
                is_unsuited = placement == "library" and not new.has_library_routine
                set_placement(new, None if is_unsuited else placement)
            rewriter.insert(new)

        builder = GraphBuilder(insert, op.location)
        results = self.expanded(op, *(Tensor(builder, x) for x in op.operands))
        if results is not None:
            rewriter.replace(op, [], [x.value for x in results])
