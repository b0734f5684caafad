"""Proves facts about a kernel's sizes that hold in all of its calls."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from fusec.dialects import loop
from fusec.dialects.function import Sizes
from fusec.dialects.index import (
    Call,
    Expr,
    Index,
    Monomial,
    calls,
    from_terms,
    maximum,
    names,
    product,
    substitute,
    terms,
)
from fusec.dialects.op import Op
from fusec.targets.cuda.schedule.nests import inner_loops

LARGEST_NARROW_INDEX = 1 << 30
"""The limit for 32-bit indices. It is half an i32's range, for the threads that are past the end.
"""


class KernelSizes:
    def __init__(
        self, symbols: Collection[str], uses: Sequence[tuple[Sizes, Mapping[str, Index]]]
    ) -> None:
        """`uses` has, for each call, its function's sizes and its values for the kernel's
        `symbols`.
        """
        self.symbols = frozenset(symbols)
        self.uses = uses

    def _each(self, size: Index) -> Iterator[tuple[Sizes, Index]]:
        uses = self.uses if names(size) else self.uses[:1]
        return ((sizes, substitute(size, given)) for sizes, given in uses)

    def at_most(self, size: Index, limit: int) -> bool:
        return all(sizes.at_most(value, limit) for sizes, value in self._each(size))

    def seems_at_least(self, size: Index, limit: int) -> bool:
        return all(sizes.at_least(value, limit) for sizes, value in self._each(size))

    def power_of_two(self, size: Index, unit: int, most: int) -> int:
        """Returns the least power of two of units that hold the size, up to `most`."""
        count = 1
        while count < most and not self.at_most(size, count * unit):
            count *= 2
        return count

    def units(self, size: Index, unit: int) -> range | None:
        """Returns the range from the whole units that the size fills to those that it may touch."""
        examples = [sizes.hinted(value) for sizes, value in self._each(size)]
        known = [example for example in examples if example is not None]
        if len(known) < len(examples):
            return None
        least, most = (min(known) - isinstance(size, Expr)) // unit, -(-max(known) // unit)
        is_certain = self.at_most(size, most * unit) and self.at_most(-size, -least * unit)
        assert is_certain
        return range(least, most)

    def divides(self, divisor: int, index: Index) -> bool:
        """Returns whether the divisor divides the index, for all values of its loop variables."""
        slopes: dict[Monomial, Index] = defaultdict(int)
        for monomial, scale in terms(index).items():
            fixed = tuple(f for f in monomial if Expr({(f,): 1}).names <= self.symbols)
            slopes[tuple(f for f in monomial if f not in fixed)] += from_terms({fixed: scale})
        return all(self.at_most(slope % divisor, 0) for slope in slopes.values())

    def fits_32_bits(self, kernel: loop.Kernel) -> bool:
        points = product(extent for _, extent in kernel.grid)
        bounds = [op.size * (points + 1024) for op in kernel.body.ops if isinstance(op, loop.Local)]
        for nest in kernel.nests():
            extents = nest.extents | {loop.PART.text: kernel.parts or 1}
            for let in (op for op in nest.body.ops if isinstance(op, loop.Let)):
                if let.extent is None:
                    return False
                extents[let.var.text] = let.extent
            used = {e for op in nest.walk() if isinstance(op, Op) for e in op.expressions()}
            divided = {side for e in used for call in calls(e) for side in (call.left, call.right)}
            bounds += [points, product(inner_loops(nest, loop.by_name(kernel.grid)).values())]
            bounds += [_magnitude(each, extents) for each in sorted(used | divided, key=str)]
        return all(self.at_most(bound, LARGEST_NARROW_INDEX) for bound in dict.fromkeys(bounds))


def _magnitude(index: Index, extents: Mapping[str, Index]) -> Index:
    """Returns a bound on the index's absolute value, in terms of sizes."""

    def of_factor(factor: str) -> Index:
        if (whole := Expr({(factor,): 1})).names.isdisjoint(extents):
            return maximum(whole, -whole)
        if not isinstance(factor, Call):
            return extents[factor]
        left = _magnitude(factor.left, extents)
        if factor.function == "floordiv" and names(factor.right).isdisjoint(extents):
            return left // factor.right + 1
        return left + _magnitude(factor.right, extents)

    return sum(abs(k) * product(map(of_factor, monomial)) for monomial, k in terms(index).items())
