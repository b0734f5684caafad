"""What converters build with."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects import dtypes
from fusec.dialects.dtypes import I64, Array, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.function import estimate
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import Concat, View
from fusec.dialects.graph.moves import picked
from fusec.dialects.graph.parameters import Origin, parameter
from fusec.dialects.graph.sources import Constant, Source
from fusec.dialects.index import Expr, Index
from fusec.dialects.limits import MAX_OPS, require_within
from fusec.dialects.tensors import Spec, tensor_type
from fusec.frontends.onnx.model import Node, Port, Weight
from fusec.frontends.onnx.observations import Call, Observations, is_like_shape
from fusec.frontends.onnx.sizes import Sizes
from fusec.frontends.onnx.statics import Statics

LARGEST_LITERAL = 64
LONGEST_LIST = 1 << 16
"""Of the sizes, axes or bounds that a node takes from a tensor."""

Value: TypeAlias = Tensor | tuple[Tensor, ...] | None
"""A tensor, a sequence of them, or an optional that is empty."""
Subgraph: TypeAlias = Callable[..., list[Any]]
"""A node's graph attribute. Each call builds its ops again, on the given values."""


class DependsOnStep(Exception):
    """What a loop's body does differs from step to step, so it has to be unrolled."""


class Context:
    def __init__(
        self, ports: Sequence[Port], sizes: Sizes, call: Call | None, keeps_loops: bool
    ) -> None:
        self.sizes = sizes
        self.keeps_loops = keeps_loops
        """Whether a long loop's body may be compiled once. If not, every loop is unrolled."""
        self.opset = 0
        self.output_count = 0
        self.node: Node | None = None
        """These three are those of the node in hand."""
        self.builder = GraphBuilder(self._note)
        specs = [Spec(sizes.shapes[port.name], port.dtype) for port in ports]
        self.block = Block(arg_types=map(tensor_type, specs))
        self.observations = Observations(self.block, [port.name for port in ports], sizes, call)
        self._statics = Statics(sizes, {})
        self._unassuming = Statics(Sizes([], None), self._statics.values)
        self.varying: set[SSAValue] = set(self.block.args)
        self._step_values: set[SSAValue] = set()
        self._built: list[Operation] = []
        self._constants: dict[object, Tensor] = {}
        self._keys: set[str] = set()
        self._draws = Counter[int]()

    def _note(self, op: Operation) -> None:
        self._built.append(op)
        require_within(len(self._built), MAX_OPS, "the number of ops, with loops unrolled,")
        if self._step_values and not self._step_values.isdisjoint(op.operands):
            self._step_values.update(op.results)
        if not self.varying.isdisjoint(op.operands):
            self.varying.update(op.results)

    @contextmanager
    def stepping(self, specs: Sequence[Spec]) -> Iterator[list[Tensor]]:
        """Within it a loop's body is built once, on values that stand for those of any step."""
        outer, given = self._step_values, Block(arg_types=map(tensor_type, specs)).args
        self._step_values = outer | set(given)
        self.varying.update(given)
        try:
            yield [Tensor(self.builder, value) for value in given]
        finally:
            self._step_values = outer

    def apply(self, op_class: type[GraphOp], *operands: Tensor) -> Tensor:
        """An op whose operands broadcast."""
        return self.builder.op(op_class, *self.aligned(*operands))

    def aligned(self, *operands: Tensor) -> Sequence[Tensor]:
        self.sizes.align(*(x.shape for x in operands))
        return operands

    def iota(self, length: Index, dtype: DType = I64) -> Tensor:
        return self.builder.iota(length, dtype)

    def literal(self, items: Sequence[Any], spec: Spec) -> Tensor:
        """Numbers and sizes, written out in the IR."""
        key = repr(items), spec
        if key not in self._constants:
            if len(set(map(repr, items))) <= 1:
                built = self.builder.fill(items[0] if items else 0, spec.dtype, spec.shape)
            elif all(isinstance(item, int | float) for item in items):
                built = self.builder.op(Constant, spec=spec, values=tuple(items))
            else:
                parts = [self.literal([item], Spec((1,), spec.dtype)) for item in items]
                built = self.builder.op(Concat, *parts).reshape(spec.shape)
            self._constants[key] = built
            is_symbolic = any(isinstance(item, Expr) for item in items)
            array = np.array(items, object if is_symbolic else spec.dtype.numpy)
            self._statics.values[built.value] = array.reshape(concrete(spec.shape))
        return self._constants[key]

    def constant(
        self, array: Array, name: str | None = None, origin: Origin | None = None
    ) -> Tensor:
        """A parameter, unless it is a single number or looks like a shape."""
        spec = Spec(array.shape, dtypes.BY_NUMPY_NAME[array.dtype.name])
        if array.size <= 1 or (spec.dtype is I64 and array.size <= LARGEST_LITERAL):
            return self.literal(array.ravel().tolist(), spec)
        key = name or f"table.{hashlib.sha256(array.tobytes()).hexdigest()[:16]}"
        while key in self._keys:  # Subgraphs and functions have names of their own.
            key = f"{key}.{len(self._keys)}"
        self._keys.add(key)
        return parameter(self.builder, key, array, origin or Origin())

    def weight(self, weight: Weight) -> Tensor:
        if weight not in self._constants:
            self._constants[weight] = self.constant(weight.read(), weight.name, weight.origin)
        return self._constants[weight]

    def known(self, x: Tensor) -> Array | None:
        """The value, if it can be had without assuming anything or fixing a size."""
        if x.value in self.varying:
            return None
        try:
            return self._unassuming.evaluate(x.value)
        except FusecError:
            return None

    def table(self, x: Tensor) -> Tensor:
        """The tensor itself, worked out once and for all if it can be."""
        value = self.known(x)
        return x if value is None or value.dtype == object else self.constant(value.copy())

    def seed(self, stated: float | None) -> Tensor:
        """A number that differs from run to run, and each time that a node asks for one.

        With a `stated` seed, every session gives the node the same series of numbers.
        """
        if self._step_values:
            raise DependsOnStep
        self.varying.add(pair := self.observations.seed())
        chance, run = (picked(Tensor(self.builder, pair), 0, at) for at in (0, 1))
        if stated is None:
            return chance + len(self._built)
        self._draws[id(self.node)] += 1
        digest = hashlib.sha256(repr((stated, self._draws[id(self.node)])).encode()).digest()
        return run + int.from_bytes(digest[:7])

    def _value(self, x: Tensor) -> Array:
        """Shape arithmetic is followed back, so that as little as possible is observed."""
        if x.value in self._step_values:
            raise DependsOnStep
        known, pending = self._statics.values, [x.value]
        while pending:
            if (value := pending.pop()) not in self.varying or value in known:
                continue
            op = value.owner
            is_arithmetic = isinstance(op, Elementwise | View | Concat)
            if isinstance(op, Operation) and is_arithmetic and all(map(is_like_shape, op.operands)):
                pending += op.operands
            else:
                known[value] = self.observations.observe(value)
        return self._statics.evaluate(x.value)

    def indices(self, x: Tensor | Sequence[int]) -> list[Index]:
        """The elements of an integer tensor, or of the attribute that older opsets have instead."""
        if not isinstance(x, Tensor):
            return list(x)
        if not x.dtype.is_integer:
            raise FusecError(f"needs integers, got {x.spec}")
        require_within(estimate(x.spec.size), LONGEST_LIST, f"the size of {x.spec}")
        return list(self._value(x).ravel().tolist())

    def integers(self, x: Tensor | Sequence[int]) -> list[int]:
        return [self.sizes.fix(size) for size in self.indices(x)]

    def array(self, x: Tensor) -> Array:
        """The value as numbers."""
        if (value := self._value(x)).dtype == object:
            for item in value.flat:
                self.sizes.fix(item)
        return value

    def scalar(self, x: Tensor) -> Any:
        """The one element: a number, or a size."""
        if (value := self._value(x)).size != 1:
            raise FusecError(f"needs a single value, got {x.spec}")
        return value.item()

    def number(self, x: Tensor) -> Any:
        item = self.scalar(x)
        return self.sizes.fix(item) if isinstance(item, Expr) else item

    def _folded(self, op: GraphOp) -> Tensor | None:
        """What is left of shape arithmetic would otherwise become tiny kernels."""
        spec = op.spec
        is_small = isinstance(spec.size, int) and spec.size <= LARGEST_LITERAL
        if isinstance(op, Source) or len(op.results) > 1 or spec.dtype.is_float or not is_small:
            return None
        if (value := self.known(Tensor(self.builder, op.result))) is None:
            return None
        self.builder.location = op.location
        return self.literal(value.ravel().tolist(), spec)

    def finish(self, results: Sequence[SSAValue]) -> Block:
        """A block of the ops that the results need, in the order that they were built in."""
        terminator = ReturnOp(*results)
        built, self._built = self._built, []
        self._constants.clear()
        live: list[Operation] = []
        for op in reversed(built):
            assert isinstance(op, GraphOp)
            is_used = any(result.first_use is not None for result in op.results)
            if is_used and (folded := self._folded(op)) is not None:
                op.result.replace_all_uses_with(folded.value)
            elif is_used:
                live.append(op)
                continue
            op.drop_all_references()
        self.block.add_ops([*self._built, *reversed(live), terminator])
        return self.block
