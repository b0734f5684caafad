"""The context in which converters build ops and ask for compile-time values."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np
from xdsl.ir import Attribute, Block, Operation, SSAValue

from fusec._private.xdsl import append
from fusec.dialects import dtypes
from fusec.dialects.dtypes import I64, Array, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow, noise
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.movement import Concat, DynamicBroadcast, Pad, broadcast_gap
from fusec.dialects.graph.moves import picked, replaced
from fusec.dialects.graph.parameters import Origin, deferred_parameter, parameter
from fusec.dialects.graph.sources import Constant
from fusec.dialects.index import Expr, Index, Indices
from fusec.dialects.limits import MAX_ELEMENTS, MAX_OPS, require_within
from fusec.dialects.tensors import Spec
from fusec.frontends.onnx.files import Stored
from fusec.frontends.onnx.model import Node, Weight
from fusec.frontends.onnx.narrow import unpacked
from fusec.frontends.onnx.sizes import NeedsUnrolling, NeedsValue, Sizes
from fusec.frontends.onnx.statics import Statics, Unknown

LARGEST_LITERAL = 64
LONGEST_LIST = 1 << 16
"""The most sizes, axes or bounds that a node may take from a tensor."""
_SEED_MULTIPLIER = 0x2545F4914F6CDD1D

T = TypeVar("T")


@dataclass(frozen=True)
class OpenSequence:
    """A sequence to which a loop appends an item at each step, so that its length is a size."""

    first: tuple[Tensor, ...]
    rows: Tensor | None
    """The loop's items, stacked. Within the loop there is no such tensor."""
    last: tuple[Tensor, ...] = ()
    previous: Tensor | None = None
    """Within the loop, the last item as the step began, if the loop carries it."""
    place: Attribute | None = None
    """After the loop, the place of its node."""
    is_guess: bool = False
    """If true, the loop's items could differ in shape, and a guard checks that they do not."""
    joined: tuple[int, Tensor] | None = None
    """If the items could differ along one axis only, that axis and their concatenation along it.

    `rows` then has the length of each.
    """
    origin: object = field(default_factory=object)
    """An identity that a sequence shares with those that are made by appending to it."""
    READERS: ClassVar = {
        "Identity",
        "SequenceInsert",
        "SequenceAt",
        "SequenceLength",
        "SequenceMap",
        "ConcatFromSequence",
    }

    def refusal(self) -> BaseException:
        """Returns the exception that has the loop unrolled."""
        return NeedsValue() if self.rows is None else NeedsUnrolling(self.place)


@dataclass(frozen=True)
class SplitSequence:
    """The parts of a tensor. Each is sliced where it is read, so its position may be a size."""

    length: Index
    item: Callable[[Index], Tensor]
    READERS: ClassVar = {"Identity", "SequenceAt", "SequenceLength", "SequenceMap"}

    def items(self, sizes: Sizes) -> tuple[Tensor, ...]:
        """Returns all the parts, which fixes their number."""
        require_within(count := sizes.fix(self.length), MAX_OPS // 2, "the length of a sequence")
        return tuple(map(self.item, range(count)))


Items: TypeAlias = tuple[Tensor, ...] | OpenSequence | SplitSequence
Value: TypeAlias = Tensor | Items | None
"""A tensor, a sequence of them, or an optional that is empty."""
Subgraph: TypeAlias = Callable[..., list[Any]]
"""A node's graph attribute. Each call builds its ops again, on the given values."""


def listed(builder: GraphBuilder, items: Sequence[Any], spec: Spec) -> Tensor:
    """Builds a tensor of these numbers and sizes."""
    if len(set(map(repr, items))) <= 1:
        return builder.fill(items[0] if items else 0, spec.dtype, spec.shape)
    if Expr not in map(type, items):
        return builder.op(Constant, spec=spec, values=tuple(items))
    parts = (builder.fill(item, spec.dtype, (1,)) for item in items)
    return builder.op(Concat, *parts).reshape(spec.shape)


def _is_literal(spec: Spec) -> bool:
    (size,) = concrete([spec.size])
    return size <= 1 or (spec.dtype is I64 and size <= LARGEST_LITERAL)


class Context:
    def __init__(self, block: Block, sizes: Sizes, unrolled: set[Attribute | None]) -> None:
        self.block, self.sizes = block, sizes
        self.unrolled = unrolled
        """The places of the nodes whose steps or branches have to be decided at compile time."""
        self.opset = 0
        self.output_count = 0
        self.node: Node | None = None
        """The node being converted. `opset` and `output_count` are its own too."""
        self.open_items: list[Unknown | Expr] = []
        """The elements that the current node has asked for, and that are not numbers."""
        self.builder = GraphBuilder(self._append)
        sizes.start(self.builder)
        self.statics = Statics(sizes)
        self._op_count = 0
        self._constants: dict[object, Tensor] = {}
        self._keys: set[str] = set()
        self._seeds: tuple[Tensor, Tensor] | None = None
        self._draws = Counter[int]()

    def _append(self, op: Operation) -> None:
        append(self.block, op)
        self._op_count += 1
        require_within(self._op_count, MAX_OPS, "the number of ops, with loops unrolled,")

    @contextmanager
    def _outermost(self) -> Iterator[None]:
        """Builds in the function's own block, so that all loops and branches may use the result."""
        inner, self.builder.insert = self.builder.insert, self._append
        try:
            yield
        finally:
            self.builder.insert = inner

    def conformed(self, x: Tensor) -> Tensor:
        """Returns the tensor with the one expression for any sizes that are checked to be equal."""
        if not self.sizes.scope.definitions and not self.sizes.scope.equals:
            return x
        shape = tuple(map(self.sizes.resolved, x.shape))
        if shape == x.shape:
            return x
        sliced = self.once((x.value, shape), lambda: x.slice([0] * x.rank, shape))
        return replace(x, value=sliced.value)

    def once(self, key: object, build: Callable[[], T]) -> T:
        """Builds a size or a tensor, unless this block or one around it has it under this key."""
        if key not in self.sizes.scope.memo:
            self.sizes.scope.memo[key] = build()
        built: T = self.sizes.scope.memo[key]
        return built

    def require(self, constraint: Index, message: str) -> None:
        """Checks a constraint on numbers now, and one on bound sizes at run time.

        One on the inputs' sizes alone is left to the ops' own guards.
        """
        if isinstance(constraint, int) and constraint < 0:
            raise FusecError(message)
        if self.sizes.is_local(constraint) and not self.sizes.proves(constraint):
            flow.require(self.builder, constraint, message)

    def check(self, flag: Tensor, message: str) -> None:
        """Has the program raise an error, before it goes on, unless the flag is true."""
        flow.require(self.builder, flow.size_from(flag) - 1, message)

    def may_be_empty(self, size: Index) -> bool:
        return size == 0 or self.sizes.is_bound(size)

    def nonempty(self, x: Tensor, axis: int) -> Tensor:
        """Returns the tensor, with one element of 0 along the axis if it turns out to have none."""
        if not self.may_be_empty(size := x.shape[axis]):
            return x
        zeros, missing = (0,) * x.rank, self.sizes.maximum(size, 1) - size
        return x.apply(Pad, 0, before=zeros, after=replaced(zeros, axis, missing)) if missing else x

    def apply(self, op_class: type[GraphOp], *operands: Tensor) -> Tensor:
        """Builds an op whose operands broadcast."""
        return self.builder.op(op_class, *self.aligned(*operands))

    def aligned(self, *operands: Tensor) -> Sequence[Tensor]:
        """Returns the operands in shapes that broadcast."""
        shapes = [x.shape for x in operands]
        if len(set(shapes)) > 1 and self.sizes.is_local(*(n for shape in shapes for n in shape)):
            rank = max(map(len, shapes))
            columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
            lengths = tuple(reduce(self._broadcast_length, column) for column in columns)
            operands = tuple(self._stretched(x, lengths[rank - x.rank :]) for x in operands)
        self.sizes.align(*(x.shape for x in operands))
        return operands

    def _broadcast_length(self, left: Index, right: Index) -> Index:
        """Returns the broadcast of two sizes. If a run decides them, either may be 1."""
        sizes = self.sizes
        if left in (1, right) or right == 1 or not sizes.is_local(left, right):
            return right if left == 1 else left
        may_stretch = [not sizes.proves(size - 2) and size != 0 for size in (left, right)]
        if not any(may_stretch):
            sizes.unify(left, right)
        if not all(may_stretch):
            return right if may_stretch[0] else left
        if (key := frozenset((left, right))) not in sizes.scope.memo:
            length = flow.named(
                self.builder, sizes.minimum(left * right, sizes.maximum(left, right))
            )
            # Broadcasting the result with either size again changes nothing.
            pairs = key, frozenset((length, left)), frozenset((length, right))
            sizes.scope.memo.update(dict.fromkeys(pairs, length))
        return sizes.resolved(sizes.scope.memo[key])

    def _stretched(self, x: Tensor, lengths: Indices) -> Tensor:
        shape = list(x.shape)
        for axis, (size, length) in enumerate(zip(x.shape, lengths, strict=True)):
            if size not in (1, length) and self.sizes.is_local(size, length):
                gap = broadcast_gap(size, length)
                flow.require_equal(self.builder, gap, 0, "its inputs do not broadcast")
                shape[axis] = length
        return (
            x
            if tuple(shape) == x.shape
            else x.apply(DynamicBroadcast, spec=Spec(tuple(shape), x.dtype))
        )

    def iota(self, length: Index, dtype: DType = I64) -> Tensor:
        return self.builder.iota(length, dtype)

    def literal(self, items: Sequence[Any], spec: Spec) -> Tensor:
        """Returns numbers and sizes as a tensor that is written out in the IR."""
        key = repr(items), spec
        if Expr in map(type, items):
            return self.once(key, lambda: self._literal(items, spec, object))
        if key not in self._constants:
            with self._outermost():
                self._constants[key] = self._literal(items, spec, spec.dtype.numpy)
        return self._constants[key]

    def _literal(self, items: Sequence[Any], spec: Spec, dtype: Any) -> Tensor:
        built = listed(self.builder, items, spec)
        self.statics.values[built.value] = np.array(items, dtype).reshape(concrete(spec.shape))
        return built

    def constant(
        self, array: Array, name: str | None = None, origin: Origin | None = None
    ) -> Tensor:
        """Returns a parameter, unless the array is a single number or looks like a shape."""
        spec = Spec(array.shape, dtypes.BY_NUMPY_NAME[array.dtype.name])
        if _is_literal(spec):
            return self.literal(array.ravel().tolist(), spec)
        key = self._new_key(name or f"table.{hashlib.sha256(array.tobytes()).hexdigest()[:16]}")
        with self._outermost():
            return parameter(self.builder, key, array, origin or Origin())

    def _new_key(self, key: str) -> str:
        while key in self._keys:  # Subgraphs and functions have names of their own.
            key = f"{key}.{len(self._keys)}"
        self._keys.add(key)
        return key

    def _stored(self, weight: Weight) -> Tensor:
        """Returns a weight as it is stored. One that lies in a file is not read yet."""
        if isinstance(read := weight.read, Stored) and weight.name:
            spec = Spec(read.span.shape, read.span.dtype)
            if not _is_literal(spec):
                with self._outermost():
                    key = self._new_key(weight.name)
                    return deferred_parameter(self.builder, key, spec, weight.origin)
        return self.constant(read(), weight.name, weight.origin)

    def weight(self, weight: Weight) -> Tensor:
        if weight not in self._constants:
            self._constants[weight] = self._stored(weight)
        stored = self._constants[weight]
        return stored if weight.packed is None else unpacked(stored, *weight.packed)

    def known(self, x: Tensor) -> Array | None:
        return self.statics.known(x.value)

    def numbers(self, x: Tensor) -> Array | None:
        """Returns the value, if it is known at compile time and holds no symbolic size."""
        value = self.known(x)
        return None if value is None or value.dtype == object else value

    def table(self, x: Tensor) -> Tensor:
        """Returns the tensor as a constant if it is known at compile time, and else unchanged."""
        return x if (value := self.numbers(x)) is None else self.constant(value.copy())

    def seed(self, stated: float | None) -> Tensor:
        """Returns a number that differs between runs, steps of loops, and nodes' requests.

        With a `stated` seed, every session gives the node the same series of numbers.
        """
        with self._outermost():
            chance, run = self._seeds = self._seeds or noise.seeds(self.builder)
        self._draws[owner := 0 if stated is None else id(self.node)] += 1
        digest = hashlib.sha256(repr((stated, self._draws[owner])).encode()).digest()
        seed = (chance if stated is None else run) + int.from_bytes(digest[:7])
        for counter, _ in self.sizes.scope.counters:
            seed = seed * _SEED_MULTIPLIER + counter
        return seed

    def forget_sizes(self) -> None:
        """Drops all the values that were worked out from sizes."""
        self.statics = Statics(self.sizes)

    def elements(self, x: Tensor) -> list[Any]:
        """Returns each element as a number, a size, or an `Unknown`."""
        require_within(estimate(x.spec.size), LONGEST_LIST, f"the size of {x.spec}")
        items = self.statics.evaluate(x.value).ravel().tolist()
        self.open_items += (item for item in items if isinstance(item, Unknown | Expr))
        return [self.sizes.resolved(item) if isinstance(item, Expr) else item for item in items]

    def integer_items(self, x: Tensor | Sequence[Index | Unknown]) -> list[Index | Unknown]:
        """Returns the elements of a tensor that must hold integers. It binds none of them."""
        if isinstance(x, Tensor) and not x.dtype.is_integer:
            raise FusecError(f"needs integers, got {x.spec}")
        return self.elements(x) if isinstance(x, Tensor) else list(x)

    def element(self, item: Index | Unknown) -> Tensor:
        """Returns one of the `integer_items` as an `i64` of rank 0."""
        if not isinstance(item, Unknown):
            return self.builder.fill(item, I64)
        whole = Tensor(self.builder, item.tensor)
        return picked(whole.reshape([whole.spec.size]), 0, item.position).cast(I64)

    def _bind(self, item: Unknown, bias: int) -> Index:
        def bind() -> Index:
            x = self.element(item)
            if bias:
                x = x.apply(ew.Maximum, -bias).apply(ew.Minimum, bias) + bias
            return flow.size_from(x) - bias

        return self.sizes.resolved(
            self.sizes.scope.memo.get((item, 0)) or self.once((item, bias), bind)
        )

    def indices(self, x: Tensor | Sequence[int]) -> list[Index]:
        """Returns as sizes the elements of a tensor, or of the attribute that it once was.

        An element that comes from data is bound, and must not be negative when the model runs.
        """
        return [self._bind(n, 0) if isinstance(n, Unknown) else n for n in self.integer_items(x)]

    def offsets(self, x: Tensor | Sequence[Index | Unknown]) -> list[Index]:
        """Returns what `indices` does, but an element that comes from data may be negative."""
        items = self.integer_items(x)
        return [self._bind(n, MAX_ELEMENTS) if isinstance(n, Unknown) else n for n in items]

    def unknowns_of(self, inputs: Sequence[Value]) -> list[SSAValue | str]:
        """Returns the tensors and bound sizes that have kept the current node from being static."""
        items = [*self.open_items, *(n for x in inputs if isinstance(x, Tensor) for n in x.shape)]
        sizes = (n for n in items if isinstance(n, Expr) and self.sizes.is_bound(n))
        tensors = (item.tensor for item in items if isinstance(item, Unknown))
        return [*tensors, *(name for size in sizes for name in size.names)]

    def _static(self, item: Any) -> Any:
        if isinstance(item, Unknown):
            raise NeedsValue(item.tensor)
        return self.sizes.fix(item) if isinstance(item, Expr) else item

    def integers(self, x: Tensor | Sequence[int]) -> list[int]:
        """Returns elements, such as axes, that must be known at compile time."""
        return [*map(self._static, self.integer_items(x))]

    def array(self, x: Tensor) -> Array:
        """Returns a value that must be known at compile time."""
        value = self.statics.evaluate(x.value)
        return np.array([*map(self._static, value.flat)], x.dtype.numpy).reshape(value.shape)

    def scalar(self, x: Tensor) -> Any:
        """Returns the one element, as a number, a size, or an `Unknown`."""
        if len(items := self.elements(x)) != 1:
            raise FusecError(f"needs a single value, got {x.spec}")
        return items[0]

    def number(self, x: Tensor) -> Any:
        """Returns the one element, which must be known at compile time."""
        return self._static(self.scalar(x))
