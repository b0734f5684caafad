"""What torch knows of a graph's values, in fusec's terms."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_nested_int, optimization_hint

from fusec._private.torch import is_zero_tensor
from fusec.dialects import dtypes
from fusec.dialects.index import (
    Index,
    Indices,
    floordiv,
    maximum,
    minimum,
    product,
    substitute,
    variable,
)
from fusec.dialects.limits import MAX_ELEMENTS
from fusec.dialects.tensors import Spec, dense_strides

DTYPES = {getattr(torch, dtype.numpy_name): dtype for dtype in dtypes.ALL}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Renaming = Mapping[str, Index]


class Unsupported(Exception):
    """The refusal to convert an op, with the reason that it is left to torch."""


def value_of(node: Node) -> Any:
    """Returns a node's fake tensor, its symbolic number, or a sequence of them."""
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def tensors_of(node: Node) -> list[torch.Tensor]:
    value = value_of(node)
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def example(size: int | torch.SymInt) -> int:
    """Returns the size in the call that is being compiled. Asking adds no guard.

    A size that came from data has no hint of its own, even once torch knows it to equal another.
    It is worked out from its symbols, so that all the examples agree.
    """
    return size if isinstance(size, int) else int(optimization_hint(size, fallback=1) or 1)


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the shape in the call that is being compiled."""
    return tuple(map(example, tensor.shape))


def bound_integers(inputs: Iterable[Any]) -> None:
    """Has Dynamo guard that each integer argument is small enough to be passed as a size."""
    for x in inputs:
        if isinstance(x, torch.SymInt) and x.node.hint is not None and not is_nested_int(x):
            bool(x.node.expr.is_positive or -MAX_ELEMENTS < x < MAX_ELEMENTS)


def _from_symbol(symbol: Any, environment: Any) -> Index:
    """Returns a symbol in terms of one of fusec's sizes, which are at least 1.

    Dynamo's guards give an integer argument its range. A size that data decides may be 0.
    """
    if environment.is_unbacked_symint(symbol):
        return variable(f"_{symbol.name}")
    size = variable(symbol.name)
    if symbol.is_positive:
        return size
    known = environment.var_to_range[symbol]
    if known.lower >= 0 and known.upper < MAX_ELEMENTS:
        return size - 1
    if known.lower > -MAX_ELEMENTS and known.upper < 0:
        return -size
    raise Unsupported("an integer that changes between calls may have either sign")


def _from_sympy(expression: Any, environment: Any) -> Index:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol and expression.is_integer:
        return _from_symbol(expression, environment)
    operands = [_from_sympy(x, environment) for x in expression.args]
    match type(expression).__name__, operands:
        case "Add", _:
            return sum(operands)
        case "Mul", _:
            return product(operands)
        case "Pow" | "PowByNatural", [base, int(power)] if power >= 0:
            return product([base] * power)
        case "FloorDiv" | "CleanDiv", [dividend, divisor] if expression.args[1].is_positive:
            return floordiv(dividend, divisor)
        case "Mod" | "PythonMod", [dividend, divisor] if expression.args[1].is_positive:
            return dividend - divisor * floordiv(dividend, divisor)
        case "Max", _:
            return reduce(maximum, operands)
        case "Min", _:
            return reduce(minimum, operands)
    raise Unsupported(f"the size {expression} is not one that fusec can express")


def index_of(size: int | torch.SymInt) -> Index:
    return size if isinstance(size, int) else _from_sympy(size.node.expr, size.node.shape_env)


def _constraint(expression: Any, environment: Any) -> Index:
    kind = type(expression).__name__
    if kind in ("BooleanTrue", "BooleanFalse"):
        return 0 if expression else -1
    if kind in ("And", "Or"):
        parts = (_constraint(x, environment) for x in expression.args)
        return reduce(minimum if kind == "And" else maximum, parts)
    if not expression.is_Relational:
        raise Unsupported(f"the condition {expression} is not one that fusec can express")
    gap = _from_sympy(expression.lhs, environment) - _from_sympy(expression.rhs, environment)
    ordered = {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}
    return (ordered | {"==": minimum(gap, -gap), "!=": maximum(gap, -gap) - 1})[expression.rel_op]


def constraint_of(truth: bool | torch.SymBool) -> Index:
    """Returns an expression that is at least 0 just where a condition on sizes holds."""
    if isinstance(truth, bool):
        return 0 if truth else -1
    return _constraint(truth.node.expr, truth.node.shape_env)


def spec_of(tensor: torch.Tensor) -> Spec:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Unsupported("a tensor is sparse or nested")
    if tensor.dtype not in DTYPES:
        raise Unsupported(f"fusec has no {tensor.dtype}")
    if tensor.is_neg() or is_zero_tensor(tensor):
        raise Unsupported("a tensor's memory does not hold its values")
    return Spec(tuple(map(index_of, tensor.shape)), DTYPES[tensor.dtype])


def numbered(symbols: Iterable[str]) -> Renaming:
    """Returns a renaming of symbols by their order. Each layer's cache has a symbol of its own."""
    return {name: variable(f"n{number}") for number, name in enumerate(symbols)}


def renamed(spec: Spec, symbols: Renaming) -> Spec:
    return Spec(tuple(substitute(n, symbols) for n in spec.shape), spec.dtype) if symbols else spec


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the axes in memory order, slowest first.

    One of length 1 follows the axis before it.
    """
    steps: list[float] = []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        steps.append(example(stride) if example(size) != 1 else (steps or [float("inf")])[-1])
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -steps[axis]))


def strides_of(tensor: torch.Tensor, may_close_gaps: bool = False) -> Indices:
    """Returns the strides of a tensor that fills its memory, as a kernel's results all do."""
    if any(isinstance(n, torch.SymInt) and n.node.hint is None for n in tensor.shape):
        raise Unsupported("a size depends on data")
    order, sizes = memory_order(tensor), shape_of(tensor)
    actual = zip(sizes, map(example, tensor.stride()), dense_strides(sizes, order), strict=True)
    has_gaps = example(tensor.storage_offset()) or any(n != 1 and a != b for n, a, b in actual)
    if has_gaps and not may_close_gaps:
        raise Unsupported("its result has gaps or overlaps in memory")
    shape = spec_of(tensor).shape
    axes = zip(shape, tensor.stride(), dense_strides(shape, order), strict=True)
    return tuple(index_of(stride) if size == 1 else dense for size, stride, dense in axes)
