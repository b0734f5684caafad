"""The `simt` dialect: what the threads of a GPU block do together.

It is used in a `loop.kernel` that has `threads`. There a `loop.local` is shared by the block, or by
its cluster if the kernel has those.
"""

from xdsl.ir import Dialect

from fusec.dialects import loop
from fusec.dialects.dtypes import BOOL
from fusec.dialects.errors import FusecError
from fusec.dialects.lane_types import lanes_in, require_element, require_results, require_same
from fusec.dialects.op import INDEX, Op, any_number, one_of, param

WARP = 32


class Barrier(Op):
    """Waits for all the threads that share the locals. They then see each other's stores.

    In a cluster it is much quicker if it `orders` only the stores to locals, or none.
    """

    name = "simt.barrier"
    orders = param(one_of("all", "locals", "none"), "all")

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


class EachLane(loop.Scope):
    """Runs its body in the whole warp, once for each of its threads whose operand is true.

    `var` is that thread's place in the warp, and rises. The whole warp must take part.
    """

    name = "simt.each_lane"
    arity = 1
    var = param(loop.NAME)

    def binds(self) -> list[str]:
        return [self.var.text]

    def check(self) -> None:
        super().check()
        if lanes_in(self.operands[0]) != (BOOL, 1):
            raise FusecError(f"its operand must be an i1, not {self.operands[0].type}")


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


SIMT = Dialect("simt", [Barrier, Shuffle, EachLane, Pack, Immediate])
