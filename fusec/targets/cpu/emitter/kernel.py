"""Translates one vectorised kernel to an LLVM function.

    void kernel(int64 *frame, int64 *parameters, int64 begin, int64 end, char *scratch)

runs the tasks from `begin` up to `end`. `parameters` says which word of `frame` holds each buffer's
address, and then each size. `scratch` is private to the calling thread.
"""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import permutations

from xdsl.dialects import arith, math, memref, vector
from xdsl.ir import Attribute, Block, Operation, SSAValue

from fusec._private.llvmlite import SCALAR_LOOPS
from fusec._private.xdsl import walk
from fusec.dialects import lanewise, loop
from fusec.dialects.dtypes import F16
from fusec.dialects.errors import FusecError
from fusec.dialects.index import Index, round_up
from fusec.dialects.scalar import describe
from fusec.dialects.target import target_of
from fusec.targets.cpu.emitter.dot_instructions import emit_dot
from fusec.targets.cpu.emitter.gathers import load
from fusec.targets.cpu.emitter.indices import Builder
from fusec.targets.cpu.emitter.memory import MemoryAccess
from fusec.targets.cpu.emitter.polling import POLL_TYPES, Poller, has_long_loops, is_outlined_loop
from fusec.targets.cpu.emitter.scalar_calls import emit_call
from fusec.targets.cpu.emitter.text import (
    HALF,
    I1,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    RARELY_TRUE,
    UNPREDICTABLE,
    VOID,
    Module,
    Type,
    Value,
    constant,
    element_type,
    with_lanes,
    zeros,
)

LARGEST_STACK_SCRATCH = 1 << 16
_BODY_ATTRIBUTES = 'noinline nounwind "no-builtins" "min-legal-vector-width"="512"'
"""The attributes of a body. LLVM must not turn the copy of a short row into a call of `memcpy`, and
must use the widest registers, whatever its tuning."""

_BINARY = {
    **{f"arith.{op}f": f"f{op}" for op in ("add", "sub", "mul", "div")},
    **{f"arith.{op}i": op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{f"arith.{op}{sign}i": f"{sign}{op}" for op in ("div", "rem") for sign in "su"},
    "arith.shrsi": "ashr",
    "arith.shrui": "lshr",
    "loop.remf": "frem",
}
_CASTS = {"arith.bitcast": "bitcast", "arith.extf": "fpext", "arith.truncf": "fptrunc"}
_INTRINSICS = {
    **{
        f"math.{op}": op
        for op in ("sqrt", "fma", "floor", "ceil", "trunc", "roundeven", "copysign")
    },
    "math.absf": "fabs",
}


def _llvm_type(type_: Attribute) -> Type:
    dtype, lanes = describe(type_)
    return with_lanes(element_type(dtype), lanes)


def _local_offsets(kernel: loop.Kernel) -> tuple[dict[loop.Local, Index], Index]:
    offsets: dict[loop.Local, Index] = {}
    end: Index = 0
    line_bytes = target_of(kernel).line_bytes
    for op in kernel.body.ops:
        if isinstance(op, loop.Local) and not op.scalar:
            offsets[op] = end
            end += round_up(op.size * loop.element_of(op.result).numpy.itemsize, line_bytes)
    return offsets, end


def scratch_bytes(kernel: loop.Kernel) -> Index:
    """Returns the scratch that each thread needs for the locals, or 0 if they fit on the stack."""
    _, size = _local_offsets(kernel)
    return 0 if isinstance(size, int) and size <= LARGEST_STACK_SCRATCH else size


def _order_streamed_stores(builder: Builder) -> None:
    """Emits a fence on x86, where non-temporal stores could land after the task is seen to end."""
    if builder.target.architecture == "x86_64":
        builder.intrinsic("x86.sse.sfence", [], VOID)


def scope_names(kernel: loop.Kernel) -> dict[Operation, str]:
    """Names the kernel, its loops and its branches. The assembly's comments keep these names."""
    scopes = (op for op in walk(kernel) if isinstance(op, loop.Scope))
    return {op: f"{op.name.removeprefix('loop.')}{n}" for n, op in enumerate(scopes)}


class _BodyEmitter:
    def __init__(self, kernel: loop.Kernel, builder: Builder, polls: bool) -> None:
        self.builder = builder
        self.scopes, self.written = scope_names(kernel), loop.written_buffers(kernel)
        builder.target = target_of(kernel)
        buffers = [*kernel.body.args, *(local.result for local in _local_offsets(kernel)[0])]
        self.values: dict[SSAValue, Value] = dict(zip(buffers, builder.arguments, strict=False))
        *sizes, begin, end = builder.arguments[len(buffers) :][: len(kernel.sizes) + 2]
        self.poller = Poller(builder, kernel, *builder.arguments[-2:]) if polls else None
        builder.names.update(zip(map(str, kernel.sizes), sizes, strict=True))
        self.is_outlined = kernel.outlined
        self.exits: list[Callable[[Value], None]] = []
        """For each `loop.while` that is being emitted, the function that emits its exit."""
        self.swapped = {x for op in walk(kernel) if isinstance(op, loop.Swap) for x in op.operands}
        """The buffers whose entry in `values` is a cell, which holds their address."""
        for buffer in (x for x in buffers if x in self.swapped):
            builder.store(self.values[buffer], cell := builder.alloca(POINTER))
            self.values[buffer] = cell

        if kernel.outlined and not kernel.grid:
            self._block(kernel.body)
        else:
            self._tasks(kernel, begin, end)
        if any(isinstance(op, loop.Store) and op.stream != 0 for op in kernel.walk()):
            _order_streamed_stores(builder)
        builder.write("ret void")

    def _tasks(self, kernel: loop.Kernel, begin: Value, end: Value) -> None:
        builder = self.builder
        with builder.loop(begin, end, I64(1), self.scopes[kernel]) as task:
            grid = list(loop.by_name(kernel.grid).items())
            for name, extent in reversed(grid[1:]):
                count = builder.index(extent)
                builder.names[name] = builder.binary("urem", task, count)
                task = builder.binary("udiv", task, count)
            builder.names.update({name: task for name, _ in grid[:1]})
            self._block(kernel.body)
            if self.poller is not None and kernel.outlined and has_long_loops(kernel):
                self.poller.after_step()

    def _value(self, value: SSAValue) -> Value:
        found = self.values[value]
        return self.builder.load(POINTER, found) if value in self.swapped else found

    def _block(self, block: Block) -> None:
        for op in block.ops:
            operands = [*map(self._value, op.operands)]
            emit = self._loop_op if op.name.startswith("loop.") else self._value_op
            if (result := emit(op, operands)) is not None:
                self.values[op.results[0]] = result

    def _loop_op(self, op: Operation, operands: list[Value]) -> Value | None:
        builder = self.builder
        lanes = operands[0].type.lanes if operands else 1
        if isinstance(op, loop.Load | loop.Position | loop.Holds):
            lanes = describe(op.result.type)[1]
        match op:
            case loop.Load():
                return self._load(op, operands[-1], lanes)
            case loop.Store():
                MemoryAccess(builder, op, operands[-1], lanes).store(operands[0])
            case loop.Flag():
                MemoryAccess(builder, op, operands[-1], lanes).flag(operands[0])
            case loop.Prefetch():
                MemoryAccess(builder, op, operands[-1], lanes).prefetch()
            case loop.Invoke():
                function = builder.cast("inttoptr", operands[0], POINTER)
                cell = builder.alloca(type_ := _llvm_type(op.result.type))
                builder.call(function.name, VOID, *operands[1:], cell)
                return builder.load(type_, cell)
            case loop.Position():
                return builder.index(op.at, lanes)
            case loop.LineOffset():
                address = builder.cast("ptrtoint", operands[0], I64)
                before = builder.binary("urem", address, I64(builder.target.line_bytes))
                itemsize = loop.element_of(op.operands[0]).numpy.itemsize
                return builder.binary("udiv", before, I64(itemsize))
            case loop.Holds():
                return builder.holds(op.when, lanes) or builder.spread(I1(1), lanes)
            case loop.Let():
                builder.let(op.var.text, operands[0])
                if op.may_be_close and op.extent is not None:
                    builder.extents[op.var.text] = op.extent
            case loop.For():
                self._for(op)
            case loop.While():
                self._while(op)
            case loop.Condition():
                self.exits[-1](builder.any_lane(operands[0]))
            case loop.If():
                self._if(op, operands)
            case loop.Return():
                builder.write("ret void")
            case loop.Swap():
                for buffer, address in zip(op.operands, operands[::-1], strict=True):
                    builder.store(address, self.values[buffer])
            case loop.Local() if op.scalar:
                width = loop.element_of(op.result).numpy.itemsize
                return builder.alloca(I8, f", i64 {op.size * width}, align {width}")
            case loop.Local() | loop.Else():
                pass
            case _:
                return self._value_op(op, operands)
        return None

    def _for(self, op: loop.For) -> None:
        builder, poller = self.builder, self.poller
        start, stop, step = map(builder.index, (op.start, op.stop, op.step))
        is_final = self.is_outlined and not op.outlined
        with (
            poller.over(op, start, stop) if poller else nullcontext((start, stop)) as part,
            builder.loop(*part, step, self.scopes[op], is_final) as counter,
        ):
            builder.let(op.var.text, counter)
            self._block(op.body)
            if poller is not None and op.outlined and has_long_loops(op):
                poller.after_step()

    def _while(self, op: loop.While) -> None:
        with self.builder.endless_loop(self.scopes[op]) as leave_unless:
            self.exits.append(leave_unless)
            self._block(op.body)
            self.exits.pop()
            if self.poller is not None:
                self.poller.after_step()

    def _if(self, op: loop.If, operands: list[Value]) -> None:
        builder = self.builder
        condition = builder.holds(op.when, 1) or I1(1)
        if operands:
            condition = builder.binary("and", condition, builder.any_lane(operands[0]))
        if isinstance(otherwise := op.next_op, loop.Else):
            for is_true in builder.both_ways(condition):
                self._block(op.body if is_true else otherwise.body)
            return
        with builder.when(condition, op.rare, self.scopes[op]):
            self._block(op.body)

    def _load(self, op: loop.Load, buffer: Value, lanes: int) -> Value:
        """Emits a load, or reuses an equal one. LLVM could not merge two that have branches."""
        builder, key = self.builder, (op.at, *op.when, buffer.name, lanes)
        if op.buffer in self.written or (value := builder.known.get(key)) is None:
            value = load(MemoryAccess(builder, op, buffer, lanes))
            builder.known[key] = value
        return value

    def _value_op(self, op: Operation, operands: list[Value]) -> Value | None:
        builder, name = self.builder, op.name
        if name in _BINARY:
            return builder.binary(_BINARY[name], *operands)
        if name == "arith.extf" and describe(op.operands[0].type)[0] is F16:
            return self._from_float16(operands[0], _llvm_type(op.results[0].type))
        if name == "arith.truncf" and describe(op.results[0].type)[0] is F16:
            return self._to_float16(operands[0])
        if name in _CASTS:
            return builder.cast(_CASTS[name], operands[0], _llvm_type(op.results[0].type))
        if name in _INTRINSICS:
            return builder.like_operands(_INTRINSICS[name], *operands)
        match op:
            case arith.ConstantOp():
                return constant(op.value.value.data, describe(op.result.type)[0])  # type: ignore[union-attr]
            case lanewise.Compare():
                kind = "fcmp" if describe(op.operands[0].type)[0].is_float else "icmp"
                return builder.compare(f"{kind} {op.predicate}", *operands)
            case lanewise.Select():
                return self._select(op, *operands)
            case lanewise.Convert():
                converted = builder.cast(op.kind, operands[0], _llvm_type(op.result.type))
                if op.kind.startswith("fpto"):  # A number out of range would give poison.
                    return builder.apply("freeze", converted.type, converted)
                return converted
            case lanewise.Scale():
                return self._scale(operands[0], operands[1], describe(op.result.type)[0].bits)
            case lanewise.Pack():
                return self._pack(operands[0], operands[1], describe(op.result.type)[0].bits)
            case lanewise.Call():
                return emit_call(builder, op.callee, operands)
            case lanewise.Dot():
                return emit_dot(builder, op.kind, *operands)
            case vector.BroadcastOp():
                return builder.spread(operands[0], describe(op.results[0].type)[1])
            case vector.ShuffleOp():
                return self._shuffle(operands[0], operands[1], list(op.mask.get_values()))
            case vector.ExtractOp():
                lane = I32(op.static_position.get_values()[0])
                return builder.apply("extractelement", operands[0].type.element, operands[0], lane)
            case arith.NegfOp():
                return builder.apply("fneg", operands[0].type, *operands)
            case memref.AllocaOp():
                return builder.alloca(_llvm_type(op.memref.type.element_type))
            case memref.LoadOp():
                return builder.load(_llvm_type(op.res.type), operands[0])
            case memref.StoreOp():
                builder.store(operands[0], operands[1])
                return None
        raise FusecError(f"{name} must be lowered before code can be generated", op.location)

    def _select(self, op: lanewise.Select, condition: Value, *choices: Value) -> Value:
        """Emits a select, which in an outlined loop is likely to lie on the longest path.

        LLVM would make `x ^ (c ? y : 0)` of `c ? x ^ y : x`, so that the xor waits for `c` too.
        """
        builder, arms = self.builder, list(choices)
        if op.rare or not self.is_outlined:
            return builder.select(condition, *arms, odds=RARELY_TRUE * op.rare)
        for n, (value, other) in enumerate(permutations(op.operands[1:])):
            is_toggle = isinstance(value.owner, arith.XOrIOp) and other in value.owner.operands
            if is_toggle and arms[n].type in (I32, I64):
                arms[n] = builder.opaque(arms[n])
        return builder.select(condition, *arms, odds=UNPREDICTABLE)

    def _from_float16(self, bits: Value, wide: Type) -> Value:
        """Widens float16 bits. A fence keeps LLVM from merging a conversion with nearby arithmetic.

        It would make ops that no instruction does, such as a rounding from f64 to f16.
        """
        halves = self.builder.cast("bitcast", bits, with_lanes(HALF, wide.lanes))
        return self._fenced(self.builder.cast("fpext", halves, wide))

    def _to_float16(self, value: Value) -> Value:
        lanes = value.type.lanes
        halves = self.builder.cast("fptrunc", self._fenced(value), with_lanes(HALF, lanes))
        return self.builder.cast("bitcast", halves, with_lanes(I16, lanes))

    def _fenced(self, value: Value) -> Value:
        return self.builder.like_operands("arithmetic.fence", value)

    def _pack(self, value: Value, mask: Value, bits: int) -> Value:
        """Compresses the lanes as integers, since LLVM aborts on floats without AVX-512."""
        builder, element = self.builder, {8: I8, 16: I16, 32: I32, 64: I64}[bits]
        words = builder.cast("bitcast", value, with_lanes(element, value.type.lanes))
        packed = builder.like_operands(
            "experimental.vector.compress", words, mask, zeros(words.type)
        )
        return builder.cast("bitcast", packed, value.type)

    def _scale(self, value: Value, exponent: Value, bits: int) -> Value:
        """Emits `vscalef` for each register. LLVM's `ldexp` would convert the exponent."""
        builder = self.builder
        kind, every_lane = ("ps", I16(-1)) if bits == 32 else ("pd", I8(-1))
        name, as_usual = f"x86.avx512.mask.scalef.{kind}.512", I32(4)
        pairs = zip(*(builder.split(x, 512 // bits) for x in (value, exponent)), strict=True)
        return builder.joined(
            [builder.intrinsic(name, [], x.type, x, n, x, every_lane, as_usual) for x, n in pairs]
        )

    def _shuffle(self, first: Value, second: Value, picks: list[int]) -> Value:
        """Emits a shuffle, with the second vector resized since LLVM wants two of one length."""
        return self.builder.shuffle(first, self.builder.resized(second, first.type.lanes), picks)


def _body_attributes(kernel: loop.Kernel) -> str:
    """Returns the body's attributes. An aligned stack keeps spilled vectors within cache lines.

    It takes a register, which a contraction's micro-kernel cannot spare.
    """
    kept = (op.value.owner for op in kernel.walk() if isinstance(op, memref.StoreOp))
    has_tiles = any(isinstance(op, math.FmaOp | lanewise.Dot) for op in kept)
    aligned = f"alignstack({target_of(kernel).line_bytes}) {_BODY_ATTRIBUTES}"
    if kernel.outlined and (kernel.grid or any(map(is_outlined_loop, walk(kernel)))):
        return f'{aligned} "{SCALAR_LOOPS}"'
    return _BODY_ATTRIBUTES if has_tiles else aligned


def emit_kernel(kernel: loop.Kernel, module: Module, symbol: str, polls: bool = False) -> None:
    """Emits the kernel. Its body is a separate function, since only arguments can be `noalias`."""
    polls |= kernel.outlined
    types = [POINTER, POINTER, I64, I64, POINTER, *POLL_TYPES * polls]
    builder = Builder(module, symbol, types, "nounwind")
    frame, parameters, begin, end, scratch, *caller = builder.arguments

    def word(table: Value, position: Value, type_: Type = I64) -> Value:
        return builder.load(type_, builder.offset(table, I64, position))

    count = len(kernel.body.args)
    numbers = [word(parameters, I64(n)) for n in range(count + len(kernel.sizes))]
    buffers = [word(frame, number, POINTER) for number in numbers[:count]]
    sizes = [word(frame, number) for number in numbers[count:]]
    builder.names.update(zip(map(str, kernel.sizes), sizes, strict=True))
    offsets, size = _local_offsets(kernel)
    if offsets and scratch_bytes(kernel) == 0:
        scratch = builder.alloca(I8, f", i64 {size}, align {target_of(kernel).line_bytes}")
    buffers += [builder.offset(scratch, I8, builder.index(at)) for at in offsets.values()]

    operands = [*buffers, *sizes, begin, end, *caller]
    types = [operand.type for operand in operands]
    attributes = _body_attributes(kernel)
    body = Builder(module, f"{symbol}.body", types, attributes, True, distinct=len(buffers))
    _BodyEmitter(kernel, body, polls)
    builder.call(body.name, VOID, *operands)
    builder.write("ret void")


def llvm_ir_of(kernel: loop.Kernel, symbol: str, polls: bool = False) -> str:
    emit_kernel(kernel, module := Module(), symbol, polls)
    return str(module)
