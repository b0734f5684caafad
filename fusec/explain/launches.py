"""Lowers a copy of a fused function as the runtime does, and lists what that launches."""

from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cache, partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, OpResult, SSAValue

from fusec._private.xdsl import walk
from fusec.dialects import host
from fusec.dialects.fusion import FusionRegion, plan_of
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import beneath_views
from fusec.dialects.graph.storage import Copy
from fusec.explain.report import Launch, counted
from fusec.explain.slow_paths import in_machine_code
from fusec.lowering import calls
from fusec.lowering.to_loops import LowerToLoops
from fusec.pipelines import LOWERINGS
from fusec.programs.sources import enclosing, tag, tags_of, written_as

LIBRARY = "calls the library"
COPY = "copies a tensor"
SEQUEL = "goes on from the partial results of the launch before it"


def _producer(value: SSAValue) -> object:
    """Returns the op that stores the tensor beneath a value's views, in whichever region."""
    while isinstance(value := beneath_views(value), OpResult):
        if not isinstance(value.op, FusionRegion):
            break
        value = value.op.yielded[value.index]
    return value.owner


def _describe_waves(region: FusionRegion, packing: Container[Operation]) -> list[str]:
    """Returns, for each wave of the region's plan, which of the user's ops it works on."""
    waves: dict[int, dict[str, dict[object, str]]] = defaultdict(lambda: defaultdict(dict))
    for op in region.graph_ops:
        for wave in {stage.wave for stage in plan_of(op)}:
            name, key = written_as(op)
            waves[wave]["packs an operand of" if op in packing else "computes"][key] = name
    return [
        "; ".join(f"{verb} {counted(names.values())}" for verb, names in waves[wave].items())
        for wave in sorted(waves)
    ]


def _describe_merged(numbers: list[int]) -> str:
    if len(numbers) < 2:
        return "runs all its steps"
    return f"runs all the steps of kernels {', '.join(map(str, numbers))}"


def _launch_ops(module: ModuleOp) -> list[host.Launch | host.Gemm]:
    return [op for op in walk(module) if isinstance(op, host.Launch | host.Gemm)]


def _jobs(op: host.Launch | host.Gemm, target: str) -> Iterator[list[str]]:
    """Yields the calls of each real launch. A GPU takes only calls of one kernel at a time."""
    symbols = [call.kernel for call in op.calls] if isinstance(op, host.Launch) else []
    if target == "cuda" and symbols:
        yield from ([symbol] * symbols.count(symbol) for symbol in dict.fromkeys(symbols))
    else:
        yield symbols


def launches_of(fused: ModuleOp, policy: str, target: str) -> list[Launch]:
    """Returns the launches in the order of the program. Kernels are numbered as its regions are."""
    module = fused.clone()
    regions = [op for op in walk(module) if isinstance(op, FusionRegion)]
    sources = (_producer(x) for op in walk(module) if isinstance(op, Contract) for x in op.operands)
    packing = {op for op in sources if isinstance(op, Copy) and op.order is not None}
    waves: dict[int | None, Iterator[str]] = {None: iter(())}
    waves.update(enumerate(iter(_describe_waves(region, packing)) for region in regions))
    numbers = {tag(region, number): number for number, region in enumerate(regions)}

    kernels: dict[Attribute, int | None] = {}
    works: dict[Attribute, str] = {}
    for each in LOWERINGS[target](policy, fused=True).passes():
        each.apply(Context(), module)
        for number, op in enumerate(_launch_ops(module) if isinstance(each, LowerToLoops) else ()):
            kernel, own = numbers.get(op.location), tag(op, number)
            kernels[own] = kernel
            works[own] = LIBRARY if isinstance(op, host.Gemm) else next(waves[kernel], COPY)

    compiled = calls.kernels(module)
    slow_paths = cache(lambda symbol: in_machine_code(compiled[symbol]) if target == "cpu" else [])

    def of_job(symbols: list[str]) -> list[str]:
        return [what for symbol in symbols for what in slow_paths(symbol)]

    found: list[Launch] = []
    for op in _launch_ops(module):
        if op.location in kernels:
            kernel, work = kernels[op.location], works.pop(op.location, SEQUEL)
        else:
            merged = sorted({n for x in tags_of(op) if (n := kernels[x]) is not None})
            kernel, work = next(iter(merged), None), _describe_merged(merged)
        for job in _jobs(op, target):
            found.append(Launch(kernel, work, job, enclosing(op), partial(of_job, job)))
    return found
