"""Copies of functions whose globals, closure cells and defaults are tracers."""

import builtins
from functools import partial
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fusec._private.cpython import is_loading_callee, is_loading_owner
from fusec.frontends.numpy.capture.overrides import CALLED_OVERRIDES, OVERRIDES, call_numpy
from fusec.frontends.numpy.capture.proxies import CONTAINERS, CaptureTable, class_proxy, watcher_of
from fusec.frontends.numpy.capture.state import ABSENT
from fusec.frontends.numpy.capture.trust import is_proxy, is_trusted, is_value
from fusec.frontends.numpy.frames import Globals
from fusec.frontends.numpy.guards import expression, source_of
from fusec.frontends.numpy.substitution import substitute


def _for_reader(real: Any, tracer: Any, reader: FrameType) -> Any:
    """Returns the tracer that suits how a name is used.

    `float(x)` needs a replacement, and `dtype=float` the type itself.
    """
    if any(real is kind for kind in CONTAINERS) and is_loading_owner(reader):
        return class_proxy(real)
    if not callable(real) or not is_loading_callee(reader):
        return tracer
    if id(real) in CALLED_OVERRIDES:
        return CALLED_OVERRIDES[id(real)]
    if is_proxy(tracer) or id(real) in OVERRIDES or not is_trusted(real):
        return tracer
    traced, home = substitute(real, is_called=True), str(getattr(real, "__module__", ""))
    is_numpys = type(real) is np.ufunc or home.startswith("numpy")
    return partial(call_numpy, real, traced) if is_numpys else traced


def library_attribute(
    captures: CaptureTable, module: ModuleType, name: str, reader: FrameType
) -> Any:
    if is_value(value := getattr(module, name)):
        return value
    tracer = captures.tracer_for(value, source_of(value), f"{module.__name__}.{name}")
    return _for_reader(value, tracer, reader)


def _globals(captures: CaptureTable, real: dict[str, Any]) -> Globals:
    entries = captures.entries(real, source_of(real), "globals()")
    if type(entries.now) is Globals:
        return entries.now

    def read(name: str, reader: FrameType) -> Any:
        if (tracer := entries.get(name, None, name)) is not ABSENT:
            return _for_reader(real.get(name), tracer, reader)
        value = vars(builtins)[name]
        return _for_reader(value, captures.tracer_for(value, source_of(value), name), reader)

    def import_(name: str, _: Any, scope: Any, names: Any, level: int) -> Any:
        with captures.trace.suspended():
            module = builtins.__import__(name, real, None, names, level)
        return captures.tracer_for(module, source_of(module), name)

    globals_ = Globals(real, read)
    globals_.update(entries.now, __builtins__={"__import__": import_})
    entries.now = globals_
    captures.kept.append(entries)
    return globals_


def traced_copy(proxy: Any) -> FunctionType:
    """Returns a copy of a function that runs on tracers.

    The guards accept a new closure over the same code.
    """
    watcher = watcher_of(proxy)
    captures, function, source = watcher.captures, watcher.real, watcher.source
    code, real_globals = function.__code__, function.__globals__
    if watcher.closure is None:
        captures.trace.guards.require(expression("{}.__code__ is {}", source, code))
        captures.guard(source, "{}.__globals__ is {}", real_globals)
        cells = enumerate(zip(function.__closure__ or (), code.co_freevars, strict=True))
        listed = source.attribute("__closure__")
        watcher.closure = tuple(
            captures.watch_cell(
                cell, source_of(cell) if source.is_constant else listed.item(n), name
            )
            for n, (cell, name) in cells
        )
    copy = FunctionType(code, _globals(captures, real_globals), None, None, watcher.closure)
    if function.__defaults__:
        copy.__defaults__ = proxy.__defaults__
    if function.__kwdefaults__:
        copy.__kwdefaults__ = dict(proxy.__kwdefaults__)
    return copy
