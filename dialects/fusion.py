"""The `fusion` dialect: the fusion plan of an op, and a region of graph ops that is one kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Data, Dialect, Operation, SSAValue
from xdsl.irdl import irdl_attr_definition, traits_def
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import HasParent, IsTerminator, Pure, RecursiveMemoryEffect

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import After, Reshape, View
from fusec.dialects.graph.reductions import Sum
from fusec.dialects.graph.sources import Fill
from fusec.dialects.literals import format_literal
from fusec.dialects.op import FLAG, INTEGER, TEXT, TEXTS, Kind, Op, any_number, param, parse_params
from fusec.dialects.placement import placement_of

PLAN, POOL = "plan", "pool"


class StagePlan(NamedTuple):
    """Says where one stage runs. A root op has one stage, or one for each piece that it joins."""

    kernel: int | None = None
    """The region that the stage will be in. An op that is in a region has no such number."""
    wave: int = 0
    """The launch that runs the stage, counted within its kernel."""
    nest: int = 0
    """The loop nest that holds the stage, counted within its wave."""
    shared: tuple[str, ...] = ()
    """The stage's loop for each axis that the nest shares. `i.2` runs along axis 2."""
    body: int = 0
    """Stages with the same number share a loop body wherever their dependencies allow it."""
    local: bool = False
    """If true, later loops of the nest read a local copy of a value that is also in memory."""
    stored: str | None = None
    """The reason why the value leaves its kernel. A region lists these reasons itself."""


_FIELDS: dict[str, Kind[Any]] = dict(
    zip(StagePlan._fields, (INTEGER, INTEGER, INTEGER, TEXTS, INTEGER, FLAG, TEXT), strict=True)
)


def _parse_stage(parser: AttrParser) -> StagePlan:
    start = parser.pos
    given: dict[str, Any] = parse_params(parser)  # type: ignore[arg-type]
    for name, value in given.items():
        if name not in _FIELDS:
            parser.raise_error(f"a stage has no '{name}' (it has: {', '.join(_FIELDS)})", start)
        if not _FIELDS[name].accepts(value):
            parser.raise_error(f"'{name}' must be {_FIELDS[name].description}", start)
    return StagePlan(**given)


def _format_stage(stage: StagePlan) -> str:
    stated = (x for x in stage._asdict().items() if x[1] != StagePlan._field_defaults[x[0]])
    return f"{{{', '.join(f'{name} = {format_literal(value)}' for name, value in stated)}}}"


@irdl_attr_definition
class PlanAttr(Data[tuple[StagePlan, ...]]):
    """The stages of a root op. An op without this attribute is inlined into those that read it."""

    name = "fusion.plan"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[StagePlan, ...]:
        angles = parser.Delimiter.ANGLE
        return tuple(parser.parse_comma_separated_list(angles, lambda: _parse_stage(parser)))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(map(_format_stage, self.data))}>")


def plan_of(op: Operation) -> tuple[StagePlan, ...]:
    stated = op.attributes.get(PLAN)
    return stated.data if type(stated) is PlanAttr else ()


def set_plan(op: Operation, stages: Sequence[StagePlan]) -> None:
    if stages:
        op.attributes[PLAN] = PlanAttr(tuple(stages))
    else:
        op.attributes.pop(PLAN, None)


def verify_plan(op: Operation) -> None:
    """Checks that an op's `pool` and `plan` are well formed. Lowering checks their legality."""
    pool_of(op)
    if PLAN not in op.attributes:
        return
    if not isinstance(op, GraphOp) or not (stages := plan_of(op)):
        raise FusecError("a plan must be a #fusion.plan of one stage or more, on a graph op")
    if isinstance(op.parent_op(), FusionRegion):
        if any(stage.kernel is not None or stage.stored is not None for stage in stages):
            raise FusecError("in a region, a plan has no 'kernel' and no 'stored'")
    elif any(stage.kernel is None for stage in stages):
        raise FusecError("outside a region, each stage of a plan needs a 'kernel'")
    elif len({x.kernel for x in stages}) > 1 and (stages[0].stored is not None or not op.results):
        raise FusecError("it writes to memory, so its stages must be in one kernel")


def pool_of(op: Operation) -> int | None:
    """Returns the number of the multi-tensor reduction that a sum is to join, if there is one."""
    if (stated := op.attributes.get(POOL)) is None:
        return None
    if not isinstance(stated, IntegerAttr) or not isinstance(op, Sum):
        raise FusecError("a pool must be an integer, on a graph.sum")
    return stated.value.data


def set_pool(op: Operation, number: int) -> None:
    op.attributes[POOL] = IntegerAttr(number, 64)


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

    def forget_plan(self) -> None:
        """Drops the plans of the region's ops, so that the region is planned again."""
        for op in self.body.ops:
            op.attributes.pop(PLAN, None)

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


FUSION = Dialect("fusion", [FusionRegion, Yield], [PlanAttr])
