"""Works out, at compile time, tensors that depend only on weights and sizes.

Converters build shape arithmetic from ordinary ops, and ask for its value where they need one.
An array that holds symbolic sizes has the dtype `object`.
"""

import operator
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from fusec.dialects.dtypes import BOOL, Array
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.movement import Concat, Gather, Pad, View
from fusec.dialects.graph.sources import Data, Fill
from fusec.dialects.index import Expr, Index, exact_quotient, floordiv, names, variable
from fusec.dialects.limits import require_within
from fusec.dialects.tensors import spec_of
from fusec.frontends.onnx.sizes import Sizes
from fusec.transforms.reference import Evaluator

MOST_EVALUATED = 1 << 26
MOST_SYMBOLIC = 1 << 16
"""Each element that may hold a size takes a call in Python."""


def ancestors(values: Iterable[SSAValue], known: Container[SSAValue] = ()) -> list[GraphOp]:
    """The ops that the values need, each after its operands' ops."""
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
    """In the op's own type, unless it is symbolic."""
    if any(isinstance(item, Expr) for item in array.flat):
        return array
    dtype = op.spec.dtype
    return np.array([*map(dtype.round, array.flat)], dtype.numpy).reshape(array.shape)


class Statics:
    def __init__(self, sizes: Sizes, values: dict[SSAValue, Array]) -> None:
        self.sizes = sizes
        self.values = values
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
            ew.Select: lambda condition, a, b: a if condition else b,
            **dict.fromkeys((ew.Floor, ew.Ceil, ew.Round), lambda a: a),
        }

    def _natural(self, size: Index) -> Index:
        if self.sizes.holds(size):
            return size
        raise ArithmeticError

    def _exact_quotient(self, dividend: Index, divisor: Index) -> Index:
        if (quotient := exact_quotient(dividend, divisor)) is None:
            raise ArithmeticError
        return quotient

    def evaluate(self, value: SSAValue) -> Array:
        """Symbols that the algebra of sizes cannot carry through are fixed."""
        ops = ancestors([value], self.values)
        counts = (spec_of(x).size for op in ops if not isinstance(op, Data) for x in op.results)
        work = sum(count for count in counts if isinstance(count, int))
        require_within(work, MOST_EVALUATED, "the number of elements to work out while importing")
        for op in ops:
            self._run(op)
        return self.values[value]

    def _run(self, op: GraphOp) -> None:
        operands = [self.values[x] for x in op.operands]
        for result in op.results:
            for size in spec_of(result).shape:
                self.sizes.fix(size)
        symbolic = [item for x in operands if x.dtype == object for item in x.flat]
        if (symbolic or op.expressions()) and estimate(op.spec.size) > MOST_SYMBOLIC:
            sizes = [*symbolic, *op.expressions()]
            self.sizes.fix(sum(map(variable, {name for size in sizes for name in names(size)})))
        if isinstance(op, Fill) and isinstance(op.value, Expr):
            self.values[op.result] = np.full(concrete(op.spec.shape), op.value, object)
            return
        for expression in op.expressions():
            self.sizes.fix(expression)
        if not symbolic:
            Evaluator(self.values).run([op])
            return
        try:
            self.values[op.result] = _settled(np.array(self._symbolic(op, operands), object), op)
        except ArithmeticError:
            self.sizes.fix(sum(variable(name) for item in symbolic for name in names(item)))

    def _symbolic(self, op: GraphOp, operands: list[Array]) -> Any:
        """Raises an ArithmeticError where the result is no polynomial."""
        if isinstance(op, Gather) and all(x.dtype != object for x in operands[1:]):
            return op.evaluate(*operands)
        whole = [_whole_numbers(x) for x in operands]
        if isinstance(op, View | Concat | Pad):
            return op.evaluate(*whole)
        if isinstance(op, ew.Cast) and op.spec.dtype is BOOL:
            return np.frompyfunc(lambda a: not self.sizes.equal(a, 0), 1, 1)(*whole)
        if isinstance(op, ew.Cast) and op.spec.dtype.bits >= 32 and op.spec.dtype.kind != "u":
            return whole[0]
        if isinstance(op, reductions.Sum | reductions.Prod):
            return op.reducer.ufunc.reduce(whole[0], op.reduced_axes, keepdims=op.keepdims)
        if type(op) not in self.formulas:
            raise ArithmeticError
        return np.frompyfunc(self.formulas[type(op)], len(whole), 1)(*whole)


def _whole_numbers(array: Array) -> Array:
    if array.dtype == object:
        return array
    items = array.ravel().tolist()
    if not all(float(item).is_integer() for item in items):
        raise ArithmeticError
    return np.array([*map(int, items)], object).reshape(array.shape)
