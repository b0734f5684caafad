"""xDSL's internals are as `fusec._private.xdsl` takes them to be."""

import pytest
from xdsl.context import Context
from xdsl.dialects import arith, builtin, test
from xdsl.ir import Block, Operation, Region
from xdsl.pattern_rewriter import RewritePattern

from fusec._private import xdsl


class Lean(xdsl.LeanOperation):
    name = "test.lean"


class Stock(Operation):
    name = "test.stock"


def uses(value):
    return [(use.operation, use.index) for use in value.uses]


@pytest.mark.parametrize("kind", [Lean, Stock])
def test_a_new_op_has_every_field_that_xdsl_would_give_it(kind):
    (x,) = Block(arg_types=[builtin.f32]).args
    op = xdsl.new_op(kind, [x, x], [builtin.i1])
    stock = Stock.create(operands=[x, x], result_types=[builtin.i1])
    for name in vars(stock).keys() - {"results", "_operand_uses"}:
        assert getattr(op, name) == getattr(stock, name), name
    assert {(op, 0), (op, 1)} < set(uses(x))
    assert (op.results[0].type, op.results[0].owner) == (builtin.i1, op)


def test_operands_of_a_lean_op_follow_xdsl_s_ways_of_replacing_them():
    x, y, z = Block(arg_types=[builtin.f32] * 3).args
    op = Lean.create(operands=[x, x])
    op.operands[1] = y
    x.replace_all_uses_with(z)
    assert tuple(op.operands) == (z, y)
    assert (uses(x), uses(y), uses(z)) == ([], [(op, 1)], [(op, 0)])
    op.erase()
    assert not uses(y)


def test_appending_and_walking_agree_with_xdsl():
    inner = [Block([Lean.create()]), Block([test.TestOp()])]
    ops, block = [Lean.create(), Lean.create(regions=[Region(inner)]), test.TestOp()], Block()
    for op in ops:
        xdsl.append(block, op)
    root = test.TestOp(regions=[Region(block)])
    assert list(block.ops) == ops == list(reversed(block.ops))[::-1]
    assert (ops[1].prev_op, ops[1].next_op, ops[1].parent) == (ops[0], ops[2], block)
    assert list(xdsl.walk(root)) == [root, *ops[:2], *(x.first_op for x in inner), ops[2]]
    assert xdsl.blocks_in(root) == [block, *inner]


def test_the_fields_of_values_and_attributes():
    values = *Block(arg_types=[builtin.f32]).args, *test.TestOp(result_types=[builtin.f32]).results
    assert [getattr(x, xdsl.TYPE_FIELD) for x in values] == [builtin.f32] * 2
    assert vars(xdsl.new_data(builtin.StringAttr, "a")) == vars(builtin.StringAttr("a"))


def test_the_parser_calls_each_check():
    seen = []

    class Parser(xdsl.CheckingParser):
        check_alias = check_dense_shape = check_integer_width = seen.append

    context = Context()
    for dialect in (builtin.Builtin, arith.Arith):
        context.load_dialect(dialect)
    Parser(context, "  !t = i7\n%0 = arith.constant dense<1.0> : tensor<2x3xf32>").parse_module()
    assert seen == [7, 2, (2, 3)]


@pytest.mark.parametrize("backwards", [False, True])
def test_the_driver_offers_only_the_candidates_and_in_order(backwards):
    ops, seen = [test.TestOp() for _ in range(3)], []

    class Watch(RewritePattern):
        def match_and_rewrite(self, op, rewriter):
            seen.append(op)

    class Walker(xdsl.SelectiveWalker):
        def is_candidate(self, op):
            return op is not ops[1]

    Walker(Watch(), walk_reverse=backwards).rewrite_region(builtin.ModuleOp(ops).body)
    assert seen == ops[:: -2 if backwards else 2]
