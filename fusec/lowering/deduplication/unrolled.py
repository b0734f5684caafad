"""Merges the kernels of an unrolled loop's steps, which are in launches of their own.

    M[:, 0] = v * 2                                       call(M, v, [2], step = 1)
    M[:, 1] = v * 3    -->    M[:, step - 1] = v * c[0]   call(M, v, [3], step = 2)
    ...                                                   ...

Such kernels differ only in their constants, and in their offsets: the terms of an address that no
loop changes. A plain loop over a tensor that many kernels update may differ in its extents too.
Conditions and strides, which the schedules depend on, stay known.

So are a model's equal layers merged, whose products differ in the scales that follow them. Such a
kernel keeps its offsets, and the constants that its terms are made with.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects import host, loop
from fusec.dialects.dtypes import BOOL, DType, Number
from fusec.dialects.graph.sources import Constant
from fusec.dialects.index import Index, Monomial, from_terms, names, terms, variable
from fusec.dialects.lane_types import lanes_in
from fusec.dialects.tensors import Spec
from fusec.lowering.calls import calls_by_kernel, function_of, replace_calls, size_arguments
from fusec.lowering.deduplication.canonical import CanonicalForm, Table
from fusec.lowering.deduplication.lifting import Arguments

FEWEST_STEPS = 8
"""With fewer similar kernels than this, each keeps its own numbers."""
_VARYING = ("symbol", "grid", "loops", "at", "value")
_SPECIALISED = ("math.", "arith.div", "arith.rem", "arith.floordiv", "arith.sh")
"""The ops that are much quicker with an operand that is known."""


class _Step(NamedTuple):
    """A kernel, with the parts in which a similar one may differ."""

    kernel: loop.Kernel
    indices: list[Index]
    constants: list[arith.ConstantOp]


def _offsets(index: Index, kernel: loop.Kernel) -> dict[Monomial, int]:
    """Returns the terms of an index that no loop changes, and always a constant term."""
    sizes = {name.text for name in kernel.sizes}
    return {(): 0} | {m: n for m, n in terms(index).items() if names(from_terms({m: 1})) <= sizes}


def _without_offsets(index: Index, kernel: loop.Kernel) -> Hashable:
    offsets = _offsets(index, kernel)
    return index - from_terms(offsets), frozenset(offsets)


def _indices_of(op: Operation) -> list[Index]:
    if isinstance(op, loop.Kernel | loop.Nest):
        return [extent for _, extent in (op.grid if isinstance(op, loop.Kernel) else op.loops)]
    return [op.at] if isinstance(op, loop.Access | loop.Position) else []


def _set_indices(op: Operation, indices: Iterator[Index]) -> None:
    if isinstance(op, loop.Kernel):
        op.grid = tuple((name, next(indices)) for name, _ in op.grid)
    elif isinstance(op, loop.Nest):
        op.loops = tuple((name, next(indices)) for name, _ in op.loops)
    elif isinstance(op, loop.Access | loop.Position):
        op.at = next(indices)


def _dtype(op: arith.ConstantOp) -> DType:
    return lanes_in(op.result)[0]


def _number(op: arith.ConstantOp) -> Number:
    assert isinstance(op.value, IntegerAttr | FloatAttr)
    return _dtype(op).round(op.value.value.data)


def _may_be_loaded(op: arith.ConstantOp) -> bool:
    users = (use.operation.name for use in op.result.uses)
    is_known = any(name.startswith(_SPECIALISED) and name != "arith.divf" for name in users)
    return _dtype(op) is not BOOL and not is_known


def _term_makers(ops: Sequence[Operation]) -> set[Operation]:
    """Returns the kernel's contractions, and all the ops that make their terms."""
    makers: set[Operation] = {op for op in ops if isinstance(op, loop.Reduce) and op.lanes}
    for op in reversed(ops):
        if op in makers:
            makers.update(x.owner for x in op.operands if isinstance(x.owner, Operation))
    return makers


def _describe(
    kernel: loop.Kernel, ops: Sequence[Operation], is_update: bool
) -> tuple[CanonicalForm, _Step]:
    (form := CanonicalForm()).add_op(kernel, ignored=_VARYING)
    # The schedule of a reduction, or of several loops under one grid, depends on their extents.
    is_simple = len(kernel.nests()) == 1 and not any(isinstance(x, loop.Combining) for x in ops)
    is_plain, step = is_update and is_simple, _Step(kernel, [], [])
    form.add(is_plain)
    makers = _term_makers(ops)
    for op in ops:
        step.indices.extend(indices := _indices_of(op))
        if isinstance(op, loop.Kernel | loop.Nest):
            form.add(*loop.by_name(op.grid if isinstance(op, loop.Kernel) else op.loops))
            form.add(*(_without_offsets(x, kernel) if is_plain else x for x in indices))
        elif indices:
            is_fixed = isinstance(op, loop.Access) and (op.is_local or isinstance(op, loop.Reduce))
            is_fixed |= bool(makers)
            form.add(indices[0] if is_fixed else _without_offsets(indices[0], kernel))
        elif isinstance(op, arith.ConstantOp) and _may_be_loaded(op) and op not in makers:
            step.constants.append(op)
        else:
            form.add(*(repr(op.properties.get(name)) for name in _VARYING))
    return form, step


def _lift_offsets(steps: Sequence[_Step]) -> list[Arguments]:
    """Makes size arguments of the offsets that differ, and returns each step's arguments.

    An argument counts from 1, in the largest unit that it can, so what is known of an offset's
    range and alignment is kept.
    """
    named: dict[tuple[int, ...], str] = {}
    lifted: list[Index] = []
    for column in zip(*(step.indices for step in steps), strict=True):
        index, offsets = column[0], [_offsets(each, steps[0].kernel) for each in column]
        for monomial, first in offsets[0].items():
            least = min(scales := [each[monomial] for each in offsets])
            if unit := math.gcd(*(each - least for each in scales)):
                counts = tuple((each - least) // unit + 1 for each in scales)
                count = variable(named.setdefault(counts, f"step.{len(named)}"))
                index += (least - first + unit * (count - 1)) * from_terms({monomial: 1})
        lifted.append(index)
    remaining = iter(lifted)
    for op in walk(steps[0].kernel):
        _set_indices(op, remaining)
    return [{name: counts[n] for counts, name in named.items()} for n in range(len(steps))]


def _lift_constants(steps: Sequence[_Step]) -> list[list[Constant]]:
    """Loads the constants that differ from a table of each type, and returns each step's tables."""
    columns: dict[DType, list[Sequence[arith.ConstantOp]]] = defaultdict(list)
    for column in zip(*(step.constants for step in steps), strict=True):
        if len({repr(_number(op)) for op in column}) > 1:
            columns[_dtype(column[0])].append(column)
    tables: list[list[Constant]] = [[] for _ in steps]
    for dtype, differing in columns.items():
        for own, row in zip(tables, zip(*differing, strict=True), strict=True):
            own.append(Constant.build((), Spec((len(row),), dtype), values=(*map(_number, row),)))
        buffer = loop.add_buffer(steps[0].kernel.body, dtype)
        for at, (op, *_) in enumerate(differing):
            Rewriter.replace_op(op, loop.Load.make([buffer], op.result_types, op.location, at=at))
    return tables


def _merge(steps: Sequence[_Step], calls: dict[loop.Kernel, list[host.Call]]) -> None:
    arguments: list[tuple[Sequence[SSAValue], Arguments]] = []
    for step, sizes, tables in zip(
        steps, _lift_offsets(steps), _lift_constants(steps), strict=True
    ):
        own = calls[step.kernel]
        Rewriter.insert_op(tables, InsertPoint.at_start(function_of(own[0]).body.block))
        for call in own:
            operands = [*call.operands, *(table.result for table in tables)]
            arguments.append((operands, size_arguments(step.kernel, call) | sizes))
    replace_calls(steps[0].kernel, [x for step in steps for x in calls[step.kernel]], arguments)
    for step in steps[1:]:
        Rewriter.erase_op(step.kernel)


def merge_unrolled(module: ModuleOp) -> None:
    """Gives each large group of similar kernels, which are not yet tiled, one kernel to call."""
    calls = calls_by_kernel(module)
    by_length: dict[object, list[tuple[loop.Kernel, list[Operation]]]] = defaultdict(list)
    for kernel in calls if len(calls) >= FEWEST_STEPS else ():
        ops = list(walk(kernel))
        if kernel.work is None:
            by_length[function_of(calls[kernel][0]), len(ops)].append((kernel, ops))
    writers = Counter(x for each in calls.values() for x in each[0].written)

    def is_update(kernel: loop.Kernel) -> bool:
        return any(writers[x] >= FEWEST_STEPS for x in calls[kernel][0].operands)

    for candidates in (each for each in by_length.values() if len(each) >= FEWEST_STEPS):
        groups = Table[list[_Step]]()
        for form, step in (_describe(x, ops, is_update(x)) for x, ops in candidates):
            groups.share(form, list)[0].append(step)
        for steps in groups:
            if len(steps) >= FEWEST_STEPS:
                _merge(steps, calls)
