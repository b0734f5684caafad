"""Gathers whose positions turn out to lie close together, as when an axis is stretched.

A gather loads each lane by itself. If all the positions in a register fall within a *window* of one
register's length, one load and one permutation do instead. Each vector is tested as it comes.

    positions  7 7 8 8 9 9 10 10      window  table[7:15]      picks  0 0 1 1 2 2 3 3
"""

from functools import partial, reduce

from fusec.dialects import loop
from fusec.dialects.index import coefficient, maximum, names, substitute, variable
from fusec.targets.cpu.emitter.indices import Builder
from fusec.targets.cpu.emitter.memory import MemoryAccess
from fusec.targets.cpu.emitter.text import I1, I8, I16, I32, I64, Value, with_lanes, zeros

_START = variable("window.start")
_PERMUTATIONS = {
    16: ("permute-512", "x86.avx512.permvar.si.512"),
    8: ("permute-256", "x86.avx2.permd"),
}
"""For each number of lanes, the instruction that a target needs, and LLVM's name for it."""


def load(access: MemoryAccess) -> Value:
    """Emits any load, with a test for windows if it is a gather that may have them."""
    width, name = _width(access), _gathered_by(access)
    if width is None or name is None:
        return access.load()
    windows = _Windows(access, name, width)
    return access.builder.either(windows.suffice(), windows.load, access.load)


def _width(access: MemoryAccess) -> int | None:
    """Returns the lanes of the widest permutation that suits the access."""
    if not access.has_masked_moves or access.dtype.bits > 32 or access.lanes.bit_count() > 1:
        return None
    fitting = (n for n in _PERMUTATIONS if access.lanes % n == 0 and n <= access.target.lanes())
    return next((n for n in fitting if access.target.has(_PERMUTATIONS[n][0])), None)


def _gathered_by(access: MemoryAccess) -> str | None:
    """Returns the position from data, if it alone moves the load, and does so by single steps."""
    builder, op = access.builder, access.op
    if len(varying := builder.varying(op.at)) != 1:
        return None
    (name,) = varying
    is_alone = all(builder.varying(each) == varying for each in op.when if name in names(each))
    return name if name in builder.extents and coefficient(op.at, name) == 1 and is_alone else None


class _Windows:
    """The windows of one vector. Each starts at the position in the first lane of its register."""

    def __init__(self, access: MemoryAccess, name: str, width: int) -> None:
        self.access, self.name, self.width = access, name, width
        builder = self.builder = access.builder
        positions = builder.names[name]
        latest = builder.index(maximum(builder.extents[name] - width, 0))
        firsts = (builder.resized(each, 1) for each in builder.split(positions, width))
        self.starts = [builder.like_operands("smin", first, latest) for first in firsts]
        origins = builder.joined([builder.spread(start, width) for start in self.starts])
        self.picks = builder.split(self._masked(builder.binary("sub", positions, origins)), width)

    def _masked(self, value: Value) -> Value:
        mask = self.access.mask
        return value if mask is None else self.builder.select(mask, value, zeros(value.type))

    def suffice(self) -> Value:
        """Returns whether every active lane finds its element in its window."""
        builder, mask = self.builder, self.access.mask
        bits = reduce(partial(builder.binary, "or"), self.picks)
        is_far = builder.compare("icmp uge", bits, builder.spread(I64(self.width), self.width))
        is_near = builder.binary("xor", builder.any_lane(is_far), I1(1))
        # Only an active lane vouches for the rest of the address.
        return is_near if mask is None else builder.binary("and", is_near, builder.any_lane(mask))

    def load(self) -> Value:
        builder, op = self.builder, self.access.op
        inside = {self.name: _START + loop.LANE}
        own = (substitute(each, inside) for each in op.when if self.name in names(each))
        when = (*own, builder.extents[self.name] - 1 - loop.LANE)
        window = loop.Load.make([op.buffer], at=substitute(op.at, inside), when=when)
        found = []
        for start, picks in zip(self.starts, self.picks, strict=True):
            builder.let(_START.text, start)
            run = MemoryAccess(builder, window, self.access.buffer, self.width).load()
            found.append(_permuted(builder, run, picks))
        window.drop_all_references()
        return self._masked(builder.joined(found))


def _permuted(builder: Builder, run: Value, picks: Value) -> Value:
    """Returns the picked lanes. Those of any type are permuted as 32-bit integers."""
    words = with_lanes(I32, run.type.lanes)
    is_narrow = run.type.element in (I1, I8, I16)
    there, back = ("zext", "trunc") if is_narrow else ("bitcast", "bitcast")
    operands = builder.cast(there, run, words), builder.cast("trunc", picks, words)
    picked = builder.intrinsic(_PERMUTATIONS[words.lanes][1], [], words, *operands)
    return builder.cast(back, picked, run.type)
