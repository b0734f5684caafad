"""fusec, an operator-fusion compiler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusec.dialects.errors import FusecError
    from fusec.frontends.ir import compile

__all__ = ["FusecError", "compile"]

# Loaded on first use, so that the tools that only rewrite IR never import numba.
_HOMES = {
    "FusecError": "fusec.dialects.errors",
    "compile": "fusec.frontends.ir",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fusec' has no attribute '{name}'")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value
