"""`float(x)`, `int(x)`, `bool(x)` and `x.item()`, for an array whose value is not known yet.

Each may be returned or stored, and is converted once the kernels have run. A float also takes part
in arithmetic, but in none that Python could refuse, as it does a division by zero.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusec.dialects.errors import FusecError
from fusec.frontends.numpy.trace import active_trace, current_trace


def formatted(function: Callable[..., str], value: Any, *spec: str) -> str:
    """Returns a tracer as text, which is a graph break.

    Outside a trace, where a debugger or a traceback asks, it returns a placeholder.
    """
    if (trace := active_trace()) is None:
        return "<traced value>"
    return trace.graph_break("text made from an array", function, value, *spec)  # type: ignore[no-any-return]


class Converted:
    """The tracer for a Python number that is converted from an array.

    `array` has rank 0, and is never written to.
    """

    def __init__(self, array: Any, kind: type) -> None:
        self.array = array
        self.kind = kind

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

    def refuse(self, *args: Any, **kwargs: Any) -> Any:
        cause = f"this use of a Python {self.kind.__name__} needs the value of a traced array"
        raise FusecError(f"{cause}, which is not known yet; keep it as a NumPy scalar")

    __array__ = __bool__ = __float__ = __hash__ = __index__ = __int__ = __round__ = refuse


def _operator(ufunc: np.ufunc, swap: bool = False) -> Callable[..., Any]:
    def method(self: Converted, *others: Any) -> Any:
        operands = (*others, self) if swap else (self, *others)
        if any(each.__class__ not in (bool, int, float) for each in others):
            return ufunc(*operands)
        divides = ufunc in (np.divide, np.floor_divide, np.remainder)
        if ufunc is np.power or (divides and not operands[1]):
            self.refuse()
        result = ufunc(*operands)
        return Converted(result, bool if result.dtype == bool else float)

    return method


_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "pow": np.power,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
}
_OTHERS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "abs": np.absolute,
}
for _name, _ufunc in (_ARITHMETIC | _OTHERS).items():
    setattr(Converted, f"__{_name}__", _operator(_ufunc))
for _name, _ufunc in _ARITHMETIC.items():
    setattr(Converted, f"__r{_name}__", _operator(_ufunc, swap=True))
