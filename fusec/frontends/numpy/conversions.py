"""Python's bools and numbers whose values are known only as the program runs.

They are loops' counters, what loops and branches make of numbers, and `float(x)`, `int(x)`,
`bool(x)` and `x.item()` of an array. `python_arithmetic.py` gives them their operators.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation

from fusec.dialects.dtypes import BOOL, C128, F64, I64, U64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.control import is_sized
from fusec.dialects.graph.sources import Fill
from fusec.dialects.index import Index
from fusec.dialects.limits import MAX_INTEGER
from fusec.dialects.tensors import spec_of
from fusec.frontends.numpy.checks import refute
from fusec.frontends.numpy.trace import active_trace, current_trace

LARGEST_INTEGER = 1 << 62
"""The magnitude past which the plain function makes the call, as Python's integers never wrap.

The room above it is for counters, which no check follows.
"""
Bounds = tuple[int, int]
UNBOUNDED: Bounds = -LARGEST_INTEGER, LARGEST_INTEGER
INT64: Bounds = -MAX_INTEGER - 1, MAX_INTEGER
TYPES = {bool: BOOL, int: I64, float: F64, complex: C128}


def formatted(function: Callable[..., str], value: Any, *spec: str) -> str:
    """Returns a tracer as text, which is a graph break unless it is only printed.

    Outside a trace, where a debugger or a traceback asks, it returns a fixed text.
    """
    if (trace := active_trace()) is None:
        return "<traced value>"
    if (placeholder := trace.numpy.host.placeholder(function, value, *spec)) is not None:
        return placeholder  # type: ignore[no-any-return]
    if type(value) is Converted and value.size is not None:
        value.refuse()
    return trace.graph_break("text made from an array", function, value, *spec)  # type: ignore[no-any-return]


def require_small(x: Tensor) -> None:
    """Has the plain function make any call in which this integer, or its estimate, is too large."""
    if x.dtype is I64:
        is_small = (x + LARGEST_INTEGER).bitcast(U64) < 2 * LARGEST_INTEGER
    else:
        is_small = (x if x.dtype is U64 else abs(x.cast(F64))) < LARGEST_INTEGER
    refute(~is_small, OverflowError, "a Python integer has outgrown 62 bits")


class Converted:
    """The tracer for such a number. It holds a tensor of rank 0, or an expression of sizes.

    A bool's expression is at least 0 where it is true. An integer lies within its `bounds`.
    """

    def __init__(self, value: Tensor | Index, kind: type, bounds: Bounds | None = None) -> None:
        self.kind = kind
        self.size = None if isinstance(value, Tensor) else value
        self._value, self.home = value, current_trace().scope
        self.bounds = bounds or UNBOUNDED
        dtype = value.dtype if isinstance(value, Tensor) else I64
        if bounds is None and not dtype.is_float and dtype.bits < 64:
            self.bounds = int(dtype.limits[0]), int(dtype.limits[1])

    @property
    def held(self) -> Tensor:
        """Returns the value before it is converted, which Python can always do exactly."""
        if isinstance(self._value, Tensor):
            return self._value
        if not (trace := current_trace()).scope.is_within(self.home):
            raise trace.unstage("it leaves a number in a Python object", self.home.site)
        value = trace.builder.fill(self._value, I64)
        return value > -1 if self.kind is bool else value

    @property
    def tensor(self) -> Tensor:
        """Returns the value as a bool, an i64, an f64 or a complex<f64>."""
        held = self.held
        if self.kind is int and (held.dtype.is_float or held.dtype is U64):
            require_small(held)
        return held.cast(TYPES[self.kind])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` answer as it would for the real thing."""
        return self.kind

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return current_trace().numpy.ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return current_trace().numpy.function(function, args, kwargs)

    def __format__(self, spec: str) -> str:
        return formatted(format, self, spec)

    def __repr__(self) -> str:
        return formatted(repr, self)

    def __str__(self) -> str:
        return formatted(str, self)

    def __getattr__(self, name: str) -> Any:
        if name[0] == "_" or not hasattr(self.kind, name):
            raise AttributeError(f"'{self.kind.__name__}' object has no attribute '{name}'")
        return self.refuse()

    def refuse(self, *args: Any, **kwargs: Any) -> Any:
        """Raises the exception for a use where only a real number will do."""
        trace = current_trace()
        if self.size is not None:
            raise trace.needs_number(self.size, may_pick=True)
        cause = f"this use of a Python {self.kind.__name__} needs its value, which is not known yet"
        site = site_behind(self.held)
        raise FusecError(cause) if site is None else trace.unstage(cause, site)

    __array__ = __bool__ = __float__ = __hash__ = __index__ = __int__ = __complex__ = refuse


def site_behind(x: Tensor) -> Any:
    """Returns the site of a loop or branch that a number comes from, or None if arrays do."""
    trace, found, pending, seen = current_trace(), None, [x.value], {x.value}
    while pending:
        value = pending.pop()
        owner: Operation | Block = value.owner
        if not is_sized(value.type) or spec_of(value).shape:
            return None
        if isinstance(owner, Fill) and owner.expressions():
            name = trace.premises.newest(owner.expressions()[0]) or ""
            found = found or trace.sites.get(name)
        elif owner in trace.sites or isinstance(owner, Block):
            found = found or trace.sites.get(owner)
        elif trace.sites:
            pending += (new := [each for each in owner.operands if each not in seen])
            seen.update(new)
    return found
