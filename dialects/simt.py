"""The `simt` dialect: what the threads of a GPU block do together.

It is used in a `loop.kernel` that has `threads`. There a `loop.local` is shared by the block.
"""

from xdsl.ir import Dialect

from fusec.dialects import loop
from fusec.dialects.errors import FusecError
from fusec.dialects.lane_types import lanes_in, require_element, require_results, require_same
from fusec.dialects.op import INDEX, Op, any_number, param

WARP = 32


class Barrier(Op):
    """Waits for all the block's threads, and makes their stores visible to each other."""

    name = "simt.barrier"

    def check(self) -> None:
        require_results(self, 0)


class Shuffle(Op):
    """The operand as this warp's thread `at`, modulo 32, has it. The whole warp must take part."""

    name = "simt.shuffle"
    arity = 1
    subscript = "at"
    at = param(INDEX)

    def check(self) -> None:
        require_results(self, 1)
        require_same(self.operands[0], self.result, roles="the operand and the result")
        dtype, lanes = lanes_in(self.result)
        if lanes != 1 or dtype.bits < 32:
            raise FusecError(f"moves a scalar of 32 or 64 bits, not {self.result.type}")


class Pack(Op):
    """A vector of the operands, for one wide store."""

    name = "simt.pack"
    arity = any_number(2)

    def check(self) -> None:
        require_results(self, 1)
        require_same(*self.operands, roles="the operands")
        (dtype, lanes), count = lanes_in(self.operands[0]), len(self.operands)
        if lanes != 1 or lanes_in(self.result) != (dtype, count):
            raise FusecError(f"{count} of {self.operands[0].type} make no {self.result.type}")


class Immediate(Op):
    """The one element of a buffer whose caller passes that element in place of an address."""

    name = "simt.immediate"
    arity = 1

    def check(self) -> None:
        require_results(self, 1)
        buffer = self.operands[0]
        require_element(self.result, loop.element_of(buffer), f"a value of {buffer.type}")
        if lanes_in(self.result)[1] != 1:
            raise FusecError(f"gives a scalar, not {self.result.type}")


SIMT = Dialect("simt", [Barrier, Shuffle, Pack, Immediate])
