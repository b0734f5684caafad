"""Writes the Python function that a `graph.call_host` names, and registers it."""

import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fusec.dialects.graph.borrowing import Borrower
from fusec.dialects.graph.control import HOST_FUNCTIONS
from fusec.frontends.numpy.capture.trust import is_value
from fusec.frontends.numpy.host.probes import Leaf, Node, Outcome, Tree
from fusec.frontends.numpy.host.running import Unforeseen, boxed, current_run, fail, owned
from fusec.frontends.numpy.host.scalar_draws import native_draw
from fusec.frontends.numpy.host.templates import Template, transposed

_HELPERS = {"current_run": current_run} | {x.__name__: x for x in (Unforeseen, boxed, fail, owned)}


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.results: list[str] = []
        self.types: dict[str, type] = {}

    def _type(self, kind: type) -> str:
        self.types[name := f"type{len(self.types)}"] = kind
        return name

    def unpack(self, tree: Tree, name: str) -> None:
        """Adds the lines that take a result apart, and check its form."""
        if isinstance(tree, Node):
            is_other = f"type({name}) is not {self._type(tree.kind)}"
            self.lines.append(
                f"if {is_other} or len({name}) != {len(tree.parts)}: raise Unforeseen"
            )
            for key, part in zip(tree.keys, tree.parts, strict=True):
                self.unpack(part, f"{name}[{key!r}]")
        elif not isinstance(tree, Leaf):
            same = None if tree is None else f"p{tree}"
            self.lines.append(f"if {name} is not {same}: raise Unforeseen")
        elif tree.kind is np.ndarray:
            if (text := transposed(name, tree.order)) != name:
                self.lines.append(f"if {name}.ndim != {len(tree.order)}: raise Unforeseen")
            self.results.append(f"owned({text})")
        else:
            self.results.append(f"boxed({name}, {self._type(tree.kind)})")


def register(label: str, template: Template, outcome: Outcome, objects: Sequence[int]) -> str:
    """Returns the name of a host function that makes the call.

    `objects` has the place of each of the template's objects among those of a run. The function
    holds none of the user's, so it can stay for as long as the process does.
    """
    writer = _Writer()
    if objects:
        writer.lines.append("held = current_run.get().objects")
        writer.lines.append(f"objects = {''.join(f'held[{n}], ' for n in objects)}")
    for n, operand in enumerate(template.operands):
        if n in outcome.written:
            writer.lines.append(f"a{n} = a{n}.copy()")
        writer.lines.append(f"p{n} = {operand.passed(f'a{n}')}")
    writer.lines.append(f"result = {template.text}")
    writer.unpack(outcome.tree, "result")
    results = "".join(
        f"{x}, " for x in (*writer.results, *(f"a{n}" for n in sorted(outcome.written)))
    )
    lines = [
        f"def call({', '.join(f'a{n}' for n in range(len(template.operands)))}):",
        "    try:",
        *(f"        {line}" for line in (*writer.lines, f"return ({results})")),
        "    except Exception as error:",
        "        fail(error, name)",
    ]
    native = native_draw(template, objects[0]) if objects else None
    # Calls that read alike have different C functions for other types.
    text = "\n".join([*lines, *([f"# {native.addresses}"] if native else [])])
    key: Hashable = text, template.key, *writer.types.values()
    # The name is in the key of the kernel cache, so it must be the same in every process.
    values = [x for x in template.constants.values() if is_value(x)]
    name = f"{label}#{zlib.crc32(ascii([text, *values]).encode()):08x}"
    while True:
        scope: dict[str, Any] = {
            **_HELPERS,
            **template.constants,
            **writer.types,
            "name": name,
        }
        if name not in HOST_FUNCTIONS:
            exec(compile(text, "<fusec>", "exec"), scope)
            HOST_FUNCTIONS.setdefault(name, Borrower(scope["call"], key, native))
        if getattr(HOST_FUNCTIONS[name], "key", None) == key:
            return name
        name += "+"
