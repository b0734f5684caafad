"""Emits a tile of dot products, for operands that are both contiguous along their terms.

    for each vector of terms:       acc[row, column][:] += a[row, terms] * b[column, terms]
    for each row:                   result[row, :] = the sums of the lanes of acc[row, :]

Nothing is packed or padded, so a few rows read the other operand at the speed of memory.
"""

from collections.abc import Callable, Iterator, Sequence

from xdsl.ir import SSAValue

from fusec.costs import CostModel
from fusec.dialects import loop, reducers
from fusec.dialects.dots import DOTS
from fusec.dialects.dtypes import DType
from fusec.dialects.index import Index, variable
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.dialects.target import target_of
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.lanes import reduce_lanes, shuffle
from fusec.lowering.register import Register
from fusec.targets.cpu.schedule.blocks import Blocks
from fusec.targets.cpu.schedule.channelwise import evaluated
from fusec.targets.cpu.schedule.transposing import MEMBER

MOST_RUNS = 4
"""The most runs of memory that a processor's prefetcher keeps up with at full speed."""
DOT_COLUMNS = MOST_RUNS
Position = dict[str, Index]
Runs = tuple[SSAValue, Sequence[Position]]
"""An operand, and the position of each of a tile's rows or columns."""


def can_take_dots(costs: CostModel, dtype: DType) -> bool:
    return dtype.is_float and costs.target.lanes(dtype.bits) >= DOT_COLUMNS


def dot_rows(costs: CostModel) -> int:
    """Returns as many rows as leave a register for each of them, and one for a column."""
    return max((costs.target.registers - 1) // (DOT_COLUMNS + 1), 1)


def multiply_add(a: Scalar, b: Scalar, so_far: Scalar, has_fma: bool) -> Scalar:
    return a.fma(b, so_far) if has_fma else a * b + so_far


def _merged(x: Scalar, y: Scalar, unit: int) -> Scalar:
    """Adds the halves of every four lanes, and interleaves the sums of x and y in `unit`s."""
    places = (divmod(lane % 4, unit) for lane in range(x.lanes))
    picks = [
        lane // 4 * 4 + place % 2 * x.lanes + place // 2 * unit + within
        for lane, (place, within) in enumerate(places)
    ]
    return shuffle(x, y, picks) + shuffle(x, y, (pick + 2 for pick in picks))


def _sums_of_lanes(vectors: Sequence[Scalar]) -> Scalar:
    """Returns the sum of each of up to four vectors, as the lanes of one."""
    a, b, c, d = (vectors[min(n, len(vectors) - 1)] for n in range(DOT_COLUMNS))
    merged = _merged(_merged(a, b, 1), _merged(c, d, 1), 2)
    return reduce_lanes(merged, reducers.ADD, DOT_COLUMNS)


def _vectors(
    scalars: ScalarBuilder, blocks: Blocks, lanes: int
) -> Iterator[tuple[ScalarBuilder, tuple[str, Index], Index | None]]:
    """Yields the body for whole vectors of terms, and then that for a partial one.

    Each comes with the loop and its first step, and the number of lanes in use.
    """
    scalars, name, start, stop = blocks.add_outer_terms(scalars)
    whole = start + (stop - start) // lanes * lanes
    steps = loop.For.make(var=variable(name), start=start, stop=whole, step=lanes)
    yield ScalarBuilder(scalars.insert(steps).body), (name, steps.var), None
    extent = blocks.inner.get(name, blocks.extent)
    if extent % lanes != 0 or (not blocks.inner and blocks.length % lanes):
        rest = scalars.insert(loop.If.make(when=(stop - whole - 1,)))
        yield ScalarBuilder(rest.body), (name, whole), stop - whole


def emit_dots(
    scalars: ScalarBuilder,
    blocks: Blocks,
    reduce: loop.Reduce,
    rows: Runs,
    columns: Runs,
    prefetch: Callable[[ScalarBuilder], None],
) -> list[Scalar]:
    """Emits a block's dot products, and returns a vector of them for each row."""
    target, dtype = target_of(reduce), Accumulator.of(reduce).dtype
    lanes, group = target.lanes(dtype.bits), DOTS[reduce.dot].group if reduce.dot else 1
    zero = scalars.constant(0, dtype, lanes)
    sums = [[Register(zero) for _ in columns[1]] for _ in rows[1]]

    for inside, (name, first), remaining in _vectors(scalars, blocks, lanes):
        if remaining is None:
            prefetch(inside)
        along = {name: first + loop.LANE // group, MEMBER: loop.LANE % group}
        shape = lanes * group, None if remaining is None else remaining * group
        left = [evaluated(inside, rows[0], each | along, *shape) for each in rows[1]]
        for column, position in enumerate(columns[1]):
            b = evaluated(inside, columns[0], position | along, *shape)
            for a, registers in zip(left, sums, strict=True):
                so_far = registers[column].get(inside)
                registers[column].set(
                    so_far.apply("loop.dot", a, b, kind=reduce.dot)
                    if reduce.dot
                    else multiply_add(a, b, so_far, target.has("fma"))
                )
    return [_sums_of_lanes([each.get(scalars) for each in registers]) for registers in sums]
