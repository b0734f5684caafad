"""For adding ops and fusions from outside the package. docs/extending.md is a walk-through."""

import runpy
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from fusec.dialects.errors import FusecError
from fusec.dialects.graph import GRAPH
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.control import HOST_FUNCTIONS
from fusec.dialects.nn import NN
from fusec.dialects.op import FLAG, INTEGER, INTEGERS, REAL, any_number, param
from fusec.dialects.parsing import DIALECTS, USER_OPS
from fusec.dialects.tensors import spec_of
from fusec.fusion.named.matching import Match, Run, Var
from fusec.fusion.named.plugins import Fusion, add_pass
from fusec.pipelines import PASSES

__all__ = [
    "FLAG",
    "INTEGER",
    "INTEGERS",
    "REAL",
    "Composite",
    "Fusion",
    "Match",
    "Run",
    "Tensor",
    "Var",
    "any_number",
    "apply",
    "graph",
    "host_function",
    "load",
    "nn",
    "param",
    "register",
    "select",
    "spec_of",
]

graph, nn = (
    SimpleNamespace(**{op.name.partition(".")[2]: op for op in dialect.operations})
    for dialect in (GRAPH, NN)
)
"""fusec's op classes under their names in the IR, such as `graph.mul` and `nn.sigmoid`."""

Registered = TypeVar("Registered", bound=type[Composite] | type[Fusion])
Callee = TypeVar("Callee", bound=Callable[..., Any])


def register(extension: Registered) -> Registered:
    """Makes an op known to the parser, or makes a fusion a pass, which `fuse` runs first."""
    name = getattr(extension, "name", "")
    if issubclass(extension, Fusion):
        if not name or name in (each.name for each in PASSES):
            raise FusecError(f"{extension.__name__} needs a name that no pass of fusec's has")
        add_pass(extension)
    else:
        dialect, _, rest = name.partition(".")
        if not rest or dialect in (*DIALECTS, "builtin", "func"):
            raise FusecError(f"{extension.__name__} needs a name in a dialect of its own: 'my.op'")
        USER_OPS[name] = extension
    return extension


def host_function(name: str) -> Callable[[Callee], Callee]:
    """Returns a decorator that registers a function on NumPy arrays for `graph.call_host`."""

    def add(function: Callee) -> Callee:
        HOST_FUNCTIONS[name] = function
        return function

    return add


def apply(op_class: type[GraphOp], *operands: Any, **params: Any) -> Any:
    """Runs an op on arrays. Inside `@fusec.jit` it becomes part of the graph."""
    from fusec.api.ops import apply  # The tools that only rewrite IR do not need it.

    return apply(op_class, *operands, **params)


def load(path: Path) -> None:
    """Runs a Python file for what it registers."""
    runpy.run_path(str(path))
