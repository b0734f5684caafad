"""Chooses the shape of a micro-kernel's tile of accumulators: its rows, and its vectors a row."""

from fusec.costs import CostModel, power_of_two_within
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR


def tile_height(costs: CostModel, vectors: int) -> int:
    """Returns as many rows as leave registers for a panel's vectors, a broadcast and a product.

    Rows beyond the processor's number of chains would gain nothing.
    """
    return max(min((costs.target.registers - 2) // vectors - 1, costs.chains), 1)


def widest_tile(costs: CostModel, lanes: int) -> int:
    """Returns the most vectors in a row that leave enough rows to keep the processor busy."""
    vectors = power_of_two_within(WIDEST_VECTOR // lanes)
    while vectors > 1 and tile_height(costs, vectors) < costs.busy_rows:
        vectors //= 2
    return vectors
