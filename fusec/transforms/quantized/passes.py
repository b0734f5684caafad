"""The pass `fold-qdq`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from fusec._private.xdsl import walk
from fusec.dialects.nn.quantization import Dequantize
from fusec.transforms.patterns import Pattern, PatternPass, apply_patterns
from fusec.transforms.quantized.moves import CancelRequantize, QuantizeBeforeMove
from fusec.transforms.quantized.products import FormIntegerConv, FormIntegerMatMul
from fusec.transforms.quantized.signs import QuantizeUnsigned
from fusec.transforms.simplify import Simplify


@dataclass(frozen=True)
class FoldQdq(PatternPass):
    """Makes the products, convolutions and moves of dequantised tensors work on their integers."""

    name = "fold-qdq"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [CancelRequantize(), QuantizeBeforeMove(), FormIntegerMatMul(), FormIntegerConv()]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(isinstance(each, Dequantize) for each in walk(op)):
            apply_patterns(op, [QuantizeUnsigned()], repeat=False)
            super().apply(ctx, op)
            Simplify().apply(ctx, op)  # Layers that shared an input share its integers again.
