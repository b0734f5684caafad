"""Fits a contraction to the bf16 dot instruction, where its operands have not been made to suit it.

One that is passed in a local cannot be padded or transposed beforehand. So an odd last term is
added by a nest of its own, and a pair of terms that lie apart is put together in a second local.
"""

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import loop
from fusec.dialects.index import coefficient, exact_quotient, names, substitute, variable
from fusec.dialects.scalar import ScalarBuilder
from fusec.lowering.accumulator import Accumulator
from fusec.targets.cpu.schedule import sweep_totals
from fusec.targets.cpu.schedule.contraction import Contraction, contractions_in


def _peel(contraction: Contraction) -> None:
    nest, reduce, term = contraction.nest, contraction.reduce, contraction.last_term
    extents = nest.extents
    whole = extents[term] // contraction.group * contraction.group
    rest = loop.Nest.make(
        location=nest.location,
        loops=loop.pairs({name: n for name, n in extents.items() if name != term}),
        vector=variable(contraction.columns),
    )
    *ops, _ = nest.body.ops
    copies: dict[SSAValue, SSAValue] = {}
    rest.body.add_ops(op.clone(copies) for op in ops)
    scalars, dtype = ScalarBuilder(rest.body), Accumulator.of(reduce).dtype
    # A micro-kernel with no terms stores nothing.
    when = () if reduce.resume else (variable(term) - 1,)
    total = sweep_totals.load(scalars, reduce.buffer, reduce.at, dtype, when)
    total += scalars.wrap(copies[reduce.operands[0]], dtype)
    scalars.insert(loop.Store.make([total.value, reduce.buffer], at=reduce.at))
    steps = loop.For.make(var=variable(term), start=whole, stop=extents[term])
    steps.body.add_op(rest)
    Rewriter.insert_op(steps, InsertPoint.after(nest))
    nest.loops = loop.pairs(extents | {term: whole})


def _interleave(contraction: Contraction, load: loop.Load) -> None:
    """Has the contraction read a copy of a local whose rows are its terms, two by two."""
    nest, term, source = contraction.nest, contraction.last_term, load.buffer.owner
    row, stride = next(iter(names(load.at) - {term}), ""), coefficient(load.at, term) or 0
    if not isinstance(source, loop.Local) or load.at != variable(row) + stride * variable(term):
        return
    local = loop.Local.make((), source.result_types, size=source.size)
    Rewriter.insert_op(local, InsertPoint.after(source))
    pair, member = variable(f"{term}.pair"), variable(f"{term}.member")
    loops = (pair, nest.extents[term] // 2), (variable(row), nest.extents[row]), (member, 2)
    copying = loop.Nest.make(
        location=nest.location, loops=loops, vector=variable(row), unroll=(member,)
    )
    (copy := load.clone()).at = substitute(load.at, {term: 2 * pair + member})
    at = 2 * (stride * pair + variable(row)) + member
    copying.body.add_ops([copy, loop.Store.make([copy.result, local.result], at=at)])
    Rewriter.insert_op(copying, InsertPoint.before(nest))
    load.operands = [local.result]
    load.at = substitute(at, {pair.text: variable(term) // 2, member.text: variable(term) % 2})


def pair_local_terms(kernel: loop.Kernel) -> None:
    """Takes a tiled kernel."""
    for each in contractions_in(kernel):
        extents, load = each.nest.extents, each.plain_load(0)
        has_one_axis = len(extents.keys() - names(each.reduce.at)) == 1
        if each.reduce.dot != "bf16" or load is None or not has_one_axis:
            continue
        if exact_quotient(extents[each.last_term], each.group) is None:
            _peel(each)
        if coefficient(load.at, each.last_term) != 1:
            _interleave(each, load)
