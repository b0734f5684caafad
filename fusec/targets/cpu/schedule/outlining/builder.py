"""Builds the kernel that does what a run of host ops does.

scf.for, scf.while, scf.if      loop.for, loop.while, loop.if and loop.else
host.alloc                      loop.local, of the greatest size that the tensor can have
host.call                       the kernel's nests, scheduled for one thread
graph.item, graph.bind          loop.load, loop.let
graph.call_host                 loop.invoke, if the callee has a C function
graph.require, host.check       a loop.if that fills in a record, and then a loop.return
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from fusec._private.xdsl import walk
from fusec.dialects import host, loop
from fusec.dialects.control import (
    INDEPENDENT,
    bound_in,
    inner_blocks,
    is_zero_trip_guard,
    known_value,
    terminator_of,
)
from fusec.dialects.dtypes import I64
from fusec.dialects.graph.control import (
    Bind,
    CallHost,
    Holds,
    Item,
    Require,
    Size,
    is_integer,
)
from fusec.dialects.index import (
    Expr,
    Index,
    coefficient,
    maximum,
    names,
    product,
    substitute,
    terms,
    variable,
)
from fusec.dialects.ranges import Conditions, is_nonnegative
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.dialects.target import set_target, target_of
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.lowering.calls import size_arguments, substitute_all
from fusec.lowering.loop_nests import value_of
from fusec.targets.cpu.schedule.outlining.lockstep import FEWEST_STEPS, has_while, run_in_lockstep
from fusec.targets.cpu.schedule.outlining.native_calls import invoke
from fusec.targets.cpu.schedule.outlining.positions import (
    confine_rarely,
    quicker_test,
    version_by_ranges,
)
from fusec.targets.cpu.schedule.outlining.serial import schedule_serially
from fusec.targets.cpu.schedule.outlining.storage import Storage, fill, is_copied, load, store
from fusec.transforms.control.bounds import BoundSizes, loops_around
from fusec.transforms.patterns import Refusal

SAFE_BITS = 56
"""The most bits in a term of a check. Sums of such terms cannot wrap, and so pass it wrongly."""


class KernelOutliner:
    """Builds the kernel, and changes nothing of the host's. It raises a Refusal if it cannot."""

    def __init__(
        self,
        symbol: str,
        run: Sequence[Operation],
        kernels: Mapping[str, loop.Kernel],
        bounds: BoundSizes,
        has_grid: bool,
    ) -> None:
        self.kernels, self.bounds, self.has_grid = kernels, bounds, has_grid
        self.run, self.target = run, target_of(run[0])
        self.inner = {name for op in run for name in bound_in(op)}
        self.kernel = loop.new_kernel(symbol)
        self.kernel.outlined = True
        self.storage = Storage(self.kernel, has_grid)
        self.scalars = ScalarBuilder(self.kernel.body)
        self.integers: dict[SSAValue, Index] = {}
        self.truths: dict[SSAValue, Scalar] = {}
        self.renamed: dict[str, Index] = {}
        self.from_data = set(bounds.from_data)
        self.numbers = count()
        self.kept: set[Operation] = set()
        """The ops of the run that stay on the host."""
        self.before: list[Operation] = []
        """The ops that the host must run before the call."""
        self.lookups: dict[str, CallHost] = {}
        """The calls that give each C function's addresses. The function must start with them."""
        self.lockstep: dict[Operation, str | None] = {}
        """For each loop that might have had its steps in lanes, why it does not, or None."""
        self.report = host.Report.make()
        self.record: SSAValue | None = None
        self.pending: list[host.Check] = []
        """The checks of the block at hand that are yet to be made, in order."""

    def build(self, escaping: Sequence[SSAValue]) -> list[SSAValue]:
        """Returns the host's tensor that takes the place of each one that later ops use."""
        for op in (x for x in self.run if isinstance(x, host.Alloc)):
            if not is_copied(size := spec_of(op.result).size) and not names(size) & self.inner:
                self.kept.add(op)
        self._ops(self.run)
        exported = [self.storage.export(self.scalars, x, self.before) for x in escaping]
        self.storage.finish()
        if self.record is not None:
            size = 1 + max(len(op.shown) for op in self.report.failures)
            types = [tensor_type(Spec((size,), I64))]
            self.before.append(record := host.Alloc.make((), types, strides=(1,), zeroed=True))
            self.record.replace_all_uses_with(self.storage.argument(record.result))
            self.report.operands = [record.result]
        return exported

    def _size(self, size: Index) -> Index:
        return substitute(size, self.renamed)

    def _name_for(self, value: SSAValue) -> Expr:
        """Returns the name that the host binds to an integer, or else a new one."""
        named = self.bounds.names.get(value)
        if isinstance(named, Expr) and named.text in self.inner:
            return named
        return variable(f"_k.{next(self.numbers)}")

    def _integer(self, value: SSAValue) -> Index:
        if value in self.integers:
            return self.integers[value]
        if (known := known_value(value)) is not None:
            return self._size(known)
        name = next(x for n in count() if (x := f"_given{n}") not in self.bounds.taken)
        self.bounds.taken.add(name)
        self.from_data.add(name)
        self.before.append(Bind.make([value], size=variable(name)))
        self.integers[value] = variable(name)
        return self.integers[value]

    def _truth(self, value: SSAValue) -> Scalar:
        """Returns a condition that may come from data."""
        if value in self.truths:
            return self.scalars.wrap(self.truths[value].value)
        if isinstance(op := value.owner, Holds):
            holds = loop.Holds.make((), [value.type], when=(self._size(op.constraint),))
            return self.scalars.wrap(self.scalars.insert(holds).result)
        assert isinstance(op, Item)
        users = [use.operation for use in op.operands[0].uses]
        writes = sum(x.written.count(op.operands[0]) for x in users if isinstance(x, host.Call))
        is_made = isinstance(op.operands[0].owner, host.Alloc)
        if writes > is_made or not all(isinstance(x, host.Call | Item) for x in users):
            raise Refusal("it tests a value that the host has read from a tensor which changes")
        return load(self.scalars, self.storage[op.operands[0]])

    def _ops(self, ops: Sequence[Operation]) -> None:
        outer, self.pending = self.pending, [op for op in ops if isinstance(op, host.Check)]
        for op in ops:
            self.scalars.location = op.location
            if op not in self.kept:
                self._op(op)
        self.pending = outer

    def _op(self, op: Operation) -> None:
        match op:
            case scf.ForOp():
                self._for(op)
            case scf.WhileOp():
                self._while(op)
            case scf.IfOp():
                self._if(op)
            case host.Alloc():
                self._allocate(op)
            case host.Launch():
                for call in op.calls:
                    self._call(call)
            case host.Check() if op in self.pending:
                self._check(op, load(self.scalars, self.storage[op.operands[0]]), ())
            case CallHost():
                invoke(self.scalars, self.storage, op, self.lookups)
            case Item():
                self._item(op)
            case Bind():
                if (value := self._integer(op.operands[0])) != op.size:
                    self.renamed[op.size.text] = value
            case Require():
                self._require(op)
            case _:
                assert isinstance(op, Size | Holds | host.Check)

    def _item(self, op: Item) -> None:
        value = load(self.scalars, self.storage[op.operands[0]])
        if is_integer(op.result.type):
            self.integers[op.result] = name = self._name_for(op.result)
            self.scalars.insert(loop.Let.make([value.value], var=name))
            self.from_data.add(name.text)
        else:
            self.truths[op.result] = value

    # Control flow

    @contextmanager
    def _inside(self, op: loop.Scope) -> Iterator[None]:
        outer, self.scalars = self.scalars, ScalarBuilder(self.scalars.insert(op).body)
        self.scalars.location = outer.location
        yield
        self.scalars = outer

    def _block(self, block: Block, arguments: Sequence[SSAValue] = ()) -> Sequence[SSAValue]:
        """Builds a block whose last arguments are in these buffers, and returns what it yields."""
        self.storage.buffers.update(zip(block.args[::-1], arguments[::-1], strict=False))
        self._ops(list(block.ops)[:-1])
        return terminator_of(block).operands

    def _for(self, op: scf.ForOp) -> None:
        low, high, step = map(self._integer, (op.lb, op.ub, op.step))
        carried, counter = [self.storage[x] for x in op.iter_args], op.body.block.args[0]
        self.storage.buffers.update(zip(op.results, carried, strict=True))
        var = self._name_for(counter)
        if (low, step) != (0, 1) or var.text[0] != "_":
            var = variable(f"_k.{next(self.numbers)}")
        if is_zero_trip_guard(op):
            self.integers[counter] = low
            scope: loop.Scope = loop.If.make(when=(high - low - 1,))
        else:
            self.integers[counter] = low + step * var
            scope = loop.For.make(var=var, stop=(high - low - 1) // step + 1, outlined=True)
        outer = self.storage.own_locals()
        with self._inside(scope):
            yielded = self._block(op.body.block, carried)
            self.storage.move(self.scalars, yielded, carried)
        is_independent = INDEPENDENT in op.attributes and self.storage.moved.isdisjoint(carried)
        if is_independent and isinstance(scope, loop.For) and has_while(scope):
            self._try_lockstep(op, scope, [x for x in self.storage.own_locals() if x not in outer])

    def _try_lockstep(self, op: scf.ForOp, built: loop.For, own: list[SSAValue]) -> None:
        if any(op.is_ancestor(x) and objection is None for x, objection in self.lockstep.items()):
            return
        if self.bounds.typical_number(self.bounds.typical_count(op)) < FEWEST_STEPS:
            return
        try:
            run_in_lockstep(built, own, self.target)
            self.lockstep[op] = None
        except Refusal as refusal:
            self.lockstep[op] = str(refusal)

    def _while(self, op: scf.WhileOp) -> None:
        (before, after), carried = inner_blocks(op), [self.storage[x] for x in op.operands]
        with self._inside(scope := loop.While.make()):
            condition, *tensors = self._block(before, carried)
            self.scalars.insert(loop.Condition.make([self._truth(condition).value]))
            passed = [self.storage[x] for x in tensors]
            yielded = self._block(after, passed)
            self.storage.move(self.scalars, yielded, carried)
        version_by_ranges(scope)
        self.storage.buffers.update(zip(op.results, passed, strict=True))

    def _if(self, op: scf.IfOp) -> None:
        if isinstance(holds := op.cond.owner, Holds):
            first = loop.If.make(when=(self._size(holds.constraint),))
        else:
            first = loop.If.make([self._truth(op.cond).value])
        ends: list[tuple[ScalarBuilder, Sequence[SSAValue]]] = []
        for block, scope in zip(inner_blocks(op), (first, loop.Else.make()), strict=False):
            with self._inside(scope):
                ends.append((self.scalars, self._block(block)))
        targets: list[SSAValue] = []
        for result, *choices in zip(op.results, *(tensors for _, tensors in ends), strict=True):
            # A tensor from outside stays where it is, as a loop around may carry it.
            choices.sort(key=lambda x: isinstance(x.owner, Operation) and op.is_ancestor(x.owner))
            free = [self.storage[x] for x in choices if self.storage[x] not in targets]
            spec = spec_of(result)
            targets.append(free[0] if free else self.storage.local(self._room(spec), spec.dtype))
        for scalars, tensors in ends:
            self.storage.move(scalars, tensors, targets)
        self.storage.buffers.update(zip(op.results, targets, strict=True))

    # Memory and calls

    def _bounded(self, size: Index) -> Index:
        if (bound := self.bounds.upper_bound(size, self.inner)) is None:
            raise Refusal(f"nothing bounds the size of a temporary, which is {size}")
        return bound if is_nonnegative(bound - 1, {}) else maximum(bound, 1)

    def _room(self, spec: Spec) -> Index:
        return product(map(self._bounded, spec.shape))

    def _allocate(self, op: host.Alloc) -> None:
        spec = spec_of(op.result)
        self.storage.buffers[op.result] = local = self.storage.local(self._room(spec), spec.dtype)
        if op.zeroed:
            fill(self.scalars, local, self._size(spec.size), None)

    def _call(self, call: host.Call) -> None:
        kernel = self.kernels[call.kernel].clone()
        sizes = size_arguments(kernel, call)
        kernel.sizes = ()
        substitute_all(kernel, {name: x for name, x in sizes.items() if x != variable(name)})
        if any(nest.loops for nest in kernel.nests()):
            set_target(kernel, self.target)
            schedule_serially(kernel, self.bounds)
        flags = {x.operands[0]: x for x in self.pending}
        for argument, tensor in zip(kernel.body.args, call.operands, strict=True):
            argument.replace_all_uses_with(self.storage[tensor])
        checks = {self.storage[x]: flags[x] for x in call.written if x in flags}
        for op in list(kernel.body.ops):
            if isinstance(op, loop.Local):
                local = self.storage.local(self._bounded(op.size), loop.element_of(op.result))
                op.result.replace_all_uses_with(local)
                continue
            op.detach()
            substitute_all(op, self.renamed)
            is_scalar = isinstance(op, loop.Nest) and not op.loops
            if is_scalar and not any(isinstance(x, loop.Combining) for x in walk(op)):
                self._splice(op.regions[0].block, checks)
            else:
                self.scalars.insert(op)

    def _splice(self, body: Block, checks: Mapping[SSAValue, host.Check]) -> None:
        """Adds the ops of a nest that has no loops. A flag's check is made at once if it may be."""
        scalars = ScalarBuilder(self.scalars.block)
        for op in list(body.ops):
            body.detach_op(op)
            if isinstance(op, loop.Let):
                confine_rarely(scalars, op)
            if not isinstance(op, loop.Flag):
                scalars.insert(op)
                continue
            is_set = scalars.wrap(op.operands[0])
            check = checks.get(op.buffer)
            if self.pending[:1] == [check] and check is not None and self._is_only_flag(op, check):
                self._check(check, is_set, op.when)
            else:
                is_set |= load(scalars, op.buffer, op.at)
                scalars.insert(loop.Store.make([is_set.value, op.buffer], at=op.at, when=op.when))
            op.erase()

    @staticmethod
    def _is_only_flag(op: loop.Flag, check: host.Check) -> bool:
        """Returns whether nothing else sets the check's flag, or reads it."""
        users = [use.operation for use in op.buffer.uses]
        is_alone = sum(isinstance(x, loop.Flag | loop.Load) for x in users) == 1
        return is_alone and len([*check.operands[0].uses]) == 2

    # Errors

    def _fail(self, test: loop.If, values: Sequence[Index] = (), **params: object) -> None:
        """Adds a branch that reports a `host.failure` with these parameters."""
        if self.record is None:
            self.record = loop.Local.make((), [loop.buffer_type(I64)]).result
        self.report.body.add_op(host.Failure.make((), (), self.scalars.location, **params))
        test.rare = True
        scalars = ScalarBuilder(self.scalars.insert(test).body)
        for at, value in enumerate([len(self.report.body.ops), *values]):
            store(value_of(scalars, value), self.record, at)
        scalars.insert(loop.Return.make())

    def _check(self, op: host.Check, is_set: Scalar, when: Conditions) -> None:
        self.pending.remove(op)
        self.scalars.location = op.location
        outer: AbstractContextManager[None] = nullcontext()
        if (may_be_set := quicker_test(is_set)) is not None:
            outer = self._inside(loop.If.make([may_be_set.value], rare=True))
        with outer:
            self._fail(loop.If.make([is_set.value], when=when), message=op.message, error=op.error)

    def _unless(self, constraint: Index) -> loop.If:
        """Returns a branch for where a constraint fails, even at sizes that make it overflow."""
        from_data = sorted(names(constraint) & self.from_data)
        if len(from_data) == 1 and (sign := coefficient(constraint, from_data[0])) in (1, -1):
            size = value_of(self.scalars, variable(from_data[0]))
            bound = value_of(self.scalars, variable(from_data[0]) - constraint * (sign or 0))
            return loop.If.make([(size < bound if sign == 1 else size > bound).value])
        limit = 1 << SAFE_BITS // max([1, *map(len, terms(constraint))])
        for name in from_data:
            test = loop.If.make(when=(variable(name) - limit,))
            self._fail(test, message=f"the size {name} is too large", error="OverflowError")
        return loop.If.make(when=(-1 - constraint,))

    def _require(self, op: Require) -> None:
        # Threads or lanes that fail together would mix their values.
        is_shared = any(INDEPENDENT in x.attributes for x in loops_around(op))
        shown = () if is_shared else tuple(op.shown)
        values = [self._size(variable(name)) for name in shown]
        params = {"message": op.message, "error": op.error, "is_guess": op.is_guess}
        self._fail(self._unless(self._size(op.constraint)), values, shown=shown, **params)
