"""Imports point down the table of packages in docs/architecture.md."""

import ast
import re

from support import ROOT

PACKAGE = ROOT / "fusec"
SIDE_BY_SIDE = {
    "frontends": {"onnx", "torch", "numpy"},
    "targets": {"cpu", "cuda"},
}
"""Subpackages that must not import each other."""
UPWARD = {("frontends", "api"), ("lowering", "targets")}
"""Imports that still point up."""


def levels():
    section = (ROOT / "docs/architecture.md").read_text().split("## Packages")[1].split("##")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.M)
    return {name: n for n, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}


def imports():
    """Pairs of modules, as their parts below `fusec`."""
    for path in (*PACKAGE.rglob("*.py"), *(PACKAGE / "dialects").rglob("*.py")):
        own = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    top, *parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(
                        "."
                    )
                    if top == "fusec":
                        yield own, tuple(parts)


def test_imports_point_down():
    level = levels() | {"__init__": -1}
    faults = []
    for own, other in imports():
        is_upward = own[0] != other[0] and level[other[0]] <= level[own[0]]
        is_upward &= (own[0], other[0]) not in UPWARD
        peers = SIDE_BY_SIDE.get(own[0], set()) if own[0] == other[0] else set()
        if is_upward or len(peers & {*own[1:2], *other[1:2]}) == 2:
            faults.append(f"{'.'.join(own)} imports {'.'.join(other)}")
    assert not faults
