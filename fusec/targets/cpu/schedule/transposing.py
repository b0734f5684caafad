"""Packs transposed operands: those that are contiguous along a loop other than the vector loop.

Read where it is, such an operand costs a load for every lane. Instead each tile of it is first
copied into a local, a square of vectors at a time, and transposed in registers on the way.
"""

from collections.abc import Mapping, Sequence

from fusec.dialects import loop
from fusec.dialects.index import (
    Index,
    dot,
    exact_quotient,
    names,
    product,
    round_up,
    substitute,
    variable,
)
from fusec.dialects.scalar import Scalar, ScalarBuilder, value_type
from fusec.dialects.tensors import dense_strides
from fusec.lowering.lanes import shuffle

SQUARE = 16
"""The side of the largest square."""
MEMBER = "member"
"""The variable that counts through neighbouring terms which a micro-kernel takes together."""


def packing_nest(
    load: loop.Load, across: str, nest: loop.Nest, bounds: Mapping[str, Index]
) -> tuple[loop.Local, loop.Nest]:
    """Redirects the load to a new local, and returns the local and the nest that fills it."""
    last = list(nest.extents)[-1]
    used = {name for each in load.expressions() for name in each.names}
    others = [name for name in nest.extents if name in used - {across, last}]
    order = [*others, across, last]
    # The padding takes the whole squares that are stored at the edges.
    sides = tuple(
        bounds[name] if name in others else round_up(bounds[name], SQUARE) for name in order
    )
    local = loop.Local.make((), [load.buffer.type], load.location, size=product(sides), padded=True)
    at = dot(map(variable, order), dense_strides(sides))

    loops = loop.pairs({name: nest.extents[name] for name in (*others, last, across)})
    packing = loop.Nest.make(
        location=load.location, loops=loops, vector=variable(across), transposed=variable(last)
    )
    packing.body.add_op(copy := load.clone())
    packing.body.add_op(loop.Store.make([copy.result, local.result], (), load.location, at=at))
    load.operands, load.at, load.when = [local.result], at, ()
    return local, packing


def _redirect(store: loop.Store, local: loop.Local, at: Index, copying: loop.Nest) -> None:
    """Has the store write to the local, and the empty nest make the store from there."""
    location = store.location
    load = loop.Load.make([local.result], [store.operands[0].type], location, at=at)
    copy = loop.Store.make([load.result, store.buffer], (), location, at=store.at, when=store.when)
    copying.body.add_ops([load, copy])
    store.operands, store.at, store.when = [store.operands[0], local.result], at, ()


def unpacking_nest(
    store: loop.Store, across: str, nest: loop.Nest, bounds: Mapping[str, Index]
) -> tuple[loop.Local, loop.Nest]:
    """Redirects the store of a nest with two loops to a new local, and returns the local and the
    nest that empties it.
    """
    last, location = str(nest.vector), store.location
    local = loop.Local.make((), [store.buffer.type], location, size=bounds[across] * bounds[last])
    at = variable(across) * bounds[last] + variable(last)
    unpacking = loop.Nest.make(
        location=location, loops=nest.loops, vector=nest.vector, transposed=variable(across)
    )
    _redirect(store, local, at, unpacking)
    return local, unpacking


def is_deferrable(store: loop.Store, nest: loop.Nest) -> bool:
    """Returns whether each iteration stores to its own element, which no other op touches."""
    accesses = (op for op in nest.body.ops if isinstance(op, loop.Access))
    is_alone = all(op is store or op.buffer is not store.buffer for op in accesses)
    is_whole = not store.when and nest.extents.keys() <= names(store.at)
    return is_alone and is_whole and nest.serial is None


def deferring_nest(
    store: loop.Store, nest: loop.Nest, bounds: Mapping[str, Index]
) -> tuple[loop.Local, loop.Nest]:
    """Redirects the store to a new local in the order of the nest's loops, and returns the local
    and a nest that copies it out.
    """
    sides, location = tuple(bounds.get(name, 1) for name in nest.extents), store.location
    local = loop.Local.make((), [store.buffer.type], location, size=product(sides))
    copying = loop.Nest.make(location=location, loops=nest.loops, vector=nest.loops[-1][0])
    _redirect(store, local, dot(map(variable, nest.extents), dense_strides(sides)), copying)
    return local, copying


def _zipped(rows: Sequence[Scalar], unit: int) -> Sequence[Scalar]:
    """Transposes each square of units: log2(side) rounds of zipping with the row half-way down."""
    side, lanes = len(rows), rows[0].lanes
    half = side // 2

    def source(lane: int, start: int) -> int:
        square, position = divmod(lane // unit, side)
        return (square * side + start + position // 2) * unit + lane % unit + position % 2 * lanes

    zips = [[source(lane, start) for lane in range(lanes)] for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        rows = [shuffle(rows[i], rows[i + half], picks) for i in range(half) for picks in zips]
    return rows


def _transposed(rows: Sequence[Scalar], group: int) -> list[Scalar]:
    """Returns the columns of a square. Shuffles are cheap within 128 bits, and of whole parts."""
    part = min(128 // (group * max(rows[0].dtype.bits, 8)), len(rows))
    bands = [_zipped(rows[at : at + part], group) for at in range(0, len(rows), part)]
    columns = [_zipped(alike, part * group) for alike in zip(*bands, strict=True)]
    return [column for band in zip(*columns, strict=True) for column in band]


def emit_packing(
    nest: loop.Nest, scalars: ScalarBuilder, vector_bits: int, group: int = 1, has_room: bool = True
) -> None:
    """Emits a nest that only transposes. If its target `has_room`, squares are stored whole.

    A `group` of neighbouring elements, through which the load's `MEMBER` counts, moves as one.
    """
    load, store, *prefetches = nest.body.ops
    assert isinstance(load, loop.Load) and isinstance(store, loop.Store)
    assert nest.vector is not None and nest.transposed is not None
    across, down, extents = nest.vector, nest.transposed, nest.extents
    dtype = loop.element_of(load.buffer)
    side = min(SQUARE, vector_bits // (group * max(dtype.bits, 8)))
    lane, member = loop.LANE // group, loop.LANE % group
    for name, extent in extents.items():
        step = side if variable(name) in (across, down) else 1
        op = scalars.insert(loop.For.make(var=variable(name), stop=extent, step=step))
        scalars = ScalarBuilder(op.body)
    inside = tuple(
        (extents[name.text] - name) * group - 1 - (member if name == across else 0)
        for name in (down, across)
        if exact_quotient(extents[name.text], side) is None
    )
    rows: list[Scalar] = []
    for row in range(side):
        position = {down.text: down + row, across.text: across + lane, MEMBER: member}
        at = substitute(load.at, position)
        masks = tuple(substitute(each, position) for each in (*inside, *load.when))
        read = loop.Load.make([load.buffer], [value_type(dtype, side * group)], at=at, when=masks)
        rows.append(scalars.wrap(scalars.insert(read).result))
        for prefetch in prefetches:
            assert isinstance(prefetch, loop.Prefetch)
            copy = scalars.insert(prefetch.clone())
            copy.at = substitute(copy.at, {down.text: down + row})
    masks = () if has_room else (*inside, *store.when)
    for column, value in enumerate(_transposed(rows, group)):
        position = {down.text: down + lane, across.text: across + column}
        at, when = substitute(store.at, position) + member, [substitute(x, position) for x in masks]
        scalars.insert(loop.Store.make([value.value, store.buffer], at=at, when=tuple(when)))
