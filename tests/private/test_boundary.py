"""Only `fusec._private` uses a dependency's private API, and each module there uses only one's."""

import ast
import importlib
import re

import pytest
from support import ROOT, run_python

PACKAGE = ROOT / "fusec"
PATHS = sorted({*PACKAGE.rglob("*.py"), *(PACKAGE / "dialects").rglob("*.py")})
OUTSIDE = [path for path in PATHS if "_private" not in path.relative_to(PACKAGE).parts]
DOCUMENTED = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_length_", "_value_"}
"""The standard library documents these, for named tuples, ctypes and enums."""
INTERNAL = re.compile(
    r"(?!fusec)\w+(\.\w+)*\._(?!_)|_(?!_)|numba\.core|llvmlite\.binding\.ffi"
    r"|numba\.cuda\.(compiler|core|cudadrv|lowering|simulator)"
)
"""Matches the start of a name to import that is private, with or without an underscore."""
REFLECTIVE = {"getattr", "hasattr", "setattr", "delattr", "object"}
IMPORTING = {"import_module", "load"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in DOCUMENTED


def own_names(tree):
    """Yields the names that the code defines: functions, variables, slots and fields of `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                yield name
            case ast.Assign(targets=[ast.Name(id="__slots__")], value=value):
                yield from (x.value for x in ast.walk(value) if isinstance(x, ast.Constant))


def private_uses(tree, known):
    """Yields each private module that is imported, and each private attribute that is not known."""
    for node in ast.walk(tree):
        modules, attributes = [], []
        match node:
            case ast.Import(names=names):
                modules = [each.name for each in names]
            case ast.ImportFrom(module=module, names=names):
                modules = [f"{module}.{each.name}" for each in names]
            case ast.Attribute(value=ast.Name(id="aten")):
                pass  # These are the names of ops, as graphs spell them.
            case ast.Attribute(attr=name):
                attributes = [name]
            case ast.Call(func=ast.Name(id=callee) | ast.Attribute(attr=callee), args=args):
                texts = [x.value for x in args[:2] if isinstance(getattr(x, "value", 0), str)]
                modules = texts if callee in IMPORTING else []
                attributes = texts if callee in REFLECTIVE else []
        yield from filter(INTERNAL.match, modules)
        yield from (name for name in attributes if is_private(name) and name not in known)


def test_no_other_module_imports_or_reads_what_is_private():
    trees = {path: ast.parse(path.read_text()) for path in OUTSIDE}
    known = {name for tree in trees.values() for name in own_names(tree)}
    uses = {str(path): [*private_uses(tree, known)] for path, tree in trees.items()}
    assert not {path: names for path, names in uses.items() if names}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.fx.graph import _BoxedCodeGen",
        "from numba.core import codegen",
        "from llvmlite.binding import ffi",
        "toolkit.load('numba.cuda.lowering')",
        "block._first_op",
        "run._boxed_call = True",
        "self._worklist.push(op)",
        "getattr(op, '_schema', None)",
    ],
)
def test_the_search_finds(source):
    tree = ast.parse(source)
    assert [*private_uses(tree, {*own_names(tree)})]


def test_no_other_module_overrides_a_private_method():
    overridden = []
    for path in OUTSIDE:
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        members = vars(importlib.import_module(name)).values()
        for kind in (x for x in members if isinstance(x, type) and x.__module__ == name):
            methods = {key for key, x in vars(kind).items() if is_private(key) and callable(x)}
            methods.discard("_backward_cls")  # torch's metaclass adds it to any autograd function.
            for base in (x for x in kind.__mro__ if x.__module__.split(".")[0] != "fusec"):
                own = (x for x in methods & vars(base).keys() if not x.endswith("_"))
                overridden += [f"{name}.{kind.__name__}.{method}" for method in own]
    assert not overridden


@pytest.mark.parametrize(
    ("modules", "allowed"),
    [
        ("cpython numpy numba_cuda xdsl", "xdsl"),
        ("llvmlite", "llvmlite"),
        ("numba", "llvmlite numba"),
        ("torch", "torch"),
    ],
)
def test_a_module_imports_only_its_own_dependency(modules, allowed):
    script = f"""
    import sys
    {"; ".join(f"import fusec._private.{name}" for name in modules.split())}
    heavy = "llvmlite numba numba_cuda torch torch._dynamo xdsl"
    print(*(name for name in heavy.split() if name in sys.modules))
    """
    assert run_python(script).split() == allowed.split()
