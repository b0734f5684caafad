"""fusec, an operator-fusion compiler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fusec.collector import tenured_objects

if TYPE_CHECKING:
    from fusec import extend, nn, onnx
    from fusec.api.compiled import compile
    from fusec.api.jit import jit
    from fusec.dialects.errors import FusecError
    from fusec.nn import barrier
    from fusec.profiling import profile

__all__ = ["FusecError", "barrier", "compile", "extend", "jit", "nn", "onnx", "profile"]

# Loaded on first use, so that the tools that only rewrite IR never import numba.
_HOMES = {
    "FusecError": "fusec.dialects.errors",
    "barrier": "fusec.nn",
    "jit": "fusec.api.jit",
    "compile": "fusec.api.compiled",
    "profile": "fusec.profiling",
}


def _load(name: str) -> Any:
    is_module = name in ("extend", "nn", "onnx")
    if not is_module and name not in _HOMES:
        raise AttributeError(f"module 'fusec' has no attribute '{name}'")
    with tenured_objects():
        module = import_module(f"fusec.{name}" if is_module else _HOMES[name])
    globals()[name] = value = module if is_module else getattr(module, name)
    return value


if not TYPE_CHECKING:  # A type checker would take it to allow any name.
    __getattr__ = _load
