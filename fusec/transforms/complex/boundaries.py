"""Expands the complex tensors that control flow passes on, and those that come from outside."""

from collections.abc import Sequence
from functools import partial

from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.dialects.control import STRUCTURED, inner_blocks, terminator_of
from fusec.dialects.dtypes import as_pairs
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.complex import AsComplex, AsPairs, Complex
from fusec.dialects.graph.complex_arithmetic import Parts
from fusec.dialects.graph.control import (
    BindShape,
    CallHost,
    ControlOp,
    ForgetShape,
    is_sized,
    pattern_of,
    unsized_type,
)
from fusec.dialects.graph.parameters import Origin, Parameter, derived_key, parameter
from fusec.dialects.tensors import Spec, pairs_spec, spec_of, tensor_type
from fusec.transforms.complex.forms import is_complex
from fusec.transforms.patterns import Pattern


def _builder(rewriter: PatternRewriter, op: Operation, point: InsertPoint) -> GraphBuilder:
    return GraphBuilder(partial(rewriter.insert, insertion_point=point), op.location)


def pairs_type(value: SSAValue) -> Attribute:
    if is_sized(value.type):
        return tensor_type(pairs_spec(spec_of(value)))
    shape, dtype = pattern_of(value.type)
    return unsized_type([*(n if isinstance(n, int) else None for n in shape), 2], dtype.real)


def _is_split(value: SSAValue) -> bool:
    """Returns whether the value is passed on as planes. An unsized one has only one owner."""
    return is_sized(value.type) and is_complex(value)


def _passed_types(value: SSAValue) -> list[Attribute]:
    if _is_split(value):
        return [tensor_type(Spec(spec_of(value).shape, spec_of(value).dtype.real))] * 2
    return [pairs_type(value) if is_complex(value) else value.type]


def _passed(values: Sequence[SSAValue], builder: GraphBuilder) -> list[SSAValue]:
    split = (
        [y.value for y in Parts.of(Tensor(builder, x))] if _is_split(x) else [x] for x in values
    )
    return [x for each in split for x in each]


def _received(
    old: Sequence[SSAValue], new: Sequence[SSAValue], builder: GraphBuilder
) -> list[SSAValue]:
    given = (Tensor(builder, x) for x in new)
    return [
        (next(given).apply(Complex, next(given)) if _is_split(x) else next(given)).value
        for x in old
    ]


class CarryPlanes(Pattern[Operation]):
    """A loop or a branch passes on each complex tensor as its two planes."""

    root = STRUCTURED

    def rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        blocks = inner_blocks(op)
        if not any(map(is_complex, (*op.results, *(x for block in blocks for x in block.args)))):
            return
        for block in blocks:
            self._split_block(block, rewriter)
        new = op.create(
            operands=_passed(op.operands, _builder(rewriter, op, InsertPoint.before(op))),
            result_types=[each for x in op.results for each in _passed_types(x)],
            properties=op.properties,
            attributes=op.attributes,
            regions=[op.detach_region(region) for region in list(op.regions)],
        )
        new.location = op.location
        rewriter.insert(new, InsertPoint.before(op))
        builder = _builder(rewriter, op, InsertPoint.before(op))
        rewriter.replace(op, [], _received(op.results, new.results, builder))

    def _split_block(self, block: Block, rewriter: PatternRewriter) -> None:
        end, old = terminator_of(block), block.args
        end.operands = _passed(end.operands, _builder(rewriter, end, InsertPoint.before(end)))
        new = [block.insert_arg(each, len(block.args)) for x in old for each in _passed_types(x)]
        builder = _builder(rewriter, end, InsertPoint.at_start(block))
        for argument, value in zip(old, _received(old, new, builder), strict=True):
            argument.replace_all_uses_with(value)
            block.erase_arg(argument)


class PassPairs(Pattern[ControlOp]):
    """A call of the host, and a tensor whose sizes have no names, keep to interleaved pairs."""

    root = (ForgetShape, BindShape, CallHost)

    def rewrite(self, op: ControlOp, rewriter: PatternRewriter) -> None:
        taken = tuple(n for n, x in enumerate(op.operands) if _is_split(x))
        given = tuple(n for n, x in enumerate(op.results) if is_complex(x))
        if not taken and not given:
            return
        builder = _builder(rewriter, op, InsertPoint.before(op))
        operands = [
            Tensor(builder, x).apply(AsPairs).value if _is_split(x) else x for x in op.operands
        ]
        types = [pairs_type(x) if is_complex(x) else x.type for x in op.results]
        builder.insert(new := type(op).make(operands, types, op.location, **op.stated))
        if isinstance(new, CallHost):
            new.complex_operands, new.complex_results = taken, given
        results = [
            Tensor(builder, x).apply(AsComplex).value if _is_split(old) else x
            for old, x in zip(op.results, new.results, strict=True)
        ]
        rewriter.replace(op, [], results)


class PairParameter(Pattern[Parameter]):
    """A complex parameter is a view of its own array, as pairs."""

    root = Parameter

    def rewrite(self, op: Parameter, rewriter: PatternRewriter) -> None:
        if not op.spec.dtype.is_complex:
            return
        builder = _builder(rewriter, op, InsertPoint.before(op))
        if op.is_bound:
            origin = Origin(is_borrowed=op.origin.is_borrowed)
            pairs = parameter(builder, derived_key([op.key], "pairs"), as_pairs(op.array), origin)
        else:
            pairs = builder.op(Parameter, spec=pairs_spec(op.spec), key=op.key)
        rewriter.replace(op, [], [pairs.apply(AsComplex).value])
