"""The pass that maps every kernel to threads, and gives its calls the scratch that it needs."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host, loop
from fusec.dialects.errors import FusecError
from fusec.dialects.function import Sizes
from fusec.dialects.index import substitute
from fusec.lowering.calls import kernels, launch_of, launches, size_arguments, temporary
from fusec.targets.cuda.description import select_gpu
from fusec.targets.cuda.schedule.block_shape import WIDEST_ACCESS
from fusec.targets.cuda.schedule.mapping import ThreadMapper
from fusec.targets.cuda.schedule.nests import combined_loops, inner_loops
from fusec.targets.cuda.schedule.sizes import KernelSizes

MOST_PARAMETERS = 480
"""The most parameters of a kernel, which may take 4 KiB. A kernel with more reads a table."""


def _is_split(nest: loop.Nest, kernel: loop.Kernel) -> bool:
    grid = loop.by_name(kernel.grid)
    allowed = [set(), set(inner_loops(nest, grid)), set(grid if kernel.parts is not None else ())]
    return combined_loops(nest, grid) in allowed


def _move_to_memory(local: loop.Local, kernel: loop.Kernel, calls: list[host.Call]) -> None:
    dtype = loop.element_of(local.result)
    for call in calls:
        alloc = temporary(substitute(local.size, size_arguments(kernel, call)), dtype)
        Rewriter.insert_op(alloc, InsertPoint.before(launch_of(call)))
        call.writes += (len(call.operands),)
        call.operands = [*call.operands, alloc.result]
    Rewriter.replace_op(local, [], [loop.add_buffer(kernel.body, dtype)])


@dataclass(frozen=True)
class CudaMapThreads(ModulePass):
    """Maps split kernels to blocks of threads. Buffers must have this `alignment`, in bytes."""

    name = "cuda-map-threads"
    alignment: int = WIDEST_ACCESS

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.alignment < 1 or self.alignment.bit_count() != 1:
            raise FusecError(f"alignment must be a power of two, not {self.alignment}")
        select_gpu(op)
        uses: dict[str, list[tuple[Sizes, host.Call]]] = defaultdict(list)
        repeated: set[str] = set()
        for function, launch in launches(op):
            sizes = Sizes(function)
            for call in launch.calls:
                uses[call.kernel].append((sizes, call))
            counts = Counter(call.kernel for call in launch.calls)
            repeated.update(symbol for symbol, count in counts.items() if count > 1)
        for symbol, kernel in kernels(op).items():
            if kernel.threads is not None or symbol not in uses:
                continue
            if kernel.work is not None or not all(_is_split(n, kernel) for n in kernel.nests()):
                raise FusecError(f"{self.name} needs cuda-split to run first", kernel.location)
            parameters = len(kernel.body.args) + len(kernel.sizes)
            kernel.tabled = symbol in repeated or parameters > MOST_PARAMETERS
            given = [(sizes, size_arguments(kernel, call)) for sizes, call in uses[symbol]]
            known = KernelSizes([*map(str, kernel.sizes)], given)
            mapper = ThreadMapper(kernel, known, self.alignment)
            mapper.run()
            for local in mapper.locals.scratch:
                _move_to_memory(local, kernel, [call for _, call in uses[symbol]])
