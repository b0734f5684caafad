"""fusec, an operator-fusion compiler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusec import extend, nn, onnx
    from fusec.api.compiled import compile
    from fusec.api.jit import jit
    from fusec.dialects.errors import FusecError
    from fusec.nn import barrier

__all__ = ["FusecError", "barrier", "compile", "extend", "jit", "nn", "onnx"]

# Loaded on first use, so that the tools that only rewrite IR never import numba.
_HOMES = {
    "FusecError": "fusec.dialects.errors",
    "barrier": "fusec.nn",
    "jit": "fusec.api.jit",
    "compile": "fusec.api.compiled",
}


def _load(name: str) -> Any:
    if name in ("extend", "nn", "onnx"):
        return import_module(f"fusec.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fusec' has no attribute '{name}'")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


if not TYPE_CHECKING:  # A type checker would take it to allow any name.
    __getattr__ = _load
