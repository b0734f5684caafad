"""Stores signed activations as unsigned ones, which x86's dot instructions take as they are.

dequantize(quantize(x, s, z), s, z) = dequantize(quantize(x, s, z + 128), s, z + 128)
"""

from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.dialects.dtypes import I8, U8
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.nn.quantization import Dequantize, Quantize, Scaled
from fusec.dialects.placement import is_plain
from fusec.dialects.target import target_of
from fusec.dialects.tensors import Spec
from fusec.transforms.constants import is_constant
from fusec.transforms.patterns import Pattern, users
from fusec.transforms.simplify import uniform_value


def _unsigned_zero(op: Scaled) -> int | None:
    zero = uniform_value(op.operands[2]) if op.operands[2:] else 0
    return int(zero) + 128 if zero is not None and -128 <= zero < 128 else None


def _rebuilt(op: Scaled, x: Tensor, spec: Spec | None = None) -> Tensor:
    zero = _unsigned_zero(op)
    assert zero is not None
    scale = Tensor(x.builder, op.operands[1])
    return x.apply(type(op), scale, x.builder.fill(zero, U8), spec=spec, **op.stated)


class QuantizeUnsigned(Pattern[Quantize]):
    """It applies where the integers are only dequantised again, so that nothing sees them."""

    root = Quantize

    def rewrite(self, op: Quantize, rewriter: PatternRewriter) -> None:
        if op.spec.dtype is not I8 or target_of(op).architecture != "x86_64":
            return
        readers = [x for x in users(op.result) if isinstance(x, Dequantize) and is_plain(x)]
        is_private = all(use.operation in readers and use.index == 0 for use in op.result.uses)
        if not is_private or None in map(_unsigned_zero, (op, *readers)) or is_constant(op.result):
            return
        builder = GraphBuilder(rewriter.insert, op.location)
        q = _rebuilt(op, Tensor(builder, op.operands[0]), Spec(op.spec.shape, U8))
        for reader in readers:
            rewriter.insertion_point, builder.location = InsertPoint.before(reader), reader.location
            rewriter.replace(reader, [], [_rebuilt(reader, q).value])
        rewriter.erase(op)
