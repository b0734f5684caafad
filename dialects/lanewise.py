"""The `loop` dialect's ops on scalars and vectors, where xDSL's `arith` takes only scalars."""

from xdsl.irdl import traits_def
from xdsl.traits import Pure

from fusec.dialects.op import Op, one_of, param


class Lanewise(Op):
    traits = traits_def(Pure())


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


class Select(Lanewise):
    """`arith.select`."""

    name = "loop.select"
    arity = 3


class Convert(Lanewise):
    """The conversion to, from or between integers that LLVM calls `kind`."""

    name = "loop.convert"
    arity = 1
    kind = param(one_of("sext", "zext", "trunc", "sitofp", "uitofp", "fptosi", "fptoui"))


class RemF(Lanewise):
    """C's `fmod`."""

    name = "loop.remf"
    arity = 2


class PairProducts(Lanewise):
    """Each i32 holds two i16. Gives the product of the low ones plus that of the high ones."""

    name = "loop.pair_products"
    arity = 2


OPS = (Compare, Select, Convert, RemF, PairProducts)
