"""Translates the ops of a host program to bytecode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects import host
from fusec.dialects.control import STRUCTURED, inner_blocks, terminator_of
from fusec.dialects.errors import FusecError, FusecMemoryError
from fusec.dialects.function import return_op
from fusec.dialects.graph import control
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import Index, names
from fusec.dialects.op import Op
from fusec.dialects.ports import result_specs
from fusec.dialects.tensors import spec_of
from fusec.runtime import callbacks
from fusec.runtime.bytecode import (
    OVERFLOWED,
    Assembler,
    Evaluator,
    Label,
    Number,
    Opcode,
    at_least,
    maximum,
    may_overflow,
    product,
)
from fusec.runtime.matching import split_constraint
from fusec.runtime.observing import Sites
from fusec.runtime.program import Program

Words = Sequence[Number]
"""A scalar's value, or a tensor's address and then each size that its type does not name."""


def _open_axes(value: SSAValue) -> list[int]:
    if not control.is_unsized(value.type):
        return []
    return [axis for axis, size in enumerate(control.pattern_of(value.type)[0]) if size is None]


class Translator(ABC):
    """Translates sizes and control flow. A target's subclass provides memory and launches."""

    def __init__(self, program: Program, code: Assembler, size: Evaluator, sites: Sites) -> None:
        self.program, self.code, self.size, self.sites = program, code, size, sites
        self.observer = code.address_of(sites)
        self.values: dict[SSAValue, Words] = {}
        self.results = {x: n for n, x in enumerate(return_op(program.function).operands)}
        self.result_specs = result_specs(program.function)
        self.argument_sizes = set(size.names)
        self.checked: set[Number] = set()
        """The registers that are known here not to have overflowed."""
        self.mark: Number = 0

    @abstractmethod
    def _allocate(self, nbytes: Number, refusal: int) -> Number:
        """Returns the address of new memory. `refusal` is a callback that says there is none."""

    @abstractmethod
    def _new_result(self, op: host.Alloc) -> Number:
        """Makes one of the function's results, and returns the address for kernels to use."""

    @abstractmethod
    def _new_mark(self) -> Number:
        """Notes which memory is in use, for a later `_collect`."""

    @abstractmethod
    def _collect(self, kept: Iterable[Number]) -> None:
        """Frees what has been allocated since `mark`, except at these addresses."""

    @abstractmethod
    def _clear(self, address: Number, nbytes: Number) -> None: ...

    @abstractmethod
    def _constant(self, op: Data) -> Number:
        """Returns the address of the op's values, in row-major order."""

    @abstractmethod
    def _on_host(self, tensor: SSAValue) -> Number:
        """Returns an address at which the host can read a row-major tensor."""

    @abstractmethod
    def _copy_from_host(self, address: Number, source: Number, nbytes: Number) -> None: ...

    @abstractmethod
    def _launch(self, op: host.Launch) -> None: ...

    @abstractmethod
    def _multiply(self, op: host.Gemm) -> None: ...

    def translate(self, addresses: Sequence[Number]) -> None:
        block = self.program.function.body.block
        self.values.update((x, [address]) for x, address in zip(block.args, addresses, strict=True))
        self._allocate_early()
        self._block(block)

    def _allocate_early(self) -> None:
        """Makes the results that the arguments decide, before a launch may release the GIL."""
        for alloc in (x.owner for x in self.results):
            assert isinstance(alloc, host.Alloc)
            if self._is_given(*spec_of(alloc.result).shape) and not self._may_be_empty(alloc):
                self.values[alloc.result] = [self._new_result(alloc)]

    def _may_be_empty(self, op: host.Buffer) -> bool:
        """Returns whether a symbolic size may be 0. Without control flow, guards forbid that."""
        return self.program.has_boundaries and op.capacity != spec_of(op.result).nbytes

    def _is_given(self, *sizes: Index) -> bool:
        """Returns whether the arguments decide these sizes."""
        return all(names(size) <= self.argument_sizes for size in sizes)

    def _callback(self, function: Callable[..., object], *given: object) -> int:
        return self.code.address_of(partial(function, *given))

    def _word(self, value: SSAValue) -> Number:
        return self.values[value][0]

    def _checked(self, op: Op, value: Number) -> Number:
        if may_overflow(value) and value not in self.checked:
            self.checked.add(value)
            failure = self._callback(callbacks.overflow, op, self.size.names)
            self.code.emit(Opcode.GUARD, value, OVERFLOWED + 1, failure)
        return value

    @contextmanager
    def _observed(self, op: Operation) -> Iterator[None]:
        number = len(self.sites.ops)
        self.sites.ops.append(op)
        self.code.emit(Opcode.OBSERVE, self.observer, number, 0)
        yield
        self.code.emit(Opcode.OBSERVE, self.observer, number, 1)

    def _block(self, block: Block) -> list[Words]:
        """Translates all but the terminator, and returns that op's operands."""
        for op in block.ops:
            if isinstance(op, STRUCTURED):
                self._structured(op)
            elif op.next_op is not None:
                words = self._op(op)
                self.values.update(zip(op.results, words or (), strict=True))
        return [self.values[x] for x in terminator_of(block).operands]

    def _op(self, op: Operation) -> Sequence[Words] | None:
        code, size = self.code, self.size
        match op:
            case host.Launch():
                with self._observed(op):
                    self._launch(op)
            case host.Gemm():
                with self._observed(op):
                    self._multiply(op)
            case host.Alloc() | host.View():
                return [[self._buffer(op)]]
            case Data():
                return [[self._constant(op)]]
            case host.Define():
                size.names[op.size.text] = size(op.value)
            case host.Collect():
                self._collect(map(self._word, op.operands))
            case host.Check():
                flag = code.define(Opcode.LOAD_BYTE, self._on_host(op.operands[0]))
                code.emit(Opcode.GUARD, 0, flag, self._callback(callbacks.fail, op.failure))
            case host.Report():
                record = self._on_host(op.operands[0])
                failure = self._callback(callbacks.reported, op, record)
                code.emit(Opcode.GUARD, 0, code.define(Opcode.LOAD_WORD, record), failure)
            case control.Size():
                return [[self._checked(op, size(op.value))]]
            case control.Holds():
                value, least = split_constraint(op.constraint)
                return [[at_least(self._checked(op, size(value)), least)]]
            case control.Item():
                load = Opcode.LOAD_WORD if control.is_integer(op.result.type) else Opcode.LOAD_BYTE
                return [[code.define(load, self._on_host(op.operands[0]))]]
            case control.Bind():
                size.names[op.size.text] = self._word(op.operands[0])
            case control.Require():
                value, least = split_constraint(op.constraint)
                failure = self._callback(callbacks.unmet, op, size(value), size.names)
                code.emit(Opcode.GUARD, size(value), least, failure)
                self.checked.add(size(value))
            case control.ForgetShape():
                shape = spec_of(op.operands[0]).shape
                sizes = (self._checked(op, size(shape[n])) for n in _open_axes(op.result))
                return [[self._word(op.operands[0]), *sizes]]
            case control.BindShape():
                address, *bound = self.values[op.operands[0]]
                size.names.update(zip(op.binds(), bound, strict=True))
                self.checked.update(bound)
                return [[address]]
            case control.CallHost():
                return self._call_host(op)
            case _:
                raise FusecError(f"{op.name} cannot be run", op.location)
        return None

    def _buffer(self, op: host.Alloc | host.View) -> Number:
        if isinstance(op, host.View):
            address = self._word(op.operands[0]) + self.size(op.offset)
        elif op.result in self.results:
            address = self._word(op.result) if op.result in self.values else self._new_result(op)
        else:
            address = self._allocate(self.size(op.capacity), self._too_large(op, op.capacity))
        if op.zeroed:
            with self._observed(op) if spec_of(op.result).size != 1 else nullcontext():
                self._clear(address, self.size(op.capacity))
        return address

    def _too_large(self, op: host.Alloc, nbytes: Index) -> int:
        return self._callback(callbacks.refuse, op, self.size(nbytes), self.size.names)

    def _refusal(self, what: str, op: Operation) -> int:
        error = partial(FusecMemoryError, f"there is too little memory for {what}", op.location)
        return self._callback(callbacks.fail, error)

    def _call_host(self, op: control.CallHost) -> list[Words]:
        """Calls Python, and copies its results to new memory, which is freed like any other."""
        code, patterns = self.code, [control.pattern_of(x.type) for x in op.results]
        operands = [*map(self._on_host, op.operands)]
        given = [[code.variable() for _ in range(1 + len(shape))] for shape, _ in patterns]
        code.emit(
            Opcode.CALL_PYTHON,
            self._callback(callbacks.call_host, op, operands, given, self.size.names),
        )
        results: list[Words] = []
        for result, (source, *shape), (_, dtype) in zip(op.results, given, patterns, strict=True):
            capacity = product(maximum(n, 1) for n in shape) * dtype.numpy.itemsize
            address = self._allocate(capacity, self._refusal("its result", op))
            self._copy_from_host(address, source, product(shape) * dtype.numpy.itemsize)
            results.append([address, *(shape[axis] for axis in _open_axes(result))])
        return results

    def _structured(self, op: Operation) -> None:
        outer = self.mark
        inner = (x for block in inner_blocks(op) for x in block.ops)
        if any(isinstance(x, host.Collect) for x in inner):
            self.mark = self._new_mark()
        if isinstance(op, scf.ForOp):
            self._for(op)
        elif isinstance(op, scf.WhileOp):
            self._while(op)
        else:
            self._if(op)
        self.mark = outer

    def _nested(self, block: Block) -> list[Words]:
        outer = set(self.checked)
        passed = self._block(block)
        self.checked = outer
        return passed

    def _slots(self, values: Sequence[SSAValue]) -> list[list[int]]:
        """Returns the numbers of the registers in which such values are passed between blocks."""
        return [[self.code.reserve(1) for _ in range(1 + len(_open_axes(x)))] for x in values]

    def _pass(self, slots: Sequence[Sequence[int]], values: Sequence[Words]) -> None:
        """Moves the values to the slots all at once, so one that is in a slot is saved first."""
        code = self.code
        rows = (zip(*pair, strict=True) for pair in zip(slots, values, strict=True))
        moves = {slot: x for row in rows for slot, x in row if code.number_of(x) != slot}
        for slot, x in moves.items():
            if code.number_of(x) in moves:
                moves[slot] = code.define(Opcode.MOVE, x)
        for slot, x in moves.items():
            code.emit(Opcode.MOVE, code.variable(slot), x)

    def _enter(
        self, label: Label, values: Sequence[SSAValue], slots: Sequence[Sequence[int]]
    ) -> None:
        """Places a label, from which the slots hold the values."""
        for value, numbers in zip(values, slots, strict=True):
            self.values[value] = [*map(self.code.variable, numbers)]
        self.code.place(label)

    def _for(self, op: scf.ForOp) -> None:
        code, block, body, done = self.code, op.body.block, Label(), Label()
        slots, bound = self._slots(block.args), self._word(op.ub)
        self._pass(slots, [self.values[x] for x in (op.lb, *op.iter_args)])
        code.emit(Opcode.JUMP_UNLESS_LESS, self._word(op.lb), bound, done)
        self._enter(body, block.args, slots)
        self._pass(slots[1:], self._nested(block))
        code.emit(Opcode.STEP, self._word(block.args[0]), self._word(op.step), bound, done)
        code.emit(Opcode.REPEAT, body)
        self._enter(done, op.results, slots[1:])

    def _while(self, op: scf.WhileOp) -> None:
        (before, after), test, done = inner_blocks(op), Label(), Label()
        carried, passed = self._slots(before.args), self._slots(after.args)
        self._pass(carried, [self.values[x] for x in op.operands])
        self._enter(test, before.args, carried)
        (condition,), *values = self._nested(before)
        self._pass(passed, values)
        self.code.emit(Opcode.JUMP_UNLESS_LESS, 0, condition, done)
        self._enter(Label(), after.args, passed)
        self._pass(carried, self._nested(after))
        self.code.emit(Opcode.REPEAT, test)
        self._enter(done, op.results, passed)

    def _if(self, op: Operation) -> None:
        slots, (then, *others) = self._slots(op.results), inner_blocks(op)
        self.code.emit(Opcode.JUMP_UNLESS_LESS, 0, self._word(op.operands[0]), otherwise := Label())
        self._pass(slots, self._nested(then))
        self.code.emit(Opcode.JUMP_UNLESS_LESS, 0, 0, done := Label())
        self.code.place(otherwise)
        for block in others:
            self._pass(slots, self._nested(block))
        self._enter(done, op.results, slots)
