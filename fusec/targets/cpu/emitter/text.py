"""Writes LLVM IR as text. llvmlite's builder makes an object of each part, and is far slower."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count

from llvmlite import ir

from fusec.dialects.dtypes import U16, DType
from fusec.targets import llvm_types

RARE = "rare"
"""The scope of the blocks that seldom run."""
RARELY_TRUE = ', !prof !{!"branch_weights", i32 1, i32 2000}'
UNPREDICTABLE = ", !unpredictable !{}"
"""Keeps a select from becoming a branch, which LLVM would prefer in a loop's critical path."""
_LEFT_ALONE = (
    '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}, !{!"llvm.loop.isvectorized", i32 1}}'
)


class Type:
    """An LLVM type. Equal types are one object."""

    def __init__(self, text: str, mangled: str, element: Type | None = None, lanes: int = 1):
        self.text, self.mangled, self.element, self.lanes = text, mangled, element or self, lanes

    def __call__(self, constant: object) -> Value:
        return Value(self, str(constant))


class Value:
    __slots__ = ("name", "text", "type")

    def __init__(self, type_: Type, name: str) -> None:
        self.type, self.name, self.text = type_, name, f"{type_.text} {name}"


_scalar_type = cache(Type)
I1, I8, I16, I32, I64 = (_scalar_type(f"i{bits}", f"i{bits}") for bits in (1, 8, 16, 32, 64))
HALF, POINTER, VOID = Type("half", "f16"), Type("ptr", "p0"), Type("void", "isVoid")


@cache
def element_type(dtype: DType) -> Type:
    """Returns the LLVM type. A 16-bit float is an i16, as LLVM would call a library for `half`."""
    if dtype.bits == 16:
        return I16
    type_ = llvm_types.element_type(dtype)
    return _scalar_type(str(type_), type_.intrinsic_name)


@cache
def with_lanes(element: Type, lanes: int) -> Type:
    if lanes == 1:
        return element
    return Type(f"<{lanes} x {element.text}>", f"v{lanes}{element.mangled}", element, lanes)


def constant(number: float, dtype: DType) -> Value:
    if dtype.is_float and dtype.bits == 16:
        return I16(dtype.numpy.type(number).view(U16.numpy))
    return element_type(dtype)(ir.Constant(llvm_types.element_type(dtype), number).get_reference())


def integers(element: Type, values: Sequence[int]) -> Value:
    text = ", ".join([f"{element.text} {value}" for value in values])
    return with_lanes(element, len(values))(f"<{text}>")


def zeros(type_: Type) -> Value:
    return type_("zeroinitializer")


def _listed(values: Iterable[Value]) -> str:
    return ", ".join([value.text for value in values])


class Module:
    def __init__(self) -> None:
        self.functions: list[Function] = []
        self.globals: dict[str, str] = {}
        self.linked: dict[str, str] = {}
        """Further modules, each of which starts with its `ModuleID`."""

    def __str__(self) -> str:
        return "\n".join(
            [*map(str, self.functions), *self.globals.values(), *self.linked.values(), ""]
        )


class Function:
    """A void LLVM function. Its control flow is structured, so dominating values can be reused."""

    def __init__(
        self,
        module: Module,
        symbol: str,
        parameters: Sequence[Type],
        attributes: str,
        is_internal: bool = False,
        distinct: int = 0,
    ) -> None:
        """The first `distinct` parameters point to memory that no other reaches."""
        module.functions.append(self)
        self.module = module
        self.name = ir.GlobalVariable(ir.Module(), llvm_types.I8, symbol).get_reference()
        self.arguments = [type_(f"%a{n}") for n, type_ in enumerate(parameters)]
        listed = ", ".join(
            f"ptr noalias {each.name}" if n < distinct else each.text
            for n, each in enumerate(self.arguments)
        )
        self._header = f"define {'internal ' * is_internal}void {self.name}({listed}) {attributes}"
        self._numbers = count()
        self._blocks: dict[str, list[str]] = {}
        self._label = ""
        self._cells = self._blocks[self._new_block()]
        self._trues: dict[int, Value] = {}
        self._enter(self._new_block())
        self.known: dict[object, Value] = {}
        """The values that dominate the current block, by the expression that made each."""

    def __str__(self) -> str:
        blocks = ["\n  ".join([f"{label}:", *lines]) for label, lines in self._blocks.items()]
        blocks.insert(1, "  br label %b1")
        return "\n".join([self._header + " {", *blocks, "}\n"])

    def _new_block(self, scope: str = "") -> str:
        """Adds a block. Its label ends with the name of its scope, by default the current one's."""
        scope = scope or self._label.partition(".")[2]
        self._blocks[label := f"b{len(self._blocks)}{'.' * bool(scope)}{scope}"] = []
        return label

    def _enter(self, label: str) -> None:
        self._label, self.write = label, self._blocks[label].append

    def _fresh(self, type_: Type) -> Value:
        return Value(type_, f"%v{next(self._numbers)}")

    def effect(self, type_: Type, text: str) -> Value:
        """Emits an instruction that is never reused, since its result may differ each time."""
        result = self._fresh(type_)
        self.write(f"{result.name} = {text}")
        return result

    def pure(self, type_: Type, text: str) -> Value:
        if (result := self.known.get(text)) is None:
            result = self.known[text] = self.effect(type_, text)
        return result

    def binary(self, operation: str, left: Value, right: Value) -> Value:
        return self.pure(left.type, f"{operation} {left.text}, {right.name}")

    def compare(self, operation: str, left: Value, right: Value) -> Value:
        return self.pure(with_lanes(I1, left.type.lanes), f"{operation} {left.text}, {right.name}")

    def cast(self, operation: str, value: Value, type_: Type) -> Value:
        return self.pure(type_, f"{operation} {value.text} to {type_.text}")

    def apply(self, operation: str, type_: Type, *operands: Value) -> Value:
        """Emits a pure instruction whose syntax states the type of each operand."""
        return self.pure(type_, f"{operation} {_listed(operands)}")

    def select(self, condition: Value, if_true: Value, if_false: Value, *, odds: str = "") -> Value:
        operands = _listed((condition, if_true, if_false))
        return self.pure(if_true.type, f"select {operands}{odds}")

    def opaque(self, value: Value) -> Value:
        """Returns an integer that LLVM cannot see through. It takes no instruction."""
        assembly = f'asm "", "=r,0"({value.text}) nounwind willreturn memory(none)'
        return self.pure(value.type, f"call {value.type.text} {assembly}")

    def with_lane(self, vector: Value, lane: int, value: Value) -> Value:
        return self.pure(vector.type, f"insertelement {vector.text}, {value.text}, i32 {lane}")

    def shuffle(self, first: Value, second: Value, picks: Sequence[int]) -> Value:
        type_ = with_lanes(first.type.element, len(picks))
        return self.apply("shufflevector", type_, first, second, integers(I32, picks))

    def split(self, value: Value, lanes: int) -> list[Value]:
        """Returns the vector in parts of this many lanes."""
        starts = range(0, value.type.lanes, lanes)
        return [self.shuffle(value, value, range(at, at + lanes)) for at in starts]

    def joined(self, parts: Sequence[Value]) -> Value:
        """Returns the lanes of the vectors in order. Their number is a power of two."""
        if (half := len(parts) // 2) == 0:
            return parts[0]
        low, high = self.joined(parts[:half]), self.joined(parts[half:])
        return self.shuffle(low, high, range(2 * low.type.lanes))

    def resized(self, value: Value, lanes: int) -> Value:
        """Returns the first `lanes` lanes of the value, followed by zeros if there are too few."""
        if lanes == value.type.lanes:
            return value
        if lanes == 1:
            return self.apply("extractelement", value.type.element, value, I32(0))
        picks = [min(lane, value.type.lanes) for lane in range(lanes)]
        return self.shuffle(value, zeros(value.type), picks)

    def spread(self, value: Value, lanes: int) -> Value:
        if value.type.lanes == lanes:
            return value
        type_ = with_lanes(value.type, lanes)
        if value.name[0] != "%":
            return type_(f"splat ({value.text})")
        first = self.with_lane(zeros(type_), 0, value)
        return self.apply("shufflevector", type_, first, first, zeros(with_lanes(I32, lanes)))

    def any_lane(self, mask: Value) -> Value:
        if mask.type.lanes == 1:
            return mask
        return self.intrinsic("vector.reduce.or", [mask.type], I1, mask)

    def offset(self, pointer: Value, element: Type, position: Value) -> Value:
        return self.pure(POINTER, f"getelementptr {element.text}, {pointer.text}, {position.text}")

    def alloca(self, type_: Type, suffix: str = "") -> Value:
        """Returns stack memory, which is allocated once, in the entry block."""
        cell = self._fresh(POINTER)
        self._cells.append(f"{cell.name} = alloca {type_.text}{suffix}")
        return cell

    def unknown_trues(self, lanes: int) -> Value:
        """Returns an all-true mask that LLVM cannot see through. It is loaded once, on entry."""
        if lanes not in self._trues:
            name = f"@trues{lanes}"
            self.module.globals[name] = f"{name} = internal global i{lanes} -1"
            bits, mask = self._fresh(I64), self._fresh(with_lanes(I1, lanes))
            self._cells += [
                f"{bits.name} = load volatile i{lanes}, ptr {name}",
                f"{mask.name} = bitcast i{lanes} {bits.name} to {mask.type.text}",
            ]
            self._trues[lanes] = mask
        return self._trues[lanes]

    def load(self, type_: Type, pointer: Value, suffix: str = "") -> Value:
        return self.effect(type_, f"load {type_.text}, {pointer.text}{suffix}")

    def store(self, value: Value, pointer: Value, suffix: str = "") -> None:
        self.write(f"store {value.text}, {pointer.text}{suffix}")

    def call(self, name: str, result: Type, *operands: Value) -> Value:
        text = f"call {result.text} {name}({_listed(operands)})"
        if result is not VOID:
            return self.effect(result, text)
        self.write(text)
        return zeros(VOID)

    def intrinsic(
        self, stem: str, overloads: Sequence[Type], result: Type, *operands: Value
    ) -> Value:
        name = ".".join(["@llvm", stem, *[each.mangled for each in overloads]])
        if name not in self.module.globals:
            types = ", ".join(each.type.text for each in operands)
            self.module.globals[name] = f"declare {result.text} {name}({types})"
        return self.call(name, result, *operands)

    def like_operands(self, stem: str, *operands: Value) -> Value:
        return self.intrinsic(stem, [operands[0].type], operands[0].type, *operands)

    def _branch(self, condition: Value, if_true: str, if_false: str, suffix: str = "") -> None:
        self.write(f"br {condition.text}, label %{if_true}, label %{if_false}{suffix}")

    @contextmanager
    def _arm(self, label: str, following: str) -> Iterator[None]:
        outside, self.known = self.known, self.known.copy()
        self._enter(label)
        yield
        self.known = outside
        self._enter(following)

    @contextmanager
    def when(self, condition: Value, is_rare: bool = False, scope: str = "") -> Iterator[None]:
        body, done = self._new_block(RARE if is_rare else scope), self._new_block()
        self._branch(condition, body, done, RARELY_TRUE * is_rare)
        with self._arm(body, done):
            yield
            self.write(f"br label %{done}")

    def both_ways(self, condition: Value) -> Iterator[bool]:
        """Emits an if-else: yields True while the first branch is written, and then False."""
        *arms, done = (self._new_block() for _ in range(3))
        self._branch(condition, arms[0], arms[1])
        for arm in arms:
            with self._arm(arm, done):
                yield arm == arms[0]
                self.write(f"br label %{done}")

    def either(
        self, condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]
    ) -> Value:
        """Emits an if-else, and returns the value that the branch which is taken has built."""
        incoming: list[str] = []
        for is_true in self.both_ways(condition):
            value = if_true() if is_true else if_false()
            incoming.append(f"[{value.name}, %{self._label}]")
        return self.effect(value.type, f"phi {value.type.text} {', '.join(incoming)}")

    @contextmanager
    def loop(
        self, start: Value, stop: Value, step: Value, scope: str = "", is_final: bool = False
    ) -> Iterator[Value]:
        """Emits a counted loop. If it `is_final`, LLVM neither unrolls nor vectorises it."""
        if is_final:
            self.module.globals["!0"] = _LEFT_ALONE
        entry, body, done = self._label, self._new_block(scope), self._new_block()
        self._branch(self.compare("icmp slt", start, stop), body, done)
        with self._arm(body, done):
            yield (counter := self._fresh(I64))
            following = self.binary("add nsw", counter, step)
            incoming = f"[{start.name}, %{entry}], [{following.name}, %{self._label}]"
            self._blocks[body].insert(0, f"{counter.name} = phi i64 {incoming}")
            goes_on = self.compare("icmp slt", following, stop)
            self._branch(goes_on, body, done, ", !llvm.loop !0" * is_final)

    @contextmanager
    def endless_loop(self, scope: str = "") -> Iterator[Callable[[Value], None]]:
        """Emits a loop, and yields a function that emits its exit for where a value is false."""
        body, done = self._new_block(scope), self._new_block()

        def leave_unless(condition: Value) -> None:
            self._branch(condition, following := self._new_block(), done)
            self._enter(following)

        self.write(f"br label %{body}")
        with self._arm(body, done):
            yield leave_unless
            self.write(f"br label %{body}")
