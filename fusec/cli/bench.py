"""`fusec bench`: the time of each kernel beside its floor."""

from collections.abc import Sequence
from functools import partial

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from fusec.api.compiled import CompiledFunction, as_tuple
from fusec.dialects.dtypes import Array
from fusec.dialects.function import substitute_sizes
from fusec.dialects.fusion import FusionRegion
from fusec.explain.analysis import explain
from fusec.explain.report import format_bytes
from fusec.floor import BENCHES, floor_seconds
from fusec.progress import progress
from fusec.runtime.threads import thread_count
from fusec.stopwatch import format_seconds, seconds_per_call, wall_seconds
from fusec.transforms.reference import Evaluator


def _alone(region: FusionRegion) -> tuple[FuncOp, list[SSAValue]]:
    """A function with just this region, and the values that are its arguments."""
    used = (operand for op in region.body.ops for operand in op.operands)
    captured = list(dict.fromkeys(x for x in used if x.owner not in region.body.ops))
    block = Block(arg_types=[value.type for value in captured])
    copy = region.clone(dict(zip(captured, block.args, strict=True)))
    block.add_ops([copy, ReturnOp(*copy.results)])
    return FuncOp("main", (block.arg_types, region.result_types), Region(block)), captured


def _row(name: str, moved: int, seconds: float, floor: float) -> str:
    cells = (
        format_bytes(moved),
        format_seconds(seconds),
        format_seconds(floor),
        f"{floor / seconds:.0%}",
    )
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
    report = explain(function, sizes, policy)
    substitute_sizes(function, sizes)
    evaluator = Evaluator(dict(zip(function.args, arrays, strict=True)))
    kernels = iter(report.kernels)
    floors: list[float] = []
    print("".join(f"{title:>12}" for title in ("moves", "time", "floor", "floor/time")))
    for op in list(function.body.ops)[:-1]:
        if not isinstance(op, FusionRegion):
            evaluator.run([op])
            continue
        kernel, (alone, captured) = next(kernels), _alone(op)
        part, inputs = (
            CompiledFunction(alone, policy, target),
            [evaluator.values[x] for x in captured],
        )
        evaluator.values.update(zip(op.results, as_tuple(part(*inputs)), strict=True))
        seconds = whole if len(report.kernels) == 1 else timed(partial(part, *map(place, inputs)))
        work = kernel.bytes_read, kernel.bytes_written, kernel.instructions
        floors.append(floor_seconds(*work, target))
        print(_row(kernel.title, kernel.bytes_after, seconds, floors[-1]))
    print(_row("whole call", sum(k.bytes_after for k in report.kernels), whole, sum(floors)))
