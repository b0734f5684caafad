"""Takes the care for negative and invalid positions off the usual path of scalar code.

A position from data is tested against its range, wrapped if it is negative, and clamped. That is
some ten instructions, most of which delay the address. One unsigned comparison shows that all of
them can be skipped, and its branch is predicted:

    if i >=u n: i = clamp(wrap(i))

A while loop often has many such tests, of a few carried positions plus constants. It gets a
*version* that tests each of those once, and that leaves any step which fails to the original.
"""

from collections import defaultdict
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import Rewriter

from fusec._private.xdsl import walk
from fusec.dialects import lanewise, loop
from fusec.dialects.dtypes import BOOL, I64, U64
from fusec.dialects.index import Index, maximum, names
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.lowering.loop_nests import value_of
from fusec.lowering.register import Register
from fusec.targets.cpu.schedule.outlining.storage import load

FARTHEST_OFFSET = 1 << 16
"""The limit on a constant that is added to a position, far below any that could overflow."""


def _known(scalars: ScalarBuilder, value: SSAValue) -> Index | None:
    """Returns an i64 as an index expression, unless it comes from data."""
    if isinstance(op := value.owner, loop.Position):
        return op.at
    if isinstance(op, arith.SubiOp):
        left, right = (_known(scalars, x) for x in op.operands)
        return None if left is None or right is None else left - right
    return scalars.wrap(value).integer if value.type == I64.scalar_type else None


def _is_outside(position: Scalar, extent: Index) -> Scalar:
    return position.bitcast(U64) >= value_of(position.builder, extent).bitcast(U64)


def _unconfined(scalars: ScalarBuilder, value: SSAValue, extent: Index) -> SSAValue:
    """Returns the position beneath the selects that leave one from 0 up to `extent` as it is."""
    select = value.owner
    if not isinstance(select, lanewise.Select):
        return value
    if not isinstance(test := select.operands[0].owner, lanewise.Compare):
        return value
    (position, limit), (_, if_true, if_false) = test.operands, select.operands
    case = test.predicate, _known(scalars, limit)
    is_extreme = (if_true, if_false) == (position, limit)
    is_clamp = is_extreme and case in (("sgt", 0), ("slt", extent - 1))
    is_repair = if_false is position and case in (("slt", 0), ("uge", extent))
    return _unconfined(scalars, position, extent) if is_clamp or is_repair else value


def confine_rarely(scalars: ScalarBuilder, op: loop.Let) -> None:
    """Gives a `loop.let`, which is to be added next, an operand that is seldom confined."""
    (safe,) = op.operands
    if op.extent is not None and (raw := _unconfined(scalars, safe, op.extent)) is not safe:
        chosen = Register(scalars.wrap(raw))
        test = loop.If.make([_is_outside(scalars.wrap(raw), op.extent).value], rare=True)
        chosen.set(ScalarBuilder(scalars.insert(test).body).wrap(safe))
        op.operands = [chosen.get(scalars).value]


def quicker_test(fails: Scalar) -> Scalar | None:
    """Returns a cheaper condition that holds wherever a range test fails, if this is one."""
    scalars, op = fails.builder, fails.value.owner
    if isinstance(op, arith.AndIOp):
        found = (quicker_test(scalars.wrap(x)) for x in op.operands)
        return next((x for x in found if x is not None), None)
    if not isinstance(op, lanewise.Compare) or op.predicate != "uge":
        return None
    if not isinstance(shifted := op.operands[0].owner, arith.SubiOp):
        return None
    low, length = _known(scalars, shifted.rhs), _known(scalars, op.operands[1])
    if low is None or length is None or low == 0:
        return None
    is_around_zero = is_nonnegative(-low, {}) and is_nonnegative(low + length, {})
    return _is_outside(scalars.wrap(shifted.lhs), low + length) if is_around_zero else None


class _Offset(NamedTuple):
    """The value that a local of one element had as the step began, plus a constant."""

    local: SSAValue
    constant: int


class _RangeTests:
    """Finds a step's rare branches that test whether an `_Offset` lies outside an extent."""

    def __init__(self, op: loop.While) -> None:
        self.scalars = ScalarBuilder(op.body)
        self.named = {x.var.text for x in walk(op) if isinstance(x, loop.Let)}
        self.offsets: dict[SSAValue, _Offset | None] = {}
        self.found: dict[tuple[SSAValue, Index], dict[loop.If, int]] = defaultdict(dict)
        """The tests of each local against each extent, with their constants."""
        self._search(op.body, {})

    def _search(self, block: Block, stored: dict[SSAValue, _Offset | None]) -> None:
        for op in block.ops:
            if isinstance(op, loop.Load) and _is_scalar(op):
                self.offsets[op.result] = stored.get(op.buffer, _Offset(op.buffer, 0))
            elif isinstance(op, loop.Store):
                stored[op.buffer] = None if op.when else self.offsets.get(op.operands[0])
            elif isinstance(op, arith.AddiOp | arith.SubiOp):
                start, more = self.offsets.get(op.lhs), _known(self.scalars, op.rhs)
                if start is not None and isinstance(more, int) and abs(more) < FARTHEST_OFFSET:
                    more = more if isinstance(op, arith.AddiOp) else -more
                    self.offsets[op.result] = _Offset(start.local, start.constant + more)
            elif isinstance(op, loop.If | loop.Else) and not self._note(op):
                self._search(op.body, dict(stored))
                stored.update((x.buffer, None) for x in walk(op) if isinstance(x, loop.Store))

    def _note(self, op: loop.If | loop.Else) -> bool:
        test = op.operands[0].owner if isinstance(op, loop.If) and op.rare and op.operands else None
        if not isinstance(test, lanewise.Compare) or test.predicate != "uge":
            return False
        offset, extent = self.offsets.get(test.operands[0]), _known(self.scalars, test.operands[1])
        if offset is None or extent is None or not self.named.isdisjoint(names(extent)):
            return False
        assert isinstance(op, loop.If)
        self.found[offset.local, extent][op] = offset.constant
        return True


def _is_scalar(op: loop.Load) -> bool:
    return isinstance(local := op.buffer.owner, loop.Local) and local.size == 1 and not op.when


def version_by_ranges(op: loop.While) -> None:
    """Puts a version with fewer range tests before an innermost loop on scalars, if it has one."""
    inner = (x for x in walk(op) if x is not op)
    if op.parent is None or any(isinstance(x, loop.While | loop.For | loop.Nest) for x in inner):
        return
    found = _RangeTests(op).found
    if sum(map(len, found.values())) <= len(found):
        return
    scalars = ScalarBuilder(op.parent, before=op)
    is_unfinished = Register(scalars.constant(False, BOOL))
    version = scalars.insert(op.clone())
    start = ScalarBuilder(version.body, before=version.body.first_op)
    for (local, extent), tests in _RangeTests(version).found.items():
        low, high = min(tests.values()), max(tests.values())
        is_outside = _is_outside(load(start, local) + low, maximum(extent - high + low, 0))
        is_unfinished.set(is_outside)
        start.insert(loop.Condition.make([(~is_outside).value]))
        for test in tests:
            Rewriter.erase_op(test)
    rest = scalars.insert(loop.If.make([is_unfinished.get(scalars).value]))
    op.detach()
    rest.body.add_op(op)
