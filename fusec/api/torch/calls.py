"""Calls a part's function on torch's tensors, where they lie."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from xdsl.dialects.func import FuncOp

from fusec._private.torch import extension_path
from fusec.api.compiled import CompiledFunction, as_tuple
from fusec.api.torch.freezing import Weight
from fusec.api.torch.memory import foreign_result
from fusec.dialects.dtypes import Array
from fusec.dialects.function import return_op, set_argument_strides
from fusec.dialects.graph.builder import GraphBuilder
from fusec.dialects.graph.parameters import parameter, parameters_in
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.frontends.torch.parts import Part, Result
from fusec.frontends.torch.values import DTYPES, TORCH_DTYPES, example, memory_order, value_of
from fusec.fusion.engine.policy import Policy
from fusec.programs.cpu import compile_for_cpu
from fusec.programs.cpu_dispatch import CpuDispatcher
from fusec.programs.executable import Executable
from fusec.runtime.cpu.external_pool import find_openmp
from fusec.runtime.cpu.plan import Foreign
from fusec.runtime.cpu.tensors import CPU, kind_of
from fusec.runtime.cpu.threads import thread_count
from fusec.runtime.matching import Convention

_openmp = cache(lambda: find_openmp(extension_path()))
_CONVENTION = Convention(lambda _, dtype: kind_of(dtype, CPU), counts_bytes=False)


def layout_of(tensor: torch.Tensor) -> Array:
    """Returns an array with the tensor's type, shape and strides, which must never be read."""
    dtype = DTYPES[tensor.dtype].numpy
    strides = [example(stride) * dtype.itemsize for stride in tensor.stride()]
    words = np.empty(1, f"u{dtype.itemsize}")
    return np.lib.stride_tricks.as_strided(words, [*map(example, tensor.shape)], strides).view(
        dtype
    )


def _count_threads() -> int:
    """Returns the number of threads without OpenMP: all of fusec's pool, unless torch has one."""
    return thread_count() if torch.get_num_threads() > 1 else 1


class Call:
    """A part's compiled function, which equal parts share."""

    run: Callable[..., Sequence[Any]]
    places: Sequence[str] = ()
    """The `place_name` of each node of the part that the function was made from."""
    unfrozen: "Call | None" = None
    """The call that this one was made from, by freezing some arguments."""


class CpuCall(Call):
    def __init__(self, executable: Executable, results: Sequence[Result]) -> None:
        self.executable, self.results, function = executable, results, executable.function
        made = [
            foreign_result(result, spec_of(value).dtype)
            for value, result in zip(return_op(function).operands, results, strict=True)
        ]
        count = torch.get_num_threads if _openmp() else _count_threads
        foreign = Foreign(_CONVENTION, torch.Tensor.data_ptr, made, count, _openmp())
        self.dispatcher = CpuDispatcher(foreign)
        self.run = self.dispatcher.runner_with(self._plan_and_run)
        """The function that a graph calls, with no Python on its way to a known plan."""

    def compile_ahead(self, layouts: Sequence[Array]) -> None:
        if not self.executable.needs_copies(layouts):
            self.executable.program_for(layouts, compile_for_cpu)

    def _plan_and_run(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        specs, layouts, results = self.executable.specs, [*map(layout_of, tensors)], None
        if all(x.dtype == spec.dtype.numpy for x, spec in zip(layouts, specs, strict=True)):
            results = self.dispatcher.plan_and_run(self.executable, tensors, layouts)
        return self._run_on_copies(tensors) if results is None else results

    def _run_on_copies(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Runs the part on copies of its arguments.

        That is for a destination that shares memory, or an operand of another type than torch
        traced.
        """
        assigned, specs = self.executable.assigned, self.executable.specs
        copies = [
            x.to(TORCH_DTYPES[spec.dtype], copy=position in assigned)
            for position, (x, spec) in enumerate(zip(tensors, specs, strict=True))
        ]
        results: Sequence[torch.Tensor] = self.run(*copies)
        for position in assigned:
            tensors[position].data.copy_(copies[position])
        return results


def frozen_executable(function: FuncOp, part: Part, weights: Mapping[int, Weight]) -> Executable:
    """Returns a part's function, with weights in place of the arguments at their positions.

    The function may be that of an equal part, whose symbols have other names. Its prepared weights
    are named by their order, so equal layers share a lowered function.
    """
    function = function.clone()
    block, specs = function.body.block, [*map(spec_of, function.args)]
    builder = GraphBuilder(partial(block.insert_op_before, existing_op=next(iter(block.ops))))
    for argument, weight in [(block.args[n], weight) for n, weight in weights.items()]:
        frozen = parameter(builder, weight.name, weight.array, weight.origin)
        argument.replace_all_uses_with(frozen.value)
        block.erase_arg(argument)
    function.update_function_type()
    # Packing would otherwise copy a channels-last image, which it takes to be row-major.
    orders = [*(memory_order(value_of(x)) for x in part.inputs), *[(0,)] * len(part.symbols)]
    strides = [dense_strides(x.shape, order) for x, order in zip(specs, orders, strict=True)]
    set_argument_strides(function, [x for n, x in enumerate(strides) if n not in weights])
    executable, names = Executable(function, Policy.name), dict[str, str]()
    for op in parameters_in(executable.weights.prepared):
        array, origin = op.array, op.origin
        op.key = names.setdefault(op.key, f"weight{len(names)}")
        op.rebind(array, origin)
    return executable


class CudaCall(Call):
    def __init__(self, function: FuncOp) -> None:
        self.compiled = CompiledFunction(function, Policy.name, "cuda")
        self.run = self._run

    def _run(self, *tensors: torch.Tensor) -> Sequence[Any]:
        if not torch.is_grad_enabled():  # Entering no_grad takes as long as a small call.
            return as_tuple(self.compiled(*tensors))
        with torch.no_grad():
            return self._run(*tensors)
