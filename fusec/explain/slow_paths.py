"""Finds where a kernel for the CPU falls back to a slow way of doing its work."""

from collections.abc import Mapping

from xdsl.ir import SSAValue

from fusec.dialects import loop
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.elementwise import Mul
from fusec.dialects.graph.movement import Broadcast
from fusec.dialects.graph.reductions import Sum
from fusec.dialects.index import Indices, product
from fusec.dialects.target import target_of
from fusec.dialects.tensors import spec_of
from fusec.explain.work import value_at
from fusec.lowering.math.expand import expand_math
from fusec.programs.sources import at_place, written_as
from fusec.targets.cpu.emitter.kernel import llvm_ir_of
from fusec.targets.cpu.schedule.vectorize import vectorize
from fusec.transforms import remarks


def _own_shape(value: SSAValue, rank: int) -> Indices:
    """Returns a factor's shape from before it was broadcast, with ones in front up to the rank."""
    while isinstance(value.owner, Broadcast):
        value = value.owner.operands[0]
    shape = spec_of(value).shape
    return (1,) * (rank - len(shape)) + shape


def products_as_sums(region: FusionRegion, sizes: Mapping[str, int]) -> list[str]:
    """Describes each product that reuses both of its operands, but has no micro-kernel.

    A matrix by a vector is not among them, since a plain sum reads that as fast as memory goes.
    """
    found = []
    for op in region.graph_ops:
        if not isinstance(op, Sum) or not isinstance(terms := op.operands[0].owner, Mul):
            continue
        domain = [value_at(size, sizes) for size in terms.spec.shape]
        summed = op.reduced_axes
        kept = [axis for axis in range(len(domain)) if axis not in summed]
        shapes = [_own_shape(x, len(domain)) for x in reversed(terms.operands)]
        rows, columns = (product(domain[n] for n in kept if x[n] == 1) for x in shapes)
        if 1 not in (rows, columns):
            shape = f"{rows} x {product(domain[axis] for axis in summed)} x {columns}"
            source = written_as(op)[0] + at_place(op)
            found.append(f"a product of {shape} is a plain sum, with no micro-kernel: {source}")
    return found


def _is_scalar_loop(nest: loop.Nest) -> bool:
    """Returns whether a nest that might have filled a vector has none."""
    count = product(nest.extents.values())
    is_short = isinstance(count, int) and count < target_of(nest).lanes()
    is_product = any(isinstance(op, loop.Reduce) and op.lanes for op in nest.body.ops)
    return nest.vector is None and not is_short and not is_product


def in_machine_code(kernel: loop.Kernel) -> list[str]:
    """Describes the slow paths of a tiled kernel, which it vectorises in place."""
    with remarks.collect() as collected:
        for nest in filter(_is_scalar_loop, kernel.nests()):
            cause = "" if nest.serial is None else ", as its steps may touch the same elements"
            remarks.record_slow_path(f"a loop takes one element at a time{cause}")
        vectorize(kernel)
        expand_math(kernel)
        llvm_ir_of(kernel, kernel.symbol)
    return collected.slow_paths
