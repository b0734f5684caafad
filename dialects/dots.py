"""The kinds of dot-product instruction. Each adds a few narrow products into every 32-bit lane."""

from typing import NamedTuple

from fusec.dialects.dtypes import BF16, F32, I8, I16, I32, U8, DType
from fusec.dialects.op import one_of


class DotKind(NamedTuple):
    first: DType
    second: DType
    instructions: tuple[str, ...]
    """The instructions of a target's description that do it. Every target does one with none."""

    @property
    def accumulator(self) -> DType:
        return F32 if self.first.is_float else I32

    @property
    def group(self) -> int:
        """The number of terms in a lane."""
        return 32 // self.first.bits


DOTS = {
    "bf16": DotKind(BF16, BF16, ("dot-bf16",)),
    "i16": DotKind(I16, I16, ()),
    "i8": DotKind(I8, I8, ("dot-signed-i8",)),
    "ui8_i8": DotKind(U8, I8, ("dot-i8",)),
    "i8_ui8": DotKind(I8, U8, ("dot-i8",)),
    # The second factor is below 32, so that a sum of up to eight products fits 16 bits.
    "i8_ui5": DotKind(I8, U8, ("dot-i8", "dot-i7")),
}
DOT = one_of(*DOTS)
