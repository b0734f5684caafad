"""Collects what the patterns did, and what they declined to do."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from xdsl.ir import Operation

from fusec.dialects.errors import places


@dataclass
class Remarks:
    fired: Counter[str] = field(default_factory=Counter)
    refusals: dict[Operation, str] = field(default_factory=dict)
    slow_paths: list[str] = field(default_factory=list)
    loops: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        counts = (f"{count:6d} {name}" for name, count in sorted(self.fired.items()))
        return "\n".join([*counts, *self.refusals.values()])


_active: ContextVar[Remarks | None] = ContextVar("remarks", default=None)


@contextmanager
def collect() -> Iterator[Remarks]:
    remarks = Remarks()
    token = _active.set(remarks)
    try:
        yield remarks
    finally:
        _active.reset(token)


def record_fired(pattern: str, count: int = 1) -> None:
    if (remarks := _active.get()) is not None:
        remarks.fired[pattern] += count


def record_slow_path(what: str) -> None:
    """Notes that the kernel at hand does something the slow way, which `explain` then shows."""
    if (remarks := _active.get()) is not None:
        remarks.slow_paths.append(what)


def record_loop(op: Operation, what: str) -> None:
    """Notes what has become of a loop. `what` goes on from "the loop" as a sentence."""
    if (remarks := _active.get()) is not None:
        place = "".join(f" at {place}" for place in places(op.location)[:1])
        remarks.loops.append(f"the {op.name.removeprefix('scf.')} loop{place} {what}")


def record_refusal(pattern: str, op: Operation, reason: str) -> None:
    if (remarks := _active.get()) is not None:
        place = "".join(f"{place}: " for place in places(op.location)[:1])
        remarks.refusals[op] = f"{place}{pattern} did not apply: {reason}"
