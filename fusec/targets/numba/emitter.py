"""Translates one kernel of plain loops to readable Python for `numba.njit`.

Every parameter is an int64: an address for each buffer, the sizes, and then the range of the grid
that this call runs. Buffers are pointers and not arrays, since an index may be negative.
"""

from collections import Counter

from xdsl.dialects import arith
from xdsl.dialects.builtin import VectorType
from xdsl.ir import Operation, SSAValue

from fusec.dialects import lanewise, loop
from fusec.dialects.dtypes import BOOL, I64, U8, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.scalar_functions import scalar_function
from fusec.targets.python.primitives import Primitive, held_as
from fusec.targets.python.source import Source, grouped, type_name
from fusec.targets.python.writer import KernelWriter, dtype_of, literal

_COUNTERS = "ijklm"


def _stored_as(buffer: SSAValue) -> DType:
    """Returns the type of the buffer's memory, in which a bool is a byte."""
    return U8 if (dtype := loop.element_of(buffer)) is BOOL else held_as(dtype)


class _Numbering(Counter[str]):
    def name(self, stem: str) -> str:
        self[stem] += 1
        return f"{stem}{self[stem] - 1}"


class _Writer(KernelWriter):
    place = "by numba"
    longest_inlined = 60

    def __init__(self, source: Source, parameters: list[str]) -> None:
        super().__init__(source, parameters)
        self._numbering = _Numbering()
        self._open_loops = 0

    def assign(self, text: str, stem: str = "v") -> str:
        self.line(f"{(name := self._numbering.name(stem))} = {text}")
        return name

    def counted(self, name: str, bounds: str, op: loop.Scope) -> None:
        """Writes a loop over `range(bounds)` around the op's body."""
        level = self._open_loops
        counter = _COUNTERS[level] if level < len(_COUNTERS) else f"i{level}"
        with self.indented(f"for {counter} in range({bounds}):"):
            self._open_loops += 1
            self.define(name, counter)
            self.block(op.body)
            self._open_loops -= 1

    def allocate(self, op: loop.Local) -> None:
        """Emits the allocation of a local. One of a single element becomes a variable."""
        dtype = _stored_as(op.result)
        array = f"np.empty({self.index(op.size)}, {type_name(dtype)})"
        self.values[op.result] = self.assign(literal(0, dtype) if op.size == 1 else array, "local")

    def _loop(self, op: loop.For) -> None:
        bounds = [op.stop] if (op.start, op.step) == (0, 1) else [op.start, op.stop, op.step]
        self.counted(op.var.text, ", ".join(map(self.index, bounds)), op)

    def _alias(self, op: Operation, operands: list[str]) -> str | None:
        if any(isinstance(result.type, VectorType) for result in op.results):
            raise self._refusal(op)
        if isinstance(op, loop.Local):
            return self.values[op.result]
        if isinstance(op, arith.ConstantOp):
            return self._arithmetic(op, operands)
        return super()._alias(op, operands)

    def _arithmetic(self, op: Operation, operands: list[str]) -> str:
        if not isinstance(op, lanewise.Call):
            return super()._arithmetic(op, operands)
        function, name = scalar_function(op.callee), f"call_{op.callee.replace('.', '_')}"
        self.source.callees[name] = function.jitted
        typed = (
            f"{type_name(t)}({x})" for t, x in zip(function.parameters, operands[1:], strict=True)
        )
        return f"int64({name}({', '.join(typed)})) if {grouped(operands[0])} else int64(0)"

    def _element(self, op: loop.Access) -> str:
        owner, buffer = op.buffer.owner, self.values[op.buffer]
        is_variable = isinstance(owner, loop.Local) and owner.size == 1
        return buffer if is_variable else f"{buffer}[{self.index(op.at)}]"

    def _load(self, op: loop.Load) -> str:
        dtype, condition = dtype_of(op.result), self.holds(op.when)
        element = f"{self._element(op)} != 0" if dtype is BOOL else self._element(op)
        return f"{element} if {condition} else {literal(0, dtype)}" if condition else element

    def _store(self, op: loop.Access, value: str, condition: str) -> None:
        is_bool = loop.element_of(op.buffer) is BOOL
        statement = f"{self._element(op)} = {f'uint8({value})' if is_bool else value}"
        if not condition:
            return self.line(statement)
        with self.indented(f"if {condition}:"):
            self.line(statement)


def emit_kernel(kernel: loop.Kernel, name: str = "kernel") -> Source:
    if kernel.nests() or kernel.threads is not None or len(kernel.grid) > 1:
        raise FusecError("the kernel must first be lowered by numba-loops", kernel.location)
    written, numbering = loop.written_buffers(kernel), _Numbering()
    buffers = {x: numbering.name("out" if x in written else "in") for x in kernel.body.args}
    sizes = {size.text: numbering.name("n") for size in kernel.sizes}
    parameters = [*buffers.values(), *sizes.values(), *(["start", "stop"] if kernel.grid else [])]
    writer = _Writer(Source(name, [I64] * len(parameters)), parameters)
    writer.values.update(buffers.items())
    for size, variable in sizes.items():
        writer.define(size, variable)
    for buffer, variable in buffers.items():
        pointer = writer.call(Primitive("pointer", _stored_as(buffer)), variable)
        writer.line(f"{variable} = {pointer}")
    for op in kernel.walk():
        if isinstance(op, loop.Local):
            writer.allocate(op)
    if kernel.grid:
        writer.counted(kernel.grid[0][0].text, "start, stop", kernel)
    else:
        writer.block(kernel.body)
    return writer.finish()
