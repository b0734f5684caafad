"""Orders a stage's loops as its tensors lie in memory, and lays its result out to match."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import permutations

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fusec.dialects.control import beneath_fences, host_ops, inner_blocks, is_boundary
from fusec.dialects.function import argument_strides, estimate
from fusec.dialects.graph.control import is_sized
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import Indices, coefficient, dot, names, product
from fusec.dialects.ranges import Extents
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.fusion.engine.stages import Access

Layouts = dict[SSAValue, Indices]
"""The strides, in elements, of each tensor that is in memory."""


def given_layouts(function: FuncOp) -> Layouts:
    """Those of the arguments, and of the constants and all that control flow gives: row-major."""
    layouts = argument_strides(function)
    for op in host_ops(function.body.block):
        if isinstance(op, Data) or is_boundary(op):
            for value in (*op.results, *(x for block in inner_blocks(op) for x in block.args)):
                if is_sized(value.type):
                    dense = dense_strides(spec_of(value).shape)
                    layouts[value] = layouts.get(beneath_fences(value), dense)
    return layouts


def memory_order(
    extents: Extents, accesses: Sequence[Access], layouts: Mapping[SSAValue, Indices]
) -> list[str]:
    """The loops, slowest first. Each access votes with its size, and the last is the write."""
    order = list(extents)
    if len(order) < 2:
        return order
    votes: Counter[tuple[str, str]] = Counter()
    for access in accesses:
        if access.index is None or access.tensor not in layouts:
            continue
        address = dot(access.index, layouts[access.tensor])
        steps = {name: abs(estimate(s)) for name in order if (s := coefficient(address, name))}
        weight = estimate(product(extents[name] for name in steps))
        # A strided store costs more than a strided load.
        weight += access is accesses[-1]
        for slow, fast in permutations(steps, 2):
            if steps[slow] > steps[fast]:
                votes[slow, fast] += weight
    for name in list(order):
        position = target = order.index(name)
        for earlier in reversed(range(position)):
            preference = votes[name, order[earlier]] - votes[order[earlier], name]
            if preference < 0:
                break
            if preference > 0:
                target = earlier
        order.insert(target, order.pop(position))
    return order


def layout_following(write: Access, order: Sequence[str]) -> Indices:
    """Dense strides that follow the loops. An axis with several goes by the fastest of them."""
    assert write.index is not None
    ranks: list[int] = []
    for at in write.index:
        positions = [position for position, name in enumerate(order) if name in names(at)]
        ranks.append(max(positions, default=ranks[-1] if ranks else -1))
    return dense_strides(
        spec_of(write.tensor).shape, sorted(range(len(ranks)), key=ranks.__getitem__)
    )
