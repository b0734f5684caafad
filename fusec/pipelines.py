"""Every pass by name, and the named pipelines."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.passes import ModulePass

from fusec.dialects.function import functions
from fusec.dialects.graph.parameters import parameters_in
from fusec.fusion.engine.multi_tensor import PoolTotals
from fusec.fusion.engine.policy import GpuPolicy, Policy
from fusec.fusion.engine.regions import FuseRegions
from fusec.fusion.named import plugins
from fusec.fusion.named.batch_norm import FuseBatchNorm, SplitBatchNorm
from fusec.fusion.named.fill_mul import FuseFillMultiply
from fusec.fusion.named.float_status import FuseFloatStatus
from fusec.lowering.math.expand import ExpandMath
from fusec.lowering.share_kernels import ShareKernels
from fusec.lowering.to_loops import LowerToLoops
from fusec.targets.cpu.schedule.packing import CpuPack
from fusec.targets.cpu.schedule.streaming import CpuStream
from fusec.targets.cpu.schedule.tile import CpuTile
from fusec.targets.cpu.schedule.vectorize import CpuVectorize
from fusec.targets.cpu.schedule.weights import CpuPackWeights
from fusec.targets.cuda.schedule.split import CudaSplit
from fusec.targets.cuda.schedule.threads import CudaMapThreads
from fusec.targets.numba.schedule import NumbaLoops
from fusec.targets.selection import SetTarget
from fusec.transforms.arg_extremes import BlockArgExtremes
from fusec.transforms.contractions import ChooseContractions
from fusec.transforms.control.bufferize import Bufferize
from fusec.transforms.control.guards import GuardSizes
from fusec.transforms.control.hoist import HoistInvariants
from fusec.transforms.control.inline import InlineCalls
from fusec.transforms.control.segments import FormSegments
from fusec.transforms.decompose import Decompose
from fusec.transforms.parameters.dropout import RemoveDropout
from fusec.transforms.parameters.folding import FoldConstants, FoldDequantize
from fusec.transforms.parameters.headroom import ApplyHeadroom
from fusec.transforms.parameters.scaling import FoldIntoConv, FoldIntoMatMul
from fusec.transforms.parameters.sharing import ShareParameters
from fusec.transforms.parameters.siblings import MergeLayers
from fusec.transforms.place import Place
from fusec.transforms.simplify import Simplify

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
    """The parameter passes. A graph without parameters keeps the rounding of each of its ops."""

    name = "fold-parameters"

    def passes(self) -> Sequence[ModulePass]:
        constants = RemoveDropout(), FoldDequantize(), FoldConstants()
        scales = FoldIntoConv(), FoldIntoMatMul()
        # A scale that several layers read has one reader once they are merged.
        return [*constants, *scales, MergeLayers(), *scales, ShareParameters()]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        is_done = all(PREPARED in function.attributes for function in functions(op))
        if not is_done and any(each.is_bound for each in parameters_in(op)):
            super().apply(ctx, op)


@dataclass(frozen=True)
class PrepareWeights(Pipeline):
    """All the work on weights, none of which depends on the layout of the arguments."""

    name = "prepare-weights"
    target: str = "cpu"

    def passes(self) -> Sequence[ModulePass]:
        packing = [CpuPackWeights()] if self.target == "cpu" else []
        fusions = (each() for each in plugins.PASSES)
        return [
            SetTarget(target="cuda" if self.target == "cuda" else "cpu"),
            InlineCalls(),
            GuardSizes(),
            Simplify(),
            *fusions,
            FoldParameters(),
            ApplyHeadroom(),
            *packing,
        ]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        super().apply(ctx, op)
        for function in functions(op):
            function.attributes[PREPARED] = UnitAttr()


@dataclass(frozen=True)
class Fuse(Pipeline):
    """Simplifies, folds parameters, applies the named fusions, decomposes, and forms regions."""

    name = "fuse"
    policy: str = Policy.name
    processor: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        named = FuseBatchNorm(), FuseFloatStatus(), FuseFillMultiply()
        general = (
            BlockArgExtremes(),
            Decompose(),
            ChooseContractions(),
            Simplify(),
            HoistInvariants(),
            FormSegments(),
            PoolTotals(),
            Bufferize(),
            FuseRegions(self.policy),
        )
        return [
            SetTarget(self.processor),
            InlineCalls(),
            GuardSizes(),
            Simplify(),
            *(each() for each in plugins.PASSES),
            FoldParameters(),
            ApplyHeadroom(),
            *named,
            *general,
        ]


@dataclass(frozen=True)
class ScheduleForCpu(Pipeline):
    """The part of lower-to-cpu that ends with tiled scalar kernels, each distinct."""

    name = "schedule-for-cpu"
    policy: str = Policy.name
    vector_bits: int | None = None
    processor: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        to_loops = CpuPack(self.vector_bits), LowerToLoops(self.policy)
        target = SetTarget(self.processor, "cpu")
        return [target, *to_loops, CpuTile(), CpuStream(), ShareKernels()]


@dataclass(frozen=True)
class LowerToCpu(Pipeline):
    """Lowers fused and unfused ops to tiled, vectorised loops."""

    name = "lower-to-cpu"
    policy: str = Policy.name
    vector_bits: int | None = None
    processor: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        schedule = ScheduleForCpu(self.policy, self.vector_bits, self.processor)
        return [*schedule.passes(), CpuVectorize(), ExpandMath()]


@dataclass(frozen=True)
class LowerToCuda(Pipeline):
    """Lowers fused and unfused ops to the code of a GPU's threads."""

    name = "lower-to-cuda"
    policy: str = Policy.name
    alignment: int = CudaMapThreads.alignment
    processor: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        to_loops = LowerToLoops(GpuPolicy.name if self.policy == Policy.name else self.policy)
        target = SetTarget(self.processor, "cuda")
        return [target, to_loops, CudaSplit(), ShareKernels(), CudaMapThreads(self.alignment)]


@dataclass(frozen=True)
class LowerToNumba(Pipeline):
    """Lowers fused and unfused ops to plain scalar loops, for `numba.njit`."""

    name = "lower-to-numba"
    policy: str = Policy.name

    def passes(self) -> Sequence[ModulePass]:
        return [LowerToLoops(self.policy), NumbaLoops(), ShareKernels()]


PASSES: tuple[type[ModulePass], ...] = (
    *(SetTarget, Fuse, ScheduleForCpu, LowerToCpu, LowerToCuda, LowerToNumba),
    *(FoldParameters, RemoveDropout, FoldDequantize, FoldConstants),
    *(FoldIntoConv, FoldIntoMatMul, MergeLayers, ShareParameters, ApplyHeadroom),
    *(PrepareWeights, CpuPackWeights),
    *(Place, Simplify, FuseBatchNorm, FuseFloatStatus, FuseFillMultiply, SplitBatchNorm),
    *(InlineCalls, GuardSizes, HoistInvariants, FormSegments, Bufferize),
    *(BlockArgExtremes, Decompose, ChooseContractions, PoolTotals, FuseRegions),
    *(CpuPack, LowerToLoops, CpuTile, CpuStream, ShareKernels, CpuVectorize, ExpandMath),
    *(CudaSplit, CudaMapThreads, NumbaLoops),
)
