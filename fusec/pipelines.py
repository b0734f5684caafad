"""Every pass by name, and the named pipelines."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.passes import ModulePass

from fusec.dialects.function import functions
from fusec.dialects.graph.parameters import parameters_in
from fusec.fusion.engine.multi_tensor import FormPools, PoolTotals
from fusec.fusion.engine.planning import PlanFusion, check_target, forget_plans
from fusec.fusion.engine.policy import Policy
from fusec.fusion.engine.pool_plans import PlanPools
from fusec.fusion.engine.regions import FormRegions, FuseRegions
from fusec.fusion.named import plugins
from fusec.fusion.named.batch_norm import FuseBatchNorm, SplitBatchNorm
from fusec.fusion.named.fill_mul import FuseFillMultiply
from fusec.fusion.named.float_status import FuseFloatStatus
from fusec.lowering.buffers import PlanBuffers
from fusec.lowering.deduplication.kernels import ShareKernels
from fusec.lowering.equal_buffers import MergeEqualBuffers
from fusec.lowering.math.expand import ExpandMath
from fusec.lowering.to_loops import LowerToLoops
from fusec.targets.cpu.schedule.collapsing import CpuCollapse
from fusec.targets.cpu.schedule.gathers import CpuPrefetchGathers
from fusec.targets.cpu.schedule.outlining.runs import CpuOutlineLoops
from fusec.targets.cpu.schedule.packing import CpuPack
from fusec.targets.cpu.schedule.scatters import CpuShareScatters
from fusec.targets.cpu.schedule.sorting import CpuSort
from fusec.targets.cpu.schedule.streaming import CpuStream
from fusec.targets.cpu.schedule.tile import CpuTile
from fusec.targets.cpu.schedule.time_tiles.tiling import CpuTileSteps
from fusec.targets.cpu.schedule.unit_strides import CpuUnitStrides
from fusec.targets.cpu.schedule.vectorize import CpuVectorize
from fusec.targets.cpu.schedule.weights import CpuPackWeights
from fusec.targets.cuda.schedule.split import CudaSplit
from fusec.targets.cuda.schedule.threads import CudaMapThreads
from fusec.targets.numba.schedule import NumbaLoops
from fusec.targets.selection import SetTarget
from fusec.transforms.arg_extremes import BlockArgExtremes
from fusec.transforms.attention import BoundAttention
from fusec.transforms.complex.expand import ExpandComplex
from fusec.transforms.contractions import ChooseContractions, ExpandContractions
from fusec.transforms.control.bufferize import Bufferize
from fusec.transforms.control.empty import GuardEmptyTensors
from fusec.transforms.control.growth import ReserveGrowth
from fusec.transforms.control.guards import GuardSizes
from fusec.transforms.control.hoist import HoistInvariants
from fusec.transforms.control.inline import InlineCalls
from fusec.transforms.control.parts import SaveParts
from fusec.transforms.control.positions import BindPositions
from fusec.transforms.control.segments import FormSegments
from fusec.transforms.decompose import Decompose
from fusec.transforms.host_sorts import HostSorts
from fusec.transforms.layouts import ChooseLayouts
from fusec.transforms.library_operands import CopyLibraryOperands
from fusec.transforms.loops.batching import BatchLoops
from fusec.transforms.loops.cleanup import SimplifyLoops
from fusec.transforms.parameters.dropout import RemoveDropout
from fusec.transforms.parameters.folding import FoldConstants, FoldDequantize
from fusec.transforms.parameters.headroom import ApplyHeadroom
from fusec.transforms.parameters.quantizing import QuantizeWeights
from fusec.transforms.parameters.scaling import FoldIntoConv, FoldIntoMatMul
from fusec.transforms.parameters.sharing import ShareParameters
from fusec.transforms.parameters.siblings import MergeLayers
from fusec.transforms.place import Place
from fusec.transforms.quantized.passes import FoldQdq
from fusec.transforms.raising.composites import RaiseComposites, RaiseWhereAllowed
from fusec.transforms.result_copies import DropResultCopies
from fusec.transforms.scatters import ExpandScatters
from fusec.transforms.simplify import Simplify
from fusec.transforms.sorts import ExpandSorts, IsolateSorts

PREPARED = "graph.prepared"


@dataclass(frozen=True)
class Pipeline(ModulePass):
    def passes(self) -> Sequence[ModulePass]:
        raise NotImplementedError

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in self.passes():
            each.apply(ctx, op)


@dataclass(frozen=True)
class FoldParameters(Pipeline):
    """Runs the parameter passes. A graph without parameters keeps the rounding of each op."""

    name = "fold-parameters"
    target: str = "cpu"

    def on_constants(self) -> Sequence[ModulePass]:
        """Returns the first passes, after which each layer still has its own weights."""
        return RemoveDropout(), FoldQdq(), FoldDequantize(self.target), FoldConstants()

    def passes(self) -> Sequence[ModulePass]:
        scales = FoldIntoConv(), FoldIntoMatMul()
        # A scale that several layers read has one reader once they are merged.
        return [*self.on_constants(), *scales, MergeLayers(), *scales, ShareParameters()]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        is_done = all(PREPARED in function.attributes for function in functions(op))
        if not is_done and any(each.is_bound for each in parameters_in(op)):
            super().apply(ctx, op)


def _opening_passes(target: str) -> Sequence[ModulePass]:
    """Returns the passes that `prepare-weights` and `fuse` both start with."""
    before = InlineCalls(), RaiseWhereAllowed(), GuardSizes(), ExpandComplex(), Simplify()
    return [*before, *(each() for each in plugins.PASSES), FoldParameters(target), ApplyHeadroom()]


@dataclass(frozen=True)
class PrepareWeights(Pipeline):
    """Does all the work on weights, none of which depends on the layout of the arguments."""

    name = "prepare-weights"
    target: str = "cpu"

    def passes(self) -> Sequence[ModulePass]:
        packing = [CpuPackWeights()] if self.target == "cpu" else []
        return [SetTarget(target=self.target), *_opening_passes(self.target), *packing]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        super().apply(ctx, op)
        for function in functions(op):
            function.attributes[PREPARED] = UnitAttr()


@dataclass(frozen=True)
class Fuse(Pipeline):
    """Simplifies, folds parameters, applies the named fusions, decomposes, and forms regions.

    With a `target`, contractions are packed or expanded for it before fusion is decided. Without
    one they stay as they are, so that any target's lowering can follow.
    """

    name = "fuse"
    policy: str = Policy.name
    target: str | None = None
    processor: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        contractions = {None: (), "cpu": (CpuPack(),)}.get(self.target, (ExpandContractions(),))
        loops = SimplifyLoops(), BatchLoops()
        named = FuseBatchNorm(), FuseFloatStatus(), FuseFillMultiply()
        general = (
            ReserveGrowth(),
            BlockArgExtremes(),
            HostSorts(self.target or "cpu"),
            ExpandScatters(),
            ChooseLayouts(),
            *([BoundAttention()] if self.target == "cpu" else []),
            Decompose(),
            *([ExpandSorts()] if self.target == "cuda" else []),
            GuardEmptyTensors(),
            HoistInvariants(),  # This shows which operands are worth packing only once.
            ChooseContractions(),
            Simplify(),
            *contractions,
            CopyLibraryOperands(),
            HoistInvariants(),
            *([BindPositions()] if self.target == "cpu" else []),
            SaveParts(),
            FormSegments(),
            PoolTotals(),
            Bufferize(lend_arguments=self.target == "cpu"),
            DropResultCopies(),
            IsolateSorts(),
            FuseRegions(self.policy, self.target or PlanFusion.target),
        )
        opening = _opening_passes(self.target or "cpu")
        return [SetTarget(self.processor, self.target), *opening, *loops, *named, *general]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        check_target(self.target or PlanFusion.target)
        for function in functions(op):
            forget_plans(function)
        super().apply(ctx, op)


@dataclass(frozen=True)
class Lowering(Pipeline):
    """The base of the pipelines that follow `fuse`. `policy` is for regions that have no plan.

    With `fused`, the input must be just as `fuse` has left it for this target.
    """

    target: ClassVar[str]
    policy: str = Policy.name
    fused: bool = field(default=False, kw_only=True)

    def to_loops(self) -> LowerToLoops:
        return LowerToLoops(self.policy, self.target, self.fused)

    def after_fusion(self) -> Sequence[ModulePass]:
        """Returns `fuse` for this target, and then this lowering."""
        return [Fuse(self.policy, self.target), replace(self, fused=True)]


@dataclass(frozen=True)
class ScheduleForCpu(Lowering):
    """Runs the part of lower-to-cpu that ends with tiled, deduplicated scalar kernels."""

    name = "schedule-for-cpu"
    target = "cpu"
    vector_bits: int | None = None
    processor: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        is_packed = self.fused and self.vector_bits is None
        packing = [] if is_packed else [CpuPack(self.vector_bits)]
        target = SetTarget(self.processor, "cpu")
        tiling = CpuSort(), CpuShareScatters(), CpuTile(), CpuCollapse(), CpuStream()
        return [
            target,
            *packing,
            self.to_loops(),
            MergeEqualBuffers(),
            CpuTileSteps(),
            CpuOutlineLoops(),
            *tiling,
            CpuUnitStrides(),
            CpuPrefetchGathers(),
            ShareKernels(),
        ]


@dataclass(frozen=True)
class LowerToCpu(Lowering):
    """Lowers fused and unfused ops to tiled, vectorised loops."""

    name = "lower-to-cpu"
    target = "cpu"
    vector_bits: int | None = None
    processor: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        schedule = ScheduleForCpu(self.policy, self.vector_bits, self.processor, fused=self.fused)
        return [*schedule.passes(), CpuVectorize(), ExpandMath()]


@dataclass(frozen=True)
class LowerToCuda(Lowering):
    """Lowers fused and unfused ops to the code of a GPU's threads."""

    name = "lower-to-cuda"
    target = "cuda"
    alignment: int = CudaMapThreads.alignment
    processor: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        target, to_loops = SetTarget(self.processor, "cuda"), self.to_loops()
        return [target, to_loops, CudaSplit(), ShareKernels(), CudaMapThreads(self.alignment)]

    def after_fusion(self) -> Sequence[ModulePass]:
        return [SetTarget(self.processor, "cuda"), *super().after_fusion()]


@dataclass(frozen=True)
class LowerToNumba(Lowering):
    """Lowers fused and unfused ops to plain scalar loops, for `numba.njit`."""

    name = "lower-to-numba"
    target = "numba"

    def passes(self) -> Sequence[ModulePass]:
        return [self.to_loops(), NumbaLoops(), ShareKernels()]


LOWERINGS = {each.target: each for each in (ScheduleForCpu, LowerToCuda, LowerToNumba)}
"""For each target, the pipeline after which its launches and kernels are settled."""
BUFFER_PLANNERS = {"cpu": PlanBuffers(), "cuda": PlanBuffers(alignment=256, clears_together=True)}
"""The pass that plans a call's memory. The numba target leaves that to NumPy."""


@dataclass(frozen=True)
class Compile(ModulePass):
    """Runs every pass that `fusec.compile` does, and so gives the program that a call runs."""

    name = "compile"
    target: str = "cpu"
    policy: str = Policy.name
    processor: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        check_target(target := self.target)
        passes: list[ModulePass] = [SetTarget(self.processor, target), Place(target)]
        if any(each.is_bound for each in parameters_in(op)):
            passes.append(PrepareWeights(target))
        passes += (LowerToCpu if target == "cpu" else LOWERINGS[target])(self.policy).after_fusion()
        if target in BUFFER_PLANNERS:
            passes.append(BUFFER_PLANNERS[target])
        for each in passes:
            each.apply(ctx, op)


PASSES: tuple[type[ModulePass], ...] = (
    *(SetTarget, Compile, Fuse, ScheduleForCpu, LowerToCpu, LowerToCuda, LowerToNumba),
    *(FoldParameters, RemoveDropout, FoldQdq, FoldDequantize, FoldConstants),
    *(FoldIntoConv, FoldIntoMatMul, MergeLayers, ShareParameters, ApplyHeadroom),
    *(RaiseComposites, QuantizeWeights, PrepareWeights, CpuPackWeights),
    *(Place, Simplify, FuseBatchNorm, FuseFloatStatus, FuseFillMultiply, SplitBatchNorm),
    *(InlineCalls, GuardSizes, GuardEmptyTensors, HoistInvariants, FormSegments, Bufferize),
    *(BindPositions, SaveParts, CpuTileSteps),
    *(BlockArgExtremes, ChooseLayouts, Decompose, ChooseContractions, ExpandContractions),
    *(BoundAttention, DropResultCopies, ExpandScatters, ReserveGrowth, SimplifyLoops, BatchLoops),
    *(CopyLibraryOperands, PoolTotals, PlanPools, FormPools, FuseRegions, PlanFusion, FormRegions),
    *(CpuPack, LowerToLoops, MergeEqualBuffers, CpuTile, CpuCollapse, CpuStream, CpuUnitStrides),
    *(ExpandComplex, ShareKernels, CpuVectorize, ExpandMath),
    *(PlanBuffers, CudaSplit, CudaMapThreads, NumbaLoops),
    *(ExpandSorts, IsolateSorts, CpuSort, CpuShareScatters, CpuPrefetchGathers, CpuOutlineLoops),
    HostSorts,
)
