"""Builds LLVM IR over 64-bit words, for the runtime's own native functions.

numba's Python front end would take about a second to compile them, and has no atomics.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from functools import wraps
from typing import Any

from llvmlite import ir

from fusec.runtime.bytecode import WORD_BYTES as WORD_BYTES
from fusec.targets.llvm_types import I32, I64, POINTER, call_by_name


class Fields(IntEnum):
    """The positions of the words in a record."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count


def _operator(name: str) -> Callable[[Word, Word | int], Word]:
    return lambda a, b: Word(a.code, getattr(a.code.builder, name)(a.value, a.code.value(b)))


def _comparison(relation: str) -> Callable[[Word, Word | int], Word]:
    def compare(a: Word, b: Word | int) -> Word:
        builder = a.code.builder
        return Word(
            a.code, builder.zext(builder.icmp_signed(relation, a.value, a.code.value(b)), I64)
        )

    return compare


class Word:
    """An integer, an address or a truth value. Indexing reaches the words at an address."""

    def __init__(self, code: Code, value: ir.Value) -> None:
        self.code = code
        self.value = value

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    signed_quotient = _operator("sdiv")
    __lt__, __gt__ = _comparison("<"), _comparison(">")
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a Word has no value yet; use Code.when()")

    def choose(self, then: Word | int, otherwise: Word | int) -> Word:
        """Returns `then` if this word is not 0, and else `otherwise`."""
        code = self.code
        return Word(
            code, code.builder.select(code.truth(self), *map(code.value, (then, otherwise)))
        )

    def at_least(self, other: Word | int) -> Word:
        return (self < other).choose(other, self)

    def at_most(self, other: Word | int) -> Word:
        return (self > other).choose(other, self)

    def is_below(self, limit: Word) -> Word:
        """Returns whether this word is less than the limit, with both taken as unsigned."""
        builder = self.code.builder
        return Word(
            self.code, builder.zext(builder.icmp_unsigned("<", self.value, limit.value), I64)
        )

    def checked(self, operation: str, other: Word) -> tuple[Word, Word]:
        """Returns the result of a signed "add" or "mul", and whether that overflowed."""
        builder = self.code.builder
        pair = getattr(builder, f"s{operation}_with_overflow")(self.value, other.value)
        result, flag = builder.extract_value(pair, 0), builder.extract_value(pair, 1)
        return Word(self.code, result), Word(self.code, builder.zext(flag, I64))

    def at(self, position: Word | int) -> Word:
        return self + position * WORD_BYTES

    @property
    def pointer(self) -> ir.Value:
        return self.code.builder.inttoptr(self.value, POINTER)

    def __getitem__(self, position: Word | int) -> Word:
        return Word(self.code, self.code.builder.load(self.at(position).pointer, typ=I64))

    def __setitem__(self, position: Word | int, value: Word | int) -> None:
        self.code.builder.store(self.code.value(value), self.at(position).pointer)

    def read_narrow(self, bits: int) -> Word:
        narrow = self.code.builder.load(self.pointer, typ=ir.IntType(bits))
        return Word(self.code, self.code.builder.zext(narrow, I64))

    def read_atomic(self) -> Word:
        builder = self.code.builder
        return Word(self.code, builder.load_atomic(self.pointer, "seq_cst", WORD_BYTES, typ=I64))

    def write_atomic(self, value: Word | int) -> None:
        """Stores the word at this address, after all of this thread's earlier accesses."""
        builder = self.code.builder
        typed = builder.inttoptr(self.value, I64.as_pointer())  # llvmlite takes no opaque one here.
        builder.store_atomic(self.code.value(value), typed, "release", WORD_BYTES)

    def update_atomic(self, operation: str, operand: Word | int) -> Word:
        """Applies LLVM's `atomicrmw` to the word at this address, and returns its former value."""
        builder, value = self.code.builder, self.code.value(operand)
        return Word(self.code, builder.atomic_rmw(operation, self.pointer, value, "seq_cst"))


class Variable:
    def __init__(self, code: Code, initial: Word | int) -> None:
        self.code = code
        with code.builder.goto_entry_block():
            code.builder.position_at_start(code.builder.block)
            self.cell = code.builder.alloca(I64)
        self.set(initial)

    def get(self) -> Word:
        return Word(self.code, self.code.builder.load(self.cell))

    def set(self, value: Word | int) -> None:
        self.code.builder.store(self.code.value(value), self.cell)


class Code:
    """The body of a function from words to a word."""

    def __init__(self, module: ir.Module, symbol: str, arity: int) -> None:
        self.function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), symbol)
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = [Word(self, argument) for argument in self.function.args]

    def value(self, word: Word | int) -> ir.Value:
        return word.value if isinstance(word, Word) else I64(int(word))

    def word(self, number: Word | int) -> Word:
        return Word(self, self.value(number))

    def call(self, callee: str | Word, *arguments: Word | int) -> Word:
        """Calls a C function by name or address. Any function on integers and pointers will do."""
        values = [self.value(argument) for argument in arguments]
        if isinstance(callee, str):
            return Word(self, self._external(callee, I64, *values))
        signature = ir.FunctionType(I64, [I64] * len(values)).as_pointer()
        return Word(self, self.builder.call(self.builder.inttoptr(callee.value, signature), values))

    def _external(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        return call_by_name(self.builder, name, result, operands)

    def stack_words(self, count: Word | int) -> Word:
        return Word(self, self.builder.ptrtoint(self.builder.alloca(I64, self.value(count)), I64))

    def return_(self, result: Word | int = 0) -> None:
        self.builder.ret(self.value(result))

    def truth(self, condition: Word) -> ir.Value:
        return self.builder.icmp_unsigned("!=", condition.value, I64(0))

    def when(self, condition: Word) -> AbstractContextManager[object]:
        return self.builder.if_then(self.truth(condition))  # type: ignore[no-any-return]

    @contextmanager
    def either(self, condition: Word) -> Iterator[tuple[Any, Any]]:
        """Yields two contexts: for the code that runs if the condition holds, and if not."""
        with self.builder.if_else(self.truth(condition)) as branches:
            yield branches

    @contextmanager
    def switch(self, value: Word) -> Iterator[Callable[[int], AbstractContextManager[None]]]:
        """Yields a function that opens the case for a number. The value must have a case."""
        builder = self.builder
        invalid, done = builder.append_basic_block(), builder.append_basic_block()
        instruction = builder.switch(value.value, invalid)
        builder.position_at_end(invalid)
        builder.unreachable()

        @contextmanager
        def case(number: int) -> Iterator[None]:
            instruction.add_case(self.value(number), block := builder.append_basic_block())
            builder.position_at_end(block)
            yield
            if not builder.block.is_terminated:
                builder.branch(done)

        yield case
        builder.position_at_end(done)

    @contextmanager
    def while_(self, condition: Callable[[], Word]) -> Iterator[None]:
        test, body, done = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(self.truth(condition()), body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(done)

    @contextmanager
    def count(self, stop: Word, start: Word | int = 0, step: int = 1) -> Iterator[Word]:
        counter = Variable(self, start)
        with self.while_(lambda: counter.get() < stop):
            current = counter.get()
            yield current
            counter.set(current + step)

    def pause(self) -> None:
        """Tells the processor that this is a spin loop."""
        if (triple := self.builder.module.triple).startswith("x86_64"):
            self._external("llvm.x86.sse2.pause", ir.VoidType())
        elif triple.startswith(("aarch64", "arm64")):
            self._external("llvm.aarch64.hint", ir.VoidType(), I32(1))


def _define(code: Code, body: Callable[..., Word | None]) -> ir.Function:
    """Returns the module's private function with this body, which is added at its first use."""
    module = code.function.module
    if (name := f"fusec.{body.__name__}") not in module.globals:
        inner = Code(module, name, body.__code__.co_argcount - 1)
        inner.function.linkage = "internal"
        inner.function.attributes.add("noinline")
        result = body(inner, *inner.arguments)
        inner.return_(0 if result is None else result)
    return module.globals[name]


def subroutine(body: Callable[..., Word | None]) -> Callable[..., Word]:
    """Makes an emitter, which takes a `Code` and words, emit a call to one copy of its code."""

    @wraps(body)
    def call(code: Code, *arguments: Word | int) -> Word:
        return code.call(_define(code, body).name, *arguments)

    return call


def address_of_subroutine(code: Code, routine: Any) -> Word:
    return Word(code, code.builder.ptrtoint(_define(code, routine.__wrapped__), I64))
