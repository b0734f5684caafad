"""The `fusion` dialect: a region of graph ops that runs as one kernel."""

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import HasParent, IsTerminator, Pure, RecursiveMemoryEffect

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.op import TEXTS, Op, any_number, param


class FusionRegion(Op):
    """One kernel. Its ops use outside values directly; its results are those that it yields.

    `fuses` lists the named fusions in it, and `stored` says why each result goes to memory.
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


class Yield(Op):
    """Gives a region's results."""

    name = "fusion.yield"
    traits = traits_def(IsTerminator(), Pure(), HasParent(FusionRegion))
    arity = any_number()


FUSION = Dialect("fusion", [FusionRegion, Yield])
