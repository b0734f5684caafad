"""Finds the plan for a call on a GPU, or makes one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from fusec.dialects import dtypes
from fusec.dialects.errors import FusecError
from fusec.dialects.function import set_immediate_arguments
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.tensors import Spec, tensor_type
from fusec.fusion.engine.policy import Policy
from fusec.pipelines import BUFFER_PLANNERS, LowerToCuda
from fusec.programs.executable import MAX_LAYOUTS, Executable, Source
from fusec.programs.lower import lower
from fusec.programs.native_dispatch import MISMATCH, NativeDispatcher
from fusec.runtime.bytecode import Number, equal
from fusec.runtime.cpu.entry import Reading
from fusec.runtime.cpu.plan import Plan
from fusec.runtime.cuda import devices, host
from fusec.runtime.cuda.arrays import DeviceArray, describe, is_known
from fusec.runtime.cuda.call import with_call
from fusec.runtime.cuda.plan import plan_for
from fusec.runtime.cuda.program import CudaProgram
from fusec.targets.cuda.description import nearest_gpu
from fusec.targets.cuda.emitter import emit_kernel
from fusec.targets.cuda.schedule.block_shape import WIDEST_ACCESS


@dataclass(frozen=True)
class ProgramBuilder:
    alignment: int
    immediates: tuple[int, ...]
    processor: str

    def __call__(self, source: Source, policy: str) -> CudaProgram:
        set_immediate_arguments(function := source(), self.immediates)
        kernels = lower(function, policy, LowerToCuda(policy, self.alignment, self.processor))
        BUFFER_PLANNERS["cuda"].plan(function)
        sources = {symbol: emit_kernel(kernel) for symbol, kernel in kernels.items()}
        return CudaProgram(function, kernels, sources)


class CudaDispatcher(NativeDispatcher):
    def __init__(self) -> None:
        super().__init__(Reading.FOR_GPU)
        self.run = with_call(self._run)

    def plan_and_run(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        staged = [*map(host.described, arguments)]
        if (results := with_call(self._try)(*staged)) is not MISMATCH:
            return results
        if executable.needs_copies([x.layout for x in staged]):
            return None
        make_plan = partial(_plan, executable, staged)
        return self._add_and_run(executable, make_plan, lambda runner: with_call(runner)(*staged))

    def run_on_copies(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        arguments = [describe(x) if is_known(x) else x for x in arguments]
        copies = list(arguments)
        for position in executable.assigned:
            given = arguments[position]
            copies[position] = describe(move(given)) if type(given) is DeviceArray else given.copy()
        result = self.plan_and_run(executable, copies)
        for position in executable.assigned:
            if type(given := arguments[position]) is DeviceArray:
                move(copies[position], given)
            else:
                given[...] = copies[position]
        return result


def _plan(executable: Executable, arguments: Sequence[DeviceArray], is_exact: bool) -> Plan:
    layouts = [x.layout for x in arguments]
    ordinals = sorted({layout.device for layout in layouts} - {host.HOST})
    if len(ordinals) > 1:
        cause = f"the arrays must be on one GPU, but are on {ordinals[0]} and {ordinals[1]}"
        raise FusecError(cause, executable.function.location)
    ordinal = ordinals[0] if ordinals else devices.ordinal_of()
    immediates = tuple(
        position
        for position, layout in enumerate(layouts)
        if layout.library is None and not layout.shape and position not in executable.assigned
        if layout.dtype.kind != "c"
    )
    vectors = [
        position
        for position, (spec, layout) in enumerate(zip(executable.specs, layouts, strict=True))
        if layout.library is not None and spec.nbytes != layout.dtype.itemsize
    ]
    is_aligned = partial(_are_aligned, vectors)
    was_aligned = is_aligned([x.address for x in arguments])
    chosen = executable.specialization(layouts, is_exact)
    builder = ProgramBuilder(WIDEST_ACCESS if was_aligned else 1, immediates, _processor(ordinal))
    return plan_for(
        executable.program(chosen, builder),
        layouts,
        ordinal,
        executable.assigned,
        chosen.constraints,
        lambda addresses: equal(is_aligned(addresses), was_aligned),
    )


def _processor(ordinal: int) -> str:
    return nearest_gpu(devices.device(ordinal).capability).name


def current_processor() -> str | None:
    """Returns the name of the description of the calling thread's GPU, or None if it has none."""
    try:
        return _processor(devices.ordinal_of())
    except FusecError:
        return None


def _are_aligned(positions: Sequence[int], addresses: Sequence[Number]) -> Number:
    """Returns whether kernels may use their widest accesses on the arguments at these positions."""
    chosen = [addresses[position] for position in positions]
    return equal(sum(x - x // WIDEST_ACCESS * WIDEST_ACCESS for x in chosen), 0)


@lru_cache(MAX_LAYOUTS)
def _mover(spec: Spec, assigns: bool) -> tuple[Executable, CudaDispatcher]:
    block = Block(arg_types=[tensor_type(spec)] * (1 + assigns))
    op = Assign.build(block.args[::-1]) if assigns else Copy.build(block.args)
    block.add_ops([op, ReturnOp(*op.results)])
    function = FuncOp("main", (block.arg_types, op.result_types), Region(block))
    return Executable(function, Policy.name), CudaDispatcher()


def move(source: DeviceArray, *destination: DeviceArray) -> Any:
    """Copies an array into the destination, or else into a new one."""
    spec = Spec(source.shape, dtypes.BY_NUMPY_NAME[source.layout.dtype.name])
    executable, dispatcher = _mover(spec, bool(destination))
    if (result := dispatcher.plan_and_run(executable, [source, *destination])) is None:
        raise FusecError("an array on a GPU that is assigned to may not overlap itself")
    return result
