"""Plans a host program's memory: which temporaries share an arena, and when memory is freed.

Each block is planned by itself. Its temporaries lie in one arena, which is allocated as the block
starts, or in a further one after each op that binds a size that they need. A result, and a tensor
that leaves its block through a yield, keeps its own `host.alloc`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host
from fusec.dialects.control import (
    LOOPS,
    STRUCTURED,
    aliases_of,
    ancestor_in,
    blocks_of,
    host_ops,
    inner_blocks,
)
from fusec.dialects.dtypes import U8
from fusec.dialects.errors import FusecError
from fusec.dialects.function import Sizes, functions
from fusec.dialects.graph.control import CallHost, ControlOp, Require
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import Index, evaluate, names, round_up, variable
from fusec.dialects.limits import MAX_ELEMENTS
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.lowering.stacking import Lifetime, choose_stacking, offsets_in, symbolic_maximum

ALIGNMENT = 64


def _allocates(op: Operation) -> bool:
    """Returns whether the op, or any op inside it, leaves memory for a `host.collect` to free."""
    inner = (x for block in inner_blocks(op) for x in host_ops(block))
    return any(isinstance(x, host.Alloc | CallHost) for x in (op, *inner))


@dataclass(frozen=True)
class _Settings:
    alignment: int
    clears_together: bool
    hints: dict[str, int]
    new_names: Iterator[str]


class _BlockPlanner:
    def __init__(self, block: Block, settings: _Settings) -> None:
        self.block, self.settings = block, settings
        self.ops = list(block.ops)
        self.positions = {op: position for position, op in enumerate(self.ops)}

    def last_use(self, value: SSAValue, start: int) -> int:
        """Returns the position of the block's last op that may use the value's memory."""
        users = (x.operation for alias in aliases_of(value, self.block) for x in alias.uses)
        positions = (self.positions.get(ancestor_in(self.block, op), start) for op in users)
        return max(positions, default=start)

    def form_arenas(self) -> None:
        binders: dict[str, int] = {}
        groups: dict[tuple[int, bool], dict[host.Alloc, Lifetime]] = defaultdict(dict)
        alignment, end = self.settings.alignment, len(self.ops) - 1
        for position, op in enumerate(self.ops):
            if isinstance(op, ControlOp):
                binders.update(dict.fromkeys(op.binds(), position))
            if isinstance(op, host.Alloc) and (last := self.last_use(op.result, position)) < end:
                size = round_up(op.capacity, alignment) or alignment
                binder = max((binders.get(name, -1) for name in names(size)), default=-1)
                is_cleared = op.zeroed and self.settings.clears_together
                groups[binder, is_cleared][op] = Lifetime(0 if is_cleared else position, last, size)
        arenas = [
            (each, self._after_guards(binder), zeroed) for (binder, zeroed), each in groups.items()
        ]
        for alloc, view in [pair for arena in arenas for pair in self._pack(*arena)]:
            Rewriter.replace_op(alloc, view)

    def _after_guards(self, binder: int) -> Operation:
        return next(op for op in self.ops[binder + 1 :] if not isinstance(op, Require | Data))

    def _pack(
        self, lifetimes: dict[host.Alloc, Lifetime], start: Operation, zeroed: bool
    ) -> list[tuple[host.Alloc, host.View]]:
        """Inserts an arena before `start`, and returns a view of it for each temporary."""
        defined: dict[Index, Index] = {}

        def define(value: Index) -> Index:
            if value not in defined:
                defined[value] = variable(next(self.settings.new_names))
                op = host.Define.make(size=defined[value], value=value)
                Rewriter.insert_op(op, InsertPoint.before(start))
            return defined[value]

        stacking = choose_stacking([*lifetimes.values()], self.settings.hints)
        sizes = [each.size for each in lifetimes.values()]
        highest: Callable[[list[Index]], Index] = partial(symbolic_maximum, define=define)
        offsets, total = offsets_in(stacking, sizes, highest)
        if not (isinstance(total, int) and total <= MAX_ELEMENTS) and total not in defined.values():
            total = define(total)
        arena = host.Alloc.make((), [tensor_type(Spec((total,), U8))], strides=(1,), zeroed=zeroed)
        arena.result.name_hint = "arena"
        Rewriter.insert_op(arena, InsertPoint.before(start))
        view = partial(host.View.make, arena.results)
        return [
            (
                op,
                view(
                    op.result_types,
                    op.location,
                    offset=offsets[n],
                    strides=op.strides,
                    zeroed=op.zeroed and not zeroed,
                ),
            )
            for n, op in enumerate(lifetimes)
        ]

    def insert_collections(self) -> None:
        """Frees dead memory before more is allocated, and at the end of each step of a loop."""
        parent, has_garbage = self.block.parent_op(), False
        carried = self.block.args if isinstance(parent, LOOPS) else ()
        live: dict[SSAValue, int] = {
            x: self.last_use(x, -1) for x in carried if isinstance(x.type, TensorType)
        }
        is_step = isinstance(parent, LOOPS) and _allocates(parent)
        for position, op in enumerate(self.ops):
            is_back_edge = is_step and isinstance(op, scf.YieldOp)
            allocates = _allocates(op)
            if allocates or is_back_edge:
                kept = {x: last for x, last in live.items() if last >= position}
                if is_back_edge or has_garbage or len(kept) < len(live):
                    Rewriter.insert_op(host.Collect.make([*kept]), InsertPoint.before(op))
                live, has_garbage = kept, allocates and isinstance(op, STRUCTURED)
            for result in op.results if allocates or isinstance(op, STRUCTURED) else ():
                members = [x.result for x in op.members] if isinstance(op, host.Alloc) else [result]
                live[result] = max(self.last_use(x, position) for x in members)


def _plan_buffers(function: FuncOp, alignment: int, clears_together: bool) -> None:
    ops = list(host_ops(function.body.block))
    if any(isinstance(op, host.View | host.Collect) for op in ops):
        return
    taken = {name for op in ops if isinstance(op, ControlOp) for name in op.binds()}
    taken.update(name for x in function.args for n in spec_of(x).shape for name in names(n))
    new_names = (name for number in count() if (name := f"_at{number}") not in taken)
    hints = {name: evaluate(value, {}) for name, value in Sizes(function).hints.items()}
    settings = _Settings(alignment, clears_together, hints, new_names)
    for block in blocks_of(function):
        _BlockPlanner(block, settings).form_arenas()
    if any(isinstance(op, (*STRUCTURED, ControlOp)) for op in ops):
        for block in blocks_of(function):
            _BlockPlanner(block, settings).insert_collections()


@dataclass(frozen=True)
class PlanBuffers(ModulePass):
    """Gives each temporary an offset in an arena, and frees what loops and branches leave.

    With `clears_together`, those that start as zeros have an arena of their own, which is cleared
    in one step.
    """

    name = "plan-buffers"
    alignment: int = ALIGNMENT
    clears_together: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.alignment < 1:
            raise FusecError(f"the alignment must be at least 1, not {self.alignment}")
        for function in functions(op):
            self.plan(function)

    def plan(self, function: FuncOp) -> None:
        _plan_buffers(function, self.alignment, self.clears_together)
