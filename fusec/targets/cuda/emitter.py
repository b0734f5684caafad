"""Translates one mapped kernel to Python source for numba's CUDA compiler and its simulator.

Every parameter is an int64: an address for each buffer, and then the sizes. A tabled kernel has
just a table's address and its length. Each row is a call's first block, and then its parameters.
"""

import math
from functools import cache

from xdsl.dialects import arith, memref, vector
from xdsl.ir import Attribute, Block, Operation, SSAValue

from fusec.dialects import dtypes, lanewise, loop, simt
from fusec.dialects.dtypes import BOOL, F16, F32, F64, I64, DType, Number
from fusec.dialects.errors import FusecError
from fusec.dialects.index import names, substitute
from fusec.dialects.scalar import ScalarBuilder, describe
from fusec.lowering.calls import written_buffers
from fusec.lowering.math.expand import Expansion, expansion_of
from fusec.targets.cuda.primitives import Kind, Primitive, held_as
from fusec.targets.cuda.source import FunctionWriter, Source, type_name

ENTRY = "fusec_kernel"

_OPERATORS = {
    **{f"arith.{op}{kind}": sign for op, sign in (("add", "+"), ("sub", "-")) for kind in "if"},
    "arith.mulf": "*",
    "arith.muli": "*",
    "arith.divf": "/",
    "arith.andi": "&",
    "arith.ori": "|",
    "arith.xori": "^",
    "arith.shli": "<<",
    "arith.shrsi": ">>",
}
_UNSIGNED_OPERATORS = {"arith.shrui": ">>", "arith.divui": "//", "arith.remui": "%"}
_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_PRIMITIVES: dict[str, Kind] = {
    "arith.divsi": "quotient",
    "arith.remsi": "remainder",
    "loop.remf": "fmod",
    "math.sqrt": "sqrt",
    "math.fma": "fma",
    "math.absf": "fabs",
    "math.copysign": "copysign",
    "math.floor": "floor",
    "math.ceil": "ceil",
    "math.trunc": "trunc",
    "math.roundeven": "rint",
    "loop.select": "select",
}


def _unsigned(dtype: DType) -> DType:
    return dtypes.BY_NAME[f"ui{max(dtype.bits, 8)}"]


def _dtype(value: SSAValue) -> DType:
    return describe(value.type)[0]


def _is_zero(value: SSAValue) -> bool:
    return isinstance(op := value.owner, arith.ConstantOp) and op.value.value.data == 0  # type: ignore[union-attr]


def _literal(number: Number, dtype: DType) -> str:
    if held_as(dtype) is not dtype:
        number = int(dtype.numpy.type(number).view("uint16"))
    elif not dtype.is_float:
        number = dtype.round(number)
    elif not math.isfinite(number):
        return f"{type_name(dtype)}({'nan' if math.isnan(number) else number})"
    return f"{type_name(dtype)}({number!r})"


class _Writer(FunctionWriter):
    def __init__(self, name: str, parameters: list[DType], index_bits: int = 64) -> None:
        super().__init__(name, parameters, index_bits)
        self.values: dict[SSAValue, str] = {}
        self.unchanging: set[SSAValue] = set()

    def block(self, block: Block) -> None:
        for op in block.ops:
            operands = [self.values[operand] for operand in op.operands]
            if (alias := self._alias(op, operands)) is not None:
                self.values[op.results[0]] = alias
            elif op.results:
                self.values[op.results[0]] = self.assign(self._value(op, operands))
            else:
                self._effect(op, operands)

    def _alias(self, op: Operation, operands: list[str]) -> str | None:
        """What needs no statement of its own."""
        match op:
            case vector.ExtractOp():
                return f"{operands[0]}[{op.static_position.get_values()[0]}]"
            case simt.Pack():
                return ", ".join(operands)
            case loop.Holds() if op.when:
                return self.holds(op.when)
            case memref.AllocaOp():
                return f"cell{len(self.values)}"
        return None

    def _effect(self, op: Operation, operands: list[str]) -> None:
        match op:
            case loop.Store():
                self._store(op, operands[0], self.holds(op.when))
            case loop.Flag():
                self._store(op, "True", self.holds(op.when, operands[0]))
            case loop.Let():
                self.bind(op.var.text, operands[0])
            case loop.Define():
                self.bind(op.var.text, self.index(op.at), is_cast=True)
            case loop.For():
                stop, step = self.index(op.stop), self.index(op.step)
                counter = self.assign(f"{self.index_type}({self.index(op.start)})", "i")
                self.bind(op.var.text, counter, is_cast=True)
                with self.indented(f"while {counter} < {stop}:"):
                    self.block(op.body)
                    self.line(f"{counter} = {self.index_type}({counter} + {step})")
            case loop.If():
                with self.indented(f"if {self.holds(op.when, *operands) or 'True'}:"):
                    self.block(op.body)
            case simt.Barrier():
                self.line("cuda.syncthreads()")
            case memref.StoreOp():
                self.line(f"{operands[1]} = {operands[0]}")
            case _:
                raise FusecError(f"{op.name} cannot be run on a GPU as it is", op.location)

    def _address(self, op: loop.Access) -> tuple[str, str]:
        return self.values[op.buffer], self.index(substitute(op.at, {loop.LANE.text: 0}))

    def _store(self, op: loop.Access, value: str, condition: str) -> None:
        buffer, at = self._address(op)
        dtype, lanes = describe(op.operands[0].type)
        if not op.is_local:
            store = Primitive("store", held_as(dtype), lanes)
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
            element = f"{buffer}[uint32({at})]"
            return f"{element} if {condition} else {_literal(0, dtype)}" if condition else element
        kind: Kind = "read" if op.buffer in self.unchanging else "load"
        return self.call(
            Primitive(kind, held_as(dtype), lanes), buffer, at, *filter(None, [condition])
        )

    def _value(self, op: Operation, operands: list[str]) -> str:
        match op:
            case loop.Local() if not names(op.size):
                return f"cuda.shared.array({op.size}, {type_name(loop.element_of(op.result))})"
            case loop.Load():
                return self._load(op)
            case loop.Position():
                return f"int64({self.index(op.at)})"
            case loop.Holds():
                return "bool_(True)"
            case simt.Shuffle():
                return f"cuda.shfl_sync(0xFFFFFFFF, {operands[0]}, {self.index(op.at)})"
            case simt.Immediate():
                dtype = _dtype(op.result)
                return self._bitcast(f"{type_name(_unsigned(dtype))}({operands[0]})", dtype)
            case memref.LoadOp():
                return operands[0]
        if op.name.startswith(("arith.", "math.")) or isinstance(op, lanewise.Lanewise):
            return self._arithmetic(op, operands)
        raise FusecError(f"{op.name} cannot be run on a GPU as it is", op.location)

    def _arithmetic(self, op: Operation, operands: list[str]) -> str:
        name, dtype = op.name, _dtype(op.results[0])
        result = type_name(dtype)
        if isinstance(op, arith.ConstantOp):
            return _literal(op.value.value.data, dtype)  # type: ignore[union-attr]
        source = _dtype(op.operands[0])
        unsigned = [f"{type_name(_unsigned(source))}({operand})" for operand in operands]
        # The expansion of fmod has the op itself as its slow path.
        is_slow_path = name == "loop.remf" and self.source.name != ENTRY
        if not is_slow_path and (expansion := expansion_of(op, has_float16=True)) is not None:
            function = _math_function(expansion, tuple(op.operand_types))
            self.source.functions[function.name] = function
            return f"{function.name}({', '.join(operands)})"
        if name in _OPERATORS:
            # numba promises LLVM that signed 64-bit arithmetic does not overflow, but it may.
            wraps = dtype is I64 and _OPERATORS[name] in "+-*"
            text = f" {_OPERATORS[name]} ".join(unsigned if wraps else operands)
            return text if dtype.is_float or dtype is BOOL else f"{result}({text})"
        if name in _UNSIGNED_OPERATORS:
            return f"{result}({f' {_UNSIGNED_OPERATORS[name]} '.join(unsigned)})"
        if name == "loop.select" and dtype in (F32, F64) and any(map(_is_zero, op.operands[1:])):
            return self.call(Primitive("opaque_select", dtype), *operands)
        if name in _PRIMITIVES:
            return self.call(Primitive(_PRIMITIVES[name], held_as(dtype)), *operands)
        match op:
            case arith.NegfOp():
                return f"-{operands[0]}"
            case lanewise.Compare():
                is_unsigned = op.predicate[0] == "u" and not source.is_float
                return f" {_RELATIONS[op.predicate[-2:]]} ".join(
                    unsigned if is_unsigned else operands
                )
            case lanewise.Convert() if op.kind.startswith("fpto"):
                through = _unsigned(dtype) if op.kind == "fptoui" else dtype
                return f"{result}({self.call(Primitive('truncate', through), *operands)})"
            case lanewise.Convert():
                return f"{result}({unsigned[0] if op.kind in ('zext', 'uitofp') else operands[0]})"
            case arith.ExtFOp() if source is F16:
                return self.call(Primitive("widen", F32), *operands)
            case arith.TruncFOp() if dtype is F16:
                return self.call(Primitive("narrow", held_as(F16)), *operands)
            case arith.ExtFOp() | arith.TruncFOp():
                return f"{result}({operands[0]})"
            case arith.BitcastOp():
                return self._bitcast(operands[0], dtype)
        raise FusecError(f"{name} cannot be run on a GPU", op.location)

    def _bitcast(self, text: str, dtype: DType) -> str:
        if dtype is BOOL:
            return f"bool_({text})"
        return self.call(Primitive("bitcast", held_as(dtype)), text)


@cache
def _math_function(expansion: Expansion, types: tuple[Attribute, ...]) -> Source:
    block = Block(arg_types=types)
    result = expansion(*map(ScalarBuilder(block).wrap, block.args))
    given = [_dtype(argument) for argument in block.args]
    writer = _Writer(f"{expansion.__name__}_of_{given[0]}", given)
    writer.values.update(zip(block.args, writer.parameters, strict=True))
    writer.block(block)
    writer.source.result = _dtype(result.value)
    writer.line(f"return {writer.values[result.value]}")
    return writer.finish()


def _look_up_call(writer: _Writer, count: int) -> tuple[list[str], str]:
    """Bisects the table for this block's row. Gives the parameters, and the call's first block."""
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
    writer = _Writer(ENTRY, [I64] * (2 if kernel.tabled else count), kernel.index_bits)
    words, first = _look_up_call(writer, count) if kernel.tabled else (writer.parameters, None)
    writer.values.update(zip(buffers, words, strict=False))
    writer.unchanging.update(set(buffers) - written_buffers(kernel))
    for size, word in zip(kernel.sizes, words[len(buffers) :], strict=True):
        writer.bind(size.text, word, is_counter=False)
    writer.bind(kernel.grid[0][0].text, "cuda.blockIdx.x" + (f" - {first}" if first else ""))
    writer.bind(loop.THREAD.text, "cuda.threadIdx.x")
    writer.block(kernel.body)
    return writer.finish()
