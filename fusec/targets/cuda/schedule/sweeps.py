"""Linearises several loops into one index, which counts vectors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fusec.dialects.index import Index, minimum, product, substitute
from fusec.dialects.ranges import Conditions
from fusec.targets.cuda.schedule.thread_code import ThreadCode, open_conditions

Position = dict[str, Index]


@dataclass(frozen=True)
class Site:
    """A vector of iterations, which has effects only where `mask` holds.

    Elsewhere its positions are still real ones, so that loads need no branch.
    """

    lanes: list[Position]
    mask: Conditions = ()

    def within(self, point: "Site") -> "Site":
        lanes = [outer | inner for outer in point.lanes for inner in self.lanes]
        return Site(lanes, open_conditions(*point.mask, *self.mask))


@dataclass(frozen=True)
class Sweep:
    """A linearised loop nest. Vectors of `width` lie along the last loop, starting at `origin`."""

    extents: Mapping[str, Index]
    width: int = 1
    origin: Index = 0
    stops: Mapping[str, Index] = field(default_factory=dict)

    @property
    def _counts(self) -> dict[str, Index]:
        last = list(self.extents)[-1:]
        return {n: e // self.width if n in last else e for n, e in self.extents.items()}

    @property
    def count(self) -> Index:
        return product(self._counts.values())

    @property
    def has_tail(self) -> bool:
        """If true, there is a tail loop. A symbolic length always has one, to share a kernel."""
        return self.width > 1 and len(self.extents) == 1 and self.tail().count != 0

    def stopped(self, point: Mapping[str, Index]) -> "Sweep":
        """Returns the sweep whose loops end at their stops for this point, and so need no mask."""
        ends = {n: minimum(self.extents[n], substitute(x, point)) for n, x in self.stops.items()}
        return Sweep({**self.extents, **ends}, self.width, self.origin)

    def tail(self) -> "Sweep":
        """Returns the scalar remainder of a single loop, after its whole vectors."""
        ((name, extent),) = self.extents.items()
        return Sweep({name: extent % self.width}, 1, self.count * self.width)

    def site(
        self, code: ThreadCode, number: Index, is_inside: bool, point: Mapping[str, Index] = {}
    ) -> Site:
        """Returns the vector with this number, which may be past the end unless `is_inside`."""
        mask: list[Index] = []
        number = code.define(number)
        if not is_inside:
            mask.append(self.count - 1 - number)
            number = code.define(minimum(number, self.count - 1))
        position: Position = {}
        first, step = list(self.extents)[:1], self.width
        for name, count in reversed(self._counts.items()):
            rest = 0 if name in first else code.define(number // count)
            at, number = code.define(number - rest * count), rest
            if name in self.stops:
                stop = substitute(self.stops[name], point) // step
                mask.append(stop - 1 - at)
                at = code.define(minimum(at, stop - 1))
            position[name], step = at * step, 1
        lanes = [
            position | {name: position[name] + self.origin + lane for name in list(position)[:1]}
            for lane in range(self.width)
        ]
        return Site(lanes, open_conditions(*mask))
