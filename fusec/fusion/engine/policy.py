"""The profitability of fusion: decisions that affect only speed, never correctness."""

from typing import NamedTuple, Self

from fusec.costs import NEGLIGIBLE, CostModel, operations_of, power_of_two
from fusec.dialects.errors import FusecError
from fusec.dialects.function import Sizes, estimate
from fusec.dialects.graph.accumulations import MultiTensorReduction, ScatterAdd
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Concat, beneath_views
from fusec.dialects.graph.reductions import Max, Min
from fusec.dialects.graph.scatters import AssignAt
from fusec.dialects.graph.sources import Data
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, exact_quotient, names, product, substitute
from fusec.dialects.target import L1, MEMORY
from fusec.fusion.engine.nests import Axis, Nest
from fusec.fusion.engine.stages import Dependency, Link, Stage

MAX_NEST_OPS = 400
MAX_NEST_STAGES = 64
MAX_SERIAL_STAGES = 12
"""The most stages with no shared axis in a nest, where each is a loop of its own to compile."""
MAX_SERIAL_READERS = 3
MAX_FUSED_PIECES = 16


class Demand(NamedTuple):
    """How a value is read."""

    readers: int = 0
    """The number of places that read the value, counted through any views."""
    shifted: bool = False
    """If true, some read the value through a view, and so at indices of their own."""
    is_broadcast: bool = False
    """If true, each element is read many times, as by a broadcast."""


def fewest_shared_rows(costs: CostModel) -> int:
    """Returns the rows that give each core a task, if a task has all of a product's columns."""
    return power_of_two(costs.rows_to_amortize(costs.shared_level) * costs.target.cores)


def _live_accumulators(stages: list[Stage]) -> int:
    awaited = {dependency.before for stage in stages for dependency in stage.dependencies}
    return sum(bool(stage.reduced) and stage not in awaited for stage in stages)


def _cost_per_element(stages: list[Stage], main: Stage) -> int:
    """Returns the stages' operations per iteration of the main one. A wide one counts twice."""
    ops = {op for x in stages for op in (x.op, *x.backward_slice) if isinstance(op, GraphOp)}
    computing = (op for op in ops if op.results)  # An assignment has no type of its own.
    work = sum(estimate(operations_of(op)) * max(op.spec.dtype.bits // 32, 1) for op in computing)
    return max(work // max(estimate(main.size), 1), 1)


def _scatters(stage: Stage) -> bool:
    return isinstance(stage.op, ScatterAdd | AssignAt) and stage.scanned is not None


def _reduces_columns(axis: Axis) -> bool:
    """Returns whether one stage reduces along the columns of another's contraction."""
    loops = axis.items()
    return any(name == s.columns for s, name in loops) and any(
        name in s.reduced for s, name in loops
    )


def _run_across(stages: list[Stage], outer: list[Axis]) -> bool:
    """Returns whether the largest stages have different shared loops innermost, and share not all.

    The unshared loops fill a tile, which leaves no room to transpose in it.
    """
    most = max(estimate(stage.size) for stage in stages)
    large = [x for x in stages if estimate(x.size) == most and len(x.extents) > len(outer)]
    return sum(any(axis[x] == list(x.extents)[-1] for x in large) for axis in outer) > 1


def _overwrites(nest: Nest, reader: Nest) -> bool:
    """Returns whether a nest assigns to a tensor that another reads."""
    return any(
        link.later is stage.write and link.before in reader.stages and not link.is_strict
        for stage in nest.stages
        for link in stage.dependencies
    )


class Policy:
    """Fuses where that saves time, by the costs of the target."""

    name = "profit"

    def __init__(self, sizes: Sizes, costs: CostModel, has_locals: bool = False) -> None:
        self.sizes = sizes
        self.costs = costs
        is_gpu = self.costs.target.is_gpu
        self.keeps_rows = not is_gpu
        """If true, a nest keeps rows in locals. A GPU's threads have them in registers as it is."""
        self.most_streams = MAX_NEST_OPS if is_gpu else costs.streams
        self.load_cost = costs.balance(costs.private_level)
        """The cost, in operations, of loading an element that was used a moment ago."""
        # A GPU is planned once, and most of what it keeps stays within a multiprocessor.
        level = costs.private_level if has_locals or is_gpu else costs.shared_level
        self.reload_cost = costs.balance(level)
        """The cost of loading an element that an earlier loop has used."""
        self.keeping_cost: float = costs.round_trip(level)
        """The cost of storing an element and loading it in a later loop."""
        if has_locals:  # A local's lines are in the nearest cache already, so none is fetched.
            self.keeping_cost = costs.operations_per_store + self.load_cost

    def within_a_nest(self) -> Self:
        """Returns the policy for values that would be kept in a local, and not in memory."""
        return type(self)(self.sizes, self.costs, has_locals=self.keeps_rows)

    def recomputes(self, cost: int, streams: int, size: Index, demand: Demand) -> bool:
        """Returns whether computing a value wherever it is read is quicker than keeping it.

        `cost` is that of one element, with a load from each of `streams` tensors at `load_cost`.
        """
        if demand.is_broadcast and size != 1:
            return cost <= self.load_cost + 1  # One operation can be issued beside a load.
        if demand.readers <= 1:
            return True
        if not demand.shifted:
            # Readers in one loop share a copy, so what is at stake is a copy in a later loop.
            return cost + streams * (self.reload_cost - self.load_cost) <= self.keeping_cost
        # Each reader has a copy. Their loads hit the nearest cache, beside the arithmetic.
        costs = self.costs
        each = max(cost - streams * self.load_cost, streams * costs.balance(L1))
        extra = (demand.readers - 1) * (each - costs.balance(L1))  # A kept one is loaded too.
        return self.is_quicker_than_keeping(extra, size)

    def is_quicker_than_keeping(self, extra: int, size: Index) -> bool:
        """Returns whether `extra` operations for each element beat passing a tensor in memory."""
        costs = self.costs
        return extra <= costs.round_trip(costs.shared_level) or (
            extra <= costs.round_trip(MEMORY)
            and self.sizes.at_least(size, costs.elements_within(costs.shared_level))
        )

    def why_crowded(self, link: Link, readers: int, outer: list[Axis]) -> str | None:
        """Returns why a link with many producers or readers should not be fused, or None.

        `readers` is the number of loops that read the linked tensor.
        """
        op = link.before.op
        writes_pieces = link.earlier is link.before.write
        if (
            isinstance(op, MultiTensorReduction)
            and len(op.operands) > 1
            and isinstance(link, Dependency)
        ):
            return "it reduces many tensors, so it must be finished first"
        if writes_pieces and isinstance(op, Concat) and len(op.operands) > MAX_FUSED_PIECES:
            return "it has too many pieces"
        # The extremes of a whole tensor take one partial result for each task, and none by row.
        is_range = isinstance(after := link.after.op, Min | Max) and after.spec.size == 1
        if readers > 1 and not is_range and any(_reduces_columns(axis) for axis in outer):
            return "it is stored in any case, and its rows are best reduced when they are whole"
        if not outer and link.after.extents and readers > MAX_SERIAL_READERS:
            return "many loops read it, so it must be finished first"
        return None

    def why_unprofitable(self, first: Nest, second: Nest, outer: list[Axis]) -> str | None:
        """Returns why two nests that may share the `outer` axes should stay apart, or None."""
        costs, stages = self.costs, len(first.stages) + len(second.stages)
        if first.op_count + second.op_count > MAX_NEST_OPS or stages > MAX_NEST_STAGES:
            return "the kernel would be too large to compile quickly"
        # An accumulator has a register for a block of terms, and one for its wide value. A GPU's
        # register holds one element, and each thread works on four at a time.
        each = 2 * (4 if costs.target.is_gpu else 1)
        if each * _live_accumulators([*first.stages, *second.stages]) > costs.target.registers:
            return "there would be more accumulators than registers"
        if costs.target.is_gpu and any(map(_scatters, (*first.stages, *second.stages))):
            return "a scatter is shared among threads by its positions, so it runs by itself"
        if contractions := [stage for stage in (*first.stages, *second.stages) if stage.columns]:
            reasons = (
                self._why_contraction_is_unprofitable(stage, outer) for stage in contractions
            )
            return next(filter(None, reasons), None)
        if not costs.target.is_gpu and _run_across([*first.stages, *second.stages], outer):
            return "they run along different axes, and a tile would be too narrow for both"
        small, large = sorted((first, second), key=lambda nest: estimate(nest.main.size))
        if len(outer) == len(large.outer) and (outer or large.main.size == 1):
            return None
        main = large.main
        kept = [axis[main] for axis in outer]
        is_negligible = estimate(small.main.size) * NEGLIGIBLE <= estimate(main.size)
        if small.main.op is main.op and not costs.target.is_gpu:
            is_negligible = False  # The pieces of a concatenation fill the same cache lines.
        # A whole sum has no loop that it must keep, but a table along one should not take the rest.
        needed = large.unreduced_loops() or {axis[main] for axis in large.outer if outer}
        # What is saved of each row before it is overwritten is best read by the thread that has it.
        is_own_row = bool(kept) and list(main.extents)[-1] not in kept and _overwrites(large, small)
        if is_negligible and not needed <= set(kept) and not is_own_row:
            return "each element is read all over the next kernel, so it must be finished first"
        if is_negligible and self.takes_epilogue(large, small):
            return None
        rows = product(main.extents[name] for name in kept)
        row = exact_quotient(main.size, rows)
        assert row is not None
        if not outer:
            looping = sum(bool(stage.extents) for stage in (*first.stages, *second.stages))
            if looping <= MAX_SERIAL_STAGES and self.sizes.at_most(row, costs.serial_elements):
                return None
            return "its reader needs elements from all over it, so it must be finished first"
        cost = _cost_per_element([*first.stages, *second.stages], main)
        if list(main.extents)[-1] in kept:
            if not self.sizes.at_most(row, costs.tallest_column):
                return "it spans columns too tall to stay in cache, so it must be finished first"
            is_wide = costs.target.is_gpu or self.sizes.at_least(rows, 2 * costs.shortest_run)
            if is_wide or not self._is_worth_sharing(main.size, cost):
                return None
            return "there are too few columns to share among threads"
        if self._is_one_band(main, kept, cost):
            return "there are too few columns to share among threads"
        # A row may have one core, or cluster, if it stays in cache or is too short to share.
        longest = max(costs.cached_elements * costs.target.cluster, costs.serial_elements)
        is_short = self.sizes.at_most(row, longest)
        if is_short or self.sizes.at_least(rows, costs.fewest_tasks):
            return None
        return "there are too few rows to share among threads"

    def _is_one_band(self, main: Stage, kept: list[str], cost: int) -> bool:
        """Returns whether the shared loops make one task of much work, as they cut only short runs.

        The groups of a single channels-last image do. An unknown batch counts as one if reading
        the data again would be negligible beside `cost`, the operations for each element.
        """
        costs, loops = self.costs, list(main.extents)
        first = next(place for place, name in enumerate(loops) if name not in kept)
        band = next((place for place in range(first, len(loops)) if loops[place] in kept), None)
        if band is None or costs.target.is_gpu:
            return False
        batch, width = (
            product(main.extents[x] for x in run) for run in (loops[:first], loops[band:])
        )
        if self.sizes.at_least(width, 2 * costs.shortest_run):
            return False
        is_unknown = self.sizes.hinted(batch) is None
        if is_unknown and cost >= NEGLIGIBLE * costs.balance(MEMORY):
            batch = substitute(batch, dict.fromkeys(names(batch), 1))
        size = product(main.extents[name] for name in loops[first:])
        return not self.sizes.at_least(batch, 2) and self._is_worth_sharing(size, cost)

    def _is_worth_sharing(self, size: Index, cost: int) -> bool:
        """Returns whether threads would save this many elements more than a few launches cost."""
        most = min(self.costs.cached_elements, self.costs.task_operations // cost)
        return self.sizes.at_least(size, most + 1)

    def _why_contraction_is_unprofitable(self, stage: Stage, outer: list[Axis]) -> str | None:
        """Returns why a contraction should not share the `outer` axes, or None.

        It takes any epilogue, and shares whole rows if each task can afford all its columns.
        """
        op, unshared = stage.op, stage.extents.keys() - stage.reduced - {a[stage] for a in outer}
        assert isinstance(op, Contract)
        operands = [beneath_views(x).owner for x in op.operands]
        neighbours = {each.op for axis in outer for each in axis}
        if any(axis[stage] in stage.reduced for axis in outer):
            is_packed_here = operands[1] in neighbours
            return "a contraction's second operand is packed first" if is_packed_here else None
        if not unshared:
            return None
        has_pieces = any(isinstance(each.op, Concat) for axis in outer for each in axis)
        if unshared != {stage.columns} or has_pieces:
            return "a contraction is tiled by rows, which its neighbour does not share"
        if isinstance(operands[0], Copy) and operands[0] in neighbours:
            return "the copy of a contraction's operand has tiles of its own"
        if len(op.row_axes) + 1 < len(op.long_axes):
            return None  # Each matrix of a batch has its own second operand, as in attention.
        if op.blocked == "streamed":
            return None  # Threads can share its sweep.
        fewest_rows = fewest_shared_rows(self.costs)
        is_cheap = op.blocked is not None or self._is_cheap_to_reread(op)
        if is_cheap and self.sizes.at_least(op.size_along(op.row_axes), fewest_rows):
            return None
        return "every few rows would read the whole of a contraction's other operand"

    def _is_cheap_to_reread(self, op: Contract) -> bool:
        """Returns whether reading the second operand for each task costs less than fusion saves.

        Weights are read for nothing if they stay in the core's cache.
        """
        costs, sizes, source = self.costs, self.sizes, beneath_views(op.operands[1]).owner
        terms, columns = op.size_along(op.reduced_axes), op.size_along(op.long_axes[-1:])
        room = costs.capacity(costs.private_level) // op.spec.dtype.numpy.itemsize
        if isinstance(source, Data):
            # A task's rows of the middle stay there too.
            longest = room // costs.rows_to_amortize(costs.shared_level)
            return sizes.at_most(terms * columns, room) and sizes.at_most(terms + columns, longest)
        # Each element that is not stored saves a round trip. For each, a task reads one side of
        # the operand, in a negligible share of the time that it takes to multiply it.
        # One that has no packed copy is packed by each task, which takes several times as long.
        is_one_panel = op.lanes is None or sizes.at_most(columns, op.lanes)
        share = NEGLIGIBLE if is_one_panel or isinstance(source, Copy) else 2
        side = power_of_two(share * costs.round_trip(costs.shared_level))
        return sizes.at_most(terms, side) or sizes.at_most(columns, side)

    def takes_epilogue(self, nest: Nest, epilogue: Nest) -> bool:
        """Returns whether a little work on a nest's reductions joins it, however few rows remain.

        It saves a launch, and a GPU's schedule can split a single loop nest's reduction again. Work
        that needs other nests' reductions too would make this nest wait for those.
        """
        if not self.costs.target.is_gpu or len(nest.outer) != len(nest.main.extents):
            return False
        needed = {d.before for stage in epilogue.stages for d in stage.dependencies}
        return not any(stage.reduced for stage in needed.difference(nest.stages, epilogue.stages))

    def shares_launch(self) -> bool:
        """Returns whether small or independent nests should join another's kernel."""
        return True


class FuseEverything(Policy):
    """Fuses whatever is legal. It is for testing that legality alone keeps results right."""

    name = "all"

    def recomputes(self, cost: int, streams: int, size: Index, demand: Demand) -> bool:
        return True

    def why_crowded(self, link: Link, readers: int, outer: list[Axis]) -> str | None:
        return None

    def why_unprofitable(self, first: Nest, second: Nest, outer: list[Axis]) -> str | None:
        return None


class FuseNothing(Policy):
    """Fuses nothing, which leaves one kernel for each op that computes anything."""

    name = "none"

    def recomputes(self, cost: int, streams: int, size: Index, demand: Demand) -> bool:
        return False

    def is_quicker_than_keeping(self, extra: int, size: Index) -> bool:
        return False

    def why_unprofitable(self, first: Nest, second: Nest, outer: list[Axis]) -> str | None:
        return "fusion is switched off"

    def shares_launch(self) -> bool:
        return False


ON_A_GPU = "profit-on-gpu"
"""The name of `profit` with a GPU's costs, whatever the module's target."""
POLICIES = {each.name: each for each in (Policy, FuseEverything, FuseNothing)} | {ON_A_GPU: Policy}


def check_policy(name: str) -> None:
    if name not in POLICIES:
        raise FusecError(f"unknown fusion policy '{name}' (there are: {', '.join(POLICIES)})")
