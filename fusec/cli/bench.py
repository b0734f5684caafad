"""`fusec bench`: the time of each kernel beside its floor, the roofline bound."""

from collections.abc import Sequence
from functools import partial

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from fusec.api.compiled import CompiledFunction, as_tuple
from fusec.dialects.control import host_ops
from fusec.dialects.dtypes import Array
from fusec.dialects.function import substitute_sizes
from fusec.dialects.fusion import FusionRegion
from fusec.explain.analysis import explain
from fusec.explain.report import format_bytes
from fusec.explain.work import Work, WorkCounter
from fusec.floor import BENCHES, floor_seconds
from fusec.progress import progress
from fusec.runtime.cpu.threads import thread_count
from fusec.stopwatch import format_seconds, seconds_per_call, wall_seconds


def _alone(region: FusionRegion) -> tuple[FuncOp, list[SSAValue]]:
    """Returns a function with just this region, and the values that are its arguments."""
    used = (operand for op in region.body.ops for operand in op.operands)
    captured = list(dict.fromkeys(x for x in used if x.owner not in region.body.ops))
    block = Block(arg_types=[value.type for value in captured])
    copy = region.clone(dict(zip(captured, block.args, strict=True)))
    block.add_ops([copy, ReturnOp(*copy.results)])
    return FuncOp("main", (block.arg_types, region.result_types), Region(block)), captured


def _floor_of(runs: Sequence[Work], target: str) -> float:
    """Returns the floor of all a kernel's runs, at the rates for the working set of a mean one."""
    if not runs:
        return 0
    read, written, operations = (sum(each) // len(runs) for each in zip(*runs, strict=True))
    return len(runs) * floor_seconds(read, written, operations, target)


def _row(name: str, launches: int, moved: int, seconds: float | None, floor: float) -> str:
    time = "-" if seconds is None else format_seconds(seconds)
    share = "-" if seconds is None else f"{floor / seconds:.0%}"
    cells = launches, format_bytes(moved), time, format_seconds(floor), share
    return "".join(f"{cell:>12}" for cell in cells) + f"  {name}"


def bench(compiled: CompiledFunction, arrays: Sequence[Array]) -> None:
    target = compiled.target
    place, timed = BENCHES[target].place, partial(seconds_per_call, clock=BENCHES[target].clock)
    whole_call = partial(compiled, *map(place, arrays))
    where = "on the GPU" if target == "cuda" else f"{thread_count()} threads"
    with progress("compiling"):
        first = wall_seconds(whole_call)
    print(f"first call {format_seconds(first)}, {where}")
    whole = timed(whole_call)

    policy = compiled.executable.policy
    function, sizes = compiled.executable.source_for(arrays)
    report = explain(function, sizes, policy, target=target)
    regions = (op for op in host_ops(function.body.block) if isinstance(op, FusionRegion))
    kernels, launches = dict(zip(regions, report.kernels, strict=True)), report.launches_by_kernel()
    evaluator = WorkCounter(function, arrays, sizes)

    def measure(region: FusionRegion) -> float:
        evaluator.count(region)
        alone, captured = _alone(region)
        substitute_sizes(alone, evaluator.sizes)
        part = CompiledFunction(alone, policy, target)
        inputs = [evaluator.values[x] for x in captured]
        evaluator.values.update(zip(region.results, as_tuple(part(*inputs)), strict=True))
        return whole if len(kernels) == 1 else timed(partial(part, *map(place, inputs)))

    floors: list[float] = []
    moves: list[int] = []
    titles = "launches", "moves", "time", "floor", "floor/time"
    print("".join(f"{title:>12}" for title in titles))
    for op in list(function.body.ops)[:-1]:
        # A kernel in a loop or a branch has no one set of operands to be timed on.
        seconds = measure(op) if isinstance(op, FusionRegion) else None
        if seconds is None:
            evaluator.run([op])
        for region in (x for x in op.walk() if isinstance(x, FusionRegion)):
            kernel, runs = kernels[region], evaluator.runs[region]
            floors.append(_floor_of(runs, target))
            moves.append(sum(run.bytes_read + run.bytes_written for run in runs))
            title = " in ".join([kernel.title, *reversed(kernel.within)])
            count = len(launches[kernel.number])
            print(_row(title, count, moves[-1], seconds, floors[-1]))
    print(_row("whole call", len(report.launches), sum(moves), whole, sum(floors)))
