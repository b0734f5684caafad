"""The cost model: times in nanoseconds, from instructions issued and bytes moved.

Work takes the longer of the time to issue its instructions and the time to move its bytes from the
nearest level of memory that holds them all. Times are those of one core. They rank choices, and
never decide whether a program is correct.
"""

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from fusec.dialects.target import Target, target_of


@dataclass(frozen=True)
class CostModel:
    target: Target

    def cycles(self, count: float) -> float:
        """Returns the time that this many cycles take."""
        return count / self.target.gigahertz

    @property
    def launch(self) -> float:
        """The time that one more launch adds."""
        return self.target.launch_nanoseconds

    def compute(self, operations: float, bits: int = 32) -> float:
        """Returns the time of this many additions or multiply-adds of single elements."""
        return self.cycles(operations / self.target.lanes(bits) / self.target.arithmetic_units)

    def level_holding(self, nbytes: float) -> int:
        """Returns the nearest level that keeps this much data between two passes over it.

        A cache keeps half its size, since as much again flows through it in the meantime.
        """
        caches = self.target.cache_bytes
        return next((n for n, size in enumerate(caches) if nbytes <= size // 2), len(caches))

    def capacity(self, level: int) -> int:
        """Returns the bytes that a level of cache keeps between two passes over them."""
        return self.target.cache_bytes[level] // 2

    def transfer(self, nbytes: float, level: int) -> float:
        """Returns the time to move bytes between the registers and a level of memory."""
        return self.cycles(nbytes / self.target.bandwidths[level])

    def time(self, operations: float, nbytes: float, bits: int = 32) -> float:
        """Returns the time of a loop nest that does `operations` and touches `nbytes` once each."""
        moving = self.transfer(nbytes, self.level_holding(nbytes))
        return max(self.compute(operations, bits), moving)


def costs_of(item: Operation | SSAValue) -> CostModel:
    """Returns the cost model of the target that an op or value is compiled for."""
    return CostModel(target_of(item))
