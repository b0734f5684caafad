"""Calls a part's function on torch's tensors, where they lie."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from xdsl.dialects.func import FuncOp

from fusec.api.compiled import CompiledFunction, as_tuple
from fusec.dialects.dtypes import Array
from fusec.dialects.function import return_op
from fusec.dialects.index import Indices, evaluate
from fusec.dialects.tensors import Spec, spec_of
from fusec.frontends.torch.memory import allocator
from fusec.frontends.torch.values import DTYPES, TORCH_DTYPES, example
from fusec.fusion.engine.policy import Policy
from fusec.runtime import interruptible
from fusec.runtime.dispatch import MAX_PLANS
from fusec.runtime.executable import Executable
from fusec.runtime.external_pool import GuestPlan, find_openmp
from fusec.runtime.program import CpuProgram

_openmp = cache(lambda: find_openmp(torch._C.__file__))
_address = torch.Tensor.data_ptr


def layout_of(tensor: torch.Tensor) -> Array:
    """An array with the tensor's type, shape and strides, which must never be read."""
    dtype = DTYPES[tensor.dtype].numpy
    strides = [example(stride) * dtype.itemsize for stride in tensor.stride()]
    words = np.empty(1, f"u{dtype.itemsize}")
    return np.lib.stride_tricks.as_strided(words, [*map(example, tensor.shape)], strides).view(
        dtype
    )


class Result(NamedTuple):
    strides: Indices
    is_the_callers: bool


def _allocator(spec: Spec, result: Result, sizes: dict[str, int]) -> Callable[[], torch.Tensor]:
    shape, steps = (tuple(evaluate(x, sizes) for x in xs) for xs in (spec.shape, result.strides))
    return allocator(shape, spec.dtype, steps, result.is_the_callers)


class CpuCall:
    def __init__(self, function: FuncOp, results: Sequence[Result]) -> None:
        self.executable = Executable(function, Policy.name)
        self.results = [*zip(map(spec_of, return_op(function).operands), results, strict=True)]
        self.plans: dict[object, tuple[GuestPlan, list[Callable[[], torch.Tensor]]]] = {}

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        key = torch.get_num_threads(), *[(x.shape, x.stride(), x.dtype) for x in tensors]
        if (known := self.plans.get(key) or self._plan(key, tensors)) is not None:
            plan, allocators = known
            results = [new() for new in allocators]
            if plan.run(*map(_address, tensors), *map(_address, results)):
                return results
        return self._run_on_copies(tensors)

    def compile_ahead(self, layouts: Sequence[Array]) -> None:
        """LLVM then works on this part while the next ones are lowered."""
        if not self.executable.needs_copies(layouts):
            self.executable.program_for(layouts, CpuProgram)

    def _plan(self, key: object, tensors: Sequence[torch.Tensor]) -> Any:
        specs, layouts = self.executable.specs, [*map(layout_of, tensors)]
        is_as_traced = all(x.dtype == s.dtype.numpy for x, s in zip(layouts, specs, strict=True))
        if not is_as_traced or self.executable.needs_copies(layouts):
            return None
        program, sizes = interruptible.program_for(self.executable, layouts)
        if len(self.plans) >= MAX_PLANS:
            self.plans.clear()
        plan = GuestPlan(program, sizes, layouts, torch.get_num_threads(), _openmp())
        self.plans[key] = known = plan, [_allocator(*each, sizes) for each in self.results]
        return known

    def _run_on_copies(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """For a destination that shares memory, or an op that gave another type than it traced."""
        assigned, specs = self.executable.assigned, self.executable.specs
        copies = [
            x.to(TORCH_DTYPES[spec.dtype], copy=position in assigned)
            for position, (x, spec) in enumerate(zip(tensors, specs, strict=True))
        ]
        results = self(*copies)
        for position in assigned:
            tensors[position].data.copy_(copies[position])
        return results


class CudaCall:
    def __init__(self, function: FuncOp) -> None:
        self.compiled = CompiledFunction(function, Policy.name, "cuda")

    def __call__(self, *tensors: torch.Tensor) -> Sequence[Any]:
        with torch.no_grad():
            return as_tuple(self.compiled(*tensors))
