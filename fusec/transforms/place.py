"""Gives ops the placements that the user chose, and the target's defaults."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fusec.dialects.dtypes import BF16, F16, F32, F64, DType
from fusec.dialects.errors import FusecError, node_names
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph import GRAPH
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.movement import View
from fusec.dialects.graph.sources import Source
from fusec.dialects.nn import NN
from fusec.dialects.parsing import USER_OPS
from fusec.dialects.placement import (
    PLACEMENTS,
    Placement,
    placement_named,
    placement_of,
    set_placement,
)
from fusec.transforms import remarks

Choices = Mapping[str, str]
"""Maps an op's name, with or without its dialect, or a model node's name, to a placement."""
Absence = Callable[[], str | None]
"""A function that returns why a library cannot be loaded, or None if it can."""


@dataclass(frozen=True)
class Library:
    name: str
    dtypes: tuple[DType, ...]
    is_default: bool

    def objection(self, op: GraphOp) -> str | None:
        if not op.has_library_routine:
            return f"{self.name} has no routine for {op.name}"
        if op.spec.dtype.real not in self.dtypes:
            listed = ", ".join(map(str, self.dtypes))
            return f"{self.name} has {op.name} for {listed}, but not for {op.spec.dtype}"
        return None


LIBRARIES = {
    "cpu": Library("BLAS", (F32, F64), is_default=False),
    "cuda": Library("cuBLAS", (F16, BF16, F32, F64), is_default=True),
    "numba": Library("NumPy", (F32, F64), is_default=False),
}


def _spellings(op_name: str) -> tuple[str, str]:
    return op_name, op_name.partition(".")[2]


def check_choices(choices: Choices) -> None:
    if not isinstance(choices, Mapping) or not all(isinstance(name, str) for name in choices):
        raise FusecError(f"placement must be like {{'matmul': 'library'}}, not {choices!r}")
    for placement in choices.values():
        placement_named(placement)


def _check_names(choices: Choices, ops: list[GraphOp]) -> None:
    """Raises a FusecError for a name that no op or node has.

    An op that this graph lacks may be named, so that one set of choices serves many graphs.
    """
    op_names = {op.name for op in (*GRAPH.operations, *NN.operations)}
    op_names.update(USER_OPS, (op.name for op in ops))
    known = {name for op_name in op_names for name in _spellings(op_name)}
    known.update(name for op in ops for name in node_names(op.location))
    for name in sorted(choices.keys() - known):
        hint = "".join(f" (did you mean '{n}'?)" for n in difflib.get_close_matches(name, known, 1))
        raise FusecError(f"cannot place '{name}': no op or node has that name{hint}")


def _place_parts(placement: Placement, parts: list[GraphOp]) -> None:
    """Places those ops, among the ones that a model's node became, that do its work."""
    working = [op for op in parts if not isinstance(op, View | Source)] or parts
    if placement == "library":
        working = [op for op in working if op.has_library_routine or op.holds_products] or working
    for op in working:
        if placement_of(op) is None:
            set_placement(op, placement)


def _loose_ops(root: Operation) -> list[GraphOp]:
    """Returns the ops outside regions. Those in regions keep their placement."""
    ops = (op for op in root.walk() if isinstance(op, GraphOp))
    return [op for op in ops if not isinstance(op.parent_op(), FusionRegion)]


def apply_choices(root: Operation, choices: Choices) -> None:
    """Places ops as chosen. An op's own placement wins, then its node's, then its name's."""
    check_choices(choices)
    if not choices:
        return
    _check_names(choices, ops := _loose_ops(root))
    parts: dict[str, list[GraphOp]] = {name: [] for name in choices}
    for op in ops:
        for name in parts.keys() & node_names(op.location):
            parts[name].append(op)
    for name, placement in choices.items():
        _place_parts(placement_named(placement), parts[name])
    for op in ops:
        for name in _spellings(op.name):
            if name in choices and placement_of(op) is None:
                set_placement(op, placement_named(choices[name]))


def _expose_products(op: GraphOp, placement: Placement | None) -> None:
    """Replaces a composite with the ops that it is made of, and so places its matrix products."""
    parts: list[Operation] = []
    results = op.expand(parts.append)
    for part in parts:
        if isinstance(part, MatMul):
            set_placement(part, placement)
    Rewriter.replace_op(op, parts, results)


def _place_inner_products(root: Operation, choices: Choices, library: Library) -> None:
    """Places a composite's matrix products where it is placed, or else with other products."""
    chosen = next((choices[name] for name in _spellings(MatMul.name) if name in choices), None)
    for op in (each for each in _loose_ops(root) if each.holds_products):
        if placement_of(op) == "library":
            _expose_products(op, "library")
        elif placement_of(op) is None and chosen != "native" and (chosen or library.is_default):
            _expose_products(op, placement_named(chosen) if chosen else None)


def _place_by_default(op: GraphOp, library: Library, absence: Absence) -> None:
    is_dot = op.spec.shape[-2:] == (1, 1)
    gainless = "a dot product is a sum, which gains more from fusion" if is_dot else None
    if reason := library.objection(op) or gainless or absence():
        remarks.record_refusal("PlaceOnLibrary", op, f"it runs natively, since {reason}")
    else:
        set_placement(op, "library")
        remarks.record_fired("PlaceOnLibrary")


def place(root: Operation, choices: Choices, target: str, absence: Absence = lambda: None) -> None:
    apply_choices(root, choices)
    library = LIBRARIES[target]
    _place_inner_products(root, choices, library)
    for op in (each for each in root.walk() if isinstance(each, GraphOp)):
        if placement_of(op) == "library" and (reason := library.objection(op) or absence()):
            raise FusecError(f"{op.name} cannot be placed on a library: {reason}", op.location)
    for op in _loose_ops(root) if library.is_default else ():
        if op.has_library_routine and placement_of(op) is None:
            _place_by_default(op, library, absence)


@dataclass(frozen=True)
class Place(ModulePass):
    """Places the ops named in `native`, `library` and `unfused`, and the rest as `target` does."""

    name = "place"
    target: str = "cpu"
    native: tuple[str, ...] = ()
    library: tuple[str, ...] = ()
    unfused: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.target not in LIBRARIES:
            raise FusecError(f"unknown target '{self.target}' (there are: {', '.join(LIBRARIES)})")
        choices: dict[str, str] = {}
        for placement in PLACEMENTS:
            for name in getattr(self, placement):
                if choices.setdefault(name, placement) != placement:
                    cause = f"'{name}' is placed both {choices[name]} and {placement}"
                    raise FusecError(cause, f"the pass {self.name}")
        place(op, choices, self.target)
