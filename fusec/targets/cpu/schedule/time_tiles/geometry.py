"""Sizes the tiles, as expressions that the host works out for each call.

A *block* is `depth` steps. It takes two launches, whose tasks are the trapezoids and then the
triangles between them, along the first tiled axis. A task goes through its area in leaning *boxes*,
each of which takes all the block's steps while it is in cache:

    steps ^  \\ / / / /\\  /\\ / / / /\\  /
          |  /\\ / / /  \\/ /\\ / / /  \\/        no task waits for another of its launch
          | / /\\ / / / /\\/ /\\ / / / /\\
          +------------------------------>    position
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from fusec.costs import NEGLIGIBLE, CostModel
from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import (
    Index,
    ceildiv,
    coefficient,
    maximum,
    minimum,
    names,
    product,
    substitute,
)
from fusec.dialects.target import L1, MEMORY
from fusec.targets.cpu.schedule.time_tiles.skews import Skew
from fusec.targets.cpu.schedule.time_tiles.steps import Step

LONGEST_TASK = 1 << 28
"""The work of a task up to which Ctrl-C hardly waits for it: a few milliseconds."""
Define = Callable[[str, Index], Index]
"""A function that gives a size a name, which starts with the given stem."""


def _within(value: Index, least: Index, most: Index) -> Index:
    return maximum(minimum(value, most), least)


def _reaches(value: Index, limit: Index) -> Index:
    """Returns 1 if the value is at least the limit, and else 0."""
    return _within(value - limit + 1, 0, 1)


def _even_part(length: Index, most: Index) -> Index:
    """Returns the size of the equal parts into which a length is cut, so that none is too long."""
    return ceildiv(length, maximum(ceildiv(length, most), 1))


def _bytes_touched(op: loop.Access, line_bytes: int) -> Index:
    nest = op.parent_op()
    assert isinstance(nest, loop.Nest)
    loops = {name: extent for name, extent in nest.extents.items() if name in names(op.at)}
    stride = min((abs(estimate(coefficient(op.at, name) or 1)) for name in loops), default=1)
    itemsize = loop.element_of(op.buffer).numpy.itemsize
    return product(loops.values()) * min(stride * itemsize, line_bytes)


class Load:
    """What a typical step asks of the processor."""

    def __init__(self, step: Step, costs: CostModel) -> None:
        self.costs, middle = costs, {step.counter.text: step.count // 2}
        self.work = substitute(sum(stage.work for stage in step.stages), middle)
        touched: dict[SSAValue, Index] = {}
        for op, tensor in (each for stage in step.stages for each in stage.accesses()):
            nbytes = _bytes_touched(op, costs.target.line_bytes)
            touched[tensor] = max(touched.get(tensor, 0), nbytes, key=estimate)
        self.nbytes = substitute(sum(touched.values()), middle)
        stages = sum(bool(stage.kernel.grid) for stage in step.stages)
        self.least_work = stages * costs.operations_worth_a_nest
        """The least work of one step in a tile."""

    @property
    def cached_steps(self) -> int:
        """The steps beside which it is negligible to move a tile from memory and back.

        The cores share the bandwidth of memory, so each is taken to get half of its own.
        """
        moving = 4 * self.costs.transfer(estimate(self.nbytes), MEMORY)
        return max(round(NEGLIGIBLE * moving / self.costs.compute(max(estimate(self.work), 1))), 2)


def least_width(skew: Skew) -> int:
    """Returns the narrowest trapezoid: one that takes a single step."""
    return max(estimate(skew.spread(1)), 1)


def breadth(load: Load, skew: Skew) -> Index:
    """Returns what is at least 0 if each core can have a trapezoid, and a few can be deep."""
    return skew.length - maximum(load.costs.target.cores * least_width(skew), 4 * skew.spread(2))


def sharing_margin(load: Load, skew: Skew, tasks: int) -> Index:
    """Returns what is at least 0 if this many tasks each have enough work between two launches."""
    margin = minimum(load.work - tasks * load.least_work, skew.length - tasks * least_width(skew))
    if skew.slope == 0:
        return margin
    steps = skew.length // (tasks * skew.slope)
    most = load.costs.task_operations * tasks
    return minimum(margin, minimum(load.work, most) * minimum(steps, most) - most)


@dataclass
class Geometry:
    tasks: Index
    depth: Index
    sides: list[Index]
    """The size of a box along each tiled axis."""


def _task_count(load: Load, skew: Skew, deep: int, define: Define) -> Index:
    """Returns a power of two up to the cores, or a multiple of them, so that all have as many."""
    tasks: Index = 2
    count = 2
    while count < load.costs.target.cores:
        tasks += count * _reaches(sharing_margin(load, skew, 2 * count), 0)
        count *= 2
    # More tasks make more triangles, which read their elements from memory once more.
    wide = maximum(NEGLIGIBLE // 2 * skew.spread(deep), 1)
    most = minimum(skew.length // wide, load.work // (NEGLIGIBLE * load.least_work))
    return define("tasks", maximum(tasks, most // count * count))


def _fewest_rows(skew: Skew) -> int:
    """Returns the rows of a box beside which it is negligible to fetch those that it moves onto."""
    return max(NEGLIGIBLE * max(*skew.high.stages.values(), -(-skew.high.per_step // 2)), 1)


def _room(load: Load, skew: Skew) -> int:
    """Returns the bytes of a box of two axes. One that does not move needs no room to."""
    return load.costs.capacity(load.costs.private_level if skew.slope else L1)


def overflow(load: Load, skew: Skew) -> Index:
    """Returns what is at least 0 if whole rows are too long for a box, so need cutting too."""
    return 2 * _fewest_rows(skew) * load.nbytes - _room(load, skew) * skew.length


def _sides(load: Load, skews: Sequence[Skew], define: Define) -> list[Index]:
    """Returns a box that stays in the first-level cache if it can, and else in the core's own."""
    costs, first, rows = load.costs, skews[0], _fewest_rows(skews[0])
    points = product(skew.length for skew in skews)
    cell = define("cell", maximum(load.nbytes // points, 1))
    least = ceildiv(load.least_work * points, maximum(load.work, 1))
    if len(skews) == 1:
        near, far = (costs.capacity(level) // cell for level in (L1, costs.private_level))
        height = near + (1 - _reaches(near, rows)) * (far - near)
        return [define("height", maximum(maximum(height, least), 1))]
    cells = define("cells", maximum(_room(load, first) // cell, least))
    width = define("width", _even_part(skews[1].length, maximum(cells // rows, NEGLIGIBLE // 2)))
    return [define("height", maximum(cells // width, 1)), width]


def legal_depth(depth: Index, skews: Sequence[Skew], tasks: Index) -> Index:
    """Returns the depth, or less if a trapezoid would end sooner, or a box lap its ring."""
    for skew, room in zip(skews, (skews[0].length // tasks, skews[-1].length), strict=False):
        if skew.slope and (skew is skews[0] or skew.is_periodic):
            depth = minimum(depth, (room - skew.spread(1)) // skew.slope + 1)
    return maximum(depth, 1)


def choose_geometry(load: Load, skews: Sequence[Skew], define: Define) -> Geometry:
    first, deep = skews[0], load.cached_steps
    tasks = _task_count(load, first, deep, define)
    each = define("work", maximum(load.work // tasks, 1))
    leans = any(skew.slope for skew in skews)
    wanted = NEGLIGIBLE * load.costs.task_operations if leans else LONGEST_TASK
    depth = legal_depth(maximum(wanted // each, deep), skews, tasks)
    return Geometry(tasks, define("depth", depth), _sides(load, skews, define))
