"""Finds the plan for a call on a GPU, or makes one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from fusec.dialects import dtypes
from fusec.dialects.errors import FusecError
from fusec.dialects.function import set_immediate_arguments
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.tensors import Spec, tensor_type
from fusec.fusion.engine.policy import Policy
from fusec.lowering.buffers import plan_buffers
from fusec.pipelines import LowerToCuda
from fusec.programs.dispatch import MAX_PLANS
from fusec.programs.executable import Executable, Source
from fusec.programs.lower import lower
from fusec.runtime.cuda import devices, host
from fusec.runtime.cuda.arrays import DeviceArray, Layout, describe, libraries
from fusec.runtime.cuda.plan import InterpretedPlan, Plan, RecordedPlan
from fusec.runtime.cuda.program import CudaProgram, is_straight
from fusec.runtime.cuda.steps import ALIGNMENT
from fusec.targets.cuda.emitter import emit_kernel
from fusec.targets.cuda.schedule.block_shape import WIDEST_ACCESS

_ON_HOST = (np.ndarray, float, int)


@dataclass(frozen=True)
class ProgramBuilder:
    alignment: int
    immediates: tuple[int, ...]

    def __call__(self, source: Source, policy: str) -> CudaProgram:
        set_immediate_arguments(function := source(), self.immediates)
        kernels = lower(function, policy, LowerToCuda(policy, self.alignment))
        if is_straight(function):
            plan_buffers(function, ALIGNMENT, clears_together=True)
        sources = {symbol: emit_kernel(kernel) for symbol, kernel in kernels.items()}
        return CudaProgram(function, kernels, sources)


def _staged(arguments: Sequence[Any]) -> tuple[list[DeviceArray], tuple[Any, ...]] | None:
    """Returns the arguments as device arrays and their plan's key, or None if one is unusable."""
    staged, layouts, low_bits = [], [], 0
    for value in arguments:
        if (kind := type(value)) is not DeviceArray:
            if kind in libraries:
                try:
                    value = libraries[kind].describe(value)
                except FusecError:
                    return None
            elif kind in _ON_HOST or isinstance(value, np.generic):
                value = host.stage(value)
            else:
                return None
        staged.append(value)
        layouts.append(layout := value.layout)
        low_bits |= value.address & layout.alignment_mask
    return staged, (*layouts, low_bits == 0)


def _run(plan: Plan, arguments: Sequence[DeviceArray]) -> Any:
    if plan.written and plan.overlaps(arguments):
        return None
    results = plan.run(arguments)
    return results[0] if len(results) == 1 else tuple(results)


class CudaDispatcher:
    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan] = {}

    def run(self, *arguments: Any) -> Any:
        if (found := _staged(arguments)) is None or (plan := self.plans.get(found[1])) is None:
            return None
        return _run(plan, found[0])

    def plan_and_run(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        found = _staged(arguments)
        assert found is not None
        if (plan := self.plans.get(key := found[1])) is None:
            *layouts, is_aligned = key
            if executable.needs_copies(layouts):
                return None
            if len(self.plans) >= MAX_PLANS:
                self.plans.clear()
            self.plans[key] = plan = _plan(executable, layouts, is_aligned)
        return _run(plan, found[0])  # Another thread may have cleared the plans by now.

    def run_on_copies(self, executable: Executable, arguments: Sequence[Any]) -> Any:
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


def _plan(executable: Executable, layouts: Sequence[Layout], is_aligned: bool) -> Plan:
    ordinals = sorted({layout.device for layout in layouts} - {host.HOST})
    if len(ordinals) > 1:
        cause = f"the arrays must be on one GPU, but are on {ordinals[0]} and {ordinals[1]}"
        raise FusecError(cause, executable.function.location)
    ordinal = ordinals[0] if ordinals else devices.ordinal_of()
    immediates = tuple(
        position
        for position, layout in enumerate(layouts)
        if layout.library is None and not layout.shape and position not in executable.assigned
    )
    builder = ProgramBuilder(WIDEST_ACCESS if is_aligned else 1, immediates)
    program, sizes = executable.program_for(layouts, builder)
    kind = RecordedPlan if program.is_straight else InterpretedPlan
    return kind(program, sizes, layouts, ordinal)


@lru_cache(MAX_PLANS)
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
