"""The pass that simplifies loops, so that their steps are cheap and their dependences plain."""

from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from fusec.dialects.control import STRUCTURED, host_ops
from fusec.dialects.function import Sizes, functions
from fusec.transforms.control.facts import counter_of
from fusec.transforms.loops.branches import ConvertBranch
from fusec.transforms.loops.carried import drop_unused
from fusec.transforms.loops.checks import inline_names, settle_checks, simplify_sizes
from fusec.transforms.loops.reductions import SelectExtreme
from fusec.transforms.loops.windows import (
    CarryElement,
    DropCarriedCopy,
    ForwardUpdate,
    MergeUpdates,
    SliceOnce,
    UpdateOnce,
)
from fusec.transforms.merging import merge_equal_ops
from fusec.transforms.patterns import Pattern, apply_patterns
from fusec.transforms.simplify import (
    DropNoOp,
    DropOverwritten,
    MergeReshapes,
    MergeTransposes,
    SelectOnce,
)


def has_control_flow(function: FuncOp) -> bool:
    return any(isinstance(op, STRUCTURED) for op in function.body.ops)


def simplify_steps(root: Operation, sizes: Sizes, lanes: int = 1) -> bool:
    """Applies the patterns inside an op, and returns whether any did. See `ConvertBranch`."""
    patterns: list[Pattern[Any]] = [DropNoOp(), DropOverwritten(), MergeReshapes(), SelectOnce()]
    patterns += SelectExtreme(), MergeTransposes()
    in_loops = DropCarriedCopy, SliceOnce, UpdateOnce, ForwardUpdate, MergeUpdates
    patterns += (each(sizes) for each in in_loops)
    if changed := apply_patterns(
        root, [*patterns, CarryElement(sizes), ConvertBranch(sizes, lanes)]
    ):
        merge_equal_ops(root)
    return changed


def simplify_loops(function: FuncOp) -> None:
    sizes = Sizes(function)
    inline_names(function)
    simplify_sizes(function, sizes)
    settle_checks(function, sizes)
    drop_unused(function)
    if simplify_steps(function, sizes):
        drop_unused(function)
    note_counts(function, sizes)


def note_counts(function: FuncOp, sizes: Sizes) -> None:
    counters = filter(None, map(counter_of, host_ops(function.body.block)))
    sizes.set_counts({x.name: x.count for x in counters if x.name})


@dataclass(frozen=True)
class SimplifyLoops(ModulePass):
    """Removes needless checks, carried values, updates and branches from loops."""

    name = "simplify-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in filter(has_control_flow, functions(op)):
            simplify_loops(function)
