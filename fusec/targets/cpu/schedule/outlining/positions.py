"""Takes the care for negative and invalid positions off the usual path of scalar code.

A position from data is tested against its range, wrapped if it is negative, and clamped. That is
some ten instructions, most of which delay the address. One unsigned comparison shows that all of
them can be skipped, and its branch is predicted:

    if i >=u n: i = clamp(wrap(i))
"""

from xdsl.dialects import arith
from xdsl.ir import SSAValue

from fusec.dialects import lanewise, loop
from fusec.dialects.dtypes import I64, U64
from fusec.dialects.index import Index
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.lowering.loop_nests import value_of
from fusec.lowering.register import Register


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
