"""A stage is one root with the ops inlined into it: a loop nest that fills one tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusec.dialects.fusion import StagePlan
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.index import (
    Index,
    Indices,
    coefficient,
    exact_quotient,
    memoized,
    names,
    product,
    variable,
)
from fusec.dialects.lazy import cached_property
from fusec.dialects.ranges import Extents, simplify
from fusec.dialects.tensors import spec_of


class DelinearisedIndex(NamedTuple):
    """A delinearised index, `index[axis] // unit % base`, which is a property of the element."""

    axis: int
    unit: Index
    base: Index


@memoized
def _coordinates(
    index: Indices, shape: Indices, *loops: tuple[str, Index]
) -> Mapping[str, DelinearisedIndex]:
    extents, found = dict(loops), dict[str, DelinearisedIndex]()
    for axis, at in enumerate(index):
        for name in sorted(names(at) & extents.keys()):
            unit, count = coefficient(at, name), extents[name]
            if unit is None or (isinstance(unit, int) and unit < 0):
                continue
            if exact_quotient(shape[axis], unit * count) is not None and (
                at == variable(name) or simplify(at // unit % count, extents) == variable(name)
            ):
                found.setdefault(name, DelinearisedIndex(axis, unit, count))
    return found


@dataclass(eq=False)
class Access:
    """A read or write of one element per iteration. Without an index, it may be of any element."""

    tensor: SSAValue
    index: Indices | None = None
    extents: Extents = field(default_factory=dict)

    @cached_property
    def coordinates(self) -> Mapping[str, DelinearisedIndex]:
        """The loop variables that each equal a delinearised index of the element accessed."""
        return _coordinates(self.index or (), spec_of(self.tensor).shape, *self.extents.items())

    def follows(self, name: str) -> bool:
        """Returns whether the element may change along the loop."""
        return self.index is None or any(name in names(at) for at in self.index)

    def runs(self, name: str) -> set[tuple[int, Index, int, Index]]:
        """Returns the axis, start, step and length of each run that this loop alone walks."""
        return {
            (axis, at - step * variable(name), step, self.extents[name])
            for axis, at in enumerate(self.index or ())
            if names(at) & self.extents.keys() == {name}
            and isinstance(step := coefficient(at, name), int)
        }


@dataclass(eq=False)
class Stage:
    """For each point of `extents`, computes `source[index]` and puts it where `write` says.

    An opaque stage, which has no source, stands for an op that is fused with nothing.
    """

    number: int
    op: Operation
    backward_slice: Sequence[Operation]
    """The backward slice: the inlined ops that the stage needs."""
    reads: list[Access]
    write: Access | None = None
    source: SSAValue | None = None
    index: Indices = ()
    extents: dict[str, Index] = field(default_factory=dict)
    """The loops, in the order of memory."""
    reduced: frozenset[str] = frozenset()
    scanned: str | None = None
    """The loop that must run in order."""
    checks_bounds: bool = False
    columns: str | None = None
    """The loop that runs across lanes, if the stage is a contraction."""
    guides: Sequence[SSAValue] = ()
    """The tensors whose producers' loops had a say in how this stage's loops were split."""
    dependencies: list[Dependency] = field(default_factory=list)
    plan: StagePlan = StagePlan()  # noqa: RUF009
    """The recorded decision, once it has been read."""

    @cached_property
    def size(self) -> Index:
        return product(self.extents.values())

    @property
    def shareable(self) -> list[str]:
        """The loops that may be outer axes of a nest."""
        has_whole_sums = isinstance(self.op, Contract) and self.op.blocked != "terms"
        whole = self.reduced if self.columns and has_whole_sums else {self.scanned}
        return [name for name in self.extents if name not in whole]

    @property
    def is_opaque(self) -> bool:
        return self.source is None


@dataclass(eq=False)
class Link:
    """A pair of stages that touch the same tensor."""

    before: Stage
    after: Stage
    earlier: Access
    later: Access


@dataclass(eq=False)
class Dependency(Link):
    """A link in which one access is a write, so their order must be kept."""

    is_strict: bool = False
    """If true, the first stage must end, everywhere, before the second begins."""
