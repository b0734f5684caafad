"""Builds an `scf.for` or an `scf.while` from a body, which is traced until its types settle."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.dialects import scf
from xdsl.dialects.builtin import i64
from xdsl.ir import Block, BlockArgument, Region, SSAValue

from fusec.dialects.control import LOOPS, host_ops
from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.reductions import OverAxes
from fusec.dialects.index import Index
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.control.crossings import Crossing, Place, origins_of
from fusec.frontends.numpy.control.effects import Slot, Snapshot, assign_slots
from fusec.frontends.numpy.control.forms import DEAD, plain
from fusec.frontends.numpy.control.lists import Lengths
from fusec.frontends.numpy.python_arithmetic import tensor_of
from fusec.frontends.numpy.scopes import Scope
from fusec.frontends.numpy.storage import Storage
from fusec.frontends.numpy.trace import Strategy, current_trace

MOST_ATTEMPTS = 12
GOES_ON = ("goes on",)
"""The key of the body's result that says whether the loop takes another step, if it has one."""
IN_ROUNDS = "in rounds"
"""With a loop's site, the key of the strategy that rounds.py carries out."""
MOST_SLIGHT_OPS, MOST_SLIGHT_ELEMENTS = 2048, 256
"""The limits on a step for which the host's launches would take longer than the work."""
_COUNTER = ("counter",)
Values = dict[Hashable, Any]


@dataclass
class Body:
    """One step of a loop. `run` takes the counter and the values that it reads."""

    run: Callable[[Index | None, Values], Values]
    read: Values
    """The first value of each variable that a step reads, and then assigns."""
    others: Values
    """The value before the loop of anything else that a step gives."""
    roots: list[Any]
    """The objects that a step can reach."""
    can_leave: bool


class LoopBuilder:
    def __init__(
        self, site: Hashable, count: Index | None, body: Body, makes_room: bool = False
    ) -> None:
        """If it `makes_room`, lists get room for all the steps even though the loop may leave."""
        self.trace = trace = current_trace()
        self.is_counted = count is not None and (makes_room or not body.can_leave)
        self.site, self.count, self.body = site, count, body
        self.runs_once = count is None or bool(trace.shapes.decide(count - 1))
        self.initial = {key: plain(value) for key, value in body.read.items()}
        self.crossing = Crossing(trace.scope, site)
        self.slots: dict[Hashable, Slot] = {}
        self.made: dict[Hashable, Slot] = {}
        self.arguments: dict[Hashable, BlockArgument] = {}
        self.headers: dict[Place, TracedArray] = {}

    def build(self) -> Values:
        """Adds the loop to the trace, and returns the values that its last step gives."""
        trace, crossing = self.trace, self.crossing
        lengths = Lengths(self.site, self.count if self.is_counted else None)
        crossing.admit({k: x.varying() for k, x in crossing.forms_of(self.initial).items()})
        for parts, key in lengths.changing:  # Knowing these saves tracing the body once more.
            self.slots[id(parts), key] = Slot(partial(operator.setitem, parts, key), parts[key])
        self._admit_slots()
        scalar_count = trace.scalar_count
        for _ in range(MOST_ATTEMPTS):
            trace.scalar_count = scalar_count
            crossing.link(self.initial)
            scope = Scope(trace.scope, self.site, is_loop=True)
            scope.is_counted, scope.can_leave = self.is_counted, self.body.can_leave
            with trace.inside(scope):
                final = self._trace_step(scope, lengths)
                is_settled = self._settles(final)
            if is_settled and self._wants_rounds(scope):
                raise trace.shapes.revise((self.site, IN_ROUNDS), True)
            if is_settled:
                values = self._finish(scope, final)
                lengths.set_after()
                return values
            scope.block.drop_all_references()
            scope.close()
            self._admit_slots()
        raise trace.unstage("the types of its variables do not settle", self.site)

    def _wants_rounds(self, scope: Scope) -> bool:
        """Returns whether only a list's growth keeps the loop out of one kernel."""
        shapes = self.trace.shapes
        if self.is_counted or not scope.appends or (self.site, IN_ROUNDS) in shapes.strategies:
            return False
        ops = [*host_ops(scope.block)]
        working = (op for op in ops if isinstance(op, Elementwise | OverAxes | MatMul))
        sizes = (shapes.example(x.size) for op in working for x in op.operand_specs)
        has_loops = any(isinstance(op, LOOPS) for op in ops)
        is_slight = len(ops) <= MOST_SLIGHT_OPS and max(sizes, default=0) <= MOST_SLIGHT_ELEMENTS
        return is_slight and not has_loops

    def _argument(self, block: Block, key: Hashable, type_: flow.Joined) -> Tensor:
        self.arguments[key] = block.insert_arg(type_.type, len(block.args))
        return self._received([type_], [self.arguments[key]])[0]

    def _received(self, types: list[flow.Joined], values: Sequence[SSAValue]) -> list[Tensor]:
        """Names the sizes that the loop changes. Unrolling it makes numbers of them again."""
        trace, earlier = self.trace, len(self.trace.premises.bound)
        tensors = flow.received(trace.builder, types, values)
        trace.sites |= dict.fromkeys(trace.premises.bound[earlier:], self.site)
        return tensors

    def _bind_counter(self, scope: Scope) -> Index | None:
        if self.count is None:
            return None
        builder, block = self.trace.builder, scope.block
        if self.body.can_leave:
            held = self._argument(block, _COUNTER, flow.Joined((), I64))
            counter = flow.bind(builder, flow.scalar_integer(builder, held), "_i")
        else:
            counter = flow.bind(builder, block.insert_arg(i64, 0), "_i")
        scope.premises = scope.premises.with_fact(self.count - 1 - counter).with_fact(
            self.count - 1
        )
        return counter

    def _trace_step(self, scope: Scope, lengths: Lengths) -> Values:
        self.arguments, types = {}, self.crossing.types
        counter = self._bind_counter(scope)
        values = self.crossing.unpack(
            {k: self._argument(scope.block, k, x) for k, x in types.items()}
        )
        self.headers = self.crossing.arrays(values)
        assign_slots(self.slots, values)
        snapshot = Snapshot([*self.body.roots, *values.values()])
        with lengths.in_step(counter):
            final = self.body.run(counter, values)
        final = {key: values[key] for key in self.slots} | final | snapshot.changes(self.slots)
        assign_slots(self.slots, {})
        self.made = snapshot.made_since(final.values())
        final |= {key: slot.former for key, slot in self.made.items()}
        return {key: plain(value) for key, value in final.items()}

    def _settles(self, final: Values) -> bool:
        """Returns whether the step gives what it took. If not, it widens what the next takes."""
        crossing, strategies = self.crossing, self.trace.shapes.strategies
        forms = crossing.forms_of({key: final.get(key, DEAD) for key in self.initial})
        if crossing.admit(forms, widens=True):
            crossing.links.clear()
            is_mixed = any(form.mixes_arrays for form in crossing.forms.values())
            if is_mixed and self.runs_once and strategies.get(self.site) is not Strategy.PEELED:
                raise self.trace.shapes.revise(self.site, Strategy.PEELED)
            return False
        return not crossing.link(final) and self.slots.keys() <= self.initial.keys()

    def _admit_slots(self) -> None:
        new = {key: slot.former for key, slot in self.slots.items() if key not in self.initial}
        self.initial |= new
        self.crossing.admit({k: x.varying() for k, x in self.crossing.forms_of(new).items()})

    def _finish(self, scope: Scope, final: Values) -> Values:
        trace, crossing, builder = self.trace, self.crossing, self.trace.builder
        others = [key for key in final if key not in self.initial and key != GOES_ON]
        initial = self.initial | {
            key: DEAD if self.runs_once else plain(self.body.others.get(key, DEAD))
            for key in others
        }
        crossing.admit(crossing.forms_of({key: initial[key] for key in others}))
        with trace.inside(scope):
            last = crossing.forms_of({key: final.get(key, DEAD) for key in initial})
            crossing.admit({key: last[key] for key in others})
            crossing.link(final)
        crossing.link(initial)
        first, types = crossing.pack(initial), crossing.types
        with trace.inside(scope):
            given = crossing.pack(final)
            links = dict.fromkeys(crossing.flags(final), True)
            ends = crossing.arrays(final)
            if self.body.can_leave:
                given[GOES_ON], types[GOES_ON] = tensor_of(final[GOES_ON]), flow.Joined((), BOOL)
            if _COUNTER in self.arguments:
                given[_COUNTER] = Tensor(builder, self.arguments[_COUNTER]) + 1
                types[_COUNTER] = flow.Joined((), I64)
            rotated = self._rotated(ends)
        written = self._carry_storages(scope)
        for storage in written:
            first[storage], given[storage] = storage.value, scope.final[storage]
            types[storage] = flow.Joined.of(given[storage])
        results = self._emit(scope, types, first, given)
        for storage in written:
            storage.assign(results[storage])
        possible = Crossing(trace.scope, self.site, last, links) if self.runs_once else None
        values = crossing.unpack(results, possible)
        self._trace_origins(crossing.arrays(initial), ends, crossing.arrays(values), rotated)
        assign_slots(self.slots | self.made, values)
        scope.close()
        return values | {GOES_ON: results.get(GOES_ON)}

    def _carry_storages(self, scope: Scope) -> list[Storage]:
        """Returns the storages that a step writes to. Any other is read from outside the loop."""
        written = scope.written
        for storage, inside in scope.initial.items():
            assert isinstance(inside.value, BlockArgument)
            self.arguments[storage] = inside.value
        return written

    def _emit(
        self,
        scope: Scope,
        types: dict[Hashable, flow.Joined],
        first: dict[Hashable, Tensor],
        given: dict[Hashable, Tensor],
    ) -> dict[Hashable, Tensor]:
        trace, builder, block = self.trace, self.trace.builder, scope.block
        with trace.inside(scope):
            for key in [key for key in types if key not in self.arguments]:
                self._argument(block, key, types[key])
            keys = sorted(types, key=lambda key: self.arguments[key].index)
            builder.insert(scf.YieldOp(*(types[key].passed(given[key]) for key in keys)))
        for key, argument in self.arguments.items():
            if key not in types:
                assert isinstance(key, Storage)
                argument.replace_all_uses_with(key.value.value)
                block.erase_arg(argument)
        starts = {GOES_ON: True, _COUNTER: 0}
        first |= {
            key: builder.fill(x, types[key].dtype) for key, x in starts.items() if key in types
        }
        operands = [types[key].passed(first[key]) for key in keys]
        if self.body.can_leave:
            before = Region(self._condition(keys, types))
            op: Any = scf.WhileOp(operands, block.arg_types, before, Region(block))
        else:
            assert self.count is not None
            bounds = (flow.scalar_integer(builder, each) for each in (0, self.count, 1))
            op = scf.ForOp(*bounds, operands, block)  # type: ignore[call-arg,arg-type]
        builder.insert(op)
        trace.sites[op] = self.site
        results = self._received([types[key] for key in keys], op.results)
        return dict(zip(keys, results, strict=True))

    def _condition(self, keys: list[Hashable], types: dict[Hashable, flow.Joined]) -> Block:
        builder, scope = self.trace.builder, Scope(self.trace.scope, self.site)
        with self.trace.inside(scope):
            arguments = [scope.block.insert_arg(types[key].type, n) for n, key in enumerate(keys)]
            held = {key: flow.sized(builder, x) for key, x in zip(keys, arguments, strict=True)}
            goes_on = held[GOES_ON]
            if self.count is not None:
                goes_on &= held[_COUNTER] < self.count
            truth = flow.scalar_truth(builder, goes_on)
            builder.insert(scf.ConditionOp(truth, *(types[key].passed(held[key]) for key in keys)))
        return scope.block

    def _rotated(self, ends: dict[Place, TracedArray]) -> list[Place]:
        """Returns the arrays that a step only passes round, as `u, v = v, u` does."""
        linked = {x for link in self.crossing.links if type(link[1]) is tuple for x in link}
        places = [place for place in self.headers if place not in linked]
        while True:
            numbers = {self.headers[place].storage.number for place in places}
            kept = [place for place in places if origins_of(ends.get(place)) <= numbers]
            if kept == places:
                return places
            places = kept

    def _trace_origins(
        self,
        starts: dict[Place, TracedArray],
        ends: dict[Place, TracedArray],
        results: dict[Place, TracedArray],
        rotated: list[Place],
    ) -> None:
        """Gives each array that was passed round its contents from the variable that has it now.

        That makes dead code of the copy that the loop keeps of it.
        """
        if not rotated or not all(-1 not in origins_of(starts.get(place)) for place in rotated):
            return
        storages = [starts[place].storage for place in rotated]
        holders = [results[place].storage for place in rotated]
        numbers = {storage.number for storage in storages}
        for holder in holders:
            holder.origins = frozenset().union(*(storage.origins for storage in storages))
        for storage in dict.fromkeys(x for holder in holders for x in holder.live_aliases()):
            pairs = [(x, x.live_aliases()[storage]) for x in holders if storage in x.live_aliases()]
            is_exact = all(flag and x.value.spec == storage.value.spec for x, flag in pairs)
            if is_exact and (storage in storages or storage.holders <= numbers):
                value = pairs[0][0].value
                for holder, flag in pairs[1:]:
                    assert flag is not None
                    value = select(flag, holder.value, value)
                if storage.is_changed:
                    storage.assign(value)
                storage.holders = frozenset(x.number for x, _ in pairs)
