"""Routes each call that NumPy hands to a tracer."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np

from fusec._private.numpy import NO_VALUE
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError, FusecTypeError
from fusec.dialects.tensors import Strided
from fusec.frontends.numpy import indexing, products, reductions, statistics  # noqa: F401
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.containers import contents
from fusec.frontends.numpy.capture.overrides import call_numpy
from fusec.frontends.numpy.capture.proxies import watcher_of
from fusec.frontends.numpy.capture.trust import is_proxy
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.guards import Source
from fusec.frontends.numpy.new_layouts import lay_out, numpys_type_error
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.operands import as_array, as_tensor
from fusec.frontends.numpy.registry import IMPLEMENTATIONS
from fusec.frontends.numpy.selections import Selection
from fusec.frontends.numpy.substitution import traceable_copy
from fusec.frontends.numpy.trace import current_trace
from fusec.frontends.numpy.ufuncs import call_ufunc


def _is_known(value: Any) -> bool:
    """Returns whether the value depends on no array. Unlike `_known`, this specialises nothing."""
    if type(value) in (list, tuple):
        return all(map(_is_known, value))
    if type(value) is TracedArray:
        return current_trace().known_slice(value.tensor.value) is not None
    return type(value) is not Converted


def _known(value: Any, copies: list[tuple[TracedArray, Array]]) -> Any:
    """Returns the value with real arrays and numbers in place of tracers."""
    if type(value) in (list, tuple):
        return type(value)(_known(each, copies) for each in value)
    if type(value) is TracedArray:
        copies.append((value, np.array(value.known_value())))
        return copies[-1][1]
    return value.specialise() if type(value) is Number else value


def _call_on_known(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls NumPy on constant operands.

    Raises LookupError if one is not, or if the result is a view, which would not follow writes.
    """
    if not _is_known([*args, *kwargs.values()]):
        raise LookupError
    copies: list[tuple[TracedArray, Array]] = []
    args, kwargs = _known(tuple(args), copies), {k: _known(x, copies) for k, x in kwargs.items()}
    before = [copy.tobytes() for _, copy in copies]
    result = function(*args, **kwargs)
    for (array, copy), former in zip(copies, before, strict=True):
        if copy.tobytes() != former:
            array.overwrite(as_tensor(copy))
    for array, copy in copies:
        if result is copy:
            return array
        for part in result if type(result) in (list, tuple) else [result]:
            if type(part) is np.ndarray and np.may_share_memory(part, copy):
                raise LookupError
    return result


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
    def __init__(self) -> None:
        self.in_numpy: list[Any] = []

    def input_array(self, example: Strided, source: Source, name: str = "") -> TracedArray:
        return TracedArray.of_input(example, source, name)

    def host_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return NotImplemented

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
                    return _call_on_known(function, args, kwargs)
                raise FusecError(
                    f"{name} is not supported with these arguments: {error}"
                ) from error
        try:
            return _call_on_known(function, args, kwargs)
        except LookupError:
            source = getattr(function, "__wrapped__", None)
        if type(source) is not FunctionType or function in self.in_numpy:
            raise FusecError(f"{name} is not supported")
        self.in_numpy.append(function)
        try:
            return traceable_copy(source)(*args, **kwargs)
        except Exception as error:
            if _is_numpys_own(error):
                raise
            # What went wrong inside NumPy's source would only mislead.
            raise FusecError(f"{name} is not supported") from error
        finally:
            self.in_numpy.pop()
