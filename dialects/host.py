"""The `host` dialect: the program that allocates tensors and launches kernels on them.

At this level a tensor value stands for its storage, which kernels write to.
"""

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import NoTerminator

from fusec.dialects.errors import ERRORS_BY_NAME, FusecError
from fusec.dialects.op import (
    FLAG,
    INDICES,
    INTEGER,
    INTEGERS,
    TEXT,
    Op,
    any_number,
    list_of,
    one_of,
    optional,
    param,
)
from fusec.dialects.tensors import spec_of


class Alloc(Op):
    """Dense storage with the given `strides`, in elements. It starts as garbage unless `zeroed`."""

    name = "host.alloc"
    strides = param(INDICES, ())
    zeroed = param(FLAG, False)

    def check(self) -> None:
        if len(self.results) != 1 or spec_of(self.result).rank != len(self.strides):
            raise FusecError("needs one result, with a stride for each axis")


class Call(Op):
    """Runs the whole grid of a kernel. `writes` lists the operands that it may store to."""

    name = "host.call"
    arity = any_number()
    kernel = param(TEXT)
    sizes = param(INDICES, ())
    writes = param(INTEGERS, ())

    @property
    def written(self) -> list[SSAValue]:
        return [self.operands[position] for position in self.writes]


class Launch(Op):
    """Calls that do not depend on each other, shared among the threads as one job."""

    name = "host.launch"
    traits = traits_def(NoTerminator())
    has_region = True

    @property
    def calls(self) -> list[Call]:
        return [op for op in self.body.ops if isinstance(op, Call)]

    def check(self) -> None:
        if len(self.calls) != len(self.body.ops):
            raise FusecError("may hold only host.call ops")


class Gemm(Op):
    """`(a, b, c)`: has the target's BLAS store `a @ b` in `c`, row-major.

    `sizes` are the batch's, then the rows, the columns and the depth. For each of `a` and `b` there
    is an offset, and `strides` along the batch and then its own two axes, all in elements.
    """

    name = "host.gemm"
    arity = 3
    sizes = param(INDICES)
    offsets = param(INDICES)
    strides = param(list_of("a list of strides for each operand", INDICES))

    def check(self) -> None:
        lengths = [len(self.offsets), *map(len, self.strides)]
        if len(self.sizes) < 3 or lengths != [2, *[len(self.sizes) - 1] * 2]:
            raise FusecError("needs three sizes or more, and each operand's offset and strides")


class Check(Op):
    """Stops the program with an error if its operand, a flag, is set.

    `order` is that of the `graph.check` that it reports. The check of a gather has none.
    """

    name = "host.check"
    arity = 1
    message = param(TEXT)
    error = param(one_of(*ERRORS_BY_NAME), "IndexError")
    order = optional(INTEGER)

    def failure(self) -> FusecError:
        return ERRORS_BY_NAME[self.error](self.message, self.location)


HOST = Dialect("host", [Alloc, Call, Launch, Gemm, Check])
