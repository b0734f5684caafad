"""What torch knows of a graph's values, in fusec's terms."""

from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from fusec._private.torch import is_zero_tensor
from fusec.dialects import dtypes
from fusec.dialects.index import (
    Index,
    Indices,
    floordiv,
    maximum,
    minimum,
    product,
    variable,
)
from fusec.dialects.tensors import Spec, dense_strides

DTYPES = {getattr(torch, dtype.numpy_name): dtype for dtype in dtypes.ALL}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Unsupported(Exception):
    """Why an op is left to torch."""


def value_of(node: Node) -> Any:
    """A fake tensor, a symbolic number, or a sequence of them."""
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def tensors_of(node: Node) -> list[torch.Tensor]:
    value = value_of(node)
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def example(size: int | torch.SymInt) -> int:
    """The size in the call that is being compiled. Asking adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def _from_sympy(expression: Any) -> Index:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol and expression.is_integer and expression.is_positive:
        return variable(expression.name)
    operands = [*map(_from_sympy, expression.args)]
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
    if isinstance(size, int):
        return size
    if size.node.hint is None:
        raise Unsupported("a size depends on data")
    return _from_sympy(size.node.expr)


def spec_of(tensor: torch.Tensor) -> Spec:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Unsupported("a tensor is sparse or nested")
    if tensor.dtype not in DTYPES:
        raise Unsupported(f"fusec has no {tensor.dtype}")
    if tensor.is_neg() or is_zero_tensor(tensor):
        raise Unsupported("a tensor's memory does not hold its values")
    return Spec(tuple(map(index_of, tensor.shape)), DTYPES[tensor.dtype])


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes, slowest first. One of length 1 follows the axis before it."""
    steps: list[float] = []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        steps.append(example(stride) if example(size) != 1 else (steps or [float("inf")])[-1])
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -steps[axis]))


def strides_of(tensor: torch.Tensor) -> Indices:
    """Those of a tensor that fills its memory, which is all that a kernel can return."""
    order, sizes = memory_order(tensor), tuple(map(example, tensor.shape))
    actual = zip(sizes, map(example, tensor.stride()), dense_strides(sizes, order), strict=True)
    if example(tensor.storage_offset()) or any(n != 1 and a != b for n, a, b in actual):
        raise Unsupported("its result has gaps or overlaps in memory")
    shape = spec_of(tensor).shape
    axes = zip(shape, tensor.stride(), dense_strides(shape, order), strict=True)
    return tuple(index_of(stride) if size == 1 else dense for size, stride, dense in axes)
