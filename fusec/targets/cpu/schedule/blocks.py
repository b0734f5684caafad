"""Cuts a contraction's terms into blocks, each of which a micro-kernel adds up in registers."""

import math

from fusec.dialects import loop
from fusec.dialects.index import Index, ceildiv, coefficient, dot, maximum, minimum, variable
from fusec.dialects.ranges import Extents
from fusec.dialects.scalar import ScalarBuilder
from fusec.dialects.tensors import dense_strides
from fusec.lowering.loop_nests import add_loop, add_loops


class Blocks:
    """A block is the `inner` reduction axes that fit whole, and `length` steps of the next, `axis`.

    It has about `most` terms. If a `multiple` is given it has no more, and `length` is rounded.
    """

    def __init__(self, extents: Extents, most: int, multiple: int = 0) -> None:
        names, inside = list(extents), 1
        while len(names) > 1 and isinstance(n := extents[names[-1]], int) and inside * n <= most:
            names, inside = names[:-1], inside * n
        self.around = {name: extents[name] for name in names[:-1]}
        self.axis, self.extent = names[-1], extents[names[-1]]
        self.inner = {name: n for name, n in extents.items() if name not in names}
        self.length = most // inside
        if isinstance(self.extent, int):
            count = max((math.ceil if multiple else round)(self.extent / self.length), 1)
            even = math.ceil(self.extent / count)
            self.length = min(even + -even % multiple, self.length) if multiple else even
        self.terms = self.length * inside
        self.first_terms = minimum(self.length, self.extent) * inside
        """The terms of the first block, which is shorter if it is the only one."""
        self.count = ceildiv(self.extent, self.length)
        self.number: Index = 0 if self.count == 1 else variable(f"{self.axis}.block")
        self.start = self.number * self.length
        self.stop = minimum(self.start + self.length, self.extent)
        strides = dense_strides((*self.around.values(), self.count))
        self.before = dot((*map(variable, self.around), self.number), strides)
        """The number of blocks before this one."""

    def add_loops(self, scalars: ScalarBuilder) -> ScalarBuilder:
        """Inserts the loops from block to block, and returns their body."""
        scalars = add_loops(scalars, self.around)
        return scalars if self.count == 1 else add_loop(scalars, str(self.number), self.count)

    def add_terms(
        self, scalars: ScalarBuilder, start: Index | None = None, steps: Index = 0
    ) -> ScalarBuilder:
        """Inserts the loops over a block's terms, or over some `steps` of it from `start`."""
        stop = self.stop if start is None else minimum(start + steps, self.stop)
        inside = add_loop(scalars, self.axis, stop, self.start if start is None else start)
        return add_loops(inside, self.inner)

    def add_outer_terms(self, scalars: ScalarBuilder) -> tuple[ScalarBuilder, str, Index, Index]:
        """Inserts all but the last loop over a block. Returns their body, and that loop's range."""
        name, start, stop = self.axis, self.start, self.stop
        for inner, extent in self.inner.items():
            scalars = add_loop(scalars, name, stop, start)
            name, start, stop = inner, 0, extent
        return scalars, name, start, stop

    def add_parts(self, scalars: ScalarBuilder, steps: Index) -> tuple[ScalarBuilder, Index]:
        """Inserts a loop over a block, `steps` at a time. Returns its body and its variable."""
        first = variable(f"{self.axis}.first")
        parts = loop.For.make(var=first, start=self.start, stop=self.stop, step=steps)
        return ScalarBuilder(scalars.insert(parts).body), first

    @property
    def term(self) -> Index:
        """The number of a term within its block."""
        position = variable(self.axis) - self.start
        for name, extent in self.inner.items():
            position = position * extent + variable(name)
        return position

    def to_next(self, at: Index, onwards: Index) -> Index:
        """Returns an address's offset to the next block, or else to `onwards` of the first."""
        step = (coefficient(at, self.axis) or 0) * self.length
        is_last = maximum(self.number + 2 - self.count, 0)
        return step + is_last * (onwards - (self.number + 1) * step)
