"""A call as Python text, in which tracers have become operands and objects have become numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusec.dialects.dtypes import I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.index import Index
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.containers import contents
from fusec.frontends.numpy.capture.proxies import Watcher, watcher_of
from fusec.frontends.numpy.capture.trust import is_constant, is_proxy, is_value
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.new_layouts import memory_order
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.operands import as_array, as_tensor
from fusec.frontends.numpy.positions import dynamic_size
from fusec.frontends.numpy.selections import Selection
from fusec.frontends.numpy.trace import current_trace


class Unsuitable(Exception):
    """The call cannot be a host call."""


@dataclass(frozen=True)
class Later:
    """An argument that the host works out, as `function(*args)`."""

    function: Any
    args: tuple[Any, ...]


def snapshot(value: Any) -> Any:
    """Returns a snapshot of the value.

    Raises LookupError unless it is made of arrays, numbers and tuples.
    """
    if type(value) is tuple:
        return tuple(map(snapshot, value))
    if type(value) is TracedArray:
        return TracedArray.new(value.tensor, [value], value.is_scalar)
    if type(value) in (Number, Converted) or is_constant(value):
        return value
    raise LookupError


def transposed(text: str, order: Sequence[int]) -> str:
    return text if list(order) == sorted(order) else f"{text}.transpose({tuple(order)})"


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@dataclass
class Operand:
    """A tensor that the callee gets as an array, or as a number of the type `kind`."""

    tensor: Tensor
    kind: type
    tracer: Any
    order: Sequence[int] = ()
    """The axes as they lie in memory, slowest first, which is how the program passes them."""
    size: Index | None = None
    """The value of an integer that follows from sizes."""

    def passed(self, text: str) -> str:
        """Returns the expression for what the callee gets, given one for the program's array."""
        if self.kind is np.ndarray:
            return transposed(text, inverse(self.order))
        if issubclass(self.kind, np.generic):
            return f"{text}[()]" if self.size is None else f"{text}.astype('{self.dtype}')[()]"
        return f"{self.kind.__name__}({text})"

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tensor.dtype.numpy if self.size is None else np.dtype(self.kind)


class Template:
    """The text of a call, which names operands `p0`, constants `k0` and objects `objects[0]`.

    With `has_sizes`, an integer may decide a result's shape, and so is a constant or a size.
    """

    def __init__(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], has_sizes: bool
    ) -> None:
        self.function, self.argument_count = function, len(args) + len(kwargs)
        self.has_sizes = has_sizes
        self.operands: list[Operand] = []
        self.constants: dict[str, Any] = {}
        self.objects: list[Watcher] = []
        given = [*map(self.of, args), *([f"**{self.of(kwargs)}"] if kwargs else [])]
        self.text = f"{self.constant(function)}({', '.join(given)})"

    @property
    def key(self) -> tuple[Any, ...]:
        """A value that is equal for templates that make the same call of their operands."""
        values = self.constants.values()
        return self.text, *((type(x), repr(x)) if is_value(x) else id(x) for x in values)

    def constant(self, value: Any) -> str:
        self.constants[name := f"k{len(self.constants)}"] = value
        return name

    def of(self, value: Any) -> str:
        if type(value) is Selection:
            raise value.compaction()
        """Returns the expression for an argument."""
        if is_proxy(value) and watcher_of(value).kind in (list, tuple, dict):
            value = dict(value.items()) if watcher_of(value).kind is dict else contents(value)
        kind = type(value)
        if kind in (list, tuple):
            items = "".join(f"{self.of(x)}, " for x in value)
            return f"[{items}]" if kind is list else f"({items})"
        if kind is dict:
            return f"{{{', '.join(f'{self.of(k)}: {self.of(x)}' for k, x in value.items())}}}"
        if kind is Later:
            return f"{self.constant(value.function)}{self.of(value.args)}"
        if kind is slice:
            return f"slice{self.of((value.start, value.stop, value.step))}"
        if kind in (TracedArray, np.ndarray, Number, Converted):
            try:
                return self._operand(value)
            except FusecError:  # No tensor has its type.
                raise Unsuitable from None
        if is_proxy(value):
            self.objects.append(watcher_of(value))
            return f"objects[{len(self.objects) - 1}]"
        if is_constant(value):
            return self.constant(value)
        raise Unsuitable

    def _operand(self, value: Any) -> str:
        for n, known in enumerate(self.operands):
            if known.tracer is value:
                return f"p{n}"
        kind = value.__class__
        if type(value) is Converted:
            size = value.size if self.has_sizes and kind is int else None
            operand = Operand(value.held, kind, value, size=size)
        elif type(value) is not Number:
            order = memory_order(x := as_array(value))
            operand = Operand(x.tensor, kind, value, order)
        elif not (self.has_sizes and issubclass(kind, int | np.integer)):
            operand = Operand(as_tensor(value), kind, value)
        elif isinstance(count := dynamic_size(value, 0, 1), int):
            return self.constant(kind(count))
        else:
            operand = Operand(current_trace().builder.fill(count, I64), kind, value, size=count)
        self.operands.append(operand)
        return f"p{len(self.operands) - 1}"
