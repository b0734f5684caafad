"""Works out, at compile time, tensors that depend only on weights and sizes.

Converters build shape arithmetic from ordinary ops, and ask for its value where they need one.
An array that holds symbolic sizes, or elements that only a run gives, has the dtype `object`.
"""

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects.control import own_sizes
from fusec.dialects.dtypes import BOOL, I64, Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.control import ControlOp
from fusec.dialects.graph.movement import Concat, Gather, Pad, View
from fusec.dialects.graph.sources import Data, Fill
from fusec.dialects.index import Expr, Index, exact_quotient, floordiv, names, variable
from fusec.dialects.limits import require_within
from fusec.dialects.tensors import spec_of
from fusec.frontends.onnx.sizes import NeedsFeeds, NeedsValue, Sizes
from fusec.transforms.reference import Evaluator

MOST_EVALUATED = 1 << 26
MOST_SYMBOLIC = 1 << 16
"""The most elements that may hold sizes, since each takes a call in Python."""
LONGEST_SHAPE = 32


@dataclass(frozen=True)
class Unknown:
    """An element of a tensor, at a row-major position, that is known only as the model runs."""

    tensor: SSAValue
    position: int


def _unknown(value: SSAValue) -> Array:
    spec = spec_of(value)
    items = (Unknown(value, at) for at in range(estimate(spec.size)))
    return np.fromiter(items, object).reshape(concrete(spec.shape))


def _is_small(value: SSAValue, limit: int = LONGEST_SHAPE) -> bool:
    shape, size = spec_of(value).shape, spec_of(value).size
    return isinstance(size, int) and size <= limit and Expr not in map(type, shape)


def ancestors(values: Iterable[SSAValue], known: Container[SSAValue] = ()) -> list[GraphOp]:
    """Returns the ops that the values depend on, in topological order."""
    ordered: dict[GraphOp, None] = {}
    stack = [(value, False) for value in reversed(list(values))]
    while stack:
        value, is_ready = stack.pop()
        if isinstance(op := value.owner, GraphOp) and value not in known and op not in ordered:
            if is_ready:
                ordered[op] = None
            else:
                stack += [(value, True), *((x, False) for x in reversed(op.operands))]
    return list(ordered)


def _settled(array: Array, op: GraphOp) -> Array:
    """Returns the array in the op's own type, unless it is symbolic."""
    if any(isinstance(item, Expr | Unknown) for item in array.flat):
        return array
    dtype = op.spec.dtype
    return np.array([*map(dtype.round, array.flat)], dtype.numpy).reshape(array.shape)


class Statics:
    def __init__(self, sizes: Sizes, is_exact: bool = False) -> None:
        self.sizes = sizes
        self.is_exact = is_exact
        """If true, an element that cannot be worked out is an error, and not an `Unknown`."""
        self.values: dict[SSAValue, Array] = {}
        self._varies: dict[SSAValue, bool] = {}
        self.formulas: dict[type[Operation], Callable[..., Any]] = {
            ew.Add: operator.add,
            ew.Sub: operator.sub,
            ew.Mul: operator.mul,
            ew.Neg: operator.neg,
            ew.Div: self._exact_quotient,
            ew.FloorDiv: lambda a, b: floordiv(a, self._natural(b)),
            ew.Remainder: lambda a, b: a - b * floordiv(a, self._natural(b)),
            ew.Fmod: lambda a, b: a - b * floordiv(self._natural(a), self._natural(b)),
            ew.Abs: lambda a: sizes.maximum(a, -a),
            ew.Minimum: sizes.minimum,
            ew.Maximum: sizes.maximum,
            ew.Equal: sizes.equal,
            ew.Less: lambda a, b: sizes.holds(b - a - 1),
            ew.Greater: lambda a, b: sizes.holds(a - b - 1),
            ew.LessEqual: lambda a, b: sizes.holds(b - a),
            ew.GreaterEqual: lambda a, b: sizes.holds(a - b),
            **dict.fromkeys((ew.Floor, ew.Ceil, ew.Round), lambda a: a),
        }

    @cached_property
    def _prover(self) -> "Statics":
        prover = Statics(Sizes([], None), is_exact=True)
        prover.values = self.values
        return prover

    def _natural(self, size: Index) -> Index:
        if self.sizes.holds(size):
            return size
        raise ArithmeticError

    def _exact_quotient(self, dividend: Index, divisor: Index) -> Index:
        if (quotient := exact_quotient(dividend, divisor)) is None:
            raise ArithmeticError
        return quotient

    def varies(self, value: SSAValue) -> bool:
        """Returns whether the value is known only at run time.

        It is if it comes from an input, from control flow, or from a tensor that is not worth
        following because its shape is symbolic.
        """
        for op in ancestors([value], self._varies):
            varies = any(self._varies.get(x, True) for x in op.operands)
            varies = varies or Expr in map(type, op.spec.shape)
            if not varies and op.expressions():
                varies = not isinstance(op, Fill) or not _is_small(op.result, MOST_SYMBOLIC)
            self._varies.update(dict.fromkeys(op.results, varies))
        return self._varies.get(value, True)

    def known(self, value: SSAValue) -> Array | None:
        """Returns the value, if it can be had without assuming anything or fixing a size."""
        if self.varies(value):
            return None
        try:
            array = self.values[value] if value in self.values else self._prover._evaluate(value)
        except (FusecError, NeedsValue):
            return None
        return None if array.dtype == object and Unknown in map(type, array.flat) else array

    def evaluate(self, value: SSAValue) -> Array:
        """Returns the value. It follows shape arithmetic back, so few elements are `Unknown`."""
        for size in spec_of(value).shape:
            self.sizes.fix(size)
        pending = [value]
        while pending:
            if (x := pending.pop()) in self.values or not self.varies(x):
                continue
            op = x.owner
            is_followed = isinstance(op, ew.Elementwise | View | Concat) and not op.expressions()
            if isinstance(op, Operation) and is_followed and all(map(_is_small, (x, *op.operands))):
                pending += op.operands
            else:
                self.values[x] = _unknown(x)
        return self._evaluate(value)

    def _evaluate(self, value: SSAValue) -> Array:
        ops = ancestors([value], self.values)
        counts = (spec_of(x).size for op in ops if not isinstance(op, Data) for x in op.results)
        work = sum(count for count in counts if isinstance(count, int))
        if not self.sizes.is_evaluating:
            require_within(
                work, MOST_EVALUATED, "the number of elements to work out while importing"
            )
        for op in ops:
            try:
                self._run(op)
            except (NeedsValue, NeedsFeeds) as error:
                if self.is_exact or (isinstance(error, NeedsFeeds) and not self.sizes.is_final):
                    raise
                if not all(_is_small(x, MOST_SYMBOLIC) for x in op.results):
                    self.values[value] = _unknown(value)
                    break
                self.values.update({x: _unknown(x) for x in op.results})
        return self.values[value]

    def _run(self, op: GraphOp) -> None:
        operands = [self.values[x] for x in op.operands]
        if isinstance(op, Fill) and isinstance(op.value, Expr):
            self.values[op.result] = np.full(concrete(op.spec.shape), op.value, object)
            return
        items = [item for x in operands if x.dtype == object for item in x.flat]
        if not items:
            Evaluator(self.values).run([op])
            return
        try:
            if estimate(op.spec.size) > MOST_SYMBOLIC:
                raise ArithmeticError
            self.values[op.result] = _settled(self._symbolic(op, operands), op)
        except ArithmeticError:
            if Unknown in map(type, items):
                raise NeedsValue from None
            self.sizes.fix(sum(variable(name) for item in items for name in names(item)))

    def _element(self, formula: Callable[..., Any], *items: Any) -> Any:
        """Returns the formula's result, or None if that is not known at compile time."""
        if Unknown in map(type, items):
            return None
        try:
            return formula(*items)
        except NeedsValue:
            if self.is_exact:
                raise
            return None

    def _symbolic(self, op: GraphOp, operands: list[Array]) -> Array:
        """Evaluates the op on sizes. It raises an ArithmeticError if that gives no polynomial."""
        if isinstance(op, Gather) and all(x.dtype != object for x in operands[1:]):
            return op.evaluate(*operands)
        whole, dtype = [_whole_numbers(x) for x in operands], op.spec.dtype
        is_known = Unknown not in map(type, whole[0].flat)
        if isinstance(op, View | Concat | Pad):
            return op.evaluate(*whole)
        holds_sizes = is_known and dtype.bits >= 32 and dtype.kind != "u"
        is_widened = dtype is I64 and op.operand_specs[0].dtype.kind == "i"
        if isinstance(op, ew.Cast) and (holds_sizes or is_widened):
            return whole[0]
        if isinstance(op, reductions.Sum | reductions.Prod) and is_known:
            total = op.reducer.ufunc.reduce(whole[0], op.reduced_axes, keepdims=op.keepdims)
            return np.array(total, object)
        if isinstance(op, ew.Select):
            formula: Callable[..., Any] = self._selected
        elif isinstance(op, ew.Cast) and dtype is BOOL:
            formula = partial(self._element, self._is_nonzero)
        elif type(op) in self.formulas:
            formula = partial(self._element, self.formulas[type(op)])
        else:
            raise ArithmeticError

        def or_unknown(unknown: Unknown, *items: Any) -> Any:
            return unknown if (result := formula(*items)) is None else result

        apply = np.frompyfunc(or_unknown, 1 + len(whole), 1)
        return np.array(apply(_unknown(op.result), *whole), object)

    def _selected(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        is_true = self._element(self._is_nonzero, condition)
        return None if is_true is None else if_true if is_true else if_false

    def _is_nonzero(self, size: Index) -> bool:
        return not self.sizes.equal(size, 0)


def _whole_numbers(array: Array) -> Array:
    if array.dtype == object:
        return array
    items = array.ravel().tolist()
    if not all(float(item).is_integer() for item in items):
        raise ArithmeticError
    return np.array([*map(int, items)], object).reshape(array.shape)


def backward_slice(
    block: Block, needed: Sequence[SSAValue | str]
) -> tuple[set[Operation], set[int], set[str]]:
    """Returns the ops, the arguments and the sizes that some values and sizes depend on."""
    binders = {name: op for op in block.ops if isinstance(op, ControlOp) for name in op.binds()}
    ops: set[Operation] = set()
    arguments: set[int] = set()
    sizes: set[str] = set()
    pending = list(needed)
    while pending:
        if isinstance(item := pending.pop(), str):
            sizes.add(item)
        elif item in block.args:
            arguments.add(block.args.index(item))
        op = binders.get(item) if isinstance(item, str) else item.owner
        if isinstance(op, Operation) and op not in ops:
            ops.add(op)
            pending += (*op.operands, *own_sizes(op))
    return ops, arguments, sizes
