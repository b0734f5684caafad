"""The `fusion` dialect: a region of graph ops that runs as one kernel."""

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import HasParent, IsTerminator, Pure, RecursiveMemoryEffect

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import After, Reshape, View
from fusec.dialects.graph.sources import Fill
from fusec.dialects.op import TEXTS, Op, any_number, param
from fusec.dialects.placement import placement_of


class FusionRegion(Op):
    """One kernel. Its ops use outside values directly; its results are those that it yields.

    `fuses` lists the named fusions in it, and `stored` says why each result goes to memory.
    A region with a `placement` holds one op that was placed so, and views of its tensors.
    """

    name = "fusion.region"
    traits = traits_def(RecursiveMemoryEffect())
    has_region = True
    fuses = param(TEXTS, ())
    stored = param(TEXTS, ())

    @property
    def graph_ops(self) -> list[GraphOp]:
        return [op for op in self.body.ops if isinstance(op, GraphOp)]

    @property
    def yielded(self) -> list[SSAValue]:
        assert self.body.last_op is not None
        return list(self.body.last_op.operands)

    def check(self) -> None:
        if (
            not isinstance(self.body.last_op, Yield)
            or len(self.graph_ops) != len(self.body.ops) - 1
        ):
            raise FusecError("must hold graph ops and end in a fusion.yield")
        if [value.type for value in self.yielded] != list(self.result_types):
            raise FusecError("its result types are not those that it yields")
        if placement_of(self) == "library" and not self._is_library_call():
            raise FusecError("must hold one op that is placed on the library, and views")

    def _is_library_call(self) -> bool:
        working = [
            op for op in self.graph_ops if not isinstance(op, View | Fill) or isinstance(op, After)
        ]
        if len(working) != 1 or len(self.results) != 1 or placement_of(working[0]) != "library":
            return False
        source = self.yielded[0].owner
        while isinstance(source, Reshape):
            source = source.operands[0].owner
        return source is working[0]


class Yield(Op):
    """Gives a region's results."""

    name = "fusion.yield"
    traits = traits_def(IsTerminator(), Pure(), HasParent(FusionRegion))
    arity = any_number()


FUSION = Dialect("fusion", [FusionRegion, Yield])
