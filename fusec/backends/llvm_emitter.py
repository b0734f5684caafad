"""Translates one vectorised kernel to an LLVM function.

    void kernel(char **bases, int64 *parameters, int64 begin, int64 end, char *scratch)

runs the tasks from `begin` up to `end`. `parameters` holds, for each buffer, an entry of `bases`
and a byte offset from it, and then the sizes. `scratch` is private to the calling thread.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from xdsl.dialects import arith, memref, vector
from xdsl.ir import Block, Operation, SSAValue

from fusec.backends.llvm_memory import MemoryAccess
from fusec.backends.llvm_values import I1, I8, I32, I64, POINTER, VOID, Builder, lanes_of, llvm_type
from fusec.dialects import lanewise, loop
from fusec.dialects.dtypes import BF16, U16
from fusec.dialects.errors import FusecError
from fusec.dialects.index import Index, round_up
from fusec.dialects.scalar import describe
from fusec.lowering.cpu.machine import CACHE_LINE, is_x86

KERNEL_TYPE = ir.FunctionType(VOID, [POINTER, POINTER, I64, I64, POINTER])
LARGEST_STACK_SCRATCH = 1 << 16

_BINARY = {
    **{f"arith.{op}f": f"f{op}" for op in ("add", "sub", "mul", "div")},
    **{f"arith.{op}i": op for op in ("add", "sub", "mul", "xor", "shl")},
    **{f"arith.{op}{sign}i": f"{sign}{op}" for op in ("div", "rem") for sign in "su"},
    "arith.andi": "and_",
    "arith.ori": "or_",
    "arith.shrsi": "ashr",
    "arith.shrui": "lshr",
    "arith.negf": "fneg",
    "loop.select": "select",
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


def _local_offsets(kernel: loop.Kernel) -> tuple[dict[loop.Local, Index], Index]:
    offsets: dict[loop.Local, Index] = {}
    end: Index = 0
    for op in kernel.body.ops:
        if isinstance(op, loop.Local):
            offsets[op] = end
            end += round_up(op.size * loop.element_of(op.result).numpy.itemsize, CACHE_LINE)
    return offsets, end


def scratch_bytes(kernel: loop.Kernel) -> Index:
    """What each thread must bring for the kernel's locals. Small ones go on the stack instead."""
    _, size = _local_offsets(kernel)
    return 0 if isinstance(size, int) and size <= LARGEST_STACK_SCRATCH else size


def _order_streamed_stores(builder: Builder) -> None:
    """On x86 they are weakly ordered, and could otherwise land after the task is reported done."""
    if is_x86():
        builder.external("llvm.x86.sse.sfence", VOID)


class _BodyEmitter:
    def __init__(self, kernel: loop.Kernel, function: ir.Function) -> None:
        self.cells = ir.IRBuilder(function.append_basic_block("cells"))
        start = function.append_basic_block("start")
        self.cells.position_before(self.cells.branch(start))
        self.builder = builder = Builder(start)
        buffers = [*kernel.body.args, *(local.result for local in _local_offsets(kernel)[0])]
        self.values: dict[SSAValue, ir.Value] = dict(zip(buffers, function.args, strict=False))
        *sizes, begin, end = function.args[len(buffers) :]
        builder.names.update(zip(map(str, kernel.sizes), sizes, strict=True))

        with self._loop(begin, end, 1) as task:
            grid = list(loop.by_name(kernel.grid).items())
            for name, extent in reversed(grid[1:]):
                count = builder.index(extent)
                builder.names[name], task = builder.urem(task, count), builder.udiv(task, count)
            builder.names.update({name: task for name, _ in grid[:1]})
            self._block(kernel.body)
        if any(isinstance(op, loop.Store) and op.stream != 0 for op in kernel.walk()):
            _order_streamed_stores(builder)
        builder.ret_void()

    @contextmanager
    def _loop(self, start: ir.Value, stop: ir.Value, step: Index) -> Iterator[ir.Value]:
        builder = self.builder
        entry, body, done = (
            builder.block,
            builder.append_basic_block(),
            builder.append_basic_block(),
        )
        builder.cbranch(builder.icmp_signed("<", start, stop), body, done)
        builder.position_at_end(body)
        counter = builder.phi(I64)
        yield counter
        following = builder.add(counter, builder.index(step), flags=["nsw"])
        counter.add_incoming(start, entry)
        counter.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, stop), body, done)
        builder.position_at_end(done)

    def _block(self, block: Block) -> None:
        for op in block.ops:
            operands = [self.values[operand] for operand in op.operands]
            emit = self._loop_op if op.name.startswith("loop.") else self._value_op
            if (result := emit(op, operands)) is not None:
                self.values[op.results[0]] = result

    def _loop_op(self, op: Operation, operands: list[ir.Value]) -> ir.Value | None:
        builder = self.builder
        lanes = lanes_of(operands[0]) if operands else 1
        if isinstance(op, loop.Load | loop.Position | loop.Holds):
            lanes = describe(op.result.type)[1]
        match op:
            case loop.Load():
                return MemoryAccess(builder, op, operands[-1], lanes).load()
            case loop.Store():
                MemoryAccess(builder, op, operands[-1], lanes).store(operands[0])
            case loop.Flag():
                MemoryAccess(builder, op, operands[-1], lanes).flag(operands[0])
            case loop.Prefetch():
                MemoryAccess(builder, op, operands[-1], lanes).prefetch()
            case loop.Position():
                return builder.index(op.at, lanes)
            case loop.Holds():
                return builder.holds(op.when, lanes) or builder.spread(I1(1), lanes)
            case loop.Let():
                builder.let(op.var.text, operands[0])
            case loop.For():
                with self._loop(
                    builder.index(op.start), builder.index(op.stop), op.step
                ) as counter:
                    builder.let(op.var.text, counter)
                    self._block(op.body)
            case loop.If():
                condition = builder.holds(op.when, 1) or I1(1)
                with builder.if_then(builder.and_(condition, *operands) if operands else condition):
                    self._block(op.body)
            case loop.Local():
                pass
            case _:
                return self._value_op(op, operands)
        return None

    def _value_op(self, op: Operation, operands: list[ir.Value]) -> ir.Value | None:
        builder, name = self.builder, op.name
        if name in _BINARY:
            return getattr(builder, _BINARY[name])(*operands)
        if name in _CASTS:
            return getattr(builder, _CASTS[name])(operands[0], llvm_type(op.results[0].type))
        if name in _INTRINSICS:
            return builder.like_operands(_INTRINSICS[name], *operands)
        match op:
            case arith.ConstantOp():
                return _constant(op)
            case lanewise.Compare():
                kind = ir.FCMPInstr if describe(op.operands[0].type)[0].is_float else ir.ICMPInstr
                return builder.add_instruction(kind(builder.block, op.predicate, *operands))
            case lanewise.Convert():
                converted = getattr(builder, op.kind)(operands[0], llvm_type(op.result.type))
                return builder.freeze(converted) if op.kind.startswith("fpto") else converted
            case lanewise.PairProducts():
                return self._pair_products(*operands)
            case vector.BroadcastOp():
                return builder.spread(operands[0], describe(op.results[0].type)[1])
            case vector.ShuffleOp():
                return self._shuffle(operands[0], operands[1], list(op.mask.get_values()))
            case vector.ExtractOp():
                return builder.extract_element(operands[0], I32(op.static_position.get_values()[0]))
            case memref.AllocaOp():
                return self.cells.alloca(llvm_type(op.memref.type.element_type))
            case memref.LoadOp():
                return builder.load(operands[0])
            case memref.StoreOp():
                builder.store(*operands)
                return None
        raise FusecError(f"{name} must be lowered before code can be generated", op.location)

    def _pair_products(self, *words: ir.Value) -> ir.Value:
        """In the form that LLVM makes one instruction of."""
        builder, count = self.builder, 2 * lanes_of(words[0])
        halves = (builder.bitcast(x, ir.VectorType(ir.IntType(16), count)) for x in words)
        products = builder.mul(*(builder.sext(x, ir.VectorType(I32, count)) for x in halves))
        low, high = (builder.shuffle(products, products, range(at, count, 2)) for at in (0, 1))
        return builder.bitcast(builder.add(low, high), words[0].type)

    def _shuffle(self, first: ir.Value, second: ir.Value, picks: list[int]) -> ir.Value:
        """LLVM wants two vectors of one length."""
        if (have := lanes_of(second)) < (want := lanes_of(first)):
            second = self.builder.shuffle(second, second, [min(i, have - 1) for i in range(want)])
        return self.builder.shuffle(first, second, picks)


def _constant(op: arith.ConstantOp) -> ir.Constant:
    value = op.value.value.data  # type: ignore[union-attr]
    if describe(op.result.type)[0] is BF16:
        value = int(BF16.numpy.type(value).view(U16.numpy))
    return ir.Constant(llvm_type(op.result.type), value)


class _WideVectors(ir.values.FunctionAttributes):  # type: ignore[misc]
    """Tells LLVM to use the widest registers, which some processors' tuning avoids."""

    def _to_list(self, ret_type: ir.Type) -> list[str]:
        return ["noinline", "nounwind", '"min-legal-vector-width"="512"']

    def __bool__(self) -> bool:
        return True


def emit_kernel(kernel: loop.Kernel, module: ir.Module, symbol: str) -> None:
    """The body is a function of its own, as only arguments can be declared not to alias."""
    entry = ir.Function(module, KERNEL_TYPE, symbol)
    entry.attributes.add("nounwind")
    bases, parameters, begin, end, scratch = entry.args
    builder = Builder(entry.append_basic_block())

    def word(table: ir.Value, position: ir.Value, type_: ir.Type = I64) -> ir.Value:
        return builder.load(builder.gep(table, [position], source_etype=I64), typ=type_)

    count = len(kernel.body.args)
    given = [word(parameters, I64(n)) for n in range(2 * count + len(kernel.sizes))]
    buffers = [
        builder.gep(word(bases, given[2 * n], POINTER), [given[2 * n + 1]], source_etype=I8)
        for n in range(count)
    ]
    sizes = given[2 * count :]
    builder.names.update(zip(map(str, kernel.sizes), sizes, strict=True))
    offsets, size = _local_offsets(kernel)
    if offsets and scratch_bytes(kernel) == 0:
        scratch = builder.alloca(I8, I64(size))
        scratch.align, scratch.type = CACHE_LINE, POINTER
    buffers += [
        builder.gep(scratch, [builder.index(at)], source_etype=I8) for at in offsets.values()
    ]

    operands = [*buffers, *sizes, begin, end]
    signature = ir.FunctionType(VOID, [operand.type for operand in operands])
    body = ir.Function(module, signature, f"{symbol}.body")
    body.linkage, body.attributes = "internal", _WideVectors()
    for argument in body.args[: len(buffers)]:
        argument.add_attribute("noalias")
    _BodyEmitter(kernel, body)
    builder.call(body, operands)
    builder.ret_void()
