"""Imports point down the table of packages in docs/architecture.md, and form no cycle."""

import ast
import re
from functools import cache
from graphlib import CycleError, TopologicalSorter

import pytest
from support import ROOT

PACKAGE = ROOT / "fusec"
SIDE_BY_SIDE = {
    "frontends": {"onnx", "torch", "numpy"},
    "targets": {"cpu", "cuda", "numba"},
}
"""Subpackages that must not import each other."""
RUNNING = {"api", "explain", "programs", "runtime"}
"""The packages that compile and run, which a front end must not import."""


def levels():
    section = (ROOT / "docs/architecture.md").read_text().split("## Packages")[1].split("##")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.M)
    return {name: n for n, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}


def imported_by(text, modules):
    """Yields the modules that the text imports, in a function or under `TYPE_CHECKING` too."""
    for node in ast.walk(ast.parse(text)):
        assert not getattr(node, "level", 0), "imports are absolute"
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            top, *parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            if top == "fusec":
                yield tuple(parts) if tuple(parts) in modules else tuple(parts[:-1])


@cache
def import_graph():
    """Returns, for each module as its parts below `fusec`, the others that it imports."""
    paths = {
        tuple(x for x in path.relative_to(PACKAGE).with_suffix("").parts if x != "__init__"): path
        for path in (*PACKAGE.rglob("*.py"), *(PACKAGE / "dialects").rglob("*.py"))
    }
    return {own: set(imported_by(path.read_text(), paths)) - {own} for own, path in paths.items()}


def test_imports_point_down():
    level, faults = levels(), []
    for own, others in import_graph().items():
        for other in others if own else ():
            is_upward = not other or (own[0] != other[0] and level[other[0]] <= level[own[0]])
            is_running = own[0] == "frontends" and not RUNNING.isdisjoint(other[:1])
            peers = SIDE_BY_SIDE.get(own[0], set()) if own[:1] == other[:1] else set()
            is_sideways = len(peers & {*own[1:2], *other[1:2]}) == 2
            if is_sideways or is_upward or is_running:
                faults.append(f"{'.'.join(own)} imports {'.'.join(other)}")
    assert not faults


def test_no_files_import_each_other():
    graph = {".".join(own): [".".join(x) for x in others] for own, others in import_graph().items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


@pytest.mark.parametrize(
    "text",
    [
        "def f():\n    import fusec.a.b",
        "if TYPE_CHECKING:\n    from fusec.a.b import C",
        "from fusec.a import b",
    ],
)
def test_hidden_imports_count(text):
    assert [*imported_by(text, {("a",), ("a", "b")})] == [("a", "b")]
