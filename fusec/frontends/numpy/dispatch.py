"""Routes each call that NumPy hands to a tracer."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from types import FunctionType
from typing import Any

import numpy as np

from fusec._private.numpy import NO_VALUE
from fusec.dialects.errors import FusecError, FusecTypeError
from fusec.dialects.tensors import Strided
from fusec.frontends.numpy import indexing, linalg, products, reductions, statistics  # noqa: F401
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.containers import contents
from fusec.frontends.numpy.capture.overrides import call_numpy
from fusec.frontends.numpy.capture.proxies import watcher_of
from fusec.frontends.numpy.capture.trust import is_proxy
from fusec.frontends.numpy.guards import Source
from fusec.frontends.numpy.host.calls import HostCalls
from fusec.frontends.numpy.host.lessons import Lessons
from fusec.frontends.numpy.known import call_on_known
from fusec.frontends.numpy.new_layouts import lay_out, numpys_type_error
from fusec.frontends.numpy.operands import as_array
from fusec.frontends.numpy.registry import IMPLEMENTATIONS
from fusec.frontends.numpy.selections import Selection
from fusec.frontends.numpy.substitution import traceable_copy
from fusec.frontends.numpy.trace import current_trace
from fusec.frontends.numpy.ufuncs import call_ufunc


def _plain(value: Any) -> Any:
    """Returns the value with real lists and tuples, at any depth, in place of their proxies."""
    if is_proxy(value) and watcher_of(value).container in (list, tuple):
        value = contents(value)
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _traced_or_real(
    function: Any, traced: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Traces a NumPy call. If that fails, NumPy makes the call."""
    trace = current_trace()

    def attempt(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _plain(args), {name: _plain(x) for name, x in kwargs.items()}
        trace.depth += 1
        try:
            result = traced(args, kwargs)
        finally:
            trace.depth -= 1
        if type(result) is Selection and trace.can_break:
            # A use that it cannot serve would come too late to start the call again.
            raise FusecError("a boolean mask selects a number of elements that is not known yet")
        return result

    if trace.is_in_numpy and trace.can_break:
        return trace.graph_break(
            "NumPy under an np.errstate that raises", function, *args, **kwargs
        )
    return call_numpy(function, attempt, *args, **kwargs)


def refusal_behind(error: BaseException | None) -> FusecError | None:
    """Returns the refusal of fusec's that the error is, or that NumPy has turned into it."""
    while error is not None and type(error) is not FusecError:
        error = error.__cause__
    return error


def _is_numpys_own(error: Exception) -> bool:
    """Returns whether NumPy's source would raise the error on real arrays too."""
    if isinstance(error, FusecError):
        return type(error) is not FusecError
    return not isinstance(error, TypeError | AttributeError) and refusal_behind(error) is None


class Dispatch:
    def __init__(self, lessons: Lessons) -> None:
        self.host = HostCalls(lessons)
        self.in_numpy: list[Any] = []

    def input_array(self, example: Strided, source: Source, name: str = "") -> TracedArray:
        return TracedArray.of_input(example, source, name)

    def get_item(self, x: TracedArray, key: Any) -> Any:
        def traced(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            return lay_out(indexing.get_item(*args), operator.getitem, args, kwargs)

        return _traced_or_real(operator.getitem, traced, (x, key), {})

    def set_item(self, x: TracedArray, key: Any, value: Any) -> None:
        def traced(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
            indexing.set_item(*args)

        _traced_or_real(operator.setitem, traced, (x, key, value), {})

    def ufunc(
        self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        real = getattr(ufunc, method)

        def traced(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            return lay_out(self._ufunc(ufunc, method, args, kwargs), real, args, kwargs)

        return _traced_or_real(real, traced, inputs, kwargs)

    def function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def traced(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            is_by_source = function not in IMPLEMENTATIONS and self._has_source(function)
            with self.host.tracing_source_of(function) if is_by_source else nullcontext():
                try:
                    result = self._function(function, args, kwargs)
                except FusecError as error:
                    is_of_types = isinstance(error.__cause__, TypeError)
                    if is_of_types and (refusal := numpys_type_error(function, args, kwargs)):
                        raise FusecTypeError(str(refusal)) from None
                    raise
            return lay_out(result, function, args, kwargs)

        return _traced_or_real(function, traced, args, kwargs)

    def _ufunc(
        self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if Selection in map(type, inputs):
            return NotImplemented
        if method == "__call__":
            return call_ufunc(ufunc, *inputs, **kwargs)
        if method == "at":
            return indexing.update_at(ufunc, *inputs)
        if method == "outer":
            left, right = map(as_array, inputs)
            return call_ufunc(ufunc, left[(..., *[None] * right.ndim)], right, **kwargs)
        if method not in ("reduce", "accumulate"):
            raise FusecError(f"{ufunc.__name__}.{method} is not supported")
        options = {"axis": 0} | kwargs | {"out": kwargs.get("out", [None])[0]}
        return getattr(reductions, method)(ufunc, *inputs, **options)

    def _has_source(self, function: Any) -> bool:
        is_opaque = function in self.in_numpy or self.host.is_opaque(function)
        return type(getattr(function, "__wrapped__", None)) is FunctionType and not is_opaque

    def _function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Traces a NumPy function by its implementation here, or through its Python source."""
        if Selection in map(type, args):
            return NotImplemented
        name = f"{function.__module__}.{function.__name__}"
        if function in IMPLEMENTATIONS:
            given = {key: value for key, value in kwargs.items() if value is not NO_VALUE}
            try:
                return IMPLEMENTATIONS[function](*args, **given)
            except TypeError as error:
                if isinstance(error, FusecError):
                    raise
                with suppress(LookupError):
                    return call_on_known(function, args, kwargs)
                raise FusecError(
                    f"{name} is not supported with these arguments: {error}"
                ) from error
        with suppress(LookupError):
            return call_on_known(function, args, kwargs)
        if not self._has_source(function):
            raise FusecError(f"{name} is not supported")
        self.in_numpy.append(function)
        try:
            return traceable_copy(function.__wrapped__)(*args, **kwargs)
        except Exception as error:
            if _is_numpys_own(error):
                raise
            # What went wrong inside NumPy's source would only mislead.
            raise FusecError(f"{name} is not supported") from error
        finally:
            self.in_numpy.pop()
