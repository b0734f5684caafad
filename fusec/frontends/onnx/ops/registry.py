"""A converter is a function of the context, then a node's inputs, then its attributes by name.

What was an attribute in one opset and is an input in the next is thus one parameter. An input that
is left out is None. It returns a value, or a list of them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.tensors import normalize_axes
from fusec.frontends.onnx.context import Context, Value

F = TypeVar("F", bound=Callable[..., Any])
Integers = Tensor | Sequence[int]
"""An input, or the attribute that it was in older opsets."""

Converter = Callable[[Context, Sequence[Value], Mapping[str, Any]], list[Value]]

CONVERTERS: dict[str, Converter] = {}
_OLDER: dict[str, tuple[int, Converter]] = {}
"""For an op that had an older version, the opset that ended it, and its converter."""


def converter_for(op: str, opset: int) -> Converter:
    end, older = _OLDER.get(op, (0, CONVERTERS[op]))
    return older if opset < end else CONVERTERS[op]


def converts(*ops: str, before: int = 0) -> Callable[[F], F]:
    """Registers a converter for the ops. With `before`, it serves only the opsets below that."""

    def register(function: F) -> F:
        def convert(c: Context, inputs: Sequence[Value], named: Mapping[str, Any]) -> list[Value]:
            count = max((n for n, x in enumerate(inputs, 1) if x is not None), default=0)
            result = function(c, *inputs[:count], **named)
            return result if isinstance(result, list) else [result]

        if before:
            _OLDER.update(dict.fromkeys(ops, (before, convert)))
        else:
            CONVERTERS.update(dict.fromkeys(ops, convert))
        return function

    return register


def axis_of(x: Tensor, axis: int) -> int:
    return normalize_axes([axis], x.rank)[0]
