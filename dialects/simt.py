"""The `simt` dialect: what the threads of a GPU block do together.

It is used in a `loop.kernel` that has `threads`. There a `loop.local` is shared by the block.
"""

from xdsl.ir import Dialect

from fusec.dialects import loop
from fusec.dialects.op import INDEX, Op, any_number, param

WARP = 32


class Barrier(Op):
    """Waits for all the block's threads, and makes their stores visible to each other."""

    name = "simt.barrier"


class Shuffle(Op):
    """The operand as this warp's thread `at`, modulo 32, has it. The whole warp must take part."""

    name = "simt.shuffle"
    arity = 1
    subscript = "at"
    at = param(INDEX)


class Pack(Op):
    """A vector of the operands, for one wide store."""

    name = "simt.pack"
    arity = any_number(2)


class Immediate(Op):
    """The one element of a buffer whose caller passes that element in place of an address."""

    name = "simt.immediate"
    arity = 1

    def check(self) -> None:
        loop.element_of(self.operands[0])


SIMT = Dialect("simt", [Barrier, Shuffle, Pack, Immediate])
