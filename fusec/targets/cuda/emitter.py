"""Translates one mapped kernel to Python source for numba's CUDA compiler and its simulator.

Every parameter is an int64: an address for each buffer, and then the sizes. A tabled kernel has
just a table's address and its length. Each row is a call's first block, and then its parameters.

numba takes about a millisecond over each operator, so no index is written twice.
"""

from xdsl.dialects import arith, vector
from xdsl.ir import Operation, SSAValue

from fusec.dialects import lanewise, loop, simt
from fusec.dialects.dtypes import BOOL, F16, F32, F64, I64, U32
from fusec.dialects.errors import FusecError
from fusec.dialects.index import Call, Index, names, substitute, terms
from fusec.dialects.ranges import Conditions
from fusec.dialects.scalar import describe
from fusec.targets.python.primitives import Kind, Primitive, held_as
from fusec.targets.python.source import Source, sides_of, type_name
from fusec.targets.python.writer import KernelWriter, dtype_of, literal, unsigned_type

ENTRY = "fusec_kernel"
_MEETINGS: dict[str, Kind] = {"all": "meet_all", "locals": "meet_locals", "none": "meet"}


def _is_zero(value: SSAValue) -> bool:
    return isinstance(op := value.owner, arith.ConstantOp) and op.value.value.data == 0  # type: ignore[union-attr]


def _size_of(local: SSAValue) -> Index:
    assert isinstance(local.owner, loop.Local)
    return local.owner.size


class _Writer(KernelWriter):
    place = "on a GPU"
    has_float16 = True

    def __init__(self, source: Source, parameters: list[str], index_bits: int = 64) -> None:
        super().__init__(source, parameters)
        self.unchanging: set[SSAValue] = set()
        self.index_type = f"int{index_bits}"
        self._sign_bit = index_bits - 1
        self._counters: set[str] = set()
        """The names that are never negative."""

    def define(self, name: str, variable: str, is_counter: bool = True) -> None:
        super().define(name, variable)
        if is_counter:
            self._counters.add(name)

    def index_variable(self, text: str) -> str:
        return self.assign(f"{self.index_type}({text})", "i")

    def index(self, index: Index) -> str:
        """Returns a variable or a number."""
        if isinstance(index, int):
            return str(index)
        if index not in self._known:
            text = self._sum(index)
            self._known[index] = text if text.isidentifier() else self.index_variable(text)
        return self._known[index]

    def _call(self, call: Call) -> str:
        left, right = self.index(call.left), self.index(call.right)
        if call.function != "floordiv":
            return f"{call.function}({left}, {right})"
        if isinstance(call.right, int) and call.right.bit_count() == 1:
            return f"{left} >> {call.right.bit_length() - 1}"
        unsigned, dividend = f"u{self.index_type}", terms(call.left)
        if all(k > 0 and self._counters.issuperset(monomial) for monomial, k in dividend.items()):
            return f"{unsigned}({left}) // {unsigned}({right})"
        # For a negative a, floor(a / b) is ~(~a / b).
        sign = self.assign(f"{left} >> {self._sign_bit}")
        return f"{self.index_type}({unsigned}({left} ^ {sign}) // {unsigned}({right})) ^ {sign}"

    def holds(self, when: Conditions, *flags: str) -> str:
        if when and when not in self._known:
            *others, last = when
            test = " >= ".join(map(self.index, sides_of(last)))
            self._known[when] = self.assign(
                f"{self.holds(tuple(others))} & ({test})" if others else test
            )
        return " & ".join([*flags, *([self._known[when]] if when else [])])

    def _alias(self, op: Operation, operands: list[str]) -> str | None:
        match op:
            case vector.ExtractOp():
                return f"{operands[0]}[{op.static_position.get_values()[0]}]"
            case simt.Pack():
                return ", ".join(operands)
            case loop.Holds() if op.when:
                return self.holds(op.when)
        return super()._alias(op, operands)

    def _effect(self, op: Operation, operands: list[str]) -> None:
        if isinstance(op, simt.Barrier):
            meet = Primitive(_MEETINGS[op.orders], BOOL)
            self.line("cuda.syncthreads()" if self.source.cluster == 1 else self.call(meet))
        elif isinstance(op, simt.EachLane):
            bits = self.assign(self.call(Primitive("ballot", U32), *operands))
            with self.indented(f"while {bits}:"):
                first = self.call(Primitive("first_set", U32), bits)
                self.define(op.var.text, self.index_variable(first))
                self.line(f"{bits} = uint32({bits} & ({bits} - uint32(1)))")
                self.block(op.body)
        else:
            super()._effect(op, operands)

    def _loop(self, op: loop.For) -> None:
        stop, step = self.index(op.stop), self.index(op.step)
        counter = self.index_variable(self.index(op.start))
        self.define(op.var.text, counter)
        with self.indented(f"while {counter} < {stop}:"):
            self.block(op.body)
            self.line(f"{counter} = {self.index_type}({counter} + {step})")

    def _address(self, op: loop.Access) -> tuple[str, str]:
        return self.values[op.buffer], self.index(substitute(op.at, {loop.LANE.text: 0}))

    def _store(self, op: loop.Access, value: str, condition: str) -> None:
        buffer, at = self._address(op)
        dtype, lanes = describe(op.operands[0].type)
        if not op.is_local:
            adds = isinstance(op, loop.Store) and op.adds
            store = Primitive("atomic_add" if adds else "store", held_as(dtype), lanes)
            self.line(self.call(store, buffer, at, value, *filter(None, [condition])))
        elif condition:
            with self.indented(f"if {condition}:"):
                self.line(f"{buffer}[uint32({at})] = {value}")
        else:
            self.line(f"{buffer}[uint32({at})] = {value}")

    def _load(self, op: loop.Load) -> str:
        (buffer, at), condition = self._address(op), self.holds(op.when)
        dtype, lanes = describe(op.result.type)
        if op.is_local:
            if self.source.cluster > 1:
                owner = self.index(op.at * self.source.cluster // _size_of(op.buffer))
                buffer = self.call(Primitive("in_block", held_as(dtype)), buffer, owner)
            if lanes > 1 and not condition:
                return self.call(Primitive("load_shared", held_as(dtype), lanes), buffer, at)
            element = f"{buffer}[uint32({at})]"
            return f"{element} if {condition} else {literal(0, dtype)}" if condition else element
        kind: Kind = "read" if op.buffer in self.unchanging else "load"
        return self.call(
            Primitive(kind, held_as(dtype), lanes), buffer, at, *filter(None, [condition])
        )

    def _value(self, op: Operation, operands: list[str]) -> str:
        if isinstance(op, loop.Local):
            if names(op.size):
                raise self._refusal(op)
            return f"cuda.shared.array({op.size}, {type_name(loop.element_of(op.result))})"
        dtype = dtype_of(op.results[0])
        match op:
            case simt.Shuffle():
                return f"cuda.shfl_sync(0xFFFFFFFF, {operands[0]}, {self.index(op.at)})"
            case simt.Immediate():
                return self._bitcast(f"{type_name(unsigned_type(dtype))}({operands[0]})", dtype)
            case lanewise.Select() if dtype in (F32, F64) and any(map(_is_zero, op.operands[1:])):
                return self.call(Primitive("opaque_select", dtype), *operands)
            case arith.ExtFOp() if dtype_of(op.input) is F16:
                return self.call(Primitive("widen", F32), *operands)
            case arith.TruncFOp() if dtype is F16:
                return self.call(Primitive("narrow", held_as(F16)), *operands)
        return super()._value(op, operands)


def _look_up_call(writer: _Writer, count: int) -> tuple[list[str], str]:
    """Emits a bisection for this block's row, and returns the row's parameters and first block."""
    table, rows = writer.parameters

    def word(row: str, column: int) -> str:
        return writer.call(Primitive("read", I64), table, f"{row} * {count + 1} + {column}")

    for line in (
        f"row, end = int64(0), {rows}",
        "while end - row > 1:",
        "    middle = (row + end) >> 1",
        f"    has_begun = {word('middle', 0)} <= cuda.blockIdx.x",
        "    row, end = cuda.selp(has_begun, middle, row), cuda.selp(has_begun, end, middle)",
    ):
        writer.line(line)
    return [writer.assign(word("row", 1 + column)) for column in range(count)], word("row", 0)


def emit_kernel(kernel: loop.Kernel) -> Source:
    if kernel.threads is None or len(kernel.grid) != 1:
        raise FusecError("the kernel must first be mapped to threads", kernel.location)
    buffers = kernel.body.args
    count = len(buffers) + len(kernel.sizes)
    parameters = [f"p{number}" for number in range(2 if kernel.tabled else count)]
    source = Source(ENTRY, [I64] * len(parameters), cluster=kernel.cluster)
    writer = _Writer(source, parameters, kernel.index_bits)
    if kernel.cluster > 1:
        writer.line(f"# In clusters of {kernel.cluster} blocks.")
    words, first = _look_up_call(writer, count) if kernel.tabled else (writer.parameters, None)
    writer.values.update(zip(buffers, words, strict=False))
    writer.unchanging.update(set(buffers) - loop.written_buffers(kernel))
    for size, word in zip(kernel.sizes, words[len(buffers) :], strict=True):
        writer.define(size.text, writer.index_variable(word), is_counter=False)
    block = "cuda.blockIdx.x" + (f" - {first}" if first else "")
    writer.define(kernel.grid[0][0].text, writer.index_variable(block))
    writer.define(loop.THREAD.text, writer.index_variable("cuda.threadIdx.x"))
    writer.block(kernel.body)
    return writer.finish()
