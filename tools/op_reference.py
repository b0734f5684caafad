"""Writes docs/ops.md from the ops' classes: their operands, parameters and docstrings.

python tools/op_reference.py
"""

import inspect
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from fusec.dialects.fused import FUSED
from fusec.dialects.graph import GRAPH
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.literals import format_literal
from fusec.dialects.nn import NN
from fusec.dialects.op import Param, any_number

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
HEAD = """\
<!-- tools/op_reference.py writes this page. To change it, change the ops' docstrings. -->

# Op reference

[The IR](ir.md) gives the syntax. Parameters are shown with their defaults, and one with `?` may be
left out. A *typed* op needs its result type written after a `:`.
"""


def _prose(owner: object) -> str:
    return " ".join((vars(owner).get("__doc__") or "").split())


def _operands(op: type[GraphOp]) -> str:
    if isinstance(op.arity, int):
        return str(op.arity)
    is_open = op.arity.stop == any_number().stop
    return f"{op.arity.start} or more" if is_open else f"{op.arity.start} to {op.arity[-1]}"


def _parameter(name: str, declared: Param[Any]) -> str:
    if declared.default is None:
        return f"`{name}`?"
    return f"`{name}`" if declared.is_required else f"`{name} = {format_literal(declared.default)}`"


def _row(op: type[GraphOp]) -> str:
    assert _prose(op), f"{op.name} has no docstring"
    name = f"`{op.name}`" + " (typed)" * op.declares_type
    parameters = ", ".join(_parameter(*each) for each in op.params.items())
    cells = name, _operands(op), parameters, _prose(op).replace("|", r"\|")
    return f"| {' | '.join(cells)} |"


def _shared_notes(ops: list[type[GraphOp]]) -> Iterator[str]:
    """Yields the docstring of each base class that declares parameters for its ops."""
    for base in dict.fromkeys(base for op in ops for base in reversed(op.__mro__)):
        declares = any(isinstance(member, Param) for member in vars(base).values())
        if declares and "name" not in vars(base) and _prose(base):
            names = [f"`{op.name.partition('.')[2]}`" for op in ops if issubclass(op, base)]
            yield f"- {', '.join(names) + ': ' if len(names) < len(ops) else ''}{_prose(base)}"


def reference() -> str:
    parts = [HEAD]
    every_op: list[Any] = [op for dialect in (GRAPH, NN, FUSED) for op in dialect.operations]
    for module, group in groupby(every_op, lambda op: op.__module__):
        ops = list(group)
        title = module.removeprefix("fusec.dialects.").replace(".", ": ")
        parts.append(f"## {title}\n\n{inspect.getdoc(sys.modules[module])}\n")
        if notes := list(_shared_notes(ops)):
            parts.append("\n".join(notes) + "\n")
        table = ["| Op | Operands | Parameters | Meaning |", "|---|---|---|---|", *map(_row, ops)]
        parts.append("\n".join(table) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference())
