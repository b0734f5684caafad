"""The `loop` dialect: kernels as loops around `arith` and `math` ops.

Loop variables and sizes are names inside index expressions rather than SSA values, so that tiling
and vectorising are substitutions. Buffers are flat, and addressed in elements. In an op on vectors
the variable `lane` counts through the lanes.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType
from xdsl.ir import Attribute, Block, Dialect, SSAValue
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import IsolatedFromAbove, NoTerminator

from fusec.dialects import dtypes, lanewise, reducers
from fusec.dialects.dots import DOT
from fusec.dialects.dtypes import BOOL, F32, F64, I64, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.index import Expr, Index, variable
from fusec.dialects.lane_types import lanes_in, require_element, require_results, require_same
from fusec.dialects.op import (
    FLAG,
    INDEX,
    INDICES,
    INTEGER,
    TEXT,
    Kind,
    Op,
    list_of,
    one_of,
    optional,
    param,
    parse_params,
)
from fusec.dialects.reducers import Reducer

LANE = variable("lane")
THREAD = variable("thread")
PART = variable("part")
MOST_SCALARS = 16
"""The most elements of a local that registers are to hold."""

NAME = Kind[Expr]("a name", lambda v: isinstance(v, Expr) and {v.text} == v.names)
NAMES = list_of("a list of names", NAME)
_PAIR = Kind[tuple[Expr, Index]](
    "",
    lambda v: isinstance(v, tuple) and len(v) == 2 and NAME.accepts(v[0]) and INDEX.accepts(v[1]),
)
PAIRS = list_of("a list of [name, expression] pairs", _PAIR)


def pairs(extents: dict[str, Index]) -> tuple[tuple[Expr, Index], ...]:
    return tuple((variable(name), extent) for name, extent in extents.items())


def by_name(named: Sequence[tuple[Expr, Index]]) -> dict[str, Index]:
    return {name.text: value for name, value in named}


@cache
def buffer_type(dtype: DType) -> Attribute:
    return MemRefType(dtype.scalar_type, [DYNAMIC_INDEX])


def element_of(buffer: SSAValue) -> DType:
    if not isinstance(buffer.type, MemRefType) or buffer.type.element_type not in dtypes.BY_TYPE:
        raise FusecError(f"expected a buffer, got {buffer.type}")
    return dtypes.BY_TYPE[buffer.type.element_type]


class Scope(Op):
    """An op around a block of other loop ops."""

    traits = traits_def(NoTerminator())
    has_region = True

    def binds(self) -> list[str]:
        """Returns the names that the op defines for its body."""
        return []

    def check(self) -> None:
        require_results(self, 0)
        if self.body.args:
            raise FusecError("its block takes no arguments")


class Kernel(Scope):
    """A kernel, whose body runs once for every point of `grid`, in any order and on any thread.

    The caller gives the buffers and the `sizes`. Before tiling, the grid is the kernel's outer
    domain, and each nest lists the grid's variables among its own to show the order of memory.
    Tiling sets `work`, an estimate of the instructions that the whole grid runs. An `outlined`
    kernel holds loops and branches of the host's, and is scheduled already. One that is
    `time_tiled` takes many steps of a loop on data that it keeps in cache.

    For a GPU, the points may be dealt among `parts` workers, each with its own value of `part`.
    Once `threads` is set, a point is a block of that many, each with its own value of `thread`,
    and all indices fit `index_bits`. A `tabled` kernel runs all its calls in a launch at once.
    Each `cluster` of consecutive blocks shares its barriers and its locals. Such a local is cut
    into equal stretches, and a block stores only to its own.
    """

    name = "loop.kernel"
    traits = traits_def(NoTerminator(), IsolatedFromAbove())
    symbol = param(TEXT)
    sizes = param(NAMES, ())
    grid = param(PAIRS, ())
    work = optional(INDEX)
    outlined = param(FLAG, False)
    time_tiled = param(FLAG, False)
    parts = optional(INDEX)
    threads = optional(INTEGER)
    cluster = param(INTEGER, 1)
    index_bits = param(INTEGER, 64)
    tabled = param(FLAG, False)

    @property
    def built_in_names(self) -> list[str]:
        stated = (PART, self.parts), (THREAD, self.threads)
        return [name.text for name, count in stated if count is not None]

    @property
    def is_tiled(self) -> bool:
        """Whether its nests work on tiles of its grid, whose schedule passes may still improve."""
        return self.work is not None and not self.outlined

    def binds(self) -> list[str]:
        return [*map(str, self.sizes), *by_name(self.grid), *self.built_in_names]

    def check(self) -> None:
        require_results(self, 0)
        for buffer in self.body.args:
            element_of(buffer)

    def nests(self) -> list["Nest"]:
        return [op for op in self.walk() if isinstance(op, Nest)]

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.symbol)
        with printer.in_parens():
            printer.print_list(self.body.args, printer.print_block_argument)
        self.print_params(printer, omit="symbol")
        printer.print_string(" do ")
        printer.print_region(self.regions[0], print_entry_block_args=False, print_empty_block=False)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        symbol = parser.parse_symbol_name().data

        def parse_buffer() -> Parser.Argument:
            argument = parser.parse_argument()
            argument.location = parser.parse_optional_location()
            return argument

        buffers = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_buffer)
        params: dict[str, Any] = parse_params(parser)
        parser.parse_keyword("do")
        region = parser.parse_region(buffers)
        kernel = cls.create(regions=[region])
        kernel.set_params(params | {"symbol": symbol})
        return kernel


class Nest(Scope):
    """Perfectly nested `loops`, outermost first.

    Iterations of the `serial` one may touch the same elements, so they run one at a time.
    The schedule names the one to run across lanes, `vector`, and the short ones to `unroll`.
    Vectors have at most `lanes` lanes, if that is given.
    In a nest that only transposes, `transposed` is the loop across the lanes that it stores.
    A contraction's micro-kernel has `height` rows. It may pack its second operand into a local,
    `packed_terms` steps of the reduction axis at a time, or else read it in passes of `pass_terms`.
    With a `lead`, it prefetches that operand so many elements ahead of what it reads.
    Consecutive nests that have a `swept` loop and the same `sweep` number may go along those loops
    together, a block at a time.

    For a GPU, a loop also ends at its entry in `stops`, and a nest with `parts` runs only the
    share of its iterations that is numbered `part`.
    """

    name = "loop.nest"
    loops = param(PAIRS, ())
    vector = optional(NAME)
    unroll = param(NAMES, ())
    lanes = optional(INTEGER)
    transposed = optional(NAME)
    height = param(INTEGER, 1)
    packed_terms = param(INTEGER, 0)
    pass_terms = param(INTEGER, 0)
    lead = param(INDEX, 0)
    serial = optional(NAME)
    swept = optional(NAME)
    sweep = param(INTEGER, 0)
    stops = param(PAIRS, ())
    part = param(INDEX, 0)
    parts = param(INDEX, 1)

    @property
    def extents(self) -> dict[str, Index]:
        return by_name(self.loops)

    @property
    def gathered(self) -> set[str]:
        """The names of the indices that come from data."""
        return {op.var.text for op in self.body.ops if isinstance(op, Let)}

    def binds(self) -> list[str]:
        return list(self.extents)


class For(Scope):
    """Runs its body for `var` from `start` up to, but not at, `stop`.

    One that is `outlined` was the host's. It may be long, and LLVM may unroll or vectorise it.
    """

    name = "loop.for"
    var = param(NAME)
    start = param(INDEX, 0)
    stop = param(INDEX)
    step = param(INDEX, 1)
    outlined = param(FLAG, False)

    def binds(self) -> list[str]:
        return [self.var.text]


class While(Scope):
    """Runs its body again and again, until a `loop.condition` in it ends the loop."""

    name = "loop.while"


class Condition(Op):
    """Ends the `loop.while` whose body it stands in, unless its operand is true in any lane."""

    name = "loop.condition"
    arity = 1

    def check(self) -> None:
        require_results(self, 0)
        require_element(self.operands[0], BOOL, "its operand")
        if not isinstance(self.parent_op(), While):
            raise FusecError("must stand directly in a loop.while")


class If(Scope):
    """Runs its body if the conditions in `when` hold and its operand, if it has one, is true.

    A vector is true if any lane is. The body of one that is `rare` is kept off the usual path.
    """

    name = "loop.if"
    arity = range(2)
    when = param(INDICES, ())
    rare = param(FLAG, False)

    def check(self) -> None:
        super().check()
        for operand in self.operands:
            require_element(operand, BOOL, "its operand")


class Else(Scope):
    """Runs its body if the `loop.if` before it has not run its own."""

    name = "loop.else"

    def check(self) -> None:
        super().check()
        if not isinstance(self.prev_op, If):
            raise FusecError("must follow a loop.if")


class Return(Op):
    """Leaves the kernel, with the rest of its work undone."""

    name = "loop.return"

    def check(self) -> None:
        require_results(self, 0)


class Local(Op):
    """A buffer of `size` elements that belongs to one point of the grid.

    If it is `padded`, a loop's last vector may be stored whole. One that is `scalar` has a
    constant size and is never accessed by vectors, so its elements may live in registers.
    """

    name = "loop.local"
    size = param(INDEX)
    padded = param(FLAG, False)
    scalar = param(FLAG, False)

    def check(self) -> None:
        require_results(self, 1)
        element_of(self.result)
        if self.scalar and not (isinstance(self.size, int) and 0 < self.size <= MOST_SCALARS):
            raise FusecError(f"a scalar local must have from 1 to {MOST_SCALARS} elements")


class Swap(Op):
    """Makes each of two buffers stand for the memory that the other has stood for."""

    name = "loop.swap"
    arity = 2

    def check(self) -> None:
        require_results(self, 0)
        if element_of(self.operands[0]) is not element_of(self.operands[1]):
            raise FusecError("its buffers must have the same element type")


class Access(Op):
    """An op on the element `at` of a buffer, done only where every `when` is at least 0."""

    subscript = "at"
    gives_value: ClassVar[bool] = False
    at = param(INDEX)
    when = param(INDICES, ())

    @property
    def buffer(self) -> SSAValue:
        return self.operands[-1]

    @property
    def is_local(self) -> bool:
        return isinstance(self.buffer.owner, Local)

    def check(self) -> None:
        """Checks that each value stored or loaded has the buffer's element type."""
        require_results(self, self.gives_value)
        dtype = element_of(self.buffer)
        for value in (*self.operands[:-1], *self.results):
            require_element(value, dtype, f"a value of {self.buffer.type}")


class Load(Access):
    """Reads an element, or gives 0 where it is not read."""

    name = "loop.load"
    arity = 1
    gives_value = True


class Store(Access):
    """Writes its first operand.

    Where the size `stream` is not 0 and the address suits, the write bypasses the caches.
    Given its buffer's `line_offset`, a vector loop keeps the stores within cache lines.
    On a GPU, a store that `adds` adds an integer to the element, atomically.
    """

    name = "loop.store"
    arity = 2
    stream = param(INDEX, 0)
    line_offset = optional(INDEX)
    adds = param(FLAG, False)


class Flag(Access):
    """Writes true if its first operand is true in any lane. It never writes false."""

    name = "loop.flag"
    arity = 2

    def check(self) -> None:
        if element_of(self.buffer) is not BOOL:
            raise FusecError(f"its buffer must hold i1, but is {self.buffer.type}")
        super().check()


class Prefetch(Access):
    """Asks for an element's line to come to a `level` of cache. The address need not be valid."""

    name = "loop.prefetch"
    arity = 1
    level = param(INTEGER, 1)
    write = param(FLAG, False)


class Combining(Access):
    kind = param(one_of(*reducers.BY_NAME))
    unsigned = param(FLAG, False)
    plain = param(FLAG, False)

    @property
    def reducer(self) -> Reducer:
        return reducers.BY_NAME[self.kind]

    def _term_type(self) -> DType:
        """Returns the type of the first operand, once it has checked that such terms combine."""
        dtype, lanes = lanes_in(self.operands[0])
        if lanes != 1 or dtype.working is not dtype:
            given = self.operands[0].type
            raise FusecError(f"a term must be a scalar and not a 16-bit float, but is {given}")
        if dtype.is_float and (self.unsigned or self.reducer in (reducers.OR, reducers.AND)):
            raise FusecError(f"'{'unsigned' if self.unsigned else self.kind}' is not for {dtype}")
        return dtype


class Reduce(Combining):
    """The element becomes the reduction of the first operand over the iterations that name it.

    With `resume`, the buffers hold an accumulator in its wide form, which is added to.
    A `running` sum is part of a scan, so it is -0.0 if all its terms are.
    The accumulator may be `spread` over that many elements from `at` on, which start as zeros.
    One that `contracts` is a contraction's: its operand, if a product, need not be rounded.
    With `lanes` it is a micro-kernel's, and earlier buffers are scratch for the packed operand,
    and then for rounding errors. It may multiply with a `dot` instruction. Swept nests may read an
    `online` maximum before it is final, if each `online` sum is then multiplied by
    `exp(old - new)` whenever that maximum grows. Only the results that meet the conditions of
    `needed` have to be computed.
    """

    name = "loop.reduce"
    arity = range(2, 5)
    resume = param(FLAG, False)
    running = param(FLAG, False)
    contracts = param(FLAG, False)
    online = param(FLAG, False)
    needed = param(INDICES, ())
    spread = param(INTEGER, 1)
    lanes = optional(INTEGER)
    dot = optional(DOT)

    def check(self) -> None:
        require_results(self, 0)
        term, given = self._term_type(), [*map(element_of, self.operands[1:])]
        if self.resume and not self.lanes:
            is_wide = self.reducer is reducers.ADD and term.is_float and not self.plain
            wanted = ([F64] if term is F32 else [F64, F64]) if is_wide else [term]
        else:
            # A float accumulator may be rounded to a narrower type as it is stored.
            is_rounded = term.is_float and given[-1].is_float and given[-1].bits <= term.bits
            scratch = [*given[:-1][:1], *[term] * (len(given) - 2)] if self.lanes else []
            wanted = [*scratch, given[-1] if is_rounded else term]
        if [x.scalar_type for x in given] != [x.scalar_type for x in wanted]:
            raise FusecError(f"terms of {term} need buffers of {wanted}, got {given}")


class Scan(Combining):
    """Combines the first operand into the element, and gives the element's new value."""

    name = "loop.scan"
    arity = 2
    gives_value = True

    def check(self) -> None:
        super().check()
        self._term_type()
        require_same(self.operands[0], self.result, roles="the term and the result")


class Sort(Op):
    """Sorts the `length` elements from `at` on, as `graph.sort` does. It is a kernel's only op.

    The points of the grid have consecutive rows.
    """

    name = "loop.sort"
    arity = 1
    subscript = "at"
    at = param(INDEX)
    length = param(INDEX)

    def check(self) -> None:
        require_results(self, 0)
        if element_of(self.operands[0]) not in (dtypes.I32, dtypes.I64, F64):
            raise FusecError(f"its buffer must hold i32, i64 or f64, not {self.operands[0].type}")


class LeftPack(Op):
    """`(result, mask, ends, x?)`: packs one `run`, as `graph.left_pack` does.

    It is a kernel's only op. `at` has the address of element `lane` in each buffer but the result.
    """

    name = "loop.left_pack"
    arity = range(3, 5)
    run = param(INDEX)
    length = param(INDEX)
    count = param(INDEX)
    at = param(INDICES)

    def check(self) -> None:
        require_results(self, 0)
        result, *others = map(element_of, self.operands)
        wanted = [dtypes.BOOL, dtypes.I64, result][: len(self.at)]
        if others != wanted or (len(others) == 2 and result is not dtypes.I64):
            raise FusecError("takes a result, a mask, i64 ends and elements, each with an address")


class Invoke(Op):
    """Calls the C function whose address is its first operand, and gives the number that it writes.

    The arguments are the other operands, and then the address for that number.
    """

    name = "loop.invoke"
    arity = range(1, 7)

    def check(self) -> None:
        require_results(self, 1)
        if lanes_in(self.result)[1] != 1 or any(lanes_in(x) != (I64, 1) for x in self.operands):
            raise FusecError("takes scalars of i64, and gives a scalar")


class Position(Op):
    """An index expression as an integer."""

    name = "loop.position"
    subscript = "at"
    at = param(INDEX)

    def check(self) -> None:
        require_results(self, 1)
        require_element(self.result, I64, "the result")


class LineOffset(Op):
    """The elements that would come before a buffer's first in its cache line."""

    name = "loop.line_offset"
    arity = 1

    def check(self) -> None:
        require_results(self, 1)
        element_of(self.operands[0])
        require_element(self.result, I64, "the result")


class Holds(Op):
    """Whether every `when` is at least 0."""

    name = "loop.holds"
    when = param(INDICES)

    def check(self) -> None:
        require_results(self, 1)
        require_element(self.result, BOOL, "the result")


class Let(Op):
    """Names an i64 value from 0 up to `extent`, so that later index expressions can use it.

    If `may_be_close`, loads test whether the lanes' values lie close together.
    """

    name = "loop.let"
    arity = 1
    var = param(NAME)
    extent = optional(INDEX)
    may_be_close = param(FLAG, False)

    def check(self) -> None:
        require_results(self, 0)
        require_element(self.operands[0], I64, "the operand")


class Bounds(Op):
    """Says that, for this point of the grid, the swept nests have an effect only from the first
    operand up to the second."""

    name = "loop.bounds"
    arity = 2

    def check(self) -> None:
        require_results(self, 0)
        for bound in self.operands:
            require_element(bound, I64, "a bound")


class Define(Op):
    """Names the value of an index expression, which is never negative."""

    name = "loop.define"
    subscript = "at"
    at = param(INDEX)
    var = param(NAME)

    def check(self) -> None:
        require_results(self, 0)


def written_buffers(kernel: Kernel) -> set[SSAValue]:
    if isinstance(op := kernel.body.first_op, LeftPack):
        return {op.operands[0]}
    return {
        buffer
        for op in kernel.walk()
        if isinstance(op, Store | Flag | Combining | Sort | Swap)
        for buffer in (op.operands if isinstance(op, Sort | Swap) else op.operands[1:])
    }


def new_kernel(symbol: str, buffers: Sequence[DType] = ()) -> Kernel:
    kernel = Kernel.make(symbol=symbol)
    for dtype in buffers:
        add_buffer(kernel.body, dtype)
    return kernel


def add_buffer(body: Block, dtype: DType) -> SSAValue:
    return body.insert_arg(buffer_type(dtype), len(body.args))


def add_local(kernel: Kernel, size: Index, dtype: DType) -> SSAValue:
    local = Local.make((), [buffer_type(dtype)], size=size)
    Rewriter.insert_op(local, InsertPoint.at_start(kernel.body))
    return local.result


LOOP = Dialect(
    "loop",
    [
        *(Kernel, Nest, For, While, Condition, If, Else, Return, Local, Swap),
        *(Load, Store, Flag, Prefetch, Reduce, Scan, Sort, LeftPack),
        *(Invoke, Position, LineOffset, Holds, Let, Bounds, Define),
        *lanewise.OPS,
    ],
)
