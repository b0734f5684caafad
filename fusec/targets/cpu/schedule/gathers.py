"""Prefetches the rows that a gather will read, which no hardware prefetcher can foresee.

    for i:
        for j:  y[i, j] = table[positions[i], j];  prefetch table[positions[i + ahead], j]

The later position may belong to the next tile, so its load is bounded by the size of its tensor.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.passes import ModulePass

from fusec.costs import costs_of
from fusec.dialects import host, loop
from fusec.dialects.function import Sizes, argument_strides, estimate
from fusec.dialects.index import Index, coefficient, names, product, substitute, variable
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.lowering.calls import (
    bound_names,
    calls_by_kernel,
    function_of,
    replace_calls,
    size_arguments,
    substitute_all,
)
from fusec.lowering.loop_nests import backward_slice
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.contraction import contractions_in


def _limits(call: host.Call) -> dict[str, Index]:
    """Returns, for each operand, a number of elements from its start that can all be read."""
    strides = argument_strides(function_of(call))

    def readable(tensor: SSAValue) -> Index:
        spec = spec_of(tensor)
        is_dense = strides.get(tensor) == dense_strides(spec.shape)
        return spec.size if is_dense or isinstance(tensor.owner, host.Alloc) else 0

    return {f"limit.{number}": readable(x) for number, x in enumerate(call.operands)}


def _is_far(buffer: SSAValue, calls: Sequence[host.Call]) -> bool:
    """Returns whether the buffer is a table that outgrows a core's own cache."""
    if not isinstance(buffer, BlockArgument):
        return False
    costs, sizes = costs_of(buffer), Sizes(function_of(calls[0]))
    least = costs.target.cache_bytes[costs.private_level]
    return any(sizes.at_least(spec_of(x.operands[buffer.index]).nbytes, least) for x in calls)


def _prefetch_rows(
    nest: loop.Nest, load: loop.Load, suffix: str, typical: Mapping[str, Index]
) -> bool:
    """Adds a prefetch for a load of whole rows, and returns whether it could.

    `typical` gives the values of names by which the length of a row is judged.
    """
    costs, loops, vector = costs_of(nest), list(nest.extents), str(nest.vector)
    lets = (op for op in nest.body.ops if isinstance(op, loop.Let))
    probe, used = backward_slice(nest, [op for op in lets if op.var.text in names(load.at)])
    accesses = [op for op in probe.body.ops if isinstance(op, loop.Access)]
    rows = [name for name in loops[: loops.index(vector)] if name in used]
    if vector in used or not rows or len(accesses) != 1:
        return False
    (position,) = accesses
    step = coefficient(position.at, rows[-1])
    if (
        not isinstance(position, loop.Load)
        or step is None
        or not isinstance(position.buffer, BlockArgument)
    ):
        return False
    inside = product(nest.extents[name] for name in loops[loops.index(rows[-1]) + 1 :])
    nbytes = (
        max(estimate(substitute(inside, typical)), 1) * loop.element_of(load.buffer).numpy.itemsize
    )
    position.at += step * -(-costs.prefetch_bytes // nbytes)
    position.when += (position.at, variable(f"limit.{position.buffer.index}") - 1 - position.at)
    renamed = {name: variable(f"{name}.{suffix}") for name in probe.gathered}
    substitute_all(probe, renamed)
    nest.body.add_ops([probe.body.detach_op(op) for op in list(probe.body.ops)])
    nest.body.add_op(loop.Prefetch.make([load.buffer], at=substitute(load.at, renamed)))
    return True


def _prefetch_gathers(kernel: loop.Kernel, calls: Sequence[host.Call]) -> bool:
    """Prefetches for each nest's first load from each table, and returns whether any needed it."""
    added = []
    typical: dict[str, Index] = dict.fromkeys(bound_names(kernel), 0)
    typical |= Sizes(function_of(calls[0])).hints
    for nest in (each for each in kernel.nests() if each.transposed is None):
        loads = {
            op.buffer: op
            for op in reversed(list(nest.body.ops))
            if isinstance(op, loop.Load) and not nest.gathered.isdisjoint(names(op.at))
            if nest.vector is not None and coefficient(op.at, nest.vector.text) == 1
        }
        for number, load in enumerate(loads.values()):
            added.append(
                _is_far(load.buffer, calls)
                and _prefetch_rows(nest, load, f"later{number}", typical)
            )
    return any(added)


@dataclass(frozen=True)
class CpuPrefetchGathers(ModulePass):
    """Has tiled kernels prefetch the rows that they gather from tables beyond a core's cache."""

    name = "cpu-prefetch-gathers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op)
        for kernel, calls in calls_by_kernel(op).items():
            gathers = kernel.is_tiled and any(nest.gathered for nest in kernel.nests())
            if gathers and not contractions_in(kernel) and _prefetch_gathers(kernel, calls):
                arguments = [(x.operands, size_arguments(kernel, x) | _limits(x)) for x in calls]
                replace_calls(kernel, calls, arguments)
