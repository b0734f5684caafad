"""The cost model: times in nanoseconds, from instructions issued and bytes moved.

Times are those of one core. An *operation* is one addition or multiply-add on one element, and an
element has 32 bits unless a width is given.

Sizes are symbolic, so a choice cannot compare two times directly. The model instead solves for the
size at which they are equal, and the choice compares its size with that break-even point. Choices
affect speed and the order of sums, and never whether a program is correct.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

from xdsl.ir import Operation, SSAValue

from fusec.dialects.graph.accumulations import Accumulation
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.reductions import Reduction, Scan
from fusec.dialects.index import Index, product
from fusec.dialects.target import L1, MEMORY, Target, target_of

ELEMENT_BYTES = 4
PAGE_BYTES = 4096
NEGLIGIBLE = 8
"""An overhead is negligible beside work that takes this many times as long."""


def power_of_two(value: float) -> int:
    """Returns the nearest power of two, and at least 1. The rates are known no better than that."""
    return 1 << max(round(math.log2(value)), 0) if value > 0 else 1


def power_of_two_within(value: float) -> int:
    """Returns the largest power of two that does not exceed a capacity, and at least 1."""
    return 1 << max(int(value).bit_length() - 1, 0)


def operations_of(op: GraphOp) -> Index:
    """Returns the number of operations in an op's arithmetic. Moving data takes none."""
    if isinstance(op, Elementwise):
        return op.cost * op.spec.size
    if isinstance(op, Contract):
        return product(op.domain) // (op.group * (2 if op.upper else 1))
    if isinstance(op, MatMul):
        return op.spec.size * op.operand_specs[0].shape[-1]
    combines = isinstance(op, Reduction | Scan | Accumulation)
    return sum(spec.size for spec in op.operand_specs) if combines else 0


@dataclass(frozen=True)
class CostModel:
    """Estimates times on a target, and the sizes at which two ways of working take equally long."""

    target: Target

    # Times

    def cycles(self, count: float) -> float:
        """Returns the time that this many cycles take."""
        return count / self.target.gigahertz

    @property
    def launch(self) -> float:
        """The time that one more launch adds."""
        return self.target.launch_nanoseconds

    def compute(self, operations: float, bits: int = 32) -> float:
        """Returns the time that this many operations take."""
        return self.cycles(operations / self.target.lanes(bits) / self.target.arithmetic_units)

    def transfer(self, nbytes: float, level: int) -> float:
        """Returns the time to move bytes between the registers and a level of memory."""
        return self.cycles(nbytes / self.target.bandwidths[level])

    def operations_in(self, time: float) -> int:
        """Returns the number of operations that take this long."""
        return max(round(time / self.compute(1)), 1)

    def balance(self, level: int) -> int:
        """Returns the number of operations that take as long as moving an element from a level."""
        return self.operations_in(self.transfer(ELEMENT_BYTES, level))

    def round_trip(self, level: int) -> int:
        """Returns the operations that take as long as storing an element and loading it back.

        A store to a cache first fetches its line. One to memory is streamed, and does not.
        """
        return self.balance(level) * (2 if level == MEMORY else 3)

    @property
    def branch_operations(self) -> int:
        """The scalar operations that take as long as a branch that is wrong half of the time.

        A wrong guess costs about as much as a load from the second-level cache.
        """
        return self.target.latencies[self.private_level] * self.target.arithmetic_units // 2

    @property
    def operations_worth_a_nest(self) -> int:
        """The operations beside which it is negligible to enter a loop nest and to leave it."""
        return NEGLIGIBLE * 2 * self.branch_operations * self.target.lanes()

    @property
    def operations_per_store(self) -> float:
        """The operations that could be issued in the time of one store."""
        return self.target.arithmetic_units / self.target.store_units

    def rows_to_amortize(self, level: int) -> int:
        """Returns the rows of a product beside which reading its other operand is negligible."""
        return NEGLIGIBLE * self.balance(level)

    # Caches

    @property
    def shared_level(self) -> int:
        """The level of cache that all cores share."""
        return len(self.target.cache_bytes) - 1

    @property
    def private_level(self) -> int:
        """The largest level of cache that a core has to itself."""
        return self.shared_level - 1

    def capacity(self, level: int) -> int:
        """Returns the bytes that a level of cache keeps between two passes over them.

        That is half its size, since as much again flows through it in the meantime.
        """
        return max(self.target.cache_bytes[level] // 2, 1)

    def bytes_in_flight(self, level: int) -> int:
        """Returns how much must be on its way from a level to hide its latency (Little's law)."""
        return self.target.latencies[level] * self.target.bandwidths[level]

    @property
    def prefetch_bytes(self) -> int:
        """How far loads must lead their use: two trips to memory, for the page and for the line."""
        return 2 * self.bytes_in_flight(MEMORY)

    @cached_property
    def tile_elements(self) -> int:
        """The elements that one loop nest can leave for the next in the first-level cache."""
        return power_of_two_within(self.capacity(L1) / ELEMENT_BYTES)

    def elements_within(self, level: int) -> int:
        """Returns the most elements that stay in a level of cache, with as many results."""
        return power_of_two_within(self.capacity(level) / (2 * ELEMENT_BYTES))

    @cached_property
    def cached_elements(self) -> int:
        """The longest row that stays in a core's own cache."""
        return self.elements_within(self.private_level)

    @property
    def streams(self) -> int:
        """The most tensors that a loop can read side by side without their evicting each other.

        Large tensors start at the same place in a page, for which the cache has this many lines.
        """
        return max(self.target.cache_bytes[L1] // PAGE_BYTES, 1)

    @cached_property
    def shortest_run(self) -> int:
        """The contiguous elements that a thread must read to hide the shared cache's latency."""
        nbytes = self.bytes_in_flight(self.shared_level) / self.target.threads_per_core
        return power_of_two(max(nbytes, self.target.line_bytes) / ELEMENT_BYTES)

    @cached_property
    def full_run(self) -> int:
        """The contiguous elements that a core must read to hide the latency of memory."""
        return power_of_two(self.bytes_in_flight(MEMORY) / ELEMENT_BYTES)

    @cached_property
    def tallest_column(self) -> int:
        """The most rows, each of the shortest run, that stay in a core's own cache."""
        row_bytes = self.shortest_run * ELEMENT_BYTES
        return power_of_two_within(self.capacity(self.private_level) / row_bytes)

    # Threads

    @property
    def sharing_time(self) -> float:
        """The time above which work gains from a second thread: half of it pays for a launch."""
        return 2 * self.launch

    @property
    def task_operations(self) -> int:
        """The operations beside which it is negligible to share them out."""
        return self.operations_in(NEGLIGIBLE * self.sharing_time)

    @cached_property
    def serial_operations(self) -> int:
        """The most operations that one thread finishes sooner than several would."""
        return power_of_two(self.operations_in(self.sharing_time))

    @cached_property
    def serial_elements(self) -> int:
        """The most elements that one thread reads and writes sooner than several would."""
        return power_of_two(self.sharing_time / self.transfer(2 * ELEMENT_BYTES, MEMORY))

    @property
    def fewest_tasks(self) -> int:
        """The fewest tasks with which one pass over data beats two passes by all the cores."""
        return -(-self.target.cores // 2)

    # Registers

    @property
    def chains(self) -> int:
        """The independent accumulators that it takes to keep the arithmetic units busy."""
        return self.target.arithmetic_units * self.target.arithmetic_latency

    @property
    def busy_rows(self) -> int:
        """The rows that keep the arithmetic units busy, if each has one accumulator a unit."""
        return self.target.arithmetic_latency


@cache
def cost_model(target: Target) -> CostModel:
    return CostModel(target)


def costs_of(item: Operation | SSAValue) -> CostModel:
    """Returns the cost model of the target that an op or value is compiled for."""
    return cost_model(target_of(item))
