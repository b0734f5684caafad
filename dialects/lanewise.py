"""The `loop` dialect's ops on scalars and vectors, where xDSL's `arith` takes only scalars."""

from xdsl.irdl import traits_def
from xdsl.traits import Pure

from fusec.dialects.dots import DOT, DOTS
from fusec.dialects.dtypes import BOOL, F32, F64, I64, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.lane_types import (
    lanes_in,
    require_element,
    require_results,
    require_same,
    require_same_lanes,
)
from fusec.dialects.op import FLAG, TEXT, Op, any_number, one_of, optional, param
from fusec.dialects.scalar_functions import scalar_function


class Lanewise(Op):
    traits = traits_def(Pure())

    def check_form(self) -> None:
        super().check_form()
        require_results(self, 1)
        for operand in self.operands:
            require_same_lanes(operand, self.result)


class Compare(Lanewise):
    """`arith.cmpi` or `arith.cmpf`, with the same predicates."""

    name = "loop.compare"
    arity = 2
    predicate = param(
        one_of(
            *(f"{kind}{order}" for kind in "sou" for order in ("lt", "le", "gt", "ge")),
            *("eq", "ne", "oeq", "une", "uno"),
        )
    )

    def check(self) -> None:
        require_same(*self.operands, roles="the operands")
        require_element(self.result, BOOL, "the result")
        dtype, _ = lanes_in(self.operands[0])
        if dtype.is_float != (self.predicate[0] == "o" or self.predicate in ("une", "uno")):
            raise FusecError(f"the predicate '{self.predicate}' is not for {dtype}")


class Select(Lanewise):
    """`arith.select`. If its condition is `rare`, it may become a branch that is predicted."""

    name = "loop.select"
    arity = 3
    rare = param(FLAG, False)

    def check(self) -> None:
        require_element(self.operands[0], BOOL, "the condition")
        require_same(*self.operands[1:], self.result, roles="the choices and the result")


class Convert(Lanewise):
    """The conversion to, from or between integers that LLVM calls `kind`.

    A `trunc` of a value that fits may name the extension that it is `undone_by`.
    """

    name = "loop.convert"
    arity = 1
    kind = param(one_of("sext", "zext", "trunc", "sitofp", "uitofp", "fptosi", "fptoui"))
    undone_by = optional(one_of("sext", "zext"))

    def check(self) -> None:
        (source, _), (result, _) = lanes_in(self.operands[0]), lanes_in(self.result)
        kinds = self.kind.startswith("fp"), self.kind.endswith("fp")
        direction = {"sext": 1, "zext": 1, "trunc": -1}.get(self.kind)
        is_resized = direction is None or direction * (result.bits - source.bits) > 0
        if (source.is_float, result.is_float) != kinds or not is_resized:
            raise FusecError(f"'{self.kind}' cannot convert {source} to {result}")


class RemF(Lanewise):
    """C's `fmod`."""

    name = "loop.remf"
    arity = 2

    def check(self) -> None:
        require_same(*self.operands, self.result, roles="the operands and the result")
        if not lanes_in(self.result)[0].is_float:
            raise FusecError(f"takes floats, not {self.result.type}")


class Special(Lanewise):
    """The special function of floats that `graph` has under this name, and `math` lacks."""

    name = "loop.special"
    arity = 1
    function = param(one_of("erfc", "lgamma", "ndtr", "log_ndtr"))

    def check(self) -> None:
        require_same(self.operands[0], self.result, roles="the operand and the result")
        if lanes_in(self.result)[0] not in (F32, F64):
            raise FusecError(f"takes f32 or f64, not {self.result.type}")


class Scale(Lanewise):
    """`x * 2^n`, rounded once. `n` is a float that holds a whole number. Vectors fill 512 bits."""

    name = "loop.scale"
    arity = 2

    def check(self) -> None:
        require_same(*self.operands, self.result, roles="the operands and the result")
        if not self.suits(*lanes_in(self.result)):
            raise FusecError(f"takes multiples of 512 bits of f32 or f64, not {self.result.type}")

    @staticmethod
    def suits(dtype: DType, lanes: int) -> bool:
        return dtype in (F32, F64) and dtype.bits * lanes % 512 == 0 and lanes.bit_count() == 1


class Pack(Lanewise):
    """The lanes of the first operand at which the second is true, in order, and then any values."""

    name = "loop.pack"
    arity = 2

    def check(self) -> None:
        require_same(self.operands[0], self.result, roles="the first operand and the result")
        require_element(self.operands[1], BOOL, "the mask")
        if lanes_in(self.result)[1] == 1:
            raise FusecError("takes vectors")


class Call(Lanewise):
    """The bits that a `graph.call_scalar` gives, where the first operand is true, and else 0."""

    name = "loop.call"
    arity = any_number(2)
    callee = param(TEXT)

    def check(self) -> None:
        require_element(self.result, I64, "the result")
        wanted = (BOOL, *scalar_function(self.callee).parameters)
        if [lanes_in(x)[0].scalar_type for x in self.operands] != [x.scalar_type for x in wanted]:
            raise FusecError(f"takes {', '.join(map(str, wanted))}")


class Dot(Lanewise):
    """The first operand plus, in each lane, the products of a group of lanes of the next two.

    A second pair of factors may follow. The first of a pair may have just one group, for every
    lane. Integers wrap, and floats may be flushed.
    """

    name = "loop.dot"
    arity = range(3, 6)
    kind = param(DOT)

    def check_form(self) -> None:
        Op.check_form(self)
        require_results(self, 1)

    def check(self) -> None:
        (so_far, *factors), kind = self.operands, DOTS[self.kind]
        require_same(so_far, self.result, roles="the first operand and the result")
        require_element(so_far, kind.accumulator, "the first operand")
        if len(factors) % 2:
            raise FusecError("takes its factors in pairs")
        count = lanes_in(so_far)[1] * kind.group
        for a, b in zip(factors[::2], factors[1::2], strict=True):
            require_element(a, kind.first, "a first factor")
            require_element(b, kind.second, "a second factor")
            if lanes_in(b)[1] != count or lanes_in(a)[1] not in (count, kind.group):
                raise FusecError(f"needs {kind.group} lanes of each factor for one of the result")


OPS = (Compare, Select, Convert, RemF, Special, Scale, Pack, Call, Dot)
