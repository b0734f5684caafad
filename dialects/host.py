"""The `host` dialect: the program that allocates tensors and launches kernels on them.

At this level a tensor value stands for its storage, which kernels write to.
"""

from collections.abc import Mapping, Sequence
from typing import Self

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator

from fusec.dialects.dtypes import BOOL, I64, U8
from fusec.dialects.errors import ERRORS_BY_NAME, FusecError, FusecMemoryError
from fusec.dialects.graph.control import ControlOp, unmet_error
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import (
    Index,
    calls,
    evaluate,
    least_value,
    maximum,
    memoized,
    names,
    product,
    terms,
)
from fusec.dialects.op import (
    FLAG,
    INDEX,
    INDICES,
    INTEGER,
    INTEGERS,
    SIZE_NAME,
    TEXT,
    TEXTS,
    Op,
    any_number,
    list_of,
    one_of,
    optional,
    param,
    parse_operands,
)
from fusec.dialects.tensors import Spec, spec_of


@memoized
def _at_least_one(size: Index) -> Index:
    """Returns a formula for `max(size, 1)` in which no factor and no coefficient is negative."""
    is_plain = not calls(size) and all(scale > 0 for scale in terms(size).values())
    is_positive = is_plain and evaluate(size, {x: least_value(x) for x in names(size)}) > 0
    return size if is_positive or size == 0 else maximum(size, 1)


class Buffer(Op):
    """Dense storage with the given `strides`, in elements. It starts as garbage unless `zeroed`."""

    strides = param(INDICES, ())
    zeroed = param(FLAG, False)

    @property
    def capacity(self) -> Index:
        """The buffer's size in bytes.

        An extent of 0 counts as 1, as kernels clamp and then read.
        """
        spec = spec_of(self.result)
        return product(map(_at_least_one, spec.shape)) * spec.dtype.numpy.itemsize

    def check(self) -> None:
        if len(self.results) != 1 or spec_of(self.result).rank != len(self.strides):
            raise FusecError("needs one result, with a stride for each axis")


class Alloc(Buffer):
    """New memory. It lasts until the function returns, or a `host.collect` frees it."""

    name = "host.alloc"

    @property
    def members(self) -> "list[Buffer]":
        """The views of an arena, or else the op itself."""
        views: list[Buffer] = [
            x.operation for x in self.result.uses if isinstance(x.operation, View)
        ]
        return views or [self]

    def too_large(self, sizes: Mapping[str, int], room: str = "any memory") -> FusecError:
        """Returns the error for memory that cannot be had. It blames an arena's largest tensor."""
        largest = max(self.members, key=lambda op: evaluate(op.capacity, sizes))
        spec = spec_of(largest.result)
        values = [f"{x} = {sizes[x]}" for x in sorted(names(spec.size))]
        detail = f", with {', '.join(values)}" if values else ""
        return FusecMemoryError(f"{spec} is too large for {room}{detail}", largest.location)


class View(Buffer):
    """The part of an arena, a tensor of bytes, that starts at `offset`."""

    name = "host.view"
    arity = 1
    offset = param(INDEX, 0)

    def check(self) -> None:
        super().check()
        arena = spec_of(self.operands[0])
        if not isinstance(self.operands[0].owner, Alloc) or (arena.rank, arena.dtype) != (1, U8):
            raise FusecError("its operand must be a host.alloc of rank 1 and type ui8")
        for room in self.offset, arena.size - self.offset - self.capacity:
            if isinstance(room, int) and room < 0:
                raise FusecError(f"{spec_of(self.result)} at {self.offset} leaves its arena")


class Define(ControlOp):
    """Gives the expression `value` the name `size`, for the rest of the block."""

    name = "host.define"
    size = param(SIZE_NAME)
    value = param(INDEX)

    def binds(self) -> list[str]:
        return [self.size.text]

    def check(self) -> None:
        if self.size.text in names(self.value):
            raise FusecError(f"{self.size} is defined by itself")


class Collect(Op):
    """Frees the memory that has been allocated since the enclosing loop, branch or function began,
    except for that which an operand stands for."""

    name = "host.collect"
    arity = any_number()

    def check(self) -> None:
        if self.results or not all(isinstance(x.type, TensorType) for x in self.operands):
            raise FusecError("takes tensors, and has no results")

    def print(self, printer: Printer) -> None:
        printer.print_string(" keep")
        with printer.in_parens():
            printer.print_list(self.operands, printer.print_ssa_value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        parser.parse_keyword("keep")
        with parser.in_parens():
            return cls.make(parse_operands(parser))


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
    """Calls that do not depend on each other, shared among the threads as one job.

    A profile counts the work of the kernels that it stands for `steps` times.
    """

    name = "host.launch"
    traits = traits_def(NoTerminator())
    has_region = True
    steps = param(INDEX, 1)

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
        a, b, c = map(spec_of, self.operands)
        if self.results or not a.dtype.is_float or not a.dtype is b.dtype is c.dtype:
            raise FusecError(f"takes floats of one type and has no result, got {a}, {b} and {c}")
        if isinstance(excess := c.size - product(self.sizes[:-1]), int) and excess:
            raise FusecError(f"a product of shape {list(self.sizes[:-1])} cannot be stored in {c}")
        if isinstance(self.operands[2].owner, Data):
            raise FusecError("operand 2 is a constant, so it cannot be written")


class Check(Op):
    """Stops the program with an error if its operand, a flag, is set.

    `order` is that of the `graph.check` that it reports. The check of a gather has none.
    """

    name = "host.check"
    arity = 1
    message = param(TEXT)
    error = param(one_of(*ERRORS_BY_NAME), "IndexError")
    order = optional(INTEGER)

    def check(self) -> None:
        flag, wanted = spec_of(self.operands[0]), Spec((), BOOL)
        if self.results or flag != wanted:
            raise FusecError(f"takes {wanted} and has no result, got {flag}")

    def failure(self) -> FusecError:
        return ERRORS_BY_NAME[self.error](self.message, self.location)


class Failure(Op):
    """An error that a kernel may report, with the values of the sizes that are `shown`.

    It stands for a `host.check` or a `graph.require`, whose parameters it has.
    """

    name = "host.failure"
    message = param(TEXT)
    error = param(one_of(*ERRORS_BY_NAME), "IndexError")
    is_guess = param(FLAG, False)
    shown = param(TEXTS, ())

    def check(self) -> None:
        if self.results or not isinstance(self.parent_op(), Report):
            raise FusecError("must stand in a host.report, and has no result")

    def failure(self, values: Sequence[int]) -> FusecError:
        sizes = dict(zip(self.shown, values, strict=False))
        return unmet_error(self.message, self.error, self.is_guess, sizes, self.location)


class Report(Op):
    """Stops the program if a kernel has failed, as the first element of its operand tells.

    That element is 0, or else counts to one of the failures from 1. The values to show follow it.
    """

    name = "host.report"
    traits = traits_def(NoTerminator())
    arity = 1
    has_region = True

    @property
    def failures(self) -> list[Failure]:
        return [op for op in self.body.ops if isinstance(op, Failure)]

    def check(self) -> None:
        if self.results or len(self.failures) != len(self.body.ops):
            raise FusecError("may hold only host.failure ops, and has no result")
        wanted = Spec((1 + max((len(op.shown) for op in self.failures), default=0),), I64)
        if spec_of(self.operands[0]) != wanted:
            raise FusecError(f"takes {wanted}, got {spec_of(self.operands[0])}")


HOST = Dialect("host", [Alloc, View, Define, Collect, Call, Launch, Gemm, Check, Failure, Report])
