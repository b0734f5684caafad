"""Chooses the runs of host ops that become one kernel each, and replaces them with its launch.

A launch is *small* if one thread typically finishes it sooner than several would. A loop whose
launches are all small is outlined, with its small neighbours. One that has a large launch stays on
the host, and the runs between its large launches are outlined. The steps of an independent loop
become a kernel's tasks, unless they are together a small step of another loop.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ArrayAttr, FusedLoc, ModuleOp, NoneAttr, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import costs_of
from fusec.dialects import host, loop
from fusec.dialects.control import (
    INDEPENDENT,
    LOOPS,
    STRUCTURED,
    TERMINATORS,
    aliases_of,
    ancestor_in,
    host_ops,
    inner_blocks,
    is_zero_trip_guard,
    own_sizes,
    sizes_in,
)
from fusec.dialects.function import NOMINAL_SIZE, functions
from fusec.dialects.graph.control import Bind, CallHost, Holds, Item, Require, Size, is_unsized
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import Index, maximum, minimum, names, product, substitute
from fusec.lowering.calls import calls_by_kernel, calls_to, kernels, size_arguments
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.contraction import contractions_in
from fusec.targets.cpu.schedule.outlining.builder import KernelOutliner
from fusec.targets.cpu.schedule.outlining.native_calls import native_call_of
from fusec.targets.cpu.schedule.work import body_cost, estimate_work
from fusec.transforms import remarks
from fusec.transforms.control.bounds import BoundSizes, is_in_loop, loops_around
from fusec.transforms.patterns import Refusal

MOST_STEPS, MOST_WORK = 1 << 22, 1 << 38
"""The caps on an estimate of work, which keep it from overflowing."""
FEWEST_MANY_STEPS = 1 << 12
"""The steps of a loop from which it is unlikely that most of them are large."""
MOST_CODE = 3000
"""The most operations in a kernel's code. LLVM's time grows faster than their number."""
VECTOR_COPIES = 4
"""The code of a vectorised nest over that of its body: for wide vectors, and for the last one."""
Run = list[Operation]


def _within(op: Operation) -> Iterator[Operation]:
    yield op
    for block in inner_blocks(op):
        yield from host_ops(block)


def _loops_in(run: Run) -> list[Operation]:
    ops = (x for op in run for x in _within(op))
    return [op for op in ops if isinstance(op, LOOPS) and not is_zero_trip_guard(op)]


def _launches_in(run: Run) -> list[host.Launch]:
    return [x for op in run for x in _within(op) if isinstance(x, host.Launch)]


def _is_used_after(value: SSAValue, run: Run) -> bool:
    block = run[0].parent
    assert block is not None
    return any(ancestor_in(block, use.operation) not in run for use in value.uses)


class _Outlining:
    def __init__(self, function: FuncOp, module: ModuleOp, symbols: Iterator[str]) -> None:
        self.function, self.symbols, self.kernels = function, symbols, kernels(module)
        self.bounds, self.costs = BoundSizes(function), costs_of(function)
        self.borrowed = {x for argument in function.args for x in aliases_of(argument)}
        self.objections: dict[Operation, str | None] = {}

    def _work_of_call(self, call: host.Call) -> Index:
        """Returns the operations that take as long as a call. A scalar takes a vector's time."""
        nests = (kernel := self.kernels[call.kernel]).nests()
        scalar = sum(body_cost(nest) for nest in nests) * self.costs.target.lanes() // 2
        work = estimate_work(nests) + scalar if kernel.work is None else kernel.work
        return substitute(work, size_arguments(kernel, call))

    def _work(self, run: Sequence[Operation], inner: set[str] | None = None) -> Index:
        """Returns the typical work of some ops, free of the `inner` sizes or of all bound ones."""
        total: Index = 0
        for op in run:
            if isinstance(op, host.Launch):
                total += self.bounds.typical(sum(map(self._work_of_call, op.calls)), inner)
            elif isinstance(op, CallHost):
                total += self.costs.branch_operations * self.costs.target.lanes()
            elif isinstance(op, STRUCTURED):
                step = self._work([x for block in inner_blocks(op) for x in block.ops], inner)
                if isinstance(op, LOOPS):
                    steps = minimum(self.bounds.typical_count(op, inner), MOST_STEPS)
                    step = minimum(steps * step, MOST_WORK)
                total += step
        return total

    def _code_size(self, op: Operation) -> int:
        calls = (call for launch in _launches_in([op]) for call in launch.calls)
        nests = (nest for call in calls for nest in self.kernels[call.kernel].nests())
        return sum(body_cost(nest) * (VECTOR_COPIES if nest.loops else 1) for nest in nests)

    def _is_small(self, op: Operation) -> bool:
        work = self._work([op])
        return self.bounds.sizes.at_most(work, self.costs.serial_operations)

    def _is_grid(self, op: Operation) -> bool:
        """Returns whether threads may share a loop. For an outermost one, its launch decides."""
        if INDEPENDENT not in op.attributes or self._objection(op):
            return False
        if is_in_loop(op) and self._is_small(op):
            return False
        steps = self.bounds.typical_number(self.bounds.typical_count(op))
        return steps >= self.costs.target.cores or not self._holds_grid(op)

    def _holds_grid(self, op: Operation) -> bool:
        return any(self._is_grid(x) for x in _loops_in([op]) if x is not op)

    def _is_seldom_run(self, op: host.Launch) -> bool:
        """Returns whether a large launch is in one arm of a branch, in a loop of very many steps.

        On one thread it loses a factor of the cores at worst. The host would slow each step more.
        """
        block, branch = op.parent, op.parent_op()
        if not isinstance(branch, scf.IfOp) or self.bounds.sizes.hinted(self._work([op])) is None:
            return False
        counted = takewhile(lambda x: isinstance(x, scf.ForOp), loops_around(op))
        steps = self.bounds.sizes.hinted(product(map(self.bounds.typical_count, counted)))
        others = [x for each in inner_blocks(branch) if each is not block for x in each.ops]
        return (steps or 0) >= FEWEST_MANY_STEPS and all(map(self._is_small, _launches_in(others)))

    def _launches_tiles(self, op: Operation) -> bool:
        """Returns whether a loop is the one over blocks of steps that `cpu-tile-steps` has made."""
        launches = (x for x in op.regions[0].ops if isinstance(x, host.Launch))
        return any(self.kernels[call.kernel].time_tiled for x in launches for call in x.calls)

    def _objection_to_launch(self, op: host.Launch) -> str | None:
        for kernel in (self.kernels[call.kernel] for call in op.calls):
            if kernel.work is not None:
                return "a loop in it is tiled across its steps"
            if isinstance(kernel.body.first_op, loop.Sort | loop.LeftPack):
                return "it sorts, or selects by a mask"
            if contractions_in(kernel):
                return "it has a product that gains from a micro-kernel"
        if not is_in_loop(op):
            # Beside a loop, a launch is taken only if that assumes nothing and writes no argument.
            is_written = any(x in self.borrowed for call in op.calls for x in call.written)
            if is_written or names(self._work([op])):
                return "a launch beside it may be large"
        if self._is_small(op) or self._is_seldom_run(op):
            return None
        if names(self._work([op])) <= self.bounds.sizes.hints.keys():
            return "its steps are large enough for the threads to share"
        return "the size of its steps is not known as it is compiled"

    def _objection_within(self, op: Operation) -> str | None:
        ops = (x for block in inner_blocks(op) for x in block.ops if not isinstance(x, TERMINATORS))
        if any(is_unsized(x.type) for x in (*op.operands, *op.results)):
            return "the shape of a tensor changes from step to step"
        if self._code_size(op) > MOST_CODE:
            return "it has too much code for one kernel"
        return next(filter(None, map(self._objection, ops)), None)

    def _objection(self, op: Operation) -> str | None:
        """Returns why the op cannot be a part of a kernel for one thread, if it cannot."""
        if op not in self.objections:
            self.objections[op] = self._find_objection(op)
        return self.objections[op]

    def _find_objection(self, op: Operation) -> str | None:
        if isinstance(op, host.Launch):
            return self._objection_to_launch(op)
        if isinstance(op, STRUCTURED):
            return self._objection_within(op)
        if isinstance(op, host.Alloc | host.Check | Size | Holds | Item | Bind | Require):
            return None
        if isinstance(op, CallHost):
            return None if native_call_of(op) else "it calls Python"
        return "it calls the library" if isinstance(op, host.Gemm) else f"it has a {op.name}"

    def _closed_runs(self, run: Run) -> Iterator[Run]:
        """Yields the parts of a run that leave later ops nothing but tensors."""
        while run and isinstance(run[0], Size | Holds | Bind | Require | host.Check):
            run = run[1:]
        while run and not isinstance(run[-1], (host.Launch, host.Check, CallHost, *STRUCTURED)):
            run = run[:-1]
        if not run:
            return
        later, following = set[str](), run[-1].next_op
        inner = {name for op in run if isinstance(op, Bind) for name in op.binds()}
        while inner and following is not None:
            later |= sizes_in(following)
            following = following.next_op
        for position, op in reversed([*enumerate(run)]):
            is_own = isinstance(op, Item) or not own_sizes(op).isdisjoint(inner)
            if (isinstance(op, Bind) and op.size.text in later) or (
                is_own and any(_is_used_after(x, run) for x in op.results)
            ):
                yield from self._closed_runs(run[:position])
                yield from self._closed_runs(run[position + 1 :])
                return
        yield run

    def _reason_to_stand_alone(self, op: Operation) -> str | None:
        is_shared = not self._objection(op) and (self._is_grid(op) or self._holds_grid(op))
        return "the threads share a loop in it" if is_shared else self._objection(op)

    def outline_block(self, block: Block) -> None:
        runs: list[Run] = [[]]
        size = 0
        for op in block.ops:
            if self._reason_to_stand_alone(op):
                runs += [op], []
                size = 0
            elif (size := size + self._code_size(op)) > MOST_CODE:
                runs.append([op])
                size = self._code_size(op)
            else:
                runs[-1].append(op)
        for run in filter(None, runs):
            objection = self._reason_to_stand_alone(run[0])
            for part in [run] if objection else [*self._closed_runs(run)]:
                self._outline_or_enter(part, objection)

    def _outline_or_enter(self, run: Run, objection: str | None) -> None:
        is_grid = self._is_grid(run[0])
        if is_grid or objection is None:
            calls = sum(len(op.calls) for op in _launches_in(run))
            is_native = any(native_call_of(x) for op in run for x in _within(op))
            if not (_loops_in(run) or is_native) and (calls < 2 or not is_in_loop(run[0])):
                return
            try:
                return self._outline(run, is_grid)
            except Refusal as refusal:
                objection = str(refusal)
        for op in (x for x in run if isinstance(x, STRUCTURED)):
            if len(run) > 1:
                self._outline_or_enter([op], None)
                continue
            if op in _loops_in(run) and not self._launches_tiles(op):
                remarks.record_loop(op, f"is run by the host, as {objection}")
            for block in inner_blocks(op):
                self.outline_block(block)

    def _build(
        self, run: Run, escaping: list[SSAValue], is_grid: bool
    ) -> tuple[KernelOutliner, list[SSAValue]]:
        outliner = KernelOutliner(next(self.symbols), run, self.kernels, self.bounds, is_grid)
        try:
            exported = outliner.build(escaping)
            moved = [*filter(None, map(outliner.storage.tensor_of, outliner.storage.moved))]
            if any(x in self.borrowed or isinstance(x.owner, Data) for x in moved):
                raise Refusal("it passes on an argument, which does not stay in place")
        except Refusal:
            for op in outliner.before:
                op.drop_all_references()
            raise
        if is_grid and moved:  # A step replaces a whole tensor, so the steps must keep their order.
            for op in (*outliner.before, outliner.report):
                op.drop_all_references()
            return self._build(run, escaping, is_grid=False)
        return outliner, exported

    def _outline(self, run: Run, is_grid: bool) -> None:
        results = (x for op in run for x in op.results if isinstance(x.type, TensorType))
        escaping: list[SSAValue] = [x for x in results if _is_used_after(x, run)]
        outliner, exported = self._build(run, escaping, is_grid)
        kernel, launches = outliner.kernel, _launches_in(run)
        guesses = dict.fromkeys(outliner.inner, NOMINAL_SIZE)
        kernel.work = substitute(self._work(run, outliner.inner), guesses)
        if outliner.has_grid:
            _make_grid(kernel)
        for op in _loops_in(run):
            fate = "runs in one kernel"
            if outliner.has_grid and op is run[0]:
                fate += ", whose threads share it"
            if op in outliner.lockstep:
                why = outliner.lockstep[op]
                fate += f", a step at a time, as {why}" if why else ", a step in each lane"
            remarks.record_loop(op, fate)

        kernel.location = run[0].location
        self.kernels[kernel.symbol] = kernel
        Rewriter.insert_op(kernel, InsertPoint.before(self.function))
        first = InsertPoint.at_start(self.function.body.block)
        Rewriter.insert_op([*outliner.lookups.values()], first)
        launch = host.Launch.make(
            location=FusedLoc(ArrayAttr(op.location for op in launches), NoneAttr())
        )
        launch.body.add_ops(calls_to(kernel, [(outliner.storage.operands, {})]))
        reports = [outliner.report] if outliner.report.failures else []
        Rewriter.insert_op([*outliner.before, launch, *reports], InsertPoint.after(run[-1]))
        for old, new in zip(escaping, exported, strict=True):
            if new is not old:
                old.replace_all_uses_with(new)
        for op in reversed(run):
            if not any(x.first_use for x in op.results):
                Rewriter.erase_op(op)


def _make_grid(kernel: loop.Kernel) -> None:
    """Makes the kernel's one loop its grid."""
    op = kernel.body.last_op
    assert isinstance(op, loop.For)
    kernel.grid = ((op.var, maximum(op.stop, 0)),)
    Rewriter.inline_block(op.body, InsertPoint.before(op))
    Rewriter.erase_op(op)


@dataclass(frozen=True)
class CpuOutlineLoops(ModulePass):
    """Makes one kernel of each loop whose steps are too small for the threads to share."""

    name = "cpu-outline-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op)
        taken, called = kernels(op), calls_by_kernel(op)
        symbols = (symbol for n in count() if (symbol := f"outlined{n}") not in taken)
        for function in functions(op):
            if _loops_in(list(function.body.ops)):
                _Outlining(function, op, symbols).outline_block(function.body.block)
        for kernel in called.keys() - calls_by_kernel(op).keys():
            Rewriter.erase_op(kernel)
